"""`check --data`: reads every sample, and reports class counts, unreadable files, duplicates and leaks."""

import filecmp
import hashlib
import json
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice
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
from framework.data.features import EncodedTable
from framework.data.fingerprint import as_array, data_fingerprint, is_numeric
from framework.data.image_files import EncodedImages, ImageFiles
from framework.data.listing import ArrayStore, ImageStore, Indices, Labels, UnreadableSampleError, chunks
from framework.data.shards.store import holding
from framework.data.source import DataSplits
from framework.host.errors import StorageError
from framework.host.resources import usable_cpus
from framework.host.terminal import ProgressLine
from framework.loader.collate import LABEL_NAMES
from framework.loader.rng import Generators, derive_seed, isolated
from framework.report.console import align_columns
from framework.report.run_files import CLASS_NOUNS
from framework.runs.loaders import source_of
from framework.tools.check_features import check_features
from framework.tools.windows_check import Findings, counted, join_words, with_examples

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
class DataReport(Findings):
    samples_read: int = 0

    def verdict(self) -> str:
        return f"{super().verdict()} in the data. Read {counted(self.samples_read, 'sample')}."


class _SplitScan:
    """A digest of each sample of one split, with the labels and the read errors."""

    def __init__(self, split: str, dataset: Any) -> None:
        self.split, self.dataset = split, dataset
        self.digests = np.full(len(dataset), _NO_DIGEST, np.uint64)
        # None where a user's samples have no class numbers.
        self.labels: Labels | None = None
        self.unreadable = 0
        # Why the first few of those can't be read.
        self.errors: list[str] = []

    def read(self) -> Iterator[_DigestOrError]:
        if not isinstance(dataset := self.dataset, BuiltInDataset):
            return _user_sample_digests(self)
        self.labels, store = dataset.labels[dataset.rows], dataset.inputs
        if isinstance(store, ImageStore):
            return _image_digests(store, dataset.rows)
        # Rows that differ in a rare category are no duplicates, though they are alike once encoded.
        return _array_digests(store.raw if isinstance(store, EncodedTable) else store, dataset.rows)

    def name(self, index: int) -> str:
        if isinstance(self.dataset, BuiltInDataset):
            return self.dataset.name(index)
        name = name_in_source(self.dataset, index)
        return f"sample {name}" if name.isdecimal() else name

    def file(self, index: int) -> Path | None:
        if isinstance(self.dataset, BuiltInDataset) and isinstance(self.dataset.inputs, ImageFiles):
            return self.dataset.inputs.path(int(self.dataset.rows[index]))
        return None


def check_data(config: Config) -> DataReport:
    """Read every sample of the config's data, and report on it."""
    # Without skip, the first row with NaN would end the check. Reading the files needs no cache.
    lenient = config.data.model_copy(update={"on_error": "skip", "cache": None})
    with locate_setting_errors(config):
        source = source_of(config.model_copy(update={"data": lenient}))
        check_numbering(source.splits)
    report, fingerprint = (
        DataReport(),
        source.facts.get("fingerprint") or _fingerprint_of_users_source(source),
    )
    if streams := [name for name, dataset in source.splits.items() if isinstance(dataset, IterableDataset)]:
        report.notes.append(f"Did not read {join_words(streams)}: a stream may have no end.")
    if scans := [_SplitScan(name, dataset) for name, dataset in source.splits.items() if name not in streams]:
        _read_samples(scans, report)
        report.lines = _count_table(source, scans, report)
        if isinstance(train := source.splits["train"], BuiltInDataset) and train.preprocessing.columns:
            check_features(train, config.data, source.facts["target"], report)
        report.lines.append(f"Fingerprint: {fingerprint}")
        _report_unreadable(scans, config.data.on_error == "skip", report)
        _report_duplicates(scans, report)
        if config.data.is_callable:
            _report_limits(scans, report)
    return report


def _fingerprint_of_users_source(source: DataSplits) -> str:
    """Hash only the exact parts of a run's fingerprint: the rest differs between machines by rounding."""
    exact = json.loads(json.dumps(data_fingerprint(source)), object_hook=lambda part: part.get("exact", part))
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()


# Reading the samples


def _read_samples(scans: list[_SplitScan], report: DataReport) -> None:
    total = sum(len(scan.digests) for scan in scans)
    with closing(ProgressLine(sys.stderr)) as line:
        for scan in scans:
            for index, outcome in enumerate(_a_chunk_at_a_time(scan)):
                if isinstance(outcome, str):
                    scan.unreadable += 1
                    if scan.unreadable <= _MAX_ERRORS:
                        scan.errors.append(outcome)
                else:
                    scan.digests[index] = outcome
                report.samples_read = done = report.samples_read + 1
                if line.due:
                    line.show("Reading the data", done, total, f"{done:,} of {total:,} samples")


def _a_chunk_at_a_time(scan: _SplitScan) -> Iterator[_DigestOrError]:
    """Shards would otherwise cost a request for each sample."""
    outcomes, indices = scan.read(), np.arange(len(scan.digests))
    for chunk in chunks(len(indices), _IMAGES_PER_CHUNK):
        with holding(scan.dataset, indices[chunk]):
            yield from islice(outcomes, _IMAGES_PER_CHUNK)
    yield from outcomes


def _image_digests(store: ImageStore, rows: Indices) -> Iterator[_DigestOrError]:
    # Threads only for separate files: another store may read all its images from one open file.
    threads = min(usable_cpus(), _MAX_THREADS) if isinstance(store, EncodedImages) else 1
    read = partial(_image_digest, store)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(rows), _IMAGES_PER_CHUNK):
            first, *rest = rows[start : start + _IMAGES_PER_CHUNK].tolist()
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


def _array_digests(store: ArrayStore, rows: Indices) -> Iterator[_DigestOrError]:
    step = max(1, _VALUES_PER_CHUNK // max(1, math.prod(store.shape[1:])))
    for start in range(0, len(rows), step):
        values, errors = store.read_with_errors(rows[start : start + step])
        # Each split's file may have its own dtype. Adding zero turns -0 into 0.
        values = values if store.holds_images else values.astype(np.float64) + 0.0
        for index, row in enumerate(values.reshape(len(values), -1)):
            yield errors.get(index) or xxh3_64_intdigest(row.tobytes())


def _user_sample_digests(scan: _SplitScan) -> Iterator[_DigestOrError]:
    """Read the samples of a user's dataset one by one, and fill in `scan.labels` too."""
    dataset, labels = scan.dataset, np.full(len(scan.digests), -1, np.int64)
    generators = Generators([("dataset", dataset)])
    with isolated(generators):
        for index in range(len(labels)):
            # With one seed for all, a dataset that generates random samples would seem to repeat itself.
            generators.seed(derive_seed("audit", scan.split, index))
            try:
                sample = dataset[index]
            except (MemoryError, StorageError):
                raise
            except Exception as error:
                yield f"{scan.split} {scan.name(index)}: {type(error).__name__}: {error}"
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


def _count_table(source: DataSplits, scans: list[_SplitScan], report: Findings) -> list[str]:
    """The table of classes or targets, a column for each split. Also notes the classes that one lacks."""
    labels = [scan.labels for scan in scans if scan.labels is not None]
    classes = [str(name) for name in source.facts.get("classes") or class_names(source.splits["train"])]
    kind = source.facts.get("label_kind", "classification")
    rows: Sequence[_Row] = []
    if kind == "regression":
        rows = _target_rows(labels, classes)
    elif len(labels) == len(scans):
        classes, counts = _counts_by_class(labels, classes)
        rows = _class_rows(classes, counts)
        for scan, column in zip(scans, counts.T, strict=True):
            if absent := [name for name, count in zip(classes, column, strict=True) if not count]:
                report.notes.append(f"{scan.split} has no sample of {join_words(absent, _MAX_CLASS_NAMES)}.")
    heading = [CLASS_NOUNS[kind] if rows else "", *(scan.split for scan in scans)]
    totals = [["all samples", *(f"{len(scan.digests):,}" for scan in scans)]]
    datasets = [scan.dataset for scan in scans]
    if all(isinstance(one, BuiltInDataset) and one.groups is not None for one in datasets):
        totals.append(["groups", *(f"{len(np.unique(one.groups[one.rows])):,}" for one in datasets)])
    return align_columns([heading, *rows, *totals])


def _counts_by_class(labels: list[Labels], classes: Sequence[str]) -> tuple[list[str], NDArray[Any]]:
    """Return the class names, and the counts as classes x splits. An unnamed class gets its number."""
    if any(one.ndim > 1 for one in labels):
        return list(classes), np.stack([(one > 0.5).sum(axis=0) for one in labels], axis=1)
    known = [one[one >= 0] for one in labels]
    numbers = np.unique(np.concatenate([np.arange(len(classes)), *known]))
    counts = [np.bincount(np.searchsorted(numbers, one), minlength=len(numbers)) for one in known]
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


def _target_rows(labels: list[Labels], names: Sequence[str]) -> list[_Row]:
    """Table rows with the minimum, mean and maximum of each regression target."""
    columns = [one.reshape(len(one), -1) for one in labels]
    figures: dict[str, Any] = {"least": np.min, "mean": np.mean, "most": np.max}
    shown = _MAX_TABLE_ROWS // len(figures)
    rows: list[_Row] = [
        [f"{name}, {figure}", *(f"{of(one[:, column].astype(np.float64)):.6g}" for one in columns)]
        for column, name in enumerate(names[:shown])
        for figure, of in figures.items()
    ]
    return [*rows, [f"({len(names) - shown:,} others)", *[""] * len(columns)]] if names[shown:] else rows


def _report_unreadable(scans: list[_SplitScan], skips: bool, report: Findings) -> None:
    if not (total := sum(scan.unreadable for scan in scans)):
        return
    if lost := [scan.split for scan in scans if scan.unreadable == len(scan.digests)]:
        findings, hint = report.errors, f"That is all of {join_words(lost)}."
    elif skips:
        findings, hint = report.notes, "A run will skip such samples."
    else:
        findings, hint = report.errors, "Set data.on_error=skip to train without such samples."
    errors = [error for scan in scans for error in scan.errors]
    findings.append(with_examples(f"{counted(total, 'sample')} can't be read. {hint}", errors, total))


def _report_duplicates(scans: list[_SplitScan], report: Findings) -> None:
    """Report each sample that equals an earlier one, its original. The splits count as one long list."""
    sizes = [len(scan.digests) for scan in scans]
    split_of = np.repeat(np.arange(len(scans)), sizes)
    digests = np.concatenate([scan.digests for scan in scans])
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    copies = np.flatnonzero((firsts[groups] != np.arange(len(digests))) & (digests != _NO_DIGEST))
    originals = firsts[groups[copies]]

    def locate(position: int) -> tuple[str, Path | None]:
        scan, index = scans[split_of[position]], int(position) - sum(sizes[: split_of[position]])
        return f"{scan.name(index)} ({scan.split})", scan.file(index)

    def describe(copy: int, original: int) -> str:
        (name, file), (other_name, other_file) = locate(copy), locate(original)
        with suppress(OSError):
            if file and other_file:
                what = "bytes" if filecmp.cmp(file, other_file, shallow=False) else "pixels"
                return f"{name} has the same {what} as {other_name}"
        return f"{name} is the same as {other_name}"

    def add(findings: list[str], chosen: NDArray[np.bool_], message: str) -> None:
        examples = list(map(describe, copies[chosen][:_MAX_PAIRS], originals[chosen]))
        if total := int(chosen.sum()):
            findings.append(with_examples(message.format(counted(total, "sample")), examples, total))

    for earlier, later in combinations(range(len(scans)), 2):
        leak = f"{scans[later].split} shares {{}} with {scans[earlier].split}, so its scores will be too good"
        chosen = (split_of[copies] == later) & (split_of[originals] == earlier)
        add(report.errors, chosen, f"{leak}. Keep one of each pair.")
    add(report.notes, split_of[copies] == split_of[originals], "Found {} repeated within a split.")
    labels = [scan.labels for scan in scans if scan.labels is not None]
    if len(labels) == len(scans):
        every = np.concatenate([one.reshape(len(one), -1) for one in labels])
        is_relabelled = (every[copies] != every[originals]).any(axis=1)
        add(report.notes, is_relabelled, "Found {} repeated with another label.")


def _report_limits(scans: list[_SplitScan], report: Findings) -> None:
    """Say what could not be checked in a user's source."""
    if uncompared := sum(int((scan.digests == _NO_DIGEST).sum()) - scan.unreadable for scan in scans):
        samples = counted(uncompared, "sample")
        report.notes.append(f"Did not compare {samples} made of more than numbers and text.")
    report.notes.append("Samples were compared as the source gives them, so a random transform hides copies.")
