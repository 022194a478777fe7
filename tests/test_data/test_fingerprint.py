import json
import random
import sqlite3
import threading
import time
from pathlib import Path, PureWindowsPath

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from framework import MappedDataset
from framework.data.fingerprint import data_fingerprint, fingerprint_differences
from framework.data.source import DataSplits
from framework.runs.loaders import source_of
from support import config_of, fake_cifar


class Holder(Dataset):
    """Its samples are `read(self, index)`."""

    def __init__(self, size, read=lambda self, index: 0, **held):
        self.size, self.read = size, read
        vars(self).update(held)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(self, index)


def stored(train, **others):
    return json.loads(json.dumps(data_fingerprint(DataSplits({"train": train, **others})), allow_nan=False))


def between(before, now):
    return fingerprint_differences(stored(before), stored(now))


def differs(*names):
    return [f"train: the content of `{name}` differs" for name in names]


def table(rows=1000):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 20)).astype(np.float32), rng.integers(10, size=rows)


def tensors(x, y):
    return TensorDataset(torch.tensor(x), torch.tensor(y))


FORMS = {
    "tensors": tensors,
    "attributes": lambda x, y: Holder(len(x), x=x, targets=y.tolist()),
    "uint8 labels": lambda x, y: Holder(len(x), x=x.tolist(), y=y.astype(np.uint8) + 100),
    "text labels": lambda x, y: Holder(len(x), columns={"x": x, "y": y.astype(str)}),
    "list": lambda x, y: list(zip(torch.tensor(x), y.tolist(), strict=True)),
    "dicts": lambda x, y: [{"x": row, "y": label} for row, label in zip(x, y, strict=True)],
    "subset": lambda x, y: Subset(tensors(x, y), range(1, len(x), 2)),
    "concat": lambda x, y: ConcatDataset([tensors(x[:300], y[:300]), tensors(x[300:], y[300:])]),
    "wrapped": lambda x, y: Holder(len(x), inner=Holder(len(x), inner=tensors(x, y))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_label_a_row_and_the_order_count_but_rounding_does_not(form):
    x, y = table()
    before, other_x, other_y, order = stored(form(x, y)), x.copy(), y.copy(), np.arange(len(x))
    other_x[501], other_y[501], order[[501, 503]] = x[0], y[501] + 1, (503, 501)
    assert (
        fingerprint_differences(before, stored(form(np.nextafter(x, np.float32(9)), y.astype(np.int32))))
        == []
    )
    assert len(fingerprint_differences(before, stored(form(x, other_y)))) == 1
    assert len(fingerprint_differences(before, stored(form(other_x, y)))) == 1
    assert fingerprint_differences(before, stored(form(x[order], y[order])))


def test_the_lines_name_the_difference():
    x, y = table(1200)
    before = stored(tensors(x[:1000], y[:1000]), test=[1])
    assert fingerprint_differences(before, stored(tensors(x, y), val=[1])) == [
        "train: 1,000 samples before, 1,200 now",
        "test: it is gone",
        "val: it is new",
    ]
    assert between(Holder(1200, targets=y), Holder(1200, targets=y[::-1])) == differs("targets")
    assert between(Holder(1200, x=x), Holder(1200, x=x.reshape(-1, 4, 5))) == differs("x")
    assert between(["this and/or that"], ["that and/or that"]) == differs("dataset")


def test_a_stored_fingerprint_is_still_understood():
    old = json.loads("""
        {"format": 1, "splits": {"train": {"size": 2, "held": {"dataset[0]": {"exact": "9f420dd0dc615819",
        "sums": [[-0.408205, -1.81989, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0,
        0.0]], "slack": 7.90047e-05}, "dataset[1]": {"exact": "f43b5eadae00b64e"}, "dataset[2]": {"exact":
        "3554d2b8a1e34099"}}}}}
    """)
    old["later"] = old["splits"]["train"]["held"]["later"] = {}
    assert fingerprint_differences(old, stored([(0.5, 1, "a"), (2.5, 0, "b")])) == []
    assert fingerprint_differences(old, stored([(0.6, 2, "a"), (2.5, 0, "b")])) == differs(
        "dataset[0]", "dataset[1]"
    )
    assert fingerprint_differences({"format": 9}, old) == []


def test_built_in_sources_are_exact():
    def of(seed):
        fake_cifar(f"data{seed}", seed=seed)
        return data_fingerprint(source_of(config_of("data.source=cifar10", f"data.root=data{seed}")))

    first = of(0)
    assert fingerprint_differences(first, first) == []
    assert fingerprint_differences(first, of(1)) == ["the images or labels differ"]


def test_pixels_may_be_one_level_off():
    def images(pixels):
        return Holder(len(pixels), lambda self, index: (self.pixels[index] / 255 - 0.5) / 0.2, pixels=pixels)

    rng = np.random.default_rng(0)
    pixels = rng.integers(1, 255, size=(1000, 8, 8, 3), dtype=np.uint8)
    for change in 1, rng.choice([-1, 1], pixels.shape):
        assert between(images(pixels), images((pixels + change).astype(np.uint8))) == []
    other = pixels.copy()
    other[501] = pixels[0]
    assert between(images(pixels), images(other)) == differs("pixels")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_nan_and_infinity_hide_nothing(dtype):
    x = torch.tensor(table(50)[0]).to(dtype)
    x[0, :3] = torch.tensor([np.nan, np.inf, -3e38])
    assert between(Holder(50, x=x), Holder(50, x=x.clone())) == []
    for place, value in ((9, 9), 50), ((9, 9), np.nan), ((0, 1), -np.inf):
        other = x.clone()
        other[place] = value
        assert between(Holder(50, x=x), Holder(50, x=other)) == differs("x")


def test_moved_files_are_the_same_data():
    def listed(root, join=lambda *parts: "/".join(parts), last="9.jpg"):
        files = [join(root, name) for name in ("a b.jpg", "2.jpg", last)]
        return Holder(3, lambda self, index: {"file": self.files[index]}, files=files)

    before = listed("/mnt/old data")
    for now in (
        listed("data"),
        listed("D:\\新", lambda *parts: "\\".join(parts)),
        listed("C:/x", PureWindowsPath),
    ):
        assert between(before, now) == []
    assert between(before, listed("/mnt/old data", last="8.jpg")) == differs("files")


@pytest.mark.parametrize("transform", [None, transforms.RandomCrop(8)])
def test_samples_show_what_is_in_the_files(transform):
    noise = np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
    Path("old/cat").mkdir(parents=True)
    for number in range(4):
        Image.fromarray(noise[number]).save(f"old/cat/{number}.png")
    before = stored(datasets.ImageFolder(Path("old").resolve(), transform))
    moved = datasets.ImageFolder(Path("old").rename("new"), transform)
    assert fingerprint_differences(before, stored(moved)) == []
    Image.fromarray(noise[4]).save("new/cat/2.png")
    assert fingerprint_differences(before, stored(moved)) == differs("sample[0]")


def test_generators_are_seeded_and_put_back():
    def draw(self, index):
        return torch.rand(1).item(), np.random.rand(), random.random(), self.rng.random()

    def draws_after(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        dataset = Holder(20, draw, rng=np.random.default_rng(1))
        action(dataset)
        return dataset[0]

    assert draws_after(stored) == draws_after(len)
    first, second = (stored(Holder(20, draw, rng=np.random.default_rng())) for _ in range(2))
    assert first == second
    assert len(first["splits"]["train"]["samples"]) == 4


def test_values_that_differ_between_reads_are_left_out():
    dataset = Holder(9, lambda self, index: (index, time.perf_counter(), np.random.default_rng().random()))
    assert list(stored(dataset)["splits"]["train"]["samples"]) == ["sample[0]"]


def test_the_dataset_is_left_as_it_was():
    def read(self, index):
        self.database = self.database or sqlite3.connect("data.db")
        self.calls += 1
        self.seen[index] = self.by_key[index] = self.array[index] = self.tensor[index] = 1
        self.records[index]["loaded"] = True
        return index

    lists = {"seen": [0] * 999, "by_key": dict.fromkeys(range(999), 0), "records": [{} for _ in range(999)]}
    dataset = Holder(999, read, database=None, calls=0, array=np.zeros(999), tensor=torch.zeros(999), **lists)
    assert stored(dataset)["splits"]["train"]["samples"]
    assert dataset.database is None
    assert dataset.calls == 0
    assert not any(
        [*dataset.seen, *dataset.by_key.values(), *dataset.array, *dataset.tensor, *dataset.records]
    )


def test_what_the_copy_opened_is_closed():
    def read(self, index):
        self.cycle, self.database = self, self.database or lmdb.open("data.lmdb", map_size=2**20)
        return index

    dataset = Holder(9, read, database=None)
    assert stored(dataset)["splits"]["train"]["samples"]
    assert dataset[3] == 3


def test_few_samples_are_read_and_none_without_a_copy():
    reads = []

    class Stream(IterableDataset):
        def __iter__(self):
            reads.append("stream")
            return iter([1])

    def counted(name, **held):
        return Holder(100, lambda self, index: reads.append((name, index)), **held)

    stored(counted("train"), val=counted("val"), test=Stream())
    stored(counted("locked", lock=threading.Lock()))
    assert sorted(name for name, _ in set(reads)) == ["train"] * 8 + ["val"] * 2


def test_a_failing_sample_leaves_the_rest():
    failing = Holder(3, lambda self, index: 1 / 0, targets=[0, 1, 2])
    assert between(failing, Holder(3, targets=[0, 1, 2])) == []
    assert between(failing, Holder(3, targets=[0, 1, 1])) == differs("targets")


def test_large_data_gives_a_small_record():
    np.save("x.npy", np.ones((40_000, 300), np.uint8))
    paths, targets = [f"/data/{number}.jpg" for number in range(10**6)], [0] * 10**6
    before = stored(Holder(10**6, paths=paths, targets=targets), val=MappedDataset("x.npy"))
    np.save("y.npy", np.zeros((40_000, 300), np.uint8))
    targets[123_457] = 1
    now = stored(Holder(10**6, paths=paths[::-1], targets=targets), val=MappedDataset("y.npy"))
    assert fingerprint_differences(before, now) == [
        *differs("paths", "targets"),
        "val: the content of `_arrays` differs",
    ]
    assert len(json.dumps(before)) < 2000


def test_a_column_of_large_numbers_does_not_hide_the_others():
    first, second = torch.randn(2, 1000, 4, generator=torch.Generator().manual_seed(0))
    first[:, 0] = second[:, 0] = 50_000 + first[:, 0]
    assert fingerprint_differences(stored(TensorDataset(first)), stored(TensorDataset(second)))


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
def test_every_value_of_a_large_array_counts_and_rounding_does_not(dtype):
    from torch.utils.data import TensorDataset

    from framework.data.fingerprint import data_fingerprint, fingerprint_differences
    from framework.data.source import DataSplits

    def of(array):
        return data_fingerprint(DataSplits({"train": TensorDataset(torch.from_numpy(array))}))

    values = np.random.default_rng(0).integers(1, 250, (20_000, 500)).astype(dtype)
    before, one, most = of(values), values.copy(), values.copy()
    one[7, 7] += 1
    most[7::40] = most[7::40, ::-1]
    assert [bool(fingerprint_differences(before, of(array))) for array in (values, one, most)] == [
        False,
        True,
        True,
    ]
    rounded = values * np.float32(1 + 2e-7) if dtype == "f4" else values + 1
    assert bool(fingerprint_differences(before, of(rounded))) == (dtype == "i8")
