"""Keeps a split on the GPU, and gathers and augments its batches there."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from framework.data.dataset import BuiltInDataset
from framework.data.listing import ArrayStore, Bits, Indices, UnreadableSampleError
from framework.data.preprocessing import to_device
from framework.data.transforms import cropped, padded

BYTES_AT_A_TIME = 2**23
# Those that every supported torch can gather on a GPU.
_USUAL_TYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def holds_tensors(dataset: Any) -> bool:
    # Exact types: a subclass may do something of its own to each sample.
    return holds_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def is_on_gpu(dataset: Any) -> bool:
    """Such tensors can't be pinned, nor read by a forked worker."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and any(getattr(one, "is_cuda", False) for one in dataset.tensors)


class TensorRows:
    """A TensorDataset under any number of Subsets, as random_split makes them."""

    def __init__(self, dataset: Any) -> None:
        rows: Indices = np.arange(len(dataset))
        while type(dataset) is Subset:
            rows, dataset = np.asarray(dataset.indices, np.int64)[rows], dataset.dataset
        # A Subset may count from the end.
        self.rows, self.whole = np.where(rows < 0, rows + len(dataset), rows), dataset

    @property
    def is_plain(self) -> bool:
        """Whether a copy of some rows is as good as the rows themselves."""
        return all(map(_is_plain, self.whole.tensors))

    def __getitem__(self, indices: Indices) -> list[Tensor]:
        """A list, as default_collate gives."""
        return _gathered(self.whole.tensors, self.rows[indices])


def _is_plain(one: Any) -> bool:
    is_dense = type(one) is Tensor and one.layout is torch.strided and not one.is_nested
    return is_dense and one.dtype in _USUAL_TYPES and not one.requires_grad


def _gathered(tensors: Sequence[Any], rows: Indices) -> list[Tensor]:
    here = torch.from_numpy(rows)
    there = {one.device: to_device(rows, one.device) for one in tensors if getattr(one, "is_cuda", False)}
    return [
        one.index_select(0, there.get(one.device, here)) if _is_plain(one) else one[here] for one in tensors
    ]


def why_not_resident(dataset: Any) -> str | None:
    if not isinstance(dataset, BuiltInDataset):
        is_fit = holds_tensors(dataset) and TensorRows(dataset).is_plain
        return None if is_fit else "it is no TensorDataset of plain tensors"
    if not dataset.is_quick:
        return "its images are decoded, resized or transformed one at a time"
    return "MixUp and CutMix work on the CPU" if dataset.augmentation and dataset.augmentation.mixes else None


def resident_bytes(dataset: Any) -> int:
    if not isinstance(dataset, BuiltInDataset):
        tensors = TensorRows(dataset).whole.tensors
        return len(dataset) * sum(math.prod(one.shape[1:]) * int(one.itemsize) for one in tensors)
    inputs = sum(version.nbytes for version in _versions_of(dataset, _first_of(dataset)))
    return len(dataset) * int(inputs + dataset.labels[:1].nbytes)


def _first_of(samples: BuiltInDataset) -> Tensor:
    assert isinstance(samples.inputs, ArrayStore)
    return torch.from_numpy(samples.inputs.with_faults(samples.rows[:1])[0])


def _versions_of(samples: BuiltInDataset, inputs: Tensor) -> list[Tensor]:
    """Padded, and mirrored too, so that all that is left to do for a batch is one gather."""
    if samples.augmentation is None:
        return [inputs]
    inputs = padded(inputs, samples.augmentation.settings)
    return [inputs, inputs.flip(-1)] if samples.augmentation.settings.flip else [inputs]


class ResidentSamples:
    """Only the split's own rows, so splits that were held out of one array hold none of them twice."""

    def __init__(self, samples: BuiltInDataset, device: torch.device) -> None:
        assert isinstance(samples.inputs, ArrayStore)
        rows, self._places = np.unique(samples.rows, return_inverse=True)
        self._samples, self._labels = samples, torch.from_numpy(samples.labels[rows]).to(device)
        first = torch.stack(_versions_of(samples, _first_of(samples)))
        shape = len(first), len(rows), *first.shape[2:]
        if device.type == "cpu":
            # NumPy asks for huge pages, which are quicker to fill and to gather from.
            versions = torch.from_numpy(np.empty(shape, first.numpy().dtype))
        else:
            versions = first.new_empty(shape, device=device)
        step = max(1, BYTES_AT_A_TIME // max(1, first.nbytes))
        for start in range(0, len(rows), step):
            values, faults = samples.inputs.with_faults(rows[start : start + step])
            if faults:
                raise UnreadableSampleError(faults[min(faults)])
            for number, version in enumerate(_versions_of(samples, torch.from_numpy(values).to(device))):
                versions[number, start : start + step] = version
        self._inputs = versions.flatten(0, 1)

    def fetch(self, indices: Indices, bits: Bits | None) -> tuple[Tensor, Tensor]:
        places, steps = self._places[indices], self._samples.preprocessing
        if (augmentation := self._samples.augmentation) is None or bits is None:
            inputs, labels = _gathered([self._inputs, self._labels], places)
            return steps.normalised(inputs), labels
        labels = self._labels.index_select(0, to_device(places, self._labels.device))
        if augmentation.settings.flip:
            places = np.where(bits & np.uint64(1), places + len(self._labels), places)
        inputs = cropped(self._inputs, places, bits, augmentation.settings.shift or 0)
        return augmentation.blanked(steps.normalised(inputs), bits), labels


class ResidentRows(TensorRows):
    """The copy is made anew if the run's own code changes or replaces the tensors."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        super().__init__(dataset)
        self._own, self._places = np.unique(self.rows, return_inverse=True)
        self._device = device
        self._copy()

    def _edits(self) -> list[tuple[int, int]]:
        return [(id(one), 0 if one.is_inference() else one._version) for one in self.whole.tensors]

    def _copy(self) -> None:
        # The originals are held so that no other tensor can take their ids.
        self._originals, self._copied = list(self.whole.tensors), self._edits()
        self._tensors: list[Tensor] = []
        for one in self._originals:
            copy = torch.empty((len(self._own), *one.shape[1:]), dtype=one.dtype, device=self._device)
            step = max(1, BYTES_AT_A_TIME // max(1, copy[0].nbytes))
            for start in range(0, len(copy), step):
                copy[start : start + step] = _gathered([one], self._own[start : start + step])[0]
            self._tensors.append(copy)

    def __getitem__(self, indices: Indices) -> list[Tensor]:
        if self._edits() != self._copied:
            self._copy()
        return _gathered(self._tensors, self._places[indices])
