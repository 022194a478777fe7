"""The parameters that a task holds beside the model's, such as a learnable temperature."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.engine.ranks import Ranks
from framework.host.errors import SettingError

MOST_SEARCHED = 256
_LISTS = nn.ParameterList, nn.ParameterDict


def own_parameters(task: Any) -> dict[str, Tensor]:
    """Those outside any layer. Such a tensor requires a gradient only to be trained."""
    return {name: one for name, one in _held(task) if isinstance(one, Tensor) and one.requires_grad}


def modules_of(task: Any) -> list[nn.Module]:
    return [one for _, one in _held(task) if isinstance(one, nn.Module)]


def freeze_task(task: Any, model: nn.Module) -> None:
    for parameter in {one for _, one in _all_parameters(task)} - set(model.parameters()):
        parameter.requires_grad_(False)


def load_task_weights(task: Any, saved: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, parameter in _all_parameters(task):
            if name in saved and saved[name].shape == parameter.shape:
                parameter.copy_(saved[name])


class TaskWeights:
    def __init__(self, task: Any, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        optimized = {one for each in optimizers for group in each.param_groups for one in group["params"]}
        of_model, own = set(model.parameters()), own_parameters(task)
        held = {name: one for name, one in _all_parameters(task) if one not in of_model}
        self.trained = {name: one for name, one in held.items() if one in optimized}
        # A layer in eval mode, such as a teacher, is meant to stay as it is.
        meant = {
            *own.values(),
            *(one for part in modules_of(task) if part.training for one in part.parameters()),
        }
        self._strays = {name: one for name, one in held.items() if one in meant - optimized}
        # Its own step takes gradients only for what is optimised, so none would show later.
        for name in own.keys() & self._strays.keys() if hasattr(task, "step") else ():
            raise _never_trained(name)

    def after_backward(self, ranks: Ranks) -> None:
        for name, parameter in self._strays.items():
            if parameter.grad is not None:
                raise _never_trained(name)
        self._strays = {}
        if self.trained:
            ranks.average_gradients([one for one in self.trained.values() if one.requires_grad])


def _never_trained(name: str) -> SettingError:
    problem = f"holds {name}, which requires a gradient, but is in no optimiser"
    to_train = "To train it, move it into the model, or list it in the task's optimizers()."
    return SettingError("task.name", f"{problem}. {to_train} To keep it fixed, call requires_grad_(False).")


def _all_parameters(task: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in _held(task):
        if isinstance(value, nn.Module):
            yield from value.named_parameters(name)
        elif value.requires_grad or isinstance(value, nn.Parameter):
            yield name, value


def _held(task: Any) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """Its leaf tensors and outermost layers, also in lists, tuples and dicts. Each comes once."""
    waiting, seen = [("", task)], set[int]()
    for path, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield from [(path, value)] * value.is_leaf
        elif isinstance(value, nn.Module) and value is not task and not isinstance(value, _LISTS):
            yield path, value
        elif value is task or isinstance(value, (dict, list, tuple, *_LISTS)):
            waiting += [(f"{path}.{name}".lstrip("."), one) for name, one in _entries(value)]


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        few = len(value) <= MOST_SEARCHED
        return () if not few else value.items() if isinstance(value, dict) else enumerate(value)
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    named: dict[str, Any] = {name: getattr(value, name, None) for name in slots}
    named |= getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        named = {**named.pop("_parameters"), **named.pop("_modules"), **named}
    return named.items()
