"""Decides what each column of a table is for: by the settings, or else by its name and content."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from framework.config.schema import LabelKind, TableArgs
from framework.data.listing import (
    SPLIT_WORDS,
    SourceRequest,
    join_names,
    normalize_name,
    words,
)
from framework.data.sources.cells import BOOLEANS, is_missing
from framework.data.sources.csv_reader import Column, Table
from framework.data.sources.listed_files import names_files
from framework.data.sources.text_columns import content_of
from framework.host.errors import InputError, SettingError

log = logging.getLogger("crosstrain")

# Column names, normalised, that suggest each role.
_SURE_TARGETS = ("target", "targets", "label", "labels", "tags")
_CLASS_TARGETS = ("class", "classes", "classname", "classlabel", "category", "species", "classid", "labelid")
_LIKELY_TARGETS = ("y", "outcome", "response")
TARGET_NAMES = (*_SURE_TARGETS, *_CLASS_TARGETS, *_LIKELY_TARGETS)
_FILE_COLUMNS = (
    *("file", "filename", "filepath", "fname", "path"),
    *("image", "imagename", "imagepath", "imageid", "img"),
)
_SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition", "phase", "usage")
# These are no features, but no ids to carry through either.
_NO_IDS = re.compile(r"|k?fold|unnamed\d+|level0|indexlevel\d")
_IDS = re.compile(rf"#|idx|uu?id|guid|{_NO_IDS.pattern}")
# These may also name a quantity (NO is nitric oxide), so they count only if the values all differ.
_COUNTERS = ("index", "no", "nr", "num", "number", "row", "rownames", "key", "sample", "serial")
USUAL_NAMES = (*_SURE_TARGETS, *_CLASS_TARGETS, *_FILE_COLUMNS, "split", "id")

_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "postalcode", "plz"}
_PADDED, _LONG = re.compile(r"0\d{2,}"), re.compile(r"\d{8,}")
_FLAG = re.compile(r"[01]([.,]0*([eE]\+00)?)?")
# With fewer rows, consecutive numbers may be chance.
_MIN_ROWS_FOR_COUNTER = 8


@dataclass
class Roles:
    """What each column is for. Columns are given by name, which holds for the other splits' tables too."""

    target: list[str]
    target_holds: str  # "numbers", "classes" or "tags"
    # The inputs: either features, or a column of files.
    features: list[str]
    files: str | None
    # Those of the features that are categories.
    categories: list[str]
    split: str | None
    group: str | None
    id: str | None


def needs_text(names: Iterable[str | None]) -> Callable[[Column], bool]:
    """Whether a column's spelling is likely to matter. A wrong guess only costs a second read of the file."""
    likely = {normalize_name(name) for name in [*names, *_COUNTERS, *_FILE_COLUMNS] if name}
    return lambda column: normalize_name(str(column)) in likely or _is_named_as_id(column)


def find_roles(table: Table, args: TableArgs, request: SourceRequest) -> Roles:
    """Take each role from the settings, or else guess it from the columns' names and content."""
    kind, is_lenient = request.label_kind, request.is_lenient
    target, inputs, ignored, coded = (
        list(dict.fromkeys(table.column(name, f"data.args.{key}") for name in getattr(args, key)))
        for key in ("target", "inputs", "ignore", "categories")
    )
    split, group, row_id = (
        table.column(name, f"data.{key}") if name else None
        for key, name in [("args.split", args.split), ("group", request.data.group), ("args.id", args.id)]
    )
    if both := set(target) & {*inputs, *ignored, group}:
        problem = f"has {min(both)}, which data.args.inputs, data.args.ignore or data.group has too"
        raise SettingError("data.args.target", f"{problem}. Remove it from one.")
    if request.columns:
        coded = [table.column(name) for name in request.categories]
    taken = {*target, *inputs, *ignored}
    free = [column for column in table.columns() if column not in taken and not column.is_empty()]
    split = split or next(filter(_is_split, free), None)
    free = [column for column in free if column != split and column not in coded]
    files = None
    if not (request.columns or set(inputs) & set(coded)):
        others = [column for column in free if column != group or column.kind == "file"]
        files = files_column(table, args, inputs, others, None if is_lenient else args.images or ".")
    free = [column for column in free if column not in (files, group, row_id)]
    target = target or _target_columns(
        table, free, kind, files is not None, is_lenient, bool(coded or inputs)
    )
    features: dict[Column, bool] = {}
    if request.columns:
        # Whatever they hold in this table, and even if they are empty.
        features = {column: column in coded for column in map(table.column, request.columns)}
    elif not files:
        if group in inputs:
            log.warning("%s: column %s is data.group, so it is no feature.", table.path, group)
        found = inputs or sorted({*_without_ids(table, free, target, coded), *coded} - taken - {split})
        found = [column for column in found if column != group]
        features = _features(table, found, coded, bool(inputs))
    holds = "numbers"
    if len(target) == 1 and kind == "classification":
        holds = "classes"
    elif len(target) == 1 and kind == "multilabel" and not _holds_flags(target[0]):
        holds = "tags"
    row_id = id_column(table, args, [*target, *features], files)
    return Roles(
        target=[*map(Column.name, target)],
        target_holds=holds,
        features=[*(request.columns or map(Column.name, features))],
        files=files.name() if files else None,
        categories=[*(request.categories or (column.name() for column in features if features[column]))],
        split=split.name() if split else None,
        group=group.name() if group else None,
        id=str(row_id) if row_id else None,
    )


def _named(columns: list[Column], *names: str) -> list[Column]:
    return [column for column in columns if normalize_name(column.header) in names]


def _is_split(column: Column) -> bool:
    name = normalize_name(column.header)
    may_be_split = name in _SPLIT_COLUMNS or not column.table.has_header
    return name == "split" or (may_be_split and all(cell.lower() in SPLIT_WORDS for cell in column.peek()))


def files_column(
    table: Table, args: TableArgs, inputs: list[Column], free: list[Column], folder: str | None
) -> Column | None:
    """The column of image files, if any. With a `folder`, ids are looked up as file names there."""
    if inputs:
        lists_files = len(inputs) == 1 and (args.images or inputs[0].kind != "number")
        return inputs[0] if lists_files and not inputs[0].is_empty() else None
    found = [column for column in free if column.kind == "file"]
    found = _named(found, *_FILE_COLUMNS) or found
    if folder and not found:
        ids = [one for one in free if _is_named_as_id(one) or _named([one], *_FILE_COLUMNS, "name")]
        found = [column for column in ids if names_files(table.path, column.peek(), folder)][:1]
    if not found:
        # Names with no extension. Beside features, such a column is only their id.
        is_alone = args.images or len(free) + len(args.target) <= 2
        named = _named(free, *_FILE_COLUMNS) or (_named(free, "id", "name") if is_alone else [])
        has_features = any(column.kind == "number" for column in free if column not in named)
        found = named[:1] if is_alone or not has_features else []
    if len(found) > 1 or (args.images and not found):
        problem = f"has {len(found) or 'no'} columns of image files"
        raise InputError(f"{table.path}: {problem}. Name the one to read in data.args.inputs.")
    return found[0] if found else None


def _target_columns(
    table: Table, free: list[Column], kind: LabelKind, lists_files: bool, is_lenient: bool, has_inputs: bool
) -> list[Column]:
    rest = [column for column in free if not _is_named_as_id(column)]
    sure = _named(free, *_SURE_TARGETS)
    if not sure and kind != "regression":
        sure = next((found for name in _CLASS_TARGETS if (found := _named(free, name))), [])
        if sure and not (is_lenient or lists_files or _is_placed_like_a_target(sure[0], rest)):
            raise _no_target(table, rest)
    if len(sure) > 1:
        problem = f"any of {join_names(sure)} may be the target"
        raise InputError(f"{table.path}: {problem}. Name it in data.args.target.")
    if sure:
        return sure
    for column in _named(table.columns(), *_SURE_TARGETS, "class"):
        if column.is_empty():
            hint = "Fill it in, or name another in data.args.target."
            raise InputError(f"{table.path}: column {column} is empty. {hint}")
    if len(rest) < 2 - (lists_files or has_inputs):
        problem = f"has too few columns for inputs and a target ({join_names(table.columns())})"
        raise InputError(f"{table.path}: {problem}. Separate them by commas, semicolons, tabs or bars.")
    guess = _guess_target(rest, kind, lists_files, is_lenient)
    if not guess:
        raise _no_target(table, rest)
    if not (lists_files and len(rest) == 1):
        why = "" if table.has_header else " has no header, so its columns are numbered. It"
        message = "%s%s is read with %s as the target. To say so, or to name another, set data.args.target."
        log.warning(message, table.path, why, f"column {join_names(guess)}")
    return guess


def _is_placed_like_a_target(column: Column, rest: list[Column]) -> bool:
    """`class` may be a passenger's. A target is at one end, with no column of 0 and 1 at the other."""
    ends = {*rest[:1], *rest[-1:]}
    return column not in rest or (column in ends and not any(map(_holds_flags, ends - {column})))


def _no_target(table: Table, columns: list[Column]) -> InputError:
    why = "" if table.has_header else " It has no header, so its columns are numbered."
    join = ", ".join if len(columns) <= 40 else join_names
    hint = f"Set data.args.target to one of: {join(map(str, columns))}."
    return InputError(f"{table.path}: does not say which column is the target.{why} {hint}")


def _guess_target(rest: list[Column], kind: LabelKind, lists_files: bool, by_position: bool) -> list[Column]:
    family = [one for one in rest if re.fullmatch(r"(target|label).+|y\d+", normalize_name(one.header))]
    if {rest[0], rest[-1]} & set(family) and (len(family) == 1 or kind != "classification"):
        return family
    flags = [column for column in rest if _holds_flags(column)]
    if lists_files and len(flags) > 1 and kind != "regression":
        return flags
    if by_position and kind == "multilabel" and not lists_files and rest[-1] in flags:
        others = set(rest) - set(flags)
        return [column for column in flags if column > max(others)] if others else rest[-1:]
    likely = _named(rest, *_LIKELY_TARGETS)
    # Beside x, y is a coordinate.
    if likely and not (_named(rest, "x") and _named(likely, "y")):
        return likely[-1:]
    fitting = [column for column in rest if (column.kind == "number") == (kind == "regression")]
    return fitting if len(fitting) == 1 else rest[-1:] * (by_position or len(rest) == 1)


def _holds_flags(column: Column) -> bool:
    def fit(cells: list[str]) -> bool:
        return all(_FLAG.fullmatch(one) or one.lower() in BOOLEANS or is_missing(one) for one in set(cells))

    if not fit(column.peek()) or column.is_empty():
        return False
    if column.is_plain():
        # Its text would take another read of the file, for each such column.
        return bool(np.isin(np.nan_to_num(column.table.values[:, column.position]), (0, 1)).all())
    return fit(column.cells())


def _without_ids(table: Table, free: list[Column], target: list[Column], coded: list[Column]) -> list[Column]:
    columns = [column for column in free if column not in target]
    ids = [column for column in columns if _is_named_as_id(column)]
    if len(columns) + len(coded) - len(ids) > 1:
        ids += [column for column in columns if column not in ids and _counts_rows(column)][:1]
    if ids:
        message = "%s: column %s seems to identify rows, and is no feature. To use it, set data.args.inputs."
        log.warning(message, table.path, join_names(ids))
    return [column for column in columns if column not in ids]


def _features(
    table: Table, columns: list[Column], coded: list[Column], are_named: bool
) -> dict[Column, bool]:
    """The usable columns, and whether each is a category."""
    features = {}
    for column in columns:
        content = None if column in coded else content_of(column)
        if content in (None, "numbers"):
            features[column] = content is None
        elif content == "categories":
            if _named([column], *_SPLIT_COLUMNS) and _has_train(column):
                hint = "Name it in data.args.split, data.args.categories or data.args.ignore."
                raise InputError(f"{table.path}: column {column} may say each row's split. {hint}")
            features[column] = True
        else:
            example = next(cell for cell in column.cells() if not is_missing(cell))
            problem = f'{table.path}: column {column} seems to hold {content} ("{example[:40]}")'
            hint = "Turn it into numbers, or name it in data.args.categories"
            if are_named:
                raise InputError(f"{problem}. {hint}, or remove it from data.args.inputs.")
            log.warning("%s, and is no feature. %s, data.args.id or data.args.ignore.", problem, hint)
    if not are_named:
        _warn_of_codes(table, [column for column, is_category in features.items() if not is_category])
    if not features:
        hint = "Add columns of features or one of image files, or name them in data.args.inputs."
        raise InputError(f"{table.path}: has no inputs beside the target. {hint}")
    return features


def _has_train(column: Column) -> bool:
    return any(SPLIT_WORDS.get(cell.lower()) == "train" for cell in set(column.cells()))


def _warn_of_codes(table: Table, numbers: list[Column]) -> None:
    if codes := join_names(column for column in numbers if _looks_like_codes(column)):
        hint = "Name it in data.args.categories or data.args.ignore; to keep it so, set data.args.inputs."
        log.warning("%s: column %s seems to hold codes, but is read as numbers. %s", table.path, codes, hint)


def _looks_like_codes(column: Column) -> bool:
    """Such as postcodes, account numbers or 20240131, whose size means little."""
    cells = set(column.peek()) - {""}
    are_long = all(map(_LONG.fullmatch, cells)) and len(set(map(len, cells))) == 1
    return (
        are_long or any(map(_PADDED.fullmatch, cells)) or bool(set(words(column.header)[-1:]) & _CODE_WORDS)
    )


def id_column(table: Table, args: TableArgs, taken: list[Column], files: Column | None) -> Column | None:
    """The column that data.args.id names, or the one called id, or one like it whose values differ."""
    if args.id:
        if not (found := table.find(args.id)):
            log.warning("%s: has no column %s, which data.args.id names.", table.path, args.id)
        return found
    used = {*taken, *_named(table.columns(), *_CLASS_TARGETS, *map(normalize_name, args.target))}
    free = [column for column in table.columns() if column not in used and not column.is_empty()]
    alike = [
        column
        for column in free
        # A file's name without its extension is what a submission calls the sample.
        if (
            _is_named_as_id(column)
            or _named([column], *_COUNTERS)
            or (column == files and column.kind != "file")
        )
        and not _NO_IDS.fullmatch(normalize_name(column.header))
        and len(set(column.peek())) == len(column.peek())
    ]
    return next(iter(_named(free, "id") or sorted(alike, key=lambda column: column != files)), None)


def _is_named_as_id(column: Column) -> bool:
    parts = words(column.header)
    return bool(_IDS.fullmatch(normalize_name(column.header))) or "id" in parts[:1] + parts[-1:]


def _counts_rows(column: Column) -> bool:
    """Whether it holds distinct whole numbers that either leave no gap or are named like a counter."""
    first = column.peek()
    if len(set(first)) < len(first) or not all(re.fullmatch(r"\d{1,18}", cell) for cell in first):
        return False
    name, rows = normalize_name(column.header), len(column.table.lines)
    is_named = name in _COUNTERS or name.endswith("id")
    # Most columns are ruled out here, without their text. The margin is for float64's rounding.
    if column.is_plain() and not is_named and np.ptp(column.table.values[:, column.position]) > rows + 1000:
        return False
    values = {int(cell) for cell in column.cells() if re.fullmatch(r"\d{1,18}", cell)}
    has_no_gap = max(values) - min(values) + 1 == len(values) >= _MIN_ROWS_FOR_COUNTER
    return len(values) == rows and (has_no_gap or is_named)
