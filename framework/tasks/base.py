"""The `Task` and `Metric` protocols, building a task, and finding the tensors that it holds."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from framework.config.imports import instantiate
from framework.config.schema import TaskConfig
from framework.host.errors import SettingError
from framework.tasks.builtin import BUILT_IN_TASKS
from framework.tasks.metrics import SplitMetrics

log = logging.getLogger("crosstrain")

# A longer list or dict in a task is taken for data, and is not searched for parameters.
_MAX_ENTRIES_SEARCHED = 256
_PARAMETERS = {
    "evaluate": "(model, batch)",
    "predict": "(model, inputs)",
    "export": "(model, folder)",
    "visualize": "(batch, outputs)",
}
_PARAMETER_CONTAINERS = nn.ParameterList, nn.ParameterDict


class Task(Protocol):
    """Says what the model learns. Any object with `loss` is a task; it need not inherit from this class.

    Optional members:
        evaluate(model, batch): takes the place of `loss` for validation and test. It returns a dict as `loss`
            does, which needs no "loss".
        predict(model, inputs): for `crosstrain predict`. It takes a list of texts, images or rows, and
            returns a value or a dict for each.
        export(model, folder): writes the model for `crosstrain export`.
        visualize(batch, outputs): for the report, an image, a text or an (image, caption) pair for each
            sample. `outputs` are those of `evaluate` or `loss`, or None for a training batch.
        metrics(): a dict of `Metric`s by name, for validation and test.
        monitor: the default for `training.monitor`. Without it, "val/loss".
        optimizers(model): an optimiser, or a list or dict of them, in place of `training.optimizer`.
        step(model, batch, update): a training step of its own. It returns what `loss` would, and calls
            `update(loss, optimizer_name, count)` in place of `backward()` and the optimiser's `step()`.
        state_dict(), load_state_dict(state): tensors and plain values, stored in each checkpoint.

    The built-in tasks also have these, and those of `DetailedTask`:
        after_skipped_step(): called when a step was skipped, so that the task can raise the cause.
        has_class_labels: true if each label is a class number. The labels are then checked.
        has_standard_loss: true if a batch is inputs and labels with no NaN, and `loss` is a mean over its
            samples that calls no other rank, returns only new tensors, and has finite gradients where its
            count is 0. That saves some copies and syncs.
    """

    def loss(self, model: Any, batch: Any, /) -> Tensor | Mapping[str, Any]:
        """Return the batch's mean loss, or a dict with it as "loss". Without `evaluate`, it scores too.

        In a dict, "outputs" are the arguments for each metric's `update`, and "count" is what the loss is a
        mean over, if not the samples. Any other number or tensor is averaged and logged.
        """


class Metric(Protocol):
    """A score over a whole split. torchmetrics objects fit; any other is given the outputs of every rank.

    Optional member:
        higher_is_better: the direction for `training.monitor`, if the metric's name does not tell.
    """

    def reset(self) -> None: ...

    def update(self, *outputs: Any, **named: Any) -> None:
        """Take the "outputs" that the task's `evaluate` or `loss` returned for one batch."""

    def compute(self) -> Any:
        """Return a number, or a list or dict of numbers."""


class DetailedTask(Task, Protocol):
    """A task with scores for each class, and whose worst samples are shown in the report."""

    classes: list[str]
    # The evaluator sets this to the split that it is scoring, and otherwise to None.
    current_split: str | None

    @property
    def metric_names(self) -> list[str]:
        """The names of all its metrics, so that `training.monitor` can be checked before training."""

    def new_split_metrics(self, monitor: str | None) -> SplitMetrics:
        """`monitor` is `training.monitor`, which may ask for a metric that is costly."""

    def mistake_losses(self, model: nn.Module, outputs: Tensor, labels: Tensor) -> Tensor:
        """From the "outputs" of `loss`: each sample's loss, or minus infinity if it is predicted right."""

    def prediction(self, outputs: Tensor) -> tuple[Tensor, float | None]:
        """From one sample's outputs: the predicted label, and its probability if there is one."""


@dataclass(frozen=True)
class TaskMembers:
    """A task's optional members, as `Task` describes them, with defaults for those that it lacks."""

    monitor: str
    optimizers: Callable[[nn.Module], Any] | None
    step: Callable[..., Any] | None
    evaluate: Callable[[nn.Module, Any], Any] | None
    predict: Callable[[nn.Module, list[Any]], Any] | None
    export: Callable[[nn.Module, Path], Any] | None
    visualize: Callable[[Any, Any], Any] | None
    after_skipped_step: Callable[[], None] | None
    has_class_labels: bool
    has_standard_loss: bool
    detailed: DetailedTask | None


def members_of(task: Any) -> TaskMembers:
    def method(name: str) -> Any:
        member = getattr(task, name, None)
        return member if callable(member) else None

    return TaskMembers(
        monitor=getattr(task, "monitor", "val/loss"),
        optimizers=method("optimizers"),
        step=method("step"),
        evaluate=method("evaluate") if _is_meant(task, "evaluate") else None,
        predict=method("predict") if _is_meant(task, "predict") else None,
        export=method("export") if _is_meant(task, "export") else None,
        visualize=method("visualize") if _is_meant(task, "visualize") else None,
        after_skipped_step=method("after_skipped_step"),
        has_class_labels=getattr(task, "has_class_labels", False),
        has_standard_loss=getattr(task, "has_standard_loss", False),
        detailed=task if method("new_split_metrics") else None,
    )


def _is_meant(task: Any, name: str) -> bool:
    """Whether the task's method of this name is what `Task` describes, and not some helper."""

    def parameters(member: str) -> list[str] | None:
        try:
            return list(inspect.signature(getattr(task, member)).bind(None, None).arguments)
        except (AttributeError, TypeError, ValueError):
            return None

    if (found := parameters(name)) is None:
        return False
    # An evaluate(predictions, targets) or evaluate(model, loader) takes two arguments as well.
    if name == "evaluate":
        return found in (["model", "batch"], parameters("loss"))
    # So does an export(model, path) that writes one file.
    return name != "export" or found[1:] == ["folder"]


def build_task(settings: TaskConfig, device: torch.device, classes: Sequence[str] = ()) -> Any:
    """Build the task that `task.name` names. `classes` are the names of the model's outputs."""
    if not settings.is_callable:
        return BUILT_IN_TASKS[settings.name](settings.args, classes)
    task = instantiate("task", settings.name, settings.args)
    if not callable(getattr(task, "loss", None)):
        hint = "Return an object with the method loss(model, batch)."
        raise SettingError("task.name", f"returned a {type(task).__name__}, which is no task. {hint}")
    for name, parameters in _PARAMETERS.items():
        if callable(getattr(task, name, None)) and not _is_meant(task, name):
            log.warning("The task's %s is not called, as its parameters are not %s.", name, parameters)
    move_task(task, device)
    return task


def metrics_of(task: Any, device: torch.device) -> dict[str, Metric]:
    """The task's metrics by name, on `device`."""
    given: Any = getattr(task, "metrics", {})
    # It may be the mapping itself. A torchmetrics collection is one, though it is callable too.
    given = given if hasattr(given, "items") else given()
    methods = "reset", "update", "compute"
    if not hasattr(given, "items") or not all(hasattr(m, name) for _, m in given.items() for name in methods):
        hint = "Return a dict of objects with reset(), update(...) and compute()."
        raise SettingError("task.name", f"has a metrics() that returned a {type(given).__name__}. {hint}")
    metrics: dict[str, Any] = {n: m.to(device) if isinstance(m, nn.Module) else m for n, m in given.items()}
    return metrics


def as_result(returned: Any) -> dict[str, Any]:
    """Turn what `loss` or `step` returned into a dict whose "loss" is the batch's mean."""
    result = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = result.get("loss")
    if not isinstance(loss, Tensor):
        found = (
            "a dict with no tensor as 'loss'" if isinstance(returned, Mapping) else type(returned).__name__
        )
        hint = "Return the mean loss as a tensor, or a dict that has it under 'loss'."
        raise SettingError("task.name", f"returned {found} as the loss. {hint}")
    if loss.ndim:
        count: Any = result.get("count")
        is_counted = isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)
        result["loss"] = (loss.sum() / count).reshape(()) if is_counted else loss.mean()
    return result


def as_scores(returned: Any) -> dict[str, Any]:
    """The same for what `evaluate` returned, which needs no loss."""
    if not isinstance(returned, Mapping):
        hint = 'Return a dict, such as {"outputs": (predictions, targets)}, or rename the method.'
        raise SettingError("task.name", f"has an evaluate() that returned {type(returned).__name__}. {hint}")
    return as_result(returned) if isinstance(returned.get("loss"), Tensor) else dict(returned)


def move_task(task: Any, device: torch.device) -> None:
    """Move the modules and tensors that the task holds, also those in lists, tuples and dicts."""
    if isinstance(task, nn.Module):
        task.to(device)
    if device.type == "cpu":
        return
    # The original and the moved value, by id: what is held twice stays one object, and a cycle ends.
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
                # object.__setattr__ works on a frozen dataclass too.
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


def own_parameters(task: Any) -> dict[str, Tensor]:
    """The task's tensors that require a gradient and are in no module, such as a temperature."""
    return {name: one for name, one in _held(task) if isinstance(one, Tensor) and one.requires_grad}


def modules_of(task: Any) -> list[nn.Module]:
    """The outermost modules that the task holds."""
    return [one for _, one in _held(task) if isinstance(one, nn.Module)]


def all_parameters(task: Any) -> Iterator[tuple[str, Tensor]]:
    """The task's own parameters and those of its modules, by name."""
    for name, value in _held(task):
        if isinstance(value, nn.Module):
            yield from value.named_parameters(name)
        elif value.requires_grad or isinstance(value, nn.Parameter):
            yield name, value


def _held(task: Any) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """The task's leaf tensors and outermost modules, also in lists, tuples and dicts. Each comes once."""
    waiting, seen = [("", task)], set[int]()
    for path, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if value.is_leaf:
                yield path, value
        elif (
            isinstance(value, nn.Module)
            and value is not task
            and not isinstance(value, _PARAMETER_CONTAINERS)
        ):
            yield path, value
        elif value is task or isinstance(value, (dict, list, tuple, *_PARAMETER_CONTAINERS)):
            waiting += [(f"{path}.{name}".lstrip("."), one) for name, one in _entries(value)]


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_ENTRIES_SEARCHED:
            return ()
        return value.items() if isinstance(value, dict) else enumerate(value)
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    named: dict[str, Any] = {name: getattr(value, name, None) for name in slots}
    named |= getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        named = {**dict(value.named_parameters(recurse=False)), **dict(value.named_children()), **named}
    return named.items()
