"""Turns a table's categories and gaps into numbers, by what the training rows hold."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.data.listing import ArrayStore, Indices, ReadErrors, category_code, chunks

log = logging.getLogger("crosstrain")

# A category gets an input if so many training rows have it, and it is among its column's most frequent.
MIN_CATEGORY_ROWS, MAX_CATEGORIES = 2, 256
# A table gets a warning if a column is unfamiliar in this much more of its rows than of the training rows.
_UNFAMILIAR_SHARE, _ROWS_COMPARED = 0.05, 1024
# How many values are read at a time, and how many of whole columns are held.
_CHUNK_VALUES, _HELD_VALUES = 1 << 17, 1 << 24
# The splits that are held out of one table share it, and one warning is enough.
_compared: WeakSet[ArrayStore] = WeakSet()


@dataclass(frozen=True)
class Feature:
    """The inputs that one column gives: its number or a 0 or 1 for each category, then a mark for a gap."""

    column: str
    # What a gap among numbers becomes. None for categories, and for a column with no value in training.
    fill: float | None = None
    # None for numbers. Any other category, rare or unseen, has 0 in all of these inputs.
    categories: tuple[str, ...] | None = None
    marks_gaps: bool = False
    # The share of the training rows that have such another category.
    rare_share: float = 0.0

    @property
    def width(self) -> int:
        return (self.fill is not None) + len(self.categories or ()) + self.marks_gaps

    def as_record(self) -> dict[str, Any]:
        return {**vars(self), "categories": None if self.categories is None else list(self.categories)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        categories = record["categories"]
        return cls(**{**record, "categories": None if categories is None else tuple(categories)})


def count_gaps(table: ArrayStore, rows: Indices) -> Indices:
    """For each column."""
    counts = np.zeros(table.shape[1], np.int64)
    for values in _in_chunks(table, rows):
        if (gaps := np.isnan(values)).any():
            counts += gaps.sum(0)
    return counts


def read_columns(
    table: ArrayStore, rows: Indices, wanted: NDArray[np.bool_]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """The place and the values of each wanted column, without a copy of the whole table."""
    places = np.flatnonzero(wanted)
    for some in chunks(len(places), 1 + _HELD_VALUES // len(rows)):
        held = np.concatenate([values[:, places[some]] for values in _in_chunks(table, rows)])
        yield from zip(places[some].tolist(), held.T, strict=True)


def _in_chunks(table: ArrayStore, rows: Indices) -> Iterator[NDArray[Any]]:
    return (table[rows[chunk]] for chunk in chunks(len(rows), 1 + _CHUNK_VALUES // table.shape[1]))


def fit_categories(column: str, codes: NDArray[Any], texts: Mapping[int, str]) -> Feature:
    """Choose the categories that get an input, given the training rows' codes."""
    gaps = np.isnan(codes)
    found, counts = np.unique(codes[~gaps], return_counts=True)
    # Ties go by the code, so the order of the rows does not matter.
    kept = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    kept = kept[counts[kept] >= MIN_CATEGORY_ROWS]
    rare_share = round(float(counts.sum() - counts[kept].sum()) / len(codes), 4)
    if rare_share > 0.5:
        message = "Column %s: %.0f%% of the training rows have a category too rare for the model to be given."
        log.warning(message, column, 100 * rare_share)
    categories = tuple(sorted(texts[int(code)] for code in found[kept]))
    return Feature(column, None, categories, bool(gaps.any() and not gaps.all()), rare_share)


class EncodedTable(ArrayStore):
    """A table's rows as the model's inputs, before normalisation. Only a batch at a time is that wide."""

    def __init__(self, raw: ArrayStore, features: Sequence[Feature]) -> None:
        self.raw, self.features, self.ids = raw, features, raw.ids
        # For each input: its column, whether it is that column's number, its category, its value at a gap.
        inputs: list[tuple[int, bool, float, float]] = []
        for place, feature in enumerate(features):
            if feature.fill is not None:
                inputs.append((place, True, math.nan, feature.fill))
            inputs += [(place, False, category_code(text), 0) for text in feature.categories or ()]
            if feature.marks_gaps:
                inputs.append((place, False, math.nan, 1))
        types = np.int64, np.bool_, np.float64, np.float64
        self._plan = [np.array(*one) for one in zip(zip(*inputs, strict=True), types, strict=True)]
        self._only_fills = all(one.fill is not None and one.width == 1 for one in features)
        self.shape, self.holds_images = (len(raw), len(inputs)), False

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return self._encoded(self.raw[rows])

    def read_with_errors(self, rows: Indices) -> tuple[NDArray[Any], ReadErrors]:
        values, errors = self.raw.read_with_errors(rows)
        return self._encoded(values), errors

    def name(self, row: int) -> str:
        return self.raw.name(row)

    def plan_on(self, device: torch.device | str) -> list[Tensor]:
        """The other arguments of `encode`."""
        return [torch.from_numpy(one).to(device) for one in self._plan]

    def _encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        if self._only_fills and not np.isnan(values).any():
            return values
        return encode(torch.from_numpy(values), *self.plan_on("cpu")).numpy()

    def warn_of_unfamiliar_values(self) -> None:
        """A category that is spelled otherwise than in training would silently count as unseen."""
        if self.raw in _compared:
            return
        _compared.add(self.raw)
        rows = np.arange(0, len(self), 1 + len(self) // _ROWS_COMPARED)
        for feature, values in zip(self.features, self.raw.read_with_errors(rows)[0].T, strict=True):
            gaps, is_odd = np.isnan(values), np.zeros(len(rows), np.bool_)
            if feature.categories is not None:
                is_odd = ~np.isin(values, [category_code(text) for text in feature.categories])
            is_odd[gaps] = not feature.marks_gaps
            if feature.width and is_odd.sum() > (feature.rare_share + _UNFAMILIAR_SHARE) * len(rows):
                first = int(is_odd.argmax())
                what = "a gap" if gaps[first] else "a category"
                message = "%s: column %s has %s that the model has not learnt, as in %.0f%% of the rows."
                log.warning(message, self.name(int(rows[first])), feature.column, what, 100 * is_odd.mean())


def encode(raw: Tensor, columns: Tensor, is_number: Tensor, codes: Tensor, at_gap: Tensor) -> Tensor:
    """Widen a batch of raw rows. It only selects and compares, so every device gives the same bits."""
    values = raw.double().index_select(1, columns)
    return torch.where(values.isnan(), at_gap, torch.where(is_number, values, values == codes))
