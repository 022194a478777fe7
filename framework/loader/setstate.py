"""Lets a wrapper whose __getattr__ asks an inner object be unpickled.

pickle looks for __setstate__ before the inner object is there, which recurses without end.
"""

import copyreg
from typing import Any


def reduce_wrapper(value: Any) -> Any:
    """NotImplemented for any other object."""
    kind: Any = type(value)
    if not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__") or issubclass(kind, type):
        return NotImplemented
    if kind in copyreg.dispatch_table or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    reduced = value.__reduce_ex__(5)
    fits = isinstance(reduced, tuple) and len(reduced) == 5 and type(reduced[2]) is dict
    return (*reduced, _set_state) if fits else NotImplemented


def _set_state(value: Any, state: dict[str, Any]) -> None:
    object.__getattribute__(value, "__dict__").update(state)
