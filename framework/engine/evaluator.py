"""Scores a model on a split. Each sample counts once, however many ranks share the work."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.dataset import BuiltInDataset, inputs_and_labels
from framework.data.listing import Indices
from framework.engine.debug import (
    MAX_NAMED,
    NAN_HINT,
    KeptBatch,
    SamplePreview,
    non_finite_rows,
    preview_sample,
    without_rows,
)
from framework.engine.devices import move_to_device, seeded_on
from framework.engine.distributed import Fsdp, Ranks, share_buffers
from framework.engine.model_state import tensors_in
from framework.engine.precision import MixedPrecision
from framework.engine.prefetch import Namer, require_same_samples, tag_errors, to_device_async
from framework.engine.update import LossCount, as_count
from framework.host.errors import InputError, SettingError
from framework.loader.rng import derive_seed
from framework.loader.tree import Checksum
from framework.tasks.base import (
    DetailedTask,
    Metric,
    as_result,
    as_scores,
    members_of,
    metrics_of,
    modules_of,
)
from framework.tasks.builtin import Mean
from framework.tasks.metrics import SplitMetrics

log = logging.getLogger("crosstrain")

# A value to log: its name, a mean or the values to take the mean of, and the weight of that mean.
LoggedValue = tuple[str, Tensor, LossCount]

_MAX_PENDING = 1000
_MAX_MISTAKES = MAX_VISUALIZED = 12
_CPU = torch.device("cpu")


class Mistake(NamedTuple):
    """A sample that the model got wrong, for the report."""

    loss: float
    # Its micro-batch, and its row in that.
    info: MicroBatchInfo
    row: int
    preview: SamplePreview
    outputs: Tensor
    label: Tensor


def _by_position(info: MicroBatchInfo) -> list[str]:
    return [str(info.position + row) for row in range(info.samples)]


class Evaluator:
    """Runs the task's `evaluate` or `loss`, and its metrics, over a split. All ranks use it together."""

    def __init__(
        self,
        task: Any,
        amp: MixedPrecision,
        ranks: Ranks,
        seed: int,
        fsdp: Fsdp | None,
        skips: bool = False,
        monitor: str | None = None,
        datasets: Mapping[str, Any] | None = None,
        has_collate: bool = False,
    ) -> None:
        """With `skips`, a sample whose NaN reaches the scores is left out, and listed in `skipped`.

        `monitor` is `training.monitor`. `datasets`, by split, give the groups for confidence intervals.
        """
        self._monitor, self._datasets, self._has_collate = monitor, datasets or {}, has_collate
        self._task, self._members = task, members_of(task)
        self._amp, self._ranks, self._seed, self._fsdp, self._skips = amp, ranks, seed, fsdp, skips
        self.skipped: dict[str, str] = {}
        self.metrics = metrics_of(task, ranks.device)
        # For a DetailedTask, by split: the latest scores of each class, and the worst samples.
        self.details: dict[str, dict[str, Any]] = {}
        self.mistakes: dict[str, list[Mistake]] = {}
        # For a task with `visualize`, by split: the first micro-batches. Only the main rank keeps any.
        self.kept: dict[str, list[KeptBatch]] = {}
        # Most torchmetrics objects merge their own state over ranks. Any other is given every rank's outputs.
        self._self_merging: list[Metric] = []
        self._given_all_outputs: list[Metric] = []
        for metric in self.metrics.values():
            held = nn.ModuleList([metric] if isinstance(metric, nn.Module) else modules_of(metric))
            parts = [one for one in held.modules() if hasattr(one, "sync_on_compute")]
            merges = ranks.size == 1 or (hasattr(metric, "sync_on_compute") and all(map(_can_merge, parts)))
            (self._self_merging if merges else self._given_all_outputs).append(metric)
            for part in parts:
                if not merges:
                    # Or it would count each sample once for each rank. bool() is False.
                    vars(part)["distributed_available_fn"] = bool
                elif ranks.size > 1 and getattr(part, "dist_sync_fn", True) is None:
                    vars(part)["dist_sync_fn"] = partial(_gather_state, ranks)

    def score(
        self,
        model: nn.Module,
        split: str,
        micro_batches: Iterable[MicroBatch],
        cancelled: Callable[[], Any] = bool,
        names: Namer = _by_position,
    ) -> dict[str, float]:
        """Return the metrics of `split`, the same on every rank; none if any rank was `cancelled`."""
        ranks, sums = self._ranks, _Sums()
        if detailed := self._members.detailed:
            sums.classes = detailed.new_split_metrics(self._monitor)
            sums.units = self._units(split, names)
            sums.worst = _WorstSamples(detailed, model)
        with tag_errors(split), self._evaluating(model, split):
            for micro_batch in micro_batches:
                if self._on_any_sharded_rank(cancelled()):
                    break
                is_shown = self._members.visualize and ranks.is_main and sums.samples < MAX_VISUALIZED
                # First, as the task may change the batch in place.
                kept = KeptBatch(micro_batch) if is_shown and micro_batch.info.samples else None
                (batch, info), result = self._forward_without_nan(model, split, micro_batch, names)
                self._add(sums, batch, info, result)
                if kept and kept.samples == info.samples:
                    kept.outputs = kept.copy_of(result.get("outputs"))
                    sums.kept.append(kept)
            if self._fsdp:
                self._fsdp.release(model)
            return {} if ranks.all_reduce_max(bool(cancelled()))[0] else self._merge_ranks(sums, split)

    def _units(self, split: str, names: Namer) -> "_Units | None":
        """None if the split gets no confidence intervals."""
        # It is scored in every epoch, and flatters the epoch that it has chosen.
        if split == "val":
            return None
        units = _Units(self._datasets.get(split), names)
        if units.groups and self._has_collate:
            if self._ranks.is_main:
                reason = "data.collate may reorder a batch, so its rows can't be matched to their groups"
                log.warning("The %s scores have no confidence intervals: %s.", split, reason)
            return None
        return units

    @contextmanager
    def _evaluating(self, model: nn.Module, split: str) -> Iterator[None]:
        share_buffers(model, self._ranks)
        for metric in self.metrics.values():
            metric.reset()
        seeded = seeded_on(self._ranks.device, derive_seed(self._seed, split, self._ranks.rank))
        with torch.no_grad(), _eval_mode(model, self._task), _scoring(self._members.detailed, split), seeded:
            yield

    def _on_any_sharded_rank(self, condition: Any) -> bool:
        """Under FSDP all ranks run each forward pass together, so they must take the same branch."""
        return bool(self._ranks.all_reduce_max(bool(condition))[0] if self._fsdp else condition)

    def _add(self, sums: "_Sums", batch: Any, info: MicroBatchInfo, result: dict[str, Any]) -> None:
        count, sums.checksum = as_count(result.get("count"), info), info.checksum
        sums.means.add(result, info, count)
        # Samples that have no label are in no metric.
        sums.samples += int(count or 0) if self._members.has_class_labels else info.samples
        if sums.classes and info.samples:
            outputs, labels = result["outputs"]
            sums.classes.add(outputs, labels, sums.units.of(info) if sums.units else None)
        if sums.worst:
            sums.worst.add(batch, info, *result["outputs"])
        if self.metrics and info.samples:
            outputs = _outputs(result)
            for metric in self._self_merging:
                metric.update(*outputs)
            if self._given_all_outputs:
                sums.outputs.append((info.position, move_to_device(outputs, _CPU)))

    def _merge_ranks(self, sums: "_Sums", split: str) -> dict[str, float]:
        ranks, detailed = self._ranks, self._members.detailed
        require_same_samples(ranks.gather(sums.checksum), split)
        if self._members.visualize:
            self.kept[split] = sums.kept
        # In the order of the split, as on one rank: a metric may break ties by it.
        for _, outputs in sorted(chain.from_iterable(ranks.gather(sums.outputs)), key=lambda one: one[0]):
            for metric in self._given_all_outputs:
                metric.update(*move_to_device(outputs, ranks.device))
        scores = sums.means.means(ranks, split)
        if detailed and sums.classes and sums.worst:
            groups = sums.units.groups if sums.units else None
            if found := sums.classes.scores(ranks.gather, detailed.classes, groups):
                self.details[split] = found.details
                # The mean of the batches' accuracy stays: a resumed run compares it with its earlier best.
                scores |= {
                    f"{split}/{name}": one for name, one in found.metrics.items() if name != "accuracy"
                }
            self._keep_worst(split, ranks.gather(sums.worst.found))
        with warnings.catch_warnings():
            # torchmetrics warns on a rank that had no samples of the split.
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            for name, metric in self.metrics.items():
                scores.update(_flattened(f"{split}/{name}", metric.compute()))
        return {**scores, f"{split}/count": sum(ranks.gather(sums.samples))}

    def _forward(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        device = self._ranks.device
        moved = move_to_device(to_device_async(batch, device), device)
        forward = partial(self._members.evaluate or self._task.loss, model, moved)
        with self._amp.autocast():
            returned = self._fsdp.run(model, forward) if self._fsdp else forward()
            return as_scores(returned) if self._members.evaluate else as_result(returned)

    def _forward_without_nan(
        self, model: nn.Module, split: str, micro_batch: MicroBatch, names: Namer
    ) -> tuple[MicroBatch, dict[str, Any]]:
        """Run a micro-batch, and again without the samples that hold NaN if that reached the result."""
        result, info = self._forward(model, micro_batch.batch), micro_batch.info
        rows = non_finite_rows(micro_batch.batch, info.samples) if info.samples and _has_nan(result) else []
        if not self._on_any_sharded_rank(rows):
            return micro_batch, result
        rest = without_rows(micro_batch, rows, names(info), split) if rows else micro_batch
        again = self._forward(model, rest.batch)
        # If it is NaN without them too, the cause is in the weights.
        if not rows or (rest.info.samples and _has_nan(again)):
            return micro_batch, result
        errors = dict(rest.info.skipped[len(info.skipped) :])
        if not self._skips:
            found = ", ".join(list(errors)[:MAX_NAMED]) + ", ..." * (len(errors) > MAX_NAMED)
            raise InputError(
                f"There is NaN or infinity in {found}, so the {split} set can't be scored. {NAN_HINT}"
            )
        self.skipped |= errors
        return rest, again

    def _keep_worst(self, split: str, found: list[list[Mistake] | None]) -> None:
        if None in found:
            self.mistakes.pop(split, None)
        else:
            self.mistakes[split] = _worst(one for theirs in found for one in theirs or ())


class _Sums:
    """What one rank has gathered of a split so far."""

    def __init__(self) -> None:
        self.means = RunningMeans()
        self.samples = 0
        self.checksum: Checksum | None = None
        # For the metrics that are given every rank's outputs, each with its position in the split.
        self.outputs: list[tuple[int, Any]] = []
        self.kept: list[KeptBatch] = []
        self.classes: SplitMetrics | None = None
        self.worst: _WorstSamples | None = None
        self.units: _Units | None = None


class _Units:
    """Numbers what is independent in a split, alike under any ranks: its groups, or else its samples."""

    def __init__(self, dataset: Any, names: Namer) -> None:
        self._names = names
        self._numbers: Indices | None = None
        self.groups: int | None = None
        if isinstance(dataset, BuiltInDataset) and dataset.groups is not None:
            _, firsts, numbers = np.unique(
                dataset.groups[dataset.rows], return_index=True, return_inverse=True
            )
            # By first appearance, so that it does not matter how the source has numbered them.
            self._numbers, self.groups = firsts.argsort().argsort()[numbers], len(firsts)

    def of(self, info: MicroBatchInfo) -> Indices:
        if info.names:
            return np.array([derive_seed(name) >> 2 for name in info.names])
        positions = info.position + np.arange(info.samples + len(info.skipped))
        if info.skipped:
            kept = set(self._names(info))
            drawn = self._names(info._replace(samples=len(positions), skipped=()))
            positions = positions[[name in kept for name in drawn]]
        return positions if self._numbers is None else self._numbers[positions]


def _has_nan(result: Mapping[str, Any]) -> bool:
    """Checks the loss and the predictions. Not the targets, which may hold NaN where they are missing."""
    count, outputs = result.get("count"), result.get("outputs")
    predictions = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
    if isinstance(loss := result.get("loss"), Tensor):
        is_bad, checked = not math.isfinite(loss), [predictions] if isinstance(predictions, Tensor) else []
    else:
        # With no loss to go by, all that is logged counts, and so do predictions in lists and dicts.
        logged = (
            torch.as_tensor(v) for k, v in result.items() if k != "outputs" and isinstance(v, float | Tensor)
        )
        is_bad, checked = not all(one.isfinite().all() for one in logged), list(tensors_in(predictions))
    if is_bad and (count is None or bool(count)):
        return True
    return any(not one.is_sparse and one.isnan().any() for one in checked)


def _can_merge(metric: Any) -> bool:
    """torchmetrics gathers a list entry by entry, unless it concatenates it. That hangs on uneven shares."""
    reductions = getattr(metric, "_reductions", {}).items()
    of_lists = (how for name, how in reductions if isinstance(getattr(metric, name), list))
    return metric.sync_on_compute and all(getattr(how, "__name__", "") == "dim_zero_cat" for how in of_lists)


def _gather_state(ranks: Ranks, state: Tensor, group: Any = None) -> list[Tensor]:
    """torchmetrics' own gather aborts when a rank has no samples, whose empty state has another type."""
    return [one.to(state.device) for one in ranks.gather(state.cpu()) if one.numel()] or [state]


@contextmanager
def _eval_mode(*components: Any) -> Iterator[None]:
    together = nn.ModuleList(one for one in components if isinstance(one, nn.Module))
    # Each layer gets its own mode back: a frozen BatchNorm stays frozen.
    modes = {module: module.training for module in together.modules()}
    together.eval()
    try:
        yield
    finally:
        for component in together:
            component.train(modes[component])
        for module, training in modes.items():
            module.training = training


@contextmanager
def _scoring(task: DetailedTask | None, split: str) -> Iterator[None]:
    if task is None:
        yield
        return
    task.current_split = split
    try:
        yield
    finally:
        task.current_split = None


def _outputs(result: Mapping[str, Any]) -> tuple[Any, ...]:
    if "outputs" not in result:
        hint = 'Return {"loss": loss, "outputs": (predictions, targets)} from loss(), or from evaluate().'
        raise SettingError("task.name", f"has metrics, but gives them nothing. {hint}")
    outputs = result["outputs"]
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A metric may give a dict, or a value for each class."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}/{inner}", item)
    else:
        yield name, float(value)


class _WorstSamples:
    """One rank's worst mistakes. They are copied as they pass, so that the report reads no dataset."""

    def __init__(self, task: DetailedTask, model: nn.Module) -> None:
        self._task, self._model = task, model
        # None once a batch has turned out to have an unknown form, which must not stop the evaluation.
        self.found: list[Mistake] | None = []

    def add(self, batch: Any, info: MicroBatchInfo, outputs: Tensor, labels: Tensor) -> None:
        try:
            if info.samples and self.found is not None:
                worse = self._worse_than(self.found, batch, info, outputs, labels)
                self.found = _worst([*self.found, *worse])
        except Exception:
            self.found = None

    def _worse_than(
        self, found: list[Mistake], batch: Any, info: MicroBatchInfo, outputs: Tensor, labels: Tensor
    ) -> Iterable[Mistake]:
        losses = self._task.mistake_losses(self._model, outputs, labels).nan_to_num(
            math.inf, math.inf, -math.inf
        )
        ranked = losses.cpu().sort(descending=True, stable=True)
        threshold = found[-1].loss if len(found) == _MAX_MISTAKES else -math.inf
        for loss, row in zip(*(one[:_MAX_MISTAKES].tolist() for one in ranked), strict=True):
            if loss > threshold:
                inputs = inputs_and_labels(batch)[0]
                preview = preview_sample(inputs[row] if _has_rows(inputs, len(losses)) else None)
                answer, label = (one[row].to("cpu", copy=True) for one in (outputs, labels))
                yield Mistake(loss, info, row, preview, answer, label)


def _has_rows(inputs: Any, count: int) -> bool:
    if isinstance(inputs, Tensor):
        return inputs.shape[:1] == (count,)
    return isinstance(inputs, list | tuple) and len(inputs) == count


def _worst(mistakes: Iterable[Mistake]) -> list[Mistake]:
    """Of equal losses the first in the split wins, whatever the number of ranks."""
    return sorted(mistakes, key=lambda one: (-one.loss, one.info.position, one.row))[:_MAX_MISTAKES]


# Means of what the task returns, in training too


def values_to_log(
    result: Mapping[str, Any], info: MicroBatchInfo, count: LossCount | None = None, copy: bool = True
) -> list[LoggedValue]:
    """The values of a task's result that are to be logged.

    Without `copy`, no tensor may be one that later steps change, such as a weight. With a `count`, a
    single number is a mean over that, and a larger tensor's values each count once.
    """
    entries = []
    for name, value in result.items():
        if name in ("outputs", "count") or not info.samples:
            continue
        if name == "lr" or str(name).startswith("_"):
            raise SettingError("task.name", f"returned {name!r}, a name that Crosstrain keeps. Rename it.")
        over = count
        if isinstance(value, Mean):
            over, value = as_count(value.over, info), value.value
        if not isinstance(value, Tensor):
            try:
                value = torch.tensor(float(value), dtype=torch.float64)
            except (TypeError, ValueError):
                problem = f"returned a {type(value).__name__} as {name!r}, which can't be averaged"
                raise SettingError("task.name", f"{problem}. Return numbers or tensors.") from None
        elif value.requires_grad:
            value = value.detach()
        if size := value.numel():
            weight = info.samples if over is None else size * info.weight if value.ndim else over
            entries.append((name, value.clone() if copy else value, weight))
    return entries


class RunningMeans:
    """Weighted means by name. Values stay on the device until a mean is needed, to avoid a sync."""

    def __init__(self) -> None:
        self._pending: list[LoggedValue] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, result: Mapping[str, Any], info: MicroBatchInfo, count: LossCount | None = None) -> None:
        """Add a result at once: small tensors that are kept stop malloc from reusing the logits' memory."""
        self.extend(values_to_log(result, info, count, copy=False))
        self._flush()

    def extend(self, entries: list[LoggedValue]) -> None:
        self._pending += entries
        if len(self._pending) >= _MAX_PENDING:
            self._flush()

    def state_dict(self) -> dict[str, tuple[float, float]]:
        self._flush()
        return dict(self._sums)

    def add_state(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in sums.items():
            self._count(name, total, weight)

    def means(self, ranks: Ranks, prefix: str) -> dict[str, float]:
        """The means over all ranks, which must call this together."""
        whole = RunningMeans()
        for sums in ranks.gather(self.state_dict()):
            whole.add_state(sums)
        named = whole._sums.items()
        return {f"{prefix}/{name}": total / weight if weight else math.nan for name, (total, weight) in named}

    def _count(self, name: str, total: float, weight: float) -> None:
        so_far = self._sums.get(name, (0.0, 0))
        self._sums[name] = so_far[0] + total, so_far[1] + weight

    def _flush(self) -> None:
        """Copy pending tensors to the host in groups. Each is summed alone, so grouping changes nothing."""
        by_name: dict[str, list[LoggedValue]] = defaultdict(list)
        for entry in self._pending:
            by_name[entry[0]].append(entry)
        self._pending = []
        for name, entries in by_name.items():
            for _, group in groupby(entries, lambda one: (one[1].shape, one[1].device, type(one[2]))):
                _, values, weights = zip(*group, strict=True)
                totals, size = _sum_each(values), values[0].numel()
                numbers = torch.stack(weights).tolist() if isinstance(weights[0], Tensor) else weights
                for total, weight in zip(totals, numbers, strict=True):
                    # A mean over nothing is NaN.
                    self._count(name, total * weight / size if weight else 0.0, weight)


def _sum_each(values: tuple[Tensor, ...]) -> list[float]:
    """In float64. The tensors have one shape and device."""
    if values[0].is_cpu and not values[0].ndim:
        return [float(one) for one in values]
    rows = torch.stack(values).cpu()
    with np.errstate(all="ignore"):
        totals: list[float] = rows.double().numpy().reshape(len(values), -1).sum(1).tolist()
    return totals
