"""The exceptions that users see as a plain message, and how errors are formatted and sanitized."""

import difflib
import inspect
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

# The start of the note that holds an error's `crosstrain replay` command.
REPLAY = "To replay"
_Error = TypeVar("_Error", bound=BaseException)

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_NOT_USER_CODE = tuple(os.path.normcase(folder) + os.sep for folder in (_PACKAGE, _STANDARD_LIBRARY))

# What a message shows in place of a secret.
HIDDEN = "***"
# A shorter secret would also match inside ordinary words and numbers.
_MIN_SECRET_LENGTH = 6
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_secrets: set[str] = set()


class InputError(ValueError):
    """A wrong config, argument or data file. The message says where it is and how to fix it."""


class SettingError(InputError):
    """A wrong setting, found by code that knows its key but not its file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class ResumeError(InputError):
    """A run can't be resumed as it is. Nothing in its folder has been changed."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class RunError(RuntimeError):
    """A run can't continue. The message explains why, so no traceback is shown."""


class StorageError(RunError):
    """A shard can't be reached, or has changed. No sample is at fault, so `data.on_error` skips none."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. As a KeyboardInterrupt, it also ends a caller's loop over runs."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}."


def suggestion(wrong: str, choices: Iterable[str], prefix: str = "") -> str:
    """'Did you mean ...?', or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {prefix}{by_lower_case[close[0]]}?" if close else ""


def newer_format_message(version: int, known: int) -> str:
    return f"has format {version}, but this Crosstrain reads up to {known}. Upgrade Crosstrain."


def short_error(error: BaseException) -> str:
    """The first line of the innermost cause: torch's exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = next(filter(None, map(str.strip, str(error).splitlines())), "").rstrip(".")
    return f"{type(error).__name__}: {line[:200]}{'...' * (len(line) > 200)}"


def describe_error(error: BaseException, with_replay_hint: bool = True) -> str:
    """The text to print: the message of one of our errors, or else a traceback; then any replay hint."""
    known = isinstance(error, InputError | RunError | Interrupted)
    text, hint = str(error) if known else _user_traceback(error), replay_hint(error)
    if hint is not None:
        text = text.replace(f"\n{hint}", "") + f"\n{hint}" * with_replay_hint
    return sanitize(text)


def replay_hint(error: BaseException) -> str | None:
    """The error's note with the command that replays the failed step, if it has one."""
    # A SettingError is re-raised as an InputError with its file and line, which leaves the note behind.
    is_reraised = isinstance(error, InputError) and isinstance(error.__context__, SettingError)
    notes: list[str] = getattr(error.__context__ if is_reraised else error, "__notes__", [])
    return next((note for note in notes if note.startswith(REPLAY)), None)


def keep_replay_hint(error: _Error, original: BaseException) -> _Error:
    """Copy the replay hint of `original` to `error`, and return `error`."""
    if (hint := replay_hint(original)) and hint not in getattr(error, "__notes__", []):
        error.add_note(hint)
    return error


def _user_traceback(error: BaseException) -> str:
    """Format the traceback, starting where the framework calls into the user's code."""
    report = traceback.TracebackException.from_exception(error)
    files = [frame.filename for frame in report.stack]
    first_of_ours = next((index for index, file in enumerate(files) if _is_our_file(file)), len(files))
    entry = next((index for index in range(first_of_ours, len(files)) if is_users_file(files[index])), 0)
    del report.stack[:entry]
    return "".join(report.format()).rstrip()


def depth_of_caller() -> int:
    """The `stacklevel` at which a warning names the line that called into this package."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next((depth for depth, file in enumerate(files) if not _is_our_file(file)), 1)


def _is_our_file(filename: str) -> bool:
    return _PACKAGE in Path(filename).parents


def is_users_file(filename: str) -> bool:
    """Whether a source file is the user's, and not the framework's, Python's or an installed package's."""
    # This runs for every module at start-up, so it compares strings: Path.parents is slow.
    path = Path(filename)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    if installed or filename.startswith("<") or (text := os.path.normcase(path)).startswith(_NOT_USER_CODE):
        return False
    around = (folder for folder in sys.path if folder and text.startswith(os.path.normcase(folder)))
    return not any(text.startswith(_installed_in(folder)) for folder in around)


@cache
def _installed_in(folder: str) -> tuple[str, ...]:
    """The path prefixes of the packages that pip has installed into `folder`, as with --target."""
    tops: set[str] = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with suppress(OSError):
            tops.update(re.findall(r"(?m)^\w+(?:/|\.py(?=,))", record.read_text("utf-8", "replace")))
    return tuple(os.path.normcase(Path(folder, top)) + os.sep * top.endswith("/") for top in tops)


def escape_unprintable_output() -> None:
    """Make stdout and stderr escape what they can't encode, such as a Chinese path in a cp1252 pipe."""
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def register_secrets(secrets: Iterable[str]) -> None:
    """Have `sanitize` hide these values from now on."""
    for secret in secrets:
        if len(secret) >= _MIN_SECRET_LENGTH:
            # A message may quote it as it is, URL-encoded, or through repr.
            _secrets.update([secret, quote(secret, safe=""), repr(secret)[1:-1]])


def sanitize(text: str) -> str:
    """Hide registered secrets, and escape control characters that a terminal would act on."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _sanitize_record(record: logging.LogRecord) -> bool:
    if (safe := sanitize(message := record.getMessage())) != message:
        record.msg, record.args = safe, None
    return True


logging.getLogger("crosstrain").addFilter(_sanitize_record)


@contextmanager
def each_warning_once(seen: set[str]) -> Iterator[None]:
    """Drop repeated warnings, for a command that opens the same data several times. It adds to `seen`."""
    log = logging.getLogger("crosstrain")

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
