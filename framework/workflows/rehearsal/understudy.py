"""One spawned worker of the product's own loader, lent to each split in turn: a start costs seconds."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, Self

from framework.loader.crew import Crew, Shift
from framework.loader.loader import PlatformAgnosticDataLoader
from framework.loader.parcels import pack, unpack
from framework.loader.reader import Job

# For a batch, once the worker has started.
MOST_SECONDS = 120.0


class UnfitError(Exception):
    """The reason for which a run would go on with no workers."""


class NoWorkerError(Exception):
    """This machine can't spare one, or has a debugger attached. The loader has said which."""


class Understudy:
    def __init__(self) -> None:
        self._crew = _StrictCrew()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._crew.pool.stop(at_once=True)

    def load(self, arguments: Mapping[str, Any], count: int) -> list[Any]:
        """As `load_here`, in the worker."""
        spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "prefetch_factor": 1}
        loader = _Borrower(self._crew, {**arguments, **spawned, "timeout": MOST_SECONDS})
        try:
            batches = _first(loader, count)
        except UnfitError:
            self._crew.pool.stop(at_once=True)
            self._crew = _StrictCrew()
            raise
        if not loader.stats.workers:
            raise NoWorkerError
        return batches


def load_here(arguments: Mapping[str, Any], count: int) -> list[Any]:
    """The first `count` batches of the first epoch, from a loader with these arguments."""
    return _first(PlatformAgnosticDataLoader(**{**arguments, "num_workers": 0}), count)


def _first(loader: PlatformAgnosticDataLoader[Any], count: int) -> list[Any]:
    loader.set_epoch(0)
    return [_copy(batch) for batch in islice(loader, count)]


def _copy(batch: Any) -> Any:
    """As if from a worker. A collate function may fill the same buffer again."""
    try:
        return unpack([bytearray(piece) for piece in pack(batch)])
    except Exception:  # the worker reports it
        return batch


class _StrictCrew(Crew):
    def give_up(self, reason: str) -> None:
        raise UnfitError(reason)

    def _take_snapshot(self, shift: Shift, job: Job) -> bool:
        is_taken = super()._take_snapshot(shift, job)
        # The rehearsal compares the batches itself, and names the cause.
        self.doubt = ""
        return is_taken


class _Borrower(PlatformAgnosticDataLoader[Any]):
    """To the crew, another loader's dataset is one that has changed between epochs, and is sent again."""

    def __init__(self, crew: Crew, arguments: Mapping[str, Any]) -> None:
        super().__init__(**arguments)
        self._crew = crew
