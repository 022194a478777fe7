"""A running average of the weights and buffers, kept in a second model."""

import copy

import torch
from torch import Tensor, nn

from framework.config.schema import Averaging
from framework.engine.schedules import Length


class WeightAverage:
    def __init__(self, model: nn.Module, settings: Averaging, length: Length) -> None:
        self.model = model
        self._twin: nn.Module | None = None
        self.updates = 0
        self._live = model
        self._settings = settings
        self._start = settings.start and int(settings.start * length.total("training.averaging.start"))

    def twin(self) -> nn.Module:
        """Made as late as it can be, when lazy layers have their weights."""
        if self._twin is None:
            self._twin = _copy(self._live)
        return self._twin

    def begin(self, updates: int) -> nn.Module:
        self.model, self.updates = self.twin(), updates
        return self.model

    def follow_settings(self) -> None:
        """Such as a temperature that a callback anneals."""
        for ours, theirs in zip(self.model.modules(), self._live.modules(), strict=False):
            plain = {k: v for k, v in vars(theirs).items() if isinstance(v, bool | int | float | str)}
            vars(ours).update(plain)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights as they are after `step`, counted from 1."""
        # A run that is given more epochs has a later start, but goes on with the average that it has.
        if step <= self._start and not self.updates:
            return
        if not self.updates:
            self.begin(0)
        keep = self.updates / (self.updates + 1)
        if self._settings.name == "ema" and self.updates:
            # The decay ramps up, or a short run's average would be mostly its first weights.
            keep = min(self._settings.decay, (1 + self.updates) / (10 + self.updates))
        ours, theirs = ([*model.parameters(), *model.buffers()] for model in (self.model, self._live))
        weights = len(list(self.model.parameters()))
        for index, (average, live) in enumerate(zip(ours, theirs, strict=True)):
            if not (keep and average.is_floating_point()):
                average.copy_(live)
            elif index < weights:
                average.lerp_(live, 1 - keep)
            else:
                # A buffer may be a mask of -inf, which interpolation would turn into NaN.
                average.copy_(torch.where(average == live, live, average.lerp(live, 1 - keep)))
        self.updates += 1


def _copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as the one that weight_norm keeps on its layer.
    held = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    memo = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    # It would keep an expanded buffer expanded, and that can't be written to.
    memo |= {id(one): one.clone() for one in model.buffers() if not one.is_sparse and 0 in one.stride()}
    return copy.deepcopy(model, memo).requires_grad_(False)
