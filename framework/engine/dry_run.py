"""Calls the task before training: to initialise lazy layers, and to check that its loss can be split."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from framework.data.batching import MicroBatchInfo
from framework.engine.batch_norm import is_batch_norm, uses_batch_statistics
from framework.engine.devices import move_to_device, non_persistent_buffers, seeded_on
from framework.engine.distributed import Fsdp, Ranks, collectives_so_far, local_tensor
from framework.engine.model_state import BufferBackup, tensors_in
from framework.engine.precision import tf32_flags
from framework.engine.update import as_count
from framework.host.errors import SettingError
from framework.loader.rng import Generators, derive_seed
from framework.loader.tree import fields_of
from framework.tasks.base import as_result, members_of, modules_of

MAX_BYTES_COPIED = 2**28
# The samples that a loss is compared on, and how often a mismatch must recur under other seeds.
MAX_SAMPLES, _REPEATS = 16, 3
# A difference up to this is rounding.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2e-5, 2e-6
_NOISE = re.compile(r"randn?(_like)?|(normal|uniform|exponential)_?")
_CHOICES = re.compile(r"rand.*|(bernoulli|multinomial|poisson|gumbel_softmax)_?")
# In place of noise. As a draw from 0 to 1, it masks a token at the usual rates.
_FIXED_NOISE = 0.1


def initialize_lazy_layers(
    model: nn.Module, task: Any, batch: Callable[[], Any], device: torch.device
) -> None:
    """Give lazy layers the weights that one process would draw in its first step: ranks need them sooner."""

    def lazy() -> list[str]:
        return [name for name, one in (*model.named_parameters(), *model.named_buffers()) if is_lazy(one)]

    if not lazy():
        return
    modes, trial = {layer: layer.training for layer in model.modules()}, task_copy(task, model)
    # Any error comes again in the first step, where it is reported with its samples.
    with suppress(Exception), torch.no_grad():
        (members_of(trial).evaluate or trial.loss)(model.eval(), move_to_device(batch(), device))
    if lazy() and members_of(task).step:
        with suppress(Exception):
            trial.step(model, move_to_device(batch(), device), lambda *_, **__: None)
    for layer, training in modes.items():
        layer.training = training


def require_sizes(model: nn.Module) -> None:
    """Refuse a model that still has lazy parameters."""
    for name in (name for name, one in model.named_parameters() if is_lazy(one)):
        problem = (
            f"has {name}, whose size a trial in eval mode did not determine, and ranks need it before a step"
        )
        raise SettingError("model.name", f"{problem}. Give its layer a size, or set run.processes=1.")


class Comparison(NamedTuple):
    """The loss on some samples as one batch, and as the weighted mean of smaller batches."""

    samples: int
    whole: float
    # Of the split that is furthest from the whole.
    in_parts: float
    tolerance: float
    has_count: bool
    # It chose among its samples at random, or called on other ranks, so that the two need not agree.
    is_exempt: bool
    draws_noise: bool
    # It is a mean over class weights, which the samples can't show, as theirs are all the same.
    hides_weights: bool

    @property
    def differs(self) -> bool:
        agrees = abs(self.whole - self.in_parts) <= self.tolerance
        agrees &= self.has_count or not self.hides_weights
        return math.isfinite(self.whole) and not (agrees or self.is_exempt)

    def is_repeated_by(self, other: "Comparison | None") -> bool:
        def is_close(one: float, two: float) -> bool:
            return abs(one - two) <= self.tolerance / 4 or (math.isnan(one) and math.isnan(two))

        return (
            other is not None
            and is_close(self.whole, other.whole)
            and is_close(self.in_parts, other.in_parts)
        )


@dataclass
class SplitCheck:
    """Finds out whether splitting a batch over ranks or accumulation steps would change the result."""

    model: nn.Module
    task: Any
    collate: Callable[[list[Any]], Any]
    ranks: Ranks
    fsdp: Fsdp | None
    accumulates: bool
    # The size of a micro-batch in training.
    size: int

    def mismatch(self, samples: list[Any]) -> Comparison | None:
        """Compare the loss on the whole and in parts. None if they agree, or can't be compared.

        All ranks call this, with the same samples.
        """
        # Try eval mode; then fewer samples, for less memory; then train mode, for a task that needs it.
        fewer = samples[: max(2, self.size)]
        trials = [(samples, False), (fewer, False), (samples, True)]
        for some, training in [(samples, True), (fewer, True)] if members_of(self.task).evaluate else trials:
            if len(some) > 1 and (first := self._compare(some, training, 0, by_rows=False)):
                break
        else:
            return None
        # A collate that draws, as for MixUp or masked tokens, can still be compared on one batch's rows.
        for by_rows in False, True:
            found = self._compare(some, training, 0, by_rows) if by_rows else first
            if found is None or not found.differs:
                return None
            again = (self._compare(some, training, derive_seed(n), by_rows) for n in range(_REPEATS))
            if all(map(found.is_repeated_by, again)):
                return found
        return None

    def what_changes_buffers(self, samples: list[Any]) -> Literal["calls", "samples"] | None:
        """Whether a buffer changes with each call, as spectral norm's, or with the samples, as a codebook.

        BatchNorm's buffers are left out.
        """

        def after(*batches: list[Any]) -> dict[str, Tensor]:
            with preserved(self.model, self.task) as weights:
                # Spectral norm's vectors may have converged, and move only once training changes the weights.
                with seeded_on(self.ranks.device, 0):
                    for weight in (one for one in weights if one.ndim > 1 and one.is_floating_point()):
                        weight.mul_(1 + torch.randn_like(weight) / 10)
                for batch in batches:
                    self._result(self._collated(batch, 0), True, 0, _NoRandomness(), keeps_buffers=True)
                return {name: one.clone() for name, one in _stored_buffers(self.model)}

        def changed(one: dict[str, Tensor], other: dict[str, Tensor]) -> set[str]:
            both = (name for name in one if name in other and one[name].shape == other[name].shape)
            return {name for name in both if not torch.allclose(one[name], other[name], 0, 0, equal_nan=True)}

        found: Literal["calls", "samples"] | None = None
        first, second, collectives = samples[:2], samples[2:4] or samples[:1], self._collectives()
        with suppress(Exception):
            # A cache stays as it is once it has been filled.
            if changing := changed(after(first), twice := after(first, first)):
                follows = changing & changed(twice, after(first, second))
                found = "samples" if follows and self._collectives() == collectives else "calls"
        return self.ranks.gather(found)[0]

    def _compare(self, samples: list[Any], training: bool, seed: int, by_rows: bool) -> Comparison | None:
        found = None
        # An error comes again in the first step, where it is reported with its samples.
        with suppress(Exception), preserved(self.model, self.task) as weights, tf32_flags("fp32"):
            with seeded_on(self.ranks.device, 0):
                # With a last layer of zeros, every sample would have the same loss.
                for weight in (one for one in weights if one.ndim > 1 and one.is_floating_point()):
                    weight.copy_(weight.where(weight.any(), torch.randn_like(weight) / 50))
            found = self._losses(samples, training, seed, by_rows)
        return self.ranks.gather(found)[0]

    def _losses(self, samples: list[Any], training: bool, seed: int, by_rows: bool) -> Comparison:
        total, mode, collectives = len(samples), _NoRandomness(), self._collectives()
        whole = self._collated(samples, 0 if by_rows else seed)
        if by_rows and any(one.ndim and len(one) != total for one in tensors_in(whole)):
            raise ValueError("The batch has no rows.")

        def loss_of(rows: slice) -> tuple[float, float, bool]:
            batch = rows_of(whole, total, rows) if by_rows else self._collated(samples[rows], seed)
            result, size = self._result(batch, training, seed, mode), len(samples[rows])
            count = as_count(result.get("count"), MicroBatchInfo(size, total, True), on_host=True)
            return float(result["loss"].detach()), size if count is None else float(count), count is not None

        loss, _, has_count = loss_of(slice(None))
        means, scale, hides_weights = [], abs(loss), mode.has_met_even_weights
        for split in self._splits(total):
            parts = [(value, count) for value, count, _ in map(loss_of, split) if count]
            means.append(sum(value * count for value, count in parts) / sum(count for _, count in parts))
            scale = max([scale, *(abs(value) for value, _ in parts if math.isfinite(value))])
        furthest = max(means, key=lambda mean: abs(mean - loss) if math.isfinite(mean) else math.inf)
        tolerance = _ABSOLUTE_ROUNDING + scale * max(_RELATIVE_ROUNDING, 4 * mode.coarsest_rounding)
        # Such as a contrastive loss that gathers all ranks' features. Accumulation would still change it.
        gathers = self._collectives() != collectives and not self.accumulates
        is_exempt, draws_noise = mode.has_chosen or gathers, mode.has_drawn_noise
        return Comparison(total, loss, furthest, tolerance, has_count, is_exempt, draws_noise, hides_weights)

    def _splits(self, total: int) -> Iterator[list[slice]]:
        """The smallest parts, and two uneven ones. No part has one sample unless training's do."""
        least = 1 if self.size == 1 or total < 4 else 2
        starts = range(0, total - least + 1, least)
        yield [slice(start, start + least if start != starts[-1] else total) for start in starts]
        if (middle := total // 3) >= least:
            yield [slice(0, middle), slice(middle, total)]

    def _collated(self, samples: list[Any], seed: int) -> Any:
        generators = Generators([("collate", self.collate)])
        rewind = generators.bookmark()
        try:
            generators.seed(seed)
            return task_copy(self.collate, self.model)(copy.deepcopy(samples))
        finally:
            rewind()

    def _result(
        self, batch: Any, training: bool, seed: int, mode: "_NoRandomness", keeps_buffers: bool = False
    ) -> dict[str, Any]:
        task, device = task_copy(self.task, self.model), self.ranks.device
        parts = _all_modules(self.model, task)
        for layer in parts.modules():
            layer.training &= training and not uses_batch_statistics(layer)
        attributes = {k: v for k, v in getattr(task, "__dict__", {}).items() if not isinstance(v, nn.Module)}
        generators = Generators([("task", attributes)])
        batch, rewind = move_to_device(batch, device), generators.bookmark()
        buffers = BufferBackup(parts)
        buffers.save()
        try:
            with seeded_on(device, seed), torch.set_grad_enabled(training and not self.fsdp):
                generators.seed(seed)
                with mode:
                    loss = partial(task.loss, self.model, batch)
                    return as_result(self.fsdp.run(self.model, loss) if self.fsdp else loss())
        finally:
            rewind()
            if not keeps_buffers:
                buffers.restore()
            if self.fsdp:
                self.fsdp.release(self.model)

    def _collectives(self) -> int:
        """How many collectives the default group has run. FSDP runs its own."""
        return collectives_so_far() if self.ranks.size > 1 and not self.fsdp else 0


def has_stored_buffers(model: nn.Module) -> bool:
    return next(_stored_buffers(model), None) is not None


def _stored_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The float buffers in the state_dict, other than BatchNorm's."""
    for path, layer in model.named_modules():
        left_out = non_persistent_buffers(layer)
        for name, one in () if is_batch_norm(layer) else layer.named_buffers(path, recurse=False):
            if one.is_floating_point() and not one.is_sparse and name.rpartition(".")[2] not in left_out:
                yield name, one


class _NoRandomness(TorchFunctionMode):
    """Turns off dropout, noise and batch statistics wherever they are called, and records what it can't."""

    has_chosen = has_drawn_noise = has_met_even_weights = False
    coarsest_rounding = 0.0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and args:
            return args[0]
        if "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        if function is F.batch_norm and kwargs["training"]:
            ones = (kwargs["weight"] if kwargs["weight"] is not None else args[0]).new_ones(args[0].shape[1])
            args, kwargs["training"] = (args[0], 0 * ones, ones), False
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            # A single number, as for LayerDrop, shows by a change of seed whether it matters.
            if result.ndim and _NOISE.fullmatch(name):
                self.has_drawn_noise = True
                result.detach().fill_(_FIXED_NOISE)
            elif result.numel() > 1 and _CHOICES.fullmatch(name):
                self.has_chosen = True
            if function in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction") == "mean":
                self.has_met_even_weights |= _are_even(kwargs.get("weight"), args[1])
            if result.is_floating_point() and result.element_size() < 4:
                self.coarsest_rounding = max(self.coarsest_rounding, torch.finfo(result.dtype).eps)
        return result


def _are_even(weights: Tensor | None, labels: Tensor) -> bool:
    """Whether classes differ in weight, and these labels don't. Weights are used where a class is rare."""
    if weights is None or labels.is_floating_point():
        return False
    of_labels = weights[labels[(labels >= 0) & (labels < len(weights))].long()]
    return len(of_labels.unique()) < 2 <= len(weights.unique())


# Helpers that leave the model, the task and the batch as they were


def _all_modules(model: nn.Module, task: Any) -> nn.ModuleList:
    return nn.ModuleList([model, *([task] if isinstance(task, nn.Module) else modules_of(task))])


@contextmanager
def preserved(model: nn.Module, task: Any) -> Iterator[list[Tensor]]:
    """Restore modes, attributes, hooks, buffers and weights after the block.

    Of a large model only the smallest weights are restored. It yields those.
    """
    parts = _all_modules(model, task)
    held = [
        (layer, {k: v.copy() if isinstance(v, dict | list | set) else v for k, v in vars(layer).items()})
        for layer in parts.modules()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    modes = {layer: layer.training for layer in parts.modules()}
    weights, room = [], MAX_BYTES_COPIED
    for one in sorted(
        (local_tensor(one.detach()) for one in model.parameters() if not is_lazy(one)), key=torch.numel
    ):
        if (room := room - one.numel() * one.element_size()) >= 0:
            weights.append((one, one.clone()))
    buffers = BufferBackup(parts)
    buffers.save()
    try:
        yield [one for one, _ in weights]
    finally:
        for layer, attributes in held:
            now = vars(layer)
            for name in now.keys() - attributes.keys():
                del now[name]
            for name, value in attributes.items():
                # In place: a hook's handle refers to its dict.
                if isinstance(value, dict) and type(now.get(name)) is type(value):
                    now[name].clear()
                    now[name].update(value)
                elif not (isinstance(value, list | set) and _has_same(now.get(name), value)):
                    now[name] = value
        for layer, training in modes.items():
            layer.training = training
        buffers.restore()
        for one, before in weights:
            one.copy_(before)


def _has_same(now: Any, before: list[Any] | set[Any]) -> bool:
    return type(now) is type(before) and list(map(id, now)) == list(map(id, before))


def task_copy(task: Any, model: nn.Module) -> Any:
    """A deep copy of the task that shares all weights, as they may be a large teacher's."""
    shared = [model, *model.modules(), *(one for part in modules_of(task) for one in part.parameters())]
    return _copied(task, {id(one): one for one in shared}, is_task=True)


def _copied(value: Any, memo: dict[int, Any], is_task: bool = False) -> Any:
    """Deep-copy what can be. What can't, such as an open file, is shared, and its neighbours are copied."""
    with suppress(Exception):
        # A copy that fails leaves its unfinished parts in the memo.
        duplicate = copy.deepcopy(value, tried := dict(memo))
        memo |= tried
        return duplicate
    if not (is_task or isinstance(value, dict)):
        return value
    duplicate = memo[id(value)] = copy.copy(value)
    held = duplicate if isinstance(duplicate, dict) else getattr(duplicate, "__dict__", {})
    if duplicate is not value:
        held.update({name: _copied(one, memo) for name, one in held.items()})
    return duplicate


def lists_of_samples(batch: Any, count: int) -> list[Any]:
    """The parts of a batch of `count` that have an entry for each sample, as images of different sizes do."""
    lists = [one for one in fields_of(batch).values() if isinstance(one, list | tuple) and len(one) == count]
    # A list may also hold several views of the whole batch, each with a row for each sample.
    has_dicts = any(isinstance(entry, Mapping) for one in lists for entry in one)
    return lists if has_dicts or any(one.shape[:1] != (count,) for one in tensors_in(lists)) else []


def rows_of(batch: Any, count: int, rows: slice | list[int], listed: list[Any] | None = None) -> Any:
    """A copy of some rows of a batch that has `count` rows."""
    listed = lists_of_samples(batch, count) if listed is None else listed
    if any(batch is one for one in listed):
        return [
            host_copy(one) for one in (batch[rows] if isinstance(rows, slice) else [batch[n] for n in rows])
        ]
    if isinstance(batch, Tensor):
        return (batch[rows] if batch.shape[:1] == (count,) else batch).clone()
    if isinstance(batch, Mapping):
        return {name: rows_of(part, count, rows, listed) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == count and all(isinstance(one, str) for one in batch):
            return batch[rows] if isinstance(rows, slice) else [batch[row] for row in rows]
        parts = [rows_of(part, count, rows, listed) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else parts
    return batch


def host_copy(value: Any) -> Any:
    """A deep copy on the CPU."""
    # deepcopy would take all of the storage that a tensor is a view of.
    copies = {id(one): one.detach().to("cpu", copy=True) for one in tensors_in(value)}
    return move_to_device(copy.deepcopy(value, copies), torch.device("cpu"))
