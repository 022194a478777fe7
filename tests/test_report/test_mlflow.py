"""The `mlflow` callback, against the real package and a SQLite store."""

import json
import math
import os
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import Pipe
from pathlib import Path

import pytest

from framework.cli import main
from framework.config.edit import diff_settings, settings_of
from framework.engine.callbacks import CallbackList
from framework.report import tracker
from framework.report.mlflow import MlflowReport, MlflowSync
from framework.report.tracker import SyncJob
from support import (
    UNDER_WINE,
    assert_same_run,
    config_of,
    halt,
    lasting,
    python,
    read_json,
    read_lines,
    run,
    write,
)

# Its loss draws from every global generator.
MOODY = f"task.name={lasting('Moody')}", "run.log_every_steps=2"


@pytest.fixture(scope="module", autouse=True)
def _contacts_nothing():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
            patch.delenv(name)
        for name in "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK":
            patch.setenv(name, "true")
        patch.setenv("no_proxy", "127.0.0.1")
        if UNDER_WINE:
            # Wine 8 lacks a socket option that this sets.
            patch.setenv("MLFLOW_HTTP_TCP_KEEPALIVE", "false")
        # For a loaded machine.
        patch.setattr(tracker, "_TIMEOUT_SECONDS", 400)
        yield


def client_of(file):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{file.as_posix()}")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making the tables takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("mlflow"))
        client_of(folder / "empty.db").search_experiments()
    return folder / "empty.db"


@pytest.fixture
def client(empty_store, tmp_path):
    return client_of(shutil.copy(empty_store, tmp_path / "store.db"))


def logging_to(uri, *others):
    entries = [{"name": "mlflow", "args": {"experiment": "pets", "tracking_uri": uri}}]
    return f"callbacks={json.dumps(entries + [{'name': name} for name in others])}"


def runs_in(client):
    return client.search_runs([client.get_experiment_by_name("pets").experiment_id])


def history(client, name):
    (one,) = runs_in(client)
    return sorted((point.step, point.value) for point in client.get_metric_history(one.info.run_id, name))


def assert_has_every_point_once(client, folder):
    lines = read_lines(Path(folder, "metrics.jsonl"))
    for name in {name for line in lines for name in line} - {"format", "step"}:
        assert history(client, name) == [(line["step"], line[name]) for line in lines if name in line]


@pytest.mark.full
def test_two_ranks_log_one_run_with_its_files_and_no_password(client):
    write("mine.py", "def notifier(url):\n    return lambda event: None")
    listed = json.loads(logging_to(client.tracking_uri).partition("=")[2])
    listed.append({"name": "mine.py:notifier", "args": {"url": "http://me:hunter2@127.0.0.1:1/files"}})
    summary = run(f"callbacks={json.dumps(listed)}", "run.processes=2", "run.dir=训练")
    (logged,) = runs_in(client)
    assert logged.info.status == "FINISHED"
    assert logged.info.run_name == "训练"
    assert logged.data.metrics["test/accuracy"] == summary["metrics"]["test/accuracy"]
    assert [logged.data.params[name] for name in ("training.epochs", "model.args.hidden")] == ["2", "[32]"]
    assert_has_every_point_once(client, "训练")
    files = {file.name: file for file in Path("mlruns").glob(f"*/{logged.info.run_id}/artifacts/*")}
    assert files.keys() == {"summary.json", "config.yaml", "report.html"}
    assert read_json(files["summary.json"]) == summary
    texts = [str(logged.data.params), *(file.read_text("utf-8") for file in files.values())]
    assert not any("hunter2" in text for text in texts)
    assert "127.0.0.1:1/files" in texts[0]


def test_a_resume_goes_on_in_the_same_run_and_evaluate_starts_none(client):
    settings = *MOODY, logging_to(client.tracking_uri, lasting("Halt")), "run.dir=out"
    halt("step 21 crash")
    with pytest.raises(KeyError):
        run(*settings)
    # The resume will repeat the steps after the first epoch's checkpoint.
    assert runs_in(client)[0].info.status == "FAILED"
    assert history(client, "train/loss")[-1][0] == 20
    assert_same_run(run(*settings, "run.keep_checkpoints=2"), run(*MOODY))
    assert_has_every_point_once(client, "out")
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", "out"])
    (logged,) = runs_in(client)
    assert logged.info.status == "FINISHED"
    assert logged.data.tags["changed.run.keep_checkpoints"] == "2"


class Overloaded(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


def test_a_failing_server_changes_nothing_and_its_password_is_not_shown(caplog, capfd, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with ThreadingHTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.server_port}")
        summary = run(*MOODY, "callbacks=[{name: mlflow}]")
        server.shutdown()
    assert_same_run(summary, run(*MOODY))
    assert "503" in caplog.text, caplog.text
    assert "It may lack part of this run" in caplog.text, caplog.text
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr())


def test_a_server_that_hangs_is_given_up(caplog, monkeypatch):
    monkeypatch.setattr(tracker, "_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        summary = run(logging_to(f"http://127.0.0.1:{silent.getsockname()[1]}"))
    assert summary["status"] == "finished"
    assert "nothing was heard for 0.5 seconds" in caplog.text


@pytest.mark.full_after_first
@pytest.mark.parametrize("samples", [False, True])
def test_no_secret_is_uploaded_and_samples_only_if_asked(client, samples):
    write("mine.py", "def notifier(api_key):\n    return lambda event: None")
    listed = [{"name": "mlflow", "args": {"tracking_uri": client.tracking_uri, "samples": samples}}]
    listed.append({"name": "mine.py:notifier", "args": {"api_key": "planted-4711"}})
    run(f"callbacks={json.dumps(listed)}", "run.dir=out")
    (page,) = (file.read_bytes() for file in Path("mlruns").rglob("report.html"))
    assert (b"data:image" in page) == samples
    assert b"test/accuracy" in page
    assert b"data:image" in Path("out/report.html").read_bytes()
    assert not [file for file in Path().rglob("*") if file.is_file() and b"planted-4711" in file.read_bytes()]


def test_the_variables_choose_the_experiment_and_the_run_as_they_do_for_mlflow(client, monkeypatch):
    def logged(**options):
        mirror_of(client, {"step": 1, "loss": 2.0}, experiment=None, **options).catch_up(bool)
        return client.get_run(read_json("out/mlflow.json")["run_id"])

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number := client.create_experiment("by number"))
    assert logged().info.experiment_id == number
    monkeypatch.setenv("MLFLOW_RUN_ID", given := client.create_run("0").info.run_id)
    assert logged().info.run_id == given
    assert logged(resumes=True).info.run_id == given
    assert logged().data.tags["mlflow.parentRunId"] == given


def test_a_deleted_experiment_is_named_with_the_fix_and_gets_all_once_it_is_restored(client):
    client.delete_experiment(number := client.create_experiment("pets"))
    mirror = mirror_of(client, {"step": 1, "loss": 2.0})
    with pytest.raises(ValueError, match=f"pets has been deleted.*mlflow experiments restore -x {number}"):
        mirror.catch_up(bool)
    client.restore_experiment(number)
    mirror.catch_up(bool)
    assert history(client, "loss") == [(1, 2.0)]


def test_the_clients_telemetry_is_off(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr(tracker, "silence_output", bool)
    monkeypatch.setattr(MlflowSync, "finish", lambda *_: os.environ["MLFLOW_DISABLE_TELEMETRY"])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    ours, theirs = Pipe()
    ours.send("finished")
    tracker._sync_until_finished(MlflowSync(SyncJob("out", {}), None, None), theirs)
    assert ours.recv() == ("done", "true")


def mirror_of(client, *lines, resumes=False, experiment="pets"):
    write("out/metrics.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines) + '{"step": 9, "hal')
    settings = {"args": {f"n{number}": number for number in range(150)}, "a@b": "x" * 7000}
    return MlflowSync(SyncJob("out", settings, resumes), client.tracking_uri, experiment)


def test_what_an_outage_missed_is_sent_once(client, monkeypatch):
    mirror = mirror_of(client, *({"step": step, "loss": step / 7} for step in range(1200)))
    send = type(client).log_batch

    def lose_the_reply(self, run_id, **batch):
        send(self, run_id, **batch)
        if "metrics" in batch:
            raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(type(client), "log_batch", lose_the_reply)
        with pytest.raises(ConnectionError):
            mirror.catch_up(bool)
    mirror.finish("interrupted", bool)
    assert history(client, "loss") == [(step, step / 7) for step in range(1200)]
    assert runs_in(client)[0].info.status == "KILLED"


def test_names_and_values_that_mlflow_would_refuse(client):
    line = {"step": 1, "val/mAP@50": 0.5, "train/loss": None}
    for resumes in False, True:
        mirror_of(client, line, resumes=resumes).catch_up(bool)
    ((_, loss),) = history(client, "train/loss")
    assert math.isnan(loss)
    assert history(client, "val/mAP_50") == [(1, 0.5)]
    assert len(runs_in(client)[0].data.params) == 151


@pytest.mark.parametrize("why", ["deleted", "unknown", "a new run in the folder"])
def test_a_run_that_cannot_be_continued_is_sent_anew(client, why):
    mirror_of(client, {"step": 1, "loss": 2.0}).catch_up(bool)
    first = read_json("out/mlflow.json")["run_id"]
    if why == "deleted":
        client.delete_run(first)
    elif why == "unknown":
        write("out/mlflow.json", json.dumps({"format": 1, "run_id": "0" * 32}))
    mirror_of(client, {"step": 1, "loss": 2.0}, resumes=why != "a new run in the folder").catch_up(bool)
    second = client.get_run(read_json("out/mlflow.json")["run_id"])
    assert second.info.run_id != first
    assert second.data.metrics == {"loss": 2.0}


def test_artifacts_are_uploaded_without_logins_and_stay_valid(client):
    error = 'GET "https://me:hunter2@host/a?sig=hunter3" failed'
    write("out/summary.json", json.dumps({"error": error, "steps": 1}))
    write("out/config.yaml", "db: Server=x;Pwd=hunter4\nseed: 0\n")
    mirror_of(client, {"step": 1, "loss": 2.0}).finish("failed", bool)
    files = {file.name: file for file in Path("mlruns").glob("*/*/artifacts/*")}
    assert read_json(files["summary.json"]) == {"error": 'GET "https://***@host/a?***" failed', "steps": 1}
    assert files["config.yaml"].read_text() == "db: Server=x;Pwd=***\nseed: 0\n"


def test_a_password_that_looks_like_a_port_is_not_uploaded(client):
    url = "https://me:4711/@host/a"
    write("out/metrics.jsonl", "")
    write("out/config.yaml", f"url: {url}\n")
    MlflowSync(SyncJob("out", {"url": url}), client.tracking_uri, "pets").finish("finished", bool)
    (config,) = Path("mlruns").glob("*/*/artifacts/config.yaml")
    assert config.read_text() == "url: https://***@host/a\n"
    assert runs_in(client)[0].data.params == {"url": "https://***@host/a"}


def test_it_makes_no_step_wait_for_the_gpu():
    assert not CallbackList([MlflowReport()]).handles("step")


def test_the_child_process_needs_no_torch():
    done = python("-c", "import sys, framework.report.mlflow; print('torch' in sys.modules)")
    assert done.stdout.strip() == "False", done.stderr


def test_a_missing_package_is_told_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ValueError, match=r"names mlflow, which is not installed\. Run: pip install mlflow"):
        run("callbacks=[{name: mlflow}]", "run.dir=out")
    assert not Path("out").exists()


def test_its_arguments_are_checked_with_the_config():
    with pytest.raises(ValueError, match=r"Did you mean callbacks\.0\.args\.experiment\?"):
        config_of("callbacks=[{name: mlflow, args: {experimant: a}}]")
    with pytest.raises(ValueError, match=r"tracking_uri holds a login.*MLFLOW_TRACKING_URI"):
        config_of(logging_to("postgresql://me:hunter2@127.0.0.1/runs"))
    with pytest.raises(ValueError, match=r"data\.collate can't be"):
        config_of("data.collate=mlflow")


def test_it_is_no_part_of_the_experiment():
    before = settings_of(config_of("callbacks=[{name: 'json:dumps'}]"))
    assert diff_settings(before, settings_of(config_of(logging_to("sqlite:///a.db", "json:dumps")))) == []
    (change,) = diff_settings(before, settings_of(config_of(logging_to("sqlite:///a.db", "json:loads"))))
    assert change.key == "callbacks.1.name"
