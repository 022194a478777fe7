"""Optimisers with `train()` and `eval()`, such as the schedule-free ones, which swap the model's weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.engine.sharding import sliced_like
from framework.engine.updater import parameters_of


class OptimizerModes:
    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers: list[Any] = [
            one for one in optimizers if all(callable(getattr(one, name, None)) for name in ("train", "eval"))
        ]
        # While in eval mode. Swapping there and back rounds, and when a run saves must not change its result.
        self.train_weights: dict[int, Tensor] | None = None

    def eval(self) -> None:
        if self._optimizers and self.train_weights is None:
            numbered = enumerate(parameters_of(self._optimizers))
            self.train_weights = {
                number: one.detach().clone() for number, one in numbered if one.requires_grad
            }
            for optimizer in self._optimizers:
                optimizer.eval()

    @torch.no_grad()
    def train(self, saved: Mapping[int, Tensor] | None = None) -> None:
        """`saved` is what `train_weights` held in a checkpoint."""
        for optimizer in self._optimizers:
            optimizer.train()
        weights, self.train_weights = (self.train_weights or {}) if saved is None else saved, None
        for number, parameter in enumerate(parameters_of(self._optimizers)):
            if number in weights:
                value = weights[number]
                parameter.copy_(value if saved is None else sliced_like(value, parameter))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.train_weights is None
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()
