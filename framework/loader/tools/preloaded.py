"""A dataset read once into flat arrays. Python objects would be copied into every worker that reads them."""

import io
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from framework.host.memory import available_memory, in_units
from framework.loader.keys import key, random_bits

PROBES = 32
SMALLEST_BLOCK = 16 * 2**20
# The rest is left for the model and the batches.
SHARE_OF_MEMORY = 0.9
OFFSET_BYTES = 8


class PreloadedDataset(Dataset[Any]):
    """Every sample of `dataset`, read once and kept in memory. `transform` runs on each access.

    It raises MemoryError for data that would take more than `max_bytes`, or than the memory that is free.
    """

    def __init__(
        self, dataset: Any, transform: Callable[[Any], Any] | None = None, *, max_bytes: int | None = None
    ) -> None:
        self.transform = transform
        packer, budget = _Packer(), _Budget(max_bytes)
        self._blocks: list[NDArray[np.uint8]] = []
        self._block_starts = [0]
        block, offsets, size = bytearray(), array("q", [0]), 0
        for count, record in enumerate(_records(dataset, packer, budget), 1):
            size += len(record)
            budget.check(size + count * OFFSET_BYTES, count)
            block += record
            offsets.append(size)
            # One buffer would be copied as it grew, which doubles the peak. Growing blocks stay few.
            if len(block) >= SMALLEST_BLOCK and len(block) >= size // 8:
                self._blocks.append(np.frombuffer(block, np.uint8))
                self._block_starts.append(size)
                block = bytearray()
        self._blocks.append(np.frombuffer(block, np.uint8))
        self._offsets = np.frombuffer(offsets, np.int64)
        self._code = packer.code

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
        unpacker = _Unpacker(io.BytesIO(self._blocks[number][start - base : end - base].data))
        unpacker.code = self._code
        sample = unpacker.load()
        return sample if self.transform is None else self.transform(sample)


class _Budget:
    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = float("inf") if max_bytes is None else max_bytes
        self.room = float("inf")
        self.next_look = 0

    def check(self, held: int, count: int, expected: float = 0) -> None:
        if held >= self.next_look:
            # Other processes may take memory meanwhile.
            self.room = min(self.room, (available_memory() + held) * SHARE_OF_MEMORY)
            self.next_look = held + SMALLEST_BLOCK
        if (need := max(held, expected)) <= self.room and need <= self.max_bytes:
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
    return in_units(size) if size >= 1e7 else f"{size:,.0f} bytes"


def _records(dataset: Any, packer: "_Packer", budget: _Budget) -> Iterator[bytes]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        yield from (packer.pack(sample, index) for index, sample in enumerate(dataset))
        return

    def read(index: int) -> bytes:
        try:
            sample = dataset[index]
        except Exception as error:
            error.add_note(f"While preloading sample {index}.")
            raise
        return packer.pack(sample, index)

    # Samples from all over come first, since the data may be sorted by size.
    total, probed = len(dataset), dict[int, bytes]()
    places = random_bits(key("preload"), 0, PROBES if total > PROBES else 0).tolist()
    for index in dict.fromkeys(bits % total for bits in places):
        probed[index] = read(index)
        sizes = np.array([len(record) + OFFSET_BYTES for record in probed.values()], np.int64)
        # A low bound on the mean, so that a few large samples don't get data refused that would fit.
        mean = sizes.mean() - 4 * sizes.std() / len(sizes) ** 0.5 if len(sizes) >= PROBES // 2 else 0
        budget.check(int(sizes.sum()), len(sizes), mean * total)
    for index in range(total):
        yield probed.pop(index) if index in probed else read(index)


class _Packer(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        # Classes and functions are kept by reference: a local one has no name that pickle could find.
        self.code: list[Any] = []
        self.numbers: dict[Any, int] = {}

    def pack(self, sample: Any, index: int) -> bytes:
        self.file.seek(0)
        self.file.truncate()
        self.clear_memo()
        try:
            self.dump(sample)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            cure = "Return plain data, and make such objects in transform=."
            raise TypeError(f"Sample {index} can't be preloaded: {error}. {cure}") from error
        return self.file.getvalue()

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, (type, FunctionType)):
            return None
        identity: Any = id(item)
        if getattr(item, "__bases__", None) == (tuple,) and hasattr(item, "_fields"):
            # A __getitem__ that calls namedtuple() makes a new class for every sample.
            identity = item.__module__, item.__qualname__, item._fields
        if identity not in self.numbers:
            self.numbers[identity] = len(self.code)
            self.code.append(item)
        return self.numbers[identity]

    def reducer_override(self, item: Any) -> Any:
        if type(item) in (np.ndarray, np.memmap):
            # Without the copy, a read-only array would come back read-only.
            return np.array(item).__reduce_ex__(5)
        if (
            not isinstance(item, Tensor)
            or item.layout != torch.strided
            or item.is_quantized
            or item.is_nested
        ):
            return NotImplemented
        # torch would pickle the whole storage behind a view.
        own = torch.empty(item.shape, dtype=item.dtype, device="cpu").copy_(item.detach().as_subclass(Tensor))
        data = pickle.PickleBuffer(_bytes_of(own).data)
        return _tensor, (data, item.dtype, tuple(item.shape), type(item), item.__dict__)


class _Unpacker(pickle.Unpickler):
    code: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.code[number]


def _bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy()


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], kind: Any, state: Any) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    tensor.__dict__.update(state)
    return tensor
