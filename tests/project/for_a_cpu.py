"""Ordinary user code that runs on a CPU, and meets something else on a GPU."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def rows(wrong=None, label=2, split="train"):
    generator = torch.Generator().manual_seed(0)
    splits = {}
    for name in "train", "val":
        inputs = torch.rand(32, 4, generator=generator)
        labels = (inputs[:, 0] > 0.5).long()
        if wrong is not None and name == split:
            labels[wrong] = label
        splits[name] = TensorDataset(inputs, labels)
    return splits


def linear(outputs=2):
    return nn.Linear(4, outputs)


class MadeOnGpu:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.rand(4, device="cuda") + index % 2, index % 2


def made_on_gpu():
    return {"train": MadeOnGpu(), "val": MadeOnGpu()}


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("running_count", torch.zeros((), dtype=torch.long))

    def forward(self, inputs):
        self.running_count += len(inputs) * self.training
        return super().forward(inputs)


class Pooling(nn.Linear):
    def __init__(self):
        super().__init__(4, 9)

    def forward(self, inputs):
        return nn.AdaptiveAvgPool2d(2)(super().forward(inputs).view(-1, 1, 3, 3)).flatten(1)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 4, sparse=True), nn.Linear(4, 2)

    def forward(self, inputs):
        return self.head(self.table((inputs * 10).long()).mean(1))


class SparseSgd(torch.optim.Optimizer):
    """It wants a sparse gradient, and adds it through the CPU: the pretend GPU has no sparse kernels."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        assert weights[0].grad.is_sparse
        for weight in weights:
            weight -= 0.5 * weight.grad.cpu().to_dense().to(weight.device)


def large(width=4096):
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2))


class CrossEntropy:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class LateAssert(CrossEntropy):
    """On a real card, cuBLAS is often the first to fail after an assert."""

    def loss(self, model, batch):
        super().loss(model, (batch[0], batch[1] + 5))
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


@dataclass(frozen=True, slots=True)
class Frozen:
    weight: torch.Tensor

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], self.weight)


def frozen():
    return Frozen(torch.tensor([1.0, 3.0]))


class Weighted:
    """No nn.Module, with modules and tensors in every usual place."""

    offset = torch.tensor([0.1, -0.1])

    def __init__(self):
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))
        self.criterion.shift = torch.tensor([0.0, 0.2])
        self.others = OrderedDict(scales=[(torch.tensor([1.0, 2.0]), "a name")])
        self.others["all"] = self.others
        self.centre = self.same_centre = torch.zeros(2)

    def loss(self, model, batch):
        logits = model(batch[0]) * self.others["scales"][0][0] + self.offset + self.criterion.shift
        if model.training:
            self.centre.lerp_(logits.detach().mean(0), 0.1)
        return self.criterion(logits - self.same_centre, batch[1])

    def state_dict(self):
        return {"centre": self.centre}

    def load_state_dict(self, state):
        self.centre = self.same_centre = state["centre"]


class Careless:
    def __init__(self, how):
        self.how = how

    def loss(self, model, batch):
        logits, labels = model(batch[0]), batch[1]
        match self.how:
            case "bce":
                return nn.BCELoss()(logits[:, 0].sigmoid(), labels.float())
            case "new tensor":
                logits = logits + torch.ones(2)
            case "numpy":
                labels.numpy()
            case "half numpy":
                logits.detach().cpu().numpy()
            case "lengths":
                nn.utils.rnn.pack_padded_sequence(logits.T, labels + 1, enforce_sorted=False)
            case "constructor":
                torch.FloatTensor(logits.float())
            case "mask":
                logits = logits.masked_fill(logits > 100, -1e9)
            case "integers":
                labels[None] @ labels[:, None]
        return F.cross_entropy(logits, labels)
