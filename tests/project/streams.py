"""Streams that can split themselves, and that have a state."""

import copy
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate, get_worker_info


class Files(IterableDataset):
    """A sample's first input is its number: 10,000 times its file's, plus its row."""

    def __init__(self, sizes, log=None, bad=None):
        self.files, self.log, self.bad = list(enumerate(sizes)), log, bad

    def shard(self, num_shards, index):
        part = copy.copy(self)
        part.files = self.files[index::num_shards]
        return part

    def numbers(self):
        # As some libraries' streams do.
        worker = get_worker_info()
        files = self.files[worker.id :: worker.num_workers] if worker else self.files
        shift = Path("shift.txt").exists()
        return [10_000 * file + row + shift for file, size in files for row in range(size)]

    def sample(self, number):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{number}\n")
        if number == self.bad:
            raise OSError("unreadable")
        return torch.tensor([number, number % 7, random.random()]), number % 2

    def __iter__(self):
        return map(self.sample, self.numbers())


class Sized(Files):
    def __len__(self):
        return sum(size for _, size in self.files)


class Seeking(Files):
    """Like Hugging Face's, it begins every pass from a state that it has loaded."""

    start = position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]

    def __iter__(self):
        self.position = self.start
        for number in self.numbers()[self.start :]:
            self.position += 1
            yield self.sample(number)


class Buffered(Seeking):
    """Its state lacks the samples in its buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 20:
                yield buffer.pop(random.randrange(20))
        yield from buffer


class Wrapped(Buffered):
    """Its samples are objects that a checksum can't look into, as images are."""

    def __iter__(self):
        return (SimpleNamespace(pair=sample) for sample in super().__iter__())


def unwrap(samples):
    return default_collate([sample.pair for sample in samples])


class Counting(Seeking):
    """Each pass differs from the one before."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.passes = 0

    def state_dict(self):
        return {**super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passes = state["passes"]

    def __iter__(self):
        yield from ((inputs, (label + self.passes) % 2) for inputs, label in super().__iter__())
        self.passes += 1


class Unstorable(Seeking):
    def state_dict(self):
        return {**super().state_dict(), "rows": np.zeros(2)}


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Augmented(Seeking):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.noise = Noise()

    def sample(self, number):
        inputs, label = super().sample(number)
        return inputs + torch.tensor([0, 0, self.noise.rng.random()]), label


class Forgetful(Seeking):
    """Its state lacks its generator, whose draws show only near the end."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rng = random.Random(0)

    def sample(self, number):
        (inputs, label), drawn = super().sample(number), self.rng.randrange(2)
        return inputs, drawn if number > 1100 else label


class Quiet(Files):
    def sample(self, number):
        return torch.tensor([number, 0.0, 0.0]), number % 2


class Skipping(Quiet):
    """It skips a share of the held-out samples in each part, and not the first ones."""

    skipped = 40

    def shard(self, num_shards, index):
        part = super().shard(num_shards, index)
        part.skipped //= num_shards
        return part

    def numbers(self):
        return super().numbers()[self.skipped :]


class Plain(IterableDataset):
    def __init__(self, *arguments):
        self.files = Files(*arguments)

    def __iter__(self):
        return iter(self.files)


class ByRank(Files):
    def numbers(self):
        return super().numbers()[torch.distributed.get_rank() :]


def source(kind="Files", sizes=(9, 30, 0, 14), log=None, bad=None, val=0):
    return {"train": globals()[kind](sizes, log, bad), "val": Quiet([val]) if val else None}


class Net(nn.Sequential):
    def __init__(self, normalised=False):
        super().__init__(
            nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4) if normalised else nn.Tanh(), nn.Linear(4, 2)
        )

    def forward(self, inputs):
        return super().forward(inputs[:, 1:])
