"""What a run folder holds, and what state its run is in."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from framework.config.changes import stored_form
from framework.config.scalars import to_yaml
from framework.config.schema import Config
from framework.data.recorded_split import SPLIT_RECORD
from framework.engine import checkpoints
from framework.host import successors
from framework.host.errors import InputError, ResumeError, too_new
from framework.host.files import remove_folder, why_unreadable
from framework.host.messages import safe_to_show
from framework.report.html.files import EXHIBITS, REPORT, discard_report, is_someone_elses
from framework.report.json_files import METRICS, SUMMARY, read_summary, write_json, write_summary
from framework.report.scores import SCORES
from framework.workflows.report import write_report

FORMAT = 1
CONFIG, RECORD, SOURCE, LOCK = "config.yaml", "run.json", "source", ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def record(self) -> dict[str, Any] | None:
        """The run's settings, its data, and each of its starts. None if no run has claimed the folder."""
        file = self.path / RECORD
        try:
            record = json.loads(successors.read(file))
            if (version := record["format"]) <= FORMAT:
                return {**record, "settings": dict(record["settings"]), "starts": list(record["starts"])}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            raise ResumeError(f"{file}: {why_unreadable(error)}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            cure = "Restore it, or start a new run from the checkpoint with model.weights."
            reason = getattr(error, "strerror", None) or error_line(error)
            raise ResumeError(f"{file}: can't be read ({reason}). {cure}") from None
        raise ResumeError(f"{file}: {too_new(version, FORMAT)}")

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / RECORD, {**record, "format": FORMAT})

    @property
    def starts(self) -> int:
        record = self.record()
        return len(record["starts"]) if record else 0

    def summary(self) -> dict[str, Any]:
        """Empty unless the latest start has written one."""
        starts = self.starts
        try:
            summary = read_summary(self.path)
        except PermissionError as error:
            # It may say that the run has finished, which must not be missed.
            raise ResumeError(f"{self.path / SUMMARY}: {why_unreadable(error)}") from None
        except (OSError, ValueError, TypeError):
            return {}
        return {**summary, "run_dir": self.path.as_posix()} if summary.get("starts") == starts else {}

    @property
    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    @property
    def has_results(self) -> bool:
        metrics, saved = successors.current(self.path / METRICS), self.path / checkpoints.FOLDER
        has_lines = metrics.exists() and metrics.stat().st_size > 0
        return has_lines or any(saved.glob("[!.]*")) or self.is_finished

    def stranger(self) -> str | None:
        """A file that a run would overwrite, though none of ours has written it."""
        files = [
            self.path / name for name in (CONFIG, METRICS, SUMMARY, SCORES, EXHIBITS, checkpoints.FOLDER)
        ]
        found = next((file.name for file in (*files, *self._sources()) if file.exists()), None)
        return found if self.record() is None else None

    def _sources(self) -> list[Path]:
        return [self.path / SOURCE, *self.path.glob(f"{SOURCE}-[0-9]*")]

    @property
    def last_used(self) -> float:
        files = (successors.current(self.path / name) for name in (RECORD, METRICS))
        return max(file.stat().st_mtime for file in files if file.exists())

    def write_config(self, config: Config) -> None:
        settings = stored_form(config)
        # Training from this file starts a new run.
        settings["run"]["dir"] = None
        try:
            text = to_yaml(settings)
        except yaml.representer.RepresenterError as error:
            problem = f"An `args` section holds {error.args[1]!r}, which {CONFIG} can't record."
            raise InputError(f"{problem} Pass numbers, text, lists and dicts.") from None
        successors.store(self.path / CONFIG, text.encode())

    def note_failure(self, error: BaseException) -> None:
        unknown: dict[str, Any] = {
            "steps": None,
            "weights_sha256": None,
            "metrics": {},
            "starts": self.starts,
        }
        summary = self.summary() or unknown
        is_stop = isinstance(error, KeyboardInterrupt)
        if is_stop and summary.get("status") == "finished":
            return
        end = {
            "status": "interrupted" if is_stop else "failed",
            "error": None if is_stop else error_line(error),
        }
        write_summary(self.path, summary | end)
        # The main rank may have been killed, or have failed after it wrote its report.
        if summary | end != summary and not is_someone_elses(self.path / REPORT):
            with suppress(Exception):
                write_report([self.path], self.path / REPORT)

    def clear(self) -> None:
        """Of a run that has no results."""
        gone = [remove_folder(folder) for folder in (*self._sources(), self.path / checkpoints.FOLDER)]
        gone += [successors.discard(self.path / name) for name in (METRICS, SUMMARY, CONFIG, SPLIT_RECORD)]
        gone.append(discard_report(self.path))
        # Without the record, what is left would pass for someone else's.
        if all(gone):
            successors.discard(self.path / RECORD)


def error_line(error: BaseException) -> str:
    return safe_to_show(f"{type(error).__name__}: {error}")
