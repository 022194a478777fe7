"""Calls a task on a few samples before training, and leaves no trace in the model or the task."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.engine.buffers import Buffers
from framework.engine.devices import move
from framework.engine.sharding import own_part
from framework.engine.task_weights import modules_of
from framework.host.errors import SettingError

MOST_BYTES_COPIED = 2**28


def task_copy(task: Any, model: nn.Module) -> Any:
    """It shares the weights, which may be a large teacher's."""
    shared = [model, *model.modules(), *(one for part in modules_of(task) for one in part.parameters())]
    return _copied(task, {id(one): one for one in shared}, is_task=True)


def _copied(value: Any, memo: dict[int, Any], is_task: bool = False) -> Any:
    """What can't be copied, such as an open file, is shared. What lies beside it is not."""
    with suppress(Exception):
        # A copy that fails leaves its unfinished parts in the memo.
        twin = copy.deepcopy(value, tried := dict(memo))
        memo |= tried
        return twin
    if not (is_task or isinstance(value, dict)):
        return value
    twin = memo[id(value)] = copy.copy(value)
    held = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
    if twin is not value:
        held.update({name: _copied(one, memo) for name, one in held.items()})
    return twin


@contextmanager
def preserved(model: nn.Module, task: Any) -> Iterator[list[Tensor]]:
    """Puts back modes, attributes, hooks and buffers. Gives the weights that are put back: the smallest."""
    parts = nn.ModuleList([model, *([task] if isinstance(task, nn.Module) else modules_of(task))])
    held = [
        (layer, {k: v.copy() if isinstance(v, dict | list | set) else v for k, v in vars(layer).items()})
        for layer in parts.modules()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    modes = {layer: layer.training for layer in parts.modules()}
    weights, room = [], MOST_BYTES_COPIED
    for one in sorted(
        (own_part(one.detach()) for one in model.parameters() if not is_lazy(one)), key=torch.numel
    ):
        if (room := room - one.numel() * one.element_size()) >= 0:
            weights.append((one, one.clone()))
    buffers = Buffers(parts)
    buffers.remember()
    try:
        yield [one for one, _ in weights]
    finally:
        for layer, attributes in held:
            now = vars(layer)
            for name in now.keys() - attributes.keys():
                del now[name]
            for name, value in attributes.items():
                # In place: a hook's handle refers to its dict.
                if isinstance(value, dict) and type(now.get(name)) is type(value):
                    now[name].clear()
                    now[name].update(value)
                elif not (isinstance(value, list | set) and _has_same(now.get(name), value)):
                    now[name] = value
        for layer, training in modes.items():
            layer.training = training
        buffers.undo()
        for one, before in weights:
            one.copy_(before)


def _has_same(now: Any, before: list[Any] | set[Any]) -> bool:
    return type(now) is type(before) and list(map(id, now)) == list(map(id, before))


def initialize_lazy_layers(
    model: nn.Module, task: Any, batch: Callable[[], Any], device: torch.device
) -> None:
    """With the weights that one process would draw in its first step. Ranks can't leave them until then."""

    def lazy() -> list[str]:
        return [name for name, one in (*model.named_parameters(), *model.named_buffers()) if is_lazy(one)]

    if not lazy():
        return
    modes, trial = {layer: layer.training for layer in model.modules()}, task_copy(task, model)
    # Any error comes again in the first step, where it is reported with its samples.
    with suppress(Exception), torch.no_grad():
        trial.loss(model.eval(), move(batch(), device))
    if lazy() and hasattr(task, "step"):
        with suppress(Exception):
            trial.step(model, move(batch(), device), lambda *_, **__: None)
    for layer, training in modes.items():
        layer.training = training


def require_sizes(model: nn.Module) -> None:
    for name in (name for name, one in model.named_parameters() if is_lazy(one)):
        problem = (
            f"has {name}, whose size a trial in eval mode did not settle, and ranks need it before a step"
        )
        raise SettingError("model.name", f"{problem}. Give its layer a size, or set run.processes=1.")
