"""Decodes a part of a JPEG with libjpeg-turbo 3's own library, if it is installed: simplejpeg can't crop."""

import ctypes
import functools
import sys
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

from framework.host.system import os_name

# In the Python environment, as conda installs it; in the system's search path; and where installers put it.
_PLACES = {
    "linux": ("{}/lib/libturbojpeg.so.0", "libturbojpeg.so.0", "/opt/libjpeg-turbo/lib64/libturbojpeg.so.0"),
    "macos": ("{}/lib/libturbojpeg.0.dylib", "/opt/homebrew/lib/libturbojpeg.0.dylib"),
    "windows": ("{}/Library/bin/turbojpeg.dll",),
}
# TJINIT_DECOMPRESS and TJPF_RGB, in turbojpeg.h.
_DECOMPRESS, _RGB = 1, 0
# Colour is interpolated from the next column, so those at a region's sides differ from the whole image's.
_MARGIN = 4


class _Region(ctypes.Structure):
    _fields_ = ("x", c_int), ("y", c_int), ("w", c_int), ("h", c_int)


class _Scale(ctypes.Structure):
    _fields_ = ("num", c_int), ("denom", c_int)


@functools.cache
def library() -> ctypes.PyDLL | None:
    """None if version 3 is not found."""
    for place in _PLACES[os_name()]:
        with suppress(OSError, AttributeError):
            return _declared(place.format(sys.prefix))
    return None


def _declared(path: str) -> ctypes.PyDLL:
    # Only decoding releases the GIL: the other calls take less time than getting it back would.
    found = ctypes.PyDLL(path)
    vars(found)["tj3Decompress8"] = ctypes.CDLL(path).tj3Decompress8
    found.tj3Init.restype = c_void_p
    found.tj3DecompressHeader.argtypes = c_void_p, c_char_p, c_size_t
    found.tj3SetScalingFactor.argtypes = c_void_p, _Scale
    found.tj3SetCroppingRegion.argtypes = c_void_p, _Region
    found.tj3Decompress8.argtypes = c_void_p, c_char_p, c_size_t, c_void_p, c_int, c_int
    found.tj3Destroy.argtypes = (c_void_p,)
    return found


def decode_region(
    content: bytes, divisor: int, width: int, block: int, rows: range, columns: range
) -> NDArray[np.uint8] | None:
    """These rows and columns of the image at 1 / `divisor` of its size, where it has `width` columns.

    Decoding starts at a multiple of `block` columns, and later rows are not read. Returns None without the
    library, and after any error or warning.
    """
    if not (turbo := library()):
        return None
    left, right = max(0, columns.start - _MARGIN) // block * block, min(width, columns.stop + _MARGIN)
    pixels = np.empty((len(rows), right - left, 3), np.uint8)
    if not (handle := turbo.tj3Init(_DECOMPRESS)):
        return None
    try:
        has_failed = (
            turbo.tj3DecompressHeader(handle, content, len(content))
            or turbo.tj3SetScalingFactor(handle, _Scale(1, divisor))
            or turbo.tj3SetCroppingRegion(handle, _Region(left, rows.start, right - left, len(rows)))
            or turbo.tj3Decompress8(handle, content, len(content), pixels.ctypes.data, 0, _RGB)
        )
    finally:
        turbo.tj3Destroy(handle)
    return None if has_failed else pixels[:, columns.start - left : columns.stop - left]
