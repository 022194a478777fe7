"""A stream's state_dict() may lack the order of its files. A resume must still give each sample once."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import IterableDataset

from framework import train


class Files(IterableDataset):
    """Three files of 700 samples. Its state is the place in them."""

    def __init__(self):
        self.place = self.start = 0

    def order(self):
        return random.sample(range(3), 3)

    def __iter__(self):
        files, start, self.start = self.order(), self.start, 0
        for place in range(start, 2100):
            self.place = place + 1
            yield 700 * files[place // 700] + place % 700

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class CountsPasses(Files):
    passes = 0

    def order(self):
        self.passes += 1
        return [0, 1, 2] if self.passes == 1 else [2, 1, 0]


def samples_seen(stream, seed, epochs, stop_at):
    seen = []

    def loss(model, batch):
        seen.extend(batch.tolist())
        return model(torch.ones(1)).sum()

    def stop(event):
        if event.name == "step" and event.step == stop_at:
            raise KeyboardInterrupt

    no_workers = {name: {"num_workers": 0} for name in ("linux", "windows", "macos")}
    training = {"epochs": epochs, "batch_size": 100, "platform_settings": no_workers}
    run = {"dir": "out", "device": "cpu", "checkpoint_every_steps": 13 + 21 * (epochs - 1)}
    objects = {"model": torch.nn.Linear(1, 1), "data": {"train": stream}, "task": loss, "callbacks": [stop]}
    with pytest.raises(KeyboardInterrupt) if stop_at else nullcontext():
        train({"seed": seed, "training": training, "run": run}, **objects)
    return seen


@pytest.mark.parametrize(("kind", "seed", "epochs"), [(Files, 8, 1), (Files, 0, 1), (CountsPasses, 0, 2)])
def test_each_sample_comes_once(kind, seed, epochs, caplog):
    saved_at = 13 + 21 * (epochs - 1)
    before = samples_seen(kind(), seed, epochs, stop_at=saved_at + 1)[: 100 * saved_at]
    last_epoch = (before + samples_seen(kind(), seed, epochs, stop_at=None))[-2100:]
    assert sorted(last_epoch) == list(range(2100))
    assert "read again from the epoch's start" not in caplog.text
