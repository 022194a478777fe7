"""Scores a model on a split. Each sample counts once, however many ranks share the work."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.shards import Part
from framework.engine.blame import MOST_NAMED, NAN_HINT, spoilt_rows, without_rows
from framework.engine.buffers import share_buffers
from framework.engine.built_in_tasks import BuiltInTask, Classification
from framework.engine.devices import move, seeded_on
from framework.engine.feed import Namer, require_same_samples
from framework.engine.ferry import ferried
from framework.engine.loss_weights import as_count
from framework.engine.mistakes import Mistake, Mistakes, worst
from framework.engine.precision import Amp
from framework.engine.ranks import Ranks
from framework.engine.sharding import Sharding
from framework.engine.tally import Tally
from framework.engine.tasks import as_result
from framework.host.errors import InputError, SettingError
from framework.loader.keys import key

CPU = torch.device("cpu")


class Evaluator:
    def __init__(
        self, task: Any, amp: Amp, ranks: Ranks, seed: int, sharding: Sharding | None, skips: bool = False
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
        parts: Iterable[Part],
        cancelled: Callable[[], Any] = bool,
        names: Namer | None = None,
    ) -> dict[str, float]:
        """The metrics of `split`, the same on every rank; none if any rank was `cancelled` on the way."""
        ranks, tally, samples, kept = self._ranks, Tally(), 0, []
        position, shard, checksum = 0, 0, None
        sheet = self._task.new_sheet() if isinstance(self._task, BuiltInTask) else None
        mistakes = Mistakes(self._task, model, ranks.rank) if sheet else None
        share_buffers(model, ranks)
        for metric in self.metrics.values():
            metric.reset()
        randomness = seeded_on(ranks.device, key(self._seed, split, ranks.rank))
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
                        kept.append(move(outputs, CPU))
            if self._sharding:
                self._sharding.release(model)
            if ranks.highest(bool(cancelled()))[0]:
                return {}
            require_same_samples(ranks.gather(checksum), split)
            for outputs in (one for theirs in ranks.gather(kept) for one in theirs):
                for metric in self._merged_here:
                    metric.update(*move(outputs, ranks.device))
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
        moved = move(ferried(batch, device), device)
        with self._amp.autocast():
            return as_result((self._sharding or self._task).loss(model, moved))

    def _without_nan(
        self, model: nn.Module, split: str, part: Part, names: Callable[[], list[str]]
    ) -> tuple[Part, dict[str, Any]]:
        """The result of a batch, without any samples whose NaN has reached it."""
        result, share = self._result(model, part.batch), part.share
        rows = spoilt_rows(part.batch, share.samples) if share.samples and _is_spoilt(result) else []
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


def _by_position(position: int, _: int, part: Part) -> list[str]:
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
