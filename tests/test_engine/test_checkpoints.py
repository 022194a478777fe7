"""Storage that loses nothing."""

import os
import shutil
import tempfile
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from framework import load_config, train
from framework.engine import checkpoint as checkpoints
from framework.engine.checkpoint import DamagedError, verify, write_checkpoint
from framework.engine.model_state import as_plain, leaves, weights_sha256
from framework.host.errors import InputError, RunError
from framework.host.system import os_name
from support import (
    HALT,
    ROOT,
    assert_same_run,
    checkpoint,
    contents,
    halted,
    logged,
    read_json,
    read_lines,
    run,
)

OUT = HALT, "run.dir=out"
LAST = Path("out/checkpoints/last.pt")
LARGE = "model.args.hidden=[1100, 1100]", "training.max_steps=6", "run.checkpoint_every_steps=2"


def names():
    return sorted(path.name for path in LAST.parent.iterdir())


def flip(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def resave(path, change):
    state = torch.load(path, weights_only=True)
    change(state)
    torch.save(state, path)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


DAMAGES = {
    "a flipped bit": flip,
    "cut in half": cut,
    "empty": lambda path: path.write_bytes(b""),
    "only weights": lambda path: torch.save({"weight": torch.ones(1)}, path),
    "pickled code": lambda path: resave(path, lambda state: state.update(task=Payload())),
}


def test_the_last_few_and_the_best_are_kept():
    summary = run("run.dir=out", "run.checkpoint_every_steps=4", "training.monitor_mode=min")
    assert names() == ["best.pt", "last.pt", "step-000000020.pt", "step-000000024.pt"]
    assert [checkpoint(summary, name[:-3])["step"] for name in names()] == [13, 26, 20, 24]
    assert zipfile.ZipFile(LAST).testzip() is None
    run("run.dir=out", "training.epochs=3", "training.monitor_mode=min", "run.keep_checkpoints=1")
    assert names() == ["best.pt", "last.pt"]


def test_checkpoints_by_minutes():
    halted("step 7 crash", "run.checkpoint_every_minutes=1e-9")
    assert torch.load(LAST)["step"] == 6


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(damage, caplog):
    halted("step 18 SIGTERM", "run.checkpoint_every_steps=4")
    DAMAGES[damage](LAST)
    remains = LAST.read_bytes()
    assert_same_run(run(*OUT), run(HALT))
    assert f"{LAST} is damaged" in caplog.text
    assert read_json("out/run.json")["starts"][1]["step"] == 16
    assert LAST.with_suffix(".pt.damaged").read_bytes() == remains
    assert not Path("ran").exists()


def test_any_changed_byte_or_lost_end_is_noticed():
    path = Path("one.pt")
    write_checkpoint(path, {"step": 1, "model": {"weight": torch.arange(9.0)}})
    whole = path.read_bytes()
    verify(path)

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.integers(1, len(whole)), st.integers(0, 255))
    @example(from_end=39, bits=1)  # the last digit of the seal's step
    def check(from_end, bits):
        damaged = bytearray(whole if bits else whole[:-from_end])
        if bits:
            damaged[-from_end] ^= bits
        path.write_bytes(damaged)
        with pytest.raises(DamagedError):
            verify(path)

    check()


def test_with_no_whole_checkpoint_nothing_is_touched():
    halted("step 15 SIGTERM")
    for path in LAST.parent.iterdir():
        flip(path)
    before = contents("out")
    with pytest.raises(
        InputError, match=r"(?s)last\.pt is damaged.*best\.pt is damaged.*No checkpoint is whole"
    ):
        run(*OUT)
    assert contents("out") == before
    shutil.move(LAST.parent, "aside")
    assert_same_run(run(*OUT), run(HALT))


def test_a_kill_between_the_best_and_the_last_loses_neither():
    halted("epoch_end 26 SIGTERM")
    LAST.with_name("step-000000013.pt").replace(LAST)
    summary = run(*OUT)
    assert_same_run(summary, run(HALT))
    assert weights_sha256(checkpoint(summary)["model"]) == summary["weights_sha256"]


def test_a_newer_format_is_not_taken_for_damage():
    halted("step 15 SIGTERM")
    resave(LAST, lambda state: state.update(format=2))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        run(*OUT)


def test_wrapped_names_load_from_a_checkpoint_and_as_first_weights():
    def wrap(state):
        state["model"] = {f"module._orig_mod.{name}": value for name, value in state["model"].items()}

    halted("step 15 SIGTERM")
    resave(LAST, wrap)
    shutil.copy(LAST, "start.pt")
    assert_same_run(run(*OUT), run(HALT))
    untouched = run("model.weights=start.pt", "training.optimizer.lr=0", "training.max_steps=1")
    assert untouched["weights_sha256"] == run("training.max_steps=15")["weights_sha256"]
    with pytest.raises(InputError, match=r"argument model\.weights=start\.pt: model\.weights"):
        run("model.weights=start.pt", "model.name=convnet", "model.args.widths=[8]")


@pytest.mark.skipif(os_name() != "linux", reason="only Linux has /dev/full, a device with no room")
@pytest.mark.parametrize("size", [("run.checkpoint_every_steps=2",), LARGE], ids=["small", "large"])
def test_a_full_disk_leaves_the_previous_checkpoint(size, monkeypatch):
    halted("step 2 SIGTERM", *size)
    monkeypatch.setattr(checkpoints.Checkpoints, "remove_partial_files", lambda _: None)
    LAST.with_name(".step-000000004.pt.partial").symlink_to("/dev/full")
    with pytest.raises(RunError, match="The disk is full"):
        run(*OUT, *size)
    assert names() == ["last.pt"]
    assert torch.load(LAST)["step"] == 2
    assert_same_run(run(*OUT, *size), run(HALT, *size))


def test_training_goes_on_during_a_large_save_and_does_not_change_it(monkeypatch):
    trained_on = threading.Event()

    def write_late(path, plain):
        assert trained_on.wait(60)
        write_checkpoint(path, plain)

    def note_step(self, event):
        if event.step == 4:
            trained_on.set()

    monkeypatch.setattr(checkpoints, "write_checkpoint", write_late)
    monkeypatch.setattr("framework.report.console.ConsoleReport.on_step", note_step)
    saved = checkpoint(run(*LARGE), "step-000000002")
    assert weights_sha256(saved["model"]) == run(*LARGE, "training.max_steps=2")["weights_sha256"]


def test_a_run_moves_to_a_chinese_name_on_another_mount(tmp_path):
    other_mount = "/dev/shm" if os_name() == "linux" else None
    halted("step 15 SIGTERM", f"run.dir={(tmp_path / 'out').as_posix()}")
    with tempfile.TemporaryDirectory(dir=other_mount) as far:
        moved = Path(shutil.move("out", Path(far, "实验 一")))
        assert_same_run(run(HALT, f"run.dir={moved.as_posix()}"), run(HALT))


def test_a_checkpoint_holds_only_tensors_and_plain_values_and_tied_weights_once():
    saved = checkpoint(run("training.averaging={}", "training.precision=fp16", "training.early_stopping={}"))
    assert {type(leaf) for leaf in leaves(saved)} <= {torch.Tensor, str, int, float, bool, type(None)}
    weight = torch.ones(4)
    plain = as_plain({"a": weight, "b": weight.detach(), "half": weight[:2]}, "")
    weight.zero_()
    assert plain["a"] is plain["b"]
    assert plain["a"].sum() == 4
    assert plain["half"].sum() == 2


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").glob("run-*")), ids=lambda path: path.name)
@pytest.mark.windows
def test_the_run_folder_of_each_format_opens_and_resumes(stored):
    shutil.copytree(stored / "run", "out")
    logged_before = read_lines("out/metrics.jsonl")
    summary, expected = (
        train(load_config("out/config.yaml", "run.dir=out")),
        read_json(stored / "unbroken.json"),
    )
    assert read_json("out/run.json")["starts"][-1]["step"] == expected["stopped_at"]
    assert read_lines("out/metrics.jsonl")[: len(logged_before)] == logged_before
    # More metrics are logged today.
    assert {name: summary["metrics"][name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"], abs=1e-4
    )
    assert logged(summary, "train/loss") == pytest.approx(expected["losses"], abs=1e-4)


@pytest.mark.parametrize("damage", [flip, cut])
def test_a_damaged_best_is_named_and_its_weights_are_written_again(damage, caplog):
    chosen = "training.early_stopping={}", "training.monitor_mode=min"
    halted("step 20 SIGTERM", *chosen)
    damage(LAST.with_name("best.pt"))
    summary = run(*OUT, *chosen)
    assert "best.pt is damaged" in caplog.text
    assert summary["final_checkpoint"] == "best"
    assert weights_sha256(checkpoint(summary, "best")["model"]) == summary["weights_sha256"]


def test_a_finished_run_whose_checkpoints_were_deleted_keeps_its_results():
    run("run.dir=out")
    shutil.rmtree(LAST.parent)
    before = contents("out")
    with pytest.raises(InputError, match="its checkpoints are gone"):
        run("run.dir=out", "training.epochs=3")
    assert contents("out") == before
