"""What make_loader serves: the split, the order, augmentation, and the cut of a global batch."""

import multiprocessing
import pkgutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, default_collate, random_split
from torchvision.transforms.v2 import functional as reference

from framework import make_loader
from framework.config.schema import SOURCES, AugmentConfig
from framework.data.batching import BatchSplit, GlobalBatchSampler, micro_batch_dataset
from framework.data.transforms import augment
from framework.host.errors import InputError
from framework.host.system import os_name
from framework.loader.rng import random_bits
from framework.runs.loaders import source_of
from support import (
    config_of,
    fake_cifar,
    own,
    write,
)

quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)
HERE = f"training.platform_settings.{os_name()}"


def inputs_of(*overrides, split="train", epochs=2):
    loader = make_loader(config_of(f"{HERE}.num_workers=0", *overrides), split)
    return [torch.cat([inputs for inputs, _ in loader]) for _ in range(epochs)]


@quick
@given(st.integers(0, 4), st.sampled_from(["reflect", "zeros"]), st.booleans(), st.integers(0, 2**64 - 1))
def test_augmentation_equals_torchvisions_on_each_image(shift, padding, flip, stream):
    images = torch.randint(256, (5, 3, 6, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    bits = random_bits(stream, 0, 5)
    results = augment(images, bits, AugmentConfig(shift=shift, padding=padding, flip=flip))
    for image, result, value in zip(images, results, bits.tolist(), strict=True):
        flipped = reference.horizontal_flip(image) if flip and value & 1 else image
        padded = reference.pad(flipped, [shift], padding_mode=padding.replace("zeros", "constant"))
        top, left = ((value >> n & 0xFFFFFF) % (2 * shift + 1) for n in (1, 25))
        assert torch.equal(result, reference.crop(padded, top, left, 6, 9))


def test_every_shift_and_flip_comes_up_evenly():
    images = torch.arange(25, dtype=torch.uint8).view(1, 1, 5, 5).repeat(9000, 1, 1, 1)
    results = augment(images, random_bits(0, 0, 9000), AugmentConfig(shift=1, flip=True))
    counts = results.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 18
    assert counts.min() > 420
    assert counts.max() < 580


@quick
@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_any_cut_gives_the_same_global_batches(samples, batch_size, ranks, accumulation, training):
    def shards(*place):
        return list(
            GlobalBatchSampler(
                range(samples), BatchSplit(batch_size, training, *place), seed=0, make_sampler=None
            )
        )

    whole = shards(0, 1, 1)
    by_rank = [shards(rank, ranks, accumulation) for rank in range(ranks)]
    real = sorted(
        (s for own in by_rank for s in own if s.info.samples), key=lambda shard: shard.info.position
    )
    order = np.concatenate([shard.indices for shard in whole]).tolist()
    assert np.concatenate([shard.indices for shard in real]).tolist() == order
    assert len(set(order)) == len(order) >= samples - training
    for shard in real:
        assert shard.indices[0] == order[shard.info.position]
        assert shard.info.total == len(whole[shard.info.position // batch_size].indices)
        assert shard.info.samples == len(shard.indices) <= -(-batch_size // (ranks * accumulation))
    if training:
        assert {sum(shard.info.last for shard in own) for own in by_rank} == {len(whole)}


def test_a_short_batch_leaves_a_rank_idle_rather_than_with_one_sample():
    assert BatchSplit(64, training=True, ranks=4).sizes(5) == [3, 2]


def test_a_lone_last_sample_is_dropped_with_a_notice(caplog):
    (seen,) = inputs_of(f"data.source={own('noisy')}", "training.batch_size=6", epochs=1)
    assert len(seen) == 42
    assert "batch of one" in caplog.text


def test_validation_comes_from_train_by_seed_and_the_test_set_stays():
    def rows(seed):
        return {name: set(split.rows.tolist()) for name, split in source_of(config_of(seed)).splits.items()}

    first, again, other = rows("seed=0"), rows("seed=0"), rows("seed=1")
    assert [len(part) for part in first.values()] == [1293, 144, 360]
    assert set.union(*first.values()) == set(range(1797))
    assert first == again
    assert first["val"] != other["val"]
    assert first["test"] == other["test"]


def test_only_training_images_are_augmented_and_all_are_normalised():
    pixels, _ = fake_cifar("data")
    mean, std = pixels.mean((0, 2, 3), keepdims=True), pixels.std((0, 2, 3), keepdims=True)
    plain = torch.from_numpy((pixels - mean) / std).float()

    def unchanged(split):
        (images,) = inputs_of("data.source=cifar10", split=split, epochs=1)
        assert images.dtype == torch.float32
        assert images.is_contiguous()
        return sum(bool(((plain - image).abs().amax((1, 2, 3)) < 1e-5).any()) for image in images)

    assert unchanged("val") == 10
    assert unchanged("train") < 5


def test_an_augment_key_changes_that_one_thing():
    def batches(augment):
        return inputs_of("data.source=cifar10", f"data.augment={augment}")

    fake_cifar("data")
    zeros = batches("{padding: zeros}")
    assert torch.equal(zeros[0], batches("{padding: zeros, shift: 4, flip: true}")[0])
    assert not torch.equal(zeros[0], batches("{}")[0])
    first, second = batches("{shift: 0, flip: false}")
    assert torch.equal(first.unique(dim=0), second.unique(dim=0))


@pytest.mark.full_after_first
@pytest.mark.parametrize("source", ["cifar10", own("noisy"), own("stream")], ids=["cifar", "own", "stream"])
def test_platform_settings_change_no_sample(source):
    fake_cifar("data")
    base = f"data.source={source}", "training.batch_size=8"
    expected = inputs_of(*base)
    assert not torch.equal(*expected)
    methods = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
    changes = [[f"{HERE}.num_workers=2", f"{HERE}.start_method={method}"] for method in methods]
    for change in ["training.accumulation_steps=3"], *changes:
        assert all(map(torch.equal, inputs_of(*base, *change), expected))


def test_evaluation_is_the_same_in_every_epoch():
    assert torch.equal(*inputs_of(f"data.source={own('noisy')}", split="val"))


@pytest.mark.parametrize(("name", "size"), [("only_class_zero", 30), ("first_ten_shuffled", 10)])
def test_a_users_sampler_decides_the_order_anew_each_epoch(name, size):
    chosen = f"data.source={own('noisy')}", f"data.sampler={own(name)}"
    first, second = ((epoch[:, 0] * 64).long().tolist() for epoch in inputs_of(*chosen))
    assert len(first) == size
    assert len(second) == size
    assert first != second
    assert all(index % 3 == 0 if size == 30 else index < 10 for index in first)
    assert (inputs_of(*chosen)[1][:, 0] * 64).long().tolist() == second


def test_tensors_fetched_at_once_equal_those_fetched_singly():
    dataset = random_split(TensorDataset(torch.rand(20, 2), torch.arange(20)), [12, 8])[0]
    cut = BatchSplit(5, training=True)
    for shard in GlobalBatchSampler(dataset, cut, 0, None):
        fast, slow = (
            micro_batch_dataset(dataset, "train", 0, how, cut)[shard].batch for how in (None, default_collate)
        )
        assert type(fast) is type(slow)
        assert all(map(torch.equal, fast, slow))


def test_a_missing_split_is_named():
    with pytest.raises(InputError, match="It has: train"):
        make_loader(config_of(f"data.source={own('points')}"), "test")


def test_the_balanced_sampler_evens_out_the_classes_whatever_the_cut():
    write(
        "skewed.py",
        """
        import torch
        from torch.utils.data import TensorDataset

        def source(listed=True):
            rows = TensorDataset(torch.arange(100.0)[:, None], (torch.arange(100) < 20).long())
            return {"train": rows if listed else list(rows)}
        """,
    )
    chosen = "data.source=skewed.py:source", "data.sampler=balanced", "data.val_fraction=0.2"
    first, second = inputs_of(*chosen)
    assert len(first) == 80
    assert int((first < 20).sum()) == 40
    assert not torch.equal(first, second)
    assert torch.equal(inputs_of(*chosen, "training.accumulation_steps=3")[0], first)
    with pytest.raises(InputError, match="is balanced, but list lists no classes"):
        inputs_of(*chosen, "data.args={listed: false}")


def test_a_datasets_own_generator_is_seeded_for_each_sample_and_an_error_names_the_sample():
    write(
        "drawing.py",
        """
        import numpy as np

        class Drawn:
            def __init__(self, bad):
                self.generator, self.bad = np.random.default_rng(), bad
            def __len__(self):
                return 12
            def __getitem__(self, index):
                return self.generator.random(2), 1 // (index != self.bad)

        def source(bad=None):
            return {"train": Drawn(bad)}
        """,
    )
    chosen = "data.source=drawing.py:source", "training.batch_size=6"
    expected = torch.cat(inputs_of(*chosen))
    changed = inputs_of(*chosen, "training.accumulation_steps=3", f"{HERE}.num_workers=2")
    assert torch.equal(torch.cat(changed), expected)
    assert len(expected.unique()) == 48
    with pytest.raises(ZeroDivisionError) as caught:
        inputs_of(*chosen, "data.args={bad: 7}", f"{HERE}.num_workers=1")
    assert caught.value.__notes__ == ["Raised while loading sample 7."]


def test_every_source_that_a_config_may_name_can_be_imported():
    for source in SOURCES.values():
        assert callable(pkgutil.resolve_name(f"framework.data.sources.{source.function}"))
