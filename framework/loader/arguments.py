"""Checks the arguments that torch's DataLoader does not see."""

import multiprocessing
from multiprocessing.context import BaseContext
from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

# The least value of each, and whether it may be None.
_WHOLE_NUMBERS = {
    "prefetch_factor": (0, True),
    "shards": (1, False),
    "max_errors": (0, False),
    "prefetch_bytes": (1, True),
    "max_worker_growth": (1, True),
}


def worker_count(value: Any) -> int | str:
    if isinstance(value, Integral) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and value == "auto":
        return value
    raise ValueError(f"num_workers must be 'auto' or a non-negative whole number, not {value!r}.")


def context_of(value: Any) -> BaseContext | None:
    if isinstance(value, str):
        if value not in (methods := multiprocessing.get_all_start_methods()):
            choices = f"This system has {', '.join(methods)}; None takes its default."
            raise ValueError(f"multiprocessing_context can't be {value!r}. {choices}")
        return multiprocessing.get_context(value)
    if value is None or isinstance(value, BaseContext):
        return value
    raise TypeError(f"multiprocessing_context must be a start method's name or a context, not {value!r}.")


def check_arguments(loader: Any) -> None:
    for name, (least, optional) in _WHOLE_NUMBERS.items():
        value = getattr(loader, name)
        if not ((optional and value is None) or (_is_whole(name, value) and value >= least)):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if not (loader.seed is None or isinstance(loader.seed, Integral)):
        raise ValueError(f"seed must be a whole number or None, not {loader.seed!r}.")
    if loader.on_error not in ("raise", "skip", "retry"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'retry', not {loader.on_error!r}.")
    streams = isinstance(loader.dataset, IterableDataset)
    if streams and loader.on_error != "raise":
        problem = (
            f"on_error={loader.on_error!r} needs a map-style dataset: a stream that has raised can't go on"
        )
        raise ValueError(f"{problem}. Catch the error inside __iter__.")
    if not streams and loader.shards != 1:
        raise ValueError("shards is for an IterableDataset. Remove it: any worker can load any index.")
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if loader.split_by_rank and any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        problem = "split_by_rank=True would split again what the sampler has split among the ranks"
        raise ValueError(f"{problem}. Remove it. (Lightning adds such a sampler by itself.)")


def _is_whole(name: str, value: Any) -> bool:
    # A number of bytes is often written as 2e9.
    in_bytes = name in ("prefetch_bytes", "max_worker_growth")
    return isinstance(value, Integral) or (in_bytes and isinstance(value, float) and value.is_integer())
