"""What the loop tells reports and callbacks. This is a public contract (docs/extending.md)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.references import build
from framework.config.schema import Callback, Config
from framework.host.errors import SettingError

EVENTS = ("start", "step", "log", "epoch_end", "end")


@dataclass
class Run:
    dir: Path
    config: Config
    model: nn.Module
    task: Any
    optimizers: Mapping[str, Optimizer]
    device: torch.device
    is_main: bool
    total_steps: int | None
    # What summary.json will hold. It is whole at the `end` event.
    summary: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None

    def stop(self, reason: str = "a callback asked") -> None:
        """End training after this step, on every rank. The run is still scored and saved."""
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked"


@dataclass(frozen=True)
class Event:
    name: str
    run: Run
    step: int
    epoch: int
    samples: int
    metrics: Mapping[str, float]


class Listeners:
    def __init__(self, listeners: Sequence[Any]) -> None:
        self._handlers = {name: [h for one in listeners if (h := _handler(one, name))] for name in EVENTS}

    def take(self, name: str) -> bool:
        return bool(self._handlers[name])

    def send(self, event: Event) -> None:
        for handler in self._handlers[event.name]:
            handler(event)


def build_callbacks(settings: Sequence[Callback]) -> list[Any]:
    callbacks = [build(f"callbacks.{n}", one.name, one.args) for n, one in enumerate(settings)]
    known = [f"on_{name}" for name in EVENTS]
    for number, callback in enumerate(callbacks):
        # A misspelt method would never be called, and nothing would say so.
        strays = [name for name in dir(type(callback)) if name.startswith("on_") and name not in known]
        if strays or not any(_handler(callback, name) for name in EVENTS):
            problem = f"has {strays[0]}, which is no event" if strays else "takes no events"
            cure = f"Return a function of one event, or an object with any of: {', '.join(known)}."
            raise SettingError(f"callbacks.{number}.name", f"{problem}. {cure}")
    return callbacks


def _handler(listener: Any, event: str) -> Callable[[Event], Any] | None:
    handler: Callable[[Event], Any] | None = getattr(listener, f"on_{event}", None)
    return handler or (listener if callable(listener) else None)
