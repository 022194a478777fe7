"""Pickles the user's code and data for a worker, with large arrays left where they are."""

import ctypes
import functools
import io
import mmap
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

from framework.host.mappings import MappedFile, Mappings
from framework.loader import storages
from framework.loader.generators import GLOBAL
from framework.loader.setstate import reduce_wrapper
from framework.loader.storages import Reduced

Bytes = NDArray[np.uint8]
SMALLEST_BLOCK = 1024
SMALLEST_MAPPING_SOUGHT = 2**20
CACHED_FUNCTION = type(functools.cache(len))
_HEIRLOOM_MODULES = {"multiprocessing.synchronize", "multiprocessing.sharedctypes", "multiprocessing.queues"}
# In a worker: the heirlooms that it was started with.
handed_down: list[Any] = []


class UnsendableError(pickle.PicklingError):
    """Something that would pickle, but would not be the same thing in a worker."""


def is_heirloom(value: Any) -> bool:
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
                raise UnsendableError(f"is a tensor on {value.device}")
            return storages.reduce_plain(value) if storages.is_plain(value) else NotImplemented
        if kind is TypedStorage:
            return storages.reduce_typed(value)
        if kind is UntypedStorage:
            if not value.is_shared() or self._mappings.file_behind(value.data_ptr(), value.nbytes()):
                return storages.reduce_storage(value, SMALLEST_BLOCK)
        elif not is_heirloom(value):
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
            raise UnsendableError("is an open file")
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
        if is_heirloom(source) or (isinstance(source, Tensor) and source.is_shared()):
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
    buffer = storages.as_bytes(memory) if isinstance(memory, UntypedStorage) else memory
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
