"""What an object holds, each part with a label that reads like Python: `.transforms`, `[2]`, `.lock`."""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from framework.host.errors import is_users_file

Part = tuple[str, Any]
CONTAINERS = (dict, list, tuple, deque)
# A container with more entries than this is taken to be data, not structure.
LONG = 256
PLAIN = frozenset({str, bytes, int, float, bool, complex, range, type(None)})


def parts_of(value: Any) -> Iterator[Part]:
    """In an order that a pickled copy shares. It runs none of the object's own code."""
    kind = type(value)
    if issubclass(kind, Tensor | np.ndarray | np.generic | ModuleType):
        return
    if issubclass(kind, type):
        if _is_users(value.__module__):
            yield from _attributes(vars(value))
            yield from (("", base) for base in value.__bases__)
    elif kind is FunctionType:
        yield from _captured_by(value)
    elif kind in (MethodType, BuiltinMethodType):
        yield from ((".__self__", value.__self__), ("", getattr(value, "__func__", None)))
    elif kind in (staticmethod, classmethod, property):
        yield "", value.fget if kind is property else value.__func__
    elif issubclass(kind, partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    else:
        yield from _attributes(_state_of(value))
        yield from _entries(value)
        yield "", kind


def ambient_values(roots: list[Part]) -> list[Part]:
    """The plain values that user code finds in its modules' globals and in its classes."""
    found, waiting, seen = [], deque((path, value, False) for path, value in roots), dict[int, Any]()
    while waiting:
        path, value, ambient = waiting.popleft()
        if type(value) in PLAIN:
            found += [(path, value)] * (ambient and value == value)
        elif ambient and type(value) is np.ndarray:
            found.append((path, value.tobytes() if value.size <= LONG else id(value)))
        elif id(value) not in seen:
            seen[id(value)] = value
            ambient |= issubclass(type(value), type)
            parts = parts_of(value) if entry_count(value) <= LONG else ()
            waiting.extend((path + label, part, ambient or "<global" in label) for label, part in parts)
    return found


def reachable(roots: list[Part]) -> Iterator[Any]:
    """Each object under them once, but not the entries of long containers."""
    waiting, seen = deque(value for _, value in roots), dict[int, Any]()
    while waiting:
        value = waiting.popleft()
        if type(value) not in PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting.extend(part for _, part in (parts_of(value) if entry_count(value) <= LONG else ()))


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and _is_users(value.__globals__.get("__name__"))


def names_in_code(roots: list[Part]) -> set[str]:
    """The globals and attributes that the user's functions under them mention."""
    return {name for one in reachable(roots) if is_users_function(one) for name in _names_in(one.__code__)[1]}


def entry_count(value: Any) -> int:
    base = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    return base.__len__(value) if base else 0


def _entries(value: Any) -> Iterator[Part]:
    if issubclass(type(value), dict):
        for number, (name, entry) in enumerate(dict.items(value)):
            yield f"[{name!r}]" if type(name) in PLAIN else f"[<entry {number}>]", entry
    elif base := next((base for base in CONTAINERS if issubclass(type(value), base)), None):
        yield from ((f"[{number}]", entry) for number, entry in enumerate(base.__iter__(value)))


def _attributes(state: Any) -> list[Part]:
    return [(f".{name}", state[name]) for name in sorted(state, key=str)]


def _state_of(value: Any) -> dict[str, Any]:
    state = {}
    with suppress(AttributeError, TypeError):
        state.update(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    state[name] = slot.__get__(value)
    return state


def _captured_by(function: FunctionType) -> Iterator[Part]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield f".<closure {name}>", cell.cell_contents
    yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
    if not _is_users(function.__globals__.get("__name__")):
        return
    of_globals, names = _names_in(function.__code__)
    for name in sorted(of_globals & function.__globals__.keys()):
        value = function.__globals__[name]
        yield f".<global {name}>", value
        if type(value) is ModuleType and _is_users(value.__name__):
            yield from ((f".<global {name}.{n}>", vars(value)[n]) for n in sorted(names & vars(value).keys()))


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that code reads; and all its names, those of attributes too."""
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    of_globals, names = {step.argval for step in loads}, set(code.co_names)
    for inner in (_names_in(one) for one in code.co_consts if type(one) is CodeType):
        of_globals |= inner[0]
        names |= inner[1]
    return of_globals, names


@cache
def _is_users(name: str | None) -> bool:
    """The classes and globals of libraries are left out: through them, one reaches everything."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and is_users_file(file)
