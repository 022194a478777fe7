"""A dead console, a hang, an error or a tight disk does not cost the steps that were trained."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from framework.engine import checkpoint as checkpoints
from framework.host import processes
from framework.host.files import write_failure
from jobs_support import job, killed, settings
from support import (
    HALT,
    ON_WINDOWS,
    assert_same_run,
    callback,
    checkpoint,
    halted,
    quick_config,
    read_json,
    read_lines,
    run,
    start,
    wait_for,
    write,
)
from using import command, refusal, scores_in

OUT = {"run_dir": "out"}
ALONE = tuple(f"training.platform_settings.{name}.num_workers=0" for name in ("linux", "windows", "macos"))
needs_hangups = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no SIGHUP, and no pty")


@needs_hangups
def test_a_run_outlives_its_terminal():
    ours, theirs = os.openpty()
    arguments = [
        sys.executable,
        "-m",
        "framework",
        "train",
        quick_config(),
        "run.dir=out",
        "training.epochs=20",
    ]
    job = subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    os.read(ours, 1)
    os.close(ours)
    assert job.wait(120) == 0
    assert read_json("out/summary.json")["status"] == "finished"


@pytest.mark.windows
def test_ctrl_c_that_also_ends_the_reader_of_a_pipe_saves_and_gives_its_status():
    write("halt.txt", "step 40 SIGINT\n")
    with start(HALT, "run.dir=out", "training.epochs=9") as job:
        job.stdout.close()
        assert job.wait(120) == 130
    assert read_json("out/summary.json")["status"] == "interrupted"
    assert checkpoint(OUT)["step"] == 40


@needs_hangups
def test_a_hangup_saves_unless_under_nohup():
    # The tests may themselves run under nohup.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        halted("step 5 SIGHUP")
        assert checkpoint(OUT)["step"] == 5
        write("halt.txt", "step 7 SIGHUP\n")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert run(HALT, "run.dir=out")["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.windows
@pytest.mark.parametrize("steps", [1, 8])
def test_a_sample_that_never_arrives_is_reported_and_a_signal_saves_the_last_whole_step(
    steps, monkeypatch, caplog
):
    def terminate():
        wait_for(lambda: "has made no progress" in caplog.text and Path("blocked").exists())
        # On Windows, only Ctrl+C reaches a thread that waits.
        signal.raise_signal(signal.SIGINT) if ON_WINDOWS else os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(processes, "SECONDS_AFTER_SIGNAL", 0.25)
    chosen = *settings(task="Counting", kind="Blocking"), *ALONE, f"training.accumulation_steps={steps}"
    chosen += "model.args.dropout=0.5", "seed=1"
    halted("step 1 SIGTERM", *chosen)
    write("block")
    threading.Thread(target=terminate, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match=None if ON_WINDOWS else "SIGTERM"):
        run(HALT, *chosen, "run.dir=out", "run.timeout_minutes=0.02")
    assert "time.sleep(3600)" in caplog.text
    assert read_json("out/summary.json")["steps"] == checkpoint(OUT)["step"] > 1
    Path("block").unlink()
    assert_same_run(run(HALT, *chosen, "run.dir=out"), run(HALT, *chosen))


@pytest.mark.parametrize(
    ("chosen", "error", "least"),
    [
        (settings(task="FailsInValidation"), KeyError, 6),
        ((*settings(task="Counting", kind="Failing"), "training.accumulation_steps=8"), OSError, 2),
    ],
)
def test_an_error_in_validation_or_in_loading_saves_first(chosen, error, least):
    chosen = *chosen, *ALONE, "seed=1"
    write("fail")
    with pytest.raises(error):
        run(*chosen, "run.dir=out")
    assert checkpoint(OUT)["step"] >= least
    Path("fail").unlink()
    assert_same_run(run(*chosen, "run.dir=out"), run(*chosen))


def test_ranks_save_first_too(on_two):
    write("fail")
    with pytest.raises(RuntimeError, match="a typo"):
        on_two(*settings(task="FailsInValidation"), "run.dir=out")
    assert checkpoint(OUT)["step"] == 6


@pytest.fixture
def room_for(monkeypatch):
    """A disk that takes so many checkpoints' worth of files. Mounting a real one needs root."""

    def limit(files):
        def write_if_room(path, plain, write_checkpoint=checkpoints.write_checkpoint):
            if len(list(path.parent.glob("*"))) >= files:
                raise write_failure(path, OSError(errno.ENOSPC, "No space left on device"))
            write_checkpoint(path, plain)

        monkeypatch.setattr(checkpoints, "write_checkpoint", write_if_room)

    return limit


def test_what_a_kill_left_half_written_is_removed_before_the_next_save(room_for):
    halted("step 20 SIGTERM", "run.keep_checkpoints=1")
    write("out/checkpoints/.step-000000021.pt.partial", "half")
    room_for(3)
    assert run(HALT, "run.dir=out", "run.keep_checkpoints=1")["status"] == "finished"


def test_earlier_checkpoints_make_room_for_the_latest(room_for, caplog):
    room_for(3)
    summary = run("training.epochs=4")
    assert checkpoint(summary)["step"] == summary["steps"]
    assert "removed to make room" in caplog.text


def test_scoring_keeps_no_tensor_for_each_batch():
    run(*settings("CountsTensors"), "training={batch_size: 3, max_steps: 1}")
    counts = read_lines("tensors-0.jsonl")
    assert len(counts) == 7
    assert counts[-1] <= counts[1]


def test_a_finished_run_that_is_trained_further_keeps_its_weights_and_scores():
    finished = run("run.dir=out", "run.keep_checkpoints=1")
    run("run.dir=out", "run.keep_checkpoints=1", "training.epochs=4")
    assert read_json("out/finished-26/summary.json") == finished
    assert "test" in read_json("out/finished-26/scores.json")
    scores = command("evaluate", "out/finished-26/weights.pt", "--json").json["metrics"]
    assert scores == pytest.approx(scores_in(finished, "test"))


def test_the_weights_that_were_scored_are_used_or_it_is_an_error():
    stopping = "training={epochs: 5, early_stopping: {patience: 2}, monitor: val/loss, monitor_mode: max}"
    summary = run("run.dir=out", stopping)
    assert summary["monitor"]["step"] < summary["steps"]
    replayed = command("replay", "out", "--step", summary["steps"], "--split", "test")
    assert f"the loss is {summary['metrics']['test/loss']:.4g}" in replayed.out
    write("out/summary.json")
    assert "Pass --checkpoint best" in refusal("export", "out")
    assert command("evaluate", "out", "--checkpoint", "best").status == 0


def test_a_callback_that_changes_no_result_may_be_dropped_or_added():
    killed(5, "run.dir=out")
    killed(9, "run.dir=out")
    assert "callbacks" in refusal("train", quick_config(), "run.dir=out", callback("Diary"))
    marked = f"callbacks=[{{name: '{job('NoteModes')}', changes_result: false}}]"
    assert_same_run(run("run.dir=out", marked), run())


def test_a_report_on_all_runs_passes_over_a_sweep():
    for name in "a", "b":
        run(f"run.dir=runs/{name}", "training.max_steps=1")
    write("runs/sweep/sweep.json", "{}")
    done = command("report", "runs/a", "runs/sweep", "runs/b")
    assert done.status == 0
    assert "is a sweep" in done.err
    assert Path("report.html").exists()
