"""Spares a run that compiles nothing the import of torch's compiler, which takes nearly as long as torch's.

torch's optimisers import it only to tell it which methods to pass over. If a later torch wraps them in
another way, they stay as they are, and the run is only slower to start.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from framework.config.load import callables_in
from framework.config.model_schema import Model
from framework.config.schema import Config


def may_need_compiler(config: Config) -> bool:
    """A user's code may compile anything, and torchvision and timm import the compiler themselves."""
    data = config.data
    is_ours = config.model.name in Model.built_in_args and data.source in data.built_in_args
    others_code = callables_in(config.model_dump()) or data.augment.transforms
    return bool(config.run.compile or others_code or not is_ours)


def unwrap_optimizers() -> None:
    """It lasts as long as the process, so it is for our own command line alone."""
    if "torch._dynamo" in sys.modules:
        return
    for name, method in list(vars(Optimizer).items()):
        if _is_wrapped_by(method, "_disable_dynamo"):
            setattr(Optimizer, name, method.__wrapped__)
    for kind in SGD, Adam, AdamW:
        step: Any = vars(kind).get("step")
        if _is_wrapped_by(step, "_use_grad_for_differentiable"):
            kind.step = _in_its_grad_mode(step.__wrapped__)  # type: ignore[method-assign]


def _is_wrapped_by(method: Any, decorator: str) -> bool:
    is_wrapper = isinstance(method, FunctionType) and hasattr(method, "__wrapped__")
    return is_wrapper and method.__code__.co_qualname.startswith(f"{decorator}.")


def _in_its_grad_mode(step: Callable[..., Any]) -> Any:
    """What torch's wrapper does, besides speaking to the compiler."""

    @functools.wraps(step)
    def wrapped(optimizer: Optimizer, *args: Any, **named: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            return step(optimizer, *args, **named)

    return wrapped
