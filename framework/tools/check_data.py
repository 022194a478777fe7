"""`check --data`: reads every sample, and reports class counts, unreadable files and duplicates."""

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
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import IterableDataset
from xxhash import xxh3_64, xxh3_64_intdigest

from framework.config.load import locate_setting_errors
from framework.config.schema import Config
from framework.data.batching import name_in_source
from framework.data.dataset import BuiltInDataset, check_numbering, class_names
from framework.data.fingerprint import as_array, data_fingerprint, is_numeric
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, ImageStore, Labels, UnreadableSampleError
from framework.data.source import DataSplits
from framework.host.resources import usable_cpus
from framework.host.terminal import ProgressLine
from framework.loader.collate import LABEL_NAMES
from framework.loader.rng import Generators, derive_seed, isolated
from framework.report.console import align_columns
from framework.report.run_files import CLASS_NOUNS
from framework.runs.build import source_of
from framework.tools.windows_check import counted, listed

# Stands for the digest of a sample that can't be read or compared.
_NO_DIGEST = 0

# How much is listed.
_MAX_TABLE_ROWS, _MAX_ERRORS, _MAX_PAIRS, _MAX_CLASS_NAMES = 40, 20, 10, 5

_MAX_THREADS = 8
# An image that is read faster than this spends its time in Python, where threads only wait for the GIL.
_MIN_SECONDS_FOR_THREADS = 0.001
_IMAGES_PER_CHUNK, _VALUES_PER_CHUNK = 128, 2**20

# A sample's digest, or why it can't be read.
_DigestOrError = int | str
_Row = Sequence[str]


@dataclass
class Audit:
    """What `check --data` found, as lines to print."""

    table: list[str] = field(default_factory=list)
    # Unlike faults, notes don't change the exit status.
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # The number of samples.
    read: int = 0

    def verdict(self) -> str:
        count = counted(len(self.faults), "fault") if self.faults else "no faults"
        return f"{count} in the data. Read {counted(self.read, 'sample')}."


@dataclass
class _SplitScan:
    """A digest of each sample of one split, with the labels and the read errors."""

    dataset: Any
    digests: NDArray[np.uint64]
    # None where a user's samples have no class numbers.
    labels: Labels | None = None
    unreadable: int = 0
    # Why the first few of those can't be read.
    errors: list[str] = field(default_factory=list)

    def name(self, index: int) -> str:
        if isinstance(self.dataset, BuiltInDataset):
            return self.dataset.name(index)
        return f"sample {name_in_source(self.dataset, index)}"

    def file(self, index: int) -> Path | None:
        if isinstance(self.dataset, BuiltInDataset) and isinstance(self.dataset.inputs, ImageFiles):
            return self.dataset.inputs.path(int(self.dataset.rows[index]))
        return None


def audit(config: Config) -> Audit:
    """Read every sample of the config's data, and report on it."""
    # Without skip, the first row with NaN would end the check. Reading the files needs no cache.
    lenient = config.data.model_copy(update={"on_error": "skip", "cache": None})
    with locate_setting_errors(config):
        source = source_of(config.model_copy(update={"data": lenient}))
        check_numbering(source.splits)
    result, fingerprint = Audit(), source.facts.get("fingerprint") or _fingerprint_of_users_source(source)
    if scans := _scan_splits(source, result):
        _report_counts(source, scans, result)
        _report_unreadable(scans, config.data.on_error == "skip", result)
        _report_duplicates(scans, result)
        result.table.append(f"Fingerprint: {fingerprint}")
    if config.data.is_callable and scans:
        _report_limits(scans, result)
    return result


def _fingerprint_of_users_source(source: DataSplits) -> str:
    """Hash only the exact parts of a run's fingerprint: the rest differs between machines by rounding."""
    exact = json.loads(json.dumps(data_fingerprint(source)), object_hook=lambda part: part.get("exact", part))
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()


# Reading the samples


def _scan_splits(source: DataSplits, result: Audit) -> dict[str, _SplitScan]:
    splits = {name: one for name, one in source.splits.items() if not isinstance(one, IterableDataset)}
    if streams := [name for name in source.splits if name not in splits]:
        result.notes.append(f"Did not read {listed(streams)}: a stream may have no end.")
    total = sum(map(len, splits.values()))

    def on_sample() -> None:
        result.read += 1
        if line.due:
            line.show("Reading the data", result.read, total, f"{result.read:,} of {total:,} samples")

    with closing(ProgressLine(sys.stderr)) as line:
        return {name: _scan_split(dataset, name, on_sample) for name, dataset in splits.items()}


def _scan_split(dataset: Any, split: str, on_sample: Callable[[], None]) -> _SplitScan:
    scan = _SplitScan(dataset, np.full(len(dataset), _NO_DIGEST, np.uint64))
    if isinstance(dataset, BuiltInDataset):
        scan.labels, store = dataset.labels[dataset.rows], dataset.inputs
        if isinstance(store, ImageStore):
            outcomes = _image_digests(store, dataset)
        else:
            outcomes = _array_digests(store, dataset)
    else:
        outcomes = _user_sample_digests(scan, split)
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            scan.unreadable += 1
            if len(scan.errors) < _MAX_ERRORS:
                scan.errors.append(outcome)
        else:
            scan.digests[index] = outcome
        on_sample()
    return scan


def _image_digests(store: ImageStore, samples: BuiltInDataset) -> Iterator[_DigestOrError]:
    # Threads only for separate files: another store may read all its images from one open file.
    threads = min(usable_cpus(), _MAX_THREADS) if isinstance(store, ImageFiles) else 1
    read = partial(_image_digest, store)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), _IMAGES_PER_CHUNK):
            first, *rest = samples.rows[start : start + _IMAGES_PER_CHUNK].tolist()
            started = time.perf_counter()
            outcome = read(first)
            is_slow = time.perf_counter() - started > _MIN_SECONDS_FOR_THREADS
            yield outcome
            yield from pool.map(read, rest) if is_slow and threads > 1 else map(read, rest)


def _image_digest(store: ImageStore, row: int) -> _DigestOrError:
    try:
        image = store.image(row)
    except UnreadableSampleError as error:
        return str(error)
    # A grey image may have been saved again in colour.
    pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return xxh3_64_intdigest(pixels, image.width)


def _array_digests(store: ArrayStore, samples: BuiltInDataset) -> Iterator[_DigestOrError]:
    step = max(1, _VALUES_PER_CHUNK // max(1, math.prod(store.shape[1:])))
    for start in range(0, len(samples), step):
        values, errors = store.read_with_errors(samples.rows[start : start + step])
        # Each split's file may have its own dtype. Adding zero turns -0 into 0.
        values = values if store.holds_images else values.astype(np.float64) + 0.0
        for index, row in enumerate(values.reshape(len(values), -1)):
            yield errors.get(index) or xxh3_64_intdigest(row.tobytes())


def _user_sample_digests(scan: _SplitScan, split: str) -> Iterator[_DigestOrError]:
    """Read the samples of a user's dataset one by one, and fill in `scan.labels` too."""
    dataset, labels = scan.dataset, np.full(len(scan.digests), -1, np.int64)
    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        for index in range(len(labels)):
            # With one seed for all, a dataset that generates random samples would seem to repeat itself.
            generators.seed(derive_seed("audit", split, index))
            try:
                sample = dataset[index]
            except MemoryError:
                raise
            except Exception as error:
                yield f"{split} {scan.name(index)}: {type(error).__name__}: {error}"
                continue
            inputs, labels[index] = _inputs_and_class(sample)
            digest = xxh3_64()
            yield digest.intdigest() if _update_digest(digest, inputs) else _NO_DIGEST
    scan.labels = labels if (labels >= 0).any() else None


def _inputs_and_class(sample: Any) -> tuple[Any, int]:
    """Split a sample into its inputs and its class, which is -1 unless the label is one whole number."""
    inputs, label = sample, None
    if isinstance(sample, tuple | list) and len(sample) > 1 and not all(type(one) is int for one in sample):
        inputs, label = sample[:2]
    elif isinstance(sample, Mapping) and (names := [name for name in sample if name in LABEL_NAMES]):
        inputs, label = {name: sample[name] for name in sample if name != names[0]}, sample[names[0]]
    if isinstance(label, torch.Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
        label = label.item()
    return inputs, label if isinstance(label, int) and 0 <= label < 2**63 else -1


def _update_digest(digest: xxh3_64, value: Any) -> bool:
    """Add `value` to the digest. Return False if it has a part that can't be compared."""
    if isinstance(value, Mapping):
        return all(_update_digest(digest, entry) for entry in value.items())
    if isinstance(value, str | bytes | Number | PurePath | None):
        digest.update(f"{value!r},".encode(errors="backslashreplace"))
        return True
    if is_numeric(value) or isinstance(value, Image):
        array = as_array(value.convert("RGB") if isinstance(value, Image) and value.palette else value)
        digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        return True
    is_sequence = isinstance(value, tuple | list)
    return is_sequence and all(_update_digest(digest, one) for one in (len(value), *value))


# Reporting


def _report_counts(source: DataSplits, scans: Mapping[str, _SplitScan], result: Audit) -> None:
    labels = {split: one.labels for split, one in scans.items() if one.labels is not None}
    classes = [str(name) for name in source.facts.get("classes") or class_names(source.splits["train"])]
    kind = source.facts.get("label_kind", "classification")
    rows: Sequence[_Row] = []
    if kind == "regression":
        rows = _target_rows(labels, classes)
    elif len(labels) == len(scans):
        classes, counts = _counts_by_class(labels, classes)
        rows = _class_rows(classes, counts)
        for split, column in zip(labels, counts.T, strict=True):
            if absent := [name for name, count in zip(classes, column, strict=True) if not count]:
                more = [f"{len(absent) - _MAX_CLASS_NAMES:,} more"] if absent[_MAX_CLASS_NAMES:] else []
                result.notes.append(f"{split} has no sample of {listed(absent[:_MAX_CLASS_NAMES] + more)}.")
    heading = CLASS_NOUNS[kind] if rows else ""
    sizes = [f"{len(one.digests):,}" for one in scans.values()]
    result.table += align_columns([[heading, *scans], *rows, ["all samples", *sizes]])


def _counts_by_class(labels: Mapping[str, Labels], classes: Sequence[str]) -> tuple[list[str], NDArray[Any]]:
    """Return the class names, and the counts as classes x splits. An unnamed class gets its number."""
    if any(one.ndim > 1 for one in labels.values()):
        return list(classes), np.stack([(one > 0.5).sum(axis=0) for one in labels.values()], axis=1)
    known = {split: one[one >= 0] for split, one in labels.items()}
    numbers = np.unique(np.concatenate([np.arange(len(classes)), *known.values()]))
    counts = [np.bincount(np.searchsorted(numbers, one), minlength=len(numbers)) for one in known.values()]
    return [classes[n] if n < len(classes) else str(n) for n in numbers.tolist()], np.stack(counts, axis=1)


def _class_rows(names: Sequence[str], counts: NDArray[Any]) -> list[_Row]:
    """A table row for each class, or of many classes only for the largest and the smallest."""

    def rows(chosen: Sequence[int]) -> list[_Row]:
        return [[names[row], *(f"{count:,}" for count in counts[row].tolist())] for row in chosen]

    if len(names) <= _MAX_TABLE_ROWS:
        return rows(range(len(names)))
    by_size, each_end = np.argsort(-counts.sum(axis=1), kind="stable").tolist(), _MAX_TABLE_ROWS // 4
    between = by_size[each_end:-each_end]
    others = [f"({len(between):,} others)", *(f"{count:,}" for count in counts[between].sum(axis=0).tolist())]
    return [*rows(by_size[:each_end]), others, *rows(by_size[-each_end:])]


def _target_rows(labels: Mapping[str, Labels], names: Sequence[str]) -> list[_Row]:
    """Table rows with the minimum, mean and maximum of each regression target."""
    columns = [one.reshape(len(one), -1) for one in labels.values()]
    figures: dict[str, Any] = {"least": np.min, "mean": np.mean, "most": np.max}
    shown = _MAX_TABLE_ROWS // len(figures)
    rows: list[_Row] = [
        [f"{name}, {figure}", *(f"{of(one[:, column].astype(np.float64)):.6g}" for one in columns)]
        for column, name in enumerate(names[:shown])
        for figure, of in figures.items()
    ]
    return [*rows, [f"({len(names) - shown:,} others)", *[""] * len(columns)]] if names[shown:] else rows


def _report_unreadable(scans: Mapping[str, _SplitScan], skips: bool, result: Audit) -> None:
    if not (total := sum(one.unreadable for one in scans.values())):
        return
    if lost := [split for split, one in scans.items() if one.unreadable == len(one.digests)]:
        findings, hint = result.faults, f"That is all of {listed(lost)}."
    elif skips:
        findings, hint = result.notes, "A run will skip such samples."
    else:
        findings, hint = result.faults, "Set data.on_error=skip to train without such samples."
    errors = [error for one in scans.values() for error in one.errors]
    findings.append(_with_examples(f"{counted(total, 'sample')} can't be read. {hint}", errors, total))


def _report_duplicates(scans: Mapping[str, _SplitScan], result: Audit) -> None:
    """Report each sample that equals an earlier one, its original. The splits count as one long list."""
    splits = list(scans)
    starts = np.cumsum([0, *(len(scan.digests) for scan in scans.values())])
    digests = np.concatenate([scan.digests for scan in scans.values()])
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    copies = np.flatnonzero((firsts[groups] != np.arange(len(digests))) & (digests != _NO_DIGEST))
    originals = firsts[groups[copies]]
    copy_splits, original_splits = (np.searchsorted(starts, one, "right") - 1 for one in (copies, originals))

    def report(findings: list[str], chosen: NDArray[np.bool_], message: str) -> None:
        examples = []
        for n in np.flatnonzero(chosen)[:_MAX_PAIRS]:
            pair = (copies[n], copy_splits[n]), (originals[n], original_splits[n])
            examples.append(_describe_pair(scans, [(splits[at], int(i - starts[at])) for i, at in pair]))
        if total := int(chosen.sum()):
            findings.append(_with_examples(message.format(counted(total, "sample")), examples, total))

    for later in range(len(splits)):
        for earlier in range(later):
            leak = f"{splits[later]} shares {{}} with {splits[earlier]}, so its scores will be too good"
            chosen = (copy_splits == later) & (original_splits == earlier)
            report(result.faults, chosen, f"{leak}. Keep one of each pair.")
    report(result.notes, copy_splits == original_splits, "Found {} repeated within a split.")
    labels = [scan.labels for scan in scans.values() if scan.labels is not None]
    if len(labels) == len(splits):
        every = np.concatenate([one.reshape(len(one), -1) for one in labels])
        is_relabelled = (every[copies] != every[originals]).any(axis=1)
        report(result.notes, is_relabelled, "Found {} repeated with another label.")


def _describe_pair(scans: Mapping[str, _SplitScan], pair: Sequence[tuple[str, int]]) -> str:
    """`pair` has the split and index of a copy, and then of its original."""
    copy, original = (f"{scans[split].name(index)} ({split})" for split, index in pair)
    file, other_file = (scans[split].file(index) for split, index in pair)
    same = "is the same as"
    if file and other_file:
        with suppress(OSError):
            same = f"has the same {'bytes' if filecmp.cmp(file, other_file, shallow=False) else 'pixels'} as"
    return f"{copy} {same} {original}"


def _report_limits(scans: Mapping[str, _SplitScan], result: Audit) -> None:
    """Say what could not be checked in a user's source."""
    if uncompared := sum(int((one.digests == _NO_DIGEST).sum()) - one.unreadable for one in scans.values()):
        samples = counted(uncompared, "sample")
        result.notes.append(f"Did not compare {samples} made of more than numbers and text.")
    result.notes.append("Samples were compared as the source gives them, so a random transform hides copies.")


def _with_examples(heading: str, examples: Sequence[str], total: int) -> str:
    more = [f"and {total - len(examples):,} more"] if total > len(examples) else []
    return "\n  ".join([heading, *examples, *more])
