"""A run owns its split: it records the samples, and tells of copies that spoil a score."""

import logging
from contextlib import closing, suppress
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.config.schema import Config
from framework.data.preprocessing import Preprocessing
from framework.data.recorded_split import RecordedSplit
from framework.data.settled import NEW, Settled
from framework.data.sources import Source, SplitToRecord, subset
from framework.engine.evaluation import Evaluator
from framework.engine.events import Event
from framework.host.errors import SettingError
from framework.loader.loader import PlatformAgnosticDataLoader
from framework.workflows.loaders import loader_arguments
from framework.workflows.run_folder import RunFolder

# More than this is read beside training.
MOST_BYTES_FIRST = 2**28
log = logging.getLogger("crosstrain")


def settled_by(folder: RunFolder) -> Settled:
    record, preprocessing = folder.record() or {}, None
    if "data" not in record:
        return NEW
    with suppress(LookupError, TypeError, AttributeError):
        preprocessing = Preprocessing.from_record(record["interface"]["preprocessing"])
    return Settled(record["data"].get("rules", 1), preprocessing, RecordedSplit.read(folder.path))


class SplitRecorder:
    """A report that writes the record, once every sample has been read."""

    def __init__(self, record: SplitToRecord | None) -> None:
        self._record = record if record and (record.before is None or record.has_changed) else None
        self._thread: Thread | None = None
        self._error: Exception | None = None

    def on_start(self, event: Event) -> None:
        if (record := self._record) is None:
            return

        def write() -> None:
            try:
                RecordedSplit.of(record.copies, record.splits, record.before).save(event.run.dir)
            except Exception as error:
                self._error = error

        if record.copies.bytes_to_read <= MOST_BYTES_FIRST:
            write()
            self.wait()
        else:
            self._thread = Thread(target=write, name="digests", daemon=True)
            self._thread.start()

    def on_log(self, _: Event) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        if self._thread and self._thread.is_alive():
            log.warning("Reading the rest of the data, to record the split.")
            self._thread.join()
        if self._error:
            raise self._error


def tell_of_copies(split: str, is_copy: Any, example: str) -> None:
    share = f"{int(is_copy.sum()):,} of the {len(is_copy):,} samples in `{split}`"
    log.warning(
        "%s are copies of others, so its score is too good: %s. It is also scored without them.",
        share,
        example,
    )


def without_copies(
    evaluator: Evaluator,
    model: nn.Module,
    config: Config,
    device: torch.device,
    split: str,
    dataset: Any,
    is_copy: Any,
) -> dict[str, Any]:
    """How many copies there are, and the metrics of the other samples."""
    metrics, kept = {}, (evaluator.details, evaluator.mistakes)
    if not is_copy.all():
        # Under any other name than train, a split is read whole and in order.
        name, rest = "val" if split == "val" else "test", subset(dataset, np.flatnonzero(~is_copy))
        arguments = loader_arguments(config, Source({name: rest}), name, device.type == "cuda")
        evaluator.details, evaluator.mistakes = {}, {}
        try:
            with closing(PlatformAgnosticDataLoader(**arguments)) as loader:
                metrics = evaluator.score(model, split, loader)
        except SettingError:
            # None of them can be read, and all have been counted as skipped.
            if config.data.on_error != "skip":
                raise
        finally:
            evaluator.details, evaluator.mistakes = kept
    return {"count": int(is_copy.sum()), "metrics": metrics}
