"""Explains which part of an object can't be pickled, and what to do about it."""

import io
import math
import re
from collections import deque
from collections.abc import Iterator
from types import GeneratorType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from framework.loader.pickling import JobPickler, LoaderJob, UnpicklableError
from framework.loader.tree import (
    Child,
    walk,
)

_MAX_EXPLAINED = 5


def explain_pickle(obj: Any) -> str | None:
    """Why `obj`, or a loader's dataset and functions, can't go to workers; None if it can.

    It reads nothing from the object's files and iterators, and opens none.
    """
    if isinstance(obj, DataLoader):
        return explain_unpicklable(LoaderJob(obj.dataset, obj.collate_fn, obj.worker_init_fn).parts())
    is_dataset = hasattr(type(obj), "__getitem__") and not isinstance(obj, dict | list | tuple)
    return explain_unpicklable([("dataset" if is_dataset else "obj", obj)])


def explain_unpicklable(roots: list[Child]) -> str | None:
    """A line for each object under `roots` that can't be pickled; None if all can."""
    lines = (f"{path} {problem}. {hint}" for path, problem, hint in find_unpicklable(roots))
    return "\n".join(dict.fromkeys(lines)) or None


class Unpicklable(NamedTuple):
    path: str
    problem: str
    hint: str


def find_unpicklable(roots: list[Child]) -> Iterator[Unpicklable]:
    """Pickle `roots` again and again, each time leaving out the objects that have failed so far."""
    failed: list[Any] = []
    for _ in range(_MAX_EXPLAINED):
        pickler = _TracingPickler(skipped=failed)
        try:
            pickler.dump([value for _, value in roots])
            return
        except Exception as error:
            last = pickler.trail[-1] if pickler.trail else None
            failed.append(last)
            yield Unpicklable(_path_to(pickler.trail, roots), _problem(last, error), _hint(last))
            if isinstance(error.__cause__, RecursionError):
                return


class _TracingPickler(JobPickler):
    """Records the latest objects in `trail`, whose last is the one that failed. Leaves out `skipped`."""

    def __init__(self, skipped: list[Any]) -> None:
        super().__init__(SimpleNamespace(write=lambda _chunk: None))
        self.trail: deque[Any] = deque(maxlen=100)
        self._skipped = skipped

    def reducer_override(self, value: Any) -> Any:
        if any(value is one for one in self._skipped):
            return tuple, ()
        self.trail.append(value)
        return super().reducer_override(value)


def _path_to(trail: deque[Any], roots: list[Child]) -> str:
    """The path of the object that failed or, if attributes don't lead to it, of one pickled just before."""
    wanted = {id(value): age for age, value in enumerate(reversed(trail)) if not (age and callable(value))}
    nearest = len(trail), f"something in {roots[0][0]}"
    for path, value in walk(roots, max_entries=math.inf):
        if wanted.get(id(value)) == 0:
            return path
        if id(value) in wanted:
            nearest = min(nearest, (wanted[id(value)], f"something in or beside {path}"))
    return nearest[1]


def _problem(value: Any, error: Exception) -> str:
    if isinstance(error, UnpicklableError):
        return str(error)
    if isinstance(value, io.IOBase):
        return "is an open file"
    kind = type(value)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    reason = "" if str(error).startswith("cannot pickle") else f" ({str(error).rstrip('.')})"
    return f"is of type {name}, which can't be pickled{reason}"


def _hint(value: Any) -> str:
    if isinstance(value, GeneratorType):
        return "Keep a list of its items, or the function that makes it, and call that in __iter__."
    if isinstance(value, Tensor):
        return "Keep it on the CPU, and move each batch to the device."
    name = f"{type(value).__module__}.{type(value).__name__}"
    when = "on first use, in __getitem__, and leave it out in __getstate__."
    if re.search("(?i)file|_io|socket|sqlite|h5py|lmdb|environment|connection|cursor|transaction|mmap", name):
        return f"Keep its path or address, open it {when}"
    return f"Make it {when}"
