"""Builds the model that the config names, and defines the built-in MLP and ConvNet.

The ConvNet follows the method of Keller Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"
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
from framework.models.pretrained import timm_model, torchvision_model, torchvision_name
from framework.models.weights import add_target_scale, load_weights, read_weights

# The whitening layer works on patches of this size, and is fitted to this many images of CIFAR's size.
_PATCH_SIZE, _WHITENING_IMAGES = 2, 512
# Keeps the directions in which the images hardly vary from being amplified into noise.
_VARIANCE_FLOOR = 5e-4
# On a larger feature map, explicit padding costs more than the row and column that it saves.
_MAX_TRIMMED_SIDE = 15


class Shapes(Protocol):
    """What `build_model` needs to know of the data, if a checkpoint will fill in the weights."""

    def inputs(self, count: int, /) -> Tensor: ...

    def classes(self) -> int: ...


def build_model(
    settings: ModelConfig, examples: Shapes, task: str = "classification", fresh: bool = True
) -> nn.Module:
    """Build the model for this data. Unless `fresh`, a checkpoint follows, so no weight is read or fitted."""
    kind = resolve_model_name(settings)
    if kind == "callable":
        model = instantiate("model", settings.name, settings.args)
        if not isinstance(model, nn.Module):
            raise SettingError("model.name", f"returned a {type(model).__name__}. Return a torch.nn.Module.")
        return with_initial_weights(model, settings, fresh)

    sample = examples.inputs(1)
    if kind != "mlp":
        _require_images(settings.name, sample)
    outputs = settings.args.get("num_classes") or examples.classes()
    if kind == "mlp":
        hidden = MlpArgs.model_validate(settings.args).hidden
        model = with_initial_weights(mlp(sample.numel(), outputs, hidden), settings, fresh)
    elif kind == "convnet":
        model = _convnet(ConvNetArgs.model_validate(settings.args), outputs, sample)
        if fresh:
            # Of larger images it takes fewer, for about the same number of pixels.
            pixels = max(sample[0, 0].numel(), 32 * 32)
            model.fit_whitening(examples.inputs(max(16, _WHITENING_IMAGES * 32 * 32 // pixels)))
        model = with_initial_weights(model, settings, fresh)
    elif kind == "timm":
        model = timm_model(settings, outputs, sample, fresh)
    else:
        model = torchvision_model(settings, outputs, sample, fresh)
    if task == "regression":
        targets = examples.targets() if fresh and isinstance(examples, Examples) else None
        add_target_scale(model, outputs, targets)
    return model


def resolve_model_name(settings: ModelConfig) -> str:
    """Return "callable", a built-in model's name, "timm" or "torchvision". Raise for an unknown name."""
    if settings.is_callable:
        return "callable"
    if settings.name in ModelConfig.built_in_args:
        return settings.name
    if settings.name.startswith(TIMM):
        return "timm"
    torchvision_name(settings)
    return "torchvision"


def with_initial_weights(model: nn.Module, settings: ModelConfig, fresh: bool) -> nn.Module:
    if settings.weights and fresh:
        load_weights(model, settings, read_weights(local_path(settings.weights)))
    return model


def _require_images(name: str, inputs: Tensor) -> None:
    shape = list(inputs.shape[1:])
    if inputs.ndim != 4:
        problem = f"needs images as channels x height x width, but a sample's shape is {shape}"
        raise SettingError("model.name", f"is {name}, which {problem}. Use mlp, or a model of your own.")
    if inputs.shape[3] <= 4 < inputs.shape[1]:
        problem = f"gives images of shape {shape}, with the channels last"
        raise SettingError("data.source", f"{problem}. Put them first, with .permute(2, 0, 1).")


def mlp(inputs: int, num_classes: int, hidden: Sequence[int]) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], num_classes))


class ConvNet(nn.Module):
    """A frozen whitening layer, a block of convolutions for each width, and a linear head."""

    def __init__(self, channels: int, num_classes: int, args: ConvNetArgs) -> None:
        super().__init__()
        whitened, widths = 2 * (args.directions or channels * _PATCH_SIZE * _PATCH_SIZE), args.widths
        self.whiten = nn.Conv2d(channels, whitened, _PATCH_SIZE, bias=False).requires_grad_(False)
        sizes = zip([whitened, *widths], widths, args.depths or [2] * len(widths), strict=False)
        self.blocks = nn.Sequential(*(_block(*size) for size in sizes))
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        self.logit_scale = args.logit_scale or widths[-1] ** -0.5 * 4

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer so that it decorrelates the patches of `images`."""
        patches = F.unfold(images.double(), _PATCH_SIZE).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        # An eigenvector's sign is arbitrary, and differs between LAPACK builds.
        directions = directions * (torch.arange(1.0, len(directions) + 1).double().sqrt() @ directions).sign()
        filters = (directions / (variances + _VARIANCE_FLOOR).sqrt()).T
        # eigh sorts by rising variance, so these are the strongest directions.
        filters = filters[-self.whiten.out_channels // 2 :]
        # Each filter comes with its negative, so that the activation loses nothing.
        self.whiten.weight.copy_(torch.cat([filters, -filters]).view_as(self.whiten.weight))

    def forward(self, images: Tensor) -> Tensor:
        whitened = F.gelu(self.whiten(images.contiguous(memory_format=torch.channels_last)))
        # With one input channel the memory format is ambiguous, so the convolution may not have kept it.
        features = self.blocks(whitened.contiguous(memory_format=torch.channels_last))
        logits: Tensor = self.head(_global_max_pool(features)) * self.logit_scale
        return logits


class BeforePool(nn.Conv2d):
    """A convolution that skips the odd last row and column, which the pool drops: 25% less work at 7 x 7."""

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[2:]
        if not (height % 2 and width % 2) or min(height, width) > _MAX_TRIMMED_SIDE:
            return super().forward(input)
        return F.conv2d(F.pad(input, (1, 0, 1, 0)), self.weight)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        residual = input
        for layer in self:
            residual = layer(residual)
        return input + residual


def _convnet(args: ConvNetArgs, outputs: int, images: Tensor) -> ConvNet:
    _, channels, height, width = images.shape
    # Each pool halves what the whitening layer leaves.
    max_blocks = (min(height, width) - _PATCH_SIZE + 1).bit_length() - 1
    if len(args.widths) > max_blocks:
        size = f"{height} x {width} pixels"
        problem = f"has {len(args.widths)} blocks, but images of {size} allow {max(max_blocks, 0)}"
        raise SettingError("model.args.widths", f"{problem}. Give fewer widths.")
    if (args.directions or 0) > (limit := channels * _PATCH_SIZE * _PATCH_SIZE):
        problem = f"is {args.directions}, but a patch of {channels} channel(s) has {limit}"
        raise SettingError("model.args.directions", f"{problem}. Lower it, or set it to null.")
    return ConvNet(channels, outputs, args)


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


def _global_max_pool(features: Tensor) -> Tensor:
    if features.requires_grad and torch.compiler.is_compiling():
        # amax's backward compares the input with the maximum: NaN if compiled code rounded only one of them.
        return features.flatten(2).max(2).values
    return features.amax((2, 3))
