"""A small record of a run's data, by which a resume can tell that the data has changed.

Run folders keep these for ever. To record something in another way, give it another key.
"""

import copy
import gc
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from framework.data.digests import (
    BUDGET,
    as_array,
    cost_of,
    digest_of,
    grouped,
    is_numeric,
    leaves_of,
)
from framework.data.held import SPREAD_ROWS, all_rows, held_by, size_of, take
from framework.data.sources import Source
from framework.data.whole_arrays import arrays_that_differ, whole_digests
from framework.host.children import CAN_LIST_HANDLES, open_handles
from framework.loader.generators import Generators, isolated
from framework.loader.keys import key
from framework.loader.private_copy import PrivateCopy

FORMAT = 1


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
    for name, dataset in source.splits.items():
        with suppress(Exception):
            if "held" in short[name]:
                short[name]["whole"] = whole_digests(dataset)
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


def _of_held(dataset: Any) -> dict[str, Any]:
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
