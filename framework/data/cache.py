"""`data.cache: decoded`: images are decoded and resized once, into a file that every process maps.

The file holds the pixels of each image, then a table with a row for each, and then a trailer. Its name has
three digests: of which split of which data it is, of the state of the image files, and of how they were
resized.
"""

import logging
import os
import shutil
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from framework.config.schema import NO_FILES_TO_CACHE, DataConfig
from framework.data.decode import Box, BoxChooser, Rgb
from framework.data.duplicates import FileStates
from framework.data.image_files import ImageFiles
from framework.data.listing import (
    MAX_THREADS,
    READ_EVERY_EPOCH,
    Indices,
    UnreadableSampleError,
    cache_of,
    check_cache_writable,
    in_threads,
)
from framework.data.preprocessing import Preprocessing
from framework.host.errors import SettingError
from framework.host.files import remove_file, retry_if_locked, try_lock, write_atomically
from framework.host.resources import format_bytes, usable_cpus
from framework.host.terminal import ProgressLine, format_duration

log = logging.getLogger("crosstrain")

FORMAT = 2
# Images for random crops are kept this much larger than the input: 256 pixels for 224. Results depend on it.
_CROP_HEADROOM = 8 / 7
# The pixels' offset, checksum, height and width, then the original height and width. All 0 if not cached.
_TABLE_COLUMNS = 6
# The format, the bytes of all pixels, and the table's checksum.
_TRAILER = struct.Struct("<3Q")

# Files kept for one split of the same data: for other sizes and limits, or the val sets of other seeds.
MAX_VARIANTS = 3
_MAX_DAYS_UNUSED = 30
_CHUNK_IMAGES = 128


def with_decoded_cache(splits: Mapping[str, Any], data: DataConfig, root: Path) -> dict[str, Any]:
    """The same splits, with train and val read from the cache, which is written first if need be."""
    if not isinstance(splits["train"].inputs, ImageFiles):
        raise SettingError("data.cache", NO_FILES_TO_CACHE.format(data.source))
    folder = (cache_of(data) / "decoded").absolute()
    cached = {name: splits[name] for name in READ_EVERY_EPOCH if name in splits}
    stores = {dataset.inputs for dataset in cached.values()}
    states = {files: xxh3_64_hexdigest(FileStates.of(files).keys.data) for files in stores}
    for name, dataset in cached.items():
        files, steps, augmentation = dataset.inputs, dataset.preprocessing, dataset.augmentation
        for_crops = bool(augmentation and augmentation.settings.resized_crop)
        # Held-out images are cached with train, so that the file serves every seed's split.
        rows = np.arange(len(files)) if name == "train" and not data.limit else np.unique(dataset.rows)
        place = _digest(root.resolve(), files.root.resolve(), name)
        form = steps.shape, steps.crop_share, steps.interpolation, steps.crop_mode, steps.levels, for_crops
        # Padding takes the mean's colour.
        padding = [steps.mean] * (steps.crop_mode == "border")
        variant = _digest(FORMAT, form, xxh3_64_hexdigest(rows.data), *padding)
        path = folder / f"{place}-{states[files]}-{variant}.pixels"
        images = DecodedImages(files, steps, for_crops, path)
        if images.is_valid:
            with suppress(OSError):
                os.utime(path)
        else:
            _write_once(images, rows, name)
        cached[name] = replace(dataset, decoded=images)
    return {**splits, **cached}


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii([str(part) for part in parts]).encode())


class CachedImage(NamedTuple):
    pixels: Rgb
    # Of the original.
    height: int
    width: int


class DecodedImages:
    """Reads a cache file. An image that it lacks is decoded on demand, to the same pixels."""

    def __init__(self, files: ImageFiles, preprocessing: Preprocessing, for_crops: bool, path: Path) -> None:
        self.files, self.preprocessing, self.path = files, preprocessing, path
        # Whether random crops will be taken. If not, an image is cached at exactly the input's size.
        self.for_crops = for_crops
        self._mapped: tuple[NDArray[np.uint8], NDArray[np.int64]] | None = None
        self.open()

    def open(self) -> None:
        with suppress(OSError, ValueError):
            self._mapped = retry_if_locked(self._map)

    def _map(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Map the pixels and the table. The file is checked first: Windows can't replace it once mapped."""
        table_size = len(self.files) * _TABLE_COLUMNS * 8
        with self.path.open("rb") as file:
            size = file.seek(-table_size - _TRAILER.size, os.SEEK_END)
            checksum = xxh3_64_intdigest(file.read(table_size))
            if file.read() != _TRAILER.pack(FORMAT, size, checksum):
                raise ValueError("it is damaged, or of another format")
            whole = np.asarray(np.memmap(file, np.uint8, "r"))
        return whole[:size], whole[size : size + table_size].view("<i8").reshape(-1, _TABLE_COLUMNS)

    @property
    def is_valid(self) -> bool:
        return self._mapped is not None

    def image(self, row: int) -> CachedImage:
        if self._mapped:
            pixels, table = self._mapped
            start, checksum, height, width, *sides = table[row].tolist()
            if height:
                channels = 3 if self.for_crops else self.preprocessing.shape[0]
                own = pixels[start : start + height * width * channels]
                if xxh3_64_intdigest(own.data) >> 1 == checksum:
                    return CachedImage(own.reshape(height, width, channels), *sides)
                # Damaged: delete it for the next run to write again. Windows refuses while it is mapped.
                with suppress(OSError):
                    self.path.unlink()
        return self._decode(row)

    def _decode(self, row: int) -> CachedImage:
        """Decode an image, and scale it to the size at which it is cached."""
        if not self.for_crops:
            pixels = self.preprocessing.pixels(self.files.image(row)).transpose(1, 2, 0)
            return CachedImage(pixels, *pixels.shape[:2])
        min_height, min_width = (round(side * _CROP_HEADROOM) for side in self.preprocessing.shape[1:])
        sides: list[int] = []

        def whole(width: int, height: int) -> Box:
            sides[:] = height, width
            return 0, 0, width, height

        pixels = self.files.crop(row, whole, (min_height, min_width))
        height, width = sides
        if (scale := max(min_height / height, min_width / width)) < 1:
            pixels = self.preprocessing.scaled(pixels, round(height * scale), round(width * scale))
        return CachedImage(pixels, height, width)

    def crop(self, row: int, choose: BoxChooser) -> Rgb:
        """The same box that would be chosen without the cache, from the scaled-down image."""
        pixels, height, width = self.image(row)
        left, top, right, bottom = choose(width, height)
        rows = _scaled_slice(top, bottom, height, len(pixels))
        return pixels[rows, _scaled_slice(left, right, width, pixels.shape[1])]

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodedImages, (self.files, self.preprocessing, self.for_crops, self.path)


def _scaled_slice(start: int, end: int, side: int, new_side: int) -> slice:
    start, end = ((one * new_side + side // 2) // side for one in (start, end))
    start = min(start, new_side - 1)
    return slice(start, max(end, start + 1))


def _write_once(images: DecodedImages, rows: Indices, split: str) -> None:
    """Write the file and open it, or wait for another job that is writing it."""
    folder = images.path.parent
    check_cache_writable(folder.parent, folder.name)
    lock = folder / f"{images.path.name.partition('-')[0]}.lock"
    with ExitStack() as locks:
        if not locks.enter_context(try_lock(lock, 1)):
            log.warning("Waiting for another job, which is decoding the same images into %s.", folder)
            locks.enter_context(try_lock(lock, -1))
        images.open()
        if not images.is_valid:
            _evict_old_files(images.path)
            _write(images, rows, split)
            images.open()


def _evict_old_files(new: Path) -> None:
    """Delete outdated cache files. A job that uses one keeps its map, and its new workers decode images."""
    place, state, _ = new.name.split("-")
    last_used: dict[Path, float] = {}
    # Including what a killed job left half written.
    for path in *new.parent.glob("*-*-*.pixels"), *new.parent.glob(".*-*-*.pixels.partial"):
        with suppress(OSError):
            last_used[path] = path.stat().st_mtime
    current = [path for path in last_used if path.name.startswith(f"{place}-{state}-") and path != new]
    kept = sorted(current, key=last_used.__getitem__, reverse=True)[: MAX_VARIANTS - 1]
    for path, when in last_used.items():
        is_replaced = path.name.lstrip(".").startswith(place) and path not in kept
        if is_replaced or time.time() - when > _MAX_DAYS_UNUSED * 24 * 3600:
            remove_file(path)


def _write(images: DecodedImages, rows: Indices, split: str) -> None:
    started, folder = time.monotonic(), images.path.parent
    table, free = np.zeros((len(images.files), _TABLE_COLUMNS), "<i8"), shutil.disk_usage(folder).free
    with closing(ProgressLine(sys.stderr)) as line, write_atomically(images.path) as file:
        for start in range(0, len(rows), _CHUNK_IMAGES):
            chunk = rows[start : start + _CHUNK_IMAGES].tolist()
            for row, (pixels, *sides) in sorted(_decode_images(images, chunk).items()):
                content = pixels.tobytes()
                table[row] = file.tell(), xxh3_64_intdigest(content) >> 1, *pixels.shape[:2], *sides
                file.write(content)
            done = start + len(chunk)
            if not start:
                needed = file.tell() * len(rows) / done
                _check_disk_space(folder, needed, free)
                size = f"about {format_bytes(needed)}" if needed >= 1e6 else "under 1 MB"
                line.say(f"Decoding {len(rows):,} images for {split} into {folder}: {size}.")
            if line.due:
                left = format_duration((time.monotonic() - started) * (len(rows) / done - 1))
                line.show("Decoding", done, len(rows), f"{done:,} of {len(rows):,}  {left} left")
        file.write(bytes(-file.tell() % table.itemsize))
        content = table.tobytes()
        file.write(content + _TRAILER.pack(FORMAT, file.tell(), xxh3_64_intdigest(content)))


def _decode_images(images: DecodedImages, rows: list[int]) -> dict[int, CachedImage]:
    made: dict[int, CachedImage] = {}

    def make(row: int) -> None:
        # Training reports or skips a file that can't be read.
        with suppress(UnreadableSampleError):
            made[row] = images.image(row)

    # On all cores, as the machine's other ranks are waiting for this one.
    in_threads(make, rows, min(usable_cpus(), MAX_THREADS))
    return made


def _check_disk_space(folder: Path, needed: float, free: int) -> None:
    if needed > free:
        problem = f"needs about {format_bytes(needed)} in {folder}, where {format_bytes(free)} is free"
        raise SettingError("data.cache", f"{problem}. Make room, set data.cache_dir, or remove it.")
