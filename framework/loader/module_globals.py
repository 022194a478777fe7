"""The globals and class attributes that data code reads. A spawned worker would import them afresh."""

import copyreg
import importlib
import pickle
import re
import sys
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from framework.host import hash_seed
from framework.loader.generators import KINDS
from framework.loader.parts import LONG, PLAIN, Part, is_users_function, names_in_code, parts_of, reachable
from framework.loader.pickler import CACHED_FUNCTION

MOST_DEPTH = 5
_CODE = (type, FunctionType, BuiltinFunctionType, CACHED_FUNCTION, ModuleType, *KINDS, np.random.Generator)
# A module's name or a class, a name in it, and its value.
Slot = tuple[str | type, str, Any]


def survey(roots: list[Part]) -> tuple[list[Slot], str]:
    """The values that can be sent, and any reason why a worker's batches may still differ."""
    slots, doubt = [], ""
    for owner, name, value in _slots(roots):
        if _is_setting(value, MOST_DEPTH):
            slots.append((owner, name, value))
        elif isinstance(owner, str) and not isinstance(value, _CODE):
            doubt = f"A spawned worker imports {owner} afresh, and so has its own {name}"
    if hash_seed.is_random() and names_in_code(roots) & {"hash", "set", "frozenset"}:
        doubt = (
            "hash(), and the order of a set of strings, differ between processes unless PYTHONHASHSEED is set"
        )
    return slots, doubt


def adopt(slots: list[Slot]) -> None:
    """In a worker. A value that is the same stays the same object, which other code may hold."""
    for owner, name, value in slots:
        # A module that was loaded by its path went by value, with its globals.
        with suppress(Exception):
            holder = importlib.import_module(owner) if isinstance(owner, str) else owner
            if name not in vars(holder) or pickle.dumps(vars(holder)[name]) != pickle.dumps(value):
                setattr(holder, name, value)


def _slots(roots: list[Part]) -> list[Slot]:
    found: dict[tuple[Any, str], Any] = {}
    for value in reachable(roots):
        if is_users_function(value):
            for label, part in parts_of(value):
                if named := re.fullmatch(r"\.<global (?:(\w+)\.)?(\w+)>", label):
                    holder = vars(value.__globals__[named[1]]) if named[1] else value.__globals__
                    found[holder.get("__name__"), named[2]] = part
        elif issubclass(type(value), type):
            own = ((label[1:], part) for label, part in parts_of(value) if re.match(r"\.(?!__)", label))
            found |= {(value, name): part for name, part in own if not callable(part)}
    return [(owner, name, value) for (owner, name), value in found.items() if _is_imported(owner)]


def _is_imported(owner: Any) -> bool:
    """A script's globals, and a class that is made in a function, go to workers with their code."""
    name = owner.__module__ if isinstance(owner, type) else owner
    is_local = isinstance(owner, type) and "<" in owner.__qualname__
    return name in sys.modules and name not in ("__main__", "__mp_main__") and not is_local


def _is_setting(value: Any, depth: int) -> bool:
    """Small, and made of plain values."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, PurePath | Enum | np.generic):
        return True
    if kind in (np.ndarray, Tensor):
        is_plain = value.dtype != object if kind is np.ndarray else value.is_cpu and not value.requires_grad
        return bool(is_plain and value.nbytes <= 8 * LONG)
    if kind is FunctionType or issubclass(kind, type):
        return "<" not in value.__qualname__ and depth < MOST_DEPTH
    if issubclass(kind, dict | list | tuple | set | frozenset):
        entries = [*value, *value.values()] if isinstance(value, dict) and len(value) <= LONG else value
        return depth > 0 and len(value) <= LONG and all(_is_setting(one, depth - 1) for one in entries)
    reduce: Any = kind.__reduce_ex__
    is_record = reduce is object.__reduce_ex__ and kind not in copyreg.dispatch_table
    state = None if issubclass(kind, _CODE) or not is_record else getattr(value, "__dict__", None)
    return bool(state) and _is_setting(state, depth)
