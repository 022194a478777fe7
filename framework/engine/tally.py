"""Means over samples of what a task returns, with no wait for the device until they are read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from framework.engine.ranks import Ranks
from framework.host.errors import SettingError

MOST_PENDING = 1000


class Tally:
    def __init__(self) -> None:
        self._pending: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, result: Mapping[str, Any], samples: int) -> None:
        """Each value is a mean over `samples`, or has an entry for each of them."""
        for name, value in result.items():
            if name == "outputs" or not samples:
                continue
            if name in ("count", "lr") or str(name).startswith("_"):
                raise SettingError(
                    "task.name", f"returned {name!r}, a name that Crosstrain keeps. Rename it."
                )
            if not isinstance(value, Tensor):
                try:
                    value = torch.tensor(float(value), dtype=torch.float64)
                except (TypeError, ValueError):
                    problem = f"returned a {type(value).__name__} as {name!r}, which can't be averaged"
                    raise SettingError("task.name", f"{problem}. Return numbers or tensors.") from None
            if value.numel():
                # A copy: it may be a weight, which later steps change.
                self._pending[name].append((value.detach().clone().reshape(-1), samples))
        self._bound()

    def extend(self, other: "Tally") -> None:
        """As if its results had been added here, with no wait for the device."""
        if other._sums:
            self._settle()
            self.add_state(other._sums)
        for name, entries in other._pending.items():
            self._pending[name] += entries
        self._bound()

    def _bound(self) -> None:
        if any(len(entries) >= MOST_PENDING for entries in self._pending.values()):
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
        for name, entries in self._pending.items():
            for values, samples in entries:
                self._count(name, float(values.cpu().double().sum()) * samples / len(values), samples)
        self._pending.clear()
