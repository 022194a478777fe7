"""Keeps a closed terminal or a broken pipe from ending a run."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TextIO

# The stream may take more later.
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EAGAIN}


def survive_dead_console() -> list[TextIO]:
    """From now on, what can't be printed is dropped. Returns the streams that it has changed.

    The streams stay the same objects, as loggers, progress bars and the user's code already hold them.
    """
    streams = [one for one in (sys.stdout, sys.stderr) if "write" not in getattr(one, "__dict__", ["write"])]
    for stream in streams:
        vars(stream).update(
            {name: partial(_try, stream, getattr(stream, name)) for name in ("write", "flush")}
        )
    return streams


@contextmanager
def surviving_dead_console() -> Iterator[None]:
    streams = survive_dead_console()
    try:
        yield
    finally:
        for stream in streams:
            with suppress(ValueError):
                stream.flush()
            for name in "write", "flush":
                vars(stream).pop(name, None)


def _try(stream: TextIO, method: Callable[..., Any], *text: str) -> Any:
    try:
        return method(*text)
    except OSError as error:
        if error.errno not in _PASSING:
            # The descriptor too, for native code, for children, and for Python's own flush at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
        return len(text[0]) if text else None
