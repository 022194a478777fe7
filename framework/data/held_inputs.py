"""The inputs of a user's dataset, where they can be found without reading a sample: an array, or files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset

from framework.data.digests import as_array, grouped, is_numeric
from framework.data.held import held_by
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, Indices, Listing, Split
from framework.data.paths import FlatPaths
from framework.loader.tools.checks import LABEL_NAMES


class HeldRows(ArrayStore):
    def __init__(self, array: Any, rows: Indices) -> None:
        self.array, self.rows = array, rows
        self.shape, self.holds_images = (len(rows), *array.shape[1:]), array.ndim > 2

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.asarray(as_array(self.array[self.rows[rows]]))

    def piece(self, rows: Indices) -> NDArray[Any]:
        """A little of each row, from few pages of a file. An image's edge may be blank."""
        line = (*(side // 2 for side in self.shape[1:-1]), slice(512))
        return np.asarray(as_array(self.array[(self.rows[rows], *line)]))

    def name(self, row: int) -> str:
        return f"sample {row}"


def listing_of(datasets: Mapping[str, Any]) -> Listing | None:
    """Without labels. None unless the inputs of every split are found."""
    splits = {}
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset) or (store := _inputs_of(dataset)) is None:
            return None
        splits[name] = Split(store, np.zeros(len(store), np.int64), np.arange(len(store)))
    return Listing(splits, "classification", ("",), "")


def _inputs_of(dataset: Any) -> HeldRows | ImageFiles | None:
    try:
        found = grouped(held_by(dataset, np.arange(len(dataset))))
    # Training will report what is wrong with a dataset, and where.
    except Exception:
        return None
    if any(len(pieces) > 1 or len(pieces[0][1]) != len(dataset) for pieces in found.values()):
        return None
    parts = {name: pieces[0] for name, pieces in found.items()}
    if others := [part for part in parts.values() if not is_numeric(part[0])]:
        files = [one for part in others if (one := _files_in(*part))]
        return files[0] if len(files) == 1 else None
    arrays = [
        HeldRows(held, rows)
        for name, (held, rows) in parts.items()
        if isinstance(held, np.ndarray | Tensor) and held.ndim > 1 and name not in LABEL_NAMES
    ]
    largest = max(arrays, key=lambda one: np.prod(one.shape), default=None)
    try:
        return largest if largest and largest[np.arange(1)].size else None
    except Exception:
        return None


def _files_in(held: Any, rows: Indices) -> ImageFiles | None:
    """Paths, or as in torchvision's folders, pairs of a path and a label."""

    def path(row: int) -> Any:
        entry = held[row]
        return (
            entry[0] if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int) else entry
        )

    first = path(int(rows[0]))
    if not (isinstance(first, str | Path) and os.path.isfile(first)):  # noqa: PTH113 - never raises
        return None
    # A file that is listed twice holds several samples, such as the windows of a recording.
    names = [str(path(row)) for row in range(len(held))]
    is_one_each = len(set(names)) == len(names)
    return ImageFiles(Path.cwd(), FlatPaths(names[row] for row in rows.tolist())) if is_one_each else None
