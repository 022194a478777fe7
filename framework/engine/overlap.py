"""How much of the host's wait for data cost nothing, as the GPU was still busy with the step before."""

from collections import deque

import torch


class Overlap:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._ended: torch.cuda.Event | None = None
        # The GPU's clock on each side of a gap between steps, and the host's wait for data in that gap.
        self._gaps: deque[tuple[torch.cuda.Event, torch.cuda.Event, float]] = deque()

    def begin_step(self, waited: float) -> None:
        if self._ended:
            self._gaps.append((self._ended, _now(), waited))

    def end_step(self) -> None:
        self._ended = _now()
        while self._gaps and self._gaps[0][1].query():
            before, after, waited = self._gaps.popleft()
            self.seconds += max(0.0, waited - before.elapsed_time(after) / 1000)


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
