"""Turns a model's outputs into predictions, and those into a table, CSV or JSON Lines."""

import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.cells import cell_len
from torch import Tensor

from framework.data.splits import SPLIT_RECORD
from framework.engine.checkpoint import FOLDER
from framework.host.errors import InputError
from framework.host.files import why_path_refused, why_unwritable
from framework.inference.load import TrainedRun
from framework.report.console import escape_control
from framework.report.json_logs import METRICS, SUMMARY
from framework.report.run_files import EXHIBITS, RECORD, REPORT, SCORES
from framework.runs.run_dir import CONFIG, LOCK, SOURCE

# One sample's prediction, as JSON Lines holds it.
Record = dict[str, Any]

_FORMAT = 1
_RUN_FILES = {CONFIG, RECORD, LOCK, SOURCE, FOLDER, METRICS, SUMMARY, SCORES, SPLIT_RECORD}
_RUN_FILES |= {REPORT, EXHIBITS, "tensorboard", "mlflow.json"}
# Control characters, those that reorder or break a line, and the surrogates of a name that is not Unicode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Where a spreadsheet would start a formula. It skips leading spaces. One that splits cells at `;` starts a
# cell after each, and, as it does not see our quotes, after a line break.
_FORMULA = re.compile(r"(?:^|(?<=[;\r\n]))(?=[\t\r]|[\s\"]*[=+\-@])(?!-\d+(?:\.\d+)?(?:;|\Z))")


def check_output(path: Path, run: TrainedRun) -> None:
    """Refuse an output file that can't or must not be written, and create its folder."""
    resolved, run_dir = path.resolve(), run.folder.path.resolve()
    top = resolved.relative_to(run_dir).parts[:1] if resolved.is_relative_to(run_dir) else ()
    if _RUN_FILES.intersection(name.lower() for name in top) or is_same_file(path, run.weights.path):
        raise InputError(f"{path}: would be among the run's own files. Name another with --output.")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 - never raise
        raise InputError(f"{path}: is a folder or a device, not a file. Name another with --output.")
    if reason := why_path_refused(path) or why_unwritable(path.parent):
        raise InputError(f"{path}: can't be written ({reason}). Name another place with --output.")


def is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return False


# From outputs to predictions


def output_kind(run: TrainedRun, outputs: int) -> str | None:
    """The kind of label that `outputs` numbers for a sample stand for, if that is known."""
    is_users_task = run.config.task.is_callable
    return None if is_users_task and outputs != len(run.signature.classes) else run.signature.label_kind


def output_names(run: TrainedRun, outputs: int) -> list[str]:
    """A unique name for each output: a model may have spare ones, and ImageNet has two cranes."""
    known = run.signature.classes if len(run.signature.classes) <= outputs else ()
    names = [*known, *map(str, range(len(known), outputs))]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


class Decoder(ABC):
    """Turns a model's outputs into predictions, for one kind of task."""

    def __init__(self, run: TrainedRun, outputs: int, top: int | None) -> None:
        self.names = output_names(run, outputs)
        self._run, self._top = run, top

    @abstractmethod
    def records(self, outputs: Tensor) -> list[Record]:
        """A prediction for each row."""

    @abstractmethod
    def cells(self, record: Record) -> list[tuple[str, Any]]:
        """A prediction as columns, each with its heading."""

    def is_finite(self, outputs: Tensor) -> Tensor:
        """For each row, whether it makes a prediction."""
        return outputs.isfinite().all(1)


def decoder_for(run: TrainedRun, outputs: int, top: int | None) -> Decoder:
    kind = output_kind(run, outputs)
    if kind in ("classification", "multilabel"):
        return (_Classification if kind == "classification" else _Multilabel)(run, outputs, top)
    if top:
        raise InputError(f"argument --top {top}: the run predicts numbers, which have no ranking. Remove it.")
    return (_Regression if kind == "regression" else _RawOutputs)(run, outputs, top)


class _Classification(Decoder):
    def records(self, outputs: Tensor) -> list[Record]:
        ranked = _top_classes(outputs, outputs.softmax(1), self.names, self._top or 1)
        return [{**best[0], "top": best} if self._top else best[0] for best in ranked]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        return _top_cells(record.get("top", [record]))

    def is_finite(self, outputs: Tensor) -> Tensor:
        # A class that the model rules out may have the logit -inf.
        return outputs.amax(1).isfinite()


class _Multilabel(Decoder):
    def records(self, outputs: Tensor) -> list[Record]:
        probabilities = outputs.sigmoid()
        chosen = [list(compress(self.names, row)) for row in (probabilities >= self._run.threshold).tolist()]
        if self._top:
            ranked = _top_classes(outputs, probabilities, self.names, self._top)
            return [{"labels": labels, "top": best} for labels, best in zip(chosen, ranked, strict=True)]
        rows = (dict(zip(self.names, row, strict=True)) for row in _floats(probabilities))
        return [{"labels": labels, "probabilities": row} for labels, row in zip(chosen, rows, strict=True)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        each = [(f"probability_{name}", value) for name, value in record.get("probabilities", {}).items()]
        return [("labels", record["labels"]), *each, *_top_cells(record.get("top", []))]


class _Regression(Decoder):
    def records(self, outputs: Tensor) -> list[Record]:
        return [{"values": dict(zip(self.names, row, strict=True))} for row in _floats(outputs)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        # A prefix, as a target may be called `file`, and its column may be pasted beside the true one.
        return [(f"predicted_{name}", value) for name, value in record["values"].items()]


class _RawOutputs(Decoder):
    """For a user's task, which alone knows what they mean."""

    def records(self, outputs: Tensor) -> list[Record]:
        return [{"outputs": row} for row in _floats(outputs)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        return [(f"output_{index}", value) for index, value in enumerate(record["outputs"])]


def _top_classes(logits: Tensor, probabilities: Tensor, names: Sequence[str], top: int) -> list[list[Record]]:
    # By the logits, and the first of equals, as argmax does: probabilities round to 1 sooner.
    order = torch.sort(logits, dim=1, descending=True, stable=True).indices[:, :top]
    rows = zip(order.tolist(), _floats(probabilities.gather(1, order)), strict=True)
    return [[{"label": names[n], "probability": p} for n, p in zip(*row, strict=True)] for row in rows]


def _top_cells(ranked: list[Record]) -> list[tuple[str, Any]]:
    return [
        (name if place == 1 else f"{name}_{place}", record[name])
        for place, record in enumerate(ranked, 1)
        for name in ("label", "probability")
    ]


def _floats(values: Tensor) -> list[list[float]]:
    """With the digits that float32 has: 0.1, not 0.10000000149011612."""
    return [list(map(float, row)) for row in values.numpy().astype(str).tolist()]


# From predictions to text


class SampleOrigin(NamedTuple):
    """Where a sample was read from."""

    file: str
    # In an array, from 0. In a table of numbers, the line, which is the row that a spreadsheet shows.
    row: int | None = None


Predictions = Iterable[tuple[SampleOrigin, Record]]


class Formatter:
    """Formats predictions as "table", "csv" or "jsonl", a batch at a time."""

    def __init__(self, name: str, has_rows: bool, is_file: bool) -> None:
        """`has_rows`: whether to give a column to `SampleOrigin.row`."""
        self._name, self._has_rows, self._is_file = name, has_rows, is_file
        self._has_heading = False
        self._widths: dict[int, int] = {}

    def format(self, predictions: Predictions, decoder: Decoder) -> str:
        if self._name == "jsonl":
            return "".join(_json_line(origin, record) for origin, record in predictions)
        return self._csv(predictions, decoder) if self._name == "csv" else self._table(predictions, decoder)

    def _csv(self, predictions: Predictions, decoder: Decoder) -> str:
        text = io.StringIO()
        if self._is_file and not self._has_heading:
            # Without this mark, Excel reads a file in the system's code page.
            text.write("\ufeff")
        rows = (map(self._csv_cell, row) for row in self._rows(predictions, decoder))
        csv.writer(text, lineterminator="\r\n" if self._is_file else "\n").writerows(rows)
        return text.getvalue()

    def _csv_cell(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _FORMULA.sub("'", value)
        # What goes down a pipe may still reach a terminal.
        return text if self._is_file else _escape(text)

    def _table(self, predictions: Predictions, decoder: Decoder) -> str:
        digits = ".4f" if isinstance(decoder, _Classification | _Multilabel) else ".7g"
        rows = [[_table_cell(value, digits) for value in row] for row in self._rows(predictions, decoder)]
        # It is printed as it comes, so a column widens when a longer name does.
        widths = self._widths
        for row in rows:
            widths.update({n: max(cell_len(cell), widths.get(n, 0)) for n, cell in enumerate(row)})
        padded = ((cell + " " * (widths[n] - cell_len(cell)) for n, cell in enumerate(row)) for row in rows)
        return "".join("  ".join(row).rstrip() + "\n" for row in padded)

    def _rows(self, predictions: Predictions, decoder: Decoder) -> list[list[Any]]:
        """The cells of each prediction, with the heading before the very first."""
        rows: list[list[Any]] = []
        for (file, row), record in predictions:
            cells = [("file", file), *[("row", row)] * self._has_rows, *decoder.cells(record)]
            if not self._has_heading:
                rows.append([heading for heading, _ in cells])
                self._has_heading = True
            rows.append([";".join(value) if isinstance(value, list) else value for _, value in cells])
        return rows


def _json_line(origin: SampleOrigin, record: Record) -> str:
    place = {"file": origin.file} if origin.row is None else origin._asdict()
    return _escape(json.dumps({"format": _FORMAT, **place, **record}, ensure_ascii=False)) + "\n"


def _table_cell(value: Any, digits: str) -> str:
    if isinstance(value, float):
        return format(value, digits)
    return "-" if value in (None, "") else escape_control(str(value))


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
