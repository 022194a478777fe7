"""How well one class's scores rank its samples above the rest: AUC, average precision and their curves."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from framework.data.listing import Indices

RANKING_METRICS = ("auc", "average_precision")
# The metrics use every threshold. Their spread, and a drawing, need only so many.
_THRESHOLDS_FOR_SPREAD, _THRESHOLDS_DRAWN = 500, 40


def log_odds(logits: Tensor) -> NDArray[np.float32]:
    """These rank as the probabilities do, but a confident model's probabilities all round to 1."""
    logs = logits.cpu().double().log_softmax(1)
    top = logs.argmax(1, keepdim=True)
    others = logs.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
    return (logs - (-logs.exp()).log1p().scatter(1, top, others)).float().numpy()


class Ranking:
    """One class against the rest. There must be samples of both."""

    def __init__(self, scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> None:
        self._scores, self._is_positive = np.ascontiguousarray(scores), is_positive
        self._thresholds = np.unique(scores[is_positive])
        self.metrics = dict(zip(RANKING_METRICS, _areas(self._counts())[0].tolist(), strict=True))

    def without_each(self, parts: Indices) -> NDArray[np.float64]:
        """A row of both metrics for each part that is left out."""
        counts = self._counts(_THRESHOLDS_FOR_SPREAD, parts)
        return _areas(counts.sum(0) - counts)

    def curves(self) -> dict[str, list[float]]:
        """The points of the ROC and precision-recall curves, from the highest threshold down."""
        counts = self._counts(_THRESHOLDS_DRAWN)[0]
        false, true = counts[:, counts.any(0)].cumsum(1)
        points = {"false_positive_rate": false / false[-1], "recall": true / true[-1]}
        return {
            name: one.round(4).tolist()
            for name, one in (points | {"precision": true / (true + false)}).items()
        }

    def _counts(self, most: int | None = None, parts: Indices | None = None) -> Indices:
        """Count samples by part, by negative or positive, and by level from the highest score down.

        A level is one of the positives' scores, or all that lies between two of them.
        """
        thresholds = self._thresholds[:: -(-len(self._thresholds) // most) if most else 1]
        below = thresholds.searchsorted(self._scores)
        levels = 2 * below + (thresholds.take(below, mode="clip") == self._scores)
        shape = 1 if parts is None else int(parts.max()) + 1, 2, 2 * len(thresholds) + 1
        rows = self._is_positive if parts is None else 2 * parts + self._is_positive
        return np.bincount(rows * shape[2] + levels, minlength=math.prod(shape)).reshape(shape)[..., ::-1]


def mean_areas(rankings: list[Ranking], parts: Indices) -> dict[str, tuple[float, NDArray[np.float64]]]:
    """Each metric's mean over the classes, and that without each part if there are several."""
    values, left_out = np.full(2, math.nan), np.zeros((0, 2))
    if rankings:
        values = np.mean([list(one.metrics.values()) for one in rankings], 0)
    if rankings and parts.any():
        each = np.stack([one.without_each(parts) for one in rankings])
        # A class whose samples are all in one part is not in the mean without that part.
        left_out = np.nansum(each, axis=0) / np.isfinite(each).sum(axis=0)
    return {name: (float(values[n]), left_out[:, n]) for n, name in enumerate(RANKING_METRICS)}


def _areas(counts: Indices) -> NDArray[Any]:
    """AUC and average precision for each part of `counts`. NaN for one that lacks positives or negatives."""
    negatives, positives = counts[:, 0], counts[:, 1]
    false, true = negatives.cumsum(1), positives.cumsum(1)
    # A tie counts half.
    pairs = (negatives * (true - positives / 2)).sum(1)
    precisions = (positives * true / np.maximum(true + false, 1)).sum(1)
    with np.errstate(invalid="ignore"):
        areas = np.stack([pairs / (true[:, -1] * false[:, -1]), precisions / true[:, -1]], 1)
    return np.where(np.isnan(areas[:, :1]), math.nan, areas)
