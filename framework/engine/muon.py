"""Muon for convolution filters and matrices (`torch.optim.Muon` takes matrices alone).

The method is Keller Jordan's: https://kellerjordan.github.io/posts/muon/
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from framework.engine.sharding import sliced_like, whole

# The published coefficients. They leave singular values near 1, not at it, in very few steps.
QUINTIC = (3.4445, -4.7750, 2.0315)
# Each step on the Gram matrix alone multiplies its rounding errors by about 12.
MOST_STEPS_ON_GRAM = 3


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Move every singular value towards 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    native_bf16 = matrix.is_cuda and torch.cuda.get_device_capability(matrix.device)[0] >= 8
    result: Tensor = (matrix / (matrix.norm() + 1e-7)).to(torch.bfloat16 if native_bf16 else torch.float32)
    # Filters are wide, so their Gram matrix is much the smaller. bf16 is too coarse to work on that.
    at_once = 1 if native_bf16 or matrix.shape[1] < 2 * matrix.shape[0] else MOST_STEPS_ON_GRAM
    with torch.autocast(matrix.device.type, enabled=False):
        for done in range(0, steps, at_once):
            result = _iterate(result, min(at_once, steps - done))
    return result.to(matrix.dtype)


def _iterate(matrix: Tensor, steps: int) -> Tensor:
    """Each step multiplies by a polynomial of the Gram matrix. The matrix meets only their product."""
    linear, cubic, quintic = QUINTIC
    gram = matrix @ matrix.T
    latest = product = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
    if steps == 1:
        return torch.addmm(matrix, product, matrix, beta=linear)
    latest.diagonal().add_(linear)
    for _ in range(steps - 1):
        gram = latest @ gram @ latest
        latest = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        latest.diagonal().add_(linear)
        product = latest @ product
    return product @ matrix


class Muon(Optimizer):
    """Nesterov momentum whose update is orthogonalised, one row for each output channel.

    With `fixed_norm`, a weight is first rescaled so that its rows have length 1 on average. That suits
    layers followed by a normalisation, whose scale would otherwise grow and slow their learning.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_steps: int = 5,
        fixed_norm: bool = False,
    ) -> None:
        if not isinstance(ns_steps, int) or ns_steps < 1:
            raise ValueError(f"ns_steps must be a whole number of 1 or more, not {ns_steps!r}")
        settings = {"momentum": momentum, "weight_decay": weight_decay, "ns_steps": ns_steps}
        super().__init__(params, {"lr": lr, "fixed_norm": fixed_norm, **settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        # As for torch's fused optimisers: 1 on the device, if this step is to change nothing.
        found_inf = getattr(self, "found_inf", None)
        is_spoilt = None if found_inf is None else found_inf.bool()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group, is_spoilt)
        return loss

    def _update(
        self, weight: Tensor, gradient: Tensor, group: dict[str, Any], is_spoilt: Tensor | None
    ) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul(group["momentum"]).add_(gradient)
        direction = whole(gradient.add(velocity, alpha=group["momentum"])).flatten(1)
        moved = weight
        if group["fixed_norm"]:
            moved = moved * (len(weight) ** 0.5 / whole(weight).norm().clamp_min(1e-12))
        if group["weight_decay"]:
            moved = moved * (1 - group["lr"] * group["weight_decay"])
        update = orthogonalize(direction, group["ns_steps"]).reshape(weight.shape)
        moved = moved.sub(sliced_like(update, weight), alpha=group["lr"])
        for old, new in (state["velocity"], velocity), (weight, moved):
            if is_spoilt is None:
                old.copy_(new)
            else:
                torch.where(is_spoilt, old, new, out=old)
