"""From the `data` section to the datasets of each split."""

import os
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.config.data_schema import DATA_ROOT, Data, LabelKind
from framework.config.references import call, resolve, signature_of
from framework.data.built_in import by_chance, cache_of, drawn_by_chance, drawn_from, with_held_out
from framework.data.built_in import list_source as list_source
from framework.data.copies import Copies, Shared
from framework.data.decoded_folder import with_decoded
from framework.data.held import size_of as size_of
from framework.data.held_inputs import listing_of
from framework.data.image_files import ImageFiles
from framework.data.limiting import splits_to_overfit, spread_rows, start_of
from framework.data.listing import Indices, Listing, Split
from framework.data.preparation import choose_augmentation, choose_preprocessing
from framework.data.preprocessing import InputFormat, Preprocessing
from framework.data.recorded_split import RecordedSplit
from framework.data.samples import Samples
from framework.data.settled import NEW, Settled
from framework.data.streams import kept_apart
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path
from framework.loader.keys import key, seeded

SPLITS = ("train", "val", "test")


@dataclass
class Source:
    splits: dict[str, Any]
    # What summary.json records about the data.
    facts: dict[str, Any] = field(default_factory=dict)
    # If its inputs can be read: what the run is to record, and for each split the copies that it shares.
    record: "SplitToRecord | None" = None
    shared: dict[str, Shared] = field(default_factory=dict)


class SplitToRecord(NamedTuple):
    copies: Copies
    splits: dict[str, Split]
    before: RecordedSplit | None
    # Not so the arrays that a user's code computes, which another machine may round otherwise.
    is_exact: bool = True

    @property
    def has_changed(self) -> bool:
        return self.before is not None and self.copies.digest() != self.before.digest


def open_source(
    data: Data,
    seed: int,
    root: str | None = None,
    label_kind: LabelKind = "classification",
    wanted: Preprocessing | InputFormat | None = None,
    settled: Settled = NEW,
) -> Source:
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
                    dataset, rows := spread_rows(dataset, most, key(seed, "limit", name))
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
    data: Data, listing: Listing, seed: int, wanted: Preprocessing | InputFormat | None, settled: Settled
) -> Source:
    copies = Copies(listing, cache_of(data))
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
    samples = {n: Samples(*one, *shared, augmentation if n == "train" else None) for n, one in splits.items()}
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
    return Source(
        samples, facts, SplitToRecord(copies, splits, settled.split) if copies.is_readable else None
    )


def _own_splits(data: Data, root: str | None, seed: int) -> dict[str, Any]:
    # Seeded, so that a random_split inside gives every rank the same sets.
    with seeded(key(seed, "source")):
        function = resolve("data.source", data.source)
        splits = call("data.args", function, {**_root_for(function, root), **data.args})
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


def _own(data: Data, datasets: dict[str, Any], seed: int, settled: Settled) -> Source:
    """A source's own validation set comes first."""
    train, fraction = datasets["train"], 0 if "val" in datasets else data.val_fraction
    if fraction and isinstance(train, IterableDataset):
        raise SettingError("data.val_fraction", 'can\'t split a stream. Remove it, and return a "val" set.')
    record = None
    if listing := listing_of({name: datasets[name] for name in SPLITS if name in datasets}):
        copies, splits = Copies(listing, cache_of(data)), dict(listing.splits)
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
    return Source(kept_apart(datasets), record=record)


def subset(dataset: Any, rows: Indices) -> Any:
    if isinstance(dataset, Samples):
        return dataset.subset(rows)
    part = Subset(dataset, rows.tolist())
    # For samplers, which read the labels under these names.
    for name in "targets", "labels":
        labels = getattr(dataset, name, None)
        if isinstance(labels, list | np.ndarray | Tensor) and len(labels) == len(dataset):
            setattr(part, name, [labels[row] for row in rows] if isinstance(labels, list) else labels[rows])
    return part
