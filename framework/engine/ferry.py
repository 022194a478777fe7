"""Copies batches to a GPU on a stream of their own, while it is still at work on the step before."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def ferried(batch: Any, device: torch.device) -> Any:
    """Kernels that are launched from now on wait for the copy, and the host does not.

    Anything but plain tensors in plain containers is left for `move`: its tensors can't all be found.
    """
    if device.type != "cuda":
        return batch

    def copy(tensor: Tensor) -> Tensor:
        steps, copies = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.cuda.stream(copies):
            there = tensor.to(device, non_blocking=True)
        steps.wait_stream(copies)
        # Or the next batch could be copied into this memory while the step still reads it.
        there.record_stream(steps)
        return there

    return with_host_tensors(batch, copy)


def with_host_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    kind = type(batch)
    if kind is Tensor:
        is_plain = batch.layout is torch.strided and not (batch.requires_grad or batch.is_nested)
        return change(batch) if batch.is_cpu and is_plain else batch
    if kind is dict:
        return {name: with_host_tensors(item, change) for name, item in batch.items()}
    return kind([with_host_tensors(item, change) for item in batch]) if kind in (list, tuple) else batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as torch keeps a pool of memory for each."""
    return torch.cuda.Stream(device)
