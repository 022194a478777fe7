"""Joins the validation set that comes with the data to its training set, for cross-validation."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, FlatPaths, Ids, ImageStore, Indices, Listing, ReadErrors, Split
from framework.data.sources.table import TableRows
from framework.host.errors import SettingError


def with_val_in_train(listing: Listing) -> Listing:
    splits, groups = dict(listing.splits), dict(listing.groups)
    train, val = splits["train"], splits.pop("val")
    inputs = _joined(train.inputs, val.inputs)
    if train.inputs.ids and val.inputs.ids:
        inputs.ids = Ids(
            train.inputs.ids.column, FlatPaths([*train.inputs.ids.values, *val.inputs.ids.values])
        )
    rows = np.concatenate([train.rows, val.rows + len(train.inputs)])
    splits["train"] = Split(inputs, np.concatenate([train.labels, val.labels]), rows)
    if groups:
        groups["train"] = np.concatenate([groups["train"], groups.pop("val")])
    # Data that came with splits still gets no test set by default.
    return replace(listing, splits=splits, groups=groups, default_fraction=0.0)


def _joined(first: ImageStore | ArrayStore, second: ImageStore | ArrayStore) -> ImageStore | ArrayStore:
    if isinstance(first, ImageFiles) and isinstance(second, ImageFiles):
        root = Path(os.path.commonpath([first.root.absolute(), second.root.absolute()]))
        folders = [(one.root.absolute().relative_to(root), one.paths) for one in (first, second)]
        names = FlatPaths((folder / name).as_posix() for folder, paths in folders for name in paths)
        return ImageFiles(root if first.root.is_absolute() else Path(os.path.relpath(root)), names)
    if isinstance(first, TableRows) and isinstance(second, TableRows):
        # Rows of one file keep their line numbers, by which oof.csv names them.
        path, other = (one.name(0).rpartition(":")[0] for one in (first, second))
        if path == other:
            lines = np.concatenate([first.lines, second.lines])
            return TableRows(np.concatenate([first.array, second.array]), path, lines)
    if (
        isinstance(first, ArrayStore)
        and isinstance(second, ArrayStore)
        and first.shape[1:] == second.shape[1:]
    ):
        return _JoinedArrays(first, second)
    hint = "Remove it, or write a source that returns both as train."
    raise SettingError("data.folds", f"needs train and val as one set, but these can't be joined. {hint}")


class _JoinedArrays(ArrayStore):
    def __init__(self, first: ArrayStore, second: ArrayStore) -> None:
        self._first, self._second = first, second
        self.shape, self.holds_images = (len(first) + len(second), *first.shape[1:]), first.holds_images

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        values = np.concatenate([store[own] for store, own, _ in self._pieces(rows)])
        return self._in_order(values, rows)

    def read_with_errors(self, rows: Indices) -> tuple[NDArray[Any], ReadErrors]:
        values, errors = [], ReadErrors()
        for store, own, places in self._pieces(rows):
            found, failed = store.read_with_errors(own)
            values.append(found)
            errors |= {int(places[place]): error for place, error in failed.items()}
        return self._in_order(np.concatenate(values), rows), errors

    def _in_order(self, values: NDArray[Any], rows: Indices) -> NDArray[Any]:
        """`values` has the first store's rows before the second's."""
        return values[np.argsort(np.argsort(rows >= len(self._first), kind="stable"))]

    def _pieces(self, rows: Indices) -> list[tuple[ArrayStore, Indices, Indices]]:
        """Each store that has some of the rows, their numbers in it, and their places in `rows`."""
        count = len(self._first)
        early, late = np.flatnonzero(rows < count), np.flatnonzero(rows >= count)
        pieces = [(self._first, rows[early], early), (self._second, rows[late] - count, late)]
        return [piece for piece in pieces if len(piece[1])] or pieces[:1]

    def name(self, row: int) -> str:
        count = len(self._first)
        return self._first.name(row) if row < count else self._second.name(row - count)
