"""Chooses a run's checkpoint, resumes from it, and records each start."""

import io
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from framework.config.edit import settings_of
from framework.config.schema import Config
from framework.data.fingerprint import fingerprint_differences
from framework.data.source import DataSplits
from framework.engine.callbacks import Event, Progress
from framework.engine.checkpoint import (
    FORMAT,
    LAST,
    Checkpoints,
    DamagedError,
    file_checksum,
    read_checkpoint,
    verify,
)
from framework.engine.devices import choose_threads
from framework.engine.distributed import Ranks
from framework.engine.precision import choose_precision, common_precision, is_native
from framework.host.errors import InputError, ResumeError, newer_format_message
from framework.host.files import (
    latest_version,
    local_path,
    read_latest,
    remove_all_versions,
    retry_if_locked,
    why_unreadable,
    write_atomically,
)
from framework.host.resources import kernel_id, physical_cores
from framework.host.system import is_hash_seed_random
from framework.report.console import SCORES
from framework.report.json_logs import SUMMARY
from framework.runs.provenance import (
    INTERFACE,
    FirstCall,
    ModelSignature,
    environment_differences,
    keep_source,
    record_environment,
)
from framework.runs.run_dir import CONFIG, SOURCE, RunFolder, TrainJob, changes_since, changes_to, refusal
from framework.runs.trust import RunsCode

log = logging.getLogger("crosstrain")
# A run that is still training renames its checkpoints while they are being looked at.
ATTEMPTS = 3

FINISHED = "finished"


@dataclass(frozen=True)
class Weights:
    path: Path
    step: int
    tensors: dict[str, Any]
    is_average: bool
    # The task's state_dict(), and the settings that it was trained with.
    task: Any
    settings: dict[str, Any] | None
    task_weights: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.path}, from step {self.step:,}" + " (the averaged weights)" * self.is_average


def chosen_weights(folder: RunFolder, choice: str | Path | None) -> Weights:
    """By default, those that the run's test score came from; of an unfinished run, the latest."""
    if choice in ("best", "last"):
        return _first_whole(folder, str(choice))
    if choice is not None:
        return _named(folder, choice)
    summary = folder.summary()
    stopping = (folder.record() or {})["settings"]["training"]["early_stopping"]
    # Scores are written only as a run finishes, and removed if it goes on.
    has_ended = latest_version(folder.path / SCORES).exists() or _is_unreadable(folder.path / SUMMARY)
    if not summary and has_ended and stopping and stopping["restore_best"]:
        problem = "is missing or damaged, so which weights were scored is not known"
        hint = "Pass --checkpoint best, which a run with early stopping ends with, or --checkpoint last."
        raise InputError(f"{folder.path / SUMMARY}: {problem}. {hint}")
    if summary.get("status") != "finished":
        log.warning("%s has not finished, so these are its latest weights.", folder.path)
        return _first_whole(folder, "last")
    best = summary["final_checkpoint"] == "best"
    weights = _first_whole(folder, "best" if best else "last")
    if weights.step != (final := summary["monitor"]["step"] if best else summary["steps"]):
        problem = f"the run's final weights, from step {final:,}, are no longer whole in its folder"
        raise InputError(
            f"{folder.path}: {problem}. To use {weights}, pass --checkpoint {weights.path.name}."
        )
    return weights


def _is_unreadable(file: Path) -> bool:
    try:
        json.loads(read_latest(file))
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return True
    return False


def with_final_task(folder: RunFolder, weights: Weights) -> Weights:
    """Early stopping brings back the best weights for the test, but leaves the task as it ended."""
    if folder.summary().get("final_checkpoint") == "best":
        with suppress(InputError):
            return _first_whole(folder, "last")
    return weights


def _named(folder: RunFolder, choice: str | Path) -> Weights:
    saved = Checkpoints(folder.path)
    given = choice if isinstance(choice, Path) else local_path(choice)
    path = next(filter(os.path.isfile, (given, saved.folder / given, folder.path / given)), None)
    if path is None:
        names = ", ".join(["best", "last", *(file.name for file in saved.files())])
        raise InputError(f"argument --checkpoint {choice}: there is no such file. Choose from: {names}.")
    try:
        return _read(path)
    except DamagedError as error:
        raise InputError(f"{path}: is not a whole checkpoint, as {error}. Name another.") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _first_whole(folder: RunFolder, kind: str) -> Weights:
    saved, damaged = Checkpoints(folder.path), dict[Path, str]()
    for _ in range(ATTEMPTS):
        damaged.clear()
        try:
            for path in _latest_first(saved, "best" if kind == "best" else ""):
                try:
                    weights = _read(path)
                except DamagedError as error:
                    damaged[path] = f"{path} is damaged: {error}."
                else:
                    for line in damaged.values():
                        log.warning("%s Using %s.", line, path.name)
                    return weights
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"{saved.folder}: a checkpoint {why_unreadable(error)}") from None
    if kind == "best" and saved.files():
        problem = "holds no whole best.pt. Restore it, or pass --checkpoint last."
    elif damaged or folder.is_finished:
        problem = "holds no whole checkpoint. Restore one, or train again."
    else:
        problem = "holds no checkpoint yet. The first is written when an epoch ends, or the run is stopped."
    raise InputError("\n".join([*damaged.values(), f"{saved.folder}: {problem}"]))


def _latest_first(saved: Checkpoints, start: str) -> Iterator[Path]:
    def order(path: Path) -> tuple[float, bool]:
        seal = retry_if_locked(lambda: file_checksum(path))
        # A last.pt that was edited or cut short has no seal.
        return -(seal.step if seal else float("inf") if path.name == LAST else -1), path.name != LAST

    return iter(sorted((path for path in saved.files() if path.name.startswith(start)), key=order))


def _read(path: Path) -> Weights:
    retry_if_locked(lambda: verify(path))
    # Through one handle, and not mapped: the run may give this name to a newer file at any moment.
    with retry_if_locked(lambda: path.open("rb")) as file:
        try:
            state = torch.load(file, "cpu", weights_only=True)
        except (OSError, MemoryError):
            raise
        except Exception:
            raise DamagedError("it holds something other than tensors and plain values") from None
    # A best.pt that was lost comes back with its weights alone, which would not do for a resume.
    if not (isinstance(state, dict) and {"format", "step", "model"} <= state.keys()):
        raise DamagedError("no run wrote it")
    if state["format"] > FORMAT:
        raise InputError(f"{path}: {newer_format_message(state['format'], FORMAT)}")
    is_average = bool(state.get("averaging", {}).get("updates"))
    of_task = state.get("task"), state.get("settings"), state.get("task_weights", {})
    return Weights(path, state["step"], state["model"], is_average, *of_task)


@dataclass
class LoadedCheckpoint:
    name: str
    state: dict[str, Any]
    # The experiment settings that have changed since.
    changed: list[str]
    allows_changes: bool = False

    def progress(self) -> Progress:
        counters = {**self.state, **self.state["progress"]}
        return Progress(**{one.name: counters[one.name] for one in fields(Progress) if one.name in counters})


def resolved(config: Config, folder: RunFolder, ranks: Ranks) -> Config:
    """With no `auto` for threads, precision and BatchNorm. A resumed run keeps its own, where it can."""
    record = ranks.from_main(lambda: folder.record() or {})
    starts = record.get("starts")
    threads, precision = choose_threads(config.run), choose_precision(config.training.precision, ranks.device)
    # Containers on one host each see all of its cores.
    neighbours = ranks.gather(kernel := kernel_id()).count(kernel)
    if config.run.threads == "auto" and kernel and neighbours > 1:
        threads = max(1, min(threads, physical_cores() // neighbours))
    if before := starts and starts[-1]["platform"]:
        if config.run.threads == "auto" and before["threads"] != threads:
            if before["processes"] == ranks.size and before["threads"] < threads:
                threads = before["threads"]
                log.warning("The run keeps its %s thread(s), to round alike. run.threads sets more.", threads)
            else:
                log.warning(
                    "run.threads was %s and is %s here, so sums may round otherwise.",
                    before["threads"],
                    threads,
                )
        if config.training.precision == "auto" and before["precision"] != precision:
            if is_native(before["precision"], ranks.device):
                precision = before["precision"]
            else:
                was = f"training.precision was {before['precision']}, which is not native here"
                log.warning("%s: it goes on in %s.", was, precision)
    config = config.model_copy(deep=True)
    config.run.threads, config.training.precision = threads, common_precision(ranks.gather(precision))
    if config.training.sync_batch_norm == "auto":
        # Where the record lacks the setting, each rank had its own statistics.
        was_alone = not before or before["processes"] == 1
        stored = record["settings"]["training"] if before else {}
        config.training.sync_batch_norm = stored.get("sync_batch_norm", was_alone)
    return config


def newest_checkpoint(config: Config, folder: RunFolder, ranks: Ranks) -> LoadedCheckpoint | None:
    path = ranks.from_main(Checkpoints(folder.path).newest)
    if path is None:
        ranks.from_main(lambda: _check_starting_over(folder))
        return None
    state, stopping = _read_on_all_ranks(path, ranks), config.training.early_stopping
    # Early stopping may have been turned on since, and only then do checkpoints carry the best weights.
    lacks_best = stopping and stopping.restore_best and not state["best"]
    if lacks_best and (best := ranks.from_main(Checkpoints(folder.path).best)):
        with suppress(DamagedError):
            theirs = _read_on_all_ranks(best, ranks)
            if theirs["step"] == state["monitor"]["best_step"]:
                state["best"] = {"model": theirs["model"], "metrics": theirs["progress"]["metrics"]}
    return LoadedCheckpoint(
        path.name, state, [change.key for change in changes_since(state["settings"], config)]
    )


def _read_on_all_ranks(path: Path, ranks: Ranks) -> dict[str, Any]:
    # A machine that does not share the main one's disk gets it over the network.
    sizes = ranks.gather(path.stat().st_size if path.exists() else None)
    if len(set(sizes)) == 1:
        return retry_if_locked(lambda: read_checkpoint(path))
    return read_checkpoint(io.BytesIO(ranks.from_main(lambda: retry_if_locked(path.read_bytes))))


def _check_starting_over(folder: RunFolder) -> None:
    if folder.is_finished:
        cure = "Restore them, or set another run.dir for a new run."
        raise ResumeError(f"{folder.path}: can't be trained further, as its checkpoints are gone. {cure}")
    if folder.has_results:
        log.warning("%s has no checkpoint, so its run and its logs start again from step 0.", folder.path)


class RunRecorder:
    """A report that writes run.json, config.yaml and the copy of the source, once the run starts."""

    def __init__(self, job: TrainJob, folder: RunFolder, source: DataSplits, data: dict[str, Any]) -> None:
        self._job, self._folder = job, folder
        self._record = folder.record() or {"starts": []}
        self._data = data
        self._interface = ModelSignature.of(job.config, source)
        self._first_call: FirstCall | None = None
        self._changes = [str(change) for change in changes_to(folder, job.config)]
        found = fingerprint_differences(self._record.get("data", {}), self._data)
        if not found and source.record and source.record.is_exact and source.record.has_changed:
            found = ["the images or labels differ"]
        if folder.has_results and found:
            if not job.allow_changes:
                hint = "If it depends on hash() or the order of a set, that differs in each process: sort it."
                is_users = is_hash_seed_random() and ":" in job.config.data.source
                raise refusal(folder, "other data", found + [hint] * is_users)
            self._changes += found

    def note_changes(self, changes: list[str]) -> None:
        self._changes += changes

    def on_start(self, event: Event) -> None:
        run, folder, starts = event.run, self._folder, self._record["starts"]
        Checkpoints(folder.path).remove_partial_files()
        # To go on with a run under one's own config is not to vouch for the code that it came with.
        is_own = not starts or _is_trusted(folder)
        if folder.is_finished:
            _keep_finished(folder)
        survey, before = record_environment(run.config), _latest_survey(self._record)
        news = environment_differences(before, survey) if before else []
        _tell("The run goes on with these changes", self._changes if event.step else [])
        _tell("Since the run last started", news)
        if not starts:
            self._compare_with_original(survey)
        start = {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "step": event.step}
        start |= {"platform": run.summary["platform"], "changes": self._changes}
        start |= {"micro_batches": run.summary["micro_batches"]}
        if news or not before:
            copy = f"{SOURCE}-{len(starts) + 1}" if before else SOURCE
            if not before or before["source"] != survey["source"]:
                keep_source(run.config, folder.path / copy)
            start["environment"] = survey
        given = self._job.config
        auto = {"run.threads": given.run.threads, "training.precision": given.training.precision}
        folder.write_config(run.config)
        self._watch_for_input(event)
        self._record = {
            "settings": settings_of(run.config),
            "auto": [key for key, value in auto.items() if value == "auto"],
            "data": self._data,
            INTERFACE: self._interface.as_record(),
            "starts": [*starts, start],
            **({"trial": self._job.trial} if self._job.trial else {}),
        }
        folder.write_record(self._record)
        if is_own:
            RunsCode(folder.path).remember()
        # One that is held does no harm, as it names the start that wrote it.
        remove_all_versions(folder.path / SUMMARY)
        run.summary["starts"] = len(starts) + 1

    def _watch_for_input(self, event: Event) -> None:
        """The shape of a user's data shows in the first step. A resumed run knows it from before."""
        if self._interface.input:
            return
        with suppress(LookupError, TypeError):
            known = ModelSignature.from_record(self._record[INTERFACE]).input
            self._interface = replace(self._interface, input=known)
        if self._changes or not self._interface.input:
            self._first_call = FirstCall(event.run.model)

    def on_step(self, event: Event) -> None:
        """Before the first checkpoint is written."""
        if first_call := self._first_call:
            self.on_end(event)
            if first_call.input != self._interface.input:
                self._record[INTERFACE] = replace(self._interface, input=first_call.input).as_record()
                self._folder.write_record(self._record)

    def on_end(self, event: Event) -> None:
        if self._first_call:
            self._first_call.stop()
            self._first_call = None

    def _compare_with_original(self, survey: dict[str, Any]) -> None:
        """For a run that is started from another's config.yaml."""
        file = self._job.config._origins.of(()).file or Path()
        original = RunFolder(file.parent)
        try:
            record = original.record() if file.match(CONFIG) else None
        except ResumeError:
            return
        if not (record and (before := _latest_survey(record))):
            return
        found = [str(change) for change in changes_to(original, self._job.config)]
        found += fingerprint_differences(record["data"], self._data) + environment_differences(before, survey)
        if any(start["changes"] for start in record["starts"] if start["step"]):
            found.append("its settings or data were changed on the way, and only the last are repeated")
        _tell(f"This run repeats {original.path}, but", found)
        if not found:
            log.warning("This run repeats %s, with the same data, source and packages.", original.path)


def _is_trusted(folder: RunFolder) -> bool:
    with suppress(InputError):
        return RunsCode(folder.path).is_trusted
    return False


def _keep_finished(folder: RunFolder) -> None:
    """A run that is trained further may end worse."""
    kept = folder.path / f"{FINISHED}-{folder.summary()['steps']}"
    files = {name: latest_version(folder.path / name) for name in (SUMMARY, SCORES)}
    with suppress(InputError):
        files["weights.pt"] = chosen_weights(folder, None).path
    for name, file in files.items():
        if file.exists():
            with retry_if_locked(partial(io.FileIO, file)) as original, write_atomically(kept / name) as copy:
                shutil.copyfileobj(original, copy)
    log.warning("The finished run's weights and scores are kept in %s.", kept)


def _latest_survey(record: dict[str, Any]) -> dict[str, Any] | None:
    return next((start["environment"] for start in record["starts"][::-1] if "environment" in start), None)


def _tell(heading: str, lines: list[str]) -> None:
    if lines:
        log.warning("%s:\n%s", heading, "\n".join(f"  {line}" for line in lines))
