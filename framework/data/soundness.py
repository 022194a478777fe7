"""What Pillow does not tell: that it would misread a sound TIFF, or has made up a part of a JPEG."""

import re
from contextlib import suppress
from typing import IO, Any

import simplejpeg  # type: ignore[import-untyped]
from PIL import TiffImagePlugin as Tiff

ZEROS = bytes(256)
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
# By photometric interpretation.
_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_ALPHA = (1,), (2,)
_NUMBERS = {1: "", 2: "signed ", 3: "float "}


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
