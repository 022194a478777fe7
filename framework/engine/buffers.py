"""Takes back what a forward pass did to a model's buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# A larger buffer that the first step leaves alone is taken for a constant, such as a mask.
MOST_ALWAYS_COPIED = 1 << 12


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        named = [(layer, name, one) for layer in model.modules() for name, one in layer._buffers.items()]
        self._places = [(layer, name) for layer, name, one in named if one is not None and not one.is_sparse]
        self._of_statistics = [(layer, name) for layer, name in self._places if name.startswith("running_")]
        self._held: list[Tensor | None] = []
        self._copies: list[Tensor] = []
        self._knows_constants = False

    def statistics(self) -> list[Tensor]:
        """Only what training changes: a mask may hold -inf."""
        held = (layer._buffers.get(name) for layer, name in self._of_statistics)
        return [one for one in held if one is not None and not is_lazy(one)]

    @torch.no_grad()
    def remember(self) -> None:
        held = [layer._buffers.get(name) for layer, name in self._places]
        self._held = [None if one is None or is_lazy(one) else one for one in held]
        present = [one for one in self._held if one is not None]
        if [one.shape for one in present] != [one.shape for one in self._copies]:
            self._copies = [one.clone() for one in present]
        elif present:
            torch._foreach_copy_(self._copies, present)

    @torch.no_grad()
    def undo(self) -> None:
        copies = iter(self._copies)
        for (layer, name), held in zip(self._places, self._held, strict=True):
            if held is None:
                # It had no size yet, and so no statistics.
                if name == "running_mean" and not is_lazy(getattr(layer, name)):
                    getattr(layer, "reset_running_stats", bool)()
            elif not torch.equal(held, copy := next(copies)):
                layer._buffers[name] = held.copy_(copy) if held.shape == copy.shape else copy.clone()
            else:
                layer._buffers[name] = held

    def note_good_step(self) -> None:
        if self._knows_constants:
            return
        self._knows_constants, copies, changing = True, iter(self._copies), []
        for (layer, name), held in zip(self._places, self._held, strict=True):
            copy = None if held is None else next(copies)
            is_small = copy is None or copy.numel() <= MOST_ALWAYS_COPIED or name.startswith("running_")
            if is_small or not torch.equal(getattr(layer, name), copy):  # type: ignore[arg-type]
                changing.append((layer, name))
        self._places = changing
