"""DDP: each rank holds the whole model, and their gradients are averaged."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from framework.engine.ranks import Ranks
from framework.engine.sharding import sparse_weights
from framework.engine.tasks import as_result
from framework.host.errors import SettingError


def ddp_can_reduce(model: nn.Module, ranks: Ranks) -> bool:
    """DDP reduces on the device, which Windows can't do on a GPU, nor NCCL for sparse gradients."""
    return ranks.reduces_on_device and not (ranks.device.type == "cuda" and sparse_weights(model))


def replicated(model: nn.Module, loss: Callable[[Any], Any], find_unused: bool) -> DistributedDataParallel:
    # We share the buffers ourselves: DDP's broadcast fails on a cache that has grown on one rank.
    ddp = DistributedDataParallel(_WithLoss(model, loss), find_unused_parameters=find_unused)
    ddp.broadcast_buffers = False
    # DDP regroups the gradients after its first step, which changes the order of a sum over three ranks or
    # more. Regrouped at once, the first step after a resume rounds as it would have in an unbroken run.
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    return ddp


class _WithLoss(nn.Module):
    """DDP wraps the task's whole loss, so that the task gets the bare model under any number of ranks."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], Any]) -> None:
        super().__init__()
        # DDP sends gradients in the order that it finds the parameters, and the last layers' are ready first.
        # It tells a sparse gradient by the layer that it finds the parameter in.
        sparse = set(sparse_weights(model).values())
        self.backwards = nn.ParameterList([one for one in model.parameters() if one not in sparse][::-1])
        self.model = model
        self._loss = loss

    def forward(self, batch: Any) -> Any:
        result = as_result(self._loss(batch))
        # DDP expects a gradient through every tensor that it sees returned.
        result.pop("outputs", None)
        return {k: v.detach() if k != "loss" and isinstance(v, Tensor) else v for k, v in result.items()}


def check_reduced(ddp: DistributedDataParallel) -> None:
    """DDP itself checks only at the next forward pass, by when the ranks would be waiting on each other."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        problem = "must be true for this model: some of its parameters took no part in the loss."
        raise SettingError("run.find_unused_parameters", problem) from None
