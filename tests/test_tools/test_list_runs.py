"""`crosstrain runs`."""

import json
import shutil
from pathlib import Path

import pytest

from support import (
    ROOT,
    contents,
    halted,
    has_lines,
    python,
    read_json,
    read_lines,
    run,
    start,
    wait_for,
    write,
)
from using import command, refusal


def stored(name, status="finished", **changes):
    """A copy of an earlier release's run, with these settings. `__` stands for a dot."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    for file in "run.json", "summary.json", "metrics.jsonl":
        shutil.copy(ROOT / "tests/stored/run-1/run" / file, folder)
    record = read_json(folder / "run.json")
    for key, value in changes.items():
        *parents, last = key.split("__")
        section = record["settings"]
        for parent in parents:
            section = section[parent]
        section[last] = value
    write(folder / "run.json", json.dumps(record))
    change(folder / "summary.json", status=status)
    return folder


def change(file, **content):
    write(file, json.dumps(read_json(file) | content))


def listed(*arguments):
    return {Path(one["folder"]).name: one for one in command("runs", "--json", *arguments).json["runs"]}


def test_it_tells_how_each_run_ended_and_changes_nothing():
    summary = run("run.dir=runs/done", "seed=7")
    for name, order in ("broken", "step 20 crash"), ("paused", "step 20 SIGINT"):
        halted(order)
        Path("out").rename(f"runs/{name}")
    before = contents("."), {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    runs = listed()
    assert before == (contents("."), {file: file.stat().st_mtime_ns for file in Path().rglob("*")})
    assert {name: one["status"] for name, one in runs.items()} == {
        "done": "finished",
        "broken": "failed",
        "paused": "stopped",
    }
    assert (runs["done"]["monitor"], runs["done"]["best"]) == ("val/accuracy", summary["monitor"]["best"])
    assert runs["done"]["settings"]["seed"] == 7
    assert runs["broken"]["error"].startswith("KeyError")
    assert listed("runs/done").keys() == {"done"}


@pytest.mark.windows
def test_a_run_is_running_until_it_is_killed():
    with start("run.dir=runs/long", "training.epochs=100000") as job:
        try:
            wait_for(lambda: has_lines("runs/long/metrics.jsonl"))
            assert listed()["long"]["status"] == "running"
        finally:
            job.kill()
    wait_for(lambda: listed()["long"]["status"] == "killed")
    assert listed()["long"]["steps"] > 0


@pytest.mark.parametrize(("monitor", "choose"), [("val/accuracy", max), ("val/loss", min)])
def test_without_a_summary_the_best_score_comes_from_the_log(monitor, choose):
    run("run.dir=runs/a", f"training.monitor={monitor}")
    Path("runs/a/summary.json").unlink()
    values = [line[monitor] for line in read_lines("runs/a/metrics.jsonl") if monitor in line]
    assert len(set(values)) > 1
    assert (listed()["a"]["monitor"], listed()["a"]["best"]) == (monitor, choose(values))


def test_the_table_shows_what_differs_and_each_sweep_apart(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    stored("a", seed=1)
    stored("b", "interrupted", seed=1)
    write(stored("a/further", seed=2).parent / "finished-18/summary.json", "{}")
    write("runs/search/sweep.json", "{}")
    for number in 1, 2:
        stored(f"search/trials/00{number}", seed=10 * number)
    assert command("runs").out.splitlines() == [
        "runs/        status    steps  best",
        "  a          finished     18  0.4514 val/accuracy",
        "  a/further  finished     18  0.4514 val/accuracy  seed=2",
        "  b          stopped      18  0.4514 val/accuracy",
        "  Unless shown: seed=1",
        "",
        "runs/search/  status    steps  best",
        "  trials/001  finished     18  0.4514 val/accuracy  seed=10",
        "  trials/002  finished     18  0.4514 val/accuracy  seed=20",
    ]
    assert command("runs", "runs/b").out.splitlines()[1].split()[:2] == ["b", "stopped"]
    assert command("runs", "--json").json["differing"] == ["seed"]
    stored("long", data__root="folder/" * 30, model__args={f"width{n}": n for n in range(20)})
    assert max(map(len, command("runs").out.splitlines())) <= 80


def test_a_damaged_or_newer_run_hides_no_other():
    stored("good")
    write(stored("cut") / "summary.json", '{"format": 1, "sta')
    for file in "run.json", "summary.json":
        change(stored(f"newer-{file}") / file, format=99)
    change(stored("odd") / "summary.json", steps=[], monitor={"best": "high"}, metrics=3)
    write(stored("deep") / "metrics.jsonl", "[" * 100_000 + "\n")
    runs = listed()
    assert [name for name, one in runs.items() if not one["notes"]] == ["good"]
    assert len(runs) == 6
    assert runs["cut"]["status"] == runs["newer-summary.json"]["status"] == "unknown"
    assert "has format 99" in command("runs").out


def test_it_shows_no_secret_and_no_escape_code_and_runs_no_code():
    write("mine.py", "open('imported', 'w')")
    stored("plain")
    args = {"api_key": "planted-1", "url": "http://me:planted-2@127.0.0.1/a", "\x1b[2J": "\x9b31m\nforged"}
    folder = stored("own", "failed", model__name="mine.py:Net", model__args=args)
    change(folder / "summary.json", error="planted-1 \x1b]0;x\x07", monitor={"name": "\x1b[1m", "best": 1})
    script = (
        "import atexit, sys, framework.cli as cli; atexit.register(lambda: print('torch' in sys.modules))"
    )
    for options in [], ["--json"]:
        done = python("-c", f"{script}; cli.main()", "runs", *options)
        assert done.stdout.endswith("\nFalse\n"), done.stderr
        assert "mine.py:Net" in done.stdout
        assert "planted" not in done.stdout
        assert done.stdout.replace("\n", "").isprintable()
        assert "\nforged" not in done.stdout
    assert not Path("imported").exists()


def test_no_runs_is_no_error_but_a_wrong_folder_is():
    assert "There are no runs in runs." in command("runs").out
    assert listed() == {}
    assert "rnus: is not a folder" in refusal("runs", "rnus")
    assert "--jsno: is not an option" in refusal("runs", "--jsno")
