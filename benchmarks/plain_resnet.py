"""torchvision's ResNet-18 on CIFAR-10 with one-cycle SGD and the stock loader, in plain PyTorch on the CPU.

    python -m benchmarks.plain_resnet DATA_ROOT [--workers N] [--channels-last] [--bf16]

It prints the test accuracy. The model keeps its stem for ImageNet, which makes a step many times cheaper.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from torchvision.models import resnet18

from benchmarks import stock

EPOCHS, BATCH, RATE, SMOOTHING = 8, 256, 0.15, 0.1
SGD: dict[str, Any] = {"momentum": 0.9, "weight_decay": 5e-4, "nesterov": True, "fused": True}


class Learner:
    def __init__(self, steps: int, channels_last: bool, bf16: bool) -> None:
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self._bf16 = bf16
        self._model = resnet18(num_classes=10).to(memory_format=self._layout)
        self._sgd = torch.optim.SGD(self._model.parameters(), RATE, **SGD)
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self._sgd, RATE, steps, cycle_momentum=False)

    def _logits(self, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, self._bf16):
            logits: Tensor = self._model(inputs.contiguous(memory_format=self._layout))
        return logits.float()

    def step(self, inputs: Tensor, labels: Tensor) -> None:
        F.cross_entropy(self._logits(inputs), labels, label_smoothing=SMOOTHING).backward()
        self._sgd.step()
        self._sgd.zero_grad()
        self._schedule.step()

    @torch.inference_mode()
    def accuracy(self, dataset: Any) -> float:
        self._model.eval()
        batches = DataLoader(dataset, BATCH)
        return sum(int((self._logits(x).argmax(1) == y).sum()) for x, y in batches) / len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", metavar="DATA_ROOT", type=Path)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--limit", type=int, help="the most images of each split")
    options = parser.parse_args()

    torch.manual_seed(0)
    splits = (stock.cifar(options.root, train) for train in (True, False))
    train, test = (Subset(one, range(len(one))[: options.limit]) for one in splits)
    loader = stock.loader(train, BATCH, options.workers)
    learner = Learner(options.epochs * len(loader), options.channels_last, options.bf16)
    for _ in range(options.epochs):
        for batch in loader:
            learner.step(*batch)
    print(learner.accuracy(test))


if __name__ == "__main__":
    main()
