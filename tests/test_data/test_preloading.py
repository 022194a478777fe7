"""The setting `preload` changes where the bytes come from, and nothing else."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from framework import make_loader
from framework.data import dataset
from framework.data.decode import SUFFIXES
from framework.host.errors import InputError
from framework.host.resources import private_memory
from framework.host.system import os_name
from support import NOISY, assert_same_run, coloured_folders, config_of, fake_cifar, run

HERE = f"training.platform_settings.{os_name()}"
PRELOAD, NO_WORKERS = f"{HERE}.preload=true", f"{HERE}.num_workers=0"
FOLDER = "data.source=folder", "data.image_size=8", "training.batch_size=8", NO_WORKERS


def same(ones, others):
    pairs = list(zip(ones, others, strict=True))
    return pairs and all(torch.equal(a, b) for one, other in pairs for a, b in zip(one, other, strict=True))


def notices(caplog):
    return [line for line in caplog.messages if line.startswith("preload")]


def test_a_run_is_the_same_with_its_skipped_files(caplog):
    root = coloured_folders("data")
    (root / "red/empty.jpg").touch()
    (root / "red/half.jpg").write_bytes((root / "red/0.jpg").read_bytes()[:700])
    plain = run(*FOLDER, "data.on_error=skip")
    said = list(caplog.messages)
    caplog.clear()
    assert_same_run(plain, run(*FOLDER, "data.on_error=skip", PRELOAD))
    assert caplog.messages == said
    assert "half.jpg" in "".join(said)


def test_every_format_is_served_from_memory():
    root = coloured_folders("data")
    Image.init()
    with Image.open(root / "red/0.jpg") as image:
        for name in SUFFIXES.keys() & Image.SAVE.keys():
            image.save(root / f"red/other{SUFFIXES[name][0]}", name)
        image.save(root / "red/packed.tif", compression="tiff_lzw")
    whole = *FOLDER, "data.val_fraction=0", "data.test_fraction=0"
    expected, loader = list(make_loader(config_of(*whole))), make_loader(config_of(*whole, PRELOAD))
    shutil.rmtree(root)
    assert same(loader, expected)


def test_a_damaged_file_gives_the_same_error():
    root = coloured_folders("data")
    (root / "red/half.jpg").write_bytes((root / "red/0.jpg").read_bytes()[:700])
    errors = []
    for more in [], [PRELOAD]:
        with pytest.raises(InputError, match=r"half\.jpg") as caught:
            list(make_loader(config_of(*FOLDER, "data.val_fraction=0", "data.test_fraction=0", *more)))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("source", ["arrays", "cifar10"])
def test_mapped_arrays_are_copied(source):
    if source == "arrays":
        Path("data").mkdir()
        inputs = np.asfortranarray(np.random.default_rng(0).random((300, 5)).astype(">f4"))
        np.savez("data/all.npz", x=inputs, y=np.arange(300) % 3)
    else:
        fake_cifar("data")
    settings = f"data.source={source}", NO_WORKERS
    expected, loader = list(make_loader(config_of(*settings))), make_loader(config_of(*settings, PRELOAD))
    for file in Path("data").glob("*.npz") if source == "arrays" else Path("cache").rglob("train-pixels.npy"):
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
        break
    else:
        pytest.fail("there is no file to wipe")
    assert same(loader, expected)


@pytest.mark.full
def test_a_spawned_worker_holds_no_copy_of_its_own():
    root, padding = coloured_folders("data", per_class=4), 8_000_000
    whole = *FOLDER, "data.val_fraction=0", "data.test_fraction=0", f"{HERE}.start_method=spawn", PRELOAD
    before, sizes = set(psutil.Process().children(recursive=True)), []
    for pad in 0, padding:
        for file in root.rglob("*.jpg"):
            file.write_bytes(file.read_bytes() + bytes(pad))
        expected = list(make_loader(config_of(*whole)))
        loader = make_loader(config_of(*whole, f"{HERE}.num_workers=1"))
        root.rename("away")
        assert same(loader, expected)
        Path("away").rename(root)
        new = set(psutil.Process().children(recursive=True)) - before
        sizes.append(max(private_memory(process.pid) for process in new))
        loader.close()
    # Windows charges a copy-on-write view in full, and macOS does not tell shared memory apart.
    assert os_name() != "linux" or sizes[1] - sizes[0] < 12 * padding / 2


def test_data_that_does_not_fit_stays_on_disk(caplog, monkeypatch):
    coloured_folders("data")
    monkeypatch.setattr(dataset, "available_memory", lambda: 1000)
    assert_same_run(run(*FOLDER), run(*FOLDER, PRELOAD))
    (notice,) = notices(caplog)
    assert "can spare" in notice


def test_a_source_of_ones_own_is_left_alone(caplog):
    assert_same_run(run(*NOISY, NO_WORKERS), run(*NOISY, NO_WORKERS, PRELOAD))
    (notice,) = notices(caplog)
    assert "PreloadedDataset" in notice


def test_the_test_set_is_not_preloaded():
    root = coloured_folders("data")
    loader = make_loader(config_of(*FOLDER, PRELOAD), "test")
    shutil.rmtree(root)
    with pytest.raises(InputError, match="can't be read"):
        list(loader)
