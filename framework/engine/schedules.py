"""Learning rate schedules, as pure functions of the step."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from torch.optim import Optimizer

from framework.config.imports import check_signature, import_callable
from framework.config.schema import ScheduleConfig, TrainingConfig
from framework.host.errors import SettingError

# The shape of torch's OneCycleLR with its defaults.
_ONE_CYCLE_RISE = 0.3
_ONE_CYCLE_START = 1 / 25
# Kept in each parameter group, and so in checkpoints.
PEAK_LR = "crosstrain_peak_lr"


@dataclass(frozen=True)
class RunLength:
    """How long a run is. Either count is unknown for a stream with no len()."""

    steps: int | None
    steps_per_epoch: int | None
    extra_steps: int = 0

    @classmethod
    def of(cls, training: TrainingConfig, steps_per_epoch: int | None, extra_steps: int = 0) -> "RunLength":
        """`extra_steps` corrects for a resume that changed the steps per epoch."""
        by_epochs = None
        if training.epochs and steps_per_epoch:
            by_epochs = max(1, training.epochs * steps_per_epoch + extra_steps)
        steps = min(filter(None, [by_epochs, training.max_steps]), default=None)
        return cls(steps, steps_per_epoch, extra_steps)

    def total(self, key: str) -> int:
        """The run's steps. `key` is the setting that needs them, for the error if they are unknown."""
        if self.steps is None:
            raise SettingError(
                key, "needs the run's length. Set training.max_steps, or give the data a len()."
            )
        return self.steps

    def in_steps(self, key: str, epochs: float) -> int:
        if self.steps_per_epoch is None:
            raise SettingError(key, "counts epochs, whose length is unknown. Give the data a len().")
        return max(0, round(epochs * self.steps_per_epoch) + self.extra_steps)


def build_schedule(schedule: ScheduleConfig, length: RunLength) -> Callable[[int], float]:
    """Return the factor on each learning rate, as a function of the step, counted from 0."""
    key = "training.schedule"
    warmup = schedule.warmup_steps
    if schedule.warmup_epochs is not None:
        warmup = length.in_steps(f"{key}.warmup_epochs", schedule.warmup_epochs)
    if schedule.is_callable:
        return _users_schedule(schedule, length.steps, warmup or 0)
    total = 0 if schedule.name == "constant" else length.total(f"{key}.name")
    if schedule.name == "one_cycle":
        peak = (_ONE_CYCLE_RISE * total if warmup is None else warmup) - 1
        return lambda step: _one_cycle(step, peak, total - 1, schedule.final_factor)
    drops = [round(total * 0.5) or 1, round(total * 0.75)]
    if schedule.milestones is not None:
        drops = [length.in_steps(f"{key}.milestones", epoch) for epoch in schedule.milestones]
    rise = warmup or 0

    def factor(step: int) -> float:
        if step < rise:
            return (step + 1) / rise
        progress = min(1.0, (step - rise) / max(1, total - rise))
        match schedule.name:
            case "linear":
                return 1 - (1 - schedule.final_factor) * progress
            case "cosine":
                return _cosine(1, schedule.final_factor, progress)
            case "step":
                return schedule.gamma ** sum(step >= drop for drop in drops)
            case "constant":
                return 1.0
        raise NotImplementedError(f"build_schedule has no case for {schedule.name}")

    return factor


def _users_schedule(schedule: ScheduleConfig, total: int | None, warmup: int) -> Callable[[int], float]:
    key = "training.schedule.name"
    function = import_callable(key, schedule.name)
    check_signature("training.schedule.args", function, schedule.args, 0, total)

    def factor(step: int) -> float:
        # A batch sampler's later epochs may be longer than its first, from which `total` comes.
        given = (
            (step + 1) / warmup
            if step < warmup
            else function(min(step, total or step), total, **schedule.args)
        )
        with suppress(TypeError, ValueError):
            if 0 <= float(given) < math.inf:
                return float(given)
        hint = "Return the factor on the learning rate, a number of 0 or more."
        raise SettingError(key, f"returned {str(given)[:60]} for step {step}. {hint}")

    return factor


class LRScheduler:
    """Applies a schedule to every parameter group, also to those that are added later."""

    def __init__(self, optimizers: Collection[Optimizer], schedule: Callable[[int], float]) -> None:
        self._optimizers = optimizers
        self._schedule = schedule
        self.factor = 1.0
        # The first group's learning rate in the latest step.
        self.latest = 0.0

    def set(self, step: int) -> None:
        factor = self._schedule(step)
        for group in [group for optimizer in self._optimizers for group in optimizer.param_groups]:
            # Some optimisers find their own learning rate.
            if (lr := group.get("lr")) is None:
                continue
            peak = group.get(PEAK_LR)
            if peak is None:
                peak = lr
            elif self.factor and lr != peak * self.factor:
                # A task or callback has set the rate: the schedule goes on from there.
                peak = lr / self.factor
            group[PEAK_LR], group["lr"] = peak, peak * factor
        self.factor = factor
        self.latest = float(next(iter(self._optimizers)).param_groups[0].get("lr") or 0)


def _one_cycle(step: int, peak: float, last: int, final: float) -> float:
    if step < peak:
        return _cosine(_ONE_CYCLE_START, 1, step / peak)
    peak = max(peak, 0)
    return _cosine(1, final, min(1.0, (step - peak) / max(1, last - peak)))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
