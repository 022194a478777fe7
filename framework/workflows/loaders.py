"""From a config to the loader of each split."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args

import torch
from torch.utils.data import Dataset, IterableDataset

from framework.config.data_schema import LabelKind
from framework.config.load import placing_faults
from framework.config.references import call, check_fit, resolve
from framework.config.schema import Config, OsSettings
from framework.data.labelled import labels_of
from framework.data.listing import ImageStore, UnreadableSampleError
from framework.data.plan import Cut, Plan
from framework.data.preloading import has_files, preloaded
from framework.data.preprocessing import Preprocessing
from framework.data.resident import is_on_gpu, resident_bytes, why_not_resident
from framework.data.samples import Samples
from framework.data.settled import NEW, Settled
from framework.data.shards import Collate, Part, resident_shards, shards_of, unchanged
from framework.data.sources import Source, open_source, size_of
from framework.data.streams import StreamedShards
from framework.host.children import default_start_method
from framework.host.errors import InputError, SettingError
from framework.host.memory import available_memory, in_units
from framework.loader.group import place
from framework.loader.keys import key
from framework.loader.loader import PlatformAgnosticDataLoader
from framework.loader.tools.samplers import BalancedSampler
from framework.models.pretrained import input_format

log = logging.getLogger("crosstrain")

# For each split. The model has not yet taken its part.
MOST_OF_FREE_MEMORY = 0.15


def make_loader(config: Config, split: str = "train") -> PlatformAgnosticDataLoader[Any]:
    """The batches of "train", "val" or "test" as the model gets them, on the CPU. Each pass is an epoch."""
    with placing_faults(config):
        source = source_of(config)
        if split not in source.splits:
            raise InputError(
                f"{config.data.source} has no {split!r} split. It has: {', '.join(source.splits)}."
            )
        cuda = config.run.device in ("auto", "cuda") and torch.cuda.is_available()
        source = _preloaded_if_set(config, Source({split: source.splits[split]}))
        return _BatchLoader(**loader_arguments(config, source, split, cuda, on_cpu=True))


class _BatchLoader(PlatformAgnosticDataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch, share in super().__iter__():
            for _, fault in share.skipped:
                log.warning("Skipped %s", fault)
            # Only other ranks need a stand-in to be run.
            if share.samples or place()[1] > 1:
                yield batch


def source_of(config: Config, preprocessing: Preprocessing | None = None, settled: Settled = NEW) -> Source:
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
    collate = resolve("data.collate", config.data.collate)
    if isinstance(collate, type):
        collate = call("data.collate", collate, {})
    check_fit("data.collate", collate, {}, [])
    return collate


def part_loaders(config: Config, source: Source, cuda: bool) -> dict[str, PlatformAgnosticDataLoader[Part]]:
    """For the loop, which gets each shard with its share of the global batch."""
    source = _preloaded_if_set(config, source)
    return {
        name: PlatformAgnosticDataLoader(**loader_arguments(config, source, name, cuda))
        for name in source.splits
    }


def _preloaded_if_set(config: Config, source: Source) -> Source:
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
        return Source(preloaded(source.splits, copies_preloaded(platform)), source.facts)
    except MemoryError as error:
        log.warning("preload is ignored: %s. The data is read from the disk, with the same result.", error)
        return source


def copies_preloaded(platform: OsSettings) -> int:
    """Forked workers inherit this process's copy. Any number of others share a second one."""
    method = default_start_method() if platform.start_method == "auto" else platform.start_method
    return 1 if method == "fork" or platform.num_workers == 0 else 2


def cut_of(config: Config, split: str) -> Cut:
    training, in_lockstep = config.training, config.run.strategy == "fsdp"
    is_training, steps = split == "train", training.accumulation_steps
    by_steps = is_training and training.sync_batch_norm is not False
    return Cut(training.batch_size, is_training, *place(), steps, in_lockstep, by_steps)


def samples_per_epoch(loader: PlatformAgnosticDataLoader[Part], dataset: Any) -> int | None:
    return loader.sampler.samples if isinstance(loader.sampler, Plan) else size_of(dataset)


def _sampler_maker(config: Config, name: str | None) -> Callable[[Any], Any] | None:
    if name != "balanced":
        return resolve("data.sampler", name) if name else None
    # One order for all ranks: the plan cuts each batch among them.
    return lambda dataset: BalancedSampler(labels_of(dataset), seed=config.seed, rank=0, num_replicas=1)


def _resident(config: Config, dataset: Any, split: str, cuda: bool, on_cpu: bool) -> Dataset[Part] | None:
    """The split as it is kept on the device that its batches are for, if it is to be."""
    platform, on_gpu = config.training.platform_settings.here, cuda and not on_cpu
    wish = platform.on_device
    shifts = isinstance(dataset, Samples) and dataset.augmentation and dataset.augmentation.settings.shift
    # Our own steps on a CPU take far longer than their batches. Whoever calls make_loader may have a GPU.
    saves_padding = on_cpu and platform.num_workers in (0, "auto") and shifts
    if not (on_gpu or saves_padding if wish == "auto" else wish):
        return None
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    why = "data.collate takes samples one at a time" if config.data.collate else why_not_resident(dataset)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else available_memory()
    if why is None and resident_bytes(dataset) > free * (1 if wish is True else MOST_OF_FREE_MEMORY):
        why = f"it needs {in_units(resident_bytes(dataset))}, and {in_units(free)} is free"
    if why is None:
        try:
            return resident_shards(dataset, split, config.seed, device)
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
        steps_on_cpu and isinstance(dataset, Samples) and dataset.fills_the_cpus and not config.data.collate
    )


def loader_arguments(
    config: Config, source: Source, split: str, cuda: bool, on_cpu: bool = False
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
        plan = Plan(dataset, cut, config.seed, _sampler_maker(config, sampler))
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
        "dataset": StreamedShards(*shards, cut) if plan is None else resident or shards_of(*shards),
        "batch_size": None,
        "sampler": plan,
        "collate_fn": unchanged,
        "num_workers": 0 if resident or stays_on_gpu else workers,
        "pin_memory": cuda and not stays_on_gpu and platform.pin_memory is not False,
        "multiprocessing_context": None if platform.start_method == "auto" else platform.start_method,
        "prefetch_factor": platform.prefetch_factor,
        "seed": key(config.seed, split),
    }
