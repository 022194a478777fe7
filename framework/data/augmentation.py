"""Every random change to a training sample. Each is a function of that sample's 64 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ImageEnhance
from torch import Tensor

from framework.config.data_schema import Augment
from framework.data.augment import augment, below, blank
from framework.data.preprocessing import Box, Preprocessing
from framework.loader.keys import bits_at, key, seed_globals

# Zhong et al., "Random Erasing Data Augmentation", at torchvision's defaults.
ERASED_SCALE, ERASED_RATIO = (0.02, 0.33), (0.3, 3.3)


def draws(bits: int, purpose: str) -> Random:
    """One for each purpose, so that turning one change on leaves the others as they were."""
    return Random(key(bits, purpose))


@dataclass(frozen=True, eq=False)
class Augmentation:
    settings: Augment
    preprocessing: Preprocessing
    transforms: Sequence[Callable[[Tensor], Tensor]] = ()

    @property
    def works_singly(self) -> bool:
        return bool(self.settings.resized_crop or self.settings.color or self.transforms)

    @property
    def mixes(self) -> bool:
        return bool(self.settings.mixup or self.settings.cutmix)

    def pixels(self, pixels: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
        """The changes that take one image at a time, once it has the input's size."""
        if (settings := self.settings).color:
            drawn, image = draws(bits, "color"), self.preprocessing.image_of(pixels)
            for quality in ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color:
                image = quality(image).enhance(1 + drawn.uniform(-settings.color, settings.color))
            pixels = self.preprocessing.planes(image)
        if not self.transforms:
            return pixels
        seed_globals(key(bits, "transforms"))
        white = self.preprocessing.white
        changed = _rescaled(torch.from_numpy(pixels.copy()), white, 255)
        for transform in self.transforms:
            changed = transform(changed)
        return _rescaled(changed, 255, white).numpy()

    def part(self, bits: int, *size: int) -> Box:
        """The resized crop of an image whose `size` is this width and height."""
        _, height, width = self.preprocessing.shape
        ratios = [ratio * width / height for ratio in self.settings.crop_ratio]
        return random_box(draws(bits, "crop"), size[0], size[1], self.settings.crop_scale, ratios)

    def finish(self, batch: Tensor, bits: NDArray[np.uint64]) -> Tensor:
        """The changes that take a batch, with its normalisation."""
        return self.blanked(self.preprocessing.normalised(augment(batch, bits, self.settings)), bits)

    def blanked(self, inputs: Tensor, bits: NDArray[np.uint64]) -> Tensor:
        """The changes that follow normalisation."""
        if self.settings.erasing:
            blank(inputs, np.array([self._erased(own) for own in bits.tolist()], np.int64))
        if side := self.settings.cutout:
            # DeVries and Taylor's Cutout, but with the whole square inside the image.
            fresh, (_, height, width) = bits_at(key("cutout"), bits), self.preprocessing.shape
            left, top = below(fresh, 0, width - side + 1), below(fresh, 24, height - side + 1)
            blank(inputs, np.stack([left, top, left + side, top + side], 1))
        return inputs

    def _erased(self, bits: int) -> Box:
        drawn, (_, height, width) = draws(bits, "erasing"), self.preprocessing.shape
        is_chosen = drawn.random() < self.settings.erasing
        return random_box(drawn, width, height, ERASED_SCALE, ERASED_RATIO) if is_chosen else (0, 0, 0, 0)


def _rescaled(pixels: Tensor, white: int, new_white: int) -> Tensor:
    """Transforms take 255 for white, and the digits' is 16."""
    if white == new_white:
        return pixels
    return ((pixels.int().clamp_(max=white) * new_white + white // 2) // white).byte()


def random_box(drawn: Random, width: int, height: int, scale: Sequence[float], ratio: Sequence[float]) -> Box:
    """A share `scale` of the area, with `ratio` as width over height. One too large shrinks until it fits."""
    area = width * height * drawn.uniform(*scale)
    stretch = math.exp(drawn.uniform(*map(math.log, ratio)) / 2)
    across, down = math.sqrt(area) * stretch, math.sqrt(area) / stretch
    shrink = min(1.0, width / across, height / down)
    # Whole pixels, which the last digit of one system's exp or log can hardly move.
    across, down = max(1, round(across * shrink)), max(1, round(down * shrink))
    left, top = int(drawn.random() * (width - across + 1)), int(drawn.random() * (height - down + 1))
    return left, top, left + across, top + down
