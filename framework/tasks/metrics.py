"""The built-in tasks' scores for each class or target, summed over batches and ranks."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_Values = dict[str, float | None]


class Scores(NamedTuple):
    # To be logged, beside the means of what the task's loss returned.
    metrics: dict[str, float]
    # Plain JSON, as docs/training.md describes it.
    details: dict[str, Any]


class SplitMetrics(ABC):
    """A built-in task's metrics over a whole split.

    It keeps running sums: a tensor for each batch would stop malloc from reusing the logits' memory.
    """

    @abstractmethod
    def add(self, outputs: Tensor, labels: Tensor) -> None: ...

    @abstractmethod
    def state(self) -> Any:
        """This rank's sums, on the CPU. None if it had no samples."""

    @abstractmethod
    def scores(self, states: list[Any], names: Sequence[str]) -> Scores:
        """Combine the `state()` of each rank that had samples. `names` are those of the classes."""


class ClassificationMetrics(SplitMetrics):
    """A sparse confusion matrix: a dense one for 20,000 classes would take 3 GB."""

    def __init__(self) -> None:
        self._pairs = Counter[int]()
        self._classes = 0

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        self._classes = outputs.shape[1]
        self._pairs.update((labels.long() * self._classes + outputs.argmax(1)).tolist())

    def state(self) -> tuple[int, Counter[int]] | None:
        return (self._classes, self._pairs) if self._pairs else None

    def scores(self, states: list[Any], names: Sequence[str]) -> Scores:
        names = _unique_names(names, states[0][0])
        hits, predicted, counts = ([0] * len(names) for _ in range(3))
        confusion: dict[str, dict[str, int]] = defaultdict(dict)
        for pair, count in sorted(sum((pairs for _, pairs in states), Counter()).items()):
            true, answer = divmod(pair, len(names))
            # Cross-entropy ignores the label -100.
            if true >= 0:
                confusion[names[true]][names[answer]] = count
                counts[true] += count
                predicted[answer] += count
                hits[true] += count * (true == answer)
        details = _by_class(names, hits, predicted, counts)
        return Scores({}, {"task": "classification", **details, "confusion": dict(confusion)})


class MultilabelMetrics(SplitMetrics):
    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._sums: Tensor | None = None

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        chosen = outputs.sigmoid() >= self._threshold
        sums = torch.stack([chosen & labels, chosen, labels]).sum(1)
        self._sums = sums if self._sums is None else self._sums + sums

    def state(self) -> Tensor | None:
        return None if self._sums is None else self._sums.cpu()

    def scores(self, states: list[Any], names: Sequence[str]) -> Scores:
        hits, predicted, counts = torch.stack(states).sum(0).tolist()
        details = _by_class(_unique_names(names, len(hits)), hits, predicted, counts)
        pooled, mean = _precision_recall_f1(sum(hits), sum(predicted), sum(counts)), details["mean"]
        metrics = {"f1": mean["f1"], "micro_f1": pooled["f1"], **mean}
        return Scores(_as_metrics(metrics), {"task": "multilabel", **details})


class _Errors(NamedTuple):
    """For each target, in float64. `spread` is the sum of squared distances from `mean`."""

    samples: int
    absolute: Tensor
    squared: Tensor
    mean: Tensor
    spread: Tensor

    def merged(self, other: Self) -> "_Errors":
        # Chan's formula: a sum of squares would lose targets that are large and vary little, such as times.
        samples, apart = self.samples + other.samples, other.mean - self.mean
        spread = self.spread + other.spread + apart**2 * (self.samples * other.samples / samples)
        mean = self.mean + apart * (other.samples / samples)
        return _Errors(samples, self.absolute + other.absolute, self.squared + other.squared, mean, spread)


class RegressionMetrics(SplitMetrics):
    def __init__(self) -> None:
        self._errors: _Errors | None = None

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        targets = labels.cpu().double()
        errors, mean = outputs.cpu().double() - targets, targets.mean(0)
        spread = (targets - mean).square().sum(0)
        batch = _Errors(len(targets), errors.abs().sum(0), errors.square().sum(0), mean, spread)
        self._errors = self._errors.merged(batch) if self._errors else batch

    def state(self) -> _Errors | None:
        return self._errors

    def scores(self, states: list[Any], names: Sequence[str]) -> Scores:
        whole = states[0]
        for state in states[1:]:
            whole = whole.merged(state)
        varies = whole.spread != 0
        columns = {
            "mae": whole.absolute / whole.samples,
            "rmse": (whole.squared / whole.samples).sqrt(),
            "r2": torch.where(varies, 1 - whole.squared / whole.spread, math.nan),
        }
        metrics = {
            name: float((one[varies] if name == "r2" else one).mean()) for name, one in columns.items()
        }
        rows = zip(
            _unique_names(names, len(varies)), torch.stack(list(columns.values()), 1).tolist(), strict=True
        )
        targets = {
            name: {**_finite(zip(columns, row, strict=True)), "count": whole.samples} for name, row in rows
        }
        return Scores(metrics, {"task": "regression", "classes": targets, "mean": _finite(metrics.items())})


def _by_class(
    names: Sequence[str], hits: list[int], predicted: list[int], counts: list[int]
) -> dict[str, Any]:
    rows = zip(names, hits, predicted, counts, strict=True)
    classes = {name: {**_precision_recall_f1(*numbers), "count": numbers[-1]} for name, *numbers in rows}
    # Means leave out a class that neither occurs nor is predicted. Any other undefined score counts as 0.
    present = [one for one in classes.values() if one["f1"] is not None]
    mean = {
        name: _ratio(sum(one[name] or 0.0 for one in present), len(present))
        for name in _precision_recall_f1(0, 0, 0)
    }
    return {"classes": classes, "mean": mean}


def _precision_recall_f1(hits: int, predicted: int, count: int) -> _Values:
    f1 = _ratio(2 * hits, predicted + count)
    return {"precision": _ratio(hits, predicted), "recall": _ratio(hits, count), "f1": f1}


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _finite(figures: Iterable[tuple[str, float]]) -> _Values:
    return {name: value if math.isfinite(value) else None for name, value in figures}


def _as_metrics(figures: _Values) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in figures.items()}


def _unique_names(names: Sequence[str], outputs: int) -> list[str]:
    """A different name for each output: ImageNet has two classes called crane."""
    known = list(names) if len(names) <= outputs else []
    given = [*known, *map(str, range(len(known), outputs))]
    uses = Counter(given)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(given)]
