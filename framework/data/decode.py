"""Decodes image files as a viewer would show them, and refuses those that are damaged or too large."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL import TiffImagePlugin as Tiff
from PIL.JpegImagePlugin import JpegImageFile

from framework.data import turbojpeg
from framework.data.listing import UnreadableSampleError
from framework.host.files import retry_if_locked, why_unreadable

# H x W x RGB.
Rgb = NDArray[np.uint8]
# Left, top, right and bottom, in whole pixels.
Box = tuple[int, int, int, int]
# Picks a box, given the upright image's width and height.
BoxChooser = Callable[[int, int], Box]
# The values that become black and white, in an image of over 8 bits.
Levels = tuple[float, float]

# The formats that are read, by Pillow's names. It knows many more, and would run another program for EPS.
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
# Just below the size at which Pillow warns. Decoded, such an image takes 320 MB.
MAX_PIXELS = 80_000_000
# Decoders read a whole file into memory. TIFF is exempt, as its later pages are never read.
MAX_BYTES = 2**29
# What sets each EXIF orientation upright: in Pillow, and for an array (swap the axes, row step, column step).
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, (False, 1, -1)),
    3: (Image.Transpose.ROTATE_180, (False, -1, -1)),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, (False, -1, 1)),
    5: (Image.Transpose.TRANSPOSE, (True, 1, 1)),
    6: (Image.Transpose.ROTATE_270, (True, 1, -1)),
    7: (Image.Transpose.TRANSVERSE, (True, -1, -1)),
    8: (Image.Transpose.ROTATE_90, (True, -1, 1)),
}

# Levels come from these percentiles, so that a few dead or hot pixels don't decide them.
_LEVEL_PERCENTILES = 0.01, 99.99
# A share of the range that is added at each end, for the images that were not measured.
_LEVEL_MARGIN = 0.1
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}

# The number of colour channels, by photometric interpretation.
_TIFF_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_TIFF_ALPHA = (1,), (2,)
_TIFF_SAMPLE_FORMATS = {1: "", 2: "signed ", 3: "float "}

JPEG_MAGIC, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_BASELINE, _METADATA, _SCAN = 0xC0, 0xE1, 0xDA
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
# libjpeg can scale by other eighths too, but those are slower than decoding at full size.
_JPEG_DIVISORS = 8, 4, 2
# For a narrower image, simplejpeg may choose another scale than the one asked for.
_MIN_WIDTH_TO_CROP = 8


def open_image(path: Path, content: bytes | None = None, levels: Levels | None = None) -> Image.Image:
    """Decode a file, or its `content`, whatever its extension. An animation gives its first frame."""
    with image_opener(path, content) as reopen:
        values = high_depth_values(reopen) if levels else None
        image = reopen()
        if values is None:
            image.load()
        return as_displayed(image, levels, values)


@contextmanager
def image_opener(path: Path, content: bytes | None = None) -> Iterator[Callable[[], Image.Image]]:
    """Yield a function that opens the image, not yet loaded. Errors inside become UnreadableSampleError."""
    try:
        raw: Any = retry_if_locked(lambda: io.FileIO(path)) if content is None else io.BytesIO(content)
        file = _StrictFile(raw)
    except OSError as error:
        raise UnreadableSampleError(f"{path}: {why_unreadable(error)}") from None
    try:
        with file:
            yield lambda: _open_header(file, path)
    except (UnreadableSampleError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(path, "too many") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds
        reason = str(error).partition(" (")[0] or type(error).__name__
        raise UnreadableSampleError(f"{path}: is damaged ({reason}). Replace or remove it.") from None


class _StrictFile(io.BufferedReader):
    """Raises at an early end. Any library may set LOAD_TRUNCATED_IMAGES, and Pillow then pads the image."""

    may_reach_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data and ImageFile.LOAD_TRUNCATED_IMAGES and not self.may_reach_end:
            raise OSError("image file is truncated")
        return data


def _open_header(file: _StrictFile, path: Path) -> Image.Image:
    """Open the image without Image.open, whose size limit is a mutable global and at first only warns."""
    size, _ = file.seek(0, io.SEEK_END), file.seek(0)
    start = file.peek(16)[:16]
    # `accepts` returns text if this Pillow was built without the format.
    reader = next((reader for reader, accepts in _readers() if start and accepts(start) is True), None)
    if reader is None:
        known = "JPEG, PNG or another format that can be read"
        problem = f"holds no image in {known}. Convert" if start else "is empty. Replace"
        raise UnreadableSampleError(f"{path}: {problem} or remove it.")
    if getattr(reader, "format", None) == "TIFF":
        image = _open_tiff(reader, file, path)
    elif size > MAX_BYTES:
        raise UnreadableSampleError(f"{path}: has {size:,} bytes; the limit is {MAX_BYTES:,}. Save it again.")
    else:
        content = file.read() if start.startswith(b"\xff\xd8") else b""
        file.seek(0)
        image = reader(file, "")
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(path, f"{image.width:,} x {image.height:,}")
    if image.format in ("JPEG", "MPO") and (damage := _jpeg_damage(content)):
        raise ValueError(damage)
    # That decoder reads past the end of an intact file too.
    file.may_reach_end = image.format == "JPEG2000"
    return image


@functools.cache
def _readers() -> list[tuple[Callable[..., Image.Image], Any]]:
    Image.init()
    return [Image.OPEN[name] for name in SUFFIXES if name in Image.OPEN]


def _too_large(path: Path, size: str) -> UnreadableSampleError:
    return UnreadableSampleError(f"{path}: has {size} pixels; the limit is {MAX_PIXELS:,}. Scale it down.")


def _open_tiff(reader: Callable[..., Image.Image], file: _StrictFile, path: Path) -> Image.Image:
    try:
        image = reader(file, "")
    except Exception:
        _refuse_unsupported_tiff(file, path, has_opened=False)
        raise
    _refuse_unsupported_tiff(file, path, has_opened=True)
    return image


def _refuse_unsupported_tiff(file: _StrictFile, path: Path, has_opened: bool) -> None:
    """Describe a TIFF that Pillow refused despite a whole header, or that it would misread."""
    place = file.tell()
    tags: dict[int, Any] = {}
    with suppress(Exception):
        file.seek(0)
        start = file.read(8)
        directory = Tiff.ImageFileDirectory_v2(start + file.read(8) * (43 in start[2:4]))
        file.seek(directory.next)
        directory.load(file)
        tags = dict(directory)
    file.seek(place)
    has_pixels = Tiff.STRIPOFFSETS in tags or Tiff.TILEOFFSETS in tags
    if not (has_pixels and Tiff.IMAGEWIDTH in tags):
        return
    bands, (bits, *_) = tags.get(Tiff.SAMPLESPERPIXEL, 1), tags.get(Tiff.BITSPERSAMPLE, (1,))
    kind, extra = tags.get(Tiff.SAMPLEFORMAT, (1,))[0], tags.get(Tiff.EXTRASAMPLES, ())
    colours = _TIFF_COLOURS.get(tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, 0), 0)
    # Old programs write RGBA without saying that the fourth is alpha.
    has_alpha = extra in _TIFF_ALPHA or (not extra and (colours, bands, bits) == (3, 4, 8))
    is_planar = tags.get(Tiff.PLANAR_CONFIGURATION, 1) == 2
    is_cut = bits > 8 and bands > 1 and (has_alpha or is_planar or colours == 4)
    if has_opened and bands == colours + has_alpha and not is_cut and (kind, bits) not in ((2, 8), (1, 32)):
        return
    compression = tags.get(Tiff.COMPRESSION, 1)
    packed = "" if compression in Tiff.COMPRESSION_INFO else f", under the compression {compression}"
    content = f"{bands} band(s) of {_TIFF_SAMPLE_FORMATS.get(kind, 'other ')}{bits}-bit values{packed}"
    hint = "Convert it to grey or RGB, or stack all bands in an array, for data.source=arrays."
    raise UnreadableSampleError(f"{path}: is a TIFF with {content}, which is unsupported. {hint}")


def as_displayed(image: Image.Image, levels: Levels | None, values: Any) -> Image.Image:
    """Make the image upright, opaque over white, and 8-bit. `values` are its high-depth values, if read."""
    turn = None
    # A viewer shows an image whose EXIF is broken. ImageOps.exif_transpose would fail on it.
    with suppress(Exception):
        turn = _ORIENTATIONS.get(_orientation(image))
    if values is None and _is_high_depth_grey(image):
        values = np.asarray(image).astype(np.float32)
    if values is not None:
        image = _to_8_bits(image, values, levels)
    elif image.mode == "CMYK" and isinstance(profile := image.info.get("icc_profile"), bytes):
        image = transform.apply(image) if (transform := _cmyk_to_rgb(profile)) else image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if image.mode != mode:
        image = image.convert(mode)
    return image if turn is None else image.transpose(turn[0])


def _orientation(image: Image.Image) -> Any:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


@functools.lru_cache(8)
def _cmyk_to_rgb(profile: bytes) -> Any:
    """The transform for an ICC profile. None for a broken profile, which viewers ignore too."""
    with suppress(Exception):
        from PIL import ImageCms

        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    return None


def high_depth_values(reopen: Callable[[], Image.Image]) -> NDArray[np.float32] | None:
    """The values of an image of over 8 bits, else None. `reopen` comes from `image_opener`."""
    if _is_high_depth_grey(image := reopen()):
        return np.asarray(image).astype(np.float32)
    tiles: list[Any] = list(getattr(image, "tile", ()))
    if image.mode != "RGB" or not tiles or not all(_raw_mode(tile)[:-1] == "RGB;16" for tile in tiles):
        return None
    # Pillow keeps only the high bytes of 16-bit colour. Given the other byte order, it keeps the low ones.
    high, again = np.asarray(image).astype(np.float32), reopen()
    vars(again)["tile"] = [_for_low_bytes(tile) for tile in tiles]
    return np.asarray(256 * high + np.asarray(again), np.float32)


def _is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _raw_mode(tile: Any) -> str:
    return str(tile[3] if isinstance(tile[3], str) else (tile[3] or [""])[0])


def _for_low_bytes(tile: Any) -> Any:
    mode = f"RGB;16{_OTHER_BYTE_ORDER[_raw_mode(tile)[-1]]}"
    arguments = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def range_of(values: NDArray[np.float32]) -> Levels | None:
    """The range of an image's values, without outliers and no-data marks."""
    # GIS programs fill what has no data with the lowest float, or with one of these.
    known = values[(np.abs(values) < 1e30) & ~np.isin(values, (-9999, -32767, -32768, -99999))]
    if not known.size:
        return None
    low, high = np.percentile(known, _LEVEL_PERCENTILES).tolist()
    return low, high


def common_levels(ranges: Iterable[Levels], example: Image.Image) -> Levels:
    """Levels for images with these ranges: the conventional ones, if the images span half of those."""
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    usual = _conventional_levels(example, low, high)
    if usual and 2 * (high - low) >= usual[1] - usual[0]:
        return usual
    margin = _LEVEL_MARGIN * (high - low) or 1.0
    return float(f"{max(0.0, low - margin) if low >= 0 else low - margin:.7g}"), float(f"{high + margin:.7g}")


def _conventional_levels(image: Image.Image, low: float, high: float) -> Levels | None:
    """The usual black and white for this kind of image and range of values, if there are any."""
    if image.mode not in ("I", "F") or (image.mode, image.format) in (("I", "PPM"), ("I", "PNG")):
        return 0.0, 65535.0
    if image.mode == "F" and low > -0.5 and high < 1.5:
        return 0.0, 1.0
    return (0.0, 255.0) if low >= 0 and high <= 255 else None


def _to_8_bits(image: Image.Image, values: NDArray[np.float32], levels: Levels | None) -> Image.Image:
    """Scale by `levels`, or else by the image's own range. Pillow's conversion would clip at 255."""
    if levels is None:
        finite = values[np.isfinite(values)]
        own = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        levels = _conventional_levels(image, *own) or own
    black, white = levels
    with np.errstate(over="ignore"):
        shares = np.nan_to_num((values - black) / (white - black or 1)).clip(0, 1)
    if "transparency" in image.info and values.ndim == 2:
        shares[values == image.info["transparency"]] = 1
    return Image.fromarray((shares * 255).round().astype(np.uint8))


def decode_jpeg_crop(
    content: bytes, choose: BoxChooser, min_size: tuple[int, int], is_intact: bool = False
) -> Rgb | None:
    """Decode the box that `choose` picks, scaled down as far as `min_size` (height, width) allows.

    Returns None if Pillow has to read the file. Unless it is known to be intact, all of its rows are decoded,
    since any may be damaged.
    """
    try:
        segments = _segments(content)
        frame = content[segments.get(_BASELINE, slice(0))]
        # simplejpeg would release the GIL for this, and it has passed the header of an intact file before.
        if frame and is_intact:
            height, width = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
        else:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            if colours not in ("YCbCr", "Gray"):
                return None
        orientation = int(_orientation(JpegImageFile(io.BytesIO(content)))) if _METADATA in segments else 1
    except MemoryError:
        raise
    except Exception:  # a header that is odd in any way is left to Pillow
        return None
    if width * height > MAX_PIXELS:
        return None
    turn = _ORIENTATIONS.get(orientation)
    swaps, down, across = turn[1] if turn else (False, 1, 1)
    left, top, right, bottom = choose(height, width) if swaps else choose(width, height)
    room = min((bottom - top) // min_size[0], (right - left) // min_size[1])
    divisor = next((one for one in _JPEG_DIVISORS if one <= room), 1)
    # From here on, the box is in the scaled image.
    left, top, right, bottom = ((side + divisor // 2) // divisor for side in (left, top, right, bottom))
    size = -(-height // divisor), -(-width // divisor)
    rows = _as_stored(top, bottom, size[swaps], down)
    columns = _as_stored(left, right, size[not swaps], across)
    rows, columns = (columns, rows) if swaps else (rows, columns)
    if not (rows and columns):
        return None
    pixels, is_one_scan = None, _is_one_scan(frame, content[segments[_SCAN]])
    if is_one_scan and width >= _MIN_WIDTH_TO_CROP:
        read = rows if is_intact else range(rows.start, size[0])
        # A block spans 8 columns times the largest of the channels' horizontal sampling factors.
        block = 8 * (max(frame[11::3]) >> 4) // divisor
        pixels = turbojpeg.decode_region(content, divisor, size[1], block, read, columns)
    if pixels is None:
        # Colour is interpolated from the row below.
        needed = (rows.stop + 3) * divisor
        is_shortened = is_intact and is_one_scan and needed < height
        try:
            pixels = simplejpeg.decode_jpeg(
                _with_height(content, segments, needed) if is_shortened else content,
                min_height=needed // divisor if is_shortened else size[0],
                min_width=size[1],
                # In a shortened file, libjpeg warns of the rows that it did not expect.
                strict=not is_shortened,
            )[rows.start :, columns.start : columns.stop]
        except ValueError:
            return None
    crop: Rgb = pixels[: len(rows)]
    return (crop.swapaxes(0, 1) if swaps else crop)[::down, ::across]


def _as_stored(start: int, stop: int, length: int, step: int) -> range:
    """Where these lines of the upright image are in the file, which is mirrored if `step` is -1."""
    return range(length)[::step][start:stop][::step]


def _segments(content: bytes) -> dict[int, slice]:
    """The header's segments by marker, up to the first scan's data."""
    found, start = dict[int, slice](), 2
    while _SCAN not in found:
        lead, marker = content[start : start + 2]
        # The other markers have no length after them.
        if lead != 0xFF or not (0xC0 <= marker < 0xD0 or _SCAN <= marker < 0xFF):
            raise ValueError("no segment starts here")
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        found[marker], start = slice(start, end), end
    return found


def _is_one_scan(frame: bytes, scan: bytes) -> bool:
    """Whether a baseline file's first scan has every channel and all detail, so that rows can be skipped."""
    return bool(frame) and scan[4] == frame[9] and scan.endswith(b"\0\x3f\0")


def _with_height(content: bytes, segments: dict[int, slice], height: int) -> bytearray:
    """The file with a header that claims only this height, so that decoding stops there."""
    shorter, at = bytearray(content), segments[_BASELINE].start + 5
    shorter[at : at + 2] = height.to_bytes(2)
    return shorter


def _jpeg_damage(content: bytes) -> str | None:
    """libjpeg's warning of lost data, which Pillow hides. Not that of stray bytes: intact files give it."""
    warning = _libjpeg_warning(content)
    # Zeros that replace lost data decode as data, and the surplus gives only the stray-bytes warning.
    if "extraneous" in warning and (end := content.rfind(bytes(256) + JPEG_END)) > 0:
        warning = _libjpeg_warning(content[:end].rstrip(b"\0") + bytes(8) + JPEG_END)
    return warning if _LOST_DATA.search(warning) else None


def _libjpeg_warning(content: bytes) -> str:
    try:
        # At an eighth of the size, which still reads every code.
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""
