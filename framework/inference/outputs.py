"""Turns a model's outputs into predictions, and those into a table, CSV or JSON Lines."""

import csv
import io
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.cells import cell_len
from torch import Tensor

from framework.config.schema import BUILT_IN_CALLBACKS
from framework.data.listing import join_names
from framework.data.splits import SPLIT_RECORD
from framework.engine.checkpoint import FOLDER
from framework.host.errors import InputError, SettingError
from framework.host.files import why_path_refused, why_unwritable
from framework.inference.load import FOLDS, OUT_OF_FOLD, TrainedRun
from framework.report.console import escape_control
from framework.report.run_files import EXHIBITS, LOCK, METRICS, RECORD, REPORT, SCORES, SUMMARY, SWEEP_RECORD
from framework.runs.run_dir import CONFIG, SOURCE

log = logging.getLogger("crosstrain")

# One sample's prediction, as JSON Lines holds it.
Record = dict[str, Any]

_FORMAT = 1
# A table shows only the start of a text that was an input.
_MAX_INPUT_SHOWN = 50
_RUN_FILES = {CONFIG, RECORD, LOCK, SOURCE, FOLDER, METRICS, SUMMARY, SCORES, SPLIT_RECORD}
_RUN_FILES |= {REPORT, EXHIBITS, "tensorboard", *(f"{name}.json" for name in BUILT_IN_CALLBACKS)}
_SWEEP_FILES = {SWEEP_RECORD, FOLDS, OUT_OF_FOLD, REPORT, "scores.csv", "best.yaml"}
# Control characters, those that reorder or break a line, and the surrogates of a name that is not Unicode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Where a spreadsheet would start a formula. It skips leading spaces. One that splits cells at `;` starts a
# cell after each, and, as it does not see our quotes, after a line break.
_FORMULA = re.compile(r"(?:^|(?<=[;\r\n]))(?=[\t\r]|[\s\"]*[=+\-@])(?!-\d+(?:\.\d+)?(?:;|\Z))")
# An id such as -aB3_x or +4412 can't call a function, and a submission needs it as it is.
_PLAIN_ID = re.compile(r"[\w.+-]*")
# The keys that say where a sample came from.
_ORIGIN_KEYS = ("file", "row", "input")


def check_output(path: Path, run: TrainedRun, is_folder: bool = False) -> None:
    """Refuse an output that can't or must not be written, and create the folder that it is in."""
    resolved, run_dir = path.resolve(), run.folder.path.resolve()
    top = resolved.relative_to(run_dir).parts[:1] if resolved.is_relative_to(run_dir) else ()
    if _RUN_FILES.intersection(name.lower() for name in top) or is_same_file(path, run.weights.path):
        raise InputError(f"{path}: would be among the run's own files. Name another with --output.")
    if resolved.name.lower() in _SWEEP_FILES and os.path.isfile(resolved.with_name(SWEEP_RECORD)):  # noqa: PTH113
        raise InputError(f"{path}: is one of the sweep's own files. Name another with --output.")
    if not is_folder and os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 - never raise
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


class Wanted(NamedTuple):
    """What a prediction of classes holds, beside the likeliest."""

    top: int | None = None
    probabilities: bool = False

    @property
    def option(self) -> str:
        return f"--top {self.top}" if self.top else "--probabilities"


class Decoder:
    """Turns a model's outputs into predictions, as the run's kind of label needs."""

    def __init__(self, run: TrainedRun, outputs: int, wanted: Wanted) -> None:
        self.names = output_names(run, outputs)
        self._kind, self._threshold = output_kind(run, outputs), run.threshold
        self._top, self._probabilities = wanted
        if any(wanted) and self._kind not in ("classification", "multilabel"):
            raise InputError(f"argument {wanted.option}: the run predicts numbers, not classes. Remove it.")

    def is_finite(self, outputs: Tensor) -> Tensor:
        """For each row, whether it makes a prediction."""
        # A class that the model rules out may have the logit -inf.
        return outputs.amax(1).isfinite() if self._kind == "classification" else outputs.isfinite().all(1)

    def records(self, outputs: Tensor) -> list[Record]:
        """A prediction for each row."""
        # In float32, confident answers would all be 1, and such ties change an AUC.
        precise = outputs.double() if self._probabilities else outputs
        if self._kind == "classification":
            shares = precise.softmax(1)
            records = [
                {**best[0], "top": best} if self._top else best[0]
                for best in self._top_classes(outputs, shares)
            ]
            return _with(records, "probabilities", self._by_name(shares)) if self._probabilities else records
        if self._kind == "multilabel":
            shares, chosen = precise.sigmoid(), (outputs.sigmoid() >= self._threshold).tolist()
            records = [{"labels": list(compress(self.names, row))} for row in chosen]
            if self._top:
                records = _with(records, "top", self._top_classes(outputs, shares))
            if self._probabilities or not self._top:
                records = _with(records, "probabilities", self._by_name(shares))
            return records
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


def _with(records: list[Record], key: str, values: Sequence[Any]) -> list[Record]:
    return [{**record, key: value} for record, value in zip(records, values, strict=True)]


def _floats(values: Tensor) -> list[list[float]]:
    """With the digits that their type has: in float32 0.1, not 0.10000000149011612."""
    return [list(map(float, row)) for row in values.numpy().astype(str).tolist()]


def task_records(returned: Any, count: int) -> list[Record]:
    """The predictions in what a task's `predict` returned for `count` inputs."""
    is_array = isinstance(returned, Tensor | np.ndarray) and returned.ndim
    is_list = is_array or (
        isinstance(returned, Sequence | Iterator) and not isinstance(returned, str | bytes)
    )
    values = list(returned) if is_list else []
    if len(values) != count:
        found = f"{len(values)} value(s)" if is_list else f"a {type(returned).__name__}"
        problem = f"has a predict() that returned {found} for {count} input(s)"
        raise SettingError("task.name", f"{problem}. Return a list with a value or a dict for each.")
    records = [one if isinstance(one, dict) else {"prediction": one} for one in map(_as_json, values)]
    return [{_free_name(name, one): value for name, value in one.items()} for one in records]


def _free_name(name: str, record: Record) -> str:
    """A task's key must not replace one that says where the input came from."""
    if name in ("format", *_ORIGIN_KEYS):
        while name in record:
            name = f"predicted_{name}"
    return name


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu":
            return value.tolist()
        # Through text, for the digits that its type has.
        value = (np.asarray(value).astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, Mapping):
        return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int | Path):
        return value.as_posix() if isinstance(value, Path) else value
    hint = "Return text, numbers, tensors and arrays, or lists and dicts of them."
    raise SettingError("task.name", f"has a predict() that returned a {type(value).__name__}. {hint}")


# From predictions to text


class SampleOrigin(NamedTuple):
    """Where a sample was read from."""

    file: str | None = None
    # In an array or a list, from 0. In a table or a text file, the line, which a spreadsheet calls the row.
    row: int | None = None
    # The sample itself, if it is a text.
    input: str | None = None
    # The name of its table's id column, and its cell there.
    id: tuple[str, str] | None = None

    def known(self) -> dict[str, Any]:
        return {name: value for name in _ORIGIN_KEYS if (value := getattr(self, name)) is not None}

    def with_id(self, cells: Record) -> Record:
        """Put the id first. It takes the place of a `file` or `row` of its name, but of no prediction."""
        if self.id is None:
            return cells
        name, value = self.id
        while name in cells and name not in _ORIGIN_KEYS:
            name = f"id_{name}"
        return {name: value} | {key: cell for key, cell in cells.items() if key != name}


class _Id(str):
    """A cell of an id column."""

    __slots__ = ()


Predictions = list[tuple[SampleOrigin, Record]]


class Formatter:
    """Formats predictions as "table", "csv" or "jsonl", a batch at a time."""

    def __init__(
        self, name: str, has_rows: bool, is_file: bool, by_task: bool = False, columns: Sequence[str] = ()
    ) -> None:
        """`has_rows`: whether to give a column to `SampleOrigin.row`. `by_task`: a task made the records.

        `columns`: the only ones to write, each as NAME or NEW_NAME=NAME.
        """
        self._name, self._has_rows, self._is_file, self._by_task = name, has_rows, is_file, by_task
        self._chosen, self._has_changed_an_id = columns, False
        # The width of each column so far, by its heading. Empty until the headings are written.
        self._widths: dict[str, int] = {}

    def format(self, predictions: Predictions) -> str:
        if self._name == "jsonl":
            return "".join(
                _escape(json.dumps(whole_record(*one), ensure_ascii=False)) + "\n" for one in predictions
            )
        columns = self._task_columns if self._by_task else self._columns
        rows, is_first = [columns(origin, record) for origin, record in predictions], not self._widths
        if self._chosen:
            rows = self._chosen_columns(rows)
        # A task may return other keys later. A table then gets its headings again.
        if new := {heading: 0 for row in rows for heading in row if heading not in self._widths}:
            widths = self._widths | new
            ids = [name for row in rows for name, cell in row.items() if isinstance(cell, _Id)]
            first = [] if self._chosen else [*ids, *_ORIGIN_KEYS]
            self._widths = {name: widths[name] for name in first if name in widths} | widths
            rows.insert(0, {heading: heading for heading in self._widths})
        rows = [{heading: row.get(heading) for heading in self._widths} for row in rows]
        return self._csv(rows, is_first) if self._name == "csv" else self._table(rows)

    def _chosen_columns(self, rows: list[Record]) -> list[Record]:
        names, chosen = list(dict.fromkeys(name for row in rows for name in row)), dict[str, str]()
        for given in self._chosen:
            # A class may be called <=50K.
            heading, _, name = (given, "", given) if given in names else given.partition("=")
            if (name := name or heading) not in names:
                hint = f"Choose from: {join_names(names)}."
                if name.startswith("probability_") and not any("probability_" in one for one in names):
                    hint = "For each class's probability, pass --probabilities."
                raise InputError(f"argument --columns: there is no column {name}. {hint}")
            if heading in chosen:
                raise InputError(f"argument --columns: names two columns {heading}. Rename one.")
            chosen[heading] = name
        return [{heading: row.get(name) for heading, name in chosen.items()} for row in rows]

    def _task_columns(self, origin: SampleOrigin, record: Record) -> dict[str, Any]:
        if self._name == "table" and origin.input and len(origin.input) > _MAX_INPUT_SHOWN:
            origin = origin._replace(input=f"{origin.input[: _MAX_INPUT_SHOWN - 3]}...")
        return {
            name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            for name, value in (origin.known() | record).items()
        }

    def _columns(self, origin: SampleOrigin, record: Record) -> dict[str, Any]:
        """Flatten a prediction into cells, by their headings."""
        cells = origin.known() | ({"row": origin.row} if self._has_rows else {})
        if "labels" in record:
            cells["labels"] = ";".join(record["labels"])
        for place, ranked in enumerate(record.get("top", [record] if "label" in record else []), 1):
            suffix = f"_{place}" * (place > 1)
            cells[f"label{suffix}"] = ranked["label"]
            # Beside every class's probability, probability_2 would pass for that of the class 2.
            if place == 1 or "probabilities" not in record:
                cells[f"probability{suffix}"] = ranked["probability"]
        cells |= {f"probability_{name}": value for name, value in record.get("probabilities", {}).items()}
        # A prefix, as a target may be called `file`, and its column may be pasted beside the true one.
        cells |= {f"predicted_{name}": value for name, value in record.get("values", {}).items()}
        cells |= {f"output_{index}": value for index, value in enumerate(record.get("outputs", []))}
        origin = origin._replace(id=origin.id and (origin.id[0], _Id(origin.id[1])))
        return origin.with_id(cells | record.get("out_of_fold", {}))

    def _csv(self, rows: list[dict[str, Any]], is_first: bool) -> str:
        text = io.StringIO()
        if self._is_file and is_first and not self._chosen:
            # Without this mark, Excel reads a file in the system's code page. A program that asks for
            # certain columns may take it for part of the first one's name.
            text.write("\ufeff")
        writer = csv.writer(text, lineterminator="\r\n" if self._is_file else "\n")
        writer.writerows(map(self._csv_cell, row.values()) for row in rows)
        return text.getvalue()

    def _csv_cell(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_id = isinstance(value, _Id)
        text = value if is_id and _PLAIN_ID.fullmatch(value) else _FORMULA.sub("'", value)
        if is_id and text != value and not self._has_changed_an_id:
            self._has_changed_an_id = True
            problem = f"A spreadsheet would run the id {escape_control(value)} as a formula"
            log.warning("%s, so such ids get a leading '. JSON Lines has them unchanged.", problem)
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


def whole_record(origin: SampleOrigin, record: Record) -> Record:
    """A line of JSON Lines."""
    return origin.with_id({"format": _FORMAT, **origin.known(), **record})


def _table_cell(heading: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if heading.startswith("probability") else f"{value:.7g}"
    return "-" if value in (None, "") else escape_control(str(value))


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
