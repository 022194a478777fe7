"""Calls the set_epoch of a sampler or stream, and hears when the script calls it itself."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from itertools import count
from typing import Any

from framework.host.errors import is_users_file

_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")
# By the follower's id: a number for the script's latest call, and its epoch.
_scripts_calls: dict[int, tuple[int, Any]] = {}
_call_numbers = count()
_we_call = ContextVar("we_call", default=False)


def tell(follower: Any, epoch: int) -> None:
    """Nothing happens if it has no set_epoch, or one that needs more."""
    try:
        inspect.signature(follower.set_epoch).bind(epoch)
    except (AttributeError, TypeError, ValueError):
        return
    ours = _we_call.set(True)
    try:
        follower.set_epoch(epoch)
    finally:
        _we_call.reset(ours)


def has_librarys_set_epoch(stream: Any) -> bool:
    """Hugging Face's moves samples between `take` and `skip`. A user's own is written to be called."""
    function = getattr(getattr(stream, "set_epoch", None), "__func__", None)
    file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "") if function else ""
    is_ours = getattr(function, "__module__", "").startswith("framework.")
    return bool(file) and not (is_ours or file.startswith("<") or is_users_file(file))


def listen_to(follower: Any) -> None:
    """A call that repeats a number leaves no other trace."""
    # In the class: a method kept in the object would be saved and copied with it.
    kind = type(follower)
    method = inspect.getattr_static(kind, "set_epoch", None)
    if inspect.isfunction(method) and not hasattr(method, "is_heard"):
        kind.set_epoch = _heard(method)


def _heard(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def set_epoch(self: Any, *arguments: Any, **named: Any) -> Any:
        _note_call(self, (*arguments, *named.values(), None)[0])
        return method(self, *arguments, **named)

    vars(set_epoch)["is_heard"] = True
    return set_epoch


def _note_call(follower: Any, epoch: Any) -> None:
    if not _we_call.get():
        with suppress(TypeError):
            if id(follower) not in _scripts_calls:
                weakref.finalize(follower, _scripts_calls.pop, id(follower), None)
            _scripts_calls[id(follower)] = next(_call_numbers), epoch


def scripts_call(follower: Any) -> tuple[int, Any] | None:
    return _scripts_calls.get(id(follower))


def stored_epoch(follower: Any) -> Any:
    return next((getattr(follower, name) for name in _EPOCH_NAMES if hasattr(follower, name)), 0)
