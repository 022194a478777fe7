"""The weight update: unscale, check for NaN, clip and step.

Under fp16, gradients that overflow are no fault: the update is left out, and the loss scale is halved.
They count as one only when the scale is too low to be their cause.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from framework.data.batching import MicroBatchInfo
from framework.engine.distributed import Ranks, local_tensor
from framework.engine.model_state import BufferBackup
from framework.engine.optim import clear_gradients, parameters_of, ready_to_fuse, step_fused
from framework.engine.precision import MixedPrecision
from framework.host.errors import RunError, SettingError
from framework.host.resources import span

# What a loss is a mean over. It is a tensor only on a GPU, where reading it would be a wait.
Count = float | Tensor

NOT_FINITE_HINT = "Lower training.optimizer.lr, set training.clip_grad_norm, or look for NaN in the data."
FIX_DATA_HINT = "Mend that data, or leave it out of data.source."

LOWEST_SCALE = 1


def as_count(given: Any, share: MicroBatchInfo, on_host: bool = False) -> Count | None:
    """The `count` that a task returned, as this micro-batch's part in its batch."""
    if given is None:
        return None
    count: Count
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
    return count if share.weight == 1 else count * share.weight


class LossWeights:
    """The whole batch's count is known only at its last micro-batch.

    So the gradients are held over a provisional divisor, and rescaled when that changes. They then never grow
    with the number of tokens, which would overflow under fp16.
    """

    def __init__(
        self, ranks: Ranks, parameters: Callable[[], list[Tensor]], in_lockstep: bool, counts_samples: bool
    ) -> None:
        """`in_lockstep`: ranks exchange gradients in every micro-batch, so they need one divisor."""
        self._ranks, self._parameters = ranks, parameters
        self._in_lockstep, self._counts_samples = in_lockstep, counts_samples
        self.start()

    def start(self) -> None:
        self._own: Count = 0.0
        self._divisor: Count | None = None
        # Over all ranks, after the last micro-batch. None if the task gives no count.
        self.total: Count | None = None

    def weight(self, count: Count | None, share: MicroBatchInfo) -> Count:
        """Call it before the backward pass. Ranks' gradients are averaged, which the weight allows for."""
        ranks = self._ranks
        if count is None:
            return share.samples * ranks.size / share.total
        divisor = self._own = count if self._divisor is None else self._own + count
        if share.last or (self._in_lockstep and not self._counts_samples):
            self.total = ranks.add_up(self._own)
            if ranks.size == 1 and self._divisor is None:
                return 1.0
            divisor = self.total / ranks.size
        elif self._counts_samples:
            divisor = share.total / ranks.size
        before, self._divisor = self._divisor, divisor + (divisor == 0)
        if before is not None:
            self._rescale(before / self._divisor)
        return count / self._divisor

    def _rescale(self, factor: Count) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            held = (one.grad for one in self._parameters() if one.grad is not None)
            with torch.no_grad():
                if gradients := [one._values() if one.is_sparse else local_tensor(one) for one in held]:
                    torch._foreach_mul_(gradients, factor)


def without_nan_gradients(loss: Tensor) -> None:
    """For a loss of weight 0. A mean over nothing is 0 / 0, and zero times its gradient is still NaN.

    Its backward pass can't be left out, as other ranks take part. So each NaN is cleared where it arises.
    """
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        # A leaf's node has no inputs, and outlives this graph.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_cleared)
            waiting += [following for following, _ in node.next_functions]


def _cleared(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(one if one is None or one.is_sparse else one.nan_to_num(0.0, 0.0, 0.0) for one in gradients)


class NonFiniteFlag:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, device = ranks, ranks.device
        self._flag, self._one = torch.zeros((), device=device), torch.ones((), device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._on_host = torch.zeros((), pin_memory=True) if self._copied else self._flag
        self._reading = self._on_host.numpy() if self._on_host.is_cpu else self._on_host

    def inspect(self, gradients: list[Tensor], others: Iterable[Tensor]) -> Tensor:
        """Returns 1 on the device if any rank has such a number, and 0 if not. Gradients are dense floats."""
        floats = [self._as_floats(one) for one in others]
        # The loss scaler's kernel: one pass over them all, which writes back what it read.
        torch._amp_foreach_non_finite_check_and_unscale_(gradients + floats, self._flag, self._one)
        self._ranks.raise_to_highest(self._flag)
        if self._copied:
            self._on_host.copy_(self._flag, non_blocking=True)
            self._copied.record()
        return self._flag

    def find(self, gradients: list[Tensor]) -> Tensor:
        """As `inspect` returns, for this rank alone. The alarm does not ring for it."""
        found = torch.zeros_like(self._flag)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients or [self._one], found, self._one)
        return found

    def has_rung(self) -> bool:
        """Once after each `inspect`. It waits for that step's gradients, not for what was queued since."""
        if self._copied:
            self._copied.synchronize()
        if has_rung := bool(self._reading):
            self._flag.zero_()
        return has_rung

    def _as_floats(self, tensor: Tensor) -> Tensor:
        flag = self._flag
        # A task may work its loss out on the CPU, as for CTC, whose CUDA kernels do not repeat.
        is_fit = tensor.dtype is flag.dtype and tensor.device == flag.device
        if is_fit and tensor.ndim < 2 and tensor.is_contiguous():
            return tensor.detach() if tensor.requires_grad else tensor
        return torch.where(tensor.to_dense().isfinite().all(), 0.0, torch.inf).to(flag)


class FiniteCheck:
    """Finds a step that would poison the model, and undoes what its forward pass did to the buffers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self.buffers = BufferBackup(model)

    def check_weights(self, step: int) -> None:
        trained = [one for one in self._model.parameters() if one.requires_grad and not is_lazy(one)]
        if not all(self.are_finite([*trained, *self.buffers.statistics()])):
            problem = f"The weights are not finite after step {step}, and were not saved"
            raise RunError(f"{problem}. {NOT_FINITE_HINT}")

    @torch.no_grad()
    def are_finite(self, *groups: list[Tensor]) -> list[bool]:
        """For each group, whether all of it is finite on every rank. It waits for a GPU once."""
        dense = [[one._values() if one.is_sparse else local_tensor(one) for one in group] for group in groups]
        if self._ranks.device.type == "cuda":
            finite = list(map(math.isfinite, torch.stack(list(map(self._largest, dense))).tolist()))
        else:
            finite = list(map(_is_finite, dense))
        return [not anywhere for anywhere in self._ranks.highest(*(not one for one in finite))]

    def _largest(self, tensors: list[Tensor]) -> Tensor:
        """NaN if any value is. Unlike a sum, it can't overflow."""
        zero = torch.zeros((), device=self._ranks.device)
        return nn.utils.get_total_norm([zero, *(one for one in tensors if one.numel())], math.inf)


def _is_finite(tensors: list[Tensor]) -> bool:
    vectors = [tensor for tensor in tensors if tensor.ndim == 1]
    parts = [tensor for tensor in tensors if tensor.ndim != 1] + [torch.cat(vectors or [torch.zeros(0)])]
    # A sum is quick, but may overflow where no single value has.
    total = sum(abs(part.sum().item()) for part in parts)
    return math.isfinite(total) or all(tensor.isfinite().all() for tensor in tensors)


class NotFiniteError(Exception):
    pass


class Updater:
    def __init__(
        self, guard: FiniteCheck, amp: MixedPrecision, ranks: Ranks, most_norm: float | None
    ) -> None:
        self._guard, self._amp, self._device, self._most_norm = guard, amp, ranks.device, most_norm
        self._alarm = NonFiniteFlag(ranks)
        self._is_in_doubt = False
        # Whether the loss scaler has seen gradients that it has not yet updated its scale for.
        self._has_unscaled = False

    def update(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """A bad step raises NotFiniteError, or else the device leaves it out and `was_left_out` tells."""
        gradients = ready_to_fuse(optimizers, self._device)
        if gradients is None:
            self.update_now(losses, optimizers)
            return
        with span("step", "checks and the rest"):
            is_spoilt = self._inspect(losses, gradients, optimizers)
        self.clip(optimizers)
        for optimizer in optimizers:
            step_fused(optimizer, is_spoilt)
        clear_gradients(optimizers)

    def was_left_out(self) -> bool:
        """Once after each `update`."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        was_bad = is_in_doubt and self._alarm.has_rung()
        self._update_scale(was_bad)
        return was_bad

    def update_now(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """Waits for the device once. A bad step raises NotFiniteError."""
        with span("step", "checks and the rest"):
            is_finite = self.check(losses, optimizers)
        if is_finite:
            with span("step", "optimiser"):
                self.apply(optimizers)
        for optimizer in optimizers:
            optimizer.zero_grad()
        self._update_scale(was_bad=False)

    def check(self, losses: list[Tensor], optimizers: list[Optimizer]) -> bool:
        """Waits for the device once. Returns False for an overflow under fp16."""
        self._unscale(optimizers)
        forward = [*losses, *self._guard.buffers.statistics()]
        gradients = [one.grad for one in parameters_of(optimizers) if one.grad is not None]
        if self._amp.is_scaled:
            is_sound, fits, can_scale_down = self._guard.are_finite(forward, gradients, [self._inf_if_low()])
        else:
            (is_sound,), fits, can_scale_down = self._guard.are_finite(forward + gradients), True, False
        if not (is_sound and (fits or can_scale_down)):
            self._update_scale(was_bad=True)
            raise NotFiniteError
        return fits

    def apply(self, optimizers: list[Optimizer]) -> None:
        """After `check`."""
        self.clip(optimizers)
        for optimizer in optimizers:
            optimizer.step()

    def clip(self, optimizers: list[Optimizer]) -> None:
        if self._most_norm is not None:
            nn.utils.clip_grad_norm_(parameters_of(optimizers), self._most_norm)

    def _inspect(self, losses: list[Tensor], gradients: list[Tensor], optimizers: list[Optimizer]) -> Tensor:
        """Returns 1 on the device if the update must be left out."""
        self._is_in_doubt = True
        forward = losses + self._guard.buffers.statistics()
        if not self._amp.is_scaled:
            return self._alarm.inspect(gradients, forward)
        self._unscale(optimizers)
        # The same on every rank, as their gradients have been averaged.
        overflowed = self._alarm.find(gradients)
        is_bad = self._alarm.inspect([], [*forward, self._inf_if_low().where(overflowed.bool(), 0)])
        return torch.maximum(is_bad, overflowed)

    def _inf_if_low(self) -> Tensor:
        """As a number that is checked with the others, the scale needs no wait of its own."""
        scale = self._amp.scale()
        return scale.masked_fill(scale < LOWEST_SCALE, torch.inf)

    def _unscale(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers if self._amp.is_scaled else ():
            if any(one.grad is not None for one in parameters_of([optimizer])):
                self._amp.scaler.unscale_(optimizer)
                self._has_unscaled = True

    def _update_scale(self, was_bad: bool) -> None:
        """A bad step says nothing about the scale, which then stays."""
        if self._has_unscaled:
            self._has_unscaled = False
            self._amp.scaler.update(self._amp.scale() if was_bad else None)
