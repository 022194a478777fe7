"""The training loop."""

import copy
import inspect
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from framework.config.edit import LENGTH, settings_of
from framework.config.schema import Config
from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.engine.averaging import WeightAverage
from framework.engine.callbacks import CallbackList, Event, Monitor, Progress, Run
from framework.engine.checkpoint import Checkpoints
from framework.engine.debug import (
    IN_DATA,
    NAN_HINT,
    BatchChecks,
    BatchPreview,
    describe_bad_samples,
    find_bad_samples,
    non_finite_rows,
    without_rows,
)
from framework.engine.devices import move_to_device
from framework.engine.distributed import (
    Fsdp,
    Ranks,
    SyncedBatchNorm,
    check_reduced,
    ddp_can_reduce,
    fsdp_error,
    is_sharded,
    sliced_like,
    wrap_in_ddp,
)
from framework.engine.evaluator import Entry, Evaluator, RunningMeans, entries_of
from framework.engine.model_state import (
    BufferBackup,
    FreezeState,
    NonPersistentBuffers,
    TaskWeights,
    as_plain,
    digest,
    load_task_weights,
    modules_of,
    random_state,
    set_random_state,
    share_buffers,
)
from framework.engine.optim import (
    OptimizerModes,
    clear_gradients,
    given_settings,
    load_optimizers,
    optimizers_state,
    parameters_of,
)
from framework.engine.precision import NOTHING, SIXTEEN_BITS, MixedPrecision
from framework.engine.prefetch import BatchPrefetcher, HeldBatch, SkippedSamples, sample_namer
from framework.engine.schedules import LRScheduler
from framework.engine.timing import Timer
from framework.engine.update import (
    FIX_DATA_HINT,
    NOT_FINITE_HINT,
    Count,
    FiniteCheck,
    LossWeights,
    NotFiniteError,
    Updater,
    as_count,
    without_nan_gradients,
)
from framework.host.errors import InputError, Interrupted, ResumeError, RunError, SettingError
from framework.host.processes import StopSignals
from framework.host.resources import span
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.rng import derive_seed, save_global_rng, seed_global_rng
from framework.loader.workers import array_bytes
from framework.models.weights import without_wrappers
from framework.tasks.base import as_result, move_task
from framework.tasks.builtin import BuiltInTask, Classification

log = logging.getLogger("crosstrain")
MOST_CULPRITS_KEPT = 1000

MOST_BYTES_OF_TASK = 2**20


class Stepper:
    def __init__(
        self,
        config: Config,
        model: nn.Module,
        task: Any,
        optimizers: dict[str, Optimizer],
        schedule: Callable[[int], float],
        amp: MixedPrecision,
        ranks: Ranks,
        sharding: Fsdp | None,
    ) -> None:
        self.optimizers, self.sharding = optimizers, sharding
        self.task_weights = TaskWeights(task, model, optimizers.values())
        self.modes = OptimizerModes(optimizers.values())
        # Whether the latest step was left out because the task counted nothing in its batch.
        self.was_empty = False
        self.given = given_settings(optimizers)
        self.guard = FiniteCheck(model, ranks)
        self.updater = Updater(self.guard, amp, ranks, config.training.clip_grad_norm)
        self.rates = LRScheduler(optimizers.values(), schedule)
        self.checks = BatchChecks(model, task, config.run.debug)
        # The step that has begun and not succeeded, counted from 0.
        self.unfinished: int | None = None
        self._model, self._task, self._amp, self._ranks = model, task, amp, ranks
        self._find_unused = config.run.find_unused_parameters
        self._is_watched, self._is_built_in = config.run.debug, isinstance(task, BuiltInTask)
        # Of the step that has begun: what the task returned, or None if it is skipped.
        self._entries: list[Entry] | None = None
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[bool] = []
        self._averages_by_hand = ranks.size > 1 and not (sharding or ddp_can_reduce(model, ranks))
        self._is_split = ranks.size * config.training.accumulation_steps > 1
        # Whether the task gives a count. Ranks add theirs up, so all must know.
        self._is_counted: bool | None = None
        self._batch_norm: SyncedBatchNorm | None = None
        if ranks.size > 1 and config.training.sync_batch_norm is not False:
            checks_order = ranks.device.type == "cpu" or self._find_unused
            self._batch_norm = SyncedBatchNorm([model, *modules_of(task)], ranks, checks_order)
        in_lockstep, parameters = (
            bool(sharding or self._batch_norm),
            partial(parameters_of, optimizers.values()),
        )
        self._weights = LossWeights(ranks, parameters, in_lockstep, counts_samples=self._is_built_in)
        ranks.copy_from_main(self.task_weights.trained.values())
        self.modes.train()
        self._take = self._plain_step
        if callable(getattr(task, "step", None)):
            if config.training.accumulation_steps > 1:
                raise SettingError("training.accumulation_steps", "must be 1 for a task with its own step.")
            ranks.copy_from_main(model.parameters())
            self._take = self._tasks_own_step
            return
        for name in self.task_weights.trained if sharding else ():
            raise fsdp_error(f"the task holds the parameter {name}", "move it into the model")
        for optimizer in optimizers.values() if sharding else ():
            if _needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor | torch.optim.Rprop):
                raise fsdp_error(f"{type(optimizer).__name__} needs whole weights", "another optimiser")
        if any(map(_needs_closure, optimizers.values())):
            if amp.is_scaled or len(optimizers) > 1:
                problem = "evaluates the loss several times a step, so it must be the only optimiser"
                raise SettingError("training.optimizer.name", f"{problem}, in fp32 or bf16.")
            self._take = self._closure_step
        if self._averages_by_hand:
            ranks.copy_from_main(model.parameters())
        self._wrap_for_ranks()

    def step(self, number: int, parts: Iterable[MicroBatch], tally: RunningMeans) -> bool:
        """False if it was skipped, as it is on all ranks when any meets a number that isn't finite."""
        self.begin(number, parts)
        return self.finish(tally)

    def begin(self, number: int, parts: Iterable[MicroBatch]) -> None:
        """Gives the device the whole step. Nothing may read or save the model before `finish`."""
        self.rates.set(number)
        if self._ranks.size > 1:
            share_buffers(self._model, self._ranks, but_batch_norm=self._batch_norm is not None)
        self.guard.buffers.remember()
        self.unfinished, self.was_empty = number, False
        try:
            if self._is_watched:
                with closing(self.checks.watch(parts)) as checked:
                    self._entries = self._take(checked)
            else:
                self._entries = self._take(parts)
        except NotFiniteError:
            self._entries = None
            clear_gradients(self.optimizers.values())
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise lone_sample_error() from None

    def finish(self, tally: RunningMeans) -> bool:
        """As `step` returns."""
        if self._entries is None or self.updater.was_left_out():
            self.guard.buffers.undo()
            if isinstance(self._task, Classification):
                self._task.check_labels()
            self.was_empty = self._weights.total is not None and not self._weights.total
            if self.was_empty:
                self.unfinished = None
            return False
        tally.extend(self._entries)
        self.guard.buffers.note_good_step()
        self.unfinished = self.checks.finding = None
        return True

    def bookmark(self) -> Callable[[], None]:
        """Before `begin`. Returns a function that takes back a step which has not reached its update."""
        device, task = self._ranks.device, self._task
        rewind_globals = save_global_rng()
        of_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        state = task.state_dict() if hasattr(task, "state_dict") else None
        # A large one holds a teacher, which does not change.
        state = copy.deepcopy(state) if array_bytes(state) <= MOST_BYTES_OF_TASK else None

        def take_back() -> None:
            clear_gradients(self.optimizers.values())
            self.guard.buffers.undo()
            rewind_globals()
            if of_gpu is not None:
                torch.cuda.set_rng_state(of_gpu, device)
            if state is not None and hasattr(task, "load_state_dict"):
                task.load_state_dict(state)

        return take_back

    def _wrap_for_ranks(self) -> None:
        """DDP shares only the gradients of what was trainable when it was built, so it follows unfreezing."""
        if self._ranks.size == 1 or self.sharding or self._averages_by_hand:
            return
        trainable = [parameter.requires_grad for parameter in self._model.parameters()]
        if trainable != self._trainable:
            self._trainable = trainable
            self._ddp = wrap_in_ddp(self._model, partial(self._task.loss, self._model), self._find_unused)

    def _plain_step(self, parts: Iterable[MicroBatch]) -> list[Entry]:
        entries, losses = self._accumulate(parts)
        with span("step", "optimiser"):
            self.updater.update(losses, list(self.optimizers.values()))
        return entries

    def _accumulate(self, parts: Iterable[MicroBatch]) -> tuple[list[Entry], list[Tensor]]:
        """Returns what the task gave, and each shard's loss."""
        self._wrap_for_ranks()
        loss_of = self._ddp or partial((self.sharding or self._task).loss, self._model)
        entries, losses = [], []
        self._weights.start()
        for batch, share in parts:
            with span("step", "transfer"):
                batch = move_to_device(batch, self._ranks.device)
            with (
                self._ddp.no_sync() if self._ddp and not share.last else NOTHING,
                self._batch_norm.active(share.weight) if self._batch_norm else NOTHING,
            ):
                with span("step", "forward"), self._amp.autocast():
                    result = as_result(loss_of(batch))
                if self._batch_norm:
                    self._batch_norm.end_forward()
                count = self._backward(result["loss"], self._count(result), share)
            result["loss"] = loss = result["loss"].detach()
            entries += entries_of(result, share, count, self._is_built_in)
            if isinstance(count, Tensor):
                losses.append(loss.where(count > 0, 0) if self._is_split else loss)
            elif count != 0:
                losses.append(loss)
        if self._ddp:
            check_reduced(self._ddp)
        elif self._averages_by_hand:
            self._ranks.average_gradients([one for one in self._model.parameters() if one.requires_grad])
        self.task_weights.after_backward(self._ranks)
        # A batch in which nothing counts is left out as a bad one is: on a GPU, by an infinity.
        if isinstance(total := self._weights.total, Tensor):
            losses.append(total.reciprocal())
        elif total == 0:
            raise NotFiniteError
        return entries, losses

    def _count(self, result: dict[str, Any]) -> Any:
        given = result.get("count")
        if self._is_counted is None:
            self._is_counted = bool(self._ranks.highest(given is not None)[0])
        if self._is_split and (given is not None) != self._is_counted:
            raise SettingError("task.name", "returned a count for some batches only. Return it for all.")
        return given

    def _backward(
        self, loss: Tensor, given: Any, share: MicroBatchInfo, inputs: list[Tensor] | None = None
    ) -> Count | None:
        """`given` is the task's count, which is returned as it was used."""
        # Only our own losses are known to have finite gradients where they count nothing.
        count = as_count(given, share, on_host=self._is_split and not self._is_built_in)
        if isinstance(count, float) and not count:
            without_nan_gradients(loss)
        weight = self._weights.weight(count, share)
        weighted = loss * weight if isinstance(weight, Tensor) or weight != 1 else loss
        with span("step", "backward"):
            (self._amp.scaler.scale(weighted) if self._amp.is_scaled else weighted).backward(inputs=inputs)
        return count

    def _closure_step(self, parts: Iterable[MicroBatch]) -> list[Entry]:
        """For L-BFGS, which evaluates the same batch as often as it likes."""
        (optimizer,), kept, results = self.optimizers.values(), list(parts), []

        def evaluate() -> float:
            optimizer.zero_grad()
            entries, losses = self._accumulate(kept)
            self.updater.check(losses, [optimizer])
            self.updater.clip([optimizer])
            results.append(entries)
            (tally := RunningMeans()).extend(entries)
            return tally.means(self._ranks, "train")["train/loss"]

        # It moves the weights between evaluations, any of which may be the one that is not finite.
        before = [(one, one.detach().clone()) for one in parameters_of([optimizer])]
        state = {parameter: copy.deepcopy(values) for parameter, values in optimizer.state.items()}
        try:
            with span("step", "optimiser"):
                optimizer.step(evaluate)
        except NotFiniteError:
            for parameter, value in before:
                parameter.detach().copy_(value)
            optimizer.state.clear()
            optimizer.state.update(state)
            raise
        return results[0]

    def _tasks_own_step(self, parts: Iterable[MicroBatch]) -> list[Entry]:
        ((batch, share),) = parts

        def update(loss: Tensor, optimizer: str | Optimizer | None = None, count: Any = None) -> None:
            chosen = self._chosen(optimizer)
            parameters = [parameter for parameter in parameters_of(chosen) if parameter.requires_grad]
            if self._batch_norm:
                self._batch_norm.end_forward()
            self._weights.start()
            with self._amp.autocast(enabled=False):
                loss = as_result({"loss": loss, "count": count})["loss"]
                own = self._backward(loss, count, share, parameters)
                self._ranks.average_gradients(parameters)
                total, self._weights.total = self._weights.total, None
                if total is None or total:
                    self.updater.update_now([loss.detach()] if own is None or own else [], chosen)
                else:
                    clear_gradients(chosen)

        # No cache: weights change inside this block, and their cast copies would go stale.
        with (
            span("step", "forward"),
            self._amp.autocast(cache=False),
            self._batch_norm.active(share.weight) if self._batch_norm else NOTHING,
        ):
            result = as_result(
                self._task.step(self._model, move_to_device(batch, self._ranks.device), update)
            )
            if self._batch_norm:
                self._batch_norm.end_forward()
        return entries_of(result, share, as_count(result.get("count"), share))

    def _chosen(self, optimizer: str | Optimizer | None) -> list[Optimizer]:
        if optimizer is None:
            return list(self.optimizers.values())
        if isinstance(optimizer, Optimizer):
            return [optimizer]
        if optimizer not in self.optimizers:
            names = ", ".join(self.optimizers)
            raise SettingError("task.name", f"called update with {optimizer!r}. Its optimisers are: {names}.")
        return [self.optimizers[optimizer]]


@dataclass
class Trainer:
    run: Run
    ranks: Ranks
    loaders: Mapping[str, PlatformAgnosticDataLoader[MicroBatch]]
    stepper: Stepper
    evaluator: Evaluator
    monitor: Monitor
    amp: MixedPrecision
    average: WeightAverage | None
    callbacks: Sequence[Any]
    reports: Sequence[Any]
    signals: StopSignals
    progress: Progress

    # Means of the steps that are not yet logged, and of this epoch's others.
    recent: RunningMeans = field(default_factory=RunningMeans)
    whole: RunningMeans = field(default_factory=RunningMeans)
    # The weights and metrics that early stopping will restore.
    best: dict[str, Any] | None = None
    # The signal that stopped the run, once all ranks know of it.
    signal: int = 0
    final_checkpoint: str = "last"
    _stopping: bool = False
    _save_is_due: bool = False

    def __post_init__(self) -> None:
        self.checkpoints = Checkpoints(self.run.dir, self.run.config.run.keep_checkpoints)
        self.switches = FreezeState(self.run.model)
        # These settings keep layers in eval mode for the whole run.
        is_fixed = self.run.config.model.freeze_backbone or self.run.config.model.freeze_batch_norm
        self._may_unfreeze = bool(self.callbacks) and not is_fixed
        self.non_persistent = NonPersistentBuffers(self.run.model)
        self.glimpse = BatchPreview()
        self._feed = BatchPrefetcher(self.loaders["train"], self.ranks, self.signals)
        self.meter = Timer(self.run, self.ranks, self.loaders, self._feed)
        self._skips = SkippedSamples(self.run, self.progress, self.ranks)
        self._listeners = CallbackList([*self.reports, *self.callbacks])
        self._has_onlookers = CallbackList(self.callbacks).take("step")
        # The size and shards of the step that has begun, until it is known whether that was skipped.
        self._unsettled: tuple[int, HeldBatch] | None = None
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
            self.whole = RunningMeans()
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

    def _without_nan(self, parts: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """Once a step has shown that the model can't take NaN, such samples are left out beforehand."""
        is_known, names = IN_DATA in self.progress.culprits.values(), sample_namer(self.loaders["train"])
        for shard, part in enumerate(parts):
            share = part.share
            found = (
                non_finite_rows(part.batch, share.samples * share.repeats)
                if is_known and share.samples
                else []
            )
            rows = [row for row in found if row < share.samples]
            yield (
                without_rows(part, rows, names(self.progress.position, shard, part), "train")
                if rows
                else part
            )

    def _count_skipped(self, samples: int, held: HeldBatch) -> None:
        progress, budget = self.progress, self.run.config.run.max_skipped_steps
        self.stepper.guard.check_weights(progress.step)
        problem = f"The loss or its gradient is not finite in step {progress.step + 1}"
        found = find_bad_samples(
            held.named_shards(progress.position, samples), self.run, self.amp, self.ranks
        )
        if len(progress.culprits) < MOST_CULPRITS_KEPT:
            progress.culprits |= found
        blame = f"{describe_bad_samples(found, self.run)} " if found else ""
        if IN_DATA in found.values() and self.run.config.data.on_error != "skip":
            # The data has to change, so no resume could repeat an unbroken run.
            progress.stream_checksum = None
            self._save_if_unsaved()
            raise InputError(f"{problem}. {blame}{NAN_HINT}")
        if progress.skipped_steps >= budget:
            named = self._feed.name_samples(progress.position, samples, most=4096)
            spent = f"Steps like it have used up run.max_skipped_steps={budget}"
            cure = FIX_DATA_HINT if found else NOT_FINITE_HINT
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
            raise RunError(f"The loss or its gradient was not finite in any step. {NOT_FINITE_HINT}")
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
        task, buffers = state_of(self.run.task, "The task"), BufferBackup(model)
        buffers.remember()
        loader = self.loaders[split]
        # Sharded ranks can't leave one by one.
        loaded = loader if self.stepper.sharding else self.signals.loading(loader)
        parts = self._skips.watch(self.stepper.checks.watch(loaded))
        with self.meter.aside("evaluation"), self.stepper.modes.evaluating():
            scores = self.evaluator.score(
                model, split, parts, lambda: self.signals.received, sample_namer(loader)
            )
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
        self.recent, self.progress.logged_step = RunningMeans(), self.progress.step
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
        return capture_state(self)

    def _write(self, state: dict[str, Any], is_best: bool) -> None:
        if self.ranks.is_main:
            # The logs of the steps that a checkpoint holds are never written again.
            for report in self.reports:
                getattr(report, "sync", bool)()
            self.checkpoints.save(state, is_best)


def lone_sample_error() -> SettingError:
    problem = "is too small: in a process or accumulation step, BatchNorm would get a single sample"
    return SettingError("training.batch_size", f"{problem}. Raise it, or have fewer of those.")


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def components_of(loop: "Trainer") -> dict[str, Any]:
    named = {f"Callback {number}": callback for number, callback in enumerate(loop.callbacks)}
    return {"The task": loop.run.task, **named}


def state_of(component: Any, name: str) -> Any:
    return (
        as_plain(component.state_dict(), f"{name}'s state_dict()")
        if hasattr(component, "state_dict")
        else None
    )


def check_components(loop: "Trainer") -> None:
    """At the start, so that a state that can't be saved does not cost an epoch."""
    as_plain(
        optimizers_state(loop.run.optimizers, loop.run.model, loop.stepper.given)["optimized"], "optimizer"
    )
    for name, component in components_of(loop).items():
        if state_of(component, name) is not None and not hasattr(component, "load_state_dict"):
            problem = f"{name} has a state_dict() but no load_state_dict(), so a resume would start it afresh"
            raise InputError(f"{problem}. Add that method, or rename the other.")


def load_component(component: Any, state: Any) -> None:
    if state is not None and hasattr(component, "load_state_dict"):
        component.load_state_dict(copy.deepcopy(state))


def load_task(task: Any, state: Any, device: torch.device) -> None:
    """The state is on the CPU, and the task may keep its tensors as they come."""
    if state is not None:
        load_component(task, state)
        move_task(task, device)


def capture_state(loop: "Trainer") -> dict[str, Any]:
    """A copy, which later steps don't change. All ranks call this together; the main one's is whole."""
    with loop.stepper.modes.evaluating():
        return _capture(loop)


def _capture(loop: "Trainer") -> dict[str, Any]:
    progress, model, ranks = loop.progress, loop.run.model, loop.ranks
    if loop.average:
        loop.average.follow_settings()
    components = [state_of(component, name) for name, component in components_of(loop).items()]
    # A task may hold a whole teacher, so a rank sends only what differs from the main one's.
    digests = ranks.gather([digest(state) for state in components] if ranks.size > 1 else [])
    own = {n: components[n] for n, mains in enumerate(digests[0]) if mains != digests[ranks.rank][n]}
    tallies = {"recent": loop.recent.state_dict(), "whole": loop.whole.state_dict()}
    buffers = {"buffers": as_plain(loop.non_persistent.changed(), "buffers")}
    each_rank = ranks.gather({"random": random_state(ranks.device), "components": own, **tallies, **buffers})
    if not (ranks.is_main or loop.stepper.sharding):
        return {}
    tensors = {
        "model": loop.final_model.state_dict(),
        **optimizers_state(loop.run.optimizers, model, loop.stepper.given),
        "task_weights": loop.stepper.task_weights.trained,
        "train_mode_weights": loop.stepper.modes.train_weights,
    }
    if loop.average:
        tensors["averaging"] = {"live_model": model.state_dict(), "updates": loop.average.updates}
        tensors["averaging"]["exact"] = loop.average.exact
    copies: dict[Any, Any] = {}
    counters = asdict(progress)
    return {
        **{name: counters.pop(name) for name in ("step", "epoch", "samples")},
        **{name: as_plain(value, name, copies) for name, value in tensors.items()},
        "progress": counters,
        "settings": settings_of(loop.run.config),
        "micro_batches": loop.run.summary.get("micro_batches", {}),
        "scaler": loop.amp.scaler.state_dict(),
        "schedule": {"factor": loop.stepper.rates.factor, "rate": loop.stepper.rates.latest},
        "monitor": loop.monitor.state_dict(),
        "stop_reason": loop.run.stop_reason,
        # The best epoch's own checkpoint need not hold its weights twice.
        "best": loop.best and {**loop.best, **({"model": None} if loop.is_at_best else {})},
        "switches": loop.switches.note_flips(),
        "constant_buffers": loop.stepper.guard.buffers.constants,
        "task": components[0],
        "callbacks": components[1:],
        "ranks": each_rank,
    }


def restore_state(loop: "Trainer", saved: dict[str, Any], changed: list[str], lenient: bool) -> None:
    """`changed` lists the experiment settings that differ from the checkpoint's."""
    model, ranks = loop.run.model, loop.ranks
    own = saved["ranks"][ranks.rank] if ranks.rank < len(saved["ranks"]) else None
    # First, so that a callback can rebuild what it had added to the model.
    _restore_components(loop, saved, own["components"] if own else {})
    load_task_weights(loop.run.task, saved.get("task_weights", {}))
    averaging = saved.get("averaging")
    loop.stepper.modes.eval()
    loop.non_persistent.restore((own or saved["ranks"][0]).get("buffers", {}), ranks.device)
    load_model(model, averaging["live_model"] if averaging else saved["model"])
    loop.stepper.guard.buffers.pass_over(saved["constant_buffers"])
    loop.switches.restore(saved["switches"])
    if loop.average and averaging and averaging["updates"]:
        load_model(loop.average.begin(averaging["updates"]), saved["model"])
        loop.average.load_exact(averaging.get("exact", {}))
    is_whole = load_optimizers(loop.run.optimizers, model, saved, loop.stepper.given, lenient)
    loop.stepper.modes.train((is_whole and saved.get("train_mode_weights")) or {})
    loop.stepper.rates.factor = saved["schedule"]["factor"]
    loop.stepper.rates.latest = saved["schedule"]["rate"]
    if saved["scaler"]:
        loop.amp.scaler.load_state_dict(saved["scaler"])
    if saved["monitor"]["name"] == loop.monitor.name and "training.monitor_mode" not in changed:
        loop.monitor.load_state_dict(saved["monitor"])
        if best := saved["best"]:
            loop.best = as_plain({**best, "model": best["model"] or saved["model"]}, "best")
    if set(changed) <= set(LENGTH):
        loop.run.stop_reason = saved["stop_reason"]
    # With fewer ranks, those that remain take over the others' sums.
    for theirs in saved["ranks"][ranks.rank :: ranks.size]:
        loop.recent.add_state(theirs["recent"])
        loop.whole.add_state(theirs["whole"])
    # For a rank or a device that the checkpoint does not know.
    bits = derive_seed(loop.run.config.seed, "resumed", ranks.rank, saved["step"])
    torch.manual_seed(bits)
    seed_global_rng(bits)
    if own and "seed" not in changed:
        set_random_state(own["random"], ranks.device)


def _restore_components(loop: "Trainer", saved: dict[str, Any], own: dict[int, Any]) -> None:
    """Each state goes to the task or callback of its name, wherever that now stands in the list."""
    names = [
        [one["name"].rpartition(":")[2] for one in (settings["task"], *settings["callbacks"])]
        for settings in (saved["settings"], settings_of(loop.run.config))
    ]
    states = [own.get(number, state) for number, state in enumerate([saved["task"], *saved["callbacks"]])]
    left = list(zip(names[0], states, strict=True))
    for name, component in zip(names[1], components_of(loop).values(), strict=True):
        if (place := next((n for n, one in enumerate(left) if one[0] == name), None)) is not None:
            load_component(component, left.pop(place)[1])
    move_task(loop.run.task, loop.ranks.device)


def load_model(model: nn.Module, weights: dict[str, Any]) -> None:
    given = copy.copy(without_wrappers(weights, model))
    _make_room(model, given)
    targets = model.state_dict(keep_vars=True)
    given.update({name: sliced_like(value, targets.get(name)) for name, value in given.items()})
    try:
        model.load_state_dict(given)
    except RuntimeError as error:
        found = "\n".join(f"  {line.strip()[:200]}" for line in str(error).splitlines()[1:4])
        cure = "Restore the model that it was trained with, or start a new run."
        raise ResumeError(f"The checkpoint's weights don't fit the model:\n{found}\n{cure}") from None


def _make_room(model: nn.Module, weights: dict[str, Any]) -> None:
    """A buffer may have grown, or been made, since the model was built; and 16-bit weights been converted."""
    device = next(model.parameters(), torch.empty(0)).device
    for path, layer in model.named_modules():
        for name, own in (*layer._parameters.items(), *layer._buffers.items()):
            saved = weights.get(f"{path}.{name}".lstrip("."))
            if not isinstance(saved, Tensor) or is_lazy(own) or is_sharded(own):
                continue
            if name in layer._buffers and (own is None or own.shape != saved.shape):
                layer._buffers[name] = saved.to(device if own is None else own.device, copy=True)
            elif own is not None and own.dtype in SIXTEEN_BITS and saved.dtype is torch.float32:
                own.data = own.data.float()
