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
    """A copy from memory that is not pinned would wait for all the GPU's work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def below(bits: NDArray[np.uint64], first: int, count: int) -> Indices:
    """Numbers under `count`, from the 24 bits that start at bit `first`."""
    return ((bits >> np.uint64(first)) & np.uint64(0xFFFFFF)).astype(np.int64) % count


def augment(images: Tensor, bits: NDArray[np.uint64], settings: Augment) -> Tensor:
    """Bit 0 of a uint8 image's `bits` flips it; the next 2 x 24 bits place the crop."""
    shift, device = settings.shift or 0, images.device
    if not (shift or settings.flip):
        return images
    count, channels, height, width = images.shape
    reflects = shift and settings.padding == "reflect"
    # Padding before the flip is the same, as it is symmetric.
    padded = F.pad(images, [shift] * 4, "reflect") if reflects else images
    pieces, places = [padded], np.arange(count)
    if settings.flip:
        chosen = np.flatnonzero(bits & np.uint64(1))
        pieces.append(_flip(padded, chosen))
        places[chosen] = count + np.arange(len(chosen))
    if not shift:
        return torch.cat(pieces).index_select(0, sent(places, device))
    top, left = (below(bits, first, 2 * shift + 1) for first in (1, 25))
    rows, columns = padded.shape[2:]
    flat = [piece.reshape(-1) for piece in pieces]
    starts = (places * channels * rows + top) * columns + left
    shape, strides = (channels, height, width), (rows * columns, columns, 1)
    if reflects:
        return _windows(torch.cat(flat), starts, shape, strides)
    # Unpadded, a window is one run of bytes. What it takes from the next row or image is then masked.
    margin = flat[0][: shift * width + shift]
    shifted = _windows(torch.cat([margin, *flat, margin]), starts, shape, strides)
    seen, across = F.pad(images.new_full((height, width), 255), [shift] * 4), width + 2 * shift
    return shifted.bitwise_and_(_windows(seen, top * across + left, (1, height, width), (0, across, 1)))


def _flip(images: Tensor, chosen: NDArray[np.intp]) -> Tensor:
    return images.index_select(0, sent(chosen, images.device)).flip(-1)


def _windows(values: Tensor, starts: Indices, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """One gather, from a view in which a window starts at every byte."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    view = values.as_strided((values.numel() - reach, *shape), (1, *strides))
    return view.index_select(0, sent(starts, values.device))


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
