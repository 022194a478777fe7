"""User code that goes wrong at chosen moments, each of them once."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from torch import nn


def model():
    """Its dropout and statistics show any state that a restart loses."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 10))


class SignalledError(Exception):
    def __str__(self):
        """As if the order to leave came just while the error was being put into words."""
        signal.raise_signal(signal.SIGTERM)
        return "the real fault"


class Mishaps:
    """`plan` lists [step, rank, what]. A file named after the step tells that it has come to pass."""

    def __init__(self, plan=(), folder="."):
        self.plan, self.folder = plan, Path(folder)

    def on_step(self, event):
        for step, rank, what in self.plan:
            mark = self.folder / f"mishap-{step}"
            if (step, rank) == (event.step, int(os.environ.get("RANK", "0"))) and not mark.exists():
                mark.touch()
                getattr(self, what)(event)

    def fail(self, event):
        raise KeyError(f"fault in step {event.step}")

    def fail_and_be_signalled(self, event):
        raise SignalledError

    def die(self, event):
        psutil.Process().kill()

    def freeze(self, event):
        psutil.Process().suspend()

    def hang(self, event):
        time.sleep(3600)

    def pause(self, event):
        """Until the test has done its deed, and says so."""
        while not (self.folder / f"go-{event.step}").exists():
            time.sleep(0.05)

    def await_sigterm(self, event):
        """Then passes it on to the run."""
        seen = []
        handler = signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
        (self.folder / f"listening-{event.step}").touch()
        while not seen:
            time.sleep(0.05)
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)

    def spoil(self, event):
        with torch.no_grad():
            next(event.run.model.parameters()).fill_(torch.nan)

    def interrupt(self, event):
        signal.raise_signal(signal.SIGINT)
