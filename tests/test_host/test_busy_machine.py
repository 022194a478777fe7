"""Beside programs that use every core, torch's threads sleep, and the verdict says what slowed the run."""

import os
import sys
import time

import pytest
import torch

from benchmarks.races.busy import other_programs
from framework.engine.devices import torch_settings
from framework.host.openmp import sleeping_when_busy
from framework.host.resources import knows_queueing, thread_ids
from framework.report import bottlenecks
from support import assert_same_run, python, run, wait_for, write

pytestmark = [
    pytest.mark.skipif(not knows_queueing(), reason="only Linux tells"),
    pytest.mark.skipif((os.cpu_count() or 1) > 16, reason="it would fill a large machine"),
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
def _default_waiting(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)


def works_until(condition):
    values = torch.zeros(1 << 18)

    def after_work():
        for _ in range(20):
            values.add_(1)
        return condition()

    wait_for(after_work, 60)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_idle_threads_stop_the_spinning_while_they_last():
    done = python(write("spin.py", SPINNING))
    assert done.returncode == 0, done.stderr
    during, after = map(float, done.stdout.split())
    assert during < after / 3


def test_the_callers_threads_are_left_as_they_were():
    torch.zeros(1 << 18).add_(1)
    before = set(thread_ids())
    with other_programs(), sleeping_when_busy(2, torch._C.__file__):
        works_until(lambda: os.sched_getscheduler(0) == os.SCHED_BATCH)
        added = set(thread_ids()) - before
    assert {os.sched_getscheduler(one) for one in before & set(thread_ids())} == {os.SCHED_OTHER}
    # The watcher, the idle threads and their owner.
    assert len(added) >= 3
    wait_for(lambda: added.isdisjoint(thread_ids()), 30)


def test_the_users_own_wait_policy_stands(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    end = time.monotonic() + 0.5
    with other_programs(), torch_settings(2, False, False):
        works_until(lambda: time.monotonic() > end or os.sched_getscheduler(0) != os.SCHED_OTHER)
        assert os.sched_getscheduler(0) == os.SCHED_OTHER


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
