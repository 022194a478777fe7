"""Open files, locks and the like: what can't reach a worker, and must not be shared with one."""

import functools
import sqlite3
import threading
from pathlib import Path

import h5py
import lmdb
import pytest
from torchvision.transforms import Compose

from framework import explain_pickle
from loading import (
    BOTH_WAYS,
    Calls,
    Noisy,
    epochs,
    flat,
    linux_only,
    load,
    needs_fork,
    with_pid,
)
from support import write

pytestmark = pytest.mark.filterwarnings("error:The data loads in this process")


def hdf5():
    return h5py.File("data.h5", "w").create_dataset("rows", data=[1])


HANDLES = {
    "lock": (threading.Lock, "Make it on first use"),
    "generator": (lambda: (n for n in range(3)), "Keep a list"),
    "text file": (lambda: write("a.txt", "text").open(), "is an open file. Keep its path"),
    "binary file": (lambda: write("a.bin", "text").open("rb"), "is an open file. Keep its path"),
    "sqlite": (lambda: sqlite3.connect("data.db"), "sqlite3.Connection.* Keep its path"),
    "hdf5": (hdf5, "h5py.* Keep its path"),
    "lmdb": (lambda: lmdb.open("data.lmdb", map_size=2**20), "Environment.* Keep its path"),
}


@pytest.mark.parametrize("name", HANDLES)
@pytest.mark.parametrize(("workers", "method"), [("auto", None), *((2, method) for method in BOTH_WAYS)])
@pytest.mark.windows
def test_what_cannot_be_sent_loads_here_with_one_warning(name, workers, method, monkeypatch):
    monkeypatch.setattr("framework.loader.dataloader.max_auto_workers", lambda: 2)
    dataset, (make, hint) = Noisy(), HANDLES[name]
    dataset.transform = Compose([abs, abs, Noisy()])
    expected = epochs(load(dataset, workers=0))
    held = dataset.transform.transforms[2].lock = make()
    loader = load(dataset, workers=workers, method=method)
    with pytest.warns(UserWarning, match=rf"\ndataset\.transform\.transforms\[2\]\.lock .*{hint}") as caught:
        assert epochs(loader) == expected
    assert [one.filename for one in caught] == [epochs.__code__.co_filename]
    assert loader.stats.workers == 0
    assert explain_pickle(dataset) == explain_pickle(loader) == str(caught[0].message).split("\n")[1]
    if name in ("generator", "text file"):
        assert list(held) in ([0, 1, 2], ["text"])


def test_explain_pickle_lists_each_fault_and_none_that_getstate_drops():
    class Careful:
        __slots__ = "dropped", "kept"

        def __getstate__(self):
            return {"kept": self.kept}

    careful, enclosed = Careful(), threading.Lock()
    careful.dropped, careful.kept = threading.Lock(), [*range(999), {"key": threading.RLock()}]
    lines = explain_pickle([careful, functools.partial(lambda: enclosed)]).splitlines()
    paths = [line.partition(" is ")[0] for line in lines]
    assert paths == ["obj[0].kept[999]['key']", "obj[1].func.<closure enclosed>"]
    assert explain_pickle(Noisy()) is None


class Unwelcome(Noisy):
    def __setstate__(self, state):
        raise ImportError("no such thing here")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dataset": Unwelcome()}, "could not load the dataset .ImportError: no such thing here"),
        ({"collate_fn": lambda rows: (n for n in rows)}, "can't send its batch: batch is of type generator"),
    ],
)
def test_what_fails_on_the_way_loads_here_too(options, said):
    options = {"dataset": Noisy(), **options}
    with pytest.warns(UserWarning, match=said) as caught:
        batches = epochs(load(**options))
    # From 3.12 on, Python adds a warning of its own to a fork beside a thread, such as xdist's.
    ours = [warning for warning in caught if warning.category is UserWarning]
    assert list(map(flat, batches)) == list(map(flat, epochs(load(workers=0, **options))))
    assert len(ours) == 1


class Records:
    environment = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.environment = self.environment or lmdb.open("records", map_size=2**20)
        return self.environment.stat()["entries"] + index

    def __getstate__(self):
        return {}


@pytest.mark.windows
def test_under_auto_two_loaders_can_read_one_lmdb_which_opens_once_in_a_process(monkeypatch):
    monkeypatch.setattr("framework.loader.dataloader.max_auto_workers", lambda: 2)
    first, second = Records(), Records()
    loaders = [load(first, workers="auto"), load(second, workers="auto", on_error="skip")]
    assert [flat(loader) for loader in loaders * 2] == [[0, 1, 2, 3]] * 4
    del loaders
    first[0]
    assert flat(load(first, workers="auto")) == [0, 1, 2, 3]
    first.environment.close()


class OpensLate:
    """As the warning advises, but with no __getstate__."""

    file = None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.file = self.file or Path("bytes").open("rb", buffering=0)  # noqa: SIM115
        return read_slowly(self.file, index)


@functools.cache
def opened(path):
    return Path(path).open("rb", buffering=0)


def read_slowly(file, index):
    file.seek(index)
    threading.Event().wait(0.01)
    return file.read(1)[0]


@pytest.mark.full_after_first
@needs_fork
@linux_only
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("holder", ["dataset", "module"])
def test_a_file_that_the_first_batches_open_is_never_shared_with_a_fork(holder, caplog, monkeypatch):
    monkeypatch.setattr("framework.loader.dataloader.max_auto_workers", lambda: 2)
    Path("bytes").write_bytes(bytes(range(60)))
    dataset = OpensLate() if holder == "dataset" else Calls(lambda _, n: read_slowly(opened("bytes"), n), 60)
    loader, pids_seen = load(dataset, 2, "auto", "fork", collate_fn=with_pid), set()
    try:
        while len(pids_seen) < 3:
            batches = list(loader)
            pids_seen |= {pid for pid, _ in batches}
            assert flat(rows for _, rows in batches) == list(range(60))
        assert ("spawns its workers" in caplog.text) == (holder == "module")
        assert getattr(dataset, "file", None) is None
    finally:
        opened.cache_clear()
