"""What a user's collate and task do to a built-in source's inputs, on their way to the model."""

import logging
from contextlib import suppress
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from framework.config.schema import Config
from framework.data.labelled import inputs_and_labels
from framework.data.shards import Collate
from framework.engine.devices import move, seeded_on
from framework.host.errors import InputError, gist
from framework.workflows.trained.interface import Interface

log = logging.getLogger("crosstrain")
TRIED_SAMPLES, DRAWS = 3, 16
_OWN_CODE = "Export the weights with --format safetensors, and call the model from your own code."


class _Called(BaseException):
    """Ends the task at its call of the model."""


def code_before_the_model(config: Config) -> list[str]:
    """The settings that name it. The inputs of a callable source come ready for the model."""
    named = {"data.collate": config.data.collate or "", "task.name": config.task.name}
    return [key for key, name in named.items() if ":" in name and ":" not in config.data.source]


class ModelInputs:
    """Each sample goes through that code alone, so that none is mixed with another or put in its place."""

    def __init__(
        self, interface: Interface, collate: Collate | None, model: nn.Module, task: Any, device: torch.device
    ) -> None:
        """`task` is None for a built-in one. What can't be done for a lone sample is refused."""
        assert interface.input
        self._interface, self._collate, self._device = interface, collate or default_collate, device
        self._model, self._task, tried = model, task, interface.input.made_up(TRIED_SAMPLES)
        if isinstance(task, nn.Module):
            task.eval()
        try:
            if task and self._given_by_task(self._collate(interface.labelled(tried[:1]))) is None:
                log.warning(
                    "The run's task does not call the model with one tensor. It gets the inputs as they are."
                )
                self._task = None
            draws = torch.stack([self._inputs(tried[:1], seed).cpu().float() for seed in range(DRAWS)])
            self._is_random = not all(_are_equal(one, draws[0]) for one in draws)
            self.changes_inputs = not _scatter_around(draws, tried[:1].float())
            self._refuse_what_needs_more(tried)
        except InputError:
            raise
        except Exception as error:
            problem = f"The run's data.collate gives the model no input for a lone sample ({gist(error)})"
            raise InputError(f"{problem}. {_OWN_CODE}") from None

    def __call__(self, inputs: Tensor) -> Tensor:
        # Augmentation and noise, which a prediction goes without.
        if self._is_random and not self.changes_inputs:
            return inputs
        return torch.cat([self._inputs(one) for one in inputs.split(1)])

    def _refuse_what_needs_more(self, tried: Tensor) -> None:
        """Than the sample itself. What draws at random, as MixUp does, may use the batch."""
        whole, who = self._inputs(tried), "The run's data.collate or task makes the model's input from"
        if not _are_equal(whole, self._inputs(tried, label=1)):
            raise InputError(f"{who} the label too, which a prediction lacks. {_OWN_CODE}")
        is_steady = all(_are_equal(whole, self._inputs(tried, seed)) for seed in range(DRAWS))
        if is_steady and not all(any(_are_equal(one, other) for other in whole) for one in self(tried)):
            raise InputError(f"{who} the other samples of its batch too. {_OWN_CODE}")

    def _inputs(self, inputs: Tensor, seed: int = 0, label: int = 0) -> Tensor:
        with seeded_on(self._device, seed):
            batch = self._collate(self._interface.labelled(inputs, label))
            given = self._given_by_task(batch) if self._task else inputs_and_labels(batch)[0]
        if not isinstance(given, Tensor):
            raise InputError(f"The run's own code does not give the model one tensor. {_OWN_CODE}")
        return given

    def _given_by_task(self, batch: Any) -> Tensor | None:
        def stop(*inputs: Any, **named: Any) -> NoReturn:
            raise _Called(*inputs, *named.values())

        # Unlike a hook, this also sees a call of `forward` itself.
        with patch.dict(vars(self._model), forward=stop), torch.no_grad(), suppress(Exception):
            try:
                self._task.loss(self._model, move(batch, self._device))
            except _Called as call:
                return call.args[0] if len(call.args) == 1 and isinstance(call.args[0], Tensor) else None
        return None


def _scatter_around(draws: Tensor, plain: Tensor) -> bool:
    """Whether one of them is `plain`, or their mean is."""
    if draws.shape[1:] != plain.shape:
        return False
    is_met = any(_are_equal(one, plain) for one in draws)
    return is_met or bool((draws.mean(0) - plain).norm() < draws.std(0).norm() / 2)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = first.cpu().float(), second.cpu().float()
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)
