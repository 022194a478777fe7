"""Sequences of many lengths, and ways to batch them."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler

from framework import BalancedSampler, BucketBatchSampler


class Sequences:
    """A sample's first token is its index."""

    def __init__(self, size=40, bad=None):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("unreadable")
        return {"tokens": [index] + [1 + index % 2] * (index * 7 % 10), "label": index % 2}


def source(size=40, bad=None):
    return {"train": Sequences(size, bad), "validation": Sequences(6)}


def pad(samples, value=0):
    tokens = [torch.tensor(one["tokens"]) for one in samples]
    labels = torch.tensor([one["label"] for one in samples])
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=value), labels


class Bag(nn.Embedding):
    def __init__(self):
        super().__init__(64, 2, padding_idx=0)
        # Padding must add nothing.
        self.weight.data[0] = 0

    def forward(self, tokens):
        return super().forward(tokens).sum(1)


class Task:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def ragged(dataset, most=9):
    """Its epochs differ in their number of batches."""
    order = random.sample(range(len(dataset)), len(dataset))
    while order:
        size = random.randint(1, most)
        yield order[:size]
        order = order[size:]


def stock(dataset):
    return BatchSampler(RandomSampler(dataset, generator=torch.Generator().manual_seed(1)), 7, False)


def buckets(dataset):
    return BucketBatchSampler([len(dataset[index]["tokens"]) for index in range(len(dataset))], 7)


def balanced(dataset):
    return BalancedSampler([index % 3 == 0 for index in range(len(dataset))])


def given(dataset, batches):
    return batches


def by_rank(dataset):
    cut = 2 + torch.distributed.get_rank()
    return [[0, 1], list(range(2, 2 + cut)), list(range(2 + cut, 12))]
