"""The built-in sources: listing one, and making its splits."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from framework.config.data_schema import TORCHVISION, Data, LabelKind
from framework.config.source_args import ArraysArgs, TableArgs
from framework.data.cifar import load_cifar
from framework.data.cifar_files import CIFAR
from framework.data.copies import Copies
from framework.data.digits import WHITE, load_digits
from framework.data.folder import list_folder
from framework.data.listing import HeldArray, Indices, Listing, Split
from framework.data.splitting import held_out
from framework.host.errors import SettingError
from framework.host.files import default_cache, local_path, why_unwritable
from framework.loader.keys import key, permutation

USUAL_FRACTION = 0.1
_FIXED = ("digits", *CIFAR)


def list_source(data: Data, root: Path, label_kind: LabelKind, is_lenient: bool = False) -> Listing:
    """With only the splits that the data comes with. `is_lenient` is that of `Settled`."""
    if data.source == "folder":
        listing = list_folder(root, label_kind)
    elif data.source == "table":
        from framework.data.tables.source import list_table

        listing = list_table(root, TableArgs.model_validate(data.args), label_kind, is_lenient)
    elif data.source == "arrays":
        from framework.data.arrays import list_arrays

        args = ArraysArgs.model_validate(data.args)
        listing = list_arrays(root, args, label_kind, cache_of(data), data.on_error == "skip", is_lenient)
    elif data.source in _FIXED:
        listing = _list_fixed(data, root)
    else:
        from framework.data.torchvision_sets import list_torchvision

        listing = list_torchvision(data.source.removeprefix(TORCHVISION), root, data.args, data.mirrors != [])
    if listing.label_kind != label_kind:
        problem = f"needs labels for {label_kind}, but those of {data.source} are for {listing.label_kind}"
        key = "data.label_kind" if data.label_kind else "task.name"
        raise SettingError(key, f"{problem}. Change it, or give the labels in a table.")
    return listing


def cache_of(data: Data) -> Path:
    return local_path(data.cache_dir) if data.cache_dir else default_cache()


def _list_fixed(data: Data, root: Path) -> Listing:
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


def with_held_out(data: Data, listing: Listing, seed: int, copies: Copies | None) -> dict[str, Split]:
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
    train: Split, copies: Copies | None, draw: Callable[[Split], Sequence[Indices]]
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
    val_rows, train_rows = map(np.sort, np.split(permutation(key(seed, "split"), count), [held]))
    return train_rows, val_rows
