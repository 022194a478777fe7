"""The failures that are reported as a message, with no traceback."""

import difflib
import inspect
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from framework.host.messages import safe_to_show

# How the note starts that gives an error its replay command.
REPLAY = "To replay"
Failed = TypeVar("Failed", bound=BaseException)


class InputError(ValueError):
    """A wrong config, argument or data file. The message gives the place and the cure."""


class SettingError(InputError):
    """A wrong setting, found by code that knows its key but not its file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class ResumeError(InputError):
    """A run that can't be continued as it stands. Nothing in its folder has been changed."""


class RunError(RuntimeError):
    """A run that could not go on, for a reason that the message explains in full."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal stopped. Like Ctrl+C, it ends a caller's loop over runs too."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}."


def too_new(version: int, known: int) -> str:
    return f"has format {version}, but this Crosstrain reads up to {known}. Upgrade Crosstrain."


def suggestion(wrong: str, choices: Iterable[str], prefix: str = "") -> str:
    """'Did you mean ...?', or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {prefix}{by_lower_case[close[0]]}?" if close else ""


def replay_offer(error: BaseException) -> str | None:
    # A SettingError is raised anew, with its file and line.
    is_placed = isinstance(error, InputError) and isinstance(error.__context__, SettingError)
    notes: list[str] = getattr(error.__context__ if is_placed else error, "__notes__", [])
    return next((note for note in notes if note.startswith(REPLAY)), None)


def passing_on_offer(error: Failed, original: BaseException) -> Failed:
    if (offer := replay_offer(original)) and offer not in getattr(error, "__notes__", []):
        error.add_note(offer)
    return error


def describe(error: BaseException, with_offer: bool = True) -> str:
    """The message of a known failure, or else the traceback; and last, any command that replays it."""
    known = isinstance(error, InputError | RunError | Interrupted)
    text, offer = str(error) if known else _from_users_code(error), replay_offer(error)
    if offer is not None:
        text = text.replace(f"\n{offer}", "") + f"\n{offer}" * with_offer
    return safe_to_show(text)


def _from_users_code(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    theirs = [index for index, frame in enumerate(report.stack) if is_users_file(frame.filename)]
    ours = [index for index, frame in enumerate(report.stack) if _PACKAGE in Path(frame.filename).parents]
    entry = next((index for index in theirs if ours and index > ours[0]), 0)
    del report.stack[:entry]
    return "".join(report.format()).rstrip()


def depth_of_caller() -> int:
    """The `stacklevel` at which a warning names the line that called into this package."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next((depth for depth, file in enumerate(files) if _PACKAGE not in Path(file).parents), 1)


_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_NOT_USERS = tuple(os.path.normcase(folder) + os.sep for folder in (_PACKAGE, _STANDARD_LIBRARY))


def is_users_file(filename: str) -> bool:
    """Each start asks this of every module, so it compares text: a path's parents are slow to list."""
    path = Path(filename)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    if installed or filename.startswith("<") or (text := os.path.normcase(path)).startswith(_NOT_USERS):
        return False
    return not any(text.startswith(_installed_in(folder)) for folder in sys.path if _is_inside(text, folder))


def _is_inside(text: str, folder: str) -> bool:
    return bool(folder) and text.startswith(os.path.normcase(folder))


@cache
def _installed_in(folder: str) -> tuple[str, ...]:
    """How the paths start of what pip has put in a folder of any name, as with --target."""
    tops: set[str] = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with suppress(OSError):
            tops.update(re.findall(r"(?m)^\w+(?:/|\.py(?=,))", record.read_text("utf-8", "replace")))
    return tuple(os.path.normcase(Path(folder, top)) + os.sep * top.endswith("/") for top in tops)


def gist(error: BaseException) -> str:
    """The first line of the innermost cause: torch's exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = next(filter(None, map(str.strip, str(error).splitlines())), "").rstrip(".")
    return f"{type(error).__name__}: {line[:200]}{'...' * (len(line) > 200)}"
