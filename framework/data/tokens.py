"""`data.batch_sampler: tokens`: batches of samples of similar length, within a budget of tokens."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import Subset

from framework.data.batching import name_in_source, read_samples
from framework.data.listing import Indices, ReadErrors, chunks
from framework.data.reading import BulkReader
from framework.host.errors import SettingError
from framework.loader.dataset_copies import reading_a_copy
from framework.loader.rng import Generators, SeedsItself, derive_seed, isolated, permutation, random_bits

_ARGS = "data.batch_sampler_args"
_SAMPLES_PER_READ = 64


class TokenBatchSampler(SeedsItself):
    """Only samples of equal length change places, so every epoch has equally many batches."""

    def __init__(self, dataset: Any, max_tokens: int, key: str | int | None, seed: int, skips: bool) -> None:
        if type(max_tokens) is not int or max_tokens < 1:
            raise SettingError(_ARGS, f"gives max_tokens {max_tokens!r}. Write a whole number, 1 or more.")
        listed = _listed_lengths(dataset) if key is None else None
        lengths = _read_lengths(dataset, key, skips) if listed is None else listed
        self._lengths, self._seed, self._epoch = np.maximum(lengths, 1), seed, 0
        self._starts = [0]
        for place, length in enumerate(np.sort(self._lengths).tolist()):
            if place and length * (place + 1 - self._starts[-1]) > max_tokens:
                self._starts.append(place)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        order = permutation(derive_seed(self._seed, self._epoch, "ties"), len(self._lengths))
        batches = np.split(order[np.argsort(self._lengths[order], kind="stable")], self._starts[1:])
        shuffled = permutation(derive_seed(self._seed, self._epoch, "batches"), len(batches))
        return (batches[number].tolist() for number in shuffled)


def _listed_lengths(dataset: Any) -> Indices | None:
    if (given := getattr(dataset, "lengths", None)) is None:
        whole = _listed_lengths(dataset.dataset) if type(dataset) is Subset else None
        return None if whole is None else whole[np.asarray(dataset.indices)]
    with suppress(TypeError, ValueError):
        if (lengths := np.asarray(given, np.int64)).shape == (len(dataset),):
            return lengths
    problem = f"is tokens, but the `lengths` of {type(dataset).__name__} are not one number for each sample"
    raise SettingError("data.batch_sampler", f"{problem}. Fix them, or set {_ARGS}.key.")


def _read_lengths(dataset: Any, key: str | int | None, skips: bool) -> Indices:
    lengths, reader = np.zeros(len(dataset), np.int64), BulkReader()
    with reading_a_copy(dataset) as private, isolated(generators := Generators([("dataset", private)])):
        generators.seed(0)
        for chunk in chunks(len(dataset), _SAMPLES_PER_READ):
            indices = list(range(len(dataset))[chunk])
            seeds = random_bits(derive_seed("lengths"), indices[0], len(indices)).tolist()
            errors: ReadErrors = {}
            samples = read_samples(private, indices, seeds, reader, errors if skips else None)
            for place, index in enumerate(indices):
                if place not in errors:
                    lengths[index] = _length_of(samples[place], key, dataset, index)
        # So that `reading_a_copy` can collect it, and close what it has opened.
        del private
    return lengths


def _length_of(sample: Any, key: str | int | None, dataset: Any, index: int) -> int:
    """That of the entry `key`, or else of the sample's longest list or array."""
    parts = sample.values() if isinstance(sample, Mapping) else [sample]
    with suppress(TypeError, ValueError, LookupError):
        if key is not None:
            return len(sample[key])
        if isinstance(sample, list | tuple):
            parts = [one for one in sample if _is_sequence(one)] or [sample] * isinstance(sample, list)
        return max(len(one) for one in parts if _is_sequence(one))
    what = "no list or array" if key is None else f"no entry {key!r} with a length"
    keys = f" It has: {', '.join(map(str, sample))}." if isinstance(sample, Mapping) else ""
    hint = f"Set {_ARGS}.key to the entry to measure, or give the dataset a `lengths` list."
    problem = f"is tokens, but sample {name_in_source(dataset, index)} has {what}"
    raise SettingError("data.batch_sampler", f"{problem}.{keys} {hint}")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
