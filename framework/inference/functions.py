"""`evaluate()`, `predict()` and `export()`: the commands as Python functions, which also take objects."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from PIL.Image import Image
from torch import nn

from framework.data.source import NAMES_OF_VAL
from framework.engine.devices import restoring_flags
from framework.host.errors import InputError
from framework.host.system import ensure_user_name
from framework.inference import evaluate as evaluating
from framework.inference import export as exporting
from framework.inference.ensemble import Ensemble
from framework.inference.load import InferenceRequest
from framework.inference.outputs import Wanted, whole_record
from framework.inference.predict import Predictor, code_to_predict
from framework.runs.objects import name_of, stand_ins

_Path = str | os.PathLike[str]
# A run folder, a checkpoint in one, or what `train` returned.
_Run = _Path | Mapping[str, Any]


def evaluate(
    run: _Run,
    *overrides: str,
    model: nn.Module | None = None,
    data: Mapping[str, Any] | None = None,
    task: Any = None,
    collate: Callable[..., Any] | None = None,
    device_transform: Callable[..., Any] | None = None,
    split: str | None = None,
    checkpoint: _Path | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Score a run, and return what `crosstrain evaluate --json` prints.

    run: a run folder, the summary that `train` returned, or the folder of a sweep with folds.
    overrides: changes to its settings, as in "run.device=cpu".
    model, data, task, collate, device_transform: objects in place of those that the run names. `model` gets
        the run's weights.

    Raises a ValueError for bad input.
    """
    with _request(run, overrides, checkpoint, trust, model, task, collate, device_transform, data) as request:
        return evaluating.evaluate(request, "val" if split in NAMES_OF_VAL else split).as_record()


def predict(
    run: _Run,
    inputs: Any,
    *overrides: str,
    model: nn.Module | None = None,
    task: Any = None,
    collate: Callable[..., Any] | None = None,
    device_transform: Callable[..., Any] | None = None,
    top: int | None = None,
    probabilities: bool = False,
    checkpoint: _Path | None = None,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Return a dict for each sample, as in the JSON Lines of `crosstrain predict`. See `evaluate` too.

    inputs: one input, or a list. A pathlib.Path is a file, a folder or a wildcard. A task's `predict` also
        takes texts, PIL images and dicts. A str is always a text.
    probabilities: add every class's probability, as `probabilities`.

    Raises a ValueError if any input can't be predicted.
    """
    is_list = isinstance(inputs, Sequence | Iterator) and not isinstance(inputs, str | bytes)
    if not (is_list or isinstance(inputs, str | os.PathLike | Mapping | Image)):
        raise TypeError(f"predict() takes a list of inputs, not a {type(inputs).__name__}.")
    given = list(inputs) if is_list else [inputs]
    files = [os.fspath(one) for one in given if isinstance(one, os.PathLike)]
    if 0 < len(files) < len(given):
        raise TypeError("predict() takes either paths or inputs in memory. Call it once for each.")
    if top is not None and top < 1:
        raise InputError(f"top must be 1 or more, not {top}.")
    values = [] if files else given
    with _request(run, overrides, checkpoint, trust, model, task, collate, device_transform) as request:
        ensemble = Ensemble(request)
        for member in ensemble.requests:
            with ensemble.open(member, code_to_predict(files, values)) as fold:
                predictor = Predictor(fold, ensemble, files, values, Wanted(top, probabilities), _refuse)
                batches = list(predictor.batches()) if given else []
    return [whole_record(*one) for batch in batches for one in batch]


def export(
    run: _Run,
    *overrides: str,
    model: nn.Module | None = None,
    task: Any = None,
    collate: Callable[..., Any] | None = None,
    device_transform: Callable[..., Any] | None = None,
    format: str | Sequence[str] | None = None,
    output: _Path | None = None,
    checkpoint: _Path | None = None,
    trust: bool = False,
) -> Path:
    """Export a run. Return the folder, or the file if one was asked for. See `evaluate` too.

    format: "task", or any of "safetensors", "pt2", "onnx" and "all".
    """
    formats = [format] if isinstance(format, str) else list(format or ())
    with _request(run, overrides, checkpoint, trust, model, task, collate, device_transform) as request:
        return exporting.export(request, formats, None if output is None else os.fspath(output)).path


def _refuse(message: str) -> NoReturn:
    """A list that lacked a sample would no longer line up with the inputs."""
    raise InputError(message)


@contextmanager
def _request(
    run: _Run,
    overrides: Sequence[str],
    checkpoint: _Path | None,
    trust: bool,
    model: nn.Module | None,
    task: Any,
    collate: Callable[..., Any] | None,
    device_transform: Callable[..., Any] | None,
    data: Mapping[str, Any] | None = None,
) -> Iterator[InferenceRequest]:
    """Afterwards, the caller's modules are in their modes again, and the model is on its device."""
    ensure_user_name()
    if not all(isinstance(one, str) for one in overrides):
        raise TypeError('An override is a text, as in "seed=1". Pass objects by name, as in model=model.')
    folder = run.get("run_dir") if isinstance(run, Mapping) else run
    if not isinstance(folder, str | os.PathLike):
        raise TypeError("The first argument is a run folder, or the summary that train() returned.")
    names, objects = stand_ins(model, data, task)
    for key, given in {"data.collate": collate, "data.device_transform": device_transform}.items():
        if given is not None:
            names[key], objects[key] = name_of(given), given
    modules = nn.ModuleList(one for one in (model, task) if isinstance(one, nn.Module))
    devices = {one.device for one in model.parameters()} if isinstance(model, nn.Module) else set()
    chosen = None if checkpoint is None else os.fspath(checkpoint)
    try:
        with restoring_flags(modules):
            yield InferenceRequest(os.fspath(folder), overrides, chosen, trust, names, objects)
    finally:
        if model is not None and len(devices) == 1:
            model.to(devices.pop())
