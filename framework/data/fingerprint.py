"""A fingerprint of a run's data, by which a resume detects that the data has changed.

A built-in source gives its own. A user's dataset gets three kinds of digest: "held", of the lists and arrays
in its attributes; "whole", of every value of those arrays; and "samples", of a few samples as it returns
them. Another machine may round floats or decode pixels differently, so those are compared by sums with a
tolerance.

Run folders keep fingerprints for ever. To record something in another way, give it another key.
"""

import copy
import gc
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from xxhash import xxh3_64

from framework.data.listing import Indices, size_of
from framework.data.sources.arrays import MAX_CHECKED_BYTES
from framework.host.processes import CAN_LIST_HANDLES, open_handles
from framework.host.resources import Mappings
from framework.loader.dataset_copies import PrivateCopy
from framework.loader.rng import Generators, derive_seed, isolated, random_bits
from framework.loader.tree import children_of

FORMAT = 1
OTHER_CONTENT = "the images or labels differ"

# How many numbers are digested of each field. Not seconds or bytes, which differ between machines.
_BUDGET = 2**23
_MAX_FIELDS = 10
# How many evenly spaced rows are taken of a field that is over the budget.
_SPREAD_ROWS = 512
_MAX_BLOCKS, _CHUNK_VALUES = 16, 2**18
# Text that looks like a path: absolute, or with a file's extension, or three names deep.
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?/.*|[^:\n]*\.[A-Za-z]\w{0,7}|[A-Za-z][\w.-]*(/[\w.-]+){2,}")

# Named values. A name may come several times.
_Fields = Iterable[tuple[str, Any]]
# A list or array with an entry for each sample, and the rows that a split takes from it.
_Column = tuple[Any, Indices]


class _OpenedSource(Protocol):
    """As much of `source.DataSplits` as is needed here."""

    splits: dict[str, Any]
    facts: dict[str, Any]


def data_fingerprint(source: _OpenedSource) -> dict[str, Any]:
    """Fingerprint the data. Call it before anything else reads a sample, which may change the dataset."""
    splits: dict[str, dict[str, Any]] = {name: {"size": size_of(one)} for name, one in source.splits.items()}
    if "fingerprint" in source.facts:
        groups = {"groups": source.facts["groups"]["fingerprint"]} if "groups" in source.facts else {}
        return {"format": FORMAT, "built_in": source.facts["fingerprint"], "splits": splits, **groups}
    unstable: set[str] = set()
    for name, dataset in source.splits.items():
        if not isinstance(dataset, IterableDataset):
            handles = open_handles()
            # If the dataset is broken, training will report that, with its place.
            with suppress(Exception):
                splits[name]["held"] = _digest_columns(dataset)
            with suppress(Exception):
                splits[name]["samples"] = _digest_samples(dataset, 8 if name == "train" else 2, unstable)
            if open_handles() - handles or not CAN_LIST_HANDLES:
                gc.collect()  # LMDB opens only once in a process
    rounded = json.loads(json.dumps(splits), parse_float=lambda text: float(f"{float(text):.6g}"))
    for name, dataset in source.splits.items():
        with suppress(Exception):
            if "held" in rounded[name]:
                rounded[name]["whole"] = _digest_whole_arrays(dataset)
    return {"format": FORMAT, "splits": rounded}


def fingerprint_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each difference between two fingerprints."""
    exact = {side["built_in"] for side in (before, now) if "built_in" in side}
    lines = [OTHER_CONTENT] * (len(exact) > 1)
    if before and before.get("groups") != now.get("groups"):
        lines.append("the groups differ")
    old_splits, new_splits = before.get("splits", {}), now.get("splits", {})
    for split in {**old_splits, **new_splits} if old_splits and new_splits else ():
        old, new = old_splits.get(split), new_splits.get(split)
        if old is None or new is None:
            lines.append(f"{split}: it is {'new' if old is None else 'gone'}")
        elif old.get("size") and new.get("size") and old["size"] != new["size"]:
            lines.append(f"{split}: {old['size']:,} samples before, {new['size']:,} now")
        else:
            lines += [f"{split}: the content of `{name}` differs" for name in _changed_fields(old, new)]
    return lines


def _changed_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names that differ, in the first of a split's three kinds of digest that has any."""
    for kind, differ in ("held", _digests_differ), ("whole", _blocks_differ), ("samples", _digests_differ):
        before, now = old.get(kind, {}), new.get(kind, {})
        if names := [name for name in before if name in now and differ(before[name], now[name])]:
            return names
    return []


def _digests_differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    distance = max(map(math.dist, old.get("sums", ()), new.get("sums", ())), default=0)
    return bool(old["exact"] != new["exact"] or distance > max(old.get("slack", 0), new.get("slack", 0)))


def _blocks_differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if len(old["blocks"]) != len(new["blocks"]):
        return True
    changed = [(a, b) for a, b in zip(old["blocks"], new["blocks"], strict=True) if a[0] != b[0]]
    is_everywhere = 2 * len(changed) > len(old["blocks"])
    if "rounding" not in old or "rounding" not in new:
        return bool(changed)
    rounding = max(old["rounding"][is_everywhere], new["rounding"][is_everywhere])
    return any(abs(a[1] - b[1]) >= rounding * max(a[2], b[2], 1e-30) for a, b in changed)


def find_columns(dataset: Any, rows: Indices) -> dict[str, list[_Column]]:
    """Find the dataset's lists and arrays that have an entry for each sample, by attribute name.

    A ConcatDataset may give several under one name.
    """
    return _group(_columns_of(dataset, rows))


def _columns_of(dataset: Any, rows: Indices, name: str = "", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Follow Subsets, ConcatDatasets and attributes down to each `_Column`."""
    if isinstance(dataset, Subset):
        rows = np.asarray(_take(dataset.indices, rows), np.int64) % (size_of(dataset.dataset) or 1)
        yield from _columns_of(dataset.dataset, rows, name, depth)
    elif isinstance(dataset, ConcatDataset):
        owners = np.searchsorted(dataset.cumulative_sizes, rows, "right")
        order = np.argsort(owners, kind="stable")
        child_rows = np.split(rows[order], np.searchsorted(owners[order], range(1, len(dataset.datasets))))
        for child, end, own in zip(dataset.datasets, dataset.cumulative_sizes, child_rows, strict=True):
            yield from _columns_of(child, own - end + (size_of(child) or 0), name, depth) if len(own) else ()
    elif isinstance(dataset, list | tuple | np.ndarray | Tensor):
        yield name.lstrip(".") or "dataset", (dataset, rows)
    else:
        # Caches are left out: one may start as np.empty, whose content is arbitrary.
        attributes = [child for child in children_of(dataset) if not re.search("cache|buffer", child[0])]
        for label, value in {id(value): (label, value) for label, value in attributes}.values():
            yield from _columns_in_attribute(value, len(dataset), rows, name + label, depth)


def _columns_in_attribute(
    value: Any, size: int, rows: Indices, name: str, depth: int
) -> Iterator[tuple[str, Any]]:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim > 0)
    wrapped = isinstance(value, Dataset) or (
        hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
    )
    if listed and len(value) == size:
        yield from _columns_of(value, rows, name, depth)
    elif isinstance(value, list | tuple | dict):
        for label, entry in _entries(value) if len(value) <= _MAX_FIELDS and depth >= 0 else ():
            yield from _columns_in_attribute(entry, size, rows, name + label, depth - 1)
    elif wrapped and not listed and depth > 0 and not isinstance(value, IterableDataset) and size_of(value):
        yield from _columns_of(value, _affordable_rows(value), name, depth - 1)


def _digest_columns(dataset: Any) -> dict[str, Any]:
    fields: list[tuple[str, Any]] = []
    for name, pieces in find_columns(dataset, _affordable_rows(dataset)).items():
        first, total = pieces[0][0][int(pieces[0][1][0])], sum(len(rows) for _, rows in pieces)
        flat = is_numeric(pieces[0][0])
        cost = sum(_cost(leaf, 0 if flat else 200) for _, leaf in _leaves(name, first)) or 1
        # Every row if that is within the budget, and otherwise evenly spaced ones.
        step = 1 if total * cost <= _BUDGET else -(-total // min(_SPREAD_ROWS, 1 + _BUDGET // 8 // cost))
        passed = 0
        for column, rows in pieces:
            rows, passed = rows[-passed % step :: step], passed + len(rows)
            if flat and cost <= _BUDGET:
                fields.append((name, as_array(_take(column, rows))))
            else:
                fields += [field for row in rows.tolist() for field in _leaves(name, column[row])]
    return {name: _digest_leaves(leaves) for name, leaves in _group(fields).items()}


def _digest_samples(dataset: Any, count: int, unstable: set[str]) -> dict[str, Any]:
    """Digest `count` samples. A field that differs between two reads goes to `unstable`, and is left out."""

    def read() -> dict[str, Any]:
        fields: list[tuple[str, Any]] = []
        for index in sorted({(len(dataset) - 1) * number // (count - 1) for number in range(count)}):
            generators.seed(derive_seed("fingerprint", index))
            sample = private[index]
            # A copy, as the dataset may fill the same buffer for the next.
            fields += [(name, copy.copy(leaf)) for name, leaf in _leaves("sample", sample, images=True)]
        return {name: _digest_leaves(leaves, decoded=True) for name, leaves in _group(fields).items()}

    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        private = PrivateCopy.copy_of(dataset)
        first, second = read(), read()
    unstable.update(name for name in first if first[name] != second.get(name))
    return {name: digest for name, digest in first.items() if name not in unstable}


def _digest_leaves(leaves: list[Any], decoded: bool = False) -> dict[str, Any]:
    """Hash the exact values. For floats and pixels, give random projections, and a tolerance for them."""
    arrays = [leaf for leaf in leaves if not isinstance(leaf, str)]
    outline = [leaf if isinstance(leaf, str) else leaf.shape for leaf in leaves]
    exact = hashlib.sha256(json.dumps(outline).encode())
    step = 1 + sum(array.size for array in arrays) // (_BUDGET + 1)
    numbers = np.concatenate([array.reshape(-1)[::step] for array in arrays] or [np.zeros(0, np.int64)])
    are_images = any(array.ndim > 2 or math.prod(array.shape[1:]) >= 64 for array in arrays)
    # Labels and masks are uint8 too, but their values are small.
    are_pixels = are_images and numbers.dtype == np.uint8 and numbers.max(initial=0) > 32
    if not are_pixels and numbers.dtype.kind != "f":
        exact.update(numbers.astype("<i8").tobytes())
        return {"exact": exact.hexdigest()[:16]}
    blocks = 4 if are_pixels else 1
    values = np.zeros(-(-len(numbers) // (16 * blocks)) * 16 * blocks)
    values[: len(numbers)] = numbers
    # NaN, Inf and huge fill values would swamp the sums, so only their places are hashed.
    extreme = np.flatnonzero(~((values > -1e30) & (values < 1e30)))
    exact.update(np.stack([extreme, values[extreme] > 0, values[extreme] < 0]).astype("<i8").tobytes())
    values[extreme] = 0
    is_image = are_pixels or (are_images and decoded)
    if not is_image:
        # On a log scale, or a column of large numbers would swamp the others.
        values = np.copysign(np.log1p(np.abs(values)), values)
    tolerance = (4e-3 if numbers.itemsize == 2 else 3e-5) * math.sqrt(np.einsum("i,i", values, values))
    if is_image:
        # JPEG decoders differ by one level, which a sample may have scaled.
        tolerance = (1 if are_pixels else 0.02 * np.abs(values).max(initial=0)) * math.sqrt(
            len(values) / blocks
        )
    # Odd numbers from -255 to 255, whose standard deviation is 148.
    weights = _random_int8("fingerprint", len(values)).astype(np.int16) * 2 + 1
    sums = np.einsum("bij,bij->bj", values.reshape(blocks, -1, 16), weights.reshape(blocks, -1, 16)) / 148
    return {"exact": exact.hexdigest()[:16], "sums": sums.tolist(), "slack": 2 * float(tolerance)}


def _digest_whole_arrays(dataset: Any) -> dict[str, Any]:
    return {
        name: _digest_blocks(pieces)
        for name, pieces in find_columns(dataset, np.arange(len(dataset))).items()
        if all(_is_cheap_to_read(column) for column, _ in pieces)
    }


def _is_cheap_to_read(column: Any) -> bool:
    """Not so a large mapped file. If that holds the inputs, it is hashed in the background."""
    if not (isinstance(column, np.ndarray | Tensor) and is_numeric(column)):
        return False
    address = column.data_ptr() if isinstance(column, Tensor) else column.ctypes.data
    return column.nbytes <= MAX_CHECKED_BYTES or not (
        isinstance(column, np.memmap) or Mappings().file_behind(address, 1)
    )


def _digest_blocks(pieces: list[_Column]) -> dict[str, Any]:
    """Hash each block of rows. For floats and pixels, add a weighted sum and the scale of its rounding."""
    first = as_array(pieces[0][0][:1])
    total, step = sum(len(rows) for _, rows in pieces), max(1, _CHUNK_VALUES // max(1, first.size))
    is_rounded = first.dtype.kind == "f" or (
        first.dtype == np.uint8 and first.size >= 64 and first.max() > 32
    )
    count = max(1, min(_MAX_BLOCKS, total, total * first.size // 4096))
    hashes, sums, passed = [xxh3_64() for _ in range(count)], np.zeros((count, 2)), 0
    for column, rows in pieces:
        owners, passed = (passed + np.arange(len(rows))) * count // total, passed + len(rows)
        for block in np.unique(owners).tolist():
            own = rows[owners == block]
            for start in range(0, len(own), step):
                values = np.ascontiguousarray(as_array(column[own[start : start + step]])).reshape(-1)
                if is_rounded:
                    sums[block] += _weighted_sums(values, start // step)
                hashes[block].update((values.astype("<i8") if values.dtype.kind == "i" else values).data)
    if not is_rounded:
        return {"blocks": [[one.hexdigest()[:8]] for one in hashes]}
    blocks = [
        [one.hexdigest()[:8], float(f"{a:.10g}"), float(f"{math.sqrt(b):.3g}")]
        for one, (a, b) in zip(hashes, sums, strict=True)
    ]
    # Two tolerances, by the item size: for when some blocks differ, and for when most do, as another
    # machine's rounding makes them. For uint8, image decoders differ by one level.
    return {"blocks": blocks, "rounding": {1: [0, 5], 2: [2e-4, 2e-2]}.get(first.itemsize, [4e-7, 2e-4])}


def _weighted_sums(values: NDArray[Any], number: int) -> tuple[float, float]:
    flat, is_pixels = torch.from_numpy(values).float(), values.dtype == np.uint8
    if not is_pixels:
        # On a log scale, or a column of large numbers would swamp the others.
        flat = flat.nan_to_num(1e3).clamp_(-1e30, 1e30)
        flat = flat.abs().log1p_().copysign_(flat)
    flat = flat.double()
    weighted = sum(float(part @ _weights()[: len(part)]) for part in flat.split(_CHUNK_VALUES))
    return weighted * (1 + number % 61 / 61), len(flat) if is_pixels else float(flat @ flat)


@cache
def _weights() -> Tensor:
    """Random weights of either sign, with none near zero."""
    drawn = _random_int8("whole", _CHUNK_VALUES) / 256
    return torch.from_numpy(drawn + np.where(drawn < 0, -0.5, 0.5))


def _random_int8(purpose: str, count: int) -> NDArray[np.int8]:
    return random_bits(derive_seed(purpose), 0, count // 8).astype("<u8").view(np.int8)


def _leaves(name: str, value: Any, images: bool = False) -> Iterator[tuple[str, Any]]:
    """Flatten a sample into text, and arrays of one row. Other objects are left out."""
    if isinstance(value, np.ndarray | np.generic) and not is_numeric(value):
        value = value.tolist()
    if isinstance(value, str | bytes | int | PurePath | None):
        yield name, _text(value)
    elif isinstance(value, float) or is_numeric(value):
        yield name, as_array(value)[None]
    elif isinstance(value, Mapping | list | tuple) or is_dataclass(value):
        for label, entry in _entries(vars(value) if is_dataclass(value) else value):
            yield from _leaves(name + label, entry, images)
    elif images and hasattr(value, "__array_interface__"):
        yield name, np.asarray(value)[None]


def _entries(value: Any) -> _Fields:
    if isinstance(value, Mapping):
        return sorted(((f"[{_text(name)[:40]!r}]", value[name]) for name in value), key=lambda one: one[0])
    return ((f"[{number if len(value) <= 8 else ':'}]", entry) for number, entry in enumerate(value))


def _text(value: Any) -> str:
    """The value as text. Of a path, only the file's name counts, so that the data can be moved."""
    text = value.hex() if isinstance(value, bytes) else str(value).replace("\\", "/")
    is_path = "/" in text and (isinstance(value, PurePath) or (len(text) < 1024 and _PATH.fullmatch(text)))
    return text.rstrip("/").rpartition("/")[2] if is_path else text


def _group(fields: _Fields) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for name, value in fields:
        groups[name].append(value)
    return {name: groups[name] for name in list(groups)[:_MAX_FIELDS]}


def _cost(leaf: Any, overhead: int) -> int:
    return len(leaf) + overhead if isinstance(leaf, str) else int(leaf.size) + 2 * overhead


def _affordable_rows(dataset: Any) -> Indices:
    size = len(dataset)
    return np.arange(0, size, 1 if size <= _BUDGET // 4 else size // _SPREAD_ROWS, dtype=np.int64)


def _take(column: Any, rows: Indices) -> Any:
    return column[rows] if isinstance(column, np.ndarray | Tensor) else [column[row] for row in rows.tolist()]


def is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(issubclass(kind, int | float | np.number) for kind in set(map(type, value)))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return torch.is_tensor(value)


def as_array(value: Any) -> Any:
    """Convert numbers to a real NumPy array, whatever their device, layout or type."""
    if isinstance(value, Tensor):
        value = (value.half() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    # An empty list would count as floats.
    array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
