"""Takes up what a run folder holds, and records each start in it."""

import io
import logging
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from framework.config.changes import settings_of
from framework.config.schema import Config
from framework.data import fingerprint
from framework.data.sources import Source
from framework.engine.checkpoint_file import DamagedError, read_checkpoint
from framework.engine.checkpoints import Checkpoints
from framework.engine.devices import choose_threads
from framework.engine.events import Event
from framework.engine.precision import choose_precision, common_precision, is_native
from framework.engine.progress import Progress
from framework.engine.ranks import Ranks
from framework.host import hash_seed, successors
from framework.host.cpus import kernel_id, physical_cores
from framework.host.errors import InputError, ResumeError
from framework.host.files import patiently, write_atomically
from framework.report.json_files import SUMMARY
from framework.report.scores import SCORES
from framework.workflows import provenance
from framework.workflows.claim import Job, changes_since, changes_to, refusal
from framework.workflows.run_folder import CONFIG, SOURCE, RunFolder
from framework.workflows.trained.interface import INTERFACE, FirstCall, Interface
from framework.workflows.trained.weights import chosen_weights
from framework.workflows.trust import RunsCode

FINISHED = "finished"
log = logging.getLogger("crosstrain")


@dataclass
class Saved:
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


def newest_checkpoint(config: Config, folder: RunFolder, ranks: Ranks) -> Saved | None:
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
    return Saved(path.name, state, [change.key for change in changes_since(state["settings"], config)])


def _read_on_all_ranks(path: Path, ranks: Ranks) -> dict[str, Any]:
    # A machine that does not share the main one's disk gets it over the network.
    sizes = ranks.gather(path.stat().st_size if path.exists() else None)
    if len(set(sizes)) == 1:
        return patiently(lambda: read_checkpoint(path))
    return read_checkpoint(io.BytesIO(ranks.from_main(lambda: patiently(path.read_bytes))))


def _check_starting_over(folder: RunFolder) -> None:
    if folder.is_finished:
        cure = "Restore them, or set another run.dir for a new run."
        raise ResumeError(f"{folder.path}: can't be trained further, as its checkpoints are gone. {cure}")
    if folder.has_results:
        log.warning("%s has no checkpoint, so its run and its logs start again from step 0.", folder.path)


class Recorder:
    """A report that writes run.json, config.yaml and the copy of the source, once the run starts."""

    def __init__(self, job: Job, folder: RunFolder, source: Source, data: dict[str, Any]) -> None:
        self._job, self._folder = job, folder
        self._record = folder.record() or {"starts": []}
        self._data = data
        self._interface = Interface.of(job.config, source)
        self._first_call: FirstCall | None = None
        self._changes = [str(change) for change in changes_to(folder, job.config)]
        found = fingerprint.differences(self._record.get("data", {}), self._data)
        if not found and source.record and source.record.is_exact and source.record.has_changed:
            found = ["the images or labels differ"]
        if folder.has_results and found:
            if not job.allow_changes:
                hint = "If it depends on hash() or the order of a set, that differs in each process: sort it."
                is_users = hash_seed.is_random() and ":" in job.config.data.source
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
        survey, before = provenance.survey(run.config), _latest_survey(self._record)
        news = provenance.differences(before, survey) if before else []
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
                provenance.keep_source(run.config, folder.path / copy)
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
        successors.discard(folder.path / SUMMARY)
        run.summary["starts"] = len(starts) + 1

    def _watch_for_input(self, event: Event) -> None:
        """The shape of a user's data shows in the first step. A resumed run knows it from before."""
        if self._interface.input:
            return
        with suppress(LookupError, TypeError):
            known = Interface.from_record(self._record[INTERFACE]).input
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
        found += fingerprint.differences(record["data"], self._data) + provenance.differences(before, survey)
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
    files = {name: successors.current(folder.path / name) for name in (SUMMARY, SCORES)}
    with suppress(InputError):
        files["weights.pt"] = chosen_weights(folder, None).path
    for name, file in files.items():
        if file.exists():
            with patiently(partial(io.FileIO, file)) as original, write_atomically(kept / name) as copy:
                shutil.copyfileobj(original, copy)
    log.warning("The finished run's weights and scores are kept in %s.", kept)


def _latest_survey(record: dict[str, Any]) -> dict[str, Any] | None:
    return next((start["environment"] for start in record["starts"][::-1] if "environment" in start), None)


def _tell(heading: str, lines: list[str]) -> None:
    if lines:
        log.warning("%s:\n%s", heading, "\n".join(f"  {line}" for line in lines))
