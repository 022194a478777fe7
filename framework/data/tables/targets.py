"""The target columns as labels: classes, sets of tags, or quantities."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from framework.config.data_schema import LabelKind
from framework.data.class_names import ClassNames
from framework.data.listing import Labels
from framework.data.naming import listed
from framework.data.tables.parts import Part
from framework.data.tables.spelling import ERRORS, PLACEHOLDERS
from framework.host.errors import InputError

log = logging.getLogger("crosstrain")

# Samples times tags, each of four bytes.
MAX_TAG_CELLS = 1 << 29
Labelled = tuple[list[str], dict[str, Labels]]


def from_numbers(parts: Mapping[str, Part], names: Sequence[str], kind: LabelKind) -> Labelled:
    """A column for each quantity, label or class."""
    labels = {}
    for split, part in parts.items():
        columns = [part.table.column(name) for name in names]
        values = part.numbers(columns)
        if kind == "regression":
            wrong, problem = np.abs(values) > np.finfo(np.float32).max, "is too large for a target. Scale it."
        else:
            wrong = (values != 0) & (values != 1)
            problem = "is not 0 or 1. Correct it, or to predict quantities, set task.name=regression."
        if wrong.any():
            row, place = map(int, np.argwhere(wrong)[0])
            raise part.fault(columns[place], row, problem)
        if kind == "classification" and (odd := values.sum(1) != 1).any():
            row = int(odd.argmax())
            cure = "Mark exactly one class, or to allow any number, set task.name=multilabel."
            raise InputError(f"{part.place(row)}: has a 1 in {values[row].sum():.0f} of the targets. {cure}")
        order = np.argsort(np.argsort(names))
        labels[split] = order[values.argmax(1)] if kind == "classification" else values.astype(np.float32)
    return sorted(names) if kind == "classification" else list(names), labels


def from_classes(parts: Mapping[str, Part], name: str, is_lenient: bool) -> Labelled:
    cells = {split: part.cells(part.table.column(name)) for split, part in parts.items()}
    classes, path = ClassNames(cells["train"], is_lenient), parts["train"].table.path
    classes.check_for_classification(f"{path}: column {name}")
    _warn_of_placeholders(path, classes)
    if lists := [one for one in classes.names if re.search(r"\w ?[;|] ?\w", one)]:
        log.warning('%s: "%s" is read as one class. For several, set task.name=multilabel.', path, lists[0])
    return classes.names, {split: classes.numbers(cells[split], part.place) for split, part in parts.items()}


def from_tags(parts: Mapping[str, Part], name: str, is_lenient: bool) -> Labelled:
    cells = {split: part.cells(part.table.column(name)) for split, part in parts.items()}
    path, distinct = parts["train"].table.path, set(chain(*cells.values()))
    is_punctuated = any(re.search("[;,|]", cell) for cell in distinct)
    if not is_punctuated and (spaced := sorted(cell for cell in distinct if " " in cell)):
        message = '%s: "%s" is read as several tags. If spaces belong to the tags, end one cell with a ";".'
        log.warning(message, path, spaced[0])
    tags = {cell: _tags(cell, "[;,|]" if is_punctuated else " ") for cell in distinct}
    classes = ClassNames((tag for cell in cells["train"] for tag in tags[cell]), is_lenient)
    _warn_of_placeholders(path, classes)
    count, samples = len(classes.names), sum(map(len, cells.values()))
    if not count or count * samples > MAX_TAG_CELLS:
        problem = f"column {name} has {count or 'no'} tags for {samples} samples"
        limit = f", and their product may be up to {MAX_TAG_CELLS:,}" if count else ""
        raise InputError(f"{path}: {problem}{limit}. Check that it is the target (data.args.target).")
    labels = {split: _marks(part, name, cells[split], tags, classes) for split, part in parts.items()}
    return classes.names, labels


def _warn_of_placeholders(path: Path, classes: ClassNames) -> None:
    if doubtful := [one for one in classes.names if one.lower() in PLACEHOLDERS - {"none", "-"}]:
        message = "%s: %s is read as a class. If it means that the label is unknown, empty those cells."
        log.warning(message, path, listed(doubtful))


def _tags(cell: str, separator: str) -> list[str]:
    # As Python and JSON write a list.
    inner = cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell
    tags = (tag.strip().strip("'\"") if inner != cell else tag.strip() for tag in re.split(separator, inner))
    return [tag for tag in tags if tag]


def _marks(
    part: Part, name: str, cells: list[str], tags: dict[str, list[str]], classes: ClassNames
) -> Labels:
    if (
        row := next((n for n, cell in enumerate(cells) if cell and cell.lower() in ERRORS), None)
    ) is not None:
        raise part.fault(part.table.column(name), row, "is no tag. Correct it; for no tags, leave it empty.")
    rows = np.repeat(np.arange(len(cells)), [len(tags[cell]) for cell in cells])
    flat = [tag for cell in cells for tag in tags[cell]]
    marks = np.zeros((len(cells), len(classes.names)), np.float32)
    marks[rows, classes.numbers(flat, lambda place: part.place(int(rows[place])))] = 1
    return marks
