"""The switch for the GPU in .env. tests/container has what Compose makes of it."""

import os
from pathlib import Path

import pytest
import torch

from framework.cli import main
from framework.cli.tools import use_gpu
from framework.engine import devices
from framework.host.container import set_variable
from framework.host.errors import RunError
from framework.tools import doctor
from support import ON_WINDOWS, ROOT, python, write

ENV = Path(".env")
BOM = b"\xef\xbb\xbf"
needs_posix = pytest.mark.skipif(ON_WINDOWS, reason="needs Unix owners, modes and links")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b"TRAIN_ON=gpu\n"),
        (b"A=1", b"A=1\nTRAIN_ON=gpu\n"),
        (b"# TRAIN_ON=cpu\nNO_TRAIN_ON=1\n", b"# TRAIN_ON=cpu\nNO_TRAIN_ON=1\nTRAIN_ON=gpu\n"),
        (b"A=1\r\n# caf\xe9", b"A=1\r\n# caf\xe9\r\nTRAIN_ON=gpu\r\n"),
        (BOM, BOM + b"TRAIN_ON=gpu\n"),
        (BOM + b"TRAIN_ON=cpu\r\nA=1\r\n", BOM + b"TRAIN_ON=gpu\r\nA=1\r\n"),
        (b"TRAIN_ON=\nA=1\n", b"TRAIN_ON=gpu\nA=1\n"),
        (b' export TRAIN_ON = "cpu"  # mine\n', b" export TRAIN_ON = gpu  # mine\n"),
        (b"TRAIN_ON=gpu\nTRAIN_ON: cpu # last\n", b"TRAIN_ON=gpu\nTRAIN_ON: gpu # last\n"),
        (b"A='one\nTRAIN_ON=cpu\n'\n", b"A='one\nTRAIN_ON=cpu\n'\nTRAIN_ON=gpu\n"),
        (b"A=it's\nTRAIN_ON=cpu\nB=it's\n", b"A=it's\nTRAIN_ON=gpu\nB=it's\n"),
    ],
)
def test_only_the_variable_changes(before, after):
    ENV.write_bytes(before)
    assert set_variable(ENV, "TRAIN_ON", "gpu")
    assert ENV.read_bytes() == after
    assert not set_variable(ENV, "TRAIN_ON", "gpu")
    assert ENV.read_bytes() == after


@needs_posix
def test_the_owner_the_mode_and_a_link_are_kept():
    real = write("settings/mine.env", "TRAIN_ON=cpu\n")
    real.chmod(0o640)
    owner = os.getuid() or 4321
    os.chown(real, owner, -1)
    ENV.symlink_to(real)
    set_variable(ENV, "TRAIN_ON", "gpu")
    kept = ENV.is_symlink(), real.stat().st_uid, real.stat().st_mode & 0o777
    assert real.read_text() == "TRAIN_ON=gpu\n"
    assert kept == (True, owner, 0o640)


@needs_posix
def test_a_link_out_of_the_project_is_not_followed():
    link = write("project/README.md").with_name(".env")
    link.symlink_to("../shared.env")
    with pytest.raises(RunError, match=r"outside the project\. Put the line TRAIN_ON=gpu in it yourself"):
        set_variable(link, "TRAIN_ON", "gpu")
    assert not Path("shared.env").exists()


def test_a_file_that_cannot_be_changed_is_explained():
    ENV.write_text("A=1\n", "utf-16")
    with pytest.raises(RunError, match="Save it as UTF-8"):
        set_variable(ENV, "TRAIN_ON", "gpu")
    assert ENV.read_text("utf-16") == "A=1\n"
    ENV.unlink()
    ENV.mkdir()
    with pytest.raises(RunError, match=r"can't be changed \(.+\)\. Put the line TRAIN_ON=gpu"):
        set_variable(ENV, "TRAIN_ON", "gpu")


def pretend(patch, *cards, advice=None, visible=None):
    """Each card is the error that a kernel on it raises, or None."""

    def run_kernels(index):
        if cards[index]:
            raise RuntimeError(f"{cards[index]}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    patch.setattr(torch.cuda, "is_available", lambda: bool(cards or visible))
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {'AB'[index]}")
    patch.setattr(doctor, "_run_kernels", run_kernels)
    patch.setattr(devices, "gpu_advice", lambda: advice)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        patch.setenv("CUDA_VISIBLE_DEVICES", visible)


def test_it_says_what_it_did_and_how_to_go_back(monkeypatch, capsys):
    pretend(monkeypatch, None, None)
    ENV.write_bytes(example := (ROOT / ".env.example").read_bytes())
    use_gpu()
    said = capsys.readouterr().out
    for expected in "GPU 0 (Card A) works", "GPU 1 (Card B) works", "Set TRAIN_ON=gpu", "TRAIN_ON=cpu":
        assert expected in said
    use_gpu()
    assert "already has TRAIN_ON=gpu" in capsys.readouterr().out
    assert ENV.read_bytes().splitlines() == [*example.splitlines(), b"TRAIN_ON=gpu"]


@pytest.mark.parametrize(
    ("cards", "options", "cause", "hint"),
    [
        ([], {}, "finds no GPU", "train-gpu doctor"),
        ([], {"visible": "7"}, "finds no GPU", "GPUS is 7"),
        ([], {"advice": "The driver is old. Update it."}, "The driver is old", "Update it"),
        (["no kernel image"], {"advice": "Set BASE_IMAGE."}, "no kernel image", "Set BASE_IMAGE"),
        (["out of memory"], {}, "out of memory", "nvidia-smi"),
        ([None, "no kernel image"], {"visible": "1,3"}, "GPU 3 (Card B) fails", "such as GPUS="),
    ],
)
def test_a_card_that_fails_is_explained_and_nothing_changes(cards, options, cause, hint, monkeypatch, capsys):
    pretend(monkeypatch, *cards, **options)
    with pytest.raises(SystemExit, match="1"):
        main(["use-gpu"])
    said = capsys.readouterr().err
    assert cause in said, said
    assert hint in said, said
    assert "For debugging" not in said, said
    assert said.endswith(".env was not changed.\n")
    assert not ENV.exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_it_runs_kernels_on_each_card_and_makes_the_file():
    done = python("-m", "framework", "use-gpu")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" works with ") == torch.cuda.device_count(), done.stderr
    assert ENV.read_bytes() == b"TRAIN_ON=gpu\n"
