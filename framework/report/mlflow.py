"""The `mlflow` callback. A child process, `mlflow_sync`, does the talking.

A thread would not do: MLflow draws from the global `random` when it retries, and so would change the run.
"""

import logging
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import Any

from framework.config.changes import settings_of
from framework.engine.events import Event
from framework.host.children import how_it_ended, kill_with_children, start_child
from framework.host.errors import SettingError
from framework.report.json_files import METRICS, SUMMARY
from framework.report.mlflow_sync import Order, follow

# How long the end of a run waits with no sign of progress.
PATIENCE = 60.0
log = logging.getLogger("crosstrain")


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
        order = Order(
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
            problem = f"its process {how_it_ended(child.exitcode)}"
        return f"{problem}. It may lack part of this run; the run's folder has it all"
