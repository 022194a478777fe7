"""Walks nested batches and the objects behind a dataset; compares batches, and makes checksums of them."""

import dis
import math
import reprlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from framework.host.errors import is_users_file

# A path or a step of one, such as `dataset.transform` or `[0]`, and the object there.
Child = tuple[str, Any]
CONTAINERS = (dict, list, tuple, deque)
# A container with more entries than this is taken to be data, not structure.
MAX_STRUCTURE_ENTRIES = 256
PLAIN_TYPES = frozenset({str, bytes, int, float, bool, complex, range, type(None)})

_MAX_COMPARED_DEPTH = 12

# Checksums are stored in checkpoints, so these must not change.
_MAX_CHECKED_VALUES = 64
_MAX_CHECKED_ENTRIES = 64
_FLOAT_TOLERANCE = 1e-3
_WEIGHTS = np.cos(np.arange(_MAX_CHECKED_VALUES) * 2.399963)


# --- Batches ---


def fields_of(batch: Any) -> Mapping[Any, Any]:
    """The entries of a mapping, namedtuple, tuple or list, by key, name or position. Empty for a leaf."""
    if isinstance(batch, list | tuple):
        return dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    return batch if isinstance(batch, Mapping) else {}


def map_leaves(function: Callable[[Any, str], Any], nested: Any, path: str = "") -> Any:
    """Replace each leaf of nested dicts and sequences by `function(leaf, path)`. Lists become tuples."""
    if isinstance(nested, dict):
        return {key: map_leaves(function, entry, f"{path}[{key!r}]") for key, entry in nested.items()}
    if isinstance(nested, tuple | list):
        return tuple(map_leaves(function, entry, f"{path}[{n}]") for n, entry in enumerate(nested))
    return function(nested, path)


def addresses_in(batch: Any, depth: int = 4) -> Iterator[int]:
    """The memory addresses of a batch's arrays and containers."""
    if isinstance(batch, Tensor):
        yield batch.data_ptr() if batch.layout is torch.strided else id(batch)
    elif isinstance(batch, np.ndarray):
        yield address_of(batch)
    elif depth and type(batch) not in PLAIN_TYPES:
        yield id(batch)
        named = batch if isinstance(batch, dict) else getattr(batch, "__dict__", {})
        # The samples of a list are alike, so a few are enough.
        for entry in batch[:8] if isinstance(batch, list | tuple) else named.values():
            yield from addresses_in(entry, depth - 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary array: not sparse, nested or quantized."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


# --- Any object, such as a dataset ---


def walk(roots: list[Child], max_entries: float = MAX_STRUCTURE_ENTRIES) -> Iterator[Child]:
    """Each object under `roots` once, breadth first, with its path. Skips plain values and bulk data."""
    # The objects are kept, so that no id is used twice.
    queue, seen = deque(roots), dict[int, Any]()
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            children = children_of(value) if entry_count(value) <= max_entries else ()
            queue.extend((path + label, child) for label, child in children if type(child) not in PLAIN_TYPES)


def children_of(value: Any) -> Iterator[Child]:
    """An object's attributes and entries, and what its code refers to. Runs none of the object's own code.

    A pickled copy gives the same order. The label is empty for a step with no name, as from object to class.
    """
    kind = type(value)
    if issubclass(kind, Tensor | np.ndarray | np.generic | ModuleType):
        return
    if issubclass(kind, type):
        if _is_users_module(value.__module__):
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


def entry_count(value: Any) -> int:
    """The length of a built-in container, without calling a subclass's `__len__`. 0 for anything else."""
    base = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    return base.__len__(value) if base else 0


def global_values(roots: list[Child]) -> list[Child]:
    """The plain values and arrays that the user's code reads from module globals and class attributes."""
    found, queue, seen = [], deque((path, value, False) for path, value in roots), dict[int, Any]()
    while queue:
        path, value, is_global = queue.popleft()
        if type(value) in PLAIN_TYPES:
            found += [(path, value)] * (is_global and value == value)
        elif is_global and type(value) is np.ndarray:
            found.append((path, value.tobytes() if value.size <= MAX_STRUCTURE_ENTRIES else id(value)))
        elif id(value) not in seen:
            seen[id(value)] = value
            is_global |= issubclass(type(value), type)
            parts = children_of(value) if entry_count(value) <= MAX_STRUCTURE_ENTRIES else ()
            queue.extend((path + label, part, is_global or "<global" in label) for label, part in parts)
    return found


def names_in_code(roots: list[Child]) -> set[str]:
    """The globals and attributes that the user's functions under `roots` mention."""
    functions = (value for _, value in walk(roots) if _is_users_function(value))
    return {name for function in functions for name in _names_in(function.__code__)[1]}


def globals_read_by(function: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The label, namespace and name of each global that a user's function reads, also as `module.X`."""
    if not _is_users_function(function):
        return
    global_names, all_names = _names_in(function.__code__)
    for name in sorted(global_names & function.__globals__.keys()):
        yield f".<global {name}>", function.__globals__, name
        module = function.__globals__[name]
        if type(module) is ModuleType and _is_users_module(module.__name__):
            for attribute in sorted(all_names & vars(module).keys()):
                yield f".<global {name}.{attribute}>", vars(module), attribute


def _entries(value: Any) -> Iterator[Child]:
    if issubclass(type(value), dict):
        for number, (name, entry) in enumerate(dict.items(value)):
            yield f"[{name!r}]" if type(name) in PLAIN_TYPES else f"[<entry {number}>]", entry
    elif base := next((base for base in CONTAINERS if issubclass(type(value), base)), None):
        yield from ((f"[{number}]", entry) for number, entry in enumerate(base.__iter__(value)))


def _attributes(state: Any) -> list[Child]:
    return [(f".{name}", state[name]) for name in sorted(state, key=str)]


def _state_of(value: Any) -> dict[str, Any]:
    """An object's `__dict__` and slots."""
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
    yield from ((label, namespace[name]) for label, namespace, name in globals_read_by(function))


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` reads, and all the names that it uses, attributes included."""
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    global_names, names = {step.argval for step in loads}, set(code.co_names)
    for inner in (_names_in(one) for one in code.co_consts if type(one) is CodeType):
        global_names |= inner[0]
        names |= inner[1]
    return global_names, names


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and _is_users_module(value.__globals__.get("__name__"))


@cache
def _is_users_module(name: str | None) -> bool:
    """Walks skip the classes and globals of libraries, which would lead to every object in the process."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and is_users_file(file)


# --- Differences ---


def batch_differences(here: list[Any], there: list[Any]) -> dict[str, str]:
    """Compare this process's batches with a worker's. Returns how they differ, by path, as `batch['x']`."""
    found: dict[str, str] = {}
    if len(here) != len(there):
        found["the number of batches"] = _here_and_there(len(here), len(there))
    for ours, theirs in zip(here, there, strict=False):
        for place, how in _compare(ours, theirs, "batch", ()):
            found.setdefault(place, how)
    return found


def _compare(ours: Any, theirs: Any, place: str, within: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """`within` holds the ids of the containers above, which guards against cycles."""
    if ours is theirs or id(ours) in within or len(within) > _MAX_COMPARED_DEPTH:
        return
    # Compared by name: a class that was pickled by value may come back as another class object.
    if type(ours).__name__ != type(theirs).__name__:
        yield place, _here_and_there(f"of type {type(ours).__name__}", type(theirs).__name__)
    elif _is_array(ours):
        if how := _compare_arrays(ours, theirs):
            yield place, how
    elif not (our_parts := _comparable_parts(ours)) and not _comparable_parts(theirs):
        if not _equal(ours, theirs):
            yield place, _here_and_there(reprlib.repr(ours), reprlib.repr(theirs))
    elif our_parts.keys() != (their_parts := _comparable_parts(theirs)).keys():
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


def _comparable_parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        if value.is_nested:
            return _comparable_parts(value.unbind())
        sparse = value.to_sparse_coo().coalesce()
        return {".indices()": sparse.indices(), ".values()": sparse.values()}
    if isinstance(value, np.ndarray):
        return {".tolist()": value.tolist()}
    if isinstance(value, Mapping):
        return {f"[{name!r}]": part for name, part in value.items()}
    if type(value) in PLAIN_TYPES or (hasattr(value, "__fspath__") and not isinstance(value, type)):
        return {}
    return {label: part for label, part in children_of(value) if label}


def _equal(ours: Any, theirs: Any) -> bool:
    """Objects that can't be compared count as equal."""
    if any("__eq__" in vars(base) for base in type(ours).__mro__[:-1]):
        with suppress(Exception):
            return bool(ours == theirs or (ours != ours and theirs != theirs))
    return True


def _compare_arrays(ours: Any, theirs: Any) -> str | None:
    if not isinstance(ours, Tensor):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return _here_and_there(*(f"{array.dtype} of shape {list(array.shape)}" for array in (ours, theirs)))
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    flat = (unequal.cpu().numpy() if isinstance(unequal, Tensor) else np.asarray(unequal)).ravel()
    if not flat.any():
        return None
    index = tuple(map(int, np.unravel_index(flat.argmax(), tuple(ours.shape))))
    values = [array[index].item() for array in (ours, theirs)]
    short = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in values]
    return f"at {list(index)} {_here_and_there(*(short if short[0] != short[1] else values))}"


def _here_and_there(ours: Any, theirs: Any) -> str:
    return f"is {ours} here and {theirs} in the worker"


# --- Checksums ---


class Checksum(NamedTuple):
    """A checksum of samples that allows for rounding differences between machines."""

    # Of the integers and text. 48 bits, so that any JSON parser reads it exactly.
    exact: int
    # Of the floats, which another machine may round differently.
    rough: float

    def matches(self, other: "Checksum") -> bool:
        return self.exact == other.exact and abs(self.rough - other.rough) <= _FLOAT_TOLERANCE


# All that a RunningChecksum holds, as plain numbers.
Sums = tuple[int, int, float, float]
NO_SUMS: Sums = 0, 0, 0.0, 0.0


class RunningChecksum:
    """Builds a Checksum from a few values of each sample, so that it costs little."""

    def __init__(self, sums: Sums = NO_SUMS) -> None:
        seed, self._arrays, self._sum, self._squares = sums
        self._exact = xxhash.xxh3_64(seed=seed)

    @property
    def value(self) -> Checksum:
        return Checksum(self._exact.intdigest() >> 16, self._sum / math.sqrt(self._squares or 1))

    def add(self, value: Any) -> None:
        """Add the numbers, text and arrays in `value`. Other objects are ignored."""
        if isinstance(value, Tensor | np.ndarray | np.generic | float):
            self._add_array(value)
        elif isinstance(value, str):
            # Of a path, only the file name counts, so that the data can be moved.
            name = value if " " in value else value.replace("\\", "/").rpartition("/")[2]
            self._exact.update(name.encode(errors="replace"))
        elif isinstance(value, int | bytes):
            self._exact.update(value if isinstance(value, bytes) else b"%d," % value)
        elif isinstance(value, list | tuple):
            for entry in value[:_MAX_CHECKED_ENTRIES]:
                self.add(entry)
        elif isinstance(value, Mapping):
            self.add([value[name] for name in sorted(value, key=str)])
        elif is_dataclass(value) and hasattr(value, "__dict__"):
            self.add(vars(value))

    def _add_array(self, array: Any) -> None:
        if isinstance(array, Tensor):
            if not is_dense(array):
                return
            is_narrow_float = array.is_floating_point() and array.element_size() < 4
            array = (array.float() if is_narrow_float else array).numpy(force=True)
        array = np.asarray(array)
        values = array.flat[:: array.size // _MAX_CHECKED_VALUES + 1]
        if array.dtype.kind in "biu":
            self._exact.update(values.astype("<i8").tobytes())
        elif array.dtype.kind == "f":
            values = values[np.abs(values) < np.inf].astype(np.float64)
            # Compressed, or a column of large numbers would hide changes in the others.
            values = np.arcsinh(values)
            self._arrays += 1
            self._sum += math.cos(self._arrays**2) * float(values @ _WEIGHTS[: len(values)])
            self._squares += float(values @ values)


def sums_with(sums: Sums, value: Any) -> Sums:
    """Add `value` to a checksum that can be stored, and continued after a resume."""
    (running := RunningChecksum(sums)).add(value)
    return running._exact.intdigest(), running._arrays, running._sum, running._squares


def checksum_of(value: Any) -> Checksum:
    """A checksum to tell samples apart on one machine. Not normalised, or all positive floats would match."""
    (running := RunningChecksum()).add(value)
    return running.value._replace(rough=running._sum)
