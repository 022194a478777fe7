"""Averages the models of a cross-validation's folds, for evaluate and predict."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from framework.host.errors import InputError, each_warning_once, newer_format_message, short_error
from framework.host.files import latest_version, local_path, read_latest
from framework.inference.load import FOLDS, InferenceRequest, TrainedRun, open_run
from framework.inference.outputs import output_kind
from framework.tasks.builtin import over_views

_FORMAT = 1


class Ensemble:
    """The runs that a request names: one, or the folds of a sweep's folder.

    Each goes through all the data in turn, and `mean_with` remembers its outputs. So each has its own
    preprocessing and code, and only one model is in memory. The last run's turn gives the result.
    """

    def __init__(self, request: InferenceRequest) -> None:
        self.path = local_path(request.run)
        folds = _runs_in(self.path)
        if folds and request.checkpoint not in (None, "best", "last"):
            problem = f"{self.path} has a model for each fold"
            raise InputError(f"argument --checkpoint {request.checkpoint}: {problem}. Pass best or last.")
        self.has_folds = bool(folds)
        self.requests = [replace(request, run=str(run)) for run in folds] or [request]
        # The checkpoint and the step of each run that has been opened.
        self.checkpoints: list[tuple[Path, int]] = []
        self._warnings: set[str] = set()
        # The sum over the earlier runs, with a row for each output; and the parts that this run has added to.
        self._total = torch.empty(0)
        self._parts: list[Tensor] = []
        self._rows = 0

    @property
    def is_last(self) -> bool:
        """Whether the open run is the last."""
        return len(self.checkpoints) == len(self.requests)

    @contextmanager
    def open(self, request: InferenceRequest, code: Sequence[str]) -> Iterator[TrainedRun]:
        """Open the next of `requests`."""
        # Each fold would repeat the first one's warnings.
        once = each_warning_once(self._warnings) if self.has_folds else nullcontext()
        with once, open_run(request, code) as run:
            self._start(run)
            yield run
            if self.has_folds:
                self._finish()

    def _start(self, run: TrainedRun) -> None:
        meaning, training = (run.signature.label_kind, run.signature.classes), run.config.training
        if not self.checkpoints:
            self._meaning, self._accumulation_steps = meaning, training.accumulation_steps
        if meaning != self._meaning:
            raise self.cannot_average(f"{run.folder.path} has other classes than the first")
        # The same micro-batches, also for a fold that was trained on another machine.
        training.accumulation_steps = self._accumulation_steps
        self.checkpoints.append((run.weights.path, run.weights.step))
        self._parts, self._rows = [], 0

    def _finish(self) -> None:
        if len(self.checkpoints) > 1 and self._rows != len(self._total):
            raise self._other_samples_error()
        if self._parts:
            self._total = torch.cat(self._parts)

    def mean_with(self, run: TrainedRun, outputs: object) -> Tensor:
        """The mean of the open run's next `outputs` and the earlier runs'. For classes, as logits again."""
        if not isinstance(outputs, Tensor) or outputs.ndim > 2:
            raise self.cannot_average("they don't give a row of numbers for each sample")
        rows = outputs.cpu().double().reshape(len(outputs) if outputs.ndim else 1, -1)
        if (kind := output_kind(run, rows.shape[1])) is None:
            raise self.cannot_average("only the run's own task knows what their outputs mean")
        if kind == "classification":
            rows = rows.softmax(1)
        elif kind == "multilabel":
            # Both shares, as 1 - p loses the digits of a confident answer.
            rows = torch.stack([rows, -rows], 2).sigmoid()
        start, self._rows = self._rows, self._rows + len(rows)
        if len(self.checkpoints) == 1:
            self._parts.append(rows.clone())
        elif self._total[start : self._rows].shape == rows.shape:
            rows = self._total[start : self._rows].add_(rows) / len(self.checkpoints)
        else:
            raise self._other_samples_error()
        if kind != "regression":
            rows = rows.clamp(min=torch.finfo(rows.dtype).tiny).log()
        mean = rows[..., 0] - rows[..., 1] if kind == "multilabel" else rows
        return mean.reshape(outputs.shape).to(outputs.device, torch.float32)

    @contextmanager
    def averaging(self, run: TrainedRun, model: nn.Module, tta: str | None = None) -> Iterator[None]:
        """Inside, a task that calls a fold's model gets the mean so far."""

        def hook(_: nn.Module, inputs: Any, outputs: Any) -> Tensor:
            # `forward` runs no hooks.
            plain = cast(nn.Module, model.forward)
            return self.mean_with(run, over_views(plain, inputs[0], outputs, tta) if tta else outputs)

        with model.register_forward_hook(hook) if self.has_folds else nullcontext():
            yield
        if self.has_folds and not self._rows:
            raise self.cannot_average("the run's task does not call model(inputs)")

    def cannot_average(self, reason: str) -> InputError:
        hint = f"Name one fold's run, such as {self.requests[0].run}"
        return InputError(f"{self.path}: the folds' models can't be averaged: {reason}. {hint}")

    def _other_samples_error(self) -> InputError:
        return self.cannot_average("they got different samples, as when files change while they are read")


def _runs_in(folder: Path) -> list[Path]:
    """The runs that the folder's folds.json lists. None if it has no such file."""
    file, hint = folder / FOLDS, "Run the sweep again, which writes it anew."
    if not os.path.isfile(latest_version(file)):  # noqa: PTH113 - never raises
        return []
    try:
        record = json.loads(read_latest(file))
        version = int(record["format"])
        runs = [folder / name for name in record["runs"]] if version <= _FORMAT else []
        places = {run.resolve() for run in runs}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file}: can't be read ({short_error(error)}). {hint}") from None
    if version > _FORMAT:
        raise InputError(f"{file}: {newer_format_message(version, _FORMAT)}")
    if not runs or len(places) < len(runs) or not all(folder.resolve() in one.parents for one in places):
        raise InputError(f"{file}: must list different runs, all inside its folder. {hint}")
    return runs
