"""The training loop: epochs, batches, forward, backward, update, validate, save.

A step has two halves. `start_step` queues all of its work on the device. `finish_step` asks whether that met
NaN or Inf, and is usually called after the next batch has been loaded, so that a GPU need not wait for it.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import Tensor

from framework.data.batching import MicroBatch
from framework.engine.callbacks import CallbackList, Event
from framework.engine.checkpoint import Checkpoints, TrainState
from framework.engine.debug import (
    BatchChecks,
    BatchPreview,
    find_bad_samples,
    record_bad_step,
    skip_nan_samples,
)
from framework.engine.devices import move_to_device
from framework.engine.distributed import Parallelism
from framework.engine.evaluator import Evaluator, LoggedValue, RunningMeans, values_to_log
from framework.engine.model_state import BufferBackup, digest, load_task, plain_state_dict
from framework.engine.optim import clear_gradients
from framework.engine.prefetch import (
    BatchPrefetcher,
    DeviceLoader,
    SkippedSamples,
    empty_epoch_error,
    sample_namer,
)
from framework.engine.timing import Timer
from framework.engine.update import (
    NOT_FINITE_HINT,
    GradientAccumulator,
    NotFiniteError,
    TaskUpdate,
    Updater,
    as_count,
    needs_closure,
)
from framework.host.errors import InputError, Interrupted, RunError, SettingError
from framework.host.processes import StopSignals
from framework.host.resources import span
from framework.tasks.base import as_result, members_of


class StepResult(Enum):
    UPDATED = auto()
    # Skipped on all ranks, because one of them met NaN or Inf.
    NOT_FINITE = auto()
    # Skipped, because the task's count was 0 for the whole batch.
    EMPTY = auto()


class Trainer:
    """Trains the model of `state`. All ranks run the same loop; `runs/build.py` makes its parts."""

    def __init__(
        self,
        state: TrainState,
        parallelism: Parallelism,
        loaders: Mapping[str, DeviceLoader],
        evaluator: Evaluator,
        reports: Sequence[Any],
        signals: StopSignals,
    ) -> None:
        """`reports` write the logs, on the main rank only. The config's callbacks are in `state`."""
        run, ranks, config = state.run, state.ranks, state.run.config
        self.state, self.run, self.ranks, self.progress = state, run, ranks, state.progress
        self.parallelism, self.loaders, self.evaluator = parallelism, loaders, evaluator
        self.reports, self.signals = reports, signals
        self.task_members = members_of(run.task)

        self.prefetcher = BatchPrefetcher(loaders["train"], ranks, signals)
        self._sample_names = sample_namer(loaders["train"])
        self.accumulator = GradientAccumulator(run, state.amp, ranks, parallelism.syncs_every_backward)
        self.updater = Updater(run, state.amp, ranks, state.buffers)
        self.checkpoints = Checkpoints(run.dir, config.run.keep_checkpoints)
        self.timer = Timer(run, ranks, loaders, self.prefetcher)
        self.checks = BatchChecks(run.model, run.task, config.run.debug)
        self.preview = BatchPreview()
        self._skipped_samples = SkippedSamples(run, self.progress, ranks)
        self._listeners = CallbackList([*reports, *state.callbacks])
        self._has_step_callbacks = CallbackList(state.callbacks).handles("step")
        self._validate_every = config.training.validate_every_steps
        self._needs_closure = any(map(needs_closure, run.optimizers.values()))

        # The step, counted from 0, that has started and not succeeded.
        self.unfinished_step: int | None = None
        # What the task returned in the step that has started, or None if that is known to be skipped.
        self._values: list[LoggedValue] | None = None
        # Our own values in the latest line of the logs.
        self._line: dict[str, float] = {}
        # The size and the micro-batches of that step's batch.
        self._in_flight: tuple[int, list[MicroBatch]] | None = None
        # With gradient accumulation, loading may fail in the middle of a step, which is then undone.
        self._can_undo_step = ranks.size == 1 and config.training.accumulation_steps > 1
        self._undo_step: Callable[[], None] | None = None
        # What all ranks have agreed on: the signal that stops the run, an early stop, and a timed save.
        self.signal = 0
        self._is_stopping = self._save_is_due = False
        # Called once on the main rank, to raise if a resumed run's data has turned out to be other data.
        self.before_first_save: Callable[[], None] | None = None
        self._saved_steps = self.progress.step, self.progress.scored_step
        self._saved_at = self._timed_at = time.monotonic()

    def fit(self) -> None:
        """Train until the run is over or a signal stops it, then score the test set."""
        # Record what on_start froze. A resume runs on_start again, so the checkpoint must say which layers
        # were unfrozen later.
        self.state.freeze_state.record_changes()
        self._agree_to_stop_or_save()
        while not self.signal:
            if self._validation_is_due() and (self.progress.epoch_done or self._is_over()):
                self._run_and_save(self._validate)
            elif self._is_over():
                break
            else:
                with self._saving_if_loading_fails():
                    self._train_epoch()
        self._save_if_unsaved()
        with self.timer.measure("checkpoints"):
            self.checkpoints.wait()
        if not self.signal:
            self._test()
        if self.ranks.is_main:
            self.checkpoints.restore_best_and_last_names()

    def _train_epoch(self) -> None:
        """Train on the rest of the current epoch, or else on the next one."""
        progress, settings = self.progress, self.run.config.run
        if progress.epoch_done:
            progress.begin_epoch()
            if not self._validate_every:
                self.state.epoch_means = RunningMeans()

        for samples, micro_batches in self.prefetcher.batches(progress.epoch, progress.position):
            self._wait_for_step()
            # Only once there is another batch: an epoch's last step is logged and validated with the epoch.
            if self._validate_every and self._validation_is_due():
                self._run_and_save(self._validate)
                if self.signal or self._is_over():
                    return
            self._log_if_due()

            self.timer.begin_step()
            self._before_step()
            self.start_step(progress.step, self._skip_bad_and_preview(micro_batches))
            self._after_step(samples)
            self.timer.end_step(samples)

            if self._has_step_callbacks:
                self._wait_for_step()
            self.emit("step")
            self._agree_to_stop_or_save()
            every = settings.checkpoint_every_steps
            if self._save_is_due or (every and progress.step % every == 0):
                self._wait_for_step()
                self.save()
            if self.signal or self._is_over():
                self._wait_for_step()
                return

        self._wait_for_step()
        if self.prefetcher.has_given_up:
            self._agree_to_stop_or_save()
        elif not progress.position:
            raise empty_epoch_error(progress.epoch)
        else:
            progress.stream_remembers |= self.prefetcher.has_changed_stream
            # If that makes a validation due, `fit` validates and ends the epoch.
            progress.epoch_done = True
            if progress.step > progress.scored_step and not self._validation_is_due():
                # Unset while the state is captured: if a callback fails, a resume ends the epoch again.
                progress.epoch_done = False
                self._run_and_save(self._end_epoch)

    def _end_epoch(self) -> None:
        """For an epoch that ends between two validations. Otherwise `_validate` sends this event."""
        self._log_if_due()
        self.progress.epoch_done, self.progress.ended_step = True, self.progress.step
        self._emit_and_log("epoch_end", self.progress.metrics)
        self._agree_to_stop_or_save()

    # One step

    def start_step(self, step: int, micro_batches: Iterable[MicroBatch]) -> None:
        """Queue forward, backward and update. Nothing may read or save the model before `finish_step`."""
        self.state.scheduler.set(step)
        self.parallelism.share_buffers()
        self.state.buffers.save()
        self.unfinished_step, self.updater.norms = step, []
        try:
            with self.checks.watching(micro_batches, self._sample_names) as checked:
                if self.task_members.step:
                    self._values = self._run_task_step(self.task_members.step, checked)
                elif self._needs_closure:
                    self._values = self._run_closure_step(list(checked))
                else:
                    self._values, losses = self._forward_backward(checked)
                    with span("step", "optimiser"):
                        self.updater.update(losses)
        except NotFiniteError:
            self._values = None
            clear_gradients(self.run.optimizers.values())
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise single_sample_error() from None

    def _forward_backward(
        self, micro_batches: Iterable[MicroBatch]
    ) -> tuple[list[LoggedValue], list[Tensor]]:
        """Accumulate one batch's gradients. Return the values to log, and the losses to check for NaN."""
        parallelism, logged = self.parallelism, []
        compute_loss = parallelism.loss_function()
        self.accumulator.start()
        for batch, info in micro_batches:
            with span("step", "transfer"):
                batch = move_to_device(batch, self.ranks.device)
            with parallelism.no_sync_until_last(info), parallelism.synced_batch_norm(info):
                with span("step", "forward"), self.state.amp.autocast():
                    result = as_result(compute_loss(batch))
                parallelism.end_forward()
                count = self.accumulator.backward(result, info)
            logged += values_to_log(result, info, count, copy=not self.task_members.has_standard_loss)
        parallelism.average_gradients()
        self.state.task_weights.after_backward()
        return logged, self.accumulator.finish()

    def finish_step(self, means: RunningMeans) -> StepResult:
        """Wait for the step that has started, and add its values to `means` unless it was skipped."""
        if self._values is not None and not self.updater.was_skipped():
            means.extend(self._values)
            if self.updater.norms and all(name != "grad_norm" for name, _, _ in self._values):
                means.extend([("grad_norm", *one) for one in self.updater.norms])
            self.state.buffers.stop_copying_unchanged()
            self.unfinished_step = self.checks.finding = None
            return StepResult.UPDATED
        self.state.buffers.restore()
        if self.task_members.after_skipped_step:
            self.task_members.after_skipped_step()
        if not self.accumulator.counted_nothing():
            return StepResult.NOT_FINITE
        self.unfinished_step = None
        return StepResult.EMPTY

    # Validating and testing

    def _validation_is_due(self) -> bool:
        progress, every = self.progress, self._validate_every
        is_time = progress.step % every == 0 if every else progress.epoch_done
        return progress.step > progress.scored_step and (is_time or self._is_over())

    def _run_and_save(self, work: Callable[[], None]) -> None:
        # If validation or a callback fails, the training so far is saved as it was before them.
        with self.timer.measure("checkpoints"):
            trained = None if self._saved_steps[0] == self.progress.step else self._capture()
            # If that is no copy, a callback may change some of the weights before it fails.
            before = digest(trained) if self.state.callbacks and not self.state.is_copied else None
        try:
            work()
        except Exception:
            is_intact = before is None or digest(trained) == before
            if trained and is_intact and self._saved_steps[0] != self.progress.step:
                with suppress(Exception):
                    self._write(trained, is_best=False)
            raise
        del trained
        # Not after a validation that a signal has cut short.
        if not (self.signal and self._validation_is_due()):
            self.save()

    def _validate(self) -> None:
        state, progress = self.state, self.progress
        scores = self._evaluate("val")
        if self.signal:
            return
        self._log(scores)
        trained = state.epoch_means.means(self.ranks, "train")
        progress.metrics, progress.scored_step = {"train/loss": math.nan, **trained, **scores}, progress.step
        progress.highest_loss = max(progress.highest_loss, progress.metrics["train/loss"])
        self.updater.check_weights(progress.step)
        try:
            is_best = bool(trained) and state.monitor.observe(progress.metrics, progress.step, progress.epoch)
        except SettingError:
            # A misspelt metric must not cost the epoch.
            self.save()
            raise
        self._emit_and_log("validation", progress.metrics)
        if self._validate_every:
            state.epoch_means = RunningMeans()
        if (progress.epoch_done or self._is_over()) and progress.ended_step != progress.step:
            self._emit_and_log("epoch_end", progress.metrics)
        if is_best:
            state.keep_as_best()
        if reason := state.monitor.reason_to_stop:
            self.run.stop(reason)
        self._agree_to_stop_or_save()

    def _test(self) -> None:
        state, progress = self.state, self.progress
        if progress.step and progress.skipped_steps == progress.step:
            raise RunError(f"The loss or its gradient was not finite in any step. {NOT_FINITE_HINT}")
        if progress.step and progress.skipped_steps + progress.empty_steps == progress.step:
            hint = "Check that the labels are not all -100, and the task's count."
            raise RunError(f"The loss counted nothing in any step, so the model was not trained. {hint}")
        state.load_final_weights()
        if state.best and state.final_checkpoint == "best" and self.ranks.is_main:
            self.checkpoints.replace_lost_best({"step": state.monitor.best_step, **state.best})
        if scores := self._evaluate("test"):
            progress.metrics = {**progress.metrics, **scores}
            self._emit_and_log("log", scores)

    def _evaluate(self, split: str) -> dict[str, float]:
        """Return a split's metrics: none if the run lacks it, or if a signal cut the evaluation short."""
        if split not in self.loaders:
            return {}
        model, loader = self.state.model_to_evaluate(), self.loaders[split]
        task_state, buffers = plain_state_dict(self.run.task, "The task"), BufferBackup(model)
        buffers.save()
        # Under FSDP, one rank can't stop loading without the others.
        loaded = loader if self.parallelism.fsdp else self.signals.loading(loader)
        names = sample_namer(loader)
        batches = self._skipped_samples.watch(self.checks.watch(loaded, names))
        with self.timer.measure("evaluation"), self.state.optimizer_modes.evaluating():
            scores = self.evaluator.score(model, split, batches, self.is_signalled, names)
        self._skipped_samples.add(self.evaluator.skipped)
        self._skipped_samples.sync()
        if not scores:
            # Evaluation may have changed these, and the resumed run will evaluate from the start.
            buffers.restore()
            load_task(self.run.task, task_state, self.ranks.device)
            self._agree_to_stop_or_save()
        return scores

    # Saving

    def save(self) -> None:
        """Write a checkpoint. All ranks call this together."""
        with self.timer.measure("checkpoints"):
            self._write(self._capture(), self.state.is_at_best)
        self._saved_steps = self.progress.step, self.progress.scored_step
        self._saved_at = time.monotonic()

    def _save_if_unsaved(self) -> None:
        if self._saved_steps != (self.progress.step, self.progress.scored_step):
            self.save()

    def _capture(self) -> dict[str, Any]:
        if self.before_first_save:
            self.ranks.from_main(self.before_first_save)
            self.before_first_save = None
        self.updater.check_weights(self.progress.step)
        # First, so that there is never more than one copy of the state in memory.
        self.checkpoints.wait()
        self.update_elapsed_time()
        self._skipped_samples.sync()
        self.prefetcher.places.store_in(self.progress, self.ranks)
        return self.state.state_dict()

    def _write(self, checkpoint: dict[str, Any], is_best: bool) -> None:
        if self.ranks.is_main:
            # The logs must reach the disk first: a resumed run does not write those steps again.
            for report in self.reports:
                if hasattr(report, "sync"):
                    report.sync()
            self.checkpoints.save(checkpoint, is_best)
            if not self.state.is_copied:
                self.checkpoints.wait()

    @contextmanager
    def _saving_if_loading_fails(self) -> Iterator[None]:
        """Keep the steps so far if loading a batch raises, or is given up after a signal."""
        try:
            yield
        except (Exception, Interrupted):
            # Ranks can't save without each other, and the others are in the middle of a step.
            if self.ranks.size > 1 or not (self.prefetcher.has_failed or self.prefetcher.has_given_up):
                raise
            if self._undo_step:
                self._undo_step()
            if self.prefetcher.has_given_up:
                self._agree_to_stop_or_save()
                return
            # The first error is the one to report.
            with suppress(Exception):
                self._wait_for_step()
                self._save_if_unsaved()
            raise

    # Logging and stopping

    def _log_if_due(self) -> None:
        progress = self.progress
        if progress.step > progress.logged_step and progress.step % self.run.config.run.log_every_steps == 0:
            self._log({})

    def _log(self, scores: Mapping[str, float]) -> None:
        state = self.state
        self._skipped_samples.sync()
        means = state.unlogged_means.means(self.ranks, "train")
        state.epoch_means.add_state(state.unlogged_means.state_dict())
        state.unlogged_means, self.progress.logged_step = RunningMeans(), self.progress.step
        self._line = {**means, "train/lr": state.scheduler.latest, **scores}
        self._emit_and_log("log", self._line | self._take_logged())

    def _emit_and_log(self, name: str, metrics: Mapping[str, float]) -> None:
        """Send an event. If this step has a line in the logs, add to that what the callbacks have logged."""
        self.emit(name, metrics)
        if self.progress.logged_step == self.progress.step and (logged := self._take_logged()):
            self.emit("log", logged)
            # A callback that logs for every line has done so for this one.
            self.run.logged = {}

    def _take_logged(self) -> dict[str, float]:
        """The means of what callbacks have passed to `run.log`, over all ranks."""
        if not self.state.callbacks:
            return {}
        sums = RunningMeans()
        sums.add_state(self.run.logged)
        self.run.logged = {}
        means = {name.removeprefix("/"): mean for name, mean in sums.means(self.ranks, "").items()}
        for name in sorted(means.keys() & self._line.keys()):
            raise InputError(f"A callback logged {name!r}, which the run logs too. Rename it.")
        return means

    def emit(self, name: str, metrics: Mapping[str, float] | None = None) -> None:
        """Send an event to the reports and the callbacks."""
        self._listeners.send(self.event(name, metrics))

    def event(self, name: str, metrics: Mapping[str, float] | None = None) -> Event:
        progress = self.progress
        return Event(name, self.run, progress.step, progress.epoch, progress.samples, dict(metrics or {}))

    def update_elapsed_time(self) -> None:
        before, self._timed_at = self._timed_at, time.monotonic()
        self.progress.seconds += self._timed_at - before

    def is_signalled(self) -> bool:
        """Whether this rank has been told to stop. The others may not know yet."""
        return bool(self.signals.received)

    def _agree_to_stop_or_save(self) -> None:
        """Ranks must stop and save at the same step, or the others would wait for ever."""
        self.checkpoints.raise_failure()
        minutes = self.run.config.run.checkpoint_every_minutes
        is_due = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        own = self.signals.received, self.run.stop_reason is not None, is_due
        self.signal, is_stopping, save_is_due = self.ranks.all_reduce_max(*own)
        self._save_is_due = bool(save_is_due)
        if is_stopping and not self._is_stopping:
            self.run.stop_reason = next(filter(None, self.ranks.gather(self.run.stop_reason)))
            self._is_stopping = True

    def _is_over(self) -> bool:
        progress, training = self.progress, self.run.config.training
        whole_epochs = progress.epoch - (not progress.epoch_done)
        has_steps_left = training.max_steps is None or progress.step < training.max_steps
        has_epochs_left = training.epochs is None or whole_epochs < training.epochs
        return self._is_stopping or not (has_steps_left and has_epochs_left)

    # Bookkeeping around a step

    def _before_step(self) -> None:
        if self.state.may_unfreeze:
            self.state.freeze_state.train_unfrozen()
        self._undo_step = self.state.make_step_undo() if self._can_undo_step else None

    def _skip_bad_and_preview(self, micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """Drop and record samples under `data.on_error=skip`, and preview the first batch for the report."""
        if self.progress.culprits and self.run.config.data.on_error == "skip":
            micro_batches = skip_nan_samples(micro_batches, self.progress, self._sample_names)
        return self.preview.watch(self._skipped_samples.watch(micro_batches))

    def _after_step(self, samples: int) -> None:
        self.progress.add_step(samples)
        self._in_flight, self._undo_step = (samples, self.prefetcher.kept), None
        if checksum := self.prefetcher.kept[-1].info.checksum:
            self.progress.stream_checksum = checksum.exact, checksum.rough

    def _wait_for_step(self) -> None:
        """Finish the step that is in flight, if there is one, and record how it went."""
        if self._in_flight is None:
            return
        state, progress, began = self.state, self.progress, time.perf_counter()
        (samples, micro_batches), self._in_flight = self._in_flight, None
        result = self.finish_step(state.unlogged_means)
        if result is StepResult.UPDATED:
            if state.average:
                state.average.update(progress.step)
            if progress.step == 1 + progress.skipped_steps + progress.empty_steps:
                progress.first_loss = state.unlogged_means.means(self.ranks, "train").get("train/loss")
        elif result is StepResult.EMPTY:
            progress.empty_steps += 1
        else:
            # Take the step back while it is examined, so that a checkpoint saved on failure precedes it.
            progress.undo_step(samples)
            self.updater.check_weights(progress.step)
            named = [(batch, self._sample_names(info)) for batch, info in micro_batches if info.samples]
            found = find_bad_samples(named, self.run, state.amp, self.ranks)
            describe_batch = partial(self.prefetcher.name_samples, progress.position, samples)
            record_bad_step(found, self.run, progress, describe_batch, self._save_if_unsaved)
            progress.add_step(samples)
        self.timer.prolong_step(time.perf_counter() - began)

    # The two unusual kinds of step

    def _run_task_step(
        self, step: Callable[..., Any], micro_batches: Iterable[MicroBatch]
    ) -> list[LoggedValue]:
        """For a task with its own `step`, such as a GAN's."""
        ((batch, info),) = micro_batches
        update = TaskUpdate(self.updater, self.accumulator, self.parallelism, info)
        # No cache: weights change inside this block, and their cast copies would go stale.
        autocast = self.state.amp.autocast(cache=False)
        with span("step", "forward"), autocast, self.parallelism.synced_batch_norm(info):
            result = as_result(step(self.run.model, move_to_device(batch, self.ranks.device), update))
            self.parallelism.end_forward()
        return values_to_log(result, info, as_count(result.get("count"), info))

    def _run_closure_step(self, micro_batches: list[MicroBatch]) -> list[LoggedValue]:
        """For L-BFGS, which evaluates the same batch several times. The first evaluation is logged."""
        evaluations = []

        def evaluate() -> float:
            logged, losses = self._forward_backward(micro_batches)
            self.updater.check_and_clip(losses)
            evaluations.append(logged)
            means = RunningMeans()
            means.extend(logged)
            return means.means(self.ranks, "train")["train/loss"]

        self.updater.update_with_closure(evaluate)
        return evaluations[0]


def single_sample_error() -> SettingError:
    problem = "is too small: in a process or accumulation step, BatchNorm would get a single sample"
    return SettingError("training.batch_size", f"{problem}. Raise it, or have fewer of those.")
