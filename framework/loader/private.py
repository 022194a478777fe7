"""Copies of the job for the main process, so that loading there leaves the user's objects alone."""

import io
import operator
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from framework.loader.generators import KINDS
from framework.loader.parts import LONG, entry_count
from framework.loader.pickler import CACHED_FUNCTION, is_heirloom
from framework.loader.reader import Job
from framework.loader.setstate import reduce_wrapper

# Generators too, as a closure would still hold the original. They are put back after use.
_SHARED = (type, FunctionType, CACHED_FUNCTION, ModuleType, np.ndarray, Tensor, *KINDS)


class Frozen:
    """The job's structure, with code and bulk data by reference: quick, however large the dataset.

    Raises whatever pickling raises.
    """

    def __init__(self, job: Job) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(job)
        self._structure, self._shared = buffer.getvalue(), pickler.shared

    def same_as(self, other: "Frozen") -> bool:
        return self._structure == other._structure and all(map(operator.is_, self._shared, other._shared))

    def thaw(self) -> Job:
        job: Job = _Unpickler(self._structure, self._shared).load()
        return job


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, 5)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        return reduce_wrapper(value)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in (int, float):
            return None
        if issubclass(type(value), _SHARED) or _is_bulk(value) or is_heirloom(value) or _is_console(value):
            self.shared.append(value)
            return len(self.shared) - 1
        return None


def _is_console(value: Any) -> bool:
    return value is sys.stdout or value is sys.stderr


def _is_bulk(value: Any) -> bool:
    if type(value) in (str, bytes, bytearray, set, frozenset):
        return len(value) > LONG
    # ConcatDataset may have any number of parts, and each may open a file.
    return entry_count(value) > LONG and not (type(value) is list and isinstance(value[0], Dataset))


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._shared = shared

    def persistent_load(self, number: Any) -> Any:
        return self._shared[number]
