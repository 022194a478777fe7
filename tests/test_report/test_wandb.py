"""The `wandb` callback, against the real package. It is always offline, and its files are read back."""

import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from framework.report import tracker
from support import HALT, assert_same_run, halt, lasting, python, read_json, read_lines, run, write

# Its loss draws from every global generator.
MOODY = f"task.name={lasting('Moody')}", "run.log_every_steps=2"
WANDB = "callbacks=[{name: wandb}]"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA", "ARTIFACT":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / f"wandb-{name.lower()}"))
    # For a loaded machine.
    monkeypatch.setattr(tracker, "_TIMEOUT_SECONDS", 400)


def records_in(file):
    """The file is a LevelDB log: blocks of 32 KB, in which each piece of a record has a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pieces = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items}


def uploads(folder="out"):
    """What `wandb sync` would send, for each start."""
    found = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(records_in(file))

        def of(kind, records=records):
            return [getattr(one, kind) for one in records if one.HasField(kind)]

        rows = [as_dict(one.item) | {"step": one.step.num} for one in of("history")]
        upload = SimpleNamespace(
            run=of("run")[0],
            kinds={one.WhichOneof("record_type") for one in records},
            history=[{name: row[name] for name in row if name[0] != "_"} | {"format": 1} for row in rows],
            summary=as_dict(item for one in of("summary") for item in one.update),
            exit_code=of("exit")[0].exit_code,
            files={
                Path(item.path).as_posix(): file.parent / "files" / item.path
                for one in of("files")
                for item in one.files
            },
            content=file.read_bytes(),
        )
        found.append(upload)
    return found


def sync(folder, *lines, status="finished"):
    """Send a made-up log, in a process of its own."""
    write(f"{folder}/metrics.jsonl", "".join(json.dumps({"format": 1, **line}) + "\n" for line in lines))
    script = f"""
        import os
        from framework.report.wandb import SyncJob, WandbSync
        sync = WandbSync(SyncJob(os.path.abspath({folder!r}), {{}}), None, None)
        os.environ.update(sync.variables())
        sync.catch_up(bool)
        # As the trainer does when the test scores are there.
        text = open({folder!r} + "/metrics.jsonl").read()
        open({folder!r} + "/metrics.jsonl", "w").write(text[:-2] + ', "test/late": 1}}\\n')
        sync.finish({status!r}, bool)
    """
    done = python(write("sync.py", script))
    assert done.returncode == 0, done.stderr


def test_a_resume_goes_on_in_the_same_run_with_every_step_once(caplog):
    settings = *MOODY, HALT.replace("[", "[{name: wandb, args: {project: pets}}, "), "run.dir=out"
    halt("step 21 crash")
    with pytest.raises(KeyError):
        run(*settings)
    # The resume repeats the steps after the first epoch's checkpoint.
    summary = run(*settings)
    assert_same_run(summary, run(*MOODY))
    first, second = uploads()
    assert (first.exit_code, first.summary["status"], first.history[-1]["step"]) == (1, "failed", 20)
    assert (second.exit_code, second.summary["status"]) == (0, "finished")
    assert first.run.run_id == second.run.run_id == read_json("out/wandb.json")["run_id"]
    assert (second.run.project, second.run.display_name) == ("pets", "out")
    assert second.history == read_lines("out/metrics.jsonl")
    assert second.summary.items() >= summary["metrics"].items()
    assert second.summary[f"best/{summary['monitor']['name']}"] == summary["monitor"]["best"]
    assert as_dict(second.run.config.update)["model"]["args"]["hidden"] == [32]
    assert read_json(second.files["crosstrain/summary.json"]) == summary
    assert f"{second.run.run_id} to `wandb sync`" in caplog.text


@pytest.mark.full_after_first
@pytest.mark.parametrize("asked", [False, True])
def test_no_secret_is_uploaded_and_the_rest_only_if_asked(asked, monkeypatch):
    write("mine.py", "def notifier(api_key, url):\n    return lambda event: None")
    git = "git", "-c", "user.name=me", "-c", "user.email=me@example.org"
    for words in ["init"], ["add", "mine.py"], ["commit", "-m", "first"]:
        subprocess.run([*git, *words], check=True, capture_output=True)
    monkeypatch.setattr(sys, "argv", ["train.py", "token=planted-1"] if not asked else ["train.py"])
    if asked:
        monkeypatch.setenv("WANDB_DISABLE_GIT", "false")
        monkeypatch.setenv("WANDB__SAVE_REQUIREMENTS", "true")
    own = {"api_key": "planted-2", "url": "http://me:planted-3@127.0.0.1:1/a?sig=planted-4"}
    listed = [{"name": "wandb", "args": {"samples": asked}}, {"name": "mine.py:notifier", "args": own}]
    run(f"callbacks={json.dumps(listed)}", "run.dir=out [1]")
    (upload,) = uploads("out [1]")
    ours = {f"crosstrain/{name}" for name in ("summary.json", "config.yaml", "report.html")}
    assert upload.files.keys() == ours | ({"requirements.txt"} if asked else set())
    assert (b"data:image" in upload.files["crosstrain/report.html"].read_bytes()) == asked
    assert bool(upload.run.git.commit) == asked
    assert not upload.run.host
    assert not upload.kinds & {"stats", "environment", "output", "output_raw", "artifact"}
    assert b"127.0.0.1:1/a" in upload.content
    assert not any(
        b"planted-" in one for one in (upload.content, *map(Path.read_bytes, upload.files.values()))
    )


def test_a_sweeps_trials_are_grouped_and_share_no_id(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    write("wandb/settings", "[default]\nproject = from-file\n")
    write("search/sweep.json", "{}")
    sync("search/trials/001", {"step": 1, "loss": None}, {"step": 2, "loss": 1.5}, status="interrupted")
    (upload,) = uploads("search/trials/001")
    assert (upload.run.project, upload.run.run_group, upload.run.display_name) == (
        "from-file",
        "search",
        "trials/001",
    )
    assert upload.run.run_id != "given"
    assert math.isnan(upload.history[0]["loss"])
    assert upload.history[1:] == [{"format": 1, "step": 2, "loss": 1.5, "test/late": 1}]
    assert upload.exit_code == 255


@pytest.mark.full
def test_the_id_is_the_users_or_else_new_for_a_new_run(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    sync("out", {"step": 1})
    monkeypatch.delenv("WANDB_RUN_ID")
    sync("out", {"step": 1})
    first, second = uploads()
    assert (first.run.run_id, first.run.project) == ("given", "crosstrain")
    assert second.run.run_id != "given"


@pytest.mark.full
def test_a_refusal_is_a_warning(caplog):
    assert run("callbacks=[{name: wandb, args: {project: a/b}}]")["status"] == "finished"
    assert "Invalid project name" in caplog.text


def test_a_client_that_hangs_is_given_up(caplog, monkeypatch):
    monkeypatch.setattr(tracker, "_TIMEOUT_SECONDS", 0.5)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.syspath_prepend(write("stuck/wandb.py", "import time\ntime.sleep(600)").parent.absolute())
    assert run(WANDB)["status"] == "finished"
    assert "wandb: nothing was heard for 0.5 seconds" in caplog.text


def test_error_reports_are_off_and_the_child_process_needs_no_torch():
    script = """
        import os, sys
        from framework.report.wandb import SyncJob, WandbSync
        assert not {"torch", "wandb"} & set(sys.modules)
        del os.environ["WANDB_ERROR_REPORTING"]
        print(WandbSync(SyncJob("out", {}), None, None).variables()["WANDB_ERROR_REPORTING"])
    """
    done = python(write("child.py", script))
    assert done.stdout.strip() == "false", done.stderr
