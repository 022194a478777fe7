"""How code and arrays reach workers, and how a change follows them."""

import functools
import multiprocessing
import os
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ImageFile

from framework import PreloadedDataset
from framework.loader import workers as workers_module
from framework.loader.dataset_copies import PrivateCopy
from framework.loader.pickling import deserialize, serialize
from loading import (
    BOTH_WAYS,
    START_METHODS,
    Calls,
    epochs,
    flat,
    from_workers,
    linux_only,
    load,
    needs_fork,
    plain,
    with_pid,
)
from support import python, write

pytestmark = pytest.mark.filterwarnings("error:The data loads in this process")


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.windows
def test_code_made_at_run_time_reaches_workers_and_its_classes_come_back(method):
    @dataclass
    class Box:
        content: int

        def doubled(self):
            return 2 * self.content

    @functools.lru_cache(maxsize=5)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Local:
        def __init__(self):
            self.Row = namedtuple("GenericDict", "box value")
            self.transform = lambda n: factorial(n) + self.offset

        @functools.cached_property
        def offset(self):
            return 100

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.Row(Box(index), self.transform(index))

    dataset, method_before = Local(), Box.doubled
    rows = flat(from_workers(load(dataset, workers=1, method=method, collate_fn=lambda rows: with_pid(rows))))
    assert rows == flat(load(dataset, workers=0))
    assert type(rows[0]) is dataset.Row
    assert Box.doubled == method_before


SCRIPT = """
import os, torch
from random import random
from framework import PlatformAgnosticDataLoader as DataLoader

print("one line", flush=True)
SCALE = 2

class Points:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        x = torch.tensor([random()])
        return x, SCALE * x, os.getpid()

def main(_=None):
    loader = DataLoader(Points(), 2, num_workers=1, multiprocessing_context="spawn")
    model = torch.nn.Linear(1, 1)
    for epoch in range(150):
        for x, y, pids in loader:
            assert os.getpid() not in pids
            (model(x) - y).square().mean().backward()
            for weights in model.parameters():
                weights.data -= 0.2 * weights.grad
            model.zero_grad()
    print(f"slope {model.weight.item():.2f}")
"""
NOTEBOOK = "import sys; exec(compile(sys.stdin.read(), '<ipython-input-1>', 'exec'))"


@pytest.mark.full_after_first
@pytest.mark.parametrize("how", ["file", "-c", "cell"])
@pytest.mark.windows
def test_a_script_with_no_guard_trains_and_runs_once(how):
    code = SCRIPT + "main()"
    words = {"file": [write("script.py", code)], "-c": ["-c", code], "cell": ["-c", NOTEBOOK]}[how]
    done = python(*words, input=code)
    assert done.stdout.splitlines() == ["one line", "slope 2.00"]
    assert done.stderr == ""


@pytest.mark.full
def test_a_script_that_was_itself_spawned_gets_workers():
    done = python(write("script.py", SCRIPT + "if __name__ == '__main__': torch.multiprocessing.spawn(main)"))
    assert done.stdout.splitlines()[-1:] == ["slope 2.00"]
    assert done.stderr == ""


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", BOTH_WAYS)
def test_a_change_between_epochs_reaches_the_same_workers(method, monkeypatch):
    def sample(dataset, index):
        switches = ImageFile.LOAD_TRUNCATED_IMAGES, torch.get_default_dtype()
        return dataset.epoch, dataset.array[index], dataset.tensor[index].item(), dataset.names[-1], *switches

    dataset = Calls(sample, 2, epoch=0, array=np.zeros(9999), tensor=torch.zeros(9999), names=["a"] * 999)
    loader, pids_seen = load(dataset, 1, method=method, collate_fn=with_pid), set()
    changes = [
        lambda: None,
        lambda: setattr(dataset, "epoch", 1),
        lambda: dataset.array.fill(2),
        lambda: dataset.tensor.add_(3),
        lambda: dataset.array.fill(0),
        lambda: dataset.names.append("b"),
        lambda: monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True),
    ]
    for change in changes:
        change()
        batches = list(loader)
        pids_seen |= {pid for pid, _ in batches}
        assert [rows for _, rows in batches] == [[dataset[0]], [dataset[1]]]
    assert len(pids_seen - {os.getpid()}) == 2


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", BOTH_WAYS)
def test_arrays_of_every_layout_arrive_as_they_were(method):
    base, tensor = np.arange(6000.0).reshape(20, 300), torch.arange(6000).view(20, 300)
    np.save("rows.npy", base)
    torch.save(torch.arange(300_000.0), "rows.pt")
    edited, edited_tensor = np.load("rows.npy", "c"), torch.load("rows.pt", mmap=True, weights_only=True)
    edited[0] = edited_tensor[0] = -1
    held = [
        *(base, base.T, base[::-2, 5:9], np.asfortranarray(base), np.broadcast_to(base[1], (2, 300))),
        *(np.lib.stride_tricks.sliding_window_view(base[0], 3), base.astype("M8[s]"), base.astype(object)),
        *(np.zeros(400, "i2,f8"), np.ma.masked_less(base, 9), base[:0], np.frombuffer(bytes(2000), "u1")),
        *(tensor, tensor[3, 4], tensor.T[1:], tensor.bfloat16(), tensor[:0], torch.ones(1).expand(3, 2)),
        *(torch.nn.Parameter(tensor.float()), torch.from_numpy(base), tensor.bool(), (tensor * 1j).conj()),
        *(np.load("rows.npy", "r")[3:], edited, edited_tensor[:9], torch.load("rows.pt", mmap=True)[-9:]),
    ]
    dataset = Calls(lambda dataset, index: dataset.held[index], len(held), held=held)
    arrived = from_workers(load(dataset, None, 1, method, collate_fn=with_pid))
    assert [n for n, array in enumerate(held) if plain(array) != plain(arrived[n])] == []


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", BOTH_WAYS)
def test_a_workers_writes_are_its_own_except_to_what_is_made_for_sharing(method):
    def sample(dataset, index):
        dataset.own[0] += 1
        dataset.tensor[index] = dataset.file[index] = 1
        with dataset.counter.get_lock():
            dataset.counter.value += 1
        return dataset.own[0] > 0

    shared = {
        "counter": multiprocessing.get_context(method).Value("i"),
        "tensor": torch.zeros(4).share_memory_(),
        "file": np.memmap("cache", "u1", "w+", shape=5000),
    }
    dataset = Calls(sample, 4, own=np.zeros(9999), **shared)
    assert list(map(flat, epochs(load(dataset, 1, method=method)))) == [[True] * 4] * 2
    seen = dataset.own[0], dataset.counter.value >= 8, dataset.tensor.sum(), dataset.file.sum()
    assert seen == (0, True, 4, 4)


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", BOTH_WAYS)
def test_a_wrapper_that_delegates_and_a_shared_cache_seen_through_numpy(method):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.cache[index] = self.view[index] = 1

    cache = np.ctypeslib.as_array(multiprocessing.get_context(method).Array("f", 9).get_obj())[2:]
    view = torch.zeros(4).share_memory_().numpy()
    from_workers(load(Wrapper(Calls(None, cache=cache, view=view)), 1, 1, method, collate_fn=with_pid))
    assert cache.sum() == view.sum() == 4


SETTINGS = {"size": 32}


class Progressive:
    step = 0

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return SETTINGS["size"] + self.step


@needs_fork
def test_under_fork_a_change_to_a_global_or_a_class_reaches_the_next_epoch(monkeypatch):
    by_name = Calls(lambda *_: globals()["SETTINGS"]["size"], 1)
    loader = load(
        torch.utils.data.ConcatDataset([Progressive(), by_name]), method="fork", collate_fn=with_pid
    )
    assert from_workers(loader) == [[32, 32]]
    monkeypatch.setitem(SETTINGS, "size", 64)
    assert from_workers(loader) == [[64, 64]]
    monkeypatch.setattr(Progressive, "step", 1)
    assert from_workers(loader) == [[65, 64]]


def anonymous_megabytes(pid):
    lines = dict(line.split(":") for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return sum(int(lines[name].split()[0]) for name in ("Pss_Anon", "Pss_Shmem")) / 1000


@pytest.mark.full
@linux_only
def test_memory_does_not_multiply_with_four_spawned_workers():
    def sample(dataset, _):
        read = dataset.array.max(), dataset.tensor.max(), dataset.file.max(), dataset.stored.max()
        return os.getpid(), read, [dataset.paths[n] for n in range(0, len(dataset.paths), 50)][-1]

    def megabytes(scale):
        np.save(f"{scale}.npy", np.ones(100 * scale, "u1"))
        torch.save(torch.ones(25 * scale), f"{scale}.pt")
        dataset.array, dataset.tensor = np.ones(50 * scale, "u1"), torch.ones(50 * scale, dtype=torch.uint8)
        dataset.file, dataset.stored = np.load(f"{scale}.npy", "r"), torch.load(f"{scale}.pt", mmap=True)
        dataset.paths = PreloadedDataset([f"images/class/{n:020}.jpg" for n in range(scale)])
        return sum(map(anonymous_megabytes, {pid for pid, *_ in flat(loader)}))

    dataset = Calls(sample, 4)
    loader = load(dataset, 1, 4, "spawn")
    bare = megabytes(100)
    # One shared copy of the arrays and of a million paths, and none of the files.
    assert 50 < megabytes(10**6) - bare < 100 + dataset.paths.nbytes / 1e6 + 20


@needs_fork
def test_under_fork_a_great_many_objects_are_inherited_not_copied(monkeypatch):
    monkeypatch.setattr(workers_module, "MAX_COPIED_UNDER_FORK", 10_000)
    dataset = Calls(
        lambda dataset, n: (id(dataset.files), dataset.files[n]), 2, files=[b"a" * 9999, b"b" * 9999]
    )
    loader = load(dataset, 1, method="fork", collate_fn=with_pid)
    for _ in range(2):
        assert from_workers(loader) == [[dataset[0]], [dataset[1]]]
        dataset.files.reverse()


def test_a_class_that_the_loader_makes_at_run_time_can_be_sent_too():
    # A long list is copied into a subclass that pickle can't find by its name.
    copied = PrivateCopy.copy_of(list(range(999)))
    assert deserialize(serialize(copied)) == list(range(999))


def test_a_read_only_view_of_shared_memory_is_read_only_in_a_worker_too():
    view = torch.ones(3).share_memory_().numpy()
    view.flags.writeable = False
    dataset = Calls(lambda dataset, _: dataset.view.flags.writeable, 1, view=view)
    assert list(load(dataset, 1, 1)) == [[False]]
