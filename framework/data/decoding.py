"""From an image file to what a viewer shows, in the mode RGB or L."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from framework.data.deep_images import Levels, deep_values, in_eight_bits, is_deep_grey
from framework.data.listing import UnreadableSampleError
from framework.data.soundness import damage_of_jpeg, unsupported_in_tiff
from framework.host.files import patiently, why_unreadable

# Below the size at which Pillow warns. Decoded, such an image takes 320 MB.
MAX_PIXELS = 80_000_000
# Decoders read a whole file first. Not so TIFF's, whose later pages are never read.
MAX_BYTES = 2**29
# By Pillow's names. It knows many more, and would hand one of them, EPS, to another program.
SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2",),
    "AVIF": (".avif",),
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(path: Path, content: bytes | None = None, levels: Levels | None = None) -> Image.Image:
    """The content decides the format, not the name. Of an animation, it gives the first frame."""
    with opening(path, content) as opened:
        values = deep_values(opened) if levels else None
        image = opened()
        if values is None:
            image.load()
        return as_shown(image, levels, values)


@contextmanager
def opening(path: Path, content: bytes | None = None) -> Iterator[Callable[[], Image.Image]]:
    """Gives a function that reads the header. Whatever goes wrong inside is the file's fault."""
    try:
        raw: Any = patiently(lambda: io.FileIO(path)) if content is None else io.BytesIO(content)
        file = _WholeFile(raw)
    except OSError as error:
        raise UnreadableSampleError(f"{path}: {why_unreadable(error)}") from None
    try:
        with file:
            yield lambda: _header_of(file, path)
    except (UnreadableSampleError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(path, "too many") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds
        reason = str(error).partition(" (")[0] or type(error).__name__
        raise UnreadableSampleError(f"{path}: is damaged ({reason}). Replace or remove it.") from None


def as_shown(image: Image.Image, levels: Levels | None = None, values: Any = None) -> Image.Image:
    """Upright, over white, and with 8 bits a channel. `values` are its deep ones, if they have been read."""
    turn = None
    # A viewer shows an image whose EXIF is broken. ImageOps.exif_transpose would fail on it.
    with suppress(Exception):
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if values is not None or is_deep_grey(image):
        image = in_eight_bits(
            image, np.asarray(image).astype(np.float32) if values is None else values, levels
        )
    elif image.mode == "CMYK":
        image = _by_its_inks(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if image.mode != mode:
        image = image.convert(mode)
    return image if turn is None else image.transpose(turn)


class _WholeFile(io.BufferedReader):
    """Any library may set LOAD_TRUNCATED_IMAGES, and Pillow would then make up the rest of half a file."""

    may_reach_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data and ImageFile.LOAD_TRUNCATED_IMAGES and not self.may_reach_end:
            raise OSError("image file is truncated")
        return data


@functools.cache
def _readers() -> list[tuple[Callable[..., Image.Image], Any]]:
    Image.init()
    return [Image.OPEN[name] for name in SUFFIXES if name in Image.OPEN]


def _header_of(file: _WholeFile, path: Path) -> Image.Image:
    """Not by Image.open, whose limit is a global that others change, and at first only a warning."""
    size, _ = file.seek(0, io.SEEK_END), file.seek(0)
    start = file.peek(16)[:16]
    # An answer in words says that this Pillow was built without the format.
    reader = next((reader for reader, accepts in _readers() if start and accepts(start) is True), None)
    if reader is None:
        known = "JPEG, PNG or another format that can be read"
        problem = f"holds no image in {known}. Convert" if start else "is empty. Replace"
        raise UnreadableSampleError(f"{path}: {problem} or remove it.")
    if getattr(reader, "format", None) == "TIFF":
        image = _tiff(reader, file, path)
    elif size > MAX_BYTES:
        raise UnreadableSampleError(f"{path}: has {size:,} bytes; the limit is {MAX_BYTES:,}. Save it again.")
    else:
        content = file.read() if start.startswith(b"\xff\xd8") else b""
        file.seek(0)
        image = reader(file, "")
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(path, f"{image.width:,} x {image.height:,}")
    if image.format in ("JPEG", "MPO") and (damage := damage_of_jpeg(content)):
        raise ValueError(damage)
    # Its decoder reads past the end of a whole file too.
    file.may_reach_end = image.format == "JPEG2000"
    return image


def _tiff(reader: Callable[..., Image.Image], file: _WholeFile, path: Path) -> Image.Image:
    def refuse_if_unsupported(has_opened: bool) -> None:
        place = file.tell()
        if held := unsupported_in_tiff(file, has_opened):
            cure = "Convert it to grey or RGB, or stack all bands in an array, for data.source=arrays."
            raise UnreadableSampleError(f"{path}: is a TIFF with {held}, which is unsupported. {cure}")
        file.seek(place)

    try:
        image = reader(file, "")
    except Exception:
        refuse_if_unsupported(has_opened=False)
        raise
    refuse_if_unsupported(has_opened=True)
    return image


def _too_large(path: Path, size: str) -> UnreadableSampleError:
    return UnreadableSampleError(f"{path}: has {size} pixels; the limit is {MAX_PIXELS:,}. Scale it down.")


def _by_its_inks(image: Image.Image) -> Image.Image:
    transform = _from_inks(profile) if isinstance(profile := image.info.get("icc_profile"), bytes) else None
    return transform.apply(image) if transform else image


@functools.lru_cache(8)
def _from_inks(profile: bytes) -> Any:
    """None for a broken profile, which viewers pass over."""
    with suppress(Exception):
        from PIL import ImageCms

        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    return None
