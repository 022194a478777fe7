"""What the races between loaders share. A side is a context that gives an Epoch, then ends its workers."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from benchmarks import stock
from benchmarks.harness import (
    Epoch,
    Setup,
    Turn,
    idle_note,
    in_turns,
    kinds_of,
    same_batches,
    search,
    until_quiet,
    wait_for_quiet,
)
from framework import Config, make_loader

Side = AbstractContextManager[Epoch]
# A quick side takes several epochs a turn, as one would be too short to time.
MIN_TURN_SECONDS = 1.0


def config_of(setup: Setup, data: Mapping[str, Any], batch: int) -> Config:
    """All of the data trains. Every platform setting has its default."""
    whole = {"val_fraction": 0, "test_fraction": 0, "mirrors": [], "cache_dir": str(setup.scratch / "cache")}
    settings = {"data": {**whole, **data}, "training": {"batch_size": batch}, "run": {"device": "cpu"}}
    return Config.model_validate(settings)


@contextmanager
def our_side(config: Config) -> Iterator[Epoch]:
    with closing(make_loader(config, "train")) as loader:
        yield loader.__iter__


@contextmanager
def stock_side(dataset: Any, batch: int, workers: int) -> Iterator[Epoch]:
    held = [stock.loader(dataset, batch, workers)]
    try:
        yield lambda: held[0]
    finally:
        # Its workers end only when it is collected.
        held.clear()
        gc.collect()


def quickest(peer: str, candidates: Mapping[str, Side], setup: Setup, notes: list[str]) -> str:
    @contextmanager
    def timed(side: Side) -> Iterator[Turn]:
        with side as epoch:
            yield until_quiet(epoch)

    return search(peer, {name: timed(side) for name, side in candidates.items()}, setup, notes)


def images_a_second(
    sides: Mapping[str, Side], images: int, setup: Setup, notes: list[str]
) -> dict[str, list[float]]:
    """Each side's first epoch starts its workers and shows its batches, and is not counted."""
    kinds, turns = {}, {}
    with ExitStack() as stack:
        for name, side in sides.items():
            epoch = stack.enter_context(side)
            started = time.perf_counter()
            kinds[name] = kinds_of(epoch())
            repeats = round(MIN_TURN_SECONDS / (time.perf_counter() - started))
            wait_for_quiet()
            turns[name] = until_quiet(epoch, setup.size(max(1, repeats), 1))
        notes += [same_batches(kinds), idle_note()]
        return {name: [images / one for one in took] for name, took in in_turns(turns, setup.rounds).items()}
