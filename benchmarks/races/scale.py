"""How time and memory grow with ten times the data. Each figure comes from a fresh process, with no workers.

Fixed costs would hide the growth. So the process first does the same job on a little data, and only what
comes after counts: the seconds, and the peak of its memory above what it then held. Pages of mapped files are
counted apart, since the system takes them back when it needs room.
"""

import ctypes
import gc
import multiprocessing
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import stock
from benchmarks.harness import RaceError, Setup, rotations
from benchmarks.loading import config_of, our_side
from benchmarks.races import step
from benchmarks.races.photos import folder_config
from benchmarks.results import Result, Row
from benchmarks.user_datasets import in_class_folders
from framework import Config
from framework.host.system import os_name

MAX_ROUNDS = 3
SAMPLE_SECONDS = 0.005
# Below this, a peak is the allocator's noise.
MIN_MEGABYTES = 1.0
# A run's fingerprint copies tensors of up to 64 MiB, and reads a few rows of larger ones. Both sizes must
# be larger: if only one paid for the copy, memory would seem to shrink as the data grows.
FEATURES = 288

# Gets ready for a size, and returns the work to measure.
Job = Callable[[Setup, int], Callable[[], object]]


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    mapped: float


def _epoch(config: Config, size: int) -> None:
    config.training.platform_settings.linux.num_workers = 0
    with our_side(config) as epoch:
        if (count := sum(len(inputs) for inputs, _ in epoch())) != size:
            raise RaceError(f"An epoch of {size:,} samples gave {count:,}.")


def arrays(setup: Setup, size: int) -> Callable[[], object]:
    if not (root := setup.scratch / f"arrays-{size}").exists():
        root.mkdir()
        images = np.random.default_rng(0).integers(256, size=(1000, 3, 32, 32), dtype=np.uint8)
        np.save(root / "train_x.npy", np.resize(images, (size, 3, 32, 32)))
        np.save(root / "train_y.npy", np.arange(size) % 10)
    normalize = {"mean": list(stock.CIFAR_MEAN), "std": list(stock.CIFAR_STD)}
    data = {"source": "arrays", "root": str(root), "augment": stock.CIFAR_AUGMENT, "normalize": normalize}
    return lambda: _epoch(config_of(setup, data, 256), size)


def _photos(setup: Setup, size: int, cache: str | None) -> Config:
    if not (root := setup.scratch / f"photos-{size}").exists():
        in_class_folders(setup.photos, root, size)
    return folder_config(setup, root, cache=cache, cache_dir=str(setup.scratch / f"cache-{size}"))


def photographs(setup: Setup, size: int) -> Callable[[], object]:
    config = _photos(setup, size, None)
    return lambda: _epoch(config, size)


def building(setup: Setup, size: int) -> Callable[[], object]:
    config = _photos(setup, size, "decoded")
    shutil.rmtree(str(config.data.cache_dir), ignore_errors=True)

    def build() -> None:
        config.training.platform_settings.linux.num_workers = 0
        with our_side(config) as epoch:
            next(iter(epoch()))

    return build


def reading(setup: Setup, size: int) -> Callable[[], object]:
    """Runs after `building`, whose cache it reads."""
    config = _photos(setup, size, "decoded")
    return lambda: _epoch(config, size)


def training(setup: Setup, size: int) -> Callable[[], object]:
    """The tensors are the user's, so they are made before the measurement."""
    step.source(steps=size, features=FEATURES)
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    return lambda: step.ours(step.Trial(size, {}, folder, features=FEATURES))


# With what each counts, and its sizes: to warm up, and the smaller of the two.
JOBS: dict[str, tuple[Job, str, int, int]] = {
    "An epoch of array batches": (arrays, "images", 512, 25_000),
    "An epoch of photographs": (photographs, "files", 32, 240),
    "Building the decoded cache": (building, "files", 32, 240),
    "An epoch from the decoded cache": (reading, "files", 32, 240),
    "Training the tiny MLP": (training, "steps", 20, 1000),
}


def _megabytes() -> tuple[float, float]:
    """The process's private memory, and its memory that is mapped from files."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text("utf-8").splitlines())
    own, shared, files = (int(lines[f"Rss{kind}"].split()[0]) * 1024e-6 for kind in ("Anon", "Shmem", "File"))
    return own + shared, files


def measure(job: Job, setup: Setup, little: int, size: int) -> Cost:
    job(setup, little)()
    work, done = job(setup, size), threading.Event()
    # Freed memory that the process still holds would hide the first megabytes.
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
    base = peak = _megabytes()

    def watch() -> None:
        nonlocal peak
        while not done.wait(SAMPLE_SECONDS):
            own, files = _megabytes()
            peak = max(peak[0], own), max(peak[1], files)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    done.set()
    return Cost(seconds, max(peak[0] - base[0], MIN_MEGABYTES), peak[1] - base[1])


def race(setup: Setup) -> Result:
    if os_name() != "linux":
        return Result([Row("Ten times the data", "", fault="it reads memory as only Linux tells it")])
    # Such a process has imported torch and done nothing else, and starts at once.
    context, result = multiprocessing.get_context("forkserver"), Result()
    context.set_forkserver_preload([__name__, "framework.runs.rank", "torch._dynamo"])
    for name, (job, unit, little, few) in JOBS.items():
        few = setup.size(few, little + 10)
        sizes = {f"{size:,} {unit}": size for size in (few, 10 * few)}
        costs: dict[str, list[Cost]] = {one: [] for one in sizes}
        for one in rotations(sizes, min(setup.rounds, MAX_ROUNDS)):
            with ProcessPoolExecutor(1, context) as process:
                costs[one].append(process.submit(measure, job, setup, little, sizes[one]).result())
        (less, small), (more, large) = ((one, list(zip(*own, strict=True))) for one, own in costs.items())
        for place, (what, of) in enumerate([("time", "s"), ("memory", "MB")]):
            result.rows.append(
                Row(f"{name}, {more}: {what}", less, of, large[place], small[place], ("at most", 10))
            )
        mapped = " and ".join(f"{statistics.median(one[2]):,.0f}" for one in (small, large))
        result.notes.append(f"{name} also touched {mapped} MB of mapped files.")
    fixed = "There are no workers. Imports and first calls are left out, and memory is the peak above them."
    result.notes.append(
        f"The MLP's rows have {FEATURES} numbers. Data of up to 64 MiB also costs a run's fingerprint a copy."
    )
    result.notes.insert(0, f"{fixed} Under {MIN_MEGABYTES:g} MB counts as that much.")
    return result
