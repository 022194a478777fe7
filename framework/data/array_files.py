"""The arrays in .npy and .npz files, mapped into memory. Nothing is ever unpickled."""

import hashlib
import math
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy
from numpy.typing import NDArray

from framework.host.errors import InputError, SettingError
from framework.host.files import patiently, why_unreadable, why_unwritable, write_atomically

FORMAT = 1
MAX_MEMBERS = 1000
MAX_UNPACKED_BYTES = 64 << 30
# Real data packs to a tenth, or a hundredth if it is sparse. Small arrays may pack as they like.
MAX_PACKING_RATIO = 200
ANY_RATIO_UP_TO_BYTES = 256 << 20
MOST_CHECKED_BYTES = 256 << 20
_MAX_DIRECTORY_BYTES = 1 << 20
_COPY_AGAIN = "Copy or save it again."


@dataclass(frozen=True)
class StoredArray:
    """Where an array is, and its header. It holds no data, so a worker gets it at no cost."""

    path: Path
    label: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    offset: int
    # In an .npz file. If it is compressed, `offset` counts from its own start.
    packed: zipfile.ZipInfo | None = None
    # In an .npz file, if it is not compressed. Mapping it passes over its checksum.
    member: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def verify(self) -> None:
        if self.member:
            with (
                _reading(self.path),
                zipfile.ZipFile(self.path) as archive,
                archive.open(self.member) as inner,
            ):
                while inner.read(1 << 22):
                    pass

    def mapped(self) -> NDArray[Any]:
        if not self.size:
            return np.empty(self.shape, self.dtype)
        with _reading(self.path), patiently(lambda: self.path.open("rb")) as file:
            order: Any = "F" if self.is_fortran else "C"
            return np.asarray(np.memmap(file, self.dtype, "r", self.offset, self.shape, order))


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """By name. That of an .npy file's one array is empty."""
    with _reading(path), patiently(lambda: path.open("rb")) as file:
        if file.peek(2)[:2] != b"PK":
            return {"": _header(file, path, str(path), path.stat().st_size)}
        with _archive(file, path) as archive:
            members = [one for one in archive.infolist() if one.filename.endswith(".npy")]
            return {one.filename[:-4]: _member(archive, one, file, path) for one in members}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        struct.error,
        UnicodeError,
    ) as error:
        raise InputError(f"{path}: is cut short or damaged ({error}). {_COPY_AGAIN}") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _archive(file: IO[bytes], path: Path) -> zipfile.ZipFile:
    # zipfile would read a directory of any length before it could be counted.
    end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if not (end and end[5] > _MAX_DIRECTORY_BYTES):
        archive = zipfile.ZipFile(file)
        if len(archive.infolist()) <= MAX_MEMBERS:
            return archive
    cure = "Stack the samples into one array of inputs and one of labels."
    raise InputError(f"{path}: holds more than the limit of {MAX_MEMBERS} arrays. {cure}")


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: IO[bytes], path: Path) -> StoredArray:
    label = f"{path}[{member.filename[:-4]}]"
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{label}: is encrypted, or not packed as NumPy does it. Save it with numpy.savez.")
    with archive.open(member) as inner:
        array = _header(inner, path, label, member.file_size)
    if member.compress_type != zipfile.ZIP_STORED:
        return replace(array, packed=member)
    # The member's own header may be longer than the one in the directory.
    file.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    if start + member.file_size > path.stat().st_size:
        raise EOFError("an array goes past its end")
    return replace(array, offset=int(start + array.offset), member=member.filename)


def _header(file: IO[bytes], path: Path, label: str, size: int) -> StoredArray:
    try:
        version = npy.read_magic(file)
        start = file.read(2 if version == (1, 0) else 4)
        # NumPy checks the length only when it has read that much.
        length = min(int.from_bytes(start, "little"), 1 << 16)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(BytesIO(start + file.read(length)))
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError):
        cure = "Write it with numpy.save or numpy.savez; pickles are never read."
        raise InputError(f"{label}: is no NumPy array, or its start is damaged. {cure}") from None
    array = StoredArray(path.resolve(), label, shape, dtype, is_fortran, file.tell())
    if not dtype.hasobject and (min(shape, default=0) < 0 or array.offset + array.size > size):
        problem = f"is cut short: it has {size:,} bytes, and needs {array.offset + array.size:,}"
        raise InputError(f"{label}: {problem}. {_COPY_AGAIN}")
    return array


def unpacked(array: StoredArray, cache: Path) -> StoredArray:
    """One that can be mapped: itself, or a copy in the cache that every run and rank shares."""
    if array.dtype.hasobject:
        problem = "holds Python objects, which are never read, as that could run code"
        cure = "Save numbers of one shape, or text with .astype(str)."
        raise InputError(f"{array.label}: {problem}. {cure}")
    if not (member := array.packed):
        # A larger one is read beside training.
        if array.size <= MOST_CHECKED_BYTES:
            array.verify()
        return array
    size = array.offset + array.size
    if size > min(
        MAX_UNPACKED_BYTES, max(ANY_RATIO_UP_TO_BYTES, MAX_PACKING_RATIO * _packed_size(array, member))
    ):
        limits = f"{MAX_UNPACKED_BYTES >> 30} GiB, and to {MAX_PACKING_RATIO} times its packed size"
        problem = f"would unpack to {size:,} bytes, and an array may unpack to {limits}"
        raise InputError(f"{array.label}: {problem}. Save it uncompressed, with numpy.savez or numpy.save.")
    if reason := why_unwritable(cache):
        raise SettingError("data.cache_dir", f"is {cache}, which can't be written ({reason}). Set another.")
    # By content: a container sees every data folder under the same path.
    content = f"{member.filename} {member.CRC} {member.file_size} {member.compress_size}"
    copy = cache / f"array-{FORMAT}-{hashlib.sha256(content.encode()).hexdigest()[:24]}.npy"
    result = replace(array, path=copy.resolve(), packed=None)
    with FileLock(copy.with_suffix(".lock")):
        with suppress(InputError):
            if arrays_in(copy).get("") == replace(result, label=str(copy)):
                return result
        if size > (free := shutil.disk_usage(cache).free):
            problem = f"is {cache}, which has {free:,} bytes free, and {array.label} needs {size:,}"
            raise SettingError("data.cache_dir", f"{problem}. Make room, or set another.")
        _unpack(array, member, copy)
    return result


def _packed_size(array: StoredArray, member: zipfile.ZipInfo) -> int:
    """The directory may overstate it."""
    return min(member.compress_size, array.path.stat().st_size)


def _unpack(array: StoredArray, member: zipfile.ZipInfo, copy: Path) -> None:
    size = array.offset + array.size
    with _reading(array.path), zipfile.ZipFile(array.path) as archive, archive.open(member) as inner:  # noqa: SIM117
        with write_atomically(copy) as file:
            # Reading to the end checks the checksum.
            while file.tell() <= size and (block := inner.read(1 << 20)):
                file.write(block)
            if file.tell() != size:
                raise EOFError("an array has another size than its header says")
