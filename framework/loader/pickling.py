"""Pickles datasets for workers and batches for the main process, without copying large arrays."""

import copy
import copyreg
import ctypes
import functools
import importlib
import io
import mmap
import pickle
import sys
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from pickle import PickleBuffer
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

from framework.host.resources import MappedFile, Mappings
from framework.host.system import is_hash_seed_random
from framework.loader import unwrap_storage, wrap_storage
from framework.loader.rng import GENERATOR_TYPES, GLOBAL_GENERATORS
from framework.loader.tree import (
    MAX_STRUCTURE_ENTRIES,
    PLAIN_TYPES,
    Child,
    address_of,
    children_of,
    globals_read_by,
    is_dense,
    names_in_code,
    walk,
)

Reduced = tuple[Any, ...]
Bytes = NDArray[np.uint8]
# A module's name or a class, the name of one of its attributes, and the value.
GlobalValue = tuple[str | type, str, Any]

# The size from which an array is sent beside the pickle, through shared memory. Smaller ones in a batch are
# copied, so that a label that the caller keeps does not hold on to the memory of its whole batch.
_MIN_JOB_BUFFER = 1024
_MIN_BATCH_BUFFER = 2**16
# Smaller arrays are not worth looking up among the mapped files.
_MIN_MAPPED_BYTES = 2**20
_MAX_SETTING_DEPTH = 5

_MP_SHARED_MODULES = {"multiprocessing.synchronize", "multiprocessing.sharedctypes", "multiprocessing.queues"}
_CACHED_FUNCTION = type(functools.cache(len))
CODE_TYPES = (type, FunctionType, _CACHED_FUNCTION, ModuleType)
# Globals of these types need not be sent: a worker imports its own, and seeds the generators.
_NOT_SETTINGS = (*CODE_TYPES, BuiltinFunctionType, *GENERATOR_TYPES)

# In a worker: the locks, queues and shared arrays that it was started with.
inherited_mp_shared: list[Any] = []
# Classes that went to a worker by value come back by number. Unpickling them whole would replace the methods
# of the user's own class with copies. The first table is the main process's, and the second a worker's.
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_received_classes: dict[int, tuple[int, type]] = {}


class LoaderJob(NamedTuple):
    """The user's code and data: all that it takes to load a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None

    def parts(self) -> list[Child]:
        return list(self._asdict().items())

    def shallow_copy(self) -> "LoaderJob":
        """A copy for one shard of a stream that can't be pickled, since worker_init_fn may set its bounds."""
        return self._replace(dataset=copy.copy(self.dataset))


class BasePickler(pickle.Pickler):
    """Uses protocol 5, and leaves the memory of large arrays out of the pickle, in `buffers`."""

    # With None, everything stays in the pickle.
    min_buffer_bytes: int | None = None

    def __init__(self, file: Any = None) -> None:
        self.file = file or io.BytesIO()
        # In the order in which the unpickler will ask for them.
        self.buffers: list[memoryview] = []
        limit = self.min_buffer_bytes
        # Not a method: a cycle through the pickler would keep the user's arrays until the next collection.
        callback = functools.partial(_stays_in_pickle, self.buffers, limit) if limit else None
        super().__init__(self.file, 5, buffer_callback=callback)


def _stays_in_pickle(buffers: list[memoryview], limit: int, buffer: PickleBuffer) -> bool:
    if buffer.raw().nbytes < limit:
        return True
    buffers.append(buffer.raw())
    return False


class ReferencePickler(BasePickler):
    """Leaves out the objects that a subclass's `persistent_id` chooses, and lists them in `references`."""

    def __init__(self) -> None:
        super().__init__()
        self.references: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def dumps(self, value: Any) -> bytes:
        self.file.seek(0)
        self.file.truncate()
        self.clear_memo()
        self.dump(value)
        return bytes(self.file.getvalue())

    def refer_to(self, value: Any, key: Hashable) -> int:
        """Return the number that stands for `value` in the pickle. Values with the same key share one."""
        if key not in self._numbers:
            self._numbers[key] = len(self.references)
            self.references.append(value)
        return self._numbers[key]


def load_with_references(data: Any, references: list[Any]) -> Any:
    """Unpickle what a ReferencePickler wrote."""
    unpickler = _ReferenceUnpickler(io.BytesIO(data))
    unpickler.references = references
    return unpickler.load()


class _ReferenceUnpickler(pickle.Unpickler):
    references: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.references[number]


# --- Batches ---


def serialize(value: Any) -> list[memoryview]:
    """Pickle a batch or a request for one. Returns the pickle, then the memory of each large array."""
    pickler = _BatchPickler()
    pickler.dump(value)
    return [pickler.file.getbuffer(), *pickler.buffers]


def deserialize(pieces: list[Any]) -> Any:
    return pickle.loads(pieces[0], buffers=pieces[1:])


class _BatchPickler(BasePickler, cloudpickle.Pickler):  # type: ignore[misc]
    min_buffer_bytes = _MIN_BATCH_BUFFER

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor) and _is_partial_view(value):
            # A row of the dataset would take the whole dataset with it.
            own = value.detach().clone().as_subclass(kind).requires_grad_(value.requires_grad)
            vars(own).update(vars(value))
            return _reduce_plain(own) if _is_plain(own) else own.__reduce_ex__(5)
        if kind is Tensor and _is_plain(value):
            return _reduce_plain(value)
        if kind is TypedStorage and unwrap_storage(value).device.type == "cpu":
            return wrap_storage, (unwrap_storage(value), value.dtype)
        if kind is UntypedStorage:
            return _reduce_storage(value, _MIN_BATCH_BUFFER)
        if id(value) in _received_classes:
            return _sent_class, (_received_classes[id(value)][0],)
        # cloudpickle's check that these can be imported takes longer than pickling a small batch.
        if kind in (type, FunctionType) and _is_defined_in_loader(value):
            return NotImplemented
        return super().reducer_override(value)


def _is_partial_view(tensor: Tensor) -> bool:
    with suppress(RuntimeError):  # sparse, and the like
        return not tensor.is_nested and tensor.untyped_storage().nbytes() > tensor.nbytes
    return False


def _is_defined_in_loader(code: Any) -> bool:
    """Whether pickle finds a class or function by its name, in this package."""
    module = str(code.__module__)
    return module.startswith(__package__) and getattr(sys.modules.get(module), code.__name__, None) is code


def _sent_class(number: int) -> type:
    return _sent_classes[number]


# --- Jobs ---


class JobPickler(BasePickler, cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a job for workers. Code that they can't import, such as a lambda, goes by value."""

    min_buffer_bytes = _MIN_JOB_BUFFER

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.mp_shared: list[Any] = []
        # The classes that were pickled by value.
        self.classes: list[type] = []
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._memmaps: dict[int, MappedFile | None] = {}
        self._mappings = Mappings()
        self._modules_checked: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if issubclass(kind, Tensor):
            if not value.is_cpu and not value.is_meta:
                raise UnpicklableError(f"is a tensor on {value.device}")
            return _reduce_plain(value) if _is_plain(value) else NotImplemented
        if kind is TypedStorage:
            return wrap_storage, (unwrap_storage(value), value.dtype)
        if kind is UntypedStorage:
            if not value.is_shared() or self._mappings.file_behind(value.data_ptr(), value.nbytes()):
                return _reduce_storage(value, _MIN_JOB_BUFFER)
        elif not is_mp_shared(value):
            return self._reduce_other(value)
        self.mp_shared.append(value)
        return _inherited, (len(self.mp_shared) - 1,)

    def _reduce_other(self, value: Any) -> Any:
        kind = type(value)
        for number, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:
                return _global_generator, (number,)
        # cloudpickle would send a copy of the file's text in its place.
        if issubclass(kind, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise UnpicklableError("is an open file")
        # These two pickle by name, or not at all, which fails for code that a worker can't import.
        if kind is _CACHED_FUNCTION and self._reduce_other(value.__wrapped__) is not NotImplemented:
            return _rebuild_cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is CodeType:
            # cloudpickle leaves out the file's name, without which a traceback shows no source.
            return _rebuild_code, (*self.dispatch_table[CodeType](value), value.co_filename)
        if kind is FunctionType or issubclass(kind, type):
            self._by_value_if_unfindable(value.__module__)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and kind not in self.dispatch_table:
            return reduce_wrapper(value)
        if reduced is not NotImplemented and issubclass(kind, type):
            self.classes.append(value)
        return reduced

    def _by_value_if_unfindable(self, name: str | None) -> None:
        """Such as a script that torch.multiprocessing.spawn ran again, or a file imported by its path."""
        if name in sys.modules and name != "__main__" and name not in self._modules_checked:
            self._modules_checked.add(name)
            if sys.modules[name].__name__ == name and not _can_be_imported(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(sys.modules[name])

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        """Reduce an array to a view of the one that owns its memory, so that many slices cost one buffer."""
        owner, link = array, array.base
        # The last object in the chain of bases, such as a tensor or an mmap.
        source: Any = None
        while link is not None:
            owner, source = link if isinstance(link, np.ndarray) else owner, link
            link = link.obj if isinstance(link, memoryview) else getattr(link, "base", None)
        # Memory that is shared already must stay so: workers may write to it for each other.
        if isinstance(source, Tensor) and source.is_shared():
            memory: Any = source.untyped_storage()
            start = memory.data_ptr()
        elif is_mp_shared(source):
            memory, start = source, ctypes.addressof(source)
        elif owner.nbytes < _MIN_JOB_BUFFER or owner.dtype.hasobject or not (array.size and owner.flags.forc):
            return NotImplemented
        else:
            start = address_of(owner)
            if (start, owner.nbytes) not in self._memories:
                self._memories[start, owner.nbytes] = _Memory(np.asarray(owner).ravel("K").view(np.uint8))
                if isinstance(source, mmap.mmap):
                    self._memmaps[start] = _file_of(owner) if isinstance(owner, np.memmap) else None
            memory = self._memories[start, owner.nbytes]
        layout = array.shape, array.dtype, address_of(array) - start, array.strides
        return _rebuild_view, (type(array), array.flags.writeable, memory, *layout)

    def file_behind(self, block: Bytes) -> MappedFile | None:
        """The file that a buffer is mapped from, if any. A worker maps it too, and needs no copy."""
        address = address_of(block)
        if not self._mappings.known:
            return self._memmaps.get(address)
        is_candidate = address in self._memmaps or len(block) >= _MIN_MAPPED_BYTES
        return self._mappings.file_behind(address, len(block)) if is_candidate else None


class UnpicklableError(pickle.PicklingError):
    """For an object that would pickle, but would not be the same thing in a worker."""


class _Memory:
    """Wraps a buffer in one object, which pickle then sends only once."""

    def __init__(self, flat: Bytes) -> None:
        self._flat = flat

    def __reduce__(self) -> Reduced:
        return np.frombuffer, (pickle.PickleBuffer(self._flat.data), "u1")


class SentByValue:
    """Pickled after the job: the classes that went by value, and the globals of such functions."""

    def __init__(self, pickler: JobPickler) -> None:
        self._classes, self._namespaces = pickler.classes, pickler.globals_ref

    def __reduce__(self) -> Reduced:
        numbered = {id(kind): kind for kind in self._classes}
        _sent_classes.update(numbered)
        return _register_by_value, (numbered, list(self._namespaces.values()))


def _register_by_value(classes: dict[int, type], namespaces: list[dict[str, Any]]) -> None:
    """In a worker: note the classes' numbers, and let code find names through globals() or pickle."""
    for number, kind in classes.items():
        _received_classes[id(kind)] = number, kind
        if kind.__module__ in ("__main__", "__mp_main__"):
            vars(sys.modules["__main__"]).setdefault(kind.__qualname__, kind)
    for namespace in namespaces:
        for name, value in getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", {}).items():
            namespace.setdefault(name, value)


def is_mp_shared(value: Any) -> bool:
    """Whether it is like multiprocessing.Value or Lock, which a process can only be given as it starts."""
    raw = issubclass(type(value), ctypes._SimpleCData | ctypes.Array | ctypes.Structure)
    return type(value).__module__ in _MP_SHARED_MODULES or (raw and hasattr(value, "_wrapper"))


def _can_be_imported(name: str) -> bool:
    """Whether a new interpreter with the same sys.path would find the module."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(name, None) for finder in finders)


def _file_of(array: "np.memmap[Any, Any]") -> MappedFile | None:
    # In mode "c", the array may hold changes that the file lacks.
    if not array.filename or array.mode == "c" or not Path(str(array.filename)).is_file():
        return None
    access = mmap.ACCESS_READ if array.mode == "r" else mmap.ACCESS_WRITE
    return MappedFile(str(array.filename), array.offset, array.nbytes, access)


def reduce_wrapper(value: Any) -> Any:
    """Reduce an object that forwards `__getattr__` to an inner one. NotImplemented for any other.

    pickle would look for `__setstate__` before the inner object is set, which recurses without end.
    """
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


def _rebuild_view(kind: type, writeable: bool, memory: Any, shape: Any, dtype: Any, *place: Any) -> Any:
    buffer = _as_bytes(memory) if isinstance(memory, UntypedStorage) else memory
    array = np.ndarray(shape, dtype, buffer, *place)
    if not writeable:
        array.flags.writeable = False
    return array if kind is np.ndarray else array.view(kind)


def _rebuild_code(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _rebuild_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _inherited(number: int) -> Any:
    return inherited_mp_shared[number]


def _global_generator(number: int) -> Any:
    return GLOBAL_GENERATORS[number]


# --- Tensors and storages ---


def _is_plain(value: Any) -> bool:
    """Whether a tensor is fully described by its storage, dtype, shape and strides."""
    if type(value) is not Tensor or not value.is_cpu or not is_dense(value):
        return False
    return not (value.requires_grad or value.is_conj() or value.is_neg() or vars(value))


def _reduce_plain(tensor: Tensor) -> Reduced:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _rebuild_tensor, (tensor.untyped_storage(), tensor.dtype, *place)


def _reduce_storage(storage: UntypedStorage, min_buffer_bytes: int) -> Reduced:
    if storage.nbytes() < min_buffer_bytes:
        return _copy_storage, (bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes())),)
    return _view_storage, (PickleBuffer(_as_bytes(storage)),)


def _as_bytes(storage: UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _rebuild_tensor(storage: UntypedStorage, dtype: torch.dtype, *place: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


def _copy_storage(content: bytearray) -> UntypedStorage:
    if not content:
        return UntypedStorage()
    return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()


def _view_storage(buffer: Any) -> UntypedStorage:
    if not memoryview(buffer).readonly:
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    # The user has had torch's warning already, on making a tensor from a read-only map.
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


# --- Globals, for spawned workers ---


def collect_globals(roots: list[Child]) -> tuple[list[GlobalValue], str]:
    """Find the globals and class attributes that the code under `roots` reads, for a spawned worker.

    Returns those that can be sent, and a reason, if any, why the worker's batches may still differ.
    """
    values, risk = [], ""
    for owner, name, value in _find_globals(roots):
        if _is_setting(value, _MAX_SETTING_DEPTH):
            values.append((owner, name, value))
        elif isinstance(owner, str) and not isinstance(value, _NOT_SETTINGS):
            risk = f"A spawned worker imports {owner} afresh, and so has its own {name}"
    if is_hash_seed_random() and names_in_code(roots) & {"hash", "set", "frozenset"}:
        what = "hash(), and the order of a set of strings,"
        risk = f"{what} differ between processes unless PYTHONHASHSEED is set"
    return values, risk


def apply_globals(values: list[GlobalValue]) -> None:
    """Set the values in a worker. One that is already equal is left alone, since other code may hold it."""
    for owner, name, value in values:
        # The import fails for a module that was loaded by path. That went by value, with its globals.
        with suppress(Exception):
            holder = importlib.import_module(owner) if isinstance(owner, str) else owner
            if name not in vars(holder) or pickle.dumps(vars(holder)[name]) != pickle.dumps(value):
                setattr(holder, name, value)


def _find_globals(roots: list[Child]) -> list[GlobalValue]:
    found: dict[tuple[Any, str], Any] = {}
    for _, value in walk(roots):
        for _, namespace, name in globals_read_by(value):
            found[namespace.get("__name__"), name] = namespace[name]
        if issubclass(type(value), type):
            for label, attribute in children_of(value):
                if label and not label.startswith(".__") and not callable(attribute):
                    found[value, label[1:]] = attribute
    return [(owner, name, value) for (owner, name), value in found.items() if _is_imported(owner)]


def _is_imported(owner: Any) -> bool:
    """False for a script's globals and for a local class, which are pickled along with the code."""
    name = owner.__module__ if isinstance(owner, type) else owner
    is_local = isinstance(owner, type) and "<" in owner.__qualname__
    return name in sys.modules and name not in ("__main__", "__mp_main__") and not is_local


def _is_setting(value: Any, depth: int) -> bool:
    """Whether a value is small, and made of plain values."""
    kind = type(value)
    if kind in PLAIN_TYPES or issubclass(kind, PurePath | Enum | np.generic):
        return True
    if kind in (np.ndarray, Tensor):
        is_simple = value.dtype != object if kind is np.ndarray else value.is_cpu and not value.requires_grad
        return bool(is_simple and value.nbytes <= 8 * MAX_STRUCTURE_ENTRIES)
    if kind is FunctionType or issubclass(kind, type):
        return "<" not in value.__qualname__ and depth < _MAX_SETTING_DEPTH
    if issubclass(kind, dict | list | tuple | set | frozenset):
        entries = (
            [*value, *value.values()]
            if isinstance(value, dict) and len(value) <= MAX_STRUCTURE_ENTRIES
            else value
        )
        return (
            depth > 0
            and len(value) <= MAX_STRUCTURE_ENTRIES
            and all(_is_setting(one, depth - 1) for one in entries)
        )
    reduce: Any = kind.__reduce_ex__
    is_record = reduce is object.__reduce_ex__ and kind not in copyreg.dispatch_table
    state = None if issubclass(kind, _NOT_SETTINGS) or not is_record else getattr(value, "__dict__", None)
    return bool(state) and _is_setting(state, depth)
