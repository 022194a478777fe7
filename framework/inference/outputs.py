"""Turns a model's outputs into predictions, as a table, CSV or JSON Lines."""

import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.cells import cell_len
from torch import Tensor

from framework.engine.checkpoint import FOLDER
from framework.host.errors import InputError
from framework.host.files import why_path_refused, why_unwritable
from framework.inference.load import TrainedRun
from framework.report.console import escape_control
from framework.report.json_logs import METRICS, SUMMARY
from framework.runs.run_dir import CONFIG, LOCK, RECORD, SOURCE

_RUNS_OWN = {CONFIG, RECORD, LOCK, METRICS, SUMMARY, "scores.json", FOLDER, SOURCE, "tensorboard"}

Record = dict[str, Any]

FORMAT = 1
# Controls, what reorders or breaks a line, and the surrogates of a name that is not valid Unicode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet passes over spaces. One that parts cells at `;` would start a cell after each, and, as it
# does not see our quotes, after a line break.
_FORMULA = re.compile(r"(?:^|(?<=[;\r\n]))(?=[\t\r]|[\s\"]*[=+\-@])(?!-\d+(?:\.\d+)?(?:;|\Z))")


class SampleOrigin(NamedTuple):
    file: str
    # In an array, from 0. In a table of numbers, the line, which is the row that a spreadsheet shows.
    row: int | None = None


_RUNS_OWN |= {"exhibits.json", "mlflow.json", "report.html", "split.npz"}


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def check_output(path: Path, run: TrainedRun) -> None:
    """Before the work is done. It makes the file's folder."""
    whole, own = path.resolve(), run.folder.path.resolve()
    inside = whole.relative_to(own).parts[:1] if whole.is_relative_to(own) else ()
    if _RUNS_OWN.intersection(name.lower() for name in inside) or is_same_file(path, run.weights.path):
        raise InputError(f"{path}: would be among the run's own files. Name another with --output.")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 - never raise
        raise InputError(f"{path}: is a folder or a device, not a file. Name another with --output.")
    if reason := why_path_refused(path) or why_unwritable(path.parent):
        raise InputError(f"{path}: can't be written ({reason}). Name another place with --output.")


class PredictionFormat(ABC):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @abstractmethod
    def records(self, outputs: Tensor) -> list[Record]:
        """One for each sample, as JSON Lines holds it."""

    @abstractmethod
    def cells(self, record: Record) -> list[tuple[str, Any]]:
        """The same as columns, each with its heading."""


class Classes(PredictionFormat):
    def __init__(self, names: Sequence[str], top: int | None) -> None:
        super().__init__(names)
        self._top = top

    def records(self, outputs: Tensor) -> list[Record]:
        ranked = _ranked(outputs, outputs.softmax(1), self.names, self._top or 1)
        return [{**best[0], "top": best} if self._top else best[0] for best in ranked]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        return _ranked_cells(record.get("top", [record]))


class Labels(PredictionFormat):
    def __init__(self, names: Sequence[str], top: int | None, threshold: float) -> None:
        super().__init__(names)
        self._top, self._threshold = top, threshold

    def records(self, outputs: Tensor) -> list[Record]:
        shares = outputs.sigmoid()
        chosen = [list(compress(self.names, row)) for row in (shares >= self._threshold).tolist()]
        if self._top:
            ranked = _ranked(outputs, shares, self.names, self._top)
            return [{"labels": labels, "top": best} for labels, best in zip(chosen, ranked, strict=True)]
        every = (dict(zip(self.names, row, strict=True)) for row in _numbers(shares))
        return [{"labels": labels, "probabilities": one} for labels, one in zip(chosen, every, strict=True)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        each = [(f"probability_{name}", value) for name, value in record.get("probabilities", {}).items()]
        return [("labels", record["labels"]), *each, *_ranked_cells(record.get("top", []))]


class Values(PredictionFormat):
    def records(self, outputs: Tensor) -> list[Record]:
        return [{"values": dict(zip(self.names, row, strict=True))} for row in _numbers(outputs)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        # A target may be called `file`, and its column may be pasted beside the true one.
        return [(f"predicted_{name}", value) for name, value in record["values"].items()]


class Outputs(PredictionFormat):
    """For a user's task, which alone knows what they mean."""

    def records(self, outputs: Tensor) -> list[Record]:
        return [{"outputs": row} for row in _numbers(outputs)]

    def cells(self, record: Record) -> list[tuple[str, Any]]:
        return [(f"output_{number}", value) for number, value in enumerate(record["outputs"])]


def meaning_of(run: TrainedRun, outputs: int) -> str | None:
    """The kind of label that this many outputs for a sample stand for, if that is known."""
    is_own_task = ":" in run.config.task.name
    return None if is_own_task and outputs != len(run.interface.classes) else run.interface.label_kind


def names_of(run: TrainedRun, outputs: int) -> list[str]:
    """One of its own for each output: a model may have spare ones, and ImageNet has two cranes."""
    known = run.interface.classes if len(run.interface.classes) <= outputs else ()
    names = [*known, *map(str, range(len(known), outputs))]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def answers_for(run: TrainedRun, outputs: int, top: int | None) -> PredictionFormat:
    kind, names = meaning_of(run, outputs), names_of(run, outputs)
    if kind == "classification":
        return Classes(names, top)
    if kind == "multilabel":
        return Labels(names, top, run.threshold)
    if top:
        raise InputError(f"argument --top {top}: the run predicts numbers, which have no ranking. Remove it.")
    return Values(names) if kind == "regression" else Outputs(names)


def _ranked(logits: Tensor, shares: Tensor, names: Sequence[str], top: int) -> list[list[Record]]:
    # By the logits, and the first of equals, as argmax does: probabilities round to 1 sooner.
    order = torch.sort(logits, dim=1, descending=True, stable=True).indices[:, :top]
    rows = zip(order.tolist(), _numbers(shares.gather(1, order)), strict=True)
    return [[{"label": names[n], "probability": p} for n, p in zip(*row, strict=True)] for row in rows]


def _ranked_cells(ranked: list[Record]) -> list[tuple[str, Any]]:
    ends = ("", *(f"_{place}" for place in range(2, len(ranked) + 1)))
    return [(name + end, one[name]) for end, one in zip(ends, ranked) for name in ("label", "probability")]  # noqa: B905


def _numbers(values: Tensor) -> list[list[float]]:
    """With the digits that float32 has: 0.1, not 0.10000000149011612."""
    return [list(map(float, row)) for row in values.numpy().astype(str).tolist()]


Writer = Callable[[Sequence[SampleOrigin], Sequence[Record], PredictionFormat], str]


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def json_lines(origins: Sequence[SampleOrigin], records: Sequence[Record], answers: PredictionFormat) -> str:
    lines = []
    for (file, row), record in zip(origins, records, strict=True):
        place = {"file": file} if row is None else {"file": file, "row": row}
        lines.append(_escaped(json.dumps({"format": FORMAT, **place, **record}, ensure_ascii=False)) + "\n")
    return "".join(lines)


class _Columns:
    def __init__(self, has_rows: bool) -> None:
        self._has_rows, self._has_heading = has_rows, False

    def rows(
        self, origins: Sequence[SampleOrigin], records: Sequence[Record], answers: PredictionFormat
    ) -> list[list[Any]]:
        """With the heading before the first."""
        rows: list[list[Any]] = []
        for (file, row), record in zip(origins, records, strict=True):
            cells = [("file", file), *[("row", row)] * self._has_rows, *answers.cells(record)]
            if not self._has_heading:
                rows.append([heading for heading, _ in cells])
                self._has_heading = True
            rows.append([";".join(value) if isinstance(value, list) else value for _, value in cells])
        return rows


class Csv(_Columns):
    def __init__(self, has_rows: bool, is_file: bool) -> None:
        super().__init__(has_rows)
        self._is_file = is_file

    def __call__(
        self, origins: Sequence[SampleOrigin], records: Sequence[Record], answers: PredictionFormat
    ) -> str:
        text = io.StringIO()
        # Without this mark, Excel reads a file in the system's code page.
        text.write("\ufeff" * (self._is_file and not self._has_heading))
        rows = ([self._cell(value) for value in row] for row in self.rows(origins, records, answers))
        csv.writer(text, lineterminator="\r\n" if self._is_file else "\n").writerows(rows)
        return text.getvalue()

    def _cell(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _FORMULA.sub("'", value)
        # What goes down a pipe may still reach a terminal.
        return text if self._is_file else _escaped(text)


class Table(_Columns):
    """Printed as it comes, so a column widens when a longer name does."""

    def __init__(self, has_rows: bool) -> None:
        super().__init__(has_rows)
        self._widths: dict[int, int] = {}

    def __call__(
        self, origins: Sequence[SampleOrigin], records: Sequence[Record], answers: PredictionFormat
    ) -> str:
        is_share = not isinstance(answers, Values | Outputs)
        rows = [[_shown(one, is_share) for one in row] for row in self.rows(origins, records, answers)]
        for row in rows:
            self._widths.update({n: max(cell_len(one), self._widths.get(n, 0)) for n, one in enumerate(row)})
        padded = (
            (one + " " * (self._widths[n] - cell_len(one)) for n, one in enumerate(row)) for row in rows
        )
        return "".join("  ".join(row).rstrip() + "\n" for row in padded)


def _shown(value: Any, is_share: bool) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if is_share else f"{value:.7g}"
    return "-" if value in (None, "") else escape_control(str(value))
