"""From the `data` section to a dataset for each split."""

import gc
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.config.imports import call_with_args, import_callable, signature_of
from framework.config.schema import (
    DATA_ROOT,
    TORCHVISION,
    ArraysArgs,
    AugmentConfig,
    DataConfig,
    LabelKind,
    TableArgs,
)
from framework.data.cache import with_decoded
from framework.data.dataset import BuiltInDataset
from framework.data.duplicates import DuplicateFinder, LeakedSamples, listing_of
from framework.data.fingerprint import FORMAT, of_held, of_samples, whole_digests
from framework.data.image_files import ImageFiles, measured_levels
from framework.data.listing import (
    ArrayStore,
    HeldArray,
    ImageStore,
    Indices,
    Listing,
    Split,
    cache_of,
    size_of,
)
from framework.data.preprocessing import InputFormat, Preprocessing
from framework.data.sources.cifar import CIFAR, WHITE, load_cifar, load_digits
from framework.data.sources.folder import list_folder
from framework.data.splits import NEW_RUN, RecordedData, RecordedSplit, held_out
from framework.data.streams import kept_apart, splits_to_overfit, spread_rows, start_of
from framework.data.transforms import Augmentation, build_transforms
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path, why_unwritable
from framework.host.processes import CAN_LIST_HANDLES, open_handles
from framework.loader.rng import derive_seed, permutation, seeded

USUAL_FRACTION = 0.1
_FIXED = ("digits", *CIFAR)

# For images of many sizes: ImageNet's usual size and statistics, which stay put as files are added.
FILES = InputFormat((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MOST_MEASURED_VALUES = 1 << 24
Statistics = tuple[tuple[float, ...], tuple[float, ...]]

SPLITS = ("train", "val", "test")


@dataclass
class DataSplits:
    splits: dict[str, Any]
    # What summary.json records about the data.
    facts: dict[str, Any] = field(default_factory=dict)
    # If its inputs can be read: what the run is to record, and for each split the copies that it shares.
    record: "SplitToRecord | None" = None
    shared: dict[str, LeakedSamples] = field(default_factory=dict)


def data_fingerprint(source: DataSplits) -> dict[str, Any]:
    """Take it before anything else reads a sample, which may change the dataset."""
    splits: dict[str, dict[str, Any]] = {name: {"size": size_of(one)} for name, one in source.splits.items()}
    if "fingerprint" in source.facts:
        return {"format": FORMAT, "built_in": source.facts["fingerprint"], "splits": splits}
    unsteady: set[str] = set()
    for name, dataset in source.splits.items():
        if not isinstance(dataset, IterableDataset):
            handles = open_handles()
            # Training will report what is wrong with a dataset, and where.
            with suppress(Exception):
                splits[name]["held"] = of_held(dataset)
            with suppress(Exception):
                splits[name]["samples"] = of_samples(dataset, 8 if name == "train" else 2, unsteady)
            if open_handles() - handles or not CAN_LIST_HANDLES:
                gc.collect()  # LMDB opens only once in a process
    short = json.loads(json.dumps(splits), parse_float=lambda text: float(f"{float(text):.6g}"))
    for name, dataset in source.splits.items():
        with suppress(Exception):
            if "held" in short[name]:
                short[name]["whole"] = whole_digests(dataset)
    return {"format": FORMAT, "splits": short}


def list_source(data: DataConfig, root: Path, label_kind: LabelKind, is_lenient: bool = False) -> Listing:
    """With only the splits that the data comes with. `is_lenient` is that of `Settled`."""
    if data.source == "folder":
        listing = list_folder(root, label_kind)
    elif data.source == "table":
        from framework.data.sources.table import list_table

        listing = list_table(root, TableArgs.model_validate(data.args), label_kind, is_lenient)
    elif data.source == "arrays":
        from framework.data.sources.arrays import list_arrays

        args = ArraysArgs.model_validate(data.args)
        listing = list_arrays(root, args, label_kind, cache_of(data), data.on_error == "skip", is_lenient)
    elif data.source in _FIXED:
        listing = _list_fixed(data, root)
    else:
        from framework.data.sources.torchvision import list_torchvision

        listing = list_torchvision(data.source.removeprefix(TORCHVISION), root, data.args, data.mirrors != [])
    if listing.label_kind != label_kind:
        problem = f"needs labels for {label_kind}, but those of {data.source} are for {listing.label_kind}"
        key = "data.label_kind" if data.label_kind else "task.name"
        raise SettingError(key, f"{problem}. Change it, or give the labels in a table.")
    return listing


def _list_fixed(data: DataConfig, root: Path) -> Listing:
    if data.source == "digits":
        train, test, fingerprint = load_digits()
        official, white = True, WHITE
    else:
        if reason := why_unwritable(cache := cache_of(data)):
            raise SettingError(
                "data.cache_dir", f"is {cache}, which can't be written ({reason}). Set another."
            )
        found = load_cifar(CIFAR[data.source], root, cache, data.mirrors)
        train, test = found.splits["train"], found.splits["test"]
        fingerprint, official, white = found.fingerprint, found.official, 255
    splits = {
        name: Split(HeldArray(images.pixels, holds_images=True), images.labels, images.rows)
        for name, images in (("train", train), ("test", test))
    }
    facts = {"official": official}
    return Listing(
        splits, "classification", train.classes, fingerprint, (), train.mean, train.std, white, facts
    )


def with_held_out(
    data: DataConfig, listing: Listing, seed: int, copies: DuplicateFinder | None
) -> dict[str, Split]:
    """The data's own splits come first. With `copies`, a sample goes where its first copy does."""
    splits, train = dict(listing.splits), listing.splits["train"]
    val = USUAL_FRACTION if data.val_fraction is None else data.val_fraction
    test = USUAL_FRACTION * (len(splits) == 1) if data.test_fraction is None else data.test_fraction
    val, test = val * ("val" not in splits), test * ("test" not in splits)
    if val + test >= 1:
        key = "data.test_fraction" if data.test_fraction else "data.val_fraction"
        raise SettingError(key, "leaves nothing to train on: val and test would take it all. Lower it.")
    if not val + test:
        return splits
    if data.source in _FIXED:
        return splits | drawn_from(train, copies, lambda some: drawn_by_chance(some, val, seed))
    return splits | drawn_from(train, copies, lambda some: held_out(some, (val, test), seed))


def drawn_from(
    train: Split, copies: DuplicateFinder | None, draw: Callable[[Split], Sequence[Indices]]
) -> dict[str, Split]:
    """`draw` gives the rows of train, val and test. It sees only the first of each sample's copies."""
    groups = copies.groups(train) if copies else train.rows
    _, firsts, owners = np.unique(groups, return_index=True, return_inverse=True)
    try:
        parts = draw(train._replace(rows=train.rows[np.sort(firsts)]))
    except SettingError as error:
        repeated = len(train.rows) - len(firsts)
        raise SettingError(
            error.key, error.problem + f" {repeated:,} more are copies of those." * bool(repeated)
        ) from None
    named = zip(("train", "val", "test"), parts, strict=False)
    chosen = {
        name: train.rows[np.isin(train.rows[firsts][owners], rows)] for name, rows in named if len(rows)
    }
    return {name: train._replace(rows=rows) for name, rows in chosen.items()}


def drawn_by_chance(split: Split, fraction: float, seed: int) -> list[Indices]:
    return [split.rows[part] for part in by_chance(len(split.rows), fraction, seed)]


def by_chance(count: int, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """The rows that train and those that validate, for data that does not grow."""
    held = max(1, round(count * fraction))
    if held >= count:
        raise SettingError("data.val_fraction", f"leaves none of the {count} samples to train on. Lower it.")
    val_rows, train_rows = map(np.sort, np.split(permutation(derive_seed(seed, "split"), count), [held]))
    return train_rows, val_rows


def choose_preprocessing(
    data: DataConfig, listing: Listing, rows: Indices, own: InputFormat | None
) -> Preprocessing:
    """`rows` are those that train, and `own` is what a pretrained model asks for."""
    inputs = listing.splits["train"].inputs
    if isinstance(inputs, ImageStore):
        steps = _for_images(data, own or FILES, 3, listing.white)
        return (
            replace(steps, levels=measured_levels(inputs, rows)) if isinstance(inputs, ImageFiles) else steps
        )
    channels, *sides = shape = inputs.shape[1:]
    if not inputs.holds_images:
        if data.image_size:
            raise SettingError("data.image_size", f"has no use: {_no_images(shape)}. Remove it.")
        mean, std = _given(data, channels, 1) or _measured(inputs, rows)
        return Preprocessing("array", shape, mean, std, columns=tuple(listing.columns))
    size = _size(data, own.size if own else (sides[0], sides[1]))
    if channels not in (1, 3) and (own or list(size) != sides):
        raise SettingError("data.source", f"gives images of {channels} channels. Only 1 or 3 can be resized.")
    if own:
        # Images that already fit are taken whole.
        fitted = own._replace(crop_share=1.0) if (3, *size) == shape else own
        return _for_images(data, fitted, 3, listing.white)
    known = (tuple(listing.mean), tuple(listing.std)) if listing.mean and listing.std else None
    mean, std = _given(data, channels, listing.white) or known or _measured(inputs, rows)
    return Preprocessing("image", (channels, *size), mean, std, white=listing.white)


def _for_images(data: DataConfig, usual: InputFormat, channels: int, white: int) -> Preprocessing:
    own = tuple(white * value for value in usual.mean), tuple(white * value for value in usual.std)
    mean, std = _given(data, channels, white) or own
    shape = (channels, *_size(data, usual.size))
    return Preprocessing(
        "image", shape, mean, std, usual.crop_share, usual.interpolation, white, crop_mode=usual.crop_mode
    )


def _size(data: DataConfig, usual: tuple[int, int]) -> tuple[int, int]:
    size = data.image_size or usual
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _given(data: DataConfig, channels: int, white: int) -> Statistics | None:
    if data.normalize is None:
        return None
    for name, values in data.normalize:
        if len(values) not in (1, channels):
            problem = f"has {len(values)} values, but the inputs have {channels} channel(s)"
            raise SettingError(f"data.normalize.{name}", f"{problem}. Give one for each, or one for all.")
    return tuple(white * v for v in data.normalize.mean), tuple(white * v for v in data.normalize.std)


def _measured(inputs: ArrayStore, rows: Indices) -> Statistics:
    shape = inputs.shape[1:]
    step = -(-len(rows) * math.prod(shape) // MOST_MEASURED_VALUES)
    # A first axis that is longer than another is no list of channels.
    groups = shape[0] if inputs.holds_images or shape[0] == min(shape) else 1
    spread, faults = inputs.with_faults(rows[::step])
    if len(faults) == len(spread):
        raise SettingError("data.source", f"gives no train sample that can be read. The first: {faults[0]}")
    if faults:
        spread = np.delete(spread, list(faults), axis=0)
    values = spread.reshape(len(spread), groups, -1)
    mean, std = values.mean((0, 2), dtype=np.float64), values.std((0, 2), dtype=np.float64)
    is_constant = values.min((0, 2)) == values.max((0, 2))
    # The last digits of a sum may depend on the machine.
    means = tuple(float(f"{one:.12g}") for one in mean)
    return means, tuple(float(f"{one:.7g}") for one in np.where(is_constant, 1.0, std))


def choose_augmentation(data: DataConfig, listing: Listing, preprocessing: Preprocessing) -> Augmentation:
    are_files, is_cifar = isinstance(listing.splits["train"].inputs, ImageStore), data.source in CIFAR
    usual = {"resized_crop": are_files, "shift": 4 * is_cifar, "flip": are_files or is_cifar}
    settings = AugmentConfig.model_validate(usual | data.augment.model_dump(exclude_none=True))
    channels, *sides = preprocessing.shape
    for name in settings.in_use:
        key = f"data.augment.{name}"
        if preprocessing.kind != "image" and name != "mixup":
            raise SettingError(key, f"has no use: {_no_images(preprocessing.shape)}. Remove it.")
        if name in ("resized_crop", "color", "transforms") and channels not in (1, 3):
            raise SettingError(key, f"needs images of 1 or 3 channels, not {channels}. Remove it.")
        if name in ("shift", "cutout") and getattr(settings, name) >= min(sides):
            raise SettingError(key, f"must be less than the images' {min(sides)} pixels.")
    return Augmentation(settings, preprocessing, build_transforms(settings.transforms, preprocessing.shape))


def _no_images(shape: tuple[int, ...]) -> str:
    return f"the inputs are numbers of shape {list(shape)}, not uint8 images"


class SplitToRecord(NamedTuple):
    copies: DuplicateFinder
    splits: dict[str, Split]
    before: RecordedSplit | None
    # Not so the arrays that a user's code computes, which another machine may round otherwise.
    is_exact: bool = True

    @property
    def has_changed(self) -> bool:
        return self.before is not None and self.copies.digest() != self.before.digest


def open_source(
    data: DataConfig,
    seed: int,
    root: str | None = None,
    label_kind: LabelKind = "classification",
    wanted: Preprocessing | InputFormat | None = None,
    settled: RecordedData = NEW_RUN,
) -> DataSplits:
    """`root` is this system's replacement for `data.root`, and `wanted` what a trained model needs."""
    if ":" in data.source:
        chosen_root = root or (None if data.root == DATA_ROOT else data.root)
        source = _own(data, _own_splits(data, chosen_root, seed), seed, settled)
    else:
        listing = list_source(data, local_path(root or data.root), label_kind, settled.is_lenient)
        source = _built_in(data, listing, seed, wanted, settled)
    source.splits = {name: source.splits[name] for name in SPLITS if name in source.splits}
    # Last, so that the classes, the held-out sets and the normalisation are those of the whole.
    listed = dict(source.record.splits) if source.record and not data.overfit else {}
    if most := data.limit:
        for name, dataset in source.splits.items():
            if isinstance(dataset, IterableDataset):
                source.splits[name] = start_of(dataset, most)
            elif len(dataset) > most:
                source.splits[name] = subset(
                    dataset, rows := spread_rows(dataset, most, derive_seed(seed, "limit", name))
                )
                if listed:
                    listed[name] = listed[name]._replace(rows=listed[name].rows[rows])
        if data.overfit:
            source.splits = splits_to_overfit(source.splits["train"], most, seed)
    if source.record and listed:
        source.shared = source.record.copies.shared(listed)
    if data.cache:
        source.splits = with_decoded(source.splits, data, local_path(root or data.root))
    sizes = {name: size_of(dataset) for name, dataset in source.splits.items()}
    if data.overfit:
        sizes["train"] = sizes["val"]
    source.facts = {"source": data.source, "sizes": sizes, **source.facts}
    return source


def _built_in(
    data: DataConfig,
    listing: Listing,
    seed: int,
    wanted: Preprocessing | InputFormat | None,
    settled: RecordedData,
) -> DataSplits:
    copies = DuplicateFinder(listing, cache_of(data))
    splits = with_held_out(data, listing, seed, None if settled.is_lenient else copies)
    if settled.split and copies.is_readable:
        splits = settled.split.applied(copies, for_new=splits)
    if isinstance(wanted, Preprocessing):
        preprocessing = wanted
    else:
        preprocessing = choose_preprocessing(data, listing, splits["train"].rows, wanted)
        if then := settled.preprocessing:
            preprocessing = replace(preprocessing, crop_mode=then.crop_mode, levels=then.levels)
    for split in listing.splits.values():
        if isinstance(split.inputs, ImageFiles):
            split.inputs.levels = preprocessing.levels
    augmentation = choose_augmentation(data, listing, preprocessing)
    shared = listing.classes, listing.label_kind, preprocessing
    samples = {
        n: BuiltInDataset(*one, *shared, augmentation if n == "train" else None) for n, one in splits.items()
    }
    facts = {
        "fingerprint": listing.fingerprint,
        **listing.facts,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "classes": list(listing.classes),
        "label_kind": listing.label_kind,
        "preprocessing": preprocessing.as_record(),
        "augment": augmentation.settings.model_dump(),
    }
    return DataSplits(
        samples, facts, SplitToRecord(copies, splits, settled.split) if copies.is_readable else None
    )


def _own_splits(data: DataConfig, root: str | None, seed: int) -> dict[str, Any]:
    # Seeded, so that a random_split inside gives every rank the same sets.
    with seeded(derive_seed(seed, "source")):
        function = import_callable("data.source", data.source)
        splits = call_with_args("data.args", function, {**_root_for(function, root), **data.args})
    if not isinstance(splits, Mapping):
        cure = 'Return {"train": dataset}, with "val" and "test" if you have them.'
        raise SettingError("data.source", f"returned a {type(splits).__name__}. {cure}")
    splits = {name: dataset for name, dataset in splits.items() if dataset is not None}
    for name, dataset in splits.items():
        if name not in SPLITS:
            hint = suggestion(str(name)[:5], SPLITS) or "The splits are train, val and test."
            raise SettingError("data.source", f"returned the split {name!r}. {hint}")
        indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not (indexed or isinstance(dataset, IterableDataset)) or isinstance(dataset, DataLoader | str):
            cure = "Return a dataset with __len__ and __getitem__, or an IterableDataset."
            raise SettingError("data.source", f"returned a {type(dataset).__name__} as {name}. {cure}")
        if size_of(dataset) == 0:
            raise SettingError(
                "data.source", f"returned an empty {name} set. Check where it looks for files."
            )
    if "train" not in splits:
        raise SettingError("data.source", 'returned no training set. Return {"train": dataset}.')
    return splits


def _root_for(function: Callable[..., Any], root: str | None) -> dict[str, str]:
    """The data's place as an argument, unless the callable has a default and the config has no other."""
    signature = signature_of(function)
    parameter = signature.parameters.get("root") if signature else None
    wanted = parameter and (root or parameter.default is parameter.empty)
    return {"root": os.fspath(local_path(root or DATA_ROOT))} if wanted else {}


def _own(data: DataConfig, datasets: dict[str, Any], seed: int, settled: RecordedData) -> DataSplits:
    """A source's own validation set comes first."""
    train, fraction = datasets["train"], 0 if "val" in datasets else data.val_fraction
    if fraction and isinstance(train, IterableDataset):
        raise SettingError("data.val_fraction", 'can\'t split a stream. Remove it, and return a "val" set.')
    record = None
    if listing := listing_of({name: datasets[name] for name in SPLITS if name in datasets}):
        copies, splits = DuplicateFinder(listing, cache_of(data)), dict(listing.splits)
        if fraction:
            grouping = None if settled.is_lenient else copies
            splits |= drawn_from(
                splits["train"], grouping, lambda some: drawn_by_chance(some, fraction, seed)
            )
        if settled.split:
            splits = settled.split.applied(copies, for_new=splits)
        chosen = {name: datasets.get(name, train) for name in splits}
        datasets = {
            name: one if len(splits[name].rows) == len(one) else subset(one, splits[name].rows)
            for name, one in chosen.items()
        }
        record = SplitToRecord(copies, splits, settled.split, is_exact=copies.is_in_files)
    elif fraction:
        parts = zip(("train", "val"), by_chance(len(train), fraction, seed), strict=True)
        datasets |= {name: subset(train, rows) for name, rows in parts}
    return DataSplits(kept_apart(datasets), record=record)


def subset(dataset: Any, rows: Indices) -> Any:
    if isinstance(dataset, BuiltInDataset):
        return dataset.subset(rows)
    part = Subset(dataset, rows.tolist())
    # For samplers, which read the labels under these names.
    for name in "targets", "labels":
        labels = getattr(dataset, name, None)
        if isinstance(labels, list | np.ndarray | Tensor) and len(labels) == len(dataset):
            setattr(part, name, [labels[row] for row in rows] if isinstance(labels, list) else labels[rows])
    return part
