"""Random shifts, flips and blanks of a whole batch on any device, decided by bits that the caller gives.

The host works out a few numbers for each image, and reads nothing back, so it never waits for a GPU.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from framework.config.data_schema import Augment
from framework.data.listing import Indices

# Beyond this, a call for each image costs less than a pass over all of them.
MOST_PIXELS_MASKED = 64 * 64


def sent(array: NDArray[Any], device: torch.device) -> Tensor:
    """To `device`, if it is a GPU. A copy from memory that is not pinned would wait for the GPU's work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def below(bits: NDArray[np.uint64], first: int, count: int) -> Indices:
    """Numbers under `count`, from the 24 bits that start at bit `first`."""
    return ((bits >> np.uint64(first)) & np.uint64(0xFFFFFF)).astype(np.int64) % count


def augment(images: Tensor, bits: NDArray[np.uint64], settings: Augment) -> Tensor:
    """Bit 0 of a uint8 image's `bits` flips it; the next 2 x 24 bits place the crop."""
    if not (settings.shift or settings.flip):
        return images
    # Padding before the flip is the same, as it is symmetric.
    images, places = padded(images, settings), np.arange(len(images))
    if settings.flip:
        chosen = np.flatnonzero(bits & np.uint64(1))
        places[chosen] = len(images) + np.arange(len(chosen))
        images = _flip(images, chosen)
    return cropped(images, places, bits, settings.shift or 0)


def padded(images: Tensor, settings: Augment) -> Tensor:
    mode = "constant" if settings.padding == "zeros" else "reflect"
    return F.pad(images, [settings.shift] * 4, mode) if settings.shift else images


def _flip(images: Tensor, chosen: NDArray[np.intp]) -> Tensor:
    """The mirrored ones go at the end: writing into chosen rows is several times slower."""
    return torch.cat([images, images.index_select(0, sent(chosen, images.device)).flip(-1)])


def cropped(images: Tensor, places: Indices, bits: NDArray[np.uint64], shift: int) -> Tensor:
    """Of the padded images at `places`, in one gather: from a view in which a crop starts at every byte."""
    if not shift:
        return images.index_select(0, sent(places, images.device))
    _, channels, rows, columns = images.shape
    size, count = channels * rows * columns, 2 * shift + 1
    starts = places * size + below(bits, 1, count) * columns + below(bits, 25, count)
    last = images.numel() - size + 2 * shift * (columns + 1)
    shape = last + 1, channels, rows - 2 * shift, columns - 2 * shift
    crops = images.contiguous().as_strided(shape, (1, rows * columns, columns, 1))
    return crops.index_select(0, sent(starts, images.device))


def blank(images: Tensor, boxes: Indices) -> None:
    """Sets a rectangle of each image to 0. A row of `boxes` has its left, top, right and bottom."""
    height, width = images.shape[2:]
    if height * width > MOST_PIXELS_MASKED:
        for image, (left, top, right, bottom) in zip(images, boxes.tolist(), strict=True):
            if left < right:
                image[:, top:bottom, left:right].zero_()
        return
    across, down = (
        sent((boxes[:, axis, None] <= line) & (line < boxes[:, axis + 2, None]), images.device)
        for axis, line in enumerate([np.arange(width), np.arange(height)])
    )
    images.masked_fill_(down[:, None, :, None] & across[:, None, None, :], 0)
