"""The `Callback` protocol and its events, a run's progress, and the metric that picks the best epoch."""

import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.fields import choice_hint
from framework.config.imports import instantiate
from framework.config.schema import CallbackConfig, Config, TrainingConfig
from framework.host.errors import InputError, SettingError
from framework.tasks.base import members_of

log = logging.getLogger("crosstrain")

EVENTS = ("start", "step", "log", "validation", "epoch_end", "end")

_LOWER_IS_BETTER = re.compile("err(ors?)?|r?mse|mae|nll|perplexity|ppl|distance|wer|cer|fid")
_HIGHER_IS_BETTER = re.compile(
    "acc(uracy)?|f1(score)?|auc|auroc|precision|recall|(m|mean)?iou|dice|r2|psnr|ssim|bleu"
)


@dataclass
class Run:
    """The run as callbacks see it. Treat `config` and `summary` as read-only."""

    dir: Path
    config: Config
    model: nn.Module
    task: Any
    optimizers: Mapping[str, Optimizer]
    device: torch.device
    is_main: bool
    total_steps: int | None
    # What summary.json will hold. It is complete at the `end` event. Only the main rank's has "starts".
    summary: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None
    # What `log` was given since the latest line: each name's sum and count.
    logged: dict[str, tuple[float, float]] = field(default_factory=dict)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's line of the logs if it has one, and else their mean to the next line."""
        if "status" in self.summary:
            log.warning("run.log() is ignored in on_end, when the logs are closed.")
        for name, value in metrics.items():
            if not isinstance(name, str) or name in ("format", "step", "epoch") or name.startswith("test/"):
                raise InputError(f"A callback logged {name!r}, a name that Crosstrain keeps. Rename it.")
            try:
                number = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"A callback logged {str(value)[:60]} as {name!r}. Log one number."
                ) from None
            total, count = self.logged.get(name, (0.0, 0))
            self.logged[name] = total + number, count + 1

    def stop(self, reason: str = "a callback asked") -> None:
        """End training after this step, on every rank. The run is still scored and saved."""
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked"


@dataclass(frozen=True)
class Event:
    """What a callback is given. `epoch` counts from 1, and `samples` are those so far, over all ranks."""

    name: str
    run: Run
    step: int
    epoch: int
    samples: int
    metrics: Mapping[str, float]


class Callback(Protocol):
    """Code that runs on every rank at set points of a run. It needs only one of these methods.

    Inherit from this class to get the others as no-ops, or don't: any object with such methods will do, and
    so will a function that takes every event.

    Optional members:
        state_dict(), load_state_dict(state): tensors and plain values, stored in each checkpoint.
        changes_result: false if the callback may be added or dropped when a run is resumed.
    """

    def on_start(self, event: Event) -> None:
        """Before the first step. In a resumed run, before the checkpoint is restored."""

    def on_step(self, event: Event) -> None:
        """After each step, a skipped one too. Defining it makes each step wait for the GPU."""

    def on_log(self, event: Event) -> None:
        """For each line of metrics.jsonl, and for the test scores."""

    def on_validation(self, event: Event) -> None:
        """After each validation, with its metrics, and the training means since the one before."""

    def on_epoch_end(self, event: Event) -> None:
        """After each epoch, with the metrics of the latest validation."""

    def on_end(self, event: Event) -> None:
        """At the end, also after a failure or a signal."""


class CallbackList:
    """Sends each event to the callbacks that handle it. Their methods are looked up once."""

    def __init__(self, listeners: Sequence[Any]) -> None:
        self._handlers = {name: [h for one in listeners if (h := _handler(one, name))] for name in EVENTS}

    def handles(self, name: str) -> bool:
        return bool(self._handlers[name])

    def send(self, event: Event) -> None:
        for handler in self._handlers[event.name]:
            handler(event)


def build_callbacks(settings: Sequence[CallbackConfig]) -> list[Any]:
    """Build the callbacks that the config lists, and refuse one that would never be called."""
    callbacks = [instantiate(f"callbacks.{n}", one.name, one.args) for n, one in enumerate(settings)]
    known = [f"on_{name}" for name in EVENTS]
    for number, callback in enumerate(callbacks):
        # Recorded in the config, as a resume that drops the callback can no longer ask it.
        settings[number].changes_result &= bool(getattr(callback, "changes_result", True))
        # A misspelt method would never be called, and nothing would say so.
        unknown = [name for name in dir(type(callback)) if name.startswith("on_") and name not in known]
        if unknown or not any(_handler(callback, name) for name in EVENTS):
            problem = f"has {unknown[0]}, which is no event" if unknown else "takes no events"
            hint = f"Return a function of one event, or an object with any of: {', '.join(known)}."
            raise SettingError(f"callbacks.{number}.name", f"{problem}. {hint}")
    return callbacks


def _handler(listener: Any, event: str) -> Callable[[Event], Any] | None:
    handler: Callable[[Event], Any] | None = getattr(listener, f"on_{event}", None)
    # An inherited no-op is no handler: any on_step makes the host wait for the GPU in each step.
    if getattr(handler, "__func__", None) is getattr(Callback, f"on_{event}"):
        handler = None
    return handler or (listener if callable(listener) else None)


@dataclass
class Progress:
    """The counters of a run. Checkpoints store them by name."""

    step: int = 0
    # From 1; 0 before the first.
    epoch: int = 0
    samples: int = 0
    # Samples of this epoch so far, over all ranks, so that it does not depend on the number of ranks.
    position: int = 0
    epoch_done: bool = True
    # The latest steps that were validated, that were logged, and that ended an epoch between validations.
    scored_step: int = 0
    logged_step: int = 0
    ended_step: int = 0
    skipped_steps: int = 0
    # Steps skipped because the task's count was 0 for their batch.
    empty_steps: int = 0
    first_loss: float | None = None
    # The highest mean training loss of any epoch.
    highest_loss: float = 0.0
    # Of a stream: the checksum of this epoch's samples so far, and whether its epochs depend on earlier ones.
    stream_checksum: tuple[int, float] | None = None
    stream_remembers: bool = False
    # Also of a stream: a `StreamPlace` for each of its parts, as of the latest checkpoint.
    stream_places: list[dict[str, Any]] = field(default_factory=list)
    # The names of the samples that `data.on_error=skip` has dropped.
    skipped_samples: list[str] = field(default_factory=list)
    # For each sample that was found to have made a step NaN: the cause, by the sample's name.
    culprits: dict[str, str] = field(default_factory=dict)
    steps_per_epoch: int | None = None
    # Added to the schedule's length if a resume changed the steps per epoch. It may be negative.
    extra_steps: int = 0
    seconds: float = 0.0
    # The metrics of the latest epoch that has ended.
    metrics: dict[str, float] = field(default_factory=dict)

    def begin_epoch(self) -> None:
        self.epoch, self.position, self.epoch_done = self.epoch + 1, 0, False
        self.stream_checksum, self.stream_places = None, []

    def add_step(self, samples: int) -> None:
        self.step += 1
        self.samples += samples
        self.position += samples

    def undo_step(self, samples: int) -> None:
        self.step -= 1
        self.samples -= samples
        self.position -= samples


class Monitor:
    """Follows `training.monitor` over the epochs, to find the best one and to stop early."""

    def __init__(
        self, training: TrainingConfig, task: Any, metrics: Mapping[str, Any], has_val: bool
    ) -> None:
        name = training.monitor or members_of(task).monitor
        self._mode = training.monitor_mode
        if not has_val and name.startswith("val/"):
            if training.monitor:
                hint = "Set data.val_fraction, or monitor train/loss."
                raise SettingError("training.monitor", f"is {name}, but there is no validation set. {hint}")
            name, self._mode = "train/loss", "min"
        self.name: str = name
        self.best: float | None = None
        self.best_step: int | None = None
        self.best_epoch: int | None = None
        own = name.partition("/")[2]
        self._higher_is_better = getattr(metrics.get(own), "higher_is_better", None)
        # A metric that returns a dict is logged as val/NAME/KEY.
        self._of_whole_metric = getattr(metrics.get(own.partition("/")[0]), "higher_is_better", None)
        # A task's `evaluate` need not give a loss.
        is_chosen = training.monitor or training.early_stopping or hasattr(task, "monitor")
        self._may_be_missing = members_of(task).evaluate is not None and not is_chosen
        self._is_built_in = members_of(task).detailed is not None
        self._has_warned = False
        self._stopping = training.early_stopping
        self._unit = "validation" if training.validate_every_steps else "epoch"
        self._last_gain: float | None = None
        self._stale_epochs = 0

    def check(self, names: Collection[str]) -> None:
        """Refuse a metric that isn't among `names`, or whose direction can't be told."""
        if self.name not in names:
            hint = choice_hint(self.name, list(names))
            raise SettingError("training.monitor", f"is {self.name}, which the task does not give. {hint}")
        self.sign()

    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        if self._mode != "auto":
            return 1 if self._mode == "max" else -1
        if self._higher_is_better is not None:
            return 1 if self._higher_is_better else -1
        # Words as in dice_loss, top1acc and MeanAccuracy; never the "err" of "terrain".
        splits = r"[A-Za-z\d]+", "[A-Za-z]+", "[A-Z]?[a-z]+"
        words = {word.lower() for split in splits for word in re.findall(split, self.name)}
        lower, higher = (any(map(known.fullmatch, words)) for known in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        if words & {"loss", "losses", "logloss"}:
            return -1
        if lower != higher:
            return 1 if higher else -1
        if self._of_whole_metric is not None:
            return 1 if self._of_whole_metric else -1
        problem = f"is {self.name}, whose name doesn't tell whether lower or higher is better"
        raise SettingError("training.monitor", f"{problem}. Set training.monitor_mode to min or max.")

    def observe(self, metrics: Mapping[str, float], step: int, epoch: int | None = None) -> bool:
        """Record an epoch's metrics. Return True if they are the best so far."""
        if self._may_be_missing and self.name not in metrics:
            self._warn_once(f"The task gives no {self.name}, so no best.pt is kept. Set training.monitor.")
            return False
        self.check(metrics)
        value, sign = metrics[self.name], self.sign()
        # Beside a finite loss, NaN is no fault of the model's: an AUC needs two classes, say.
        loss = metrics.get(self.name.partition("/")[0] + "/loss", math.nan)
        if self._is_built_in and math.isnan(value) and math.isfinite(loss):
            problem = f"{self.name} is undefined, as the val set lacks a class or its labels are all alike"
            self._warn_once(f"{problem}. It picks no best epoch and stops nothing. Raise data.val_fraction.")
            return False
        self._stale_epochs += 1
        if not math.isfinite(value):
            return False
        margin = self._stopping.min_delta if self._stopping else 0.0
        if self._last_gain is None or sign * (value - self._last_gain) > margin:
            self._last_gain, self._stale_epochs = value, 0
        if self.best is not None and sign * (value - self.best) <= 0:
            return False
        self.best, self.best_step, self.best_epoch = value, step, epoch
        return True

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            log.warning("%s", text)
        self._has_warned = True

    @property
    def reason_to_stop(self) -> str | None:
        if self._stopping is None or self._stale_epochs < self._stopping.patience:
            return None
        return f"{self.name} has not improved for {self._stale_epochs} {self._unit}(s)"

    def state_dict(self) -> dict[str, Any]:
        best = {"best": self.best, "best_step": self.best_step, "best_epoch": self.best_epoch}
        return {"name": self.name, **best, "last_gain": self._last_gain, "stale_epochs": self._stale_epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.best_step = state["best"], state["best_step"]
        self.best_epoch = state.get("best_epoch")
        self._last_gain, self._stale_epochs = state["last_gain"], state["stale_epochs"]
