"""Data augmentation. Each sample's draws depend on its own 64 random bits.

The host works out a few numbers for each image, and reads nothing back, so it never waits for a GPU.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ImageEnhance
from torch import Tensor

from framework.config.fields import choice_hint
from framework.config.imports import call_with_args, import_callable, signature_of
from framework.config.schema import AugmentConfig, TransformConfig
from framework.data.listing import Bits, Indices
from framework.data.preprocessing import Box, Preprocessing, to_device
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.resources import span
from framework.loader.rng import bits_at, derive_seed, seed_global_rng, seeded

# Beyond this, a call for each image costs less than a pass over all of them.
MOST_PIXELS_MASKED = 64 * 64

_DONE_ALREADY = "Remove it: images are made tensors and normalised without it."
_ELSEWHERE = {
    "MixUp": "Set data.augment.mixup to its alpha instead.",
    "CutMix": "Set data.augment.cutmix to its alpha instead.",
    "Normalize": "Set data.normalize instead, which evaluation and exports follow too.",
    **dict.fromkeys(["ToTensor", "PILToTensor", "ToPILImage", "ToDtype", "ConvertImageDtype"], _DONE_ALREADY),
}
# Enough for a transform that acts only at times to act.
TRIALS = 16
# torchvision checks few of its arguments.
_OF_WRONG_ARGS = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, ArithmeticError)

# Zhong et al., "Random Erasing Data Augmentation", at torchvision's defaults.
ERASED_SCALE, ERASED_RATIO = (0.02, 0.33), (0.3, 3.3)


def below(bits: NDArray[np.uint64], first: int, count: int) -> Indices:
    """Numbers under `count`, from the 24 bits that start at bit `first`."""
    return ((bits >> np.uint64(first)) & np.uint64(0xFFFFFF)).astype(np.int64) % count


def augment(images: Tensor, bits: NDArray[np.uint64], settings: AugmentConfig) -> Tensor:
    """Bit 0 of a uint8 image's `bits` flips it; the next 2 x 24 bits place the crop."""
    if not (settings.shift or settings.flip):
        return images
    # Padding before the flip is the same, as it is symmetric.
    with span("transform", "shift" if settings.shift else "flip"):
        images, places = padded(images, settings), np.arange(len(images))
    if settings.flip:
        chosen = np.flatnonzero(bits & np.uint64(1))
        places[chosen] = len(images) + np.arange(len(chosen))
        with span("transform", "flip"):
            images = _flip(images, chosen)
    with span("transform", "shift" if settings.shift else "flip"):
        return cropped(images, places, bits, settings.shift or 0)


def padded(images: Tensor, settings: AugmentConfig) -> Tensor:
    mode = "constant" if settings.padding == "zeros" else "reflect"
    return F.pad(images, [settings.shift] * 4, mode) if settings.shift else images


def _flip(images: Tensor, chosen: NDArray[np.intp]) -> Tensor:
    """The mirrored ones go at the end: writing into chosen rows is several times slower."""
    return torch.cat([images, images.index_select(0, to_device(chosen, images.device)).flip(-1)])


def cropped(images: Tensor, places: Indices, bits: NDArray[np.uint64], shift: int) -> Tensor:
    """Of the padded images at `places`, in one gather: from a view in which a crop starts at every byte."""
    if not shift:
        return images.index_select(0, to_device(places, images.device))
    _, channels, rows, columns = images.shape
    size, count = channels * rows * columns, 2 * shift + 1
    starts = places * size + below(bits, 1, count) * columns + below(bits, 25, count)
    last = images.numel() - size + 2 * shift * (columns + 1)
    shape = last + 1, channels, rows - 2 * shift, columns - 2 * shift
    crops = images.contiguous().as_strided(shape, (1, rows * columns, columns, 1))
    return crops.index_select(0, to_device(starts, images.device))


def blank(images: Tensor, boxes: Indices) -> None:
    """Sets a rectangle of each image to 0. A row of `boxes` has its left, top, right and bottom."""
    height, width = images.shape[2:]
    if height * width > MOST_PIXELS_MASKED:
        for image, (left, top, right, bottom) in zip(images, boxes.tolist(), strict=True):
            if left < right:
                image[:, top:bottom, left:right].zero_()
        return
    across, down = (
        to_device((boxes[:, axis, None] <= line) & (line < boxes[:, axis + 2, None]), images.device)
        for axis, line in enumerate([np.arange(width), np.arange(height)])
    )
    images.masked_fill_(down[:, None, :, None] & across[:, None, None, :], 0)


def mixed(
    inputs: Tensor, labels: Tensor, bits: Bits, settings: AugmentConfig, classes: int, blank: Collection[int]
) -> tuple[Tensor, Tensor]:
    """The last sample is only a partner, so one fewer comes back. A `blank` one is no partner."""
    targets = F.one_hot(labels, classes).float() if labels.ndim == 1 else labels
    results, taken = inputs[:-1].clone(), torch.zeros(len(inputs) - 1, 1)
    for place, own in enumerate(bits[:-1].tolist()):
        if place + 1 in blank:
            continue
        drawn = draws(own, "mixing")
        if settings.cutmix and not (settings.mixup and drawn.random() < 0.5):
            height, width = inputs.shape[2:]
            side = math.sqrt(drawn.betavariate(settings.cutmix, settings.cutmix))
            down, across = (_around(drawn.random(), side, length) for length in (height, width))
            results[place, :, down, across] = inputs[place + 1, :, down, across]
            taken[place] = (down.stop - down.start) * (across.stop - across.start) / (height * width)
        else:
            taken[place] = share = drawn.betavariate(settings.mixup, settings.mixup)
            results[place].mul_(1 - share).add_(inputs[place + 1] * share)
    return results, targets[:-1] * (1 - taken) + targets[1:] * taken


def _around(centre: float, side: float, length: int) -> slice:
    return slice(
        max(0, round((centre - side / 2) * length)), min(length, round((centre + side / 2) * length))
    )


@dataclass(frozen=True)
class _Checked:
    key: str
    transform: Callable[[Tensor], Any]
    in_floats: bool = False

    def __call__(self, image: Tensor) -> Tensor:
        given = image / 255 if self.in_floats else image
        result = self.transform(given)
        if not (isinstance(result, Tensor) and result.dtype == given.dtype):
            found = result.dtype if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise SettingError(self.key, f"gave {found}. It must return a tensor like the one that it gets.")
        if len(result) == 1:
            result = result.expand(len(image), *result.shape[1:])
        if result.shape != image.shape:
            cure = "Give it that size. data.image_size sets the size, for evaluation too."
            raise SettingError(self.key, f"gave {list(result.shape)} for {list(image.shape)} pixels. {cure}")
        return (result * 255).round_().clamp_(0, 255).byte() if self.in_floats else result


def build_transforms(
    listed: Sequence[TransformConfig], shape: Sequence[int]
) -> list[Callable[[Tensor], Tensor]]:
    with seeded(0):
        keys = (f"data.augment.transforms.{number}" for number in range(len(listed)))
        return [_tried(k, _made(k, one.name, one.args), shape) for k, one in zip(keys, listed, strict=True)]


def _tried(key: str, transform: Any, shape: Sequence[int]) -> _Checked:
    """On an image of the right shape, so that a wrong argument stops the run as it starts."""
    if not callable(transform):
        raise SettingError(f"{key}.name", f"returned a {type(transform).__name__}. Return a function.")
    failures = []
    # A few of torchvision's take only floats.
    for checked in _Checked(key, transform), _Checked(key, transform, in_floats=True):
        try:
            for _ in range(TRIALS):
                checked(torch.randint(256, tuple(shape), dtype=torch.uint8))
        except InputError:
            raise
        except _OF_WRONG_ARGS as error:
            failures.append(error)
        else:
            return checked
    problem = f"fails on an image of {list(shape)} pixels: {failures[0]}"
    raise SettingError(key, f"{problem.rstrip('.')}. Check its args.")


def _made(key: str, name: str, args: Mapping[str, Any]) -> Any:
    if ":" in name:
        return call_with_args(f"{key}.args", import_callable(f"{key}.name", name), args)
    # On use: importing torchvision takes as long as importing torch.
    v2 = import_module("torchvision.transforms.v2")
    kinds = {n: one for n, one in vars(v2).items() if isinstance(one, type) and hasattr(one, "forward")}
    found = next((n for n in kinds if n.lower() == name.lower().removeprefix("v2.")), None)
    if found is None or found in _ELSEWHERE:
        hint = _ELSEWHERE[found] if found else suggestion(name, kinds)
        raise SettingError(
            f"{key}.name", f"can't be {name}. {hint or 'Name a class of torchvision.transforms.v2.'}"
        )
    signature = signature_of(kinds[found])
    defaults = {n: one.default for n, one in signature.parameters.items()} if signature else {}
    given = {n: _argument(f"{key}.args.{n}", value, defaults.get(n)) for n, value in args.items()}
    try:
        return call_with_args(f"{key}.args", kinds[found], given)
    except InputError:
        raise
    except _OF_WRONG_ARGS as error:
        problem = f"does not fit {found}: {str(error).rstrip('.')}"
        raise SettingError(f"{key}.args", f"{problem}. See torchvision's docs.") from None


def _argument(key: str, value: Any, default: Any) -> Any:
    """YAML has no enums, tuples or objects."""
    if isinstance(default, Enum) and isinstance(value, str):
        choices = {str(member.value): member for member in type(default)}
        if value.lower() not in choices:
            raise SettingError(key, f"can't be {value}. {choice_hint(value, list(choices))}")
        return choices[value.lower()]
    if type(default) is float and type(value) is int:
        return float(value)
    if not isinstance(value, list):
        return value
    if not key.endswith(".transforms"):
        return tuple(value)
    for one in value:
        is_named = isinstance(one, dict) and isinstance(one.get("name"), str)
        if not (is_named and set(one) <= {"name", "args"} and isinstance(one.get("args", {}), dict)):
            raise SettingError(key, "must list transforms. Give each as {name: ..., args: {...}}.")
    return [_made(f"{key}.{number}", one["name"], one.get("args", {})) for number, one in enumerate(value)]


def draws(bits: int, purpose: str) -> Random:
    """One for each purpose, so that turning one change on leaves the others as they were."""
    return Random(derive_seed(bits, purpose))


@dataclass(frozen=True, eq=False)
class Augmentation:
    settings: AugmentConfig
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
            with span("transform", "color"):
                drawn, image = draws(bits, "color"), self.preprocessing.image_of(pixels)
                for quality in ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color:
                    image = quality(image).enhance(1 + drawn.uniform(-settings.color, settings.color))
                pixels = self.preprocessing.planes(image)
        if not self.transforms:
            return pixels
        seed_global_rng(derive_seed(bits, "transforms"))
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
            with span("transform", "erasing"):
                blank(inputs, np.array([self._erased(own) for own in bits.tolist()], np.int64))
        if side := self.settings.cutout:
            # DeVries and Taylor's Cutout, but with the whole square inside the image.
            fresh, (_, height, width) = bits_at(derive_seed("cutout"), bits), self.preprocessing.shape
            left, top = below(fresh, 0, width - side + 1), below(fresh, 24, height - side + 1)
            with span("transform", "cutout"):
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
