"""Finds and reads the image files in a folder."""

import hashlib
import io
import logging
import os
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from xxhash import xxh3_64_intdigest

from framework.data.decode import (
    MAX_BYTES,
    START,
    SUFFIXES,
    Chooser,
    Levels,
    Rgb,
    common_levels,
    deep_values,
    jpeg_part,
    open_image,
    opening,
    range_of,
)
from framework.data.listing import FlatPaths, ImageStore, Indices, UnreadableSampleError, portable
from framework.host.errors import InputError
from framework.host.files import long_path, retry_if_locked, why_unreadable
from framework.host.resources import is_profiling, span

log = logging.getLogger("crosstrain")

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
        if is_profiling():
            # Read at once, so that the disk's time is told from the decoder's.
            with span("reading"), suppress(OSError):
                return self.path(row).read_bytes()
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
    digest, root = hashlib.sha256(), long_path(files.root)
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
        return retry_if_locked(path.stat).st_size
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(f"{path}: there is no such file. Put it back, or take it off the list.") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _start_of(path: Path) -> bytes:
    # A file that can't be read is named, or skipped, when its turn comes.
    with suppress(OSError), retry_if_locked(lambda: path.open("rb")) as file:
        return file.read(SPREAD_BYTES)
    return b""


class SkipReason(NamedTuple):
    """Why something is left out: the words for one, for several, and the cure."""

    one: str
    several: str
    cure: str = ""


NO_IMAGE = SkipReason(
    "file that is not an image in a known format", "files that are not images in a known format"
)
BROKEN_LINK = SkipReason("link that leads nowhere", "links that lead nowhere")
LOOP = SkipReason("link back to a folder that is already read", "links back to folders that are already read")


class FolderContents(NamedTuple):
    """The names in one folder, without junk."""

    folders: list[str]
    images: list[str]
    others: list[str]
    broken_links: list[str]


def contents_of(folder: Path) -> FolderContents:
    found = FolderContents([], [], [], [])
    try:
        with retry_if_locked(lambda: os.scandir(folder)) as entries:
            for entry in entries:
                if not is_junk(entry.name):
                    _place_of(entry, found).append(entry.name)
    except OSError as error:
        raise InputError(f"{folder}: {why_unreadable(error)}") from None
    found.folders.sort(key=in_order)
    return found


def _place_of(entry: os.DirEntry[str], found: FolderContents) -> list[str]:
    # A link to itself raises.
    with suppress(OSError):
        if entry.is_file():
            return found.images if is_image_name(entry.name) else found.others
        if entry.is_dir():
            return found.folders
    return found.broken_links if entry.is_symlink() else found.others


def in_order(name: str) -> tuple[str, str]:
    """A key for sorting. Linux can hold two names that are one to other systems."""
    return portable(name), name


class ImageWalk:
    def __init__(self) -> None:
        self._counts: Counter[SkipReason] = Counter()
        self._examples: dict[SkipReason, Path] = {}

    def images_under(self, top: Path) -> list[str]:
        """At any depth, as sorted names that start with that of `top`. Links are followed."""
        # A link to a folder above would bring in the other classes, or the whole disk.
        seen = {_identity(above) for above in (top.parent, *top.parent.resolve().parents)}
        seen |= {_identity(above) for above in top.resolve().parents}
        names: list[str] = []
        waiting = [top.name]
        while waiting:
            folder = top.parent / (prefix := waiting.pop())
            if (identity := _identity(folder)) and identity in seen:
                self.leave_out(LOOP, folder.parent, [folder.name])
                continue
            seen.add(identity)
            found = contents_of(folder)
            names += (f"{prefix}/{name}" for name in found.images)
            waiting += (f"{prefix}/{name}" for name in reversed(found.folders))
            self.leave_out(NO_IMAGE, folder, found.others)
            self.leave_out(BROKEN_LINK, folder, found.broken_links)
        names.sort(key=None if all(map(str.isascii, names)) else in_order)
        return names

    def leave_out(self, reason: SkipReason, folder: Path, names: list[str]) -> None:
        if names:
            self._counts[reason] += len(names)
            self._examples.setdefault(reason, folder / min(names))

    def tell(self) -> None:
        """One line for each reason, however many files it covers."""
        for reason, count in self._counts.items():
            what = f"1 {reason.one}:" if count == 1 else f"{count:,} {reason.several}, such as"
            log.warning("%s", f"Left out {what} {self._examples[reason]}. {reason.cure}".rstrip())


def _identity(folder: Path) -> tuple[int, int] | None:
    """None on a network drive that numbers no files."""
    with suppress(OSError):
        facts = folder.stat()
        return (facts.st_dev, facts.st_ino) if facts.st_ino else None
    return None
