"""When workers start, how many there are, and how far they run ahead."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import debugpy
import pytest
import torch

from framework.loader import workers as workers_module
from framework.loader.workers import LoadTimes
from loading import Calls, Noisy, epochs, first_time, flat, load, pids, record, recorded, with_pid
from support import python, wait_for, write


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr("framework.loader.workers.cpus_per_rank", lambda: 3)


class MeetsTheOthers:
    """No worker gets past loading this until all four have started."""

    def __init__(self):
        # More than a pipe holds, which is what makes torch start its workers one by one.
        self.ballast = [str(n) for n in range(100_000)]

    def __setstate__(self, state):
        record(os.getpid(), "arrived")
        wait_for(lambda: len(recorded("arrived")) >= 4)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid()


def test_four_spawned_workers_start_once_and_together():
    loader = load(MeetsTheOthers(), 1, 4, "spawn", worker_init_fn=lambda number: record(number, "init"))
    first, second, third = map(flat, epochs(loader, 3))
    assert first == second == third == first[:4] * 2
    assert sorted(first[:4]) == sorted(recorded("arrived"))
    assert sorted(recorded("init")) == [0, 1, 2, 3]


def test_auto_loads_here_while_workers_start_and_the_batches_are_the_same(three_cores):
    def sample(dataset, index):
        dataset.calls += 1
        time.sleep(0.01 * dataset.slow)
        return dataset.inner[index]

    dataset = Calls(sample, 40, inner=Noisy(), calls=0, slow=True)
    loader, batches = load(dataset, 2, "auto", "spawn", shuffle=True, collate_fn=with_pid), []
    wait_for(lambda: batches.extend(loader) or len({pid for pid, _ in batches}) == 4)
    assert batches[0][0] == os.getpid()
    assert dataset.calls == 0
    assert loader.stats.workers == 3
    dataset.slow = False
    assert [rows for _, rows in batches] == flat(
        epochs(load(dataset, 2, 0, shuffle=True), len(batches) // 20)
    )


def test_auto_starts_no_worker_for_a_small_job(three_cores):
    loader = load(pids(200), workers="auto")
    assert set(flat(loader)) == {os.getpid()}
    assert loader.stats.workers == 0
    assert loader.num_workers == 3


def test_auto_does_not_run_ahead_of_a_collate_fn_that_uses_one_buffer(three_cores):
    buffer = torch.zeros(2, dtype=torch.int64)
    loader = load(range(80), 2, "auto", collate_fn=lambda rows: {"rows": buffer.copy_(torch.tensor(rows))})
    assert flat(batch["rows"].tolist() for batch in loader) == list(range(80))


def test_workers_follow_the_callers_gradient_mode():
    loader = load(Calls(lambda *_: (torch.is_grad_enabled(), torch.ones(1).is_inference()), 1), 1, 1)
    with torch.inference_mode():
        assert flat(loader) == [(False, False)]
    assert flat(loader) == [(True, False)]


def test_with_auto_a_change_counts_from_the_next_pass(three_cores):
    dataset = Calls(lambda dataset, _: time.sleep(0.02) or dataset.epoch, 40, epoch=0)
    loader, seen = load(dataset, 1, "auto"), []
    for batch in loader:
        dataset.epoch = 1
        seen += batch
    assert set(seen) == {0}
    assert set(flat(loader)) == {1}
    assert loader.stats.workers > 0


def test_auto_gives_up_workers_in_which_the_code_cannot_run(three_cores):
    def sample(dataset, index):
        time.sleep(0.01)
        if os.getpid() != dataset.home:
            raise RuntimeError("This session belongs to another process")
        return index

    loader = load(Calls(sample, 60, home=os.getpid()), 1, "auto")
    with pytest.warns(UserWarning, match="another process.* on a batch that loads here") as caught:
        wait_for(lambda: flat(loader) == list(range(60)) and len(caught))


@pytest.mark.parametrize(
    ("cost", "step", "left", "needed"),
    [(0.1, 0.05, 99, 3), (0.1, 1, 99, 1), (0.1, 20, 99, 0), (0.0002, 0, 10**6, 0), (0.01, 0.01, 3, 0)],
)
def test_the_count_follows_the_cost_of_a_batch_against_the_step(cost, step, left, needed):
    pace = LoadTimes()
    for seconds in 0.1, cost, cost:
        pace.record(seconds, 1, 0)
        pace.steps.append(step)
    assert pace.workers_needed(left) == needed


def test_auto_shares_the_cores_among_local_ranks(monkeypatch):
    monkeypatch.setattr("framework.host.resources.usable_cpus", lambda: 8)
    counts = []
    for ranks in "1", "2", "8":
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        counts.append(load(range(9), workers="auto").num_workers)
    assert counts == [8, 4, 0]


@pytest.mark.parametrize(("most_bytes", "ahead"), [(None, 8), (2_500_000, 2), (1, 1)])
def test_prefetch_is_bounded_in_bytes(most_bytes, ahead):
    dataset = Calls(lambda _, index: record(index) or torch.zeros(250_000), 40)
    loader = load(dataset, 1, prefetch_factor=4, prefetch_bytes=most_bytes)
    batches = iter(loader)
    list(islice(batches, 10))
    wait_for(lambda: len(recorded()) >= 10 + ahead)
    time.sleep(0.3)
    assert len(recorded()) == 10 + ahead


@pytest.mark.parametrize(("free", "workers"), [(2.6, 2), (0.5, 0)])
def test_fewer_workers_start_where_memory_is_short(free, workers, monkeypatch, caplog):
    monkeypatch.setattr(workers_module, "worker_bytes", lambda *_: 10**9)
    monkeypatch.setattr(workers_module, "available_memory", lambda: int((free - loader.stats.workers) * 1e9))
    loader = load(pids(), 1, 8)
    assert len(set(flat(flat(epochs(loader)))) - {os.getpid()}) == workers
    assert caplog.text.count(f"uses {workers} of 8 workers") == caplog.text.count("of memory is free") == 1


def test_the_idle_workers_of_many_loaders_make_room_but_not_those_in_mid_pass(monkeypatch):
    monkeypatch.setattr(workers_module, "MAX_IDLE_WORKERS", 1)
    loaders = [load(range(8), workers=1) for _ in range(4)]
    under_way = iter(loaders[0])
    assert [flat(loader) for loader in loaders[1:]] == [list(range(8))] * 3
    assert [loader.stats.workers for loader in loaders] == [1, 0, 1, 1]
    assert flat(under_way) == flat(loaders[1]) == list(range(8))


class OneFits:
    def __init__(self, how):
        self.how = how

    def __setstate__(self, state):
        if not first_time("room"):
            if state["how"] == "dies":
                os._exit(3)
            raise OSError("[WinError 1455] The paging file is too small for this operation to complete")

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize(("how", "why"), [("raises", "paging file"), ("dies", "status 3 as it started")])
@pytest.mark.windows
def test_workers_that_cannot_start_are_done_without(how, why, caplog):
    pids_seen = set(flat(flat(epochs(load(OneFits(how), 1)))))
    assert len(pids_seen) == 1
    assert os.getpid() not in pids_seen
    assert "uses 1 of 2 workers" in caplog.text
    assert why in caplog.text


def test_a_default_socket_timeout_does_no_harm():
    socket.setdefaulttimeout(0.01)
    try:
        batches = list(load(Calls(lambda *_: time.sleep(0.05) or torch.ones(30_000), 4), 1, 1))
    finally:
        socket.setdefaulttimeout(None)
    assert len(batches) == 4


DEBUGGED = """
import os
from framework import PlatformAgnosticDataLoader

class Samples:
    def __len__(self):
        return 1
    def __getitem__(self, index):
        where = os.getpid()
        return where

print("here:", list(PlatformAgnosticDataLoader(Samples(), None, num_workers=1)) == [os.getpid()])
"""


@pytest.mark.full
def test_under_pdb_a_breakpoint_in_getitem_is_hit():
    commands = "break 9\ncontinue\np 'stopped at', index\ncontinue\nquit\n"
    done = python("-m", "pdb", write("script.py", DEBUGGED), input=commands)
    assert "('stopped at', 0)" in done.stdout
    assert "here: True" in done.stdout
    assert "A debugger is attached" in done.stderr


def test_a_call_to_breakpoint_moves_the_loading_to_the_main_process():
    script = write("script.py", DEBUGGED.replace("return where", "breakpoint(); return where"))
    done = python(script, input="p 'stopped at', index\ncontinue\n")
    assert "('stopped at', 0)" in done.stdout
    assert "has a breakpoint" in done.stderr


@pytest.mark.full
def test_neither_coverage_nor_an_imported_debugger_counts():
    done = python("-m", "coverage", "run", write("script.py", "import debugpy.server, pdb" + DEBUGGED))
    assert "here: False" in done.stdout
    assert "is attached" not in done.stderr


def talk_as_an_editor(connection, requests):
    for number, (command, arguments) in enumerate(requests, 1):
        body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments})
        connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
    while connection.recv(65536):
        pass


@pytest.mark.full
@pytest.mark.parametrize("debugger", ["debugpy", "pydevd"])
def test_under_an_editors_debugger_there_are_no_workers(debugger):
    """The test plays the editor, on a port of its own. debugpy ships pydevd, on which PyCharm's is built."""
    with socket.create_server(("127.0.0.1", 0)) as editor, ThreadPoolExecutor(1) as thread:
        editor.settimeout(120)
        port, script = editor.getsockname()[1], write("script.py", DEBUGGED)
        pydevd = Path(debugpy.__file__).parent / "_vendored/pydevd/pydevd.py"
        words = {
            "debugpy": ["-m", "debugpy", "--connect", f"127.0.0.1:{port}", "--wait-for-client", script],
            "pydevd": [pydevd, "--json-dap-http", "--client", "127.0.0.1", "--port", port, "--file", script],
        }
        run = thread.submit(python, *words[debugger], timeout=300)
        with editor.accept()[0] as connection, suppress(ConnectionError):
            requests = [("initialize", {"adapterID": "test"}), ("attach", {}), ("configurationDone", {})]
            talk_as_an_editor(connection, requests)
    assert "here: True" in run.result().stdout
    assert "A debugger is attached" in run.result().stderr
