"""What a user might write: plain functions and classes that inherit nothing of ours."""

import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, WeightedRandomSampler


def rank():
    return int(os.environ.get("RANK", "0"))


def note(name, value):
    with Path(f"{name}-{rank()}.jsonl").open("a") as file:
        file.write(json.dumps(value) + "\n")


class Noisy:
    """A sample is its index, then a draw from each global generator."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        from neighbour import label_of

        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        return torch.tensor([index / 64, *draws]), label_of(index)


def noisy(train=43, val=5, test=1):
    return {"train": Noisy(train), "val": Noisy(val) if val else None, "test": Noisy(test) if test else None}


class SlowToArrive(Noisy):
    def __setstate__(self, state):
        if multiprocessing.parent_process():
            note("arriving", os.getpid())
            time.sleep(1)
        vars(self).update(state)


def slow_to_arrive():
    return {"train": SlowToArrive(8)}


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy(22)[index] for index in range(22))


def stream():
    return {"train": Stream(), "val": Stream()}


def points(size=60):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
    return {"train": TensorDataset(inputs, (inputs[:, 0] > 0).long())}


def sentences():
    samples = [{"tokens": [n % 2 + 1] * (n % 5 + 1), "label": n % 2} for n in range(40)]
    return {"train": samples, "test": samples[:10]}


def pad(samples):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(one["tokens"]) for one in samples], batch_first=True)
    return {"tokens": tokens, "labels": torch.tensor([one["label"] for one in samples])}


def bag_of_words():
    return nn.EmbeddingBag(3, 2, padding_idx=0)


class TextTask:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch["tokens"]), batch["labels"])


def only_class_zero(dataset):
    return WeightedRandomSampler([float(dataset[n][1] == 0) for n in range(len(dataset))], 30)


def first_ten_shuffled(dataset):
    yield from torch.randperm(10)


def past_the_end(dataset):
    return [0, len(dataset)]


class Net(nn.Module):
    def __init__(self, dropout=0.0, norm=False, spare=False):
        super().__init__()
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, inputs):
        return self.layers(inputs)


class HalfFrozen(Net):
    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)


class Unfreeze:
    def on_epoch_end(self, event):
        event.run.model.requires_grad_(True)


class Branch(Net):
    """Only the second rank uses every parameter."""

    def __init__(self):
        super().__init__(spare=True)

    def forward(self, inputs):
        return self.layers(inputs) + (self.spare(inputs[:, :2]).sum() if rank() else 0)


class Seen:
    """A metric of the user's own: the sum of the indices that it was shown."""

    higher_is_better = True

    def reset(self):
        self.indices = []

    def update(self, logits, labels, indices):
        self.indices += indices.tolist()

    def compute(self):
        return {"samples": len(self.indices), "sum": sum(self.indices)}


class Recording:
    """Writes down every training sample."""

    def loss(self, model, batch):
        inputs, labels = batch
        logits = model.layers(inputs)
        if model.training:
            note("samples", inputs.tolist())
        indices = (inputs[:, 0] * 64).round().long()
        return {"loss": F.cross_entropy(logits, labels), "outputs": (logits, labels, indices)}

    def metrics(self):
        return {"seen": Seen()}


class WithTorchmetrics:
    monitor = "val/hits"

    def loss(self, model, batch):
        logits = model(batch[0])
        right = logits.argmax(1) == batch[1]
        return {"loss": F.cross_entropy(logits, batch[1]), "outputs": (logits, batch[1]), "right": right}

    def metrics(self):
        from torchmetrics.classification import MulticlassAccuracy

        return {"hits": MulticlassAccuracy(3, average="micro")}


class WithAuroc:
    def loss(self, model, batch):
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "outputs": (logits, batch[1])}

    def metrics(self):
        from torchmetrics.classification import MulticlassAUROC

        return {"auroc": MulticlassAUROC(3)}


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(2, 1)
        self.critic = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


def around_three():
    samples = torch.randn(640, 3, generator=torch.Generator().manual_seed(1))
    # The noise comes with the data, so that any number of ranks draws the same.
    dataset = TensorDataset(3 + 0.5 * samples[:, :1], samples[:, 1:])
    return {"train": dataset, "val": dataset}


class GanTask:
    monitor = "val/loss"

    def __init__(self, kind="Adam"):
        self.kind = getattr(torch.optim, kind)
        self.steps = 0

    def optimizers(self, model):
        return {name: self.kind(part.parameters(), lr=0.02) for name, part in model.named_children()}

    def step(self, model, batch, update):
        real, noise = batch
        fake = model.generator(noise)
        critic_loss = F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(fake.detach())).mean()
        update(critic_loss, "critic")
        generator_loss = F.softplus(-model.critic(fake)).mean()
        update(generator_loss, "generator")
        self.steps += 1
        return {"loss": generator_loss, "critic_loss": critic_loss}

    def loss(self, model, batch):
        fake = model.generator(batch[1])
        return {"loss": (fake.mean() - batch[0].mean()).abs(), "mean": fake}

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Diary:
    def __init__(self, stop_at=None, on_rank=0):
        self.stop_at, self.on_rank, self.events = stop_at, on_rank, 0

    def __call__(self, event):
        self.events += 1
        note("events", [event.name, event.step, event.epoch, sorted(event.metrics)])
        if event.name == "step" and event.step == self.stop_at and rank() == self.on_rank:
            event.run.stop("enough")

    def state_dict(self):
        return {"events": np.int64(self.events)}

    def load_state_dict(self, state):
        self.events = state["events"]


class Fail:
    def __init__(self, step, on_rank=0):
        self.step, self.on_rank = step, on_rank

    def on_step(self, event):
        if event.step == self.step and rank() == self.on_rank:
            raise KeyError("the user's own fault")


class Spoil:
    """Ruins the weights in one step."""

    def __init__(self, step, value):
        self.step, self.value = step, float(value)

    def on_step(self, event):
        if event.step == self.step:
            for parameter in event.run.model.parameters():
                parameter.data.fill_(self.value)


def stall():
    note("stalled", os.getpid())
    time.sleep(3600)


class Stall:
    def on_step(self, event):
        if event.step == 12:
            stall()


class SignalAt:
    def __init__(self, name):
        self.name = name

    def __call__(self, event):
        if event.name == self.name:
            signal.raise_signal(signal.SIGINT)


class NotePid:
    def on_start(self, event):
        note("pid", os.getpid())


class Misspelt:
    def on_epoch_ends(self, event):
        pass


class Unsaveable:
    def on_end(self, event):
        pass

    def state_dict(self):
        return {"folder": Path()}


def pictures():
    return {"train": TensorDataset(torch.rand(8, 3, 4, 4), torch.arange(8) % 2)}


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(32, 2))
