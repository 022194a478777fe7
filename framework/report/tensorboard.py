"""The callback that logs metrics, settings and sample images to TensorBoard."""

import io
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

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
        # Asked first, as the error from making it again costs more than the write.
        if not self._folder.is_dir():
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
