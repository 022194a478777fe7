"""Refuses a dataset whose samples change because it has been read. Each worker's copy would differ."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from framework.host.errors import InputError
from framework.loader.differences import differences
from framework.loader.generators import Generators, gpus_generator
from framework.loader.held_state import changed_paths, held_state
from framework.loader.keys import key

# Of each copy of a dataset, and of each batch.
SAMPLES_WATCHED, BATCHES_WATCHED, ROWS_WATCHED, ROWS_TRIED = 32, 8, 16, 4


class MutationCheck:
    def __init__(self) -> None:
        self._samples = self._batches = 0
        # The attributes whose changes have been found to change no sample.
        self._harmless: set[str] = set()

    @property
    def is_done(self) -> bool:
        return self._samples >= SAMPLES_WATCHED or self._batches >= BATCHES_WATCHED

    @contextmanager
    def watching(self, dataset: Any, indices: Any, collate: Any) -> Iterator[None]:
        """Around the reading of a batch. A cache or a counter that changes no sample is no fault."""
        rows, before = list[int](), {}
        # An index may be anything, and a dataset need have no length.
        with suppress(Exception):
            rows = [index.__index__() for index in islice(indices, ROWS_WATCHED)]
            before = held_state(dataset, rows)
        self._samples, self._batches = self._samples + len(rows), self._batches + 1
        yield
        paths = changed_paths(before, held_state(dataset, rows)) if before else []
        if names := {re.sub(r"\[\d+\]", "", path) for path in paths} - self._harmless:
            changed = [row for row in rows if any(f"[{row}]" in path for path in paths)]
            _refuse_if_it_matters(dataset, list(dict.fromkeys(changed + rows)), collate)
            self._harmless |= names


def _refuse_if_it_matters(dataset: Any, rows: list[int], collate: Any) -> None:
    """`rows` have just been read, and those that changed come first."""
    # On use: it imports the reader, which imports this.
    from framework.loader.private_copy import reading_a_copy

    fault = None
    with suppress(Exception), reading_a_copy(dataset) as private, reading_a_copy(collate) as own:
        trials = [(row, list[int]()) for row in rows[:ROWS_TRIED]]
        # Padding in place shows in a new sample, once it has shared a batch with a longer one.
        following = (row + 1 for row in rows if row + 1 not in rows and row + 1 < len(dataset))
        trials += [(row, rows[:1]) for row in islice(following, ROWS_TRIED if collate else 0)]
        fault = next(filter(None, (_fault_at(private, own, *trial) for trial in trials)), None)
        del private
    if fault:
        hint = "Work on a copy, as with x = self.images[i].clone(), and keep no state that decides a sample."
        raise InputError(f"{fault}, and so would differ with each epoch and number of workers. {hint}")


def _fault_at(dataset: Any, collate: Any, row: int, beside: list[int]) -> str | None:
    def read(seed: int, rows: list[int]) -> Any:
        generators.seed(key(seed))
        together = getattr(dataset, "__getitems__", None)
        samples = together(rows) if together else [dataset[one] for one in rows]
        as_read = copy.deepcopy(samples)
        if collate:
            with suppress(Exception):
                collate(samples)
        return as_read

    generators = Generators([("dataset", dataset), ("collate", collate), *gpus_generator()])
    rewind = generators.bookmark()
    try:
        # A change that a second reading would not repeat, as to a tensor, is no fault.
        if beside:
            read(0, [row])
        first, before = read(0, [row]), held_state(dataset, [row])
        # With other draws in between: blanking the same patch twice would show nothing.
        for seed in 1, 2, 3:
            read(seed, [row, *beside])
            paths = changed_paths(before, held_state(dataset, [row]))
            if paths and differences([first], [read(0, [row])]):
                doing = "Reading or collating" if collate else "Reading"
                return f"{doing} sample {row} changes {paths[0]}. It is another sample when read again"
        return None
    finally:
        rewind()
