"""Builds a `Trainer` from a config: its model, task and optimisers, and checks that they fit."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.schema import Config, ModelConfig
from framework.data.batching import GivenBatchSampler
from framework.data.dataset import (
    Examples,
    check_numbering,
    class_names,
    collate_samples,
)
from framework.data.source import DataSplits
from framework.data.stream_parts import StreamParts, opening_checksum, refuse_leaking_parts
from framework.data.streams import StreamMicroBatches
from framework.engine.averaging import WeightAverage
from framework.engine.batch_norm import can_sync, uses_batch_statistics
from framework.engine.callbacks import Monitor, Progress, Run, build_callbacks
from framework.engine.checkpoint import TrainState
from framework.engine.device_transform import DeviceTransform
from framework.engine.distributed import Fsdp, Parallelism, Ranks, fsdp_error
from framework.engine.dry_run import (
    MAX_SAMPLES,
    SplitCheck,
    has_stored_buffers,
    initialize_lazy_layers,
    require_sizes,
    task_copy,
)
from framework.engine.evaluator import Evaluator
from framework.engine.model_state import TaskWeights, digests_as_built, freeze_task, left_out
from framework.engine.optim import build_optimizers, clear_gradients, scale_lr
from framework.engine.precision import (
    MixedPrecision,
    Precision,
    cast_weights,
    optimize_model,
    was_left_in_16_bits,
)
from framework.engine.prefetch import DeviceLoader, require_same_samples
from framework.engine.schedules import LRScheduler, RunLength, build_schedule
from framework.engine.stream_places import stored_places
from framework.engine.trainer import Trainer, single_sample_error
from framework.engine.update import check_optimizers
from framework.host.errors import SettingError
from framework.host.processes import StopSignals
from framework.loader.rng import derive_seed, seed_global_rng, seeded
from framework.models.build import build_model
from framework.models.pretrained import input_format
from framework.models.weights import backbone_of, freeze_backbone, freeze_batch_norm, set_train_mode
from framework.runs.loaders import batch_sizes_of, batch_split_of, collate_of, micro_batch_loaders
from framework.runs.resume import LoadedCheckpoint
from framework.tasks.base import build_task, members_of, modules_of, own_parameters
from framework.tasks.builtin import Classification
from framework.tasks.class_weights import balanced_weights

log = logging.getLogger("crosstrain")


# The parts of a run whose result may depend on the number of micro-batches. Checkpoints store these names.
_LOSS, _BATCH_NORM, _BUFFERS = "loss", "BatchNorm", "buffers"
_DRAWS = "the random draws of data.device_transform"
MicroBatchCounts = dict[str, int]


def build_trainer(
    config: Config,
    source: DataSplits,
    folder: Path,
    ranks: Ranks,
    reports: Sequence[Any],
    signals: StopSignals,
    saved: LoadedCheckpoint | None,
) -> Trainer:
    """Build every part of a run. `saved` is the checkpoint to resume from; the caller loads it."""
    training, device = config.training, ranks.device
    assert training.precision != "auto"
    is_sharded = config.run.strategy == "fsdp" and ranks.size > 1

    transform = DeviceTransform(config, device)
    loaders = micro_batch_loaders(config, source, transform)
    if isinstance(parts := loaders["train"].dataset, StreamParts):
        if ranks.size > 1:
            require_same_samples(ranks.gather(opening_checksum(parts)), "training")
        if not saved or saved.changed:
            ranks.from_main(partial(refuse_leaking_parts, source.splits, parts.shards))
    batch_sizes = batch_sizes_of(loaders["train"])
    progress = _initial_progress(loaders["train"], batch_sizes, saved)
    length = RunLength.of(training, progress.steps_per_epoch, progress.extra_steps)

    model, task = _build_model_and_task(config, source, transform, ranks, saved, is_sharded)
    as_built = _weights_as_built(config, model, saved)
    _check_batch_norm(config, model, loaders["train"], batch_sizes)
    callbacks = build_callbacks(config.callbacks)
    optimize_model(model, config, ranks)
    average = WeightAverage(model, training.averaging, length) if training.averaging else None
    fsdp = _shard(model, task, average, ranks) if is_sharded else None
    optimizers = _build_optimizers(config, model, task)
    # The caller's own model may come with gradients, as from a step that failed.
    clear_gradients(optimizers.values())
    _seed_other_ranks(config.seed, ranks)

    amp = MixedPrecision(training.precision, device)
    scheduler = LRScheduler(optimizers.values(), build_schedule(training.schedule, length))
    task_weights = TaskWeights(task, model, optimizers.values(), ranks)
    _check_step(config, task, task_weights, list(optimizers.values()), amp, is_sharded)
    parallelism = Parallelism(config, model, task, ranks, fsdp)
    skips, collates = config.data.on_error == "skip", bool(config.data.collate)
    evaluator = Evaluator(
        task, amp, ranks, config.seed, fsdp, skips, training.monitor, source.splits, collates
    )
    monitor = _build_monitor(config, task, evaluator, has_val="val" in loaders)

    run = Run(folder, config, model, task, optimizers, device, ranks.is_main, length.steps)
    state = TrainState(
        run, ranks, progress, callbacks, monitor, amp, scheduler, task_weights, average, is_sharded, as_built
    )
    return Trainer(state, parallelism, loaders, evaluator, reports, signals)


def _initial_progress(
    loader: DeviceLoader, batch_sizes: list[int] | None, saved: LoadedCheckpoint | None
) -> Progress:
    """`batch_sizes` are those of the first epoch, which stands for all in the schedule."""
    progress = saved.progress() if saved else Progress()
    if isinstance(loader.dataset, StreamMicroBatches):
        saved_at, places = (progress.epoch - 1, progress.position), stored_places(progress)
        loader.dataset.continue_from(saved_at, places, progress.stream_checksum, progress.stream_remembers)
    if batch_sizes is None:
        progress.steps_per_epoch = None
        return progress
    before, progress.steps_per_epoch = progress.steps_per_epoch, len(batch_sizes)
    # If an epoch now takes another number of steps, the schedule must still end where the run does.
    if before not in (None, progress.steps_per_epoch):
        if isinstance(loader.sampler, GivenBatchSampler):
            loader.sampler.set_epoch(max(0, progress.epoch - 1))
        left = 0 if progress.epoch_done else len(batch_sizes_of(loader, progress.position) or ())
        progress.extra_steps = progress.step + left - progress.epoch * progress.steps_per_epoch
    return progress


def _build_model_and_task(
    config: Config,
    source: DataSplits,
    transform: DeviceTransform,
    ranks: Ranks,
    saved: LoadedCheckpoint | None,
    is_sharded: bool,
) -> tuple[nn.Module, Any]:
    training, device = config.training, ranks.device
    assert training.precision != "auto"
    seed_global_rng(derive_seed(config.seed, "globals"))
    # The plain seed, so that the first weights are those of a script that calls torch.manual_seed.
    torch.manual_seed(config.seed)
    with ranks.first_alone():
        skips = config.data.on_error == "skip"
        examples = Examples(
            source.splits, transform.after(collate_of(config)), config.seed, config.task.name, skips
        )
        is_fresh = not saved or bool(left_out(saved.state["model"]))
        model = build_model(config.model, examples, config.task.name, is_fresh)
        prepare_weights(model, training.precision, saved)
        if not is_sharded:
            model.to(device)
        task = build_task(config.task, device, list(map(str, class_names(source.splits["train"]))))

    if isinstance(task, Classification) and task.class_weights == "balanced":
        task.balanced = _balanced_weights(config, source, transform)
    members = members_of(task)
    if members.has_class_labels:
        check_numbering(source.splits)
    if members.has_standard_loss and not config.model.is_callable:
        examples.check_dtype()
    _warn_of_fine_tuning(config)

    if ranks.size * training.accumulation_steps > 1 and not (is_sharded and device.type != "cpu"):
        first = partial(examples.copied_samples, min(training.batch_size, 2))
        collate = transform.after(collate_of(config))
        initialize_lazy_layers(model, task, lambda: collate_samples(first(), collate), device)
    if ranks.size > 1 and not is_sharded:
        require_sizes(model)
    prepare_modes(model, config.model, saved)
    prepare_task(task, model, saved)
    return model, task


def _balanced_weights(config: Config, source: DataSplits, transform: DeviceTransform) -> dict[int, float]:
    if config.data.sampler == "balanced":
        log.warning("data.sampler and task.args.class_weights both favour the rare classes. Keep one.")
    collate, skips = transform.after(collate_of(config)), config.data.on_error == "skip"
    return balanced_weights(
        source.splits["train"], lambda one: Examples({"train": one}, collate, config.seed, skips=skips)
    )


def _weights_as_built(config: Config, model: nn.Module, saved: LoadedCheckpoint | None) -> dict[str, str]:
    """The weights that checkpoints may leave out. A resumed run adds none: its model may have trained."""
    if config.run.checkpoint_weights == "all":
        return {}
    return left_out(saved.state["model"]) if saved else digests_as_built(model)


def prepare_weights(model: nn.Module, precision: Precision, saved: LoadedCheckpoint | None) -> None:
    """Convert 16-bit weights that can't run in `precision`, unless the resumed run trained them so."""
    then = saved and saved.state["settings"]["training"]["precision"]
    if saved and then == precision and was_left_in_16_bits(saved.state["model"], precision):
        log.warning("The model's weights stay in 16 bits, as they were trained.")
    elif cast_weights(model, precision):
        log.warning("The model's 16-bit weights are held in float32, as the run is in %s.", precision)


def prepare_modes(model: nn.Module, settings: ModelConfig, saved: LoadedCheckpoint | None) -> None:
    """Put the model in train mode, apart from what the settings freeze."""
    # A checkpoint with no such entry is from an older run, which left parts that were built in eval mode so.
    kept_eval_modes = saved is not None and "task_weights" not in saved.state
    if not kept_eval_modes:
        set_train_mode(model)
    elif not model.training:
        model.train()
    if settings.freeze_backbone:
        freeze_backbone(model, settings)
    if settings.freeze_batch_norm:
        freeze_batch_norm(model)
    if saved and kept_eval_modes:
        # Record the modes as changes of the run's, so that later checkpoints keep them.
        modes, changes = {name: one.training for name, one in model.named_modules()}, saved.state["switches"]
        changes["training"] = modes | changes.get("training", {})


def prepare_task(task: Any, model: nn.Module, saved: LoadedCheckpoint | None) -> None:
    """Keep the task's parameters frozen when resuming a run that did not train them."""
    if not saved or saved.allows_changes or saved.state.get("task_weights") or members_of(task).optimizers:
        return
    names = list(own_parameters(task))
    freeze_task(task, model)
    for name in (name for name in names if name not in own_parameters(task)):
        log.warning("The task's %s stays fixed, as it has been so far. --allow-changes trains it.", name)


def _warn_of_fine_tuning(config: Config) -> None:
    model = config.model
    if config.data.is_callable and (needs := input_format(model)):
        pixels = f"RGB from 0 to 1, less the mean {list(needs.mean)}, over the std {list(needs.std)}"
        log.warning("%s was trained on %s. Your source must give images that way.", model.name, pixels)
    if model.is_callable or model.is_pretrained or model.weights:
        return
    if model.freeze_backbone:
        log.warning("The frozen backbone has random weights. Set model.pretrained or model.weights.")
    elif model.freeze_batch_norm:
        log.warning("A new model has no statistics for BatchNorm to keep. Set model.freeze_batch_norm=false.")


def _check_batch_norm(
    config: Config, model: nn.Module, loader: DeviceLoader, sizes: list[int] | None
) -> None:
    """Refuse a micro-batch of one for BatchNorm1d. BatchNorm2d often works; if not, the step says so."""
    if not any(isinstance(layer, nn.BatchNorm1d) and layer.training for layer in model.modules()):
        return
    batch_split, sampler = batch_split_of(config, "train"), loader.sampler
    for total in {batch_split.batch_size} if sizes is None or config.data.stream_shards else set(sizes):
        if not isinstance(sampler, GivenBatchSampler):
            if 1 in batch_split.batch_norm_group_sizes(total):
                raise single_sample_error()
        elif 1 in sampler.split_for(total).batch_norm_group_sizes(total):
            problem = f"gives a batch of {total}, of which BatchNorm would get a single sample at a time"
            raise SettingError(
                sampler.key, f"{problem}. Drop such batches, or have fewer accumulation steps."
            )


def _shard(model: nn.Module, task: Any, average: WeightAverage | None, ranks: Ranks) -> Fsdp:
    fsdp = Fsdp(task, ranks)
    # A sharded model can't be copied, so the copy for its average is made first.
    if average:
        fsdp.shard(average.averaged_copy())
    fsdp.shard(model)
    return fsdp


def _build_optimizers(config: Config, model: nn.Module, task: Any) -> dict[str, Optimizer]:
    optimizers = build_optimizers(config.training.optimizer, model, task)
    if (factor := config.model.backbone_lr_factor) != 1:
        scale_lr(optimizers.values(), set(backbone_of(model, config.model).values()), factor)
    return optimizers


def _seed_other_ranks(seed: int, ranks: Ranks) -> None:
    """So that each rank has its own dropout masks."""
    if not ranks.is_main:
        seed_global_rng(derive_seed(seed, "globals", ranks.rank))
        torch.manual_seed(derive_seed(seed, "model", ranks.rank))


def _check_step(
    config: Config,
    task: Any,
    task_weights: TaskWeights,
    optimizers: list[Optimizer],
    amp: MixedPrecision,
    is_sharded: bool,
) -> None:
    """Refuse the combinations of task, optimisers and settings with which no step can be taken."""
    for name in task_weights.trained if is_sharded else ():
        raise fsdp_error(f"the task holds the parameter {name}", "move it into the model")
    if not members_of(task).step:
        check_optimizers(optimizers, amp, is_sharded)
    elif config.training.accumulation_steps > 1:
        raise SettingError("training.accumulation_steps", "must be 1 for a task with its own step.")


def _build_monitor(config: Config, task: Any, evaluator: Evaluator, has_val: bool) -> Monitor:
    monitor, detailed = Monitor(config.training, task, evaluator.metrics, has_val), members_of(task).detailed
    # Any other task's metrics are known only after an epoch: a trial batch could change its state.
    monitor.check(detailed.metric_names if detailed else [monitor.name])
    return monitor


# What the split of a batch into micro-batches changes


def count_micro_batches(
    trainer: Trainer, source: DataSplits, saved: LoadedCheckpoint | None
) -> tuple[MicroBatchCounts, list[str]]:
    """How many micro-batches the loss, BatchNorm and other buffers see, where that changes the result.

    Also returns how that differs from the checkpoint's. A loss that can't be split is refused.
    """
    training, processes = trainer.run.config.training, trainer.ranks.size
    steps, syncs = training.accumulation_steps, training.sync_batch_norm is not False
    for_batch_norm = _micro_batches_for_batch_norm(trainer, processes, steps, syncs)
    now = {_BATCH_NORM: for_batch_norm, _LOSS: 1, _BUFFERS: 1}
    parts, state = processes * steps, saved.state if saved else None
    now[_DRAWS] = parts if _transform_draws(trainer, source) else 1
    before: MicroBatchCounts | None = state.get("micro_batches") if state else None
    parts_before = len(state["ranks"]) * state["settings"]["training"]["accumulation_steps"] if state else 0
    if parts > 1 and not trainer.task_members.step:
        now[_BUFFERS] = _micro_batches_for_buffers(trainer, source)
        is_as_before = parts == parts_before
        if training.loss_per_micro_batch:
            now[_LOSS] = parts
        elif saved and before is not None and is_as_before and (_LOSS in before or not saved.changed):
            now[_LOSS] = before.get(_LOSS, 1)
        elif not _loss_splits(trainer, source, is_accepted=before is None and is_as_before):
            now[_LOSS] = parts
    if saved and before is None:
        # Without this record, a checkpoint is from a run whose ranks each had their own statistics.
        before = {_BATCH_NORM: _micro_batches_for_batch_norm(trainer, 1, parts_before, syncs=False)}
        before[_LOSS] = parts_before if now[_LOSS] > 1 else 1
        before[_BUFFERS] = now[_BUFFERS] if parts == parts_before or now[_BUFFERS] == 1 else parts_before
    old = now if before is None else before
    changes = [
        f"micro-batches for {what}: {old.get(what, 1)} before, {count} now (processes and accumulation steps)"
        for what, count in now.items()
        if old.get(what, 1) != count
    ]
    return {what: count for what, count in now.items() if count > 1}, changes


def _transform_draws(trainer: Trainer, source: DataSplits) -> bool:
    """Check the user's device transform, and return whether it may draw random numbers in training."""
    config, transform = trainer.run.config, trainer.loaders["train"].transform
    if transform.function is None:
        return False
    collate = task_copy(collate_of(config), trainer.run.model)
    samples = Examples(source.splits, collate, config.seed, skips=True).copied_samples(4)
    with seeded(0):
        draws = not samples or transform.check(collate_samples(samples, collate))
    return any(trainer.ranks.gather(draws))


def has_batch_statistics(trainer: Trainer) -> bool:
    return _micro_batches_for_batch_norm(trainer, 1, 2, syncs=False) > 1


def _micro_batches_for_batch_norm(trainer: Trainer, processes: int, steps: int, syncs: bool) -> int:
    parts = nn.ModuleList([trainer.run.model, *modules_of(trainer.run.task)])
    if layers := list(filter(uses_batch_statistics, parts.modules())):
        return steps if syncs and all(map(can_sync, layers)) else processes * steps
    return 1


def _micro_batches_for_buffers(trainer: Trainer, source: DataSplits) -> int:
    config = trainer.run.config
    if not (config.model.is_callable and has_stored_buffers(trainer.run.model)):
        return 1
    check, samples = _split_check(trainer, source, max_samples=4)
    # Ranks take the main one's buffers.
    counts = {"calls": 1, "samples": trainer.ranks.size}
    follows = check.what_changes_buffers(samples)
    return counts[follows] * config.training.accumulation_steps if follows else 1


def _split_check(trainer: Trainer, source: DataSplits, max_samples: int) -> tuple[SplitCheck, list[Any]]:
    config, ranks = trainer.run.config, trainer.ranks
    training = config.training
    collate = trainer.loaders["train"].transform.after(collate_of(config), training=True)
    given = batch_sizes_of(trainer.loaders["train"]) if config.data.batch_sampler else None
    size = -(-median_low(given or [training.batch_size]) // (ranks.size * training.accumulation_steps))
    examples = Examples(source.splits, collate, config.seed, skips=True)
    samples = examples.copied_samples(min(max_samples, 8 * size))
    collated, accumulates = partial(collate_samples, collate=collate), training.accumulation_steps > 1
    check = SplitCheck(
        trainer.run.model, trainer.run.task, collated, ranks, trainer.parallelism.fsdp, accumulates, size
    )
    return check, samples[: min(ranks.gather(len(samples)))]


def _loss_splits(trainer: Trainer, source: DataSplits, is_accepted: bool) -> bool:
    """Whether the loss is the same on a batch and on its parts. If not, warn or raise."""
    config = trainer.run.config
    if not _has_users_loss(config):
        return True
    check, samples = _split_check(trainer, source, MAX_SAMPLES)
    if not samples and config.task.is_callable:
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
    if config.data.device_transform:
        facts += ". The cause may be in data.device_transform, as in a mean over the batch"
    if found.has_count or found.draws_noise or is_accepted:
        hint = (
            "Look for a missing or wrong count, padding that is not masked, or a term that compares samples."
        )
        log.warning("The loss changes with the split of a batch: %s. %s", facts, hint)
        return False
    fixes = [
        'If it is a mean over tokens or class weights, return {"loss": loss, "count": their number or sum}.',
        "If it is a sum, return the mean. If it counts padding, mask that.",
        "If it compares a batch's samples, set run.processes=1 and training.accumulation_steps=1.",
        "Or set training.loss_per_micro_batch=true, which makes those two settings part of the experiment.",
    ]
    problem = f"has a loss that would change with the number of processes and accumulation steps: {facts}."
    raise SettingError("task.name", "\n  ".join([problem, *fixes]))


def _has_users_loss(config: Config) -> bool:
    data = config.data
    return config.task.is_callable or config.model.is_callable or bool(data.collate or data.device_transform)
