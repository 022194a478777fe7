"""Real signals to a real run."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from framework.host.system import os_name
from framework.runs import rank
from support import (
    ON_WINDOWS,
    UNDER_WINE,
    callback,
    has_lines,
    needs_sigterm,
    own,
    read_json,
    run,
    signal_group,
    start,
    wait_for,
    write,
)

needs_ctrl_break = pytest.mark.skipif(
    UNDER_WINE or not ON_WINDOWS, reason="only Windows can send Ctrl+Break, and Wine can't"
)
SLOW = """
    import multiprocessing, time, torch
    from pathlib import Path

    class Slow:
        calls = 0
        def __len__(self):
            return 10_000
        def __getitem__(self, index):
            self.calls += 1
            if self.calls > 300 and multiprocessing.parent_process():
                # Until the loop has used up the batches before this one.
                time.sleep(0 if Path("waiting").exists() else 1)
                Path("waiting").write_text("yes")
                while not Path("go").exists():
                    time.sleep(0.05)
            return torch.ones(3), index % 2

    def load():
        return {"train": Slow()}
"""


@contextmanager
def running(*overrides, until):
    job = start("training.epochs=100000", "run.dir=out", *overrides)
    try:
        wait_for(lambda: has_lines(until))
        yield job
    finally:
        job.kill()


def stop(job, number):
    signal_group(job, number)
    # This returns only once every process that holds the pipe has ended.
    output = job.communicate(timeout=120)[0]
    assert job.returncode == 128 + number, output
    assert "Traceback" not in output, output


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    ("number", "processes"),
    [
        ("SIGINT", 1),
        pytest.param("SIGTERM", 1, marks=needs_sigterm),
        ("SIGINT", 2),
        pytest.param("SIGBREAK", 2, marks=needs_ctrl_break),
    ],
)
def test_a_signal_to_the_group_stops_with_a_checkpoint(number, processes):
    workers = f"training.platform_settings.{os_name()}.num_workers=1"
    with running(workers, f"run.processes={processes}", until="out/metrics.jsonl") as job:
        stop(job, signal.Signals[number])
    summary = read_json("out/summary.json")
    assert summary["status"] == "interrupted"
    assert "test/loss" not in summary["metrics"]
    assert Path("out/checkpoints/last.pt").exists()


@pytest.mark.full
@pytest.mark.parametrize("number", ["SIGINT", pytest.param("SIGTERM", marks=needs_sigterm)])
def test_a_signal_that_meets_a_worker_as_it_starts(number):
    workers = f"training.platform_settings.{os_name()}={{num_workers: 1, start_method: spawn}}"
    with running(f"data.source={own('slow_to_arrive')}", workers, until="arriving-0.jsonl") as job:
        stop(job, signal.Signals[number])
    assert Path("out/checkpoints/last.pt").exists()


@pytest.mark.full
def test_ctrl_c_while_a_workers_python_starts(monkeypatch):
    slow_start = """
        import pathlib, sys, time

        if "--multiprocessing-fork" in sys.orig_argv:
            pathlib.Path("starting").write_bytes(b"now")
            time.sleep(10)
    """
    site = write("site/sitecustomize.py", slow_start).parent.absolute()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    workers = f"training.platform_settings.{os_name()}={{num_workers: 1, start_method: spawn}}"
    with running(workers, until="starting") as job:
        stop(job, signal.SIGINT)


@pytest.mark.windows
def test_ctrl_c_while_the_loop_waits_for_a_worker():
    workers = f"training.platform_settings.{os_name()}.num_workers=1"
    write("slow.py", SLOW)
    with running("data.source=slow.py:load", workers, until="waiting") as job:
        signal_group(job, signal.SIGINT)
        Path("go").touch()
        output = job.communicate(timeout=120)[0]
    assert job.returncode == 130, output
    assert "Traceback" not in output, output
    assert "Another takes over" not in output, output
    assert Path("out/checkpoints/last.pt").exists()


@pytest.mark.full
def test_ctrl_c_while_the_ranks_start():
    job = start("run.processes=2", "run.dir=out")
    try:
        # They have a console and Python's own handler by now, and are far from having imported torch.
        wait_for(lambda: sum(map(is_loading_torch, psutil.Process(job.pid).children(recursive=True))) >= 2)
        stop(job, signal.SIGINT)
    finally:
        job.kill()


def is_loading_torch(process):
    with suppress(psutil.Error, OSError):
        return "RANK" in process.environ() and process.memory_info().rss > 60e6
    return False


@pytest.mark.full
@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_does_not_wait_for_the_step(processes):
    with running(callback("Stall"), f"run.processes={processes}", until="stalled-0.jsonl") as job:
        signal_group(job, signal.SIGINT)
        time.sleep(1)
        assert job.poll() is None
        stop(job, signal.SIGINT)
    assert read_json("out/summary.json")["status"] == "interrupted"


@pytest.mark.full
@pytest.mark.parametrize("processes", [1, 2])
def test_a_stop_while_the_data_loads_frees_the_folder(processes):
    with running(f"data.source={own('stall')}", f"run.processes={processes}", until="stalled-0.jsonl") as job:
        stop(job, signal.SIGINT if ON_WINDOWS else signal.SIGTERM)
    assert not Path("out").exists()


@pytest.mark.full_after_first
@pytest.mark.parametrize("processes", [1, 2])
def test_a_signal_too_late_to_stop_the_run_still_reaches_the_caller(processes):
    with pytest.raises(KeyboardInterrupt):
        run(callback("SignalAt", name="end"), "run.dir=out", f"run.processes={processes}")
    assert read_json("out/summary.json")["status"] == "finished"


def test_a_stop_before_the_first_step_frees_the_folder():
    with pytest.raises(KeyboardInterrupt):
        run(callback("SignalAt", name="start"), "run.dir=out")
    assert not Path("out").exists()


@pytest.mark.full
@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no SIGHUP")
def test_nohup_protects_several_processes():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with running("run.processes=2", until="out/metrics.jsonl") as job:
            os.killpg(job.pid, signal.SIGHUP)
            size = Path("out/metrics.jsonl").stat().st_size
            wait_for(lambda: Path("out/metrics.jsonl").stat().st_size > size + 2000 or job.poll())
            stop(job, signal.SIGTERM)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert Path("out/checkpoints/last.pt").exists()


def test_a_signal_during_teardown_breaks_nothing_and_reaches_the_caller(monkeypatch):
    # The launcher's order may reach a rank that has already stopped with the others.
    real, torn_down = rank.join_ranks, []

    @contextmanager
    def signalled_on_leaving(settings):
        with real(settings) as ranks:
            yield ranks
        signal.raise_signal(signal.SIGTERM)
        torn_down.append(True)

    monkeypatch.setattr(rank, "join_ranks", signalled_on_leaving)
    with pytest.raises(KeyboardInterrupt):
        run("run.dir=out")
    assert torn_down == [True]
    assert read_json("out/summary.json")["status"] == "finished"
