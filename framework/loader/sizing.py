"""How many workers are worth having, and how many fit."""

import math
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor

from framework.host.cpus import cpus_per_rank
from framework.host.system import os_name

MOST_AUTO_WORKERS = 16
# What it costs the main process to order a batch and take it in, as measured on small batches.
SECONDS_TO_RECEIVE = 0.0004
# Less loading than this is over before workers could repay their start.
LEAST_SECONDS_OF_WORK = 0.25
LEAST_SHARE_OF_STEP = 0.01
HEADROOM = 1.3
SHARE_OF_FREE_MEMORY = 0.8
# Python objects take several times the bytes of their pickle.
UNPICKLED_FACTOR = 4


def auto_ceiling() -> int:
    """One for each core, as the main process mostly waits when they are all needed."""
    cpus = cpus_per_rank()
    return min(cpus, MOST_AUTO_WORKERS) if cpus > 1 else 0


class Pace:
    """What the latest batches took to load, and what the caller took between them."""

    def __init__(self) -> None:
        self.batch_bytes = 0
        self.steps: deque[float] = deque(maxlen=8)
        self._costs: deque[float] = deque(maxlen=8)
        self._spent = 0.0

    def note(self, seconds: float, batches: int, batch_bytes: int) -> None:
        self._costs.append(seconds / batches)
        self._spent += seconds
        self.batch_bytes = max(batch_bytes, self.batch_bytes)

    @property
    def cost(self) -> float:
        """The lower median, since the first batch often pays for imports. 0 while that is all there is."""
        costs = sorted(self._costs)
        known = len(costs) > 1 or self._spent > LEAST_SECONDS_OF_WORK
        return costs[(len(costs) - 1) // 2] if known else 0.0

    def too_cheap_to_send(self, sending_now: bool) -> bool:
        cost = self.cost
        # With no step to hide behind, workers gain only by running side by side.
        least = SECONDS_TO_RECEIVE * (2 if self._step > cost / 2 else 6)
        # The gap keeps it from going back and forth.
        return cost < least * (0.75 if sending_now else 1)

    @property
    def _step(self) -> float:
        return min(self.steps, default=0.0)

    def workers_needed(self, batches_left: float) -> int:
        cost, step = self.cost, self._step
        if self.too_cheap_to_send(sending_now=False) or cost < step * LEAST_SHARE_OF_STEP:
            return 0
        if self._spent + cost * batches_left < LEAST_SECONDS_OF_WORK:
            return 0
        return math.ceil(HEADROOM * cost / (step + SECONDS_TO_RECEIVE))


def worker_bytes(method: str, pickled: int, batch: int) -> int:
    """An estimate of what one more worker takes."""
    # A new interpreter with torch, of which Windows also charges the libraries to the page file.
    bare = 50_000_000 if method == "fork" else 600_000_000 if os_name() == "windows" else 300_000_000
    # The samples, the batch, and its copy for the main process.
    return bare + UNPICKLED_FACTOR * pickled + 3 * batch


def workers_that_fit(available: int, shared: int, each: int) -> int:
    return max(0, int((available * SHARE_OF_FREE_MEMORY - shared) // each))


def array_bytes(batch: Any) -> int:
    if isinstance(batch, Tensor | np.ndarray):
        return int(batch.numel() * batch.element_size() if isinstance(batch, Tensor) else batch.nbytes)
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return sum(map(array_bytes, parts))
