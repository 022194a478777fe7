"""What a callback may flip in a model, and no state_dict holds: frozen weights, and layers in eval mode."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from framework.models.modes import frozen_parts, set_train_mode, trains


class Switches:
    """Only those that the run has flipped are saved, so that an edit to the model's code takes effect."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {(kind, name): getattr(part, kind) for (kind, name), part in self._parts().items()}
        frozen = frozen_parts(model)
        self._frozen = {name: part for name, part in model.named_modules() if part in frozen}

    def wake_unfrozen(self) -> None:
        """A part that a callback has unfrozen trains in train mode, unless its mode has been flipped."""
        for name, part in self._frozen.items():
            if ("training", name) in self._as_built and trains(part):
                set_train_mode(part)
                self.note_flips()

    def _parts(self) -> dict[tuple[str, str], Any]:
        weights = {("requires_grad", name): part for name, part in self._model.named_parameters()}
        return weights | {("training", name): part for name, part in self._model.named_modules()}

    def note_flips(self) -> dict[str, dict[str, bool]]:
        """Each that has been seen to differ from the model as built, as it is now."""
        flipped: dict[str, dict[str, bool]] = {}
        for (kind, name), part in self._parts().items():
            if getattr(part, kind) != self._as_built.get((kind, name)):
                self._as_built.pop((kind, name), None)
                flipped.setdefault(kind, {})[name] = getattr(part, kind)
        return flipped

    def restore(self, flipped: Mapping[str, Mapping[str, bool]]) -> None:
        for (kind, name), part in self._parts().items():
            if name in flipped.get(kind, {}):
                self._as_built.pop((kind, name), None)
                setattr(part, kind, flipped[kind][name])
