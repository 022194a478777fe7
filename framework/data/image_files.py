"""Finds the image files in a folder, reads them, and takes their fingerprint."""

import hashlib
import io
import logging
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from xxhash import xxh3_64_intdigest

from framework.data import decode
from framework.data.decode import JPEG_END, JPEG_MAGIC, SUFFIXES, BoxChooser, Levels, Rgb, open_image
from framework.data.listing import FlatPaths, ImageStore, Indices, UnreadableSampleError, portable_name
from framework.host.errors import InputError
from framework.host.files import is_junk, long_path, retry_if_locked, why_unreadable
from framework.host.resources import is_profiling, span

log = logging.getLogger("crosstrain")

_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
# One read of this size takes in most photographs.
FIRST_READ = 2**18
# Formats that may have over 8 bits a channel, and how many such images are measured.
_HIGH_DEPTH_SUFFIXES = tuple(one for name in ("PNG", "TIFF", "PPM", "JPEG2000") for one in SUFFIXES[name])
_MAX_MEASURED = 128
# A fingerprint covers this much of this many files. Runs record fingerprints, so these can't change.
_FINGERPRINT_BYTES, _FINGERPRINT_FILES = 2**16, 64


class EncodedImages(ImageStore):
    """Images in the formats of image files, which any thread may decode."""

    levels: Levels | None = None

    @cached_property
    def _verified(self) -> NDArray[np.uint64]:
        """The hash of each JPEG that this process has decoded to its end, and so knows to be intact."""
        return np.zeros(len(self), np.uint64)

    @abstractmethod
    def content(self, row: int) -> bytes:
        """The image's bytes. They may be left out unless it is a JPEG."""

    @abstractmethod
    def may_be_deep(self, row: int) -> bool:
        """False if the image is known, without reading it, to have at most 8 bits a channel."""

    @abstractmethod
    def opener(self, row: int) -> AbstractContextManager[Callable[[], Image]]:
        """The image's `image_opener`."""

    def crop(self, row: int, choose: BoxChooser, min_size: tuple[int, int]) -> Rgb:
        """Decode the box that `choose` picks. A JPEG's may be scaled down, but not below `min_size`."""
        content = self.content(row)
        if content.startswith(JPEG_MAGIC):
            digest = xxh3_64_intdigest(content)
            pixels = decode.decode_jpeg_crop(content, choose, min_size, self._verified[row] == digest)
            if pixels is not None:
                self._verified[row] = digest
                return pixels
        image = self.image(row)
        # Not with Pillow's `crop`, which has a size limit of its own.
        left, top, right, bottom = choose(*image.size)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))[top:bottom, left:right]


class ImageFiles(EncodedImages):
    """An `ImageStore` of files, given by their paths from `root`."""

    def __init__(self, root: Path, paths: FlatPaths, levels: Levels | None = None) -> None:
        self.root, self.paths, self.levels = root, paths, levels

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, row: int) -> Path:
        return self.root / self.paths[row]

    def held(self, row: int) -> bytes | None:
        """The file's content, if that is in memory."""
        if is_profiling():
            # Read the whole file first, so that the profiler can time the disk apart from the decoder.
            with span("reading"), suppress(OSError):
                return self.path(row).read_bytes()
        return None

    def image(self, row: int) -> Image:
        if content := self.held(row):
            # Pillow words some errors differently for bytes, so on an error the file itself is read.
            with suppress(UnreadableSampleError):
                return open_image(self.path(row), content, self.levels)
        return open_image(self.path(row), levels=self.levels)

    def content(self, row: int) -> bytes:
        return self.held(row) or _read_if_jpeg(self.path(row))

    def may_be_deep(self, row: int) -> bool:
        return self.paths[row].lower().endswith(_HIGH_DEPTH_SUFFIXES)

    def opener(self, row: int) -> AbstractContextManager[Callable[[], Image]]:
        return decode.image_opener(self.path(row))

    def name(self, row: int) -> str:
        return str(self.path(row))


def _read_if_jpeg(path: Path) -> bytes:
    """A JPEG's bytes, or none for any other file. `open_image` says why a file can't be read."""
    # With few system calls, as after each the thread may have to wait for the GIL.
    with suppress(OSError, ValueError):
        # It must open whatever Pillow would then open, as Pillow's crops differ.
        file = retry_if_locked(lambda: os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
        try:
            if not (start := os.read(file, FIRST_READ)).startswith(JPEG_MAGIC):
                return b""
            if len(start) < FIRST_READ and start.endswith(JPEG_END):
                return start
            if os.fstat(file).st_size <= decode.MAX_BYTES:
                return start + io.FileIO(file, closefd=False).readall()
        finally:
            os.close(file)
    return b""


def measure_levels(files: EncodedImages, rows: Indices) -> Levels | None:
    """Find the black and white levels from some of these images. None unless most have over 8 bits."""
    sampled = rows[:: -(-len(rows) // _MAX_MEASURED)].tolist()
    sampled = [row for row in sampled if files.may_be_deep(row)]
    ranges, example = [], None
    for row in sampled:
        # Training reports or skips a file that can't be read.
        with suppress(UnreadableSampleError), files.opener(row) as reopen:
            values = decode.high_depth_values(reopen)
            if values is not None and (found := decode.range_of(values)):
                ranges.append(found)
                example = reopen()
    are_most = 2 * len(ranges) >= min(len(rows), _MAX_MEASURED // 2)
    return decode.common_levels(ranges, example) if example and are_most else None


def files_fingerprint(files: ImageFiles) -> str:
    """Hash every name and size, and the start of a few files. Not their times, which copying changes."""
    digest, root = hashlib.sha256(), long_path(files.root)
    for name in files.paths:
        try:
            size = os.stat(join_as_text(root, name)).st_size  # noqa: PTH116
        except (OSError, ValueError):
            size = _size_of(files.root / name)
        digest.update(f"{portable_name(name)}\0{size}\0".encode())
    count = min(len(files), _FINGERPRINT_FILES)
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
    # Training reports or skips a file that can't be read.
    with suppress(OSError), retry_if_locked(lambda: path.open("rb")) as file:
        return file.read(_FINGERPRINT_BYTES)
    return b""


def join_as_text(root: str, name: str) -> str:
    """`root / name`, for loops over all files: making a Path costs more than a call of `stat`."""
    return os.path.join(root, name.replace("/", os.sep))  # noqa: PTH118


class SkipReason(NamedTuple):
    """Why something is left out: the words for one and for several, and a hint."""

    one: str
    several: str
    hint: str = ""


_NOT_AN_IMAGE = SkipReason(
    "file that is not an image in a known format", "files that are not images in a known format"
)
BROKEN_LINK = SkipReason("link that leads nowhere", "links that lead nowhere")
_LINK_LOOP = SkipReason(
    "link back to a folder that is already read", "links back to folders that are already read"
)


class ImageWalk:
    """Lists the images below folders, and counts what it leaves out, for one warning of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[SkipReason] = Counter()
        self._examples: dict[SkipReason, Path] = {}

    def images_under(self, top: Path) -> list[str]:
        """The images at any depth, as sorted paths that start with `top`'s name. Links are followed."""
        # A link to a folder above would bring in the other classes, or the whole disk.
        seen = {_file_id(above) for above in (top.parent, *top.parent.resolve().parents)}
        seen |= {_file_id(above) for above in top.resolve().parents}
        names: list[str] = []
        waiting = [top.name]
        while waiting:
            folder = top.parent / (prefix := waiting.pop())
            if (identity := _file_id(folder)) and identity in seen:
                self.leave_out(_LINK_LOOP, folder.parent, [folder.name])
                continue
            seen.add(identity)
            found = contents_of(folder)
            names += (f"{prefix}/{name}" for name in found.images)
            waiting += (f"{prefix}/{name}" for name in reversed(found.folders))
            self.leave_out(_NOT_AN_IMAGE, folder, found.others)
            self.leave_out(BROKEN_LINK, folder, found.broken_links)
        names.sort(key=None if all(map(str.isascii, names)) else in_order)
        return names

    def leave_out(self, reason: SkipReason, folder: Path, names: list[str]) -> None:
        if names:
            self._counts[reason] += len(names)
            self._examples.setdefault(reason, folder / min(names))

    def tell(self) -> None:
        """Log one warning for each reason, however many files it covers."""
        for reason, count in self._counts.items():
            what = f"1 {reason.one}:" if count == 1 else f"{count:,} {reason.several}, such as"
            log.warning("%s", f"Left out {what} {self._examples[reason]}. {reason.hint}".rstrip())


def _file_id(folder: Path) -> tuple[int, int] | None:
    """The folder's device and inode. None on a network drive that has no inode numbers."""
    with suppress(OSError):
        facts = folder.stat()
        return (facts.st_dev, facts.st_ino) if facts.st_ino else None
    return None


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
                    _list_for(entry, found).append(entry.name)
    except OSError as error:
        raise InputError(f"{folder}: {why_unreadable(error)}") from None
    found.folders.sort(key=in_order)
    return found


def _list_for(entry: os.DirEntry[str], found: FolderContents) -> list[str]:
    # A link to itself raises.
    with suppress(OSError):
        if entry.is_file():
            return found.images if is_image_name(entry.name) else found.others
        if entry.is_dir():
            return found.folders
    return found.broken_links if entry.is_symlink() else found.others


def paths_in(folder: Path) -> list[Path]:
    """A folder's files and subfolders, sorted and without junk."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not is_junk(name)]  # noqa: PTH208
    except OSError as error:
        raise InputError(f"{folder}: {why_unreadable(error)}") from None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def in_order(name: str) -> tuple[str, str]:
    """A sort key that is the same on every system. Linux can hold two names that others take for one."""
    return portable_name(name), name
