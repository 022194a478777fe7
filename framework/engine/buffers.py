"""Takes back what a forward pass did to a model's buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# A larger buffer that the first step leaves alone is taken for a constant, such as a mask.
MOST_ALWAYS_COPIED = 1 << 12


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._places = {
            f"{path}.{name}": (layer, name)
            for path, layer in model.named_modules()
            for name in layer._buffers
        }
        self._of_statistics = [place for place in self._places.values() if place[1].startswith("running_")]
        self._held: dict[str, Tensor | None] = {}
        self._copies: dict[str, Tensor] = {}
        # Checkpoints keep this, or what is undone would depend on where a run was resumed.
        self.constants: list[str] | None = None

    def statistics(self) -> list[Tensor]:
        """Only what training changes, as a mask may hold -inf; and no counter, which is always finite."""
        held = (layer._buffers.get(name) for layer, name in self._of_statistics)
        present = (one for one in held if one is not None and not is_lazy(one))
        return [one for one in present if one.is_floating_point() or one.is_complex()]

    def remember(self) -> None:
        if self._places:
            self._remember()

    @torch.no_grad()
    def _remember(self) -> None:
        self._held = {key: layer._buffers.get(name) for key, (layer, name) in self._places.items()}
        present = {
            key: one for key, one in self._held.items() if not (one is None or is_lazy(one) or one.is_sparse)
        }
        if _shapes(present) != _shapes(self._copies):
            self._copies = {key: one.clone() for key, one in present.items()}
            return
        # A GPU copies a list in one kernel only if it is all of one type, and BatchNorm has a counter.
        for dtype in {one.dtype for one in present.values()}:
            keys = [key for key, one in present.items() if one.dtype is dtype]
            torch._foreach_copy_([self._copies[key] for key in keys], [present[key] for key in keys])

    @torch.no_grad()
    def undo(self) -> None:
        for key, (layer, name) in self._places.items():
            held, copy = self._held[key], self._copies.get(key)
            if held is not None and copy is not None and not torch.equal(held, copy):
                held = held.copy_(copy) if held.shape == copy.shape else copy.clone()
            if name in layer._buffers:
                layer._buffers[name] = held
            # A lazy layer had no statistics yet.
            if held is not None and copy is None and name == "running_mean" and not is_lazy(held):
                getattr(layer, "reset_running_stats", bool)()

    def note_good_step(self) -> None:
        if self.constants is None:
            large = [key for key, copy in self._copies.items() if copy.numel() > MOST_ALWAYS_COPIED]
            self.pass_over([key for key in large if self._is_unchanged(key)])

    def _is_unchanged(self, key: str) -> bool:
        layer, name = self._places[key]
        now = layer._buffers.get(name)
        return now is not None and not name.startswith("running_") and torch.equal(now, self._copies[key])

    def pass_over(self, constants: list[str] | None) -> None:
        self.constants = constants
        for key in constants or ():
            self._places.pop(key, None)


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(key, tensor.shape) for key, tensor in tensors.items()]
