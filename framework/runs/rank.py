"""One process's part in a run: build, resume, fit, and write the results."""

import bdb
import logging
import math
import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from PIL import Image
from torch.nn.parameter import is_lazy

from framework import __version__
from framework.config.load import (
    locate_setting_errors,
    reject_unused_augmentation,
    reject_unused_optimizer,
    reject_unused_settings,
)
from framework.data.batching import GlobalBatchSampler, name_in_source
from framework.data.dataset import class_names
from framework.data.source import DataSplits
from framework.data.splits import NEW_RUN
from framework.engine.callbacks import CallbackList
from framework.engine.checkpoint import LAST
from framework.engine.debug import BadBatchError, SamplePreview, debug_mode
from framework.engine.devices import BEFORE_TRAINING, explain_gpu_errors, out_of_memory_hint, torch_settings
from framework.engine.distributed import Ranks, explain_lost_ranks, join_ranks
from framework.engine.evaluator import Evaluator, Mistake
from framework.engine.model_state import BufferBackup, weights_sha256
from framework.engine.optim import norm_biases
from framework.engine.precision import tf32_flags
from framework.engine.prefetch import BatchPrefetcher
from framework.engine.timing import Timings
from framework.engine.trainer import Trainer, check_components, restore_state
from framework.host.errors import REPLAY, RunError, SettingError
from framework.host.files import local_path
from framework.host.processes import StopSignals, watchdog
from framework.host.resources import usable_cpus
from framework.host.system import os_name
from framework.host.terminal import shell_command
from framework.report.bottlenecks import find_bottlenecks
from framework.report.console import Captions, ConsoleReport, Details, ScoresFile, say_finished, write_scores
from framework.report.html import write_report
from framework.report.json_logs import MetricsFile, write_json, write_summary
from framework.report.run_files import EXHIBITS, REPORT, is_someone_elses
from framework.report.tensorboard import TensorBoardReport, as_uri, contact_sheet, pictures_of
from framework.runs.build import (
    SplitRecorder,
    build_trainer,
    cut_of,
    has_batch_statistics,
    micro_batches_of,
    recorded_data,
    score_without_duplicates,
    source_of,
    warn_of_duplicates,
)
from framework.runs.resume import LoadedCheckpoint, RunRecorder, newest_checkpoint, resolved
from framework.runs.run_dir import (
    RunFolder,
    RunLock,
    TrainJob,
    claimed_together,
    error_line,
    refusal,
    same_data,
)
from framework.tasks.builtin import BuiltInTask

log = logging.getLogger("crosstrain")
FORMAT = 1


def write_run_report(loop: Trainer, source: DataSplits) -> None:
    """On the main rank alone, after summary.json is written and before the `end` event."""
    exhibits, errors = _Exhibits(loop, source), []
    for step in exhibits.store, lambda: _write_page(loop.run.dir), exhibits.show_in_tensorboard:
        try:
            step()
        except Exception as error:
            errors.append(str(error) if isinstance(error, RunError) else error_line(error))
    if errors:
        log.warning("The run's report is missing or incomplete. %s", errors[0])


def _write_page(folder: Path) -> None:
    if is_someone_elses(page := folder / REPORT):
        cure = "`crosstrain report RUN --output FILE` writes another."
        raise RunError(f"{page}: is not a report of Crosstrain's, so it was left alone. {cure}")
    write_report([folder], page)


def _finite(number: float | None) -> float | None:
    """JSON has no NaN or infinity, and write_json does not look inside lists."""
    return number if number is not None and math.isfinite(number) else None


class _Exhibits:
    def __init__(self, loop: Trainer, source: DataSplits) -> None:
        self._loop, self._source, self._config = loop, source, loop.run.config
        known = source.facts.get("preprocessing", {})
        self._preprocessing = known if known.get("kind") == "image" else None
        # By TensorBoard's tag: pictures, and the lines below each.
        self._sheets: dict[str, tuple[list[Image.Image], list[list[str]]]] = {}

    def store(self) -> None:
        loop, summary = self._loop, self._loop.run.summary
        kind = self._source.facts.get("label_kind", self._config.task.name)
        captions = Captions(kind, list(map(str, class_names(self._source.splits["train"]))))
        # Those of a run that has not finished may be of other weights than its last.
        found = loop.evaluator.mistakes if summary["status"] == "finished" else {}
        mistakes = {split: self._mistakes(split, each, captions) for split, each in sorted(found.items())}
        exhibits = {"starts": summary["starts"], "batch": self._batch(captions), "mistakes": mistakes}
        machine = {"usable_cpus": usable_cpus(), "memory_bytes": psutil.virtual_memory().total}
        write_json(loop.run.dir / EXHIBITS, {"format": FORMAT, **exhibits, "machine": machine})

    def show_in_tensorboard(self) -> None:
        # A run with no results may yet give up its folder.
        if self._sheets and RunFolder(self._loop.run.dir).has_results:
            images = {tag: contact_sheet(*sheet) for tag, sheet in self._sheets.items()}
            for report in self._loop.reports:
                if isinstance(report, TensorBoardReport):
                    report.show(self._loop.progress.step, images)

    def _pictures(self, looks: list[SamplePreview]) -> list[Image.Image]:
        """Of all of them, or of none."""
        planes = [look.planes for look in looks if look.planes is not None]
        return pictures_of(planes, self._preprocessing) if len(planes) == len(looks) else []

    def _batch(self, captions: Captions) -> dict[str, Any] | None:
        glimpse = self._loop.glimpse
        if not glimpse.fields:
            return None
        pictures, labels = self._pictures(glimpse.looks), [""] * len(glimpse.looks)
        if glimpse.labels is not None and len(glimpse.labels) == len(pictures):
            labels = [captions.label(label) for label in glimpse.labels]
        if pictures:
            self._sheets["batch"] = pictures, [[*label.split(" + "), ""][:2] for label in labels]
        samples = [
            {"picture": as_uri(one), "label": text} for one, text in zip(pictures, labels, strict=True)
        ]
        fields = [field._asdict() for field in glimpse.fields]
        return {"fields": fields, "samples": samples, "is_stretched": not self._preprocessing}

    def _mistakes(self, split: str, found: list[Mistake], captions: Captions) -> list[dict[str, Any]]:
        task: BuiltInTask = self._loop.run.task
        captions = replace(captions, kind=self._config.task.name)
        pictures, listed = self._pictures([one.look for one in found]), []
        for number, mistake in enumerate(found):
            answer, confidence = task.answer(mistake.outputs)
            listed.append(
                {
                    "name": self._name(split, mistake),
                    "truth": captions.label(mistake.label),
                    "answer": captions.label(answer),
                    "confidence": _finite(confidence),
                    "loss": _finite(mistake.loss),
                    "input": mistake.look.text,
                    "picture": as_uri(pictures[number]) if pictures else None,
                }
            )
        if pictures:
            lines = [[f"is {one['truth']}", f"said {one['answer']}"] for one in listed]
            self._sheets[f"mistakes/{split}"] = pictures, lines
        return listed

    def _name(self, split: str, mistake: Mistake) -> str:
        """A split is scored in order, so a sample's place tells which it is."""
        place, dataset = mistake.place, self._source.splits[split]
        cut = replace(cut_of(self._config, split), rank=place.rank)
        part, start = cut.own(mistake.share.total)[place.shard][0], place.batch * cut.batch_size
        indices = range(start + part.start, start + part.stop)
        # A user's function may sort the samples, or drop some.
        if self._config.data.collate:
            return f"one of {split} samples {indices[0]} to {indices[-1]}"
        names = [name_in_source(dataset, index) for index in indices] if mistake.share.skipped else None
        skipped = {name.removeprefix(f"{split} sample ") for name, _ in mistake.share.skipped}
        kept = [name for name in names if name not in skipped] if names else None
        name = kept[place.row] if kept else name_in_source(dataset, indices[place.row])
        if name.isdecimal():
            return f"sample {name}"
        # A report gets shared, and the data's place may name its owner.
        root = local_path(self._config.training.platform_settings.here.data_root or self._config.data.root)
        for folder in root, root.parent, root.absolute(), root.absolute().parent:
            with suppress(ValueError):
                return Path(name).relative_to(folder).as_posix()
        return name


def offer_replay(loop: Trainer, error: BaseException) -> None:
    """Called on every rank that fails, which may be alone in that. The command becomes the error's note."""
    split = _failing_split(loop, error)
    if split is None or isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
        return
    is_training = split == "train"
    name_samples(loop, error, split, loop.progress.position if is_training else 0)
    # A wrong setting frees the folder of a run that has no results, and its message has the cure.
    if isinstance(error, SettingError) and not RunFolder(loop.run.dir).has_results:
        return
    folder = loop.run.dir.as_posix()
    words = ["./" * folder.startswith("-") + folder, "--step", str(loop.progress.step + is_training)]
    words += [] if is_training else ["--split", split]
    command = shell_command("replay", *words, on_gpu=loop.run.device.type == "cuda")
    what = "just that batch" if is_training else f"the {split} set up to that batch"
    error.add_note(f"{REPLAY} {what}, in one process and with checks:\n  {command}")


def _failing_split(loop: Trainer, error: BaseException) -> str | None:
    """None for a failure that no batch has caused, such as a callback's or a full disk's."""
    if loop.stepper.unfinished == loop.progress.step:
        return "train"
    # The loop keeps no note of what it is doing, which would cost every step of a healthy run.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        holder = frame.f_locals.get("self")
        if isinstance(holder, BatchPrefetcher):
            return "train"
        if isinstance(holder, Evaluator):
            return frame.f_locals.get("split")
    return None


def name_samples(loop: Trainer, error: BaseException, split: str, position: int) -> None:
    """The checks see only rows. `position` is where in the epoch they began to watch."""
    finding = loop.stepper.checks.finding
    if finding is None:
        return
    cut, plan = cut_of(loop.run.config, split), loop.loaders[split].sampler
    start = position + finding.batch * cut.batch_size + cut.own(finding.share.total)[finding.shard][0].start

    def name(row: int) -> str:
        return (
            plan.names(start + row, 1)[0]
            if isinstance(plan, GlobalBatchSampler)
            else f"{start + row} of the stream"
        )

    if isinstance(error, BadBatchError):
        error.args = (finding.naming(name),)
    else:
        error.add_note(finding.naming(name))


class Outcome(NamedTuple):
    summary: dict[str, Any]
    # One that came too late to stop the run counts too: the caller must not start another.
    signal: int


def run_rank(
    job: TrainJob, signals: StopSignals, claim: RunLock | None = None, memo: Path | None = None
) -> Outcome:
    """`claim` comes from our own launcher, which answers for the folder. Otherwise the main rank does."""
    config = job.config
    with locate_setting_errors(config), join_ranks(config.run) as ranks, _quiet_unless(ranks.is_main):
        with ExitStack() as held, locate_setting_errors(config), explain_lost_ranks(config.run):
            claim = claim or held.enter_context(claimed_together(job, ranks, memo))
            if not claim.finished:
                return _train(job, claim.folder, ranks, signals)
        if ranks.is_main:
            say_finished(claim.finished)
        return Outcome(claim.finished, 0)


def _train(job: TrainJob, folder: RunFolder, ranks: Ranks, signals: StopSignals) -> Outcome:
    started = time.perf_counter()
    config = resolved(job.config, folder, ranks)
    assert config.run.threads != "auto"
    assert config.training.precision != "auto"
    with (
        torch_settings(config.run.threads, config.run.deterministic, ":" not in config.data.source),
        explain_gpu_errors(config, BEFORE_TRAINING),
    ):
        # A run that has begun goes on with the settings that it has.
        if is_new := ranks.from_main(lambda: not folder.has_results):
            reject_unused_settings(config)
        settled = NEW_RUN if is_new else ranks.from_main(lambda: recorded_data(folder))
        with ranks.first_alone():
            source = source_of(config, settled=settled)
        if is_new:
            reject_unused_augmentation(config, source.facts.get("augment", {}))
        data = same_data(source, ranks) | {"rules": settled.rules}
        reports: list[Any] = []
        ranks.from_main(
            lambda: reports.extend([RunRecorder(job, folder, source, data), SplitRecorder(source.record)])
        )
        saved = newest_checkpoint(config, folder, ranks)
        if saved and job.allow_changes:
            saved.allows_changes = True
            saved.state["progress"]["stream_checksum"] = None
        details: Details = {}
        reports += _reports(source, saved, details) if ranks.is_main else []
        loop = build_trainer(config, source, folder.path, ranks, reports, signals, saved)
        if is_new:
            task_has_own = callable(getattr(loop.run.task, "optimizers", None))
            reject_unused_optimizer(config, task_has_own, bool(norm_biases(loop.run.model)))
        loop.run.summary["micro_batches"], changes = micro_batches_of(loop, source, saved)
        if changes and not job.allow_changes:
            raise refusal(folder, "another split of its batches, which decides its result", changes)
        ranks.from_main(lambda: reports[0].note_changes(changes))
        for name, shared in source.shared.items():
            warn_of_duplicates(name, *shared)
        loop.evaluator.details = details
        loop.progress.seconds += time.perf_counter() - started
        loop.meter.started = started
        parameters = sum(p.numel() for p in loop.run.model.parameters() if not is_lazy(p))
        loop.run.summary.update(parameters=parameters, data=source.facts, platform=_platform(loop))
        try:
            can_accumulate = not hasattr(loop.run.task, "step")
            out_of_memory = out_of_memory_hint(config, ranks.size, can_accumulate, has_batch_statistics(loop))
            who = f"Rank {ranks.rank}" if ranks.size > 1 else "The run"
            with (
                explain_gpu_errors(config, out_of_memory),
                debug_mode(config),
                tf32_flags(config.training.precision),
            ):
                with explain_gpu_errors(config, BEFORE_TRAINING):
                    _start(loop, saved, job.allow_changes)
                del saved
                with watchdog(signals, lambda: loop.progress.step, 60 * config.run.timeout_minutes, who):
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


def _reports(source: DataSplits, saved: LoadedCheckpoint | None, details: Details) -> list[Any]:
    logged_step = saved.progress().logged_step if saved else 0
    unit = "images" if source.facts.get("preprocessing", {}).get("kind") == "image" else "samples"
    return [
        MetricsFile(logged_step),
        TensorBoardReport(logged_step),
        ScoresFile(),
        ConsoleReport(unit, details, saved.name if saved else None),
    ]


def _start(loop: Trainer, saved: LoadedCheckpoint | None, allow_changes: bool) -> None:
    loop.signals.defer()
    if saved:
        # Callbacks set up as they did at first, and the checkpoint then overrides what they did. The reports
        # come last: a checkpoint that doesn't fit must leave the folder as it was.
        CallbackList(loop.callbacks).send(loop.event("start"))
        restore_state(loop, saved.state, saved.changed, lenient=allow_changes or bool(saved.changed))
        saved.state.clear()
        CallbackList(loop.reports).send(loop.event("start"))
    else:
        loop.emit("start")
    check_components(loop)
    if saved and saved.name != LAST:
        loop.save()


def _score_val_again(loop: Trainer) -> None:
    """For each class's figures, if the final weights were last scored before a resume, or epochs ago."""
    went_back = loop.final_checkpoint == "best" and not loop.is_at_best
    is_stale = went_back or "val" not in loop.evaluator.details
    if not (is_stale and "val" in loop.loaders and isinstance(loop.run.task, BuiltInTask)):
        return
    if loop.average:
        loop.average.follow_settings()
    buffers = BufferBackup(loop.final_model)
    buffers.remember()
    if not loop.evaluator.score(loop.final_model, "val", loop.loaders["val"], lambda: loop.signals.received):
        (loop.signal,) = loop.ranks.highest(loop.signals.received)
    buffers.undo()


def _score_without_copies(loop: Trainer, source: DataSplits) -> None:
    run = loop.run
    for name, (is_copy, _) in () if loop.signal else source.shared.items():
        how = loop.evaluator, loop.final_model, run.config, run.device, name, source.splits[name], is_copy
        run.summary.setdefault("copies", {})[name] = score_without_duplicates(*how)


def _judge(loop: Trainer, source: DataSplits, readings: list[Timings]) -> None:
    try:
        loop.run.summary |= find_bottlenecks(readings, loop.run, loop.progress, source.splits["train"])
    except Exception as error:
        logging.getLogger("crosstrain").warning("The run has no verdict. %s", error_line(error))


def _conclude(loop: Trainer, source: DataSplits, error: BaseException | None = None) -> dict[str, Any]:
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
        write_run_report(loop, source)
        return summary
    finally:
        loop.emit("end", progress.metrics)


def _platform(loop: Trainer) -> dict[str, Any]:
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
