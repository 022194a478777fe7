"""The `table` source: features and a target, or a list of image files and their labels.

In order: find the tables, decide each column's role, read each split's rows, and turn the target into labels.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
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
    rank_in_group,
    split_in,
)
from framework.data.sources.cells import ERROR_CELLS, PLACEHOLDERS, Values
from framework.data.sources.column_roles import (
    TARGET_NAMES,
    USUAL_NAMES,
    Roles,
    files_column,
    find_roles,
    id_column,
    needs_text,
)
from framework.data.sources.csv_reader import Column, Table
from framework.data.sources.listed_files import listed_files
from framework.data.sources.number_columns import parse_numbers
from framework.data.sources.text_columns import category_name, read_categories
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import is_foreign, local_path

log = logging.getLogger("crosstrain")

# Tables are looked for by these groups in turn. The last can't be read, but gets a message that says so.
_SUFFIXES = [(".csv", ".tsv", ".tab"), (".txt",), (".parquet",), (".xlsx", ".xls", ".ods", ".csv.gz")]
_NO_DATA = re.compile(r"readme|licen[cs]e\.txt|sample.?submission", re.IGNORECASE)
# With fewer rows, a last row of sums may be chance.
_MIN_ROWS_ABOVE_SUMS = 5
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
        if not (gaps := absent | placeholders):
            return np.zeros(len(cells), np.bool_)
        return np.fromiter(map(gaps.__contains__, cells), np.bool_, len(cells))


def list_table(request: SourceRequest) -> Listing:
    data, root, label_kind, is_lenient = request[:4]
    args = TableArgs.model_validate(data.args)
    paths = _find_tables(root, args.file)
    known = [*args.target, *args.inputs, *args.ignore, *args.categories, *filter(None, [args.id, data.group])]
    texts = [*args.categories, *request.categories, args.id, data.group]
    if label_kind != "regression" and len(args.target) < 2:
        texts += args.target or TARGET_NAMES
    train = Table(paths["train"], args.encoding, known, USUAL_NAMES, needs_text(texts))
    roles = find_roles(train, args, request)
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
            inputs = listed_files(part.table.path, cells, name, args.images)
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
    table = Table(
        path, args.encoding, columns or args.inputs, USUAL_NAMES, needs_text([*categories, args.id])
    )
    store: ImageFiles | TableRows
    if columns:
        is_bare = not table.has_header and len(table.names) == len(columns)
        found = table.columns() if is_bare else [table.column(name) for name in columns]
        coded = [column for column, name in zip(found, columns, strict=True) if name in categories]
        part = _complete_rows(_all_rows(table, found, coded, args), found, [], args)
        store = part.features(found, is_last_use=True)
        store.ids = None if is_bare else part.ids(id_column(table, args, found, None))
        return store
    given = [column for name in args.inputs if (column := table.find(name))]
    free = [column for column in table.columns() if not column.is_empty()]
    column = files_column(table, TableArgs(), given, free, args.images or ".")
    if column is None:
        problem = "has no column of image files, which this model needs"
        raise InputError(f"{path}: {problem}. Add one called file.")
    # The training table's folder of images may not be this one's.
    is_here = args.images and (path.parent / args.images.replace("\\", "/")).is_dir()
    part = _complete_rows(_all_rows(table, [], [], args), [], [column], args)
    store = listed_files(path, part.cells(column), None, args.images if is_here else None)
    store.ids = part.ids(id_column(table, args, [], column))
    return store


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


def _read_splits(
    train: Table, paths: dict[str, Path], roles: Roles, args: TableArgs
) -> dict[str, _TableSplit]:
    inputs = [roles.files] if roles.files else roles.features
    numeric = [*roles.features, *(roles.target if roles.target_holds == "numbers" else [])]
    texts = [*roles.categories, roles.group, roles.id, *(set(roles.target) - set(numeric))]
    unlabelled = "%s: the %s split has no %s, and is left out. `crosstrain predict` takes such a table."
    usual, parts = [*roles.target, *USUAL_NAMES], {}
    for name, path in paths.items():
        table = train if name == "train" else Table(path, args.encoding, inputs, usual, needs_text(texts))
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
