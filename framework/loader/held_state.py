"""What a dataset holds, in a form that shows when reading has changed it."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from framework.loader.generators import KINDS
from framework.loader.parts import PLAIN, entry_count, parts_of

MOST_DEPTH, MOST_PARTS, MOST_ENTRIES, MOST_BYTES = 8, 2000, 64, 2**24
_NOT_DATA = (type, FunctionType, ModuleType, torch.nn.Module, *KINDS)
State = dict[str, Any]


def held_state(dataset: Any, indices: Sequence[int] = ()) -> State:
    """By path. Of anything that has an entry for each sample, only those at `indices`."""
    walk = _Walk()
    walk.visit("dataset", dataset, indices, len(dataset) if indices else -1, MOST_DEPTH)
    return walk.found


def changed_paths(before: State, after: State) -> list[str]:
    return [path for path, value in before.items() if after.get(path, value) != value]


class _Walk:
    def __init__(self) -> None:
        self.found: State = {}
        self._seen: dict[int, Any] = {}

    def visit(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        kind = type(value)
        if kind in PLAIN or issubclass(kind, np.generic):
            self.found[path] = value if value == value else None
        elif depth and id(value) not in self._seen and len(self._seen) < MOST_PARTS:
            self._seen[id(value)] = value
            if not issubclass(kind, _NOT_DATA):
                with suppress(Exception):
                    self._enter(path, value, rows, size, depth - 1)

    def _enter(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        kind = type(value)
        is_array = issubclass(kind, Tensor | np.ndarray)
        length = (len(value) if value.ndim else 0) if is_array else entry_count(value)
        if rows and length == size and (not issubclass(kind, dict) or all(row in value for row in rows)):
            # A user's subclass may make a new sample each time. That of a private copy gives what it holds.
            bases = () if kind.__module__.startswith(__package__) else (list, tuple, dict)
            entry = next((base for base in bases if issubclass(kind, base)), kind).__getitem__
            for row in rows:
                self.visit(f"{path}[{row}]", entry(value, row), (), -1, depth)
        elif is_array:
            self.found[path] = _digest(value)
        elif rows and issubclass(kind, Subset):
            inner = [int(value.indices[row]) for row in rows]
            self.visit(f"{path}.dataset", value.dataset, inner, len(value.dataset), depth + 1)
        elif rows and issubclass(kind, ConcatDataset):
            number = bisect_right(ends := value.cumulative_sizes, rows[0])
            part, start = value.datasets[number], ends[number - 1] if number else 0
            inner = [row - start for row in rows if start <= row < ends[number]]
            self.visit(f"{path}.datasets[{number}]", part, inner, len(part), depth + 1)
        else:
            self.found[path] = kind, length
            for label, part in islice(parts_of(value), MOST_ENTRIES):
                if label:
                    self.visit(path + label, part, rows, size, depth)


def _digest(array: Any) -> Any:
    if array.nbytes > MOST_BYTES or (isinstance(array, Tensor) and not array.is_cpu):
        return None
    if isinstance(array, Tensor):
        array = array.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
