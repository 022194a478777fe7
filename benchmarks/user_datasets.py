"""Per-sample datasets as users write them, for the loader's benchmarks."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms


class Trivial(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int) -> None:
        self.inputs, self.labels = torch.rand(size, 32), torch.arange(size) % 10

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


class Cifar(Dataset[tuple[Tensor, int]]):
    """All 50,000 training images are held; an epoch covers the first `size`."""

    def __init__(self, root: Path, size: int = 50_000) -> None:
        files = sorted((root / "cifar-10-batches-py").glob("data_batch_*"))
        batches = [pickle.loads(file.read_bytes(), encoding="latin1") for file in files]
        pixels = np.vstack([batch["data"] for batch in batches])
        self.images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        self.labels = [label for batch in batches for label in batch["labels"]][:size]
        self.transform = _augmentation(transforms.RandomCrop(32, padding=4))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Photographs(Dataset[tuple[Tensor, int]]):
    """The JPEG files under a folder, repeated."""

    def __init__(self, folder: Path, size: int) -> None:
        files = jpeg_files(folder)
        self.files = [files[number % len(files)] for number in range(size)]
        self.transform = _augmentation(transforms.RandomResizedCrop(224))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.files[index]) as image:
            return self.transform(image.convert("RGB")), index


def jpeg_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no JPEG files.")
    return files


def in_class_folders(folder: Path, root: Path, count: int) -> list[tuple[str, int]]:
    """Copies the JPEG files under `folder`, repeated, into four classes. Returns each path and label."""
    files, samples = jpeg_files(folder), []
    for number in range(count):
        target = root / f"class{number % 4}" / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[number % len(files)], target)
        samples.append((str(target), number % 4))
    return samples


def _augmentation(crop: object) -> transforms.Compose:
    normalise = transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise])
