"""Whether a step met a number that isn't finite. The device knows at once, and the host asks later."""

from collections.abc import Iterable

import torch
from torch import Tensor

from framework.engine.ranks import Ranks


class Alarm:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, device = ranks, ranks.device
        self._flag, self._one = torch.zeros((), device=device), torch.ones((), device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._on_host = torch.zeros((), pin_memory=True) if self._copied else self._flag
        self._reading = self._on_host.numpy() if self._on_host.is_cpu else self._on_host

    def inspect(self, gradients: list[Tensor], others: Iterable[Tensor]) -> Tensor:
        """Returns 1 on the device if any rank has such a number, and 0 if not. Gradients are dense floats."""
        floats = [self._as_floats(one) for one in others]
        # The loss scaler's kernel: one pass over them all, which writes back what it read.
        torch._amp_foreach_non_finite_check_and_unscale_(gradients + floats, self._flag, self._one)
        self._ranks.raise_to_highest(self._flag)
        if self._copied:
            self._on_host.copy_(self._flag, non_blocking=True)
            self._copied.record()
        return self._flag

    def find(self, gradients: list[Tensor]) -> Tensor:
        """As `inspect` returns, for this rank alone. The alarm does not ring for it."""
        found = torch.zeros_like(self._flag)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients or [self._one], found, self._one)
        return found

    def has_rung(self) -> bool:
        """Once after each `inspect`. It waits for that step's gradients, not for what was queued since."""
        if self._copied:
            self._copied.synchronize()
        if has_rung := bool(self._reading):
            self._flag.zero_()
        return has_rung

    def _as_floats(self, tensor: Tensor) -> Tensor:
        flag = self._flag
        # A task may work its loss out on the CPU, as for CTC, whose CUDA kernels do not repeat.
        is_fit = tensor.dtype is flag.dtype and tensor.device == flag.device
        if is_fit and tensor.ndim < 2 and tensor.is_contiguous():
            return tensor.detach() if tensor.requires_grad else tensor
        return torch.where(tensor.to_dense().isfinite().all(), 0.0, torch.inf).to(flag)
