"""Finds NaN and Inf in losses, gradients and weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.engine.buffers import Buffers
from framework.engine.ranks import Ranks
from framework.engine.sharding import own_part
from framework.host.errors import RunError

NOT_FINITE_CURE = "Lower training.optimizer.lr, set training.clip_grad_norm, or look for NaN in the data."
MEND_CURE = "Mend that data, or leave it out of data.source."


class Guard:
    """Finds a step that would poison the model, and undoes what its forward pass did to the buffers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self.buffers = Buffers(model)

    def check_weights(self, step: int) -> None:
        trained = [one for one in self._model.parameters() if one.requires_grad and not is_lazy(one)]
        if not all(self.are_finite([*trained, *self.buffers.statistics()])):
            problem = f"The weights are not finite after step {step}, and were not saved"
            raise RunError(f"{problem}. {NOT_FINITE_CURE}")

    @torch.no_grad()
    def are_finite(self, *groups: list[Tensor]) -> list[bool]:
        """For each group, whether all of it is finite on every rank. It waits for a GPU once."""
        dense = [[one._values() if one.is_sparse else own_part(one) for one in group] for group in groups]
        if self._ranks.device.type == "cuda":
            finite = list(map(math.isfinite, torch.stack(list(map(self._largest, dense))).tolist()))
        else:
            finite = list(map(_is_finite, dense))
        return [not anywhere for anywhere in self._ranks.highest(*(not one for one in finite))]

    def _largest(self, tensors: list[Tensor]) -> Tensor:
        """NaN if any value is. Unlike a sum, it can't overflow."""
        zero = torch.zeros((), device=self._ranks.device)
        return nn.utils.get_total_norm([zero, *(one for one in tensors if one.numel())], math.inf)


def _is_finite(tensors: list[Tensor]) -> bool:
    vectors = [tensor for tensor in tensors if tensor.ndim == 1]
    parts = [tensor for tensor in tensors if tensor.ndim != 1] + [torch.cat(vectors or [torch.zeros(0)])]
    # A sum is quick, but may overflow where no single value has.
    total = sum(abs(part.sum().item()) for part in parts)
    return math.isfinite(total) or all(tensor.isfinite().all() for tensor in tensors)
