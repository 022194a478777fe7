"""Reads samples out of shards: a batch at a time, and with the storage told what comes next."""

import io
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch.utils.data import Subset
from xxhash import xxh32_intdigest

from framework.data.decode import image_opener, open_image
from framework.data.image_files import EncodedImages
from framework.data.listing import Indices, UnreadableSampleError
from framework.data.shards import formats
from framework.data.shards.index import INDEX_FILE, ShardIndex, is_parquet
from framework.data.shards.order import Blocks
from framework.data.shards.storage import Range, Shard, Storage
from framework.host.errors import StorageError
from framework.host.resources import span

# Each process keeps the compressed Parquet row groups that are in use, up to about this size.
MAX_ROW_GROUP_BYTES = 2**30
# A shard is not fetched whole for fewer than one in this many of its samples, as under data.limit.
_MAX_WASTE = 20
# Validation replaces what training has announced, so that is repeated every so many micro-batches.
_ANNOUNCE_EVERY = 64
_BLOCKS_AHEAD = 2


class _RowGroups(OrderedDict[int, Any]):
    """pyarrow tables by part, the last used last. A worker starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroups, ()


class ShardSamples(EncodedImages):
    """The samples in one split's shards. `column` names the images, if Parquet has several."""

    def __init__(
        self, storage: Storage, shards: list[Shard], indexes: Sequence[ShardIndex], column: str | None
    ) -> None:
        self.storage, self.shards, self._column = storage, shards, column
        self.samples = np.concatenate([index.samples for index in indexes])
        self.parts = np.concatenate([index.parts for index in indexes])
        self._shard_of = np.repeat(np.arange(len(shards)), [len(index.parts) for index in indexes])
        self._firsts = np.cumsum(self.parts["samples"]) - self.parts["samples"]
        # The loader would otherwise scan it for changes in every epoch.
        self.samples.flags.writeable = False
        self.blocks = Blocks()
        self._held: dict[int, Any] = {}
        self._row_groups = _RowGroups()

    def __len__(self) -> int:
        return len(self.samples)

    def parts_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self._firsts, rows, "right") - 1

    def _shard(self, part: int) -> Shard:
        return self.shards[int(self._shard_of[part])]

    def name(self, row: int) -> str:
        number = self._shard_of[self.parts_of(np.array(row))]
        first = self._firsts[np.searchsorted(self._shard_of, number)]
        return f"{self.storage.root}/{self.shards[number].name}, sample {row - first}"

    def key(self, row: int) -> str:
        """The sample's key in a tar file. Keys are not in the index, so this reads the sample."""
        is_in_tar = not is_parquet(self._shard(int(self.parts_of(np.array(row)))).name)
        return self.members(row)["__key__"] if is_in_tar else ""

    def content(self, row: int) -> bytes:
        found = self._held.get(row) or self._read(np.array([row]), False)[row]
        if isinstance(found, bytes):
            _, _, _, at, length, _ = self.samples[row].item()
            return found[at : at + length]
        return formats.image_in(*found.values())

    def members(self, row: int) -> dict[str, Any]:
        """A tar sample's bytes by extension, with its `__key__`; or a Parquet row by column."""
        found = self._held.get(row) or self._read(np.array([row]), True)[row]
        if not isinstance(found, bytes):
            return dict(found)
        (sample,) = formats.tar_samples(io.BytesIO(found))
        return {"__key__": sample.key} | {name: sample.raw[at] for name, at in sample.members.items()}

    def image(self, row: int) -> Image:
        try:
            return open_image(Path(), self.content(row), self.levels)
        except UnreadableSampleError as error:
            name = f"{self.name(row)} ({key})" if (key := self.key(row)) else self.name(row)
            raise UnreadableSampleError(f"{name}: {str(error).partition(': ')[2]}") from None

    def may_be_deep(self, row: int) -> bool:
        return bool(self.parts["may_be_deep"][self.parts_of(np.array(row))])

    def opener(self, row: int) -> AbstractContextManager[Callable[[], Image]]:
        return image_opener(Path(), self.content(row))

    @contextmanager
    def holding(self, rows: Indices, all_columns: bool = False) -> Iterator[None]:
        """Read these samples together, so that a server's latency is paid once."""
        with span("reading"):
            self._held = self._read(rows, all_columns)
        try:
            yield
        finally:
            self._held = {}

    def _read(self, rows: Indices, all_columns: bool) -> dict[int, Any]:
        """By row: the bytes of the sample's range, or its cells if its row group had to be read."""
        ranges, in_groups = dict[int, Range](), dict[int, list[int]]()
        places = zip(rows.tolist(), self.parts_of(rows).tolist(), self.samples[rows].tolist(), strict=True)
        for row, part, (start, size, *_) in places:
            shard = self._shard(part)
            if is_parquet(shard.name) and (all_columns or not size):
                in_groups.setdefault(part, []).append(row)
            else:
                ranges[row] = shard, start, size
        found: dict[int, Any] = dict(zip(ranges, self.storage.read(list(ranges.values())), strict=True))
        for row, content in found.items():
            if xxh32_intdigest(content) != self.samples["check"][row]:
                hint = f"Restore the shard; or to use it as it is, delete any {INDEX_FILE} beside it."
                raise StorageError(f"{self.name(row)}: has changed since it was indexed. {hint}")
        for part, wanted in in_groups.items():
            table = self._row_group(part)
            if not all_columns:
                table = table.select([self._column or formats.image_columns(table.schema)[0]])
            found |= {row: table.slice(row - self._firsts[part], 1).to_pylist()[0] for row in wanted}
        return found

    def _row_group(self, part: int) -> Any:
        if (table := self._row_groups.pop(part, None)) is None:
            start, size, _, number, footer_size, *_ = self.parts[part].item()
            shard = self._shard(part)
            raw, footer = self.storage.read(
                [(shard, start, size), (shard, shard.size - footer_size, footer_size)]
            )
            table = formats.read_row_group(number, start, raw, footer)
            # A batch may reach into each run's next block.
            most = min(2 * self.blocks.size * self.blocks.interleave, MAX_ROW_GROUP_BYTES // size)
            while len(self._row_groups) >= max(1, most):
                self._row_groups.popitem(last=False)
        self._row_groups[part] = table
        return table

    def announcer(self, micro_batches: Iterable[Indices], split: Indices) -> Callable[[int], None]:
        """A function to call with the number of each micro-batch, which tells the storage what to fetch.

        `micro_batches` gives the rows that this rank has yet to read, and `split` has those of all ranks.
        """
        first_use, last_use = np.full(len(self.parts), np.inf), np.full(len(self.parts), -1)
        for number, rows in enumerate(micro_batches):
            parts = self.parts_of(rows)
            first_use[parts], last_use[parts] = np.minimum(first_use[parts], number), number
        wanted = np.argsort(first_use, kind="stable")
        used = np.bincount(self.parts_of(split), minlength=len(self.parts))
        wanted = wanted[(used * _MAX_WASTE >= self.parts["samples"])[wanted]]
        ends = set((last_use + 1).tolist())

        def announce(number: int) -> None:
            if number in ends or number % _ANNOUNCE_EVERY == 0:
                left = wanted[last_use[wanted] >= number]
                in_use = max(self.blocks.size, int((first_use[left] <= number).sum()))
                left = left[: in_use * (1 + _BLOCKS_AHEAD)]
                starts, sizes = (self.parts[name][left].tolist() for name in ("start", "size"))
                self.storage.will_read(zip(map(self._shard, left), starts, sizes, strict=True))

        return announce


@dataclass(frozen=True, eq=False)
class DecodedShards:
    """One split, as the callable in `data.decode` gives it. It counts as a user's dataset."""

    inputs: ShardSamples
    rows: Indices
    decode: Callable[[dict[str, Any]], Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.decode(self.inputs.members(int(self.rows[index])))


def in_shards(dataset: Any, indices: Indices | slice = slice(None)) -> tuple[ShardSamples, Indices] | None:
    """The store and the rows of these samples of a dataset. None if it does not read shards."""
    if isinstance(dataset, Subset):
        found = in_shards(dataset.dataset)
        return found and (found[0], found[1][np.asarray(dataset.indices)[indices]])
    # A property of a user's dataset is not run.
    store = getattr(dataset, "__dict__", {}).get("inputs")
    return (store, dataset.rows[indices]) if isinstance(store, ShardSamples) else None


def holding(dataset: Any, indices: Indices) -> AbstractContextManager[None]:
    """If the dataset reads shards, have these samples in memory for the block."""
    found = in_shards(dataset, indices)
    return found[0].holding(found[1], isinstance(dataset, DecodedShards | Subset)) if found else nullcontext()
