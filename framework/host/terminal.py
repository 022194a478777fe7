"""Progress bars, and commands for the user to paste."""

import re
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framework.host.errors import sanitize
from framework.host.system import in_container, os_name

# How often progress is shown: as lines in a log or pipe, and as a bar on a terminal.
SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWS = 0.1

_PROJECT = Path(__file__).parent.parent.parent
_RUN_FROM_FOLDER = (
    "import sys; sys.path.insert(0, sys.argv[1]); import framework.cli as c; c.main(sys.argv[2:])"
)


class ProgressLine:
    """Shows progress as a bar on a terminal, and elsewhere as a line every few seconds."""

    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._on_terminal = stream.isatty() and not self._console.is_dumb_terminal
        self._bar: Progress | None = None
        self._shown_at = time.monotonic()

    @property
    def due(self) -> bool:
        """Whether it is time for another `show`."""
        pause = _SECONDS_BETWEEN_DRAWS if self._on_terminal else SECONDS_BETWEEN_LINES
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
        """Print a line that stays, above the bar."""
        encoding = self._console.encoding
        self._console.print(sanitize(line).encode(encoding, "backslashreplace").decode(encoding))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def shell_command(*arguments: str, on_gpu: bool = False) -> str:
    """A `crosstrain` command line that the user can paste into the shell that started this one."""
    if in_container():
        program = ["docker", "compose", "run", "--rm", "train-gpu" if on_gpu else "train"]
    else:
        program = _program()
    line = " ".join(map(shell_quote, [*program, *arguments]))
    # PowerShell reads a line that starts with a quote as a string, not as a command.
    return f"& {line}" if os_name() == "windows" and line[0] in "\"'" else line


def _program() -> list[str]:
    started = Path(sys.argv[0] if sys.argv else "")
    if started.stem == "crosstrain" and shutil.which("crosstrain"):
        return ["crosstrain"]
    # Not resolved: a virtual environment's python is a link to the system's.
    is_on_path = Path(shutil.which("python") or "").parent == Path(sys.executable).parent
    python = "python" if is_on_path else Path(sys.executable).as_posix()
    project = _PROJECT.resolve()
    # A project's train.py finds the framework beside it, from any working folder. -m does not.
    entries = [Path(entry).resolve() for entry in sys.path]
    if project != Path.cwd().resolve() and entries[:1] == [project] and project not in entries[1:]:
        return [python, "-c", _RUN_FROM_FOLDER, project.as_posix()]
    return [python, "-m", "framework"]


def shell_quote(word: str) -> str:
    """Quote an argument so that bash, PowerShell and cmd all read it alike, as far as that is possible."""
    if re.fullmatch(r"[\w./:=+-]+", word):
        return word
    if not re.search(r'[$`"!\\\u201c-\u201e]', word):
        return f'"{word}"'
    if os_name() == "windows":
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return shlex.quote(word)
