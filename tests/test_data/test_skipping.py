"""`data.on_error`: a sample that can't be read is named, or skipped and counted."""

from pathlib import Path

import numpy as np
import pytest
import torch

from framework import make_loader
from framework.host.errors import InputError
from framework.host.system import os_name
from support import HALT, assert_same_run, checkpoint, coloured_folders, config_of, halted, own, run, write

HERE = f"training.platform_settings.{os_name()}"
FOLDER = "data.source=folder", "data.image_size=8", "training.batch_size=6", f"{HERE}.num_workers=0"
SKIP = *FOLDER, "data.on_error=skip", "training.optimizer.lr=0.01"


def cut_in_half(*names):
    for path in map(Path, names):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


@pytest.fixture(autouse=True)
def _images(_own_folder):
    coloured_folders("data/train", per_class=8)
    for split in "val", "test":
        coloured_folders(f"data/{split}", per_class=4)


def test_a_cut_jpeg_is_named_with_the_cure():
    cut_in_half("data/train/red/3.jpg")
    with pytest.raises(InputError, match=r"(?s)red.3\.jpg: .*data\.on_error=skip"):
        run(*FOLDER)


def test_it_is_skipped_and_counted_once_over_all_epochs(caplog):
    cut_in_half("data/train/red/3.jpg", "data/test/blue/0.jpg")
    summary = run(*SKIP)
    names = [Path(name).as_posix() for name in summary["skipped_samples"]["names"]]
    assert summary["skipped_samples"]["count"] == 2
    assert summary["metrics"]["test/count"] == 11
    assert names == ["data/test/blue/0.jpg", "data/train/red/3.jpg"]
    assert caplog.text.count("3.jpg") == 1
    assert sum(len(labels) for _, labels in make_loader(config_of(*SKIP))) == 23


@pytest.mark.full
def test_whole_shards_of_them_change_nothing_under_another_cut_or_a_resume():
    cut_in_half(*Path("data").glob("*/[rg]*/[0-5].jpg"))
    mixing = *SKIP, "data.augment.mixup=1"
    whole = run(*mixing, HALT)
    assert whole["skipped_samples"]["count"] == 28
    assert whole["metrics"]["val/count"] == 4
    halted("step 3 SIGINT", *mixing)
    resumed = run(*mixing, HALT, "run.dir=out")
    assert_same_run(whole, resumed)
    assert resumed["skipped_samples"] == whole["skipped_samples"]
    for change in "training.accumulation_steps=3", "run.processes=2":
        cut = run(*mixing, change)
        torch.testing.assert_close(checkpoint(cut)["model"], checkpoint(whole)["model"])
        assert cut["skipped_samples"] == whole["skipped_samples"]
        assert cut["metrics"] == pytest.approx(whole["metrics"], abs=1e-5)


def test_a_split_with_nothing_readable_is_an_error():
    cut_in_half(*Path("data/val").glob("*/*.jpg"))
    with pytest.raises(InputError, match="gives no val sample that can be read"):
        run(*SKIP)


def test_a_users_dataset_can_skip_but_a_stream_can_not():
    write(
        "holes.py",
        """
        import torch

        class Holes:
            def __len__(self):
                return 12
            def __getitem__(self, index):
                return torch.ones(2) * (1 // (index % 2)), index % 4 // 2

        def source():
            return {"train": Holes()}
        """,
    )
    skipped = run("data.source=holes.py:source", "data.on_error=skip")["skipped_samples"]
    assert skipped["count"] == 6
    assert skipped["names"][0] == "train sample 0"
    with pytest.raises(InputError, match="can't skip in a stream"):
        run(f"data.source={own('stream')}", "data.on_error=skip")


def test_an_arrays_row_that_is_not_finite_is_skipped_and_left_out_of_the_statistics():
    x, y = np.arange(24.0).reshape(12, 2), np.arange(12) % 2
    holed = x.copy()
    holed[0, 1], holed[7, 0] = np.nan, np.inf
    np.savez("d.npz", x_train=holed, y_train=y, x_val=holed[:4], y_val=y[:4])
    np.savez("empty.npz", x=x * np.nan, y=y)
    arrays = "data.source=arrays", "data.root=d.npz", "training.batch_size=4"
    with pytest.raises(InputError, match=r"(?s)row 0: holds nan.*data\.on_error=skip"):
        run(*arrays)
    skip = *arrays, "data.on_error=skip", "data.augment.mixup=1"
    summary = run(*skip)
    names = ["d.npz[x_train], row 0", "d.npz[x_train], row 7", "d.npz[x_val], row 0"]
    assert summary["skipped_samples"]["names"] == names
    assert summary["metrics"]["val/count"] == 3
    assert summary["data"]["mean"] == pytest.approx(np.delete(x, [0, 7], 0).mean(0))
    assert summary["skipped_steps"] == 0
    cut = run(*skip, "training.accumulation_steps=2")
    torch.testing.assert_close(checkpoint(cut)["model"], checkpoint(summary)["model"])
    with pytest.raises(InputError, match="gives no train sample that can be read"):
        run(*skip, "data.root=empty.npz")
