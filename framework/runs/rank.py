"""One process's part in a run: build the trainer, resume, fit, and write the results."""

import bdb
import logging
import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from framework import __version__
from framework.config.imports import using_objects
from framework.config.load import (
    locate_setting_errors,
    reject_unused_augmentation,
    reject_unused_optimizer,
    reject_unused_settings,
)
from framework.config.schema import Config
from framework.data.fingerprint import data_fingerprint, fingerprint_differences
from framework.data.source import DataSplits
from framework.data.splits import NEW_RUN
from framework.engine.callbacks import CallbackList
from framework.engine.checkpoint import LAST
from framework.engine.debug import debug_mode
from framework.engine.devices import BEFORE_TRAINING, explain_gpu_errors, out_of_memory_hint, torch_settings
from framework.engine.distributed import Ranks, explain_lost_ranks, join_ranks
from framework.engine.model_state import (
    BufferBackup,
    as_plain,
    load_model,
    load_task,
    plain_state_dict,
    weights_sha256,
)
from framework.engine.optim import norm_biases
from framework.engine.precision import tf32_flags
from framework.engine.prefetch import failed_split
from framework.engine.timing import Timings
from framework.engine.trainer import Trainer
from framework.host.errors import REPLAY, ResumeError, SettingError
from framework.host.processes import StopSignals, watchdog
from framework.host.system import os_name
from framework.host.terminal import shell_command
from framework.report.bottlenecks import find_bottlenecks
from framework.report.console import (
    ConsoleReport,
    Details,
    ScoresFile,
    print_already_finished,
    write_scores,
)
from framework.report.run_files import (
    MetricsFile,
    write_summary,
)
from framework.report.tensorboard import TensorBoardReport
from framework.runs.build import build_trainer, count_micro_batches, has_batch_statistics
from framework.runs.exhibits import report_on_run
from framework.runs.loaders import (
    SplitRecorder,
    recorded_data,
    score_without_duplicates,
    source_of,
    warn_of_duplicates,
)
from framework.runs.resume import LoadedCheckpoint, RunRecorder, load_resume_checkpoint, resolve_auto_settings
from framework.runs.run_dir import (
    RunFolder,
    RunLock,
    TrainJob,
    check_same_data,
    error_line,
    lock_run_folder_on_all_ranks,
    mismatch_error,
)

log = logging.getLogger("crosstrain")


class Outcome(NamedTuple):
    summary: dict[str, Any]
    # The signal that was received, or 0. One that came too late to stop this run must still stop the next.
    signal: int


def run_rank(
    job: TrainJob, signals: StopSignals, launcher_lock: RunLock | None = None, restart_dir: Path | None = None
) -> Outcome:
    """Build the trainer, resume, fit, and write the results.

    `launcher_lock` is the run folder's lock, if our own launcher holds it. Otherwise the main rank takes it.
    `restart_dir` outlasts this machine's restarts, and remembers which folder the run is in.
    """
    with using_objects(job.objects), _join_and_lock(job, launcher_lock, restart_dir) as (ranks, lock):
        if lock.finished:
            if "data.source" in job.objects and not job.allow_changes:
                _require_same_data(job.config, lock.folder)
            if ranks.is_main:
                print_already_finished(lock.finished)
            return Outcome(lock.finished, 0)
        started = time.perf_counter()
        config = resolve_auto_settings(job.config, lock.folder, ranks)
        assert config.run.threads != "auto"
        with (
            torch_settings(config.run.threads, config.run.deterministic, not config.data.is_callable),
            explain_gpu_errors(config, BEFORE_TRAINING),
        ):
            run = _RankRun(job, config, lock.folder, ranks, signals, started)
            with run.reporting_failure(), run.training_settings():
                run.start()
                with run.watchdog():
                    run.trainer.fit()
                run.after_fit()
            summary = run.finish()
        return Outcome(summary, *ranks.all_reduce_max(signals.received))


def _require_same_data(config: Config, folder: RunFolder) -> None:
    """For a finished run. No setting tells the caller's datasets apart, as in a loop over folds."""
    now = data_fingerprint(source_of(config, recorded=recorded_data(folder)))
    if differences := fingerprint_differences((folder.record() or {}).get("data", {}), now):
        raise mismatch_error(folder, "other data", differences)


@contextmanager
def _join_and_lock(
    job: TrainJob, launcher_lock: RunLock | None, restart_dir: Path | None
) -> Iterator[tuple[Ranks, RunLock]]:
    config = job.config
    with (
        locate_setting_errors(config),
        join_ranks(config.run) as ranks,
        _quiet_unless(ranks.is_main),
        ExitStack() as held,
        # Again, so that the lock's clean-up sees the error as the user will.
        locate_setting_errors(config),
        explain_lost_ranks(config.run),
    ):
        yield (
            ranks,
            launcher_lock or held.enter_context(lock_run_folder_on_all_ranks(job, ranks, restart_dir)),
        )


@contextmanager
def _quiet_unless(is_main: bool) -> Iterator[None]:
    """So that a warning is given once, and not by every rank."""
    log.disabled = not is_main
    try:
        yield
    finally:
        log.disabled = False


class _RankRun:
    """The work before and after `Trainer.fit`, in the order that `run_rank` calls it."""

    def __init__(
        self,
        job: TrainJob,
        config: Config,
        folder: RunFolder,
        ranks: Ranks,
        signals: StopSignals,
        started: float,
    ) -> None:
        """`config` is the job's, with each "auto" resolved."""
        self._job, self._config, self._folder, self._ranks = job, config, folder, ranks
        # A run that has begun goes on with the settings that it has, even those that have no effect.
        self._is_new = ranks.from_main(lambda: not folder.has_results)
        # Whether the model is the caller's own object.
        self._is_given = self._job.objects.is_instance("model.name")
        self._source, data = self._open_data()
        ranks.from_main(lambda: self._create_recorders(data))
        self._saved = self._find_checkpoint()
        details: Details = {}
        reports = self._create_reports(details) if ranks.is_main else []
        self.trainer = build_trainer(config, self._source, folder.path, ranks, reports, signals, self._saved)
        self.trainer.evaluator.details = details
        self.trainer.preview.keeps_batch = ranks.is_main and self.trainer.task_members.visualize is not None
        if any(ranks.gather(bool(self._source.record and self._source.record.is_unchecked))):
            self.trainer.before_first_save = lambda: self._split_recorder.wait()
        self._check_trainer()
        self._begin_summary(started)

    def _open_data(self) -> tuple[DataSplits, dict[str, Any]]:
        """Return the data, and what run.json records of it."""
        config, ranks = self._config, self._ranks
        if self._is_new:
            reject_unused_settings(config)
        recorded = NEW_RUN if self._is_new else ranks.from_main(lambda: recorded_data(self._folder))
        recorded = recorded._replace(must_be_unchanged=not self._job.allow_changes)
        with ranks.first_alone():
            source = source_of(config, recorded=recorded)
        if self._is_new:
            reject_unused_augmentation(config, source.facts.get("augment", {}))
        return source, check_same_data(source, ranks) | {"rules": recorded.rules}

    def _create_recorders(self, data: dict[str, Any]) -> None:
        """Only the main rank has these. The first refuses to resume with other settings or data."""
        self._run_recorder = RunRecorder(self._job, self._folder, self._source, data)
        self._split_recorder = SplitRecorder(self._source.record)

    def _find_checkpoint(self) -> LoadedCheckpoint | None:
        saved = load_resume_checkpoint(self._config, self._folder, self._ranks)
        if saved and self._job.allow_changes:
            saved.allows_changes = True
            saved.state["progress"]["stream_checksum"] = None
        return saved

    def _create_reports(self, details: Details) -> list[Any]:
        saved = self._saved
        logged_step = saved.progress().logged_step if saved else 0
        unit = "images" if self._source.facts.get("preprocessing", {}).get("kind") == "image" else "samples"
        return [
            self._run_recorder,
            self._split_recorder,
            MetricsFile(logged_step),
            TensorBoardReport(logged_step),
            ScoresFile(),
            ConsoleReport(unit, details, saved.name if saved else None),
        ]

    def _check_trainer(self) -> None:
        """The checks that need the model and the task."""
        trainer, run = self.trainer, self.trainer.run
        if self._is_new:
            task_has_own = trainer.task_members.optimizers is not None
            reject_unused_optimizer(self._config, task_has_own, bool(norm_biases(run.model)))
        run.summary["micro_batches"], changes = count_micro_batches(trainer, self._source, self._saved)
        if changes and not self._job.allow_changes:
            raise mismatch_error(
                self._folder, "another split of its batches, which decides its result", changes
            )
        self._ranks.from_main(lambda: self._run_recorder.note_changes(changes))
        if self._ranks.is_main:
            self._run_recorder.note_monitor(trainer.state.monitor)
        for name, leaked in self._source.leaked.items():
            warn_of_duplicates(name, *leaked)

    def _begin_summary(self, started: float) -> None:
        trainer, run = self.trainer, self.trainer.run
        trainer.progress.seconds += time.perf_counter() - started
        trainer.timer.started = started
        parameters = sum(p.numel() for p in run.model.parameters() if not is_lazy(p))
        run.summary.update(parameters=parameters, data=self._source.facts, platform=_platform(trainer))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """If the block raises, write what results there are. Close the loaders in any case."""
        trainer = self.trainer
        try:
            yield
        except BaseException as error:
            # The first error is the one to report. The other ranks may never answer, so none is asked.
            with suppress(Exception):
                self._find_bottlenecks([trainer.timer.close()])
            with suppress(Exception):
                trainer.checkpoints.wait()
            with suppress(Exception):
                _offer_replay(trainer, error)
            with suppress(Exception):
                self._write_results(error)
            if self._is_given and trainer.progress.step and not trainer.checkpoints.files():
                error.add_note("Your model is partly trained, and no checkpoint was saved. Build it again.")
            raise
        finally:
            workers = trainer.loaders["train"].stats.workers
            for loader in trainer.loaders.values():
                loader.close()
        trainer.run.summary["platform"]["workers"] = workers

    @contextmanager
    def training_settings(self) -> Iterator[None]:
        config, can_accumulate = self._config, not self.trainer.task_members.step
        assert config.training.precision != "auto"
        hint = out_of_memory_hint(
            config, self._ranks.size, can_accumulate, has_batch_statistics(self.trainer)
        )
        with explain_gpu_errors(config, hint), debug_mode(config), tf32_flags(config.training.precision):
            yield

    def start(self) -> None:
        """Send the `start` event, and restore the checkpoint if there is one."""
        trainer, saved, self._saved = self.trainer, self._saved, None
        with explain_gpu_errors(self._config, BEFORE_TRAINING):
            trainer.signals.defer()
            if saved:
                # Callbacks set up as they did at first, and the checkpoint then overrides what they did. The
                # reports come last: a checkpoint that doesn't fit must leave the folder as it was.
                CallbackList(trainer.state.callbacks).send(trainer.event("start"))
                lenient = self._job.allow_changes or bool(saved.changed)
                with self._keeping_given_model():
                    trainer.state.load_state_dict(saved.state, saved.changed, lenient)
                saved.state.clear()
                CallbackList(trainer.reports).send(trainer.event("start"))
            else:
                trainer.emit("start")
            trainer.state.check_can_be_saved()
            if saved and saved.name != LAST:
                trainer.save()

    @contextmanager
    def _keeping_given_model(self) -> Iterator[None]:
        """A checkpoint that does not fit must not change the caller's model, which may train anew."""
        model, may_pass_over = self.trainer.run.model, self._job.resume == "auto" and not self._config.run.dir
        before = as_plain(model.state_dict(), "model") if may_pass_over and self._is_given else None
        try:
            yield
        except ResumeError:
            if before:
                load_model(model, before)
            raise

    def watchdog(self) -> AbstractContextManager[None]:
        trainer, who = self.trainer, f"Rank {self._ranks.rank}" if self._ranks.size > 1 else "The run"
        seconds = 60 * self._config.run.timeout_minutes
        return watchdog(trainer.signals, lambda: trainer.progress.step, seconds, who)

    def after_fit(self) -> None:
        """Add the last scores and the verdict on speed to the summary."""
        trainer = self.trainer
        if not trainer.signal:
            with trainer.timer.measure("evaluation"):
                self._score_val_again()
                self._score_without_duplicates()
            self._ranks.from_main(lambda: self._split_recorder.wait())
        self._find_bottlenecks(self._ranks.gather(trainer.timer.close()))

    def _score_val_again(self) -> None:
        """For the report, if the final weights were last scored before a resume or epochs ago."""
        trainer, state, members = self.trainer, self.trainer.state, self.trainer.task_members
        went_back = state.final_checkpoint == "best" and not state.is_at_best
        is_stale = went_back or "val" not in trainer.evaluator.details | trainer.evaluator.kept
        if not (is_stale and "val" in trainer.loaders and (members.detailed or members.visualize)):
            return
        model = state.model_to_evaluate()
        task_state, buffers = plain_state_dict(trainer.run.task, "The task"), BufferBackup(model)
        buffers.save()
        if not trainer.evaluator.score(model, "val", trainer.loaders["val"], trainer.is_signalled):
            (trainer.signal,) = self._ranks.all_reduce_max(trainer.signals.received)
        buffers.restore()
        load_task(trainer.run.task, task_state, self._ranks.device)

    def _score_without_duplicates(self) -> None:
        trainer, run, model = self.trainer, self.trainer.run, self.trainer.state.final_model
        for name, (is_copy, _) in () if trainer.signal else self._source.leaked.items():
            run.summary.setdefault("copies", {})[name] = score_without_duplicates(
                trainer.evaluator,
                model,
                run.config,
                trainer.loaders[name].transform,
                name,
                self._source.splits[name],
                is_copy,
            )

    def _find_bottlenecks(self, timings: list[Timings]) -> None:
        run, dataset = self.trainer.run, self._source.splits["train"]
        try:
            run.summary |= find_bottlenecks(timings, run, self.trainer.progress, dataset)
        except Exception as error:
            log.warning("The run has no verdict. %s", error_line(error))

    def finish(self) -> dict[str, Any]:
        """Write the results, and return the main rank's summary."""
        summary, state = self._write_results(), self.trainer.state
        if self._is_given and state.average and not (state.is_sharded or self.trainer.signal):
            load_model(state.run.model, state.final_model.state_dict())
        # Every rank waits, even for an upload in on_end: a launcher ends them all when one of them exits.
        return self._ranks.from_main(lambda: summary)

    def _write_results(self, error: BaseException | None = None) -> dict[str, Any]:
        trainer, run = self.trainer, self.trainer.run
        trainer.update_elapsed_time()
        run.summary = _results(trainer, error) | run.summary
        try:
            # Only the main rank counts the starts, and only once it has recorded this one.
            if "starts" not in run.summary:
                return {}
            if run.summary["status"] == "finished":
                write_scores(run.dir, trainer.evaluator.details)
            summary = write_summary(run.dir, run.summary)
            report_on_run(trainer, self._source)
            return summary
        finally:
            trainer.emit("end", trainer.progress.metrics)


def _results(trainer: Trainer, error: BaseException | None) -> dict[str, Any]:
    state, progress, monitor = trainer.state, trainer.progress, trainer.state.monitor
    failed = error is not None and not isinstance(error, KeyboardInterrupt)
    intervals = trainer.evaluator.details.get("test", {}).get("intervals", {})
    return {
        "status": "failed" if failed else "interrupted" if error or trainer.signal else "finished",
        "steps": progress.step,
        "epochs": progress.epoch,
        "skipped_steps": progress.skipped_steps,
        "weights_sha256": None if error else weights_sha256(state.final_model.state_dict()),
        "metrics": progress.metrics,
        "intervals": {f"test/{name}": ends for name, ends in intervals.items()},
        "monitor": {"name": monitor.name, "best": monitor.best, "step": monitor.best_step},
        "best_epoch": monitor.best_epoch,
        "final_checkpoint": state.final_checkpoint,
        "averaged": bool(state.average and state.average.updates),
        "stopped_early": trainer.run.stop_reason,
        "error": error_line(error) if error and failed else None,
        "seconds": round(progress.seconds, 3),
        "run_dir": trainer.run.dir.as_posix(),
    }


def _platform(trainer: Trainer) -> dict[str, Any]:
    config, device = trainer.run.config, trainer.run.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": config.training.precision,
        "processes": trainer.ranks.size,
        "strategy": config.run.strategy,
        "threads": config.run.threads,
        "workers": trainer.loaders["train"].num_workers,
        "os": os_name(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "crosstrain": __version__,
    }


# After a failure: the command that replays the batch


def _offer_replay(trainer: Trainer, error: BaseException) -> None:
    """Add the `crosstrain replay` command as a note to the error. Other ranks may not have failed."""
    # None for a failure that no batch has caused, such as a callback's or a full disk's.
    split = "train" if trainer.unfinished_step == trainer.progress.step else failed_split(error)
    if split is None or isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
        return
    is_training = split == "train"
    if trainer.checks.finding:
        error.add_note(trainer.checks.finding)
    # A wrong setting frees the folder of a run that has no results, and its message has the fix.
    if isinstance(error, SettingError) and not RunFolder(trainer.run.dir).has_results:
        return
    folder = trainer.run.dir.as_posix()
    words = ["./" * folder.startswith("-") + folder, "--step", str(trainer.progress.step + is_training)]
    words += [] if is_training else ["--split", split]
    command = shell_command("replay", *words, on_gpu=trainer.run.device.type == "cuda")
    what = "just that batch" if is_training else f"the {split} set up to that batch"
    error.add_note(f"{REPLAY} {what}, in one process and with checks:\n  {command}")
