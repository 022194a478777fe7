"""Augmentation that a config declares, and the preprocessing around it."""

import hashlib
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from framework import make_loader
from framework.data.transforms import random_box
from framework.host.errors import InputError
from framework.host.system import os_name
from framework.runs.loaders import source_of
from support import coloured_folders, config_of, run, write

HERE = f"training.platform_settings.{os_name()}"
FOLDER = "data.source=folder", "data.image_size=16", "data.val_fraction=0", "data.test_fraction=0"
STILL = "resized_crop: false, flip: false"
RAW = "data.normalize={mean: [0], std: [1]}"
EVERYTHING = (
    "data.augment={color: 0.3, erasing: 0.5, shift: 2, mixup: 0.4, cutmix: 1, "
    "transforms: [{name: RandAugment}, {name: GaussianNoise}]}"
)


def epoch_of(*overrides, split="train"):
    config = config_of(f"{HERE}.num_workers=0", "training.batch_size=12", *FOLDER, *overrides)
    return tuple(map(torch.cat, zip(*make_loader(config, split), strict=True)))


@pytest.fixture
def _images():
    coloured_folders("data")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 2**32))
def test_a_random_part_lies_inside_any_image(width, height, seed):
    left, top, right, bottom = random_box(Random(seed), width, height, (0.08, 1), (0.75, 4 / 3))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_random_parts_cover_the_scale_and_reach_every_edge():
    boxes = np.array([random_box(Random(n), 100, 100, (0.25, 0.5), (0.75, 4 / 3)) for n in range(2000)])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) / 10_000
    assert [areas.min(), areas.mean(), areas.max()] == pytest.approx([0.25, 0.375, 0.5], abs=0.012)
    assert [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)] == [0, 0, 100, 100]


def test_evaluation_takes_the_centre_as_torchvision_does():
    for split in "train", "test":
        coloured_folders(f"data/{split}", per_class=1, size=(64, 32))
    inputs, _ = epoch_of(split="test")
    steps = v2.Resize(16), v2.CenterCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    usual = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    with Image.open("data/test/blue/0.jpg") as image:
        assert torch.allclose(inputs[0], usual(image), atol=1e-5)


@pytest.mark.usefixtures("_images")
def test_files_get_a_crop_and_a_flip_at_224_pixels_by_default():
    config = config_of("data.source=folder", f"{HERE}.num_workers=0")
    settled = source_of(config).facts["augment"]
    assert settled["resized_crop"]
    assert settled["flip"]
    assert next(iter(make_loader(config)))[0].shape[1:] == (3, 224, 224)
    assert epoch_of("data.image_size=[8, 12]")[0].shape[1:] == (3, 8, 12)


@pytest.mark.usefixtures("_images")
@pytest.mark.parametrize(
    "change", ["resized_crop: true", "flip: true", "color: 0.4", "erasing: 0.5", "shift: 2"]
)
def test_each_setting_changes_the_images_and_not_the_labels(change):
    before = epoch_of(f"data.augment={{{STILL}}}")
    after = epoch_of(f"data.augment={{{STILL}}}", "data.augment." + change.replace(": ", "="))
    changed = int((before[0] != after[0]).flatten(1).any(1).sum())
    low, high = (9, 27) if change in ("flip: true", "erasing: 0.5") else (30, 36)
    assert low <= changed <= high
    assert torch.equal(before[1], after[1])


@pytest.mark.usefixtures("_images")
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_takes_the_next_of_the_global_batch_in_the_share_that_the_label_says(kind):
    plain, classes = epoch_of(f"data.augment={{{STILL}}}")
    inputs, labels = epoch_of(f"data.augment={{{STILL}, {kind}: 1}}", "training.accumulation_steps=3")
    partners = torch.arange(36).view(3, 12).roll(-1, 1).flatten()
    assert torch.allclose(labels.sum(1), torch.ones(36))
    unlike = [n for n in range(36) if classes[n] != classes[partners[n]]]
    shares = [float(labels[n, classes[partners[n]]]) for n in unlike]
    assert min(shares) < 0.25
    assert max(shares) > 0.45
    for n, share in zip(unlike, shares, strict=True):
        own, other = plain[n], plain[partners[n]]
        if kind == "mixup":
            assert torch.allclose(inputs[n], own.lerp(other, share), atol=1e-5)
        else:
            pasted = (inputs[n] != own).any(0)
            assert torch.equal(inputs[n], torch.where(pasted, other, own))
            assert float(pasted.float().mean()) == pytest.approx(share)


@pytest.mark.usefixtures("_images")
def test_platform_settings_change_no_augmented_sample_and_the_callers_generator_is_left():
    before = torch.get_rng_state()
    expected = epoch_of(EVERYTHING)
    assert torch.equal(torch.get_rng_state(), before)
    for change in "training.accumulation_steps=5", f"{HERE}.num_workers=2":
        assert all(map(torch.equal, epoch_of(EVERYTHING, change), expected))
    assert not torch.equal(epoch_of(EVERYTHING, "seed=1")[0], expected[0])


@pytest.mark.windows
def test_built_in_augmentation_is_the_recorded_one_on_every_system():
    for name in "ab":
        Path("data", name).mkdir(parents=True)
        for number in range(6):
            pixels = (np.arange(30 * 40 * 3) * (number + ord(name)) % 251).astype(np.uint8)
            Image.fromarray(pixels.reshape(30, 40, 3)).save(f"data/{name}/{number}.png")
    inputs, labels = epoch_of(RAW, "data.augment={color: 0.3, erasing: 0.5, cutmix: 1}")
    content = (inputs * 255).round().byte().numpy().tobytes() + (labels * 256).short().numpy().tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == "2bdc633242d466f3"


@pytest.mark.usefixtures("_images")
def test_transforms_are_torchvisions_by_name_or_a_users_own():
    write("mine.py", "def darker(by): return lambda image: image // by")
    plain, _ = epoch_of(RAW, f"data.augment={{{STILL}}}")

    def through(transforms):
        return epoch_of(RAW, f"data.augment={{{STILL}, transforms: [{transforms}]}}")[0]

    upside_down = "{name: randomverticalflip, args: {p: 1}}"
    assert torch.equal(through(upside_down), plain.flip(2))
    nested = f"{{name: RandomApply, args: {{p: 1, transforms: [{upside_down}]}}}}"
    assert torch.equal(through(nested), plain.flip(2))
    assert torch.allclose(through("{name: 'mine.py:darker', args: {by: 2}}"), plain / 2, atol=0.003)
    turned = "{name: RandomRotation, args: {degrees: [90, 90], interpolation: bilinear}}"
    assert torch.allclose(through(turned), plain.rot90(1, (2, 3)), atol=0.005)
    assert through("{name: Grayscale}").std(1).max() < 1e-6


@pytest.mark.usefixtures("_images")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.augment.transforms=[{name: RandomRotate}]", "Did you mean RandomRotation?"),
        ("data.augment.transforms=[{name: RandomRotation}]", "missing a required argument: 'degrees'"),
        ("data.augment.transforms=[{name: RandomRotation, args: {degrees: -4}}]", "does not fit Random"),
        ("data.augment.transforms=[{name: AutoAugment, args: {policy: cifar}}]", "Did you mean cifar10?"),
        ("data.augment.transforms=[{name: RandomCrop, args: {size: 8}}]", "data.image_size sets the size"),
        ("data.augment.transforms=[{name: RandomCrop, args: {size: 80}}]", "fails on an image of [3, 16"),
        ("data.augment.transforms=[{name: RandomApply, args: {transforms: [a]}}]", "must list transforms"),
        ("data.augment.transforms=[{name: RandAugment, args: {magnitude: 40}}]", "Check its args"),
        ("data.augment.transforms=[{name: RandomErasing, args: {scale: [0.1]}}]", "does not fit Random"),
        ("data.augment.transforms=[{name: Normalize}]", "Set data.normalize"),
        ("data.augment.transforms=[{name: MixUp}]", "Set data.augment.mixup"),
        ("data.normalize={mean: [0.5, 0.5], std: [1]}", "has 2 values, but the inputs have 3"),
        ("data.test_fraction=0.95", "leaves nothing to train on"),
    ],
)
def test_a_wrong_setting_is_named_before_training(override, message):
    with pytest.raises(InputError) as caught:
        make_loader(config_of("data.source=folder", "data.image_size=16", override))
    assert message in str(caught.value)


def test_features_are_standardised_by_train_and_take_only_mixup():
    Path("data").mkdir()
    inputs = np.column_stack([1.7e9 + np.arange(200.0), np.full(200, 0.1), np.arange(200.0) % 7])
    np.savez("data/all.npz", x=inputs, y=np.arange(200) % 2)
    base = "data.source=arrays", "data.root=data/all.npz", "training.batch_size=200"
    ((seen, _),) = make_loader(config_of(*base))
    assert seen.dtype == torch.float32
    assert len(seen[:, 0].unique()) == 160
    assert [*seen.mean(0), *seen.std(0, correction=0)] == pytest.approx([0, 0, 0, 1, 0, 1], abs=1e-3)
    assert next(iter(make_loader(config_of(*base, "data.augment.mixup=1"))))[1].shape == (160, 2)
    for override in "data.augment.flip=true", "data.image_size=8":
        with pytest.raises(InputError, match="has no use: the inputs are numbers of shape"):
            make_loader(config_of(*base, override))


def test_fixed_images_can_be_resized_and_a_run_learns_under_mixup():
    summary = run("data.image_size=12", "data.augment={mixup: 0.2}", "training.epochs=4")
    assert summary["data"]["preprocessing"]["shape"] == [1, 12, 12]
    assert summary["metrics"]["test/accuracy"] > 0.75


def test_transforms_see_the_white_of_the_digits_as_255():
    def first_batch(transforms):
        config = config_of(f"{HERE}.num_workers=0", RAW, f"data.augment.transforms=[{transforms}]")
        return next(iter(make_loader(config)))[0]

    assert torch.equal(first_batch("{name: RandomInvert, args: {p: 1}}"), 1 - first_batch(""))
    # A whole number in YAML stands for a float too.
    assert first_batch("{name: AugMix, args: {alpha: 1}}").max() <= 1
