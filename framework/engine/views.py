"""Test-time augmentation: a model's mean answer over several views of each image.

The views and their weights are Keller Jordan's (arXiv:2404.00498).
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.host.errors import SettingError


def over_views(model: nn.Module, images: Tensor, plain: Tensor, tta: str) -> Tensor:
    """The weighted mean of the logits. `plain` holds those of the images as they are."""
    total, weights = plain.float(), 1.0
    for view, weight in _other_views(images, shifts=tta == "mirror_shift"):
        # In the images' own layout, since a model may call `view` on them.
        total = total.add(model(torch.empty_like(images).copy_(view)), alpha=weight)
        weights += weight
    return total / weights


def _other_views(images: Tensor, shifts: bool) -> Iterator[tuple[Tensor, float]]:
    yield images.flip(3), 1.0
    if shifts:
        padded = F.pad(images, (1, 1, 1, 1), "reflect")
        for shifted in padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]:
            yield shifted, 0.5
            yield shifted.flip(3), 0.5


def check_images(inputs: Any) -> None:
    if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and min(inputs.shape[2:]) > 1):
        found = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else f"in a {type(inputs).__name__}"
        problem = f"needs images as channels x height x width, but a sample is {found}"
        raise SettingError("task.args.tta", f"{problem}. Set it to null.")
