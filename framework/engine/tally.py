"""Means over samples of what a task returns, with no wait for the device until they are read."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.plan import Share
from framework.engine.loss_weights import Count
from framework.engine.ranks import Ranks
from framework.host.errors import SettingError

MOST_PENDING = 1000
# A name, a mean or the values to take it of, and the weight of that mean.
Entry = tuple[str, Tensor, Count]


def entries_of(
    result: Mapping[str, Any], share: Share, count: Count | None = None, are_fresh: bool = False
) -> list[Entry]:
    """Tensors are copied unless they `are_fresh`: one may be a weight, which later steps change.

    With a `count`, a single number is a mean over that, and a larger tensor's values each count once.
    """
    entries = []
    for name, value in result.items():
        if name in ("outputs", "count") or not share.samples:
            continue
        if name == "lr" or str(name).startswith("_"):
            raise SettingError("task.name", f"returned {name!r}, a name that Crosstrain keeps. Rename it.")
        if not isinstance(value, Tensor):
            try:
                value = torch.tensor(float(value), dtype=torch.float64)
            except (TypeError, ValueError):
                problem = f"returned a {type(value).__name__} as {name!r}, which can't be averaged"
                raise SettingError("task.name", f"{problem}. Return numbers or tensors.") from None
        elif value.requires_grad:
            value = value.detach()
        if size := value.numel():
            weight = share.samples if count is None else size * share.weight if value.ndim else count
            entries.append((name, value if are_fresh else value.clone(), weight))
    return entries


class Tally:
    def __init__(self) -> None:
        self._pending: list[Entry] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, result: Mapping[str, Any], share: Share, count: Count | None = None) -> None:
        """At once. A small tensor that is kept stops malloc from reusing the room of a batch's logits."""
        self.extend(entries_of(result, share, count, are_fresh=True))
        self._settle()

    def extend(self, entries: list[Entry]) -> None:
        self._pending += entries
        if len(self._pending) >= MOST_PENDING:
            self._settle()

    def state_dict(self) -> dict[str, tuple[float, float]]:
        self._settle()
        return dict(self._sums)

    def add_state(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in sums.items():
            self._count(name, total, weight)

    def means(self, ranks: Ranks, prefix: str) -> dict[str, float]:
        """Over all ranks, which must call this together."""
        whole = Tally()
        for sums in ranks.gather(self.state_dict()):
            whole.add_state(sums)
        named = whole._sums.items()
        return {f"{prefix}/{name}": total / weight if weight else math.nan for name, (total, weight) in named}

    def _count(self, name: str, total: float, weight: float) -> None:
        so_far = self._sums.get(name, (0.0, 0))
        self._sums[name] = so_far[0] + total, so_far[1] + weight

    def _settle(self) -> None:
        """Like tensors leave the device together. Each is summed alone, so the grouping has no effect."""
        by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._pending:
            by_name[entry[0]].append(entry)
        self._pending = []
        for name, entries in by_name.items():
            for _, group in groupby(entries, lambda one: (one[1].shape, one[1].device, type(one[2]))):
                _, values, weights = zip(*group, strict=True)
                rows = torch.stack(values).cpu().double().numpy().reshape(len(values), -1)
                with np.errstate(all="ignore"):
                    totals = rows.sum(1).tolist()
                numbers = torch.stack(weights).tolist() if isinstance(weights[0], Tensor) else weights
                for total, weight in zip(totals, numbers, strict=True):
                    # A mean over nothing is NaN.
                    self._count(name, total * weight / rows.shape[1] if weight else 0.0, weight)
