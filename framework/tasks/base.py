"""The contract of a task, and building one from the `task` section."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.imports import instantiate
from framework.config.schema import TaskConfig
from framework.host.errors import SettingError
from framework.tasks.builtin import BUILT_IN


def build_task(settings: TaskConfig, device: torch.device, classes: Sequence[str] = ()) -> Any:
    """`classes` names the model's outputs, for the figures of a built-in task."""
    if ":" not in settings.name:
        return BUILT_IN[settings.name](settings.args, classes)
    task = instantiate("task", settings.name, settings.args)
    if not callable(getattr(task, "loss", None)):
        cure = "Return an object with the method loss(model, batch)."
        raise SettingError("task.name", f"returned a {type(task).__name__}, which is no task. {cure}")
    move_task(task, device)
    return task


def move_task(task: Any, device: torch.device) -> None:
    """Moves the modules and tensors that the task holds, also in lists, tuples and dicts."""
    if isinstance(task, nn.Module):
        task.to(device)
    if device.type == "cpu":
        return
    # By id, with the original: what the task holds twice stays one object, and a cycle ends.
    done: dict[int, tuple[Any, Any]] = {}

    def moved(value: Any) -> Any:
        if not isinstance(value, nn.Module | Tensor | dict | list | tuple):
            return value
        if id(value) not in done:
            done[id(value)] = value, value
            done[id(value)] = value, _on_device(value, device, moved)
        return done[id(value)][1]

    done[id(task)] = task, task
    for name, member in inspect.getmembers_static(task):
        if not name.startswith("__"):
            value = getattr(task, name, None) if inspect.ismemberdescriptor(member) else member
            if moved(value) is not value:
                # As a frozen dataclass sets its own fields.
                (setattr if isinstance(task, type) else object.__setattr__)(task, name, moved(value))


def _on_device(value: Any, device: torch.device, moved: Callable[[Any], Any]) -> Any:
    """A tensor or container is copied, as a dataset may hold it too."""
    if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
        # As Module.to does, so that an optimiser still holds it.
        value.data = value.data.to(device)
        return value
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, nn.Module):
        # Module.to leaves out a tensor that is no buffer, as the class weights of a focal loss often are.
        for held in map(vars, value.modules()):
            held.update({name: moved(one) for name, one in held.items() if isinstance(one, Tensor)})
        return value.to(device)
    items = list(value.values() if isinstance(value, dict) else value)
    if all(moved(item) is item for item in items):
        return value
    there = map(moved, items)
    if isinstance(value, dict):
        (copied := copy.copy(value)).update(zip(list(value), there, strict=True))
        return copied
    return type(value)(*there) if hasattr(value, "_fields") else type(value)(there)


def as_result(returned: Any) -> dict[str, Any]:
    """What `loss` or `step` returned, as a dict whose "loss" is the batch's mean."""
    result = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = result.get("loss")
    if not isinstance(loss, Tensor):
        found = (
            "a dict with no tensor as 'loss'" if isinstance(returned, Mapping) else type(returned).__name__
        )
        cure = "Return the mean loss as a tensor, or a dict that has it under 'loss'."
        raise SettingError("task.name", f"returned {found} as the loss. {cure}")
    if loss.ndim:
        count: Any = result.get("count")
        is_counted = isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)
        result["loss"] = (loss.sum() / count).reshape(()) if is_counted else loss.mean()
    return result
