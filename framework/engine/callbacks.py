"""What callbacks see of a run: its events, its progress, and the monitored metric."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.fields import choice_hint
from framework.config.imports import instantiate
from framework.config.schema import CallbackConfig, Config, TrainingConfig
from framework.host.errors import SettingError

EVENTS = ("start", "step", "log", "epoch_end", "end")

_LOWER_IS_BETTER = re.compile("err(ors?)?|r?mse|mae|nll|perplexity|ppl|distance|wer|cer|fid")
_HIGHER_IS_BETTER = re.compile(
    "acc(uracy)?|f1(score)?|auc|auroc|precision|recall|(m|mean)?iou|dice|r2|psnr|ssim|bleu"
)


@dataclass
class Run:
    dir: Path
    config: Config
    model: nn.Module
    task: Any
    optimizers: Mapping[str, Optimizer]
    device: torch.device
    is_main: bool
    total_steps: int | None
    # What summary.json will hold. It is whole at the `end` event.
    summary: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None

    def stop(self, reason: str = "a callback asked") -> None:
        """End training after this step, on every rank. The run is still scored and saved."""
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked"


@dataclass(frozen=True)
class Event:
    name: str
    run: Run
    step: int
    epoch: int
    samples: int
    metrics: Mapping[str, float]


class CallbackList:
    def __init__(self, listeners: Sequence[Any]) -> None:
        self._handlers = {name: [h for one in listeners if (h := _handler(one, name))] for name in EVENTS}

    def take(self, name: str) -> bool:
        return bool(self._handlers[name])

    def send(self, event: Event) -> None:
        for handler in self._handlers[event.name]:
            handler(event)


def build_callbacks(settings: Sequence[CallbackConfig]) -> list[Any]:
    callbacks = [instantiate(f"callbacks.{n}", one.name, one.args) for n, one in enumerate(settings)]
    known = [f"on_{name}" for name in EVENTS]
    for number, callback in enumerate(callbacks):
        # A misspelt method would never be called, and nothing would say so.
        strays = [name for name in dir(type(callback)) if name.startswith("on_") and name not in known]
        if strays or not any(_handler(callback, name) for name in EVENTS):
            problem = f"has {strays[0]}, which is no event" if strays else "takes no events"
            cure = f"Return a function of one event, or an object with any of: {', '.join(known)}."
            raise SettingError(f"callbacks.{number}.name", f"{problem}. {cure}")
    return callbacks


def _handler(listener: Any, event: str) -> Callable[[Event], Any] | None:
    handler: Callable[[Event], Any] | None = getattr(listener, f"on_{event}", None)
    return handler or (listener if callable(listener) else None)


@dataclass
class Progress:
    step: int = 0
    # From 1; 0 before the first.
    epoch: int = 0
    samples: int = 0
    # Samples of this epoch, over all ranks, so that it means the same under any cut of the batches.
    position: int = 0
    epoch_done: bool = True
    # The latest steps that were validated and logged.
    scored_step: int = 0
    logged_step: int = 0
    skipped_steps: int = 0
    # Those left out because the task counted nothing in their batch.
    empty_steps: int = 0
    first_loss: float | None = None
    # Of the means of the epochs.
    highest_loss: float = 0.0
    # Of a stream: the checksum of this epoch's samples so far, and whether its epochs depend on earlier ones.
    stream_checksum: tuple[int, float] | None = None
    stream_remembers: bool = False
    # The names of those that `data.on_error` has passed over, each once.
    skipped_samples: list[str] = field(default_factory=list)
    # The fault of each sample that was found to have spoilt a step, by its name.
    culprits: dict[str, str] = field(default_factory=dict)
    steps_per_epoch: int | None = None
    # Steps beyond those that the epochs so far would take now, if the batch size or data changed on the way.
    extra_steps: int = 0
    seconds: float = 0.0
    # Of the latest epoch that has ended.
    metrics: dict[str, float] = field(default_factory=dict)

    def begin_epoch(self) -> None:
        self.epoch, self.position, self.epoch_done = self.epoch + 1, 0, False
        self.stream_checksum = None

    def take_step(self, samples: int) -> None:
        self.step += 1
        self.samples += samples
        self.position += samples

    def take_back_step(self, samples: int) -> None:
        self.step -= 1
        self.samples -= samples
        self.position -= samples


class Monitor:
    def __init__(
        self, training: TrainingConfig, task: Any, metrics: Mapping[str, Any], has_val: bool
    ) -> None:
        name = training.monitor or getattr(task, "monitor", "val/loss")
        self._mode = training.monitor_mode
        if not has_val and name.startswith("val/"):
            if training.monitor:
                cure = "Set data.val_fraction, or monitor train/loss."
                raise SettingError("training.monitor", f"is {name}, but there is no validation set. {cure}")
            name, self._mode = "train/loss", "min"
        self.name: str = name
        self.best: float | None = None
        self.best_step: int | None = None
        self._declared = getattr(metrics.get(name.partition("/")[2]), "higher_is_better", None)
        self._stopping = training.early_stopping
        self._last_gain: float | None = None
        self._stale_epochs = 0

    def check(self, names: Collection[str]) -> None:
        """Refuse a metric that isn't among `names`, or whose direction can't be told."""
        if self.name not in names:
            hint = choice_hint(self.name, list(names))
            raise SettingError("training.monitor", f"is {self.name}, which the task does not give. {hint}")
        self._sign()

    def _sign(self) -> int:
        if self._mode != "auto":
            return 1 if self._mode == "max" else -1
        if self._declared is not None:
            return 1 if self._declared else -1
        # Words as in dice_loss, top1acc and MeanAccuracy; never the "err" of "terrain".
        splits = r"[A-Za-z\d]+", "[A-Za-z]+", "[A-Z]?[a-z]+"
        words = {word.lower() for split in splits for word in re.findall(split, self.name)}
        lower, higher = (any(map(known.fullmatch, words)) for known in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        if words & {"loss", "losses", "logloss"}:
            return -1
        if lower != higher:
            return 1 if higher else -1
        problem = f"is {self.name}, whose name doesn't tell whether lower or higher is better"
        raise SettingError("training.monitor", f"{problem}. Set training.monitor_mode to min or max.")

    def observe(self, metrics: Mapping[str, float], step: int) -> bool:
        """Take an epoch's metrics. True if they are the best so far."""
        self.check(metrics)
        value, sign = metrics[self.name], self._sign()
        self._stale_epochs += 1
        if not math.isfinite(value):
            return False
        margin = self._stopping.min_delta if self._stopping else 0.0
        if self._last_gain is None or sign * (value - self._last_gain) > margin:
            self._last_gain, self._stale_epochs = value, 0
        if self.best is not None and sign * (value - self.best) <= 0:
            return False
        self.best, self.best_step = value, step
        return True

    @property
    def reason_to_stop(self) -> str | None:
        if self._stopping is None or self._stale_epochs < self._stopping.patience:
            return None
        return f"{self.name} has not improved for {self._stale_epochs} epoch(s)"

    def state_dict(self) -> dict[str, Any]:
        progress = {"last_gain": self._last_gain, "stale_epochs": self._stale_epochs}
        return {"name": self.name, "best": self.best, "best_step": self.best_step, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.best_step = state["best"], state["best_step"]
        self._last_gain, self._stale_epochs = state["last_gain"], state["stale_epochs"]
