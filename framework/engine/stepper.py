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
from framework.engine.built_in_tasks import BuiltInTask, Classification
from framework.engine.debugging import BatchChecks
from framework.engine.devices import move
from framework.engine.faults import Guard
from framework.engine.optimizer_state import given_settings
from framework.engine.precision import NOTHING, Amp
from framework.engine.ranks import Ranks
from framework.engine.replicas import check_reduced, ddp_can_reduce, replicated
from framework.engine.schedules import Rates
from framework.engine.sharding import Sharding, unfit
from framework.engine.tally import Entry, Tally, entries_of
from framework.engine.tasks import as_result
from framework.engine.updater import NotFiniteError, Updater, clear_gradients, parameters_of
from framework.host.errors import SettingError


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
        self._take = self._plain_step
        if callable(getattr(task, "step", None)):
            if config.training.accumulation_steps > 1:
                raise SettingError("training.accumulation_steps", "must be 1 for a task with its own step.")
            ranks.copy_from_main([*model.parameters(), *model.buffers()])
            self._take = self._tasks_own_step
            return
        for optimizer in optimizers.values() if sharding else ():
            if _needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor | torch.optim.Rprop):
                raise unfit(f"{type(optimizer).__name__} needs whole weights", "another optimiser")
        if any(map(_needs_closure, optimizers.values())):
            if amp.is_scaled or len(optimizers) > 1:
                problem = "evaluates the loss several times a step, so it must be the only optimiser"
                raise SettingError("training.optimizer.name", f"{problem}, in fp32 or bf16.")
            self._take = self._closure_step
        if self._averages_by_hand:
            ranks.copy_from_main([*model.parameters(), *model.buffers()])
        self._wrap_for_ranks()

    def step(self, number: int, parts: Iterable[Part], tally: Tally) -> bool:
        """False if it was skipped, as it is on all ranks when any meets a number that isn't finite."""
        self.begin(number, parts)
        return self.finish(tally)

    def begin(self, number: int, parts: Iterable[Part]) -> None:
        """Gives the device the whole step. Nothing may read or save the model before `finish`."""
        self.rates.set(number)
        if self._ranks.size > 1 and not self._ddp:
            # As DDP does: only the main rank's are saved.
            self._ranks.copy_from_main(self._model.buffers())
        self.guard.buffers.remember()
        self.unfinished = number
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
            return False
        tally.extend(self._entries)
        self.guard.buffers.note_good_step()
        self.unfinished = self.checks.finding = None
        return True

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
        for batch, share in parts:
            batch = move(batch, self._ranks.device)
            with self._ddp.no_sync() if self._ddp and not share.last else NOTHING:
                with self._amp.autocast():
                    result = as_result(loss_of(batch))
                self._scaled(result["loss"], share).backward()
            result["loss"] = result["loss"].detach()
            entries += entries_of(result, share.samples, self._is_built_in)
            losses.append(result["loss"])
        if self._ddp:
            check_reduced(self._ddp)
        elif self._averages_by_hand:
            self._ranks.average_gradients([one for one in self._model.parameters() if one.requires_grad])
        return entries, losses

    def _scaled(self, loss: Tensor, share: Share) -> Tensor:
        """Ranks' gradients are averaged, so this weight makes theirs the mean over the global batch."""
        weight = share.samples * self._ranks.size / share.total
        weighted = loss if weight == 1 else loss * weight
        return self._amp.scaler.scale(weighted) if self._amp.is_scaled else weighted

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

        def update(loss: Tensor, optimizer: str | Optimizer | None = None) -> None:
            chosen = self._chosen(optimizer)
            parameters = [parameter for parameter in parameters_of(chosen) if parameter.requires_grad]
            with self._amp.autocast(enabled=False):
                self._scaled(loss.mean(), share).backward(inputs=parameters)
                self._ranks.average_gradients(parameters)
                self.updater.update_now([loss.detach()], chosen)

        # No cache: weights change inside this block, and their cast copies would go stale.
        with self._amp.autocast(cache=False):
            returned = self._task.step(self._model, move(batch, self._ranks.device), update)
        return entries_of(as_result(returned), share.samples)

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
