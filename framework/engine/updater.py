"""From the gradients of a step to new weights, unless any rank has met a number that isn't finite.

Under fp16, gradients that overflow are no fault: the update is left out, and the loss scale is halved.
They count as one only when the scale is too low to be their cause.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.engine.alarm import Alarm
from framework.engine.faults import Guard
from framework.engine.fusion import ready_to_fuse, step_fused
from framework.engine.precision import Amp
from framework.engine.ranks import Ranks

LOWEST_SCALE = 1


class NotFiniteError(Exception):
    pass


class Updater:
    def __init__(self, guard: Guard, amp: Amp, ranks: Ranks, most_norm: float | None) -> None:
        self._guard, self._amp, self._device, self._most_norm = guard, amp, ranks.device, most_norm
        self._alarm = Alarm(ranks)
        self._is_in_doubt = False
        # Whether the loss scaler has seen gradients that it has not yet updated its scale for.
        self._has_unscaled = False

    def update(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """A bad step raises NotFiniteError, or else the device leaves it out and `was_left_out` tells."""
        gradients = ready_to_fuse(optimizers, self._device)
        if gradients is None:
            self.update_now(losses, optimizers)
            return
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
        if self.check(losses, optimizers):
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


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def clear_gradients(optimizers: Iterable[Optimizer]) -> None:
    """As zero_grad does, which takes several times as long over a small model."""
    for parameter in parameters_of(optimizers):
        parameter.grad = None
