"""Where the split of a batch into micro-batches decides the result, it counts as an experiment setting."""

import logging
from functools import partial
from typing import Any

from torch import nn

from framework.config.schema import Config
from framework.data.examples import Examples
from framework.data.shards import collated
from framework.data.sources import Source
from framework.engine.batch_norm import can_sync, uses_batch_statistics
from framework.engine.loop import Loop
from framework.engine.split_check import MOST_SAMPLES, SplitCheck, may_move_buffers
from framework.engine.task_weights import modules_of
from framework.host.errors import SettingError
from framework.workflows.loaders import collate_of
from framework.workflows.resume import Saved

LOSS, BATCH_NORM, BUFFERS = "loss", "BatchNorm", "buffers"
# For each of those that sees a batch in parts: in how many.
MicroBatches = dict[str, int]
log = logging.getLogger("crosstrain")


def micro_batches_of(loop: Loop, source: Source, saved: Saved | None) -> tuple[MicroBatches, list[str]]:
    """The run's, and how they differ from the checkpoint's. A loss that does not split is refused."""
    training, processes = loop.run.config.training, loop.ranks.size
    steps, syncs = training.accumulation_steps, training.sync_batch_norm is not False
    now = {BATCH_NORM: _of_batch_norm(loop, processes, steps, syncs), LOSS: 1, BUFFERS: 1}
    parts, state = processes * steps, saved.state if saved else None
    before: MicroBatches | None = state.get("micro_batches") if state else None
    parts_before = len(state["ranks"]) * state["settings"]["training"]["accumulation_steps"] if state else 0
    if parts > 1 and not hasattr(loop.run.task, "step"):
        now[BUFFERS] = _of_buffers(loop, source)
        if training.loss_per_micro_batch:
            now[LOSS] = parts
        elif saved and before is not None and parts == parts_before and (LOSS in before or not saved.changed):
            now[LOSS] = before.get(LOSS, 1)
        elif not _loss_splits(loop, source, is_accepted=before is None and parts == parts_before):
            now[LOSS] = parts
    if saved and before is None:
        # Without this record, a checkpoint is from a run whose ranks each had their own statistics.
        before = {BATCH_NORM: _of_batch_norm(loop, 1, parts_before, syncs=False)}
        before[LOSS] = parts_before if now[LOSS] > 1 else 1
        before[BUFFERS] = now[BUFFERS] if parts == parts_before or now[BUFFERS] == 1 else parts_before
    old = now if before is None else before
    changes = [
        f"micro-batches for {what}: {old.get(what, 1)} before, {count} now (processes and accumulation steps)"
        for what, count in now.items()
        if old.get(what, 1) != count
    ]
    return {what: count for what, count in now.items() if count > 1}, changes


def has_batch_statistics(loop: Loop) -> bool:
    return _of_batch_norm(loop, 1, 2, syncs=False) > 1


def _of_batch_norm(loop: Loop, processes: int, steps: int, syncs: bool) -> int:
    parts = nn.ModuleList([loop.run.model, *modules_of(loop.run.task)])
    if layers := list(filter(uses_batch_statistics, parts.modules())):
        return steps if syncs and all(map(can_sync, layers)) else processes * steps
    return 1


def _of_buffers(loop: Loop, source: Source) -> int:
    config = loop.run.config
    if not (":" in config.model.name and may_move_buffers(loop.run.model)):
        return 1
    check, samples = _trial(loop, source, most=4)
    # Ranks take the main one's buffers.
    counts = {"calls": 1, "samples": loop.ranks.size}
    follows = check.buffers_follow(samples)
    return counts[follows] * config.training.accumulation_steps if follows else 1


def _trial(loop: Loop, source: Source, most: int) -> tuple[SplitCheck, list[Any]]:
    config, ranks = loop.run.config, loop.ranks
    training, collate = config.training, collate_of(config)
    size = -(-training.batch_size // (ranks.size * training.accumulation_steps))
    samples = Examples(source.splits, collate, config.seed, skips=True).for_a_trial(min(most, 8 * size))
    how = ranks, loop.stepper.sharding, training.accumulation_steps > 1, size
    check = SplitCheck(loop.run.model, loop.run.task, partial(collated, collate=collate), *how)
    return check, samples[: min(ranks.gather(len(samples)))]


def _loss_splits(loop: Loop, source: Source, is_accepted: bool) -> bool:
    config = loop.run.config
    if not _has_users_loss(config):
        return True
    check, samples = _trial(loop, source, MOST_SAMPLES)
    if not samples and ":" in config.task.name:
        hint = "Open its files, and make its generators, inside __iter__."
        log.warning("The loss can't be checked, as no copy of the training data could be read. %s", hint)
        return False
    if (found := check.mismatch(samples)) is None:
        return True
    facts = (
        f"on {found.samples} samples it is {found.whole:.7g}, and on the same in parts {found.in_parts:.7g}"
    )
    if found.hides_weights and not found.has_count:
        facts = "it is a mean over class weights"
    if found.has_count or found.draws_noise or is_accepted:
        hint = (
            "Look for a missing or wrong count, padding that is not masked, or a term that compares samples."
        )
        log.warning("The loss changes with the split of a batch: %s. %s", facts, hint)
        return False
    ways_out = [
        'If it is a mean over tokens or class weights, return {"loss": loss, "count": their number or sum}.',
        "If it is a sum, return the mean. If it counts padding, mask that.",
        "If it compares a batch's samples, set run.processes=1 and training.accumulation_steps=1.",
        "Or set training.loss_per_micro_batch=true, which makes those two settings part of the experiment.",
    ]
    problem = f"has a loss that would change with the number of processes and accumulation steps: {facts}."
    raise SettingError("task.name", "\n  ".join([problem, *ways_out]))


def _has_users_loss(config: Config) -> bool:
    return ":" in config.task.name or ":" in config.model.name or config.data.collate is not None
