"""Follows one metric: which epoch is the best so far, and whether to stop early."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from framework.config.schema import Training
from framework.config.values import choice_hint
from framework.host.errors import SettingError

_LOWER_IS_BETTER = re.compile("err(ors?)?|r?mse|mae|nll|perplexity|ppl|distance|wer|cer|fid")
_HIGHER_IS_BETTER = re.compile(
    "acc(uracy)?|f1(score)?|auc|auroc|precision|recall|(m|mean)?iou|dice|r2|psnr|ssim|bleu"
)


class Monitor:
    def __init__(self, training: Training, task: Any, metrics: Mapping[str, Any], has_val: bool) -> None:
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
