"""`data.cache: decoded`: images decoded once into a file that every process maps.

The file holds the pixels of each image, then a table with a row for each, and then a trailer.

A file's name has three parts: which split of which data, the state of its files, and what was done to them.
"""

import logging
import os
import shutil
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from framework.config.schema import NO_FILES_TO_CACHE, DataConfig
from framework.data.decode import Chooser, Rgb
from framework.data.duplicates import FileStates
from framework.data.image_files import ImageFiles
from framework.data.listing import REPEATED, Indices, UnreadableSampleError, cache_of, in_threads
from framework.data.preprocessing import Preprocessing
from framework.host.errors import SettingError
from framework.host.files import remove_file, retry_if_locked, try_lock, why_unwritable, write_atomically
from framework.host.resources import format_bytes, usable_cpus
from framework.host.terminal import ProgressLine, format_duration

log = logging.getLogger("crosstrain")

FORMAT = 2
# Of an image that crops are taken from: 256 pixels for an input of 224. Runs depend on it.
ROOM = 8 / 7
# In the table: the pixels' start, checksum, height and width, and the file's height and width. 0 if not held.
COLUMNS = 6
# The format, the bytes of all pixels, and the table's checksum.
_TRAILER = struct.Struct("<3Q")

# Of one split of the same data: other sizes and limits, or the validation sets of other seeds.
MOST_COPIES = 3
MOST_DAYS_UNUSED = 30
IMAGES_AT_A_TIME = 128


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
            self._mapped = retry_if_locked(lambda: _map(path, len(files)))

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


class CacheWriter:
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


def with_decoded(splits: Mapping[str, Any], data: DataConfig, root: Path) -> dict[str, Any]:
    """The same splits, of which those that are read in every epoch come from the cache."""
    if not isinstance(splits["train"].inputs, ImageFiles):
        raise SettingError("data.cache", NO_FILES_TO_CACHE.format(data.source))
    folder, changed = (cache_of(data) / "decoded").absolute(), dict(splits)
    states = {files: _state(files) for files in {splits[name].inputs for name in REPEATED if name in splits}}
    for name in (name for name in REPEATED if name in splits):
        samples = splits[name]
        files, steps, augmentation = samples.inputs, samples.preprocessing, samples.augmentation
        reduction = Reduction(steps, bool(augmentation and augmentation.settings.resized_crop))
        # With those that are held out, so that every seed finds its own.
        rows = np.arange(len(files)) if name == "train" and not data.limit else np.unique(samples.rows)
        place = _digest(root.resolve(), files.root.resolve(), name)
        form = (
            steps.shape,
            steps.crop_share,
            steps.interpolation,
            steps.crop_mode,
            steps.levels,
            reduction.for_crops,
        )
        path = (
            folder / f"{place}-{states[files]}-{_digest(FORMAT, form, xxh3_64_hexdigest(rows.data))}.pixels"
        )
        changed[name] = replace(samples, decoded=_opened(files, reduction, path, rows, name))
    return changed


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii([str(part) for part in parts]).encode())


def _state(files: ImageFiles) -> str:
    return xxh3_64_hexdigest(FileStates.of(files).keys.data)


def _opened(files: ImageFiles, reduction: Reduction, path: Path, rows: Indices, split: str) -> DecodedImages:
    if (images := DecodedImages(files, reduction, path)).is_whole:
        with suppress(OSError):
            os.utime(path)
        return images
    if reason := why_unwritable(folder := path.parent):
        raise SettingError(
            "data.cache_dir", f"is {folder.parent}, which can't be written ({reason}). Set another."
        )
    lock = folder / f"{path.name.partition('-')[0]}.lock"
    with ExitStack() as held:
        if not held.enter_context(try_lock(lock, 1)):
            log.warning("Waiting for another job, which is decoding the same images into %s.", folder)
            held.enter_context(try_lock(lock, -1))
        if not (images := DecodedImages(files, reduction, path)).is_whole:
            _make_room(path)
            _write(images, rows, split)
            images = DecodedImages(files, reduction, path)
    return images


def _make_room(new: Path) -> None:
    """A job that still uses one of these keeps its map, and its new workers read the images themselves."""
    place, state, _ = new.name.split("-")
    used: dict[Path, float] = {}
    # With what a killed job left half written.
    for path in *new.parent.glob("*-*-*.pixels"), *new.parent.glob(".*-*-*.pixels.partial"):
        with suppress(OSError):
            used[path] = path.stat().st_mtime
    current = [path for path in used if path.name.startswith(f"{place}-{state}-") and path != new]
    kept = sorted(current, key=used.__getitem__, reverse=True)[: MOST_COPIES - 1]
    for path, when in used.items():
        is_replaced = path.name.lstrip(".").startswith(place) and path not in kept
        if is_replaced or time.time() - when > MOST_DAYS_UNUSED * 24 * 3600:
            remove_file(path)


def _write(images: DecodedImages, rows: Indices, split: str) -> None:
    started, folder = time.monotonic(), images.path.parent
    with closing(ProgressLine(sys.stderr)) as line, write_atomically(images.path) as file:
        writer, free = CacheWriter(file, len(images.files)), shutil.disk_usage(folder).free
        for start in range(0, len(rows), IMAGES_AT_A_TIME):
            some = rows[start : start + IMAGES_AT_A_TIME].tolist()
            for row, image in sorted(_reduced(images, some).items()):
                writer.add(row, image)
            done = start + len(some)
            if not start:
                needed = writer.size * len(rows) / done
                _check_room(folder, needed, free)
                size = f"about {format_bytes(needed)}" if needed >= 1e6 else "under 1 MB"
                line.say(f"Decoding {len(rows):,} images for {split} into {folder}: {size}.")
            if line.due:
                left = format_duration((time.monotonic() - started) * (len(rows) / done - 1))
                line.show("Decoding", done, len(rows), f"{done:,} of {len(rows):,}  {left} left")
        writer.finish()


def _reduced(images: DecodedImages, rows: list[int]) -> dict[int, Reduced]:
    made: dict[int, Reduced] = {}

    def make(place: int) -> None:
        # It is named, or skipped, when its turn comes.
        with suppress(UnreadableSampleError):
            made[rows[place]] = images.image(rows[place])

    # The machine's other ranks are waiting for this one.
    in_threads(make, len(rows), usable_cpus())
    return made


def _check_room(folder: Path, needed: float, free: int) -> None:
    if needed > free:
        problem = f"needs about {format_bytes(needed)} in {folder}, where {format_bytes(free)} is free"
        raise SettingError("data.cache", f"{problem}. Make room, set data.cache_dir, or remove it.")
