"""Settles a built-in source's preprocessing and augmentation, from the config, the model and the data."""

import math
from dataclasses import replace

import numpy as np

from framework.config.data_schema import Augment, Data
from framework.data.augmentation import Augmentation
from framework.data.cifar_files import CIFAR
from framework.data.image_files import ImageFiles, measured_levels
from framework.data.listing import ArrayStore, ImageStore, Indices, Listing
from framework.data.preprocessing import InputFormat, Preprocessing
from framework.data.transforms import build_transforms
from framework.host.errors import SettingError

# For images of many sizes: ImageNet's usual size and statistics, which stay put as files are added.
FILES = InputFormat((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MOST_MEASURED_VALUES = 1 << 24

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


def choose_preprocessing(
    data: Data, listing: Listing, rows: Indices, own: InputFormat | None
) -> Preprocessing:
    """`rows` are those that train, and `own` is what a pretrained model asks for."""
    inputs = listing.splits["train"].inputs
    if isinstance(inputs, ImageStore):
        steps = _for_images(data, own or FILES, 3, listing.white)
        return (
            replace(steps, levels=measured_levels(inputs, rows)) if isinstance(inputs, ImageFiles) else steps
        )
    channels, *sides = shape = inputs.shape[1:]
    if not inputs.holds_images:
        if data.image_size:
            raise SettingError("data.image_size", f"has no use: {_no_images(shape)}. Remove it.")
        mean, std = _given(data, channels, 1) or _measured(inputs, rows)
        return Preprocessing("array", shape, mean, std, columns=tuple(listing.columns))
    size = _size(data, own.size if own else (sides[0], sides[1]))
    if channels not in (1, 3) and (own or list(size) != sides):
        raise SettingError("data.source", f"gives images of {channels} channels. Only 1 or 3 can be resized.")
    if own:
        # Images that already fit are taken whole.
        fitted = own._replace(crop_share=1.0) if (3, *size) == shape else own
        return _for_images(data, fitted, 3, listing.white)
    known = (tuple(listing.mean), tuple(listing.std)) if listing.mean and listing.std else None
    mean, std = _given(data, channels, listing.white) or known or _measured(inputs, rows)
    return Preprocessing("image", (channels, *size), mean, std, white=listing.white)


def _for_images(data: Data, usual: InputFormat, channels: int, white: int) -> Preprocessing:
    own = tuple(white * value for value in usual.mean), tuple(white * value for value in usual.std)
    mean, std = _given(data, channels, white) or own
    shape = (channels, *_size(data, usual.size))
    return Preprocessing(
        "image", shape, mean, std, usual.crop_share, usual.interpolation, white, crop_mode=usual.crop_mode
    )


def _size(data: Data, usual: tuple[int, int]) -> tuple[int, int]:
    size = data.image_size or usual
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _given(data: Data, channels: int, white: int) -> Statistics | None:
    if data.normalize is None:
        return None
    for name, values in data.normalize:
        if len(values) not in (1, channels):
            problem = f"has {len(values)} values, but the inputs have {channels} channel(s)"
            raise SettingError(f"data.normalize.{name}", f"{problem}. Give one for each, or one for all.")
    return tuple(white * v for v in data.normalize.mean), tuple(white * v for v in data.normalize.std)


def _measured(inputs: ArrayStore, rows: Indices) -> Statistics:
    shape = inputs.shape[1:]
    step = -(-len(rows) * math.prod(shape) // MOST_MEASURED_VALUES)
    # A first axis that is longer than another is no list of channels.
    groups = shape[0] if inputs.holds_images or shape[0] == min(shape) else 1
    spread, faults = inputs.with_faults(rows[::step])
    if len(faults) == len(spread):
        raise SettingError("data.source", f"gives no train sample that can be read. The first: {faults[0]}")
    if faults:
        spread = np.delete(spread, list(faults), axis=0)
    values = spread.reshape(len(spread), groups, -1)
    mean, std = values.mean((0, 2), dtype=np.float64), values.std((0, 2), dtype=np.float64)
    is_constant = values.min((0, 2)) == values.max((0, 2))
    # The last digits of a sum may depend on the machine.
    means = tuple(float(f"{one:.12g}") for one in mean)
    return means, tuple(float(f"{one:.7g}") for one in np.where(is_constant, 1.0, std))


def choose_augmentation(data: Data, listing: Listing, preprocessing: Preprocessing) -> Augmentation:
    are_files, is_cifar = isinstance(listing.splits["train"].inputs, ImageStore), data.source in CIFAR
    usual = {"resized_crop": are_files, "shift": 4 * is_cifar, "flip": are_files or is_cifar}
    settings = Augment.model_validate(usual | data.augment.model_dump(exclude_none=True))
    channels, *sides = preprocessing.shape
    for name in settings.in_use:
        key = f"data.augment.{name}"
        if preprocessing.kind != "image" and name != "mixup":
            raise SettingError(key, f"has no use: {_no_images(preprocessing.shape)}. Remove it.")
        if name in ("resized_crop", "color", "transforms") and channels not in (1, 3):
            raise SettingError(key, f"needs images of 1 or 3 channels, not {channels}. Remove it.")
        if name in ("shift", "cutout") and getattr(settings, name) >= min(sides):
            raise SettingError(key, f"must be less than the images' {min(sides)} pixels.")
    return Augmentation(settings, preprocessing, build_transforms(settings.transforms, preprocessing.shape))


def _no_images(shape: tuple[int, ...]) -> str:
    return f"the inputs are numbers of shape {list(shape)}, not uint8 images"
