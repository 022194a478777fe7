"""PlatformAgnosticDataLoader with num_workers="auto", against the stock loader at each worker count.

    python benchmarks/loader_speed.py CIFAR_ROOT PHOTO_FOLDER

CIFAR_ROOT holds cifar-10-batches-py. The stock loader keeps its workers between epochs. After an epoch
to warm up, the loaders take turns, an epoch at a time. Then each gives its first CIFAR batch under spawn.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from user_datasets import Cifar, Photographs, Trivial

from framework import PlatformAgnosticDataLoader
from framework.host.cpus import usable_cpus


def samples_per_second(loader: DataLoader[Any]) -> float:
    started = time.perf_counter()
    return sum(len(inputs) for inputs, _ in loader) / (time.perf_counter() - started)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare_epochs(name: str, dataset: Dataset[Any], batch: int, rounds: int, method: str | None) -> None:
    cpus = usable_cpus()
    stock = {0: DataLoader(dataset, batch, shuffle=True)}
    for count in sorted({1, max(1, cpus // 2), cpus, cpus + 1, 2 * cpus}):
        workers: dict[str, Any] = {"num_workers": count, "multiprocessing_context": method}
        stock[count] = DataLoader(dataset, batch, shuffle=True, persistent_workers=True, **workers)
    ours = PlatformAgnosticDataLoader(dataset, batch, shuffle=True, multiprocessing_context=method)
    loaders = [ours, *stock.values()]
    mine, *rest = zip(*[list(map(samples_per_second, loaders)) for _ in range(rounds + 1)][1:], strict=True)
    rates = dict(zip(stock, rest, strict=True))
    best = max(rates, key=lambda count: statistics.median(rates[count]))
    listed = ", ".join(f"{count}: {statistics.median(values):,.0f}" for count, values in rates.items())
    ratios = [a / b for a, b in zip(mine, rates[best], strict=True)]
    print(f"{name}, batches of {batch}; median samples/s\n  stock, by workers  {listed}")
    print(f"  auto               {ours.stats.workers}: {statistics.median(mine):,.0f}")
    print(f"  ratio to the best  {spread(ratios)}; the target is 0.95")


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
    compare_starts(Cifar(options.cifar), options.rounds)


if __name__ == "__main__":
    main()
