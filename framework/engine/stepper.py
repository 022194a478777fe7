"""One optimisation step from this rank's shards of a global batch."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from framework.config.schema import Config
from framework.data.plan import Share
from framework.data.shards import Part
from framework.engine.batch_norm import SyncedBatchNorm
from framework.engine.buffers import share_buffers
from framework.engine.built_in_tasks import BuiltInTask, Classification
from framework.engine.debugging import BatchChecks
from framework.engine.devices import move
from framework.engine.faults import Guard
from framework.engine.loss_weights import Count, LossWeights, as_count, without_nan_gradients
from framework.engine.optimizer_modes import OptimizerModes
from framework.engine.optimizer_state import given_settings
from framework.engine.precision import NOTHING, Amp
from framework.engine.ranks import Ranks
from framework.engine.replicas import check_reduced, ddp_can_reduce, replicated
from framework.engine.schedules import Rates
from framework.engine.sharding import Sharding, unfit
from framework.engine.tally import Entry, Tally, entries_of
from framework.engine.task_weights import TaskWeights, modules_of
from framework.engine.tasks import as_result
from framework.engine.updater import NotFiniteError, Updater, clear_gradients, parameters_of
from framework.host.errors import SettingError
from framework.loader.keys import bookmark_globals
from framework.loader.sizing import array_bytes

MOST_BYTES_OF_TASK = 2**20


class Stepper:
    def __init__(
        self,
        config: Config,
        model: nn.Module,
        task: Any,
        optimizers: dict[str, Optimizer],
        schedule: Callable[[int], float],
        amp: Amp,
        ranks: Ranks,
        sharding: Sharding | None,
    ) -> None:
        self.optimizers, self.sharding = optimizers, sharding
        self.task_weights = TaskWeights(task, model, optimizers.values())
        self.modes = OptimizerModes(optimizers.values())
        # Whether the latest step was left out because the task counted nothing in its batch.
        self.was_empty = False
        self.given = given_settings(optimizers)
        self.guard = Guard(model, ranks)
        self.updater = Updater(self.guard, amp, ranks, config.training.clip_grad_norm)
        self.rates = Rates(optimizers.values(), schedule)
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
            raise unfit(f"the task holds the parameter {name}", "move it into the model")
        for optimizer in optimizers.values() if sharding else ():
            if _needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor | torch.optim.Rprop):
                raise unfit(f"{type(optimizer).__name__} needs whole weights", "another optimiser")
        if any(map(_needs_closure, optimizers.values())):
            if amp.is_scaled or len(optimizers) > 1:
                problem = "evaluates the loss several times a step, so it must be the only optimiser"
                raise SettingError("training.optimizer.name", f"{problem}, in fp32 or bf16.")
            self._take = self._closure_step
        if self._averages_by_hand:
            ranks.copy_from_main(model.parameters())
        self._wrap_for_ranks()

    def step(self, number: int, parts: Iterable[Part], tally: Tally) -> bool:
        """False if it was skipped, as it is on all ranks when any meets a number that isn't finite."""
        self.begin(number, parts)
        return self.finish(tally)

    def begin(self, number: int, parts: Iterable[Part]) -> None:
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

    def finish(self, tally: Tally) -> bool:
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
        rewind_globals = bookmark_globals()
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
            self._ddp = replicated(self._model, partial(self._task.loss, self._model), self._find_unused)

    def _plain_step(self, parts: Iterable[Part]) -> list[Entry]:
        entries, losses = self._accumulate(parts)
        self.updater.update(losses, list(self.optimizers.values()))
        return entries

    def _accumulate(self, parts: Iterable[Part]) -> tuple[list[Entry], list[Tensor]]:
        """Returns what the task gave, and each shard's loss."""
        self._wrap_for_ranks()
        loss_of = self._ddp or partial((self.sharding or self._task).loss, self._model)
        entries, losses = [], []
        self._weights.start()
        for batch, share in parts:
            batch = move(batch, self._ranks.device)
            with (
                self._ddp.no_sync() if self._ddp and not share.last else NOTHING,
                self._batch_norm.active(share.weight) if self._batch_norm else NOTHING,
            ):
                with self._amp.autocast():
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
        self, loss: Tensor, given: Any, share: Share, inputs: list[Tensor] | None = None
    ) -> Count | None:
        """`given` is the task's count, which is returned as it was used."""
        # Only our own losses are known to have finite gradients where they count nothing.
        count = as_count(given, share, on_host=self._is_split and not self._is_built_in)
        if isinstance(count, float) and not count:
            without_nan_gradients(loss)
        weight = self._weights.weight(count, share)
        weighted = loss * weight if isinstance(weight, Tensor) or weight != 1 else loss
        (self._amp.scaler.scale(weighted) if self._amp.is_scaled else weighted).backward(inputs=inputs)
        return count

    def _closure_step(self, parts: Iterable[Part]) -> list[Entry]:
        """For L-BFGS, which evaluates the same batch as often as it likes."""
        (optimizer,), kept, results = self.optimizers.values(), list(parts), []

        def evaluate() -> float:
            optimizer.zero_grad()
            entries, losses = self._accumulate(kept)
            self.updater.check(losses, [optimizer])
            self.updater.clip([optimizer])
            results.append(entries)
            (tally := Tally()).extend(entries)
            return tally.means(self._ranks, "train")["train/loss"]

        # It moves the weights between evaluations, any of which may be the one that is not finite.
        before = [(one, one.detach().clone()) for one in parameters_of([optimizer])]
        state = {parameter: copy.deepcopy(values) for parameter, values in optimizer.state.items()}
        try:
            optimizer.step(evaluate)
        except NotFiniteError:
            for parameter, value in before:
                parameter.detach().copy_(value)
            optimizer.state.clear()
            optimizer.state.update(state)
            raise
        return results[0]

    def _tasks_own_step(self, parts: Iterable[Part]) -> list[Entry]:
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
            self._amp.autocast(cache=False),
            self._batch_norm.active(share.weight) if self._batch_norm else NOTHING,
        ):
            result = as_result(self._task.step(self._model, move(batch, self._ranks.device), update))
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


def lone_sample_error() -> SettingError:
    problem = "is too small: in a process or accumulation step, BatchNorm would get a single sample"
    return SettingError("training.batch_size", f"{problem}. Raise it, or have fewer of those.")


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
