"""Builds every part of a run from a resolved config. A wrong setting stops here, before training."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.config.schema import Config
from framework.data.examples import Examples
from framework.data.labelled import check_numbering, class_names
from framework.data.plan import Cut
from framework.data.shards import collated
from framework.data.sources import Source
from framework.data.streams import StreamedShards
from framework.engine.averaging import WeightAverage
from framework.engine.built_in_tasks import BuiltInTask, Classification
from framework.engine.compiling import speed_up
from framework.engine.dry_run import initialize_lazy_layers, require_sizes
from framework.engine.evaluation import Evaluator
from framework.engine.events import Run, build_callbacks
from framework.engine.loop import Loop
from framework.engine.monitor import Monitor
from framework.engine.optimizers import build_optimizers, slow_down
from framework.engine.precision import Amp
from framework.engine.progress import Progress
from framework.engine.ranks import Ranks
from framework.engine.schedules import Length, build_schedule
from framework.engine.sharding import Sharding
from framework.engine.stepper import Stepper, lone_sample_error
from framework.engine.tasks import build_task
from framework.host.processes import StopSignals
from framework.loader.keys import key, seed_globals
from framework.models.backbone import backbone_of
from framework.models.build import build_model
from framework.models.pretrained import input_format
from framework.workflows.loaders import collate_of, cut_of, part_loaders, samples_per_epoch
from framework.workflows.preparing import prepare_modes, prepare_task, prepare_weights
from framework.workflows.resume import Saved

log = logging.getLogger("crosstrain")


def assemble(
    config: Config,
    source: Source,
    folder: Path,
    ranks: Ranks,
    reports: Sequence[Any],
    signals: StopSignals,
    saved: Saved | None,
) -> Loop:
    training, device = config.training, ranks.device
    assert training.precision != "auto"
    loaders = part_loaders(config, source, cuda=device.type == "cuda")
    cut, samples = cut_of(config, "train"), samples_per_epoch(loaders["train"], source.splits["train"])
    progress = saved.progress() if saved else Progress()
    _count_steps(progress, cut, samples)
    length = Length.of(training, progress.steps_per_epoch, progress.extra_steps)
    if isinstance(stream := loaders["train"].dataset, StreamedShards):
        stream.continue_from(progress.stream_checksum, progress.stream_remembers)
    is_sharded = config.run.strategy == "fsdp" and ranks.size > 1

    seed_globals(key(config.seed, "globals"))
    # The plain seed, so that the first weights are those of a script that calls torch.manual_seed.
    torch.manual_seed(config.seed)
    with ranks.first_alone():
        skips = config.data.on_error == "skip"
        examples = Examples(source.splits, collate_of(config), config.seed, config.task.name, skips)
        model = build_model(config.model, examples, config.task.name, fresh=not saved)
        prepare_weights(model, training.precision, saved)
        if not is_sharded:
            model.to(device)
        task = build_task(config.task, device, list(map(str, class_names(source.splits["train"]))))
    if isinstance(task, Classification):
        check_numbering(source.splits)
    if isinstance(task, BuiltInTask) and ":" not in config.model.name:
        examples.check_dtype()
    _note_fine_tuning(config)
    if ranks.size * training.accumulation_steps > 1 and not (is_sharded and device.type != "cpu"):
        first = partial(examples.for_a_trial, min(training.batch_size, 2))
        initialize_lazy_layers(model, task, lambda: collated(first(), collate_of(config)), device)
    if ranks.size > 1 and not is_sharded:
        require_sizes(model)
    prepare_modes(model, config.model, saved)
    prepare_task(task, model, saved)
    _check_batch_norm(model, cut, samples)
    callbacks = build_callbacks(config.callbacks)
    for settings, callback in zip(config.callbacks, callbacks, strict=True):
        # Recorded, as a resume that drops the callback can no longer ask it.
        settings.changes_result &= bool(getattr(callback, "changes_result", True))
    speed_up(model, config, ranks)
    average = WeightAverage(model, training.averaging, length) if training.averaging else None
    sharding = Sharding(task, ranks) if is_sharded else None
    if sharding:
        # A sharded model can't be copied, so its twin is made first.
        for one in [average.twin(), model] if average else [model]:
            sharding.shard(one)
    optimizers = build_optimizers(training.optimizer, model, task)
    if (factor := config.model.backbone_lr_factor) != 1:
        slow_down(optimizers.values(), set(backbone_of(model, config.model).values()), factor)
    if not ranks.is_main:
        # Each rank drops out other units.
        seed_globals(key(config.seed, "globals", ranks.rank))
        torch.manual_seed(key(config.seed, "model", ranks.rank))

    amp = Amp(training.precision, device)
    schedule = build_schedule(training.schedule, length)
    stepper = Stepper(config, model, task, optimizers, schedule, amp, ranks, sharding)
    evaluator = Evaluator(task, amp, ranks, config.seed, sharding, skips)
    monitor = Monitor(training, task, evaluator.metrics, has_val="val" in loaders)
    # What any other task gives is known only after an epoch: a trial batch could change its state.
    monitor.check(task.gives if isinstance(task, BuiltInTask) else [monitor.name])

    run = Run(folder, config, model, task, optimizers, device, ranks.is_main, length.steps)
    parts = stepper, evaluator, monitor, amp, average
    return Loop(run, ranks, loaders, *parts, callbacks, reports, signals, progress)


def _note_fine_tuning(config: Config) -> None:
    model = config.model
    if ":" in config.data.source and (needs := input_format(model)):
        pixels = f"RGB from 0 to 1, less the mean {list(needs.mean)}, over the std {list(needs.std)}"
        log.warning("%s was trained on %s. Your source must give images that way.", model.name, pixels)
    if ":" in model.name or model.is_pretrained or model.weights:
        return
    if model.freeze_backbone:
        log.warning("The frozen backbone has random weights. Set model.pretrained or model.weights.")
    elif model.freeze_batch_norm:
        log.warning("A new model has no statistics for BatchNorm to keep. Set model.freeze_batch_norm=false.")


def _count_steps(progress: Progress, cut: Cut, samples: int | None) -> None:
    """If an epoch now takes another number of steps, the schedule must still end where the run does."""
    before = progress.steps_per_epoch
    if samples is None:
        progress.steps_per_epoch = None
        return
    progress.steps_per_epoch = steps_per_epoch = len(cut.totals(samples))
    if before not in (None, steps_per_epoch):
        left = 0 if progress.epoch_done else len(cut.totals(samples, progress.position))
        progress.extra_steps = progress.step + left - progress.epoch * steps_per_epoch


def _check_batch_norm(model: nn.Module, cut: Cut, samples: int | None) -> None:
    """BatchNorm2d can often take one image. Where it can't, the step itself says so."""
    totals = {cut.batch_size} if samples is None else set(cut.totals(samples))
    normalises = any(isinstance(layer, nn.BatchNorm1d) and layer.training for layer in model.modules())
    if normalises and any(1 in cut.step_sizes(total) for total in totals):
        raise lone_sample_error()
