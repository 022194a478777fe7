"""Opens the source that `data.source` names, and gives a dataset for each split.

A built-in source returns a `Listing`, and a user's `Source` returns datasets. Both then take the same steps:
hold out val and test, keep a resumed run's recorded split, and apply `data.limit`.
"""

import os
import pkgutil
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.config.imports import call_with_args, import_callable, signature_of
from framework.config.schema import DATA_ROOT, SOURCES, DataConfig, LabelKind, names_a_callable
from framework.data.cache import with_decoded_cache
from framework.data.dataset import BuiltInDataset, labels_of
from framework.data.duplicates import DuplicateFinder, LeakedSamples, listing_of
from framework.data.groups import in_fold
from framework.data.listing import SPLITS, Indices, Labels, Listing, SourceRequest, Split, cache_of, size_of
from framework.data.pooling import with_val_in_train
from framework.data.preprocessing import InputFormat, Preprocessing, choose_preprocessing, prepared
from framework.data.shards.store import DecodedShards, ShardSamples
from framework.data.splits import NEW_RUN, RecordedData, RecordedSplit, random_split, with_held_out
from framework.data.streams import balanced_rows, protect_stream_splits, splits_to_overfit, stream_view
from framework.data.transforms import choose_augmentation
from framework.host.errors import SettingError, suggestion
from framework.host.files import is_address, local_path
from framework.loader.rng import derive_seed, seeded

NAMES_OF_VAL = "val", "validation", "valid"


class MapDataset(Protocol):
    """A map-style dataset. It need not inherit from torch's `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Source(Protocol):
    """A callable that `data.source` names as `module:callable` or `file.py:callable`.

    It is called once on each rank, with `data.args` as keyword arguments and the global generators seeded.
    If it has a parameter `root`, that gets `data.root`. It returns `{"train": dataset}`, with "val" (or
    "validation") and "test" if it has them.
    """

    def __call__(
        self, *args: Any, **kwargs: Any
    ) -> Mapping[str, MapDataset | IterableDataset[Any] | None]: ...


class SplitToRecord(NamedTuple):
    """Which samples went to which split, for the run to save as a `RecordedSplit`."""

    finder: DuplicateFinder
    splits: dict[str, Split]
    before: RecordedSplit | None
    # False for arrays that a user's code computes, which another machine may round differently.
    is_exact: bool = True
    # True if the data was taken to be that of `before`, and most of it has yet to be compared.
    is_unchecked: bool = False

    def has_changed(self) -> bool:
        """It reads all of the data whose hashes are not cached."""
        return self.before is not None and self.finder.digest() != self.before.digest


@dataclass
class DataSplits:
    """An opened source: a dataset for each split, and what a run records about them."""

    splits: dict[str, Any]
    # For summary.json.
    facts: dict[str, Any] = field(default_factory=dict)
    # None if the inputs can't be hashed.
    record: SplitToRecord | None = None
    # For val and test: the samples that are duplicates of those in an earlier split.
    leaked: dict[str, LeakedSamples] = field(default_factory=dict)


def open_source(
    data: DataConfig,
    seed: int,
    root: str | None = None,
    label_kind: LabelKind = "classification",
    wanted: Preprocessing | InputFormat | None = None,
    recorded: RecordedData = NEW_RUN,
) -> DataSplits:
    """Open `data.source`. `root` replaces `data.root`, and `wanted` is the input a trained model needs."""
    folder = root or data.root
    if data.group is not None and data.source not in ("folder", "table"):
        hint = "Use a folder or a table, or give the val and test sets with the data."
        raise SettingError("data.group", f"has no use: {data.source} has no paths or columns to read. {hint}")
    if names_a_callable(data.source):
        source = _from_datasets(data, _call_source(data, root, seed), seed, recorded)
    else:
        trained = wanted if isinstance(wanted, Preprocessing) else None
        listing = list_source(data, folder, label_kind, recorded.is_lenient, trained)
        if "train" not in listing.splits:
            raise SettingError(
                "data.root", f"has only {' and '.join(listing.splits)}, and nothing to train on."
            )
        if data.is_callable:
            source = _from_decoded_shards(data, listing, seed, recorded)
        else:
            source = _from_listing(data, listing, seed, wanted, recorded)
    source.splits = {name: source.splits[name] for name in SPLITS if name in source.splits}

    # The limit comes last, so that the classes, held-out sets and normalisation are those of all the data.
    kept = _limit(source.splits, data.limit, seed) if data.limit else {}
    if data.limit and data.overfit:
        source.splits = splits_to_overfit(source.splits["train"], data.limit, seed)
    elif source.record:
        used = dict(source.record.splits)
        used |= {name: used[name]._replace(rows=used[name].rows[rows]) for name, rows in kept.items()}
        source.leaked = source.record.finder.leaked(used)
    if data.cache:
        source.splits = with_decoded_cache(source.splits, data, local_path(folder))

    sizes = {name: size_of(dataset) for name, dataset in source.splits.items()}
    if data.overfit:
        sizes["train"] = sizes["val"]
    source.facts = {"source": data.source, "sizes": sizes, **source.facts}
    return source


def list_source(
    data: DataConfig,
    root: str | Path,
    label_kind: LabelKind,
    is_lenient: bool = False,
    trained: Preprocessing | None = None,
) -> Listing:
    """Call a built-in source. The listing has the splits that the data comes with; with folds, not val."""
    function = SOURCES[data.source].function if data.source in SOURCES else "torchvision:list_torchvision"
    source = pkgutil.resolve_name(f"framework.data.sources.{function}")
    features = (trained.columns, trained.categorical) if trained else ((), ())
    if is_address(str(root)) and data.source != "shards":
        hint = "Copy the data here, or write it as shards with `crosstrain pack`."
        raise SettingError("data.root", f"is {root}, but only shards can be read from an address. {hint}")
    path = local_path(root) if isinstance(root, str) else root
    listing: Listing = source(SourceRequest(data, path, label_kind, is_lenient, *features, str(root)))
    if listing.label_kind != label_kind:
        problem = f"needs labels for {label_kind}, but those of {data.source} are for {listing.label_kind}"
        key = "data.label_kind" if data.label_kind else "task.name"
        raise SettingError(key, f"{problem}. Change it, or give the labels in a table.")
    return with_val_in_train(listing) if data.folds and "val" in listing.splits else listing


def _call_source(data: DataConfig, root: str | None, seed: int) -> dict[str, Any]:
    """Call a user's `Source`, and check what it returns."""
    root = root or (None if data.root == DATA_ROOT else data.root)
    # Seeded, so that a random_split inside gives every rank the same sets.
    with seeded(derive_seed(seed, "source")):
        source: Source = import_callable("data.source", data.source)
        splits = call_with_args("data.args", source, {**_root_argument(source, root), **data.args})
    if not isinstance(splits, Mapping):
        hint = 'Return {"train": dataset}, with "val" and "test" if you have them.'
        raise SettingError("data.source", f"returned a {type(splits).__name__}. {hint}")
    splits = with_usual_names(splits)
    for name, dataset in splits.items():
        if name not in SPLITS:
            hint = suggestion(str(name)[:5], SPLITS) or "The splits are train, val and test."
            raise SettingError("data.source", f"returned the split {name!r}. {hint}")
        is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not (is_map_style or isinstance(dataset, IterableDataset)) or isinstance(
            dataset, DataLoader | str
        ):
            hint = "Return a dataset with __len__ and __getitem__, or an IterableDataset."
            raise SettingError("data.source", f"returned a {type(dataset).__name__} as {name}. {hint}")
        if size_of(dataset) == 0:
            hint = "Check where it looks for files."
            raise SettingError("data.source", f"returned an empty {name} set. {hint}")
    if "train" not in splits:
        raise SettingError("data.source", 'returned no training set. Return {"train": dataset}.')
    return splits


def with_usual_names(splits: Mapping[str, Any]) -> dict[str, Any]:
    """The datasets that are not None, with "val" for any name of the validation set."""
    given = {name: dataset for name, dataset in splits.items() if dataset is not None}
    if len(names := [name for name in NAMES_OF_VAL if name in given]) > 1:
        raise SettingError("data.source", f"returned both {names[0]} and {names[1]}. Keep one of them.")
    return {"val" if name in names else name: dataset for name, dataset in given.items()}


def _root_argument(source: Source, root: str | None) -> dict[str, str]:
    """Pass `root` if the source takes it, unless it has a default and the config names no other folder."""
    signature = signature_of(source)
    parameter = signature.parameters.get("root") if signature else None
    is_needed = parameter and (root or parameter.default is parameter.empty)
    root = root or DATA_ROOT
    return {"root": root if is_address(root) else os.fspath(local_path(root))} if is_needed else {}


def _assign_splits(
    data: DataConfig, listing: Listing, seed: int, recorded: RecordedData, labels: Labels | None = None
) -> SplitToRecord:
    """Hold out val and test. Samples that the run has recorded stay in the split that they were in."""
    finder = DuplicateFinder(listing, cache_of(data))
    splits = with_held_out(data, listing, seed, None if recorded.is_lenient else finder, labels)
    if not (recorded.split and finder.is_readable):
        return SplitToRecord(finder, splits, recorded.split)
    is_large = recorded.must_be_unchanged and finder.is_in_files and finder.is_slow_to_read
    is_unchecked = is_large and recorded.split.seems_unchanged(finder)
    splits = recorded.split.apply(finder, for_new=splits, is_unchanged=is_unchecked)
    return SplitToRecord(finder, splits, recorded.split, is_unchecked=is_unchecked)


def _from_listing(
    data: DataConfig,
    listing: Listing,
    seed: int,
    wanted: Preprocessing | InputFormat | None,
    recorded: RecordedData,
) -> DataSplits:
    """Split a built-in source, and give it its preprocessing and augmentation."""
    record = _assign_splits(data, listing, seed, recorded)
    if isinstance(wanted, Preprocessing):
        preprocessing = wanted
    else:
        rows = record.splits["train"].rows
        preprocessing = choose_preprocessing(data, listing, rows, wanted, recorded.preprocessing)
    augmentation = choose_augmentation(data, listing, preprocessing)
    datasets = {
        name: BuiltInDataset(
            prepared(split.inputs, preprocessing),
            split.labels,
            split.rows,
            listing.classes,
            listing.label_kind,
            preprocessing,
            groups=listing.groups_of(split),
        )
        for name, split in record.splits.items()
    }
    datasets["train"] = replace(datasets["train"], augmentation=augmentation)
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
    if listing.groups:
        counts = {name: len(np.unique(listing.group_hashes(one))) for name, one in record.splits.items()}
        facts["groups"] = {"sizes": counts, "fingerprint": listing.groups_digest()}
    return DataSplits(datasets, facts, record if record.finder.is_readable else None)


def _from_decoded_shards(data: DataConfig, listing: Listing, seed: int, recorded: RecordedData) -> DataSplits:
    """Split shards like any built-in source, and leave the rest to the user's callable."""
    record = _assign_splits(data, listing, seed, recorded)
    decode, datasets = import_callable("data.decode", data.decode or ""), {}
    for name, (store, _, rows) in record.splits.items():
        assert isinstance(store, ShardSamples)
        takes_split = (signature := signature_of(decode)) and "split" in signature.parameters
        datasets[name] = DecodedShards(store, rows, partial(decode, split=name) if takes_split else decode)
    return DataSplits(datasets, {"fingerprint": listing.fingerprint, **listing.facts}, record)


def _from_datasets(
    data: DataConfig, datasets: dict[str, Any], seed: int, recorded: RecordedData
) -> DataSplits:
    """Split a user's datasets: like a built-in source if their inputs can be found, else by index alone."""
    train, fraction = datasets["train"], 0 if "val" in datasets else data.val_fraction
    if (fraction or data.folds) and isinstance(train, IterableDataset):
        key = "data.folds" if data.folds else "data.val_fraction"
        raise SettingError(key, 'can\'t split a stream. Remove it, and return a "val" set.')
    if data.folds and "val" in datasets:
        hint = 'Return its samples as part of "train", or as "test".'
        raise SettingError("data.folds", f"makes the validation set, but the source returns one too. {hint}")
    record, labels = None, _listed_labels(train) if data.folds else None
    if listing := listing_of({name: datasets[name] for name in SPLITS if name in datasets}):
        record = _assign_splits(data, listing, seed, recorded, labels)
        record = record._replace(is_exact=record.finder.is_in_files)
        given, datasets = datasets, {}
        for name, split in record.splits.items():
            whole = given.get(name, train)
            datasets[name] = whole if len(split.rows) == len(whole) else subset(whole, split.rows)
    elif labels is not None:
        rows = np.arange(len(train))
        in_val = in_fold(data, seed, rows, labels)
        datasets |= {"train": subset(train, rows[~in_val]), "val": subset(train, rows[in_val])}
    elif fraction:
        train_rows, val_rows = random_split(len(train), fraction, seed)
        datasets |= {"train": subset(train, train_rows), "val": subset(train, val_rows)}
    return DataSplits(protect_stream_splits(datasets), record=record)


def _listed_labels(dataset: Any) -> Labels:
    """The labels that a user's dataset lists, to stratify its folds. Without any, all are one class."""
    with suppress(SettingError, ValueError):
        if (labels := np.array(labels_of(dataset))).dtype != object:
            return labels
    return np.zeros(len(dataset), np.int64)


def _limit(datasets: dict[str, Any], limit: int, seed: int) -> dict[str, Indices]:
    """Cut each dataset down to `limit` samples, in place. Return the indices kept of those that were cut."""
    kept = {}
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset):
            # Its first samples: to choose among them, one would have to read them all.
            datasets[name] = stream_view(dataset, limit=limit)
        elif len(dataset) > limit:
            kept[name] = balanced_rows(dataset, limit, derive_seed(seed, "limit", name))
            datasets[name] = subset(dataset, kept[name])
    return kept


def subset(dataset: Any, rows: Indices) -> Any:
    """Like torch's `Subset`, but it keeps `targets`, `labels` and `lengths`, which samplers read."""
    if isinstance(dataset, BuiltInDataset | DecodedShards):
        return replace(dataset, rows=dataset.rows[rows])
    result = Subset(dataset, rows.tolist())
    for name in "targets", "labels", "lengths":
        labels = getattr(dataset, name, None)
        if isinstance(labels, list | np.ndarray | Tensor) and len(labels) == len(dataset):
            setattr(result, name, [labels[row] for row in rows] if isinstance(labels, list) else labels[rows])
    return result
