"""Data whose inputs are the answers, for a model that hands them on."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def answers(task, size=230, outputs=4, seed=0):
    """Outputs with ties and, for classification, a class that is absent and labels of -100."""
    generator = torch.Generator().manual_seed(seed)
    given, noise = torch.randn(2, size, outputs, generator=generator)
    if task == "regression":
        return 1e4 + given, 1e4 + given + noise / 2
    if task == "multilabel":
        return given, (given + noise > 0.8).float()
    labels = (given + noise + torch.linspace(1, 0, outputs))[:, :3].argmax(1)
    return given.round(), labels.masked_fill(torch.rand(size, generator=generator) < 0.1, -100)


def data(task, outputs=4):
    splits = enumerate(["test", "val", "train"])
    return {name: TensorDataset(*answers(task, outputs=outputs, seed=seed)) for seed, name in splits}


class HandsOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return inputs + 0 * self.unused
