"""Reads many samples in one call of a dataset's `__getitems__`, where that gives what `__getitem__` would."""

from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from framework.loader.rng import derive_seed, random_bits, reseed, states_in_use
from framework.loader.tree import PLAIN_TYPES, batch_differences

# With fewer, the sample that is read again for comparison costs more than is saved.
_MIN_SAMPLES = 8
_SAMPLES_PROBED = 16


class BulkReader:
    """A sample must not depend on its micro-batch, but `__getitems__` may draw noise or pad to the longest.

    So it is compared with `__getitem__` on samples from all over the dataset, then on one of each call, and
    is given up at the first difference or random draw.
    """

    def __init__(self) -> None:
        self._is_usable: bool | None = None

    def read(self, dataset: Any, indices: list[int], seeds: list[int]) -> list[Any] | None:
        """The samples, each of which has a seed. None if they must be read one by one."""
        if self._is_usable is False or len(indices) < _MIN_SAMPLES:
            return None
        # Read one by one, the sample that raises gets its name.
        with suppress(Exception):
            if self._is_usable is None:
                self._is_usable = False
                bits = random_bits(derive_seed("probe"), 0, _SAMPLES_PROBED).tolist()
                spread = [one % len(dataset) for one in bits]
                if _read_and_compare(dataset, spread, bits, range(_SAMPLES_PROBED)) is None:
                    return None
            self._is_usable, place = True, seeds[0] % len(seeds)
            samples = _read_and_compare(dataset, indices, seeds, range(place, place + 1))
            self._is_usable = samples is not None
            return samples
        return None


def _read_and_compare(dataset: Any, indices: list[int], seeds: list[int], places: range) -> list[Any] | None:
    base, rows = dataset, indices
    while type(base).__getitem__ is Subset.__getitem__:
        base, rows = base.dataset, [int(base.indices[row]) for row in rows]
    # An inherited `__getitems__` would bypass a subclass's `__getitem__`.
    owner = next(one for one in type(base).__mro__ if vars(one).keys() & {"__getitem__", "__getitems__"})
    if not vars(owner).get("__getitems__"):
        return None
    reseed(seeds[0])
    before, samples = states_in_use(), base.__getitems__(rows)
    if states_in_use() != before or not isinstance(samples, list) or len(samples) != len(rows):
        return None
    for place in places:
        reseed(seeds[place])
        if not _are_same(samples[place], dataset[indices[place]]):
            return None
    return samples


def _are_same(one: Any, other: Any) -> bool:
    """With short cuts for lists of tokens, which `batch_differences` takes long over."""
    if type(one) is type(other) is dict:
        return list(one) == list(other) and all(map(_are_same, one.values(), other.values()))
    if type(one) is type(other) and type(one) in (list, tuple):
        kinds = list(map(type, one))
        if kinds != list(map(type, other)):
            return False
        return (PLAIN_TYPES.issuperset(kinds) and one == other) or all(map(_are_same, one, other))
    return not batch_differences([one], [other])
