"""What a run folder holds, and what state its run is in."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from framework.config.scalars import to_yaml
from framework.config.schema import Config
from framework.engine import checkpoints
from framework.host.errors import InputError, ResumeError, too_new
from framework.host.files import write_atomically
from framework.report.json_files import METRICS, SUMMARY, read_summary, write_json, write_summary

FORMAT = 1
CONFIG, RECORD, SOURCE, LOCK = "config.yaml", "run.json", "source", ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def record(self) -> dict[str, Any] | None:
        """The run's settings, its data, and each of its starts. None if no run has claimed the folder."""
        file = self.path / RECORD
        try:
            record = json.loads(file.read_bytes())
            if (version := record["format"]) <= FORMAT:
                return {**record, "settings": dict(record["settings"]), "starts": list(record["starts"])}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            cure = "Restore it, or start a new run from the checkpoint with model.weights."
            raise ResumeError(f"{file}: can't be read ({type(error).__name__}: {error}). {cure}") from None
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
        with suppress(OSError, ValueError, TypeError):
            summary = read_summary(self.path)
            if summary.get("starts") == starts:
                return {**summary, "run_dir": self.path.as_posix()}
        return {}

    @property
    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    @property
    def has_results(self) -> bool:
        metrics, saved = self.path / METRICS, self.path / checkpoints.FOLDER
        has_lines = metrics.exists() and metrics.stat().st_size > 0
        return has_lines or any(saved.glob("[!.]*")) or self.is_finished

    def stranger(self) -> str | None:
        """A file that a run would overwrite, though none of ours has written it."""
        files = [self.path / name for name in (CONFIG, METRICS, SUMMARY, checkpoints.FOLDER)]
        found = next((file.name for file in (*files, *self._sources()) if file.exists()), None)
        return found if self.record() is None else None

    def _sources(self) -> list[Path]:
        return [self.path / SOURCE, *self.path.glob(f"{SOURCE}-[0-9]*")]

    @property
    def last_used(self) -> float:
        return max(
            file.stat().st_mtime for file in (self.path / RECORD, self.path / METRICS) if file.exists()
        )

    def write_config(self, config: Config) -> None:
        settings = config.model_dump()
        # Training from this file starts a new run.
        settings["run"]["dir"] = None
        try:
            text = to_yaml(settings)
        except yaml.representer.RepresenterError as error:
            problem = f"An `args` section holds {error.args[1]!r}, which {CONFIG} can't record."
            raise InputError(f"{problem} Pass numbers, text, lists and dicts.") from None
        with write_atomically(self.path / CONFIG) as file:
            file.write(text.encode())

    def note_failure(self, error: BaseException) -> None:
        unknown: dict[str, Any] = {
            "steps": None,
            "weights_sha256": None,
            "metrics": {},
            "starts": self.starts,
        }
        summary = self.summary() or unknown
        if not isinstance(error, KeyboardInterrupt):
            write_summary(self.path, {**summary, "status": "failed", "error": error_line(error)})
        elif summary.get("status") != "finished":
            write_summary(self.path, {**summary, "status": "interrupted", "error": None})

    def clear(self) -> None:
        """Of a run that has no results."""
        for folder in *self._sources(), self.path / checkpoints.FOLDER:
            shutil.rmtree(folder, ignore_errors=True)
        # The record goes last: without it, the rest would pass for someone else's.
        for name in METRICS, SUMMARY, CONFIG, RECORD:
            (self.path / name).unlink(missing_ok=True)


def error_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
