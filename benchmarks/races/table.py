"""From a CSV file of a million rows to the first batch, against pyarrow's read of the same file.

Each figure comes from a fresh process, which first reads a small file, so that imports are left out.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import OURS, Setup, rotations
from benchmarks.loading import config_of, our_side
from benchmarks.races.scale import MAX_ROUNDS, Cost, Job, measure
from benchmarks.results import Result, Row
from framework.host.system import os_name

FEATURES, LITTLE, MAX_MEGABYTES = 50, 1000, 800
PEER = "pyarrow's read_csv"


def _path(setup: Setup, rows: int) -> Path:
    return setup.scratch / f"table-{rows}.csv"


def write_table(setup: Setup, rows: int) -> None:
    """Numbers with six decimals, and one of ten classes."""
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=rows).round(6) for n in range(FEATURES)}
    csv.write_csv(pa.table({**columns, "label": rng.integers(10, size=rows)}), _path(setup, rows))


def ours(setup: Setup, rows: int) -> Callable[[], object]:
    config = config_of(setup, {"source": "table", "root": str(_path(setup, rows))}, 256)
    config.training.platform_settings.linux.num_workers = 0
    config.data.val_fraction = config.data.test_fraction = None

    def first_batch() -> None:
        with our_side(config) as epoch:
            next(iter(epoch()))

    return first_batch


def theirs(setup: Setup, rows: int) -> Callable[[], object]:
    return lambda: csv.read_csv(_path(setup, rows))


def race(setup: Setup) -> Result:
    rows = setup.size(1_000_000, 2 * LITTLE)
    work = f"{rows:,} rows of {FEATURES} numbers, to the first batch"
    if os_name() != "linux":
        return Result([Row(work, PEER, fault="it reads memory as only Linux tells it")])
    for size in LITTLE, rows:
        write_table(setup, size)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    jobs: dict[str, Job] = {OURS: ours, PEER: theirs}
    costs: dict[str, list[Cost]] = {name: [] for name in jobs}
    for name in rotations(jobs, min(setup.rounds, MAX_ROUNDS)):
        with ProcessPoolExecutor(1, context) as process:
            costs[name].append(process.submit(measure, jobs[name], setup, LITTLE, rows).result())
    (seconds, megabytes, _), (peer_seconds, peer_megabytes, _) = (
        zip(*own, strict=True) for own in costs.values()
    )
    limit = [MAX_MEGABYTES] * len(megabytes)
    figures = [
        Row(f"{work}: time", PEER, "s", seconds, peer_seconds, ("at most", 2)),
        Row(f"{work}: memory", "the limit", "MB", megabytes, limit, ("at most", 1)),
    ]
    notes = [
        f"The file has {_path(setup, rows).stat().st_size / 1e6:,.0f} MB, and is in the page cache.",
        f"pyarrow has its defaults, with {pa.cpu_count()} threads, and adds {max(peer_megabytes):,.0f} MB.",
        "Crosstrain also takes the fingerprint, finds duplicates, splits the rows and measures the features.",
    ]
    return Result(figures, notes)
