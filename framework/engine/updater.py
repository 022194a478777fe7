"""From the gradients of a step to new weights, unless any rank has met a number that isn't finite."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.engine.alarm import Alarm
from framework.engine.faults import Guard
from framework.engine.fusion import ready_to_fuse, step_fused
from framework.engine.precision import Amp
from framework.engine.ranks import Ranks


class NotFiniteError(Exception):
    pass


class Updater:
    def __init__(self, guard: Guard, amp: Amp, ranks: Ranks, most_norm: float | None) -> None:
        self._guard, self._amp, self._device, self._most_norm = guard, amp, ranks.device, most_norm
        self._alarm = Alarm(ranks)
        self._is_in_doubt = False

    def update(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """A bad step raises NotFiniteError, or else the device leaves it out and `was_left_out` tells."""
        # The loss scaler asks the device for itself, so nothing would be gained under fp16.
        gradients = None if self._amp.is_scaled else ready_to_fuse(optimizers, self._device)
        if gradients is None:
            self.check(losses, optimizers)
            self.apply(optimizers)
            return
        is_spoilt = self._inspect(losses, gradients)
        self.clip(optimizers)
        for optimizer in optimizers:
            step_fused(optimizer, is_spoilt)
        clear_gradients(optimizers)

    def was_left_out(self) -> bool:
        """Once after each `update`."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        return is_in_doubt and self._alarm.has_rung()

    def check(self, losses: list[Tensor], optimizers: list[Optimizer]) -> None:
        """It waits for the device."""
        # Overflows are how the scaler finds its scale, until that is too low to be their cause.
        is_searching = self._amp.is_scaled and self._amp.scaler.get_scale() >= 1
        if not self._guard.is_sound(losses, [] if is_searching else parameters_of(optimizers)):
            raise NotFiniteError

    def apply(self, optimizers: list[Optimizer]) -> None:
        """After `check`."""
        scaler = self._amp.scaler
        # The scaler refuses an optimiser that has no gradient at all.
        if self._amp.is_scaled:
            optimizers = [one for one in optimizers if any(p.grad is not None for p in parameters_of([one]))]
        if self._most_norm is not None:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        self.clip(optimizers)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        if optimizers:
            scaler.update()

    def clip(self, optimizers: list[Optimizer]) -> None:
        if self._most_norm is not None:
            nn.utils.clip_grad_norm_(parameters_of(optimizers), self._most_norm)

    def _inspect(self, losses: list[Tensor], gradients: list[Tensor]) -> Tensor:
        self._is_in_doubt = True
        return self._alarm.inspect(gradients, losses + self._guard.buffers.statistics())


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def clear_gradients(optimizers: Iterable[Optimizer]) -> None:
    """As zero_grad does, which takes several times as long over a small model."""
    for parameter in parameters_of(optimizers):
        parameter.grad = None
