"""Training on one GPU, against other loops that are fed by the stock DataLoader with pinned memory.

All sides have the same model and augmentation, mixed precision, channels-last and fused SGD, and none is
compiled. Each reads its loss every ten steps, and the clock with it. The first third of an epoch is left out.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import photo_peers, stock
from benchmarks.harness import INSTALL, OURS, Setup, in_turns, is_installed, search
from benchmarks.loading import config_of
from benchmarks.races.photos import folder_config
from benchmarks.results import Result, Row
from benchmarks.user_datasets import in_class_folders
from framework import Config, train
from framework.engine.precision import choose_precision
from framework.host.resources import usable_cpus

GPU, LOG_EVERY, PHOTO_STEPS = torch.device("cuda", 0), 10, 100
SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9}
Loader = DataLoader[Any]


@dataclass
class Clock:
    """Times the steps. Crosstrain gets it as a callback, through `current`."""

    running: ClassVar["Clock"]
    marks: list[tuple[int, float]] = field(default_factory=list)

    def mark(self, step: int) -> None:
        torch.cuda.synchronize()
        self.marks.append((step, time.perf_counter()))

    def on_log(self, event: Any) -> None:
        # Not the line of the test set's scores.
        if "train/loss" in event.metrics:
            self.mark(event.step)

    def seconds_a_step(self) -> float:
        # Not the last mark, before which Crosstrain has ended its epoch.
        (first, began), (last, ended) = self.marks[len(self.marks) // 3], self.marks[-2]
        return (ended - began) / (last - first)


def current() -> Clock:
    return Clock.running


def ours(setup: Setup, config: Config) -> float:
    Clock.running = Clock()
    config.run.dir = f"{tempfile.mkdtemp(dir=setup.scratch)}/run"
    train(config)
    return Clock.running.seconds_a_step()


class Script(nn.Module):
    """What the peers share."""

    def __init__(self, name: str, precision: str) -> None:
        super().__init__()
        model = torchvision.models.get_model(name, num_classes=10)
        self.model, self.precision = model.to(GPU, memory_format=torch.channels_last), precision
        self.optimizer = torch.optim.SGD(self.model.parameters(), **SGD, fused=True)
        self.clock, self._step = Clock(), 0

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(self.model(inputs.contiguous(memory_format=torch.channels_last)), labels)
        self._step += 1
        if self._step % LOG_EVERY == 0:
            loss.item()
            self.clock.mark(self._step)
        return loss


def plain(script: Script, loader: Loader) -> None:
    scaler = torch.amp.GradScaler(enabled=script.precision == "fp16")
    dtype = torch.bfloat16 if script.precision == "bf16" else torch.float16
    for batch in loader:
        with torch.autocast("cuda", dtype, script.precision != "fp32"):
            loss = script(*(one.to(GPU, non_blocking=True) for one in batch))
        scaler.scale(loss).backward()
        scaler.step(script.optimizer)
        scaler.update()
        script.optimizer.zero_grad()


def with_accelerate(script: Script, loader: Loader) -> None:
    """The loader is not prepared, which would start its workers anew."""
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision=script.precision.replace("fp32", "no"))
    model, optimizer = accelerator.prepare(script, script.optimizer)
    for batch in loader:
        accelerator.backward(model(*(one.to(GPU, non_blocking=True) for one in batch)))
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(script: Script, loader: Loader) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: list[Tensor]) -> Any:
            return script(*batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return script.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    (module := Module()).add_module("script", script)
    precision = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}[script.precision]
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, precision=precision, max_epochs=1, barebones=True
    )
    # As a generator, since Lightning would end a loader's workers.
    trainer.fit(module, (batch for batch in loader))


PEERS: dict[str, tuple[str, Callable[[Script, Loader], None]]] = {
    "plain loop": ("torch", plain),
    "Accelerate": ("accelerate", with_accelerate),
    "Lightning": ("lightning", with_lightning),
}


def race(setup: Setup, part: str) -> Result:
    result, cpus, precision = Result(), usable_cpus(), choose_precision("auto", GPU)
    dataset: Any
    if part == "cifar":
        work, name, batch, peers = "ResNet-18 on CIFAR-10", "resnet18", 256, PEERS
        dataset = stock.cifar(setup.data)
        config = config_of(setup, {"root": str(setup.data), "augment": stock.CIFAR_AUGMENT}, batch)
    else:
        work, name, batch, peers = (
            "ResNet-50 on photographs",
            "resnet50",
            128,
            {"plain loop": ("torch", plain)},
        )
        samples = in_class_folders(setup.photos, setup.scratch / "photos", PHOTO_STEPS * batch)
        dataset = photo_peers.Photographs(samples, list(photo_peers.readers().values())[-1])
        config = folder_config(setup, setup.scratch / "photos")
    settings = {
        "model": {"name": f"torchvision.models:{name}", "args": {"num_classes": 10}},
        "callbacks": [{"name": f"{__name__}:current"}],
        "training": {"epochs": 1, "batch_size": batch, "optimizer": {"name": "sgd", **SGD}},
        "run": {"device": "cuda", "processes": 1, "channels_last": True, "log_every_steps": LOG_EVERY},
    }
    config = Config.model_validate({"data": config.data, **settings})
    torch.backends.cudnn.benchmark = True

    def turn(side: Callable[[Script, Loader], None], loader: Loader) -> float:
        side(script := Script(name, precision), loader)
        return script.clock.seconds_a_step()

    loaders = {
        f"{n} workers": DataLoader(
            dataset, batch, True, num_workers=n, pin_memory=True, persistent_workers=True
        )
        for n in {max(1, cpus // 2), max(1, cpus - 2)}
    }
    candidates = {one: nullcontext(partial(turn, plain, loader)) for one, loader in loaders.items()}
    loader = loaders[search("The plain loop", candidates, replace(setup, quick=True), result.notes)]
    sides = {OURS: partial(ours, setup, config)}
    sides |= {
        peer: partial(turn, side, loader) for peer, (module, side) in peers.items() if is_installed(module)
    }
    rates = {one: [batch / s for s in seconds] for one, seconds in in_turns(sides, setup.rounds).items()}
    for peer in peers:
        row = partial(Row, work, peer)
        result.rows.append(row("images/s", rates[OURS], rates[peer]) if peer in sides else row(fault=INSTALL))
    result.notes.append(f"Batches of {batch}, in {precision}.")
    return result
