"""Data augmentation. All that is random about a sample comes from its own 64 random bits.

The host computes a few numbers for each image and reads nothing back, so it never waits for a GPU.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ImageEnhance
from torch import Tensor

from framework.config.fields import choice_hint
from framework.config.imports import call_with_args, import_callable, signature_of
from framework.config.schema import AugmentConfig, DataConfig, TransformConfig
from framework.data.decode import Box
from framework.data.listing import Bits, ImageStore, Indices, Listing
from framework.data.preprocessing import Preprocessing, not_images, to_device
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.resources import span
from framework.loader.rng import bits_at, derive_seed, seed_global_rng, seeded

# On a CPU and for larger images, erasing each one in turn is faster than masking the whole batch.
_MAX_PIXELS_MASKED = 64 * 64

_DONE_ALREADY = "Remove it: images are made tensors and normalised without it."
_REFUSED_TRANSFORMS = {
    "MixUp": "Set data.augment.mixup to its alpha instead.",
    "CutMix": "Set data.augment.cutmix to its alpha instead.",
    "Normalize": "Set data.normalize instead, which evaluation and exports follow too.",
    **dict.fromkeys(["ToTensor", "PILToTensor", "ToPILImage", "ToDtype", "ConvertImageDtype"], _DONE_ALREADY),
}
# Enough calls to trigger a transform that is applied at random.
_TRIAL_CALLS = 16
# torchvision checks few of its arguments, so a wrong one may raise any of these.
_ARGUMENT_ERRORS = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, ArithmeticError)

# Zhong et al., "Random Erasing Data Augmentation", at torchvision's defaults.
_ERASING_SCALE, _ERASING_RATIO = (0.02, 0.33), (0.3, 3.3)


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The training set's augmentation. Its steps run in the order of the methods below."""

    settings: AugmentConfig
    preprocessing: Preprocessing
    transforms: Sequence[Callable[[Tensor], Tensor]] = ()
    # Under pad or squash: a crop has about the image's shape, and is resized as a whole image is.
    resizes_whole: bool = False

    @property
    def is_per_image(self) -> bool:
        """Whether any step takes one image at a time."""
        return bool(self.settings.resized_crop or self.settings.color or self.transforms)

    @property
    def mixes(self) -> bool:
        return bool(self.settings.mixup or self.settings.cutmix)

    def crop_box(self, bits: int, image_width: int, image_height: int) -> Box:
        """The box of a random resized crop."""
        height, width = (image_height, image_width) if self.resizes_whole else self.preprocessing.shape[1:]
        ratios = [ratio * width / height for ratio in self.settings.crop_ratio]
        return random_box(_rng(bits, "crop"), image_width, image_height, self.settings.crop_scale, ratios)

    def apply_to_image(self, pixels: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
        """Colour jitter and the configured transforms, on a C x H x W image of the input's size."""
        if (settings := self.settings).color:
            with span("transform", "color"):
                rng, image = _rng(bits, "color"), self.preprocessing.image_of(pixels)
                for quality in ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color:
                    image = quality(image).enhance(1 + rng.uniform(-settings.color, settings.color))
                pixels = self.preprocessing.planes(image)
        if not self.transforms:
            return pixels
        seed_global_rng(derive_seed(bits, "transforms"))
        white = self.preprocessing.white
        changed = _rescale_white(torch.from_numpy(pixels.copy()), white, 255)
        for transform in self.transforms:
            changed = transform(changed)
        return _rescale_white(changed, 255, white).numpy()

    def erase(self, inputs: Tensor, bits: Bits) -> Tensor:
        """Random erasing and cutout, in place, on a normalised batch."""
        return _zero_boxes(inputs, self.erased_boxes(bits))

    def erased_boxes(self, bits: Bits) -> dict[str, Indices]:
        """For erasing and for cutout, if in use: the left, top, right and bottom of a box in each image."""
        boxes = {}
        if self.settings.erasing:
            with span("transform", "erasing"):
                boxes["erasing"] = np.array([self._erasing_box(one) for one in bits.tolist()], np.int64)
        if side := self.settings.cutout:
            # DeVries and Taylor's Cutout, but with the whole square inside the image.
            cutout_bits, (_, height, width) = bits_at(derive_seed("cutout"), bits), self.preprocessing.shape
            left = _draw_below(cutout_bits, 0, width - side + 1)
            top = _draw_below(cutout_bits, 24, height - side + 1)
            boxes["cutout"] = np.stack([left, top, left + side, top + side], 1)
        return boxes

    def _erasing_box(self, bits: int) -> Box:
        rng, (_, height, width) = _rng(bits, "erasing"), self.preprocessing.shape
        is_chosen = rng.random() < self.settings.erasing
        return random_box(rng, width, height, _ERASING_SCALE, _ERASING_RATIO) if is_chosen else (0, 0, 0, 0)


class Mixing(NamedTuple):
    """What each sample takes from the next: a share of all of it for MixUp, or a box for CutMix."""

    shares: NDArray[np.float64]
    boxes: Indices

    def apply(self, inputs: Tensor) -> Tensor:
        """The last sample is only a partner, so the result has one sample fewer."""
        own, partners = inputs[:-1], inputs[1:]
        if not inputs.is_cpu:
            # The same bits as below, without kernels for each image.
            factors = np.array([1 - self.shares, self.shares], np.float32)
            kept, taken = to_device(factors[..., None, None, None], inputs.device)
            return torch.where(_mask_of(self.boxes, own), partners, own * kept + partners * taken)
        mixed = own.clone()
        for place, (left, top, right, bottom) in enumerate(self.boxes.tolist()):
            if share := self.shares.item(place):
                mixed[place].mul_(1 - share).add_(partners[place] * share)
            elif left < right:
                mixed[place, :, top:bottom, left:right] = partners[place, :, top:bottom, left:right]
        return mixed


@dataclass(frozen=True, eq=False)
class FloatSteps:
    """What is left to do to a uint8 batch. All that is random is drawn already, so a GPU need not wait."""

    preprocessing: Preprocessing
    erased: Mapping[str, Indices]
    mixing: Mixing | None = None

    def __call__(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        pixels, labels = batch
        inputs = _zero_boxes(self.preprocessing.normalised(pixels), self.erased)
        return self.mixing.apply(inputs) if self.mixing else inputs, labels


def choose_augmentation(data: DataConfig, listing: Listing, preprocessing: Preprocessing) -> Augmentation:
    """Lay `data.augment` over the source's defaults, and check that it suits the inputs."""
    vary_in_size = isinstance(listing.splits["train"].inputs, ImageStore)
    resizes_whole = data.resize in ("pad", "squash")
    crops = vary_in_size and not resizes_whole
    defaults = {"resized_crop": crops, "shift": 0, "flip": vary_in_size} | listing.augment
    settings = AugmentConfig.model_validate(defaults | data.augment.model_dump(exclude_none=True))
    channels, *sides = preprocessing.shape
    for name in settings.in_use:
        key = f"data.augment.{name}"
        if preprocessing.kind != "image" and name != "mixup":
            raise SettingError(key, f"has no use: {not_images(preprocessing.shape)}. Remove it.")
        if name in ("resized_crop", "color", "transforms") and channels not in (1, 3):
            raise SettingError(key, f"needs images of 1 or 3 channels, not {channels}. Remove it.")
        if name in ("shift", "cutout") and getattr(settings, name) >= min(sides):
            raise SettingError(key, f"must be less than the images' {min(sides)} pixels.")
    with seeded(0):
        built = [_build_transform(n, one, preprocessing.shape) for n, one in enumerate(settings.transforms)]
    return Augmentation(settings, preprocessing, built, resizes_whole)


def augment(images: Tensor, bits: Bits, settings: AugmentConfig) -> Tensor:
    """Flip and shift a uint8 batch. Bit 0 of an image's `bits` flips it; the next 2 x 24 place the crop."""
    if not (settings.shift or settings.flip):
        return images
    # Padding before the flip is the same, as it is symmetric.
    with span("transform", "shift" if settings.shift else "flip"):
        images, places = pad_images(images, settings), np.arange(len(images))
    if settings.flip:
        chosen = np.flatnonzero(bits & np.uint64(1))
        places[chosen] = len(images) + np.arange(len(chosen))
        with span("transform", "flip"):
            # Mirrored copies are appended, as writing them in place is several times slower.
            images = torch.cat([images, images.index_select(0, to_device(chosen, images.device)).flip(-1)])
    with span("transform", "shift" if settings.shift else "flip"):
        return crop_images(images, places, bits, settings.shift or 0)


def pad_images(images: Tensor, settings: AugmentConfig) -> Tensor:
    """Pad each side by `settings.shift`."""
    mode = "constant" if settings.padding == "zeros" else "reflect"
    return F.pad(images, [settings.shift] * 4, mode) if settings.shift else images


def crop_images(images: Tensor, places: Indices, bits: Bits, shift: int) -> Tensor:
    """Randomly crop the padded images at `places`, in one gather from a view with a crop at every byte."""
    if not shift:
        return images.index_select(0, to_device(places, images.device))
    _, channels, rows, columns = images.shape
    size, count = channels * rows * columns, 2 * shift + 1
    starts = places * size + _draw_below(bits, 1, count) * columns + _draw_below(bits, 25, count)
    last = images.numel() - size + 2 * shift * (columns + 1)
    shape = last + 1, channels, rows - 2 * shift, columns - 2 * shift
    crops = images.contiguous().as_strided(shape, (1, rows * columns, columns, 1))
    return crops.index_select(0, to_device(starts, images.device))


def _zero_boxes(images: Tensor, erased: Mapping[str, Indices]) -> Tensor:
    """Set the boxes from `Augmentation.erased_boxes` to 0, in place."""
    for name, boxes in erased.items():
        with span("transform", name):
            if not images.is_cpu or math.prod(images.shape[2:]) <= _MAX_PIXELS_MASKED:
                images.masked_fill_(_mask_of(boxes, images), 0)
                continue
            for image, (left, top, right, bottom) in zip(images, boxes.tolist(), strict=True):
                if left < right:
                    image[:, top:bottom, left:right].zero_()
    return images


def _mask_of(boxes: Indices, images: Tensor) -> Tensor:
    """True inside each image's box."""
    height, width = images.shape[2:]
    across, down = (
        to_device((boxes[:, axis, None] <= line) & (line < boxes[:, axis + 2, None]), images.device)
        for axis, line in enumerate([np.arange(width), np.arange(height)])
    )
    return down[:, None, :, None] & across[:, None, None, :]


def draw_mixing(
    augmentation: Augmentation, labels: Tensor, bits: Bits, classes: int, unread: Collection[int] = ()
) -> tuple[Mixing, Tensor]:
    """How to mix each sample but the last with the next, unless that is `unread`; and the mixed labels."""
    settings, count = augmentation.settings, len(labels) - 1
    targets = F.one_hot(labels, classes).float() if labels.ndim == 1 else labels
    mixing, partner_share = Mixing(np.zeros(count), np.zeros((count, 4), np.int64)), torch.zeros(count, 1)
    for place, sample_bits in enumerate(bits[:-1].tolist()):
        if place + 1 in unread:
            continue
        rng = _rng(sample_bits, "mixing")
        if settings.cutmix and not (settings.mixup and rng.random() < 0.5):
            _, height, width = augmentation.preprocessing.shape
            side = math.sqrt(rng.betavariate(settings.cutmix, settings.cutmix))
            (top, bottom), (left, right) = (_cutmix_ends(rng.random(), side, n) for n in (height, width))
            mixing.boxes[place] = left, top, right, bottom
            partner_share[place] = (bottom - top) * (right - left) / (height * width)
        else:
            partner_share[place] = mixing.shares[place] = rng.betavariate(settings.mixup, settings.mixup)
    return mixing, targets[:-1] * (1 - partner_share) + targets[1:] * partner_share


def _cutmix_ends(centre: float, side: float, length: int) -> tuple[int, int]:
    start, stop = round((centre - side / 2) * length), round((centre + side / 2) * length)
    return max(0, start), min(length, stop)


def random_box(rng: Random, width: int, height: int, scale: Sequence[float], ratio: Sequence[float]) -> Box:
    """Draw a box as RandomResizedCrop does, except that one too large shrinks until it fits."""
    area = width * height * rng.uniform(*scale)
    stretch = math.exp(rng.uniform(*map(math.log, ratio)) / 2)
    across, down = math.sqrt(area) * stretch, math.sqrt(area) / stretch
    shrink = min(1.0, width / across, height / down)
    # Whole pixels, which the last digit of one system's exp or log can hardly move.
    across, down = max(1, round(across * shrink)), max(1, round(down * shrink))
    left, top = int(rng.random() * (width - across + 1)), int(rng.random() * (height - down + 1))
    return left, top, left + across, top + down


def _draw_below(bits: Bits, first: int, count: int) -> Indices:
    """Random numbers below `count`, from the 24 bits that start at bit `first`."""
    return ((bits >> np.uint64(first)) & np.uint64(0xFFFFFF)).astype(np.int64) % count


def _rng(bits: int, purpose: str) -> Random:
    """A generator for each purpose, so that turning on one augmentation leaves the others unchanged."""
    return Random(derive_seed(bits, purpose))


def _rescale_white(pixels: Tensor, white: int, new_white: int) -> Tensor:
    """Transforms expect white to be 255, but in the digits it is 16."""
    if white == new_white:
        return pixels
    return ((pixels.int().clamp_(max=white) * new_white + white // 2) // white).byte()


@dataclass(frozen=True)
class _CheckedTransform:
    """A transform from the config, with a check of each result's type and shape."""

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
            hint = "Give it that size. data.image_size sets the size, for evaluation too."
            raise SettingError(self.key, f"gave {list(result.shape)} for {list(image.shape)} pixels. {hint}")
        return (result * 255).round_().clamp_(0, 255).byte() if self.in_floats else result


def _build_transform(number: int, config: TransformConfig, shape: Sequence[int]) -> _CheckedTransform:
    """Make a transform and run it on random images, so that a wrong argument stops the run as it starts."""
    key = f"data.augment.transforms.{number}"
    transform = _make_transform(key, config.name, config.args)
    if not callable(transform):
        raise SettingError(f"{key}.name", f"returned a {type(transform).__name__}. Return a function.")
    failures = []
    # A few of torchvision's transforms take only floats.
    for checked in _CheckedTransform(key, transform), _CheckedTransform(key, transform, in_floats=True):
        try:
            for _ in range(_TRIAL_CALLS):
                checked(torch.randint(256, tuple(shape), dtype=torch.uint8))
        except InputError:
            raise
        except _ARGUMENT_ERRORS as error:
            failures.append(error)
        else:
            return checked
    problem = f"fails on an image of {list(shape)} pixels: {failures[0]}"
    raise SettingError(key, f"{problem.rstrip('.')}. Check its args.")


def _make_transform(key: str, name: str, args: Mapping[str, Any]) -> Any:
    """Build a user's `module:callable`, or a class of torchvision.transforms.v2."""
    if ":" in name:
        return call_with_args(f"{key}.args", import_callable(f"{key}.name", name), args)
    # Imported on use: importing torchvision takes as long as importing torch.
    v2 = import_module("torchvision.transforms.v2")
    kinds = {n: one for n, one in vars(v2).items() if isinstance(one, type) and hasattr(one, "forward")}
    found = next((n for n in kinds if n.lower() == name.lower().removeprefix("v2.")), None)
    if found is None or found in _REFUSED_TRANSFORMS:
        hint = _REFUSED_TRANSFORMS[found] if found else suggestion(name, kinds)
        hint = hint or "Name a class of torchvision.transforms.v2."
        raise SettingError(f"{key}.name", f"can't be {name}. {hint}")
    signature = signature_of(kinds[found])
    defaults = {n: one.default for n, one in signature.parameters.items()} if signature else {}
    given = {n: _convert_argument(f"{key}.args.{n}", value, defaults.get(n)) for n, value in args.items()}
    try:
        return call_with_args(f"{key}.args", kinds[found], given)
    except InputError:
        raise
    except _ARGUMENT_ERRORS as error:
        problem = f"does not fit {found}: {str(error).rstrip('.')}"
        raise SettingError(f"{key}.args", f"{problem}. See torchvision's docs.") from None


def _convert_argument(key: str, value: Any, default: Any) -> Any:
    """Convert a YAML value to what torchvision expects: an enum, a float, a tuple or nested transforms."""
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
    return [_make_transform(f"{key}.{n}", one["name"], one.get("args", {})) for n, one in enumerate(value)]
