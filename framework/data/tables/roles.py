"""Which columns of the training table are inputs, targets and the split. Every guess is announced."""

import logging
import re
from dataclasses import dataclass

from framework.config.data_schema import LabelKind
from framework.config.source_args import TableArgs
from framework.data.naming import SPLIT_WORDS, listed, loosely, words
from framework.data.tables.grid import Table
from framework.data.tables.places import names_files
from framework.data.tables.spelling import TRUTHS, is_missing, looks_like_number
from framework.host.errors import InputError, SettingError

log = logging.getLogger("crosstrain")

_SURE_TARGETS = ("target", "targets", "label", "labels", "tags")
_CLASS_TARGETS = ("class", "classes", "classname", "classlabel", "category", "species", "classid", "labelid")
_LIKELY_TARGETS = ("y", "outcome", "response")
_FILES = (
    "file",
    "filename",
    "filepath",
    "fname",
    "path",
    "image",
    "imagename",
    "imagepath",
    "imageid",
    "img",
)
_SPLITS = ("split", "set", "subset", "dataset", "partition", "phase", "usage")
_IDS = re.compile(r"|#|idx|uu?id|guid|k?fold|unnamed\d+|level0")
# Also the names of quantities, such as nitric oxide.
_COUNTERS = ("index", "no", "nr", "num", "number", "row", "rownames", "key", "sample", "serial")
_FEWEST_TO_COUNT = 8
_FLAG = re.compile(r"[01]([.,]0*([eE]\+00)?)?")
USUAL_NAMES = (*_SURE_TARGETS, *_CLASS_TARGETS, *_FILES, "split", "id")


@dataclass
class Roles:
    """By name, which holds for the other splits' tables too."""

    target: list[str]
    # One of these two.
    features: list[str]
    files: str | None
    split: str | None


def find_roles(table: Table, args: TableArgs, kind: LabelKind, is_lenient: bool) -> Roles:
    given = {key: _named(table, args, key) for key in ("target", "inputs", "ignore")}
    if both := set(given["target"]) & {*given["inputs"], *given["ignore"]}:
        problem = f"has {table.shown(min(both))}, which data.args.inputs or ignore has too"
        raise SettingError("data.args.target", f"{problem}. Remove it from one.")
    taken = {column for columns in given.values() for column in columns}
    free = [n for n in range(len(table.names)) if n not in taken and not table.is_empty(n)]
    split = table.column(args.split, "data.args.split") if args.split else _split(table, free)
    free = [column for column in free if column != split]
    files = files_column(table, args, given["inputs"], free, args.images, looks=not is_lenient)
    free = [column for column in free if column != files]
    target = given["target"] or _target(table, free, kind, files is not None, is_lenient)
    features = given["inputs"] if files is None else []
    if files is None and not features:
        features = _features(table, [column for column in free if column not in target])
    roles = [None if column is None else table.name(column) for column in (files, split)]
    return Roles([*map(table.name, target)], [*map(table.name, features)], *roles)


def _named(table: Table, args: TableArgs, key: str) -> list[int]:
    return list(dict.fromkeys(table.column(name, f"data.args.{key}") for name in getattr(args, key)))


def _called(table: Table, columns: list[int], names: tuple[str, ...]) -> list[int]:
    return [column for column in columns if loosely(table.names[column]) in names]


def _split(table: Table, free: list[int]) -> int | None:
    for column in free:
        cells = (cell.lower() for cell in table.peek(column))
        name = loosely(table.names[column])
        if name == "split" or (
            (name in _SPLITS or not table.has_header) and all(cell in SPLIT_WORDS for cell in cells)
        ):
            return column
    return None


def files_column(
    table: Table, args: TableArgs, inputs: list[int], free: list[int], images: str | None, looks: bool = True
) -> int | None:
    """With `looks`, a column of ids is looked up on disk, in `images` or where else files may be."""
    if inputs:
        lists_files = len(inputs) == 1 and (args.images or table.kinds[inputs[0]] != "number")
        return inputs[0] if lists_files and not table.is_empty(inputs[0]) else None
    found = [column for column in free if table.kinds[column] == "file"]
    found = _called(table, found, _FILES) or found
    if looks and not found:
        ids = [n for n in free if _is_named_as_id(table.names[n]) or _called(table, [n], (*_FILES, "name"))]
        found = [n for n in ids if names_files(table.path, table.peek(n), images)][:1]
    if not found:
        # Names with no extension. Beside features, such a column is only their id.
        is_alone = args.images or len(free) + len(args.target) <= 2
        named = _called(table, free, _FILES) or _called(table, free, ("id", "name") if is_alone else ())
        has_features = any(table.kinds[column] == "number" for column in free if column not in named)
        found = named[:1] if is_alone or not has_features else []
    if len(found) > 1 or (args.images and not found):
        problem = f"has {len(found) or 'no'} columns of image files"
        raise InputError(f"{table.path}: {problem}. Name the one to read in data.args.inputs.")
    return found[0] if found else None


def _target(table: Table, free: list[int], kind: LabelKind, lists_files: bool, is_lenient: bool) -> list[int]:
    rest = [column for column in free if not _is_named_as_id(table.names[column])]
    sure = _called(table, free, _SURE_TARGETS)
    if not sure and kind != "regression":
        sure = next((found for name in _CLASS_TARGETS if (found := _called(table, free, (name,)))), [])
        if sure and not (is_lenient or lists_files or _stands_as_a_target(table, sure[0], rest)):
            raise _no_target(table, rest)
    if len(sure) > 1:
        names = listed(map(table.shown, sure))
        raise InputError(f"{table.path}: any of {names} may be the target. Name it in data.args.target.")
    if sure:
        return sure
    for column in _called(table, list(range(len(table.names))), _SURE_TARGETS + _CLASS_TARGETS[:1]):
        if table.is_empty(column):
            cure = "Fill it in, or name another in data.args.target."
            raise InputError(f"{table.path}: column {table.shown(column)} is empty. {cure}")
    if len(rest) < 2 - lists_files:
        names = listed(map(table.shown, range(len(table.names))))
        problem = f"has too few columns for inputs and a target ({names})"
        raise InputError(f"{table.path}: {problem}. Separate them by commas, semicolons, tabs or bars.")
    guess = _guess(table, rest, kind, lists_files, is_lenient)
    if not guess:
        raise _no_target(table, rest)
    if not (lists_files and len(rest) == 1):
        why = "" if table.has_header else " has no header, so its columns are numbered. It"
        message = "%s%s is read with %s as the target. To say so, or to name another, set data.args.target."
        log.warning(message, table.path, why, "column " + listed(map(table.shown, guess)))
    return guess


def _stands_as_a_target(table: Table, column: int, rest: list[int]) -> bool:
    """`class` may be a passenger's. A target is at one end, with no column of 0 and 1 at the other."""
    ends = {*rest[:1], *rest[-1:]}
    return column not in rest or (column in ends and not any(holds_flags(table, n) for n in ends - {column}))


def _no_target(table: Table, columns: list[int]) -> InputError:
    why = "" if table.has_header else " It has no header, so its columns are numbered."
    names = ", ".join(map(table.shown, columns)) if len(columns) <= 40 else listed(map(table.shown, columns))
    choices = f"Set data.args.target to one of: {names}."
    return InputError(f"{table.path}: does not say which column is the target.{why} {choices}")


def _guess(table: Table, rest: list[int], kind: LabelKind, lists_files: bool, by_position: bool) -> list[int]:
    family = [n for n in rest if re.fullmatch(r"(target|label).+|y\d+", loosely(table.names[n]))]
    if {rest[0], rest[-1]} & set(family) and (len(family) == 1 or kind != "classification"):
        return family
    flags = [column for column in rest if holds_flags(table, column)]
    if lists_files and len(flags) > 1 and kind != "regression":
        return flags
    if by_position and kind == "multilabel" and not lists_files and rest[-1] in flags:
        others = set(rest) - set(flags)
        return [column for column in flags if column > max(others)] if others else rest[-1:]
    likely = _called(table, rest, _LIKELY_TARGETS)
    # Beside x, y is a coordinate.
    if likely and not (_called(table, rest, ("x",)) and _called(table, likely, ("y",))):
        return likely[-1:]
    fitting = [column for column in rest if (table.kinds[column] == "number") == (kind == "regression")]
    return fitting if len(fitting) == 1 else rest[-1:] * (by_position or len(rest) == 1)


def holds_flags(table: Table, column: int) -> bool:
    def fit(cells: list[str]) -> bool:
        return all(_FLAG.fullmatch(cell) or cell.lower() in TRUTHS or is_missing(cell) for cell in set(cells))

    return fit(table.peek(column)) and not table.is_empty(column) and fit(table.cells(column))


def _features(table: Table, columns: list[int]) -> list[int]:
    ids = [column for column in columns if _is_named_as_id(table.names[column])]
    if len(columns) - len(ids) > 1:
        ids += [column for column in columns if column not in ids and _counts_rows(table, column)][:1]
    features = [column for column in columns if column not in ids]
    if ids:
        message = "%s: column %s seems to identify rows, and is no feature. To use it, set data.args.inputs."
        log.warning(message, table.path, listed(map(table.shown, ids)))
    if texts := [column for column in features if _holds_only_text(table, column)]:
        example = next(cell for cell in table.cells(texts[0]) if not is_missing(cell))
        problem = f'column {table.shown(texts[0])} holds text ("{example[:40]}"), but features are numbers'
        names = ", ".join(map(table.shown, texts))
        cure = f"Turn it into numbers, or leave such columns out: add [{names}] to data.args.ignore."
        raise InputError(f"{table.path}: {problem}. {cure}")
    if not features:
        cure = "Add columns of numbers or one of image files, or name them in data.args.inputs."
        raise InputError(f"{table.path}: has no inputs beside the target. {cure}")
    return features


def _holds_only_text(table: Table, column: int) -> bool:
    cells = [cell for cell in table.peek(column) if not is_missing(cell)]
    return bool(cells) and not any(map(looks_like_number, cells))


def _is_named_as_id(name: str) -> bool:
    parts = words(name)
    return bool(_IDS.fullmatch(loosely(name))) or "id" in parts[:1] + parts[-1:]


def _counts_rows(table: Table, column: int) -> bool:
    """Whole numbers that all differ, and either leave no gap or are named as a count is."""
    first = table.peek(column)
    if len(set(first)) < len(first) or not all(re.fullmatch(r"\d{1,18}", cell) for cell in first):
        return False
    name = loosely(table.names[column])
    values = {int(cell) for cell in table.cells(column) if re.fullmatch(r"\d{1,18}", cell)}
    has_no_gap = max(values) - min(values) + 1 == len(values) >= _FEWEST_TO_COUNT
    return len(values) == len(table.lines) and (has_no_gap or name in _COUNTERS or name.endswith("id"))
