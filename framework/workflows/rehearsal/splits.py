"""One split's first batches, from a spawned worker and from this process, and what to make of the two."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from torch.utils.data import Subset

from framework.config.schema import Config
from framework.data.sources import Source
from framework.host.errors import InputError, describe, is_users_file
from framework.loader.differences import differences
from framework.loader.explain import explain
from framework.workflows.loaders import loader_arguments
from framework.workflows.rehearsal.findings import listed
from framework.workflows.rehearsal.module_state import changed_globals, globals_in, users_globals
from framework.workflows.rehearsal.understudy import NoWorkerError, Understudy, UnfitError, load_here

SAMPLES = 256
MOST_BATCHES = 8
MOST_SHOWN = 3
_AFRESH = "A spawned worker imports every module afresh, and is sent only globals that are small and plain."
_OTHER_CAUSES = "Other causes: get_worker_info(), hash() or the order of a set of strings, and __getstate__."
_CURE = "Keep what the dataset reads in its own attributes, which workers are sent."


class Problem(NamedTuple):
    # A "worker" problem is a fault only if Windows would use workers.
    kind: Literal["fault", "worker", "note"]
    message: str


class SplitTrial:
    def __init__(self, config: Config, source: Source, split: str) -> None:
        self.split = split
        self.reached_worker = False
        self._arguments = loader_arguments(config, source, split, cuda=False)
        training = config.training
        self._count = min(MOST_BATCHES, -(-SAMPLES * training.accumulation_steps // training.batch_size))
        dataset = source.splits[split]
        # The user did not write the Subset that data.val_fraction adds.
        own = dataset.dataset if type(dataset) is Subset and config.data.val_fraction else dataset
        self._roots = [("dataset", own), ("collate", self._arguments["dataset"].collate)]
        self._unsendable: str | None = None
        self._there: list[Any] | BaseException = []

    def load_in(self, worker: Understudy) -> None:
        self._unsendable = explain(self._roots)
        if not self._unsendable:
            self._there = self._batches(worker.load)
            self.reached_worker = not isinstance(self._there, NoWorkerError)

    def _batches(self, load: Callable[..., list[Any]]) -> list[Any] | BaseException:
        try:
            return [part.batch for part in load(self._arguments, self._count)]
        except (Exception, SystemExit) as error:
            return error

    def judge(self, worker: Understudy) -> Iterator[Problem]:
        before = users_globals()
        here, there = self._batches(load_here), self._there
        cause = partial(self._cause, worker, before)
        if self._unsendable:
            head = "can't be sent to workers, so it would load in the main process alone:"
            yield Problem("worker", _indented(head, self._unsendable))
        if isinstance(here, BaseException):
            yield Problem("fault", _indented("loading fails here too, with no workers:", _told(here)))
        elif isinstance(there, NoWorkerError):
            yield Problem("note", "no worker could be had here, so batches were not compared.")
        elif isinstance(there, UnfitError):
            cure = (
                "Give tensors, arrays and plain values."
                if "batch" in str(there).partition("(")[0]
                else "Look at its __setstate__, and at what its module does on import."
            )
            # The worker sends the batch together with its share of the global one.
            reason = str(there).replace(": batch[0]", ": batch", 1)
            yield Problem("worker", f"it would load in the main process alone, as {reason}. {cure}")
        elif isinstance(there, BaseException):
            yield Problem(
                "worker", _indented("loading fails only in a spawned worker:", _told(there), cause())
            )
        elif self.reached_worker and (found := differences(here, there)):
            unsteady = self._unsteady(worker, here, there) & found.keys()
            if steady := [f"{place} {how}" for place, how in found.items() if place not in unsteady]:
                head = "a spawned worker's batches differ from the main process's:"
                yield Problem("worker", _indented(head, *_few(steady), cause()))
            if unsteady:
                problem = f"{listed(_few(sorted(unsteady)))} changes each time it is loaded, on any system"
                cure = "Look for the time, os.urandom, an unseeded generator, or state kept between samples."
                yield Problem("note", f"{problem}, so no run can be repeated. {cure}")

    def _unsteady(self, worker: Understudy, here: list[Any], there: list[Any]) -> set[str]:
        """The worker goes again too: a clock in whole seconds may tick between the two, and not again."""
        places: set[str] = set()
        for first, load in (there, worker.load), (here, load_here):
            # Loading here may have opened something in the dataset.
            if (load is load_here or not explain(self._roots)) and isinstance(
                again := self._batches(load), list
            ):
                places.update(differences(first, again))
        return places

    def _cause(self, worker: Understudy, before: dict[str, str]) -> str:
        changed: dict[str, bool] = {}
        with suppress(Exception):  # the finding stands without its cause
            changed = changed_globals(before, globals_in(worker), self._roots)
        if read := [line for line, is_read in changed.items() if is_read]:
            return "\n".join([*_few(read), _AFRESH, _CURE])
        unread = [f"Perhaps unrelated: {line}" for line in changed]
        return "\n".join([_AFRESH, _OTHER_CAUSES, *_few(unread), _CURE])


def _told(error: BaseException) -> str:
    """A traceback helps only if it reaches the user's code. That of a worker's death does not."""
    frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, InputError) or any(map(is_users_file, frames)):
        return describe(error)
    return "".join(traceback.format_exception_only(error)).rstrip()


def _few(lines: list[str]) -> list[str]:
    return lines[:MOST_SHOWN] + [f"({len(lines) - MOST_SHOWN:,} more)"] * (len(lines) > MOST_SHOWN)


def _indented(*blocks: str) -> str:
    return "\n".join(blocks).replace("\n", "\n  ")
