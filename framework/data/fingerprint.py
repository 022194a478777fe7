"""A small record of a run's data, by which a resume can tell that the data has changed.

Run folders keep these for ever. To record something in another way, give it another key.
"""

import copy
import gc
import hashlib
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from framework.data.images import Indices
from framework.data.sources import Source, size_of
from framework.host.children import open_handles
from framework.loader.generators import Generators, isolated
from framework.loader.keys import key, random_bits
from framework.loader.parts import PLAIN, parts_of
from framework.loader.pickler import is_heirloom
from framework.loader.private import Frozen
from framework.loader.reader import Job

FORMAT = 1
# Counted in numbers, as neither seconds nor bytes are the same on every machine.
BUDGET = 2**23
SPREAD_ROWS, MOST_FIELDS, MOST_COPIED_BYTES = 512, 10, 2**26
# Absolute, or with a file's extension, or three names deep.
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?/.*|[^:\n]*\.[A-Za-z]\w{0,7}|[A-Za-z][\w.-]*(/[\w.-]+){2,}")
_MUTABLE = (list, dict, set, deque, bytearray)
Fields = Iterable[tuple[str, Any]]


def fingerprint(source: Source) -> dict[str, Any]:
    """Take it before anything else reads a sample, which may change the dataset."""
    splits: dict[str, dict[str, Any]] = {name: {"size": size_of(one)} for name, one in source.splits.items()}
    if "fingerprint" in source.facts:
        return {"format": FORMAT, "built_in": source.facts["fingerprint"], "splits": splits}
    unsteady: set[str] = set()
    for name, dataset in source.splits.items():
        if not isinstance(dataset, IterableDataset):
            handles = open_handles()
            # Training will report what is wrong with a dataset, and where.
            with suppress(Exception):
                splits[name]["held"] = _of_held(dataset)
            with suppress(Exception):
                splits[name]["samples"] = _of_samples(dataset, 8 if name == "train" else 2, unsteady)
            if open_handles() - handles:
                gc.collect()  # LMDB opens only once in a process
    short = json.loads(json.dumps(splits), parse_float=lambda text: float(f"{float(text):.6g}"))
    return {"format": FORMAT, "splits": short}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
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
            names = _changed(old, new, "held") or _changed(old, new, "samples")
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


def _of_held(dataset: Any) -> dict[str, Any]:
    fields: list[tuple[str, Any]] = []
    for name, pieces in _grouped(_held(dataset, _all_rows(dataset), "", 2)).items():
        first, total = pieces[0][0][int(pieces[0][1][0])], sum(len(rows) for _, rows in pieces)
        flat = _is_numeric(pieces[0][0])
        cost = sum(_cost(leaf, 0 if flat else 200) for _, leaf in _leaves(name, first)) or 1
        # Every row where that is cheap, and otherwise evenly spread ones.
        step = 1 if total * cost <= BUDGET else -(-total // min(SPREAD_ROWS, 1 + BUDGET // 8 // cost))
        passed = 0
        for held, rows in pieces:
            rows, passed = rows[-passed % step :: step], passed + len(rows)
            if flat and cost <= BUDGET:
                fields.append((name, _array(_take(held, rows))))
            else:
                fields += [field for row in rows.tolist() for field in _leaves(name, held[row])]
    return {name: _digest(leaves) for name, leaves in _grouped(fields).items()}


def _held(dataset: Any, rows: Indices, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """What has an entry for each sample, with the `rows` that the split takes from it."""
    if isinstance(dataset, Subset):
        rows = np.asarray(_take(dataset.indices, rows), np.int64) % (size_of(dataset.dataset) or 1)
        yield from _held(dataset.dataset, rows, name, depth)
    elif isinstance(dataset, ConcatDataset):
        owners = np.searchsorted(dataset.cumulative_sizes, rows, "right")
        order = np.argsort(owners, kind="stable")
        shares = np.split(rows[order], np.searchsorted(owners[order], range(1, len(dataset.datasets))))
        for part, end, share in zip(dataset.datasets, dataset.cumulative_sizes, shares, strict=True):
            yield from _held(part, share - end + (size_of(part) or 0), name, depth) if len(share) else ()
    elif isinstance(dataset, list | tuple | np.ndarray | Tensor):
        yield name.lstrip(".") or "dataset", (dataset, rows)
    else:
        # A cache may start as np.empty, which holds anything.
        waiting = [part for part in parts_of(dataset) if not re.search("cache|buffer", part[0])]
        for label, value in {id(value): (label, value) for label, value in waiting}.values():
            yield from _found_in(value, len(dataset), rows, name + label, depth)


def _found_in(value: Any, size: int, rows: Indices, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim > 0)
    wrapped = isinstance(value, Dataset) or (
        hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
    )
    if listed and len(value) == size:
        yield from _held(value, rows, name, depth)
    elif isinstance(value, list | tuple | dict):
        for label, entry in _entries(value) if len(value) <= MOST_FIELDS and depth >= 0 else ():
            yield from _found_in(entry, size, rows, name + label, depth - 1)
    elif wrapped and not listed and depth > 0 and not isinstance(value, IterableDataset) and size_of(value):
        yield from _held(value, _all_rows(value), name, depth - 1)


def _all_rows(dataset: Any) -> Indices:
    size = len(dataset)
    return np.arange(0, size, 1 if size <= BUDGET // 4 else size // SPREAD_ROWS, dtype=np.int64)


def _take(held: Any, rows: Indices) -> Any:
    return held[rows] if isinstance(held, np.ndarray | Tensor) else [held[row] for row in rows.tolist()]


def _of_samples(dataset: Any, count: int, unsteady: set[str]) -> dict[str, Any]:
    """Fields that differ between two reads are added to `unsteady`, and left out."""

    def read() -> dict[str, Any]:
        fields: list[tuple[str, Any]] = []
        for index in sorted({(len(dataset) - 1) * number // (count - 1) for number in range(count)}):
            generators.seed(key("fingerprint", index))
            sample = private[index]
            # A copy, as the dataset may fill the same buffer for the next.
            fields += [(name, copy.copy(leaf)) for name, leaf in _leaves("sample", sample, images=True)]
        return {name: _digest(leaves, decoded=True) for name, leaves in _grouped(fields).items()}

    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        private = _Private.copy_of(dataset)
        first, second = read(), read()
    unsteady.update(name for name in first if first[name] != second.get(name))
    return {name: digest for name, digest in first.items() if name not in unsteady}


class _Private(Frozen):
    """Unlike the loader's copy, it shares no array or long container that __getitem__ could write to."""

    @classmethod
    def copy_of(cls, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        frozen = cls(Job(value, list, None))
        shared = {id(one): one for one in frozen._shared}
        arrays = [one for one in shared.values() if isinstance(one, Tensor) or _is_writable(one)]
        if sum(one.nbytes for one in arrays) > MOST_COPIED_BYTES or any(map(is_heirloom, shared.values())):
            raise ValueError("No private copy can be made.")
        copies = {number: cls._unshared(one) for number, one in shared.items()}
        frozen._shared = [copies[id(one)] for one in frozen._shared]
        return frozen.thaw().dataset

    @staticmethod
    def _unshared(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        if type(value) in _LAZY:
            return _LAZY[type(value)](value)
        return copy.copy(value) if _is_writable(value) or isinstance(value, _MUTABLE) else value


def _is_writable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable


def _copying(kind: Any) -> type:
    """A container that copies each entry as it hands it out: to copy a million would take seconds."""
    return type(kind.__name__, (kind,), {"__getitem__": lambda *at: _Private.copy_of(kind.__getitem__(*at))})


_LAZY = {kind: _copying(kind) for kind in (list, tuple, dict)}


def _grouped(fields: Fields) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for name, value in fields:
        groups[name].append(value)
    return {name: groups[name] for name in list(groups)[:MOST_FIELDS]}


def _entries(value: Any) -> Fields:
    if isinstance(value, Mapping):
        return sorted(((f"[{_text(name)[:40]!r}]", value[name]) for name in value), key=lambda one: one[0])
    return ((f"[{number if len(value) <= 8 else ':'}]", entry) for number, entry in enumerate(value))


def _leaves(name: str, value: Any, images: bool = False) -> Iterator[tuple[str, Any]]:
    """One sample's text, and its numbers as arrays of one row. Other objects are left out."""
    if isinstance(value, np.ndarray | np.generic) and not _is_numeric(value):
        value = value.tolist()
    if isinstance(value, str | bytes | int | PurePath | None):
        yield name, _text(value)
    elif isinstance(value, float) or _is_numeric(value):
        yield name, _array(value)[None]
    elif isinstance(value, Mapping | list | tuple) or is_dataclass(value):
        for label, entry in _entries(vars(value) if is_dataclass(value) else value):
            yield from _leaves(name + label, entry, images)
    elif images and hasattr(value, "__array_interface__"):
        yield name, np.asarray(value)[None]


def _is_numeric(value: Any) -> bool:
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


def _array(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = (value.half() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    # An empty list would count as floats.
    array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _cost(leaf: Any, overhead: int) -> int:
    return len(leaf) + overhead if isinstance(leaf, str) else int(leaf.size) + 2 * overhead


def _digest(leaves: list[Any], decoded: bool = False) -> dict[str, Any]:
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
    noise = (4e-3 if numbers.itemsize == 2 else 3e-5) * math.sqrt(np.einsum("i,i", values, values))
    if pixels or (pictures and decoded):
        # JPEG decoders differ by one level, which a sample may have scaled.
        noise = (1 if pixels else 0.02 * np.abs(values).max(initial=0)) * math.sqrt(len(values) / blocks)
    # Odd numbers from -255 to 255, whose standard deviation is 148.
    weights = (
        random_bits(key("fingerprint"), 0, len(values) // 8).astype("<u8").view(np.int8) * np.int16(2) + 1
    )
    sums = np.einsum("bij,bij->bj", values.reshape(blocks, -1, 16), weights.reshape(blocks, -1, 16)) / 148
    return {"exact": exact.hexdigest()[:16], "sums": sums.tolist(), "slack": 2 * float(noise)}
