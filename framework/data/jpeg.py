"""Decodes no more of a JPEG than a crop needs. Whatever is unusual or damaged is left to `decoding`."""

import io
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from framework.data.decoding import MAX_PIXELS

# Height x width x RGB.
Rgb = NDArray[np.uint8]
# From an upright image's width and height to the left, top, right and bottom of a part of it.
Chooser = Callable[[int, int], tuple[int, int, int, int]]
START = b"\xff\xd8\xff"
# The other eighths that libjpeg offers are slower than the full size.
DIVISORS = 8, 4, 2
# Making sure that the rest of a file is sound costs as much as decoding a twentieth of it.
MOST_OF_THE_ROWS = 0.94
_BASELINE, _METADATA, _SCAN = 0xC0, 0xE1, 0xDA
# What ends a scan's data: any marker but a restart. A data byte of 0xFF has a zero after it.
_MARKER, _END = re.compile(rb"\xff[^\0\xd0-\xd7]"), b"\xff\xd9"
# By EXIF orientation: whether rows become columns, and then the steps down and across.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class _Segment(NamedTuple):
    start: int
    end: int


def jpeg_part(content: bytes, choose: Chooser, least: tuple[int, int], is_sound: bool = False) -> Rgb | None:
    """The part, at a scale that leaves it at least `least` high and wide, if it was.

    Unless the file is known to be sound, all of its rows are decoded, since damage may be in any.
    """
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        segments = _segments(content)
        turn = _UPRIGHT.get(_orientation(content)) if _METADATA in segments else None
    except MemoryError:
        raise
    except Exception:  # Pillow's readers raise errors of many kinds
        return None
    if colours not in ("YCbCr", "Gray") or width * height > MAX_PIXELS:
        return None
    swaps, down, across = turn or (False, 1, 1)
    left, top, right, bottom = choose(height, width) if swaps else choose(width, height)
    divisor = next((d for d in DIVISORS if bottom - top >= d * least[0] and right - left >= d * least[1]), 1)
    # Colour is interpolated from the row below.
    rows = bottom + 3 * divisor
    shorter = (
        _cut_off(content, segments, rows)
        if is_sound and not turn and rows < MOST_OF_THE_ROWS * height
        else None
    )
    try:
        pixels: Rgb = simplejpeg.decode_jpeg(
            shorter or content,
            min_height=-(-(rows if shorter else height) // divisor),
            min_width=-(-width // divisor),
            # libjpeg warns of the rows that it did not expect.
            strict=not shorter,
        )
    except ValueError:
        return None
    pixels = (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]
    left, top, right, bottom = ((side + divisor // 2) // divisor for side in (left, top, right, bottom))
    part = pixels[top:bottom, left:right]
    return part if part.size else None


def _segments(content: bytes) -> dict[int, _Segment]:
    """By marker, up to the first scan's data."""
    found, start = dict[int, _Segment](), 2
    while _SCAN not in found:
        lead, marker = content[start : start + 2]
        if lead != 0xFF or marker == 0xFF:
            raise ValueError("no segment starts here")
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        found[marker], start = _Segment(start, end), end
    return found


def _orientation(content: bytes) -> int:
    return int(JpegImageFile(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation, 1))


def _cut_off(content: bytes, segments: dict[int, _Segment], rows: int) -> bytearray | None:
    """With a header that tells of only `rows`. None unless the file is one whole scan.

    Once it is told to pass over warnings, simplejpeg passes over any error that follows one.
    """
    scan = segments[_SCAN]
    if _BASELINE not in segments or content[scan.end - 3 : scan.end] != b"\0\x3f\0":
        return None
    if not (marker := _MARKER.search(content, scan.end)) or marker[0] != _END:
        return None
    shorter, at = bytearray(content), segments[_BASELINE].start + 5
    shorter[at : at + 2] = rows.to_bytes(2)
    return shorter
