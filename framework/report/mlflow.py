"""The `mlflow` callback, and the child process that copies the run's files to MLflow for it.

A thread would not do: MLflow draws from the global `random` when it retries, and so would change the run.
The child imports this module, so it must not import torch.
"""

import json
import logging
import math
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NamedTuple

from framework.config.edit import settings_of
from framework.host.errors import SettingError
from framework.host.files import host_path, latest_version, read_latest, write_latest
from framework.host.processes import describe_exit, kill_with_children, silence_output, start_child
from framework.report.html import page
from framework.report.run_files import (
    METRICS,
    REPORT,
    SUMMARY,
    SWEEP_RECORD,
    StoredRun,
    flatten_settings,
    is_users_report,
    redact,
)

if TYPE_CHECKING:
    from framework.engine.callbacks import Event

log = logging.getLogger("crosstrain")

# Holds the MLflow run's id, for a resume.
_ID_FILE, _FORMAT = "mlflow.json", 1
_ARTIFACTS = SUMMARY, "config.yaml", REPORT
_DEFAULT_EXPERIMENT = "crosstrain"
_FOLDER_TAG, _PARENT_TAG = "crosstrain.folder", "mlflow.parentRunId"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
# MLflow's limits.
_MAX_PARAMS_PER_REQUEST, _MAX_METRICS_PER_REQUEST, _MAX_PARAM_LENGTH = 100, 1000, 6000

_SYNC_SECONDS = 5
# How long the end of a run waits for an upload that shows no progress.
_TIMEOUT_SECONDS = 60.0


class MlflowReport:
    """Callback that mirrors a run in MLflow. A slow or failing server never holds up training."""

    def __init__(
        self, experiment: str | None = None, tracking_uri: str | None = None, samples: bool = False
    ) -> None:
        # Importing it would take seconds. A mere folder named mlflow has no origin.
        if not getattr(find_spec("mlflow"), "origin", None):
            raise SettingError("callbacks", "names mlflow, which is not installed. Run: pip install mlflow")
        self._experiment, self._uri, self._samples = experiment, tracking_uri, samples
        self._child: BaseProcess | None = None
        self._pipe: Any = None
        self._has_started = False

    def on_log(self, event: "Event") -> None:
        self._start_child(event)
        with suppress(EOFError, OSError):
            while self._pipe and self._pipe.poll():
                _, problem = self._pipe.recv()
                log.warning("MLflow: %s. Training goes on, and what it misses is sent later.", problem)

    def on_end(self, event: "Event") -> None:
        # A run that ends before its first step gives up its folder, and leaves nothing in MLflow either.
        if event.step:
            self._start_child(event)
        if child := self._child:
            try:
                log.warning("MLflow: %s.", self._wait_for_upload(child, event.run.summary["status"]))
            finally:
                self._pipe.close()
                kill_with_children(child)
                child.join(5)
                self._child = self._pipe = None

    def _start_child(self, event: "Event") -> None:
        """Not from on_start: a resume may still be refused then, and metrics.jsonl has steps to drop."""
        run = event.run
        # Main rank only, once this start is recorded: only then does the summary have `starts`.
        if self._has_started or "starts" not in run.summary:
            return
        self._has_started = True
        folder, is_resume = str(run.dir.absolute()), run.summary["starts"] > 1
        job = SyncJob(self._uri, self._experiment, folder, settings_of(run.config), is_resume, self._samples)
        try:
            our_end, child_end = Pipe()
            with child_end:
                self._child = start_child("spawn", "crosstrain-mlflow", _sync_until_finished, job, child_end)
            self._pipe = our_end
        except Exception as error:
            log.warning("MLflow: nothing is logged, as no process could be started (%s).", error)

    def _wait_for_upload(self, child: BaseProcess, status: str) -> str:
        """Send the run's status to the child, wait for its last upload, and return a message for the user."""
        problem = f"nothing was heard for {_TIMEOUT_SECONDS:g} seconds"
        try:
            self._pipe.send(status)
            while self._pipe.poll(_TIMEOUT_SECONDS):
                kind, text = self._pipe.recv()
                if kind == "done":
                    return str(text)
                if kind == "gave up":
                    problem = text
                    break
        except (EOFError, OSError):
            child.join(5)
            problem = f"its process {describe_exit(child.exitcode)}"
        return f"{problem}. It may lack part of this run; the run's folder has it all"


# The child process


class SyncJob(NamedTuple):
    """What the child process needs to know."""

    uri: str | None
    experiment: str | None
    folder: str
    settings: Mapping[str, Any]
    is_resume: bool = False
    uploads_samples: bool = False


def _sync_until_finished(job: SyncJob, pipe: Any) -> None:
    """The child's main loop. It syncs until `pipe` brings the run's status, and sends (kind, text) back."""
    silence_output()
    # By default, MLflow retries a request for many minutes. Here the next round catches up instead.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    sync, is_failing = MlflowSync(job), False
    while not pipe.poll():
        try:
            sync.catch_up(lambda: None)
            is_failing = False
        except Exception as error:
            if not is_failing:
                pipe.send(("failed", _describe(error)))
            is_failing = True
        pipe.poll(_SYNC_SECONDS)
    try:
        pipe.send(("done", sync.finish(pipe.recv(), lambda: pipe.send(("working", "")))))
    except Exception as error:
        pipe.send(("gave up", _describe(error)))


class MlflowSync:
    """Copies a run's folder to MLflow. Any call may fail at any point, and the next one carries on."""

    def __init__(self, job: SyncJob) -> None:
        self._job, self._folder = job, host_path(job.folder)
        self._is_trial = (self._folder.parent.parent / SWEEP_RECORD).is_file()
        self._client: Any = None
        self._run_id: str | None = None
        self._experiment_name = ""
        self._is_ready = False
        # So that a long log is not parsed again in each round.
        self._sent_lines: set[bytes] = set()
        self._sent_points: set[tuple[str, int, str]] = set()

    def catch_up(self, on_progress: Callable[[], None]) -> None:
        """Send the metrics that MLflow does not have yet."""
        if not self._is_ready:
            self._open_run(on_progress)
        from mlflow.entities import Metric

        # The last piece is empty, or a line that is still being written.
        lines = read_latest(self._folder / METRICS).split(b"\n")[:-1]
        lines = [line for line in lines if line not in self._sent_lines]
        points = [point for line in lines for point in _points_of(json.loads(line))]
        points = [point for point in points if point not in self._sent_points]
        # A request that fails may still have been stored, so the next call must then ask the server.
        self._is_ready = False
        for start in range(0, len(points), _MAX_METRICS_PER_REQUEST):
            batch, now = points[start : start + _MAX_METRICS_PER_REQUEST], int(time.time() * 1000)
            metrics = [Metric(name, float(value), now, step) for name, step, value in batch]
            self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)
            self._sent_points.update(batch)
            on_progress()
        self._is_ready = True
        self._sent_lines.update(lines)

    def finish(self, status: str, on_progress: Callable[[], None]) -> str:
        """Send the last metrics, the artifacts and the status. Return where the run can be found."""
        self.catch_up(on_progress)
        try:
            for name in _ARTIFACTS:
                if latest_version(self._folder / name).exists():
                    self._client.log_text(self._run_id, self._read_artifact(name), name)
                    on_progress()
        finally:
            # Artifacts often go to another store, which may fail alone.
            self._client.set_terminated(self._run_id, _STATUSES[status])
        place = f"the experiment {self._experiment_name} at {redact(self._client.tracking_uri)}"
        return f"this is the run {self._run_id} of {place}"

    def _open_run(self, on_progress: Callable[[], None]) -> None:
        """Find or create the MLflow run, log the settings, and learn which metrics it already has."""
        from mlflow import MlflowClient

        on_progress()
        self._client = client = self._client or MlflowClient(self._job.uri)
        on_progress()
        given = self._run_from_environment()
        experiment = self._choose_experiment(given)
        self._experiment_name = experiment.name
        # The given run can hold only one of our runs. Others, and a sweep's trials, become its children.
        is_free = given and _FOLDER_TAG not in given.data.tags and not self._is_trial
        if run := self._resumed_run(experiment.experiment_id, given) or (given if is_free else None):
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {_PARENT_TAG: given.info.run_id} if given else {}
            run = client.create_run(experiment.experiment_id, run_name=self._folder.name, tags=tags)
        if run.info.run_id != self._run_id:
            self._sent_lines.clear()
        self._run_id = run.info.run_id
        record = {"format": _FORMAT, "run_id": self._run_id}
        write_latest(self._folder / _ID_FILE, json.dumps(record).encode())
        client.set_tag(self._run_id, _FOLDER_TAG, self._folder.name, synchronous=True)
        self._log_settings(run.data)
        self._sent_points = set()
        for name in run.data.metrics:
            history = client.get_metric_history(self._run_id, name)
            self._sent_points.update((name, point.step, repr(float(point.value))) for point in history)
            on_progress()

    def _read_artifact(self, name: str) -> str:
        if name == REPORT and not self._job.uploads_samples:
            run = StoredRun(self._folder, self._folder.name, hide_test=self._is_trial)
            run.exhibits = {}
            return page([run]).encode(errors="backslashreplace").decode()
        text = read_latest(self._folder / name).decode()
        # Our report is redacted already, and a second pass over its markup could cut out tags.
        return text if name == REPORT and not is_users_report(self._folder / name) else redact(text)

    def _run_from_environment(self) -> Any:
        """The run that MLFLOW_RUN_ID names, as `mlflow run` and hosted jobs set it."""
        run_id = os.environ.get("MLFLOW_RUN_ID")
        if (run := self._client.get_run(run_id) if run_id else None) and run.info.lifecycle_stage != "active":
            raise ValueError(f"MLFLOW_RUN_ID names a deleted run. Run: mlflow runs restore --run-id {run_id}")
        return run

    def _choose_experiment(self, given: Any) -> Any:
        """Choose the experiment by the same precedence as mlflow.start_run."""
        client, name = self._client, self._job.experiment
        experiment_id = given.info.experiment_id if given else None
        if not (name or experiment_id):
            name, experiment_id = (os.environ.get(f"MLFLOW_EXPERIMENT_{part}") for part in ("NAME", "ID"))
        if experiment_id:
            experiment = client.get_experiment(experiment_id)
        else:
            experiment = self._get_or_create_experiment(name or _DEFAULT_EXPERIMENT)
        if name and experiment.name != name:
            variable = "MLFLOW_RUN_ID" if given else "MLFLOW_EXPERIMENT_ID"
            raise ValueError(f"{variable} is in the experiment {experiment.name}, not in {name}. Unset one")
        if experiment.lifecycle_stage != "active":
            hint = f"Name another, or run: mlflow experiments restore -x {experiment.experiment_id}"
            raise ValueError(f"the experiment {experiment.name} has been deleted. {hint}")
        return experiment

    def _get_or_create_experiment(self, name: str) -> Any:
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            # Another run may have made it meanwhile.
            except Exception:
                if self._client.get_experiment_by_name(name) is None:
                    raise
        return self._client.get_experiment_by_name(name)

    def _resumed_run(self, experiment_id: str, given: Any) -> Any:
        """The MLflow run that this folder was logged to before, if it can be continued."""
        run_id = self._run_id
        # A run that failed before any result leaves its folder, and this file, to a new one.
        if run_id is None and self._job.is_resume:
            with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                run_id = json.loads(read_latest(self._folder / _ID_FILE))["run_id"]
        try:
            run = self._client.get_run(run_id) if run_id else None
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if not run or (given and given.info.run_id not in (run_id, run.data.tags.get(_PARENT_TAG))):
            return None
        is_usable = run.info.experiment_id == experiment_id and run.info.lifecycle_stage == "active"
        return run if is_usable else None

    def _log_settings(self, stored: Any) -> None:
        """Log the settings as parameters. Those can't be changed, so a resume's new value becomes a tag."""
        from mlflow.entities import Param

        params = []
        for name, value in _params_of(self._job.settings).items():
            if name not in stored.params:
                params.append(Param(name, value))
            elif value != stored.tags.get(f"changed.{name}", stored.params[name]):
                self._client.set_tag(self._run_id, f"changed.{name}", value, synchronous=True)
        for start in range(0, len(params), _MAX_PARAMS_PER_REQUEST):
            batch = params[start : start + _MAX_PARAMS_PER_REQUEST]
            self._client.log_batch(self._run_id, params=batch, synchronous=True)


def _points_of(line: dict[str, Any]) -> Iterator[tuple[str, int, str]]:
    """Yield (name, step, value) for a line of metrics.jsonl. Values are text, so that NaN equals NaN."""
    for name, value in line.items():
        if name not in ("format", "step"):
            yield _valid_name(name), line["step"], repr(math.nan if value is None else float(value))


def _params_of(settings: Mapping[str, Any]) -> dict[str, str]:
    params = {}
    for key, value in flatten_settings(settings, split_lists=False):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        params[_valid_name(key)] = redact(text)[:_MAX_PARAM_LENGTH]
    return params


def _valid_name(name: str) -> str:
    """Replace what MLflow forbids in a name. One such as val/mAP@50 would fail the whole request."""
    return posixpath.normpath(re.sub(r"[^\w/. -]", "_", name)).lstrip("./")[:240] or "_"


def _describe(error: Exception) -> str:
    return " ".join(redact(str(error) or type(error).__name__).split())[:400].rstrip(".")
