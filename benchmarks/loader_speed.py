"""PlatformAgnosticDataLoader with num_workers="auto", against the stock loader at each worker count.

    python benchmarks/loader_speed.py CIFAR_ROOT PHOTO_FOLDER

CIFAR_ROOT holds cifar-10-batches-py. The stock loader keeps its workers between epochs, and each loader has
an epoch to warm up. Its best count is found first; it then takes turns with ours, an epoch at a time.
Last, each gives its first CIFAR batch under spawn.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from results import spread
from torch.utils.data import DataLoader, Dataset
from user_datasets import Cifar, Photographs, Trivial

from framework import PlatformAgnosticDataLoader
from framework.host.resources import usable_cpus

ROUNDS_TO_CHOOSE = 3
MIN_SECONDS = 25


def samples_per_second(loader: DataLoader[Any]) -> float:
    started = time.perf_counter()
    return sum(len(inputs) for inputs, _ in loader) / (time.perf_counter() - started)


def compare_epochs(name: str, dataset: Dataset[Any], batch: int, rounds: int, method: str | None) -> None:
    cpus = usable_cpus()
    stock = {0: DataLoader(dataset, batch, shuffle=True)}
    for count in sorted({1, max(1, cpus // 2), cpus, cpus + 1, 2 * cpus}):
        options: dict[str, Any] = {"num_workers": count, "multiprocessing_context": method}
        stock[count] = DataLoader(dataset, batch, shuffle=True, persistent_workers=True, **options)
    ours = PlatformAgnosticDataLoader(dataset, batch, shuffle=True, multiprocessing_context=method)
    tried = [list(map(samples_per_second, stock.values())) for _ in range(1 + ROUNDS_TO_CHOOSE)][1:]
    rates = dict(zip(stock, map(statistics.median, zip(*tried, strict=True)), strict=True))
    best = max(rates, key=rates.__getitem__)
    samples_per_second(ours)
    pairs: list[tuple[float, float]] = []
    started = time.monotonic()
    # A machine's speed drifts, so short epochs get many pairs, and the two take turns to go first.
    while len(pairs) < rounds or time.monotonic() - started < MIN_SECONDS:
        turn = -1 if len(pairs) % 2 else 1
        mine, theirs = [samples_per_second(loader) for loader in (ours, stock[best])[::turn]][::turn]
        pairs.append((mine, theirs))
    mine, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}, batches of {batch}; median samples/s")
    print("  stock, by workers  " + ", ".join(f"{count}: {rate:,.0f}" for count, rate in rates.items()))
    workers = ours.stats.workers
    print(f"  in {len(pairs)} pairs: stock with {best}, {theirs:,.0f}; auto with {workers}, {mine:,.0f}")
    print(f"  ratio {spread([a / b for a, b in pairs])}; the target is 0.95")


def seconds_to_first_batch(kind: type[DataLoader[Any]], dataset: Dataset[Any], **options: Any) -> float:
    started = time.perf_counter()
    batches = iter(kind(dataset, 256, shuffle=True, multiprocessing_context="spawn", **options))
    next(batches)
    return time.perf_counter() - started


def compare_starts(dataset: Dataset[Any], rounds: int) -> None:
    ways: dict[str, tuple[Any, Any]] = {
        "auto": (PlatformAgnosticDataLoader, "auto"),
        "ours, 2 workers": (PlatformAgnosticDataLoader, 2),
        "stock, 2 workers": (DataLoader, 2),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, (kind, workers) in ways.items():
            seconds[name].append(seconds_to_first_batch(kind, dataset, num_workers=workers))
    print("The first CIFAR batch of 256 under spawn; median seconds")
    for name, values in seconds.items():
        ratios = [theirs / own for theirs, own in zip(seconds["stock, 2 workers"], values, strict=True)]
        print(f"  {name:<19}{statistics.median(values):.3f}; times sooner: {spread(ratios)}")
    print("  The target for auto is 20.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", metavar="CIFAR_ROOT", type=Path)
    parser.add_argument("photos", metavar="PHOTO_FOLDER", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--start-method", help="for the epochs; by default, this system's")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")

    print(f"{usable_cpus()} cores, torch {torch.__version__}, {options.rounds} rounds")
    how = options.rounds, options.start_method
    for batch in 32, 256:
        compare_epochs("Trivial tensors", Trivial(50_000), batch, *how)
    compare_epochs("CIFAR through PIL", Cifar(options.cifar, 10_240), 128, *how)
    compare_epochs("JPEG photographs", Photographs(options.photos, 768), 32, *how)
    compare_starts(Cifar(options.cifar), min(options.rounds, 3))


if __name__ == "__main__":
    main()
