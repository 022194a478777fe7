"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from framework.data.shards import Part
from framework.engine.averaging import WeightAverage
from framework.engine.blame import IN_DATA, NAN_HINT, culprits, described, spoilt_rows, without_rows
from framework.engine.buffers import Buffers, NonPersistent
from framework.engine.checkpoints import Checkpoints
from framework.engine.evaluation import Evaluator
from framework.engine.events import Event, Listeners, Run
from framework.engine.faults import MEND_CURE, NOT_FINITE_CURE
from framework.engine.feed import Feed, Held, namer
from framework.engine.glimpse import Glimpse
from framework.engine.meter import Meter
from framework.engine.monitor import Monitor
from framework.engine.plain import as_plain
from framework.engine.precision import Amp
from framework.engine.progress import Progress
from framework.engine.ranks import Ranks
from framework.engine.skips import Skips
from framework.engine.state import capture, load_model, load_task, state_of
from framework.engine.stepper import Stepper
from framework.engine.switches import Switches
from framework.engine.tally import Tally
from framework.host.errors import InputError, Interrupted, RunError, SettingError
from framework.host.processes import StopSignals
from framework.loader.loader import PlatformAgnosticDataLoader

log = logging.getLogger("crosstrain")

MOST_CULPRITS_KEPT = 1000


@dataclass
class Loop:
    run: Run
    ranks: Ranks
    loaders: Mapping[str, PlatformAgnosticDataLoader[Part]]
    stepper: Stepper
    evaluator: Evaluator
    monitor: Monitor
    amp: Amp
    average: WeightAverage | None
    callbacks: Sequence[Any]
    reports: Sequence[Any]
    signals: StopSignals
    progress: Progress

    # Means of the steps that are not yet logged, and of this epoch's others.
    recent: Tally = field(default_factory=Tally)
    whole: Tally = field(default_factory=Tally)
    # The weights and metrics that early stopping will restore.
    best: dict[str, Any] | None = None
    # The signal that stopped the run, once all ranks know of it.
    signal: int = 0
    final_checkpoint: str = "last"
    _stopping: bool = False
    _save_is_due: bool = False

    def __post_init__(self) -> None:
        self.checkpoints = Checkpoints(self.run.dir, self.run.config.run.keep_checkpoints)
        self.switches = Switches(self.run.model)
        # These settings keep layers in eval mode for the whole run.
        is_fixed = self.run.config.model.freeze_backbone or self.run.config.model.freeze_batch_norm
        self._may_unfreeze = bool(self.callbacks) and not is_fixed
        self.non_persistent = NonPersistent(self.run.model)
        self.glimpse = Glimpse()
        self._feed = Feed(self.loaders["train"], self.ranks, self.signals)
        self.meter = Meter(self.run, self.ranks, self.loaders, self._feed)
        self._skips = Skips(self.run, self.progress, self.ranks)
        self._listeners = Listeners([*self.reports, *self.callbacks])
        self._has_onlookers = Listeners(self.callbacks).take("step")
        # The size and shards of the step that has begun, until it is known whether that was skipped.
        self._unsettled: tuple[int, Held] | None = None
        self._saved = self.progress.step, self.progress.scored_step
        # With accumulation, loading may fail in the middle of a step, which is then taken back.
        self._takes_back = self.ranks.size == 1 and self.run.config.training.accumulation_steps > 1
        self._take_back: Callable[[], None] | None = None
        self._saved_at = self._timed_at = time.monotonic()

    def fit(self) -> None:
        progress = self.progress
        # A callback will flip the same again as a resumed run starts, though it may since have undone it.
        self.switches.note_flips()
        self._agree()
        while not self.signal:
            if progress.step > progress.scored_step and (progress.epoch_done or self._is_over()):
                self._end_epoch()
            elif self._is_over():
                break
            else:
                self._train_epoch()
        self._save_if_unsaved()
        with self.meter.aside("checkpoints"):
            self.checkpoints.wait()
        if not self.signal:
            self._finish()
        if self.ranks.is_main:
            self.checkpoints.take_usual_names()

    def _train_epoch(self) -> None:
        try:
            self._take_steps()
        except (Exception, Interrupted):
            # Ranks can't save without each other, and the others are in the middle of a step.
            if self.ranks.size > 1 or not (self._feed.has_failed or self._feed.has_given_up):
                raise
            if self._take_back:
                self._take_back()
            if self._feed.has_given_up:
                self._agree()
                return
            # The first error is the one to report.
            with suppress(Exception):
                self._settle()
                self._save_if_unsaved()
            raise

    def _take_steps(self) -> None:
        progress, settings = self.progress, self.run.config.run
        if progress.epoch_done:
            progress.begin_epoch()
            self.whole = Tally()
        for samples, micro_batches in self._feed.batches(progress.epoch, progress.position):
            # Only now, so that a GPU has had work while this batch was fetched.
            self._settle()
            # Here, not after the step, so that an epoch's last step has one line: the one with its scores.
            if progress.step > progress.logged_step and progress.step % settings.log_every_steps == 0:
                self._log({})
            self.meter.begin_step()
            if self._may_unfreeze:
                self.switches.wake_unfrozen()
            skips_nan = progress.culprits and self.run.config.data.on_error == "skip"
            parts = self._without_nan(micro_batches) if skips_nan else micro_batches
            self._take_back = self.stepper.bookmark() if self._takes_back else None
            self.stepper.begin(progress.step, self.glimpse.watch(self._skips.watch(parts)))
            progress.take_step(samples)
            self._unsettled, self._take_back = (samples, self._feed.held()), None
            if checksum := self._feed.kept[-1].share.checksum:
                progress.stream_checksum = checksum.exact, checksum.rough
            self.meter.end_step(samples)
            if self._has_onlookers:
                self._settle()
            self.emit("step")
            self._agree()
            every = settings.checkpoint_every_steps
            if self._save_is_due or (every and progress.step % every == 0):
                self._settle()
                self.save()
            if self.signal or self._is_over():
                self._settle()
                return
        self._settle()
        if self._feed.has_given_up:
            self._agree()
            return
        if not progress.position:
            cure = "A stream must start again each time that it is iterated."
            raise SettingError("data.source", f"gave no training samples in epoch {progress.epoch}. {cure}")
        progress.epoch_done = True
        progress.stream_remembers |= self._feed.has_changed_stream

    def _settle(self) -> None:
        if self._unsettled is None:
            return
        progress, began = self.progress, time.perf_counter()
        (samples, held), self._unsettled = self._unsettled, None
        if self.stepper.finish(self.recent):
            if self.average:
                self.average.update(progress.step)
            if progress.step == 1 + progress.skipped_steps + progress.empty_steps:
                progress.first_loss = self.recent.means(self.ranks, "train").get("train/loss")
        elif self.stepper.was_empty:
            progress.empty_steps += 1
        else:
            progress.take_back_step(samples)
            self._count_skipped(samples, held)
            progress.take_step(samples)
        self.meter.prolong_step(time.perf_counter() - began)

    def _without_nan(self, parts: Iterator[Part]) -> Iterator[Part]:
        """Once a step has shown that the model can't take NaN, such samples are left out beforehand."""
        is_known, names = IN_DATA in self.progress.culprits.values(), namer(self.loaders["train"])
        for shard, part in enumerate(parts):
            share = part.share
            found = (
                spoilt_rows(part.batch, share.samples * share.repeats) if is_known and share.samples else []
            )
            rows = [row for row in found if row < share.samples]
            yield (
                without_rows(part, rows, names(self.progress.position, shard, part), "train")
                if rows
                else part
            )

    def _count_skipped(self, samples: int, held: Held) -> None:
        progress, budget = self.progress, self.run.config.run.max_skipped_steps
        self.stepper.guard.check_weights(progress.step)
        problem = f"The loss or its gradient is not finite in step {progress.step + 1}"
        found = culprits(held.named_shards(progress.position, samples), self.run, self.amp, self.ranks)
        if len(progress.culprits) < MOST_CULPRITS_KEPT:
            progress.culprits |= found
        blame = f"{described(found, self.run)} " if found else ""
        if IN_DATA in found.values() and self.run.config.data.on_error != "skip":
            # The data has to change, so no resume could repeat an unbroken run.
            progress.stream_checksum = None
            self._save_if_unsaved()
            raise InputError(f"{problem}. {blame}{NAN_HINT}")
        if progress.skipped_steps >= budget:
            named = self._feed.name_samples(progress.position, samples, most=4096)
            spent = f"Steps like it have used up run.max_skipped_steps={budget}"
            cure = MEND_CURE if found else NOT_FINITE_CURE
            raise RunError(f"{problem}, on {named}.\n{blame}{spent}. {cure}")
        progress.skipped_steps += 1
        named = self._feed.name_samples(progress.position, samples, most=8)
        skipped = f"The step is skipped ({progress.skipped_steps} of {budget})"
        log.warning("%s, on %s. %s%s.", problem, named, blame, skipped)

    def _end_epoch(self) -> None:
        """If validation or a callback fails, the epoch's training is saved as it was before them."""
        with self.meter.aside("checkpoints"):
            trained = None if self._saved[0] == self.progress.step else self._capture()
        try:
            self._validate()
        except Exception:
            if trained and self._saved[0] != self.progress.step:
                with suppress(Exception):
                    self._write(trained, is_best=False)
            raise
        del trained
        if self.progress.scored_step == self.progress.step:
            self.save()

    def _validate(self) -> None:
        progress = self.progress
        scores = self._score("val")
        if self.signal:
            return
        self._log(scores)
        trained = self.whole.means(self.ranks, "train")
        progress.metrics, progress.scored_step = {"train/loss": math.nan, **trained, **scores}, progress.step
        progress.highest_loss = max(progress.highest_loss, progress.metrics["train/loss"])
        self.stepper.guard.check_weights(progress.step)
        try:
            is_best = bool(trained) and self.monitor.observe(progress.metrics, progress.step)
        except SettingError:
            # A misspelt metric must not cost the epoch.
            self.save()
            raise
        self.emit("epoch_end", progress.metrics)
        if is_best:
            # Dropped first, so that two copies are never held.
            self.best = None
            if self._restores_best:
                with self.stepper.modes.evaluating():
                    weights = as_plain(self.final_model.state_dict(), "model")
                self.best = {"model": weights, "metrics": progress.metrics}
        if reason := self.monitor.reason_to_stop:
            self.run.stop(reason)
        self._agree()

    def _finish(self) -> None:
        progress = self.progress
        if progress.step and progress.skipped_steps == progress.step:
            raise RunError(f"The loss or its gradient was not finite in any step. {NOT_FINITE_CURE}")
        if progress.step and progress.skipped_steps + progress.empty_steps == progress.step:
            hint = "Check that the labels are not all -100, and the task's count."
            raise RunError(f"The loss counted nothing in any step, so the model was not trained. {hint}")
        self.take_final_weights()
        if self.best and self.final_checkpoint == "best" and self.ranks.is_main:
            self.checkpoints.replace_lost_best({"step": self.monitor.best_step, **self.best})
        if scores := self._score("test"):
            progress.metrics = {**progress.metrics, **scores}
            self.emit("log", scores)

    def take_final_weights(self) -> None:
        """Those that the test set is scored with."""
        self.stepper.modes.eval()
        if self.best and self._restores_best:
            load_model(self.final_model, self.best["model"])
            self.progress.metrics, self.final_checkpoint = self.best["metrics"], "best"

    def _score(self, split: str) -> dict[str, float]:
        if split not in self.loaders:
            return {}
        if self.average:
            self.average.follow_settings()
        model = self.final_model
        task, buffers = state_of(self.run.task, "The task"), Buffers(model)
        buffers.remember()
        loader = self.loaders[split]
        # Sharded ranks can't leave one by one.
        loaded = loader if self.stepper.sharding else self.signals.loading(loader)
        parts = self._skips.watch(self.stepper.checks.watch(loaded))
        with self.meter.aside("evaluation"), self.stepper.modes.evaluating():
            scores = self.evaluator.score(model, split, parts, lambda: self.signals.received, namer(loader))
        self._skips.add(self.evaluator.skipped)
        self._skips.settle()
        if not scores:
            # Scoring may change these, and the resumed run will score from the start.
            buffers.undo()
            load_task(self.run.task, task, self.ranks.device)
            self._agree()
        return scores

    def _log(self, scores: Mapping[str, float]) -> None:
        self._skips.settle()
        means = self.recent.means(self.ranks, "train")
        self.whole.add_state(self.recent.state_dict())
        self.recent, self.progress.logged_step = Tally(), self.progress.step
        self.emit("log", {**means, "train/lr": self.stepper.rates.latest, **scores})

    def _agree(self) -> None:
        """Ranks must stop and save at the same step, or the others would wait for ever."""
        self.checkpoints.raise_failure()
        minutes = self.run.config.run.checkpoint_every_minutes
        due = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        wishes = self.signals.received, self.run.stop_reason is not None, due
        self.signal, stopping, self._save_is_due = self.ranks.highest(*wishes)  # type: ignore[assignment]
        if stopping and not self._stopping:
            self.run.stop_reason = next(filter(None, self.ranks.gather(self.run.stop_reason)))
            self._stopping = True

    def _is_over(self) -> bool:
        progress, training = self.progress, self.run.config.training
        whole_epochs = progress.epoch - (not progress.epoch_done)
        has_steps = training.max_steps is None or progress.step < training.max_steps
        return self._stopping or not (
            has_steps and (training.epochs is None or whole_epochs < training.epochs)
        )

    @property
    def _restores_best(self) -> bool:
        stopping = self.run.config.training.early_stopping
        return stopping is not None and stopping.restore_best

    @property
    def is_at_best(self) -> bool:
        return self.monitor.best_step == self.progress.step

    @property
    def final_model(self) -> nn.Module:
        """The model that is scored and kept."""
        return self.average.model if self.average else self.run.model

    def event(self, name: str, metrics: Mapping[str, float] | None = None) -> Event:
        progress = self.progress
        return Event(name, self.run, progress.step, progress.epoch, progress.samples, dict(metrics or {}))

    def emit(self, name: str, metrics: Mapping[str, float] | None = None) -> None:
        self._listeners.send(self.event(name, metrics))

    def count_time(self) -> None:
        before, self._timed_at = self._timed_at, time.monotonic()
        self.progress.seconds += self._timed_at - before

    def _save_if_unsaved(self) -> None:
        if self._saved != (self.progress.step, self.progress.scored_step):
            self.save()

    def save(self) -> None:
        with self.meter.aside("checkpoints"):
            self._write(self._capture(), self.is_at_best)
        self._saved, self._saved_at = (self.progress.step, self.progress.scored_step), time.monotonic()

    def _capture(self) -> dict[str, Any]:
        self.stepper.guard.check_weights(self.progress.step)
        # Before the copy is made, so that there is never more than one.
        self.checkpoints.wait()
        self.count_time()
        self._skips.settle()
        return capture(self)

    def _write(self, state: dict[str, Any], is_best: bool) -> None:
        if self.ranks.is_main:
            # The logs of the steps that a checkpoint holds are never written again.
            for report in self.reports:
                getattr(report, "sync", bool)()
            self.checkpoints.save(state, is_best)
