"""Finds the arrays and lists in a user's dataset that have an entry for each sample."""

import re
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from framework.data.digests import BUDGET, MOST_FIELDS, entries_of
from framework.data.listing import Indices
from framework.loader.parts import parts_of

SPREAD_ROWS = 512


def size_of(dataset: Any) -> int | None:
    return len(dataset) if isinstance(dataset, Sized) else None


def held_by(dataset: Any, rows: Indices, name: str = "", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """What has an entry for each sample, with the `rows` that the split takes from it."""
    if isinstance(dataset, Subset):
        rows = np.asarray(take(dataset.indices, rows), np.int64) % (size_of(dataset.dataset) or 1)
        yield from held_by(dataset.dataset, rows, name, depth)
    elif isinstance(dataset, ConcatDataset):
        owners = np.searchsorted(dataset.cumulative_sizes, rows, "right")
        order = np.argsort(owners, kind="stable")
        shares = np.split(rows[order], np.searchsorted(owners[order], range(1, len(dataset.datasets))))
        for part, end, share in zip(dataset.datasets, dataset.cumulative_sizes, shares, strict=True):
            yield from held_by(part, share - end + (size_of(part) or 0), name, depth) if len(share) else ()
    elif isinstance(dataset, list | tuple | np.ndarray | Tensor):
        yield name.lstrip(".") or "dataset", (dataset, rows)
    else:
        # A cache may start as np.empty, which holds anything.
        waiting = [part for part in parts_of(dataset) if not re.search("cache|buffer", part[0])]
        for label, value in {id(value): (label, value) for label, value in waiting}.values():
            yield from _found_in(value, len(dataset), rows, name + label, depth)


def _found_in(value: Any, size: int, rows: Indices, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim > 0)
    wrapped = isinstance(value, Dataset) or (
        hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
    )
    if listed and len(value) == size:
        yield from held_by(value, rows, name, depth)
    elif isinstance(value, list | tuple | dict):
        for label, entry in entries_of(value) if len(value) <= MOST_FIELDS and depth >= 0 else ():
            yield from _found_in(entry, size, rows, name + label, depth - 1)
    elif wrapped and not listed and depth > 0 and not isinstance(value, IterableDataset) and size_of(value):
        yield from held_by(value, all_rows(value), name, depth - 1)


def all_rows(dataset: Any) -> Indices:
    size = len(dataset)
    return np.arange(0, size, 1 if size <= BUDGET // 4 else size // SPREAD_ROWS, dtype=np.int64)


def take(held: Any, rows: Indices) -> Any:
    return held[rows] if isinstance(held, np.ndarray | Tensor) else [held[row] for row in rows.tolist()]
