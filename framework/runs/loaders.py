"""Opens a run's data, makes a loader for each split, and records which samples are in which."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from framework.config.imports import call_with_args, check_signature, import_callable
from framework.config.layers import require_secrets
from framework.config.load import locate_setting_errors
from framework.config.schema import Config, LabelKind, OsSettings
from framework.data.batching import (
    BatchSplit,
    GivenBatchSampler,
    GlobalBatchSampler,
    MicroBatch,
    already_collated,
    micro_batch_dataset,
    resident_micro_batches,
)
from framework.data.dataset import (
    BuiltInDataset,
    Collate,
    has_files,
    labels_of,
    preloaded,
)
from framework.data.fingerprint import OTHER_CONTENT
from framework.data.listing import ImageStore, UnreadableSampleError, size_of
from framework.data.preprocessing import Preprocessing
from framework.data.resident import is_on_gpu, resident_bytes, why_not_resident
from framework.data.source import DataSplits, SplitToRecord, open_source, subset
from framework.data.splits import NEW_RUN, RecordedData, RecordedSplit
from framework.data.stream_parts import PartJoiner, StreamParts
from framework.data.streams import StreamMicroBatches
from framework.data.tokens import TokenBatchSampler
from framework.engine.callbacks import Event
from framework.engine.device_transform import DeviceTransform
from framework.engine.evaluator import Evaluator
from framework.engine.prefetch import DeviceLoader
from framework.host.errors import InputError, ResumeError, SettingError
from framework.host.processes import default_start_method
from framework.host.resources import available_memory, format_bytes
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.epochs import rank_and_world_size
from framework.loader.rng import derive_seed
from framework.loader.samplers import BalancedSampler
from framework.loader.workers import max_auto_workers
from framework.models.pretrained import input_format
from framework.runs.auto_task import with_task
from framework.runs.run_dir import RunFolder, mismatch_error

log = logging.getLogger("crosstrain")

# How much of the free memory one split may take on the device. The model has not yet taken its part.
_MAX_SHARE_OF_FREE_MEMORY = 0.15


def make_loader(config: Config, split: str = "train") -> PlatformAgnosticDataLoader[Any]:
    """The batches of "train", "val" or "test" on the CPU, before any device transform. A pass is an epoch."""
    with locate_setting_errors(config := with_task(config)):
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
        loaded = super().__iter__()
        for batch, info in _joined(self.dataset, loaded) if isinstance(self.dataset, StreamParts) else loaded:
            for _, error in info.skipped:
                log.warning("Skipped %s", error)
            # An empty micro-batch is a stand-in, which is run only for the sake of other ranks.
            if info.samples or rank_and_world_size()[1] > 1:
                yield batch


def _joined(parts: StreamParts, loaded: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    def highest(*numbers: int) -> list[int]:
        every = [numbers] * parts.batch_split.ranks
        if len(every) > 1:
            dist.all_gather_object(every, numbers)
        return list(map(max, zip(*every, strict=True)))

    joiner, position = PartJoiner(parts, highest), 0
    for shares, _ in parts.steps(loaded):
        if not (micro_batches := list(joiner.micro_batches(shares, position))):
            return
        position += micro_batches[0].info.total
        yield from micro_batches


def source_of(
    config: Config, preprocessing: Preprocessing | None = None, recorded: RecordedData = NEW_RUN
) -> DataSplits:
    """Open the config's data. `preprocessing` is that of a trained model, to read new data as it did."""
    data, root = config.data, config.training.platform_settings.here.data_root
    wanted = None if data.is_callable else preprocessing or input_format(config.model)
    return open_source(data, config.seed, root, label_kind_of(config), wanted, recorded)


def label_kind_of(config: Config) -> LabelKind:
    of_task: LabelKind = next((k for k in get_args(LabelKind) if k == config.task.name), "classification")
    return config.data.label_kind or of_task


def collate_of(config: Config) -> Collate | None:
    if config.data.collate is None:
        return None
    collate = import_callable("data.collate", config.data.collate)
    args = config.data.collate_args
    key = "data.collate_args" if args else "data.collate"
    if isinstance(collate, type):
        collate, args, key = call_with_args(key, collate, args), {}, "data.collate"
    require_secrets(key, args)
    check_signature(key, collate, args, [])
    return partial(collate, **args) if args else collate


def micro_batch_loaders(
    config: Config, source: DataSplits, transform: DeviceTransform
) -> dict[str, DeviceLoader]:
    """The trainer's loaders by split. They yield micro-batches, each with its place in the global batch."""
    source = _preloaded_if_set(config, source)
    return {name: device_loader(config, source, name, transform) for name in source.splits}


def device_loader(config: Config, source: DataSplits, split: str, transform: DeviceTransform) -> DeviceLoader:
    return DeviceLoader(
        transform, split, **loader_arguments(config, source, split, transform.device.type == "cuda")
    )


def _preloaded_if_set(config: Config, source: DataSplits) -> DataSplits:
    platform = config.training.platform_settings.here
    if not platform.preload:
        return source
    if config.data.is_callable:
        why = "your source may augment as it reads, and keeping its samples would repeat that in every epoch"
        hint = "Wrap the part that only reads in a PreloadedDataset (docs/loader.md)."
        log.warning("preload is ignored: %s. %s", why, hint)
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
    """How many copies of preloaded data there are: forked workers inherit ours, and others share a second."""
    method = default_start_method() if platform.start_method == "auto" else platform.start_method
    return 1 if method == "fork" or platform.num_workers == 0 else 2


def batch_split_of(config: Config, split: str) -> BatchSplit:
    """How a split's global batches are divided among ranks and accumulation steps."""
    training, in_lockstep = config.training, config.run.strategy == "fsdp"
    is_training, steps = split == "train", training.accumulation_steps
    accumulation_first = is_training and training.sync_batch_norm is not False
    return BatchSplit(
        training.batch_size, is_training, *rank_and_world_size(), steps, in_lockstep, accumulation_first
    )


def batch_sizes_of(loader: DeviceLoader, start: int = 0) -> list[int] | None:
    """The size of each global batch of the loader's epoch, from sample `start` on. None if unknown."""
    if isinstance(loader.sampler, GlobalBatchSampler):
        return loader.sampler.batch_sizes(start)
    assert isinstance(loader.dataset, StreamMicroBatches)
    return loader.dataset.batch_sizes(start)


def _sampler_of(config: Config, dataset: Any, batch_split: BatchSplit) -> GlobalBatchSampler | None:
    """None for a stream."""
    data, is_stream = config.data, isinstance(dataset, IterableDataset)
    if not (batch_split.training and (data.sampler or data.batch_sampler)):
        return None if is_stream else GlobalBatchSampler(dataset, batch_split, config.seed, None)
    key = "data.batch_sampler" if data.batch_sampler else "data.sampler"
    if is_stream:
        raise SettingError(key, "can't order a stream. Remove it, and shuffle inside the dataset.")
    if data.sampler and data.batch_sampler:
        raise SettingError(key, "decides the order, as data.sampler does. Remove one of them.")

    def balanced(dataset: Any) -> BalancedSampler:
        return BalancedSampler(labels_of(dataset), seed=config.seed)

    def tokens(dataset: Any, max_tokens: int, key: str | int | None = None) -> TokenBatchSampler:
        return TokenBatchSampler(dataset, max_tokens, key, config.seed, data.on_error == "skip")

    name = data.batch_sampler or data.sampler or ""
    built_in: dict[str, Callable[..., Any]] = {"balanced": balanced, "tokens": tokens}
    make = built_in.get(name) or import_callable(key, name)
    if data.sampler:
        return GlobalBatchSampler(dataset, batch_split, config.seed, partial(call_with_args, key, make, {}))
    make = partial(call_with_args, f"{key}_args", make, data.batch_sampler_args)
    return GivenBatchSampler(dataset, batch_split, config.seed, make)


def _resident(
    config: Config, dataset: Any, split: str, cuda: bool, on_cpu: bool
) -> Dataset[MicroBatch] | None:
    """The split as a dataset that stays on the device, if `on_device` asks for that and it is possible."""
    platform, on_gpu = config.training.platform_settings.here, cuda and not on_cpu
    setting = platform.on_device
    shifts = (
        isinstance(dataset, BuiltInDataset) and dataset.augmentation and dataset.augmentation.settings.shift
    )
    # On a CPU, our own steps take far longer than loading. But the caller of make_loader may have a GPU.
    saves_padding = on_cpu and platform.num_workers in (0, "auto") and shifts
    if not (on_gpu or saves_padding if setting == "auto" else setting):
        return None
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    why = "data.collate takes samples one at a time" if config.data.collate else why_not_resident(dataset)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else available_memory()
    if why is None and resident_bytes(dataset) > free * (1 if setting is True else _MAX_SHARE_OF_FREE_MEMORY):
        why = f"it needs {format_bytes(resident_bytes(dataset))}, and {format_bytes(free)} is free"
    if why is None:
        try:
            return resident_micro_batches(dataset, split, config.seed, device)
        except UnreadableSampleError:
            why = "it has samples that can't be read"
        except torch.OutOfMemoryError:
            why = "it does not fit in the GPU's memory"
    if setting is True:
        log.warning("on_device is ignored for the %s set: %s. The result is the same.", split, why)
    return None


def _needs_no_workers(config: Config, dataset: Any) -> bool:
    """Whether workers would only compete with a step on the CPU, as the dataset loads on all cores."""
    steps_on_cpu = config.run.device == "cpu" or not torch.accelerator.is_available()
    return (
        steps_on_cpu
        and isinstance(dataset, BuiltInDataset)
        and dataset.uses_all_cpus
        and not config.data.collate
    )


def loader_arguments(
    config: Config, source: DataSplits, split: str, cuda: bool, on_cpu: bool = False
) -> dict[str, Any]:
    """The arguments for one split's PlatformAgnosticDataLoader. With `on_cpu`, no batch is on the GPU."""
    dataset, batch_split = source.splits[split], batch_split_of(config, split)
    platform = config.training.platform_settings.here
    sampler = _sampler_of(config, dataset, batch_split)
    # Under data.overfit, the stream's first samples have been put in a list.
    shards = config.data.stream_shards if split == "train" and not config.data.overfit else None
    if shards and sampler is not None:
        raise SettingError(
            "data.stream_shards", "is for an IterableDataset. Remove it: this data has indices."
        )
    samples: int | None = None
    if not (shards or isinstance(sampler, GivenBatchSampler)):
        samples = sampler.samples if sampler is not None else size_of(dataset)
    if samples and batch_split.drops_last(samples):
        log.warning(
            "%s training samples would end each epoch on a batch of one; it is dropped.", f"{samples:,}"
        )
    workers, skips = platform.num_workers, config.data.on_error == "skip"
    if workers == "auto" and _needs_no_workers(config, dataset):
        workers = 0
    resident = _resident(config, dataset, split, cuda, on_cpu)
    stays_on_gpu = not on_cpu if resident else is_on_gpu(dataset)
    how = dataset, split, config.seed, collate_of(config), skips
    micro_batches: Dataset[MicroBatch]
    pins, readers = cuda and not stays_on_gpu and platform.pin_memory is not False, 1
    prefetch_factor = platform.prefetch_factor
    if shards:
        micro_batches = StreamParts(*how, batch_split, shards, pins=pins)
        pins, readers = False, len(micro_batches.own_parts)
        # A worker loads a share of each batch for each of its parts.
        most = max(1, max_auto_workers() if workers == "auto" else workers)
        prefetch_factor = (prefetch_factor or 2) * -(-readers // most)
    elif sampler is None:
        # In lockstep, every rank has the checksum of every batch.
        in_lockstep = batch_split.in_lockstep or not batch_split.training
        micro_batches = StreamMicroBatches(*how, replace(batch_split, in_lockstep=in_lockstep))
    else:
        micro_batches = resident or micro_batch_dataset(*how, for_gpu=cuda and not on_cpu)
    if sampler is None and workers != "auto":
        workers = min(workers, readers)
    return {
        "dataset": micro_batches,
        "shards": readers,
        "batch_size": None,
        "sampler": sampler,
        "collate_fn": already_collated,
        "num_workers": 0 if resident or stays_on_gpu else workers,
        "pin_memory": pins,
        "multiprocessing_context": None if platform.start_method == "auto" else platform.start_method,
        "prefetch_factor": prefetch_factor,
        "seed": derive_seed(config.seed, split),
    }


# The recorded split, and duplicates among the splits


def recorded_data(folder: RunFolder) -> RecordedData:
    """How a run that has begun read and split its data, so that it can do so again."""
    record, preprocessing = folder.record() or {}, None
    if "data" not in record:
        return NEW_RUN
    with suppress(LookupError, TypeError, AttributeError):
        preprocessing = Preprocessing.from_record(record["interface"]["preprocessing"])
    return RecordedData(record["data"].get("rules", 1), preprocessing, RecordedSplit.read(folder.path))


class SplitRecorder:
    """A callback that records which samples are in which split, or compares them with the record.

    It must read every sample for that, so large data is read in a thread, beside training.
    """

    def __init__(self, record: SplitToRecord | None) -> None:
        self._record = record
        self._thread: Thread | None = None
        self._error: Exception | None = None

    def on_start(self, event: Event) -> None:
        if self._record and self._record.finder.is_slow_to_read:
            self._thread = Thread(target=self._read, args=(self._record, event), name="digests", daemon=True)
            self._thread.start()
        elif self._record:
            self._read(self._record, event)
            self.wait()

    def _read(self, record: SplitToRecord, start: Event) -> None:
        try:
            if record.is_unchecked and record.has_changed():
                self._error = mismatch_error(RunFolder(start.run.dir), "other data", [OTHER_CONTENT])
            elif record.before is None or record.has_changed():
                RecordedSplit.of(record.finder, record.splits, record.before).save(start.run.dir)
        except Exception as error:
            self._error = error

    def on_log(self, _: Event) -> None:
        # Other data is raised by `wait`, on all ranks together.
        if self._error and not isinstance(self._error, ResumeError):
            raise self._error

    def wait(self) -> None:
        if self._thread and self._thread.is_alive():
            log.warning("Reading the rest of the data, for the record of its split.")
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
    transform: DeviceTransform,
    split: str,
    dataset: Any,
    is_copy: Any,
) -> dict[str, Any]:
    """Return how many samples of a split are copies of others, and the metrics of the rest."""
    metrics, kept = {}, (evaluator.details, evaluator.mistakes)
    if not is_copy.all():
        # Under any other name than train, a split is read whole and in order.
        name, rest = "val" if split == "val" else "test", subset(dataset, np.flatnonzero(~is_copy))
        evaluator.details, evaluator.mistakes = {}, {}
        try:
            with closing(device_loader(config, DataSplits({name: rest}), name, transform)) as loader:
                metrics = evaluator.score(model, split, loader)
        except SettingError:
            # None of them can be read, and all have been counted as skipped.
            if config.data.on_error != "skip":
                raise
        finally:
            evaluator.details, evaluator.mistakes = kept
    return {"count": int(is_copy.sum()), "metrics": metrics}
