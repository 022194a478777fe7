"""The source `table`: a list of image files and labels, or numeric features and a target."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from framework.config.data_schema import LabelKind
from framework.config.source_args import TableArgs
from framework.data.image_files import ImageFiles, files_fingerprint
from framework.data.listing import ArrayStore, Labels, Listing, Split
from framework.data.naming import listed
from framework.data.paths import FlatPaths
from framework.data.tables import targets
from framework.data.tables.grid import Table
from framework.data.tables.parts import Part, by_split, complete, whole
from framework.data.tables.places import find_tables, listed_files, why_missing
from framework.data.tables.roles import USUAL_NAMES, Roles, files_column, find_roles, holds_flags
from framework.host.errors import InputError

log = logging.getLogger("crosstrain")


def list_table(root: Path, args: TableArgs, label_kind: LabelKind, is_lenient: bool = False) -> Listing:
    paths = find_tables(root, args.file)
    train = Table(paths["train"], args.encoding, [*args.target, *args.inputs, *args.ignore], USUAL_NAMES)
    roles = find_roles(train, args, label_kind, is_lenient)
    is_one_column, first = len(roles.target) == 1, train.column(roles.target[0])
    has_tags = label_kind == "multilabel" and is_one_column and not holds_flags(train, first)
    is_text = has_tags or (label_kind == "classification" and is_one_column)
    parts = _parts(train, paths, roles, args, is_text, has_tags)
    if not is_text:
        classes, labels = targets.from_numbers(parts, roles.target, label_kind)
    else:
        classes, labels = (targets.from_tags if has_tags else targets.from_classes)(
            parts, roles.target[0], is_lenient
        )
    # Column names are left out, as a table is the same under another header.
    digest, splits = hashlib.sha256(json.dumps([c.casefold() for c in classes if is_text]).encode()), {}
    for name, part in parts.items():
        inputs: ImageFiles | ArrayStore
        if roles.files:
            inputs = _files(part, part.table.column(roles.files), name, args)
            digest.update(_fingerprint(part, inputs).encode())
            if label_kind == "multilabel":
                inputs, labels[name] = _each_file_once(inputs, labels[name])
        else:
            inputs = part.features([part.table.column(feature) for feature in roles.features])
            # Adding zero makes -0 the same as 0.
            digest.update(np.add(inputs.values, 0.0, out=inputs.values).astype("<f8", copy=False).data)
        digest.update(f"{name}{labels[name].shape}".encode() + (labels[name] + 0.0).astype("<f8").tobytes())
        splits[name] = Split(inputs, labels[name], np.arange(len(inputs)))
    return Listing(
        splits, label_kind, classes, digest.hexdigest(), roles.features, facts={"target": roles.target}
    )


def _parts(
    train: Table, paths: dict[str, Path], roles: Roles, args: TableArgs, is_text: bool, has_tags: bool
) -> dict[str, Part]:
    inputs = [roles.files] if roles.files else roles.features
    numeric = [*roles.features, *([] if is_text else roles.target)]
    parts = {}
    for name, path in paths.items():
        table = (
            train if name == "train" else Table(path, args.encoding, inputs, [*roles.target, *USUAL_NAMES])
        )
        lacks_target = all(table.find(one) is None for one in roles.target)
        if name != "train" and lacks_target and len(table.names) < len(train.names):
            _leave_out(name, table, roles)
            continue
        part = whole(table, [table.column(one) for one in numeric], args)
        if roles.split and name == "train":
            parts = by_split(part, table.column(roles.split))
        elif name in parts:
            problem = f"is the {name} split, but {train.path} has such rows too, in column {roles.split}"
            raise InputError(f"{path}: {problem}. Set data.args.file to one table, or ignore that column.")
        else:
            parts[name] = part
    usable = {}
    for name, part in parts.items():
        target = [part.table.column(one) for one in roles.target]
        if name != "train" and all(part.gaps(column).all() for column in target):
            _leave_out(name, part.table, roles)
            continue
        # No tags is a label too.
        needed = [*map(part.table.column, inputs), *([] if has_tags else target)]
        usable[name] = complete(part, needed, args)
    return usable


def _leave_out(split: str, table: Table, roles: Roles) -> None:
    message = "%s: the %s split has no %s, and is left out. `crosstrain predict` takes such a table."
    log.warning(message, table.path, split, listed(roles.target))


def _files(part: Part, column: int, split: str | None, args: TableArgs) -> ImageFiles:
    return listed_files(part.table.path, part.cells(column), split, args.images)


def _fingerprint(part: Part, files: ImageFiles) -> str:
    try:
        return files_fingerprint(files)
    except InputError:
        for row in range(len(files)):
            if problem := why_missing(files, row):
                raise InputError(f"{part.place(row)}: {problem}") from None
        raise


def _each_file_once(files: ImageFiles, marks: Labels) -> tuple[ImageFiles, Labels]:
    """A list may have a row for each of a file's tags."""
    numbers: dict[str, int] = {}
    rows = [numbers.setdefault(name, len(numbers)) for name in files.paths]
    if len(numbers) == len(rows):
        return files, marks
    merged = np.zeros((len(numbers), marks.shape[1]), np.float32)
    np.maximum.at(merged, rows, marks)
    return ImageFiles(files.root, FlatPaths(numbers)), merged


def read_inputs(path: Path, args: TableArgs, columns: Sequence[str]) -> ImageFiles | ArrayStore:
    """From a table that needs no target: the features of these names, or with none, the listed files."""
    table = Table(path, args.encoding, columns or args.inputs, USUAL_NAMES)
    if columns:
        is_bare = not table.has_header and len(table.names) == len(columns)
        found = list(range(len(columns))) if is_bare else [table.column(name) for name in columns]
        return complete(whole(table, found, args), found, args).features(found)
    given = [column for name in args.inputs if (column := table.find(name)) is not None]
    free = [column for column in range(len(table.names)) if not table.is_empty(column)]
    column = files_column(table, TableArgs(), given, free, args.images)
    if column is None:
        raise InputError(
            f"{path}: has no column of image files, which this model needs. Add one called file."
        )
    # The training table's folder of images may not be this one's.
    if args.images and not (path.parent / args.images.replace("\\", "/")).is_dir():
        args = args.model_copy(update={"images": None})
    return _files(complete(whole(table, [], args), [column], args), column, None, args)
