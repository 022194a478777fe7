"""CIFAR-10 and the DataLoader, as torch and torchvision give them. It imports nothing of Crosstrain's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import CIFAR10

CIFAR_MEAN, CIFAR_STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
# The same changes, as Crosstrain's `data` section.
CIFAR_AUGMENT = {"shift": 4, "padding": "zeros", "flip": True}


class AnyCifar10(CIFAR10):  # type: ignore[misc]
    """torchvision's dataset, without its refusal of files that are not the official ones."""

    def _check_integrity(self) -> bool:
        return True

    def _load_meta(self) -> None:
        pass


def cifar(root: Path, train: bool = True) -> Any:
    steps: list[Callable[[Any], Any]] = []
    if train:
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(CIFAR_MEAN, CIFAR_STD, inplace=True)]
    return AnyCifar10(root, train, transforms.Compose(steps))


def loader(dataset: Dataset[Any], batch: int, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
