"""The callback behind `--overfit`. Stored configs name it as `framework.engine.overfit:Judge`."""

import math
from collections.abc import Mapping
from typing import Any

from framework.engine.callbacks import Event

ENOUGH_ACCURACY, ENOUGH_R2, SMALL_SHARE_OF_LOSS = 0.99, 0.95, 0.01


class Judge:
    """Stops the run once the batch is learnt, and writes a verdict to the summary. `val` is that batch."""

    def __init__(self) -> None:
        # The loss of the first step, and then that of each epoch.
        self._losses: list[float] = []

    def on_log(self, event: Event) -> None:
        if not self._losses and "train/loss" in event.metrics:
            self._losses.append(event.metrics["train/loss"])

    def on_epoch_end(self, event: Event) -> None:
        self._losses.append(event.metrics["train/loss"])
        learnt, verdict = self._judge(event)
        event.run.summary["overfit"] = {"learnt": learnt, "verdict": verdict}
        if learnt:
            event.run.stop("the batch is learnt")

    def _judge(self, event: Event) -> tuple[bool | None, str]:
        metrics, first, last = event.metrics, self._losses[0], self._losses[-1]
        name, enough = _measure(metrics)
        facts = f"the loss went from {first:.4g} to {last:.4g}"
        if name:
            facts = f"its {name} on it is {metrics[f'val/{name}']:.3f}, and {facts}"
        facts = f"in {event.step:,} steps: {facts}."
        # Each side of a GAN drives the other's loss up.
        is_plain = name or not hasattr(event.run.task, "step")
        if metrics[f"val/{name}"] >= enough if name else is_plain and 0 <= last < SMALL_SHARE_OF_LOSS * first:
            return True, f"The model learnt the batch {facts}"
        if not name and (not is_plain or last < first - 0.1 * abs(first)):
            hint = (
                'If that is not near the least that your loss can be, it did not. An "accuracy" from 0 to 1'
            )
            return None, f"It may have learnt the batch {facts}\n{hint} among your task's results would tell."
        return False, f"The model did not learn the batch {facts}\n{self._where_to_look(metrics)}"

    def _where_to_look(self, metrics: Mapping[str, float]) -> str:
        # There is only one if every step was skipped.
        first, before, last = self._losses[0], self._losses[-2:][0], self._losses[-1]
        if ENOUGH_ACCURACY <= metrics.get("train/accuracy", 0) <= 1:
            hint = "Look at BatchNorm's statistics, and at code that asks for self.training."
            return f"It is right in training mode, but not in eval mode. {hint}"
        if math.isclose(first, last, rel_tol=0.01):
            hint = "Look for a training.optimizer.lr near 0, frozen weights, or a detach() in the model."
            return f"The loss has hardly moved. {hint}"
        if not last < first:
            return "The loss has risen. Lower training.optimizer.lr, and check the sign of the loss."
        if last < before - 0.01 * abs(before):
            return "The loss is still falling. Raise training.optimizer.lr or training.epochs."
        return (
            "The loss has stalled. Look at the batch in report.html for inputs that are blank or alike, and "
            "at the model for a softmax before the loss or too few weights. Or change the learning rate."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses = list(state["losses"])


def _measure(metrics: Mapping[str, float]) -> tuple[str, float]:
    """The metric to judge by, and the value that is enough.

    The loss is a last resort: label smoothing holds it up, and it falls on learning the targets' mean.
    """
    if 0 <= metrics.get("val/accuracy", -1) <= 1:
        return "accuracy", ENOUGH_ACCURACY
    return ("r2", ENOUGH_R2) if math.isfinite(metrics.get("val/r2", math.nan)) else ("", 0.0)
