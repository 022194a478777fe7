"""PlatformAgnosticDataLoader beside the stock loader, as a script on Windows meets them: start-up included.

    python benchmarks/windows_loader.py PHOTO_FOLDER
    python tools/wine.py benchmarks/windows_loader.py PHOTO_FOLDER

Each loader is made anew, serves three epochs of photographs under spawn, and ends its workers. An epoch is
sized to last about 25 seconds with no workers. The loaders take turns, in an order that rotates.
"""

import argparse
import gc
import itertools
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loader_speed import samples_per_second
from results import spread
from torch.utils.data import DataLoader
from user_datasets import Photographs

from framework import PlatformAgnosticDataLoader
from framework.host.resources import usable_cpus

BATCH, EPOCHS = 32, 3
OURS, ALONE = 'ours, "auto"', "stock, no workers"


def contestants() -> dict[str, Callable[..., DataLoader[Any]]]:
    spawned, cpus = {"multiprocessing_context": "spawn"}, usable_cpus()
    makers = {OURS: partial(PlatformAgnosticDataLoader, **spawned), ALONE: partial(DataLoader)}
    for count in cpus, cpus + 1:
        makers[f"stock, {count} persistent workers"] = partial(
            DataLoader, num_workers=count, persistent_workers=True, **spawned
        )
    return {**makers, f"stock, {cpus} workers": partial(DataLoader, num_workers=cpus, **spawned)}


def epoch_seconds(make: Callable[..., DataLoader[Any]], dataset: Photographs) -> list[float]:
    """The time of each epoch. The first includes starting the workers, and the last ending them."""
    marks = [time.perf_counter()]
    loader = make(dataset, BATCH, shuffle=True)
    for _ in range(EPOCHS):
        assert sum(len(inputs) for inputs, _ in loader) == len(dataset)
        marks.append(time.perf_counter())
    del loader
    gc.collect()
    marks[-1] = time.perf_counter()
    return [end - start for start, end in itertools.pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", metavar="PHOTO_FOLDER", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epoch-seconds", type=float, default=25)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")

    trial = DataLoader(Photographs(options.photos, 480), BATCH)
    size = round(max(samples_per_second(trial) for _ in range(2)) * options.epoch_seconds / BATCH) * BATCH
    dataset, makers = Photographs(options.photos, size), contestants()
    print(f"{platform.system()}, {usable_cpus()} cores, torch {torch.__version__}; {size:,} images an epoch")
    totals: dict[str, list[float]] = {name: [] for name in makers}
    for turn in range(options.rounds):
        for name in itertools.islice(itertools.cycle(makers), turn, turn + len(makers)):
            seconds = epoch_seconds(makers[name], dataset)
            totals[name].append(sum(seconds))
            print(f"  {name:<30}" + " + ".join(f"{one:.1f}" for one in seconds) + " s", flush=True)
    print("Median seconds, and how many times as fast ours is (range)")
    for name, theirs in totals.items():
        ratios = [their / our for their, our in zip(theirs, totals[OURS], strict=True)]
        print(f"  {name:<30}{statistics.median(theirs):6.1f}  {spread(ratios)}")
    print("The target is 1.5 against no workers, and 1 against the rest.")


if __name__ == "__main__":
    main()
