"""This process's place among the ranks of torch.distributed."""

import atexit
import time

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def wait_at_exit() -> None:
    """For whoever calls a collective. The wait comes before the exit hooks registered so far."""
    atexit.unregister(_let_threads_finish)
    atexit.register(_let_threads_finish)


def _let_threads_finish() -> None:
    # gloo's threads need the GIL to drop the last tensors, and abort the process if Python has begun to end.
    time.sleep(0.2)
