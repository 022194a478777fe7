"""`check --data`: reads every sample, and reports classes, unreadable files and duplicates."""

import filecmp
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from rich.cells import cell_len
from torch.utils.data import IterableDataset
from xxhash import xxh3_64, xxh3_64_intdigest

from framework.config.load import locate_setting_errors
from framework.config.schema import Config
from framework.data.batching import name_in_source
from framework.data.dataset import BuiltInDataset, check_numbering, class_names
from framework.data.fingerprint import as_array, is_numeric
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, ImageStore, Labels, UnreadableSampleError
from framework.data.source import DataSplits, data_fingerprint
from framework.host.resources import usable_cpus
from framework.host.terminal import ProgressLine
from framework.loader.collate import LABEL_NAMES
from framework.loader.rng import Generators, derive_seed, isolated
from framework.runs.build import source_of
from framework.tools.windows_check import counted, listed

# In place of the digest of a sample that can't be read or compared.
UNKNOWN = 0
MOST_FAULTS_KEPT = 20
MOST_THREADS = 8
# Images that are read more quickly than this spend their time in Python, where threads only queue.
SECONDS_WORTH_A_THREAD = 0.001
IMAGES_AT_ONCE = 128
VALUES_AT_ONCE = 2**20
# A sample's digest, or why it can't be read.
Outcome = int | str

MOST_ROWS = 40
Row = Sequence[str]

MOST_PAIRS_KEPT = 10

MOST_NAMES = 5


@dataclass
class Survey:
    dataset: Any
    digests: NDArray[np.uint64]
    # None where a user's samples have no class numbers.
    labels: Labels | None = None
    unreadable: int = 0
    faults: list[str] = field(default_factory=list)

    def name(self, index: int) -> str:
        return _name(self.dataset, index)

    def file(self, index: int) -> Path | None:
        if isinstance(self.dataset, BuiltInDataset) and isinstance(self.dataset.inputs, ImageFiles):
            return self.dataset.inputs.path(int(self.dataset.rows[index]))
        return None


def survey(dataset: Any, split: str, on_sample: Callable[[], None]) -> Survey:
    found = Survey(dataset, np.full(len(dataset), UNKNOWN, np.uint64))
    if isinstance(dataset, BuiltInDataset):
        found.labels, store = dataset.labels[dataset.rows], dataset.inputs
        outcomes = _images(store, dataset) if isinstance(store, ImageStore) else _rows(store, dataset)
    else:
        outcomes = _own_samples(found, split)
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            found.unreadable += 1
            found.faults += [outcome] if len(found.faults) < MOST_FAULTS_KEPT else []
        else:
            found.digests[index] = outcome
        on_sample()
    return found


def _name(dataset: Any, index: int) -> str:
    return (
        dataset.name(index)
        if isinstance(dataset, BuiltInDataset)
        else f"sample {name_in_source(dataset, index)}"
    )


def _images(store: ImageStore, samples: BuiltInDataset) -> Iterator[Outcome]:
    # Another store may share one open file among its images.
    threads = min(usable_cpus(), MOST_THREADS) if isinstance(store, ImageFiles) else 1
    read = partial(_of_image, store)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), IMAGES_AT_ONCE):
            first, *rest = samples.rows[start : start + IMAGES_AT_ONCE].tolist()
            started = time.perf_counter()
            outcome = read(first)
            is_slow = time.perf_counter() - started > SECONDS_WORTH_A_THREAD
            yield outcome
            yield from pool.map(read, rest) if is_slow and threads > 1 else map(read, rest)


def _of_image(store: ImageStore, row: int) -> Outcome:
    try:
        image = store.image(row)
    except UnreadableSampleError as error:
        return str(error)
    # A grey image may have been saved again in colour.
    pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return xxh3_64_intdigest(pixels, image.width)


def _rows(store: ArrayStore, samples: BuiltInDataset) -> Iterator[Outcome]:
    step = max(1, VALUES_AT_ONCE // max(1, math.prod(store.shape[1:])))
    for first in range(0, len(samples), step):
        yield from _of_rows(store, samples.rows[first : first + step])


def _of_rows(store: ArrayStore, rows: NDArray[np.int64]) -> Iterator[Outcome]:
    values, faults = store.with_faults(rows)
    # Each split's file may have its own type of number. Adding zero turns -0 into 0.
    values = values if store.holds_images else values.astype(np.float64) + 0.0
    for place, row in enumerate(values.reshape(len(rows), -1)):
        yield faults.get(place) or xxh3_64_intdigest(row.tobytes())


def _own_samples(found: Survey, split: str) -> Iterator[Outcome]:
    """It also fills in `found.labels`."""
    dataset, labels = found.dataset, np.full(len(found.digests), -1, np.int64)
    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        for index in range(len(labels)):
            # With one seed for all, a dataset that makes up its samples would seem to repeat itself.
            generators.seed(derive_seed("audit", split, index))
            try:
                sample = dataset[index]
            except MemoryError:
                raise
            except Exception as error:
                yield f"{split} {_name(dataset, index)}: {type(error).__name__}: {error}"
                continue
            inputs, labels[index] = _inputs_and_class(sample)
            digest = xxh3_64()
            yield digest.intdigest() if _add(digest, inputs) else UNKNOWN
    found.labels = labels if (labels >= 0).any() else None


def _inputs_and_class(sample: Any) -> tuple[Any, int]:
    """The class is -1 unless the label is one whole number."""
    inputs, label = sample, None
    if isinstance(sample, tuple | list) and len(sample) > 1 and not all(type(one) is int for one in sample):
        inputs, label = sample[:2]
    elif isinstance(sample, Mapping) and (names := [name for name in sample if name in LABEL_NAMES]):
        inputs, label = {name: sample[name] for name in sample if name != names[0]}, sample[names[0]]
    if isinstance(label, torch.Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
        label = label.item()
    return inputs, label if isinstance(label, int) and 0 <= label < 2**63 else -1


def _add(digest: xxh3_64, value: Any) -> bool:
    """Whether all of `value` is of kinds that can be compared."""
    if isinstance(value, Mapping):
        return all(_add(digest, entry) for entry in value.items())
    if isinstance(value, str | bytes | Number | PurePath | None):
        digest.update(f"{value!r},".encode(errors="backslashreplace"))
    elif is_numeric(value) or isinstance(value, Image):
        array = as_array(value.convert("RGB") if isinstance(value, Image) and value.palette else value)
        digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
    else:
        return (
            isinstance(value, tuple | list)
            and _add(digest, len(value))
            and all(_add(digest, one) for one in value)
        )
    return True


def counts_by_class(labels: Mapping[str, Labels], classes: Sequence[str]) -> tuple[list[str], NDArray[Any]]:
    """The names, and the counts as classes x splits. A user's source may leave classes unnamed."""
    if any(one.ndim > 1 for one in labels.values()):
        return list(classes), np.stack([(one > 0.5).sum(axis=0) for one in labels.values()], axis=1)
    known = {split: one[one >= 0] for split, one in labels.items()}
    numbers = np.unique(np.concatenate([np.arange(len(classes)), *known.values()]))
    counts = [np.bincount(np.searchsorted(numbers, one), minlength=len(numbers)) for one in known.values()]
    return [classes[n] if n < len(classes) else str(n) for n in numbers.tolist()], np.stack(counts, axis=1)


def class_rows(names: Sequence[str], counts: NDArray[Any]) -> list[Row]:
    """Of many classes, the largest and the smallest."""

    def rows(chosen: Sequence[int]) -> list[Row]:
        return [[names[row], *(f"{count:,}" for count in counts[row].tolist())] for row in chosen]

    if len(names) <= MOST_ROWS:
        return rows(range(len(names)))
    by_size, each_end = np.argsort(-counts.sum(axis=1), kind="stable").tolist(), MOST_ROWS // 4
    between = by_size[each_end:-each_end]
    others = [f"({len(between):,} others)", *(f"{count:,}" for count in counts[between].sum(axis=0).tolist())]
    return [*rows(by_size[:each_end]), others, *rows(by_size[-each_end:])]


def target_rows(labels: Mapping[str, Labels], names: Sequence[str]) -> list[Row]:
    columns = [one.reshape(len(one), -1) for one in labels.values()]
    figures: dict[str, Any] = {"least": np.min, "mean": np.mean, "most": np.max}
    shown = MOST_ROWS // len(figures)
    rows: list[Row] = [
        [f"{name}, {figure}", *(f"{of(one[:, column].astype(np.float64)):.6g}" for one in columns)]
        for column, name in enumerate(names[:shown])
        for figure, of in figures.items()
    ]
    return [*rows, [f"({len(names) - shown:,} others)", *[""] * len(columns)]] if names[shown:] else rows


def laid_out(rows: Sequence[Row]) -> list[str]:
    """Names on the left, numbers on the right. A Chinese character is two cells wide."""
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name + " " * (name_width - cell_len(name)), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]


class Place(NamedTuple):
    split: str
    position: int


class Copies(NamedTuple):
    total: int
    # The first few, each with the earlier sample that it equals.
    pairs: list[tuple[Place, Place]]


class Duplicates(NamedTuple):
    # By the copy's split and the original's.
    leaks: dict[tuple[str, str], Copies]
    within_a_split: Copies
    with_another_label: Copies


def find_duplicates(surveys: Mapping[str, Survey]) -> Duplicates:
    """A sample's original is the first that equals it, in the order of the splits."""
    names = list(surveys)
    starts = np.cumsum([0, *(len(one.digests) for one in surveys.values())])
    copies, originals = _copies(np.concatenate([one.digests for one in surveys.values()]))
    copied_to, copied_from = (np.searchsorted(starts, each, "right") - 1 for each in (copies, originals))

    def place(number: int, split: int) -> Place:
        return Place(names[split], int(number - starts[split]))

    def those(chosen: NDArray[np.bool_]) -> Copies:
        first = np.flatnonzero(chosen)[:MOST_PAIRS_KEPT].tolist()
        pairs = [(place(copies[n], copied_to[n]), place(originals[n], copied_from[n])) for n in first]
        return Copies(int(chosen.sum()), pairs)

    leaks = {
        (names[later], names[earlier]): found
        for later in range(len(names))
        for earlier in range(later)
        if (found := those((copied_to == later) & (copied_from == earlier))).total
    }
    relabelled = np.zeros(len(copies), np.bool_)
    if len(labels := [one.labels for one in surveys.values() if one.labels is not None]) == len(names):
        every = np.concatenate([one.reshape(len(one), -1) for one in labels])
        relabelled = (every[copies] != every[originals]).any(axis=1)
    return Duplicates(leaks, those(copied_to == copied_from), those(relabelled))


def _copies(digests: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    originals = firsts[groups]
    copies = np.flatnonzero((originals != np.arange(len(digests))) & (digests != UNKNOWN))
    return copies, originals[copies]


@dataclass
class Audit:
    table: list[str] = field(default_factory=list)
    # These don't change the exit status.
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    read: int = 0

    def verdict(self) -> str:
        count = counted(len(self.faults), "fault") if self.faults else "no faults"
        return f"{count} in the data. Read {counted(self.read, 'sample')}."


def audit(config: Config) -> Audit:
    # Or the first row that is not finite would end the listing. It reads the files, and so needs no cache.
    patient = config.data.model_copy(update={"on_error": "skip", "cache": None})
    with locate_setting_errors(config):
        source = source_of(config.model_copy(update={"data": patient}))
        check_numbering(source.splits)
    result, mark = Audit(), source.facts.get("fingerprint") or _fingerprint_of_own(source)
    if surveys := _survey_all(source, result):
        _count(source, surveys, result)
        _report_unreadable(surveys, config.data.on_error == "skip", result)
        _report_duplicates(surveys, result)
        result.table.append(f"Fingerprint: {mark}")
    if ":" in config.data.source and surveys:
        _report_limits(surveys, result)
    return result


def _fingerprint_of_own(source: DataSplits) -> str:
    """Only the exact part of what a run records, as the rest differs by rounding between machines."""
    exact = json.loads(json.dumps(data_fingerprint(source)), object_hook=lambda part: part.get("exact", part))
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()


def _survey_all(source: DataSplits, result: Audit) -> dict[str, Survey]:
    splits = {name: one for name, one in source.splits.items() if not isinstance(one, IterableDataset)}
    if streams := [name for name in source.splits if name not in splits]:
        result.notes.append(f"Did not read {listed(streams)}: a stream may have no end.")
    total = sum(map(len, splits.values()))

    def on_sample() -> None:
        result.read += 1
        if line.due:
            line.show("Reading the data", result.read, total, f"{result.read:,} of {total:,} samples")

    with closing(ProgressLine(sys.stderr)) as line:
        return {name: survey(dataset, name, on_sample) for name, dataset in splits.items()}


def _count(source: DataSplits, surveys: Mapping[str, Survey], result: Audit) -> None:
    labels = {split: one.labels for split, one in surveys.items() if one.labels is not None}
    classes = [str(name) for name in source.facts.get("classes") or class_names(source.splits["train"])]
    kind = source.facts.get("label_kind", "classification")
    rows: Sequence[Row] = []
    if kind == "regression":
        rows = target_rows(labels, classes)
    elif len(labels) == len(surveys):
        classes, counts = counts_by_class(labels, classes)
        rows = class_rows(classes, counts)
        for split, column in zip(labels, counts.T, strict=True):
            if absent := [name for name, count in zip(classes, column, strict=True) if not count]:
                more = [f"{len(absent) - MOST_NAMES:,} more"] if absent[MOST_NAMES:] else []
                result.notes.append(f"{split} has no sample of {listed(absent[:MOST_NAMES] + more)}.")
    heading = {"classification": "class", "multilabel": "label", "regression": "target"}[kind] if rows else ""
    sizes = [f"{len(one.digests):,}" for one in surveys.values()]
    result.table += laid_out([[heading, *surveys], *rows, ["all samples", *sizes]])


def _report_unreadable(surveys: Mapping[str, Survey], skips: bool, result: Audit) -> None:
    if not (total := sum(one.unreadable for one in surveys.values())):
        return
    if lost := [split for split, one in surveys.items() if one.unreadable == len(one.digests)]:
        kind, cure = result.faults, f"That is all of {listed(lost)}."
    elif skips:
        kind, cure = result.notes, "A run will skip such samples."
    else:
        kind, cure = result.faults, "Set data.on_error=skip to train without such samples."
    faults = [fault for one in surveys.values() for fault in one.faults]
    kind.append(_finding(f"{counted(total, 'sample')} can't be read. {cure}", faults, total))


def _report_duplicates(surveys: Mapping[str, Survey], result: Audit) -> None:
    def finding(copies: Copies, what: str) -> str:
        lines = [_pair(surveys, *pair) for pair in copies.pairs]
        return _finding(what.format(counted(copies.total, "sample")), lines, copies.total)

    found = find_duplicates(surveys)
    for (later, earlier), copies in found.leaks.items():
        what = f"{later} shares {{}} with {earlier}, so its scores will be too good. Keep one of each pair."
        result.faults.append(finding(copies, what))
    if found.within_a_split.total:
        result.notes.append(finding(found.within_a_split, "Found {} repeated within a split."))
    if found.with_another_label.total:
        result.notes.append(finding(found.with_another_label, "Found {} repeated with another label."))


def _pair(surveys: Mapping[str, Survey], copy: Place, original: Place) -> str:
    one, other = (f"{surveys[split].name(position)} ({split})" for split, position in (copy, original))
    file, other_file = (surveys[split].file(position) for split, position in (copy, original))
    same = "is the same as"
    if file and other_file:
        with suppress(OSError):
            same = f"has the same {'bytes' if filecmp.cmp(file, other_file, shallow=False) else 'pixels'} as"
    return f"{one} {same} {other}"


def _report_limits(surveys: Mapping[str, Survey], result: Audit) -> None:
    if odd := sum(int((one.digests == UNKNOWN).sum()) - one.unreadable for one in surveys.values()):
        result.notes.append(f"Did not compare {counted(odd, 'sample')} made of more than numbers and text.")
    result.notes.append("Samples were compared as the source gives them, so a random transform hides copies.")


def _finding(heading: str, examples: Sequence[str], total: int) -> str:
    more = [f"and {total - len(examples):,} more"] if total > len(examples) else []
    return "\n  ".join([heading, *examples, *more])
