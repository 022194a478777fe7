"""Logs metrics, settings and images to TensorBoard."""

import base64
import io
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from framework.config.edit import settings_of
from framework.engine.callbacks import Event, Run
from framework.host.files import retry_if_locked, shorten_file, write_failure
from framework.report.run_files import shown_settings

LONGEST_SIDE, LONGEST_EXACT_SIDE = 192, 64
_TILE, _LINE, _GAP, _COLUMNS, _LETTERS = 96, 13, 6, 6, 16

FOLDER = "tensorboard"
SUFFIX = ".crosstrain"
# TensorBoard keeps the first settings that it meets, so they have a file that each start writes anew.
SETTINGS = f"events.out.tfevents.0.settings{SUFFIX}"
_VERSION = {"file_version": "brain.Event:2"}
# A record is its length in 8 bytes, a checksum of 4, the event, and another checksum.
_HEAD, _TAIL = 12, 4


def pictures_of(samples: Sequence[Tensor], preprocessing: Mapping[str, Any] | None) -> list[Image.Image]:
    """Without the `preprocessing` to undo, their lowest value is black and their highest white."""
    arrays = [one.numpy() for one in samples]
    if preprocessing:
        mean, std = (np.array(preprocessing[name], np.float32)[:, None, None] for name in ("mean", "std"))
        arrays = [(one * std[: len(one)] + mean[: len(one)]) / preprocessing["white"] for one in arrays]
    elif arrays:
        finite = np.concatenate([one[np.isfinite(one)] for one in arrays])
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
        arrays = [(one.astype(np.float64) - low) / (high - low or 1) for one in arrays]
    pictures = []
    for planes in arrays:
        pixels = (np.nan_to_num(planes).clip(0, 1) * 255).round().astype(np.uint8)
        pictures.append(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)))
        pictures[-1].thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return pictures


def as_uri(picture: Image.Image) -> str:
    kind = "png" if max(picture.size) <= LONGEST_EXACT_SIDE else "jpeg"
    picture.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[Sequence[str]]) -> Image.Image:
    """All in one image, each above its lines of text."""
    across, down = _TILE + _GAP, _TILE + _GAP + _LINE * len(captions[0])
    size = across * min(_COLUMNS, len(pictures)), down * -(-len(pictures) // _COLUMNS)
    sheet = Image.new(pictures[0].mode, size, "white")
    # The bitmap font, of Pillow 10.4 on, is several times as quick.
    font = getattr(ImageFont, "load_default_imagefont", ImageFont.load_default)()
    for number, (picture, lines) in enumerate(zip(pictures, captions, strict=True)):
        left, top = number % _COLUMNS * across, number // _COLUMNS * down
        scale = _TILE / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
        sheet.paste(picture.resize((width, height), resampling), (left, top))
        for row, line in enumerate(lines):
            # The font has little else.
            text = "".join(one if " " <= one <= "~" else "?" for one in line[:_LETTERS])
            ImageDraw.Draw(sheet).text((left, top + _TILE + row * _LINE), text, "black", font)
    return sheet


class TensorBoardReport:
    """Not through SummaryWriter, whose queue a kill would lose, and whose thread hangs on a full disk."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._path = Path()
        self._named_at = 0.0
        self._pending: list[dict[str, Any]] = []
        self._has_settings = False

    def on_start(self, event: Event) -> None:
        folder = event.run.dir / FOLDER
        for file in folder.glob(f"events.*{SUFFIX}"):
            try:
                self._cut_back(file)
            except OSError:
                # It is held or mapped. At this mark, TensorBoard itself drops the steps that come again.
                restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
                # Twice, as its server takes a run's first mark for the start of the run.
                self._pending = [{"step": self._logged_step + 1, "session_log": restart}] * 2
        self._begin_file(folder)

    def _begin_file(self, folder: Path) -> None:
        # Readers take the files in the order of their names, and Windows' clock moves in steps.
        self._named_at = max(time.time(), self._named_at + 1e-3)
        self._path = folder / f"events.out.tfevents.{self._named_at:.6f}{SUFFIX}"

    def _cut_back(self, file: Path) -> None:
        records = retry_if_locked(file.read_bytes)
        if (size := self._bytes_to_keep(records)) < len(records):
            retry_if_locked(lambda: shorten_file(file, size))

    def _bytes_to_keep(self, records: bytes) -> int:
        """What came after the checkpoint is about to be logged again."""
        start = 0
        while (end := start + _HEAD + int.from_bytes(records[start : start + 8], "little")) + _TAIL <= len(
            records
        ):
            try:
                event = event_pb2.Event.FromString(records[start + _HEAD : end])
            except Exception:
                break
            is_of_the_end = any(v.tag.startswith("test/") or v.HasField("image") for v in event.summary.value)
            if event.step > self._logged_step or is_of_the_end:
                break
            start = end + _TAIL
        return start

    def on_log(self, event: Event) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=one) for tag, one in event.metrics.items()]
        self._write(event.step, values)
        # Not at the start: a run that stops before its first result leaves nothing behind.
        if not self._has_settings:
            self._has_settings = True
            # The run can do without them.
            with suppress(Exception):
                _write_settings(event.run)

    def show(self, step: int, images: Mapping[str, Image.Image]) -> None:
        """At the end of a start. The next start takes them out again."""
        values = []
        for tag, image in images.items():
            image.save(file := io.BytesIO(), "png", compress_level=1)
            size = {"width": image.width, "height": image.height, "colorspace": len(image.getbands())}
            stored = summary_pb2.Summary.Image(encoded_image_string=file.getvalue(), **size)
            values.append(summary_pb2.Summary.Value(tag=tag, image=stored))
        self._write(step, values)

    def _write(self, step: int, values: list[Any]) -> None:
        self._pending.append({"step": step, "summary": summary_pb2.Summary(value=values)})
        try:
            try:
                self._append()
            except PermissionError:
                self._begin_file(self._path.parent)
                self._append()
        except OSError as error:
            raise write_failure(self._path, error) from None

    def _append(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            file.write(_records(self._pending if file.tell() else [_VERSION, *self._pending]))
        self._pending = []


def _records(events: list[dict[str, Any]]) -> bytes:
    writer = RecordWriter(file := io.BytesIO())
    for fields in events:
        writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
    return file.getvalue()


def _write_settings(run: Run) -> None:
    session = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for key, value in shown_settings(settings_of(run.config)).items():
        if value is not None:
            kind = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
            setattr(session.hparams[key], kind, value)
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=session))
    value = {"tag": metadata.SESSION_START_INFO_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}
    summary = summary_pb2.Summary(value=[value])
    (run.dir / FOLDER / SETTINGS).write_bytes(_records([_VERSION, {"summary": summary}]))
