"""This process's place among the ranks of torch.distributed."""

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)
