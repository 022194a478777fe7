"""Turns samples into pictures, for TensorBoard and the HTML report."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_MAX_SIDE = 192
# For a task's own pictures, which may hold thin lines and writing.
_MAX_VISUALIZED_SIDE = 384
# A picture with a longer side, in pixels, is stored as a JPEG.
_MAX_PNG_SIDE = 64
# A contact sheet's layout.
_TILE_SIDE, _LINE_HEIGHT, _GAP, _COLUMNS, _CAPTION_LENGTH = 96, 13, 6, 6, 16


def to_thumbnails(samples: Sequence[Tensor], preprocessing: Mapping[str, Any] | None) -> list[Image.Image]:
    """Turn CHW tensors into thumbnails. Undo `preprocessing`, or else stretch them from black to white."""
    arrays = [one.numpy() for one in samples]
    if preprocessing:
        mean, std = (np.array(preprocessing[name], np.float32)[:, None, None] for name in ("mean", "std"))
        arrays = [(one * std[: len(one)] + mean[: len(one)]) / preprocessing["white"] for one in arrays]
    elif arrays:
        finite = np.concatenate([one[np.isfinite(one)] for one in arrays])
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
        arrays = [(one.astype(np.float64) - low) / (high - low or 1) for one in arrays]
    pictures = []
    for planes in arrays:
        pixels = (np.nan_to_num(planes).clip(0, 1) * 255).round().astype(np.uint8)
        pictures.append(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)))
        pictures[-1].thumbnail((_MAX_SIDE, _MAX_SIDE))
    return pictures


def to_picture(image: Any) -> Image.Image:
    """Turn a PIL image, or a tensor or array that a task has drawn, into a thumbnail."""
    if isinstance(image, Tensor | np.ndarray):
        values = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or not {values.shape[0], values.shape[2]} & {1, 3, 4}:
            raise ValueError(f"An image has the shape {list(image.shape)}. Give channels x height x width.")
        planes = (values if len(values) in (1, 3, 4) else values.permute(2, 0, 1))[:3].float().nan_to_num()
        low, high = (0.0, 255.0) if values.dtype == torch.uint8 else map(float, planes.aminmax())
        low, high = (0.0, 1.0) if 0 <= low <= high <= 1 else (low, high)
        pixels = ((planes - low) / (high - low or 1) * 255).round().byte()
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    if not isinstance(image, Image.Image):
        hint = "Give a PIL image, an image tensor, a text, or an (image, caption) pair."
        raise TypeError(f"A value of type {type(image).__name__} can't be shown. {hint}")
    (picture := image.convert("RGB")).thumbnail((_MAX_VISUALIZED_SIDE, _MAX_VISUALIZED_SIDE))
    return picture


def as_uri(picture: Image.Image) -> str:
    """Encode a picture as a data: URI, to embed it in HTML."""
    kind = "png" if max(picture.size) <= _MAX_PNG_SIDE else "jpeg"
    picture.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def contact_sheet(
    pictures: Sequence[Image.Image], captions: Sequence[Sequence[str]], is_large: bool = False
) -> Image.Image:
    """Lay the pictures out in one grid image, each above the lines of its caption."""
    tile, length = (1 + is_large) * _TILE_SIDE, (1 + is_large) * _CAPTION_LENGTH
    cell_width, cell_height = tile + _GAP, tile + _GAP + _LINE_HEIGHT * len(captions[0])
    size = cell_width * min(_COLUMNS, len(pictures)), cell_height * -(-len(pictures) // _COLUMNS)
    sheet = Image.new(pictures[0].mode, size, "white")
    # The bitmap font, in Pillow 10.4 and later, is several times faster.
    font = getattr(ImageFont, "load_default_imagefont", ImageFont.load_default)()
    for number, (picture, lines) in enumerate(zip(pictures, captions, strict=True)):
        left, top = number % _COLUMNS * cell_width, number // _COLUMNS * cell_height
        scale = tile / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
        sheet.paste(picture.resize((width, height), resampling), (left, top))
        for row, line in enumerate(lines):
            # The font has little beyond ASCII.
            text = "".join(one if " " <= one <= "~" else "?" for one in line[:length])
            ImageDraw.Draw(sheet).text((left, top + tile + row * _LINE_HEIGHT), text, "black", font)
    return sheet
