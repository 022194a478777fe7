"""The `shards` source: finds each split's shards, and lists their samples from the indexes."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from framework.config.schema import ShardsArgs
from framework.data.listing import (
    SPLIT_WORDS,
    SPLITS,
    ClassNames,
    Labels,
    Listing,
    SourceRequest,
    Split,
    cache_of,
    join_names,
    words,
)
from framework.data.shards.formats import image_columns
from framework.data.shards.index import (
    CLASSES_FILE,
    ShardIndex,
    cached_indexes,
    index_shard,
    is_parquet,
    packed_indexes,
)
from framework.data.shards.order import choose_blocks
from framework.data.shards.storage import Shard, Storage, open_storage
from framework.data.shards.store import MAX_ROW_GROUP_BYTES, ShardSamples
from framework.host.errors import InputError, SettingError

log = logging.getLogger("crosstrain")

# As in train-0007.tar, and Hugging Face's train-00007-of-00040-HASH.parquet.
_NUMBERED = re.compile(r"(.*?)(\d{1,6})(?:-of-(\d{1,6})[^/]*)?\.\w+", re.ASCII)
# Hugging Face takes eval for test.
_SPLIT_WORDS = SPLIT_WORDS | {"eval": "test", "evaluation": "test"}
_DECODE_HINT = "read the samples yourself with data.decode"


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", ".parquet"))


def list_shards(request: SourceRequest) -> Listing:
    data, args = request.data, ShardsArgs.model_validate(request.data.args)
    if request.label_kind != "classification" and not data.decode:
        problem = f"is shards, which gives each image one class, but {request.label_kind} needs other labels"
        raise SettingError("data.source", f"{problem}. For those, {_DECODE_HINT}.")
    if data.folds:
        problem = "would put every fold's val set in every shard"
        raise SettingError("data.folds", f"{problem}. Remove it, or use a folder or a table.")
    storage = open_storage(request.root_as_given, cache_of(data), data.cache_limit)
    files = {file.name: file for file in storage.files()}
    # Also with other members than those that were indexed, it tells which shards there should be.
    indexes = packed_indexes(storage, files)
    indexes = {} if args.inputs or args.target else indexes
    by_split = _by_split(storage.root, files)
    new = [shard for shards in by_split.values() for shard in shards if shard.name not in indexes]
    indexes |= cached_indexes(storage, new, args, bool(data.decode), cache_of(data))
    by_split = _usable(storage.root, by_split, indexes, needs_labels=not data.decode)
    classes, labels = _labels(storage, files, by_split, indexes, is_lenient=bool(data.decode))

    digest, splits = hashlib.sha256(ascii(classes).encode()), {}
    stores = {
        name: ShardSamples(storage, shards, [indexes.pop(shard.name) for shard in shards], args.inputs)
        for name, shards in by_split.items()
    }
    name, first = next(iter(stores.items()))
    is_in_memory = is_parquet(first.shards[0].name) and (data.decode or not first.samples["size"].all())
    most = MAX_ROW_GROUP_BYTES // 2 // int(first.parts["size"].max()) if is_in_memory else len(first)
    # A set that is only scored may be sorted by class.
    to_mix = labels[name] if name == "train" else np.zeros_like(labels[name])
    blocks = choose_blocks(args, first.parts["samples"], to_mix, most)
    for name, store in stores.items():
        store.blocks, splits[name] = blocks, Split(store, labels[name], np.arange(len(store)))
        digest.update(name.encode() + store.parts["hash"].tobytes())
        digest.update(labels[name].astype("<i8", copy=False).data)
    facts = {"block_shards": blocks.size, "interleave": blocks.interleave}
    return Listing(splits, request.label_kind, classes, digest.hexdigest(), facts=facts)


def holds_images(path: Path) -> bool:
    """Whether a file is a shard, and not a table."""
    if is_parquet(path.name):
        from pyarrow import parquet

        with suppress(OSError, ValueError), path.open("rb") as file:
            return bool(image_columns(parquet.read_schema(file)))
    return path.suffix.lower() == ".tar"


def open_shard(path: Path, inputs: str | None, cache: Path) -> ShardSamples:
    """One file, to predict."""
    storage, status = open_storage(str(path.parent), cache), path.stat()
    shard = Shard(path.name, status.st_size, str(status.st_mtime_ns))
    # Its labels are not needed, so a member or column that no shard has is named.
    index = index_shard(storage, shard, ShardsArgs(inputs=inputs, target="/"))
    return ShardSamples(storage, [shard], [index], inputs)


def _by_split(root: str, files: Mapping[str, Shard]) -> dict[str, list[Shard]]:
    """By the words in their paths. Where no shard is named train, those that name no split are."""
    if packed := [
        name for name in files if name.lower().endswith((".tar.gz", ".tgz", ".tar.xz", ".tar.zst"))
    ]:
        problem = "is compressed, so no sample can be read without all before it"
        raise InputError(f"{root}/{packed[0]}: {problem}. Decompress it to a .tar file, or move it away.")
    found: dict[str | None, list[Shard]] = {}
    for name in filter(is_shard, files):
        found.setdefault(_split_of(root, name), []).append(files[name])
    if not found:
        hint = "Name the folder that has them. `crosstrain pack` makes them from a folder of images."
        raise SettingError("data.root", f"is {root}, which holds no .tar or .parquet file. {hint}")
    if "train" not in found:
        found["train"] = found.pop(None, [])
    elif others := found.get(None):
        names = join_names(shard.name for shard in others)
        log.warning("Left out shards that are not named train, val or test: %s.", names)
    for name in SPLITS:
        _check_numbers(root, found.get(name, []))
    return {name: found[name] for name in SPLITS if found.get(name)}


def _split_of(root: str, path: str) -> str | None:
    """The last split that a shard's path names."""

    def splits_in(text: str) -> list[str]:
        return [_SPLIT_WORDS[word] for word in words(re.sub(r"\d+", " ", text)) if word in _SPLIT_WORDS]

    folder, _, name = path.rpartition("/")
    of_folder, of_name = splits_in(folder), splits_in(name)
    # As when a val set has been packed by itself.
    if of_name[-1:] == ["train"] and of_folder and "train" not in of_folder:
        problem = f"is named train, but lies in a folder for {of_folder[-1]}"
        hint = "Rename one of them, or pack all splits at once, from the folder that holds them."
        raise InputError(f"{root}/{path}: {problem}. {hint}")
    return next(reversed(of_folder + of_name), None)


def _check_numbers(root: str, shards: list[Shard]) -> None:
    """A gap is only warned of, as people fetch a few shards of a large set to try it."""
    series: dict[tuple[str, int], set[int]] = {}
    for found in filter(None, (_NUMBERED.fullmatch(shard.name) for shard in shards)):
        series.setdefault((found[1], int(found[3] or 0)), set()).add(int(found[2]))
    whole = [f"{start}*" for start, total in series if total]
    if repeated := [name for name, count in Counter(whole).items() if count > 1]:
        problem = "has shards of several totals, as when a new set is copied over an old one"
        raise InputError(f"{root}/{repeated[0]}: {problem}. Remove the old ones.")
    if len(whole) > 1:
        message = "%s holds several sets, which are read as one: %s. For one of them, name its folder."
        log.warning(message, root, join_names(whole))
    for (start, total), numbers in series.items():
        first = int(total in numbers) if total else min(numbers)
        expected = range(first, first + total if total else max(numbers))
        if missing := [number for number in expected if number not in numbers]:
            log.warning(
                "%s/%s*: no shard has the number %s. Is the copy whole?", root, start, join_names(missing)
            )


def _usable(
    root: str, by_split: dict[str, list[Shard]], indexes: Mapping[str, ShardIndex], needs_labels: bool
) -> dict[str, list[Shard]]:
    """Without empty shards, and without a val or test set that has no labels."""
    kept = {}
    for split, shards in by_split.items():
        shards = [shard for shard in shards if len(indexes[shard.name].samples)]
        has_labels = any(indexes[shard.name].labels[-1] for shard in shards)
        if shards and (has_labels or not needs_labels or split == "train"):
            kept[split] = shards
        else:
            log.warning("Left out the %s shards in %s: they have no samples with labels.", split, root)
    if not kept:
        raise SettingError("data.root", f"is {root}, whose shards have no samples with labels.")
    return kept


def _labels(
    storage: Storage,
    files: Mapping[str, Shard],
    by_split: dict[str, list[Shard]],
    indexes: Mapping[str, ShardIndex],
    is_lenient: bool,
) -> tuple[Sequence[str], dict[str, Labels]]:
    """The class names, and each split's labels. With `is_lenient`, they only show if data is sorted."""
    first, counts = [indexes[shard.name] for shard in next(iter(by_split.values()))], Counter[str]()
    for index in first:
        counts.update(dict(zip(index.labels.tolist(), np.bincount(index.codes).tolist(), strict=True)))
    del counts[""]
    given = first[0].classes.tolist()
    if not (given or is_lenient):
        given = _listed_classes(storage, files, [shard for shards in by_split.values() for shard in shards])
    is_numbered = bool(given) and all(map(str.isdecimal, counts))
    found = None if is_numbered or is_lenient else ClassNames(counts)
    if found and len(found.names) > 1:
        found.check_for_classification(f"The label in {storage.root}")
    texts_in_order = sorted(counts) if is_lenient else map(str, range(len(given)))
    numbers = {text: number for number, text in enumerate(texts_in_order)}

    def labels_in(shard: Shard) -> Labels:
        index, texts = indexes[shard.name], indexes[shard.name].labels.tolist()

        def place(code: int) -> str:
            return f"{storage.root}/{shard.name}, sample {(index.codes == code).argmax()}"

        if is_lenient:
            return np.array([numbers.get(text, 0) for text in texts], np.int64)[index.codes]
        if not texts[0]:
            hint = (
                "It is a .cls file next to the image, or a column `label`; name another in data.args.target"
            )
            raise InputError(f"{place(0)}: has no label. {hint}, or {_DECODE_HINT}.")
        if found:
            return found.numbers(texts, place)[index.codes]
        if len(index.classes) and index.classes.tolist() != given:
            raise InputError(f"{storage.root}/{shard.name}: has other classes than the first shard. Move it.")
        for code in (code for code, text in enumerate(texts) if text not in numbers):
            problem = f'has the label "{texts[code]}", but the named classes are 0 to {len(given) - 1}'
            raise InputError(f"{place(code)}: {problem}. Correct it, or add the class's name.")
        return np.array([numbers[text] for text in texts], np.int64)[index.codes]

    labels = {name: np.concatenate(list(map(labels_in, shards))) for name, shards in by_split.items()}
    return found.names if found else given or [""], labels


def _listed_classes(storage: Storage, files: Mapping[str, Shard], shards: list[Shard]) -> list[str]:
    """The lines of the classes.txt beside or above the shards. Several must agree."""
    folders = {folder for shard in shards for folder in PurePosixPath(shard.name).parents}
    paths = sorted(files.keys() & {str(folder / CLASSES_FILE) for folder in folders})
    classes: list[str] = []
    for path in paths:
        with storage.open(files[path]) as file:
            lines = file.read().decode("utf-8-sig", "replace").rstrip("\r\n").replace("\r", "").split("\n")
        if classes and lines != classes:
            problem = f"differs from {paths[0]}, so a label would mean two classes"
            raise InputError(f"{storage.root}/{path}: {problem}. Pack all the images at once.")
        classes = lines
    return classes
