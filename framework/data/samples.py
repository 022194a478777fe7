"""A split of a built-in source, which turns what is stored into model input a whole batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from framework.config.data_schema import LabelKind
from framework.data.augmentation import Augmentation
from framework.data.buffers import Buffers
from framework.data.decoded import DecodedImages
from framework.data.image_files import ImageFiles
from framework.data.jpeg import Chooser, Rgb
from framework.data.listing import ArrayStore, Faults, ImageStore, Indices, Labels, UnreadableSampleError
from framework.data.preprocessing import Preprocessing
from framework.data.threads import MOST_THREADS, in_threads, own_cpus

Bits = NDArray[np.uint64]
# Channels x height x width.
Planes = NDArray[np.uint8]
# With smaller inputs, threads may spend more time waiting for the GIL than working.
LEAST_PIXELS_FOR_THREADS = 128 * 128


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: ImageStore | ArrayStore
    labels: Labels
    rows: Indices  # which of the inputs belong to this split
    classes: Sequence[str]
    label_kind: LabelKind
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None
    # Read in place of `inputs`.
    decoded: DecodedImages | None = None
    _buffers: Buffers = field(default_factory=Buffers, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        """One sample with no augmentation, for a sampler to look at."""
        inputs, labels = self.fetch(np.array([index]))
        return inputs[0], int(labels[0]) if labels.ndim == 1 else labels[0]

    @property
    def targets(self) -> list[Any]:
        """The labels, under the name that samplers written for torchvision expect."""
        return list(self.labels[self.rows].tolist())

    def name(self, index: int) -> str:
        return self.inputs.name(int(self.rows[index]))

    def subset(self, indices: Indices) -> Self:
        return replace(self, rows=self.rows[indices])

    @property
    def is_quick(self) -> bool:
        """Whether a batch takes a few operations in all, so that workers would gain nothing."""
        return self._is_stored_as_needed and not (self.augmentation and self.augmentation.works_singly)

    @property
    def fills_the_cpus(self) -> bool:
        """Whether threads do all of a batch's work, on every core. Workers would only add a copy of it."""
        has_more = self.augmentation and (self.augmentation.settings.shift or self.augmentation.mixes)
        return self._suits_threads and not has_more and own_cpus() <= MOST_THREADS

    @property
    def _suits_threads(self) -> bool:
        """Another store may share an open file among its images. Transforms use the global generators."""
        if not isinstance(self.inputs, ImageFiles) or (self.augmentation and self.augmentation.transforms):
            return False
        return self.preprocessing.shape[1] * self.preprocessing.shape[2] >= LEAST_PIXELS_FOR_THREADS

    @property
    def _is_stored_as_needed(self) -> bool:
        return isinstance(self.inputs, ArrayStore) and self.inputs.shape[1:] == self.preprocessing.shape

    def fetch(
        self, indices: Indices, bits: Bits | None = None, faults: Faults | None = None
    ) -> tuple[Tensor, Tensor]:
        """Normalised inputs and their labels. `bits` holds each sample's randomness.

        With `faults`, a sample that can't be read is noted there, and is blank.
        """
        rows = self.rows[indices]
        labels = torch.from_numpy(self.labels[rows])
        if isinstance(self.inputs, ImageFiles) and not (
            self.augmentation and self.augmentation.settings.shift
        ):
            return self._finished(rows, bits, faults), labels
        if self.augmentation is None or bits is None:
            return self.preprocessing.normalised(self._stored(rows, None, faults)), labels
        inputs = self._stored(rows, bits if self.augmentation.works_singly else None, faults)
        return self.augmentation.finish(inputs, bits), labels

    def _stored(self, rows: Indices, bits: Bits | None, faults: Faults | None) -> Tensor:
        if isinstance(self.inputs, ArrayStore) and self._is_stored_as_needed and bits is None:
            if faults is None:
                return torch.from_numpy(self.inputs[rows])
            values, found = self.inputs.with_faults(rows)
            faults.update(found)
            return torch.from_numpy(values)
        batch = np.empty((len(rows), *self.preprocessing.shape), np.uint8)
        self._each(rows, bits, faults, batch.__setitem__)
        return torch.from_numpy(batch)

    def _finished(self, rows: Indices, bits: Bits | None, faults: Faults | None) -> Tensor:
        """Each image is flipped and normalised on its way into the batch, by the thread that decoded it."""
        batch, augmentation = self._buffers.take(len(rows), *self.preprocessing.shape), self.augmentation
        flips = bits is not None and augmentation and augmentation.settings.flip

        def put(place: int, planes: Planes) -> None:
            is_mirrored = flips and bits is not None and int(bits[place]) & 1
            self.preprocessing.normalise_into(batch[place], planes[..., ::-1] if is_mirrored else planes)

        self._each(rows, bits, faults, put)
        inputs = torch.from_numpy(batch)
        return augmentation.blanked(inputs, bits) if augmentation and bits is not None else inputs

    def _each(
        self, rows: Indices, bits: Bits | None, faults: Faults | None, put: Callable[[int, Planes], None]
    ) -> None:
        found: Faults = {}

        def make(place: int) -> None:
            try:
                planes = self._planes(int(rows[place]), None if bits is None else int(bits[place]))
            except UnreadableSampleError as error:
                if faults is None:
                    raise
                found[place], planes = str(error), np.zeros(self.preprocessing.shape, np.uint8)
            put(place, planes)

        in_threads(make, len(rows), self._threads())
        if faults is not None:
            faults.update(sorted(found.items()))

    def _threads(self) -> int:
        return own_cpus() if self._suits_threads else 1

    def _planes(self, row: int, bits: int | None) -> Planes:
        steps, augmentation = self.preprocessing, self.augmentation
        if augmentation is None or bits is None:
            return self._centre(row)
        choose = partial(augmentation.part, bits)
        if not augmentation.settings.resized_crop:
            planes = self._centre(row)
        elif isinstance(self.inputs, ImageFiles):
            planes = steps.cropped(self._part(self.inputs, row, choose))
        else:
            image = self._image(row)
            planes = steps.planes(steps.resized(image, choose(*image.size)))
        return augmentation.pixels(planes, bits)

    def _centre(self, row: int) -> Planes:
        """Always the pixels that `predict` and the users of an export get."""
        if self.decoded and not self.decoded.reduction.for_crops:
            return self.decoded.image(row).pixels.transpose(2, 0, 1)
        return self.preprocessing.pixels(self._image(row))

    def _part(self, files: ImageFiles, row: int, choose: Chooser) -> Rgb:
        _, height, width = self.preprocessing.shape
        return self.decoded.part(row, choose) if self.decoded else files.part(row, choose, (height, width))

    def _image(self, row: int) -> Image.Image:
        if isinstance(self.inputs, ImageStore):
            return self.inputs.image(row)
        return self.preprocessing.image_of(self.inputs[np.array([row])][0])
