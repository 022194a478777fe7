"""A digest of a run's data, by which a resume detects that it has changed.

Another machine may round floats, or decode pixels, otherwise. That changes most blocks, each by a little.

Run folders keep these for ever. To record something in another way, give it another key.
"""

import copy
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from xxhash import xxh3_64

from framework.data.listing import Indices, size_of
from framework.data.sources.arrays import MOST_CHECKED_BYTES
from framework.host.resources import Mappings
from framework.loader.pickling import PrivateCopy
from framework.loader.rng import Generators, derive_seed, isolated, random_bits
from framework.loader.tree import children_of

# Counted in numbers, as neither seconds nor bytes are the same on every machine.
BUDGET = 2**23
MOST_FIELDS = 10
# Absolute, or with a file's extension, or three names deep.
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?/.*|[^:\n]*\.[A-Za-z]\w{0,7}|[A-Za-z][\w.-]*(/[\w.-]+){2,}")
Fields = Iterable[tuple[str, Any]]

SPREAD_ROWS = 512

MOST_BLOCKS, VALUES_AT_A_TIME = 16, 2**18

FORMAT = 1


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
        random_bits(derive_seed("fingerprint"), 0, len(values) // 8)
        .astype("<u8")
        .view(np.int8)
        .astype(np.int16)
        * 2
        + 1
    )
    sums = np.einsum("bij,bij->bj", values.reshape(blocks, -1, 16), weights.reshape(blocks, -1, 16)) / 148
    return {"exact": exact.hexdigest()[:16], "sums": sums.tolist(), "slack": 2 * float(noise)}


def held_by(dataset: Any, rows: Indices, name: str = "", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """What has an entry for each sample, with the `rows` that the split takes from it."""
    if isinstance(dataset, Subset):
        rows = np.asarray(take(dataset.indices, rows), np.int64) % (size_of(dataset.dataset) or 1)
        yield from held_by(dataset.dataset, rows, name, depth)
    elif isinstance(dataset, ConcatDataset):
        owners = np.searchsorted(dataset.cumulative_sizes, rows, "right")
        order = np.argsort(owners, kind="stable")
        shares = np.split(rows[order], np.searchsorted(owners[order], range(1, len(dataset.datasets))))
        for part, end, share in zip(dataset.datasets, dataset.cumulative_sizes, shares, strict=True):
            yield from held_by(part, share - end + (size_of(part) or 0), name, depth) if len(share) else ()
    elif isinstance(dataset, list | tuple | np.ndarray | Tensor):
        yield name.lstrip(".") or "dataset", (dataset, rows)
    else:
        # A cache may start as np.empty, which holds anything.
        waiting = [part for part in children_of(dataset) if not re.search("cache|buffer", part[0])]
        for label, value in {id(value): (label, value) for label, value in waiting}.values():
            yield from _found_in(value, len(dataset), rows, name + label, depth)


def _found_in(value: Any, size: int, rows: Indices, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim > 0)
    wrapped = isinstance(value, Dataset) or (
        hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
    )
    if listed and len(value) == size:
        yield from held_by(value, rows, name, depth)
    elif isinstance(value, list | tuple | dict):
        for label, entry in entries_of(value) if len(value) <= MOST_FIELDS and depth >= 0 else ():
            yield from _found_in(entry, size, rows, name + label, depth - 1)
    elif wrapped and not listed and depth > 0 and not isinstance(value, IterableDataset) and size_of(value):
        yield from held_by(value, all_rows(value), name, depth - 1)


def all_rows(dataset: Any) -> Indices:
    size = len(dataset)
    return np.arange(0, size, 1 if size <= BUDGET // 4 else size // SPREAD_ROWS, dtype=np.int64)


def take(held: Any, rows: Indices) -> Any:
    return held[rows] if isinstance(held, np.ndarray | Tensor) else [held[row] for row in rows.tolist()]


def whole_digests(dataset: Any) -> dict[str, Any]:
    found = grouped(held_by(dataset, np.arange(len(dataset))))
    return {
        name: _digest(pieces) for name, pieces in found.items() if all(_is_at_hand(one) for one, _ in pieces)
    }


def arrays_that_differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in old if name in new and _differ(old[name], new[name])]


def _is_at_hand(held: Any) -> bool:
    """A large file is read beside training, if it holds the inputs."""
    if not (isinstance(held, np.ndarray | Tensor) and is_numeric(held)):
        return False
    address = held.data_ptr() if isinstance(held, Tensor) else held.ctypes.data
    return held.nbytes <= MOST_CHECKED_BYTES or not (
        isinstance(held, np.memmap) or Mappings().file_behind(address, 1)
    )


def _differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if len(old["blocks"]) != len(new["blocks"]):
        return True
    changed = [(a, b) for a, b in zip(old["blocks"], new["blocks"], strict=True) if a[0] != b[0]]
    is_everywhere = 2 * len(changed) > len(old["blocks"])
    if "rounding" not in old or "rounding" not in new:
        return bool(changed)
    rounding = max(old["rounding"][is_everywhere], new["rounding"][is_everywhere])
    return any(abs(a[1] - b[1]) >= rounding * max(a[2], b[2], 1e-30) for a, b in changed)


def _digest(pieces: list[tuple[Any, Indices]]) -> dict[str, Any]:
    """For each block, a hash. Of floats and pixels also a weighted sum, and what its rounding scales with."""
    first = as_array(pieces[0][0][:1])
    total, step = sum(len(rows) for _, rows in pieces), max(1, VALUES_AT_A_TIME // max(1, first.size))
    is_rounded = first.dtype.kind == "f" or (
        first.dtype == np.uint8 and first.size >= 64 and first.max() > 32
    )
    count = max(1, min(MOST_BLOCKS, total, total * first.size // 4096))
    hashes, sums, passed = [xxh3_64() for _ in range(count)], np.zeros((count, 2)), 0
    for held, rows in pieces:
        owners, passed = (passed + np.arange(len(rows))) * count // total, passed + len(rows)
        for block in np.unique(owners).tolist():
            own = rows[owners == block]
            for start in range(0, len(own), step):
                values = np.ascontiguousarray(as_array(held[own[start : start + step]])).reshape(-1)
                if is_rounded:
                    sums[block] += _sums(values, start // step)
                hashes[block].update((values.astype("<i8") if values.dtype.kind == "i" else values).data)
    if not is_rounded:
        return {"blocks": [[one.hexdigest()[:8]] for one in hashes]}
    blocks = [
        [one.hexdigest()[:8], float(f"{a:.10g}"), float(f"{math.sqrt(b):.3g}")]
        for one, (a, b) in zip(hashes, sums, strict=True)
    ]
    # Where some blocks differ, and where most do. Decoders differ by one level.
    return {"blocks": blocks, "rounding": {1: [0, 5], 2: [2e-4, 2e-2]}.get(first.itemsize, [4e-7, 2e-4])}


def _sums(values: NDArray[Any], number: int) -> tuple[float, float]:
    flat, is_pixels = torch.from_numpy(values).float(), values.dtype == np.uint8
    if not is_pixels:
        # Or a column of large numbers would drown the others.
        flat = flat.nan_to_num(1e3, 1e30, -1e30)
        flat = flat.abs().log1p_().copysign_(flat)
    flat = flat.double()
    weighted = sum(float(part @ _weights()[: len(part)]) for part in flat.split(VALUES_AT_A_TIME))
    return weighted * (1 + number % 61 / 61), len(flat) if is_pixels else float(flat @ flat)


@cache
def _weights() -> Tensor:
    """Of either sign, and none near zero."""
    drawn = random_bits(derive_seed("whole"), 0, VALUES_AT_A_TIME // 8).astype("<u8").view(np.int8) / 256
    return torch.from_numpy(drawn + np.where(drawn < 0, -0.5, 0.5))


def fingerprint_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    exact = {side["built_in"] for side in (before, now) if "built_in" in side}
    lines = ["the images or labels differ"] * (len(exact) > 1)
    was, are = before.get("splits", {}), now.get("splits", {})
    for split in {**was, **are} if was and are else ():
        old, new = was.get(split), are.get(split)
        if old is None or new is None:
            lines.append(f"{split}: it is {'new' if old is None else 'gone'}")
        elif old.get("size") and new.get("size") and old["size"] != new["size"]:
            lines.append(f"{split}: {old['size']:,} samples before, {new['size']:,} now")
        else:
            names = _changed(old, new, "held") or arrays_that_differ(
                old.get("whole", {}), new.get("whole", {})
            )
            names = names or _changed(old, new, "samples")
            lines += [f"{split}: the content of `{name}` differs" for name in names]
    return lines


def _changed(old: Mapping[str, Any], new: Mapping[str, Any], part: str) -> list[str]:
    def differ(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
        distance = max(map(math.dist, a.get("sums", ()), b.get("sums", ())), default=0)
        return bool(a["exact"] != b["exact"] or distance > max(a.get("slack", 0), b.get("slack", 0)))

    known = new.get(part, {})
    return [
        name for name, digest in old.get(part, {}).items() if name in known and differ(digest, known[name])
    ]


def of_held(dataset: Any) -> dict[str, Any]:
    fields: list[tuple[str, Any]] = []
    for name, pieces in grouped(held_by(dataset, all_rows(dataset))).items():
        first, total = pieces[0][0][int(pieces[0][1][0])], sum(len(rows) for _, rows in pieces)
        flat = is_numeric(pieces[0][0])
        cost = sum(cost_of(leaf, 0 if flat else 200) for _, leaf in leaves_of(name, first)) or 1
        # Every row where that is cheap, and otherwise evenly spread ones.
        step = 1 if total * cost <= BUDGET else -(-total // min(SPREAD_ROWS, 1 + BUDGET // 8 // cost))
        passed = 0
        for held, rows in pieces:
            rows, passed = rows[-passed % step :: step], passed + len(rows)
            if flat and cost <= BUDGET:
                fields.append((name, as_array(take(held, rows))))
            else:
                fields += [field for row in rows.tolist() for field in leaves_of(name, held[row])]
    return {name: digest_of(leaves) for name, leaves in grouped(fields).items()}


def of_samples(dataset: Any, count: int, unsteady: set[str]) -> dict[str, Any]:
    """Fields that differ between two reads are added to `unsteady`, and left out."""

    def read() -> dict[str, Any]:
        fields: list[tuple[str, Any]] = []
        for index in sorted({(len(dataset) - 1) * number // (count - 1) for number in range(count)}):
            generators.seed(derive_seed("fingerprint", index))
            sample = private[index]
            # A copy, as the dataset may fill the same buffer for the next.
            fields += [(name, copy.copy(leaf)) for name, leaf in leaves_of("sample", sample, images=True)]
        return {name: digest_of(leaves, decoded=True) for name, leaves in grouped(fields).items()}

    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        private = PrivateCopy.copy_of(dataset)
        first, second = read(), read()
    unsteady.update(name for name in first if first[name] != second.get(name))
    return {name: digest for name, digest in first.items() if name not in unsteady}
