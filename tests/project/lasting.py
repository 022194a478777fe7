"""User code with every kind of state that a resume could lose."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from own import Net, Noisy, Stream, around_three, note, rank
from torch import nn
from torch.utils.data import IterableDataset, RandomSampler, TensorDataset


class Halt:
    """Ends the run once at each place that halt.txt lists, as in `step 3 SIGTERM`. That is no setting."""

    def __call__(self, event):
        halt_at(f"{event.name} {event.step}")


def halt_at(place):
    orders = Path("halt.txt")
    for order in orders.read_text().splitlines() if orders.exists() and not rank() else ():
        if order.rpartition(" ")[0] == place:
            orders.write_text(orders.read_text().replace(f"{order}\n", "", 1))
            if (how := order.split()[-1]) == "crash":
                raise KeyError("a crash")
            return signal.raise_signal(signal.Signals[how])
    return None


class Moody:
    """Draws from each global generator, and counts its calls: in evaluation too."""

    def __init__(self):
        self.calls = rank()

    def loss(self, model, batch):
        self.calls += 1
        if not model.training:
            halt_at("scoring")
        noise = (torch.rand(()) + np.random.randn() + random.gauss() + self.calls % 3) / 10
        return F.cross_entropy(model(batch[0] + noise), batch[1])

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Thaw:
    """Trains the head first, then adds the rest to the optimiser, and halves the rate now and then."""

    def on_start(self, event):
        event.run.model.layers[0].requires_grad_(False)
        event.run.model.layers[1].eval()

    def on_step(self, event):
        (optimizer,) = event.run.optimizers.values()
        if event.step == 4:
            first = event.run.model.layers[0].requires_grad_(True)
            event.run.model.layers[1].train()
            optimizer.add_param_group({"params": list(first.parameters()), "lr": 0.03})
        if event.step % 5 == 0:
            optimizer.param_groups[0]["lr"] /= 2


def head_alone(parameters):
    return torch.optim.Adam(parameters[2:], 0.01)


def own_generator(dataset):
    return RandomSampler(dataset, generator=torch.Generator().manual_seed(3))


def from_file(root):
    table = torch.from_numpy(np.load(Path(root, "table.npy")))
    return {"train": TensorDataset(table[:, :4], table[:, 4].long())}


class Poisoned(Noisy):
    def __init__(self, size, bad, value):
        super().__init__(size)
        self.bad, self.value = bad, float(value)

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs.fill_(self.value) if index in self.bad else inputs, label


def poisoned(bad, value="inf"):
    return {"train": Poisoned(43, bad, value), "test": Noisy(5)}


class Overflowing(Net):
    """Its loss is not finite on an input of 1e35, though the sample itself is."""

    def forward(self, inputs):
        return super().forward(inputs.where(inputs < 1e34, torch.inf))


class RootOfZero:
    """A finite loss whose gradient is not, in its third call."""

    def __init__(self, always=False):
        self.always, self.calls = always, 0

    def loss(self, model, batch):
        self.calls += 1
        logits = model(batch[0])
        root = (logits.sum() * 0).sqrt() if self.always or self.calls == 3 else 0
        return F.cross_entropy(logits, batch[1]) + root


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(list(Stream())[: 22 - 9 * rank()])


def uneven():
    return {"train": Uneven(), "val": Uneven()}


class Hungry(Net):
    def forward(self, inputs):
        if len(inputs) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().forward(inputs)


class Tempered(Net):
    """It has a setting that is no weight, and buffers that change in scoring too, or never."""

    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.register_buffer("seen", torch.zeros(5000))
        self.register_buffer("ones", torch.ones(1).expand(3), persistent=False)

    def forward(self, inputs):
        self.seen.data += inputs.sum() / 1000
        return super().forward(inputs) * self.ones / self.temperature + self.seen[:3]


class Banked(Net):
    """One buffer is made in the first step, and a large one changes only now and then."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None, persistent=False)
        self.register_buffer("bank", torch.zeros(5000))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.mean = inputs.mean() if self.mean is None else self.mean * 0 + inputs.mean()
            self.bank += inputs.mean() if self.calls != 1 else 0
            self.calls += 1
        return super().forward(inputs) + self.bank[:3] + (self.mean * 0 if self.training else 0)


class Anneal(Halt):
    def __call__(self, event):
        event.run.model.temperature = 1 + event.step / 4
        super().__call__(event)


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


def sparse_bag():
    return nn.Sequential(nn.EmbeddingBag(3, 4, sparse=True, padding_idx=0), nn.Linear(4, 2))


class Greedy(Net):
    def forward(self, inputs):
        return inputs.new_zeros(1 << 40)


class Blocks(nn.Module):
    """Two blocks that FSDP gathers on their own, a weight that two layers share, and a head of one row."""

    def __init__(self, dropout=0.0):
        super().__init__()
        layers = [nn.Linear(4, 331), nn.Linear(331, 331), nn.Tanh(), nn.Linear(331, 331), nn.Dropout(dropout)]
        self.layers = nn.Sequential(*layers, nn.Linear(331, 3), nn.Linear(3, 3), nn.Linear(3, 3))
        self.layers[-1].weight = self.layers[-2].weight
        self.gate = nn.Linear(4, 1)

    def forward(self, inputs):
        return self.layers(inputs) * self.gate(inputs).sigmoid()


class NoteShare:
    def on_step(self, event):
        if event.step == 1:
            held = [getattr(one, "_local_tensor", one).numel() for one in event.run.model.parameters()]
            note("held", sum(held))


def tell(phase):
    """For the chaos script, which picks its moments by this."""
    if os.environ.get("CHAOS"):
        with Path(f"phases-{rank()}").open("a") as file:
            file.write(f"{phase} {os.getpid()}\n")
        time.sleep(0.02)


class Watched(Moody):
    def loss(self, model, batch):
        tell("step" if model.training else "scoring")
        return super().loss(model, batch)


def wide():
    """Large enough to be saved in the background."""
    layers = nn.Linear(4, 800), nn.BatchNorm1d(800), nn.Dropout(0.3), nn.Linear(800, 800), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(800, 3))


def around_three_with_nan():
    splits = around_three()
    splits["train"].tensors[0][5] = torch.nan
    return splits
