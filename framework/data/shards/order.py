"""The order in which shards are read, and which of them are held out. A change here changes users' results.

An epoch shuffles the shards, and then the samples within each block of a few shards. That sequence is cut
into `interleave` runs, which are read side by side, and each fills its own slice of every global batch. Ranks
take slices of a batch too, so each meets only its own runs' shards, though the order knows nothing of ranks.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import ShardsArgs
from framework.data.listing import Indices, Labels
from framework.host.errors import SettingError
from framework.loader.rng import derive_seed, permutation

log = logging.getLogger("crosstrain")

# By default, this share of the shards is in use at a time: within the next two limits, and at least two.
_SHARE_IN_USE = 1 / 8
_MAX_INTERLEAVE, _MAX_BLOCK = 64, 4
# How far a mix of classes may be from the whole set's, as a chi-squared divergence: that of a block, which
# may be all that a rank sees; and that of the blocks in use together, or of a shard that is held out.
_MAX_BLOCK_DIVERGENCE, _MAX_DIVERGENCE = 0.1, 0.01


class Blocks(NamedTuple):
    """Wherever this speaks of a shard, a Parquet file's row group counts as one."""

    size: int = 1
    interleave: int = 1
    # Whether any shard is a fair sample of the classes.
    are_fair: bool = False

    def order(self, shards: Indices, batch_size: int, seed: int | None) -> Indices:
        """An epoch's indices, given each sample's shard. Without a seed, each run is read as it is stored."""
        sequence = np.arange(len(shards)) if seed is None else _shuffled(shards, self.size, seed)
        runs = min(self.interleave, batch_size)

        def runs_in(total: int) -> Indices:
            return (np.arange(total) * runs // max(1, total)).astype(np.min_scalar_type(runs))

        full, rest = divmod(len(shards), batch_size)
        run_at = np.concatenate([np.tile(runs_in(batch_size), full), runs_in(rest)])
        order = np.empty_like(sequence)
        order[np.argsort(run_at, kind="stable")] = sequence
        return order


def _shuffled(shards: Indices, size: int, seed: int) -> Indices:
    is_used = np.bincount(shards) > 0
    count, block_of = int(is_used.sum()), np.zeros(len(is_used), np.uint32)
    # What is left over is spread among the blocks: a short block would be less well mixed.
    block_of[is_used] = permutation(derive_seed(seed, "shards"), count) * max(1, count // size) // count
    order = permutation(seed, len(shards))
    return order[np.argsort(block_of[shards[order]], kind="stable")]


def held_out_shards(
    shards: Indices, has_copies: NDArray[np.bool_], shares: Sequence[float], seed: int
) -> list[Indices]:
    """The indices of train, val and test. The last two take whole shards, and part of one more.

    Samples with copies come last, as their copies would have to follow them from all other shards.
    """
    order = _shuffled(shards, 1, derive_seed(seed, "split"))
    order = order[np.argsort(has_copies[order], kind="stable")]
    vals, tests = (max(share > 0, round(share * len(order))) for share in shares)
    if vals + tests >= len(order):
        raise SettingError("data.val_fraction", f"leaves none of the {len(order)} samples to train on.")
    test, val, train = map(np.sort, np.split(order, [tests, tests + vals]))
    return [train, val, test]


def choose_blocks(args: ShardsArgs, sizes: Indices, labels: Labels, most_in_use: int) -> Blocks:
    """`sizes` counts the samples in each training shard. Only the data and the settings decide."""
    count, divergence = len(sizes), _divergence(sizes, labels)
    in_use = max(2, min(int(count * _SHARE_IN_USE), most_in_use))
    interleave = args.interleave or min(_MAX_INTERLEAVE, 2 ** int(math.log2(in_use)))
    size = args.block_shards or max(1, min(_MAX_BLOCK, in_use // interleave))
    most = min(_MAX_BLOCK_DIVERGENCE, _MAX_DIVERGENCE * interleave)
    # A block of k shards, drawn without replacement, has the divergence of one times 1 / k - 1 / count.
    needed = math.ceil(divergence / (most + divergence / count))
    if size < needed and count // size > 1:
        hint = "`crosstrain pack` writes them shuffled."
        needed = needed if count // needed > 1 else count
        if args.block_shards:
            problem = f"is {size}, but the shards are sorted by class, so the model would learn less"
            raise SettingError("data.args.block_shards", f"{problem}. Set it to {needed}. Or {hint}")
        size = needed
        message = (
            "The shards are sorted by class, so %s of the %s are shuffled together, which reads more. %s"
        )
        log.warning(message, f"{size:,}", f"{count:,}", hint, extra={"training_only": True})
    return Blocks(size, interleave, count > 1 and divergence < _MAX_DIVERGENCE)


def _divergence(sizes: Indices, labels: Labels) -> float:
    """How far a shard's mix of classes is from the whole set's, on average, beyond what chance gives."""
    totals, ends, statistic = np.bincount(labels), np.cumsum(sizes), -1.0
    for size, end in zip(sizes.tolist(), ends.tolist(), strict=True):
        classes, counts = np.unique(labels[end - size : end], return_counts=True)
        statistic += math.fsum(counts**2 / totals[classes]) / size
    # Pearson's test: by chance, the statistic has this mean, and twice this variance.
    freedom = (len(sizes) - 1) * (np.count_nonzero(totals) - 1)
    by_chance = (freedom + 4 * math.sqrt(2 * freedom)) / max(1, len(labels) - 1)
    return max(0.0, round(float(statistic - by_chance), 6))
