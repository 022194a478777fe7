"""Joins the validation set that comes with the data to its training set, for cross-validation."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.image_files import ImageFiles
from framework.data.listing import (
    ArrayStore,
    FlatPaths,
    ImageStore,
    Indices,
    Listing,
    ReadErrors,
    Split,
    UnreadableSampleError,
)
from framework.host.errors import SettingError


def with_val_in_train(listing: Listing) -> Listing:
    splits, groups = dict(listing.splits), dict(listing.groups)
    train, val = splits["train"], splits.pop("val")
    inputs = _joined(train.inputs, val.inputs)
    if (ids := train.inputs.ids) and val.inputs.ids:
        inputs.ids = ids._replace(values=FlatPaths([*ids.values, *val.inputs.ids.values]))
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
    if isinstance(first, ArrayStore) and isinstance(second, ArrayStore):
        return _JoinedArrays(first, second)
    hint = "Remove it, or write a source that returns both as train."
    raise SettingError("data.folds", f"needs train and val as one set, but these can't be joined. {hint}")


class _JoinedArrays(ArrayStore):
    def __init__(self, first: ArrayStore, second: ArrayStore) -> None:
        self._first, self._second = first, second
        self.shape, self.holds_images = (len(first) + len(second), *first.shape[1:]), first.holds_images

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        values, errors = self.read_with_errors(rows)
        if errors:
            raise UnreadableSampleError(errors[min(errors)])
        return values

    def read_with_errors(self, rows: Indices) -> tuple[NDArray[Any], ReadErrors]:
        count = len(self._first)
        early, late = np.flatnonzero(rows < count), np.flatnonzero(rows >= count)
        first, in_first = self._first.read_with_errors(rows[early])
        second, in_second = self._second.read_with_errors(rows[late] - count)
        places = np.concatenate([early, late])
        errors = in_first | {len(early) + place: error for place, error in in_second.items()}
        values = np.concatenate([first, second])[np.argsort(places)]
        return values, {int(places[place]): error for place, error in errors.items()}

    def name(self, row: int) -> str:
        count = len(self._first)
        return self._first.name(row) if row < count else self._second.name(row - count)
