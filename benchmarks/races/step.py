"""A step of a tiny MLP on tensors in memory, with logging on.

Each side logs the mean loss and accuracy, and the rate, every ten steps, to a JSON Lines file and to
TensorBoard. The clock is read only then, and the first tenth of the steps is left out, with all start-up.
A machine's speed drifts within seconds, so a side's figure in a round is the median of several short turns.
"""

import io
import json
import logging
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.harness import (
    INSTALL,
    OURS,
    Setup,
    is_installed,
    kinds_of,
    medians_of_turns,
    same_batches,
    search,
    torch_threads,
)
from benchmarks.results import Result, Row, Target
from framework import Config, train
from framework.models.build import mlp

FEATURES, HIDDEN, CLASSES, BATCH, LOG_EVERY = 32, [64], 10, 64, 10
STEPS_A_TURN, TURNS_A_ROUND = 200, 9
SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9}
KERNELS = {"SGD's default kernels": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}


@cache
def source(steps: int, features: int) -> dict[str, TensorDataset]:
    inputs = torch.randn(steps * BATCH, features, generator=torch.Generator().manual_seed(0))
    return {"train": TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))}


@dataclass
class Trial:
    """One side's run. Crosstrain gets it as a callback, through `current`."""

    running: ClassVar["Trial"]
    steps: int
    kernels: dict[str, bool]
    folder: Path
    # Where the model's inputs are kept, in the turn that is not timed.
    seen: list[Any] | None = None
    features: int = FEATURES
    marks: list[tuple[int, float]] = field(default_factory=list)

    def watch(self, model: nn.Module) -> nn.Module:
        if (seen := self.seen) is not None:
            model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
        return model

    def mark(self, step: int) -> None:
        self.marks.append((step, time.perf_counter()))

    def on_start(self, event: Any) -> None:
        self.watch(event.run.model)

    def on_log(self, event: Any) -> None:
        self.mark(event.step)

    def seconds_a_step(self) -> float:
        # Not the last mark, before which Crosstrain has ended its epoch.
        (first, began), (last, ended) = self.marks[len(self.marks) // 10], self.marks[-2]
        return (ended - began) / (last - first)


def current() -> Trial:
    return Trial.running


def ours(trial: Trial) -> None:
    Trial.running, optimizer = trial, {"name": "sgd", **SGD, "args": trial.kernels}
    settings = {
        "data": {"source": f"{__name__}:source", "args": {"steps": trial.steps, "features": trial.features}},
        "model": {"name": "mlp", "args": {"hidden": HIDDEN, "num_classes": CLASSES}},
        "callbacks": [{"name": f"{__name__}:current"}],
        "training": {"epochs": 1, "batch_size": BATCH, "precision": "fp32", "optimizer": optimizer},
        "run": {"dir": str(trial.folder), "device": "cpu", "threads": 1, "log_every_steps": LOG_EVERY},
    }
    with redirect_stdout(io.StringIO()):
        train(Config.model_validate(settings))


class Script:
    """What the peers share: the model, the optimiser, and the loss with its logging."""

    def __init__(self, trial: Trial) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.model = trial.watch(mlp(FEATURES, CLASSES, HIDDEN))
        self.optimizer = torch.optim.SGD(self.model.parameters(), **SGD, **trial.kernels)
        self._file, self._board = (trial.folder / "metrics.jsonl").open("w"), SummaryWriter(trial.folder)
        self._mark, self._step, self._loss, self._right = trial.mark, 0, 0.0, 0.0

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(logits, labels)
        self._step += 1
        self._loss += loss.item()
        self._right += (logits.argmax(1) == labels).sum().item()
        if self._step % LOG_EVERY == 0:
            means = {"loss": self._loss / LOG_EVERY, "accuracy": self._right / (LOG_EVERY * BATCH)}
            means["lr"] = self.optimizer.param_groups[0]["lr"]
            print(json.dumps({"step": self._step, **means}), file=self._file, flush=True)
            for name, value in means.items():
                self._board.add_scalar(name, value, self._step)
            self._loss = self._right = 0.0
            self._mark(self._step)
        return loss

    def close(self) -> None:
        self._file.close()
        self._board.close()


def ready(steps: int) -> list[tuple[Tensor, ...]]:
    tensors = source(steps=steps, features=FEATURES)["train"].tensors
    return list(zip(*(one.split(BATCH) for one in tensors), strict=True))


def gathered(steps: int) -> Iterator[tuple[Tensor, ...]]:
    inputs, labels = source(steps=steps, features=FEATURES)["train"].tensors
    for rows in torch.randperm(len(inputs)).split(BATCH):
        yield inputs.index_select(0, rows), labels.index_select(0, rows)


def plain(trial: Trial, batches: Callable[[int], Iterable[tuple[Tensor, ...]]] = ready) -> None:
    with closing(Script(trial)) as script:
        for inputs, labels in batches(trial.steps):
            script.loss(script.model(inputs), labels).backward()
            script.optimizer.step()
            script.optimizer.zero_grad()


def with_accelerate(trial: Trial) -> None:
    from accelerate import Accelerator

    with closing(Script(trial)) as script:
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(script.model, script.optimizer)
        for inputs, labels in ready(trial.steps):
            accelerator.backward(script.loss(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(trial: Trial) -> None:
    """In its quickest mode. Its own loggers would be slower than the script's."""
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            return script.loss(script.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return script.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with closing(Script(trial)) as script, warnings.catch_warnings(action="ignore"):
        module = Module()
        module.add_module("model", script.model)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(module, iter(ready(trial.steps)))


# Each with the module that it needs.
PEERS: dict[str, tuple[str, Callable[[Trial], None], Target | None]] = {
    "plain loop, ready batches": ("torch", plain, ("at most", 1.15)),
    "plain loop that shuffles and gathers": ("torch", partial(plain, batches=gathered), None),
    "Accelerate, ready batches": ("accelerate", with_accelerate, ("under", 1)),
    "Lightning, ready batches": ("lightning", with_lightning, ("under", 1)),
}


def race(setup: Setup) -> Result:
    result, steps, turns = Result(), setup.size(STEPS_A_TURN, 40), setup.size(TURNS_A_ROUND, 1)

    def turn(side: Callable[[Trial], None], kernels: dict[str, bool], seen: list[Any] | None = None) -> float:
        with torch_threads(1):
            side(trial := Trial(steps, kernels, Path(tempfile.mkdtemp(dir=setup.scratch)), seen))
        return trial.seconds_a_step()

    candidates = {name: nullcontext(partial(turn, plain, one)) for name, one in KERNELS.items()}
    kernels = KERNELS[search("The plain loop", candidates, setup, result.notes, rounds=2 * turns)]
    sides = {OURS: ours} | {name: side for name, (module, side, _) in PEERS.items() if is_installed(module)}
    kinds: dict[str, Counter[str]] = {}
    for name, side in sides.items():
        seen: list[Any] = []
        turn(side, kernels, seen)
        kinds[name] = kinds_of(seen)
    widths = "-".join(map(str, [FEATURES, *HIDDEN, CLASSES]))
    shared = f"Every side has those kernels, one thread and an MLP of {widths}. {OURS} shuffles and gathers."
    result.notes += [shared, same_batches(kinds)]
    result.notes.append(f"A side's figure in a round is the median of {turns} turns of {steps} steps.")
    seconds = medians_of_turns(
        {name: partial(turn, side, kernels) for name, side in sides.items()}, setup.rounds, turns
    )
    micro = {name: [1e6 * one for one in own] for name, own in seconds.items()}
    for name, (_, _, target) in PEERS.items():
        row = partial(Row, "A step of a tiny MLP", name, target=target)
        result.rows.append(row("µs", micro[OURS], micro[name]) if name in sides else row(fault=INSTALL))
    return result
