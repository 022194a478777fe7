"""The built-in tasks' scores for each class or target, summed over batches and ranks."""

import math
from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from framework.data.listing import Indices
from framework.tasks.intervals import PARTS, interval, parts_of
from framework.tasks.ranking import Ranking, log_odds, mean_areas

# Past so many samples times classes, the scores for auc and average_precision are kept only on request.
MAX_SCORES = 5_000_000
_MAX_CURVES = 8

_Values = dict[str, float | None]
_Sums = NDArray[np.float64]
# Returns every rank's value.
Gather = Callable[[Any], list[Any]]


class Scores(NamedTuple):
    # To be logged, beside the means of what the task's loss returned.
    metrics: dict[str, float]
    # Plain JSON, as docs/training.md describes it.
    details: dict[str, Any]


class SplitMetrics(ABC):
    """A built-in task's metrics over a whole split.

    It keeps running sums: a tensor for each batch would stop malloc from reusing the logits' memory.
    For confidence intervals, it keeps a row of them for each part of the split.
    """

    def __init__(self) -> None:
        # In each row, the last entry counts the samples.
        self._sums: _Sums = np.zeros((0, 0))
        self._knows_parts = True
        # For a metric that is no function of the sums: its value, and that without each part.
        self._others: dict[str, tuple[float, _Sums]] = {}

    def add(self, outputs: Tensor, labels: Tensor, units: Indices | None) -> None:
        """`units` number what is independent, the samples or their groups. Without them, no intervals."""
        # A user's collate function may change the number of rows, and then nothing tells whose they are.
        if units is not None and len(units) == len(labels):
            parts = parts_of(units)
        else:
            parts, self._knows_parts = np.zeros(len(labels), np.int64), False
        if not self._sums.size:
            self._sums = np.zeros((1 if units is None else PARTS, self._width(outputs.shape[1]) + 1))
        with np.errstate(all="ignore"):
            self._add(outputs, labels, parts)

    def scores(self, gather: Gather, names: Sequence[str], groups: int | None = None) -> Scores | None:
        """Merge the ranks, which all call this. `names` are the classes'. None if there were no samples."""
        with np.errstate(all="ignore"):
            if not (found := [one for one in self._gather_sums(gather) if one.size]):
                return None
            self._sums = sum(found[1:], found[0])
            total = self._sums.sum(0)
            details, metrics = self._details(total, gather, names), self._metrics(total)
            metrics |= {name: value for name, (value, _) in self._others.items()}
            details["overall"] = _finite(metrics.items())
            if len(self._sums) > 1 and all(gather(self._knows_parts)):
                details |= {"intervals": self._intervals(metrics, total, groups), "groups": groups}
        return Scores(metrics, details)

    def _intervals(self, metrics: dict[str, float], total: _Sums, groups: int | None) -> dict[str, Any]:
        without, intervals = [self._metrics(total - part) for part in self._sums if part[-1]], {}
        for name, value in metrics.items():
            _, left_out = self._others.get(name) or (value, np.array([one[name] for one in without]))
            samples, most = self._sample_sizes(name, total)
            intervals[name] = interval(name, value, left_out, min(samples, groups or samples), most)
        return intervals

    def _gather_sums(self, gather: Gather) -> list[_Sums]:
        return gather(self._sums)

    def _sample_sizes(self, metric: str, total: _Sums) -> tuple[float, float]:
        """The `samples` and `most` that `interval` takes."""
        return float(total[-1]), math.inf

    @abstractmethod
    def _width(self, outputs: int) -> int:
        """How many sums there are for a model with so many outputs, besides the count of samples."""

    @abstractmethod
    def _add(self, outputs: Tensor, labels: Tensor, parts: Indices) -> None: ...

    @abstractmethod
    def _metrics(self, sums: _Sums) -> dict[str, float]:
        """From one row of sums. An undefined metric is NaN."""

    @abstractmethod
    def _details(self, total: _Sums, gather: Gather, names: Sequence[str]) -> dict[str, Any]: ...


class _ClassCounts(SplitMetrics):
    """The sums are each class's hits, predictions and samples, then the samples that are wholly right."""

    def _width(self, outputs: int) -> int:
        return 3 * outputs + 1

    def _sample_sizes(self, metric: str, total: _Sums) -> tuple[float, float]:
        """A rare class's few samples may all be right by luck, and then their spread shows nothing."""
        if metric == "accuracy":
            return super()._sample_sizes(metric, total)
        counts = total[:-2].reshape(3, -1)[2]
        counts = counts[counts > 0]
        harmonic = 1 / _mean(1 / counts)
        # The variance of a mean of recalls is that of one share of so many samples, if they are alike.
        most = harmonic * len(counts)
        # That holds for the AUC of two classes too. Of more, each AUC has a third of its recall's variance.
        limits = {"balanced_accuracy": most, "recall": most, "auc": most if len(counts) == 2 else 3 * most}
        return harmonic, limits.get(metric, math.inf)

    def _by_class(self, total: _Sums, names: Sequence[str]) -> dict[str, Any]:
        hits, predicted, counts = total[:-2].reshape(3, -1).astype(np.int64).tolist()
        rows = zip(_unique_names(names, len(hits)), hits, predicted, counts, strict=True)
        classes = {name: {**_precision_recall_f1(*numbers), "count": numbers[-1]} for name, *numbers in rows}
        return {"classes": classes, "mean": _finite(_macro_means(total).items())}


class ClassificationMetrics(_ClassCounts):
    def __init__(self, max_scores: float, positive: int | None) -> None:
        """`positive` counts only if there turn out to be two classes."""
        super().__init__()
        self._positive = positive
        # A sparse confusion matrix: a dense one for 20,000 classes would take 3 GB.
        self._pairs = Counter[int]()
        self._max_scores, self._score_count = max_scores, 0
        # For each sample: its scores, and its label and part.
        self._scores, self._samples = array("f"), array("q")

    def _add(self, outputs: Tensor, labels: Tensor, parts: Indices) -> None:
        classes, true = outputs.shape[1], labels.cpu().long().numpy()
        # Cross-entropy ignores the label -100.
        kept = true >= 0
        true, answers, parts = true[kept], outputs.argmax(1).cpu().numpy()[kept], parts[kept]
        self._pairs.update((true * classes + answers).tolist())
        for column, amount in (true, true == answers), (classes + answers, 1), (2 * classes + true, 1):
            np.add.at(self._sums, (parts, column), amount)
        np.add.at(self._sums[:, -2], parts, true == answers)
        np.add.at(self._sums[:, -1], parts, 1)
        self._score_count += len(true) * classes
        if self._score_count <= self._max_scores:
            self._scores.frombytes(log_odds(outputs)[kept].tobytes())
            self._samples.frombytes(np.stack([true, parts], 1).tobytes())

    def _metrics(self, sums: _Sums) -> dict[str, float]:
        hits, predicted, counts = sums[:-2].reshape(3, -1)
        label = self._positive_of(len(hits))
        f1 = _macro_means(sums)["f1"] if label is None else 2 * hits[label] / (predicted + counts)[label]
        balanced = _mean((hits / counts)[counts > 0])
        return {"accuracy": float(sums[-2] / sums[-1]), "balanced_accuracy": balanced, "f1": float(f1)}

    def _positive_of(self, classes: int) -> int | None:
        return self._positive if classes == 2 else None

    def _details(self, total: _Sums, gather: Gather, names: Sequence[str]) -> dict[str, Any]:
        details = self._by_class(total, names)
        names = list(details["classes"])
        confusion: dict[str, dict[str, int]] = defaultdict(dict)
        for pair, count in sorted(sum(gather(self._pairs), Counter()).items()):
            true, answer = divmod(pair, len(names))
            confusion[names[true]][names[answer]] = count
        if (positive := self._positive_of(len(names))) is not None:
            details["positive"] = names[positive]
        # By the count of all ranks, so that their number does not decide.
        if total[-1] * len(names) <= self._max_scores and self._max_scores:
            details["curves"] = self._rank(gather, names, positive)
        return {"task": "classification", **details, "confusion": dict(confusion)}

    def _rank(self, gather: Gather, names: Sequence[str], positive: int | None) -> dict[str, Any]:
        """Compute auc and average_precision, and return the curves of the classes with the lowest AUC."""
        scores = np.concatenate(gather(np.asarray(self._scores))).reshape(-1, len(names))
        true, parts = np.concatenate(gather(np.asarray(self._samples))).reshape(-1, 2).T
        present, rankings = np.unique(true).tolist(), {}
        if len(present) > 1 and not np.isnan(scores).any():
            labels = present if positive is None else [positive]
            rankings = {label: Ranking(scores[:, label], true == label) for label in labels}
        self._others = mean_areas(list(rankings.values()), np.unique(parts, return_inverse=True)[1])
        weakest = sorted(rankings, key=lambda label: rankings[label].metrics["auc"])[:_MAX_CURVES]
        return {names[label]: rankings[label].metrics | rankings[label].curves() for label in sorted(weakest)}


class MultilabelMetrics(_ClassCounts):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self._threshold = threshold

    def _add(self, outputs: Tensor, labels: Tensor, parts: Indices) -> None:
        chosen, true = (outputs.sigmoid() >= self._threshold).cpu().numpy(), labels.cpu().numpy()
        _add_rows(self._sums, parts, chosen & true, chosen, true, (chosen == true).all(1))

    def _metrics(self, sums: _Sums) -> dict[str, float]:
        (hits, predicted, counts), means = sums[:-2].reshape(3, -1).sum(1), _macro_means(sums)
        pooled = float(2 * hits / (predicted + counts))
        return {"accuracy": float(sums[-2] / sums[-1]), "f1": means["f1"], "micro_f1": pooled, **means}

    def _details(self, total: _Sums, gather: Gather, names: Sequence[str]) -> dict[str, Any]:
        return {"task": "multilabel", **self._by_class(total, names)}


class RegressionMetrics(SplitMetrics):
    """For each target, it sums the errors and the distances from an origin, and the squares of both.

    The origin is a sample's targets: squares of the targets would lose those that are large and vary little.
    """

    _origin: _Sums | None = None

    def _width(self, outputs: int) -> int:
        return 4 * outputs

    def _add(self, outputs: Tensor, labels: Tensor, parts: Indices) -> None:
        targets = labels.cpu().double().numpy()
        if self._origin is None:
            self._origin = targets[0].copy()
        errors, apart = outputs.cpu().double().numpy() - targets, targets - self._origin
        _add_rows(self._sums, parts, abs(errors), errors**2, apart, apart**2)

    def _gather_sums(self, gather: Gather) -> list[_Sums]:
        origins = [one for one in gather(self._origin) if one is not None]
        if self._origin is not None:
            # To the first rank's origin, in place.
            shift, samples = self._origin - origins[0], self._sums[:, -1:]
            _, _, apart, squares = np.split(self._sums[:, :-1], 4, 1)
            squares += 2 * shift * apart + samples * shift**2
            apart += samples * shift
        return gather(self._sums)

    def _by_target(self, sums: _Sums) -> dict[str, _Sums]:
        (absolute, squared, apart, squares), samples = sums[:-1].reshape(4, -1), sums[-1]
        spread = squares - apart**2 / samples
        r2 = np.where(spread > 0, 1 - squared / spread, math.nan)
        return {"mae": absolute / samples, "rmse": np.sqrt(squared / samples), "r2": r2}

    def _metrics(self, sums: _Sums) -> dict[str, float]:
        columns = self._by_target(sums).items()
        return {name: _mean(one[~np.isnan(one)] if name == "r2" else one) for name, one in columns}

    def _details(self, total: _Sums, gather: Gather, names: Sequence[str]) -> dict[str, Any]:
        columns = self._by_target(total)
        rows = np.stack(list(columns.values()), 1).tolist()
        targets = {
            name: {**_finite(zip(columns, row, strict=True)), "count": int(total[-1])}
            for name, row in zip(_unique_names(names, len(rows)), rows, strict=True)
        }
        return {"task": "regression", "classes": targets, "mean": _finite(self._metrics(total).items())}


def _add_rows(sums: _Sums, parts: Indices, *columns: NDArray[Any]) -> None:
    """Add each sample's columns, and a 1 that counts it, to the row of its part."""
    rows = np.column_stack([*columns, np.ones(len(parts), bool)])
    for part in np.unique(parts):
        sums[part] += rows[parts == part].sum(0)


def _macro_means(sums: _Sums) -> dict[str, float]:
    """These leave out a class that neither occurs nor is predicted. Any other undefined score counts as 0."""
    by_class = sums[:-2].reshape(3, -1)
    hits, predicted, counts = by_class[:, by_class.any(0)]
    precision, recall = hits / np.maximum(predicted, 1), hits / np.maximum(counts, 1)
    return {
        "precision": _mean(precision),
        "recall": _mean(recall),
        "f1": _mean(2 * hits / (predicted + counts)),
    }


def _mean(values: _Sums) -> float:
    return float(values.mean()) if len(values) else math.nan


def _precision_recall_f1(hits: int, predicted: int, count: int) -> _Values:
    f1 = _ratio(2 * hits, predicted + count)
    return {"precision": _ratio(hits, predicted), "recall": _ratio(hits, count), "f1": f1}


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _finite(figures: Iterable[tuple[str, float]]) -> _Values:
    return {name: value if math.isfinite(value) else None for name, value in figures}


def _unique_names(names: Sequence[str], outputs: int) -> list[str]:
    """A different name for each output: ImageNet has two classes called crane."""
    known = list(names) if len(names) <= outputs else []
    given = [*known, *map(str, range(len(known), outputs))]
    uses = Counter(given)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(given)]
