"""The callback that logs metrics, settings and sample images to TensorBoard."""

import base64
import io
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from framework.config.edit import settings_of
from framework.engine.callbacks import Event, Run
from framework.host.files import retry_if_locked, shorten_file, write_failure
from framework.report.run_files import shown_settings

_FOLDER = "tensorboard"
_SUFFIX = ".crosstrain"
# TensorBoard keeps the first settings that it reads, so they get their own file, which each start rewrites.
_SETTINGS_FILE = f"events.out.tfevents.0.settings{_SUFFIX}"
_VERSION_EVENT = {"file_version": "brain.Event:2"}
# A record is its length in 8 bytes, a checksum of 4, the event, and another checksum.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4

_MAX_SIDE = 192
# For a task's own pictures, which may hold thin lines and writing.
_MAX_VISUALIZED_SIDE = 384
# A picture with a longer side, in pixels, is stored as a JPEG.
_MAX_PNG_SIDE = 64
# A contact sheet's layout.
_TILE_SIDE, _LINE_HEIGHT, _GAP, _COLUMNS, _CAPTION_LENGTH = 96, 13, 6, 6, 16


class TensorBoardReport:
    """Callback that writes to the run's tensorboard folder. `logged_step` is where a resume starts from."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._has_settings = False
        self._timestamp = 0.0
        # Events that go before the next one.
        self._pending: list[dict[str, Any]] = []

    def on_start(self, event: Event) -> None:
        """Remove the events that a resumed run will log again."""
        self._folder = event.run.dir / _FOLDER
        self._start_new_file()
        for file in self._folder.glob(f"events.*{_SUFFIX}"):
            try:
                _truncate_after(file, self._logged_step)
            except OSError:
                # The file is locked or mapped. A START event has TensorBoard itself drop the later steps.
                restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
                # Twice, as its server takes a run's first START for the start of the run.
                self._pending = [{"step": self._logged_step + 1, "session_log": restart}] * 2

    def on_log(self, event: Event) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=one) for tag, one in event.metrics.items()]
        self._write(event.step, values)
        # Not in on_start: a run that stops before its first result must leave nothing behind.
        if not self._has_settings:
            self._has_settings = True
            # They are not worth failing a run for.
            with suppress(Exception):
                _write_settings(event.run)

    def show(self, step: int, images: Mapping[str, Image.Image], texts: Mapping[str, Sequence[str]]) -> None:
        """Log images and texts by tag, as the run ends. A resume removes them again."""
        values = []
        for tag, image in images.items():
            image.save(file := io.BytesIO(), "png", compress_level=1)
            size = {"width": image.width, "height": image.height, "colorspace": len(image.getbands())}
            stored = summary_pb2.Summary.Image(encoded_image_string=file.getvalue(), **size)
            values.append(summary_pb2.Summary.Value(tag=tag, image=stored))
        for tag, each in texts.items():
            # TensorBoard renders Markdown, but shows indented lines as they are.
            rows = ["".join(f"    {line}\n" for line in text.splitlines()).encode() for text in each]
            shape = {"dim": [{"size": len(rows)}]}
            tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=rows, tensor_shape=shape)
            kind = {"plugin_data": {"plugin_name": "text"}}
            values.append(summary_pb2.Summary.Value(tag=tag, tensor=tensor, metadata=kind))
        self._write(step, values)

    def _write(self, step: int, values: list[Any]) -> None:
        """Write at once. torch's SummaryWriter loses its queue in a kill, and hangs on a full disk."""
        self._pending.append({"step": step, "summary": summary_pb2.Summary(value=values)})
        try:
            try:
                self._flush()
            except PermissionError:
                self._start_new_file()
                self._flush()
        except OSError as error:
            raise write_failure(self._path, error) from None

    def _start_new_file(self) -> None:
        # TensorBoard reads the files in the order of their names, and Windows' clock is coarse.
        self._timestamp = max(time.time(), self._timestamp + 1e-3)
        self._path = self._folder / f"events.out.tfevents.{self._timestamp:.6f}{_SUFFIX}"

    def _flush(self) -> None:
        self._folder.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            file.write(_encode_events(self._pending if file.tell() else [_VERSION_EVENT, *self._pending]))
        self._pending = []


def _write_settings(run: Run) -> None:
    """Write the settings for TensorBoard's HParams tab."""
    session = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for key, value in shown_settings(settings_of(run.config)).items():
        if value is not None:
            kind = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
            setattr(session.hparams[key], kind, value)
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=session))
    value = {"tag": metadata.SESSION_START_INFO_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}
    summary = summary_pb2.Summary(value=[value])
    (run.dir / _FOLDER / _SETTINGS_FILE).write_bytes(_encode_events([_VERSION_EVENT, {"summary": summary}]))


def _truncate_after(file: Path, step: int) -> None:
    """Cut the file at its first record that is damaged, later than `step`, a test score or a sample."""
    records, size = retry_if_locked(file.read_bytes), 0
    while True:
        end = size + _HEADER_BYTES + int.from_bytes(records[size : size + 8], "little")
        if end + _FOOTER_BYTES > len(records):
            break
        try:
            event = event_pb2.Event.FromString(records[size + _HEADER_BYTES : end])
        except Exception:
            break
        is_final = any(one.tag.startswith("test/") or one.HasField("image") for one in event.summary.value)
        if event.step > step or is_final or any(one.tensor.string_val for one in event.summary.value):
            break
        size = end + _FOOTER_BYTES
    if size < len(records):
        retry_if_locked(lambda: shorten_file(file, size))


def _encode_events(events: list[dict[str, Any]]) -> bytes:
    writer = RecordWriter(file := io.BytesIO())
    for fields in events:
        writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
    return file.getvalue()


# Pictures of samples, for TensorBoard and the HTML report


def to_thumbnails(samples: Sequence[Tensor], preprocessing: Mapping[str, Any] | None) -> list[Image.Image]:
    """Turn CHW tensors into thumbnails. Undo `preprocessing`, or else stretch them from black to white."""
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
        pictures[-1].thumbnail((_MAX_SIDE, _MAX_SIDE))
    return pictures


def to_picture(image: Any) -> Image.Image:
    """Turn a PIL image, or a tensor or array that a task has drawn, into a thumbnail."""
    if isinstance(image, Tensor | np.ndarray):
        values = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or not {values.shape[0], values.shape[2]} & {1, 3, 4}:
            raise ValueError(f"An image has the shape {list(image.shape)}. Give channels x height x width.")
        planes = (values if len(values) in (1, 3, 4) else values.permute(2, 0, 1))[:3].float().nan_to_num()
        low, high = (0.0, 255.0) if values.dtype == torch.uint8 else map(float, planes.aminmax())
        low, high = (0.0, 1.0) if 0 <= low <= high <= 1 else (low, high)
        pixels = ((planes - low) / (high - low or 1) * 255).round().byte()
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    if not isinstance(image, Image.Image):
        hint = "Give a PIL image, an image tensor, a text, or an (image, caption) pair."
        raise TypeError(f"A value of type {type(image).__name__} can't be shown. {hint}")
    (picture := image.convert("RGB")).thumbnail((_MAX_VISUALIZED_SIDE, _MAX_VISUALIZED_SIDE))
    return picture


def as_uri(picture: Image.Image) -> str:
    """Encode a picture as a data: URI, to embed it in HTML."""
    kind = "png" if max(picture.size) <= _MAX_PNG_SIDE else "jpeg"
    picture.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def contact_sheet(
    pictures: Sequence[Image.Image], captions: Sequence[Sequence[str]], is_large: bool = False
) -> Image.Image:
    """Lay the pictures out in one grid image, each above the lines of its caption."""
    tile, length = (1 + is_large) * _TILE_SIDE, (1 + is_large) * _CAPTION_LENGTH
    cell_width, cell_height = tile + _GAP, tile + _GAP + _LINE_HEIGHT * len(captions[0])
    size = cell_width * min(_COLUMNS, len(pictures)), cell_height * -(-len(pictures) // _COLUMNS)
    sheet = Image.new(pictures[0].mode, size, "white")
    # The bitmap font, in Pillow 10.4 and later, is several times faster.
    font = getattr(ImageFont, "load_default_imagefont", ImageFont.load_default)()
    for number, (picture, lines) in enumerate(zip(pictures, captions, strict=True)):
        left, top = number % _COLUMNS * cell_width, number // _COLUMNS * cell_height
        scale = tile / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
        sheet.paste(picture.resize((width, height), resampling), (left, top))
        for row, line in enumerate(lines):
            # The font has little beyond ASCII.
            text = "".join(one if " " <= one <= "~" else "?" for one in line[:length])
            ImageDraw.Draw(sheet).text((left, top + tile + row * _LINE_HEIGHT), text, "black", font)
    return sheet
