"""Decodes image files."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL import TiffImagePlugin as Tiff
from PIL.JpegImagePlugin import JpegImageFile

from framework.data.listing import UnreadableSampleError
from framework.host.files import retry_if_locked, why_unreadable

# The values that become black and white.
Levels = tuple[float, float]
# So that a few dead or hot pixels don't decide.
PERCENTILES = 0.01, 99.99
# For the images that were not measured, as a share of the range.
MARGIN = 0.1
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}

ZEROS = bytes(256)
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
# By photometric interpretation.
_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_ALPHA = (1,), (2,)
_NUMBERS = {1: "", 2: "signed ", 3: "float "}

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
_JPEG_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def deep_values(opened: Callable[[], Image.Image]) -> NDArray[np.float32] | None:
    """None for an image of 8 bits. `opened` gives the image anew, before it has been loaded."""
    if is_deep_grey(image := opened()):
        return np.asarray(image).astype(np.float32)
    tiles: list[Any] = list(getattr(image, "tile", ()))
    if image.mode != "RGB" or not tiles or not all(_raw_mode(tile)[:-1] == "RGB;16" for tile in tiles):
        return None
    # Pillow keeps only the high bytes of a colour image. Told the other byte order, it keeps the low ones.
    high, again = np.asarray(image).astype(np.float32), opened()
    vars(again)["tile"] = [_for_low_bytes(tile) for tile in tiles]
    return np.asarray(256 * high + np.asarray(again), np.float32)


def _raw_mode(tile: Any) -> str:
    return str(tile[3] if isinstance(tile[3], str) else (tile[3] or [""])[0])


def _for_low_bytes(tile: Any) -> Any:
    mode = f"RGB;16{_OTHER_BYTE[_raw_mode(tile)[-1]]}"
    arguments = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def usual_levels(image: Image.Image, low: float, high: float) -> Levels | None:
    """By convention, for an image with that range of values."""
    if image.mode not in ("I", "F") or (image.mode, image.format) in (("I", "PPM"), ("I", "PNG")):
        return 0.0, 65535.0
    if image.mode == "F" and low > -0.5 and high < 1.5:
        return 0.0, 1.0
    return (0.0, 255.0) if low >= 0 and high <= 255 else None


def range_of(values: NDArray[np.float32]) -> Levels | None:
    # GIS programs fill what has no data with the lowest float, or with one of these.
    known = values[(np.abs(values) < 1e30) & ~np.isin(values, (-9999, -32767, -32768, -99999))]
    if not known.size:
        return None
    low, high = np.percentile(known, PERCENTILES).tolist()
    return low, high


def common_levels(ranges: Iterable[Levels], example: Image.Image) -> Levels:
    """The usual ones, if the images fill half of that."""
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    usual = usual_levels(example, low, high)
    if usual and 2 * (high - low) >= usual[1] - usual[0]:
        return usual
    margin = MARGIN * (high - low) or 1.0
    return float(f"{max(0.0, low - margin) if low >= 0 else low - margin:.7g}"), float(f"{high + margin:.7g}")


def in_eight_bits(image: Image.Image, values: NDArray[np.float32], levels: Levels | None) -> Image.Image:
    """Pillow's own conversion cuts off at 255. With no `levels`, the image has to speak for itself."""
    if levels is None:
        finite = values[np.isfinite(values)]
        own = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        levels = usual_levels(image, *own) or own
    black, white = levels
    with np.errstate(over="ignore"):
        shares = np.nan_to_num((values - black) / (white - black or 1)).clip(0, 1)
    if "transparency" in image.info and values.ndim == 2:
        shares[values == image.info["transparency"]] = 1
    return Image.fromarray((shares * 255).round().astype(np.uint8))


def damage_of_jpeg(content: bytes) -> str | None:
    """Pillow hides libjpeg's warnings. That of stray bytes before a marker comes from sound files too."""
    warning = _warning(content)
    # Zeros in place of lost data pass for data, and those that are left over for stray bytes.
    if "extraneous" in warning and (end := content.rfind(ZEROS + b"\xff\xd9")) > 0:
        warning = _warning(content[:end].rstrip(b"\0") + bytes(8) + b"\xff\xd9")
    return warning if _LOST_DATA.search(warning) else None


def _warning(content: bytes) -> str:
    try:
        # At an eighth of the size, which still reads every code.
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def unsupported_in_tiff(file: IO[bytes], has_opened: bool) -> str | None:
    """What it holds, if Pillow has refused a whole header, or would drop bands or misread the numbers."""
    tags: dict[int, Any] = {}
    with suppress(Exception):
        file.seek(0)
        start = file.read(8)
        directory = Tiff.ImageFileDirectory_v2(start + file.read(8) * (43 in start[2:4]))
        file.seek(directory.next)
        directory.load(file)
        tags = dict(directory)
    has_pixels = Tiff.STRIPOFFSETS in tags or Tiff.TILEOFFSETS in tags
    if not (has_pixels and Tiff.IMAGEWIDTH in tags):
        return None
    bands, (bits, *_) = tags.get(Tiff.SAMPLESPERPIXEL, 1), tags.get(Tiff.BITSPERSAMPLE, (1,))
    kind, extra = tags.get(Tiff.SAMPLEFORMAT, (1,))[0], tags.get(Tiff.EXTRASAMPLES, ())
    colours = _COLOURS.get(tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, 0), 0)
    # Old programs write RGBA without saying that the fourth is alpha.
    has_alpha = extra in _ALPHA or (not extra and (colours, bands, bits) == (3, 4, 8))
    is_planar = tags.get(Tiff.PLANAR_CONFIGURATION, 1) == 2
    is_cut = bits > 8 and bands > 1 and (has_alpha or is_planar or colours == 4)
    if has_opened and bands == colours + has_alpha and not is_cut and (kind, bits) not in ((2, 8), (1, 32)):
        return None
    compression = tags.get(Tiff.COMPRESSION, 1)
    packed = "" if compression in Tiff.COMPRESSION_INFO else f", under the compression {compression}"
    return f"{bands} band(s) of {_NUMBERS.get(kind, 'other ')}{bits}-bit values{packed}"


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
        raw: Any = retry_if_locked(lambda: io.FileIO(path)) if content is None else io.BytesIO(content)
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
        turn = _JPEG_UPRIGHT.get(_orientation(content)) if _METADATA in segments else None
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
