"""The mapped and the preloaded dataset."""

import pickle
import threading
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from framework import MappedDataset, PreloadedDataset
from framework.loader import datasets

ROWS = np.arange(6000, dtype=np.float32).reshape(1000, 2, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "save", "options"),
    [
        ("数据.npy", lambda name: np.save(name, ROWS), {}),
        ("a.npy", lambda name: np.save(name, np.asfortranarray(ROWS)), {}),
        ("a.pt", lambda name: torch.save(torch.tensor(ROWS, requires_grad=True), name), {}),
        ("a.bin", ROWS.tofile, {"dtype": torch.float32, "shape": (2, 3)}),
    ],
)
def test_rows_are_copies_and_the_dataset_pickles_as_its_path(name, save, options, monkeypatch, tmp_path):
    save(name)
    dataset = MappedDataset(name, **options)
    dataset[5].zero_()
    packed = pickle.dumps(dataset)
    assert len(packed) < 1000
    monkeypatch.chdir(tmp_path.parent)
    for each in dataset, pickle.loads(packed):
        assert np.array_equal(torch.stack(list(each)).numpy(), ROWS)
        assert np.array_equal(each[-1], ROWS[-1])


def test_several_files_give_tuples():
    torch.save({"x": torch.arange(3).bfloat16(), "pair": (torch.arange(3), torch.eye(3))}, "a.pt")
    np.arange(6, dtype=np.uint16).tofile("b.bin")
    np.arange(3.0).tofile("c.bin")
    dtypes = {"b.bin": "uint16", Path("c.bin"): float}
    held, tokens, number = MappedDataset("a.pt", "b.bin", "c.bin", dtype=dtypes, shape={"b.bin": 2})[2]
    assert held["x"] == 2
    assert held["pair"][1].tolist() == [0, 0, 1]
    assert tokens.tolist() == [4, 5]
    assert number == 2
    assert MappedDataset("c.bin", "c.bin", dtype=float, transform=sum)[2] == 4


def test_both_datasets_serve_a_spawned_worker():
    np.save("a.npy", ROWS)
    both = torch.utils.data.StackDataset(MappedDataset("a.npy"), PreloadedDataset(torch.tensor(ROWS)))
    ((mapped, loaded),) = DataLoader(both, 1000, num_workers=1, multiprocessing_context="spawn")
    assert mapped.tolist() == loaded.tolist() == ROWS.tolist()


class LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


def cut_short(name, save):
    save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "save", "options", "message"),
    [
        ("a.npy", lambda n: np.save(n, np.array([LeavesAMark()])), {}, "Python objects"),
        ("a.npy", lambda n: np.save(n, ROWS.astype(">f4")), {}, "big-endian"),
        ("a.npy", lambda n: np.save(n, np.array(["a"])), {}, "plain numbers"),
        ("a.npy", lambda n: np.save(n, 1), {}, "with rows"),
        ("a.npy", lambda n: cut_short(n, lambda n: np.save(n, ROWS)), {}, "cut short"),
        ("a.npy", lambda n: Path(n).touch(), {}, "cut short"),
        ("a.npy", lambda n: np.save(n, ROWS), {"dtype": "uint8"}, "for raw files"),
        ("a.npz", lambda n: np.savez(n, ROWS), {}, "archive"),
        ("a.pt", lambda n: torch.save(torch.ones(1), n, _use_new_zipfile_serialization=False), {}, "legacy"),
        ("a.pt", lambda n: torch.save(LeavesAMark(), n), {}, "not safe"),
        ("a.pt", lambda n: cut_short(n, lambda n: torch.save(torch.ones(99), n)), {}, "damaged"),
        ("a.pt", lambda n: torch.save({"x": torch.ones(1), "v": 1}, n), {}, r"\['v'\] is not a dense"),
        ("a.pt", lambda n: torch.save([torch.ones(1), torch.ones(2)], n), {}, r"has 1; .*a.pt\[1\] has 2"),
        ("a.bin", ROWS.tofile, {}, "give dtype="),
        ("a.bin", ROWS.tofile, {"dtype": "float32", "shape": 7}, "24000 bytes.*rows of 28"),
        ("a.bin", ROWS.tofile, {"dtype": "float32", "shape": (-1, 3)}, "shape of one row"),
        ("a.bin", ROWS.tofile, {"dtype": object}, "dtype of numbers"),
    ],
)
def test_unusable_files_are_explained(name, save, options, message):
    save(name)
    with pytest.raises(ValueError, match=message):
        MappedDataset(name, **options)
    assert not Path("mark").exists()


def test_missing_unequal_and_changed_files():
    with pytest.raises(FileNotFoundError, match=r"a\.npy does not exist"):
        MappedDataset("a.npy")
    np.save("a.npy", ROWS)
    packed = pickle.dumps(MappedDataset("a.npy"))
    np.save("a.npy", ROWS[:5])
    with pytest.raises(ValueError, match="from 1000 rows to 5"):
        pickle.loads(packed)[0]
    np.save("b.npy", ROWS)
    with pytest.raises(ValueError, match=r"a\.npy has 5; .*b\.npy has 1000"):
        MappedDataset("a.npy", "b.npy")


class Made:
    def __init__(self, count, make):
        self.count, self.make, self.reads = count, make, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index)


@pytest.mark.parametrize("count", [0, 1, 33, 500])
def test_each_sample_is_read_once(count, monkeypatch):
    monkeypatch.setattr(datasets, "MIN_BLOCK_BYTES", 100)
    source = Made(count, lambda n: (Path(f"{n}.jpg"), "é" * n))
    dataset = PreloadedDataset(source)
    assert list(dataset) == list(map(source.make, range(count)))
    assert sorted(source.reads) == list(range(count))
    assert list(PreloadedDataset(iter(range(count)))) == list(range(count))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(True),
        torch.empty(0, 3),
        torch.arange(6).bfloat16().view(2, 3).T,
        torch.arange(10)[::20],
        torch.tensor([1j]).conj(),
        torch.ones(2, requires_grad=True) * 2,
        torch.eye(2).to_sparse(),
    ],
)
def test_tensors_come_back_equal(tensor):
    torch.testing.assert_close(PreloadedDataset([tensor])[-1], tensor, rtol=0, atol=0)


def test_each_access_is_fresh_and_transformed():
    def spoil(sample):
        sample["tensor"] += 1
        sample["array"] += 1
        sample["list"].append(1)
        return [sample["tensor"].item(), sample["array"].item(), sample["list"]]

    dataset = PreloadedDataset(
        [{"tensor": torch.ones(1), "array": np.frombuffer(b"\1", "u1"), "list": []}], spoil
    )
    assert dataset[0] == dataset[np.int64(0)] == dataset[torch.tensor(0)] == [2, 2, [1]]


def test_a_view_does_not_bring_its_storage():
    class Tagged(torch.Tensor):
        pass

    rows = torch.zeros(100, 1000)
    assert rows.nbytes < PreloadedDataset(TensorDataset(rows)).nbytes < rows.nbytes * 1.05
    row = rows[0].as_subclass(Tagged)
    row.tag = "kept"
    dataset = PreloadedDataset([row])
    assert type(dataset[0]) is Tagged
    assert dataset[0].tag == "kept"
    assert dataset.nbytes < 5000


def test_local_classes_keep_their_identity():
    @dataclass
    class Local:
        number: int

    dataset = PreloadedDataset(Made(200, lambda n: namedtuple("Row", "item")(Local(n))))
    assert dataset[150].item == Local(150)
    packed = cloudpickle.dumps(dataset)
    assert len(packed) < dataset.nbytes + 10_000
    assert pickle.loads(packed)[7].item.number == 7


def test_the_peak_stays_near_the_final_size(monkeypatch):
    monkeypatch.setattr(datasets, "MIN_BLOCK_BYTES", 2**20)
    tracemalloc.start()
    try:
        dataset = PreloadedDataset(Made(1000, lambda n: np.full(20_000, n % 256, np.uint8)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < dataset.nbytes * 1.2


def test_what_cannot_fit_is_refused_early():
    source = Made(10**9, lambda n: bytes(10**5))
    with pytest.raises(MemoryError, match=r"needs at least 100\d+\.\d GB.*only .* of memory.*MappedDataset"):
        PreloadedDataset(source)
    assert len(source.reads) <= 32


@pytest.mark.parametrize("size", [lambda n: 100, lambda n: 1000 - n, lambda n: 10**6 if n == 0 else 1])
def test_max_bytes_is_exact(size):
    source = Made(1000, lambda n: bytes(size(n)))
    needed = PreloadedDataset(source).nbytes
    assert len(PreloadedDataset(source, max_bytes=needed)) == 1000
    with pytest.raises(MemoryError, match=f"max_bytes is {needed - 1:,} bytes"):
        PreloadedDataset(source, max_bytes=needed - 1)


def test_memory_that_others_take_meanwhile_is_noticed(monkeypatch):
    source = Made(1000, lambda n: bytes(1000))
    monkeypatch.setattr(datasets, "MIN_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(datasets, "available_memory", lambda: 10**9 if len(source.reads) < 200 else 0)
    with pytest.raises(MemoryError):
        PreloadedDataset(source)
    assert 200 <= len(source.reads) < 250


def test_a_failing_sample_is_named():
    with pytest.raises(TypeError, match=r"Sample 1 can't be preloaded.*lock"):
        PreloadedDataset([0, threading.Lock()])
    with pytest.raises(ZeroDivisionError) as caught:
        PreloadedDataset(Made(9, lambda n: 1 / (n - 4)))
    assert caught.value.__notes__ == ["While preloading sample 4."]
