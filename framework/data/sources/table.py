"""The `table` source: features and a target, or a list of image files and their labels.

In order: find the tables, decide each column's role, read each split's rows, and turn the target into labels.
"""

import hashlib
import json
import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import LabelKind, TableArgs
from framework.data.image_files import ImageFiles, files_fingerprint, is_image_name, paths_in
from framework.data.listing import (
    SPLIT_WORDS,
    SPLITS,
    ClassesAndLabels,
    ClassNames,
    FlatPaths,
    Ids,
    Indices,
    InMemoryArray,
    Labels,
    Listing,
    SourceRequest,
    Split,
    chunks,
    is_numeral,
    join_names,
    normalize_name,
    rank_in_group,
    split_in,
    words,
)
from framework.data.sources.cells import BOOLEANS, ERROR_CELLS, PLACEHOLDERS, Values, is_missing
from framework.data.sources.csv_reader import Column, Table, parse_numbers
from framework.data.sources.text_columns import category_name, content_of, read_categories
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import is_foreign, local_path

log = logging.getLogger("crosstrain")

# Tables are looked for by these groups in turn. The last can't be read, but gets a message that says so.
_SUFFIXES = [(".csv", ".tsv", ".tab"), (".txt",), (".parquet",), (".xlsx", ".xls", ".ods", ".csv.gz")]
_NO_DATA = re.compile(r"readme|licen[cs]e\.txt|sample.?submission", re.IGNORECASE)
# Tried for a listed file that has no extension.
_EXTENSIONS = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".JPG", ".PNG", ".JPEG")
_IMAGE_FOLDERS = ("", "images", "image", "imgs", "img", "photos")
# How many of the listed files are looked up, to find their folder.
_PROBES = 5

# Column names, normalised, that suggest each role.
_SURE_TARGETS = ("target", "targets", "label", "labels", "tags")
_CLASS_TARGETS = ("class", "classes", "classname", "classlabel", "category", "species", "classid", "labelid")
_LIKELY_TARGETS = ("y", "outcome", "response")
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
_USUAL_NAMES = (*_SURE_TARGETS, *_CLASS_TARGETS, *_FILE_COLUMNS, "split", "id")

_CODE_NAME, _PADDED = re.compile(r"(^|_)(zip|plz|(zip|post(al)?)?code)$"), re.compile(r"0\d{2,}")
_FLAG = re.compile(r"[01]([.,]0*([eE]\+00)?)?")
# With fewer rows, consecutive numbers or a last row of sums may be chance.
_MIN_ROWS_FOR_COUNTER, _MIN_ROWS_ABOVE_SUMS = 8, 5
_CELLS_PER_COPY = 1 << 16
# Samples times tags, each of four bytes.
MAX_TAG_CELLS = 1 << 29


class TableRows(InMemoryArray):
    """A table's features. Messages name each row by its file and line."""

    def __init__(self, values: Values, path: str, lines: Indices) -> None:
        super().__init__(values, holds_images=False)
        self._path, self.lines = path, lines

    def name(self, row: int) -> str:
        return f"{self._path}:{self.lines[row]}"


@dataclass
class _Roles:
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


@dataclass(frozen=True)
class _TableSplit:
    """The rows of a table that belong to one split."""

    table: Table
    rows: Indices
    # The columns that have been read into `table.values`: as numbers, or as codes of these categories.
    parsed: set[Column]
    categories: dict[Column, dict[int, str]]

    def where(self, chosen: NDArray[np.bool_]) -> "_TableSplit":
        return replace(self, rows=self.rows[chosen])

    def matrix(self, columns: Sequence[Column]) -> Values:
        return self.table.values[self.rows[:, None], [column.position for column in columns]]

    def cells(self, column: Column) -> list[str]:
        cells = column.cells()
        return cells if len(self.rows) == len(cells) else [cells[row] for row in self.rows.tolist()]

    def place(self, row: int) -> str:
        return self.table.place(int(self.rows[row]))

    def features(self, columns: Sequence[Column], is_last_use: bool) -> TableRows:
        """With `is_last_use`, they may overwrite the table's values, to need only half the memory."""
        values, positions = self.table.values, [column.position for column in columns]
        size = len(self.rows) * len(columns)
        memory = (
            values.reshape(-1)[:size]
            if is_last_use and values.size / 2 < size <= values.size
            else np.empty(size)
        )
        matrix = memory.reshape(len(self.rows), len(columns))
        # No row lands beyond where it was, so none is overwritten before it is read.
        for chunk in chunks(len(self.rows), 1 + _CELLS_PER_COPY // values.shape[1]):
            # Adding zero makes -0 the same as 0.
            np.add(values[self.rows[chunk]].take(positions, axis=1), 0.0, out=matrix[chunk])
        return TableRows(matrix, str(self.table.path), self.table.lines[self.rows])

    def ids(self, column: Column | None) -> Ids | None:
        if column is None:
            return None
        # Training has no use for them, so they are no reason to ask for an encoding.
        cells = column.cells(errors="replace")
        return Ids(str(column), FlatPaths(map(cells.__getitem__, self.rows.tolist())))

    def groups(self, column: Column) -> NDArray[np.str_]:
        cells = self.cells(column)
        names = {cell: category_name(cell) for cell in set(cells)}
        return np.array([names[cell] for cell in cells])

    def missing(self, column: Column) -> NDArray[np.bool_]:
        if column in self.parsed:
            return np.asarray(np.isnan(self.table.values[self.rows, column.position]))
        cells = self.cells(column)
        distinct = set(cells)
        absent = {cell for cell in distinct if cell.lower() in ERROR_CELLS}
        placeholders = {cell for cell in distinct if cell.lower() in PLACEHOLDERS}
        # Among words, NA may be North America.
        if (others := distinct - absent - placeholders) and not all(map(is_numeral, others)):
            placeholders = set()
        return np.fromiter(map((absent | placeholders).__contains__, cells), np.bool_, len(cells))


def list_table(request: SourceRequest) -> Listing:
    data, root, label_kind, is_lenient = request[:4]
    args = TableArgs.model_validate(data.args)
    paths = _find_tables(root, args.file)
    known = [*args.target, *args.inputs, *args.ignore, *args.categories, *filter(None, [args.id, data.group])]
    texts = [*args.categories, *(request.categories or ()), args.id, data.group]
    if label_kind != "regression" and len(args.target) < 2:
        texts += args.target or [*_SURE_TARGETS, *_CLASS_TARGETS, *_LIKELY_TARGETS]
    train = _read_table(paths["train"], args, known, _USUAL_NAMES, texts)
    roles = _find_roles(train, args, request)
    parts = _read_splits(train, paths, roles, args)
    # The fingerprint leaves out column names, as a table is the same under another header.
    if roles.target_holds == "numbers":
        classes, labels = _labels_from_numbers(parts, roles.target, label_kind)
        digest = hashlib.sha256(b"[]")
    else:
        read = _labels_from_tags if roles.target_holds == "tags" else _labels_from_classes
        classes, labels = read(parts, roles.target[0], is_lenient)
        digest = hashlib.sha256(json.dumps([name.casefold() for name in classes]).encode())
    # Train comes last, as the other splits may be rows of its table.
    features = {
        name: part.features([*map(part.table.column, roles.features)], name == "train" or part.table != train)
        for name, part in reversed(parts.items())
        if not roles.files
    }
    splits, groups = {}, {}
    categories: dict[str, dict[int, str]] = {name: {} for name in roles.categories}
    for name, part in parts.items():
        inputs: ImageFiles | TableRows
        if roles.files:
            cells = part.cells(part.table.column(roles.files))
            inputs = _listed_files(part.table.path, cells, name, args.images)
            try:
                digest.update(files_fingerprint(inputs).encode())
            except InputError:
                _refuse_missing_file(part, inputs)
                raise
            if label_kind == "multilabel":
                part, inputs, labels[name] = _each_file_once(part, inputs, labels[name])
        else:
            inputs = features[name]
            digest.update(inputs.array.astype("<f8", copy=False).data)
        digest.update(f"{name}{labels[name].shape}".encode() + (labels[name] + 0.0).astype("<f8").tobytes())
        inputs.ids = part.ids(part.table.find(roles.id) if roles.id else None)
        splits[name] = Split(inputs, labels[name], np.arange(len(inputs)))
        if roles.group:
            groups[name] = part.groups(part.table.column(roles.group))
        for feature, names in categories.items():
            names.update(part.categories[part.table.column(feature)])
    fingerprint, facts = digest.hexdigest(), {"target": roles.target}
    return Listing(splits, label_kind, classes, fingerprint, roles.features, categories, groups, facts=facts)


def read_table_inputs(
    path: Path, args: TableArgs, columns: Sequence[str], categories: Collection[str] = ()
) -> ImageFiles | TableRows:
    """Read inputs for prediction: the features named `columns`, or if there are none, the listed files."""
    table = _read_table(path, args, columns or args.inputs, _USUAL_NAMES, [*categories, args.id])
    store: ImageFiles | TableRows
    if columns:
        is_bare = not table.has_header and len(table.names) == len(columns)
        found = table.columns() if is_bare else [table.column(name) for name in columns]
        coded = [column for column, name in zip(found, columns, strict=True) if name in categories]
        part = _complete_rows(_all_rows(table, found, coded, args), found, [], args)
        store = part.features(found, is_last_use=True)
        store.ids = None if is_bare else part.ids(_id_column(table, args, found, None))
        return store
    given = [column for name in args.inputs if (column := table.find(name))]
    free = [column for column in table.columns() if not column.is_empty()]
    column = _files_column(table, TableArgs(), given, free, args.images or ".")
    if column is None:
        problem = "has no column of image files, which this model needs"
        raise InputError(f"{path}: {problem}. Add one called file.")
    # The training table's folder of images may not be this one's.
    is_here = args.images and (path.parent / args.images.replace("\\", "/")).is_dir()
    part = _complete_rows(_all_rows(table, [], [], args), [], [column], args)
    store = _listed_files(path, part.cells(column), None, args.images if is_here else None)
    store.ids = part.ids(_id_column(table, args, [], column))
    return store


def _read_table(
    path: Path, args: TableArgs, known: Sequence[str], usual: Sequence[str], texts: Iterable[str | None]
) -> Table:
    """`texts` names the columns whose spelling is likely to matter, which saves reading the file twice."""
    names = {normalize_name(name) for name in [*texts, *_COUNTERS, *_FILE_COLUMNS] if name}

    def needs_text(column: Column) -> bool:
        return normalize_name(str(column)) in names or _is_named_as_id(column)

    return Table(path, args.encoding, known, usual, needs_text)


def _find_tables(root: Path, file: str | None) -> dict[str, Path]:
    """The table of each split: `root` itself, `file` in it, or those whose name or folder gives a split."""
    if not os.path.exists(root):  # noqa: PTH110 - never raises
        hint = suggestion(root.name, _names_beside(root)) or "Name a table or its folder."
        raise SettingError("data.root", f"is {root}, which does not exist. {hint}")
    if not root.is_dir():
        if file:
            raise SettingError("data.args.file", f"has no use, as data.root is the file {root}. Remove it.")
        return {"train": root}
    tables = _tables_in(root)
    if file:
        if not os.path.isfile(path := root / local_path(file)):  # noqa: PTH113
            hint = suggestion(file, (one.name for one in tables)) or "Give its path from data.root."
            raise SettingError("data.args.file", f"names {path}, which does not exist. {hint}")
        return {"train": path}
    named = [(split_in(path.stem)[0], path) for path in tables]
    if not tables:
        folders = [(split_in(one.name), one) for one in paths_in(root) if one.is_dir()]
        named = [(split, path) for (split, rest), one in folders if not rest for path in _tables_in(one)]
    splits = {split: path for split, path in named if split}
    if "train" in splits and len(splits) == sum(bool(split) for split, _ in named):
        return {split: splits[split] for split in SPLITS if split in splits}
    if len(named) == 1:
        return {"train": named[0][1]}
    if not named:
        problem = f"is {root}, which holds no .csv, .tsv or .parquet file"
        raise SettingError("data.root", f"{problem}. Name the table itself.")
    names = join_names(path.relative_to(root).as_posix() for _, path in named)
    hint = "Name one in data.args.file, or keep one each with train, val and test in its name."
    raise InputError(f"{root}: holds several tables ({names}). {hint}")


def _tables_in(folder: Path) -> list[Path]:
    names = [path for path in paths_in(folder) if not (is_image_name(path.name) or _NO_DATA.match(path.name))]
    for suffixes in _SUFFIXES:
        if found := [path for path in names if path.name.lower().endswith(suffixes) and path.is_file()]:
            return found
    return []


def _names_beside(path: Path) -> list[str]:
    """The names in the path's folder, for a hint. Empty if that can't be read."""
    try:
        return [one.name for one in paths_in(path.parent)]
    except InputError:
        return []


def _find_roles(table: Table, args: TableArgs, request: SourceRequest) -> _Roles:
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
    if request.categories is not None:
        coded = [table.column(name) for name in request.categories]
    taken = {*target, *inputs, *ignored}
    free = [column for column in table.columns() if column not in taken and not column.is_empty()]
    split = split or next(filter(_is_split, free), None)
    free = [column for column in free if column != split and column not in coded]
    files = None
    if not set(inputs) & set(coded):
        others = [column for column in free if column != group or column.kind == "file"]
        files = _files_column(table, args, inputs, others, None if is_lenient else args.images or ".")
    free = [column for column in free if column not in (files, group, row_id)]
    target = target or _target_columns(
        table, free, kind, files is not None, is_lenient, bool(coded or inputs)
    )
    features: dict[Column, bool] = {}
    if not files:
        if group in inputs:
            log.warning("%s: column %s is data.group, so it is no feature.", table.path, group)
        found = inputs or sorted({*_without_ids(table, free, target, coded), *coded} - taken - {split})
        found = [column for column in found if column != group]
        features = _features(table, found, coded, bool(inputs), request.categories is None)
    holds = "numbers"
    if len(target) == 1 and kind == "classification":
        holds = "classes"
    elif len(target) == 1 and kind == "multilabel" and not _holds_flags(target[0]):
        holds = "tags"
    row_id = _id_column(table, args, [*target, *features], files)
    return _Roles(
        target=[*map(Column.name, target)],
        target_holds=holds,
        features=[*map(Column.name, features)],
        files=files.name() if files else None,
        categories=[column.name() for column, is_category in features.items() if is_category],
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


def _files_column(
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
        found = [column for column in ids if _names_files(table.path, column.peek(), folder)][:1]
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
    table: Table, columns: list[Column], coded: list[Column], are_named: bool, is_new: bool
) -> dict[Column, bool]:
    """The usable columns, and whether each is a category. A trained model has none but the `coded` ones."""
    features = {}
    for column in columns:
        content = None if column in coded else content_of(column)
        if content in (None, "numbers") or (are_named and not is_new):
            features[column] = content is None
        elif content == "categories" and is_new:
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
    if is_new and not are_named:
        _warn_of_codes([column for column, is_category in features.items() if not is_category])
    if not features:
        hint = "Add columns of features or one of image files, or name them in data.args.inputs."
        raise InputError(f"{table.path}: has no inputs beside the target. {hint}")
    return features


def _has_train(column: Column) -> bool:
    return any(SPLIT_WORDS.get(cell.lower()) == "train" for cell in set(column.cells()))


def _warn_of_codes(columns: list[Column]) -> None:
    """A postcode is written as a number, but its size means nothing."""
    codes = [
        column
        for column in columns
        if _CODE_NAME.search("_".join(words(column.header))) or any(map(_PADDED.fullmatch, column.peek()))
    ]
    if codes:
        message = "%s: column %s seems to hold codes, and is read as quantities. %s"
        hint = "Name it in data.args.categories, or if they are quantities, in data.args.inputs."
        log.warning(message, codes[0].table.path, join_names(codes), hint)


def _id_column(table: Table, args: TableArgs, taken: list[Column], files: Column | None) -> Column | None:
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


def _read_splits(
    train: Table, paths: dict[str, Path], roles: _Roles, args: TableArgs
) -> dict[str, _TableSplit]:
    inputs = [roles.files] if roles.files else roles.features
    numeric = [*roles.features, *(roles.target if roles.target_holds == "numbers" else [])]
    texts = [*roles.categories, roles.group, roles.id, *(set(roles.target) - set(numeric))]
    unlabelled = "%s: the %s split has no %s, and is left out. `crosstrain predict` takes such a table."
    usual, parts = [*roles.target, *_USUAL_NAMES], {}
    for name, path in paths.items():
        table = train if name == "train" else _read_table(path, args, inputs, usual, texts)
        if not any(map(table.find, roles.target)) and len(table.names) < len(train.names):
            log.warning(unlabelled, path, name, join_names(roles.target))
            continue
        coded = [table.column(one) for one in roles.categories]
        part = _all_rows(table, [table.column(one) for one in numeric], coded, args)
        if roles.split and name == "train":
            parts = _by_split(part, table.column(roles.split), args)
        elif name in parts:
            problem = f"is the {name} split, but {train.path} has such rows too, in column {roles.split}"
            raise InputError(f"{path}: {problem}. Set data.args.file to one table, or ignore that column.")
        else:
            parts[name] = part
    usable = {}
    for name, part in parts.items():
        target = [part.table.column(one) for one in roles.target]
        if name != "train" and all(part.missing(column).all() for column in target):
            log.warning(unlabelled, part.table.path, name, join_names(roles.target))
            continue
        # An empty cell is a valid list of tags.
        needed = [roles.files, *([] if roles.target_holds == "tags" else roles.target), roles.group]
        features = [part.table.column(one) for one in roles.features]
        usable[name] = _complete_rows(part, features, [part.table.column(one) for one in needed if one], args)
    return usable


def _all_rows(table: Table, columns: list[Column], coded: list[Column], args: TableArgs) -> _TableSplit:
    """All of a table as one split, with `columns` parsed: the `coded` as categories, the rest as numbers."""
    numeric = [column for column in columns if column not in coded]
    parse_numbers(table, numeric, args.decimal)
    if len(table.lines) > _MIN_ROWS_ABOVE_SUMS and _ends_with_sums(
        [table.values[:, one.position] for one in numeric]
    ):
        raise InputError(f"{table.place(-1)}: holds the sums of the rows above. Delete it.")
    categories = {}
    table.restore_text(coded)
    for column in coded:
        table.values[:, column.position], categories[column] = read_categories(column)
    return _TableSplit(table, np.arange(len(table.lines)), {*columns, *coded}, categories)


def _ends_with_sums(columns: list[Values]) -> bool:
    filled = [values for values in columns if not np.isnan(values[-1])]
    with np.errstate(all="ignore"):
        fit = all(np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-6, atol=0) for values in filled)
    # A single matching column, or a sum that comes from a single row, may be chance.
    if len(filled) < 2 or not fit:
        return False
    return any(abs(values[-1]) > np.nanmax(np.abs(values[:-1]), initial=0) for values in filled)


def _by_split(whole: _TableSplit, column: Column, args: TableArgs) -> dict[str, _TableSplit]:
    """Divide a whole table's rows by the split that `column` names."""
    whole = _complete_rows(whole, [], [column], args)
    splits = np.array([SPLIT_WORDS.get(cell.lower(), "") for cell in whole.cells(column)])
    if "" in splits:
        hint = "Write one of them, or leave the column out with data.args.ignore."
        raise column.error(whole.rows[(splits == "").argmax()], f"is not train, val or test. {hint}")
    if "train" not in splits:
        raise InputError(f"{whole.table.path}: no row has train in column {column}. Add some.")
    return {name: whole.where(splits == name) for name in SPLITS if name in splits}


def _complete_rows(
    part: _TableSplit, features: list[Column], needed: list[Column], args: TableArgs
) -> _TableSplit:
    """Drop or refuse the rows with a gap that won't be filled. Those in the `needed` columns never are."""
    columns = needed if args.missing == "fill" else [*features, *needed]
    gaps = {column: part.missing(column) for column in columns}
    lacking = np.logical_or.reduce(list(gaps.values()))
    count, row = int(lacking.sum()), int(lacking.argmax())
    if not count:
        return part
    if args.missing != "raise" and count < len(part.rows):
        lines = join_names(part.table.lines[part.rows[lacking]].tolist())
        names = join_names(column for column, gap in gaps.items() if gap.any())
        message = "%s: %d row(s) lack a value, and are left out: line %s. The gaps are in column %s."
        log.warning(message, part.table.path, count, lines, names)
        return part.where(~lacking)
    column = next(column for column, gap in gaps.items() if gap[row])
    cell = part.cells(column)[row]
    problem = f'has "{cell}" for a value' if cell else "has no value"
    if count == len(part.rows):
        hint = "No row is complete: fill them in, or leave the column out with data.args.ignore."
    else:
        hint = f"Fill it in, or set data.args.missing=skip to leave out the {count} such row(s)."
    raise InputError(f"{part.place(row)}: column {column} {problem}. {hint}")


def _labels_from_numbers(
    parts: Mapping[str, _TableSplit], names: Sequence[str], kind: LabelKind
) -> ClassesAndLabels:
    """Labels from numeric columns: one for each quantity, label or one-hot class."""
    labels = {}
    for split, part in parts.items():
        columns = [part.table.column(name) for name in names]
        values = part.matrix(columns)
        if kind == "regression":
            wrong, problem = np.abs(values) > np.finfo(np.float32).max, "is too large for a target. Scale it."
        else:
            wrong = (values != 0) & (values != 1)
            problem = "is not 0 or 1. Correct it, or to predict quantities, set task.name=regression."
        if wrong.any():
            row, place = map(int, np.argwhere(wrong)[0])
            raise columns[place].error(part.rows[row], problem)
        if kind == "classification" and (odd := values.sum(1) != 1).any():
            row = int(odd.argmax())
            hint = "Mark exactly one class, or to allow any number, set task.name=multilabel."
            raise InputError(f"{part.place(row)}: has a 1 in {values[row].sum():.0f} of the targets. {hint}")
        order = np.argsort(np.argsort(names))
        labels[split] = order[values.argmax(1)] if kind == "classification" else values.astype(np.float32)
    return sorted(names) if kind == "classification" else list(names), labels


def _labels_from_classes(parts: Mapping[str, _TableSplit], name: str, is_lenient: bool) -> ClassesAndLabels:
    cells = {split: part.cells(part.table.column(name)) for split, part in parts.items()}
    classes, path = ClassNames(cells["train"], is_lenient), parts["train"].table.path
    classes.check_for_classification(f"{path}: column {name}")
    _warn_of_placeholders(path, classes)
    if lists := [one for one in classes.names if re.search(r"\w ?[;|] ?\w", one)]:
        log.warning('%s: "%s" is read as one class. For several, set task.name=multilabel.', path, lists[0])
    return classes.names, {split: classes.numbers(cells[split], part.place) for split, part in parts.items()}


def _labels_from_tags(parts: Mapping[str, _TableSplit], name: str, is_lenient: bool) -> ClassesAndLabels:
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
    labels = {}
    for split, part in parts.items():
        if wrong := [row for row, cell in enumerate(cells[split]) if cell and cell.lower() in ERROR_CELLS]:
            problem = "is no tag. Correct it; for no tags, leave it empty."
            raise part.table.column(name).error(part.rows[wrong[0]], problem)
        labels[split] = _multi_hot([tags[cell] for cell in cells[split]], classes, part.place)
    return classes.names, labels


def _warn_of_placeholders(path: Path, classes: ClassNames) -> None:
    if doubtful := [one for one in classes.names if one.lower() in PLACEHOLDERS - {"none", "-"}]:
        message = "%s: %s is read as a class. If it means that the label is unknown, empty those cells."
        log.warning(message, path, join_names(doubtful))


def _tags(cell: str, separator: str) -> list[str]:
    # As Python and JSON write a list.
    inner = cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell
    tags = (tag.strip().strip("'\"") if inner != cell else tag.strip() for tag in re.split(separator, inner))
    return [tag for tag in tags if tag]


def _multi_hot(tags: list[list[str]], classes: ClassNames, place: Callable[[int], str]) -> Labels:
    rows = np.repeat(np.arange(len(tags)), [len(own) for own in tags])
    marks = np.zeros((len(tags), len(classes.names)), np.float32)
    marks[rows, classes.numbers(list(chain(*tags)), lambda number: place(int(rows[number])))] = 1
    return marks


def _listed_files(table: Path, cells: Sequence[str], split: str | None, images: str | None) -> ImageFiles:
    """Find the files that a table lists: with either kind of slash, and perhaps no folder or extension."""
    names = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
    start = table.parent / local_path(images) if images else table.parent
    if not os.path.isdir(start):  # noqa: PTH112
        hint = f"Give it from {table.parent}."
        raise SettingError("data.args.images", f"names {start}, which is no folder. {hint}")
    probes, split = names[:: -(-len(names) // _PROBES)], split or split_in(table.stem)[0]
    beside = _folder_beside_train(start, table, split, probes) if images else None
    folder = beside or _find_folder(start, table, split, probes)
    if folder != start:
        log.warning("%s: the files that it lists are read from %s.", table, folder)
    own = f"{folder.absolute().as_posix()}/"
    names = [name.removeprefix(own) for name in names]
    # Only names that may be spelled differently on disk are looked up now.
    sure = (
        name if name.isascii() and is_image_name(name) else _on_disk(folder, name) or name for name in names
    )
    return ImageFiles(folder, FlatPaths(sure))


def _names_files(table: Path, cells: Sequence[str], folder: str) -> bool:
    """Whether these ids, with an extension added, are images in a folder where `_listed_files` looks."""
    start, probes = table.parent / local_path(folder), cells[:: -(-len(cells) // _PROBES)]
    splits = ("train", split_in(table.stem)[0]) if start.is_dir() else ()
    folders = {one for split in splits for one in chain(*_candidate_folders(start, split))}
    return any(all(is_image_name(_on_disk(one, name) or "") for name in probes) for one in folders)


def _folder_beside_train(start: Path, table: Path, split: str | None, probes: Sequence[str]) -> Path | None:
    """If data.args.images names the training images, find this split's folder, which may reuse names."""
    below = [one for one in (start, *start.parents) if table.parent in one.parents]
    named = next((one for one in below if split_in(one.name)[0] == "train"), None)
    if split == "train" or named is None:
        return None
    wanted, inner = [split] if split else ["val", "test"], start.relative_to(named)
    others = [one for one in paths_in(named.parent) if split_in(one.name)[0] in wanted]
    holders = [one for one in others if any(_on_disk(one / inner, name) for name in probes)]
    if len(holders) > 1 or (holders and split is None and any(_on_disk(start, name) for name in probes)):
        hint = "Put the split in the table's name, as in test.csv."
        raise _in_several_folders(table, [named, *holders], hint)
    return holders[0] / inner if holders else None


def _find_folder(start: Path, table: Path, split: str | None, probes: Sequence[str]) -> Path:
    """The likeliest folder that holds some of the files, or else `start`."""
    for alike in _candidate_folders(start, split):
        holders = [one for one in alike if any(_on_disk(one, name) for name in probes)]
        # Masks, or another class, may have the same names.
        usual = [one for one in holders if split_in(one.name)[1] in _IMAGE_FOLDERS] or holders
        if len(usual) > 1:
            hint = "Name one in data.args.images, or write it before each file."
            raise _in_several_folders(table, usual, hint)
        if usual:
            return usual[0]
    return start


def _in_several_folders(table: Path, folders: list[Path], hint: str) -> InputError:
    names = join_names(one.name for one in folders)
    return InputError(f"{table}: lists files that several folders hold ({names}). {hint}")


def _candidate_folders(start: Path, split: str | None) -> Iterator[list[Path]]:
    """Groups of folders to try, likeliest first. Not another split's: each may hold its own 1.jpg."""
    yield [start]
    inner = [one for one in paths_in(start) if not is_image_name(one.name) and one.is_dir()]
    yield [one for one in inner if split and split_in(one.name)[0] == split]
    yield [one for one in inner if not split_in(one.name)[0]]
    yield [one for one in inner if split == "val" and split_in(one.name)[0] == "train"]
    yield [start.absolute().parent]


def _on_disk(folder: Path, name: str) -> str | None:
    """The name as it is spelled on disk, with its extension, or None if there is no such file."""
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    endings = ("",) if is_image_name(name) else (*_EXTENSIONS, "")
    tries = (form + ending for ending in endings for form in forms)
    return next((one for one in tries if os.path.isfile(folder / one)), None)  # noqa: PTH113


def _refuse_missing_file(part: _TableSplit, files: ImageFiles) -> None:
    """Raise if a listed file does not exist, with its line in the table."""
    row = next((row for row in range(len(files)) if not os.path.isfile(files.path(row))), None)  # noqa: PTH113
    if row is None:
        return
    name, path = files.paths[row], files.path(row)
    problem, hint = f"lists the file {path}, which does not exist", "Put it back, or delete the row."
    if is_foreign(name):
        problem, hint = f"lists {name}, a place on a Windows drive", "Write paths from the table's folder."
    elif alike := [one for one in _names_beside(path) if one.casefold() == path.name.casefold()]:
        hint = f"Letter case counts here: write {alike[0]}."
    elif row == 0:
        hint = "Write paths from the table's folder, or name the files' folder in data.args.images."
    raise InputError(f"{part.place(row)}: {problem}. {hint}") from None


def _each_file_once(
    part: _TableSplit, files: ImageFiles, marks: Labels
) -> tuple[_TableSplit, ImageFiles, Labels]:
    """Merge the rows of a file that is listed once for each of its tags."""
    numbers: dict[str, int] = {}
    rows = [numbers.setdefault(name, len(numbers)) for name in files.paths]
    if len(numbers) == len(rows):
        return part, files, marks
    merged = np.zeros((len(numbers), marks.shape[1]), np.float32)
    np.maximum.at(merged, rows, marks)
    return part.where(rank_in_group(np.array(rows)) == 0), ImageFiles(files.root, FlatPaths(numbers)), merged
