"""Runs SGD, Adam and AdamW as fused kernels, which are quicker and can leave a bad step out by themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from framework.engine.muon import Muon

_SGD_SETTINGS = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"
# A weight's shape and strides.
_Form = tuple[torch.Size, tuple[int, ...]]


def ready_to_fuse(optimizers: Iterable[Optimizer], device: torch.device) -> list[Tensor] | None:
    """Every gradient, if all optimisers can take this step fused. Asked each step: callbacks change them."""
    if device.type not in ("cpu", "cuda"):
        return None
    gradients = []
    for optimizer in optimizers:
        if type(optimizer) not in (SGD, Adam, AdamW, Muon) or _is_watched(optimizer):
            return None
        for group in optimizer.param_groups:
            if _rules_it_out(group):
                return None
            needs_momentum = type(optimizer) is SGD and group["momentum"]
            for weight in group["params"]:
                if (gradient := weight.grad) is None:
                    continue
                if not _is_plain(weight, device):
                    return None
                form = weight.shape, weight.stride()
                if (gradient := _fitting_gradient(weight, form, gradient)) is None:
                    return None
                state = optimizer.state[weight] if needs_momentum else optimizer.state.get(weight)
                if state is not None and not _made_to_fit(state, weight, form, needs_momentum):
                    return None
                gradients.append(gradient)
    return gradients


def step_fused(optimizer: Optimizer, is_spoilt: Tensor) -> None:
    """After `ready_to_fuse`. Nothing changes if `is_spoilt` holds 1, which only the device need know."""
    if type(optimizer) is SGD:
        _step_sgd(optimizer, is_spoilt)
        return
    # Marked only for the step, so that a checkpoint goes on wherever these kernels are missing.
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


def _step_sgd(optimizer: SGD, is_spoilt: Tensor) -> None:
    """The kernel that `step` ends in. The Python around it is a seventh of a tiny model's step."""
    with torch.no_grad():
        for group in optimizer.param_groups:
            if pairs := [(one, gradient) for one in group["params"] if (gradient := one.grad) is not None]:
                (weights, gradients), state = zip(*pairs, strict=True), optimizer.state
                torch._fused_sgd_(
                    weights,
                    gradients,
                    [state[weight]["momentum_buffer"] for weight in weights] if group["momentum"] else [],
                    **{name: group[name] for name in _SGD_SETTINGS},
                    is_first_step=False,
                    found_inf=is_spoilt,
                )


def _is_watched(optimizer: Optimizer) -> bool:
    """By a hook, or by a scheduler, which wraps `step`. Neither must ever be shown a bad step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(own or shared or "step" in vars(optimizer))


def _rules_it_out(group: dict[str, Any]) -> bool:
    """The user has chosen other kernels, or has dampening, under which the first momentum is not zero."""
    chosen = group.get("fused") is False or group.get("foreach") is not None or group.get("differentiable")
    # The kernels refuse a 1 for true, which the others take.
    flags = group.get("nesterov", False), group.get("amsgrad", False), group.get("maximize", False)
    return bool(chosen or group.get("dampening") or {*map(type, flags)} != {bool})


def _is_plain(weight: Tensor, device: torch.device) -> bool:
    if type(weight) is not nn.Parameter or weight.dtype is not torch.float32 or weight.device != device:
        return False
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _fitting_gradient(weight: Tensor, form: _Form, gradient: Tensor) -> Tensor | None:
    """Kernels walk the memory of a weight, its gradient and its state side by side. A CPU's never check."""
    if not _has_form(gradient, form):
        if gradient.layout is not torch.strided or gradient.dtype is not weight.dtype:
            return None
        # As that of a 1 x 1 filter under channels-last: older CUDA kernels mind the strides of any axis.
        axes = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
        if gradient.shape != weight.shape or any(size > 1 and one != other for size, one, other in axes):
            return None
        weight.grad = gradient = gradient.as_strided(weight.shape, weight.stride())
    return gradient


def _made_to_fit(state: dict[str, Any], weight: Tensor, form: _Form, needs_momentum: bool) -> bool:
    # Fused SGD would start from memory that is not cleared, and keep that if it leaves its step out.
    if needs_momentum and state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(weight)
    for name, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if name == "step":
            # Other kernels keep it on the CPU, and so does a checkpoint.
            if value.device != weight.device or value.dtype is not torch.float32:
                state[name] = value.to(weight)
        elif not _has_form(value, form):
            if value.shape != weight.shape:
                return False
            state[name] = torch.empty_like(weight).copy_(value.to_dense())
    return True


def _has_form(tensor: Tensor, form: _Form) -> bool:
    is_plain = tensor.layout is torch.strided and tensor.dtype is torch.float32
    return is_plain and (tensor.shape, tensor.stride()) == form
