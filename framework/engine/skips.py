"""Counts and names the samples that `data.on_error` passes over, on any rank."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from framework.data.shards import Part
from framework.engine.events import Run
from framework.engine.progress import Progress
from framework.engine.ranks import Ranks

log = logging.getLogger("crosstrain")

MOST_TOLD, MOST_RECORDED = 10, 100


class Skips:
    def __init__(self, run: Run, progress: Progress, ranks: Ranks) -> None:
        self._run, self._progress, self._ranks = run, progress, ranks
        self._known = set(progress.skipped_samples)
        self._new: dict[str, str] = {}

    def watch(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            self._new.update(one for one in part.share.skipped if one[0] not in self._known)
            yield part

    def add(self, faults: Mapping[str, str]) -> None:
        self._new.update(one for one in faults.items() if one[0] not in self._known)

    def settle(self) -> None:
        """All ranks call this together."""
        if self._run.config.data.on_error != "skip":
            return
        faults = {name: fault for theirs in self._ranks.gather(self._new) for name, fault in theirs.items()}
        self._new = {}
        for name, fault in sorted(faults.items()):
            if len(self._known) < MOST_TOLD:
                log.warning("Skipped %s", fault)
            elif len(self._known) == MOST_TOLD:
                log.warning("More samples are being skipped. `crosstrain check --data` lists them.")
            self._known.add(name)
        if faults:
            self._progress.skipped_samples = sorted(self._known)
        names = self._progress.skipped_samples
        self._run.summary["skipped_samples"] = {"count": len(names), "names": names[:MOST_RECORDED]}
