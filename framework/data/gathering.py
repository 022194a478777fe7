"""An epoch of a quick split, read with no loader, whose bookkeeping costs more than a small batch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from framework.data.listing import UnreadableSampleError
from framework.data.plan import Cut, Plan, Shard
from framework.data.shards import Part, QuickShards, TensorShards
from framework.host.stopwatch import Cost, Stopwatch
from framework.loader.orders import note_sample

# Larger shards take longer to copy out than the calls that are saved.
MOST_BYTES_OF_ONE, MOST_BYTES_TOGETHER, MOST_TOGETHER = 2**16, 2**19, 64


class Gatherer:
    """Small shards are gathered several at a time."""

    def __init__(self, dataset: QuickShards | TensorShards) -> None:
        self._dataset, self._stopwatch = dataset, Stopwatch()
        # Known once a shard has been seen.
        self._together = 0

    def parts(self, plan: Plan, note: Callable[[Cost], None]) -> Iterator[Part]:
        """`note` gets the cost of one, now and then."""
        shards = iter(plan)
        while some := list(islice(shards, self._together or 1)):
            self._stopwatch.start()
            parts = (len(some) > 1 and self._at_once(some)) or [self._singly(some[0])]
            if cost := self._stopwatch.stop():
                note(Cost(*(seconds / len(parts) for seconds in cost)))
            self._together = self._together or _how_many_like(parts[0], plan.cut)
            yield from parts
            yield from map(self._singly, some[len(parts) :])

    def _singly(self, shard: Shard) -> Part:
        try:
            return self._dataset[shard]
        except Exception as error:
            note_sample(error, shard)
            raise

    def _at_once(self, shards: list[Shard]) -> list[Part]:
        """Nothing if a sample can't be read, which must be raised or skipped in its turn."""
        with suppress(UnreadableSampleError):
            if whole := self._dataset.joined(shards):
                sizes = [len(shard.indices) for shard in shards]
                # Not views: a kernel may round by its input's alignment, and a task may keep a batch.
                batches = zip(*(torch.split_with_sizes_copy(one, sizes) for one in whole), strict=True)  # type: ignore[func-returns-value]
                kind: Any = type(whole)
                return [Part(kind(batch), shard.share) for batch, shard in zip(batches, shards, strict=True)]
        return []


def _how_many_like(part: Part, cut: Cut) -> int:
    if not all(type(one) is Tensor and one.layout is torch.strided for one in part.batch):
        return 1
    if any(one.requires_grad or not one.is_contiguous() for one in part.batch):
        return 1
    # Of a full one: a resumed run may begin with an epoch's short last batch.
    size = max(1, sum(one[0].nbytes for one in part.batch) * cut.sizes(cut.batch_size)[0])
    return min(MOST_TOGETHER, MOST_BYTES_TOGETHER // size) if size <= MOST_BYTES_OF_ONE else 1
