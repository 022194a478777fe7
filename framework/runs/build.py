"""Builds the loaders, model, task, optimisers and trainer from a config."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, get_args

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from framework.config.imports import call_with_args, check_signature, import_callable
from framework.config.load import locate_setting_errors
from framework.config.schema import Config, LabelKind, ModelConfig, OsSettings
from framework.data.batching import (
    BatchSplit,
    GlobalBatchSampler,
    MicroBatch,
    micro_batch_dataset,
    resident_micro_batches,
    unchanged,
)
from framework.data.dataset import (
    BuiltInDataset,
    Collate,
    Examples,
    check_numbering,
    class_names,
    collate_samples,
    has_files,
    labels_of,
    preloaded,
)
from framework.data.listing import ImageStore, UnreadableSampleError, size_of
from framework.data.preprocessing import Preprocessing
from framework.data.resident import is_on_gpu, resident_bytes, why_not_resident
from framework.data.source import DataSplits, SplitToRecord, open_source, subset
from framework.data.splits import NEW_RUN, RecordedData, RecordedSplit
from framework.data.streams import StreamMicroBatches
from framework.engine.averaging import WeightAverage
from framework.engine.callbacks import Event, Monitor, Progress, Run, build_callbacks
from framework.engine.distributed import Fsdp, Ranks, can_sync, uses_batch_statistics
from framework.engine.dry_run import (
    MOST_SAMPLES,
    SplitCheck,
    initialize_lazy_layers,
    may_move_buffers,
    require_sizes,
)
from framework.engine.evaluator import Evaluator
from framework.engine.model_state import freeze_task, modules_of, own_parameters
from framework.engine.optim import build_optimizers, scale_lr
from framework.engine.precision import (
    MixedPrecision,
    Precision,
    cast_weights,
    optimize_model,
    was_left_in_16_bits,
)
from framework.engine.schedules import RunLength, build_schedule
from framework.engine.trainer import Stepper, Trainer, lone_sample_error
from framework.host.errors import InputError, SettingError
from framework.host.processes import StopSignals, default_start_method
from framework.host.resources import available_memory, format_bytes
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.epochs import rank_and_world_size
from framework.loader.rng import derive_seed, seed_global_rng
from framework.loader.samplers import BalancedSampler
from framework.models.build import build_model
from framework.models.pretrained import input_format
from framework.models.weights import backbone_of, freeze_backbone, freeze_batch_norm, set_train_mode
from framework.runs.resume import LoadedCheckpoint
from framework.runs.run_dir import RunFolder
from framework.tasks.base import build_task
from framework.tasks.builtin import BuiltInTask, Classification

log = logging.getLogger("crosstrain")
# For each split. The model has not yet taken its part.
MOST_OF_FREE_MEMORY = 0.15

# More than this is read beside training.
MOST_BYTES_FIRST = 2**28

LOSS, BATCH_NORM, BUFFERS = "loss", "BatchNorm", "buffers"
# For each of those that sees a batch in parts: in how many.
MicroBatches = dict[str, int]


def make_loader(config: Config, split: str = "train") -> PlatformAgnosticDataLoader[Any]:
    """The batches of "train", "val" or "test" as the model gets them, on the CPU. Each pass is an epoch."""
    with locate_setting_errors(config):
        source = source_of(config)
        if split not in source.splits:
            raise InputError(
                f"{config.data.source} has no {split!r} split. It has: {', '.join(source.splits)}."
            )
        cuda = config.run.device in ("auto", "cuda") and torch.cuda.is_available()
        source = _preloaded_if_set(config, DataSplits({split: source.splits[split]}))
        return _BatchLoader(**loader_arguments(config, source, split, cuda, on_cpu=True))


class _BatchLoader(PlatformAgnosticDataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch, share in super().__iter__():
            for _, fault in share.skipped:
                log.warning("Skipped %s", fault)
            # Only other ranks need a stand-in to be run.
            if share.samples or rank_and_world_size()[1] > 1:
                yield batch


def source_of(
    config: Config, preprocessing: Preprocessing | None = None, settled: RecordedData = NEW_RUN
) -> DataSplits:
    """`preprocessing` is that of a model that has been trained."""
    data, root = config.data, config.training.platform_settings.here.data_root
    wanted = None if ":" in data.source else preprocessing or input_format(config.model)
    return open_source(data, config.seed, root, label_kind_of(config), wanted, settled)


def label_kind_of(config: Config) -> LabelKind:
    of_task: LabelKind = next((k for k in get_args(LabelKind) if k == config.task.name), "classification")
    return config.data.label_kind or of_task


def collate_of(config: Config) -> Collate | None:
    if config.data.collate is None:
        return None
    collate = import_callable("data.collate", config.data.collate)
    if isinstance(collate, type):
        collate = call_with_args("data.collate", collate, {})
    check_signature("data.collate", collate, {}, [])
    return collate


def part_loaders(
    config: Config, source: DataSplits, cuda: bool
) -> dict[str, PlatformAgnosticDataLoader[MicroBatch]]:
    """For the loop, which gets each shard with its share of the global batch."""
    source = _preloaded_if_set(config, source)
    return {
        name: PlatformAgnosticDataLoader(**loader_arguments(config, source, name, cuda))
        for name in source.splits
    }


def _preloaded_if_set(config: Config, source: DataSplits) -> DataSplits:
    platform = config.training.platform_settings.here
    if not platform.preload:
        return source
    if ":" in config.data.source:
        why = "your source may augment as it reads, and keeping its samples would repeat that in every epoch"
        cure = "Wrap the part that only reads in a PreloadedDataset (docs/loader-tools.md)."
        log.warning("preload is ignored: %s. %s", why, cure)
        return source
    if config.data.cache:
        log.warning("preload is ignored: data.cache is read in place of the files.")
        return source
    if any(isinstance(one.inputs, ImageStore) and not has_files(one) for one in source.splits.values()):
        log.warning("preload is ignored: %s reads its images by itself.", config.data.source)
        return source
    try:
        return DataSplits(preloaded(source.splits, copies_preloaded(platform)), source.facts)
    except MemoryError as error:
        log.warning("preload is ignored: %s. The data is read from the disk, with the same result.", error)
        return source


def copies_preloaded(platform: OsSettings) -> int:
    """Forked workers inherit this process's copy. Any number of others share a second one."""
    method = default_start_method() if platform.start_method == "auto" else platform.start_method
    return 1 if method == "fork" or platform.num_workers == 0 else 2


def cut_of(config: Config, split: str) -> BatchSplit:
    training, in_lockstep = config.training, config.run.strategy == "fsdp"
    is_training, steps = split == "train", training.accumulation_steps
    by_steps = is_training and training.sync_batch_norm is not False
    return BatchSplit(training.batch_size, is_training, *rank_and_world_size(), steps, in_lockstep, by_steps)


def samples_per_epoch(loader: PlatformAgnosticDataLoader[MicroBatch], dataset: Any) -> int | None:
    return loader.sampler.samples if isinstance(loader.sampler, GlobalBatchSampler) else size_of(dataset)


def _sampler_maker(config: Config, name: str | None) -> Callable[[Any], Any] | None:
    if name != "balanced":
        return import_callable("data.sampler", name) if name else None
    # One order for all ranks: the plan cuts each batch among them.
    return lambda dataset: BalancedSampler(labels_of(dataset), seed=config.seed, rank=0, num_replicas=1)


def _resident(
    config: Config, dataset: Any, split: str, cuda: bool, on_cpu: bool
) -> Dataset[MicroBatch] | None:
    """The split as it is kept on the device that its batches are for, if it is to be."""
    platform, on_gpu = config.training.platform_settings.here, cuda and not on_cpu
    wish = platform.on_device
    shifts = (
        isinstance(dataset, BuiltInDataset) and dataset.augmentation and dataset.augmentation.settings.shift
    )
    # Our own steps on a CPU take far longer than their batches. Whoever calls make_loader may have a GPU.
    saves_padding = on_cpu and platform.num_workers in (0, "auto") and shifts
    if not (on_gpu or saves_padding if wish == "auto" else wish):
        return None
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    why = "data.collate takes samples one at a time" if config.data.collate else why_not_resident(dataset)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else available_memory()
    if why is None and resident_bytes(dataset) > free * (1 if wish is True else MOST_OF_FREE_MEMORY):
        why = f"it needs {format_bytes(resident_bytes(dataset))}, and {format_bytes(free)} is free"
    if why is None:
        try:
            return resident_micro_batches(dataset, split, config.seed, device)
        except UnreadableSampleError:
            why = "it has samples that can't be read"
        except torch.OutOfMemoryError:
            why = "it does not fit in the GPU's memory"
    if wish is True:
        log.warning("on_device is ignored for the %s set: %s. The result is the same.", split, why)
    return None


def _needs_no_workers(config: Config, dataset: Any) -> bool:
    """Beside a GPU they load during the step. A step on the CPU leaves them no core."""
    steps_on_cpu = config.run.device == "cpu" or not torch.accelerator.is_available()
    return (
        steps_on_cpu
        and isinstance(dataset, BuiltInDataset)
        and dataset.fills_the_cpus
        and not config.data.collate
    )


def loader_arguments(
    config: Config, source: DataSplits, split: str, cuda: bool, on_cpu: bool = False
) -> dict[str, Any]:
    """With `on_cpu`, the batches are never on the GPU."""
    dataset, cut, platform = (
        source.splits[split],
        cut_of(config, split),
        config.training.platform_settings.here,
    )
    sampler = config.data.sampler if split == "train" else None
    plan = None
    if not isinstance(dataset, IterableDataset):
        plan = GlobalBatchSampler(dataset, cut, config.seed, _sampler_maker(config, sampler))
    elif sampler:
        raise SettingError("data.sampler", "can't order a stream. Remove it, and shuffle inside the dataset.")
    samples = plan.samples if plan is not None else size_of(dataset)
    if samples and cut.drops_last(samples):
        log.warning(
            "%s training samples would end each epoch on a batch of one; it is dropped.", f"{samples:,}"
        )
    workers, skips = platform.num_workers, config.data.on_error == "skip"
    if plan is None and workers != "auto":
        workers = min(workers, 1)
    if workers == "auto" and _needs_no_workers(config, dataset):
        workers = 0
    resident = _resident(config, dataset, split, cuda, on_cpu)
    stays_on_gpu = not on_cpu if resident else is_on_gpu(dataset)
    shards = dataset, split, config.seed, collate_of(config), skips
    if plan is None:
        # Every rank then has the checksum of every batch.
        cut = replace(cut, in_lockstep=cut.in_lockstep or not cut.training)
    return {
        "dataset": StreamMicroBatches(*shards, cut)
        if plan is None
        else resident or micro_batch_dataset(*shards),
        "batch_size": None,
        "sampler": plan,
        "collate_fn": unchanged,
        "num_workers": 0 if resident or stays_on_gpu else workers,
        "pin_memory": cuda and not stays_on_gpu and platform.pin_memory is not False,
        "multiprocessing_context": None if platform.start_method == "auto" else platform.start_method,
        "prefetch_factor": platform.prefetch_factor,
        "seed": derive_seed(config.seed, split),
    }


def recorded_data(folder: RunFolder) -> RecordedData:
    record, preprocessing = folder.record() or {}, None
    if "data" not in record:
        return NEW_RUN
    with suppress(LookupError, TypeError, AttributeError):
        preprocessing = Preprocessing.from_record(record["interface"]["preprocessing"])
    return RecordedData(record["data"].get("rules", 1), preprocessing, RecordedSplit.read(folder.path))


class SplitRecorder:
    """A report that writes the record, once every sample has been read."""

    def __init__(self, record: SplitToRecord | None) -> None:
        self._record = record if record and (record.before is None or record.has_changed) else None
        self._thread: Thread | None = None
        self._error: Exception | None = None

    def on_start(self, event: Event) -> None:
        if (record := self._record) is None:
            return

        def write() -> None:
            try:
                RecordedSplit.of(record.copies, record.splits, record.before).save(event.run.dir)
            except Exception as error:
                self._error = error

        if record.copies.bytes_to_read <= MOST_BYTES_FIRST:
            write()
            self.wait()
        else:
            self._thread = Thread(target=write, name="digests", daemon=True)
            self._thread.start()

    def on_log(self, _: Event) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        if self._thread and self._thread.is_alive():
            log.warning("Reading the rest of the data, to record the split.")
            self._thread.join()
        if self._error:
            raise self._error


def warn_of_duplicates(split: str, is_copy: Any, example: str) -> None:
    share = f"{int(is_copy.sum()):,} of the {len(is_copy):,} samples in `{split}`"
    log.warning(
        "%s are copies of others, so its score is too good: %s. It is also scored without them.",
        share,
        example,
    )


def score_without_duplicates(
    evaluator: Evaluator,
    model: nn.Module,
    config: Config,
    device: torch.device,
    split: str,
    dataset: Any,
    is_copy: Any,
) -> dict[str, Any]:
    """How many copies there are, and the metrics of the other samples."""
    metrics, kept = {}, (evaluator.details, evaluator.mistakes)
    if not is_copy.all():
        # Under any other name than train, a split is read whole and in order.
        name, rest = "val" if split == "val" else "test", subset(dataset, np.flatnonzero(~is_copy))
        arguments = loader_arguments(config, DataSplits({name: rest}), name, device.type == "cuda")
        evaluator.details, evaluator.mistakes = {}, {}
        try:
            with closing(PlatformAgnosticDataLoader(**arguments)) as loader:
                metrics = evaluator.score(model, split, loader)
        except SettingError:
            # None of them can be read, and all have been counted as skipped.
            if config.data.on_error != "skip":
                raise
        finally:
            evaluator.details, evaluator.mistakes = kept
    return {"count": int(is_copy.sum()), "metrics": metrics}


def prepare_weights(model: nn.Module, precision: Precision, saved: LoadedCheckpoint | None) -> None:
    then = saved and saved.state["settings"]["training"]["precision"]
    if saved and then == precision and was_left_in_16_bits(saved.state["model"], precision):
        log.warning("The model's weights stay in 16 bits, as they were trained.")
    elif cast_weights(model, precision):
        log.warning("The model's 16-bit weights are held in float32, as the run is in %s.", precision)


def prepare_modes(model: nn.Module, settings: ModelConfig, saved: LoadedCheckpoint | None) -> None:
    # A checkpoint with no such entry is from a run that left parts in eval mode as they were.
    left_parts = saved is not None and "task_weights" not in saved.state
    if not left_parts:
        set_train_mode(model)
    elif not model.training:
        model.train()
    if settings.freeze_backbone:
        freeze_backbone(model, settings)
    if settings.freeze_batch_norm:
        freeze_batch_norm(model)
    if saved and left_parts:
        # As flips, which later checkpoints keep.
        modes, flips = {name: one.training for name, one in model.named_modules()}, saved.state["switches"]
        flips["training"] = modes | flips.get("training", {})


def prepare_task(task: Any, model: nn.Module, saved: LoadedCheckpoint | None) -> None:
    if not saved or saved.allows_changes or saved.state.get("task_weights") or hasattr(task, "optimizers"):
        return
    names = list(own_parameters(task))
    freeze_task(task, model)
    for name in (name for name in names if name not in own_parameters(task)):
        log.warning("The task's %s stays fixed, as it has been so far. --allow-changes trains it.", name)


def build_trainer(
    config: Config,
    source: DataSplits,
    folder: Path,
    ranks: Ranks,
    reports: Sequence[Any],
    signals: StopSignals,
    saved: LoadedCheckpoint | None,
) -> Trainer:
    training, device = config.training, ranks.device
    assert training.precision != "auto"
    loaders = part_loaders(config, source, cuda=device.type == "cuda")
    cut, samples = cut_of(config, "train"), samples_per_epoch(loaders["train"], source.splits["train"])
    progress = saved.progress() if saved else Progress()
    _count_steps(progress, cut, samples)
    length = RunLength.of(training, progress.steps_per_epoch, progress.extra_steps)
    if isinstance(stream := loaders["train"].dataset, StreamMicroBatches):
        stream.continue_from(progress.stream_checksum, progress.stream_remembers)
    is_sharded = config.run.strategy == "fsdp" and ranks.size > 1

    seed_global_rng(derive_seed(config.seed, "globals"))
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
        initialize_lazy_layers(model, task, lambda: collate_samples(first(), collate_of(config)), device)
    if ranks.size > 1 and not is_sharded:
        require_sizes(model)
    prepare_modes(model, config.model, saved)
    prepare_task(task, model, saved)
    _check_batch_norm(model, cut, samples)
    callbacks = build_callbacks(config.callbacks)
    for settings, callback in zip(config.callbacks, callbacks, strict=True):
        # Recorded, as a resume that drops the callback can no longer ask it.
        settings.changes_result &= bool(getattr(callback, "changes_result", True))
    optimize_model(model, config, ranks)
    average = WeightAverage(model, training.averaging, length) if training.averaging else None
    sharding = Fsdp(task, ranks) if is_sharded else None
    if sharding:
        # A sharded model can't be copied, so its twin is made first.
        for one in [average.twin(), model] if average else [model]:
            sharding.shard(one)
    optimizers = build_optimizers(training.optimizer, model, task)
    if (factor := config.model.backbone_lr_factor) != 1:
        scale_lr(optimizers.values(), set(backbone_of(model, config.model).values()), factor)
    if not ranks.is_main:
        # Each rank drops out other units.
        seed_global_rng(derive_seed(config.seed, "globals", ranks.rank))
        torch.manual_seed(derive_seed(config.seed, "model", ranks.rank))

    amp = MixedPrecision(training.precision, device)
    schedule = build_schedule(training.schedule, length)
    stepper = Stepper(config, model, task, optimizers, schedule, amp, ranks, sharding)
    evaluator = Evaluator(task, amp, ranks, config.seed, sharding, skips)
    monitor = Monitor(training, task, evaluator.metrics, has_val="val" in loaders)
    # What any other task gives is known only after an epoch: a trial batch could change its state.
    monitor.check(task.gives if isinstance(task, BuiltInTask) else [monitor.name])

    run = Run(folder, config, model, task, optimizers, device, ranks.is_main, length.steps)
    parts = stepper, evaluator, monitor, amp, average
    return Trainer(run, ranks, loaders, *parts, callbacks, reports, signals, progress)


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


def _count_steps(progress: Progress, cut: BatchSplit, samples: int | None) -> None:
    """If an epoch now takes another number of steps, the schedule must still end where the run does."""
    before = progress.steps_per_epoch
    if samples is None:
        progress.steps_per_epoch = None
        return
    progress.steps_per_epoch = steps_per_epoch = len(cut.totals(samples))
    if before not in (None, steps_per_epoch):
        left = 0 if progress.epoch_done else len(cut.totals(samples, progress.position))
        progress.extra_steps = progress.step + left - progress.epoch * steps_per_epoch


def _check_batch_norm(model: nn.Module, cut: BatchSplit, samples: int | None) -> None:
    """BatchNorm2d can often take one image. Where it can't, the step itself says so."""
    totals = {cut.batch_size} if samples is None else set(cut.totals(samples))
    normalises = any(isinstance(layer, nn.BatchNorm1d) and layer.training for layer in model.modules())
    if normalises and any(1 in cut.step_sizes(total) for total in totals):
        raise lone_sample_error()


def micro_batches_of(
    loop: Trainer, source: DataSplits, saved: LoadedCheckpoint | None
) -> tuple[MicroBatches, list[str]]:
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


def has_batch_statistics(loop: Trainer) -> bool:
    return _of_batch_norm(loop, 1, 2, syncs=False) > 1


def _of_batch_norm(loop: Trainer, processes: int, steps: int, syncs: bool) -> int:
    parts = nn.ModuleList([loop.run.model, *modules_of(loop.run.task)])
    if layers := list(filter(uses_batch_statistics, parts.modules())):
        return steps if syncs and all(map(can_sync, layers)) else processes * steps
    return 1


def _of_buffers(loop: Trainer, source: DataSplits) -> int:
    config = loop.run.config
    if not (":" in config.model.name and may_move_buffers(loop.run.model)):
        return 1
    check, samples = _trial(loop, source, most=4)
    # Ranks take the main one's buffers.
    counts = {"calls": 1, "samples": loop.ranks.size}
    follows = check.buffers_follow(samples)
    return counts[follows] * config.training.accumulation_steps if follows else 1


def _trial(loop: Trainer, source: DataSplits, most: int) -> tuple[SplitCheck, list[Any]]:
    config, ranks = loop.run.config, loop.ranks
    training, collate = config.training, collate_of(config)
    size = -(-training.batch_size // (ranks.size * training.accumulation_steps))
    samples = Examples(source.splits, collate, config.seed, skips=True).for_a_trial(min(most, 8 * size))
    how = ranks, loop.stepper.sharding, training.accumulation_steps > 1, size
    check = SplitCheck(loop.run.model, loop.run.task, partial(collate_samples, collate=collate), *how)
    return check, samples[: min(ranks.gather(len(samples)))]


def _loss_splits(loop: Trainer, source: DataSplits, is_accepted: bool) -> bool:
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
