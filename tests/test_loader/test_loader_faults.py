"""Workers that die, code that raises, and parents that are killed."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, Subset

from framework.host.processes import is_alive
from framework.loader import shared_memory
from loading import (
    BOTH_WAYS,
    START_METHODS,
    Calls,
    Noisy,
    Stream,
    epochs,
    first_time,
    flat,
    linux_only,
    load,
    pids,
    record,
    recorded,
)
from support import ON_WINDOWS, has_lines, python, wait_for, write


def die():
    psutil.Process().kill()


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", BOTH_WAYS)
def test_a_killed_worker_is_replaced_and_its_batch_is_the_same(method, caplog):
    def sample(dataset, index):
        drawn = dataset.inner[index]
        return die() if index == 5 and first_time("killed") else drawn

    dataset = Calls(sample, inner=Noisy())
    loader = load(dataset, 2, method=method)
    assert epochs(loader) == epochs(load(dataset, 2, 0))
    assert loader.stats.restarts == 1
    assert loader.stats.workers == 2
    assert "Another takes over" in caplog.text


@pytest.mark.parametrize(
    "options", [{"dataset": Noisy(90)}, {"dataset": Stream(90), "shards": 3}], ids=["map", "stream"]
)
def test_workers_killed_at_any_moment_change_no_batch(options):
    def collate(samples):
        return os.getpid(), samples, torch.full((50_000,), samples[0][0])

    seen = []
    for number, (pid, samples, large) in enumerate(load(batch_size=3, collate_fn=collate, **options)):
        assert large.unique().tolist() == [samples[0][0]]
        seen.append(samples)
        if number % 7 == 3:
            psutil.Process(pid).kill()
    assert seen == list(load(batch_size=3, workers=0, **options))


def test_a_batch_that_kills_every_worker_is_named_and_the_rest_can_be_had():
    batches = iter(load(Calls(lambda _, index: record(index) or die() if index == 5 else index), 2))
    assert flat(islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match=r"3 workers in turn were lost on batch 2 \(samples 4, 5\)"):
        next(batches)
    assert flat(batches) == list(range(6, 12))
    assert recorded() == [5, 5, 5]


def test_a_worker_that_leaks_is_replaced(caplog):
    leaked = []

    def sample(_, index):
        leaked.append(b"x" * 20_000_000)
        return index

    loader = load(Calls(sample), 1, 1, max_worker_growth=100e6)
    assert flat(loader) == list(range(12))
    assert 1 <= loader.stats.restarts <= 3
    assert "over max_worker_growth" in caplog.text


def test_a_batch_that_always_outgrows_the_limit_is_named():
    dataset = Calls(lambda *_: (b"x" * 90_000_000, time.sleep(20)))
    with pytest.raises(RuntimeError, match=r"batch 0 .* the last grew by"):
        next(iter(load(dataset, 1, 1, max_worker_growth=50e6)))


@pytest.mark.parametrize(("workers", "method"), [(0, None), ("auto", None), *((1, m) for m in BOTH_WAYS)])
def test_an_error_keeps_its_type_and_traceback_and_names_the_sample(workers, method):
    class PickyError(LookupError):
        def __init__(self, path, code):
            super().__init__(f"{path} is damaged")
            self.code, self.lock = code, threading.Lock()

    def decode(_, index):
        try:
            return Path("absent.jpg").read_bytes() if index == 6 else index
        except OSError as error:
            raise PickyError("cat.jpg", 3) from error

    # Subset has __getitems__, which hides the index.
    batches = iter(load(Subset(Calls(decode), range(12)), workers=workers, method=method))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(PickyError, match="Raised while loading sample 6") as caught:
        next(batches)
    error, last = caught.value, traceback.extract_tb(caught.tb)[-1]
    assert str(error) == "cat.jpg is damaged"
    assert error.code == 3
    assert error.__cause__.filename == "absent.jpg"
    assert last.name == "decode"
    assert last.line.startswith("raise PickyError")
    assert list(batches) == [[8, 9, 10, 11]]


class Breaks(IterableDataset):
    def __iter__(self):
        yield from range(5)
        raise KeyError("gone")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        (
            {"dataset": [torch.ones(1), torch.ones(2)], "collate_fn": None},
            RuntimeError,
            r"collating batch 0 \(samples 0, 1\)",
        ),
        ({"dataset": [(1, 2), (3,)], "collate_fn": None}, RuntimeError, "equal size"),
        ({"dataset": Calls(lambda *_: next(iter(())))}, RuntimeError, "raised StopIteration"),
        ({"dataset": Calls(lambda *_: sys.exit("enough"))}, SystemExit, "enough"),
        ({"dataset": Breaks()}, KeyError, "sample 5 of the stream"),
        ({"dataset": range(4), "worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "division"),
        ({"dataset": range(4), "sampler": Calls(lambda _, n: 1 // (9 - n))}, ZeroDivisionError, "division"),
    ],
)
def test_other_errors(workers, options, kind, said):
    with pytest.raises(kind, match=said):
        list(load(workers=workers, **options))


def failing(bad, size=12):
    def sample(dataset, index):
        drawn = dataset.inner[index]
        if bad(index):
            raise OSError(f"cannot read {index}")
        return drawn

    return Calls(sample, size, inner=Noisy())


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(12))])
def test_skip_drops_single_samples_and_counts_them(wrap, caplog):
    alone, shared = (load(wrap(failing({1, 4, 5, 9}.__contains__)), 2, n, on_error="skip") for n in (0, 2))
    batches = epochs(shared)
    assert [[sample[0] for sample in batch] for batch in batches[0]] == [[0], [2, 3], [6, 7], [8], [10, 11]]
    assert shared.stats.dropped == 8
    assert shared.stats.dropped_indices == [1, 4, 5, 9]
    assert batches == epochs(alone)
    assert "Sample 9 was skipped after OSError: cannot read 9" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_the_budget_holds_for_an_epoch_even_across_a_resume(workers):
    first, second = (load(failing(lambda n: n % 2), 2, workers, on_error="skip", max_errors=3) for _ in "12")
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    batches = iter(second)
    next(batches)
    with pytest.raises(RuntimeError, match=r"max_errors=3 .* sample 7 with OSError: cannot read 7"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(12))])
def test_retry_gives_the_batches_of_a_sound_run(workers, wrap):
    flaky = wrap(failing(lambda n: n in (2, 9) and (first_time(f"once{n}") or first_time(f"twice{n}"))))
    loader = load(flaky, workers=workers, on_error="retry")
    assert list(loader) == list(load(flaky, workers=0))
    assert loader.stats.retried == 2
    assert loader.stats.dropped == 0


def test_retry_gives_up():
    with pytest.raises(OSError, match="cannot read 0"):
        list(load(failing(lambda n: record(n) or True), workers=0, on_error="retry"))
    assert recorded() == [0] * 4


def test_after_ctrl_c_the_same_pass_goes_on(monkeypatch):
    batches = iter(load(Noisy(40)))
    head = [next(batches)]
    with monkeypatch.context() as patch:
        patch.setattr(shared_memory.Inbox, "take", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            head.extend(batches)
    assert head + list(batches) == list(load(Noisy(40), workers=0))


@pytest.mark.parametrize("how", ["close", "drop"])
def test_workers_end_with_their_loader_and_wait_for_no_collector(how):
    loader = load(pids(), 1)
    workers = [psutil.Process(pid) for pid in flat(islice(loader, 2))]
    gc.disable()
    try:
        if how == "close":
            loader.close()
        else:
            del loader
        assert not any(map(is_alive, workers))
    finally:
        gc.enable()


def test_workers_end_with_an_object_that_holds_their_loader_and_its_collate_fn():
    class Experiment:
        def collate(self, samples):
            return samples

    experiment = Experiment()
    experiment.loader = load(pids(), 1, 1, collate_fn=experiment.collate)
    worker = psutil.Process(flat(experiment.loader)[0])
    del experiment
    gc.collect()
    assert worker.pid != os.getpid()
    assert not is_alive(worker)


@linux_only
def test_no_descriptor_or_shared_memory_piles_up():
    def use():
        dataset = Calls(lambda dataset, _: dataset.rows + 1, 100, rows=torch.ones(20_000))
        loader = load(dataset, 1)
        for _ in range(3):
            dataset.rows += 1
            kept = list(loader)
        return len(kept), psutil.Process().num_fds()

    gc.collect()
    before = psutil.Process().num_fds(), Path("/proc/self/maps").read_text().count("memfd:crosstrain")
    kept, most = use()
    after = psutil.Process().num_fds(), Path("/proc/self/maps").read_text().count("memfd:crosstrain")
    assert kept == 100
    assert most - before[0] < 40
    assert after == before


def test_a_program_that_a_worker_starts_has_no_terminal_to_stop_it_and_ends_with_the_loader():
    def sample(*_):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid

    loader = load(Calls(sample, 1), 1, 1)
    program = psutil.Process(flat(loader)[0])
    assert ON_WINDOWS or os.getsid(program.pid) != os.getsid(0)
    loader.close()
    wait_for(lambda: not is_alive(program), 30)


PARENT = """
import os, re, sys, torch
from pathlib import Path
from framework import PlatformAgnosticDataLoader

class Samples:
    rows = torch.ones(100_000)
    def __len__(self):
        return 9
    def __getitem__(self, index):
        if index:
            Path("stuck").write_text("stuck")
            # Under a fork server, only a thread can see the parent go; this call lets no thread run.
            re.match("(a+)+b", "a" * 99) if sys.argv[2] == "native" else __import__("time").sleep(600)
        return self.rows

list(PlatformAgnosticDataLoader(Samples(), num_workers=1, multiprocessing_context=sys.argv[1]))
"""


@pytest.mark.full_after_first
@pytest.mark.windows
@pytest.mark.parametrize("method", START_METHODS)
def test_nothing_outlives_a_killed_parent(method):
    work = "python" if sys.platform == "darwin" or method == "forkserver" else "native"
    parent = subprocess.Popen([sys.executable, write("parent.py", PARENT), method, work])
    try:
        wait_for(lambda: has_lines("stuck"))
        family = psutil.Process(parent.pid).children(recursive=True)
        maps = [one for child in family for one in child.memory_maps()] if sys.platform == "linux" else []
        named = [one.path for one in maps if one.path.startswith("/dev/shm")]
    finally:
        parent.kill()
        parent.wait()
    wait_for(lambda: not any(map(is_alive, family)), 30)
    assert len(family) > 0
    assert [path for path in named if Path(path).exists()] == []


@linux_only
def test_growth_is_seen_where_the_parent_has_kept_freed_memory():
    script = """
        import ctypes
        from framework import PlatformAgnosticDataLoader

        class Hungry(list):
            def __getitem__(self, index):
                return len(b"x" * 90_000_000)

        ctypes.CDLL(None).mallopt(-1, 1 << 29), ctypes.CDLL(None).mallopt(-3, 1 << 29)
        len(b"x" * 300_000_000)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "max_worker_growth": 50e6}
        list(loader := PlatformAgnosticDataLoader(Hungry([0, 0]), **options))
        assert loader.stats.restarts
    """
    done = python(write("hungry.py", script))
    assert done.returncode == 0, done.stderr
