"""What forward passes do to a model's buffers: taking it back, saving it, and sharing it among ranks."""

from collections.abc import Iterator, Mapping
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.engine.batch_norm import can_sync
from framework.engine.ranks import Ranks
from framework.loader.keys import key as hashed

# A larger buffer that the first step leaves alone is taken for a constant, such as a mask.
MOST_ALWAYS_COPIED = 1 << 12


def buffer_of(layer: nn.Module, name: str) -> Tensor | None:
    # TorchScript's stand-in for this dict has no get().
    return layer._buffers[name] if name in layer._buffers else None  # noqa: SIM401


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._places = {
            f"{path}.{name}": (layer, name)
            for path, layer in model.named_modules()
            for name, _ in layer._buffers.items()
        }
        self._of_statistics = [place for place in self._places.values() if place[1].startswith("running_")]
        self._held: dict[str, Tensor | None] = {}
        self._copies: dict[str, Tensor] = {}
        # Checkpoints keep this, or what is undone would depend on where a run was resumed.
        self.constants: list[str] | None = None

    def statistics(self) -> list[Tensor]:
        """Only what training changes, as a mask may hold -inf; and no counter, which is always finite."""
        held = (buffer_of(layer, name) for layer, name in self._of_statistics)
        present = (one for one in held if one is not None and not is_lazy(one))
        return [one for one in present if one.is_floating_point() or one.is_complex()]

    def remember(self) -> None:
        if self._places:
            self._remember()

    @torch.no_grad()
    def _remember(self) -> None:
        self._held = {key: buffer_of(layer, name) for key, (layer, name) in self._places.items()}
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
        now = buffer_of(layer, name)
        return now is not None and not name.startswith("running_") and torch.equal(now, self._copies[key])

    def pass_over(self, constants: list[str] | None) -> None:
        self.constants = constants
        for key in constants or ():
            self._places.pop(key, None)


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(key, tensor.shape) for key, tensor in tensors.items()]


class NonPersistent:
    """The buffers that a state_dict leaves out. Those that the run has changed are saved all the same."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {path: (ref(one), one._version) for path, one in self._held()}

    def _held(self) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self._model.named_modules():
            for name in sorted(layer._non_persistent_buffers_set):
                if (buffer := buffer_of(layer, name)) is not None and not is_lazy(buffer):
                    yield f"{path}.{name}", buffer

    def changed(self) -> dict[str, Tensor]:
        def is_as_built(path: str, buffer: Tensor) -> bool:
            built, version = self._as_built.get(path, (lambda: None, 0))
            return built() is buffer and version == buffer._version

        return {path: one for path, one in self._held() if not is_as_built(path, one)}

    def restore(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        layers = dict(self._model.named_modules())
        for path, value in saved.items():
            owner, _, name = path.rpartition(".")
            if owner in layers and name in layers[owner]._non_persistent_buffers_set:
                layers[owner]._buffers[name] = value.to(device, copy=True)


def share_buffers(model: nn.Module, ranks: Ranks, but_batch_norm: bool = False) -> None:
    """Give every rank those of the main rank, which are the ones that get saved."""
    if ranks.size == 1:
        return
    buffers = {
        f"{path}.{name}": buffer
        for path, layer in model.named_modules()
        if not (but_batch_norm and can_sync(layer))
        for name, buffer in layer._buffers.items()
        if name not in getattr(layer, "_non_persistent_buffers_set", ())
    }
    if not buffers:
        return
    fit = {path: one for path, one in buffers.items() if one is not None and _can_be_written(one)}
    layout = {path: (tuple(one.shape), str(one.dtype)) for path, one in fit.items()}
    most, least = ranks.highest(number := hashed(repr(layout)) >> 2, -number)
    # A cache may have grown on one rank. It stays that rank's own.
    layouts = [] if most == -least else ranks.gather(layout)
    ranks.copy_from_main(
        one for path, one in fit.items() if all(t.get(path) == layout[path] for t in layouts)
    )


def _can_be_written(buffer: Tensor) -> bool:
    return not (is_lazy(buffer) or buffer.is_sparse or 0 in buffer.stride())
