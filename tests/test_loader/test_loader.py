"""The loader in place of torch's: the same arguments, with the same meaning."""

import copy
import inspect
import os
import pickle
import threading
import time
from collections import namedtuple
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

from framework import PlatformAgnosticDataLoader as Loader
from framework.loader import shared_memory
from loading import CHOSEN, Calls, Noisy, Stream, epochs, flat, for_examples, load, pids, plain
from support import wait_for

Pair = namedtuple("Pair", "left right")
SAMPLES = {
    "tuple": lambda n: (torch.full((2,), n), n, n / 2, str(n)),
    "dict": lambda n: {"pixels": np.full((2, 3), n, np.uint8).T, "inner": Pair(n, [n, -n])},
    "mixed dtypes": lambda n: (torch.tensor(n if n % 2 else n / 2),),
    "large": lambda n: (torch.full((20_000,), n, dtype=torch.bfloat16), np.full(9000, n)),
    "number": lambda n: n,
}


class Several(Calls):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Listed(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self)))

    def __len__(self):
        return len(self.samples)


def ordering(name, size, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "plain": dict,
        "list": lambda: {"sampler": list(range(size))[::-2]},
        "random": lambda: {"sampler": data.RandomSampler(range(size), generator=generator)},
        "replacement": lambda: {"sampler": data.RandomSampler(range(size), True, 40, generator)},
        "subset": lambda: {"sampler": data.SubsetRandomSampler(range(0, size, 2), generator)},
        "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * size, 9, generator=generator)},
        "distributed": lambda: {"sampler": data.DistributedSampler(range(size), 3, 1, seed=seed)},
        "batches": lambda: {"batch_sampler": [[0], [size - 1, 0, 0]]},
    }[name]()


@for_examples(
    150,
    6,
    kind=st.sampled_from([Calls, Several, Listed]),
    sample=st.sampled_from(sorted(SAMPLES)),
    size=st.integers(1, 14),
    batch_size=st.none() | st.integers(1, 6),
    drop_last=st.booleans(),
    order=st.sampled_from("plain list random replacement subset weighted distributed batches".split()),  # noqa: SIM905
    workers=st.sampled_from([0, "auto", 1, 3]),
    prefetch=st.sampled_from([None, 0, 3]),
    first_pass=st.none() | st.integers(1, 3),
    own_collate=st.booleans(),
)
def test_it_gives_what_torchs_gives(
    kind, sample, size, batch_size, drop_last, order, workers, prefetch, first_pass, own_collate
):
    samples = (Calls if kind is Listed else kind)(lambda _, index: SAMPLES[sample](index), size)

    def passes(make, **more):
        options = {} if kind is Listed else ordering(order, size, seed=size)
        if "batch_sampler" not in options:
            options.update(batch_size=batch_size, drop_last=drop_last and batch_size is not None)
        if own_collate:
            options["collate_fn"] = lambda rows: {"rows": rows}
        loader = make(Listed(samples) if kind is Listed else samples, **options, **more)
        seen = [len(loader), loader.batch_size, loader.drop_last, type(loader.sampler)]
        for epoch, most in enumerate([first_pass, None]):
            if make is DataLoader and hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            seen.append(plain(list(islice(loader, most))))
        return seen

    options = {"num_workers": workers, "prefetch_factor": prefetch, "multiprocessing_context": CHOSEN.method}
    ours = passes(Loader, **options)
    assert ours == passes(DataLoader)


def test_it_has_every_argument_and_attribute_of_torchs():
    ours, theirs = (inspect.signature(kind).parameters for kind in (Loader, DataLoader))
    assert [(p.name, p.kind) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind) for p in theirs.values()
    ]
    assert [name for name in theirs if ours[name].default != theirs[name].default] == ["num_workers"]
    options = {"sampler": [0], "num_workers": 1, "timeout": 5, "persistent_workers": True, "in_order": False}
    options |= {"generator": torch.Generator(), "multiprocessing_context": "spawn", "worker_init_fn": print}
    mine, stock = Loader(range(3), **options), DataLoader(range(3), **options)
    names = [name for name in [*vars(stock), "multiprocessing_context"] if not name.startswith("_")]
    assert [name for name in names if getattr(mine, name) != getattr(stock, name)] == ["batch_sampler"]
    assert isinstance(mine, DataLoader)
    assert type(Loader(range(3)).num_workers) is int


def test_settings_for_workers_are_accepted_with_none():
    options = {"prefetch_factor": 4, "persistent_workers": True, "timeout": 1}
    assert list(load(range(3), workers=0, **options)) == [[0, 1, 2]]


def test_the_count_can_be_changed_between_passes():
    loader = load(pids(), workers=0)
    assert set(flat(loader)) == {os.getpid()}
    loader.num_workers = 2
    assert len(set(flat(loader)) - {os.getpid()}) == 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"num_workers": -1}, "non-negative"),
        ({"num_workers": "many"}, "'auto' or"),
        ({"prefetch_factor": -1}, "prefetch_factor must be"),
        ({"multiprocessing_context": "thread"}, "This system has .*spawn"),
        ({"seed": 0.5}, "seed must be"),
        ({"on_error": "ignore"}, "'raise', 'skip' or 'retry'"),
        ({"prefetch_bytes": "1GB"}, "prefetch_bytes must be"),
        ({"shards": 2}, "for an IterableDataset"),
        ({"dataset": Stream(), "on_error": "skip"}, "inside __iter__"),
        ({"sampler": data.DistributedSampler(range(4), 2, 0), "split_by_rank": True}, "split again"),
        ({"sampler": [0], "shuffle": True}, "mutually exclusive"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, said):
    with pytest.raises(ValueError, match=said):
        Loader(**{"dataset": range(4), **options})


def test_a_worker_knows_its_place_and_the_users_dataset():
    def sample(dataset, _):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset is dataset, dataset.number, info.seed - info.id

    def init(number):
        assert torch.initial_seed() == get_worker_info().seed
        get_worker_info().dataset.number = number

    first, second = map(flat, epochs(load(Calls(sample, 4), 1, worker_init_fn=init)))
    assert [seen[:4] for seen in first] == [(0, 2, True, 0), (1, 2, True, 1)] * 2
    assert len({seen[4] for seen in first}) == len({seen[4] for seen in first + second}) - 1 == 1


@pytest.mark.filterwarnings("ignore:The data loads in this process")
@pytest.mark.parametrize(("workers", "held"), [(0, None), ("auto", None), (2, threading.Lock())])
def test_no_sample_loads_where_worker_init_fn_has_not_run(workers, held):
    dataset = Calls(lambda dataset, _: dataset.prepared_in == os.getpid(), held=held, prepared_in=None)

    def init(_):
        get_worker_info().dataset.prepared_in = os.getpid()

    assert flat(load(dataset, workers=workers, worker_init_fn=init)) == [True] * 12


def test_out_of_order_a_slow_batch_is_overtaken():
    def sample(_, index):
        wait_for(lambda: index or Path("overtaken").exists())
        return index

    batches = iter(load(Calls(sample), 2, in_order=False))
    first = next(batches)
    Path("overtaken").touch()
    assert first == [2, 3]
    assert sorted(first + flat(batches)) == list(range(12))


@pytest.mark.full_after_first
@pytest.mark.parametrize("workers", [1, "auto"])
def test_timeout(workers):
    batches = iter(load(Calls(lambda _, index: time.sleep(600 * (index > 3))), workers=workers, timeout=2))
    next(batches)
    with pytest.raises(RuntimeError, match=r"timed out after 2 seconds, on batch 1 \(samples 4, 5, 6, 7\)"):
        next(batches)


class Pinnable:
    def __init__(self, rows):
        self.rows = rows

    def pin_memory(self):
        return self.rows, threading.current_thread() is threading.main_thread()


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_and_those_of_workers_in_a_side_thread(workers, monkeypatch):
    monkeypatch.setattr(shared_memory, "_use_device", lambda _: None)
    monkeypatch.setattr("framework.loader.dataloader.make_pinner", lambda: shared_memory.Pinner(0))
    batches = list(load(range(8), workers=workers, collate_fn=Pinnable, pin_memory=True))
    assert batches == [([0, 1, 2, 3], not workers), ([4, 5, 6, 7], not workers)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_pinning_with_no_gpu_warns_as_in_torch():
    with pytest.warns(UserWarning, match="no effect"):
        assert list(load(range(2), workers=0, pin_memory=True)) == [[0, 1]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_may_be_endless(workers):
    assert list(islice(load(range(3), 2, workers, sampler=(n % 3 for n in count())), 2)) == [[0, 1], [2, 0]]


@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["map", "stream"])
def test_two_passes_at_once_are_two_epochs(dataset):
    loader = load(dataset)
    together = list(zip(loader, loader, strict=True))
    assert together == list(zip(*epochs(load(dataset, workers=0)), strict=True))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_used_loader_can_be_copied(duplicate):
    loader = load(Noisy(), shuffle=True)
    list(loader)
    assert list(duplicate(loader)) == list(loader)


def test_kept_batches_stay_as_they_came_and_can_be_written():
    kept = list(load(Calls(lambda _, n: torch.full((30_000,), n), 60), 1, collate_fn=None))
    assert [batch.add_(1).unique().tolist() for batch in kept] == [[n + 1] for n in range(60)]
