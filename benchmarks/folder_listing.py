"""How the time and memory of a start and of `check --data` grow with ten times as many files. Linux only.

    python benchmarks/folder_listing.py [FILES]

FILES is the larger size, by default 600,000. The images are 2 x 2 pixels and all different, so that the
figures show the cost of each path, not that of decoding. As all have one size, a first start opens each one
to look for copies, and a second finds their digests in the cache. They are made in the temporary folder,
where each takes one block of the disk: 2.7 GB in all on most. Each figure comes from a fresh process. Memory
is the peak above what that process held once it had done the same to a hundred files.
"""

import ctypes
import gc
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CLASSES = 100
JOBS = "first start", "second start", "check --data"


def make_files(root: Path, count: int) -> None:
    classes = min(CLASSES, count // 50)
    for label in range(classes):
        folder = root / f"class_{label:03}"
        folder.mkdir(parents=True)
        for place, number in enumerate(range(label, count, classes)):
            (folder / f"IMG_{place:06}.pgm").write_bytes(b"P5 2 2 255\n" + number.to_bytes(4, "big"))
    root.with_suffix(".yaml").write_text("data: {source: folder}", "utf-8")


def do(job: str, root: Path) -> int:
    from framework import load_config
    from framework.runs.loaders import source_of
    from framework.tools.check_data import check_data

    places = f"data.root={root.as_posix()}", f"data.cache_dir={root.as_posix()}.cache"
    config = load_config(root.with_suffix(".yaml"), *places)
    if job != JOBS[-1]:
        source = source_of(config)
        assert source.record
        source.record.finder.digest()
        return sum(map(len, source.splits.values()))
    found = check_data(config)
    assert not found.errors, found.errors
    return found.samples_read


def measure(job: str, root: Path, count: int) -> tuple[float, float]:
    """Return the seconds and the megabytes that the work takes."""
    do(job, root.with_name("100"))
    # Freed memory that the process still holds would hide the first megabytes.
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5", "ascii")  # the peak starts again from here
    baseline, started = peak_megabytes(), time.perf_counter()
    assert do(job, root) == count
    return time.perf_counter() - started, peak_megabytes() - baseline


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024 / 1e6


def in_a_new_process(job: str, root: Path, count: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, job, root, count).result()


def main() -> None:
    few = max(1000, int(sys.argv[1]) if sys.argv[1:] else 600_000) // 10
    with tempfile.TemporaryDirectory() as folder:
        for count in {100, few, 10 * few}:
            make_files(Path(folder, str(count)), count)
        for job in JOBS:
            figures = []
            for count in few, 10 * few:
                seconds, megabytes = in_a_new_process(job, Path(folder, str(count)), count)
                print(f"{job:<16}{count:>9,} files {seconds:8.2f} s {megabytes:8.1f} MB", flush=True)
                figures.append((seconds, max(megabytes, 0.1)))
            times, memory = (large / small for small, large in zip(*figures, strict=True))
            print(f"{job:<16}{'ratio':>15} {times:8.1f} x {memory:8.1f} x", flush=True)
    print("The target is about ten times the time and memory, or less.")


if __name__ == "__main__":
    main()
