"""Weights the losses of micro-batches, so that a step's gradient is that of the mean over its whole batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.data.plan import Share
from framework.engine.ranks import Ranks
from framework.engine.sharding import own_part
from framework.host.errors import SettingError

# What a loss is a mean over. It is a tensor only on a GPU, where reading it would be a wait.
Count = float | Tensor


def as_count(given: Any, share: Share, on_host: bool = False) -> Count | None:
    """The `count` that a task returned, as this micro-batch's part in its batch."""
    if given is None:
        return None
    count: Count
    if isinstance(given, Tensor) and not (on_host or given.is_cpu) and given.numel() == 1:
        count = given.detach().reshape(()).float()
    else:
        try:
            count = float(given.detach() if isinstance(given, Tensor) else given)
        except (TypeError, ValueError, RuntimeError):
            count = math.nan
        if not 0 <= count < math.inf:
            hint = "Return one number, 0 or more: what the loss is a mean over, such as the tokens."
            raise SettingError("task.name", f"returned {str(given)[:60]} as the count. {hint}")
    return count if share.weight == 1 else count * share.weight


class LossWeights:
    """The whole batch's count is known only at its last micro-batch.

    So the gradients are held over a provisional divisor, and rescaled when that changes. They then never grow
    with the number of tokens, which would overflow under fp16.
    """

    def __init__(
        self, ranks: Ranks, parameters: Callable[[], list[Tensor]], in_lockstep: bool, counts_samples: bool
    ) -> None:
        """`in_lockstep`: ranks exchange gradients in every micro-batch, so they need one divisor."""
        self._ranks, self._parameters = ranks, parameters
        self._in_lockstep, self._counts_samples = in_lockstep, counts_samples
        self.start()

    def start(self) -> None:
        self._own: Count = 0.0
        self._divisor: Count | None = None
        # Over all ranks, after the last micro-batch. None if the task gives no count.
        self.total: Count | None = None

    def weight(self, count: Count | None, share: Share) -> Count:
        """Call it before the backward pass. Ranks' gradients are averaged, which the weight allows for."""
        ranks = self._ranks
        if count is None:
            return share.samples * ranks.size / share.total
        divisor = self._own = count if self._divisor is None else self._own + count
        if share.last or (self._in_lockstep and not self._counts_samples):
            self.total = ranks.add_up(self._own)
            if ranks.size == 1 and self._divisor is None:
                return 1.0
            divisor = self.total / ranks.size
        elif self._counts_samples:
            divisor = share.total / ranks.size
        before, self._divisor = self._divisor, divisor + (divisor == 0)
        if before is not None:
            self._rescale(before / self._divisor)
        return count / self._divisor

    def _rescale(self, factor: Count) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            held = (one.grad for one in self._parameters() if one.grad is not None)
            with torch.no_grad():
                if gradients := [one._values() if one.is_sparse else own_part(one) for one in held]:
                    torch._foreach_mul_(gradients, factor)


def without_nan_gradients(loss: Tensor) -> None:
    """For a loss of weight 0. A mean over nothing is 0 / 0, and zero times its gradient is still NaN.

    Its backward pass can't be left out, as other ranks take part. So each NaN is cleared where it arises.
    """
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        # A leaf's node has no inputs, and outlives this graph.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_cleared)
            waiting += [following for following, _ in node.next_functions]


def _cleared(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(one if one is None or one.is_sparse else one.nan_to_num(0.0, 0.0, 0.0) for one in gradients)
