"""A copy of a dataset that can be read with no trace in the original."""

import copy
import gc
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from framework.host.children import CAN_LIST_HANDLES, open_handles
from framework.loader.parts import PLAIN
from framework.loader.pickler import is_heirloom
from framework.loader.private import Frozen
from framework.loader.reader import Job

MOST_COPIED_BYTES = 2**26
_MUTABLE = (list, dict, set, deque, bytearray)


class PrivateCopy(Frozen):
    """Unlike the loader's copy, it shares no array or long container that __getitem__ could write to."""

    @classmethod
    def copy_of(cls, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        frozen = cls(Job(value, list, None))
        shared = {id(one): one for one in frozen._shared}
        arrays = [one for one in shared.values() if isinstance(one, Tensor) or _is_writable(one)]
        if sum(one.nbytes for one in arrays) > MOST_COPIED_BYTES or any(map(is_heirloom, shared.values())):
            raise ValueError("No private copy can be made.")
        copies = {number: cls._unshared(one) for number, one in shared.items()}
        frozen._shared = [copies[id(one)] for one in frozen._shared]
        return frozen.thaw().dataset

    @staticmethod
    def _unshared(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        if type(value) in _LAZY:
            return _LAZY[type(value)](value)
        return copy.copy(value) if _is_writable(value) or isinstance(value, _MUTABLE) else value


@contextmanager
def reading_a_copy(dataset: Any) -> Iterator[Any]:
    """The most private one that can be made. Raises if that is a stream itself, which reading uses up."""
    handles = open_handles()
    yield _best_copy(dataset)
    if open_handles() - handles or not CAN_LIST_HANDLES:
        gc.collect()  # LMDB opens only once in a process


def _best_copy(dataset: Any) -> Any:
    with suppress(Exception):
        return PrivateCopy.copy_of(dataset)
    with suppress(Exception):
        frozen = Frozen(Job(dataset, list, None))
        # A queue may feed it.
        if not any(map(is_heirloom, frozen._shared)):
            return frozen.thaw().dataset
    if isinstance(dataset, IterableDataset):
        raise ValueError("No private copy can be made.")
    return dataset


def _is_writable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable


def _copying(kind: Any) -> type:
    """A container that copies each entry as it first hands it out: to copy a million would take seconds."""

    def entry(self: Any, place: Any) -> Any:
        given, copies = kind.__getitem__(self, place), vars(self).setdefault("copies", {})
        if id(given) not in copies:
            # The original is kept, so that no id is used twice.
            copies[id(given)] = given, PrivateCopy.copy_of(given)
        return copies[id(given)][1]

    return type(kind.__name__, (kind,), {"__getitem__": entry})


_LAZY = {kind: _copying(kind) for kind in (list, tuple, dict)}
