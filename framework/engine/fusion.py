"""Runs SGD, Adam and AdamW as fused kernels, which are quicker and can leave a bad step out by themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from framework.engine.muon import Muon


class Fusion:
    """A group is marked as fused only during its step, so a checkpoint says nothing of where it was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The optimiser's state for each parameter, as it was when that was last made ready.
        self._ready: dict[int, tuple[Tensor, Any, bool]] = {}

    def gradients(self, optimizers: Iterable[Optimizer]) -> list[Tensor] | None:
        """All that there are, if every optimiser can take this step fused."""
        found = []
        for optimizer in optimizers:
            if type(optimizer) not in (SGD, Adam, AdamW, Muon):
                return None
            for group in optimizer.param_groups:
                if _rules_it_out(group):
                    return None
                needs_momentum = type(optimizer) is SGD and bool(group["momentum"])
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    state, known = optimizer.state.get(parameter), self._ready.get(id(parameter))
                    is_ready = known is not None and known[1] is state and known[2] == needs_momentum
                    if gradient.is_sparse or not (
                        is_ready or self._prepare(optimizer, parameter, needs_momentum)
                    ):
                        return None
                    found.append(gradient)
        return found

    def _prepare(self, optimizer: Optimizer, parameter: Tensor, needs_momentum: bool) -> bool:
        """The kernels walk the memory of a weight, its gradient and its state side by side."""
        is_plain = type(parameter) is nn.Parameter and parameter.dtype == torch.float32
        if not (is_plain and parameter.device == self._device and self._device.type in ("cpu", "cuda")):
            return False
        if parameter.grad is None or not _steps(torch.empty_like(parameter, device="meta")) == _steps(
            parameter
        ) == _steps(parameter.grad):
            return False
        # Fused SGD would start from memory that is not cleared, and keep that if it leaves its step out.
        if needs_momentum and optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        state = optimizer.state.get(parameter)
        for name, value in state.items() if state else ():
            if name == "step":
                state[name] = value.to(parameter.device, torch.float32)  # type: ignore[index]
            elif isinstance(value, Tensor) and (value.is_sparse or _steps(value) != _steps(parameter)):
                state[name] = torch.empty_like(parameter).copy_(value.to_dense())  # type: ignore[index]
        self._ready[id(parameter)] = parameter, state, needs_momentum
        return True


def step_fused(optimizer: Optimizer, is_spoilt: Tensor | None) -> None:
    """After `Fusion.gradients`. Nothing changes if `is_spoilt` holds 1, which only the device need know."""
    groups = [group for group in optimizer.param_groups if group.get("fused", True) is None]
    for group in groups:
        group["fused"] = True
    # The name under which torch's loss scaler tells them the same.
    vars(optimizer)["found_inf"] = is_spoilt
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]
        for group in groups:
            group["fused"] = None


def _rules_it_out(group: dict[str, Any]) -> bool:
    """The user has chosen other kernels, or has dampening, under which the first momentum is not zero."""
    chosen = group.get("fused") is False or group.get("foreach") is not None or group.get("differentiable")
    return bool(chosen or group.get("dampening"))


def _steps(tensor: Tensor) -> list[int]:
    """Its strides, without those of axes that have one entry."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
