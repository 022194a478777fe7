"""Training on several ranks: the process group, collectives, DDP and FSDP2."""

import atexit
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from framework.config.schema import Config, RunConfig
from framework.data.batching import MicroBatchInfo
from framework.engine.batch_norm import SyncedBatchNorm, can_sync
from framework.engine.devices import (
    NO_CONTEXT,
    buffers_dict,
    non_persistent_buffers,
    select_device,
)
from framework.host.errors import InputError, RunError, SettingError
from framework.host.resources import local_ranks
from framework.host.system import ALWAYS_HAS_LIBUV, REDUCES_ON_GPU
from framework.loader.epochs import free_without_the_gil, has_group, rank_and_world_size, wait_at_exit
from framework.loader.rng import derive_seed
from framework.tasks.base import as_result, members_of, modules_of

Value = TypeVar("Value")
Number = TypeVar("Number", bound=float | Tensor)
# Ranks wait this long for the first one's download. A dead rank is noticed sooner: its sockets close.
_LONG_TIMEOUT = timedelta(hours=12)
# torch does not declare its stores to type checkers.
_c10d: Any = dist
# Kinds of gradient. Where ranks differ, the highest counts.
_NONE, _SPARSE, _DENSE = range(3)
_TORCHRUN_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
# torch's, Slurm's, Open MPI's and MPICH's.
_TASK_COUNT_VARIABLES = (
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
)
_GLOO_TRANSPORT = re.compile(r"gloo[/\\]transport|connectFullMesh")

# For FSDP, gathering a smaller block on its own would cost more time than it saves memory.
_MIN_BLOCK_PARAMETERS = 100_000
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class LostRankError(RunError):
    """Another rank has failed. That rank's own error is the cause."""


class RankTimeoutError(LostRankError):
    """Another rank has not answered in time."""


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process."""
    return set(_TORCHRUN_VARIABLES) <= set(os.environ) or has_group()


def check_launcher(run: RunConfig) -> None:
    """Refuse to be one of several tasks that can't find each other. Each would train the whole run alone."""
    if is_launched() or run.nodes > 1 or run.processes == 1:
        return
    for name in _TASK_COUNT_VARIABLES:
        count = os.environ.get(name, "")
        # A batch script has Slurm's variables too, and is a single task.
        is_script = name == "SLURM_NTASKS" and os.environ.get("SLURM_PROCID", "0") == "0"
        if count.isdecimal() and int(count) > 1 and not is_script:
            missing = ", ".join(one for one in _TORCHRUN_VARIABLES if one not in os.environ)
            problem = f"{name}={count} says that this is one of {count} tasks, but they can't find each other"
            together = f"To train as one job, set {missing}, or start one task a machine with run.nodes."
            raise InputError(f"{problem}. {together} To keep the tasks independent, set run.processes=1.")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and the collectives. With one rank, those do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # A gloo group, so that exchanging a few numbers does not wait for the GPU.
    group: Any = None
    # The same, for waits that run.timeout_minutes does not bound.
    slow_group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def reduces_on_device(self) -> bool:
        """Whether tensors can be reduced where they are. If not, they go through host memory."""
        return self.device.type != "cuda" or REDUCES_ON_GPU

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over all ranks."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.group)
        return list(values.tolist())

    def all_reduce_max_on_device(self, flag: Tensor) -> None:
        """The maximum over all ranks, in place and on the device, so that the host does not wait."""
        if self.size > 1:
            self._reduce(flag, dist.ReduceOp.MAX)

    def add_up(self, value: Number) -> Number:
        """The sum over all ranks. A tensor stays on its device."""
        if self.size == 1:
            return value
        total = value.clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        if total.is_cpu:
            dist.all_reduce(total, group=self.group)
        else:
            self._reduce(total, dist.ReduceOp.SUM)
        return cast(Number, total if isinstance(value, Tensor) else total.item())

    def _reduce(self, tensor: Tensor, how: Any) -> None:
        if self.reduces_on_device:
            dist.all_reduce(tensor, how)
        else:
            dist.all_reduce(on_host := tensor.cpu(), how, group=self.group)
            tensor.copy_(on_host)

    def from_main(self, find: Callable[[], Value]) -> Value:
        """Run `find` on the main rank, and return its result on all.

        An InputError is raised on all too, or the others would report a lost rank.
        """
        outcome: list[Any] = [None]
        try:
            outcome[0] = find() if self.is_main else None
        except InputError as refusal:
            outcome[0] = refusal
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0, group=self.slow_group, device=torch.device("cpu"))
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
            dist.all_reduce(torch.zeros(1), group=self.slow_group)

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the main rank's."""
        if self.size > 1:
            for alike in _buckets([tensor.detach() for tensor in tensors]):
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                flat = flat if self.reduces_on_device else flat.cpu()
                dist.broadcast(flat, 0, group=self.group if flat.is_cpu else None)
                for tensor, part in zip(alike, flat.split([one.numel() for one in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """What DDP does, where it can't be used. A parameter that no rank has used keeps no gradient."""
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters]
        kinds = self.all_reduce_max(
            *(_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in gradients)
        )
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


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group small tensors of the same type and device, to be sent together."""
    small: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() > 1 << 16:
            yield [tensor]
        else:
            small.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    yield from small.values()


@contextmanager
def join_ranks(run: RunConfig) -> Iterator[Ranks]:
    """Take this process's device, and join the others if a launcher started it."""
    launched = is_launched()
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if launched else 0
    is_alone = int(os.environ.get("WORLD_SIZE", rank_and_world_size()[1])) == 1
    device = select_device(run, local_rank, local_ranks(), is_alone) if launched else select_device(run)
    if launched:
        # The group outlives a failed run: closing it would make the others fail first, and hide the cause.
        atexit.unregister(_close_group)
        wait_at_exit()
    timeout = timedelta(minutes=run.timeout_minutes)
    with explain_lost_ranks(run):
        if launched and not has_group():
            _start_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo", timeout)
        rank, size = rank_and_world_size()
        limits = (timeout, max(timeout, _LONG_TIMEOUT)) if size > 1 else ()
        groups = [dist.new_group(backend="gloo", timeout=limit) for limit in limits]
        for group in groups:
            free_without_the_gil(group)
        ranks = Ranks(device, rank, size, local_rank, *groups)
        yield ranks
        ranks.all_reduce_max(0)
    for group in groups:
        dist.destroy_process_group(group)
    if launched:
        # The default group is kept for the script's next run.
        atexit.register(_close_group)
        # Again, since the wait must come before the closing.
        wait_at_exit()


@contextmanager
def explain_lost_ranks(run: RunConfig) -> Iterator[None]:
    """Turn gloo's and the store's connection errors into LostRankError."""
    try:
        yield
    except RuntimeError as error:
        in_store = dist.is_available() and isinstance(error, dist.DistStoreError | dist.DistNetworkError)
        if isinstance(error, RunError) or not (in_store or _GLOO_TRANSPORT.search(str(error))):
            raise
        rank = os.environ.get("RANK") or rank_and_world_size()[0]
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            problem = (
                f"Rank {rank} had no answer from another within run.timeout_minutes={run.timeout_minutes:g}"
            )
            hint = "That one is frozen, or its machine is gone. If it was only slow, raise the limit."
            raise RankTimeoutError(f"{problem}. {hint}") from error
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
    fresh = _c10d.PrefixStore(_agree_on_prefix(store, rank, size, timeout), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)
    if backend == "gloo":
        free_without_the_gil(dist.group.WORLD)


def _agree_on_prefix(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A new key prefix: torchrun's store outlives a restart, and holds the dead ranks' addresses.

    The restart count won't do, since each machine has its own. So the main rank makes a prefix up, and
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


class Parallelism:
    """What a training step does to keep the ranks' models equal. With one rank, it does nothing.

    Gradients are averaged by FSDP if the model is sharded, by DDP where that can work, and otherwise by hand.
    """

    def __init__(
        self, config: Config, model: nn.Module, task: Any, ranks: Ranks, fsdp: "Fsdp | None"
    ) -> None:
        self.fsdp, self._model, self._task, self._ranks = fsdp, model, task, ranks
        self._find_unused = config.run.find_unused_parameters
        self._batch_norm: SyncedBatchNorm | None = None
        if ranks.size > 1 and config.training.sync_batch_norm is not False:
            checks_order = ranks.device.type == "cpu" or self._find_unused
            self._batch_norm = SyncedBatchNorm([model, *modules_of(task)], ranks, checks_order)
        # Whether each backward pass has a collective: FSDP's, or synced BatchNorm's.
        self.syncs_every_backward = bool(fsdp or self._batch_norm)

        is_replicated = ranks.size > 1 and not fsdp
        # DDP reduces on the device, which Windows can't do on a GPU, nor NCCL for sparse gradients.
        can_reduce = ranks.reduces_on_device and not (ranks.device.type == "cuda" and _sparse_weights(model))
        self._uses_ddp = is_replicated and can_reduce and not members_of(task).step
        self._averages_by_hand = is_replicated and not self._uses_ddp
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[bool] = []
        if self._uses_ddp:
            self._update_ddp()
        elif self._averages_by_hand:
            ranks.copy_from_main(model.parameters())

    def share_buffers(self) -> None:
        share_buffers(self._model, self._ranks, except_batch_norm=self._batch_norm is not None)

    def loss_function(self) -> Callable[[Any], Any]:
        """The task's `loss` as a function of the batch, wrapped in DDP or FSDP if either is used."""
        if self._uses_ddp:
            self._update_ddp()
        return self._ddp or partial((self.fsdp or self._task).loss, self._model)

    def no_sync_until_last(self, info: MicroBatchInfo) -> AbstractContextManager[Any]:
        """Let DDP average the gradients only in a batch's last micro-batch."""
        return self._ddp.no_sync() if self._ddp and not info.last else NO_CONTEXT

    def synced_batch_norm(self, info: MicroBatchInfo) -> AbstractContextManager[Any]:
        return self._batch_norm.active(info.weight) if self._batch_norm else NO_CONTEXT

    def end_forward(self) -> None:
        if self._batch_norm:
            self._batch_norm.end_forward()

    def average_gradients(self) -> None:
        """After a batch's last backward pass: check that DDP has averaged them, or do it by hand."""
        # DDP itself checks only in the next forward pass, by when the ranks would be waiting for each other.
        if self._ddp and not _has_reduced(self._ddp):
            problem = "must be true for this model: some of its parameters took no part in the loss."
            raise SettingError("run.find_unused_parameters", problem)
        if self._averages_by_hand:
            self._ranks.average_gradients([one for one in self._model.parameters() if one.requires_grad])

    def _update_ddp(self) -> None:
        """DDP averages only what was trainable when it was built, so it is rebuilt when that changes."""
        trainable = [parameter.requires_grad for parameter in self._model.parameters()]
        if trainable == self._trainable:
            return
        self._trainable = trainable
        with_loss = _WithLoss(self._model, partial(self._task.loss, self._model))
        self._ddp = DistributedDataParallel(with_loss, find_unused_parameters=self._find_unused)
        # We share the buffers ourselves: DDP's broadcast fails on a cache that has grown on one rank.
        self._ddp.broadcast_buffers = False
        # DDP regroups the gradients after its first step, which changes the order of a sum over three ranks
        # or more. Regrouped at once, the first step after a resume rounds as it would in an unbroken run.
        _rebuild_buckets(self._ddp)


class _WithLoss(nn.Module):
    """DDP wraps the task's whole loss, so that the task gets the bare model under any number of ranks."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], Any]) -> None:
        super().__init__()
        # DDP sends gradients in the order that it finds the parameters, and the last layers' are ready first.
        # It tells a sparse gradient by the layer that it finds the parameter in.
        sparse = set(_sparse_weights(model).values())
        self.backwards = nn.ParameterList([one for one in model.parameters() if one not in sparse][::-1])
        self.model = model
        self._loss = loss

    def forward(self, batch: Any) -> Any:
        result = as_result(self._loss(batch))
        # DDP expects a gradient through every tensor that it sees returned.
        result.pop("outputs", None)
        return {k: v.detach() if k != "loss" and isinstance(v, Tensor) else v for k, v in result.items()}


def share_buffers(model: nn.Module, ranks: Ranks, except_batch_norm: bool = False) -> None:
    """Give every rank the main rank's buffers, which are the ones that get saved."""
    if ranks.size == 1:
        return
    buffers = {
        f"{path}.{name}": buffer
        for path, layer in model.named_modules()
        if not (except_batch_norm and can_sync(layer))
        for name, buffer in buffers_dict(layer).items()
        if name not in non_persistent_buffers(layer)
    }
    if not buffers:
        return
    writable = {path: one for path, one in buffers.items() if one is not None and _can_be_written(one)}
    layout = {path: (tuple(one.shape), str(one.dtype)) for path, one in writable.items()}
    highest, lowest = ranks.all_reduce_max(number := derive_seed(repr(layout)) >> 2, -number)
    # A cache may have grown on one rank. It stays that rank's own.
    layouts = [] if highest == -lowest else ranks.gather(layout)
    ranks.copy_from_main(
        one for path, one in writable.items() if all(t.get(path) == layout[path] for t in layouts)
    )


def _can_be_written(buffer: Tensor) -> bool:
    return not (is_lazy(buffer) or buffer.is_sparse or 0 in buffer.stride())


class Fsdp:
    """Shards models over the ranks with FSDP2, and runs the task's loss on them."""

    def __init__(self, task: Any, ranks: Ranks) -> None:
        if members_of(task).step:
            raise fsdp_error("the task has a step of its own", "give it only a loss")
        if ranks.device.type == "cpu" and not shards_on_cpu():
            raise fsdp_error(f"torch {torch.__version__} shards only on GPUs", "upgrade torch")
        if not ranks.reduces_on_device:
            raise fsdp_error("Windows can't reduce tensors on a GPU", "train in WSL 2 or a container")
        self._task, self._ranks = task, ranks
        self._roots: dict[nn.Module, Any] = {}

    def shard(self, model: nn.Module) -> None:
        """Shard in place. Only the slices go to the device, so the whole model need never fit there."""
        # On use: they take a second to import, and some builds of torch lack them.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for name in _sparse_weights(model):
            raise fsdp_error(f"{name} has sparse gradients", "set its sparse=False")
        for name, parameter in model.named_parameters():
            if is_lazy(parameter):
                raise fsdp_error(
                    f"the size of {name} is not known before the first step", "give its layer a size"
                )
            if not parameter.ndim:
                raise fsdp_error(f"{name} is a scalar", "give it the shape [1]")
            parameter.data = parameter.data.contiguous()
        self._ranks.copy_from_main([*model.parameters(), *model.buffers()])
        mesh = init_device_mesh(self._ranks.device.type, (self._ranks.size,))
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        for block in _blocks(model, uses):
            fully_shard(block, mesh=mesh)
        self._roots[model] = fully_shard(_Root(model), mesh=mesh)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self.run(model, lambda: self._task.loss(model, batch))

    def run(self, model: nn.Module, forward: Callable[[], Any]) -> Any:
        return self._roots[model](forward)

    def release(self, model: nn.Module) -> None:
        """Shard the root's weights again, which stay gathered after a forward pass with no backward."""
        self._roots[model].reshard()


class _Root(nn.Module):
    """FSDP wraps the task's whole loss, so that the task may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Any]) -> Any:
        return loss()


def _blocks(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The modules to shard one by one: the outermost members of containers, if large and not tied."""
    for child in module.children():
        own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
        stands_alone = all(uses[parameter] == count for parameter, count in own.items())
        is_block = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if is_block and stands_alone and sum(map(Tensor.numel, own)) >= _MIN_BLOCK_PARAMETERS:
            yield child
        else:
            yield from _blocks(child, uses)


def _sparse_weights(model: nn.Module) -> dict[str, Tensor]:
    tables = ((n, one) for n, one in model.named_modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag))
    return {name or "the model": table.weight for name, table in tables if table.sparse}


def shards_on_cpu() -> bool:
    return hasattr(torch.cpu.Stream, "record_event")


def fsdp_error(why: str, alternative: str) -> SettingError:
    return SettingError("run.strategy", f"can't be fsdp: {why}. Use ddp, or {alternative}.")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """Gather a sharded tensor, which all ranks must do together. Return any other as it is."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def local_tensor(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def sliced_like(full: Any, sharded: Any) -> Any:
    """This rank's slice of `full`, if `sharded` is a sharded tensor of its shape; otherwise `full`."""
    if not (is_sharded(sharded) and isinstance(full, Tensor) and full.shape == sharded.shape):
        return full
    mesh = sharded.device_mesh
    rows = -(-len(full) // mesh.size())
    part = full[mesh.get_local_rank() * rows :][:rows].to(sharded.device, copy=True).contiguous()
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, mesh, sharded.placements, shape=sharded.shape, stride=sharded.stride())


# torch's private names. Besides `_c10d` above, only these functions use any that concern
# ranks. tests/test_engine/test_private_names.py tests each.


def _rebuild_buckets(ddp: DistributedDataParallel) -> None:
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()


def _has_reduced(ddp: DistributedDataParallel) -> bool:
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def collectives_so_far() -> int:
    """How many collectives the default process group has run."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())
