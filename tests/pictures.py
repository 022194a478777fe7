"""Image files for the tests."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def noise(seed, width=8, height=8):
    """A small random image, which is the same for the same seed."""
    pixels = np.random.default_rng(zlib.crc32(ascii(seed).encode())).integers(256, size=(height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def saved(name, image, **options):
    """Save the image, making its folder, and return its path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def tree(root, *names):
    """A different image under each name."""
    for name in names:
        saved(Path(root, name), noise(name))
    return Path(root)


def numbered(*folders, count=10):
    """File names from 000.png on, in each folder."""
    return [f"{folder}/{number:03}.png" for folder in folders for number in range(count)]


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path
