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


class ConvNet(nn.Module):
    def __init__(self, channels: int, num_classes: int, args: ConvNetArgs) -> None:
        super().__init__()
        whitened, widths = 2 * channels * PATCH * PATCH, args.widths
        self.whiten = nn.Conv2d(channels, whitened, PATCH, args.stride, bias=False).requires_grad_(False)
        sizes = zip([whitened, *widths], widths, args.depths or [2] * len(widths), strict=False)
        blocks = [_block(*size, pools=args.pool == "inside") for size in sizes]
        if args.pool == "between":
            for block in blocks[:-1]:
                block.append(nn.MaxPool2d(2))
        self.blocks = nn.Sequential(*blocks)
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


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        changes = input
        for layer in self:
            changes = layer(changes)
        return input + changes


def _block(inputs: int, outputs: int, depth: int, pools: bool) -> nn.Sequential:
    first = [_convolution(inputs, outputs), *[nn.MaxPool2d(2)] * pools, _norm(outputs), nn.GELU()]
    later: list[nn.Module] = []
    for _ in range(depth - 1):
        later += [_convolution(outputs, outputs), _norm(outputs), nn.GELU()]
    if depth > 2:
        later = [Residual(*later[:-1]), later[-1]]
    return nn.Sequential(*first, *later)


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm(channels: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
