"""Every logged metric as a TensorBoard scalar."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from framework.engine.events import Event
from framework.host.files import write_failure

FOLDER = "tensorboard"
SUFFIX = ".crosstrain"
# A record is its length in 8 bytes, a checksum of 4, the event, and another checksum.
_HEAD, _TAIL = 12, 4


class TensorBoardReport:
    """Not through SummaryWriter, whose queue a kill would lose, and whose thread hangs on a full disk."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._path = Path()

    def on_start(self, event: Event) -> None:
        folder = event.run.dir / FOLDER
        for file in folder.glob(f"events.*{SUFFIX}"):
            # If Windows holds it open, TensorBoard itself drops the steps that are logged again.
            with suppress(PermissionError):
                os.truncate(file, self._bytes_to_keep(file.read_bytes()))
        # Readers take the files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}{SUFFIX}"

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
            if event.step > self._logged_step or any(v.tag.startswith("test/") for v in event.summary.value):
                break
            start = end + _TAIL
        return start

    def on_log(self, event: Event) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=one) for tag, one in event.metrics.items()]
        events: list[dict[str, Any]] = [{"step": event.step, "summary": summary_pb2.Summary(value=values)}]
        try:
            if not self._path.exists():
                self._path.parent.mkdir(exist_ok=True)
                events.insert(0, {"file_version": "brain.Event:2"})
            with self._path.open("ab") as file:
                for fields in events:
                    RecordWriter(file).write(
                        event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
                    )
        except OSError as error:
            raise write_failure(self._path, error) from None
