"""The `mlflow` callback. The child process imports this module, so it must not import torch."""

import json
import math
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from framework.report.run_files import flatten_settings, redact
from framework.report.tracker import Sync, SyncJob, TrackerReport

_DEFAULT_EXPERIMENT = "crosstrain"
_FOLDER_TAG, _PARENT_TAG = "crosstrain.folder", "mlflow.parentRunId"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
# MLflow's limits.
_MAX_PARAMS_PER_REQUEST, _MAX_METRICS_PER_REQUEST, _MAX_PARAM_LENGTH = 100, 1000, 6000


class MlflowReport(TrackerReport):
    title = "MLflow"

    def __init__(
        self, experiment: str | None = None, tracking_uri: str | None = None, samples: bool = False
    ) -> None:
        super().__init__("mlflow", lambda job: MlflowSync(job, tracking_uri, experiment), samples)


class MlflowSync(Sync):
    id_file = "mlflow.json"

    def __init__(self, job: SyncJob, uri: str | None, experiment: str | None) -> None:
        super().__init__(job)
        self._uri, self._experiment = uri, experiment
        self._client: Any = None
        self._run_id: str | None = None
        self._experiment_name = ""
        self._is_ready = False
        # So that a long log is not parsed again in each round.
        self._sent_lines: set[bytes] = set()
        self._sent_points: set[tuple[str, int, str]] = set()

    def variables(self) -> Mapping[str, str]:
        return {
            # By default, MLflow retries a request for many minutes. Here the next round catches up instead.
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }

    def catch_up(self, on_progress: Callable[[], None]) -> None:
        if not self._is_ready:
            self._open_run(on_progress)
        from mlflow.entities import Metric

        lines = [line for line in self._metric_lines() if line not in self._sent_lines]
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
        self.catch_up(on_progress)
        try:
            for name, text in self._artifacts():
                self._client.log_text(self._run_id, text, name)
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
        self._client = client = self._client or MlflowClient(self._uri)
        on_progress()
        given = self._run_from_environment()
        experiment = self._choose_experiment(given)
        self._experiment_name = experiment.name
        # The given run can hold only one of our runs. Others, and a sweep's trials, become its children.
        is_free = given and _FOLDER_TAG not in given.data.tags and not self._sweep
        if run := self._resumed_run(experiment.experiment_id, given) or (given if is_free else None):
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {_PARENT_TAG: given.info.run_id} if given else {}
            run = client.create_run(experiment.experiment_id, run_name=self._folder.name, tags=tags)
        if run.info.run_id != self._run_id:
            self._sent_lines.clear()
        self._run_id = run.info.run_id
        self._store_id(run.info.run_id)
        client.set_tag(self._run_id, _FOLDER_TAG, self._folder.name, synchronous=True)
        self._log_settings(run.data)
        self._sent_points = set()
        for name in run.data.metrics:
            history = client.get_metric_history(self._run_id, name)
            self._sent_points.update((name, point.step, repr(float(point.value))) for point in history)
            on_progress()

    def _run_from_environment(self) -> Any:
        """The run that MLFLOW_RUN_ID names, as `mlflow run` and hosted jobs set it."""
        run_id = os.environ.get("MLFLOW_RUN_ID")
        if (run := self._client.get_run(run_id) if run_id else None) and run.info.lifecycle_stage != "active":
            raise ValueError(f"MLFLOW_RUN_ID names a deleted run. Run: mlflow runs restore --run-id {run_id}")
        return run

    def _choose_experiment(self, given: Any) -> Any:
        """Choose the experiment by the same precedence as mlflow.start_run."""
        client, name = self._client, self._experiment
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
        run_id = self._run_id or self._stored_id()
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
