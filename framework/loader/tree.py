"""Walks nested batches and datasets: their parts, differences and checksums."""

import dis
import math
import reprlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from framework.host.errors import is_users_file

Child = tuple[str, Any]
CONTAINERS = (dict, list, tuple, deque)
# A container with more entries than this is taken to be data, not structure.
LONG = 256
PLAIN = frozenset({str, bytes, int, float, bool, complex, range, type(None)})

MOST_DEPTH = 12

MOST_VALUES, MOST_ENTRIES = 64, 64
ROUNDING = 1e-3
_WEIGHTS = np.cos(np.arange(MOST_VALUES) * 2.399963)


def children_of(value: Any) -> Iterator[Child]:
    """In an order that a pickled copy shares. It runs none of the object's own code."""
    kind = type(value)
    if issubclass(kind, Tensor | np.ndarray | np.generic | ModuleType):
        return
    if issubclass(kind, type):
        if _is_users(value.__module__):
            yield from _attributes(vars(value))
            yield from (("", base) for base in value.__bases__)
    elif kind is FunctionType:
        yield from _captured_by(value)
    elif kind in (MethodType, BuiltinMethodType):
        yield from ((".__self__", value.__self__), ("", getattr(value, "__func__", None)))
    elif kind in (staticmethod, classmethod, property):
        yield "", value.fget if kind is property else value.__func__
    elif issubclass(kind, partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    else:
        yield from _attributes(_state_of(value))
        yield from _entries(value)
        yield "", kind


def ambient_values(roots: list[Child]) -> list[Child]:
    """The plain values that user code finds in its modules' globals and in its classes."""
    found, waiting, seen = [], deque((path, value, False) for path, value in roots), dict[int, Any]()
    while waiting:
        path, value, ambient = waiting.popleft()
        if type(value) in PLAIN:
            found += [(path, value)] * (ambient and value == value)
        elif ambient and type(value) is np.ndarray:
            found.append((path, value.tobytes() if value.size <= LONG else id(value)))
        elif id(value) not in seen:
            seen[id(value)] = value
            ambient |= issubclass(type(value), type)
            parts = children_of(value) if entry_count(value) <= LONG else ()
            waiting.extend((path + label, part, ambient or "<global" in label) for label, part in parts)
    return found


def reachable(roots: list[Child]) -> Iterator[Any]:
    """Each object under them once, but not the entries of long containers."""
    waiting, seen = deque(value for _, value in roots), dict[int, Any]()
    while waiting:
        value = waiting.popleft()
        if type(value) not in PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting.extend(part for _, part in (children_of(value) if entry_count(value) <= LONG else ()))


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and _is_users(value.__globals__.get("__name__"))


def names_in_code(roots: list[Child]) -> set[str]:
    """The globals and attributes that the user's functions under them mention."""
    return {name for one in reachable(roots) if is_users_function(one) for name in _names_in(one.__code__)[1]}


def entry_count(value: Any) -> int:
    base = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    return base.__len__(value) if base else 0


def _entries(value: Any) -> Iterator[Child]:
    if issubclass(type(value), dict):
        for number, (name, entry) in enumerate(dict.items(value)):
            yield f"[{name!r}]" if type(name) in PLAIN else f"[<entry {number}>]", entry
    elif base := next((base for base in CONTAINERS if issubclass(type(value), base)), None):
        yield from ((f"[{number}]", entry) for number, entry in enumerate(base.__iter__(value)))


def _attributes(state: Any) -> list[Child]:
    return [(f".{name}", state[name]) for name in sorted(state, key=str)]


def _state_of(value: Any) -> dict[str, Any]:
    state = {}
    with suppress(AttributeError, TypeError):
        state.update(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    state[name] = slot.__get__(value)
    return state


def _captured_by(function: FunctionType) -> Iterator[Child]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield f".<closure {name}>", cell.cell_contents
    yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
    if not _is_users(function.__globals__.get("__name__")):
        return
    of_globals, names = _names_in(function.__code__)
    for name in sorted(of_globals & function.__globals__.keys()):
        value = function.__globals__[name]
        yield f".<global {name}>", value
        if type(value) is ModuleType and _is_users(value.__name__):
            yield from ((f".<global {name}.{n}>", vars(value)[n]) for n in sorted(names & vars(value).keys()))


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that code reads; and all its names, those of attributes too."""
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    of_globals, names = {step.argval for step in loads}, set(code.co_names)
    for inner in (_names_in(one) for one in code.co_consts if type(one) is CodeType):
        of_globals |= inner[0]
        names |= inner[1]
    return of_globals, names


@cache
def _is_users(name: str | None) -> bool:
    """The classes and globals of libraries are left out: through them, one reaches everything."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and is_users_file(file)


def batch_differences(here: list[Any], there: list[Any]) -> dict[str, str]:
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
    return {label: part for label, part in children_of(value) if label}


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
