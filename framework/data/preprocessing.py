"""Resizing and normalisation: the fixed steps from an image or a row of numbers to a model's input."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import cycle
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from framework.config.schema import DataConfig
from framework.data.decode import Box
from framework.data.features import EncodedTable, Feature, count_gaps, fit_categories, read_columns
from framework.data.image_files import EncodedImages, measure_levels
from framework.data.listing import ArrayStore, ImageStore, Indices, InMemoryArray, Listing, join_names
from framework.data.sources.arrays import MappedArray
from framework.host.errors import InputError, SettingError
from framework.host.resources import span

log = logging.getLogger("crosstrain")

# A mean and a standard deviation: for each channel, or one for all.
_Statistics = tuple[tuple[float, ...], tuple[float, ...]]
_MAX_MEASURED_VALUES = 1 << 24
# timm's name for each value of data.resize.
_CROP_MODES = {"crop": "center", "pad": "border", "squash": "squash"}


class InputFormat(NamedTuple):
    """The RGB input that a pretrained model expects. `mean` and `std` are for pixels from 0 to 1."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The share of each side that its evaluation crop kept: timm's crop_pct.
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    # As in timm: center, squash (that share of both sides) or border (the whole image, padded with the mean).
    crop_mode: str = "center"


# For images of many sizes: ImageNet's usual size and statistics, which don't change as files are added.
_IMAGENET = InputFormat((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Preprocessing:
    """How inputs are resized and normalised. A run stores it, so that inference does the same."""

    kind: Literal["image", "array"]
    # Of one input. For an image: channels, height, width.
    shape: tuple[int, ...]
    # In the units of the raw values, so up to `white` for pixels. One for each entry of the first axis, or
    # one for all.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    white: int = 255
    columns: tuple[str, ...] = ()
    crop_mode: str = "center"
    # The values that become black and white, in an image file of over 8 bits.
    levels: tuple[float, float] | None = None
    # One for each of `columns`, or none if each is a number whose gaps become `mean`. Too slow to hash for
    # every batch.
    features: tuple[Feature, ...] = field(default=(), hash=False)

    @property
    def categorical(self) -> tuple[str, ...]:
        """Those of `columns` that are categories."""
        return tuple(one.column for one in self.features if one.categories is not None)

    @property
    def all_features(self) -> tuple[Feature, ...]:
        """One for each of `columns`."""
        return self.features or tuple(map(Feature, self.columns, cycle(self.mean)))

    def as_record(self) -> dict[str, Any]:
        record = {name: list(one) if isinstance(one, tuple) else one for name, one in vars(self).items()}
        if features := record.pop("features"):
            record["features"] = [one.as_record() for one in features]
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        given: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in record.items()}
        given["features"] = tuple(map(Feature.from_record, record.get("features", ())))
        return cls(**given)

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """Resize and centre-crop an image, to uint8 C x H x W."""
        return self.planes(self.resized(image))

    def resized(self, image: Image.Image, box: Box | None = None) -> Image.Image:
        """Resize `box` of the image, by default its centre crop, to the input's size."""
        channels, height, width = self.shape
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_mode == "border" and not box:
            fill = tuple(round(255 * one / self.white) for one in (self.mean * 3)[:3])
            image = ImageOps.pad(image.convert("RGB"), (width, height), resampling, fill)
        resized = image.resize((width, height), resampling, box or self._centre_box(*image.size))
        return resized.convert("L" if channels == 1 else "RGB")

    def cropped(self, part: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Resize a crop, given as H x W x RGB, to the input's C x H x W."""
        channels, height, width = self.shape
        pixels = self.scaled(part, height, width)
        if channels == 3:
            return pixels.transpose(2, 0, 1)
        return self.planes(Image.fromarray(pixels).convert("L"))

    def scaled(self, pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
        """Resize H x W x RGB for training. torch's filter equals Pillow's up to rounding, and is faster."""
        # Copied by NumPy: torch's copy may start threads, and torch takes no mirrored or read-only array.
        if not pixels.flags.carray:
            pixels = pixels.copy()
        if self.interpolation not in ("bilinear", "bicubic"):
            resampling = Image.Resampling[self.interpolation.upper()]
            return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))
        # With exactly these strides, interpolate stays channels-last, which saves two passes.
        # The views are made in NumPy, as each torch call would hand the GIL to another thread.
        batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
        scaled = F.interpolate(batch, (height, width), mode=self.interpolation, antialias=True)
        planes: NDArray[np.uint8] = scaled.numpy()[0]
        return planes.transpose(1, 2, 0)

    @staticmethod
    def planes(image: Image.Image) -> NDArray[np.uint8]:
        """Convert an image to C x H x W."""
        return np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)

    @staticmethod
    def image_of(planes: NDArray[np.uint8]) -> Image.Image:
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))

    def _centre_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The largest box with the input's aspect ratio, shrunk by `crop_share`."""
        if self.crop_mode == "squash":
            left, top = (side * (1 - self.crop_share) / 2 for side in (width, height))
            return left, top, width - left, height - top
        scale = min(height / self.shape[1], width / self.shape[2]) * self.crop_share
        left = max(0.0, (width - scale * self.shape[2]) / 2)
        top = max(0.0, (height - scale * self.shape[1]) / 2)
        return left, top, width - left, height - top

    def from_image(self, image: Image.Image) -> Tensor:
        """Make the model's input from an image whose white is 255, as that of a file is."""
        pixels = torch.from_numpy(self.pixels(image).copy()).float()
        return self.normalised(pixels[None].mul_(self.white / 255))[0]

    def normalise_into(self, target: NDArray[np.float32], planes: NDArray[np.uint8]) -> None:
        """Normalise one image into `target`. It stays in the CPU cache through all three steps."""
        mean, scale = _mean_and_scale(self, np.float32)
        np.copyto(target, planes)
        target -= mean
        target *= scale

    def normalised(self, batch: Tensor) -> Tensor:
        """Normalise a batch to float32. One that is float32 already is changed in place."""
        with span("transform", "normalisation"):
            # float64 for a table, whose column may be large and vary little, as timestamps do.
            exact = np.float64 if self.kind == "array" and batch.dtype != torch.float32 else np.float32
            mean, scale = _mean_and_scale_on(batch.device, self, exact)
            return batch.to(mean.dtype).sub_(mean).mul_(scale).float()


def choose_preprocessing(
    data: DataConfig,
    listing: Listing,
    rows: Indices,
    pretrained: InputFormat | None,
    before: Preprocessing | None = None,
) -> Preprocessing:
    """Decide on size, mean and std: from the config, else the pretrained model, else the training `rows`.

    `before` is what a resumed run began with.
    """
    chosen = _choose(data, listing, rows, pretrained, before)
    if before:
        chosen = replace(chosen, crop_mode=before.crop_mode, levels=before.levels)
    if not data.resize:
        return chosen
    if chosen.kind != "image":
        raise SettingError("data.resize", f"has no use: {not_images(chosen.shape)}. Remove it.")
    share = chosen.crop_share if data.resize == "crop" else 1.0
    return replace(chosen, crop_mode=_CROP_MODES[data.resize], crop_share=share)


def prepared(inputs: ImageStore | ArrayStore, preprocessing: Preprocessing) -> ImageStore | ArrayStore:
    """The store that a dataset reads, given the store of a listing."""
    if isinstance(inputs, EncodedImages):
        inputs.levels = preprocessing.levels
    if isinstance(inputs, MappedArray) and (names := preprocessing.categorical):
        raise InputError(
            f"The run takes categories ({join_names(names)}), which no array holds. Give a table."
        )
    columns = preprocessing.columns
    if not columns or isinstance(inputs, ImageStore | EncodedTable):
        return inputs
    if inputs.shape[1:] != (len(columns),):
        if preprocessing.shape == (len(columns),):
            return inputs
        problem = f"The run takes {len(columns)} columns, not numbers of shape {list(inputs.shape[1:])}"
        raise InputError(f"{problem}. Give these: {join_names(columns)}.")
    table = EncodedTable(inputs, preprocessing.all_features)
    table.warn_of_unfamiliar_values()
    return table


def _choose(
    data: DataConfig,
    listing: Listing,
    rows: Indices,
    pretrained: InputFormat | None,
    before: Preprocessing | None,
) -> Preprocessing:
    inputs = listing.splits["train"].inputs
    if isinstance(inputs, ImageStore):
        preprocessing = _for_rgb_images(data, pretrained or _IMAGENET, listing.white)
        levels = measure_levels(inputs, rows) if isinstance(inputs, EncodedImages) else None
        return replace(preprocessing, levels=levels)
    channels, *sides = shape = inputs.shape[1:]
    if not inputs.holds_images:
        if data.image_size:
            raise SettingError("data.image_size", f"has no use: {not_images(shape)}. Remove it.")
        given = _configured_statistics(data, channels, 1)
        if listing.columns:
            return _for_table(listing, rows, given, before)
        return Preprocessing("array", shape, *(given or _measure_statistics(inputs, rows)))
    size = _image_size(data, pretrained.size if pretrained else (sides[0], sides[1]))
    if channels not in (1, 3) and (pretrained or list(size) != sides):
        raise SettingError("data.source", f"gives images of {channels} channels. Only 1 or 3 can be resized.")
    if pretrained:
        # Images that already have the model's size are not cropped.
        fitted = pretrained._replace(crop_share=1.0) if (3, *size) == shape else pretrained
        return _for_rgb_images(data, fitted, listing.white)
    known = (tuple(listing.mean), tuple(listing.std)) if listing.mean and listing.std else None
    given = _configured_statistics(data, channels, listing.white) or known
    mean, std = given or _measure_statistics(inputs, rows)
    return Preprocessing("image", (channels, *size), mean, std, white=listing.white)


def _for_table(
    listing: Listing, rows: Indices, given: _Statistics | None, before: Preprocessing | None
) -> Preprocessing:
    features, measured = _fit_columns(listing, rows)
    columns = tuple(listing.columns)
    # Even if the data has changed, a resumed model's inputs must mean what they did.
    if before and before.columns == columns and set(before.categorical) == set(listing.categories):
        features = before.all_features
    if unused := [one.column for one in features if not one.width]:
        problem = f"column {join_names(unused)} has no number, and no category twice, in the training rows"
        if len(unused) == len(features):
            raise SettingError("data.root", f"has no feature to learn from: {problem}. Add rows or columns.")
        log.warning("The model is not given what it can't learn from: %s.", problem)
    means, stds = given or measured
    pairs: list[tuple[float, float]] = []
    for feature, mean, std in zip(features, cycle(means), cycle(stds)):
        # Inputs of 0 and 1 stay so: standardised, a rare category would be huge.
        numbers = [] if feature.fill is None else [(mean, std)]
        pairs += numbers + [(0.0, 1.0)] * (feature.width - len(numbers))
    if any(one.fill is None or one.marks_gaps for one in features):
        means, stds = zip(*pairs, strict=True)
    plain = Preprocessing("array", (len(pairs),), means, stds, columns=columns)
    return plain if features == plain.all_features else replace(plain, features=features)


def _fit_columns(listing: Listing, rows: Indices) -> tuple[tuple[Feature, ...], _Statistics]:
    """Each column's feature, and the statistics of the values that it has in the training `rows`."""
    table = listing.splits["train"].inputs
    assert isinstance(table, ArrayStore)
    means, stds = map(list, _measure_statistics(table, rows))
    features = list(map(Feature, listing.columns, means))
    are_categories = np.array([name in listing.categories for name in listing.columns])
    for place, values in read_columns(table, rows, are_categories | (count_gaps(table, rows) > 0)):
        name, numbers = listing.columns[place], values[~np.isnan(values), None]
        if are_categories[place]:
            features[place] = fit_categories(name, values, listing.categories[name])
        elif len(numbers):
            store = InMemoryArray(numbers, holds_images=False)
            (means[place],), (stds[place],) = _measure_statistics(store, np.arange(len(store)))
            features[place] = Feature(name, means[place], marks_gaps=True)
        else:
            # Untrained weights would turn a later value into noise, so it gets no input.
            features[place], means[place], stds[place] = Feature(name), 0.0, 1.0
    return tuple(features), (tuple(means), tuple(stds))


def _for_rgb_images(data: DataConfig, default: InputFormat, white: int) -> Preprocessing:
    size, mean, std, crop_share, interpolation, crop_mode = default
    scaled = tuple(white * value for value in mean), tuple(white * value for value in std)
    mean, std = _configured_statistics(data, 3, white) or scaled
    shape = (3, *_image_size(data, size))
    return Preprocessing("image", shape, mean, std, crop_share, interpolation, white, crop_mode=crop_mode)


def _image_size(data: DataConfig, default: tuple[int, int]) -> tuple[int, int]:
    size = data.image_size or default
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _configured_statistics(data: DataConfig, channels: int, white: int) -> _Statistics | None:
    if data.normalize is None:
        return None
    for name, values in data.normalize:
        if len(values) not in (1, channels):
            problem = f"has {len(values)} values, but the inputs have {channels} channel(s)"
            raise SettingError(f"data.normalize.{name}", f"{problem}. Give one for each, or one for all.")
    return tuple(white * v for v in data.normalize.mean), tuple(white * v for v in data.normalize.std)


def _measure_statistics(inputs: ArrayStore, rows: Indices) -> _Statistics:
    shape = inputs.shape[1:]
    step = -(-len(rows) * math.prod(shape) // _MAX_MEASURED_VALUES)
    # The first axis counts as channels only if no other is shorter.
    groups = shape[0] if inputs.holds_images or shape[0] == min(shape) else 1
    sample, errors = inputs.read_with_errors(rows[::step])
    if len(errors) == len(sample):
        raise SettingError("data.source", f"gives no train sample that can be read. The first: {errors[0]}")
    if errors:
        sample = np.delete(sample, list(errors), axis=0)
    values = sample.reshape(len(sample), groups, -1)
    mean, is_constant = values.mean((0, 2), dtype=np.float64), values.min((0, 2)) == values.max((0, 2))
    if values.dtype == np.float64 and values.flags.writeable:
        # The steps of `std`, without its copy of the sample.
        values -= mean[:, None]
        std = np.sqrt(np.square(values, out=values).mean((0, 2)))
    else:
        std = values.std((0, 2), dtype=np.float64)
    # Rounded, as the last digits of a sum may depend on the machine.
    means = tuple(float(f"{one:.12g}") for one in mean)
    return means, tuple(float(f"{one:.7g}") for one in np.where(is_constant, 1.0, std))


def not_images(shape: tuple[int, ...]) -> str:
    """The reason why a setting for images has no use."""
    return f"the inputs are numbers of shape {list(shape)}, not uint8 images"


@lru_cache(maxsize=16)
def _mean_and_scale(steps: Preprocessing, dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Computed on the CPU, so that every device gives the same bits."""
    along_first_axis = (-1, *[1] * (len(steps.shape) - 1))
    mean, std = (np.array(one, dtype).reshape(along_first_axis) for one in (steps.mean, steps.std))
    return mean, 1 / std


@lru_cache(maxsize=16)
def _mean_and_scale_on(device: torch.device, steps: Preprocessing, dtype: Any) -> list[Tensor]:
    return [to_device(one, device) for one in _mean_and_scale(steps, dtype)]


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Make a tensor, and on a GPU copy it through pinned memory, so that the host does not wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
