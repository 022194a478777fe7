"""This process among the others of its run. With one process, every call here returns at once."""

import atexit
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from framework.config.schema import Run
from framework.engine.devices import take_device
from framework.host import network
from framework.host.cpus import local_ranks
from framework.host.errors import InputError, RunError
from framework.host.network import ALWAYS_HAS_LIBUV
from framework.loader.group import end_without_the_gil, has_group, place, wait_at_exit

Value = TypeVar("Value")
Number = TypeVar("Number", bound=float | Tensor)
# Ranks wait for the first one's download. A dead rank doesn't need this to run out: its sockets close.
PATIENCE = timedelta(hours=12)
# torch does not declare its stores to type checkers.
_c10d: Any = dist
# Kinds of gradient. Where ranks differ, the highest counts.
_NONE, _SPARSE, _DENSE = range(3)
_OF_TORCHRUN = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
# torch's, Slurm's, Open MPI's and MPICH's.
_TASK_COUNTS = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
_GLOO_TRANSPORT = re.compile(r"gloo[/\\]transport|connectFullMesh")


class LostRankError(RunError):
    """What a rank sees of another one's failure."""


class RankTimeoutError(LostRankError):
    pass


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process."""
    return set(_OF_TORCHRUN) <= set(os.environ) or has_group()


def check_launcher(run: Run) -> None:
    """Refuse to be one of several tasks that can't find each other. Each would train the whole run alone."""
    if is_launched() or run.nodes > 1 or run.processes == 1:
        return
    for name in _TASK_COUNTS:
        count = os.environ.get(name, "")
        # A batch script has Slurm's variables too, and is a single task.
        is_script = name == "SLURM_NTASKS" and os.environ.get("SLURM_PROCID", "0") == "0"
        if count.isdecimal() and int(count) > 1 and not is_script:
            missing = ", ".join(one for one in _OF_TORCHRUN if one not in os.environ)
            problem = f"{name}={count} says that this is one of {count} tasks, but they can't find each other"
            together = f"To train as one job, set {missing}, or start one task a machine with run.nodes."
            raise InputError(f"{problem}. {together} To keep the tasks independent, set run.processes=1.")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # On gloo, so that agreeing on something doesn't wait for the GPU.
    control: Any = None
    # The same, for waits that run.timeout_minutes does not bound.
    patient: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def reduces_on_device(self) -> bool:
        """If not, tensors go through host memory."""
        return self.device.type != "cuda" or network.REDUCES_ON_GPU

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

    def raise_to_highest(self, flag: Tensor) -> None:
        """In place and on the device, so that the host does not wait for a GPU."""
        if self.size > 1:
            self._reduce(flag, dist.ReduceOp.MAX)

    def add_up(self, value: Number) -> Number:
        """The sum over all ranks. A tensor stays on its device."""
        if self.size == 1:
            return value
        total = value.clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        if total.is_cpu:
            dist.all_reduce(total, group=self.control)
        else:
            self._reduce(total, dist.ReduceOp.SUM)
        return cast(Number, total if isinstance(value, Tensor) else total.item())

    def _reduce(self, tensor: Tensor, how: Any) -> None:
        if self.reduces_on_device:
            dist.all_reduce(tensor, how)
        else:
            dist.all_reduce(on_host := tensor.cpu(), how, group=self.control)
            tensor.copy_(on_host)

    def from_main(self, find: Callable[[], Value]) -> Value:
        """What `find` gives on the main rank. A refusal reaches all, or they would report a lost rank."""
        outcome: list[Any] = [None]
        try:
            outcome[0] = find() if self.is_main else None
        except InputError as refusal:
            outcome[0] = refusal
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0, group=self.patient, device=torch.device("cpu"))
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        found: Value = outcome[0]
        return found

    @contextmanager
    def first_alone(self) -> Iterator[None]:
        """Each machine's first rank runs the block before the others, which then find its files there."""
        if self.local_rank:
            self._wait_for_all()
        yield
        if not self.local_rank:
            self._wait_for_all()

    def _wait_for_all(self) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=self.patient)

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for alike in _in_bundles([tensor.detach() for tensor in tensors]):
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                flat = flat if self.reduces_on_device else flat.cpu()
                dist.broadcast(flat, 0, group=self.control if flat.is_cpu else None)
                for tensor, part in zip(alike, flat.split([one.numel() for one in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """What DDP does, where it can't be used. A parameter that no rank has used keeps no gradient."""
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters]
        kinds = self.highest(*(_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in gradients))
        for parameter in (one for one, kind in zip(parameters, kinds, strict=True) if kind == _SPARSE):
            self._average_sparse(parameter)
        if dense := [one for one, kind in zip(parameters, kinds, strict=True) if kind == _DENSE]:
            flat = torch.cat(
                [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in dense]
            )
            self._reduce(flat.div_(self.size), dist.ReduceOp.SUM)
            for parameter, part in zip(dense, flat.split([p.numel() for p in dense]), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    def _average_sparse(self, parameter: Tensor) -> None:
        """Through host memory, as NCCL can't reduce sparse tensors. They hold only the rows of a batch."""
        own = None if parameter.grad is None else parameter.grad.cpu().coalesce()
        first, *others = (one for one in self.gather(own) if one is not None)
        parameter.grad = (sum(others, first).coalesce() / self.size).to(parameter.device)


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
    is_alone = int(os.environ.get("WORLD_SIZE", place()[1])) == 1
    device = take_device(run, local_rank, local_ranks(), is_alone) if launched else take_device(run)
    if launched:
        # The group outlives a failed run: closing it would make the others fail first, and hide the cause.
        atexit.unregister(_close_group)
        wait_at_exit()
    timeout = timedelta(minutes=run.timeout_minutes)
    with explaining_lost_ranks(run):
        if launched and not has_group():
            _start_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo", timeout)
        rank, size = place()
        limits = (timeout, max(timeout, PATIENCE)) if size > 1 else ()
        groups = [dist.new_group(backend="gloo", timeout=limit) for limit in limits]
        for group in groups:
            end_without_the_gil(group)
        ranks = Ranks(device, rank, size, local_rank, *groups)
        yield ranks
        ranks.highest(0)
    for group in groups:
        dist.destroy_process_group(group)
    if launched:
        # The default group is kept for the script's next run.
        atexit.register(_close_group)
        # Again, since the wait must come before the closing.
        wait_at_exit()


@contextmanager
def explaining_lost_ranks(run: Run) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        in_store = dist.is_available() and isinstance(error, dist.DistStoreError | dist.DistNetworkError)
        if isinstance(error, RunError) or not (in_store or _GLOO_TRANSPORT.search(str(error))):
            raise
        rank = os.environ.get("RANK") or place()[0]
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            problem = (
                f"Rank {rank} had no answer from another within run.timeout_minutes={run.timeout_minutes:g}"
            )
            cure = "That one is frozen, or its machine is gone. If it was only slow, raise the limit."
            raise RankTimeoutError(f"{problem}. {cure}") from error
        detail = re.sub(r"\[\S+:\d+\] |\. This is typically.*", "", str(error).partition("\n")[0])
        problem = f"Rank {rank} lost its connection to another ({detail})"
        raise LostRankError(f"{problem}. Look for that rank's own error.") from error


def open_store(host: str, port: int, timeout: timedelta, *, hosting: bool) -> Any:
    libuv = ALWAYS_HAS_LIBUV and os.environ.get("USE_LIBUV", "1") == "1"
    # Later releases have no other kind of store.
    choice = {"use_libuv": libuv} if torch.__version__ < "2.16" else {}
    return _c10d.TCPStore(host, port, None, hosting, timeout, wait_for_workers=False, **choice)


def _start_group(backend: str, timeout: timedelta) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    hosting = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = open_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout, hosting=hosting)
    fresh = _c10d.PrefixStore(_name_attempt(store, rank, size, timeout), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)
    if backend == "gloo":
        end_without_the_gil(dist.group.WORLD)


def _name_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun's store outlives a restart, and gloo would read the dead ranks' addresses from it.

    The restart count won't do for a name, since each machine has its own. So the main rank makes one up, and
    hands it to every rank that draws a ticket.
    """
    deadline = time.monotonic() + timeout.total_seconds()

    def pause() -> None:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Timed out before all ranks had started.")
        time.sleep(0.01)

    if rank:
        ticket = f"crosstrain/ticket/{store.add('crosstrain/tickets', 1)}"
        while not store.check([ticket]):
            pause()
        name: str = store.get(ticket).decode()
        store.add(f"{name}/joined", 1)
        return name
    name, answered = uuid.uuid4().hex, 0
    while store.add(f"{name}/joined", 0) < size - 1:
        drawn = store.add("crosstrain/tickets", 0)
        for number in range(answered, drawn):
            store.set(f"crosstrain/ticket/{number + 1}", name)
        answered = drawn
        pause()
    return name


def _close_group() -> None:
    if has_group():
        dist.destroy_process_group()
