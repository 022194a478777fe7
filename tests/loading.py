"""Datasets and helpers for the loader's tests."""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import IterableDataset, get_worker_info

from framework import PlatformAgnosticDataLoader
from support import CHOSEN

START_METHODS = multiprocessing.get_all_start_methods()
BOTH_WAYS = sorted({"fork", "spawn"} & set(START_METHODS))
needs_fork = pytest.mark.skipif("fork" not in START_METHODS, reason="this system has no fork")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")


def for_examples(most, most_if_spawned, **strategies):
    """Hypothesis's `given`. Under spawn, an example with workers takes seconds."""

    def decorate(check):
        def test():
            count = most_if_spawned if CHOSEN.method == "spawn" else most
            chosen = settings(derandomize=True, deadline=None, database=None, max_examples=count)
            chosen(given(**strategies)(check))()

        return test

    return decorate


def load(dataset, batch_size=4, workers=2, method=CHOSEN, **options):
    """A seeded loader whose batches are plain lists."""
    method = CHOSEN.method if method is CHOSEN else method
    options = {"seed": 0, "collate_fn": list, **options}
    return PlatformAgnosticDataLoader(
        dataset, batch_size, num_workers=workers, multiprocessing_context=method, **options
    )


def epochs(loader, how_many=2):
    return [list(loader) for _ in range(how_many)]


def flat(batches):
    return [sample for batch in batches for sample in batch]


def plain(batch):
    if isinstance(batch, torch.Tensor | np.ndarray):
        return type(batch), batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return {name: plain(value) for name, value in batch.items()}
    return (type(batch), list(map(plain, batch))) if isinstance(batch, list | tuple) else batch


class Calls:
    """Sample `index` is `function(self, index)`."""

    def __init__(self, function, size=12, **attributes):
        vars(self).update(attributes, function=function, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(self, index)


def pids(size=12, seconds=0.0):
    return Calls(lambda _, index: (seconds and time.sleep(seconds)) or os.getpid(), size)


def with_pid(samples):
    return os.getpid(), samples


def from_workers(loader):
    pids_seen, batches = zip(*loader, strict=True)
    assert os.getpid() not in pids_seen
    return list(batches)


class Noisy:
    """It draws from every global generator, and from one of each kind of its own."""

    def __init__(self, size=12):
        self.size = size
        self.own = np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        of_torch = [torch.rand((), generator=g, dtype=torch.float64).item() for g in (None, self.own[3])]
        return index, *of_torch, np.random.rand(), random.random(), *(one.random() for one in self.own[:3])


def noisy_collate(samples):
    return samples, torch.rand(()).item()


class Stream(IterableDataset):
    """Noisy samples, split by get_worker_info() if `splits`."""

    def __init__(self, size=10, splits=True):
        self.samples, self.splits = Noisy(size), splits

    def __iter__(self):
        info = get_worker_info()
        own = slice(info.id, None, info.num_workers) if self.splits else slice(None)
        return (self.samples[index] for index in range(len(self.samples))[own])


def record(value, name="loaded"):
    """A file for each call, as appending from several processes is not atomic on Windows."""
    Path(f"{name}-{time.time_ns()}-{os.getpid()}-{os.urandom(4).hex()}").write_text(str(value))


def recorded(name="loaded"):
    return [int(text) for file in sorted(Path().glob(f"{name}-*")) if (text := file.read_text())]


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
