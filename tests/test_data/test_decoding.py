"""An image file gives what a viewer shows, or an error that names it."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from file_rules import held, refuse, ruled_by
from framework.data.decode import SUFFIXES, open_image
from framework.data.listing import UnreadableSampleError
from framework.host import files
from pictures import cut_in_half, noise, saved
from support import write

RED, WHITE = (200, 30, 40), (255, 255, 255)
FORMATS = [name for name, suffixes in SUFFIXES.items() if suffixes[0] in Image.registered_extensions()]


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def of_numbers(dtype, first, *others):
    values = np.full((8, 8), first, dtype)
    values[1, : len(others)] = others
    return Image.fromarray(values)


def inks_profile():
    """An ICC profile in which any mix of inks without black prints as a middle grey."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + bytes([128, 128, 128, 0, 128, 128] * 8) + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


SHOWN = {
    "cmyk.jpg": (flat("RGB", RED).convert("CMYK"), {}, RED),
    "cmyk.tif": (flat("CMYK", (0, 0, 0, 255)), {}, (0, 0, 0)),
    "profile.jpg": (flat("CMYK", (0, 255, 255, 0)), {"icc_profile": inks_profile()}, (119, 119, 119)),
    "broken-profile.jpg": (flat("RGB", RED).convert("CMYK"), {"icc_profile": b"nonsense"}, RED),
    "palette.png": (palette(), {}, RED),
    "palette.gif": (palette(), {}, RED),
    "grey.jpg": (flat("L", 90), {}, 90),
    "bits.png": (flat("1", 1), {}, 255),
    "clear.png": (flat("RGBA", (0, 0, 0, 0)), {}, WHITE),
    "clear.webp": (flat("RGBA", (0, 0, 0, 0)), {"lossless": True}, WHITE),
    "half-clear.png": (flat("RGBA", (0, 0, 255, 128)), {}, (127, 127, 255)),
    "clear-grey.png": (flat("LA", (0, 0)), {}, 255),
    "clear-palette.gif": (palette(), {"transparency": 1, "optimize": False}, WHITE),
    "half-clear-palette.png": (palette(), {"transparency": bytes([255, 128])}, (227, 142, 147)),
    "clear-colour.png": (flat("RGB", RED), {"transparency": RED}, WHITE),
    "sixteen.png": (of_numbers(np.uint16, 100 * 257), {}, 100),
    "sixteen.pgm": (of_numbers(np.int32, 100 * 257), {}, 100),
    "big-endian.tif": (of_numbers(">u2", 100 * 257), {}, 100),
    "clear-sixteen.png": (of_numbers(np.uint16, 300), {"transparency": 300}, 255),
    "shares.tif": (of_numbers(np.float32, 0.4, np.nan, np.inf, 1.02), {}, 102),
    "levels.tif": (of_numbers(np.float32, 90), {}, 90),
    "signed.tif": (of_numbers(np.int32, 0, -1000, 3000), {}, 64),
    "animated.gif": (flat("RGB", RED), {"save_all": True, "append_images": [flat("RGB", "blue")]}, RED),
    "animated.png": (flat("RGB", RED), {"save_all": True, "append_images": [flat("RGB", "blue")]}, RED),
    "really-a-png.jpg": (flat("RGB", RED), {"format": "PNG"}, RED),
    "broken-exif.jpg": (flat("RGB", RED), {"exif": b"Exif\0\0nonsense"}, RED),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SHOWN)
def test_it_is_what_a_viewer_shows(name):
    image, options, colour = SHOWN[name]
    shown = open_image(saved(name, image, **options))
    assert shown.mode == ("L" if isinstance(colour, int) else "RGB")
    assert shown.getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it_upright(suffix, orientation):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
    # By where the standard says that the stored first row and column are.
    mirrored = upright[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(mirrored.T if orientation > 4 else mirrored)
    shown = open_image(saved(f"a.{suffix}", stored, exif=exif, lossless=True))
    np.testing.assert_allclose(shown.convert("L"), upright, atol=3)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_half_a_file_is_named_whatever_pillow_was_told(name, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    path = saved(f"a{SUFFIXES[name][0]}", noise(0, 64, 48))
    assert open_image(path).size == (64, 48)
    if lenient and name == "JPEG2000":
        return  # the exception that the manual states
    with pytest.raises(UnreadableSampleError, match=rf"^{path}: is damaged \(.+\)\. Replace or remove it"):
        open_image(cut_in_half(path))
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "is empty"),
        ("<html>404</html>", "holds no image"),
        ("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "holds no image"),
        ("BM", "is damaged"),
    ],
)
def test_what_is_no_image_is_named(content, problem):
    with pytest.raises(UnreadableSampleError, match=rf"^a\.jpg: {problem}"):
        open_image(write("a.jpg", content))


def test_a_missing_file_and_a_folder_are_named():
    Path("folder.jpg").mkdir()
    for name in "absent.jpg", "folder.jpg":
        with pytest.raises(UnreadableSampleError, match=f"^{name}: can't be read"):
            open_image(Path(name))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None if side == 100_000 else Image.MAX_IMAGE_PIXELS)
    path = saved("a.png", flat("L", 0))
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    message = f"a.png: has {side:,} x {side:,} pixels; the limit is 80,000,000."
    with pytest.raises(UnreadableSampleError, match=re.escape(message)):
        open_image(path)


def test_damage_anywhere_gives_an_image_or_a_named_fault(recwarn):
    rng, outcomes = np.random.default_rng(0), set()
    for name in FORMATS:
        whole = saved(path := Path(f"a{SUFFIXES[name][0]}"), noise(0)).read_bytes()
        for place in rng.integers(min(len(whole), 200), size=25):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
            try:
                outcomes.add(open_image(path).mode)
            except UnreadableSampleError as error:
                outcomes.add(str(error).replace(str(path), "named").partition(":")[0])
    assert outcomes - {"L"} == {"RGB", "named"}


@pytest.mark.windows
def test_a_held_file_is_waited_for_and_then_named(monkeypatch):
    monkeypatch.setattr(files, "RETRY_DELAYS", (0.01, 0.01))
    path, refusals = saved("a.png", flat("RGB", RED)), [True, True]
    with ruled_by(lambda _, name: name.endswith("a.png") and refusals and refusals.pop() and refuse(name)):
        assert open_image(path).getpixel((0, 0)) == RED
        assert refusals == []
    with held("backup", path), pytest.raises(UnreadableSampleError, match="close the program that holds it"):
        open_image(path)
