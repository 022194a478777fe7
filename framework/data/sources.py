"""From the `data` section to the datasets of each split."""

import os
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.config.data_schema import DATA_ROOT, Data, LabelKind
from framework.config.references import call, resolve, signature_of
from framework.data.built_in import by_chance, with_held_out
from framework.data.built_in import list_source as list_source
from framework.data.decoded_folder import with_decoded
from framework.data.limiting import splits_to_overfit, spread_rows, start_of
from framework.data.listing import Indices, Listing
from framework.data.preparation import choose_augmentation, choose_preprocessing
from framework.data.preprocessing import InputFormat, Preprocessing
from framework.data.samples import Samples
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


def open_source(
    data: Data,
    seed: int,
    root: str | None = None,
    label_kind: LabelKind = "classification",
    wanted: Preprocessing | InputFormat | None = None,
) -> Source:
    """`root` is this system's replacement for `data.root`, and `wanted` what a trained model needs."""
    if ":" in data.source:
        chosen_root = root or (None if data.root == DATA_ROOT else data.root)
        source = Source(_own_splits(data, chosen_root, seed))
        _hold_out(source.splits, data.val_fraction or 0.0, seed)
        source.splits = kept_apart(source.splits)
    else:
        source = _built_in(data, list_source(data, local_path(root or data.root), label_kind), seed, wanted)
    source.splits = {name: source.splits[name] for name in SPLITS if name in source.splits}
    # Last, so that the classes, the held-out sets and the normalisation are those of the whole.
    if most := data.limit:
        source.splits = {n: _limited(one, most, key(seed, "limit", n)) for n, one in source.splits.items()}
        if data.overfit:
            source.splits = splits_to_overfit(source.splits["train"], most, seed)
    if data.cache:
        source.splits = with_decoded(source.splits, data, local_path(root or data.root))
    sizes = {name: size_of(dataset) for name, dataset in source.splits.items()}
    if data.overfit:
        sizes["train"] = sizes["val"]
    source.facts = {"source": data.source, "sizes": sizes, **source.facts}
    return source


def size_of(dataset: Any) -> int | None:
    return len(dataset) if isinstance(dataset, Sized) else None


def _built_in(data: Data, listing: Listing, seed: int, wanted: Preprocessing | InputFormat | None) -> Source:
    splits = with_held_out(data, listing, seed)
    if isinstance(wanted, Preprocessing):
        preprocessing = wanted
    else:
        preprocessing = choose_preprocessing(data, listing, splits["train"].rows, wanted)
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
    return Source(samples, facts)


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


def _hold_out(splits: dict[str, Any], fraction: float, seed: int) -> None:
    """A source's own validation set comes first."""
    if not fraction or "val" in splits:
        return
    train = splits["train"]
    if isinstance(train, IterableDataset):
        raise SettingError("data.val_fraction", 'can\'t split a stream. Remove it, and return a "val" set.')
    train_rows, val_rows = by_chance(len(train), fraction, seed)
    splits.update(train=_subset(train, train_rows), val=_subset(train, val_rows))


def _limited(dataset: Any, most: int, bits: int) -> Any:
    if isinstance(dataset, IterableDataset):
        return start_of(dataset, most)
    if len(dataset) <= most:
        return dataset
    rows = spread_rows(dataset, most, bits)
    return dataset.subset(rows) if isinstance(dataset, Samples) else _subset(dataset, rows)


def _subset(dataset: Any, rows: Indices) -> Any:
    subset = Subset(dataset, rows.tolist())
    # For samplers, which read the labels under these names.
    for name in "targets", "labels":
        labels = getattr(dataset, name, None)
        if isinstance(labels, list | np.ndarray | Tensor) and len(labels) == len(dataset):
            setattr(subset, name, [labels[row] for row in rows] if isinstance(labels, list) else labels[rows])
    return subset
