"""This process's place among the ranks of torch.distributed."""

import atexit
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def end_without_the_gil(group: Any) -> None:
    """For a gloo group, which waits for its threads when it is freed. They need the GIL to drop tensors.

    torch 2.6 frees a group with the GIL held, and so can hang for good. It frees a backend without, so the
    backend is kept until just after the group has gone.
    """
    keeper = weakref.finalize(group, lambda _: None, group._get_backend(torch.device("cpu")))
    # Groups are still closed after the exit hooks of `weakref` have run.
    keeper.atexit = False


def wait_at_exit() -> None:
    """For whoever calls a collective. The wait comes before the exit hooks registered so far."""
    atexit.unregister(_let_threads_finish)
    atexit.register(_let_threads_finish)


def _let_threads_finish() -> None:
    # gloo's threads need the GIL to drop the last tensors, and abort the process if Python has begun to end.
    time.sleep(0.2)
