"""The `model` and `task` sections."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from framework.config.components import (
    Component,
    TorchName,
    built_in_or_callable,
)
from framework.config.section import Section, experiment
from framework.config.values import Count, Flag, Folder, Fraction, Positive, shown

TIMM = "timm/"
# What torchvision and timm call the arguments that model.pretrained stands for.
PRETRAINED_ARGS = ("weights", "pretrained")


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
            raise ValueError(f"can't be {shown(depths)}. Give one for each of the {blocks} widths, or null.")
        return depths


class ClassificationArgs(Section):
    label_smoothing: Fraction = experiment(0.0, "The share of each target spread over all classes.")
    tta: Literal["mirror", "mirror_shift"] | None = experiment(
        None, "Also score the test set by the mean answer over these views of each image."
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


class Model(Component):
    built_in_args: ClassVar = {"mlp": MlpArgs, "convnet": ConvNetArgs}
    tied_to_name = ("args", "head")

    name: TorchName = experiment(
        "resnet18", "mlp, convnet, a torchvision classifier, timm/NAME, or a callable."
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for the model.")
    pretrained: bool | str | None = experiment(
        None, "Start from published weights: true, false, or torchvision's name for them. By default, timm's."
    )
    weights: Folder | None = experiment(None, "A file of weights to start from, in place of any download.")
    partial_weights: Flag = experiment(
        False, "Load what fits of that file, even if more than the head is missing."
    )
    freeze_backbone: Flag = experiment(False, "Train the head alone, and keep BatchNorm's statistics.")
    freeze_batch_norm: Flag = experiment(False, "Keep BatchNorm's statistics, while all weights train.")
    backbone_lr_factor: Positive = experiment(1.0, "The backbone's learning rate, as a share of the head's.")
    head: str | list[str] | None = experiment(
        None, "The layers that are not backbone, by name; by default, the output layer."
    )

    @field_validator("args")
    @classmethod
    def _no_weights_in_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name in PRETRAINED_ARGS:
            if args.get(name) and ":" not in info.data.get("name", ":"):
                value = args[name] if name == "weights" else True
                raise ValueError(f"has {name}. Remove it, and set model.pretrained to {shown(value)}.")
        return args

    @field_validator("pretrained", mode="before")
    @classmethod
    def _has_published_weights(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.data.get("name", "")
        is_word = isinstance(value, str) and value.lower() in ("", "yes", "no", "on", "off", "none")
        if is_word or not isinstance(value, bool | str | None):
            raise ValueError(f"can't be {shown(value)}. Write true, false, or a name such as IMAGENET1K_V2.")
        if value and ":" in name:
            cure = "Remove it, and load them in your callable, or name a file in model.weights."
            raise ValueError(f"works for the models of torchvision and timm only. {cure}")
        if value and name in cls.built_in_args:
            cure = "Set it to false, or take a model such as resnet18."
            raise ValueError(f"is {shown(value)}, but {name} has no published weights. {cure}")
        if isinstance(value, str) and name.startswith(TIMM):
            cure = f"Write true, and put the tag in model.name: {name.partition('.')[0]}.{value}."
            raise ValueError(f"can't be {shown(value)} for a model of timm. {cure}")
        return value

    @field_validator("head", mode="before")
    @classmethod
    def _names_of_layers(cls, head: Any) -> Any:
        names = head if isinstance(head, list) and head else [head]
        if head is not None and not all(type(name) in (str, int) and name != "" for name in names):
            raise ValueError(f"can't be {shown(head)}. Give a layer's name, such as fc, or a list of them.")
        # The layers of a Sequential are named by numbers.
        return list(map(str, names)) if isinstance(head, list) else head if head is None else str(head)

    @property
    def is_pretrained(self) -> bool:
        """Whether it is built and fed as published weights need, be they downloaded or in `weights`."""
        return self.name.startswith(TIMM) if self.pretrained is None else bool(self.pretrained)


class Task(Component):
    built_in_args: ClassVar = {
        "classification": ClassificationArgs,
        "multilabel": MultilabelArgs,
        "regression": RegressionArgs,
    }

    name: Annotated[str, built_in_or_callable(*built_in_args)] = experiment(
        "classification",
        "classification, multilabel, regression, or a callable that gives an object with loss(model, batch).",
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for the task.")
