"""The `mlflow` callback, and the child process that uploads for it.

A thread would not do: MLflow draws from the global `random` when it retries, and so would change the run.
"""

import json
import logging
import math
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from framework.config.edit import settings_of
from framework.engine.callbacks import Event
from framework.host.errors import SettingError
from framework.host.files import host_path, latest_version, read_latest, write_latest
from framework.host.processes import describe_exit, kill_with_children, silence_output, start_child
from framework.report.html import page
from framework.report.json_logs import METRICS, SUMMARY
from framework.report.run_files import REPORT, SWEEP_RECORD, StoredRun

log = logging.getLogger("crosstrain")

FORMAT = 1
LINK = "mlflow.json"
USUAL_EXPERIMENT, FOLDER_TAG, PARENT_TAG = "crosstrain", "crosstrain.folder", "mlflow.parentRunId"
SECONDS_BETWEEN = 5
STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
# MLflow's limits: on parameters in one request, on metrics in one, and on a parameter's length.
MOST_PARAMS, MOST_METRICS, LONGEST = 100, 1000, 6000
_LOGIN = re.compile(r"""(?<=://)(?:[^\s"'<>/:]*:[^\s"'<>]*|[^\s"'<>/]*)@""")
_SECRET = re.compile(r"""(?i)([?&;][\w-]*(?:password|pwd|token|secret|signature)=)(?:[^\s"'<>&\\]|\\[^"])+""")

# How long the end of a run waits with no sign of progress.
PATIENCE = 60.0


class SyncSettings(NamedTuple):
    uri: str | None
    experiment: str | None
    folder: str
    metrics: str
    artifacts: Sequence[str]
    settings: Mapping[str, Any]
    resumes: bool
    shows_samples: bool = False


def follow(order: SyncSettings, pipe: Any) -> None:
    """Until the pipe brings the run's status. It answers with pairs of a kind and a text."""
    silence_output()
    # By default, MLflow tries one request for many minutes. Here the next round makes up for it.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    mirror, is_failing = MlflowSync(order), False
    while not pipe.poll():
        try:
            mirror.catch_up(lambda: None)
            is_failing = False
        except Exception as error:
            if not is_failing:
                pipe.send(("failed", _reason(error)))
            is_failing = True
        pipe.poll(SECONDS_BETWEEN)
    try:
        pipe.send(("done", mirror.finish(pipe.recv(), lambda: pipe.send(("working", "")))))
    except Exception as error:
        pipe.send(("gave up", _reason(error)))


class MlflowSync:
    """Any call may fail at any point, and the next one takes up from there."""

    def __init__(self, order: SyncSettings) -> None:
        self._order, self._folder = order, host_path(order.folder)
        self._client: Any = None
        self._id: str | None = None
        self._experiment_name = ""
        self._is_ready = False
        self._lines: set[bytes] = set()
        self._points: set[tuple[str, int, str]] = set()

    def catch_up(self, progress: Callable[[], None]) -> None:
        if not self._is_ready:
            self._open(progress)
        from mlflow.entities import Metric

        # The last piece is empty, or a line that is still being written.
        lines = read_latest(self._folder / self._order.metrics).split(b"\n")[:-1]
        lines = [line for line in lines if line not in self._lines]
        points = [point for line in lines for point in _points(json.loads(line)) if point not in self._points]
        self._is_ready = False
        for start in range(0, len(points), MOST_METRICS):
            some, now = points[start : start + MOST_METRICS], int(time.time() * 1000)
            metrics = [Metric(name, float(value), now, step) for name, step, value in some]
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
            self._points.update(some)
            progress()
        # After a failure it stays unset: the server may have stored what it did not confirm.
        self._is_ready = True
        self._lines.update(lines)

    def finish(self, status: str, progress: Callable[[], None]) -> str:
        self.catch_up(progress)
        try:
            for name in self._order.artifacts:
                if latest_version(self._folder / name).exists():
                    self._client.log_text(self._id, without_secrets(self._artifact(name)), name)
                    progress()
        finally:
            # Artifacts often go to another store, which may fail alone.
            self._client.set_terminated(self._id, STATUSES[status])
        place = f"the experiment {self._experiment_name} at {without_secrets(self._client.tracking_uri)}"
        return f"this is the run {self._id} of {place}"

    def _open(self, progress: Callable[[], None]) -> None:
        from mlflow import MlflowClient

        progress()
        self._client = client = self._client or MlflowClient(self._order.uri)
        progress()
        given = self._given_run()
        experiment = self._experiment(given)
        self._experiment_name = experiment.name
        if run := self._earlier_run(experiment.experiment_id, given) or self._if_free(given):
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {PARENT_TAG: given.info.run_id} if given else {}
            run = client.create_run(experiment.experiment_id, run_name=self._folder.name, tags=tags)
        if run.info.run_id != self._id:
            self._lines.clear()
        self._id = run.info.run_id
        write_latest(self._folder / LINK, json.dumps({"format": FORMAT, "run_id": self._id}).encode())
        client.set_tag(self._id, FOLDER_TAG, self._folder.name, synchronous=True)
        self._log_settings(run.data)
        self._points = set()
        for name in run.data.metrics:
            history = client.get_metric_history(self._id, name)
            self._points.update((name, point.step, repr(float(point.value))) for point in history)
            progress()

    def _artifact(self, name: str) -> str:
        if name != REPORT or self._order.shows_samples:
            return read_latest(self._folder / name).decode()
        run = StoredRun(self._folder, self._folder.name, hide_test=self._is_trial)
        run.exhibits = {}
        return page([run]).encode(errors="backslashreplace").decode()

    @property
    def _is_trial(self) -> bool:
        return (self._folder.parent.parent / SWEEP_RECORD).is_file()

    def _given_run(self) -> Any:
        """As `mlflow run` and hosted jobs give it."""
        run_id = os.environ.get("MLFLOW_RUN_ID")
        if (run := self._client.get_run(run_id) if run_id else None) and run.info.lifecycle_stage != "active":
            raise ValueError(f"MLFLOW_RUN_ID names a deleted run. Run: mlflow runs restore --run-id {run_id}")
        return run

    def _if_free(self, given: Any) -> Any:
        """It can hold only one of ours. The others become its children."""
        return given if given and FOLDER_TAG not in given.data.tags and not self._is_trial else None

    def _experiment(self, given: Any) -> Any:
        """In the order of mlflow.start_run."""
        client, name = self._client, self._order.experiment
        number = given.info.experiment_id if given else None
        if not (name or number):
            name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{part}") for part in ("NAME", "ID"))
        experiment = client.get_experiment(number) if number else self._by_name(name or USUAL_EXPERIMENT)
        if name and experiment.name != name:
            variable = "MLFLOW_RUN_ID" if given else "MLFLOW_EXPERIMENT_ID"
            raise ValueError(f"{variable} is of the experiment {experiment.name}, not of {name}. Unset one")
        if experiment.lifecycle_stage != "active":
            cure = f"Name another, or run: mlflow experiments restore -x {experiment.experiment_id}"
            raise ValueError(f"the experiment {experiment.name} has been deleted. {cure}")
        return experiment

    def _by_name(self, name: str) -> Any:
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            # Another run may have made it meanwhile.
            except Exception:
                if self._client.get_experiment_by_name(name) is None:
                    raise
        return self._client.get_experiment_by_name(name)

    def _earlier_run(self, experiment_id: str, given: Any) -> Any:
        run_id = self._id
        # A run that failed before any result leaves its folder, and this file, to a new one.
        if run_id is None and self._order.resumes:
            with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                run_id = json.loads(read_latest(self._folder / LINK))["run_id"]
        try:
            run = self._client.get_run(run_id) if run_id else None
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if not run or (given and given.info.run_id not in (run_id, run.data.tags.get(PARENT_TAG))):
            return None
        return (
            run if (run.info.experiment_id, run.info.lifecycle_stage) == (experiment_id, "active") else None
        )

    def _log_settings(self, stored: Any) -> None:
        """A parameter can't be changed, so a resume's new value becomes a tag."""
        from mlflow.entities import Param

        params = []
        for name, value in dict(_flat(self._order.settings)).items():
            if name not in stored.params:
                params.append(Param(name, value))
            elif value != stored.tags.get(f"changed.{name}", stored.params[name]):
                self._client.set_tag(self._id, f"changed.{name}", value, synchronous=True)
        for start in range(0, len(params), MOST_PARAMS):
            self._client.log_batch(self._id, params=params[start : start + MOST_PARAMS], synchronous=True)


def without_secrets(text: str) -> str:
    return _SECRET.sub(r"\1...", _LOGIN.sub("", text))


def _reason(error: Exception) -> str:
    return " ".join(without_secrets(str(error) or type(error).__name__).split())[:400].rstrip(".")


def _points(line: dict[str, Any]) -> Iterator[tuple[str, int, str]]:
    """Values are text, so that NaN equals NaN."""
    for name, value in line.items():
        if name not in ("format", "step"):
            yield _legal(name), line["step"], repr(math.nan if value is None else float(value))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _legal(prefix + name), without_secrets(text)[:LONGEST]


def _legal(name: str) -> str:
    """MLflow refuses a whole request for one name such as val/mAP@50."""
    return posixpath.normpath(re.sub(r"[^\w/. -]", "_", name)).lstrip("./")[:240] or "_"


class MlflowReport:
    def __init__(
        self, experiment: str | None = None, tracking_uri: str | None = None, samples: bool = False
    ) -> None:
        # Not imported: that takes seconds. A folder of that name has no origin.
        if not getattr(find_spec("mlflow"), "origin", None):
            raise SettingError("callbacks", "names mlflow, which is not installed. Run: pip install mlflow")
        self._experiment, self._uri, self._samples = experiment, tracking_uri, samples
        self._child: BaseProcess | None = None
        self._pipe: Any = None
        self._has_begun = False

    def on_step(self, event: Event) -> None:
        """Not at `start`: a resume may yet be refused then, and metrics.jsonl is not yet cut back."""
        if not self._has_begun:
            self._begin(event)

    def on_log(self, event: Event) -> None:
        with suppress(EOFError, OSError):
            while self._pipe and self._pipe.poll():
                log.warning(
                    "MLflow: %s. Training goes on, and what it misses is sent later.", self._pipe.recv()[1]
                )

    def on_end(self, event: Event) -> None:
        # A run that ends before its first step gives up its folder, and leaves nothing in MLflow either.
        if event.step:
            self.on_step(event)
        if child := self._child:
            try:
                log.warning("MLflow: %s.", self._finish(child, event.run.summary["status"]))
            finally:
                self._pipe.close()
                kill_with_children(child)
                child.join(5)
                self._child = self._pipe = None

    def _begin(self, event: Event) -> None:
        run, self._has_begun = event.run, True
        # Only the main rank counts the starts, and only once it has recorded this one.
        if "starts" not in run.summary:
            return
        settings, resumes = settings_of(run.config), run.summary["starts"] > 1
        artifacts = SUMMARY, "config.yaml", "report.html"
        order = SyncSettings(
            self._uri,
            self._experiment,
            str(run.dir.absolute()),
            METRICS,
            artifacts,
            settings,
            resumes,
            self._samples,
        )
        try:
            ours, theirs = Pipe()
            with theirs:
                self._child, self._pipe = (
                    start_child("spawn", "crosstrain-mlflow", follow, order, theirs),
                    ours,
                )
        except Exception as error:
            log.warning("MLflow: nothing is logged, as no process could be started (%s).", error)

    def _finish(self, child: BaseProcess, status: str) -> str:
        """Returns what to tell the user."""
        problem = f"nothing was heard for {PATIENCE:g} seconds"
        try:
            self._pipe.send(status)
            while self._pipe.poll(PATIENCE):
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
