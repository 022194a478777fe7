"""Reads many samples in one call of a dataset's `__getitems__`, where that gives what `__getitem__` would."""

from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from framework.loader.rng import reseed, states_in_use
from framework.loader.tree import PLAIN_TYPES, batch_differences

# With fewer, the sample that is read again for comparison costs more than is saved.
_MIN_SAMPLES = 8


class BulkReader:
    """A sample must not depend on its micro-batch, but `__getitems__` may draw noise or pad to the longest.

    No comparison of a few samples rules that out, so the dataset must vouch for it. Even then it is compared
    with `__getitem__` on one sample of each call, and is given up at the first difference or random draw.
    """

    def __init__(self) -> None:
        self._is_usable = True

    def read(self, dataset: Any, indices: list[int], seeds: list[int]) -> list[Any] | None:
        """The samples, each of which has a seed. None if they must be read one by one."""
        if not self._is_usable or len(indices) < _MIN_SAMPLES:
            return None
        # Read one by one, the sample that raises gets its name.
        with suppress(Exception):
            samples = _read_and_compare(dataset, indices, seeds)
            self._is_usable = samples is not None
            return samples
        return None


def _read_and_compare(dataset: Any, indices: list[int], seeds: list[int]) -> list[Any] | None:
    base, rows = dataset, indices
    while type(base).__getitem__ is Subset.__getitem__:
        base, rows = base.dataset, [int(base.indices[row]) for row in rows]
    # An inherited `__getitems__` would bypass a subclass's `__getitem__`.
    owner = next(one for one in type(base).__mro__ if vars(one).keys() & {"__getitem__", "__getitems__"})
    if not (vars(owner).get("__getitems__") and _vouches(base)):
        return None
    reseed(seeds[0])
    before, samples = states_in_use(), base.__getitems__(rows)
    if states_in_use() != before or not isinstance(samples, list) or len(samples) != len(rows):
        return None
    reseed(seeds[place := seeds[0] % len(seeds)])
    return samples if _are_same(samples[place], dataset[indices[place]]) else None


def _vouches(dataset: Any) -> bool:
    """By `getitems_is_exact`, or as an Arrow table does, by a `format` that is no function of the user's."""
    output_format = getattr(dataset, "format", None)
    is_plain_table = isinstance(output_format, dict) and output_format.get("type", "custom") != "custom"
    return bool(getattr(dataset, "getitems_is_exact", is_plain_table))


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
