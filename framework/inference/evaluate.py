"""`crosstrain evaluate`: scores a trained run on a split."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.data.batching import MicroBatch
from framework.data.dataset import (
    BuiltInDataset,
    check_numbering,
    class_names,
    inputs_and_labels,
    unwrap_subset,
)
from framework.data.duplicates import DuplicateFinder, LeakedSamples
from framework.data.fingerprint import fingerprint_differences
from framework.data.image_files import ImageFiles, contents_of
from framework.data.listing import (
    ArrayStore,
    ImageStore,
    Indices,
    Labels,
    Listing,
    Split,
    cache_of,
    join_names,
    normalize_name,
    size_of,
    split_in,
)
from framework.data.preprocessing import Preprocessing
from framework.data.source import DataSplits, data_fingerprint, list_source, with_held_out
from framework.data.sources.folder import list_folder
from framework.engine.distributed import Ranks
from framework.engine.evaluator import Evaluator
from framework.engine.model_state import load_task_weights
from framework.engine.precision import (
    MixedPrecision,
    Precision,
    choose_layout,
    choose_precision,
    is_native,
    tf32_flags,
)
from framework.engine.prefetch import sample_namer
from framework.engine.trainer import load_task
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import local_path
from framework.host.system import os_name
from framework.host.terminal import ProgressLine
from framework.inference.load import ALL_CODE, InferenceRequest, TrainedRun, opened
from framework.inference.predict import check_store
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.report.console import escape_control
from framework.runs.build import (
    label_kind_of,
    loader_arguments,
    score_without_duplicates,
    source_of,
    warn_of_duplicates,
)
from framework.runs.resume import Weights, with_final_task

log = logging.getLogger("crosstrain")
# The name for data that has no splits, and is scored whole.
WHOLE = "all"
_SPLITTING = ("seed", "data.val_fraction", "data.test_fraction")

FORMAT = 1
MOST_TOLD = 10


@dataclass
class ScoredData:
    split: str
    dataset: Any
    is_the_runs: bool
    # The run's number for each class of a user's dataset, where they differ.
    renumbered: Tensor | None = None
    # Its samples that the run was trained on, or chosen by.
    shared: LeakedSamples | None = None


def scored_data(run: TrainedRun, asked: str | None) -> ScoredData:
    return _from_callable(run, asked) if ":" in run.config.data.source else _built_in(run, asked)


def _chosen(splits: Mapping[str, Any], asked: str | None) -> str:
    name = asked or next((name for name in ("test", "val") if name in splits), None)
    if name is None:
        raise InputError(
            "The data has no test or val split. To score what was trained on, pass --split train."
        )
    if name not in splits:
        raise InputError(f"argument --split {name}: the data has no such split. It has: {', '.join(splits)}.")
    return name


def _built_in(run: TrainedRun, asked: str | None) -> ScoredData:
    config, steps = run.config, run.interface.preprocessing
    if steps is None:
        problem = "is built in, but the run's own source did its preprocessing, which is not known"
        raise SettingError("data.source", f"{problem}. Name a callable that prepares the data alike.")
    root = local_path(config.training.platform_settings.here.data_root or config.data.root)
    places = "data.root", "data.source", "data.args", f"training.platform_settings.{os_name()}.data_root"
    then = run.record["settings"]["data"]
    is_renamed = root.resolve() != local_path(then["root"]).resolve() or not root.exists()
    is_other = run.request.sets(*places) and (is_renamed or run.request.sets("data.source", "data.args"))
    if not (is_other or os.path.exists(root)) and config.data.source in ("folder", "table", "arrays"):  # noqa: PTH110
        cure = "Say where it is now, or name other data, with data.root=PATH."
        raise InputError(f"{root}: the run's data is not there. {cure}")
    listing = _listed(run, root, asked)
    if listing.white != steps.white:
        raise InputError(
            f"{root}: its white is {listing.white}, and the run's was {steps.white}. Use predict."
        )
    for name, split in listing.splits.items():
        listing.splits[name] = split._replace(
            inputs=_in_the_runs_columns(split.inputs, listing.columns, steps, root)
        )
        if isinstance(split.inputs, ImageFiles):
            split.inputs.levels = steps.levels
    copies = DuplicateFinder(listing, cache_of(config.data))
    recorded = run.settled.split if copies.is_readable else None
    is_same = listing.fingerprint == run.record["data"].get("built_in")
    is_same &= recorded is None or copies.digest() == recorded.digest
    splits = listing.splits
    if "train" in splits and (is_same or not is_other or (asked and asked not in splits)):
        splits = _with_the_runs_split(run, copies, asked, is_same, is_other)
    elif list(splits) == ["train"] and not asked:
        splits = {(asked := WHOLE): splits["train"]}
    split = splits[name := _chosen(splits, asked)]
    check_store(split.inputs, steps, root)
    labels = _under_the_runs_classes(split, listing, run.interface.classes, root)
    samples = BuiltInDataset(
        split.inputs, labels, split.rows, run.interface.classes, listing.label_kind, steps
    )
    shared = None
    if is_same and name != "train":
        shared = copies.shared(splits).get(name)
    elif (
        recorded
        and name != "train"
        and (met := recorded.met(copies, split, ["train", *["val"] * (name == "test")])).any()
    ):
        shared = LeakedSamples(met, f"the run has met {samples.name(int(met.argmax()))}")
    return ScoredData(name, samples, is_same, shared=shared)


def _with_the_runs_split(
    run: TrainedRun, copies: DuplicateFinder, asked: str | None, is_same: bool, is_other: bool
) -> dict[str, Split]:
    config, listing, settled = run.config, copies.listing, run.settled
    cure = "Restore the data, or name data that it was not trained on with data.root=PATH."
    changed = next(filter(run.request.sets, _SPLITTING), None)
    if (recorded := settled.split) and copies.is_readable:
        name = asked or next((one for one in ("test", "val") if one in (*recorded.ids, *listing.splits)), "")
        splits = recorded.applied(copies)
        held, found = len(recorded.rows.get(name, ())), len(splits[name].rows) if name in splits else 0
        if name in (*recorded.ids, *listing.splits) and not (found or is_other):
            raise InputError(f"None of the run's {name} samples is in its data any more. {cure}")
        if 0 < found < held:
            log.warning(
                "Of the run's %s samples, %s have changed or are gone, and are left out.",
                name,
                f"{held - found:,}",
            )
        if found or not is_other:
            if changed:
                log.warning("The run's own split is scored, whatever %s is.", changed)
            return splits
    drawn = with_held_out(config.data, listing, config.seed, None if settled.is_lenient else copies)
    if (name := _chosen(drawn, asked)) in listing.splits:
        return drawn
    if not (is_same or is_other):
        raise InputError(
            f"The data has changed, and the run has no record of which samples were its {name} split. {cure}"
        )
    if changed or not is_same:
        log.warning("The %s split is drawn anew, so it may hold samples that the run was trained on.", name)
    return drawn


def _listed(run: TrainedRun, root: Path, asked: str | None) -> Listing:
    data, kind = run.config.data, label_kind_of(run.config)
    log.addFilter(_applies_to_scoring)
    try:
        return list_source(data, root, kind, run.settled.is_lenient)
    except InputError:
        # Training needs every class under train/. Scoring needs only its own split.
        names = contents_of(root).folders if data.source == "folder" and root.is_dir() else []
        folders = {split_in(name)[0]: name for name in names if name not in run.interface.classes}
        if (
            name := next((one for one in ([asked] if asked else ["test", "val"]) if one in folders), None)
        ) is None:
            raise
        alone = list_folder(root / folders[name], kind)
        return replace(alone, splits={name: alone.splits["train"]})
    finally:
        log.removeFilter(_applies_to_scoring)


def _applies_to_scoring(notice: logging.LogRecord) -> bool:
    return "nothing to tell apart" not in str(notice.msg)


def _places(found: Sequence[str], known: Sequence[str]) -> Indices:
    """Where each name stands among the known, or -1. Letter case may differ, where that leaves no doubt."""
    if list(found) == list(known):
        return np.arange(len(found))
    folded = [name.casefold() for name in known]
    loose = {name: place for place, name in enumerate(folded) if folded.count(name) == 1 and len(name) > 2}
    exact = {name: place for place, name in enumerate(known)}
    return np.array([exact.get(name, loose.get(name.casefold(), -1)) for name in found], np.int64)


def _unknown(where: object, what: str, name: str, known: Sequence[str]) -> InputError:
    hint = suggestion(name, known) or f"It knows: {join_names(known)}."
    return InputError(f"{where}: has the {what} {name}, which the run was not trained on. {hint}")


def _under_the_runs_classes(split: Split, listing: Listing, known: Sequence[str], root: Path) -> Labels:
    places, labels = _places(listing.classes, known), split.labels
    if listing.label_kind == "classification":
        present = np.unique(labels[split.rows])
        if len(strays := present[places[present] < 0]):
            raise _unknown(root, "class", listing.classes[strays[0]], known)
        return places[labels]
    is_regression = listing.label_kind == "regression"
    for stray in np.flatnonzero(places < 0).tolist():
        if is_regression or labels[split.rows, stray].any():
            raise _unknown(root, "target" if is_regression else "label", listing.classes[stray], known)
    if lacking := [name for place, name in enumerate(known) if place not in places]:
        if is_regression:
            raise InputError(f"{root}: lacks the run's target {lacking[0]}. Add it, or use predict.")
        log.warning(
            "%s: has nothing of %s, which is scored as absent from every sample.", root, join_names(lacking)
        )
    ordered = np.zeros((len(labels), len(known)), np.float32)
    ordered[:, places[places >= 0]] = labels[:, places >= 0]
    return ordered


class _Columns(ArrayStore):
    def __init__(self, whole: ArrayStore, columns: list[int]) -> None:
        self._whole, self._columns = whole, columns
        self.shape, self.holds_images = (len(whole), len(columns)), False

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return self._whole[rows][:, self._columns]

    def name(self, row: int) -> str:
        return self._whole.name(row)


def _in_the_runs_columns(
    inputs: ImageStore | ArrayStore, columns: Sequence[str], steps: Preprocessing, root: Path
) -> ImageStore | ArrayStore:
    if not (columns and steps.columns and isinstance(inputs, ArrayStore)) or tuple(columns) == steps.columns:
        return inputs
    places = {spelt: place for place, name in enumerate(columns) for spelt in (normalize_name(name), name)}
    found = [places.get(name, places.get(normalize_name(name), -1)) for name in steps.columns]
    if -1 in found:
        lacking = steps.columns[found.index(-1)]
        raise InputError(f"{root}: lacks the column {lacking}. The run takes: {join_names(steps.columns)}.")
    return _Columns(inputs, found)


def _from_callable(run: TrainedRun, asked: str | None) -> ScoredData:
    is_other = run.request.sets("data.source", "data.root", "data.args")
    source = source_of(run.config, settled=run.settled)
    before, record = run.record["data"], source.record
    is_same = "built_in" not in before and not fingerprint_differences(before, data_fingerprint(source))
    is_same &= not (record and record.is_exact and record.has_changed)
    if (
        record
        and record.before
        and (gone := {asked or "test"} & record.before.ids.keys() - source.splits.keys())
    ):
        raise InputError(
            f"No sample is left in {gone.pop()} that the run was not trained on. Restore the data."
        )
    name, train, known = _chosen(source.splits, asked), source.splits["train"], run.interface.classes
    data = ScoredData(name, source.splits[name], is_same, shared=source.shared.get(name))
    is_drawn = (
        name == "val" and run.config.data.val_fraction and unwrap_subset(data.dataset) is unwrap_subset(train)
    )
    # With a record, a sample that the run was trained on is never in val.
    if is_drawn and not (is_same or is_other or (record and record.before)):
        problem = "The data has changed, so a val split that is drawn now may hold training samples"
        raise InputError(f"{problem}. Restore the data, or have your source return a val set.")
    found = list(map(str, class_names(train)))
    is_classification = run.config.task.name == "classification"
    if is_classification:
        check_numbering(source.splits)
    # With a target_transform, the user has done the numbering.
    if (
        not (found and known)
        or tuple(found) == known
        or getattr(unwrap_subset(train), "target_transform", None)
    ):
        return data
    places = _places(found, known)
    if (places < 0).any():
        raise _unknown(run.config.data.source, "class", found[int(places.argmin())], known)
    if not is_classification:
        problem = f"gives the classes {join_names(found)}, and the run had {join_names(known)}"
        raise SettingError("data.source", f"{problem}. For this task, give the same, in that order.")
    return replace(data, renumbered=torch.from_numpy(places))


@dataclass(frozen=True)
class Scores:
    weights: Weights
    split: str
    is_the_runs_data: bool
    precision: str
    metrics: dict[str, float]
    # For each class; a user's task has none.
    details: dict[str, Any] | None
    skipped: list[str]
    # As in summary.json.
    copies: dict[str, Any] | None

    def as_record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "checkpoint": self.weights.path.as_posix(),
            "step": self.weights.step,
            "split": self.split,
            "same_data": self.is_the_runs_data,
            "precision": self.precision,
            "metrics": self.metrics,
            "details": self.details,
            "skipped": self.skipped,
            "copies": self.copies,
        }


def evaluate(request: InferenceRequest, split: str | None = None) -> Scores:
    with opened(request, ALL_CODE) as run:
        config, device = run.config, run.device
        data, precision = scored_data(run, split), _precision(run, device)
        model, task = run.model_and_task(precision, device)
        # Another layout would round otherwise than the run did.
        choose_layout(model, config, device)
        if _is_the_runs_task(run):
            saved = run.weights if run.names_weights else with_final_task(run.folder, run.weights)
            load_task(task, saved.task, device)
            load_task_weights(task, saved.task_weights)
        skips = config.data.on_error == "skip"
        evaluator = Evaluator(
            task, MixedPrecision(precision, device), Ranks(device), config.seed, None, skips
        )
        # Under any other name than train, a split is read whole and in order.
        name = "val" if data.split == "val" else "test"
        arguments = loader_arguments(config, DataSplits({name: data.dataset}), name, device.type == "cuda")
        skipped: list[str] = []
        with (
            closing(PlatformAgnosticDataLoader(**arguments)) as loader,
            closing(ProgressLine(sys.stderr)) as line,
            tf32_flags(precision),
        ):
            parts = _watched(loader, data, skipped, line)
            metrics = evaluator.score(model, data.split, parts, names=sample_namer(loader))
            skipped += evaluator.skipped
            copies = None
            if data.shared:
                warn_of_duplicates(data.split, *data.shared)
                copies = score_without_duplicates(
                    evaluator, model, config, device, data.split, data.dataset, data.shared.is_copy
                )
        details = evaluator.details.get(data.split)
        return Scores(run.weights, data.split, data.is_the_runs, precision, metrics, details, skipped, copies)


def _is_the_runs_task(run: TrainedRun) -> bool:
    names = (
        name.rpartition(":")[2] for name in (run.config.task.name, run.record["settings"]["task"]["name"])
    )
    return len(set(names)) == 1


def _precision(run: TrainedRun, device: torch.device) -> Precision:
    """The run's own, unless this machine would have to emulate it."""
    own = run.config.training.precision
    was_on = run.record["starts"][-1]["platform"]["device"]
    was_chosen_for_here = "training.precision" not in run.record["auto"] and was_on == device.type
    if own in ("auto", "fp32") or was_chosen_for_here or run.request.sets("training.precision"):
        return choose_precision(own, device)
    if is_native(own, device):
        return own
    log.warning(
        "The run was scored in %s, which is not native here. In fp32, figures may differ a little.", own
    )
    return "fp32"


def _watched(
    parts: Iterable[MicroBatch], data: ScoredData, skipped: list[str], line: ProgressLine
) -> Iterator[MicroBatch]:
    done, total = 0, size_of(data.dataset)
    for batch, share in parts:
        for name, fault in share.skipped:
            skipped.append(name)
            if len(skipped) <= MOST_TOLD:
                line.say(escape_control(f"Skipped {fault}"))
        if data.renumbered is not None:
            inputs, labels = inputs_and_labels(batch)
            batch = inputs, data.renumbered.to(labels.device)[labels.long()]
        yield MicroBatch(batch, share)
        done += share.samples
        if line.due:
            line.show("Scoring", done, total, f"{done:,} samples")
