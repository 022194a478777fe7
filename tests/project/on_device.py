"""Users' code for data.device_transform."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


def _pixels():
    labels = torch.arange(60) % 3
    noise = torch.randint(100, (60, 3, 4, 4), generator=torch.Generator().manual_seed(0))
    return (noise + 70 * labels.view(-1, 1, 1, 1)).byte(), labels


def _splits(images, labels):
    parts = {"train": slice(40), "val": slice(40, 50), "test": slice(50, 60)}
    return {name: TensorDataset(images[rows], labels[rows]) for name, rows in parts.items()}


def raw():
    return _splits(*_pixels())


def ready():
    return _splits(*normalise(_pixels()))


def normalise(batch):
    images, labels = batch
    assert images.dtype == torch.uint8
    return (images - 128.0) / 64, labels


class Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((3, 1, 1), 128.0))

    def forward(self, batch):
        images, labels = batch
        return (images - self.mean) / 64, labels


class Noisy(Normalise):
    """It draws from every kind of generator."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def forward(self, batch):
        images, labels = super().forward(batch)
        if self.training:
            images = images + torch.randn_like(images) / 10 + self.rng.random() / 10 + np.random.rand() / 10
        return images, labels


def noisy(batch, training):
    images, labels = normalise(batch)
    return (images + torch.randn_like(images) / 10 if training else images), labels


def always_noisy(batch):
    return noisy(batch, True)


def by_the_batch(batch):
    images, labels = normalise(batch)
    return images - images.mean(), labels


def spoilt(batch):
    """It makes NaN of sample 7."""
    images, labels = batch
    is_seventh = (images == _pixels()[0][7].to(images.device)).flatten(1).all(1)
    return normalise(batch)[0].where(~is_seventh.view(-1, 1, 1, 1), torch.nan), labels


class Running(Normalise):
    def forward(self, batch):
        self.mean.lerp_(batch[0].float().mean(), 1e-6)
        return super().forward(batch)


class Counting:
    calls = 0

    def __call__(self, batch):
        self.calls += 1
        return normalise(batch if self.calls < 1000 else (batch[0].flip(-1), batch[1]))


class Learning(Normalise):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))


def unseeded(batch):
    images, labels = normalise(batch)
    return images + np.random.default_rng().random(), labels


def forgetful(batch):
    normalise(batch)


def with_size(batch, size):
    return batch


class Projecting(nn.Module):
    """For a built-in source: it changes the inputs' shape, with numbers that it draws as it is built."""

    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.randn(192, 20) / 14)

    def forward(self, batch):
        inputs = batch[0].flatten(1) @ self.matrix
        return inputs + torch.randn_like(inputs) * self.training, batch[1]


def flipping(batch, training):
    images, labels = batch
    return (images.flip(-1) if training and torch.rand(()) < 0.5 else images), labels


def dropping():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10))
