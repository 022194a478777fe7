"""Finds the samples that made a step's numbers not finite."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from framework.data.shards import Part
from framework.engine.built_in_tasks import BuiltInTask
from framework.engine.devices import move, seeded_on
from framework.engine.dry_run import preserved, task_copy
from framework.engine.events import Run
from framework.engine.precision import Amp
from framework.engine.ranks import Ranks
from framework.engine.sharding import is_sharded
from framework.engine.tasks import as_result
from framework.loader.sizing import array_bytes

IN_DATA, IN_LOSS = "NaN or infinity in", "a loss that is not finite for"
NAN_HINT = (
    "Fill in those values, mask them in the model, or set data.on_error=skip to leave such samples out."
)
MOST_NAMED = 8
MOST_BYTES_COPIED = 2**28


def culprits(shards: Sequence[tuple[Any, list[str]]], run: Run, amp: Amp, ranks: Ranks) -> dict[str, str]:
    """Each one's fault, by its name. `shards` are batches with their samples' names. All ranks call this."""
    found: dict[str, str] = {}
    # A user's loss may call on the other ranks, as a sharded model does.
    may_run = ranks.size == 1 or (isinstance(run.task, BuiltInTask) and run.config.run.strategy != "fsdp")
    spoilt: list[tuple[Any, list[str]]] = []
    for batch, names in shards:
        # A batch may have any form.
        with suppress(Exception):
            if rows := spoilt_rows(batch, len(names)):
                part = move(rows_of(batch, len(names), rows), torch.device("cpu"))
                spoilt.append((part, [names[row] for row in rows]))
    # Every rank tries each, in case the loss calls on the others.
    for part, names in chain.from_iterable(ranks.gather(spoilt)):
        if not ranks.gather(_masks(part, run, amp))[0]:
            found |= dict.fromkeys(names, IN_DATA)
    for batch, names in shards if may_run else ():
        # A model may refuse to be copied.
        with suppress(Exception):
            if found.keys().isdisjoint(names):
                found |= {names[row]: IN_LOSS for row in _rows_with_bad_loss(batch, len(names), run, amp)}
    return {name: fault for theirs in ranks.gather(found) for name, fault in theirs.items()}


def described(faults: Mapping[str, str], run: Run) -> str:
    """Such as "There is NaN or infinity in sample 7." """
    clauses = []
    for fault in IN_DATA, IN_LOSS:
        if names := [name for name in faults if faults[name] == fault]:
            rest = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            clauses.append(f"{fault} sample{'s' * (len(names) > 1)} {', '.join(names[:MOST_NAMED])}{rest}")
    doubt = ", if data.collate keeps the samples' order" if run.config.data.collate else ""
    return f"There is {', and '.join(clauses)}{doubt}."


def spoilt_rows(batch: Any, count: int) -> list[int]:
    spoilt = torch.zeros(count, dtype=torch.bool)
    for tensor in tensors_in(batch):
        if tensor.shape[:1] == (count,) and tensor.numel() and tensor.is_floating_point():
            rows = ~tensor.isfinite().reshape(count, -1).all(1).cpu()
            # An infinity that all samples have, as in a mask, points to none.
            spoilt |= rows if count == 1 or not rows.all() else tensor.isnan().reshape(count, -1).any(1).cpu()
    return list(spoilt.nonzero().flatten().tolist())


def without_rows(part: Part, rows: list[int], names: list[str], split: str) -> Part:
    """As if those samples had not been readable. `names` has one for each row."""
    batch, share = part
    kept = [row for row in range(share.samples) if row not in rows]
    labels = (f"{split} sample {names[row]}" if names[row].isdecimal() else names[row] for row in rows)
    skipped = (*share.skipped, *((label, f"{label}: it holds NaN or infinity") for label in labels))
    # As for unreadable ones: a rank needs a stand-in, and BatchNorm two samples.
    repeats = 2 if len(kept) < 2 and split == "train" else 1
    batch = rows_of(batch, share.samples * share.repeats, (kept or [0]) * repeats)
    for tensor in () if kept else (one for one in tensors_in(batch) if one.is_floating_point()):
        tensor.nan_to_num_(0.0, 0.0, 0.0)
    return Part(batch, share._replace(samples=len(kept), skipped=skipped, repeats=repeats))


def _masks(batch: Any, run: Run, amp: Amp) -> bool:
    """Whether the loss and gradients are finite on a batch that is not."""
    model = run.model
    if hasattr(run.task, "step") or any(map(is_sharded, model.parameters())):
        return False
    with suppress(Exception), preserved(model, run.task), seeded_on(run.device, 0), torch.enable_grad():
        with amp.autocast(cache=False):
            loss = as_result(task_copy(run.task, model).loss(model.eval(), move(batch, run.device)))["loss"]
        weights = [one for one in model.parameters() if one.requires_grad]
        found = torch.autograd.grad(loss, weights, allow_unused=True)
        return all(one.to_dense().isfinite().all() for one in (loss, *found) if one is not None)
    return False


def _rows_with_bad_loss(batch: Any, count: int, run: Run, amp: Amp) -> list[int]:
    """On a copy of the model and task, so that the run goes on as if nobody had looked."""
    if count < 2 or array_bytes(list(run.model.parameters())) > MOST_BYTES_COPIED:
        return []

    def search(start: int, end: int) -> Iterator[int]:
        rows = move(rows_of(batch, count, slice(start, end)), run.device)
        if as_result(task.loss(model, rows))["loss"].isfinite():
            return
        if end - start == 1:
            yield start
        else:
            yield from search(start, (start + end) // 2)
            yield from search((start + end) // 2, end)

    with seeded_on(run.device, 0), torch.no_grad(), amp.autocast(cache=False):
        model, task = copy.deepcopy((run.model, run.task))
        # Or BatchNorm would spread one sample's fault over the others.
        model.eval()
        found = list(islice(search(0, count), MOST_NAMED + 1))
    # If many fail, the fault is in the weights.
    return found if len(found) <= min(MOST_NAMED, count // 2) else []


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def rows_of(batch: Any, count: int, rows: slice | list[int]) -> Any:
    """A copy of some rows of a batch of `count`."""
    if isinstance(batch, Tensor):
        return (batch[rows] if batch.shape[:1] == (count,) else batch).clone()
    if isinstance(batch, Mapping):
        return {name: rows_of(part, count, rows) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == count and all(isinstance(one, str) for one in batch):
            return batch[rows] if isinstance(rows, slice) else [batch[row] for row in rows]
        parts = [rows_of(part, count, rows) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else parts
    return batch
