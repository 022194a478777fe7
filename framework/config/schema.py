"""Every setting, with its type and default. `Config`, at the end, is the root.

A setting is marked `experiment` if it decides the result, and `platform` if it decides only the speed.
The exception is the number of micro-batches, which can change the result: see docs/scaling.md.
The defaults are plain and suit any model; tuned recipes are in configs/.

A validator's message follows the setting's key, as in "run.nodes can't be 0".
"""

import codecs
import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator

from framework.config.fields import (
    AutoCount,
    AutoFlag,
    AutoNatural,
    ClassName,
    ClassWeights,
    Count,
    Flag,
    Flip,
    Folder,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Seed,
    Share,
    Size,
    Url,
    experiment,
    format_value,
    platform,
)
from framework.config.yaml_io import Origins
from framework.host.errors import suggestion
from framework.host.system import os_name

# The version of the config's layout.
FORMAT = 1

CALLABLE = "path/to/file.py:callable or package.module:callable"
# These only report, so they are not part of the experiment.
BUILT_IN_CALLBACKS = {
    "mlflow": "framework.report.mlflow:MlflowReport",
    "wandb": "framework.report.wandb:WandbReport",
}
# The prefixes of a torchvision dataset in data.source, and of a timm model in model.name.
TORCHVISION, TIMM = "torchvision/", "timm/"
# torchvision's and timm's arguments that model.pretrained replaces.
PRETRAINED_ARGS = ("weights", "pretrained")

# Stands in for the module of a Python object that was passed to train(), as in <object>:Classifier.
OBJECT = "<object>"

DATA_ROOT = "data"
OVERFIT_REPEATS = 25
NO_FILES_TO_CACHE = "works on the image files of a built-in source, and {} has none. Remove it."
_MAX_IMAGE_SIZE = 8192
LabelKind = Literal["classification", "multilabel", "regression"]


def names_a_callable(name: object) -> bool:
    """Whether a setting names the user's own code, as file.py:name or package.module:name."""
    return isinstance(name, str) and ":" in name


def names_an_object(name: object) -> bool:
    return isinstance(name, str) and name.startswith(f"{OBJECT}:")


def _invalid(value: object, hint: str) -> ValueError:
    return ValueError(f"can't be {format_value(value)}. {hint}")


def _built_in_or_callable(*built_in: str, family: str = "") -> AfterValidator:
    """Accept these names, a callable, or a name with the prefix `family`, which its library will check."""

    def validate(name: str) -> str:
        if name in built_in or names_a_callable(name) or (family and name.startswith(family)):
            return name
        choices = ", ".join([*built_in, *[f"{family}NAME"] * bool(family), CALLABLE])
        raise _invalid(name, suggestion(name, built_in) or f"Give {choices}.")

    return AfterValidator(validate)


def _not_a_bare_file(name: str) -> str:
    if name.endswith(".py") and not names_a_callable(name):
        raise ValueError(f"names a file, but nothing in it. Write {name}:callable.")
    return name


_Reference = Annotated[str, _built_in_or_callable()]
# Checking any other name needs torch, so that waits until a run starts.
_TorchName = Annotated[str, AfterValidator(_not_a_bare_file)]


class Component(Section):
    """A section that names something built in or a callable, and passes `args` to it."""

    name_key: ClassVar[str] = "name"
    # The schema of `args`, for each built-in name.
    built_in_args: ClassVar[dict[str, type[Section]]] = {}
    # A file or override that changes the name does not inherit these keys.
    tied_to_name: ClassVar[tuple[str, ...]] = ("args",)

    @property
    def is_callable(self) -> bool:
        """Whether it names the user's own code, and not something built in."""
        return names_a_callable(getattr(self, self.name_key))

    @field_validator("args", check_fields=False)
    @classmethod
    def _check_built_in_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if section := cls.built_in_args.get(info.data.get(cls.name_key, "")):
            section.model_validate(args)
        return args


# --- data ---
class NoArgs(Section):
    pass


def _as_names(value: Any) -> list[str]:
    """Column names as strings: YAML reads a column called 2024, like a position, as a number."""
    names = value if isinstance(value, list) else [value]
    if not all(type(name) in (str, int, float) and str(name).strip() for name in names):
        raise ValueError(f"must be a column's name or a list of them, not {format_value(value)}.")
    return [str(name) for name in names]


def _known_encoding(name: str) -> str:
    try:
        codecs.lookup(name)
        b"\0\0\0\0".decode(name)
    except (LookupError, ValueError):
        raise _invalid(name, "Give one such as utf-8, cp1252 or gbk.") from None
    return name


_Columns = Annotated[list[str], BeforeValidator(_as_names)]


class TableArgs(Section):
    file: Folder | None = experiment(None, "The table to read, where data.root holds several.")
    target: _Columns = experiment([], "The columns to predict; by default, the one with a usual name.")
    inputs: _Columns = experiment([], "The features, or the column of image files; by default, all others.")
    ignore: _Columns = experiment([], "Columns that are not read.")
    id: str | None = experiment(None, "The column that `predict` carries through; by default, one named so.")
    categories: _Columns = experiment([], "Features to read as categories, whatever they look like.")
    split: str | None = experiment(None, "The column that says train, val or test; by default, `split`.")
    images: Folder | None = experiment(None, "Where the listed files are, from the table's folder.")
    missing: Literal["fill", "raise", "skip"] = experiment("fill", "What a row with an empty cell does.")
    decimal: Literal[".", ","] | None = experiment(None, "The decimal mark, where the numbers don't show it.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = experiment(
        None, "The encoding of a table that is not Unicode, such as cp1252 or gbk."
    )


class ArraysArgs(Section):
    inputs: str | None = experiment(None, "The inputs' array, named without train, val or test.")
    target: str | None = experiment(None, "The labels' array, named likewise.")


class ShardsArgs(Section):
    inputs: str | None = experiment(None, "The images' extension in a tar file, or their Parquet column.")
    target: str | None = experiment(None, "The same for the labels; by default `cls`, or a usual column.")
    block_shards: Count | None = experiment(None, "So many shards are shuffled together, as a block.")
    interleave: Count | None = experiment(None, "So many blocks are read side by side, into each batch.")


def _low_then_high(pair: list[float]) -> list[float]:
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"must be [least, most], not {format_value(pair)}.")
    return pair


_Range = Annotated[list[Positive], AfterValidator(_low_then_high)]


class TransformConfig(Component):
    name: _TorchName = experiment(
        ..., "A class of torchvision.transforms.v2, or a callable that returns one."
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for it.")


class AugmentConfig(Section):
    resized_crop: Flag | None = experiment(None, "Take a random part of each image: by default, of files.")
    crop_scale: _Range = experiment(
        [0.35, 1.0], "The least and most of an image's area that the part covers."
    )
    crop_ratio: _Range = experiment([0.75, 4 / 3], "How far the part may be stretched, in width over height.")
    shift: Natural | None = experiment(None, "Pad by this many pixels, then crop: by default 4 for CIFAR.")
    padding: Literal["reflect", "zeros"] = experiment("reflect", "What a shift brings into view.")
    flip: Flip | None = experiment(None, "Mirror half of the images, or alternate; on for CIFAR and files.")
    color: Share = experiment(0.0, "Change brightness, contrast and saturation by up to this share.")
    transforms: list[TransformConfig] = experiment([], "Further transforms, each with a name and args.")
    erasing: Share = experiment(0.0, "The chance that a rectangle of an image is blanked.")
    cutout: Natural = experiment(0, "The side of a square that is blanked in every image; 0 turns it off.")
    mixup: NonNegative = experiment(0.0, "MixUp's alpha; 0 turns it off.")
    cutmix: NonNegative = experiment(0.0, "CutMix's alpha; 0 turns it off.")

    @field_validator("crop_scale")
    @classmethod
    def _within_the_image(cls, scale: list[float]) -> list[float]:
        if scale[1] > 1:
            raise _invalid(scale, "Give shares of the area, up to 1: [0.35, 1], say.")
        return scale

    @property
    def in_use(self) -> list[str]:
        """The names of the augmentations that are turned on."""
        switches = "resized_crop", "shift", "flip", "color", "transforms", "erasing", "cutout"
        return [name for name in (*switches, "mixup", "cutmix") if getattr(self, name)]


class NormalizeConfig(Section):
    mean: Annotated[list[NonNegative], Field(min_length=1)] = experiment(..., "Per channel, from 0 to 1.")
    std: Annotated[list[Positive], Field(min_length=1)] = experiment(..., "Per channel, from 0 to 1.")

    @field_validator("mean", "std")
    @classmethod
    def _at_most_one(cls, values: list[float]) -> list[float]:
        if max(values) > 1:
            raise ValueError(f"can't be {format_value(values)}: white counts as 1 here. Divide them by 255.")
        return values


class BuiltInSource(NamedTuple):
    # In data/sources/, as module:function. It takes a `SourceRequest`, and returns a `Listing`.
    function: str
    args: type[Section] = NoArgs
    # Whether it can read image files, which data.cache needs.
    has_image_files: bool = False
    reads_root: bool = True


SOURCES = {
    "cifar10": BuiltInSource("cifar:list_cifar"),
    "cifar100": BuiltInSource("cifar:list_cifar"),
    "digits": BuiltInSource("cifar:list_digits", reads_root=False),
    "folder": BuiltInSource("folder:list_class_folders", has_image_files=True),
    "table": BuiltInSource("table:list_table", TableArgs, has_image_files=True),
    "arrays": BuiltInSource("arrays:list_arrays", ArraysArgs),
    "shards": BuiltInSource("shards:list_shards", ShardsArgs),
}


class DataConfig(Component):
    name_key = "source"
    built_in_args: ClassVar = {name: source.args for name, source in SOURCES.items()}
    tied_to_name = ("args", "augment", "decode")

    source: Annotated[str, _built_in_or_callable(*SOURCES, family=TORCHVISION)] = experiment(
        "cifar10", f"{', '.join(SOURCES)}, {TORCHVISION}NAME, or a callable."
    )
    root: Folder = platform(DATA_ROOT, "Where the data is. A callable source gets it if it takes `root`.")
    args: dict[str, Any] = experiment({}, "Keyword arguments for the source.")
    decode: _Reference | None = experiment(None, "A callable that makes a sample of a shard's members.")
    label_kind: LabelKind | None = experiment(None, "How labels are read; by default, as the task needs.")
    val_fraction: Fraction | None = experiment(
        None, "The share of train held out for validation: by default 0.1 of a built-in source, else none."
    )
    test_fraction: Fraction | None = experiment(
        None, "The share held out for testing: by default 0.1 of built-in data that has no splits."
    )
    group: str | None = experiment(
        None, "Keeps related samples in one split: a table's column, or a regular expression on the path."
    )
    folds: Annotated[Count, Field(ge=2)] | None = experiment(None, "Cross-validate in so many folds.")
    fold: Natural = experiment(0, "The fold that is the validation set, from 0.")
    limit: Count | None = experiment(None, "Use at most this many samples of each split, over all classes.")
    overfit: Flag = experiment(
        False, f"Train on the samples of `limit`, {OVERFIT_REPEATS} times an epoch, and validate on the same."
    )
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    image_size: Count | list[Count] | None = experiment(
        None, "A side, or [height, width]. By default a pretrained model's own, else 224 for files."
    )
    resize: Literal["crop", "pad", "squash"] | None = experiment(
        None, "How an image gets that shape; by default crop, or as a pretrained model's publisher says."
    )
    normalize: NormalizeConfig | None = experiment(None, "By default the pretrained model's or source's.")
    cache: Literal["decoded"] | None = experiment(None, "Decode and reduce image files once, into cache_dir.")
    on_error: Literal["raise", "skip"] = experiment("raise", "What a sample that can't be read does.")
    sampler: Annotated[str, _built_in_or_callable("balanced")] | None = experiment(
        None, "balanced, or a callable that takes the training set and gives indices."
    )
    collate: _Reference | None = experiment(None, "A callable that turns a list of samples into a batch.")
    collate_args: dict[str, Any] = experiment({}, "Keyword arguments for it.")
    device_transform: _Reference | None = experiment(
        None, "A callable that changes each batch once it is on the device, such as to normalise it."
    )
    batch_sampler: Annotated[str, _built_in_or_callable("tokens")] | None = experiment(
        None, "tokens, or a callable that takes the training set and gives a list of indices for each batch."
    )
    batch_sampler_args: dict[str, Any] = experiment({}, "Keyword arguments for it.")
    stream_shards: Count | None = experiment(
        None, "Read a stream in so many parts, which the ranks share out."
    )
    cache_dir: Folder | None = platform(None, "Where converted data goes; by default, the user's cache.")
    cache_limit: Size | None = platform(None, "The most room that remote shards take in cache_dir, as 50GB.")
    mirrors: list[Url] | None = platform(None, "Folders to download from, in place of the built-in ones.")

    @property
    def is_callable(self) -> bool:
        """Whether the user's own code makes the samples."""
        return names_a_callable(self.source) or self.decode is not None

    @field_validator("augment", "image_size", "resize", "normalize", "label_kind", "test_fraction", "cache")
    @classmethod
    def _needs_built_in_source(cls, value: Any, info: ValidationInfo) -> Any:
        is_set = value.in_use if isinstance(value, AugmentConfig) else value
        if is_set and names_a_callable(info.data.get("source")):
            raise ValueError("works on built-in sources only. Remove it, and do that inside your source.")
        if is_set and info.data.get("decode") and info.field_name != "test_fraction":
            raise ValueError("has no use with data.decode. Remove it, and do that in your callable.")
        return value

    @field_validator("decode")
    @classmethod
    def _needs_shards(cls, decode: str | None, info: ValidationInfo) -> str | None:
        if decode and info.data.get("source", "shards") != "shards":
            raise ValueError("works on data.source=shards only. Remove it.")
        return decode

    @field_validator("sampler")
    @classmethod
    def _needs_listed_classes(cls, sampler: str | None, info: ValidationInfo) -> str | None:
        if sampler == "balanced" and info.data.get("decode"):
            hint = "Remove it, and set task.args.class_weights=balanced, or name a sampler of your own."
            raise ValueError(f"is balanced, but data.decode gives a class only as it reads a sample. {hint}")
        return sampler

    @field_validator("cache")
    @classmethod
    def _needs_image_files(cls, cache: str | None, info: ValidationInfo) -> str | None:
        source = info.data.get("source")
        if cache and source in SOURCES and not SOURCES[source].has_image_files:
            raise ValueError(NO_FILES_TO_CACHE.format(source))
        return cache

    @field_validator("fold")
    @classmethod
    def _one_of_the_folds(cls, fold: int, info: ValidationInfo) -> int:
        if (folds := info.data.get("folds")) and fold >= folds:
            raise _invalid(fold, f"The {folds} folds are numbered from 0 to {folds - 1}.")
        return fold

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
        if size is not None and not all(type(side) is int and 0 < side <= _MAX_IMAGE_SIZE for side in sides):
            hint = f"Write a side such as 224, or [height, width], of up to {_MAX_IMAGE_SIZE} pixels."
            raise _invalid(size, hint)
        return size


# --- model ---
class MlpArgs(Section):
    hidden: list[Count] = experiment([256, 128], "The width of each hidden layer.")
    num_classes: Count | None = experiment(None, "The number of outputs; by default, from the data.")


class ConvNetArgs(Section):
    widths: Annotated[list[Count], Field(min_length=1)] = experiment([32, 64, 128], "One for each block.")
    depths: list[Count] | None = experiment(None, "Convolutions in each block; by default 2.")
    directions: Count | None = experiment(None, "Whitening keeps this many, the strongest; by default all.")
    logit_scale: Positive | None = experiment(None, "A factor on the outputs; by default 4 / sqrt(width).")
    num_classes: Count | None = experiment(None, "The number of outputs; by default, from the data.")

    @field_validator("depths")
    @classmethod
    def _one_for_each_block(cls, depths: list[int] | None, info: ValidationInfo) -> list[int] | None:
        blocks = len(info.data.get("widths", depths or ()))
        if depths is not None and len(depths) != blocks:
            raise _invalid(depths, f"Give one for each of the {blocks} widths, or null.")
        return depths


class ModelConfig(Component):
    built_in_args: ClassVar = {"mlp": MlpArgs, "convnet": ConvNetArgs}
    tied_to_name = ("args", "head")

    name: _TorchName = experiment(
        "resnet18", "mlp, convnet, a torchvision classifier, timm/NAME, or a callable."
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for the model.")
    pretrained: bool | str | None = experiment(
        None, "Start from published weights: true, false, or torchvision's name for them. By default, timm's."
    )
    weights: Folder | None = experiment(None, "A file of weights to start from, in place of any download.")
    partial_weights: Flag = experiment(False, "Load what fits, even if more than the head is missing.")
    freeze_backbone: Flag = experiment(False, "Train the head alone, and keep BatchNorm's statistics.")
    freeze_batch_norm: Flag = experiment(False, "Keep BatchNorm's statistics, while all weights train.")
    backbone_lr_factor: Positive = experiment(1.0, "The backbone's learning rate, as a share of the head's.")
    head: str | list[str] | None = experiment(
        None, "The layers that are not backbone, by name; by default, the output layer."
    )

    @field_validator("args")
    @classmethod
    def _no_weights_in_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # The name is absent if it has failed its own validation.
        is_built_in = "name" in info.data and not names_a_callable(info.data["name"])
        for name in PRETRAINED_ARGS:
            if args.get(name) and is_built_in:
                value = args[name] if name == "weights" else True
                raise ValueError(f"has {name}. Remove it, and set model.pretrained to {format_value(value)}.")
        return args

    @field_validator("pretrained", mode="before")
    @classmethod
    def _has_published_weights(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.data.get("name", "")
        is_word = isinstance(value, str) and value.lower() in ("", "yes", "no", "on", "off", "none")
        if is_word or not isinstance(value, bool | str | None):
            raise _invalid(value, "Write true, false, or a name such as IMAGENET1K_V2.")
        if value and names_a_callable(name):
            hint = "Remove it, and load them in your callable, or name a file in model.weights."
            raise ValueError(f"works for the models of torchvision and timm only. {hint}")
        if value and name in cls.built_in_args:
            hint = "Set it to false, or take a model such as resnet18."
            raise ValueError(f"is {format_value(value)}, but {name} has no published weights. {hint}")
        if isinstance(value, str) and name.startswith(TIMM):
            hint = f"Write true, and put the tag in model.name: {name.partition('.')[0]}.{value}."
            raise ValueError(f"can't be {format_value(value)} for a model of timm. {hint}")
        return value

    @field_validator("head", mode="before")
    @classmethod
    def _names_of_layers(cls, head: Any) -> Any:
        names = head if isinstance(head, list) and head else [head]
        if head is not None and not all(type(name) in (str, int) and name != "" for name in names):
            raise _invalid(head, "Give a layer's name, such as fc, or a list of them.")
        # The layers of a Sequential are named by numbers.
        return list(map(str, names)) if isinstance(head, list) else head if head is None else str(head)

    @property
    def is_pretrained(self) -> bool:
        """Whether the model and its inputs must suit published weights, downloaded or in `weights`."""
        return self.name.startswith(TIMM) if self.pretrained is None else bool(self.pretrained)


# --- task and callbacks ---
class ClassificationArgs(Section):
    label_smoothing: Fraction = experiment(0.0, "The share of each target spread over all classes.")
    class_weights: ClassWeights | None = experiment(
        None, "The classes' weights in the loss: balanced, a list in their order, or a mapping by name."
    )
    positive: ClassName | None = experiment(
        None, "Of two classes, the one whose f1 and average_precision count."
    )
    auc: AutoFlag = experiment("auto", "Log auc and average_precision; auto: if the scores are few enough.")
    tta: Literal["mirror", "mirror_shift"] | None = experiment(
        None, "Test-time augmentation: also score the mean output over these views of each image."
    )
    tta_on_val: Flag = experiment(False, "Do that for the validation set too, in every epoch.")

    @field_validator("tta_on_val")
    @classmethod
    def _needs_views(cls, on_val: bool, info: ValidationInfo) -> bool:
        if on_val and info.data.get("tta", "") is None:
            raise ValueError("needs task.args.tta. Set that to mirror or mirror_shift.")
        return on_val


class MultilabelArgs(Section):
    threshold: Fraction = experiment(0.5, "The probability from which a label counts as predicted.")


class RegressionArgs(Section):
    loss: Literal["mse", "mae", "huber"] = experiment("mse", "mae and huber give outliers less weight.")


class TaskConfig(Component):
    built_in_args: ClassVar = {
        "classification": ClassificationArgs,
        "multilabel": MultilabelArgs,
        "regression": RegressionArgs,
    }

    name: Annotated[str, _built_in_or_callable(*built_in_args, "auto")] = experiment(
        "classification",
        "classification, multilabel, regression, auto, or a callable that gives an object with a loss().",
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for the task.")


class MlflowArgs(Section):
    experiment: str | None = platform(None, "By default what MLflow's variables say, or else crosstrain.")
    tracking_uri: str | None = platform(None, "By default MLFLOW_TRACKING_URI, or else MLflow's own.")
    samples: bool = platform(False, "Whether the uploaded report shows samples of the data.")

    @field_validator("tracking_uri")
    @classmethod
    def _no_login(cls, uri: str | None) -> str | None:
        if uri and re.match(r"[\w+]+://[^/:]*:[^@]*@", uri):
            hint = "Remove it here, and set the variable MLFLOW_TRACKING_URI."
            raise ValueError(f"holds a login, which every run folder would record. {hint}")
        return uri


class WandbArgs(Section):
    project: str | None = platform(None, "By default WANDB_PROJECT, or else crosstrain.")
    entity: str | None = platform(None, "The user or team; by default WANDB_ENTITY, or else your account's.")
    samples: bool = platform(False, "Whether the uploaded report shows samples of the data.")


class CallbackConfig(Component):
    built_in_args: ClassVar = {"mlflow": MlflowArgs, "wandb": WandbArgs}

    name: Annotated[str, _built_in_or_callable(*BUILT_IN_CALLBACKS)] = experiment(
        ..., "mlflow, wandb, or a callable that returns the callback."
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for it.")
    changes_result: Flag = platform(True, "false for one that only reports: a resume may add or drop it.")


# --- training ---
def _as_list(names: Any) -> Any:
    # The layers of a Sequential are named by numbers.
    listed = names if isinstance(names, list) else [names]
    return [str(name) if type(name) is int else name for name in listed]


class ParameterGroupConfig(Section):
    params: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)] = experiment(
        ..., "Names of layers or parameters, with * for any text."
    )
    lr: NonNegative | None = experiment(None, "Their peak learning rate.")
    weight_decay: NonNegative | None = experiment(None, "Their weight decay.")
    args: dict[str, Any] = experiment({}, "The optimiser's other settings for them, such as momentum.")


class OptimizerConfig(Component):
    tied_to_name = ("args", "momentum")

    name: _TorchName = experiment("sgd", "A class of torch.optim in any letter case, muon, or a callable.")
    lr: NonNegative | None = experiment(None, "The peak learning rate; by default its own, sgd's 0.1.")
    momentum: Fraction | None = experiment(None, "By default, the optimiser's own.")
    weight_decay: NonNegative | None = experiment(None, "By default, the optimiser's own.")
    bias_lr_factor: Positive = experiment(1.0, "How much faster the biases of normalisation layers learn.")
    no_decay: Flag = experiment(False, "Leave biases and normalisation layers out of the weight decay.")
    groups: list[ParameterGroupConfig] = experiment([], "Parameters with settings of their own.")
    args: dict[str, Any] = experiment({}, "Its other keyword arguments, such as betas or nesterov.")

    @field_validator("args")
    @classmethod
    def _each_once(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name in "lr", "momentum", "weight_decay":
            if name in args and info.data.get(name) is not None:
                raise ValueError(f"has {name}, which is also set as training.optimizer.{name}. Keep one.")
        return args


class ScheduleConfig(Component):
    built_in_args: ClassVar = dict.fromkeys(["constant", "linear", "cosine", "one_cycle", "step"], NoArgs)

    name: Annotated[str, _built_in_or_callable(*built_in_args)] = experiment(
        "constant", f"After the warm-up: {', '.join(built_in_args)}, or a function of step and total_steps."
    )
    args: dict[str, Any] = experiment({}, "Further keyword arguments for that function.")
    warmup_steps: Natural | None = experiment(None, "Steps in which the learning rate rises to its peak.")
    warmup_epochs: NonNegative | None = experiment(None, "The same in epochs. one_cycle: 30% of the run.")
    final_factor: Fraction = experiment(0.0, "linear, cosine and one_cycle end at this share of the peak.")
    milestones: list[Positive] | None = experiment(
        None, "step: the epochs after which the learning rate drops; by default, at 50% and 75% of the run."
    )
    gamma: Positive = experiment(0.1, "step: the factor of each drop.")

    @field_validator("warmup_epochs")
    @classmethod
    def _one_warmup(cls, epochs: float | None, info: ValidationInfo) -> float | None:
        if epochs is not None and info.data.get("warmup_steps") is not None:
            raise ValueError("and warmup_steps are both set. Set one of them to null.")
        return epochs

    @field_validator("milestones")
    @classmethod
    def _only_for_step(cls, milestones: list[float] | None, info: ValidationInfo) -> list[float] | None:
        if milestones is not None and info.data.get("name", "step") != "step":
            raise ValueError("has no effect on this schedule. Set it to null, or set name: step.")
        return milestones


class AveragingConfig(Section):
    name: Literal["ema", "uniform"] = experiment("ema", "A moving average, or the plain mean (SWA).")
    decay: Fraction = experiment(0.999, "ema: the share of the average that each step keeps.")
    start: Fraction = experiment(0.0, "The share of the run that passes before averaging begins.")


class EarlyStoppingConfig(Section):
    patience: Count = experiment(3, "Stop after this many validations with no gain in training.monitor.")
    min_delta: NonNegative = experiment(0.0, "A gain must be larger than this to count.")
    restore_best: Flag = experiment(True, "Finish with the best epoch's weights, not the last one's.")


class OsSettings(Section):
    num_workers: AutoNatural = platform("auto", "Processes that load data, for each rank.")
    pin_memory: AutoFlag = platform("auto", "Pin batches, for faster copies to the GPU; auto: on CUDA.")
    start_method: Literal["auto", "fork", "spawn", "forkserver"] = platform("auto", "How workers start.")
    prefetch_factor: Natural | None = platform(None, "Batches that each worker keeps ready; by default 2.")
    preload: Flag = platform(False, "Read a built-in source's files into memory once, before training.")
    on_device: AutoFlag = platform("auto", "Keep data in the GPU's memory and augment it there, if it fits.")
    data_root: Folder | None = platform(None, "Replaces data.root on this system.")


class WindowsSettings(OsSettings):
    start_method: Literal["auto", "spawn"] = platform("auto", "Windows can only spawn.")

    @field_validator("start_method", mode="before")
    @classmethod
    def _cannot_fork(cls, method: Any) -> Any:
        if method in ("fork", "forkserver"):
            raise ValueError(f"can't be {method}: Windows has no fork. Use spawn, or remove the line.")
        return method


class PlatformSettings(Section):
    linux: OsSettings = Field(default_factory=OsSettings)
    windows: WindowsSettings = Field(default_factory=WindowsSettings)
    macos: OsSettings = Field(default_factory=OsSettings)

    @property
    def here(self) -> OsSettings:
        """The settings for the system that is running."""
        settings: OsSettings = getattr(self, os_name())
        return settings


class TrainingConfig(Section):
    max_steps: Count | None = experiment(None, "Stop after this many steps, if the epochs last that long.")
    epochs: Count | None = experiment(10, "Passes over the training set; null leaves the end to max_steps.")
    batch_size: Count = experiment(256, "Samples in a step, over all processes and accumulation steps.")
    accumulation_steps: Count = platform(1, "Gradient accumulation: micro-batches per step and rank.")
    sync_batch_norm: AutoFlag = experiment(
        "auto", "BatchNorm takes its statistics over all processes; auto: true, or as a resumed run did."
    )
    loss_per_micro_batch: Flag = experiment(
        False, "Accept a loss that changes with the number of processes and accumulation steps."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = experiment(
        "auto", "auto takes bf16 where the hardware does it natively, fp16 on older GPUs, else fp32."
    )
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    clip_grad_norm: Positive | None = experiment(None, "Scale the gradient down to at most this norm.")
    averaging: AveragingConfig | None = experiment(None, "Evaluate and keep an average of the weights.")
    validate_every_steps: Count | None = experiment(None, "Validate this often, and not after each epoch.")
    monitor: str | None = experiment(None, "The metric that picks the best epoch; by default, the task's.")
    monitor_mode: Literal["auto", "min", "max"] = experiment("auto", "Whether lower or higher is better.")
    early_stopping: EarlyStoppingConfig | None = experiment(None, "Stop when the monitored metric stalls.")
    platform_settings: PlatformSettings = Field(default_factory=PlatformSettings)

    @field_validator("epochs")
    @classmethod
    def _must_end(cls, epochs: int | None, info: ValidationInfo) -> int | None:
        if epochs is None and info.data.get("max_steps", 1) is None:
            raise ValueError("is null, so the run would never end. Set it, or set training.max_steps.")
        return epochs

    @field_validator("monitor")
    @classmethod
    def _not_on_test(cls, name: str | None) -> str | None:
        if name is not None and not name.startswith(("val/", "train/")):
            reason = "the test set is scored only at the end" if name.startswith("test") else "name a split"
            raise ValueError(f"can't be {format_value(name)}: {reason}. Write val/loss or val/accuracy, say.")
        return name


# --- run ---
class RunConfig(Section):
    dir: Folder | None = platform(None, "The run folder, which resumes its run; by default, new in runs/.")
    device: Literal["auto", "cuda", "mps", "cpu"] = platform("auto", "auto takes the first that works.")
    processes: AutoCount = platform("auto", "Ranks on this machine; auto: one for each GPU.")
    nodes: Count = platform(1, "Machines that train together; start the same command on each.")
    rendezvous: Annotated[str | None, Field(validate_default=True)] = platform(
        None, "Where those machines meet: HOST:PORT of one of them."
    )
    max_restarts: Natural = platform(0, "How often the job may go on from its checkpoint after a rank dies.")
    timeout_minutes: Positive = platform(30.0, "How long a rank waits for another, before it gives up.")
    strategy: Literal["ddp", "fsdp"] = platform("ddp", "Each rank holds the whole model, or a shard of it.")
    threads: AutoCount = platform("auto", "torch threads in each rank; auto: its share of the CPU quota.")
    deterministic: Flag = platform(False, "Use only kernels that repeat bit for bit; matters on CUDA.")
    compile: Flag = platform(False, "Run the model through torch.compile.")
    channels_last: AutoFlag = platform("auto", "The quicker layout of images; auto: most built-in models.")
    debug: Flag = platform(False, "Detect anomalies, check each batch, and print tensors in full.")
    find_unused_parameters: Flag = platform(False, "Let DDP train a model that skips parameters in a step.")
    log_every_steps: Count = platform(10, "Steps between lines of metrics.jsonl.")
    checkpoint_every_steps: Count | None = platform(None, "Save this often, as well as after each epoch.")
    checkpoint_every_minutes: Positive | None = platform(5.0, "Save when the latest checkpoint is this old.")
    checkpoint_weights: Literal["all", "trainable"] = platform(
        "all", "trainable leaves out frozen weights, which then come from the model as it is built."
    )
    keep_checkpoints: Count = platform(3, "How many of the latest checkpoints stay, beside the best.")
    max_skipped_steps: Natural = platform(10, "Steps with a NaN or Inf loss, before the run stops.")

    @field_validator("rendezvous", mode="before")
    @classmethod
    def _host_and_port(cls, place: Any, info: ValidationInfo) -> Any:
        hint = "Write HOST:PORT, with one machine's name or address and a free port: node1:29400, say."
        if place is None:
            if (nodes := info.data.get("nodes", 1)) > 1:
                raise ValueError(f"is not set, so the {nodes} machines of run.nodes can't meet. {hint}")
            return None
        match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[\da-fA-F:.]+\]):(\d{1,5})", str(place))
        if not (match and 0 < int(match[1]) < 2**16):
            raise _invalid(place, hint)
        return place

    @field_validator("timeout_minutes")
    @classmethod
    def _at_most_a_week(cls, minutes: float) -> float:
        # Sockets count their time-outs in 32 bits of milliseconds.
        if minutes > 10080:
            raise ValueError(f"is {minutes:g}, which is over a week. Write 10080 or less.")
        return minutes


class Config(Section):
    """A Crosstrain run."""

    format: Count = platform(FORMAT, "The version of this file's layout.")
    seed: Seed = experiment(0, "Decides the first weights, the validation split, order and augmentation.")
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    task: TaskConfig = Field(default_factory=TaskConfig)
    callbacks: list[CallbackConfig] = experiment([], "Objects that receive the run's events.")
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    run: RunConfig = Field(default_factory=RunConfig)

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"is {version}, but this Crosstrain reads up to {FORMAT}. Upgrade Crosstrain.")
        return version


def json_schema() -> dict[str, Any]:
    """The schema of a config file, for editors."""
    schema = Config.model_json_schema()
    extends = {"type": "string", "description": "Another config, whose settings this file starts from."}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
