"""Pickles and copies the user's dataset, without copying its large arrays.

pickle looks for __setstate__ before the inner object is there, which recurses without end.
"""

import copy
import copyreg
import ctypes
import functools
import gc
import importlib
import io
import mmap
import operator
import pickle
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path, PurePath
from pickle import PickleBuffer
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage
from torch.utils.data import DataLoader, Dataset, IterableDataset

from framework.host.processes import CAN_LIST_HANDLES, open_handles
from framework.host.resources import MappedFile, Mappings
from framework.host.system import is_hash_seed_random
from framework.loader.rng import GLOBAL, KINDS
from framework.loader.tree import (
    LONG,
    PLAIN,
    Child,
    children_of,
    entry_count,
    is_users_function,
    names_in_code,
    reachable,
)

Reduced = tuple[Any, ...]

Bytes = NDArray[np.uint8]
SMALLEST_BLOCK = 1024
SMALLEST_MAPPING_SOUGHT = 2**20
CACHED_FUNCTION = type(functools.cache(len))
_HEIRLOOM_MODULES = {"multiprocessing.synchronize", "multiprocessing.sharedctypes", "multiprocessing.queues"}
# In a worker: the heirlooms that it was started with.
handed_down: list[Any] = []

MOST_DEPTH = 5
_CODE = (type, FunctionType, BuiltinFunctionType, CACHED_FUNCTION, ModuleType, *KINDS, np.random.Generator)
# A module's name or a class, a name in it, and its value.
Slot = tuple[str | type, str, Any]

MOST_FAULTS = 5
_ON_FIRST_USE = "on first use, in __getitem__, and leave it out in __getstate__."

# Generators too, as a closure would still hold the original. They are put back after use.
_SHARED = (type, FunctionType, CACHED_FUNCTION, ModuleType, np.ndarray, Tensor, *KINDS)

MOST_COPIED_BYTES = 2**26
_MUTABLE = (list, dict, set, deque, bytearray)


class LoaderJob(NamedTuple):
    """The user's code and data."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None

    def parts(self) -> list[Child]:
        return list(self._asdict().items())

    def shallow_copy(self) -> "LoaderJob":
        """For a shard of a stream that can't be pickled: worker_init_fn may set its bounds."""
        return self._replace(dataset=copy.copy(self.dataset))


def reduce_wrapper(value: Any) -> Any:
    """NotImplemented for any other object."""
    kind: Any = type(value)
    if not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__") or issubclass(kind, type):
        return NotImplemented
    if kind in copyreg.dispatch_table or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    reduced = value.__reduce_ex__(5)
    fits = isinstance(reduced, tuple) and len(reduced) == 5 and type(reduced[2]) is dict
    return (*reduced, _set_state) if fits else NotImplemented


def _set_state(value: Any, state: dict[str, Any]) -> None:
    object.__getattribute__(value, "__dict__").update(state)


def is_plain(value: Any) -> bool:
    """Whether a tensor is all told by its storage, dtype and strides."""
    if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    special = value.requires_grad or value.is_quantized or value.is_nested or value.is_conj()
    return not (special or value.is_neg() or vars(value))


def reduce_plain(tensor: Tensor) -> Reduced:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor, (tensor.untyped_storage(), tensor.dtype, *place)


def reduce_typed(storage: TypedStorage) -> Reduced:
    return _typed, (storage._untyped_storage, storage.dtype)


def reduce_storage(storage: UntypedStorage, copied_below: int) -> Reduced:
    if storage.nbytes() < copied_below:
        return _copied, (bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes())),)
    return _viewed, (PickleBuffer(as_bytes(storage)),)


def as_bytes(storage: UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _tensor(storage: UntypedStorage, dtype: torch.dtype, *place: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


def _typed(storage: UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _copied(content: bytearray) -> UntypedStorage:
    if not content:
        return UntypedStorage()
    return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()


def _viewed(buffer: Any) -> UntypedStorage:
    if not memoryview(buffer).readonly:
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    # The user has had torch's warning already, on making a tensor from a read-only map.
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


class UnpicklableError(pickle.PicklingError):
    """Something that would pickle, but would not be the same thing in a worker."""


def is_mp_shared(value: Any) -> bool:
    """Made to be shared between processes, like multiprocessing.Value. It can go only to one that starts."""
    raw = issubclass(type(value), ctypes._SimpleCData | ctypes.Array | ctypes.Structure)
    return type(value).__module__ in _HEIRLOOM_MODULES or (raw and hasattr(value, "_wrapper"))


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: Any) -> None:
        # The memory of each large array, in the order that the unpickler will ask for it.
        self.blocks: list[Bytes] = []
        self.heirlooms: list[Any] = []
        self.classes: list[type] = []
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._memmaps: dict[int, MappedFile | None] = {}
        self._mappings = Mappings()
        self._modules_checked: set[str] = set()
        # Not a method: a cycle through the pickler would keep the user's arrays until the next collection.
        super().__init__(sink, 5, functools.partial(_stays_in_pickle, self.blocks))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if issubclass(kind, Tensor):
            if not value.is_cpu and not value.is_meta:
                raise UnpicklableError(f"is a tensor on {value.device}")
            return reduce_plain(value) if is_plain(value) else NotImplemented
        if kind is TypedStorage:
            return reduce_typed(value)
        if kind is UntypedStorage:
            if not value.is_shared() or self._mappings.file_behind(value.data_ptr(), value.nbytes()):
                return reduce_storage(value, SMALLEST_BLOCK)
        elif not is_mp_shared(value):
            return self._reduce_other(value)
        self.heirlooms.append(value)
        return _heirloom, (len(self.heirlooms) - 1,)

    def _reduce_other(self, value: Any) -> Any:
        kind = type(value)
        for number, generator in enumerate(GLOBAL):
            if value is generator:
                return _global_generator, (number,)
        # cloudpickle would send a copy of the file's text in its place.
        if issubclass(kind, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise UnpicklableError("is an open file")
        # These two pickle by name, or not at all, which fails for code that a worker can't import.
        if kind is CACHED_FUNCTION and self._reduce_other(value.__wrapped__) is not NotImplemented:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is CodeType:
            # cloudpickle leaves out the file's name, without which a traceback shows no source.
            return _code, (*self.dispatch_table[CodeType](value), value.co_filename)
        if kind is FunctionType or issubclass(kind, type):
            self._by_value_if_unfindable(value.__module__)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and issubclass(kind, type):
            self.classes.append(value)
        return (
            reduced if reduced is not NotImplemented or kind in self.dispatch_table else reduce_wrapper(value)
        )

    def _by_value_if_unfindable(self, name: str | None) -> None:
        """Such as a script that torch.multiprocessing.spawn ran again, or a file imported by its path."""
        if name in sys.modules and name != "__main__" and name not in self._modules_checked:
            self._modules_checked.add(name)
            if sys.modules[name].__name__ == name and not _can_be_imported(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(sys.modules[name])

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        """As a view of the array that owns the memory, so that a thousand slices cost one block."""
        owner, link, source = array, array.base, None
        while link is not None:
            owner, source = link if isinstance(link, np.ndarray) else owner, link
            link = link.obj if isinstance(link, memoryview) else getattr(link, "base", None)
        if is_mp_shared(source) or (isinstance(source, Tensor) and source.is_shared()):
            return _reduce_shared_view(array, source)
        if owner.nbytes < SMALLEST_BLOCK or owner.dtype.hasobject or not (array.size and owner.flags.forc):
            return NotImplemented
        start = address_of(owner)
        if (start, owner.nbytes) not in self._memories:
            flat = np.asarray(owner).ravel("K").view(np.uint8)
            self._memories[start, owner.nbytes] = _Memory(flat)
            if isinstance(source, mmap.mmap):
                self._memmaps[start] = _file_of(owner) if isinstance(owner, np.memmap) else None
        place = array.shape, array.dtype, self._memories[start, owner.nbytes], address_of(array) - start
        return _view, (type(array), array.flags.writeable, *place, array.strides)

    def file_behind(self, block: Bytes) -> MappedFile | None:
        address = address_of(block)
        if not self._mappings.known:
            return self._memmaps.get(address)
        sought = address in self._memmaps or len(block) >= SMALLEST_MAPPING_SOUGHT
        return self._mappings.file_behind(address, len(block)) if sought else None


def _reduce_shared_view(array: NDArray[Any], source: Any) -> Reduced:
    """Of a multiprocessing.Array or a shared tensor, to which workers write for each other."""
    memory = source.untyped_storage() if isinstance(source, Tensor) else source
    start = memory.data_ptr() if isinstance(source, Tensor) else ctypes.addressof(source)
    return _shared_view, (array.shape, array.dtype, memory, address_of(array) - start, array.strides)


def _shared_view(shape: Any, dtype: Any, memory: Any, *place: Any) -> Any:
    buffer = as_bytes(memory) if isinstance(memory, UntypedStorage) else memory
    return np.ndarray(shape, dtype, buffer, *place)


def _stays_in_pickle(blocks: list[Bytes], buffer: pickle.PickleBuffer) -> bool:
    if buffer.raw().nbytes < SMALLEST_BLOCK:
        return True
    blocks.append(np.frombuffer(buffer.raw(), np.uint8))
    return False


def _can_be_imported(name: str) -> bool:
    """By a new interpreter with the same sys.path."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(name, None) for finder in finders)


def _file_of(array: "np.memmap[Any, Any]") -> MappedFile | None:
    # In mode "c", the array may hold changes that the file lacks.
    if not array.filename or array.mode == "c" or not Path(str(array.filename)).is_file():
        return None
    access = mmap.ACCESS_READ if array.mode == "r" else mmap.ACCESS_WRITE
    return MappedFile(str(array.filename), array.offset, array.nbytes, access)


class _Memory:
    """One object for each block, which pickle then sends only once."""

    def __init__(self, flat: Bytes) -> None:
        self._flat = flat

    def __reduce__(self) -> Reduced:
        return np.frombuffer, (pickle.PickleBuffer(self._flat.data), "u1")


def _view(kind: type, writeable: bool, *place: Any) -> Any:
    array = np.ndarray(*place)
    if not writeable:
        array.flags.writeable = False
    return array if kind is np.ndarray else array.view(kind)


def _code(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _heirloom(number: int) -> Any:
    return handed_down[number]


def _global_generator(number: int) -> Any:
    return GLOBAL[number]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def survey(roots: list[Child]) -> tuple[list[Slot], str]:
    """The values that can be sent, and any reason why a worker's batches may still differ."""
    slots, doubt = [], ""
    for owner, name, value in _slots(roots):
        if _is_setting(value, MOST_DEPTH):
            slots.append((owner, name, value))
        elif isinstance(owner, str) and not isinstance(value, _CODE):
            doubt = f"A spawned worker imports {owner} afresh, and so has its own {name}"
    if is_hash_seed_random() and names_in_code(roots) & {"hash", "set", "frozenset"}:
        doubt = (
            "hash(), and the order of a set of strings, differ between processes unless PYTHONHASHSEED is set"
        )
    return slots, doubt


def adopt(slots: list[Slot]) -> None:
    """In a worker. A value that is the same stays the same object, which other code may hold."""
    for owner, name, value in slots:
        # A module that was loaded by its path went by value, with its globals.
        with suppress(Exception):
            holder = importlib.import_module(owner) if isinstance(owner, str) else owner
            if name not in vars(holder) or pickle.dumps(vars(holder)[name]) != pickle.dumps(value):
                setattr(holder, name, value)


def _slots(roots: list[Child]) -> list[Slot]:
    found: dict[tuple[Any, str], Any] = {}
    for value in reachable(roots):
        if is_users_function(value):
            for label, part in children_of(value):
                if named := re.fullmatch(r"\.<global (?:(\w+)\.)?(\w+)>", label):
                    holder = vars(value.__globals__[named[1]]) if named[1] else value.__globals__
                    found[holder.get("__name__"), named[2]] = part
        elif issubclass(type(value), type):
            own = ((label[1:], part) for label, part in children_of(value) if re.match(r"\.(?!__)", label))
            found |= {(value, name): part for name, part in own if not callable(part)}
    return [(owner, name, value) for (owner, name), value in found.items() if _is_imported(owner)]


def _is_imported(owner: Any) -> bool:
    """A script's globals, and a class that is made in a function, go to workers with their code."""
    name = owner.__module__ if isinstance(owner, type) else owner
    is_local = isinstance(owner, type) and "<" in owner.__qualname__
    return name in sys.modules and name not in ("__main__", "__mp_main__") and not is_local


def _is_setting(value: Any, depth: int) -> bool:
    """Small, and made of plain values."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, PurePath | Enum | np.generic):
        return True
    if kind in (np.ndarray, Tensor):
        is_plain = value.dtype != object if kind is np.ndarray else value.is_cpu and not value.requires_grad
        return bool(is_plain and value.nbytes <= 8 * LONG)
    if kind is FunctionType or issubclass(kind, type):
        return "<" not in value.__qualname__ and depth < MOST_DEPTH
    if issubclass(kind, dict | list | tuple | set | frozenset):
        entries = [*value, *value.values()] if isinstance(value, dict) and len(value) <= LONG else value
        return depth > 0 and len(value) <= LONG and all(_is_setting(one, depth - 1) for one in entries)
    reduce: Any = kind.__reduce_ex__
    is_record = reduce is object.__reduce_ex__ and kind not in copyreg.dispatch_table
    state = None if issubclass(kind, _CODE) or not is_record else getattr(value, "__dict__", None)
    return bool(state) and _is_setting(state, depth)


def explain_pickle(obj: Any) -> str | None:
    """Why `obj`, or a loader's dataset and functions, can't go to workers; None if it can.

    It reads nothing from the object's files and iterators, and opens none.
    """
    if isinstance(obj, DataLoader):
        return explain_unpicklable(LoaderJob(obj.dataset, obj.collate_fn, obj.worker_init_fn).parts())
    is_dataset = hasattr(type(obj), "__getitem__") and not isinstance(obj, dict | list | tuple)
    return explain_unpicklable([("dataset" if is_dataset else "obj", obj)])


def explain_unpicklable(roots: list[Child]) -> str | None:
    culprits: list[Any] = []
    lines: list[str] = []
    while len(lines) < MOST_FAULTS:
        pickler = _TracingPickler(culprits)
        try:
            pickler.dump([value for _, value in roots])
        except Exception as error:
            culprit = pickler.trail[-1] if pickler.trail else None
            culprits.append(culprit)
            lines.append(f"{_path_to(pickler.trail, roots)} {_problem(culprit, error)}. {_cure(culprit)}")
            if isinstance(error.__cause__, RecursionError):
                break
        else:
            break
    return "\n".join(dict.fromkeys(lines)) or None


class _Nowhere:
    def write(self, _chunk: Any) -> None:
        pass


class _TracingPickler(JobPickler):
    """The last object that it met is the one that failed. Known culprits are passed over."""

    def __init__(self, culprits: list[Any]) -> None:
        super().__init__(_Nowhere())
        self.trail: deque[Any] = deque(maxlen=100)
        self._culprits = culprits

    def reducer_override(self, value: Any) -> Any:
        if any(value is culprit for culprit in self._culprits):
            return tuple, ()
        self.trail.append(value)
        return super().reducer_override(value)


def _path_to(trail: deque[Any], roots: list[Child]) -> str:
    """Of the culprit; or, where that can't be reached by attributes, of what was pickled just before it."""
    wanted = {id(value): age for age, value in enumerate(reversed(trail)) if not (age and callable(value))}
    nearest = len(trail), f"something in {roots[0][0]}"
    for path, value in _everything_under(roots):
        if wanted.get(id(value)) == 0:
            return path
        if id(value) in wanted:
            nearest = min(nearest, (wanted[id(value)], f"something in or beside {path}"))
    return nearest[1]


def _everything_under(roots: list[Child]) -> Iterator[Child]:
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            waiting.extend(
                (path + label, part) for label, part in children_of(value) if type(part) not in PLAIN
            )


def _problem(culprit: Any, error: Exception) -> str:
    if isinstance(error, UnpicklableError):
        return str(error)
    if isinstance(culprit, io.IOBase):
        return "is an open file"
    kind = type(culprit)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    reason = "" if str(error).startswith("cannot pickle") else f" ({str(error).rstrip('.')})"
    return f"is of type {name}, which can't be pickled{reason}"


def _cure(culprit: Any) -> str:
    if isinstance(culprit, GeneratorType):
        return "Keep a list of its items, or the function that makes it, and call that in __iter__."
    if isinstance(culprit, Tensor):
        return "Keep it on the CPU, and move each batch to the device."
    name = f"{type(culprit).__module__}.{type(culprit).__name__}"
    if re.search("(?i)file|_io|socket|sqlite|h5py|lmdb|environment|connection|cursor|transaction|mmap", name):
        return f"Keep its path or address, open it {_ON_FIRST_USE}"
    return f"Make it {_ON_FIRST_USE}"


class PickledJob:
    """The job's structure, with code and bulk data by reference: quick, however large the dataset.

    Raises whatever pickling raises.
    """

    def __init__(self, job: LoaderJob) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(job)
        self._structure, self._shared = buffer.getvalue(), pickler.shared

    def same_as(self, other: "PickledJob") -> bool:
        return self._structure == other._structure and all(map(operator.is_, self._shared, other._shared))

    def thaw(self) -> LoaderJob:
        job: LoaderJob = _Unpickler(self._structure, self._shared).load()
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
        if issubclass(type(value), _SHARED) or _is_bulk(value) or is_mp_shared(value) or _is_console(value):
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


class PrivateCopy(PickledJob):
    """Unlike the loader's copy, it shares no array or long container that __getitem__ could write to."""

    @classmethod
    def copy_of(cls, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        frozen = cls(LoaderJob(value, list, None))
        shared = {id(one): one for one in frozen._shared}
        arrays = [one for one in shared.values() if isinstance(one, Tensor) or _is_writable(one)]
        if sum(one.nbytes for one in arrays) > MOST_COPIED_BYTES or any(map(is_mp_shared, shared.values())):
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
        frozen = PickledJob(LoaderJob(dataset, list, None))
        # A queue may feed it.
        if not any(map(is_mp_shared, frozen._shared)):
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
