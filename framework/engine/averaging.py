"""A running average of the weights, which is evaluated and kept in their place."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from framework.config.schema import AveragingConfig
from framework.engine.devices import (
    buffer_of,
    buffers_dict,
    non_persistent_buffers,
)
from framework.engine.distributed import sliced_like
from framework.engine.schedules import RunLength


class WeightAverage:
    """A running average of the weights (EMA or SWA). `model` is the live one until averaging starts."""

    def __init__(self, model: nn.Module, settings: AveragingConfig, length: RunLength) -> None:
        self.model = model
        self._copy: nn.Module | None = None
        self.updates = 0
        # The averages of 16-bit tensors, in float32: in their own type, a step's share would be rounded away.
        self.exact: dict[str, Tensor] = {}
        self._live = model
        self._settings = settings
        self._start = settings.start and int(settings.start * length.total("training.averaging.start"))

    def averaged_copy(self) -> nn.Module:
        """The second model. It is made as late as possible, when lazy layers have their weights."""
        if self._copy is None:
            self._copy = _frozen_copy(self._live)
        return self._copy

    def begin(self, updates: int) -> nn.Module:
        self.model, self.updates = self.averaged_copy(), updates
        return self.model

    def load_exact(self, exact: Mapping[str, Tensor]) -> None:
        held = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        for name in exact.keys() & held.keys():
            self.exact[name] = sliced_like(exact[name], held[name]).to(held[name].device, copy=True)

    def copy_attributes(self) -> None:
        """Copy what is not averaged: a temperature that a callback anneals, say, or a cached table."""
        if self.model is self._live:
            return
        self._follow_layers()
        for ours, theirs in zip(self.model.modules(), self._live.modules(), strict=True):
            plain = vars(theirs).items()
            vars(ours).update({k: v for k, v in plain if isinstance(v, bool | int | float | str)})
            vars(ours).update({k: v.detach().clone() for k, v in plain if isinstance(v, Tensor)})
            for name in non_persistent_buffers(theirs):
                ours.register_buffer(name, _cloned(buffer_of(theirs, name)), persistent=False)
            if type(theirs).set_extra_state is not nn.Module.set_extra_state:
                ours.set_extra_state(copy.deepcopy(theirs.get_extra_state()))

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Add the weights to the average, as they are after `step`, counted from 1."""
        # A run that is given more epochs has a later start, but goes on with the average that it has.
        if step <= self._start and not self.updates:
            return
        if not self.updates:
            self.begin(0)
        keep = self.updates / (self.updates + 1)
        if self._settings.name == "ema" and self.updates:
            # The decay ramps up, or a short run's average would be mostly its first weights.
            keep = min(self._settings.decay, (1 + self.updates) / (10 + self.updates))
        averages, weights = self._follow_layers()
        for name, live in weights.items():
            self._blend(name, averages[name], live, keep, is_weight=True)
        for (path, ours), theirs in zip(self.model.named_modules(), self._live.modules(), strict=True):
            for name in set(buffers_dict(theirs).keys()).difference(non_persistent_buffers(theirs)):
                key = f"{path}.{name}".lstrip(".")
                average, buffer = buffer_of(ours, name), buffer_of(theirs, name)
                if average is None or buffer is None or not _are_alike(average, buffer) or buffer.is_sparse:
                    self.exact.pop(key, None)
                    ours.register_buffer(name, _cloned(buffer))
                else:
                    self._blend(key, average, buffer, keep, is_weight=False)
        self.updates += 1

    def _blend(self, name: str, average: Tensor, live: Tensor, keep: float, is_weight: bool) -> None:
        if not (keep and (average.is_floating_point() or average.is_complex())):
            average.copy_(live)
            return
        # A frozen weight needs no exact copy, which would double a large base model.
        if average.element_size() < 4 and name not in self.exact and (live.requires_grad or not is_weight):
            self.exact[name] = average.float()
        exact = self.exact.get(name, average)
        live = live if exact is average else live.float()
        if is_weight:
            exact.lerp_(live, 1 - keep)
        else:
            # A buffer may be a mask of -inf, which interpolation would turn into NaN.
            exact.copy_(torch.where(exact == live, live, exact.lerp(live, 1 - keep)))
        if exact is not average:
            average.copy_(exact)

    @torch.no_grad()
    def _follow_layers(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the averaged and the live parameters, after any that a callback added or resized."""
        ours: dict[str, Tensor] = dict(self.model.named_parameters())
        theirs: dict[str, Tensor] = dict(self._live.named_parameters())
        same_layers = list(map(type, self.model.modules())) == list(map(type, self._live.modules()))
        if (
            same_layers
            and ours.keys() == theirs.keys()
            and all(map(_are_alike, ours.values(), theirs.values()))
        ):
            return ours, theirs
        before = ours | dict(self.model.named_buffers())
        self.model = self._copy = _frozen_copy(self._live)
        ours, kept = dict(self.model.named_parameters()), set()
        for name, tensor in (ours | dict(self.model.named_buffers())).items():
            if name in before and _are_alike(tensor, before[name]):
                tensor.copy_(before[name])
                kept.add(name)
        self.exact = {name: one for name, one in self.exact.items() if name in kept}
        return ours, theirs


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype is other.dtype


def _cloned(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()


def _frozen_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as the one that weight_norm keeps on its layer.
    held = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    memo = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    # It would keep an expanded buffer expanded, and that can't be written to.
    memo |= {id(one): one.clone() for one in model.buffers() if not one.is_sparse and 0 in one.stride()}
    result = copy.deepcopy(model, memo)
    # A TorchScript copy has no requires_grad_(), and its parameters are no leaves.
    for parameter in result.parameters():
        parameter.requires_grad_(False) if parameter.is_leaf else parameter.detach_()
    return result
