"""Reads whole batches out of tensors, and keeps a split on the device for the `on_device` setting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from framework.data.dataset import BuiltInDataset
from framework.data.features import EncodedTable, encode
from framework.data.listing import ArrayStore, Bits, Indices, ReadErrors, UnreadableSampleError, chunks
from framework.data.preprocessing import to_device
from framework.data.transforms import crop_images, pad_images

_CHUNK_BYTES = 2**23
# The types that every supported torch can gather on a GPU.
_PLAIN_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def is_tensor_dataset(dataset: Any) -> bool:
    """Whether it is a TensorDataset, under any number of Subsets."""
    # Exact types: a subclass may do something of its own to each sample.
    return is_tensor_dataset(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def is_on_gpu(dataset: Any) -> bool:
    """Whether it is a TensorDataset of CUDA tensors, which can't be pinned or read by a forked worker."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and any(getattr(one, "is_cuda", False) for one in dataset.tensors)


def why_not_resident(dataset: Any) -> str | None:
    """The reason why the dataset can't be kept on the device, or None if it can."""
    if not isinstance(dataset, BuiltInDataset):
        is_plain = is_tensor_dataset(dataset) and TensorRows(dataset).is_plain
        return None if is_plain else "it is no TensorDataset of plain tensors"
    if not dataset.is_vectorized:
        return "its images are decoded, resized or transformed one at a time"
    return "MixUp and CutMix work on the CPU" if dataset.augmentation and dataset.augmentation.mixes else None


def resident_bytes(dataset: Any) -> int:
    """The memory that the dataset would take on the device."""
    if not isinstance(dataset, BuiltInDataset):
        tensors = TensorRows(dataset).base.tensors
        return len(dataset) * sum(math.prod(one.shape[1:]) * int(one.itemsize) for one in tensors)
    inputs = sum(variant.nbytes for variant in _variants(dataset, _first_input(dataset)))
    return len(dataset) * int(inputs + dataset.labels[:1].nbytes)


class TensorRows:
    """Reads batches from a TensorDataset under any number of Subsets, as random_split makes them."""

    def __init__(self, dataset: Any) -> None:
        rows: Indices = np.arange(len(dataset))
        while type(dataset) is Subset:
            rows, dataset = np.asarray(dataset.indices, np.int64)[rows], dataset.dataset
        # A Subset may count from the end.
        self.rows, self.base = np.where(rows < 0, rows + len(dataset), rows), dataset

    @property
    def is_plain(self) -> bool:
        """Whether the tensors are dense and need no gradient, so that a copy can stand in for them."""
        return all(map(_is_plain, self.base.tensors))

    def fetch(self, indices: Indices, bits: Bits | None, errors: ReadErrors | None) -> list[Tensor]:
        """Return a list, as default_collate does."""
        return _gather(self.base.tensors, self.rows[indices])


class ResidentRows(TensorRows):
    """A TensorDataset on the device. It is copied again if the user's code changes or replaces a tensor."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        super().__init__(dataset)
        self._distinct_rows, self._places = np.unique(self.rows, return_inverse=True)
        self._device = device
        self._copy()

    def _tensor_versions(self) -> list[tuple[int, int]]:
        return [(id(one), 0 if one.is_inference() else one._version) for one in self.base.tensors]

    def _copy(self) -> None:
        # The originals are held so that no other tensor can take their ids.
        self._originals, self._copied_versions = list(self.base.tensors), self._tensor_versions()
        self._tensors: list[Tensor] = []
        for one in self._originals:
            copy = one.new_empty((len(self._distinct_rows), *one.shape[1:]), device=self._device)
            step = max(1, _CHUNK_BYTES // max(1, copy[0].nbytes))
            for chunk in chunks(len(copy), step):
                copy[chunk] = _gather([one], self._distinct_rows[chunk])[0]
            self._tensors.append(copy)

    def fetch(self, indices: Indices, bits: Bits | None, errors: ReadErrors | None) -> list[Tensor]:
        if self._tensor_versions() != self._copied_versions:
            self._copy()
        return _gather(self._tensors, self._places[indices])


def _is_plain(one: Any) -> bool:
    is_dense = type(one) is Tensor and one.layout is torch.strided and not one.is_nested
    return is_dense and one.dtype in _PLAIN_DTYPES and not one.requires_grad


def _gather(tensors: Sequence[Any], rows: Indices) -> list[Tensor]:
    on_cpu = torch.from_numpy(rows)
    on_gpu = {one.device: to_device(rows, one.device) for one in tensors if getattr(one, "is_cuda", False)}
    return [
        one.index_select(0, on_gpu.get(one.device, on_cpu)) if _is_plain(one) else one[on_cpu]
        for one in tensors
    ]


class ResidentSamples:
    """A built-in dataset on the device. It holds only its own rows, so splits of one array share none."""

    def __init__(self, dataset: BuiltInDataset, device: torch.device) -> None:
        store, self._plan = _held_store(dataset), None
        if isinstance(dataset.inputs, EncodedTable) and store is not dataset.inputs:
            self._plan = dataset.inputs.plan_on(device)
        rows, self._places = np.unique(dataset.rows, return_inverse=True)
        self._dataset, self._labels = dataset, torch.from_numpy(dataset.labels[rows]).to(device)
        first = torch.stack(_variants(dataset, _first_input(dataset)))
        shape = len(first), len(rows), *first.shape[2:]
        if device.type == "cpu":
            # NumPy asks for huge pages, which are quicker to fill and to gather from.
            variants = torch.from_numpy(np.empty(shape, first.numpy().dtype))
        else:
            variants = first.new_empty(shape, device=device)
        step = max(1, _CHUNK_BYTES // max(1, first.nbytes))
        for chunk in chunks(len(rows), step):
            values, errors = store.read_with_errors(rows[chunk])
            if errors:
                raise UnreadableSampleError(errors[min(errors)])
            for number, variant in enumerate(_variants(dataset, torch.from_numpy(values).to(device))):
                variants[number, chunk] = variant
        self._inputs = variants.flatten(0, 1)

    def fetch(self, indices: Indices, bits: Bits | None, errors: ReadErrors | None) -> tuple[Tensor, Tensor]:
        places, preprocessing = self._places[indices], self._dataset.preprocessing
        if (augmentation := self._dataset.augmentation) is None or bits is None or self._plan:
            inputs, labels = _gather([self._inputs, self._labels], places)
            return preprocessing.normalised(encode(inputs, *self._plan) if self._plan else inputs), labels
        labels = self._labels.index_select(0, to_device(places, self._labels.device))
        if augmentation.settings.flip:
            places = np.where(bits & np.uint64(1), places + len(self._labels), places)
        inputs = crop_images(self._inputs, places, bits, augmentation.settings.shift or 0)
        return augmentation.erase(preprocessing.normalised(inputs), bits), labels


def _held_store(dataset: BuiltInDataset) -> ArrayStore:
    """A table that its categories widen is held as it was read, and encoded a batch at a time."""
    store = dataset.inputs
    assert isinstance(store, ArrayStore)
    return store.raw if isinstance(store, EncodedTable) and store.shape[1] > store.raw.shape[1] else store


def _first_input(dataset: BuiltInDataset) -> Tensor:
    return torch.from_numpy(_held_store(dataset).read_with_errors(dataset.rows[:1])[0])


def _variants(dataset: BuiltInDataset, inputs: Tensor) -> list[Tensor]:
    """The inputs padded, and mirrored too if they are flipped, so that a batch takes only one gather."""
    if dataset.augmentation is None:
        return [inputs]
    inputs = pad_images(inputs, dataset.augmentation.settings)
    return [inputs, inputs.flip(-1)] if dataset.augmentation.settings.flip else [inputs]
