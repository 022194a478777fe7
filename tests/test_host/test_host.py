import errno
import multiprocessing
import os
import pickle
import threading
from pathlib import Path

import psutil
import pytest

from framework.config.schema import RunConfig
from framework.engine.devices import choose_threads
from framework.host import resources
from framework.host.errors import ResumeError, RunError
from framework.host.files import default_cache, why_unwritable, write_atomically
from framework.host.processes import describe_exit, wait_for_any
from framework.host.resources import available_memory
from framework.host.system import os_name
from support import (
    write,
)

pytestmark = pytest.mark.windows
V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "200000 100000", "sys/fs/cgroup/a/b/cpu.max": "4 1"}, 2),
        (
            "3:cpu,cpuacct:/docker/x",
            {f"{V1}/cpu.cfs_quota_us": "50000", f"{V1}/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, None),
        ("2:cpuset:/", {"sys/fs/cgroup/cpu.max": "1 1"}, None),
    ],
)
def test_cpu_quota(tmp_path, membership, files, quota):
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        write(name, f"{text}\n")
    assert resources.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(None, 1, 16), (0.5, 1, 1), (8.5, 2, 4), (2, 4, 1)])
def test_local_ranks_share_the_quota(monkeypatch, quota, ranks, threads):
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(resources, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert choose_threads(RunConfig()) == threads


def test_a_write_that_fails_leaves_the_old_file_and_no_litter():
    path = write("folder/file", "old")

    def fill_the_disk():
        with write_atomically(path) as file:
            file.write(b"half of the new")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match="No space left"):
        fill_the_disk()
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_more_pipes_than_windows_waits_for_at_once():
    pipes = [multiprocessing.Pipe() for _ in range(70)]
    ours = [end for end, _ in pipes]
    assert wait_for_any(ours, 0.01) == []
    threading.Timer(0.1, pipes[69][1].send, ["late"]).start()
    assert wait_for_any(ours, 60) == [ours[69]]


@pytest.mark.skipif(os_name() != "windows", reason="only Windows refuses memory for lack of a page file")
def test_free_memory_is_within_what_the_page_file_can_promise(monkeypatch):
    from framework.host import windows

    most = psutil.virtual_memory().total + 2**40
    assert 2**26 < windows.commit_left() < most
    monkeypatch.setattr(windows, "commit_left", lambda: 1455)
    assert available_memory() == 1455


def test_a_windows_crash_is_named():
    assert describe_exit(3221225477) == "crashed with an access violation (0xC0000005)"


def test_a_resume_error_keeps_its_hint_apart_through_pickling():
    error = pickle.loads(pickle.dumps(ResumeError("It differs:\n  seed", "Undo that.")))
    assert error.message == "It differs:\n  seed"
    assert error.hint == "Undo that."
    assert str(error) == "It differs:\n  seed\nUndo that."
    assert str(ResumeError("It is gone.")) == "It is gone."


def test_unwritable_folders():
    assert why_unwritable(Path("new/folder")) is None
    assert why_unwritable(write("file")) == "it is a file"


@pytest.mark.skipif(os_name() != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_a_user_with_no_home_gets_a_cache(monkeypatch, tmp_path):
    assert tmp_path in default_cache().parents
    monkeypatch.setenv("XDG_CACHE_HOME", str(write("file").resolve()))
    assert tmp_path not in default_cache().parents


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job", "job", {"memory.max": 900, "memory.current": 700, "memory.stat": "inactive_file 50\n"}),
        (
            "0::/job",
            "job",
            {
                "memory.max": 5000,
                "memory.high": 900,
                "memory.current": 700,
                "memory.stat": "active_file 50\n",
            },
        ),
        (
            "4:memory:/docker/abc",
            "memory",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 700,
                "memory.stat": "total_active_file 50\n",
            },
        ),
    ],
)
def test_free_memory_is_within_the_cgroups_limit_and_shared_among_ranks(
    membership, folder, files, monkeypatch
):
    write("proc/self/cgroup", membership)
    for name, content in files.items():
        write(f"sys/fs/cgroup/{folder}/{name}", str(content))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert available_memory(Path()) == 125
