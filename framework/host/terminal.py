"""Progress as a bar on a terminal, and as plain lines in a pipe or a log."""

import time
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framework.host.messages import safe_to_show

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_DRAWS = 0.1


class ProgressLine:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._on_terminal = stream.isatty() and not self._console.is_dumb_terminal
        self._bar: Progress | None = None
        self._shown_at = time.monotonic()

    @property
    def due(self) -> bool:
        """Whether it is time for another `show`."""
        pause = SECONDS_BETWEEN_DRAWS if self._on_terminal else SECONDS_BETWEEN_LINES
        return time.monotonic() - self._shown_at >= pause

    def show(self, label: str, done: float, total: float | None, detail: str) -> None:
        self._shown_at = time.monotonic()
        if not self._on_terminal:
            self.say(f"{label}  {detail}")
            return
        if self._bar is None:
            columns = TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[detail]}")
            # No refresh thread: workers may be forked while the bar is up.
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task(label, total=total, detail=detail)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, description=label, completed=done, total=total, detail=detail, refresh=True)

    def say(self, line: str) -> None:
        encoding = self._console.encoding
        self._console.print(safe_to_show(line).encode(encoding, "backslashreplace").decode(encoding))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
