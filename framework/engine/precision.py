"""Mixed precision: bf16 by autocast alone, fp16 with a loss scaler."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from framework.engine.devices import Precision

NOTHING = nullcontext()


class Amp:
    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        self._device = device.type
        self.is_scaled = precision == "fp16"
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.is_scaled)

    def autocast(self, enabled: bool = True, cache: bool = True) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return NOTHING
        return torch.autocast(self._device, self._dtype, enabled, cache_enabled=cache)
