"""BatchNorm with the statistics of all ranks, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from framework.engine.devices import (
    buffer_of,
)
from framework.host.errors import SettingError


class _Ranks(Protocol):
    """As much of `distributed.Ranks` as is needed here."""

    @property
    def device(self) -> torch.device: ...

    @property
    def size(self) -> int: ...

    def add_up(self, value: Tensor) -> Tensor: ...


def is_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) or "BatchNorm" in getattr(layer, "original_name", "")


def uses_batch_statistics(layer: nn.Module) -> bool:
    return is_batch_norm(layer) and (layer.training or getattr(layer, "running_mean", None) is None)


def can_sync(layer: nn.Module) -> bool:
    """Whether it uses the global batch in training, and running statistics for scores."""
    return isinstance(layer, _BatchNorm) and layer.running_mean is not None


class SyncedBatchNorm:
    """Makes BatchNorm use the statistics of all ranks' samples, on any device.

    No layer is replaced. During a step, a layer's call of `F.batch_norm` is redirected, so subclasses that
    add an activation work too, and callbacks, checkpoints and exports see the model as it was built.
    """

    def __init__(self, modules: list[nn.Module], ranks: _Ranks, checks_order: bool) -> None:
        """`checks_order` finds ranks that take different paths through the model. On a GPU it syncs."""
        self._modules, self._ranks, self._checks_order = nn.ModuleList(modules), ranks, checks_order
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._width, self._weight = 0, 1.0

    @contextmanager
    def active(self, weight: float) -> Iterator[None]:
        """Wrap the backward pass too, which may rerun layers. This rank's rows count `weight` times."""
        layers = [one for one in self._modules.modules() if _may_call_batch_norm(one)]
        self._width, self._weight = 2 * max(map(_channels, layers), default=0) + bool(layers), weight
        own = {layer: vars(layer).get("forward") for layer in layers}
        for layer in layers:
            if layer not in self._forwards:
                self._forwards[layer] = self._synced_forward(layer, number=len(self._forwards) + 1)
            vars(layer)["forward"] = self._forwards[layer]
        try:
            yield
        finally:
            for layer, forward in own.items():
                del vars(layer)["forward"]
                vars(layer).update({"forward": forward} if forward else {})

    def end_forward(self) -> None:
        """Detect a rank that has more layers to run, which would otherwise wait for ever."""
        if self._checks_order and self._width:
            self._add_up(0, torch.zeros(1, dtype=torch.float64, device=self._ranks.device))

    def _synced_forward(self, layer: nn.Module, number: int) -> Callable[..., Any]:
        is_sync_batch_norm = type(layer).forward is nn.SyncBatchNorm.forward
        plain: Any = partial(_BatchNorm.forward, layer) if is_sync_batch_norm else layer.forward  # type: ignore[arg-type]

        def forward(*inputs: Any, **named: Any) -> Any:
            with _SyncMode(_Group(partial(self._add_up, number), self._weight)):
                return plain(*inputs, **named)

        uncompiled: Callable[..., Any] = torch.compiler.disable(forward)
        return uncompiled

    def _add_up(self, layer: int, values: Tensor) -> Tensor:
        if not self._checks_order:
            return self._ranks.add_up(values)
        # All messages have one size, and name their layer: gloo aborts on sizes that differ.
        padding = values.new_zeros(max(0, self._width - len(values)))
        sums = self._ranks.add_up(torch.cat([values, padding, values.new_tensor([layer, layer**2])]))
        if (sums[-2:] / self._ranks.size).tolist() != [layer, layer**2]:
            problem = "needs all ranks to call the same BatchNorm layers in the same order, and they don't"
            raise SettingError("training.sync_batch_norm", f"{problem}. Set it to false.")
        return sums[: len(values)]


def _may_call_batch_norm(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    return uses_batch_statistics(layer) or (layer.training and buffer_of(layer, "running_mean") is not None)


def _channels(layer: nn.Module) -> int:
    mean = buffer_of(layer, "running_mean")
    return int(getattr(layer, "num_features", 0)) if mean is None else mean.numel()


@dataclass(frozen=True)
class _Group:
    """One layer's view of the ranks."""

    add_up: Callable[[Tensor], Tensor]
    weight: float

    def statistics(self, inputs: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The global count, mean and biased variance, from this rank's. Squares are summed in float64."""
        dtype, mean = mean.dtype, mean.double()
        own = torch.cat([mean.new_ones(1), mean, variance + mean**2])
        sums = _AllReduce.apply(own * (self.weight * inputs.numel() / len(mean)), self)
        count = sums[0].clamp(min=0.5)
        mean, square = (sums[1:] / count).chunk(2)
        return count.to(dtype), mean.to(dtype), (square - mean**2).clamp(min=0).to(dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: _Group) -> Tensor:
        ctx.group = group
        return group.add_up(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _AllReduce.apply(gradient, ctx.group), None


class _SyncMode(TorchFunctionMode):
    def __init__(self, group: _Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        if function is F.batch_norm and named.pop("training"):
            return _batch_norm(self._group, *args, **named)
        return function(*args, **(kwargs or {}))


def _batch_norm(
    group: _Group,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    ones = inputs.new_ones(inputs.shape[1], dtype=torch.promote_types(inputs.dtype, torch.float32))
    with torch.no_grad():
        # BatchNorm's own kernel, which is quicker than var_mean. It answers in the type of `ones`.
        own = torch.batch_norm_update_stats(inputs, ones.clone(), ones.clone(), 0.0)
        count, mean, variance = group.statistics(inputs, *own)
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, latest in (running_mean, mean), (running_var, unbiased):
            if running is not None:
                running.lerp_(latest.to(running.dtype), momentum)
    scale = ones if weight is None else weight.to(ones.dtype)
    shift = torch.zeros_like(ones) if bias is None else bias.to(ones.dtype)
    outputs: Tensor = _Normalize.apply(inputs, scale, shift, count, mean, variance, eps, group)
    return outputs


class _Normalize(torch.autograd.Function):
    """torch's kernels for fixed statistics, plus the gradient that flows through the statistics."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Tensor, shift: Tensor, *rest: Any) -> Tensor:
        count, mean, variance, ctx.eps, ctx.group = rest
        ctx.save_for_backward(inputs, scale, shift, count, mean, variance)
        return F.batch_norm(inputs, mean, variance, scale, shift, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, scale, shift, count, mean, variance = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx.group, gradient, ctx.eps, inputs, scale, shift), *[None] * 5
        invstd = (variance + ctx.eps).rsqrt()
        grad_inputs, grad_scale, grad_shift = torch.ops.aten.native_batch_norm_backward(
            gradient, inputs, scale, mean, variance, mean, invstd, False, ctx.eps, [True] * 3
        )
        own = torch.cat([grad_scale, grad_shift]).double()
        sums = ctx.group.add_up(own if ctx.group.weight else torch.zeros_like(own)).to(scale.dtype)
        slope, offset = sums.view(2, -1) * (scale * invstd * -ctx.group.weight / count)
        grad_inputs += F.batch_norm(inputs, mean, variance, slope, offset, eps=ctx.eps)
        return grad_inputs, grad_scale, grad_shift, *[None] * 5


def _differentiable_gradients(group: _Group, gradient: Tensor, eps: float, *given: Tensor) -> list[Any]:
    """For a gradient penalty, which differentiates twice: the same layer again, in plain operators."""
    inputs, scale, shift = given
    rows = inputs.to(scale.dtype).movedim(1, -1)
    variance, mean = torch.var_mean(rows.reshape(-1, len(scale)), 0, correction=0)
    _, mean, variance = group.statistics(inputs, mean, variance)
    # The task's own gradient is not weighted, as its loss will be. A stand-in's must reach no other rank.
    if not group.weight:
        mean, variance = (one.detach() + 0 * one for one in (mean, variance))
    weight = group.weight or 1
    outputs = ((rows - mean) * (variance + eps).rsqrt() * scale + shift).movedim(-1, 1).to(inputs.dtype)
    wanted = [one for one in given if one.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradient * weight, create_graph=True))
    return [next(found) / weight if one.requires_grad else None for one in given]
