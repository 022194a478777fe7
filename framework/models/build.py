"""Builds the model that the config names, and the built-in MLP and ConvNet.

It follows the method of Keller Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"
(arXiv:2404.00498): patch whitening, identity initialisation and frozen BatchNorm scales.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.imports import instantiate
from framework.config.schema import TIMM, ConvNetArgs, MlpArgs, ModelConfig
from framework.data.dataset import Examples
from framework.host.errors import SettingError
from framework.host.files import local_path
from framework.models.pretrained import require_backbone, timm_model
from framework.models.weights import add_target_scale, load_stored, read_weights, tell_left_out

WHITENING_IMAGES = 512

PATCH = 2
# Keeps the directions in which the images hardly vary from being amplified into noise.
VARIANCE_FLOOR = 5e-4
# Beyond this side, padding by hand costs more than a row and a column do.
LARGEST_TRIMMED = 15


class Shapes(Protocol):
    """All that a model which is not fresh needs of `Examples`."""

    def inputs(self, most: int, /) -> Tensor: ...

    def classes(self) -> int: ...


def build_model(
    settings: ModelConfig, examples: Shapes, task: str = "classification", fresh: bool = True
) -> nn.Module:
    """Unless it is `fresh`, a checkpoint will overwrite every weight, so none is read or fitted."""
    if ":" in settings.name:
        model = instantiate("model", settings.name, settings.args)
        if not isinstance(model, nn.Module):
            raise SettingError("model.name", f"returned a {type(model).__name__}. Return a torch.nn.Module.")
        return _with_weights(model, settings, fresh)
    if settings.name not in ModelConfig.built_in_args and not settings.name.startswith(TIMM):
        # On use: importing torchvision takes as long as importing torch.
        from framework.models.pretrained import known_name

        known_name(settings)
    sample = examples.inputs(1) if settings.name == "mlp" else _images(settings.name, examples.inputs(1))
    outputs = settings.args.get("num_classes") or examples.classes()
    model = _built_in(settings, examples, sample, outputs, fresh)
    if task == "regression":
        targets = examples.targets() if fresh and isinstance(examples, Examples) else None
        add_target_scale(model, outputs, targets)
    return model


def _built_in(
    settings: ModelConfig, examples: Shapes, sample: Tensor, outputs: int, fresh: bool
) -> nn.Module:
    if settings.name == "mlp":
        hidden = MlpArgs.model_validate(settings.args).hidden
        return _with_weights(mlp(sample.numel(), outputs, hidden), settings, fresh)
    if settings.name == "convnet":
        model = _convnet(ConvNetArgs.model_validate(settings.args), outputs, sample)
        if fresh:
            # As many pixels as that number of CIFAR images has.
            pixels = max(sample[0, 0].numel(), 1024)
            model.fit_whitening(examples.inputs(max(16, WHITENING_IMAGES * 1024 // pixels)))
        return _with_weights(model, settings, fresh)
    if settings.name.startswith(TIMM):
        return timm_model(settings, outputs, sample, fresh)
    from framework.models.pretrained import torchvision_model

    return torchvision_model(settings, outputs, sample, fresh)


def _with_weights(model: nn.Module, settings: ModelConfig, fresh: bool) -> nn.Module:
    if settings.weights and fresh:
        left_out = load_stored(model, read_weights(local_path(settings.weights)))
        require_backbone(model, settings, left_out)
        tell_left_out(model, left_out)
    return model


class ConvNet(nn.Module):
    def __init__(self, channels: int, num_classes: int, args: ConvNetArgs) -> None:
        super().__init__()
        whitened, widths = 2 * (args.directions or channels * PATCH * PATCH), args.widths
        self.whiten = nn.Conv2d(channels, whitened, PATCH, bias=False).requires_grad_(False)
        sizes = zip([whitened, *widths], widths, args.depths or [2] * len(widths), strict=False)
        self.blocks = nn.Sequential(*(_block(*size) for size in sizes))
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        self.logit_scale = args.logit_scale or widths[-1] ** -0.5 * 4

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer so that it decorrelates the patches of `images`."""
        patches = F.unfold(images.double(), PATCH).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        # An eigenvector's sign is arbitrary, and differs between LAPACK builds.
        directions = directions * (torch.arange(1.0, len(directions) + 1).double().sqrt() @ directions).sign()
        filters = (directions / (variances + VARIANCE_FLOOR).sqrt()).T
        # The variances rise.
        filters = filters[-self.whiten.out_channels // 2 :]
        # Each filter comes with its negative, so that the activation loses nothing.
        self.whiten.weight.copy_(torch.cat([filters, -filters]).view_as(self.whiten.weight))

    def forward(self, images: Tensor) -> Tensor:
        whitened = F.gelu(self.whiten(images.contiguous(memory_format=torch.channels_last)))
        # A one-channel batch is ambiguous in its layout, so the convolution may not have kept it.
        features = self.blocks(whitened.contiguous(memory_format=torch.channels_last))
        logits: Tensor = self.head(_highest(features)) * self.logit_scale
        return logits


def _convnet(args: ConvNetArgs, outputs: int, images: Tensor) -> ConvNet:
    _, channels, height, width = images.shape
    # Each pool halves what the whitening layer leaves.
    room = (min(height, width) - PATCH + 1).bit_length() - 1
    if len(args.widths) > room:
        problem = (
            f"has {len(args.widths)} blocks, but images of {height} x {width} pixels allow {max(room, 0)}"
        )
        raise SettingError("model.args.widths", f"{problem}. Give fewer widths.")
    if (args.directions or 0) > (most := channels * PATCH * PATCH):
        problem = f"is {args.directions}, but a patch of {channels} channel(s) has {most}"
        raise SettingError("model.args.directions", f"{problem}. Lower it, or set it to null.")
    return ConvNet(channels, outputs, args)


def _images(name: str, inputs: Tensor) -> Tensor:
    if inputs.ndim != 4:
        problem = (
            f"needs images as channels x height x width, but a sample's shape is {list(inputs.shape[1:])}"
        )
        raise SettingError("model.name", f"is {name}, which {problem}. Use mlp, or a model of your own.")
    if inputs.shape[3] <= 4 < inputs.shape[1]:
        problem = f"gives images of shape {list(inputs.shape[1:])}, with the channels last"
        raise SettingError("data.source", f"{problem}. Put them first, with .permute(2, 0, 1).")
    return inputs


def mlp(inputs: int, num_classes: int, hidden: Sequence[int]) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], num_classes))


def _highest(features: Tensor) -> Tensor:
    """Of each channel."""
    if features.requires_grad and torch.compiler.is_compiling():
        # amax's gradient looks for the value again, and is NaN where compiled code has rounded only one.
        return features.flatten(2).max(2).values
    return features.amax((2, 3))


class BeforePool(nn.Conv2d):
    """Leaves out the odd last row and column that the pool would drop: a quarter of the work, at 7 x 7."""

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[2:]
        if not (height % 2 and width % 2) or min(height, width) > LARGEST_TRIMMED:
            return super().forward(input)
        return F.conv2d(F.pad(input, (1, 0, 1, 0)), self.weight)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        changes = input
        for layer in self:
            changes = layer(changes)
        return input + changes


def _block(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    first = [_convolution(inputs, outputs, BeforePool), nn.MaxPool2d(2), _norm(outputs), nn.GELU()]
    later: list[nn.Module] = []
    for _ in range(depth - 1):
        later += [_convolution(outputs, outputs), _norm(outputs), nn.GELU()]
    if depth > 2:
        later = [Residual(*later[:-1]), later[-1]]
    return nn.Sequential(*first, *later)


def _convolution(inputs: int, outputs: int, kind: type[nn.Conv2d] = nn.Conv2d) -> nn.Conv2d:
    layer = kind(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm(channels: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
