"""A checksum of samples, by which ranks and resumes tell that they read the same stream."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

MOST_VALUES, MOST_ENTRIES = 64, 64
ROUNDING = 1e-3
_WEIGHTS = np.cos(np.arange(MOST_VALUES) * 2.399963)


class Checksum(NamedTuple):
    # 48 bits, which any reader of JSON keeps whole.
    exact: int
    # Of the floats, which another machine may round otherwise.
    rough: float

    def matches(self, other: "Checksum") -> bool:
        return self.exact == other.exact and abs(self.rough - other.rough) <= ROUNDING


class RunningChecksum:
    def __init__(self) -> None:
        self._exact, self._arrays, self._sum, self._squares = xxhash.xxh3_64(), 0, 0.0, 0.0

    @property
    def value(self) -> Checksum:
        return Checksum(self._exact.intdigest() >> 16, self._sum / math.sqrt(self._squares or 1))

    def add(self, value: Any) -> None:
        """Other objects than numbers, text and containers are passed over."""
        if isinstance(value, Tensor | np.ndarray | np.generic | float):
            self._add_array(value)
        elif isinstance(value, str):
            # Of a path, only the file's name, which a move keeps.
            name = value if " " in value else value.replace("\\", "/").rpartition("/")[2]
            self._exact.update(name.encode(errors="replace"))
        elif isinstance(value, int | bytes):
            self._exact.update(value if isinstance(value, bytes) else b"%d," % value)
        elif isinstance(value, list | tuple):
            for entry in value[:MOST_ENTRIES]:
                self.add(entry)
        elif isinstance(value, Mapping):
            self.add([value[name] for name in sorted(value, key=str)])
        elif is_dataclass(value) and hasattr(value, "__dict__"):
            self.add(vars(value))

    def _add_array(self, array: Any) -> None:
        if isinstance(array, Tensor):
            if array.layout is not torch.strided or array.is_nested or array.is_quantized:
                return
            is_foreign = array.is_floating_point() and array.element_size() < 4
            array = (array.float() if is_foreign else array).numpy(force=True)
        array = np.asarray(array)
        values = array.flat[:: array.size // MOST_VALUES + 1]
        if array.dtype.kind in "biu":
            self._exact.update(values.astype("<i8").tobytes())
        elif array.dtype.kind == "f":
            values = values[np.abs(values) < np.inf].astype(np.float64)
            # Or a column of large numbers would drown the others.
            values = np.arcsinh(values)
            self._arrays += 1
            self._sum += math.cos(self._arrays**2) * float(values @ _WEIGHTS[: len(values)])
            self._squares += float(values @ values)


def checksum_of(value: Any) -> Checksum:
    """To tell samples apart on one machine. It is not scaled, or all positive numbers would be alike."""
    (running := RunningChecksum()).add(value)
    return running.value._replace(rough=running._sum)
