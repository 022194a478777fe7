"""A dataset's __getitems__ is used where it gives the samples that __getitem__ gives."""

import random
from collections import Counter

import pytest
import torch
from torch import nn

from framework import train
from framework.data.reading import BulkReader

CALLS = Counter()


class Plain:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        CALLS["one"] += 1
        return self.make(index)

    def make(self, index):
        return torch.tensor([index / 200, 1.0]), index % 2


class Quick(Plain):
    getitems_is_exact = True

    def __getitems__(self, indices):
        CALLS["many"] += 1
        return [self.make(index) for index in indices]


class Overriding(Quick):
    def __getitem__(self, index):
        return self.make(0 if index == 77 else index)


class RarelyNoisy(Quick):
    def __init__(self, rng):
        self.rng = rng

    def make(self, index):
        return super().make((self.rng or random).randrange(200) if index == 77 else index)


class Centred(Plain):
    getitems_is_exact = True

    def __getitems__(self, indices):
        mean = sum(self.make(index)[0] for index in indices) / len(indices)
        return [(self.make(index)[0] - mean, index % 2) for index in indices]


class RarelyPadded(Quick):
    """Few samples differ, so that a comparison would miss them."""

    getitems_is_exact = False

    def __getitems__(self, indices):
        return [self.make(0 if index == 77 else index) for index in indices]


class Broken(Quick):
    def make(self, index):
        if index == 77:
            raise OSError("unreadable")
        return super().make(index)


def trained(dataset, **data):
    torch.manual_seed(0)
    CALLS.clear()
    no_workers = {name: {"num_workers": 0} for name in ("linux", "windows", "macos")}
    training = {"epochs": 2, "batch_size": 50, "platform_settings": no_workers}
    return train({"data": data, "training": training}, model=nn.Linear(2, 2), data={"train": dataset})


def test_it_is_used_under_a_split():
    expected = trained(Plain(), val_fraction=0.25)["weights_sha256"]
    assert trained(Quick(), val_fraction=0.25)["weights_sha256"] == expected
    assert CALLS["many"] >= 8
    assert CALLS["one"] < 100


@pytest.mark.parametrize(
    "dataset", [Overriding(), RarelyNoisy(None), RarelyNoisy(random.Random()), Centred(), RarelyPadded()]
)
def test_it_changes_no_result(dataset, monkeypatch):
    found = trained(dataset)["weights_sha256"]
    monkeypatch.delattr(Quick, "__getitems__")
    monkeypatch.delattr(Centred, "__getitems__")
    monkeypatch.delattr(RarelyPadded, "__getitems__")
    assert found == trained(dataset)["weights_sha256"]


def test_a_bad_sample_is_named_or_skipped():
    with pytest.raises(OSError, match="Raised while loading sample 77"):
        trained(Broken())
    with pytest.raises(OSError, match="Raised while loading sample 77"):
        trained(Broken(), val_fraction=0.25)
    assert trained(Broken(), on_error="skip")["skipped_samples"]["names"] == ["train sample 77"]


@pytest.mark.parametrize("transforms", [False, True])
def test_a_hugging_face_dataset_is_read_at_once_unless_it_has_a_transform(transforms):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": [[number] for number in range(20)]})
    dataset = rows.with_transform(lambda batch: batch) if transforms else rows
    found = BulkReader().read(dataset, list(range(8)), list(range(8)))
    assert found == (None if transforms else [{"x": [number]} for number in range(8)])
