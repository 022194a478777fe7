"""The exceptions that users see as a message, and what is removed from every message."""

import difflib
import inspect
import logging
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
from urllib.parse import quote

# How the note starts that gives an error its replay command.
REPLAY = "To replay"
Failed = TypeVar("Failed", bound=BaseException)
_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_NOT_USERS = tuple(os.path.normcase(folder) + os.sep for folder in (_PACKAGE, _STANDARD_LIBRARY))

HIDDEN = "***"
# A shorter one would turn up inside ordinary words and numbers.
SHORTEST_SECRET = 6
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_secrets: set[str] = set()


def escape_what_cannot_be_printed() -> None:
    """A Chinese path must not end a run whose output is a cp1252 pipe."""
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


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


def newer_format_message(version: int, known: int) -> str:
    return f"has format {version}, but this Crosstrain reads up to {known}. Upgrade Crosstrain."


def suggestion(wrong: str, choices: Iterable[str], prefix: str = "") -> str:
    """'Did you mean ...?', or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {prefix}{by_lower_case[close[0]]}?" if close else ""


def replay_hint(error: BaseException) -> str | None:
    # A SettingError is raised anew, with its file and line.
    is_placed = isinstance(error, InputError) and isinstance(error.__context__, SettingError)
    notes: list[str] = getattr(error.__context__ if is_placed else error, "__notes__", [])
    return next((note for note in notes if note.startswith(REPLAY)), None)


def keep_replay_hint(error: Failed, original: BaseException) -> Failed:
    if (offer := replay_hint(original)) and offer not in getattr(error, "__notes__", []):
        error.add_note(offer)
    return error


def describe_error(error: BaseException, with_offer: bool = True) -> str:
    """The message of a known failure, or else the traceback; and last, any command that replays it."""
    known = isinstance(error, InputError | RunError | Interrupted)
    text, offer = str(error) if known else _from_users_code(error), replay_hint(error)
    if offer is not None:
        text = text.replace(f"\n{offer}", "") + f"\n{offer}" * with_offer
    return sanitize(text)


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


def short_error(error: BaseException) -> str:
    """The first line of the innermost cause: torch's exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = next(filter(None, map(str.strip, str(error).splitlines())), "").rstrip(".")
    return f"{type(error).__name__}: {line[:200]}{'...' * (len(line) > 200)}"


def register_secrets(secrets: Iterable[str]) -> None:
    for secret in secrets:
        # An error may quote it as it is, inside a URL, or by repr.
        _secrets.update(
            [secret, quote(secret, safe=""), repr(secret)[1:-1]] * (len(secret) >= SHORTEST_SECRET)
        )


def sanitize(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _made_safe(record: logging.LogRecord) -> bool:
    if (safe := sanitize(message := record.getMessage())) != message:
        record.msg, record.args = safe, None
    return True


logging.getLogger("crosstrain").addFilter(_made_safe)
