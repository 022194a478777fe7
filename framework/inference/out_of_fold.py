"""Writes oof.csv: each sample's prediction by the model of the fold that held it out."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.dataset import BuiltInDataset, inputs_and_labels
from framework.data.image_files import ImageFiles
from framework.data.listing import Indices
from framework.data.source import DataSplits
from framework.engine.device_transform import DeviceTransform
from framework.engine.prefetch import sample_namer
from framework.host.errors import InputError, short_error
from framework.host.files import remove_file, write_atomically
from framework.inference.evaluate import rows_of
from framework.inference.load import ALL_CODE, InferenceRequest, TrainedRun, open_run
from framework.inference.model_inputs import origin_of
from framework.inference.outputs import Decoder, Formatter, Record, SampleOrigin, Wanted, output_kind
from framework.inference.predict import forward_of, predicting
from framework.runs.loaders import device_loader, source_of

log = logging.getLogger("crosstrain")

_ROWS_AT_ONCE = 4096
# As in table.csv:2 or data.npz[x], row 0.
_FILE_AND_ROW = re.compile(r"(.+?)(?::|(?:\[[^]]*\])?, row )(\d+)", re.DOTALL)


def write_out_of_fold(runs: Sequence[Path], target: Path) -> None:
    """`runs` are in the order of the folds. If a user's code gives no such rows, it only warns."""
    parts: list[tuple[Indices, Indices, Tensor, Tensor]] = []
    for fold, path in enumerate(runs):
        with open_run(InferenceRequest(str(path)), ALL_CODE) as run:
            # Every sample gets a row, and is read as `predict` reads it.
            vars(run.config.data).update(limit=None, overfit=False, cache=None)
            dataset = source_of(run.config, run.signature.preprocessing, run.recorded_data).splits["val"]
            try:
                for rows, outputs, labels in _predict_val(run, dataset):
                    parts.append((rows, np.full(len(rows), fold), outputs, labels))
            except Exception as error:
                if not (run.config.task.is_callable or run.config.data.is_callable):
                    raise
                reason = str(error) if isinstance(error, InputError) else short_error(error)
                log.warning("%s is not written. %s", target.name, reason)
                remove_file(target)
                return
    _write(run, dataset, parts, target)


def _predict_val(run: TrainedRun, dataset: Any) -> Iterator[tuple[Indices, Tensor, Tensor]]:
    """For each batch: the samples' rows in the data, the model's outputs, and the labels."""
    config, rows = run.config.model_copy(deep=True), rows_of(dataset)
    if run.signature.label_kind is None:
        raise InputError("Only your task knows how to call the model on your data, and what it answers.")
    if not config.data.is_callable:
        # `forward_of` applies them.
        vars(config.data).update(collate=None, collate_args={}, device_transform=None)
    elif config.data.collate or config.data.device_transform:
        # It may sort or mix a batch.
        vars(config.training).update(batch_size=1, accumulation_steps=1)
    loader = device_loader(config, DataSplits({"val": dataset}), "val", DeviceTransform(config, run.device))
    forward = forward_of(run)
    with closing(loader), predicting(run):
        names = sample_namer(loader)
        for batch, info in loader:
            drawn = rows[info.position :][: info.samples + len(info.skipped)]
            if info.samples and info.skipped:
                drawn = drawn[np.isin(names(info._replace(samples=len(drawn), skipped=())), names(info))]
            if info.samples:
                inputs, labels = inputs_and_labels(batch)
                outputs = forward(inputs, config.data.source)
                # Copies, as the loader uses a batch's memory again.
                yield drawn, outputs[: len(drawn)].clone(), labels[: len(drawn)].to("cpu", copy=True)


def _write(run: TrainedRun, dataset: Any, parts: list[Any], target: Path) -> None:
    rows, folds, outputs, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    kind = output_kind(run, outputs.shape[1])
    decoder = Decoder(run, outputs.shape[1], Wanted(probabilities=kind in ("classification", "multilabel")))
    names = run.signature.classes if kind is None else decoder.names
    formatter, order = Formatter("csv", has_rows=False, is_file=True), np.argsort(rows, kind="stable")
    with write_atomically(target) as file:
        for start in range(0, len(order), _ROWS_AT_ONCE):
            chosen, predictions = order[start : start + _ROWS_AT_ONCE], []
            for index, record in zip(chosen, decoder.records(torch.from_numpy(outputs[chosen])), strict=True):
                origin = _origin(dataset, int(rows[index]))
                truth = _truth(run.signature.label_kind, names, labels[index])
                predictions.append((origin, {**record, "out_of_fold": {"fold": int(folds[index]), **truth}}))
            file.write(formatter.format(predictions).encode("utf-8", "backslashreplace"))


def _origin(dataset: Any, row: int) -> SampleOrigin:
    if not isinstance(dataset, BuiltInDataset):
        return SampleOrigin(row=row)
    origin = origin_of(dataset.inputs, row, Path())
    if isinstance(dataset.inputs, ImageFiles):
        return origin
    # The store may join several files, which only its names tell apart.
    found = _FILE_AND_ROW.fullmatch(dataset.inputs.name(row))
    return origin._replace(file=found and found[1].replace(os.sep, "/"), row=int(found[2]) if found else row)


def _truth(kind: str | None, names: Sequence[str], label: Any) -> Record:
    if kind == "classification":
        # A user's label may be a row of probabilities, or -100 for none.
        index = int(label.argmax() if label.ndim else label)
        return {"true_label": names[index] if index >= 0 else None}
    values = dict(zip(names, label.reshape(-1), strict=True))
    if kind == "multilabel":
        return {"true_labels": ";".join(name for name, value in values.items() if value >= 0.5)}
    return {f"true_{name}": value for name, value in values.items()}
