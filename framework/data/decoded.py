"""`data.cache: decoded`: a split's images, decoded and reduced once, in a file that every process maps.

The file holds the pixels of each image, then a table with a row for each, and then a trailer.
"""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from framework.data.image_files import ImageFiles
from framework.data.jpeg import Chooser, Rgb
from framework.data.preprocessing import Preprocessing
from framework.host.files import patiently

FORMAT = 2
# Of an image that crops are taken from: 256 pixels for an input of 224. Runs depend on it.
ROOM = 8 / 7
# In the table: the pixels' start, checksum, height and width, and the file's height and width. 0 if not held.
COLUMNS = 6
# The format, the bytes of all pixels, and the table's checksum.
_TRAILER = struct.Struct("<3Q")


class Reduced(NamedTuple):
    pixels: Rgb
    # Before it was reduced.
    height: int
    width: int


@dataclass(frozen=True)
class Reduction:
    """What is done to each image, once."""

    preprocessing: Preprocessing
    # Whether crops will be taken. If not, all of the resizing is fixed, and the pixels are the input's own.
    for_crops: bool

    def of(self, files: ImageFiles, row: int) -> Reduced:
        if not self.for_crops:
            pixels = self.preprocessing.pixels(files.image(row)).transpose(1, 2, 0)
            return Reduced(pixels, *pixels.shape[:2])
        least_height, least_width = (round(side * ROOM) for side in self.preprocessing.shape[1:])
        sides: list[int] = []

        def whole(width: int, height: int) -> tuple[int, int, int, int]:
            sides[:] = height, width
            return 0, 0, width, height

        pixels = files.part(row, whole, (least_height, least_width))
        height, width = sides
        if (scale := max(least_height / height, least_width / width)) < 1:
            pixels = self.preprocessing.scaled(pixels, round(height * scale), round(width * scale))
        return Reduced(pixels, height, width)


class DecodedImages:
    """An image that the file lacks is made in its turn, with the same pixels, or fails there."""

    def __init__(self, files: ImageFiles, reduction: Reduction, path: Path) -> None:
        self.files, self.reduction, self.path = files, reduction, path
        self._mapped: tuple[NDArray[np.uint8], NDArray[np.int64]] | None = None
        with suppress(OSError, ValueError):
            self._mapped = patiently(lambda: _map(path, len(files)))

    @property
    def is_whole(self) -> bool:
        return self._mapped is not None

    def image(self, row: int) -> Reduced:
        if self._mapped:
            pixels, table = self._mapped
            start, checksum, height, width, *sides = table[row].tolist()
            if height:
                channels = 3 if self.reduction.for_crops else self.reduction.preprocessing.shape[0]
                own = pixels[start : start + height * width * channels]
                if xxh3_64_intdigest(own.data) >> 1 == checksum:
                    return Reduced(own.reshape(height, width, channels), *sides)
                # So that the next run makes it again. Windows refuses, while it is mapped.
                with suppress(OSError):
                    self.path.unlink()
        return self.reduction.of(self.files, row)

    def part(self, row: int, choose: Chooser) -> Rgb:
        """The part that would be chosen without the cache."""
        pixels, height, width = self.image(row)
        left, top, right, bottom = choose(width, height)
        return pixels[_span(top, bottom, height, len(pixels)), _span(left, right, width, pixels.shape[1])]

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodedImages, (self.files, self.reduction, self.path)


def _span(start: int, end: int, side: int, new_side: int) -> slice:
    start, end = ((one * new_side + side // 2) // side for one in (start, end))
    start = min(start, new_side - 1)
    return slice(start, max(end, start + 1))


class Writer:
    def __init__(self, file: BinaryIO, count: int) -> None:
        self._file, self._table = file, np.zeros((count, COLUMNS), "<i8")
        self.size = 0

    def add(self, row: int, image: Reduced) -> None:
        content = image.pixels.tobytes()
        checksum = xxh3_64_intdigest(content) >> 1
        self._table[row] = self.size, checksum, *image.pixels.shape[:2], image.height, image.width
        self.size += self._file.write(content)

    def finish(self) -> None:
        self.size += self._file.write(bytes(-self.size % self._table.itemsize))
        table = self._table.tobytes()
        self._file.write(table + _TRAILER.pack(FORMAT, self.size, xxh3_64_intdigest(table)))


def _map(path: Path, count: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Checked first: Windows can't replace a damaged file that is mapped."""
    table_size = count * COLUMNS * 8
    with path.open("rb") as file:
        size = file.seek(-table_size - _TRAILER.size, os.SEEK_END)
        checksum = xxh3_64_intdigest(file.read(table_size))
        if file.read() != _TRAILER.pack(FORMAT, size, checksum):
            raise ValueError("it is damaged, or of another format")
        whole = np.asarray(np.memmap(file, np.uint8, "r"))
    return whole[:size], whole[size : size + table_size].view("<i8").reshape(count, COLUMNS)
