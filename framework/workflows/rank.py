"""One process's part in a run: resolve `auto`, assemble, take up a checkpoint, fit, and write the summary."""

import logging
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from framework import __version__
from framework.config.idle import refuse_idle_augmentation, refuse_idle_optimizer, refuse_idle_settings
from framework.config.load import placing_faults
from framework.data.settled import NEW
from framework.data.sources import Source
from framework.engine.buffers import Buffers
from framework.engine.built_in_tasks import BuiltInTask
from framework.engine.checkpoints import LAST
from framework.engine.debugging import debugging
from framework.engine.devices import torch_settings
from framework.engine.events import Listeners
from framework.engine.gpu_errors import BEFORE_TRAINING, explaining_gpu_errors, in_training
from framework.engine.loop import Loop
from framework.engine.meter import Reading
from framework.engine.optimizers import norm_biases
from framework.engine.plain import weights_sha256
from framework.engine.precision import tf32_flags
from framework.engine.ranks import Ranks, explaining_lost_ranks, join_ranks
from framework.engine.state import check_components, restore
from framework.host.processes import StopSignals
from framework.host.system import os_name
from framework.host.watchdog import watching
from framework.report.console import ConsoleReport, say_finished
from framework.report.json_files import MetricsFile, write_summary
from framework.report.scores import Details, ScoresFile, write_scores
from framework.report.tensorboard import TensorBoardReport
from framework.report.verdict import verdict
from framework.workflows.assemble import assemble
from framework.workflows.claim import Claim, Job, refusal
from framework.workflows.exhibits import leave_report
from framework.workflows.loaders import source_of
from framework.workflows.micro_batches import has_batch_statistics, micro_batches_of
from framework.workflows.own_split import SplitRecorder, settled_by, tell_of_copies, without_copies
from framework.workflows.peers import claimed_together, same_data
from framework.workflows.replay import offer_replay
from framework.workflows.resume import Recorder, Saved, newest_checkpoint, resolved
from framework.workflows.run_folder import RunFolder, error_line


class Outcome(NamedTuple):
    summary: dict[str, Any]
    # One that came too late to stop the run counts too: the caller must not start another.
    signal: int


def run_rank(job: Job, signals: StopSignals, claim: Claim | None = None, memo: Path | None = None) -> Outcome:
    """`claim` comes from our own launcher, which answers for the folder. Otherwise the main rank does."""
    config = job.config
    with placing_faults(config), join_ranks(config.run) as ranks, _quiet_unless(ranks.is_main):
        with ExitStack() as held, placing_faults(config), explaining_lost_ranks(config.run):
            claim = claim or held.enter_context(claimed_together(job, ranks, memo))
            if not claim.finished:
                return _train(job, claim.folder, ranks, signals)
        if ranks.is_main:
            say_finished(claim.finished)
        return Outcome(claim.finished, 0)


def _train(job: Job, folder: RunFolder, ranks: Ranks, signals: StopSignals) -> Outcome:
    started = time.perf_counter()
    config = resolved(job.config, folder, ranks)
    assert config.run.threads != "auto"
    assert config.training.precision != "auto"
    with (
        torch_settings(config.run.threads, config.run.deterministic, ":" not in config.data.source),
        explaining_gpu_errors(config, BEFORE_TRAINING),
    ):
        # A run that has begun goes on with the settings that it has.
        if is_new := ranks.from_main(lambda: not folder.has_results):
            refuse_idle_settings(config)
        settled = NEW if is_new else ranks.from_main(lambda: settled_by(folder))
        with ranks.first_alone():
            source = source_of(config, settled=settled)
        if is_new:
            refuse_idle_augmentation(config, source.facts.get("augment", {}))
        data = same_data(source, ranks) | {"rules": settled.rules}
        reports: list[Any] = []
        ranks.from_main(
            lambda: reports.extend([Recorder(job, folder, source, data), SplitRecorder(source.record)])
        )
        saved = newest_checkpoint(config, folder, ranks)
        if saved and job.allow_changes:
            saved.allows_changes = True
            saved.state["progress"]["stream_checksum"] = None
        details: Details = {}
        reports += _reports(source, saved, details) if ranks.is_main else []
        loop = assemble(config, source, folder.path, ranks, reports, signals, saved)
        if is_new:
            task_has_own = callable(getattr(loop.run.task, "optimizers", None))
            refuse_idle_optimizer(config, task_has_own, bool(norm_biases(loop.run.model)))
        loop.run.summary["micro_batches"], changes = micro_batches_of(loop, source, saved)
        if changes and not job.allow_changes:
            raise refusal(folder, "another split of its batches, which decides its result", changes)
        ranks.from_main(lambda: reports[0].note_changes(changes))
        for name, shared in source.shared.items():
            tell_of_copies(name, *shared)
        loop.evaluator.details = details
        loop.progress.seconds += time.perf_counter() - started
        loop.meter.started = started
        parameters = sum(p.numel() for p in loop.run.model.parameters() if not is_lazy(p))
        loop.run.summary.update(parameters=parameters, data=source.facts, platform=_platform(loop))
        try:
            can_accumulate = not hasattr(loop.run.task, "step")
            out_of_memory = in_training(config, ranks.size, can_accumulate, has_batch_statistics(loop))
            who = f"Rank {ranks.rank}" if ranks.size > 1 else "The run"
            with (
                explaining_gpu_errors(config, out_of_memory),
                debugging(config),
                tf32_flags(config.training.precision),
            ):
                with explaining_gpu_errors(config, BEFORE_TRAINING):
                    _start(loop, saved, job.allow_changes)
                del saved
                with watching(signals, lambda: loop.progress.step, 60 * config.run.timeout_minutes, who):
                    loop.fit()
                if not loop.signal:
                    with loop.meter.aside("evaluation"):
                        _score_val_again(loop)
                        _score_without_copies(loop, source)
                    ranks.from_main(lambda: reports[1].wait())
                _judge(loop, source, ranks.gather(loop.meter.close()))
        except BaseException as error:
            # The first error is the one to report. The other ranks may never answer.
            with suppress(Exception):
                _judge(loop, source, [loop.meter.close()])
            with suppress(Exception):
                loop.checkpoints.wait()
            with suppress(Exception):
                offer_replay(loop, error)
            with suppress(Exception):
                _conclude(loop, source, error)
            raise
        finally:
            workers = loop.loaders["train"].stats.workers
            for loader in loop.loaders.values():
                loader.close()
        loop.run.summary["platform"]["workers"] = workers
        # Every rank waits, even for an upload in on_end: a launcher ends them all when one of them exits.
        own = _conclude(loop, source)
        summary = ranks.from_main(lambda: own)
    return Outcome(summary, *ranks.highest(signals.received))


def _reports(source: Source, saved: Saved | None, details: Details) -> list[Any]:
    logged_step = saved.progress().logged_step if saved else 0
    unit = "images" if source.facts.get("preprocessing", {}).get("kind") == "image" else "samples"
    return [
        MetricsFile(logged_step),
        TensorBoardReport(logged_step),
        ScoresFile(),
        ConsoleReport(unit, details, saved.name if saved else None),
    ]


def _start(loop: Loop, saved: Saved | None, allow_changes: bool) -> None:
    loop.signals.defer()
    if saved:
        # Callbacks set up as they did at first, and the checkpoint then overrides what they did. The reports
        # come last: a checkpoint that doesn't fit must leave the folder as it was.
        Listeners(loop.callbacks).send(loop.event("start"))
        restore(loop, saved.state, saved.changed, lenient=allow_changes or bool(saved.changed))
        saved.state.clear()
        Listeners(loop.reports).send(loop.event("start"))
    else:
        loop.emit("start")
    check_components(loop)
    if saved and saved.name != LAST:
        loop.save()


def _score_val_again(loop: Loop) -> None:
    """For each class's figures, if the final weights were last scored before a resume, or epochs ago."""
    went_back = loop.final_checkpoint == "best" and not loop.is_at_best
    is_stale = went_back or "val" not in loop.evaluator.details
    if not (is_stale and "val" in loop.loaders and isinstance(loop.run.task, BuiltInTask)):
        return
    if loop.average:
        loop.average.follow_settings()
    buffers = Buffers(loop.final_model)
    buffers.remember()
    if not loop.evaluator.score(loop.final_model, "val", loop.loaders["val"], lambda: loop.signals.received):
        (loop.signal,) = loop.ranks.highest(loop.signals.received)
    buffers.undo()


def _score_without_copies(loop: Loop, source: Source) -> None:
    run = loop.run
    for name, (is_copy, _) in () if loop.signal else source.shared.items():
        how = loop.evaluator, loop.final_model, run.config, run.device, name, source.splits[name], is_copy
        run.summary.setdefault("copies", {})[name] = without_copies(*how)


def _judge(loop: Loop, source: Source, readings: list[Reading]) -> None:
    try:
        loop.run.summary |= verdict(readings, loop.run, loop.progress, source.splits["train"])
    except Exception as error:
        logging.getLogger("crosstrain").warning("The run has no verdict. %s", error_line(error))


def _conclude(loop: Loop, source: Source, error: BaseException | None = None) -> dict[str, Any]:
    run, monitor, progress = loop.run, loop.monitor, loop.progress
    failed = error is not None and not isinstance(error, KeyboardInterrupt)
    loop.count_time()
    run.summary = {
        "status": "failed" if failed else "interrupted" if error or loop.signal else "finished",
        "steps": progress.step,
        "epochs": progress.epoch,
        "skipped_steps": progress.skipped_steps,
        "weights_sha256": None if error else weights_sha256(loop.final_model.state_dict()),
        "metrics": progress.metrics,
        "monitor": {"name": monitor.name, "best": monitor.best, "step": monitor.best_step},
        "final_checkpoint": loop.final_checkpoint,
        "stopped_early": run.stop_reason,
        "error": error_line(error) if error and failed else None,
        "seconds": round(progress.seconds, 3),
        "run_dir": run.dir.as_posix(),
        **run.summary,
    }
    try:
        # Only the main rank counts the starts, and only once it has recorded this one.
        if "starts" not in run.summary:
            return {}
        if run.summary["status"] == "finished":
            write_scores(run.dir, loop.evaluator.details)
        summary = write_summary(run.dir, run.summary)
        leave_report(loop, source)
        return summary
    finally:
        loop.emit("end", progress.metrics)


def _platform(loop: Loop) -> dict[str, Any]:
    config, device = loop.run.config, loop.run.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": config.training.precision,
        "processes": loop.ranks.size,
        "strategy": config.run.strategy,
        "threads": config.run.threads,
        "workers": loop.loaders["train"].num_workers,
        "os": os_name(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "crosstrain": __version__,
    }


@contextmanager
def _quiet_unless(is_main: bool) -> Iterator[None]:
    """A notice is given once, not by every rank."""
    log = logging.getLogger("crosstrain")
    log.disabled = not is_main
    try:
        yield
    finally:
        log.disabled = False
