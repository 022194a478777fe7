"""Numbers that are not finite, and a GPU that is full."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.config.schema import Config
from framework.engine.ranks import Ranks
from framework.engine.sharding import own_part
from framework.host.errors import RunError

# A larger buffer is taken for a constant, such as a table, and not copied before each step.
MOST_REMEMBERED = 1 << 20
NOT_FINITE_CURE = "Lower training.optimizer.lr, set training.clip_grad_norm, or look for NaN in the data."


class Guard:
    """Finds a step that would poison the model, and undoes what its forward pass did to the buffers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._layers = [layer for layer in model.modules() if layer._buffers]
        self._before: list[tuple[Tensor, list[tuple[nn.Module, str, Tensor]]]] = []

    def _buffers(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for layer in self._layers:
            for name, buffer in layer._buffers.items():
                if buffer is not None and not is_lazy(buffer) and buffer.layout is torch.strided:
                    yield layer, name, buffer

    def _statistics(self) -> list[Tensor]:
        """Only what training changes: a mask may hold -inf."""
        return [buffer for _, name, buffer in self._buffers() if name.startswith("running_")]

    @torch.no_grad()
    def remember(self) -> None:
        kinds = defaultdict(list)
        for layer, name, buffer in self._buffers():
            if buffer.numel() <= MOST_REMEMBERED:
                kinds[buffer.dtype, buffer.device].append((layer, name, buffer))
        # One copy for each kind, not for each buffer.
        self._before = [(torch.cat([one[2].reshape(-1) for one in kind]), kind) for kind in kinds.values()]

    @torch.no_grad()
    def undo(self) -> None:
        for flat, kind in self._before:
            values = flat.split([buffer.numel() for _, _, buffer in kind])
            for (layer, name, buffer), value in zip(kind, values, strict=True):
                layer._buffers[name] = buffer.copy_(value.view(buffer.shape))

    def is_sound(self, losses: Sequence[Tensor], parameters: Iterable[Tensor]) -> bool:
        """Whether the losses, the statistics and these parameters' gradients are finite on every rank."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return self._finite_everywhere([*losses, *self._statistics(), *gradients])

    def check_weights(self, step: int) -> None:
        trained = [one for one in self._model.parameters() if one.requires_grad and not is_lazy(one)]
        if not self._finite_everywhere([*trained, *self._statistics()]):
            problem = f"The weights are not finite after step {step}, and were not saved"
            raise RunError(f"{problem}. {NOT_FINITE_CURE}")

    @torch.no_grad()
    def _finite_everywhere(self, tensors: list[Tensor]) -> bool:
        dense = [one._values() if one.is_sparse else own_part(one) for one in tensors]
        if self._ranks.device.type == "cuda":
            total = nn.utils.get_total_norm(dense, 1)
        else:
            total = torch.stack([tensor.sum() for tensor in dense] or [torch.zeros(())]).sum()
        # A sum is quick, but may overflow where no single value has.
        finite = bool(total.isfinite()) or all(tensor.isfinite().all() for tensor in dense)
        return not self._ranks.highest(not finite)[0]


@contextmanager
def explaining_full_gpu(config: Config, ranks: Ranks, can_accumulate: bool) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        training = config.training
        share = -(-training.batch_size // ranks.size)
        at_once = -(-share // training.accumulation_steps)
        if not can_accumulate:
            cure = "A task with its own step can't accumulate: use more GPUs, or lower training.batch_size."
        elif at_once == 1:
            cure = "Use a smaller model or inputs, bf16, or several GPUs with run.strategy=fsdp."
        else:
            pieces = -(-share // -(-at_once // 2))
            cure = f"Set training.accumulation_steps={pieces} to halve that. The batches stay the same."
        problem = f"The GPU ran out of memory with {at_once:,} sample(s) at a time"
        raise RunError(f"{str(error).partition(' Of the allocated')[0]}\n{problem}. {cure}") from None
