"""This process among the others of its run. With one process, every call here returns at once."""

import atexit
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from framework.config.schema import Run
from framework.engine.devices import choose_device
from framework.host.cpus import local_ranks
from framework.host.errors import InputError
from framework.loader.group import has_group, place

Value = TypeVar("Value")
# Ranks wait for the first one's download. A dead rank doesn't need this to run out: its sockets close.
PATIENCE = timedelta(hours=12)


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ) or has_group()


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # On gloo, so that agreeing on something doesn't wait for the GPU.
    control: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def highest(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.control)
        return list(values.tolist())

    def from_main(self, find: Callable[[], Value]) -> Value:
        """What `find` gives on the main rank. A refusal reaches all, or they would report a lost rank."""
        outcome: list[Any] = [None]
        try:
            outcome[0] = find() if self.is_main else None
        except InputError as refusal:
            outcome[0] = refusal
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0, group=self.control, device=torch.device("cpu"))
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        found: Value = outcome[0]
        return found

    @contextmanager
    def first_alone(self) -> Iterator[None]:
        """Each machine's first rank runs the block before the others, which then find its files there."""
        if self.local_rank:
            self.highest(0)
        yield
        if not self.local_rank:
            self.highest(0)

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for alike in _in_bundles([tensor.detach() for tensor in tensors]):
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                dist.broadcast(flat, 0, group=self.control if flat.is_cpu else None)
                for tensor, part in zip(alike, flat.split([one.numel() for one in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """What DDP does, for a task that takes its own steps."""
        if self.size == 1:
            return
        used = self.highest(*(parameter.grad is not None for parameter in parameters))
        parameters = [parameter for parameter, anywhere in zip(parameters, used, strict=True) if anywhere]
        if not parameters:
            return
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        dist.all_reduce(flat.div_(self.size))
        for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))


def _in_bundles(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors of one kind travel together."""
    small: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() > 1 << 16:
            yield [tensor]
        else:
            small.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    yield from small.values()


@contextmanager
def join_ranks(run: Run) -> Iterator[Ranks]:
    """Take this process's device, and join the others if a launcher started it."""
    launched = is_launched()
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if launched else 0
    kind = choose_device(run, local_ranks() if launched else 1)
    device = torch.device(kind, local_rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    # The group outlives a run that fails: closing it would make the others fail first, and hide the cause.
    atexit.unregister(_leave)
    if launched and not has_group():
        dist.init_process_group("nccl" if kind == "cuda" and dist.is_nccl_available() else "gloo")
    rank, size = place()
    control = dist.new_group(backend="gloo", timeout=PATIENCE) if size > 1 else None
    ranks = Ranks(device, rank, size, local_rank, control)
    yield ranks
    ranks.highest(0)
    if control is not None:
        dist.destroy_process_group(control)
    # Kept for the script's next run: a second group would read the first one's addresses, and hang.
    atexit.register(_leave)


def _leave() -> None:
    # gloo's threads need the GIL to drop the last tensors, and abort the process if Python has begun to end.
    time.sleep(0.2)
    if has_group():
        dist.destroy_process_group()
