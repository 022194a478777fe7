"""Means over samples of what a task returns, with no wait for the device until they are read."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.engine.ranks import Ranks
from framework.host.errors import SettingError

MOST_PENDING = 1000
# A name, a mean over some samples or an entry for each, and their number.
Entry = tuple[str, Tensor, int]


def entries_of(result: Mapping[str, Any], samples: int, are_fresh: bool = False) -> list[Entry]:
    """Tensors are copied unless they `are_fresh`: one may be a weight, which later steps change."""
    entries = []
    for name, value in result.items():
        if name == "outputs" or not samples:
            continue
        if name in ("count", "lr") or str(name).startswith("_"):
            raise SettingError("task.name", f"returned {name!r}, a name that Crosstrain keeps. Rename it.")
        if not isinstance(value, Tensor):
            try:
                value = torch.tensor(float(value), dtype=torch.float64)
            except (TypeError, ValueError):
                problem = f"returned a {type(value).__name__} as {name!r}, which can't be averaged"
                raise SettingError("task.name", f"{problem}. Return numbers or tensors.") from None
        elif value.requires_grad:
            value = value.detach()
        if value.numel():
            entries.append((name, value if are_fresh else value.clone(), samples))
    return entries


class Tally:
    def __init__(self) -> None:
        self._pending: list[Entry] = []
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, result: Mapping[str, Any], samples: int) -> None:
        """Each value is a mean over `samples`, or has an entry for each of them."""
        self.extend(entries_of(result, samples))

    def extend(self, entries: list[Entry]) -> None:
        self._pending += entries
        if len(self._pending) >= MOST_PENDING:
            self._settle()

    def state_dict(self) -> dict[str, tuple[float, int]]:
        self._settle()
        return dict(self._sums)

    def add_state(self, sums: Mapping[str, tuple[float, int]]) -> None:
        for name, (total, samples) in sums.items():
            self._count(name, total, samples)

    def means(self, ranks: Ranks, prefix: str) -> dict[str, float]:
        """Over all ranks, which must call this together."""
        whole = Tally()
        for sums in ranks.gather(self.state_dict()):
            whole.add_state(sums)
        return {f"{prefix}/{name}": total / samples for name, (total, samples) in whole._sums.items()}

    def _count(self, name: str, total: float, samples: int) -> None:
        so_far = self._sums.get(name, (0.0, 0))
        self._sums[name] = so_far[0] + total, so_far[1] + samples

    def _settle(self) -> None:
        """Like tensors leave the device together. Each is summed alone, so the grouping has no effect."""
        by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._pending:
            by_name[entry[0]].append(entry)
        self._pending = []
        for name, entries in by_name.items():
            for _, group in groupby(entries, lambda one: (one[1].shape, one[1].device, one[2])):
                _, values, counts = zip(*group, strict=True)
                rows = torch.stack(values).cpu().double().numpy().reshape(len(values), -1)
                with np.errstate(all="ignore"):
                    totals = rows.sum(1).tolist()
                for total in totals:
                    self._count(name, total * counts[0] / rows.shape[1], counts[0])
