"""Finishes each micro-batch on the device: a built-in source's `FloatSteps`, then `data.device_transform`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from framework.config.imports import call_with_args, check_signature, import_callable, signature_of
from framework.config.schema import Config
from framework.data.batching import MicroBatch
from framework.data.dataset import Collate, collate_samples
from framework.engine.devices import move_to_device
from framework.engine.dry_run import host_copy
from framework.engine.model_state import digest, tensors_in
from framework.host.errors import SettingError
from framework.host.resources import span
from framework.loader.rng import Generators, cuda_generator, derive_seed, seeded, states_in_use

log = logging.getLogger("crosstrain")
_KEY = "data.device_transform"


class DeviceTransform:
    """Every run has one. `function` is the user's, or None."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.device, self._seed = device, derive_seed(config.seed, _KEY)
        self.function: Any = None
        if config.data.device_transform is None:
            return
        # What it draws as it is built must be the same on every rank, and in inference.
        with seeded(self._seed):
            function = import_callable(_KEY, config.data.device_transform)
            self.function = call_with_args(_KEY, function, {}) if isinstance(function, type) else function
        self._module = self.function.to(device) if isinstance(self.function, nn.Module) else nn.Module()
        called = self._module.forward if self._module is self.function else self.function
        signature = signature_of(called)
        self._takes_training = bool(signature and "training" in signature.parameters)
        check_signature(_KEY, called, {"training": True} if self._takes_training else {}, [])
        if device.type == "cuda":
            # Until then it has no generator.
            torch.cuda.init()
        self._generators = Generators([(_KEY, self.function), *cuda_generator()])

    def __call__(self, micro_batch: MicroBatch, split: str, epoch: int) -> MicroBatch:
        """What it draws depends only on the micro-batch's place, so a resume needs no state."""
        batch, info = move_to_device(micro_batch.batch, self.device), micro_batch.info
        with span("step", "device transform"):
            if info.steps:
                batch = info.steps(batch)
            if self.function is not None:
                with self._seeded(split, epoch, info.position):
                    batch = self._apply(batch, split == "train")
        return MicroBatch(batch, info._replace(steps=None))

    def after(self, collate: Collate | None, training: bool = False) -> Collate | None:
        """`collate` and then the user's transform, as a collate function for trials on a few samples."""

        def both(collate: Collate | None, samples: list[Any]) -> Any:
            batch = move_to_device(collate_samples(samples, collate), self.device)
            # A trial seeds torch, to see what depends on chance.
            with self._seeded(torch.initial_seed()):
                return move_to_device(self._apply(batch, training), torch.device("cpu"))

        return collate if self.function is None else partial(both, collate)

    def check(self, batch: Any) -> bool:
        """Refuse a transform whose state changes. Return whether it draws random numbers in training."""

        def trial(training: bool) -> tuple[bool, list[Any]]:
            with self._seeded():
                before, given = states_in_use(), move_to_device(host_copy(batch), self.device)
                tensors = [one.clone() for one in tensors_in(self._apply(given, training))]
                counters = [
                    one for one in getattr(self.function, "__dict__", {}).values() if type(one) is int
                ]
                return states_in_use() != before, [tensors, counters]

        for name in (name for name, one in self._module.named_parameters() if one.requires_grad):
            hint = "Move it into the model, or freeze it with requires_grad_(False)."
            raise SettingError(_KEY, f"has the parameter {name}, which would not be trained. {hint}")
        buffers = digest(self._module.state_dict())
        (draws, first), (_, second) = trial(True), trial(True)
        # The generator of MPS is never seeded, so what draws from it does not repeat.
        is_repeated = _are_close(first, second) or self.device.type == "mps"
        if not is_repeated or digest(self._module.state_dict()) != buffers:
            problem = "changes from call to call, which a resume would not repeat, as no checkpoint holds it"
            hint = "Move counters and running statistics into the model. Make no generator inside the call."
            raise SettingError(_KEY, f"{problem}. {hint}")
        if trial(False)[0]:
            hint = "To augment only in training, give it a parameter `training`, or ask self.training."
            log.warning("%s draws random numbers in evaluation too, so the scores are noisy. %s", _KEY, hint)
        return draws

    @contextmanager
    def _seeded(self, *place: int | str) -> Iterator[None]:
        rewind = self._generators.bookmark()
        try:
            self._generators.seed(derive_seed(self._seed, *place))
            yield
        finally:
            rewind()

    def _apply(self, batch: Any, training: bool) -> Any:
        self._module.train(training)
        with torch.no_grad():
            result = self.function(batch, training=training) if self._takes_training else self.function(batch)
        if result is None:
            raise SettingError(_KEY, "returned None. Return the batch.")
        return result


def _are_close(first: Any, second: Any) -> bool:
    """Not equal: some GPU kernels add in any order."""
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True
