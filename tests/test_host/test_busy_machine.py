"""Beside programs that use every core, torch's threads sleep, and the verdict says what slowed the run."""

import os
import subprocess
import time

import pytest
import torch

from benchmarks.harness import torch_threads
from benchmarks.races.busy import other_programs
from framework.engine.timing import ResourceMonitor
from framework.host.openmp import sharing_busy_cores
from framework.host.resources import knows_queueing, thread_ids, usable_cpus
from framework.report import bottlenecks
from support import assert_same_run, python, run, wait_for, write

pytestmark = [
    pytest.mark.skipif(not knows_queueing(), reason="only Linux tells"),
    pytest.mark.skipif(not 1 < usable_cpus() == os.cpu_count() <= 16, reason="it must fill the machine"),
]

# Prints the CPU seconds that the other thread spends on 40 tiny operations, and on spinning after each.
SPINNING = """
import time, torch
from framework.host.openmp import _no_spinning

def spent():
    before = time.process_time() - time.thread_time()
    for _ in range(40):
        values.add_(1)
        time.sleep(0.005)
    return time.process_time() - time.thread_time() - before

torch.set_num_threads(2)
values = torch.zeros(1 << 16)
with _no_spinning(2, torch._C.__file__):
    spent()
    print(spent())
print(spent())
"""


@pytest.fixture(autouse=True)
def _two_threads_and_default_waiting(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    with torch_threads(2):
        yield


def works_until(condition):
    values = torch.zeros(1 << 18)

    def after_work():
        for _ in range(300):
            values.add_(1)
        return condition()

    wait_for(after_work, 60)


@pytest.mark.full
def test_idle_threads_stop_the_spinning_while_they_last():
    done = python(write("spin.py", SPINNING))
    assert done.returncode == 0, done.stderr
    during, after = map(float, done.stdout.split())
    assert during < after / 3


def scheduling(threads):
    return {(len(os.sched_getaffinity(one)), os.sched_getscheduler(one)) for one in threads}


def test_the_callers_threads_and_new_processes_are_left_as_they_were():
    torch.zeros(1 << 18).add_(1)
    before, usual, cpus = set(thread_ids()), scheduling([0]), usable_cpus()
    pinned = {(1, os.SCHED_BATCH)}
    with other_programs(), sharing_busy_cores(2, torch._C.__file__, lambda: False):
        works_until(lambda: scheduling([0]) == pinned)
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        assert usable_cpus() == cpus
        added = set(thread_ids()) - before
    with child:
        assert scheduling([child.pid, *before & set(thread_ids())]) == usual
    assert added
    wait_for(lambda: added.isdisjoint(thread_ids()), 30)


@pytest.mark.parametrize("why", ["the user's own wait policy", "a GPU"])
def test_threads_are_not_pinned_under(why, monkeypatch):
    if why != "a GPU":
        monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    usual, end = scheduling([0]), time.monotonic() + 0.8
    with other_programs(), sharing_busy_cores(2, torch._C.__file__, lambda: why == "a GPU"):
        works_until(lambda: time.monotonic() > end or scheduling([0]) != usual)
        assert scheduling([0]) == usual


def test_a_thread_that_works_alone_sees_all_its_cpus():
    """As a library does that is imported then, and sizes its own threads for good."""
    usual, end = scheduling([0]), time.monotonic() + 0.8
    with other_programs(), sharing_busy_cores(2, torch._C.__file__, lambda: False):
        while time.monotonic() < end:
            assert scheduling([0]) == usual


def test_a_child_that_has_ended_was_the_runs_own_work():
    monitor, began = ResourceMonitor([], torch.device("cpu")), time.perf_counter()
    python("-c", "import time\nwhile time.process_time() < 0.2: pass")
    seconds = time.perf_counter() - began
    assert monitor.close().cpu_share * usable_cpus() * seconds > 0.1


@pytest.mark.full_after_first
@pytest.mark.parametrize("tells", [True, False], ids=["Linux", "no figures on queueing"])
def test_the_verdict_names_contention_and_the_weights_stay(tells, monkeypatch, capsys):
    settings = "run.threads=2", "model.name=convnet", "model.args={widths: [16, 32]}", "training.epochs=1"
    alone = run(*settings)
    capsys.readouterr()
    monkeypatch.setattr(bottlenecks, "_MIN_LOST_SECONDS", 0.01)
    monkeypatch.setattr(bottlenecks, "knows_queueing", lambda: tells)
    with other_programs(), other_programs():
        beside = run(*settings)
    assert_same_run(alone, beside)
    assert beside["measured"]["findings"][-1] == "cpu_contention"
    printed = capsys.readouterr().out
    assert "Advice  Other programs used" in printed
    assert "healthy" not in printed
