"""Copies batches to page-locked memory, in a thread while the caller trains."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from framework.host.errors import depth_of_caller


class _Pending(NamedTuple):
    batch: Future[Any]


class Pinner:
    def __init__(self, device: int) -> None:
        # A thread starts on GPU 0, and would take memory there from every rank.
        self._thread = ThreadPoolExecutor(1, "pin-memory", _use_device, (device,))

    def start(self, batch: Any) -> _Pending:
        return _Pending(self._thread.submit(_pinned, batch))

    def result(self, batch: Any) -> Any:
        return batch.batch.result() if isinstance(batch, _Pending) else _pinned(batch)


def _pinned(batch: Any) -> Any:
    """Pinning only speeds a copy up. A batch that can't be pinned, as one on the GPU, stays as it is."""
    try:
        return pin_memory(batch)
    except RuntimeError as error:
        if "cannot pin" not in str(error):
            raise
        return batch


def _use_device(device: int) -> None:
    # Its later name, set_device_index, is not in torch 2.6.
    (getattr(torch.accelerator, "set_device_index", None) or torch.accelerator.set_device_idx)(device)


def pinner() -> Pinner | None:
    if torch.accelerator.is_available() and not torch.backends.mps.is_available():
        current = getattr(torch.accelerator, "current_device_index", None)
        return Pinner((current or torch.accelerator.current_device_idx)())
    message = "pin_memory=True has no effect, as there is no GPU that can use pinned memory."
    warnings.warn(message, stacklevel=depth_of_caller())
    return None
