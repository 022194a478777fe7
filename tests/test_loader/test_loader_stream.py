"""One stream: the batches depend on the seed and the epoch alone, and go on from any saved place."""

import io
import json
import os
import random
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, get_worker_info

from framework.loader.rng import bits_at, derive_seed, permutation, random_bits
from loading import (
    START_METHODS,
    Calls,
    Noisy,
    Stream,
    epochs,
    flat,
    for_examples,
    load,
    noisy_collate,
    record,
    recorded,
    with_pid,
)
from support import ROOT, wait_for

SHARED = np.random.default_rng(0)


def test_splitmix64_gives_its_published_sequence():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert random_bits(1234567, 0, 3).tolist() == published
    assert random_bits(1234567, 2, 1).tolist() == published[2:]


def test_the_order_is_the_recorded_one():
    assert permutation(derive_seed(0, 0, "order"), 10).tolist() == [0, 4, 8, 5, 1, 7, 3, 6, 9, 2]


def hidden_generators():
    """A module's, a closure's and a default's; and the global ones, as `from random import` gives them."""
    enclosed, of_random, of_numpy = random.Random(0), random.random, np.random.rand

    def sample(dataset, index, default=np.random.default_rng(1).random):  # noqa: B008
        return *dataset.inner[index], SHARED.random(), enclosed.random(), default(), of_random(), of_numpy()

    return Calls(sample, inner=Noisy())


@pytest.mark.full_after_first
@pytest.mark.parametrize("method", START_METHODS)
def test_no_draw_repeats_and_workers_give_the_batches_of_none(method):
    def batches(workers):
        options = {"shuffle": True, "collate_fn": lambda samples: (os.getpid(), noisy_collate(samples))}
        return zip(*flat(epochs(load(hidden_generators(), 5, workers, method, **options), 3)), strict=True)

    (_, alone), (_, auto), (pids_seen, shared) = batches(0), batches("auto"), batches(2)
    assert shared == auto == alone
    assert len(set(pids_seen) - {os.getpid()}) == 2
    draws = [draw for samples, _ in alone for sample in samples for draw in sample[1:]]
    assert len(set(draws)) == len(draws) == 3 * 12 * 12


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_were_made_equal_stay_equal(workers):
    pair = {"image": np.random.RandomState(1), "mask": np.random.RandomState(1)}
    draws = flat(
        flat(epochs(load(Calls(lambda own, _: (own.image.rand(), own.mask.rand()), **pair), 4, workers)))
    )
    assert len(set(draws)) == len({draw for both in draws for draw in both}) == 24


class Transformed(IterableDataset):
    def __init__(self):
        self.transform, self.own = lambda: SHARED.random(), random.Random(0)

    def __iter__(self):
        return (self.transform() for _ in range(6))


def test_a_streams_transform_and_a_stream_inside_a_map_style_dataset_repeat_no_draw():
    of_shards = load(Transformed(), workers=0, shards=2)
    of_map = load(Calls(lambda dataset, _: dataset.stream.own.random(), stream=Transformed()), workers=0)
    assert [len(set(flat(flat(epochs(loader))))) for loader in (of_shards, of_map)] == [24, 24]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_global_that_is_named_like_an_attribute_plays_no_part(workers, monkeypatch):
    dataset = Calls(lambda dataset, _: (dataset.parts[0][0][0].twin.random(), dataset.epoch))
    dataset.parts = [[[SimpleNamespace(twin=random.Random())]]]
    monkeypatch.setitem(globals(), "twin", dataset.parts[0][0][0].twin)
    alone, shared, pids_seen = (
        load(dataset, workers=0),
        load(dataset, workers=workers, collate_fn=with_pid),
        set(),
    )
    for dataset.epoch in range(3):
        monkeypatch.setitem(globals(), "epoch", dataset.epoch)
        own, batches = zip(*shared, strict=True)
        pids_seen.update(own)
        assert list(batches) == list(alone)
    assert len(pids_seen) == workers


def test_generators_are_found_in_a_long_list_of_datasets():
    def batches(workers):
        return list(load(torch.utils.data.ConcatDataset([Noisy(1) for _ in range(300)]), 150, workers))

    assert batches(0) == batches(2)


@pytest.mark.parametrize("workers", [0, "auto", 1])
def test_data_code_has_one_thread_and_no_autocast_and_the_caller_keeps_its_state(workers):
    def state():
        of_numpy = np.random.get_state()
        own = dataset.inner.own[0].bit_generator.state, dataset.inner.own[2].getstate()
        return torch.get_rng_state().tolist(), of_numpy[1].tolist(), of_numpy[2:], random.getstate(), own

    def sample(dataset, index):
        dataset.inner[index]
        return torch.get_num_threads(), (torch.eye(2) @ torch.eye(2)).dtype

    # This leaves a second normal number waiting.
    np.random.seed(0)
    np.random.normal()
    dataset, threads = Calls(sample, inner=Noisy()), torch.get_num_threads()
    before = state()
    with torch.autocast("cpu"):
        assert set(flat(load(dataset, workers=workers, shuffle=True))) == {(1, torch.float32)}
    assert state() == before
    assert torch.get_num_threads() == threads


def test_the_seed_and_epoch_alone_decide_the_order():
    def loader(seed=None, **options):
        return load(range(20), 20, 0, shuffle=True, seed=seed, **options)

    first, second = epochs(loader(1))
    skipping = loader(1)
    skipping.set_epoch(1)
    assert list(skipping) == second != first != list(loader(2))
    orders = []
    for seed in 5, 5, 6:
        torch.manual_seed(seed)
        orders.append(list(loader()))
    assert orders[0] == orders[1] != orders[2]
    assert list(loader(generator=torch.Generator().manual_seed(5))) == orders[0]


def test_a_distributed_sampler_gets_a_new_order_unless_the_script_sets_its_epoch():
    sampler = DistributedSampler(range(20), num_replicas=2, rank=0)
    loader = load(range(20), 10, 0, sampler=sampler)
    first, second = epochs(loader)
    assert first != second
    for epoch, expected in (1, second), (0, first), (0, first):
        sampler.set_epoch(epoch)
        assert list(loader) == expected


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("workers", [0, "auto", 3])
def test_a_stream_is_read_once(splits, workers, caplog):
    for batches in epochs(load(Stream(10, splits), workers=workers)):
        assert [[sample[0] for sample in batch] for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert caplog.text.count("pass shards=3") == (workers == 3)


class Bounded(IterableDataset):
    """Split by worker_init_fn, as in torch's manual, after shuffles that every shard must agree on."""

    def __init__(self):
        self.own, self.generator, self._epoch = slice(None), random.Random(0), 0
        self.transform = Noisy()

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        for file in range(5), range(5, 11):
            for number in self.generator.sample(file, len(file))[self.own]:
                yield number, self._epoch, self.transform[0][-1]


def take_own_part(number):
    get_worker_info().dataset.own = slice(number, None, get_worker_info().num_workers)


def test_shards_give_the_same_from_any_number_of_workers():
    alone, *others = (
        epochs(load(Bounded(), 2, n, shards=3, worker_init_fn=take_own_part)) for n in (0, 2, 3)
    )
    assert others == [alone, alone]
    for epoch, batches in enumerate(alone):
        assert sorted(sample[:2] for sample in flat(batches)) == [(number, epoch) for number in range(11)]
    assert len({sample[2] for batches in alone for sample in flat(batches)}) == 22


def test_a_script_may_set_a_streams_epoch_itself():
    loader = load(Bounded(), 11)
    loader.dataset.set_epoch(5)
    assert [batches[0][0][1] for batches in epochs(loader)] == [5, 6]


class Delegates:
    """Its epoch is in no attribute that the loader knows."""

    def __init__(self):
        self.told = []

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __iter__(self):
        return iter(self.told[-1:] * 2)


def test_the_scripts_set_epoch_counts_wherever_the_sampler_keeps_it():
    loader, seen = load(range(9), 1, 0, sampler=Delegates()), []
    for epoch in 7, 7, None, 2:
        if epoch is not None:
            loader.sampler.set_epoch(epoch)
        seen.append(flat(loader)[0])
    assert seen == loader.sampler.told == [7, 7, 8, 2]


class Fold(IterableDataset):
    def __init__(self, training):
        self.training, self.generator = training, random.Random()

    def __iter__(self):
        self.generator.seed(0)
        return (n for n in range(50) if (self.generator.random() < 0.8) == self.training)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_that_a_stream_draws_for_itself_is_kept(workers):
    for training in True, False:
        assert flat(load(Fold(training), workers=workers)) == list(Fold(training))


def test_a_look_in_mid_epoch_does_not_spoil_the_state():
    first, second = (load(range(12), 2, 0, shuffle=True) for _ in "12")
    batches = iter(first)
    next(batches), next(iter(first)), next(batches)
    second.load_state_dict(first.state_dict())
    assert epochs(second) == [list(batches), list(first)]


def test_a_sampler_that_cannot_repeat_its_order_is_refused_on_a_resume():
    class InPlace(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    first, second = (load(range(30), 5, 0, sampler=InPlace(range(30))) for _ in "12")
    for resumed_in_epoch in 0, 1:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        second.sampler.sort()
        with pytest.raises(ValueError, match="another order") if resumed_in_epoch else nullcontext():
            assert list(second) == list(batches)


class Lazy:
    """It draws as it goes, from a global generator and from its own."""

    def __init__(self, size):
        self.size, self.own = size, np.random.default_rng(3)

    def __iter__(self):
        for _ in range(self.size):
            yield (random.randrange(self.size) + int(self.own.integers(self.size))) % self.size


def arguments(kind, size):
    return {
        "shuffle": lambda: {"dataset": Noisy(size), "shuffle": True},
        "generator": lambda: {
            "dataset": Noisy(size),
            "sampler": RandomSampler(range(size), generator=torch.Generator()),
        },
        "lazy": lambda: {"dataset": Noisy(size), "sampler": Lazy(size)},
        "distributed": lambda: {"dataset": Noisy(size), "sampler": DistributedSampler(range(size), 2, 1)},
        "stream": lambda: {"dataset": Stream(size)},
        "shards": lambda: {"dataset": Stream(size), "shards": 3},
    }[kind]()


@pytest.mark.full
@for_examples(
    80,
    4,
    kind=st.sampled_from(["shuffle", "generator", "lazy", "distributed", "stream", "shards"]),
    size=st.integers(1, 17),
    batch_size=st.integers(1, 5),
    seed=st.integers(0, 2**63),
    legs=st.lists(
        st.tuples(st.sampled_from([0, "auto", 1, 2, 3]), st.integers(0, 7)), min_size=1, max_size=4
    ),
    prefetch=st.integers(0, 3),
)
def test_any_stops_and_worker_counts_give_the_unbroken_batches(kind, size, batch_size, seed, legs, prefetch):
    def loader(workers, seed):
        options = {"collate_fn": noisy_collate, "prefetch_factor": prefetch, **arguments(kind, size)}
        return load(batch_size=batch_size, workers=workers, seed=seed, **options)

    def for_ever(source):
        while True:
            yield from source
            yield "the end of an epoch"

    seen, state = [], None
    for workers, steps in legs:
        leg = loader(workers, None if state else seed)
        if state:
            leg.load_state_dict(json.loads(state))
        seen += islice(for_ever(leg), steps)
        state = json.dumps(leg.state_dict())
    assert seen == list(islice(for_ever(loader(0, seed)), len(seen)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_loads_no_skipped_sample_and_survives_set_epoch(workers):
    dataset = Calls(lambda _, index: record(index) or index)
    first = load(range(12), 2, 0, shuffle=True, seed=None)
    list(first)
    head = flat(islice(first, 4))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = load(dataset, 2, workers, shuffle=True, seed=None)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.set_epoch(1)
    rest = flat(second)
    assert sorted(head + rest) == list(range(12))
    assert sorted(recorded()) == sorted(rest)


def test_out_of_order_a_resume_gives_each_sample_once():
    def sample(_, index):
        wait_for(lambda: index != 1 or recorded())
        return index

    first, second = (load(Calls(sample), 1, n, in_order=not n) for n in (3, 0))
    head = flat(islice(first, 4))
    second.load_state_dict(first.state_dict())
    record(1)
    assert 1 not in head
    assert sorted(head + flat(second)) == list(range(12))


def test_a_state_of_format_1_resumes(caplog):
    saved = json.loads((ROOT / "tests/stored/loader-state-1.json").read_bytes())
    loader = load(workers=0, seed=None, **arguments("lazy", 12))
    loader.load_state_dict(saved["state"])
    assert [[sample[0], *sample[3:5]] for sample in flat(loader)] == saved["rest"]
    assert "another order" not in caplog.text


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        ({}, {"batch_size": 3}, r"batch_size was 4, and is 3\. .* seed=0 and set_epoch\(0\)"),
        ({}, {"dataset": range(9)}, r"len\(dataset\) was 12, and is 9"),
        ({"format": 2}, {}, "Upgrade Crosstrain"),
        ({"format": None}, {}, "no loader's state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, options, said):
    loader = load(range(12), workers=0)
    next(iter(loader))
    with pytest.raises(ValueError, match=said):
        load(**{"dataset": range(12), **options}).load_state_dict(loader.state_dict() | change)


def test_each_position_may_have_a_seed_of_its_own():
    seeds, positions = [2**64 - 1, 7], np.array([3, 5])
    expected = [random_bits(seed, position, 1)[0] for seed, position in zip(seeds, positions, strict=True)]
    assert bits_at(np.array(seeds, np.uint64), positions).tolist() == expected
