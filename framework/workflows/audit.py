"""`check --data`: reads every sample, and reports on classes, unreadable files and duplicates."""

import filecmp
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset

from framework.config.load import placing_faults
from framework.config.schema import Config
from framework.data.audit import UNKNOWN, Survey, survey
from framework.data.census import Row, class_rows, counts_by_class, laid_out, target_rows
from framework.data.duplicates import Copies, Place, find_duplicates
from framework.data.fingerprint import fingerprint
from framework.data.labelled import check_numbering, class_names
from framework.data.sources import Source
from framework.host.terminal import ProgressLine
from framework.workflows.loaders import source_of
from framework.workflows.rehearsal.findings import counted, listed

MOST_NAMES = 5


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
    with placing_faults(config):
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


def _fingerprint_of_own(source: Source) -> str:
    """Only the exact part of what a run records, as the rest differs by rounding between machines."""
    exact = json.loads(json.dumps(fingerprint(source)), object_hook=lambda part: part.get("exact", part))
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()


def _survey_all(source: Source, result: Audit) -> dict[str, Survey]:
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


def _count(source: Source, surveys: Mapping[str, Survey], result: Audit) -> None:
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
