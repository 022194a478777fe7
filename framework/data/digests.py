"""Digests of samples that stay the same under rounding, and when their files move."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.loader.keys import key, random_bits

# Counted in numbers, as neither seconds nor bytes are the same on every machine.
BUDGET = 2**23
MOST_FIELDS = 10
# Absolute, or with a file's extension, or three names deep.
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?/.*|[^:\n]*\.[A-Za-z]\w{0,7}|[A-Za-z][\w.-]*(/[\w.-]+){2,}")
Fields = Iterable[tuple[str, Any]]


def grouped(fields: Fields) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for name, value in fields:
        groups[name].append(value)
    return {name: groups[name] for name in list(groups)[:MOST_FIELDS]}


def entries_of(value: Any) -> Fields:
    if isinstance(value, Mapping):
        return sorted(((f"[{_text(name)[:40]!r}]", value[name]) for name in value), key=lambda one: one[0])
    return ((f"[{number if len(value) <= 8 else ':'}]", entry) for number, entry in enumerate(value))


def leaves_of(name: str, value: Any, images: bool = False) -> Iterator[tuple[str, Any]]:
    """One sample's text, and its numbers as arrays of one row. Other objects are left out."""
    if isinstance(value, np.ndarray | np.generic) and not is_numeric(value):
        value = value.tolist()
    if isinstance(value, str | bytes | int | PurePath | None):
        yield name, _text(value)
    elif isinstance(value, float) or is_numeric(value):
        yield name, as_array(value)[None]
    elif isinstance(value, Mapping | list | tuple) or is_dataclass(value):
        for label, entry in entries_of(vars(value) if is_dataclass(value) else value):
            yield from leaves_of(name + label, entry, images)
    elif images and hasattr(value, "__array_interface__"):
        yield name, np.asarray(value)[None]


def is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(issubclass(kind, int | float | np.number) for kind in set(map(type, value)))
    return (
        value.dtype.kind in "biufc" if isinstance(value, np.ndarray | np.generic) else torch.is_tensor(value)
    )


def _text(value: Any) -> str:
    """Of a path, only the file's name, which a move keeps."""
    text = value.hex() if isinstance(value, bytes) else str(value).replace("\\", "/")
    is_path = "/" in text and (isinstance(value, PurePath) or (len(text) < 1024 and _PATH.fullmatch(text)))
    return text.rstrip("/").rpartition("/")[2] if is_path else text


def as_array(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = (value.half() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    # An empty list would count as floats.
    array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def cost_of(leaf: Any, overhead: int) -> int:
    return len(leaf) + overhead if isinstance(leaf, str) else int(leaf.size) + 2 * overhead


def digest_of(leaves: list[Any], decoded: bool = False) -> dict[str, Any]:
    """A hash of what is exact. Of the rest, sums that lie about as far apart as two versions of it do."""
    arrays = [leaf for leaf in leaves if not isinstance(leaf, str)]
    outline = [leaf if isinstance(leaf, str) else leaf.shape for leaf in leaves]
    exact = hashlib.sha256(json.dumps(outline).encode())
    step = 1 + sum(array.size for array in arrays) // (BUDGET + 1)
    numbers = np.concatenate([array.reshape(-1)[::step] for array in arrays] or [np.zeros(0, np.int64)])
    pictures = any(array.ndim > 2 or math.prod(array.shape[1:]) >= 64 for array in arrays)
    # Labels and masks are uint8 too, but their values are small.
    pixels = pictures and numbers.dtype == np.uint8 and numbers.max(initial=0) > 32
    if not pixels and numbers.dtype.kind != "f":
        exact.update(numbers.astype("<i8").tobytes())
        return {"exact": exact.hexdigest()[:16]}
    blocks = 4 if pixels else 1
    values = np.zeros(-(-len(numbers) // (16 * blocks)) * 16 * blocks)
    values[: len(numbers)] = numbers
    # NaN, infinity and stand-ins for them would drown the rest.
    odd = np.flatnonzero(~((values > -1e30) & (values < 1e30)))
    exact.update(np.stack([odd, values[odd] > 0, values[odd] < 0]).astype("<i8").tobytes())
    values[odd] = 0
    is_picture = pixels or (pictures and decoded)
    if not is_picture:
        # Or a column of large numbers would drown the others.
        values = np.copysign(np.log1p(np.abs(values)), values)
    noise = (4e-3 if numbers.itemsize == 2 else 3e-5) * math.sqrt(np.einsum("i,i", values, values))
    if is_picture:
        # JPEG decoders differ by one level, which a sample may have scaled.
        noise = (1 if pixels else 0.02 * np.abs(values).max(initial=0)) * math.sqrt(len(values) / blocks)
    # Odd numbers from -255 to 255, whose standard deviation is 148.
    weights = (
        random_bits(key("fingerprint"), 0, len(values) // 8).astype("<u8").view(np.int8).astype(np.int16) * 2
        + 1
    )
    sums = np.einsum("bij,bij->bj", values.reshape(blocks, -1, 16), weights.reshape(blocks, -1, 16)) / 148
    return {"exact": exact.hexdigest()[:16], "sums": sums.tolist(), "slack": 2 * float(noise)}
