"""The sides of the `resnet` race. It imports nothing of Crosstrain's, which gets `Turns` as a callback.

    python -m benchmarks.resnet_sides plain|lightning DATA_ROOT BATCH FOLDER

A side reads a number of steps from stdin, takes them, and prints their time. It ends with its input.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

from benchmarks import stock

SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
# As in PyTorch's tutorial for CIFAR-10.
WORKERS = 2
MAX_EPOCHS = 1000
ANSWER = "turn: "


class Turns:
    """Holds a training loop between its turns. The first turn is one step, and begins unasked."""

    def __init__(self) -> None:
        self._steps_left, self._began = 1, time.perf_counter()
        self._work = ""

    def watch(self, model: nn.Module) -> nn.Module:
        weights = sum(one.numel() for one in model.parameters())

        def describe(last_block: nn.Module, inputs: Any, features: Tensor) -> None:
            self._work = f"{weights:,} weights, and last features of {features.dtype} {list(features.shape)}"

        model.get_submodule("layer4").register_forward_hook(describe)
        return model

    def on_start(self, event: Any) -> None:
        self.watch(event.run.model)

    def on_step(self, event: Any = None) -> None:
        self._steps_left -= 1
        if self._steps_left:
            return
        print(f"\n{ANSWER}{json.dumps([time.perf_counter() - self._began, self._work])}", flush=True)
        if not (asked := sys.stdin.readline()):
            sys.exit()
        self._steps_left, self._began = int(asked), time.perf_counter()


def cifar_resnet() -> nn.Module:
    """With the usual stem for small images, which the built-in resnet18 has too."""
    model: nn.Module = resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def plain(model: nn.Module, loader: Any, turns: Turns, folder: str) -> None:
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for _ in range(MAX_EPOCHS):
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            turns.on_step()


def with_lightning(model: nn.Module, loader: Any, turns: Turns, folder: str) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            loss = F.cross_entropy(model(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            turns.on_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(model.parameters(), **SGD)

    module = Module()
    module.add_module("model", model)
    lightning.Trainer(accelerator="cpu", max_epochs=MAX_EPOCHS, default_root_dir=folder).fit(module, loader)


def main(side: str, root: str, batch: str, folder: str) -> None:
    turns, loader = Turns(), stock.loader(stock.cifar(Path(root)), int(batch), WORKERS)
    {"plain": plain, "lightning": with_lightning}[side](turns.watch(cifar_resnet()), loader, turns, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
