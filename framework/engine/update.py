"""The backward pass and the weight update: accumulate, unscale, check for NaN, clip and step.

Under fp16, gradients that overflow are no error: the update is skipped, and the loss scale is halved.
They count as one only when the scale is too low to be their cause.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from framework.data.batching import MicroBatchInfo
from framework.engine.callbacks import Run
from framework.engine.devices import check_non_finite_and_unscale, foreach_mul, sparse_values
from framework.engine.distributed import Parallelism, Ranks, fsdp_error, local_tensor, whole
from framework.engine.model_state import BufferBackup
from framework.engine.optim import clear_gradients, parameters_of, ready_to_fuse, step_fused
from framework.engine.precision import MixedPrecision
from framework.host.errors import RunError, SettingError
from framework.host.resources import span
from framework.tasks.base import as_result, members_of

# What a loss is a mean over. It is a tensor only on a GPU, where reading it would be a sync.
LossCount = float | Tensor

NOT_FINITE_HINT = "Lower training.optimizer.lr, set training.clip_grad_norm, or look for NaN in the data."
FIX_DATA_HINT = "Fix that data, or leave it out of data.source."
_MIN_LOSS_SCALE = 1
# What torch adds to the norm before it divides by it.
_CLIP_EPSILON = 1e-6


class NotFiniteError(Exception):
    """Skips the current step, for NaN, Inf or a batch whose count is 0. All ranks raise it together."""


class GradientAccumulator:
    """Runs each micro-batch's backward pass, weighted so that the gradients are those of the whole batch.

    The whole batch's count is known only at its last micro-batch. So gradients are divided by the count so
    far, and rescaled as it grows. An undivided sum could overflow under fp16.
    """

    def __init__(self, run: Run, amp: MixedPrecision, ranks: Ranks, syncs_every_backward: bool) -> None:
        """`syncs_every_backward`: ranks then exchange gradients in each, and need the same divisor."""
        self._optimizers, self._amp, self._ranks, self._syncs_every_backward = (
            run.optimizers,
            amp,
            ranks,
            syncs_every_backward,
        )
        self._is_split = ranks.size * run.config.training.accumulation_steps > 1
        self._has_standard_loss = members_of(run.task).has_standard_loss
        # Whether the task returns a count. Ranks add theirs up, so all must know.
        self._has_count: bool | None = None
        self.start()

    def start(self) -> None:
        """Begin a new batch."""
        self._losses: list[Tensor] = []
        self._own_count: LossCount = 0.0
        self._divisor: LossCount | None = None
        # The count over all ranks, after the last micro-batch. None if the task returns no count.
        self._total: LossCount | None = None

    def backward(self, result: dict[str, Any], info: MicroBatchInfo) -> LossCount | None:
        """Backpropagate the task's `result`, and detach its loss. Return the micro-batch's count."""
        given = result.get("count")
        if self._has_count is None:
            self._has_count = bool(self._ranks.all_reduce_max(given is not None)[0])
        if self._is_split and (given is not None) != self._has_count:
            raise SettingError("task.name", "returned a count for some batches only. Return it for all.")
        count = self.weighted_backward(result["loss"], given, info)
        result["loss"] = loss = result["loss"].detach()
        if isinstance(count, Tensor):
            self._losses.append(loss.where(count > 0, 0) if self._is_split else loss)
        elif count != 0:
            self._losses.append(loss)
        return count

    def weighted_backward(
        self, loss: Tensor, given_count: Any, info: MicroBatchInfo, inputs: list[Tensor] | None = None
    ) -> LossCount | None:
        # A user's loss may have NaN gradients when its count is 0, so read its count on the host.
        count = as_count(given_count, info, on_host=self._is_split and not self._has_standard_loss)
        if isinstance(count, float) and not count:
            _clear_nan_gradients(loss)
        weight = self._weigh_and_rescale(count, info)
        weighted = loss * weight if isinstance(weight, Tensor) or weight != 1 else loss
        with span("step", "backward"):
            (self._amp.scaler.scale(weighted) if self._amp.is_scaled else weighted).backward(inputs=inputs)
        return count

    def finish(self) -> list[Tensor]:
        """Return the losses that must be finite for the update to be made."""
        # A batch that counts nothing is skipped like one with NaN. On a GPU, 1 / 0 does that with no sync.
        if isinstance(self._total, Tensor):
            self._losses.append(self._total.reciprocal())
        elif self._total == 0:
            raise NotFiniteError
        return self._losses

    def counted_nothing(self) -> bool:
        """Whether the whole batch's count was 0. It waits for a GPU."""
        return self._total is not None and not self._total

    def _weigh_and_rescale(self, count: LossCount | None, info: MicroBatchInfo) -> LossCount:
        """Return the factor on this micro-batch's loss, and rescale the gradients if the divisor has changed.

        At the last micro-batch, the divisor is the count of all ranks over their number, as their gradients
        get averaged. Before that, it is an estimate. All ranks call this together.
        """
        ranks = self._ranks
        if count is None:
            return info.samples * ranks.size / info.total
        divisor = self._own_count = count if self._divisor is None else self._own_count + count
        if info.last or (self._syncs_every_backward and not self._has_standard_loss):
            self._total = ranks.add_up(self._own_count)
            if ranks.size == 1 and self._divisor is None:
                return 1.0
            divisor = self._total / ranks.size
        elif self._has_standard_loss:
            divisor = info.total / ranks.size
        # 1 in place of 0, with no `if`: on a GPU the divisor is a tensor, and testing it would be a sync.
        before, self._divisor = self._divisor, divisor + (divisor == 0)
        if before is not None:
            self._rescale(before / self._divisor)
        return count / self._divisor

    def _rescale(self, factor: LossCount) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            with torch.no_grad():
                if gradients := list(map(_local_values, _gradients_of(self._optimizers.values()))):
                    foreach_mul(gradients, factor)


def as_count(given: Any, info: MicroBatchInfo, on_host: bool = False) -> LossCount | None:
    """Validate the `count` that a task returned, and weight it for repeated or stand-in samples."""
    if given is None:
        return None
    count: LossCount
    if isinstance(given, Tensor) and not (on_host or given.is_cpu) and given.numel() == 1:
        count = given.detach().reshape(()).float()
    else:
        try:
            count = float(given.detach() if isinstance(given, Tensor) else given)
        except (TypeError, ValueError, RuntimeError):
            count = math.nan
        if not 0 <= count < math.inf:
            hint = "Return one number, 0 or more: what the loss is a mean over, such as the tokens."
            raise SettingError("task.name", f"returned {str(given)[:60]} as the count. {hint}")
    return count if info.weight == 1 else count * info.weight


def _clear_nan_gradients(loss: Tensor) -> None:
    """For a loss of weight 0. A mean over nothing is 0 / 0, and zero times its gradient is still NaN.

    Its backward pass must run, as other ranks take part. So each NaN is cleared where it arises.
    """
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        # A leaf's node has no inputs, and outlives this graph.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_nan_to_zero)
            waiting += [following for following, _ in node.next_functions]


def _nan_to_zero(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(one if one is None or one.is_sparse else one.nan_to_num(0.0, 0.0, 0.0) for one in gradients)


class Updater:
    """Steps the optimisers, unless a loss, a gradient or a BatchNorm statistic is NaN or Inf."""

    def __init__(self, run: Run, amp: MixedPrecision, ranks: Ranks, buffers: BufferBackup) -> None:
        self.optimizers, self.amp, self.ranks = run.optimizers, amp, ranks
        self._model, self._buffers = run.model, buffers
        self._max_norm = run.config.training.clip_grad_norm
        # For the logs: the norm of each gradient that was clipped in this step, and its weight in the mean.
        self.norms: list[tuple[Tensor, LossCount]] = []
        self._flag = NonFiniteFlag(ranks)
        self._flag_is_unread = False
        # Whether the loss scaler has seen gradients that it has not yet updated its scale for.
        self._has_unscaled = False

    def update(self, losses: list[Tensor]) -> None:
        """Check, clip and step. Fused kernels skip a bad step on the device: ask `was_skipped` later."""
        optimizers = list(self.optimizers.values())
        gradients = ready_to_fuse(optimizers, self.ranks.device)
        if gradients is None:
            self.update_now(losses, optimizers)
            return
        norm = None
        if self._max_norm is not None and self.ranks.device.type == "cpu" and not self.amp.is_scaled:
            # A finite norm shows that every gradient is finite, which saves a pass over them.
            norm = nn.utils.get_total_norm(gradients)
            gradients = [] if norm.isfinite() else gradients
        with span("step", "checks and the rest"):
            found_inf = self._check_on_device(losses, gradients, optimizers)
        self._clip(optimizers, norm)
        for optimizer in optimizers:
            step_fused(optimizer, found_inf)
        clear_gradients(optimizers)

    def was_skipped(self) -> bool:
        """Whether the device skipped the latest update for NaN or Inf. Call it once after each `update`."""
        is_unread, self._flag_is_unread = self._flag_is_unread, False
        was_bad = is_unread and self._flag.read()
        self._update_scale(was_bad)
        return was_bad

    def update_now(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """For any optimiser. It waits for the device once, and raises NotFiniteError for a bad step."""
        with span("step", "checks and the rest"):
            is_finite = self._check_on_host(losses, optimizers)
        if is_finite:
            with span("step", "optimiser"):
                self._clip(optimizers)
                for optimizer in optimizers:
                    optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        self._update_scale(was_bad=False)

    def update_with_closure(self, evaluate: Callable[[], float]) -> None:
        """For L-BFGS. `evaluate` runs forward, backward and `check_and_clip`, and returns the loss."""
        (optimizer,) = self.optimizers.values()

        def closure() -> float:
            optimizer.zero_grad()
            return evaluate()

        # It moves the weights between evaluations, any of which may be the one that is not finite.
        weights = [(one, one.detach().clone()) for one in parameters_of([optimizer])]
        state = {parameter: copy.deepcopy(values) for parameter, values in optimizer.state.items()}
        try:
            with span("step", "optimiser"):
                optimizer.step(closure)
        except NotFiniteError:
            for parameter, value in weights:
                parameter.detach().copy_(value)
            optimizer.state.clear()
            optimizer.state.update(state)
            raise

    def check_and_clip(self, losses: list[Tensor]) -> None:
        optimizers = list(self.optimizers.values())
        self._check_on_host(losses, optimizers)
        self._clip(optimizers)

    def check_weights(self, step: int) -> None:
        """Raise if a weight is NaN or Inf, so that it is never saved."""
        trained = [one for one in self._model.parameters() if one.requires_grad and not is_lazy(one)]
        if not all(_are_finite(self.ranks, [*trained, *self._buffers.statistics()])):
            problem = f"The weights are not finite after step {step}, and were not saved"
            raise RunError(f"{problem}. {NOT_FINITE_HINT}")

    def _check_on_device(
        self, losses: list[Tensor], gradients: list[Tensor], optimizers: list[Optimizer]
    ) -> Tensor:
        """Return 1 on the device if the update must be skipped."""
        self._flag_is_unread = True
        forward = losses + self._buffers.statistics()
        if not self.amp.is_scaled:
            return self._flag.check(gradients, forward)
        self._unscale(optimizers)
        # The same on every rank, as their gradients have been averaged.
        overflowed = self._flag.check_locally(gradients)
        is_bad = self._flag.check([], [*forward, self._inf_if_scale_is_low().where(overflowed.bool(), 0)])
        return torch.maximum(is_bad, overflowed)

    def _check_on_host(self, losses: list[Tensor], optimizers: list[Optimizer]) -> bool:
        """Raise NotFiniteError for a bad step. Return False for a mere overflow under fp16."""
        self._unscale(optimizers)
        forward, gradients = losses + self._buffers.statistics(), _gradients_of(optimizers)
        if self.amp.is_scaled:
            scale = [self._inf_if_scale_is_low()]
            is_finite, fits, can_scale_down = _are_finite(self.ranks, forward, gradients, scale)
        else:
            (is_finite,), fits, can_scale_down = _are_finite(self.ranks, forward + gradients), True, False
        if not (is_finite and (fits or can_scale_down)):
            self._update_scale(was_bad=True)
            raise NotFiniteError
        return fits

    def _clip(self, optimizers: list[Optimizer], norm: Tensor | None = None) -> None:
        """`norm` is the gradients' norm, if the host has it already."""
        if self._max_norm is None:
            return
        if norm is None:
            norm = whole(nn.utils.clip_grad_norm_(parameters_of(optimizers), self._max_norm))
        elif self._max_norm / (norm + _CLIP_EPSILON) < 1:
            # Otherwise torch would multiply every gradient by 1.
            nn.utils.clip_grads_with_norm_(parameters_of(optimizers), self._max_norm, norm)
        # Under fp16, the gradients may have overflowed, and then don't count.
        is_scaled = self.amp.is_scaled
        self.norms.append((norm.nan_to_num(0, 0), norm.isfinite().float()) if is_scaled else (norm, 1.0))

    def _inf_if_scale_is_low(self) -> Tensor:
        """As one more number to check for Inf, the loss scale needs no sync of its own."""
        scale = self.amp.scale()
        return scale.masked_fill(scale < _MIN_LOSS_SCALE, torch.inf)

    def _unscale(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers if self.amp.is_scaled else ():
            if any(one.grad is not None for one in parameters_of([optimizer])):
                self.amp.scaler.unscale_(optimizer)
                self._has_unscaled = True

    def _update_scale(self, was_bad: bool) -> None:
        """A bad step says nothing about the loss scale, which then stays as it is."""
        if self._has_unscaled:
            self._has_unscaled = False
            self.amp.scaler.update(self.amp.scale() if was_bad else None)


class NonFiniteFlag:
    """Detects NaN and Inf on the device. The flag is read later, to avoid a sync."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, device = ranks, ranks.device
        self._flag, self._one = torch.zeros((), device=device), torch.ones((), device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._on_host = torch.zeros((), pin_memory=True) if self._copied else self._flag
        self._host_value = self._on_host.numpy() if self._on_host.is_cpu else self._on_host

    def check(self, gradients: list[Tensor], others: Iterable[Tensor]) -> Tensor:
        """Set the flag to 1 if any rank has NaN or Inf, and return it. `gradients` are dense floats."""
        floats = [self._as_floats(one) for one in others]
        # The loss scaler's kernel: one pass over them all, which writes back what it read.
        check_non_finite_and_unscale(gradients + floats, self._flag, self._one)
        self._ranks.all_reduce_max_on_device(self._flag)
        if self._copied:
            self._on_host.copy_(self._flag, non_blocking=True)
            self._copied.record()
        return self._flag

    def check_locally(self, gradients: list[Tensor]) -> Tensor:
        """Return 1 on the device if this rank's gradients have NaN or Inf. The flag is left alone."""
        found = torch.zeros_like(self._flag)
        check_non_finite_and_unscale(gradients or [self._one], found, self._one)
        return found

    def read(self) -> bool:
        """Read and clear the flag. It waits for the latest `check`, not for what was queued since."""
        if self._copied:
            self._copied.synchronize()
        if is_set := bool(self._host_value):
            self._flag.zero_()
        return is_set

    def _as_floats(self, tensor: Tensor) -> Tensor:
        flag = self._flag
        # A task may work its loss out on the CPU, as for CTC, whose CUDA kernels do not repeat.
        is_usable = tensor.dtype is flag.dtype and tensor.device == flag.device
        if is_usable and tensor.ndim < 2 and tensor.is_contiguous():
            return tensor.detach() if tensor.requires_grad else tensor
        return torch.where(tensor.to_dense().isfinite().all(), 0.0, torch.inf).to(flag)


@torch.no_grad()
def _are_finite(ranks: Ranks, *groups: list[Tensor]) -> list[bool]:
    """For each group, whether all of it is finite on every rank. It takes any tensor, and syncs once."""
    dense = [list(map(_local_values, group)) for group in groups]
    if ranks.device.type == "cuda":
        # The largest value is NaN if any is. Unlike a sum, it can't overflow.
        zero = torch.zeros((), device=ranks.device)
        largest = [nn.utils.get_total_norm([zero, *filter(Tensor.numel, one)], math.inf) for one in dense]
        finite = list(map(math.isfinite, torch.stack(largest).tolist()))
    else:
        finite = list(map(_is_finite, dense))
    return [not anywhere for anywhere in ranks.all_reduce_max(*(not one for one in finite))]


def _is_finite(tensors: list[Tensor]) -> bool:
    vectors = [tensor for tensor in tensors if tensor.ndim == 1]
    parts = [tensor for tensor in tensors if tensor.ndim != 1] + [torch.cat(vectors or [torch.zeros(0)])]
    # A sum is quick, but may overflow where no single value has.
    total = sum(abs(part.sum().item()) for part in parts)
    return math.isfinite(total) or all(tensor.isfinite().all() for tensor in tensors)


def _gradients_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [one.grad for one in parameters_of(optimizers) if one.grad is not None]


def _local_values(tensor: Tensor) -> Tensor:
    return sparse_values(tensor) if tensor.is_sparse else local_tensor(tensor)


@dataclass(slots=True)
class TaskUpdate:
    """The `update` that a task's own `step` calls, in place of `backward()` and the optimiser's `step()`."""

    updater: Updater
    accumulator: GradientAccumulator
    parallelism: Parallelism
    info: MicroBatchInfo

    def __call__(self, loss: Tensor, optimizer: str | Optimizer | None = None, count: Any = None) -> None:
        optimizers = self._chosen(optimizer)
        parameters = [parameter for parameter in parameters_of(optimizers) if parameter.requires_grad]
        self.parallelism.end_forward()
        self.accumulator.start()
        with self.updater.amp.autocast(enabled=False):
            loss = as_result({"loss": loss, "count": count})["loss"]
            own_count = self.accumulator.weighted_backward(loss, count, self.info, parameters)
            self.updater.ranks.average_gradients(parameters)
            is_empty = self.accumulator.counted_nothing()
            # Forget the count: one call that counts nothing does not make the whole step empty.
            self.accumulator.start()
            if is_empty:
                clear_gradients(optimizers)
            else:
                self.updater.update_now([loss.detach()] if own_count is None or own_count else [], optimizers)

    def _chosen(self, optimizer: str | Optimizer | None) -> list[Optimizer]:
        known = self.updater.optimizers
        if optimizer is None:
            return list(known.values())
        if isinstance(optimizer, Optimizer):
            return [optimizer]
        if optimizer not in known:
            names = ", ".join(known)
            raise SettingError("task.name", f"called update with {optimizer!r}. Its optimisers are: {names}.")
        return [known[optimizer]]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def check_optimizers(optimizers: list[Optimizer], amp: MixedPrecision, is_sharded: bool) -> None:
    """Refuse the optimisers that can't work under FSDP, under fp16, or beside another."""
    for optimizer in optimizers if is_sharded else ():
        if needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor | torch.optim.Rprop):
            raise fsdp_error(f"{type(optimizer).__name__} needs whole weights", "another optimiser")
    if any(map(needs_closure, optimizers)) and (amp.is_scaled or len(optimizers) > 1):
        problem = "evaluates the loss several times a step, so it must be the only optimiser"
        raise SettingError("training.optimizer.name", f"{problem}, in fp32 or bf16.")
