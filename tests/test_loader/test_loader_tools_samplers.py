"""The balanced and the bucketed sampler, alone and across ranks."""

import inspect
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from framework import BalancedSampler, BucketBatchSampler
from support import python, read_json, write

quick = settings(derandomize=True, deadline=None, max_examples=100)
LABELS = [0] * 12 + [1] * 3 + [2] * 6
LENGTHS = np.random.default_rng(0).permutation(2000) + 1


def in_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    draws = list(sampler)
    assert len(draws) == len(sampler)
    return draws


@quick
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=40), st.none() | st.integers(1, 60), st.integers(0, 9)
)
def test_classes_get_equal_shares_and_are_gone_through_in_turn(labels, size, epoch):
    sampler = BalancedSampler(labels, epoch_size=size)
    order = in_epoch(sampler, epoch)
    assert len(order) == (size or len(labels))
    so_far = Counter(index for each in range(epoch + 1) for index in in_epoch(sampler, each))
    shares = []
    for label, count in Counter(labels).items():
        own = [index for index in order if labels[index] == label]
        shares.append(len(own))
        laps = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(lap)) == len(lap) for lap in laps)
        assert np.ptp([so_far[index] for index, each in enumerate(labels) if each == label]) <= 1
    assert np.ptp(shares) <= 1


@quick
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.integers(2, 5))
def test_ranks_share_the_balanced_order_of_one_process(labels, ranks):
    shares = [in_epoch(BalancedSampler(labels, rank=rank, num_replicas=ranks), 1) for rank in range(ranks)]
    merged = [index for step in zip(*shares, strict=True) for index in step]
    assert merged[: len(labels)] == in_epoch(BalancedSampler(labels), 1)
    assert len(merged) - len(labels) < ranks


@pytest.mark.parametrize(
    "labels",
    [
        np.array(LABELS),
        torch.tensor(LABELS),
        list(torch.tensor(LABELS)),
        [(None, "a", (1, 2))[n] for n in LABELS],
    ],
)
def test_the_kind_of_label_changes_nothing(labels):
    assert list(BalancedSampler(labels)) == list(BalancedSampler(LABELS))


@quick
@given(
    st.lists(st.integers(0, 50), max_size=40),
    st.integers(1, 5),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)
def test_buckets_cover_the_data_evenly(lengths, size, ranks, shuffle, drop_last):
    options = {"shuffle": shuffle, "drop_last": drop_last, "num_replicas": ranks}
    shares = [in_epoch(BucketBatchSampler(lengths, size, rank=rank, **options), 2) for rank in range(ranks)]
    batches = [batch for step in zip(*shares, strict=True) for batch in step]
    drawn = [index for batch in batches for index in batch]
    assert all(len(batch) == size if drop_last else 1 <= len(batch) <= size for batch in batches)
    if drop_last:
        assert len(set(drawn)) == len(drawn) == len(lengths) - len(lengths) % (size * ranks)
    else:
        assert set(drawn) == set(range(len(lengths)))
        assert len(drawn) == max(len(lengths), len(batches))


def test_buckets_are_tight_across_ranks_and_still_vary():
    samplers = [BucketBatchSampler(LENGTHS, 16, rank=rank, num_replicas=2) for rank in (0, 1)]
    steps = [LENGTHS[one + other] for one, other in zip(*samplers, strict=True)]
    assert max(map(np.ptp, steps)) < 100
    assert abs(np.corrcoef(range(len(steps)), [step.mean() for step in steps])[0, 1]) < 0.5
    first, second = ({frozenset(batch) for batch in in_epoch(samplers[0], epoch)} for epoch in (0, 1))
    assert not first & second


def test_drop_last_spares_no_length():
    sampler = BucketBatchSampler(range(19), 10, drop_last=True)
    assert {index for epoch in range(20) for index in in_epoch(sampler, epoch)[0]} == set(range(19))


def test_without_shuffle_the_shortest_come_first():
    sampler = BucketBatchSampler(torch.tensor([5, 1, 4, 1, 3]), 2, shuffle=False)
    assert in_epoch(sampler, 0) == in_epoch(sampler, 1) == [[1, 3], [4, 2], [0]]


@pytest.mark.parametrize(
    ("make", "recorded"),
    [
        (lambda seed: BalancedSampler([0, 0, 0, 0, 0, 0, 1, 1], seed=seed), [7, 5, 6, 2, 1, 6, 0, 7]),
        (lambda seed: BucketBatchSampler(range(8), 2, seed=seed), [[7, 6], [1, 0], [4, 5], [2, 3]]),
    ],
)
def test_the_order_follows_seed_and_epoch_alone(make, recorded):
    assert in_epoch(make(1), 2) == recorded
    assert recorded not in (in_epoch(make(2), 1), in_epoch(make(1), 3), in_epoch(make(0), 2))
    # A loader in an earlier test may have wrapped either.
    assert inspect.unwrap(type(make(0)).set_epoch) is inspect.unwrap(DistributedSampler.set_epoch)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BalancedSampler([]), "empty"),
        (lambda: BalancedSampler(torch.eye(3)), "argmax"),
        (lambda: BalancedSampler(np.array([1, np.nan])), "sample 1 is NaN"),
        (lambda: BalancedSampler([(torch.ones(2), 0)]), "labels alone"),
        (lambda: BalancedSampler([0], epoch_size=0), "epoch_size must be"),
        (lambda: BalancedSampler([0], rank=2, num_replicas=2), "rank must be below"),
        (lambda: list(BalancedSampler([0], num_replicas=2)), "needs a rank"),
        (lambda: BucketBatchSampler([[1, 2]], 1), "one number"),
        (lambda: BucketBatchSampler([1], 0), "batch_size must be"),
    ],
)
def test_samplers_name_what_is_wrong(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_two_real_ranks_find_their_own_shares():
    script = """
        import json, pathlib, sys
        from datetime import timedelta
        import torch, torch.distributed as dist
        from torch.utils.data import DataLoader
        from framework import BalancedSampler
        from framework import BucketBatchSampler

        rank = int(sys.argv[1])
        # Made before the process group, as scripts often do.
        balanced, buckets = BalancedSampler([0, 1] * 10), BucketBatchSampler(range(17), 4)
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
        seen = []
        loaders = DataLoader(range(20), 3, sampler=balanced), DataLoader(range(17), batch_sampler=buckets)
        for loader in loaders:
            seen.append([])
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                seen[-1] += batch.tolist()
        seen.append(list(BalancedSampler([0, 1] * 10, num_replicas=1)))
        pathlib.Path(f"{rank}.json").write_text(json.dumps(seen))
        dist.barrier()
        dist.destroy_process_group()
    """
    path = write("ranks.py", script)
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda rank: python(path, rank), (0, 1)):
            assert done.returncode == 0, done.stderr
    first, second = read_json("0.json"), read_json("1.json")
    assert sorted(first[0] + second[0]) == list(range(20))
    assert sorted(first[1] + second[1]) == list(range(17))
    assert first[2] == second[2] == list(BalancedSampler([0, 1] * 10))
