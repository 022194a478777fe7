"""Images that are kept as files: which names count, how they are read, and their fingerprint."""

import hashlib
import io
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from xxhash import xxh3_64_intdigest

from framework.data.decoding import MAX_BYTES, SUFFIXES, open_image, opening
from framework.data.deep_images import Levels, common_levels, deep_values, range_of
from framework.data.jpeg import START, Chooser, Rgb, jpeg_part
from framework.data.listing import ImageStore, Indices, UnreadableSampleError
from framework.data.paths import FlatPaths, portable
from framework.host.errors import InputError
from framework.host.files import patiently, why_unreadable
from framework.host.paths import with_room

__all__ = ["ImageFiles", "files_fingerprint", "is_image_name", "is_junk", "open_image"]

# Runs record fingerprints, so these two can't change.
SPREAD_FILES = 64
SPREAD_BYTES = 2**16
# All of most photographs.
FIRST_READ = 2**18
_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
MOST_MEASURED = 128
_MAY_BE_DEEP = tuple(one for name in ("PNG", "TIFF", "PPM", "JPEG2000") for one in SUFFIXES[name])
_JUNK = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "__pycache__", "lost+found", "@eadir", "#recycle"),
}


class ImageFiles(ImageStore):
    def __init__(self, root: Path, paths: FlatPaths, levels: Levels | None = None) -> None:
        self.root, self.paths, self.levels = root, paths, levels

    @cached_property
    def _sound(self) -> NDArray[np.uint64]:
        """The digest of each JPEG that this process has decoded to its end."""
        return np.zeros(len(self), np.uint64)

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, row: int) -> Path:
        return self.root / self.paths[row]

    def held(self, row: int) -> bytes | None:
        """The file's content, if that is in memory."""
        return None

    def image(self, row: int) -> Image:
        if content := self.held(row):
            # Pillow words some faults otherwise for bytes, so the file itself has the last word.
            with suppress(UnreadableSampleError):
                return open_image(self.path(row), content, self.levels)
        return open_image(self.path(row), levels=self.levels)

    def part(self, row: int, choose: Chooser, least: tuple[int, int]) -> Rgb:
        """A part of `image`. A JPEG's may come reduced, but not to less than `least` in height or width."""
        content = self.held(row) or _jpeg_in(self.path(row))
        if content.startswith(START):
            digest = xxh3_64_intdigest(content)
            if (pixels := jpeg_part(content, choose, least, self._sound[row] == digest)) is not None:
                self._sound[row] = digest
                return pixels
        image = self.image(row)
        # Not by `crop`, which has a limit of its own on the size.
        left, top, right, bottom = choose(*image.size)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))[top:bottom, left:right]

    def name(self, row: int) -> str:
        return str(self.path(row))


def _jpeg_in(path: Path) -> bytes:
    """Empty for any other file. `open_image` says why one can't be read."""
    with suppress(OSError, ValueError), io.FileIO(path) as file:
        if (start := file.read(FIRST_READ)).startswith(START) and os.fstat(
            file.fileno()
        ).st_size <= MAX_BYTES:
            return start + file.readall()
    return b""


def measured_levels(files: ImageFiles, rows: Indices) -> Levels | None:
    """From some of these images. None unless most have over 8 bits."""
    some = rows[:: -(-len(rows) // MOST_MEASURED)].tolist()
    some = [row for row in some if files.paths[row].lower().endswith(_MAY_BE_DEEP)]
    ranges, example = [], None
    for row in some:
        # It is named, or skipped, when its turn comes.
        with suppress(UnreadableSampleError), opening(files.path(row)) as opened:
            if (values := deep_values(opened)) is not None and (found := range_of(values)):
                ranges.append(found)
                example = opened()
    is_most = 2 * len(ranges) >= min(len(rows), MOST_MEASURED // 2)
    return common_levels(ranges, example) if example and is_most else None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_junk(name: str) -> bool:
    """Whether a file or folder of this name is one that systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK or name.endswith("Zone.Identifier")


def files_fingerprint(files: ImageFiles) -> str:
    """Of every name and size, and the start of a few files. Times are left out, as a copy changes them."""
    digest, root = hashlib.sha256(), with_room(files.root)
    for name in files.paths:
        try:
            # As text, since a Path costs more than the call itself.
            size = os.stat(os.path.join(root, name.replace("/", os.sep))).st_size  # noqa: PTH116, PTH118
        except (OSError, ValueError):
            size = _size_of(files.root / name)
        digest.update(f"{portable(name)}\0{size}\0".encode())
    count = min(len(files), SPREAD_FILES)
    for number in range(count):
        digest.update(_start_of(files.path(number * len(files) // count)))
    return digest.hexdigest()


def _size_of(path: Path) -> int:
    try:
        return patiently(path.stat).st_size
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(f"{path}: there is no such file. Put it back, or take it off the list.") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _start_of(path: Path) -> bytes:
    # A file that can't be read is named, or skipped, when its turn comes.
    with suppress(OSError), patiently(lambda: path.open("rb")) as file:
        return file.read(SPREAD_BYTES)
    return b""
