"""Turns a model's outputs into predictions, and those into a table, CSV or JSON Lines."""

import csv
import io
import json
import os
import re
from collections import Counter
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.cells import cell_len
from torch import Tensor

from framework.config.schema import BUILT_IN_CALLBACKS
from framework.data.splits import SPLIT_RECORD
from framework.engine.checkpoint import FOLDER
from framework.host.errors import InputError
from framework.host.files import why_path_refused, why_unwritable
from framework.inference.load import TrainedRun
from framework.report.console import escape_control
from framework.report.run_files import EXHIBITS, METRICS, RECORD, REPORT, SCORES, SUMMARY
from framework.runs.run_dir import CONFIG, LOCK, SOURCE

# One sample's prediction, as JSON Lines holds it.
Record = dict[str, Any]

_FORMAT = 1
_RUN_FILES = {CONFIG, RECORD, LOCK, SOURCE, FOLDER, METRICS, SUMMARY, SCORES, SPLIT_RECORD}
_RUN_FILES |= {REPORT, EXHIBITS, "tensorboard", *(f"{name}.json" for name in BUILT_IN_CALLBACKS)}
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


class Decoder:
    """Turns a model's outputs into predictions, as the run's kind of label needs."""

    def __init__(self, run: TrainedRun, outputs: int, top: int | None) -> None:
        self.names = output_names(run, outputs)
        self._kind, self._threshold, self._top = output_kind(run, outputs), run.threshold, top
        if top and self._kind not in ("classification", "multilabel"):
            problem = "the run predicts numbers, which have no ranking"
            raise InputError(f"argument --top {top}: {problem}. Remove it.")

    def is_finite(self, outputs: Tensor) -> Tensor:
        """For each row, whether it makes a prediction."""
        # A class that the model rules out may have the logit -inf.
        return outputs.amax(1).isfinite() if self._kind == "classification" else outputs.isfinite().all(1)

    def records(self, outputs: Tensor) -> list[Record]:
        """A prediction for each row."""
        if self._kind == "classification":
            ranked = self._top_classes(outputs, outputs.softmax(1))
            return [{**best[0], "top": best} if self._top else best[0] for best in ranked]
        if self._kind == "multilabel":
            shares = outputs.sigmoid()
            chosen = [list(compress(self.names, row)) for row in (shares >= self._threshold).tolist()]
            key = "top" if self._top else "probabilities"
            details = self._top_classes(outputs, shares) if self._top else self._by_name(shares)
            return [{"labels": labels, key: detail} for labels, detail in zip(chosen, details, strict=True)]
        if self._kind == "regression":
            return [{"values": row} for row in self._by_name(outputs)]
        # Only the user's task knows what they mean.
        return [{"outputs": row} for row in _floats(outputs)]

    def _by_name(self, values: Tensor) -> list[dict[str, float]]:
        return [dict(zip(self.names, row, strict=True)) for row in _floats(values)]

    def _top_classes(self, logits: Tensor, probabilities: Tensor) -> list[list[Record]]:
        # By the logits, and the first of equals, as argmax does: probabilities round to 1 sooner.
        order = torch.sort(logits, dim=1, descending=True, stable=True).indices[:, : self._top or 1]
        names, rows = self.names, zip(order.tolist(), _floats(probabilities.gather(1, order)), strict=True)
        return [[{"label": names[n], "probability": p} for n, p in zip(*row, strict=True)] for row in rows]


def _floats(values: Tensor) -> list[list[float]]:
    """With the digits that float32 has: 0.1, not 0.10000000149011612."""
    return [list(map(float, row)) for row in values.numpy().astype(str).tolist()]


# From predictions to text


class SampleOrigin(NamedTuple):
    """Where a sample was read from."""

    file: str
    # In an array, from 0. In a table of numbers, the line, which is the row that a spreadsheet shows.
    row: int | None = None


class Formatter:
    """Formats predictions as "table", "csv" or "jsonl", a batch at a time."""

    def __init__(self, name: str, has_rows: bool, is_file: bool) -> None:
        """`has_rows`: whether to give a column to `SampleOrigin.row`."""
        self._name, self._has_rows, self._is_file = name, has_rows, is_file
        # The width of each column so far, by its heading. Empty until the headings are written.
        self._widths: dict[str, int] = {}

    def format(self, predictions: list[tuple[SampleOrigin, Record]]) -> str:
        if self._name == "jsonl":
            return "".join(_json_line(origin, record) for origin, record in predictions)
        rows, is_first = [self._columns(origin, record) for origin, record in predictions], not self._widths
        if is_first:
            self._widths = dict.fromkeys(rows[0], 0)
            rows.insert(0, {heading: heading for heading in rows[0]})
        return self._csv(rows, is_first) if self._name == "csv" else self._table(rows)

    def _columns(self, origin: SampleOrigin, record: Record) -> dict[str, Any]:
        """Flatten a prediction into cells, by their headings."""
        cells = origin._asdict() if self._has_rows else {"file": origin.file}
        if "labels" in record:
            cells["labels"] = ";".join(record["labels"])
        cells |= {f"probability_{name}": value for name, value in record.get("probabilities", {}).items()}
        # A prefix, as a target may be called `file`, and its column may be pasted beside the true one.
        cells |= {f"predicted_{name}": value for name, value in record.get("values", {}).items()}
        cells |= {f"output_{index}": value for index, value in enumerate(record.get("outputs", []))}
        for place, ranked in enumerate(record.get("top", [record] if "label" in record else []), 1):
            cells |= {name if place == 1 else f"{name}_{place}": value for name, value in ranked.items()}
        return cells

    def _csv(self, rows: list[dict[str, Any]], is_first: bool) -> str:
        text = io.StringIO()
        if self._is_file and is_first:
            # Without this mark, Excel reads a file in the system's code page.
            text.write("\ufeff")
        writer = csv.writer(text, lineterminator="\r\n" if self._is_file else "\n")
        writer.writerows(map(self._csv_cell, row.values()) for row in rows)
        return text.getvalue()

    def _csv_cell(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _FORMULA.sub("'", value)
        # What goes down a pipe may still reach a terminal.
        return text if self._is_file else _escape(text)

    def _table(self, rows: list[dict[str, Any]]) -> str:
        columns = []
        for heading, width in self._widths.items():
            cells = [_table_cell(heading, row[heading]) for row in rows]
            # It is printed as it comes, so a column widens when a longer name does.
            self._widths[heading] = width = max(width, *map(cell_len, cells))
            columns.append([cell + " " * (width - cell_len(cell)) for cell in cells])
        return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def _json_line(origin: SampleOrigin, record: Record) -> str:
    place = {"file": origin.file} if origin.row is None else origin._asdict()
    return _escape(json.dumps({"format": _FORMAT, **place, **record}, ensure_ascii=False)) + "\n"


def _table_cell(heading: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if heading.startswith("probability") else f"{value:.7g}"
    return "-" if value in (None, "") else escape_control(str(value))


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
