"""Scores a model on a split. Each sample counts once, however many ranks share the work."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.dataset import inputs_and_labels
from framework.engine.debug import MOST_NAMED, NAN_HINT, SamplePreview, look_at, non_finite_rows, without_rows
from framework.engine.devices import move_to_device, seeded_on
from framework.engine.distributed import Fsdp, Ranks
from framework.engine.model_state import share_buffers
from framework.engine.precision import MixedPrecision
from framework.engine.prefetch import Namer, require_same_samples, to_device_async
from framework.engine.update import Count, as_count
from framework.host.errors import InputError, SettingError
from framework.loader.rng import derive_seed
from framework.tasks.base import as_result
from framework.tasks.builtin import BuiltInTask, Classification

MOST_PENDING = 1000
# A name, a mean or the values to take it of, and the weight of that mean.
Entry = tuple[str, Tensor, Count]

MOST_MISTAKES = 12

CPU = torch.device("cpu")


def entries_of(
    result: Mapping[str, Any], share: MicroBatchInfo, count: Count | None = None, are_fresh: bool = False
) -> list[Entry]:
    """Tensors are copied unless they `are_fresh`: one may be a weight, which later steps change.

    With a `count`, a single number is a mean over that, and a larger tensor's values each count once.
    """
    entries = []
    for name, value in result.items():
        if name in ("outputs", "count") or not share.samples:
            continue
        if name == "lr" or str(name).startswith("_"):
            raise SettingError("task.name", f"returned {name!r}, a name that Crosstrain keeps. Rename it.")
        if not isinstance(value, Tensor):
            try:
                value = torch.tensor(float(value), dtype=torch.float64)
            except (TypeError, ValueError):
                problem = f"returned a {type(value).__name__} as {name!r}, which can't be averaged"
                raise SettingError("task.name", f"{problem}. Return numbers or tensors.") from None
        elif value.requires_grad:
            value = value.detach()
        if size := value.numel():
            weight = share.samples if count is None else size * share.weight if value.ndim else count
            entries.append((name, value if are_fresh else value.clone(), weight))
    return entries


class RunningMeans:
    def __init__(self) -> None:
        self._pending: list[Entry] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, result: Mapping[str, Any], share: MicroBatchInfo, count: Count | None = None) -> None:
        """At once. A small tensor that is kept stops malloc from reusing the room of a batch's logits."""
        self.extend(entries_of(result, share, count, are_fresh=True))
        self._settle()

    def extend(self, entries: list[Entry]) -> None:
        self._pending += entries
        if len(self._pending) >= MOST_PENDING:
            self._settle()

    def state_dict(self) -> dict[str, tuple[float, float]]:
        self._settle()
        return dict(self._sums)

    def add_state(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in sums.items():
            self._count(name, total, weight)

    def means(self, ranks: Ranks, prefix: str) -> dict[str, float]:
        """Over all ranks, which must call this together."""
        whole = RunningMeans()
        for sums in ranks.gather(self.state_dict()):
            whole.add_state(sums)
        named = whole._sums.items()
        return {f"{prefix}/{name}": total / weight if weight else math.nan for name, (total, weight) in named}

    def _count(self, name: str, total: float, weight: float) -> None:
        so_far = self._sums.get(name, (0.0, 0))
        self._sums[name] = so_far[0] + total, so_far[1] + weight

    def _settle(self) -> None:
        """Like tensors leave the device together. Each is summed alone, so the grouping has no effect."""
        by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._pending:
            by_name[entry[0]].append(entry)
        self._pending = []
        for name, entries in by_name.items():
            for _, group in groupby(entries, lambda one: (one[1].shape, one[1].device, type(one[2]))):
                _, values, weights = zip(*group, strict=True)
                rows = torch.stack(values).cpu().double().numpy().reshape(len(values), -1)
                with np.errstate(all="ignore"):
                    totals = rows.sum(1).tolist()
                numbers = torch.stack(weights).tolist() if isinstance(weights[0], Tensor) else weights
                for total, weight in zip(totals, numbers, strict=True):
                    # A mean over nothing is NaN.
                    self._count(name, total * weight / rows.shape[1] if weight else 0.0, weight)


class Place(NamedTuple):
    """The global batch, the shard of it among those of the rank, and the row of that shard."""

    batch: int
    shard: int
    rank: int
    row: int


class Mistake(NamedTuple):
    loss: float
    place: Place
    share: MicroBatchInfo
    look: SamplePreview
    outputs: Tensor
    label: Tensor


class Mistakes:
    """Of one rank. Samples are copied as they pass, so that no dataset is read again for a report."""

    def __init__(self, task: BuiltInTask, model: nn.Module, rank: int) -> None:
        self._task, self._model, self._rank = task, model, rank
        self._batch = self._shard = 0
        # None once the batches have turned out not to be readable, which must not stop the scoring.
        self.found: list[Mistake] | None = []

    def add(self, batch: Any, share: MicroBatchInfo, outputs: Tensor, labels: Tensor) -> None:
        try:
            if share.samples and self.found is not None:
                self.found = worst(
                    [*self.found, *self._worse_than(self.found, batch, share, outputs, labels)]
                )
        except Exception:
            self.found = None
        self._batch, self._shard = (self._batch + 1, 0) if share.last else (self._batch, self._shard + 1)

    def _worse_than(
        self, found: list[Mistake], batch: Any, share: MicroBatchInfo, outputs: Tensor, labels: Tensor
    ) -> Iterable[Mistake]:
        losses = self._task.faults(self._model, outputs, labels).nan_to_num(math.inf, math.inf, -math.inf)
        ranked = losses.cpu().sort(descending=True, stable=True)
        bar = found[-1].loss if len(found) == MOST_MISTAKES else -math.inf
        for loss, row in zip(*(one[:MOST_MISTAKES].tolist() for one in ranked), strict=True):
            if loss > bar:
                inputs = inputs_and_labels(batch)[0]
                look = look_at(inputs[row] if _has_rows(inputs, len(losses)) else None)
                answer, label = (one[row].to("cpu", copy=True) for one in (outputs, labels))
                yield Mistake(
                    loss, Place(self._batch, self._shard, self._rank, row), share, look, answer, label
                )


def _has_rows(inputs: Any, count: int) -> bool:
    if isinstance(inputs, Tensor):
        return inputs.shape[:1] == (count,)
    return isinstance(inputs, list | tuple) and len(inputs) == count


def worst(mistakes: Iterable[Mistake]) -> list[Mistake]:
    """Of equal ones the first in the split, however it was cut."""
    return sorted(mistakes, key=lambda one: (-one.loss, one.place))[:MOST_MISTAKES]


class Evaluator:
    def __init__(
        self,
        task: Any,
        amp: MixedPrecision,
        ranks: Ranks,
        seed: int,
        sharding: Fsdp | None,
        skips: bool = False,
    ) -> None:
        """With `skips`, a sample whose NaN spoils the scores is left out, and noted in `skipped`."""
        self._sharding, self._skips = sharding, skips
        self.skipped: dict[str, str] = {}
        self._task, self._amp, self._ranks, self._seed = task, amp, ranks, seed
        self.metrics = metrics_of(task, ranks.device)
        # A built-in task's figures for each class, from the latest scoring of each split.
        self.details: dict[str, dict[str, Any]] = {}
        self.mistakes: dict[str, list[Mistake]] = {}
        # torchmetrics objects merge their own state over ranks; any other is shown every rank's outputs.
        self._merged_here = [
            metric
            for metric in self.metrics.values()
            if ranks.size > 1 and not hasattr(metric, "sync_on_compute")
        ]
        for part in nn.ModuleList(m for m in self.metrics.values() if isinstance(m, nn.Module)).modules():
            if getattr(part, "dist_sync_fn", True) is None:
                vars(part)["dist_sync_fn"] = partial(_gather_state, ranks)

    def score(
        self,
        model: nn.Module,
        split: str,
        parts: Iterable[MicroBatch],
        cancelled: Callable[[], Any] = bool,
        names: Namer | None = None,
    ) -> dict[str, float]:
        """The metrics of `split`, the same on every rank; none if any rank was `cancelled` on the way."""
        ranks, tally, samples, kept = self._ranks, RunningMeans(), 0, []
        position, shard, checksum = 0, 0, None
        sheet = self._task.new_sheet() if isinstance(self._task, BuiltInTask) else None
        mistakes = Mistakes(self._task, model, ranks.rank) if sheet else None
        share_buffers(model, ranks)
        for metric in self.metrics.values():
            metric.reset()
        randomness = seeded_on(ranks.device, derive_seed(self._seed, split, ranks.rank))
        with torch.no_grad(), _evaluating(model, self._task), _scoring(self._task, split), randomness:
            for part in parts:
                # Sharded ranks can't leave one by one.
                if ranks.highest(bool(cancelled()))[0] if self._sharding else cancelled():
                    break
                naming = partial(names or _by_position, position, shard, part)
                (batch, share), result = self._without_nan(model, split, part, naming)
                position, shard = (position + share.total, 0) if share.last else (position, shard + 1)
                count, checksum = as_count(result.get("count"), share), share.checksum
                tally.add(result, share, count)
                # Samples that have no label are in no figure.
                samples += int(count or 0) if isinstance(self._task, Classification) else share.samples
                if sheet and share.samples:
                    sheet.add(*result["outputs"])
                if mistakes:
                    mistakes.add(batch, share, *result["outputs"])
                if self.metrics and share.samples:
                    outputs = _outputs(result)
                    for metric in self.metrics.values():
                        if not any(metric is other for other in self._merged_here):
                            metric.update(*outputs)
                    if self._merged_here:
                        kept.append(move_to_device(outputs, CPU))
            if self._sharding:
                self._sharding.release(model)
            if ranks.highest(bool(cancelled()))[0]:
                return {}
            require_same_samples(ranks.gather(checksum), split)
            for outputs in (one for theirs in ranks.gather(kept) for one in theirs):
                for metric in self._merged_here:
                    metric.update(*move_to_device(outputs, ranks.device))
            scores = tally.means(ranks, split)
            if sheet and (states := [one for one in ranks.gather(sheet.state()) if one is not None]):
                totals, self.details[split] = sheet.scores(states, self._task.classes)
                scores.update(_flattened(split, totals))
            if mistakes:
                self._keep_worst(split, ranks.gather(mistakes.found))
            with warnings.catch_warnings():
                # On a rank that had no share of the split.
                warnings.filterwarnings("ignore", "The ``compute`` method of metric")
                for name, metric in self.metrics.items():
                    scores.update(_flattened(f"{split}/{name}", metric.compute()))
        return {**scores, f"{split}/count": sum(ranks.gather(samples))}

    def _result(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        device = self._ranks.device
        moved = move_to_device(to_device_async(batch, device), device)
        with self._amp.autocast():
            return as_result((self._sharding or self._task).loss(model, moved))

    def _without_nan(
        self, model: nn.Module, split: str, part: MicroBatch, names: Callable[[], list[str]]
    ) -> tuple[MicroBatch, dict[str, Any]]:
        """The result of a batch, without any samples whose NaN has reached it."""
        result, share = self._result(model, part.batch), part.share
        rows = non_finite_rows(part.batch, share.samples) if share.samples and _is_spoilt(result) else []
        # Sharded ranks run every forward pass together.
        if not (self._ranks.highest(bool(rows))[0] if self._sharding else rows):
            return part, result
        rest = without_rows(part, rows, names(), split) if rows else part
        again = self._result(model, rest.batch)
        # If it is spoilt without them too, the fault is in the weights.
        if not rows or (rest.share.samples and _is_spoilt(again)):
            return part, result
        faults = dict(rest.share.skipped[len(share.skipped) :])
        if not self._skips:
            found = ", ".join(list(faults)[:MOST_NAMED]) + ", ..." * (len(faults) > MOST_NAMED)
            raise InputError(
                f"There is NaN or infinity in {found}, so the {split} set can't be scored. {NAN_HINT}"
            )
        self.skipped |= faults
        return rest, again

    def _keep_worst(self, split: str, found: list[list[Mistake] | None]) -> None:
        if None in found:
            self.mistakes.pop(split, None)
        else:
            self.mistakes[split] = worst(one for theirs in found for one in theirs or ())


def _by_position(position: int, _: int, part: MicroBatch) -> list[str]:
    return [str(position + row) for row in range(part.share.samples)]


def _is_spoilt(result: Mapping[str, Any]) -> bool:
    """Of the outputs only the predictions, as targets may hold NaN where they are missing."""
    count, outputs = result.get("count"), result.get("outputs")
    if not math.isfinite(result["loss"]) and (count is None or bool(count)):
        return True
    predictions = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
    return isinstance(predictions, Tensor) and not predictions.is_sparse and bool(predictions.isnan().any())


def _gather_state(ranks: Ranks, state: Tensor, group: Any = None) -> list[Tensor]:
    """torchmetrics' own gather aborts when a rank has no samples, whose empty state has another type."""
    return [one.to(state.device) for one in ranks.gather(state.cpu()) if one.numel()] or [state]


@contextmanager
def _evaluating(*components: Any) -> Iterator[None]:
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
def _scoring(task: Any, split: str) -> Iterator[None]:
    if isinstance(task, BuiltInTask):
        task.scoring = split
    try:
        yield
    finally:
        if isinstance(task, BuiltInTask):
            task.scoring = None


def metrics_of(task: Any, device: torch.device) -> dict[str, Any]:
    given: Any = getattr(task, "metrics", {})
    # It may be the mapping itself. A torchmetrics collection is one, though it is callable too.
    given = given if hasattr(given, "items") else given()
    methods = "reset", "update", "compute"
    if not hasattr(given, "items") or not all(hasattr(m, name) for _, m in given.items() for name in methods):
        cure = "Return a dict of objects with reset(), update(...) and compute()."
        raise SettingError("task.name", f"has a metrics() that returned a {type(given).__name__}. {cure}")
    return {name: m.to(device) if isinstance(m, nn.Module) else m for name, m in given.items()}


def _outputs(result: Mapping[str, Any]) -> tuple[Any, ...]:
    if "outputs" not in result:
        cure = 'Return {"loss": loss, "outputs": (predictions, targets)} from loss().'
        raise SettingError("task.name", f"has metrics, but gives them nothing. {cure}")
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
