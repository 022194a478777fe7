"""What the built-in trackers share: a callback, and the child process that copies the run's files for it.

A thread would not do: a client may hang, or draw from the global `random` and so change the run.
The child imports this module, so it must not import torch.
"""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from framework.config.edit import settings_of
from framework.host.errors import SettingError
from framework.host.files import host_path, latest_version, read_latest, write_latest
from framework.host.processes import describe_exit, kill_with_children, silence_output, start_child
from framework.report.html import page
from framework.report.run_files import (
    METRICS,
    REPORT,
    SUMMARY,
    StoredRun,
    enclosing_sweep,
    is_users_report,
    redact,
)

if TYPE_CHECKING:
    from framework.engine.callbacks import Event

log = logging.getLogger("crosstrain")

# The format of NAME.json, which holds the id of the tracker's run for a resume.
_FORMAT = 1
_ARTIFACTS = SUMMARY, "config.yaml", REPORT
_SYNC_SECONDS = 5
# How long the end of a run waits for an upload that shows no progress.
_TIMEOUT_SECONDS = 60.0


class TrackerReport:
    """Callback that mirrors a run in a tracker. A slow or failing server never holds up training."""

    title: ClassVar[str]

    def __init__(self, package: str, make_sync: "Callable[[SyncJob], Sync]", samples: bool) -> None:
        # Importing it would take seconds. A mere folder of that name has no origin.
        if not getattr(find_spec(package), "origin", None):
            hint = f"Run: pip install {package}"
            raise SettingError("callbacks", f"names {package}, which is not installed. {hint}")
        self._make_sync, self._samples = make_sync, samples
        self._child: BaseProcess | None = None
        self._pipe: Any = None
        self._has_started = False

    def on_log(self, event: "Event") -> None:
        self._start_child(event)
        with suppress(EOFError, OSError):
            while self._pipe and self._pipe.poll():
                _, problem = self._pipe.recv()
                log.warning(
                    "%s: %s. Training goes on, and what it misses is sent later.", self.title, problem
                )

    def on_end(self, event: "Event") -> None:
        # A run that ends before its first step gives up its folder, and leaves nothing in the tracker either.
        if event.step:
            self._start_child(event)
        if child := self._child:
            try:
                log.warning("%s: %s.", self.title, self._wait_for_upload(child, event.run.summary["status"]))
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
        sync = self._make_sync(SyncJob(folder, settings_of(run.config), is_resume, self._samples))
        try:
            our_end, child_end = Pipe()
            with child_end:
                self._child = start_child(
                    "spawn", "crosstrain-tracker", _sync_until_finished, sync, child_end
                )
            self._pipe = our_end
        except Exception as error:
            log.warning("%s: nothing is logged, as no process could be started (%s).", self.title, error)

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
    """What the child process needs to know about the run."""

    folder: str
    settings: Mapping[str, Any]
    is_resume: bool = False
    uploads_samples: bool = False


class Sync(ABC):
    """Copies a run's folder to a tracker. Any call may fail at any point, and the next one carries on."""

    id_file: ClassVar[str]
    seconds_to_retry: ClassVar[float] = _SYNC_SECONDS

    def __init__(self, job: SyncJob) -> None:
        self._job, self._folder = job, host_path(job.folder)
        self._sweep = enclosing_sweep(self._folder)

    @abstractmethod
    def variables(self) -> Mapping[str, str]:
        """Defaults for the client's environment variables, which are set before it is imported."""

    @abstractmethod
    def catch_up(self, on_progress: Callable[[], None]) -> None:
        """Send the metrics that the tracker does not have yet."""

    @abstractmethod
    def finish(self, status: str, on_progress: Callable[[], None]) -> str:
        """Send the last metrics, the artifacts and the status. Return where the run can be found."""

    def _stored_id(self) -> str | None:
        # A run that failed before any result leaves its folder, and this file, to a new one.
        if self._job.is_resume:
            with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                return str(json.loads(read_latest(self._folder / self.id_file))["run_id"])
        return None

    def _store_id(self, run_id: str) -> None:
        write_latest(self._folder / self.id_file, json.dumps({"format": _FORMAT, "run_id": run_id}).encode())

    def _metric_lines(self) -> list[bytes]:
        # The last piece is empty, or a line that is still being written.
        return read_latest(self._folder / METRICS).split(b"\n")[:-1]

    def _artifacts(self) -> Iterator[tuple[str, str]]:
        """The name and text of each file to upload: without logins and, unless asked for, samples."""
        for name in _ARTIFACTS:
            if latest_version(self._folder / name).exists():
                yield name, self._read_artifact(name)

    def _read_artifact(self, name: str) -> str:
        if name == REPORT and not self._job.uploads_samples:
            run = StoredRun(self._folder, self._folder.name, hide_test=bool(self._sweep))
            run.exhibits = {}
            return page([run]).encode(errors="backslashreplace").decode()
        text = read_latest(self._folder / name).decode()
        # Our report is redacted already, and a second pass over its markup could cut out tags.
        return text if name == REPORT and not is_users_report(self._folder / name) else redact(text)


def _sync_until_finished(sync: Sync, pipe: Any) -> None:
    """The child's main loop. It syncs until `pipe` brings the run's status, and sends (kind, text) back."""
    silence_output()
    for name, value in sync.variables().items():
        os.environ.setdefault(name, value)
    is_failing = False
    while not pipe.poll():
        try:
            sync.catch_up(lambda: None)
            is_failing = False
        except Exception as error:
            if not is_failing:
                pipe.send(("failed", _describe(error)))
            is_failing = True
        pipe.poll(sync.seconds_to_retry if is_failing else _SYNC_SECONDS)
    try:
        pipe.send(("done", sync.finish(pipe.recv(), lambda: pipe.send(("working", "")))))
    except Exception as error:
        pipe.send(("gave up", _describe(error)))


def _describe(error: Exception) -> str:
    return " ".join(redact(str(error) or type(error).__name__).split())[:400].rstrip(".")
