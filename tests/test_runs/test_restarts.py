"""Restarts, time-outs and several machines, with real processes and kills. Two launchers are two machines."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

from framework.host.errors import InputError, RunError
from framework.host.processes import MAILBOX_KEY, Mailbox, is_alive
from framework.runs.launcher import JOIN_STATUS
from support import (
    ON_ITS_OWN,
    ON_WINDOWS,
    PROJECT,
    UNDER_WINE,
    config_of,
    python,
    quick_config,
    read_json,
    run,
    signal_group,
    wait_for,
    write,
)

FRAGILE = (PROJECT / "fragile.py").as_posix()
# 26 steps, of which the first four leave no result.
BASE = f"model={{name: '{FRAGILE}:model'}}", "run.checkpoint_every_steps=5"


def mishaps(*plan, **args):
    return f"callbacks={json.dumps([{'name': f'{FRAGILE}:Mishaps', 'args': {'plan': plan, **args}}])}"


def result(folder):
    return read_json(Path(folder, "summary.json"))["weights_sha256"], Path(
        folder, "metrics.jsonl"
    ).read_bytes()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("unbroken")):
        return result(run(*BASE, "run.processes=2")["run_dir"])


def restart_lines(text):
    return [line for line in text.splitlines() if line.startswith("Restart ")]


class Machine:
    def __init__(self, number, overrides, folder):
        self.file = Path(f"machine-{number}.txt").absolute()
        command = [sys.executable, "-m", "framework", "train", str(quick_config().absolute()), *overrides]
        self.temporary = Path(f"temporary-{number}").absolute()
        self.temporary.mkdir()
        # Shared, so that the test can read the agent's notes.
        os.environ.setdefault(MAILBOX_KEY, "a test's")
        place = {"cwd": folder, "env": {**os.environ, "TMPDIR": str(self.temporary)}}
        with self.file.open("wb") as file:
            self.job = subprocess.Popen(command, stdout=file, stderr=file, **place, **ON_ITS_OWN)

    @property
    def output(self):
        return self.file.read_text("utf-8", "replace")

    def processes(self):
        launcher = psutil.Process(self.job.pid)
        return [launcher, *launcher.children(recursive=True)]

    def hosts(self):
        """By its agent's own word, since Wine does not tell who listens on a port."""
        notes = self.temporary.glob(f"*/{JOIN_STATUS}")
        return any("hosts the rendezvous" in Mailbox(note.parent).read(JOIN_STATUS) for note in notes)

    def rank(self):
        return min(int(one.environ()["RANK"]) for one in self.processes() if "RANK" in one.environ())

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.job.wait()

    def stop(self, *texts):
        if ON_WINDOWS:
            signal_group(self.job, signal.SIGINT)
        else:
            # As under Slurm, the agent gets the signal too.
            for process in self.processes():
                if "RANK" not in process.environ():
                    process.terminate()
        self.ends_with(130 if ON_WINDOWS else 143, *texts)

    def ends_with(self, status, *texts):
        assert self.job.wait(240) == status, self.output
        assert all(text in self.output for text in texts), self.output
        assert "Traceback" not in self.output


class Cluster:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.machines = []

    def start(self, *overrides, folder="."):
        place = "run.nodes=2", f"run.rendezvous=127.0.0.1:{self.port}"
        self.machines.append(Machine(len(self.machines), (*BASE, *place, *overrides), folder))
        return self.machines[-1]

    def running(self):
        return [machine for machine in self.machines if machine.job.poll() is None]

    def guest_and_host_at(self, step):
        wait_for(lambda: Path(f"mishap-{step}").exists() or len(self.running()) < 2)
        assert len(self.running()) == 2, [machine.output for machine in self.machines]
        assert sum(map(Machine.hosts, self.running())) == 1
        return sorted(self.running(), key=Machine.hosts)


@pytest.fixture
def cluster():
    made = Cluster()
    yield made
    for machine in made.running():
        machine.kill()


@pytest.mark.full
def test_ranks_that_fail_and_hang_are_restarted_to_the_unbroken_result(unbroken, caplog):
    plan, before = mishaps([2, 1, "fail"], [12, 0, "hang"]), dict(os.environ)
    summary = run(*BASE, plan, "run.processes=2", "run.max_restarts=2", "run.timeout_minutes=0.15")
    assert result(summary["run_dir"]) == unbroken
    assert len(list(Path("runs").iterdir())) == 1
    first, second = restart_lines("\n".join(caplog.messages))
    assert first.startswith("Restart 1 of 2")
    assert first.endswith("Rank 1 failed: KeyError: 'fault in step 2'")
    assert "Rank 0 did not answer within run.timeout_minutes=0.15" in second
    assert {name for name, _ in os.environ.items() - before.items()} <= {"PYTEST_CURRENT_TEST"}


@pytest.mark.skipif(UNDER_WINE, reason="Wine does not tell that a process is suspended")
def test_a_lone_frozen_process_is_restarted_and_the_last_attempts_error_ends_the_job(caplog):
    plan = mishaps([7, 0, "freeze"], [12, 0, "fail"])
    with pytest.raises(RunError, match=r"(?s)^Rank 0 failed.*fragile\.py.*fault in step 12"):
        run(*BASE, plan, "run.dir=out", "run.max_restarts=1", "run.timeout_minutes=0.03")
    assert "Rank 0 did not answer within run.timeout_minutes" in caplog.text
    assert [start["step"] for start in read_json("out/run.json")["starts"]] == [0, 5]
    assert "fault in step 12" in read_json("out/summary.json")["error"]
    assert not [child for child in psutil.Process().children() if child.status() == psutil.STATUS_STOPPED]


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "error", "text"),
    [
        ("training.monitor=val/nothing", InputError, "training.monitor"),
        (mishaps([3, 0, "spoil"]), RunError, "not finite"),
        (mishaps([3, 0, "interrupt"]), KeyboardInterrupt, "SIGINT"),
    ],
    ids=["bad input", "not finite", "signal"],
)
def test_what_a_restart_would_not_fix_ends_the_job(setting, error, text, caplog):
    with pytest.raises(error, match=text):
        run(*BASE, setting, "run.max_restarts=1")
    assert "Restart" not in caplog.text


@pytest.mark.full
def test_a_rank_that_is_signalled_as_it_reports_its_error_still_reports_it():
    with pytest.raises(RunError, match=r"(?s)^Rank 1 failed.*fragile\.py.*the real fault"):
        run(*BASE, mishaps([3, 1, "fail_and_be_signalled"]), "run.processes=2")


@pytest.mark.full
@pytest.mark.skipif(ON_WINDOWS, reason="there, torchrun stops a rank with a Ctrl+C to the whole console")
def test_torchrun_restarts_each_run_of_a_script_in_its_own_folder(unbroken):
    runs = [
        [*BASE, mishaps([2, 1, "fail"])],
        [*BASE, mishaps([8, 0, "die"]), "run.dir=out"],
    ]
    script = f"""
        from framework import load_config
        from framework import train
        for overrides in {runs!r}:
            train(load_config("{quick_config()}", *overrides))
    """
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2", *place
    done = python(*launch, write("both.py", script), timeout=300)
    assert done.returncode == 0, done.stderr
    assert [result(folder) for folder in (*Path("runs").iterdir(), "out")] == [unbroken] * 2
    assert "has already finished" in done.stdout
    assert "Resuming after step 5" in done.stdout


@pytest.mark.full
def test_either_machine_is_killed_or_stopped_and_comes_back(cluster, unbroken):
    same = mishaps([7, 0, "pause"], [12, 1, "pause"], [18, 0, "await_sigterm"]), "run.max_restarts=3"
    cluster.start(*same), cluster.start(*same)
    for step, victim in (7, 0), (12, 1):
        pair = cluster.guest_and_host_at(step)
        pair[victim].kill()
        Path(f"go-{step}").touch()
        cluster.start(*same)
        wait_for(lambda: "A rank on another machine failed" in pair[1 - victim].output)  # noqa: B023

    wait_for(Path("listening-18").exists)
    stopped, waiting = sorted(cluster.running(), key=Machine.rank)
    stopped.stop()
    (folder,) = Path("runs").iterdir()
    assert read_json(folder / "summary.json")["status"] == "interrupted"
    cluster.start(*same).ends_with(0, f"Results are in {folder}")
    waiting.ends_with(0, "Another machine was stopped", f"Results are in {folder}")
    assert result(folder) == unbroken
    assert list(Path("runs").iterdir()) == [folder]


@pytest.mark.full
def test_the_summary_holds_the_real_error_from_another_machine(cluster):
    machines = [cluster.start(mishaps([7, 1, "fail"]), "run.dir=out") for _ in range(2)]
    assert [machine.job.wait(240) for machine in machines] == [1, 1]
    assert "fault in step 7" in read_json("out/summary.json")["error"]


def test_machines_with_different_settings_are_refused(cluster):
    for machine in cluster.start("run.max_restarts=1"), cluster.start("run.max_restarts=1", "seed=1"):
        machine.ends_with(2, "different settings", "seed: ")
        assert "Restart" not in machine.output
    assert not Path("runs").exists()


@pytest.mark.full
def test_unlike_machines_hear_of_unshared_storage_and_give_up_on_a_host_that_vanishes(cluster):
    same = mishaps([7, 0, "pause"], folder=Path.cwd().as_posix()), "run.timeout_minutes=0.2"
    Path("elsewhere").mkdir()
    cluster.start(*same), cluster.start(*same, "run.processes=2", folder="elsewhere")
    guest, host = cluster.guest_and_host_at(7)
    # Its sockets stay open.
    for process in host.processes():
        process.suspend()
    Path("go-7").touch()
    left = guest.processes()
    guest.ends_with(1)
    assert "within run.timeout_minutes=0.2." in guest.output.splitlines()[-1]
    assert all(
        text in guest.output + host.output for text in ("3 processes", "storage that all machines share")
    )
    wait_for(lambda: not any(map(is_alive, left)))


@pytest.mark.full
def test_the_wait_for_another_machine_ends_on_a_signal_or_in_time(cluster):
    waiting = cluster.start()
    wait_for(waiting.hosts)
    waiting.stop(f"Waiting for 2 machines to meet at 127.0.0.1:{cluster.port}")
    with pytest.raises(RunError, match=r"did not all come .* within run.timeout_minutes=0.01"):
        run("run.nodes=2", f"run.rendezvous=127.0.0.1:{cluster.port}", "run.timeout_minutes=0.01")


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("run.nodes=2", "run.rendezvous is not set.*HOST:PORT"),
        *(
            (f"run.rendezvous={bad}", "HOST:PORT")
            for bad in ("node1", "29400", "a:0", "a:70000", "tcp://a:1")
        ),
        ("run.timeout_minutes=1e9", "10080 or less"),
    ],
)
def test_wrong_settings_come_with_a_hint(setting, text):
    with pytest.raises(InputError, match=text):
        config_of(setting)
