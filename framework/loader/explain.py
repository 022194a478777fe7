"""Says which part of an object can't go to a worker, and what to do about it."""

import io
import re
from collections import deque
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from framework.loader.parts import PLAIN, Part, parts_of
from framework.loader.pickler import JobPickler, UnsendableError
from framework.loader.reader import Job

MOST_FAULTS = 5
_ON_FIRST_USE = "on first use, in __getitem__, and leave it out in __getstate__."


def explain_pickle(obj: Any) -> str | None:
    """Why `obj`, or a loader's dataset and functions, can't go to workers; None if it can.

    It reads nothing from the object's files and iterators, and opens none.
    """
    if isinstance(obj, DataLoader):
        return explain(Job(obj.dataset, obj.collate_fn, obj.worker_init_fn).parts())
    is_dataset = hasattr(type(obj), "__getitem__") and not isinstance(obj, dict | list | tuple)
    return explain([("dataset" if is_dataset else "obj", obj)])


def explain(roots: list[Part]) -> str | None:
    culprits: list[Any] = []
    lines: list[str] = []
    while len(lines) < MOST_FAULTS:
        pickler = _TracingPickler(culprits)
        try:
            pickler.dump([value for _, value in roots])
        except Exception as error:
            culprit = pickler.trail[-1] if pickler.trail else None
            culprits.append(culprit)
            lines.append(f"{_path_to(pickler.trail, roots)} {_problem(culprit, error)}. {_cure(culprit)}")
            if isinstance(error.__cause__, RecursionError):
                break
        else:
            break
    return "\n".join(dict.fromkeys(lines)) or None


class _Nowhere:
    def write(self, _chunk: Any) -> None:
        pass


class _TracingPickler(JobPickler):
    """The last object that it met is the one that failed. Known culprits are passed over."""

    def __init__(self, culprits: list[Any]) -> None:
        super().__init__(_Nowhere())
        self.trail: deque[Any] = deque(maxlen=100)
        self._culprits = culprits

    def reducer_override(self, value: Any) -> Any:
        if any(value is culprit for culprit in self._culprits):
            return tuple, ()
        self.trail.append(value)
        return super().reducer_override(value)


def _path_to(trail: deque[Any], roots: list[Part]) -> str:
    """Of the culprit; or, where that can't be reached by attributes, of what was pickled just before it."""
    wanted = {id(value): age for age, value in enumerate(reversed(trail)) if not (age and callable(value))}
    nearest = len(trail), f"something in {roots[0][0]}"
    for path, value in _everything_under(roots):
        if wanted.get(id(value)) == 0:
            return path
        if id(value) in wanted:
            nearest = min(nearest, (wanted[id(value)], f"something in or beside {path}"))
    return nearest[1]


def _everything_under(roots: list[Part]) -> Iterator[Part]:
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            waiting.extend((path + label, part) for label, part in parts_of(value) if type(part) not in PLAIN)


def _problem(culprit: Any, error: Exception) -> str:
    if isinstance(error, UnsendableError):
        return str(error)
    if isinstance(culprit, io.IOBase):
        return "is an open file"
    kind = type(culprit)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    reason = "" if str(error).startswith("cannot pickle") else f" ({str(error).rstrip('.')})"
    return f"is of type {name}, which can't be pickled{reason}"


def _cure(culprit: Any) -> str:
    if isinstance(culprit, GeneratorType):
        return "Keep a list of its items, or the function that makes it, and call that in __iter__."
    if isinstance(culprit, Tensor):
        return "Keep it on the CPU, and move each batch to the device."
    name = f"{type(culprit).__module__}.{type(culprit).__name__}"
    if re.search("(?i)file|_io|socket|sqlite|h5py|lmdb|environment|connection|cursor|transaction|mmap", name):
        return f"Keep its path or address, open it {_ON_FIRST_USE}"
    return f"Make it {_ON_FIRST_USE}"
