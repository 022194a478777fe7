"""Makes copies of a dataset that are safe to read in this process, and share its bulk data."""

import copy
import gc
import operator
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, Self, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from framework.host.processes import CAN_LIST_HANDLES, open_handles
from framework.loader.pickling import (
    CODE_TYPES,
    ReferencePickler,
    is_mp_shared,
    load_with_references,
    reduce_wrapper,
)
from framework.loader.rng import GENERATOR_TYPES
from framework.loader.tree import (
    MAX_STRUCTURE_ENTRIES,
    PLAIN_TYPES,
    entry_count,
)

Value = TypeVar("Value")

_MAX_COPIED_BYTES = 2**26
# What a private copy shares with its original. Generators too, since a closure would still hold the original;
# their state is restored after use.
_BY_REFERENCE = (*CODE_TYPES, np.ndarray, Tensor, *GENERATOR_TYPES)


class PickledStructure(Generic[Value]):
    """An object pickled without its code and bulk data, from which to make copies that share those.

    That is quick however large a dataset is. The constructor raises whatever pickling raises.
    """

    def __init__(self, value: Value) -> None:
        pickler = _StructurePickler()
        self.pickle, self.references = pickler.dumps(value), pickler.references

    def same_as(self, other: Self) -> bool:
        return self.pickle == other.pickle and all(map(operator.is_, self.references, other.references))

    def load(self) -> Value:
        value: Value = load_with_references(self.pickle, self.references)
        return value


@contextmanager
def reading_a_copy(dataset: Any) -> Iterator[Any]:
    """Give the most independent copy that can be made of a dataset, or else the dataset itself.

    Raises for a stream that can't be copied, since reading might use it up.
    """
    handles = open_handles()
    yield _best_copy(dataset)
    if open_handles() - handles or not CAN_LIST_HANDLES:
        gc.collect()  # LMDB opens only once in a process


def _best_copy(dataset: Any) -> Any:
    with suppress(Exception):
        return PrivateCopy.copy_of(dataset)
    with suppress(Exception):
        pickled = PickledStructure(dataset)
        # The dataset may be fed by a queue, which a copy would drain.
        if not any(map(is_mp_shared, pickled.references)):
            return pickled.load()
    if isinstance(dataset, IterableDataset):
        raise ValueError("No private copy can be made.")
    return dataset


class PrivateCopy:
    @staticmethod
    def copy_of(value: Any) -> Any:
        """Copy `value` with the arrays and long containers that a `__getitem__` could write to."""
        if type(value) in PLAIN_TYPES:
            return value
        pickled = PickledStructure(value)
        size = sum(one.nbytes for one in pickled.references if isinstance(one, Tensor) or _is_writable(one))
        if size > _MAX_COPIED_BYTES or any(map(is_mp_shared, pickled.references)):
            raise ValueError("No private copy can be made.")
        return load_with_references(pickled.pickle, list(map(_copy_if_writable, pickled.references)))


class _StructurePickler(ReferencePickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_wrapper(value)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in (int, float):
            return None
        is_console = value is sys.stdout or value is sys.stderr
        if issubclass(type(value), _BY_REFERENCE) or _is_bulk(value) or is_mp_shared(value) or is_console:
            return self.refer_to(value, key=id(value))
        return None


def _is_bulk(value: Any) -> bool:
    if type(value) in (str, bytes, bytearray, set, frozenset):
        return len(value) > MAX_STRUCTURE_ENTRIES
    # ConcatDataset may have any number of parts, and each may open a file.
    return entry_count(value) > MAX_STRUCTURE_ENTRIES and not (
        type(value) is list and isinstance(value[0], Dataset)
    )


def _is_writable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable


def _copy_if_writable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in _COPY_ON_ACCESS:
        return _COPY_ON_ACCESS[type(value)](value)
    is_mutable = _is_writable(value) or isinstance(value, list | dict | set | deque | bytearray)
    return copy.copy(value) if is_mutable else value


def _copy_on_access(kind: Any) -> type:
    """A subclass of `kind` that copies each entry on first access: copying a million would take seconds."""

    def entry(self: Any, place: Any) -> Any:
        given, copies = kind.__getitem__(self, place), vars(self).setdefault("copies", {})
        if id(given) not in copies:
            # The original is kept, so that no id is used twice.
            copies[id(given)] = given, PrivateCopy.copy_of(given)
        return copies[id(given)][1]

    return type(kind.__name__, (kind,), {"__getitem__": entry})


_COPY_ON_ACCESS = {kind: _copy_on_access(kind) for kind in (list, tuple, dict)}
