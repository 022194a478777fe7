"""The memory of four spawned workers and their parent, with a 1 GB array in the dataset. Linux only.

    python benchmarks/loader_memory.py

It sums PSS, which counts a shared page once, after an epoch that reads every byte. Each loader is also
measured with a tiny array, to tell the data from the interpreters.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset

from framework import PlatformAgnosticDataLoader

ROW = 10_000


class Rows(Dataset[Any]):
    def __init__(self, size: int) -> None:
        self.rows = np.random.default_rng(0).integers(256, size=(size // ROW, ROW), dtype=np.uint8)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index].max()


def gigabytes(kind: type[DataLoader[Any]], size: int) -> float:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = kind(Rows(size), 64, num_workers=4, multiprocessing_context="spawn", persistent_workers=True)
    for _ in range(2):
        assert sum(map(len, loader)) == size // ROW
    parent = psutil.Process()
    children = parent.children(recursive=True)
    assert len(children) == 4
    return sum(one.memory_full_info().pss for one in (parent, *children)) / 1e9


def in_a_new_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(gigabytes, *arguments).result()


def main() -> None:
    for kind in DataLoader, PlatformAgnosticDataLoader:
        bare, full = (in_a_new_process(kind, size) for size in (256 * ROW, 10**9))
        print(f"{kind.__name__:<28}{full:.2f} GB, of which the array accounts for {full - bare:.2f}")
    print("The target is the user's array and at most one shared copy.")


if __name__ == "__main__":
    main()
