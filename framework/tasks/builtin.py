"""The classification, multilabel and regression tasks (docs/training.md)."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.schema import ClassificationArgs, MultilabelArgs, RegressionArgs
from framework.data.dataset import inputs_and_labels
from framework.host.errors import SettingError
from framework.models.weights import STD
from framework.tasks.class_names import POSITIVE, positive_label
from framework.tasks.class_weights import weights_for
from framework.tasks.metrics import (
    MAX_SCORES,
    ClassificationMetrics,
    MultilabelMetrics,
    RegressionMetrics,
    SplitMetrics,
)
from framework.tasks.ranking import RANKING_METRICS

log = logging.getLogger("crosstrain")
# With larger targets, the gradient of a squared error makes a new model diverge at any usual learning rate.
_LARGE_TARGET = 100
# The label that torch's cross-entropy ignores.
IGNORE_INDEX = -100


class Mean(NamedTuple):
    """A value to log that is a mean over another count than the loss is."""

    value: Tensor
    over: int | Tensor


class BuiltInTask(ABC):
    """Follows the `DetailedTask` protocol. The "outputs" of its `loss` go to its `SplitMetrics`."""

    has_standard_loss = True
    monitor: ClassVar[str]
    # The metrics that `training.monitor` may name: from `loss`, and from `SplitMetrics.scores`.
    batch_metric_names: ClassVar[tuple[str, ...]] = ("loss", "accuracy")
    split_metric_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, args: dict[str, Any], classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.current_split: str | None = None
        self._checked = False

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> dict[str, Any]: ...

    @abstractmethod
    def new_split_metrics(self, monitor: str | None) -> SplitMetrics: ...

    @abstractmethod
    def mistake_losses(self, model: nn.Module, outputs: Tensor, labels: Tensor) -> Tensor: ...

    def prediction(self, outputs: Tensor) -> tuple[Tensor, float | None]:
        return outputs, None

    @property
    def metric_names(self) -> list[str]:
        of_val = self.batch_metric_names + self.split_metric_names
        return [f"train/{name}" for name in self.batch_metric_names] + [f"val/{name}" for name in of_val]

    def _is_first_batch(self) -> bool:
        """Values are checked once only, since that waits for the device."""
        first, self._checked = not self._checked, True
        return first


class Classification(BuiltInTask):
    has_class_labels = True
    monitor = "val/accuracy"
    split_metric_names = ("balanced_accuracy", "f1")

    def __init__(self, args: dict[str, Any], classes: Sequence[str]) -> None:
        super().__init__(args, classes)
        settings = ClassificationArgs.model_validate(args)
        self.label_smoothing = settings.label_smoothing
        self._tta, self._tta_on_val = settings.tta, settings.tta_on_val
        self._auc, self._positive = settings.auc, settings.positive
        self.class_weights = settings.class_weights
        # For `balanced`, by label. Only training needs them, and sets them from its data.
        self.balanced: Mapping[int, float] = {}
        self._weights: Tensor | None = None
        # The number of outputs, and the lowest and highest label of a batch that did not fit, or zeros.
        self._wrong_labels: tuple[int, Tensor] | None = None

    @property
    def metric_names(self) -> list[str]:
        optional = [*RANKING_METRICS] * bool(self._auc) + ["tta_accuracy"] * self._tta_on_val
        return super().metric_names + [f"val/{name}" for name in optional]

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        inputs, labels = inputs_and_labels(batch)
        logits, soft = model(inputs), labels.is_floating_point()
        if self._is_first_batch():
            _check_classification(logits, labels)
            self._check_positive(logits.shape[1])
            if self._tta:
                _check_images(inputs)
        # Scores stay comparable between runs that smooth or weight differently.
        smoothing = self.label_smoothing if model.training else 0.0
        weights = None if self.current_split else self._weights_for(logits)
        if soft or logits.is_cpu:
            try:
                loss, weight = _cross_entropy(logits, labels if soft else labels.long(), weights, smoothing)
            except IndexError:
                raise _label_error(logits.shape[1], int(labels.min()), int(labels.max())) from None
        else:
            safe, is_wrong = self._labels_on_gpu(labels.long(), logits.shape[1])
            loss, weight = _cross_entropy(logits, safe, weights, smoothing)
            loss = loss.masked_fill(is_wrong, math.nan)
        true = labels.argmax(1) if soft else labels
        count, scores = _count_labelled(true), logits.detach()
        accuracy = _accuracy(scores, true, count)
        result: dict[str, Any] = {"loss": loss, "count": count, "accuracy": accuracy}
        if weight is not None:
            result |= {"count": weight, "accuracy": Mean(accuracy, count)}
        if self._tta and self.current_split and (self.current_split != "val" or self._tta_on_val):
            result["tta_accuracy"] = _accuracy(over_views(model, inputs, logits, self._tta), true, count)
        return {**result, "outputs": (scores, true)}

    def _check_positive(self, outputs: int) -> None:
        if self._positive is not None and outputs != 2:
            hint = "Remove it: scores.json has the scores of each class."
            raise SettingError(POSITIVE, f"is for two classes, but there are {outputs:,}. {hint}")
        positive_label(self._positive, self.classes)

    def _weights_for(self, logits: Tensor) -> Tensor | None:
        """They are made at the first batch, which tells the number of classes."""
        if self.class_weights is None:
            return None
        if self._weights is None:
            outputs, given = logits.shape[1], self.class_weights
            listed = [self.balanced.get(n, 1.0) for n in range(outputs)] if given == "balanced" else given
            self._weights = weights_for(listed, self.classes, outputs)
        self._weights = self._weights.to(logits.device, non_blocking=logits.is_cuda)
        return self._weights

    def _labels_on_gpu(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """A label out of range would be a device-side assert, and a check in each step would be a sync.

        So return safe labels, and whether any was wrong. That makes the loss NaN, which skips the step, and
        `after_skipped_step` then raises the error.
        """
        safe = labels.where(labels == labels.clamp(0, classes - 1), IGNORE_INDEX)
        is_wrong = (safe != labels).any()
        earlier = self._wrong_labels[1] if self._wrong_labels else labels.new_zeros(2)
        self._wrong_labels = classes, torch.stack(labels.aminmax()).where(is_wrong, earlier)
        if self.current_split:
            self._check_labels()
        return safe, is_wrong

    def after_skipped_step(self) -> None:
        self._check_labels()

    def _check_labels(self) -> None:
        """Raise if a label on the GPU was out of range. It waits for the device."""
        if self._wrong_labels:
            (classes, extremes), self._wrong_labels = self._wrong_labels, None
            if any(found := extremes.tolist()):
                raise _label_error(classes, *found)

    def new_split_metrics(self, monitor: str | None) -> SplitMetrics:
        is_asked = self._auc is True or (monitor or "").removeprefix("val/") in RANKING_METRICS
        max_scores = 0 if not self._auc else math.inf if is_asked else MAX_SCORES
        positive = positive_label(self._positive, self.classes) if len(self.classes) <= 2 else None
        return ClassificationMetrics(max_scores, positive)

    def mistake_losses(self, model: nn.Module, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(outputs.float(), labels.long(), reduction="none")
        return losses.where((outputs.argmax(1) != labels) & (labels >= 0), -math.inf)

    def prediction(self, outputs: Tensor) -> tuple[Tensor, float | None]:
        return outputs.argmax(), float(outputs.float().softmax(0).max())


def _cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    """torch's mean loss, and the sum of the weights that it is a mean over, unless that is the samples."""
    if weights is None or labels.is_floating_point():
        return F.cross_entropy(logits.float(), labels, weights, label_smoothing=smoothing), None
    # As weights[labels], with 0 for IGNORE_INDEX.
    each = -F.nll_loss(weights.expand_as(logits), labels, reduction="none")
    # Smoothing would give a sample of weight 0 a loss, which a micro-batch of only such could not count.
    labels, total = labels.where(each > 0, IGNORE_INDEX), each.sum()
    # torch's own mean waits for the GPU when it smooths.
    loss = F.cross_entropy(logits.float(), labels, weights, reduction="sum", label_smoothing=smoothing)
    return loss / (total + (total == 0)), total


def _count_labelled(labels: Tensor) -> int | Tensor:
    """How many labels are not IGNORE_INDEX. On a CPU, searching a list is faster than tensor operations."""
    if labels.is_cpu and labels.ndim == 1 and IGNORE_INDEX not in (listed := labels.tolist()):
        return len(listed)
    return (labels.long() != IGNORE_INDEX).sum()


def _accuracy(logits: Tensor, labels: Tensor, count: int | Tensor) -> Tensor:
    right = logits.argmax(1) == labels
    return right if isinstance(count, int) else right.sum() / count


def _label_error(classes: int, lowest: int, highest: int) -> SettingError:
    found = f"gives {classes} classes, but labels run from {lowest} to {highest}"
    return SettingError("model.name", f"{found}. Number them from 0, with an output for each.")


def _check_classification(logits: Any, labels: Tensor) -> None:
    soft = labels.is_floating_point()
    if not isinstance(logits, Tensor) or logits.ndim != 2 or labels.shape != logits.shape[: 1 + soft]:
        found = _describe_shapes(logits, labels)
    elif logits.shape[1] < 2:
        found = "there is only one class or output, so every answer would be right"
    elif soft and (labels.min() < 0 or (labels.sum(1) - 1).abs().max() > 0.01):
        found = "the labels are floats that are not probabilities with a sum of 1"
    else:
        return
    hint = "Give a logit for each class and a whole class number for each sample"
    others = "or take multilabel, regression or a task of your own"
    raise SettingError("task.name", f"is classification, but {found}. {hint}, {others}.")


class Multilabel(BuiltInTask):
    monitor = "val/f1"
    split_metric_names = ("f1", "micro_f1", "precision", "recall")

    def __init__(self, args: dict[str, Any], classes: Sequence[str]) -> None:
        super().__init__(args, classes)
        self.threshold = MultilabelArgs.model_validate(args).threshold

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        hint = "Give each sample a row with 0 or 1 for every label, and the model an output for each."
        logits, labels = _as_rows(model, batch, "multilabel", hint)
        if self._is_first_batch() and (labels.min() < 0 or labels.max() > 1):
            found = f"the labels run from {labels.min():g} to {labels.max():g}"
            raise SettingError("task.name", f"is multilabel, but {found}. {hint}")
        chosen, true = logits.detach().sigmoid() >= self.threshold, labels >= 0.5
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        right = (chosen == true).all(1)
        return {"loss": loss, "count": len(labels), "accuracy": right, "outputs": (logits.detach(), true)}

    def new_split_metrics(self, monitor: str | None) -> SplitMetrics:
        return MultilabelMetrics(self.threshold)

    def mistake_losses(self, model: nn.Module, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(outputs, labels.float(), reduction="none").mean(1)
        return losses.where(((outputs.sigmoid() >= self.threshold) != labels).any(1), -math.inf)

    def prediction(self, outputs: Tensor) -> tuple[Tensor, float | None]:
        return outputs.sigmoid() >= self.threshold, None


class Regression(BuiltInTask):
    # The only metric in which targets of different units have the same weight.
    monitor = "val/loss"
    batch_metric_names = ("loss", "mae")
    split_metric_names = ("rmse", "r2")

    def __init__(self, args: dict[str, Any], classes: Sequence[str]) -> None:
        super().__init__(args, classes)
        self.loss_name = RegressionArgs.model_validate(args).loss

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        hint = "Give each sample a number or a row of numbers, and the model an output for each."
        outputs, targets = _as_rows(model, batch, "regression", hint)
        std = getattr(model, STD, None)
        if self._is_first_batch() and std is None and (largest := targets.abs().max()) > _LARGE_TARGET:
            hint = f"If it does not learn, scale its outputs, and give it a buffer {STD} (docs/training.md)."
            log.warning("Targets reach %s, and your model is not scaled to them. %s", f"{largest:,.0f}", hint)
        errors = outputs - targets
        loss = self._loss_of(errors, std, "mean")
        mae = errors.detach().abs()
        return {"loss": loss, "count": len(targets), "mae": mae, "outputs": (outputs.detach(), targets)}

    def new_split_metrics(self, monitor: str | None) -> SplitMetrics:
        return RegressionMetrics()

    def mistake_losses(self, model: nn.Module, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._loss_of(outputs - labels, getattr(model, STD, None), "none").mean(1)

    def _loss_of(self, errors: Tensor, std: Tensor | None, reduction: str) -> Tensor:
        scaled = errors if std is None else errors / std
        function: Any = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}[self.loss_name]
        loss: Tensor = function(scaled, scaled.new_zeros(scaled.shape), reduction=reduction)
        return loss


def _as_rows(model: nn.Module, batch: Any, task: str, hint: str) -> tuple[Tensor, Tensor]:
    """Outputs and labels in float32, of one shape: a column against a row would broadcast to a square."""
    inputs, labels = inputs_and_labels(batch)
    outputs = model(inputs)
    fits = isinstance(outputs, Tensor) and outputs.ndim <= 2 and outputs.numel() == labels.numel()
    # squeeze() takes a lone sample's axis away.
    if fits and (outputs.shape[:1] == labels.shape[:1] or len(labels) == 1):
        return outputs.float().reshape(len(labels), -1), labels.float().reshape(len(labels), -1)
    raise SettingError("task.name", f"is {task}, but {_describe_shapes(outputs, labels)}. {hint}")


def _describe_shapes(outputs: Any, labels: Tensor) -> str:
    given = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
    return f"the model gave {given} for {labels.dtype} labels of shape {list(labels.shape)}"


BUILT_IN_TASKS: dict[str, type[BuiltInTask]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
}


def over_views(model: nn.Module, images: Tensor, plain: Tensor, tta: str) -> Tensor:
    """Test-time augmentation: the weighted mean of the logits. `plain` are those of the original images.

    The views and their weights are Keller Jordan's (arXiv:2404.00498).
    """
    total, weights = plain.float(), 1.0
    for view, weight in _other_views(images, shifts=tta == "mirror_shift"):
        # In the images' own layout, since a model may call `view` on them.
        total = total.add(model(torch.empty_like(images).copy_(view)), alpha=weight)
        weights += weight
    return total / weights


def _other_views(images: Tensor, shifts: bool) -> Iterator[tuple[Tensor, float]]:
    yield images.flip(3), 1.0
    if shifts:
        padded = F.pad(images, (1, 1, 1, 1), "reflect")
        for shifted in padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]:
            yield shifted, 0.5
            yield shifted.flip(3), 0.5


def _check_images(inputs: Any) -> None:
    if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and min(inputs.shape[2:]) > 1):
        found = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else f"in a {type(inputs).__name__}"
        problem = f"needs images as channels x height x width, but a sample is {found}"
        raise SettingError("task.args.tta", f"{problem}. Set it to null.")
