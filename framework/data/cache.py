"""Images converted once into files that every run, rank and worker maps into memory."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128

from framework.data.images import Images, MappedPixels, Pixels, channel_statistics
from framework.data.listing import Indices
from framework.host.files import HeldError, patiently, write_atomically

FORMAT = 2
SPARE_FOLDERS = 2


@dataclass
class Decoded:
    splits: dict[str, tuple[Pixels, Indices]]
    classes: list[str]
    official: bool


@dataclass
class Cached:
    splits: dict[str, Images]
    official: bool
    # Of the pixels and labels, so it is the same for every layout of the same data.
    fingerprint: str


def cached(folder: Path, decode: Callable[[], Decoded]) -> Cached:
    """Open the cache in `folder`, making it first if it is missing or damaged."""
    # Windows can't replace the files of a damaged cache while another job has them mapped.
    places = [folder, *(folder.with_name(f"{folder.name}-{n + 2}") for n in range(SPARE_FOLDERS))]
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        for place in places:
            with suppress(OSError, ValueError, KeyError, TypeError, EOFError):
                return _open_patiently(place)
        decoded = decode()
        for place in places[:-1]:
            with suppress(HeldError):
                _write(place, decoded)
                return _open_patiently(place)
        _write(places[-1], decoded)
        return _open_patiently(places[-1])


def _open_patiently(folder: Path) -> Cached:
    return patiently(lambda: _open(folder))


def _open(folder: Path) -> Cached:
    index = json.loads((folder / "index.json").read_bytes())
    if index["format"] != FORMAT:
        raise ValueError("a cache of another format is made again")
    splits = {}
    for name, size in index["sizes"].items():
        pixels, labels = MappedPixels(folder / f"{name}-pixels.npy"), np.load(folder / f"{name}-labels.npy")
        splits[name] = Images(pixels, labels, np.arange(size), index["classes"], index["mean"], index["std"])
    arrays = ((images.pixels[:], images.labels) for images in splits.values())
    if _checksum(index["fingerprint"], arrays) != index["checksum"]:
        raise ValueError("the files have changed")
    return Cached(splits, index["official"], index["fingerprint"])


def _checksum(fingerprint: str, splits: Iterable[tuple[Pixels, Indices]]) -> str:
    """Ties the fingerprint to the arrays, and is many times quicker to work out again at each start."""
    return _hashed(xxh3_128(fingerprint.encode()), splits)


def _hashed(digest: Any, splits: Iterable[tuple[Pixels, Indices]]) -> str:
    for pixels, labels in splits:
        digest.update(np.ascontiguousarray(pixels).data)
        digest.update(np.ascontiguousarray(labels).data)
    return str(digest.hexdigest())


def _write(folder: Path, decoded: Decoded) -> None:
    folder.mkdir(exist_ok=True)
    for name, (pixels, labels) in decoded.splits.items():
        for part, array in ("pixels", pixels), ("labels", labels):
            with write_atomically(folder / f"{name}-{part}.npy") as file:
                np.save(file, array)
    mean, std = channel_statistics(decoded.splits["train"][0])
    fingerprint = _hashed(hashlib.sha256(), decoded.splits.values())
    index: dict[str, Any] = {
        "format": FORMAT,
        "sizes": {name: len(labels) for name, (_, labels) in decoded.splits.items()},
        "classes": decoded.classes,
        "mean": mean,
        "std": std,
        "official": decoded.official,
        "fingerprint": fingerprint,
        "checksum": _checksum(fingerprint, decoded.splits.values()),
    }
    # Last: its presence says that the rest is whole.
    with write_atomically(folder / "index.json") as file:
        file.write(json.dumps(index, indent=2).encode())
