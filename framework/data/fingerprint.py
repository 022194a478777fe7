"""A small record of a run's data, by which a resume can tell that the data has changed.

Run folders keep these for ever. To record something in another way, give it another key.
"""

import copy
import gc
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from framework.data.digests import (
    BUDGET,
    MOST_FIELDS,
    as_array,
    cost_of,
    digest_of,
    entries_of,
    grouped,
    is_numeric,
    leaves_of,
)
from framework.data.listing import Indices
from framework.data.sources import Source, size_of
from framework.host.children import CAN_LIST_HANDLES, open_handles
from framework.loader.generators import Generators, isolated
from framework.loader.keys import key
from framework.loader.parts import parts_of
from framework.loader.private_copy import PrivateCopy

FORMAT = 1
SPREAD_ROWS = 512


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
            if open_handles() - handles or not CAN_LIST_HANDLES:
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
    for name, pieces in grouped(_held(dataset, _all_rows(dataset), "", 2)).items():
        first, total = pieces[0][0][int(pieces[0][1][0])], sum(len(rows) for _, rows in pieces)
        flat = is_numeric(pieces[0][0])
        cost = sum(cost_of(leaf, 0 if flat else 200) for _, leaf in leaves_of(name, first)) or 1
        # Every row where that is cheap, and otherwise evenly spread ones.
        step = 1 if total * cost <= BUDGET else -(-total // min(SPREAD_ROWS, 1 + BUDGET // 8 // cost))
        passed = 0
        for held, rows in pieces:
            rows, passed = rows[-passed % step :: step], passed + len(rows)
            if flat and cost <= BUDGET:
                fields.append((name, as_array(_take(held, rows))))
            else:
                fields += [field for row in rows.tolist() for field in leaves_of(name, held[row])]
    return {name: digest_of(leaves) for name, leaves in grouped(fields).items()}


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
        for label, entry in entries_of(value) if len(value) <= MOST_FIELDS and depth >= 0 else ():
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
            fields += [(name, copy.copy(leaf)) for name, leaf in leaves_of("sample", sample, images=True)]
        return {name: digest_of(leaves, decoded=True) for name, leaves in grouped(fields).items()}

    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        private = PrivateCopy.copy_of(dataset)
        first, second = read(), read()
    unsteady.update(name for name in first if first[name] != second.get(name))
    return {name: digest for name, digest in first.items() if name not in unsteady}
