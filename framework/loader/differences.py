"""Where two lists of batches differ, bit for bit, but with NaN equal to itself."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.loader.parts import PLAIN, parts_of

MOST_DEPTH = 12


def differences(here: list[Any], there: list[Any]) -> dict[str, str]:
    """Each place, such as `batch['image']`, with the first difference there."""
    found: dict[str, str] = {}
    if len(here) != len(there):
        found["the number of batches"] = _both(len(here), len(there))
    for ours, theirs in zip(here, there, strict=False):
        for place, how in _compare(ours, theirs, "batch", ()):
            found.setdefault(place, how)
    return found


def _compare(ours: Any, theirs: Any, place: str, within: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if ours is theirs or id(ours) in within or len(within) > MOST_DEPTH:
        return
    # By name: a class that went to the worker by value may come back as another.
    if type(ours).__name__ != type(theirs).__name__:
        yield place, _both(f"of type {type(ours).__name__}", type(theirs).__name__)
    elif _is_array(ours):
        if how := _compare_arrays(ours, theirs):
            yield place, how
    elif not (our_parts := _parts(ours)) and not _parts(theirs):
        if not _equal(ours, theirs):
            yield place, _both(reprlib.repr(ours), reprlib.repr(theirs))
    elif our_parts.keys() != (their_parts := _parts(theirs)).keys():
        label = min(our_parts.keys() ^ their_parts.keys())
        yield place, f"has {label} only {'here' if label in our_parts else 'in the worker'}"
    else:
        for label, part in our_parts.items():
            yield from _compare(part, their_parts[label], place + label, (*within, id(ours)))


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_nested
    if isinstance(value, np.ndarray):
        return not (value.dtype.hasobject or value.dtype.names)
    return hasattr(type(value), "__array_interface__") and not isinstance(value, np.generic)


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        if value.is_nested:
            return _parts(value.unbind())
        sparse = value.to_sparse_coo().coalesce()
        return {".indices()": sparse.indices(), ".values()": sparse.values()}
    if isinstance(value, np.ndarray):
        return {".tolist()": value.tolist()}
    if isinstance(value, Mapping):
        return {f"[{name!r}]": part for name, part in value.items()}
    if type(value) in PLAIN or (hasattr(value, "__fspath__") and not isinstance(value, type)):
        return {}
    return {label: part for label, part in parts_of(value) if label}


def _equal(ours: Any, theirs: Any) -> bool:
    """An object that can't be looked into or compared is taken to be the same."""
    if any("__eq__" in vars(base) for base in type(ours).__mro__[:-1]):
        with suppress(Exception):
            return bool(ours == theirs or (ours != ours and theirs != theirs))
    return True


def _compare_arrays(ours: Any, theirs: Any) -> str | None:
    if not isinstance(ours, Tensor):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return _both(*(f"{array.dtype} of shape {list(array.shape)}" for array in (ours, theirs)))
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    flat = (unequal.cpu().numpy() if isinstance(unequal, Tensor) else np.asarray(unequal)).ravel()
    if not flat.any():
        return None
    index = tuple(map(int, np.unravel_index(flat.argmax(), tuple(ours.shape))))
    values = [array[index].item() for array in (ours, theirs)]
    short = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in values]
    return f"at {list(index)} {_both(*(short if short[0] != short[1] else values))}"


def _both(ours: Any, theirs: Any) -> str:
    return f"is {ours} here and {theirs} in the worker"
