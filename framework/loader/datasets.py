"""MappedDataset and PreloadedDataset, whose data all workers share instead of copying it."""

import math
import os
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from framework.host.errors import InputError
from framework.host.files import host_path, is_eof_error
from framework.host.resources import available_memory, format_bytes
from framework.loader.pickling import ReferencePickler, load_with_references
from framework.loader.rng import derive_seed, random_bits
from framework.loader.tree import is_dense, map_leaves

File = str | os.PathLike[str]
Shape = int | Sequence[int]

# Samples that are read first, to estimate the size of the preloaded data.
SIZE_PROBES = 32
MIN_BLOCK_BYTES = 16 * 2**20
# The rest is left for the model and the batches.
MAX_MEMORY_FRACTION = 0.9
OFFSET_BYTES = 8


class MappedDataset(Dataset[Any]):
    """The rows of .npy, .pt and raw files. A sample is one file's row, or a tuple of several files' rows.

    A raw file needs a `dtype`, and the `shape` of one row. Either may be a dict by file.
    """

    def __init__(
        self,
        *files: File,
        dtype: Any = None,
        shape: Shape | Mapping[Any, Shape] | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if not files or not all(isinstance(file, str | os.PathLike) for file in files):
            raise TypeError('MappedDataset takes one path or more: MappedDataset("x.npy", "y.npy").')
        paths = [host_path(file).absolute() for file in files]
        # Paths are kept as strings, which unpickle on any system.
        self._files = [(str(path), _for_file(dtype, path), _for_file(shape, path)) for path in paths]
        if (dtype is not None or shape is not None) and all(_format(path) != "raw" for path in paths):
            raise InputError("dtype and shape are for raw files; .npy and .pt files hold their own.")
        self.transform = transform
        self._arrays, self._length = self._open()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if self._arrays is None:
            arrays, length = self._open()
            if length != self._length:
                names = ", ".join(file[0] for file in self._files)
                raise InputError(f"{names} changed while in use, from {self._length} rows to {length}.")
            self._arrays = arrays
        sample = map_leaves(lambda array, _: _copy_row(array, index), self._arrays)
        return sample if self.transform is None else self.transform(sample)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_arrays": None}

    def _open(self) -> tuple[Any, int]:
        """Map the files. Returns their arrays, nested as a sample is, and the number of rows."""
        lengths: dict[str, int] = {}

        def measure(array: Any, name: str) -> Any:
            is_dense_tensor = isinstance(array, Tensor) and array.layout == torch.strided
            if not (is_dense_tensor or isinstance(array, np.ndarray)) or array.ndim == 0:
                raise InputError(f"{name} is not a dense array with rows. Save only such arrays in the file.")
            lengths[name] = len(array)
            return array

        arrays = tuple(map_leaves(measure, _map(host_path(path), *raw), path) for path, *raw in self._files)
        if len(set(lengths.values())) != 1:
            found = "; ".join(f"{name} has {length}" for name, length in lengths.items()) or "there are none"
            raise InputError(f"The arrays must have the same number of rows, but {found}.")
        return arrays if len(arrays) > 1 else arrays[0], max(lengths.values())


def _for_file(option: Any, path: Path) -> Any:
    if isinstance(option, Mapping):
        return next((value for file, value in option.items() if host_path(file).absolute() == path), None)
    return option


def _copy_row(array: Any, index: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()[index].clone()
    return torch.from_numpy(np.array(array[index], order="C"))


def _format(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    with path.open("rb") as file:
        # Whatever the suffix, or the header of a renamed .npy file would be read as rows.
        if file.read(6) == b"\x93NUMPY":
            return "npy"
    return {".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt"}.get(path.suffix.lower(), "raw")


def _map(path: Path, dtype: Any, shape: Shape | None) -> Any:
    kind = _format(path)
    if kind == "npz":
        raise InputError(f"{path} is an archive, which can't be mapped. Save each array with numpy.save.")
    if kind == "pt":
        return _map_pt(path)
    array = _map_raw(path, dtype, shape) if kind == "raw" else _map_npy(path)
    if not array.dtype.isnative:
        hint = "Save array.astype(array.dtype.newbyteorder('=')) instead."
        raise InputError(f"{path} is big-endian, which torch can't use. {hint}")
    try:
        torch.from_numpy(np.empty(0, array.dtype))
    except TypeError:
        raise InputError(f"{path} holds {array.dtype}, which a tensor can't. Save plain numbers.") from None
    # Indexing a memmap costs several times more than indexing a plain view of it.
    return np.asarray(array)


def _map_npy(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise InputError(f"{path} holds Python objects. Save a rectangular array of numbers.") from None
        raise InputError(f"{path} is cut short, or not a .npy file ({error}). Save it again.") from None
    except OSError as error:
        if not is_eof_error(error):
            raise
        raise InputError(f"{path} is cut short. Save it again.") from None


def _map_raw(path: Path, dtype: Any, shape: Shape | None) -> Any:
    if dtype is None:
        hint = "To read it as raw, give dtype= and a row's shape=."
        raise InputError(f"{path} is not a .npy or .pt file. {hint}")
    try:
        dtype = (
            torch.empty(0, dtype=dtype).numpy().dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)
        )
    except TypeError:
        raise InputError(f"{path}: numpy has no dtype {dtype}. Choose another, or use a .pt file.") from None
    row = () if shape is None else tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if dtype.hasobject or not dtype.itemsize or not all(size and size > 0 for size in row):
        raise InputError(f"{path} needs a dtype of numbers, and the shape of one row, not {dtype} and {row}.")
    size, row_size = path.stat().st_size, math.prod(map(int, row)) * dtype.itemsize
    if not size or size % row_size:
        rows = f"rows of {row_size} bytes ({dtype}, shape {row})"
        raise InputError(f"{path} has {size} bytes, which don't divide into {rows}. Check dtype and shape.")
    return np.memmap(path, dtype, "r", shape=(size // row_size, *row))


def _map_pt(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            problem = "is in torch's legacy format, or not torch's, and can't be mapped"
            raise InputError(f"{path} {problem}. Save it again with today's torch.save.")
    try:
        return torch.load(os.fspath(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        hint = "Save a tensor, or a dict or tuple of tensors."
        raise InputError(f"{path} holds objects that are not safe to load. {hint}") from None
    except (RuntimeError, OSError) as error:
        raise InputError(f"{path} is damaged, or can't be mapped: {error}") from None


class PreloadedDataset(Dataset[Any]):
    """Every sample of `dataset`, read once and kept in memory. `transform` runs on each access.

    It raises MemoryError for data that would take more than `max_bytes`, or than the memory that is free.
    """

    def __init__(
        self, dataset: Any, transform: Callable[[Any], Any] | None = None, *, max_bytes: int | None = None
    ) -> None:
        self.transform = transform
        pickler, budget = _SamplePickler(), _MemoryBudget(max_bytes)
        self._blocks: list[NDArray[np.uint8]] = []
        self._block_starts = [0]
        block, offsets, size = bytearray(), array("q", [0]), 0
        for count, record in enumerate(_pickled_samples(dataset, pickler, budget), 1):
            size += len(record)
            budget.check(size + count * OFFSET_BYTES, count)
            block += record
            offsets.append(size)
            # A single buffer would be copied as it grew, doubling the peak. Blocks grow, so they stay few.
            if len(block) >= MIN_BLOCK_BYTES and len(block) >= size // 8:
                self._blocks.append(np.frombuffer(block, np.uint8))
                self._block_starts.append(size)
                block = bytearray()
        self._blocks.append(np.frombuffer(block, np.uint8))
        self._offsets = np.frombuffer(offsets, np.int64)
        self._code = pickler.references

    @property
    def nbytes(self) -> int:
        return int(self._offsets[-1]) + len(self) * OFFSET_BYTES

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2].tolist()
        number = bisect_right(self._block_starts, start) - 1
        base = self._block_starts[number]
        sample = load_with_references(self._blocks[number][start - base : end - base].data, self._code)
        return sample if self.transform is None else self.transform(sample)


class _MemoryBudget:
    """Raises MemoryError as soon as it is clear that the data won't fit."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = float("inf") if max_bytes is None else max_bytes
        self.room = float("inf")
        self.next_check = 0

    def check(self, used: int, count: int, expected: float = 0) -> None:
        if used >= self.next_check:
            # Other processes may take memory meanwhile.
            self.room = min(self.room, (available_memory() + used) * MAX_MEMORY_FRACTION)
            self.next_check = used + MIN_BLOCK_BYTES
        if (need := max(used, expected)) <= self.room and need <= self.max_bytes:
            return
        limit = f"max_bytes is {_size(self.max_bytes)}"
        if self.room < self.max_bytes:
            limit = f"only {_size(self.room)} of memory can be spared"
        raise MemoryError(
            f"Preloading needs at least {_size(need)}, judged by {count:,} of the samples, but {limit}. "
            "Preload a smaller form (uint8, or encoded files) and convert it in transform=, "
            "preload a Subset, or leave the data on disk with MappedDataset."
        )


def _size(size: float) -> str:
    return format_bytes(size) if size >= 1e7 else f"{size:,.0f} bytes"


def _pickled_samples(dataset: Any, pickler: "_SamplePickler", budget: _MemoryBudget) -> Iterator[bytes]:
    """Each sample's pickle, in order."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        yield from (pickler.pack(sample, index) for index, sample in enumerate(dataset))
        return

    def read(index: int) -> bytes:
        try:
            sample = dataset[index]
        except Exception as error:
            error.add_note(f"While preloading sample {index}.")
            raise
        return pickler.pack(sample, index)

    # Probe random samples, since the data may be sorted by size.
    total, probed = len(dataset), dict[int, bytes]()
    draws = random_bits(derive_seed("preload"), 0, SIZE_PROBES if total > SIZE_PROBES else 0).tolist()
    for index in dict.fromkeys(bits % total for bits in draws):
        probed[index] = read(index)
        sizes = np.array([len(record) + OFFSET_BYTES for record in probed.values()], np.int64)
        # A lower bound on the mean, so that a few large samples don't rule out data that would fit.
        mean = sizes.mean() - 4 * sizes.std() / len(sizes) ** 0.5 if len(sizes) >= SIZE_PROBES // 2 else 0
        budget.check(int(sizes.sum()), len(sizes), mean * total)
    for index in range(total):
        yield probed.pop(index) if index in probed else read(index)


class _SamplePickler(ReferencePickler):
    """Keeps classes and functions by reference, since a local one has no name that pickle could find."""

    def pack(self, sample: Any, index: int) -> bytes:
        try:
            return self.dumps(sample)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            hint = "Return plain data, and make such objects in transform=."
            raise TypeError(f"Sample {index} can't be preloaded: {error}. {hint}") from error

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, (type, FunctionType)):
            return None
        if getattr(item, "__bases__", None) == (tuple,) and hasattr(item, "_fields"):
            # A __getitem__ that calls namedtuple() makes a new class for every sample.
            return self.refer_to(item, key=(item.__module__, item.__qualname__, item._fields))
        return self.refer_to(item, key=id(item))

    def reducer_override(self, item: Any) -> Any:
        if type(item) in (np.ndarray, np.memmap):
            # Without the copy, a read-only array would come back read-only.
            return np.array(item).__reduce_ex__(5)
        if not isinstance(item, Tensor) or not is_dense(item):
            return NotImplemented
        # torch would pickle the whole storage behind a view.
        own = torch.empty(item.shape, dtype=item.dtype, device="cpu").copy_(item.detach().as_subclass(Tensor))
        data = pickle.PickleBuffer(_bytes_of(own).data)
        return _tensor, (data, item.dtype, tuple(item.shape), type(item), item.__dict__)


def _bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy()


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], kind: Any, state: Any) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    tensor.__dict__.update(state)
    return tensor
