"""The `data` section."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from framework.config.components import (
    Component,
    NoArgs,
    Reference,
    TorchName,
    built_in_or_callable,
)
from framework.config.section import Section, experiment, platform
from framework.config.source_args import ArraysArgs, TableArgs
from framework.config.values import (
    Count,
    Flag,
    Flip,
    Folder,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Share,
    Url,
    shown,
)

DATA_ROOT = "data"
TORCHVISION = "torchvision/"
MAX_IMAGE_SIZE = 8192
OVERFIT_REPEATS = 25
NO_FILES_TO_CACHE = "works on the image files of a built-in source, and {} has none. Remove it."
LabelKind = Literal["classification", "multilabel", "regression"]


def _low_then_high(pair: list[float]) -> list[float]:
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"must be [least, most], not {shown(pair)}.")
    return pair


Range = Annotated[list[Positive], AfterValidator(_low_then_high)]


class Transform(Component):
    name: TorchName = experiment(..., "A class of torchvision.transforms.v2, or a callable that returns one.")
    args: dict[str, Any] = experiment({}, "Keyword arguments for it.")


class Augment(Section):
    resized_crop: Flag | None = experiment(None, "Take a random part of each image: by default, of files.")
    crop_scale: Range = experiment([0.35, 1.0], "The least and most of an image's area that the part covers.")
    crop_ratio: Range = experiment([0.75, 4 / 3], "How far the part may be stretched, in width over height.")
    shift: Natural | None = experiment(None, "Pad by this many pixels, then crop: by default 4 for CIFAR.")
    padding: Literal["reflect", "zeros"] = experiment("reflect", "What a shift brings into view.")
    flip: Flip | None = experiment(None, "Mirror half of the images, or alternate; on for CIFAR and files.")
    color: Share = experiment(0.0, "Change brightness, contrast and saturation by up to this share.")
    transforms: list[Transform] = experiment([], "Further transforms, each with a name and args.")
    erasing: Share = experiment(0.0, "The chance that a rectangle of an image is blanked.")
    cutout: Natural = experiment(0, "The side of a square that is blanked in every image; 0 turns it off.")
    mixup: NonNegative = experiment(0.0, "MixUp's alpha; 0 turns it off.")
    cutmix: NonNegative = experiment(0.0, "CutMix's alpha; 0 turns it off.")

    @field_validator("crop_scale")
    @classmethod
    def _within_the_image(cls, scale: list[float]) -> list[float]:
        if scale[1] > 1:
            raise ValueError(f"can't be {shown(scale)}. Give shares of the area, up to 1: [0.35, 1], say.")
        return scale

    @property
    def in_use(self) -> list[str]:
        switches = "resized_crop", "shift", "flip", "color", "transforms", "erasing", "cutout"
        return [name for name in (*switches, "mixup", "cutmix") if getattr(self, name)]


class Normalize(Section):
    mean: Annotated[list[NonNegative], Field(min_length=1)] = experiment(
        ..., "For each channel, from 0 to 1."
    )
    std: Annotated[list[Positive], Field(min_length=1)] = experiment(..., "For each channel, from 0 to 1.")

    @field_validator("mean", "std")
    @classmethod
    def _shares_of_white(cls, values: list[float]) -> list[float]:
        if max(values) > 1:
            raise ValueError(f"can't be {shown(values)}: white counts as 1 here. Divide them by 255.")
        return values


class Data(Component):
    name_key = "source"
    built_in_args: ClassVar = {
        **dict.fromkeys(["cifar10", "cifar100", "digits", "folder"], NoArgs),
        "table": TableArgs,
        "arrays": ArraysArgs,
    }
    tied_to_name = ("args", "augment")

    source: Annotated[str, built_in_or_callable(*built_in_args, family=TORCHVISION)] = experiment(
        "cifar10", "cifar10, cifar100, digits, folder, table, arrays, torchvision/NAME, or a callable."
    )
    root: Folder = platform(DATA_ROOT, "Where the data is. A callable source gets it if it takes `root`.")
    args: dict[str, Any] = experiment({}, "Keyword arguments for the source.")
    label_kind: LabelKind | None = experiment(
        None, "How labels are read; by default, as the task needs them."
    )
    val_fraction: Fraction | None = experiment(
        None, "The share of train held out for validation: by default 0.1 of a built-in source, else none."
    )
    test_fraction: Fraction | None = experiment(
        None, "The share held out for the test: by default 0.1 of built-in data that has no splits."
    )
    limit: Count | None = experiment(None, "Use at most this many samples of each split, over all classes.")
    overfit: Flag = experiment(
        False, f"Train on the samples of `limit`, {OVERFIT_REPEATS} times an epoch, and validate on the same."
    )
    augment: Augment = Field(default_factory=Augment)
    image_size: Count | list[Count] | None = experiment(
        None, "A side, or [height, width]. By default a pretrained model's own, else 224 for files."
    )
    normalize: Normalize | None = experiment(None, "By default a pretrained model's own, else the source's.")
    cache: Literal["decoded"] | None = experiment(None, "Decode and reduce image files once, into cache_dir.")
    on_error: Literal["raise", "skip"] = experiment("raise", "What a sample that can't be read does.")
    sampler: Annotated[str, built_in_or_callable("balanced")] | None = experiment(
        None, "balanced, or a callable that takes the training set and gives indices."
    )
    collate: Reference | None = experiment(None, "A callable that turns a list of samples into a batch.")
    cache_dir: Folder | None = platform(None, "Where converted data goes; by default, the user's cache.")
    mirrors: list[Url] | None = platform(None, "Folders to download from, in place of the built-in ones.")

    @field_validator("augment", "image_size", "normalize", "label_kind", "test_fraction", "cache")
    @classmethod
    def _needs_built_in_source(cls, value: Any, info: ValidationInfo) -> Any:
        if (value.in_use if isinstance(value, Augment) else value) and ":" in info.data.get("source", ""):
            raise ValueError("works on built-in sources only. Remove it, and do that inside your source.")
        return value

    @field_validator("cache")
    @classmethod
    def _needs_image_files(cls, cache: str | None, info: ValidationInfo) -> str | None:
        source = info.data.get("source", "folder")
        if cache and source not in ("folder", "table") and not source.startswith(TORCHVISION):
            raise ValueError(NO_FILES_TO_CACHE.format(source))
        return cache

    @field_validator("overfit")
    @classmethod
    def _needs_a_limit(cls, overfit: bool, info: ValidationInfo) -> bool:
        if overfit and info.data.get("limit", 1) is None:
            raise ValueError("needs data.limit. Set that, or pass --overfit, which sets both.")
        return overfit

    @field_validator("image_size", mode="before")
    @classmethod
    def _one_or_two_sides(cls, size: Any) -> Any:
        sides = size if isinstance(size, list) and len(size) == 2 else [size]
        if size is not None and not all(type(side) is int and 0 < side <= MAX_IMAGE_SIZE for side in sides):
            cure = f"Write a side such as 224, or [height, width], of up to {MAX_IMAGE_SIZE} pixels."
            raise ValueError(f"can't be {shown(size)}. {cure}")
        return size
