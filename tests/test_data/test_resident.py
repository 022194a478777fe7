"""Every way that a quick split's batches reach the loop gives the same ones: kept on the device or not."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from data_support import ARRAYS, AUGMENTED, CPU, HERE, KEPT, OFF, assert_same, fed, loaders_of, save_images
from framework import make_loader
from framework.data.batching import BatchSplit, GlobalBatchSampler, micro_batch_dataset
from framework.data.resident import ResidentRows, ResidentSamples, TensorRows
from framework.engine.distributed import Ranks
from framework.engine.prefetch import BatchPrefetcher, sample_namer, with_host_tensors
from framework.host.errors import InputError
from framework.runs.loaders import source_of
from support import HALT, assert_same_run, coloured_folders, config_of, halted, run

RAW = "data.normalize={mean: [0], std: [1]}"


@pytest.mark.parametrize("kept", [KEPT, OFF])
@pytest.mark.parametrize(
    "data",
    [
        (*ARRAYS, AUGMENTED),
        (*ARRAYS, AUGMENTED, "data.augment.padding=zeros", "training.accumulation_steps=3"),
        (*ARRAYS, "data.limit=9", "data.overfit=true"),
        (*ARRAYS, "data.sampler=balanced", "data.augment.flip=true"),
        ("data.source=table", "data.root=table.csv", "training.batch_size=7"),
    ],
)
def test_the_loop_gets_the_batches_of_make_loader(data, kept):
    save_images()
    Path("table.csv").write_text("a,b,label\n" + "".join(f"{1e9 + n},{n / 7},c{n % 2}\n" for n in range(90)))
    for split, loader in loaders_of(*data, kept).items():
        assert isinstance(loader.dataset.reader, ResidentSamples) == (kept == KEPT)
        plain = make_loader(config_of(*data, OFF), split)
        plain.set_epoch(1)
        batches = fed(loader, epoch=2) if split == "train" else [part.batch for part in loader]
        assert_same(batches, list(plain))


def test_tensors_that_their_owner_put_on_a_gpu_are_not_pinned_or_sent_to_workers():
    on_gpu = torch.zeros(4).as_subclass(type("OnGpu", (torch.Tensor,), {"is_cuda": True}))
    splits = {"train": Subset(TensorDataset(on_gpu), [0, 1]), "val": TensorDataset(torch.zeros(4))}
    loaders = loaders_of(OFF, f"{HERE}.num_workers=2", splits=splits, cuda=True)
    assert [(one.pin_memory, one.num_workers) for one in loaders.values()] == [(False, 0), (True, 2)]


def test_splits_of_one_array_add_up_to_one_copy_and_use_no_workers():
    save_images()
    loaders = loaders_of(*ARRAYS, KEPT, f"{HERE}.num_workers=2").values()
    assert sum(len(loader.dataset.reader._inputs) for loader in loaders) == 90
    assert [loader.num_workers for loader in loaders] == [0, 0, 0]


def test_make_loader_keeps_padded_images_if_they_take_little_of_the_free_memory(monkeypatch, caplog):
    save_images()

    def is_kept(*changes):
        return isinstance(make_loader(config_of(*ARRAYS, *changes)).dataset.reader, ResidentSamples)

    assert is_kept(AUGMENTED)
    assert not is_kept()
    assert not is_kept(AUGMENTED, f"{HERE}.num_workers=2")
    # 72 images, twice, of 3 x 10 x 13 bytes.
    monkeypatch.setattr("framework.runs.loaders.available_memory", lambda: 60_000)
    assert not is_kept(AUGMENTED)
    assert is_kept(AUGMENTED, KEPT)
    assert caplog.text == ""
    assert not is_kept(AUGMENTED, KEPT, "data.augment.shift=3")
    assert "is free" in caplog.text


def test_a_run_is_the_same_with_its_data_on_the_device_and_after_a_resume():
    settings = "data.augment={shift: 1, flip: alternate, cutout: 2}", "data.limit=300"
    whole = run(*settings)
    halted("step 4 SIGTERM", *settings, KEPT)
    assert_same_run(run(*settings, KEPT, HALT, "run.dir=out"), whole)


@pytest.mark.parametrize(
    ("change", "why"), [("data.augment.mixup=1", "MixUp"), ("data.image_size=4", "one at a time")]
)
def test_what_cannot_be_kept_stays_on_the_host_and_says_why(change, why, caplog):
    save_images()
    assert_same(fed(loaders_of(*ARRAYS, KEPT, change)["train"]), make_loader(config_of(*ARRAYS, change)))
    assert "on_device is ignored for the train set" in caplog.text
    assert why in caplog.text


@pytest.mark.parametrize("kept", [KEPT, OFF])
def test_a_sample_that_cannot_be_read_is_skipped_or_raised_in_its_turn(kept):
    values = np.arange(180.0).reshape(90, 2)
    values[40] = np.nan
    np.savez("data.npz", x=values, y=np.arange(90) % 2)
    base = *ARRAYS, "data.val_fraction=0", "data.test_fraction=0"
    skipping = config_of(*base, "data.on_error=skip")
    expected, splits = list(make_loader(skipping)), source_of(skipping).splits
    assert_same(fed(loaders_of(*base, "data.on_error=skip", kept)["train"]), expected)
    batches = BatchPrefetcher(loaders_of(*base, kept, splits=splits)["train"], Ranks(CPU)).batches(1, 0)
    sound = next(number for number, (inputs, _) in enumerate(expected) if len(inputs) < 7)
    assert sound > 1
    for _ in range(sound):
        next(batches)
    with pytest.raises(InputError, match="row 40: holds nan"):
        next(batches)


@pytest.mark.parametrize("kept", [KEPT, OFF])
def test_tensors_equal_those_collated_singly_even_after_they_have_changed(kept):
    whole = TensorDataset(torch.rand(3, 60).T, torch.arange(60), torch.arange(60) > 9)
    dataset, cut = Subset(whole, range(-50, 0)), BatchSplit(7, training=True)
    loader = loaders_of(kept, "training.batch_size=7", splits={"train": dataset})["train"]
    assert isinstance(loader.dataset.dataset, ResidentRows) == (kept == KEPT)
    slow = micro_batch_dataset(dataset, "train", 0, default_collate, cut)
    for change in bool, whole.tensors[0].neg_, lambda: setattr(whole, "tensors", whole.tensors[:2]):
        change()
        assert_same(fed(loader), [slow[shard].batch for shard in GlobalBatchSampler(dataset, cut, 0, None)])


def test_batches_that_were_gathered_together_share_no_memory():
    splits = {"train": TensorDataset(torch.rand(60, 3))}
    batches = fed(loaders_of("training.batch_size=5", splits=splits)["train"])
    assert {inputs.untyped_storage().nbytes() for (inputs,) in batches} == {5 * 3 * 4}


@pytest.mark.parametrize(("width", "calls"), [(4, [2, 42]), (8000, [2, *[10] * 4, 2])])
def test_only_small_batches_are_gathered_together_even_after_a_short_one(width, calls, monkeypatch):
    loader = loaders_of("training.batch_size=10", splits={"train": TensorDataset(torch.ones(42, width))})[
        "train"
    ]
    feed, gather, seen = BatchPrefetcher(loader, Ranks(CPU)), TensorRows.fetch, []
    monkeypatch.setattr(
        TensorRows, "fetch", lambda own, rows, *rest: seen.append(len(rows)) or gather(own, rows, *rest)
    )
    assert [total for place in [(1, 40), (2, 0)] for total, _ in feed.batches(*place)] == [2, *[10] * 4, 2]
    assert seen == calls


def test_a_batch_can_be_named_after_the_next_has_been_fetched():
    splits = {"train": TensorDataset(torch.arange(60))}
    loader = loaders_of("training.batch_size=6", "training.accumulation_steps=2", splits=splits)["train"]
    feed = BatchPrefetcher(loader, Ranks(CPU))
    batches = feed.batches(1, 0)
    list(next(batches)[1])
    kept = feed.kept
    list(next(batches)[1])
    named = [(batch, sample_namer(loader)(info)) for batch, info in kept]
    assert [len(names) for _, names in named] == [3, 3]
    assert all(list(map(str, numbers.tolist())) == names for (numbers,), names in named)


def test_only_plain_tensors_in_plain_containers_are_copied_ahead():
    own = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    batch = {"a": [torch.ones(1), ("text", torch.ones(1))], "b": own, "c": torch.ones(1, requires_grad=True)}
    changed = with_host_tensors(batch, lambda _: "copied")
    assert changed["a"] == ["copied", ("text", "copied")]
    assert changed["b"] is own
    assert changed["c"] is batch["c"]


def flips_by_image(*overrides):
    """For each of three epochs, whether each image of the data is mirrored."""
    plain = make_loader(config_of(*overrides, "data.augment.flip=false", "data.val_fraction=0"))
    known = {}
    for image in torch.cat([inputs for inputs, _ in plain]):
        name = hashlib.sha256(image.numpy().tobytes()).hexdigest()
        known |= {image.numpy().tobytes(): (name, False), image.flip(-1).numpy().tobytes(): (name, True)}
    loader = make_loader(config_of(*overrides, "data.augment.flip=alternate"))
    seen = [{known[image.numpy().tobytes()] for inputs, _ in loader for image in inputs} for _ in range(3)]
    assert [len(dict(epoch)) for epoch in seen] == list(map(len, seen))
    return list(map(dict, seen))


@pytest.mark.parametrize("source", ["arrays", "files"])
def test_flips_start_by_chance_and_then_alternate(source):
    save_images()
    coloured_folders("data")
    files = "data.source=folder", "data.image_size=8", "data.augment.resized_crop=false"
    base = *(ARRAYS if source == "arrays" else files), RAW, "data.test_fraction=0", f"{HERE}.num_workers=0"
    first, second, third = flips_by_image(*base, "data.val_fraction=0")
    assert 0.25 < np.mean(list(first.values())) < 0.75
    assert second == {name: not flip for name, flip in first.items()}
    assert third == first
    other = "data.sampler=balanced", "data.val_fraction=0.3", "training.accumulation_steps=3"
    assert flips_by_image(*base, *other)[1].items() <= second.items()
    assert flips_by_image(*base, "data.val_fraction=0", "seed=1")[0] != first


def test_a_mixup_partner_has_its_own_flip_under_any_cut():
    save_images()
    base = *ARRAYS, "data.augment={flip: alternate, mixup: 1}"
    whole, cut = (fed(loaders_of(*base, f"training.accumulation_steps={n}")["train"], 2) for n in (1, 3))
    assert torch.equal(*(torch.cat([inputs for inputs, _ in one]) for one in (whole, cut)))


@pytest.mark.parametrize("size", [(6, 9), (60, 90)])
def test_cutout_blanks_one_whole_square_that_reaches_every_edge(size):
    save_images(200, size)
    side = size[0] - 2
    inputs = torch.cat(
        [one for one, _ in make_loader(config_of(*ARRAYS, RAW, f"data.augment.cutout={side}"))]
    )
    blank = (inputs == 0).all(1)
    counts = blank.any(1).sum(1), blank.any(2).sum(1), blank.sum((1, 2))
    assert [one.unique().tolist() for one in counts] == [[side], [side], [side * side]]
    assert blank.any(0).any(0).all()
    assert blank.any(0).any(1).all()
    with pytest.raises(InputError, match=f"cutout must be less than the images' {size[0]} pixels"):
        make_loader(config_of(*ARRAYS, f"data.augment.cutout={size[0]}"))
