"""A small convolutional net that learns in a few epochs.

It follows the method of Keller Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"
(arXiv:2404.00498): patch whitening, identity initialisation and frozen BatchNorm scales.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.model_schema import ConvNetArgs

PATCH = 2
# Keeps the directions in which the images hardly vary from being amplified into noise.
VARIANCE_FLOOR = 5e-4
# Beyond this side, padding by hand costs more than a row and a column do.
LARGEST_TRIMMED = 15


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
