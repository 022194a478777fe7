"""`data.resize`: whether the model sees the whole image."""

import numpy as np
import pytest
import torch
from PIL import Image

from data_support import ARRAYS, epoch, save_images
from framework import make_loader
from pictures import saved
from support import config_of

PLAIN = "data.image_size=16", "data.normalize={mean: [0], std: [1]}", "data.augment.flip=false"
RED, GREEN = [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]


def strips():
    """Green images whose first and last eighth are red."""
    pixels = np.full((16, 64, 3), (0, 255, 0), np.uint8)
    pixels[:, :8] = pixels[:, -8:] = 255, 0, 0
    for name in "train/a/0", "train/b/1", "val/a/2", "val/b/3":
        saved(f"data/{name}.png", Image.fromarray(pixels))


def colour(image, row, column):
    return image[:, row, column].round(decimals=2).tolist()


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("cache", ["null", "decoded"])
@pytest.mark.parametrize(("resize", "top"), [("pad", [0.0, 0.0, 0.0]), ("squash", GREEN)])
def test_the_ends_of_a_wide_image_are_kept(resize, top, cache, split):
    strips()
    image = epoch(*PLAIN, f"data.resize={resize}", f"data.cache={cache}", split=split)[0]
    assert colour(image, 8, 0) == colour(image, 8, 15) == RED
    assert colour(image, 8, 8) == GREEN
    assert colour(image, 0, 8) == top


def test_a_crop_is_the_default_and_loses_them():
    strips()
    cropped = epoch(*PLAIN, "data.resize=crop", split="val")
    assert colour(cropped[0], 8, 0) == GREEN
    assert torch.equal(cropped, epoch(*PLAIN, split="val"))


@pytest.mark.parametrize("resize", ["pad", "squash"])
def test_a_random_crop_of_everything_is_the_whole_image(resize):
    strips()
    crops = "data.augment={resized_crop: true, crop_scale: [1, 1], crop_ratio: [1, 1]}"
    assert torch.equal(epoch(*PLAIN, f"data.resize={resize}", crops), epoch(*PLAIN, f"data.resize={resize}"))


def test_cached_padding_follows_the_mean():
    strips()
    for mean in 0, 1:
        job = "data.resize=pad", "data.cache=decoded", f"data.normalize.mean=[{mean}]"
        assert colour(epoch(*PLAIN, *job, split="val")[0], 0, 8) == [0, 0, 0]


def test_images_in_an_array_are_padded():
    save_images(size=(4, 16))
    inputs, _ = next(iter(make_loader(config_of(*ARRAYS, *PLAIN, "data.resize=pad"))))
    assert inputs[:, :, 6:10].all()
    assert not inputs[:, :, :6].any()


def test_numbers_are_not_resized():
    np.savez("data.npz", x=np.random.default_rng(0).random((40, 3)), y=np.arange(40) % 2)
    with pytest.raises(ValueError, match=r"data\.resize has no use"):
        make_loader(config_of(*ARRAYS, "data.resize=pad"))
