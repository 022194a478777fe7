"""`crosstrain check --data`"""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from framework.cli import app
from framework.host import terminal
from framework.runs.loaders import source_of
from framework.tools import check_data
from pictures import cut_in_half, noise, numbered, saved, tree
from support import config_of, quick_config, write

FOLDER = "data.source=folder", "data.image_size=8"
OWN = """
    import torch
    from torch.utils.data import IterableDataset

    class Some:
        classes = ["even", "odd"]
        def __init__(self, numbers): self.numbers = list(numbers)
        def __len__(self): return len(self.numbers)
        def __getitem__(self, index):
            number = self.numbers[index]
            return {"x": torch.tensor([1 / number]), "label": torch.tensor(number % 2)}

    class Endless(IterableDataset):
        def __iter__(self): raise AssertionError

    class MadeUp(Some):
        def __getitem__(self, index): return torch.rand(4), torch.rand(1)

    class Opaque(Some):
        def __getitem__(self, index): return object(), 0

    def faulty(): return {"train": Some(range(7)), "val": Some([6, 7, 8]), "test": Endless()}
    def made_up(): return {"train": MadeUp(range(5)), "val": MadeUp(range(5))}
    def opaque(): return {"train": Opaque(range(5)), "val": Opaque(range(5))}
"""


def check(*overrides):
    """The exit status, and both streams with their columns closed up."""
    done = CliRunner().invoke(app, ["check", str(quick_config()), "--data", *overrides])
    assert "Traceback" not in done.output, done.output
    return done.exit_code, re.sub(" +", " ", done.output.replace("\\", "/"))


def three_splits():
    tree(
        "data",
        *numbered("train/cat", "train/dog", count=3),
        "val/cat/v.png",
        "test/cat/t.png",
        "test/dog/t.png",
    )


def test_clean_data_gives_counts_and_the_fingerprint_of_a_run():
    three_splits()
    status, text = check(*FOLDER)
    assert status == 0
    assert text.splitlines() == [
        "class train val test",
        "cat 3 1 1",
        "dog 3 0 1",
        "all samples 6 1 2",
        f"Fingerprint: {source_of(config_of(*FOLDER)).facts['fingerprint']}",
        "Note: val has no sample of dog.",
        "quick.yaml: no faults in the data. Read 9 samples.",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize("seconds", [0, 1e9], ids=["threads", "alone"])
def test_unreadable_files_are_a_fault_unless_they_are_skipped(seconds, monkeypatch):
    monkeypatch.setattr(check_data, "_MIN_SECONDS_FOR_THREADS", seconds)
    monkeypatch.setattr(check_data, "usable_cpus", lambda: 3)
    three_splits()
    cut_in_half(saved("data/train/dog/half.jpg", noise(0, 64, 64)))
    for split in "train", "test":
        write(f"data/{split}/cat/empty.png")
    for setting, wanted, start in ("raise", 2, ""), ("skip", 0, "Note: "):
        status, text = check(*FOLDER, f"data.on_error={setting}")
        assert status == wanted
        assert f"\n{start}3 samples can't be read." in text
        assert "shares" not in text
        assert "\n data/train/dog/half.jpg: is damaged" in text
    write("data/val/cat/v.png")
    status, text = check(*FOLDER, "data.on_error=skip")
    assert status == 2
    assert "That is all of val." in text


def test_leaks_are_found_by_bytes_and_by_pixels():
    three_splits()
    shutil.copy("data/train/cat/001.png", "data/val/cat/copy.png")
    grey = noise(0).convert("L")
    saved("data/val/cat/grey.png", grey)
    saved("data/test/dog/colour.bmp", grey.convert("RGB"))
    saved("data/test/dog/other-shape.png", Image.frombytes("L", (4, 16), grey.tobytes()))
    status, text = check(*FOLDER)
    assert status == 2
    assert "val shares 1 sample with train, so" in text
    assert "data/val/cat/copy.png (val) has the same bytes as data/train/cat/001.png (train)" in text
    assert "test shares 1 sample with val, so" in text
    assert "data/test/dog/colour.bmp (test) has the same pixels as data/val/cat/grey.png (val)" in text
    assert "Note: Found 1 sample repeated with another label.\n data/test/dog/colour.bmp" in text
    assert text.endswith("quick.yaml: 2 faults in the data. Read 13 samples.\n")


def test_copies_within_a_split_are_only_noted():
    three_splits()
    shutil.copy("data/train/cat/001.png", "data/train/cat/copy.png")
    status, text = check(*FOLDER)
    assert status == 0
    assert "Note: Found 1 sample repeated within a split." in text
    assert "another label" not in text


def test_the_report_is_bounded_and_gives_totals():
    for number in range(60):
        for split in "train", "val":
            write(f"data/{split}/{number}/a.pgm", f"P5 2 2 255\n{number:04}")
        write(f"data/train/{number}/empty.png")
    status, text = check(*FOLDER)
    assert status == 2
    assert len(text.splitlines()) < 65
    for part in (
        "(40 others) 80 40",
        "60 samples can't",
        "and 40 more",
        "val shares 60 samples",
        "and 50 more",
    ):
        assert part in text


def test_progress_is_shown(monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    three_splits()
    assert "Reading the data 4 of 9 samples" in check(*FOLDER)[1]


def test_the_digits_have_no_faults():
    status, text = check()
    assert status == 0
    assert text.splitlines()[-1] == "quick.yaml: no faults in the data. Read 1,797 samples."


def test_a_table_of_numbers_gives_its_targets_range_and_the_lines_that_leak():
    write("data/train.csv", "a,b,target\n1,2,10\n3,4,20\n5,0,60\n")
    write("data/val.csv", "a,b,target\n7,8,1\n5,-0.0,60\n")
    status, text = check("data.source=table", "task.name=regression")
    assert status == 2
    assert "target, least 10 1\ntarget, mean 30 30.5\ntarget, most 60 60\n" in text
    assert re.search(r"val\.csv\D+3 \(val\) is the same as \S*train\.csv\D+4 \(train\)", text), text


def test_arrays_with_several_labels_are_counted_by_label():
    inputs, labels = np.arange(24.0).reshape(6, 4), np.array([[1, 0], [1, 1], [0, 1], [1, 0], [1, 1], [1, 0]])
    np.savez("all.npz", x_train=inputs[:4], y_train=labels[:4], x_val=inputs[4:], y_val=labels[4:])
    status, text = check("data.source=arrays", "data.root=all.npz", "task.name=multilabel")
    assert status == 0, text
    assert re.match(r"label train val\n.*0 3 2\n.*1 2 1\nall samples 4 2\n", text), text


def test_a_source_of_ones_own_is_read_as_far_as_it_can_be():
    write("mine.py", OWN)
    status, text = check("data.source=mine.py:faulty")
    assert status == 2
    assert text.splitlines()[:3] == ["class train val", "even 3 2", "odd 3 1"]
    assert "train sample 0: ZeroDivisionError" in text
    assert "sample 0 (val) is the same as sample 6 (train)" in text
    assert "Note: Did not read test: a stream may have no end." in text
    assert check("data.source=mine.py:made_up")[0] == 0
    status, text = check("data.source=mine.py:opaque")
    assert status == 0
    assert "Did not compare 10 samples" in text


def test_a_missing_folder_is_one_line_with_status_2():
    status, text = check(*FOLDER)
    assert status == 2
    assert text.count("\n") == 1
    assert text.startswith("data: there is no such folder.")


def test_it_combines_with_a_rehearsal():
    three_splits()
    shutil.copy("data/train/cat/001.png", "data/val/cat/copy.png")
    status, text = check(*FOLDER, "--as", "windows")
    assert status == 2, text
    assert text.startswith("Windows would use"), text
    assert "Fingerprint" in text, text
    assert re.search("no faults as Windows.*\n.*1 fault in the data.*\n$", text), text


def test_a_rehearsals_findings_outlive_data_that_cannot_be_opened():
    status, text = check(*FOLDER, "--as", "windows")
    assert status == 2, text
    assert text.count("there is no such folder") == 1, text
    assert "as Windows" in text, text


def test_rows_that_are_not_finite_are_all_named_and_can_be_skipped():
    inputs = np.arange(20_000.0).reshape(5000, 4)
    inputs[[3, 4], 1] = np.nan
    np.savez("all.npz", x_train=inputs[:2], y_train=[0, 1], x_val=inputs[2:], y_val=np.arange(4998) % 2)
    for on_error, expected in ("raise", 2), ("skip", 0):
        status, text = check("data.source=arrays", "data.root=all.npz", f"data.on_error={on_error}")
        assert status == expected, text
        assert re.findall(r"row (\d+): holds nan", text) == ["1", "2"], text
