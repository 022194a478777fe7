"""`crosstrain evaluate`: scores a trained run on a split of its own data, or on other data."""

import json
import logging
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from framework.data.batching import MicroBatch
from framework.data.dataset import (
    BuiltInDataset,
    check_numbering,
    class_names,
    inputs_and_labels,
    unwrap_subset,
)
from framework.data.duplicates import DuplicateFinder, LeakedSamples
from framework.data.fingerprint import data_fingerprint, fingerprint_differences
from framework.data.image_files import contents_of
from framework.data.listing import (
    Indices,
    Labels,
    Listing,
    Split,
    cache_of,
    join_names,
    size_of,
    split_in,
)
from framework.data.preprocessing import Preprocessing, prepared
from framework.data.source import DataSplits, list_source, with_usual_names
from framework.data.sources.folder import list_folder
from framework.data.splits import RecordedSplit, with_held_out
from framework.engine.device_transform import DeviceTransform
from framework.engine.distributed import Ranks
from framework.engine.evaluator import Evaluator
from framework.engine.precision import (
    MixedPrecision,
    Precision,
    choose_layout,
    choose_precision,
    is_native,
    tf32_flags,
)
from framework.engine.prefetch import sample_namer
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import is_address, local_path
from framework.host.system import os_name
from framework.host.terminal import ProgressLine
from framework.inference.ensemble import Ensemble
from framework.inference.load import ALL_CODE, OUT_OF_FOLD, InferenceRequest, TrainedRun
from framework.inference.model_inputs import check_inputs_fit
from framework.report.console import escape_control
from framework.runs.loaders import (
    device_loader,
    label_kind_of,
    score_without_duplicates,
    source_of,
    warn_of_duplicates,
)
from framework.runs.resume import Weights

log = logging.getLogger("crosstrain")

_FORMAT = 1
_MAX_SKIPS_SHOWN = 10
# Overriding one of these may mean other data than the run's.
_DATA_SETTINGS = ("data.source", "data.args", "data.root")
_SPLIT_SETTINGS = ("seed", "data.val_fraction", "data.test_fraction", "data.folds", "data.fold")
_RESTORE_HINT = "Restore the data, or name data that it was not trained on with data.root=PATH."


@dataclass(frozen=True)
class Scores:
    """The result of `evaluate`."""

    weights: Weights
    split: str
    is_the_runs_data: bool
    precision: str
    metrics: dict[str, float]
    # Figures for each class; a user's task has none.
    details: dict[str, Any] | None
    skipped: list[str]
    # The number of duplicates of training samples, and the metrics without them, as in summary.json.
    copies: dict[str, Any] | None
    # The checkpoint and the step of each model, if those of several folds were averaged.
    folds: Sequence[tuple[Path, int]] = ()

    def as_record(self) -> dict[str, Any]:
        intervals = (self.details or {}).get("intervals", {})
        record = {
            "format": _FORMAT,
            "checkpoint": self.weights.path.as_posix(),
            "step": self.weights.step,
            "split": self.split,
            "same_data": self.is_the_runs_data,
            "precision": self.precision,
            "metrics": self.metrics,
            "intervals": {f"{self.split}/{name}": ends for name, ends in intervals.items()},
            "details": self.details,
            "skipped": self.skipped,
            "copies": self.copies,
        }
        if self.folds:
            folds = [{"checkpoint": path.as_posix(), "step": step} for path, step in self.folds]
            record |= {"checkpoint": None, "step": None, "folds": folds}
        # JSON has no NaN or infinity.
        return dict(json.loads(json.dumps(record), parse_constant=lambda _: None))


@dataclass
class _EvalData:
    split: str
    dataset: Any
    is_the_runs: bool
    # Its samples that the run was trained or validated on.
    leaked: LeakedSamples | None
    # The run's index for each class of a user's dataset, if they differ.
    class_map: Tensor | None = None


def evaluate(request: InferenceRequest, split: str | None = None) -> Scores:
    """Score a run, or the mean of the folds' models, on `split`; by default test, or else val."""
    ensemble, first_rows = Ensemble(request), None
    for member in ensemble.requests:
        with ensemble.open(member, ALL_CODE) as run:
            if run.config.data.is_callable:
                data = _callable_data(run, split)
            else:
                data = _built_in_data(run, split, ensemble.has_folds)
            if ensemble.has_folds:
                rows = rows_of(data.dataset)
                first_rows = rows if first_rows is None else first_rows
                _check_unseen(run, data, ensemble, np.array_equal(rows, first_rows))
            scores = _score(run, data, ensemble)
    return replace(scores, folds=ensemble.checkpoints) if ensemble.has_folds else scores


def rows_of(dataset: Any) -> Indices:
    """The place of each sample in the data that its split was taken from."""
    if isinstance(dataset, BuiltInDataset):
        return dataset.rows
    return np.asarray(dataset.indices) if isinstance(dataset, Subset) else np.arange(size_of(dataset) or 0)


def _check_unseen(run: TrainedRun, data: _EvalData, ensemble: Ensemble, is_same_for_all: bool) -> None:
    """One fold's val set is what the other folds were trained on."""
    is_other = not data.is_the_runs and (
        run.request.sets(*_DATA_SETTINGS) or "data.source" in run.request.names
    )
    if data.split == "train" or (data.split == "val" and not (is_other and is_same_for_all)):
        problem = f"each fold's val set trained the other models, so their mean has no {data.split} score"
        hint = f"Score a test set, or other data with data.root=PATH. For val, see {OUT_OF_FOLD} there."
        raise InputError(f"{ensemble.path}: {problem}. {hint}")
    if not is_same_for_all:
        raise ensemble.cannot_average(f"they have different {data.split} sets")


def _score(run: TrainedRun, data: _EvalData, ensemble: Ensemble) -> Scores:
    config, device, precision = run.config, run.device, _precision(run)
    # As in `predict`, each fold's views are averaged before the folds are, which the task can't do.
    if tta := run.tta if ensemble.has_folds else None:
        config.task.args |= {"tta": None, "tta_on_val": False}
    model, task = run.build(device)
    model = run.with_weights(model, precision).to(device)
    # Another memory format would round otherwise than the run did.
    choose_layout(model, config, device)
    run.restore_task(task, device)
    amp, skips = MixedPrecision(precision, device), config.data.on_error == "skip"
    monitor, datasets = config.training.monitor, {data.split: data.dataset}
    evaluator = Evaluator(
        task, amp, Ranks(device), config.seed, None, skips, monitor, datasets, bool(config.data.collate)
    )
    # Under any other name than train, a split is read whole and in order.
    name = "val" if data.split == "val" else "test"
    transform = DeviceTransform(config, device)
    with (
        closing(device_loader(config, DataSplits({name: data.dataset}), name, transform)) as loader,
        closing(ProgressLine(sys.stderr)) as progress,
        tf32_flags(precision),
    ):

        def score(skipped: list[str]) -> dict[str, float]:
            batches = _batches(loader, data, skipped, progress)
            return evaluator.score(model, data.split, batches, names=sample_namer(loader))

        of_views, skipped, copies = {}, list[str](), None
        if tta:
            with ensemble.averaging(run, model, tta):
                of_views[f"{data.split}/tta_accuracy"] = score([])[f"{data.split}/accuracy"]
        with ensemble.averaging(run, model):
            metrics = score(skipped) | of_views
            skipped += evaluator.skipped
            if data.leaked:
                warn_of_duplicates(data.split, *data.leaked)
                copies = score_without_duplicates(
                    evaluator, model, config, transform, data.split, data.dataset, data.leaked.is_copy
                )
    details = evaluator.details.get(data.split)
    return Scores(run.weights, data.split, data.is_the_runs, precision, metrics, details, skipped, copies)


def _precision(run: TrainedRun) -> Precision:
    """The run's own, unless this machine would have to emulate it."""
    own, device = run.config.training.precision, run.device
    trained_on = run.record["starts"][-1]["platform"]["device"]
    was_chosen_for_here = "training.precision" not in run.record["auto"] and trained_on == device.type
    if own in ("auto", "fp32") or was_chosen_for_here or run.request.sets("training.precision"):
        return choose_precision(own, device)
    if is_native(own, device):
        return own
    log.warning("The run was scored in %s, which is not native here. In fp32, scores may differ a bit.", own)
    return "fp32"


def _batches(
    loader: Iterable[MicroBatch], data: _EvalData, skipped: list[str], progress: ProgressLine
) -> Iterator[MicroBatch]:
    """The loader's batches with the run's class indices. Shows progress, and adds to `skipped`."""
    done, total = 0, size_of(data.dataset)
    for batch, share in loader:
        for name, error in share.skipped:
            skipped.append(name)
            if len(skipped) <= _MAX_SKIPS_SHOWN:
                progress.say(escape_control(f"Skipped {error}"))
        if data.class_map is not None:
            inputs, labels = inputs_and_labels(batch)
            batch = inputs, data.class_map.to(labels.device)[labels.long()]
        yield MicroBatch(batch, share)
        done += share.samples
        if progress.due:
            progress.show("Scoring", done, total, f"{done:,} samples")


# Steps for any source


def _choose_split(splits: Mapping[str, Any], asked: str | None) -> str:
    name = asked or _default_split(splits)
    if name is None:
        raise InputError("The data has no test or val split. To score the training set, pass --split train.")
    if name not in splits:
        raise InputError(f"argument --split {name}: the data has no such split. It has: {', '.join(splits)}.")
    return name


def _default_split(names: Collection[str | None]) -> str | None:
    return next((name for name in ("test", "val") if name in names), None)


def _match_classes(
    found: Sequence[str], known: Sequence[str], used: Iterable[int], where: object, noun: str = "class"
) -> Indices:
    """The index in `known` of each name in `found`, or -1. Those at the indices `used` must be known."""
    if list(found) == list(known):
        return np.arange(len(found))
    # Letter case may differ, where that leaves no doubt.
    folded = [name.casefold() for name in known]
    loose = {name: index for index, name in enumerate(folded) if folded.count(name) == 1 and len(name) > 2}
    exact = {name: index for index, name in enumerate(known)}
    indices = np.array([exact.get(name, loose.get(name.casefold(), -1)) for name in found], np.int64)
    if unknown := [found[index] for index in used if indices[index] < 0]:
        hint = suggestion(unknown[0], known) or f"It knows: {join_names(known)}."
        raise InputError(f"{where}: has the {noun} {unknown[0]}, which the run was not trained on. {hint}")
    return indices


# A user's source, which makes its own splits


def _callable_data(run: TrainedRun, asked: str | None) -> _EvalData:
    given = run.request.objects.get("data.source", dict)()
    if isinstance(given, Mapping) and given and "train" not in given:
        # Datasets that were passed only to be scored need no training set beside them.
        splits = with_usual_names(given)
        dataset = splits[name := _choose_split(splits, asked)]
        return _EvalData(name, dataset, False, None, _class_map(run, DataSplits({"train": dataset})))
    source = source_of(run.config, recorded=run.recorded_data)
    before, record = run.record["data"], source.record
    now = data_fingerprint(source)
    is_same = ("built_in" in before) == ("built_in" in now) and not fingerprint_differences(before, now)
    is_same &= not (record and record.is_exact and record.has_changed())
    recorded, wanted = record and record.before, asked or "test"
    if recorded and wanted in recorded.ids and wanted not in source.splits:
        raise InputError(f"No sample is left in {wanted} that the run was not trained on. Restore the data.")
    name = _choose_split(source.splits, asked)
    dataset, train = source.splits[name], source.splits["train"]
    is_part_of_train = unwrap_subset(dataset) is unwrap_subset(train)
    is_drawn = name == "val" and (run.config.data.val_fraction or run.config.data.folds) and is_part_of_train
    # With a recorded split, a sample that the run was trained on is never in val.
    if is_drawn and not (is_same or recorded or run.request.sets(*_DATA_SETTINGS)):
        problem = "The data has changed, so a val split that is drawn now may hold training samples"
        raise InputError(f"{problem}. Restore the data, or have your source return a val set.")
    return _EvalData(name, dataset, is_same, source.leaked.get(name), _class_map(run, source))


def _class_map(run: TrainedRun, source: DataSplits) -> Tensor | None:
    train, known = source.splits["train"], run.signature.classes
    found = tuple(map(str, class_names(train)))
    is_classification = run.config.task.name == "classification"
    if is_classification:
        check_numbering(source.splits)
    # With a target_transform, the user has done the numbering.
    if not (found and known) or found == known or getattr(unwrap_subset(train), "target_transform", None):
        return None
    indices = _match_classes(found, known, range(len(found)), run.config.data.source)
    if not is_classification:
        problem = f"gives the classes {join_names(found)}, and the run had {join_names(known)}"
        raise SettingError("data.source", f"{problem}. For this task, give the same, in that order.")
    return torch.from_numpy(indices)


# A built-in source, which gets the run's preprocessing, classes and split


def _built_in_data(run: TrainedRun, asked: str | None, is_a_fold: bool) -> _EvalData:
    preprocessing, classes = run.signature.preprocessing, run.signature.classes
    if preprocessing is None:
        problem = "is built in, but the run's own source did its preprocessing, which is not known"
        raise SettingError("data.source", f"{problem}. Name a callable that prepares the data alike.")
    root, is_other = _data_root(run)
    listing = _list_data(run, root, asked, is_other)
    _check_white(listing, preprocessing, root)
    finder = DuplicateFinder(listing, cache_of(run.config.data))
    recorded = run.recorded_data.split if finder.is_readable else None
    is_same = listing.fingerprint == run.record["data"].get("built_in")
    is_same &= recorded is None or finder.digest() == recorded.digest

    splits = listing.splits
    if "train" in splits and (is_same or not is_other or (asked and asked not in splits)):
        restored = _restore_splits(run, recorded, finder, asked, is_other) if recorded else None
        splits = _redraw_splits(run, finder, asked, is_same, is_other) if restored is None else restored
    elif list(splits) == ["train"] and not asked:
        # Other data that has no splits is scored whole.
        asked, splits = "all", {"all": splits["train"]}
    name = _choose_split(splits, asked)
    split = splits[name]

    inputs = prepared(split.inputs, preprocessing)
    check_inputs_fit(inputs, preprocessing, root)
    labels = _relabel(split, listing, classes, root)
    kind, groups = listing.label_kind, listing.groups_of(split)
    dataset = BuiltInDataset(inputs, labels, split.rows, classes, kind, preprocessing, groups=groups)
    leaked = None
    if name != "train" and is_same:
        leaked = finder.leaked(splits).get(name)
    elif name != "train" and recorded:
        seen = recorded.was_in(finder, split, ["train", "val"] if name == "test" or is_a_fold else ["train"])
        if seen.any():
            leaked = LeakedSamples(seen, f"the run has met {dataset.name(int(seen.argmax()))}")
    return _EvalData(name, dataset, is_same, leaked)


def _data_root(run: TrainedRun) -> tuple[Path | str, bool]:
    """Where the data is, and whether the user has named other data than the run's."""
    config, sets = run.config, run.request.sets
    given = config.training.platform_settings.here.data_root or config.data.root
    root, trained_on = local_path(given), local_path(run.record["settings"]["data"]["root"])
    is_elsewhere = root.resolve() != trained_on.resolve() or not (is_address(given) or root.exists())
    sets_root = sets("data.root", f"training.platform_settings.{os_name()}.data_root")
    return given if is_address(given) else root, sets("data.source", "data.args") or (
        sets_root and is_elsewhere
    )


def _list_data(run: TrainedRun, root: Path | str, asked: str | None, is_other: bool) -> Listing:
    data, kind = run.config.data, label_kind_of(run.config)
    log.addFilter(_applies_to_scoring)
    how = root, kind, run.recorded_data.is_lenient, run.signature.preprocessing
    try:
        return list_source(data, *how)
    except InputError as error:
        # Another hospital names its files and columns otherwise.
        if is_other and data.group and not run.request.sets("data.group"):
            with suppress(InputError):
                listing = list_source(data.model_copy(update={"group": None}), *how)
                log.warning("%s: data.group finds no groups, so each sample counts as independent.", root)
                return listing
        if isinstance(root, str):
            raise
        # Only now, as a source may download its data, or need no root.
        if not (is_other or os.path.exists(root)):  # noqa: PTH110 - never raises
            hint = "Say where it is now, or name other data, with data.root=PATH."
            raise InputError(f"{error}\n{root}: the run's data is not there. {hint}") from None
        # Training needs every class under train/. Scoring needs only its own split.
        names = contents_of(root).folders if data.source == "folder" and root.is_dir() else []
        folders = {split_in(name)[0]: name for name in names if name not in run.signature.classes}
        split = asked or _default_split(folders)
        if split is None or split not in folders:
            raise
        alone = list_folder(root / folders[split], kind)
        return replace(alone, splits={split: alone.splits["train"]})
    finally:
        log.removeFilter(_applies_to_scoring)


def _applies_to_scoring(record: logging.LogRecord) -> bool:
    """Drop the warning about a folder with one class, which is a problem only for training."""
    return not hasattr(record, "training_only")


def _restore_splits(
    run: TrainedRun, recorded: RecordedSplit, finder: DuplicateFinder, asked: str | None, is_other: bool
) -> dict[str, Split] | None:
    """The splits that the run recorded. None for other data that has no sample of the wanted one."""
    names = {*recorded.ids, *finder.listing.splits}
    name = asked or _default_split(names) or ""
    splits = recorded.apply(finder)
    expected, found = len(recorded.rows.get(name, ())), len(splits[name].rows) if name in splits else 0
    if not found and is_other:
        return None
    if not found and name in names:
        raise InputError(f"None of the run's {name} samples is in its data any more. {_RESTORE_HINT}")
    if 0 < found < expected:
        lost = f"{expected - found:,}"
        log.warning("Of the run's %s samples, %s have changed or are gone, and are left out.", name, lost)
    if key := next(filter(run.request.sets, _SPLIT_SETTINGS), None):
        log.warning("The run's own split is scored, whatever %s is.", key)
    return splits


def _redraw_splits(
    run: TrainedRun, finder: DuplicateFinder, asked: str | None, is_same: bool, is_other: bool
) -> dict[str, Split]:
    """Hold out val and test from the seed, as training did. Only the same data gives the same splits."""
    config, listing, is_lenient = run.config, finder.listing, run.recorded_data.is_lenient
    splits = with_held_out(config.data, listing, config.seed, None if is_lenient else finder)
    name = _choose_split(splits, asked)
    if name in listing.splits:
        return splits
    if not (is_same or is_other):
        problem = f"The data has changed, and the run has no record of which samples were its {name} split"
        raise InputError(f"{problem}. {_RESTORE_HINT}")
    if not is_same or run.request.sets(*_SPLIT_SETTINGS):
        log.warning("The %s split is drawn anew, so it may hold samples that the run was trained on.", name)
    return splits


def _relabel(split: Split, listing: Listing, known: Sequence[str], root: Path | str) -> Labels:
    """The split's labels, numbered or ordered as the run's classes are."""
    found, labels = listing.classes, split.labels
    if listing.label_kind == "classification":
        return _match_classes(found, known, np.unique(labels[split.rows]), root)[labels]
    is_regression = listing.label_kind == "regression"
    used = (index for index in range(len(found)) if is_regression or labels[split.rows, index].any())
    indices = _match_classes(found, known, used, root, "target" if is_regression else "label")
    if missing := [name for index, name in enumerate(known) if index not in indices]:
        if is_regression:
            raise InputError(f"{root}: lacks the run's target {missing[0]}. Add it, or use predict.")
        names = join_names(missing)
        log.warning("%s: has nothing of %s, which is scored as absent from every sample.", root, names)
    ordered = np.zeros((len(labels), len(known)), np.float32)
    ordered[:, indices[indices >= 0]] = labels[:, indices >= 0]
    return ordered


def _check_white(listing: Listing, preprocessing: Preprocessing, root: Path | str) -> None:
    if listing.white != preprocessing.white:
        problem = f"its white is {listing.white}, and the run's was {preprocessing.white}"
        raise InputError(f"{root}: {problem}. Use predict.")
