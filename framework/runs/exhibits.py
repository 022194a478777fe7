"""The samples that report.html and TensorBoard show, and writing both as a run ends."""

import logging
import math
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image

from framework.data.dataset import class_names
from framework.data.source import DataSplits
from framework.engine.debug import KeptBatch, SamplePreview
from framework.engine.devices import seeded_on
from framework.engine.evaluator import MAX_VISUALIZED, Mistake
from framework.engine.prefetch import sample_namer
from framework.engine.trainer import Trainer
from framework.host.errors import RunError, is_users_file
from framework.host.files import local_path
from framework.host.resources import usable_cpus
from framework.report.console import Captions
from framework.report.html import write_report
from framework.report.pictures import as_uri, contact_sheet, to_picture, to_thumbnails
from framework.report.run_files import EXHIBITS, REPORT, is_users_report, redact, write_json
from framework.report.tensorboard import TensorBoardReport
from framework.runs.run_dir import RunFolder, error_line

log = logging.getLogger("crosstrain")
_EXHIBITS_FORMAT = 1
_MAX_CHARACTERS = 2000
# A picture, a text, or both.
_Shown = tuple[Image.Image | None, str]


def report_on_run(trainer: Trainer, source: DataSplits) -> None:
    """Runs on the main rank alone, after summary.json is written and before the `end` event."""
    exhibits, errors = _Exhibits(trainer, source), []
    for step in (
        exhibits.visualize,
        exhibits.store,
        lambda: _write_page(trainer.run.dir),
        exhibits.show_in_tensorboard,
    ):
        try:
            step()
        except Exception as error:
            errors.append(str(error) if isinstance(error, RunError) else error_line(error))
    if errors:
        log.warning("The run's report is missing or incomplete. %s", errors[0])


def _write_page(folder: Path) -> None:
    if is_users_report(page := folder / REPORT):
        hint = "`crosstrain report RUN --output FILE` writes another."
        raise RunError(f"{page}: is not a report of Crosstrain's, so it was left alone. {hint}")
    write_report([folder], page)


class _Exhibits:
    """The first batch, the worst mistakes and what the task's `visualize` gives, as pictures and captions."""

    def __init__(self, trainer: Trainer, source: DataSplits) -> None:
        self._trainer, self._source, self._config = trainer, source, trainer.run.config
        known = source.facts.get("preprocessing", {})
        self._preprocessing = known if known.get("kind") == "image" else None
        # By TensorBoard's tag: pictures, and the lines below each.
        self._galleries: dict[str, tuple[list[Image.Image], list[list[str]]]] = {}
        self._visualized: dict[str, list[_Shown]] = {}

    def visualize(self) -> None:
        """Only now that all is scored and saved, so that nothing it does can change the result."""
        trainer, failures = self._trainer, []
        # In an unfinished run, the outputs may come from earlier weights.
        scored = trainer.evaluator.kept if trainer.run.summary["status"] == "finished" else {}
        for split, batches in {"train": trainer.preview.kept, **scored}.items():
            try:
                with seeded_on(trainer.run.device, self._config.seed), torch.no_grad():
                    samples = (one for kept in batches for one in self._samples_of(kept))
                    if shown := list(map(_as_shown, islice(samples, MAX_VISUALIZED))):
                        self._visualized[split] = shown
            except Exception as error:
                failures.append(f"on the {split} set{_users_line(error)}. {error_line(error)}")
        if failures:
            raise RunError(f"The task's visualize failed {failures[0]}")

    def _samples_of(self, kept: KeptBatch) -> Iterator[Any]:
        visualize = self._trainer.task_members.visualize
        assert visualize is not None
        if kept.error:
            raise ValueError(f"The batch or its outputs can't be copied ({kept.error}).")
        found = visualize(kept.batch, kept.outputs)
        if isinstance(found, str | dict | Image.Image) or (
            torch.is_tensor(found) and len(found) < kept.samples
        ):
            raise TypeError(
                f"It returned one {type(found).__name__}. Return a list, with an entry for each sample."
            )
        return islice(() if found is None else found, kept.samples)

    def store(self) -> None:
        trainer, summary = self._trainer, self._trainer.run.summary
        kind = self._source.facts.get("label_kind", self._config.task.name)
        captions = Captions(kind, list(map(str, class_names(self._source.splits["train"]))))
        # In an unfinished run, the mistakes may come from earlier weights.
        found = trainer.evaluator.mistakes if summary["status"] == "finished" else {}
        mistakes = {split: self._mistakes(split, each, captions) for split, each in sorted(found.items())}
        exhibits = {"starts": summary["starts"], "batch": self._batch(captions), "mistakes": mistakes}
        exhibits["visualized"] = {
            split: [{"picture": picture and as_uri(picture), "text": text} for picture, text in shown]
            for split, shown in self._visualized.items()
        }
        machine = {"usable_cpus": usable_cpus(), "memory_bytes": psutil.virtual_memory().total}
        write_json(trainer.run.dir / EXHIBITS, {"format": _EXHIBITS_FORMAT, **exhibits, "machine": machine})

    def show_in_tensorboard(self) -> None:
        # A run with no results may yet give up its folder.
        if not RunFolder(self._trainer.run.dir).has_results:
            return
        images, texts = {tag: contact_sheet(*sheet) for tag, sheet in self._galleries.items()}, {}
        for split, shown in self._visualized.items():
            tag = "batch" if split == "train" else f"predictions/{split}"
            if pictures := [picture for picture, _ in shown if picture]:
                lines = [[*text.splitlines(), "", ""][:2] for picture, text in shown if picture]
                images[tag] = contact_sheet(pictures, lines, is_large=True)
            if any(text for _, text in shown):
                texts[f"{tag}/text"] = [text for _, text in shown]
        for report in self._trainer.reports if images or texts else ():
            if isinstance(report, TensorBoardReport):
                report.show(self._trainer.progress.step, images, texts)

    def _pictures(self, previews: list[SamplePreview]) -> list[Image.Image]:
        """A picture for each sample, or none if any of them is no image."""
        planes = [preview.planes for preview in previews if preview.planes is not None]
        return to_thumbnails(planes, self._preprocessing) if len(planes) == len(previews) else []

    def _batch(self, captions: Captions) -> dict[str, Any] | None:
        preview = self._trainer.preview
        if not preview.fields:
            return None
        pictures = [] if "train" in self._visualized else self._pictures(preview.images)
        labels = [""] * len(pictures)
        if preview.labels is not None and len(preview.labels) == len(pictures):
            labels = [captions.label(label) for label in preview.labels]
        if pictures:
            self._galleries["batch"] = pictures, [[*label.split(" + "), ""][:2] for label in labels]
        samples = [
            {"picture": as_uri(one), "label": text} for one, text in zip(pictures, labels, strict=True)
        ]
        fields = [field._asdict() for field in preview.fields]
        return {"fields": fields, "samples": samples, "is_stretched": not self._preprocessing}

    def _mistakes(self, split: str, found: list[Mistake], captions: Captions) -> list[dict[str, Any]]:
        task = self._trainer.task_members.detailed
        assert task is not None
        captions = replace(captions, kind=self._config.task.name)
        pictures, listed = self._pictures([one.preview for one in found]), []
        for number, mistake in enumerate(found):
            answer, confidence = task.prediction(mistake.outputs)
            listed.append(
                {
                    "name": self._name(split, mistake),
                    "truth": captions.label(mistake.label),
                    "answer": captions.label(answer),
                    "confidence": _finite(confidence),
                    "loss": _finite(mistake.loss),
                    "input": mistake.preview.text,
                    "picture": as_uri(pictures[number]) if pictures else None,
                }
            )
        if pictures:
            lines = [[f"is {one['truth']}", f"said {one['answer']}"] for one in listed]
            self._galleries[f"mistakes/{split}"] = pictures, lines
        return listed

    def _name(self, split: str, mistake: Mistake) -> str:
        info = mistake.info
        # A user's function may sort the samples, or drop some.
        if self._config.data.collate:
            last = info.position + info.samples + len(info.skipped) - 1
            return f"one of {split} samples {info.position} to {last}"
        name = sample_namer(self._trainer.loaders[split])(info)[mistake.row].removesuffix(" of the stream")
        if name.isdecimal():
            return f"sample {name}"
        # A report gets shared, and the data's place may name its owner.
        root = local_path(self._config.training.platform_settings.here.data_root or self._config.data.root)
        for folder in root, root.parent, root.absolute(), root.absolute().parent:
            with suppress(ValueError):
                return Path(name).relative_to(folder).as_posix()
        return name


def _as_shown(sample: Any) -> _Shown:
    """From one entry of what `visualize` returned."""
    is_pair = isinstance(sample, tuple | list) and len(sample) == 2
    image, text = sample if is_pair else (None, sample) if isinstance(sample, str) else (sample, "")
    text = redact(str(text)).encode(errors="backslashreplace").decode()
    text = text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
    return None if isinstance(sample, str) else to_picture(image), text


def _users_line(error: Exception) -> str:
    """A warning has no traceback."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if is_users_file(one.filename)]
    return f", in line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""


def _finite(number: float | None) -> float | None:
    """JSON has no NaN or infinity, and write_json does not look inside lists."""
    return number if number is not None and math.isfinite(number) else None
