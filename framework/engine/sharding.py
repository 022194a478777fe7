"""FSDP2: each rank holds a slice of every weight, of its gradient and of its optimiser state."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.engine.ranks import Ranks
from framework.host.errors import SettingError

# Gathering a smaller block on its own would cost more time than it saves memory.
LEAST_IN_A_BLOCK = 100_000
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class Sharding:
    def __init__(self, task: Any, ranks: Ranks) -> None:
        if callable(getattr(task, "step", None)):
            raise unfit("the task has a step of its own", "give it only a loss")
        if ranks.device.type == "cpu" and not shards_on_cpu():
            raise unfit(f"torch {torch.__version__} shards only on GPUs", "upgrade torch")
        if not ranks.reduces_on_device:
            raise unfit("Windows can't reduce tensors on a GPU", "train in WSL 2 or a container")
        self._task, self._ranks = task, ranks
        self._roots: dict[nn.Module, Any] = {}

    def shard(self, model: nn.Module) -> None:
        """In place. The slices go to the device, so the whole model need never fit there."""
        # On use: they take a second to import, and some builds of torch lack them.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for name in sparse_weights(model):
            raise unfit(f"{name} has sparse gradients", "set its sparse=False")
        for name, parameter in model.named_parameters():
            if is_lazy(parameter):
                raise unfit(f"the size of {name} is not known before the first step", "give its layer a size")
            if not parameter.ndim:
                raise unfit(f"{name} is a scalar", "give it the shape [1]")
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
        """After a forward pass with no backward pass, which leaves the root's weights gathered."""
        self._roots[model].reshard()


class _Root(nn.Module):
    """Around the task's whole loss, so that the task may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Any]) -> Any:
        return loss()


def _blocks(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The outermost members of containers. Each is gathered only while it runs."""
    for child in module.children():
        own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
        stands_alone = all(uses[parameter] == count for parameter, count in own.items())
        is_block = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if is_block and stands_alone and sum(map(Tensor.numel, own)) >= LEAST_IN_A_BLOCK:
            yield child
        else:
            yield from _blocks(child, uses)


def sparse_weights(model: nn.Module) -> dict[str, Tensor]:
    tables = ((n, one) for n, one in model.named_modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag))
    return {name or "the model": table.weight for name, table in tables if table.sparse}


def shards_on_cpu() -> bool:
    return hasattr(torch.cpu.Stream, "record_event")


def unfit(why: str, other_cure: str) -> SettingError:
    return SettingError("run.strategy", f"can't be fsdp: {why}. Use ddp, or {other_cure}.")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """All ranks must call this together."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def sliced_like(full: Any, model: Any) -> Any:
    """This rank's slice of `full`, if `model` is a sharded tensor of its shape; otherwise `full`."""
    if not (is_sharded(model) and isinstance(full, Tensor) and full.shape == model.shape):
        return full
    mesh = model.device_mesh
    rows = -(-len(full) // mesh.size())
    part = full[mesh.get_local_rank() * rows :][:rows].to(model.device, copy=True).contiguous()
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, mesh, model.placements, shape=model.shape, stride=model.stride())
