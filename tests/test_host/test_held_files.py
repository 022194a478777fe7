"""Files that a scanner, an editor or a memory map holds open."""

import os
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from data_support import NAME, fetch, server  # noqa: F401
from file_rules import ON_WINDOWS, held, refuse, ruled_by
from framework.engine.checkpoint import Checkpoints
from framework.host import files
from framework.host.errors import InputError
from framework.host.processes import OUTCOME, new_mailbox
from framework.runs.loaders import source_of
from framework.runs.run_dir import RunFolder
from support import (
    HALT,
    assert_same_run,
    config_of,
    contents,
    fake_archive,
    fake_cifar,
    halted,
    logged,
    read_json,
    run,
    write,
)

pytestmark = pytest.mark.windows
OUT = HALT, "run.dir=out"
SAVED = Path("out/checkpoints")
USUAL_PAUSES = files.RETRY_DELAYS


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(files, "RETRY_DELAYS", (0.01,))


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def assert_charts_follow_the_log(summary):
    # The reader of TensorBoard's server.
    points = (
        EventAccumulator("out/tensorboard", tensor_size_guidance={"scalars": 0})
        .Reload()
        .Tensors("train/loss")
    )
    assert [point.tensor_proto.float_val[0] for point in points] == pytest.approx(
        logged(summary, "train/loss")
    )


def cifar_pixels():
    train = source_of(config_of("data.source=cifar10", "data.val_fraction=0")).splits["train"]
    return train.inputs[train.rows]


@pytest.mark.full_after_first
@pytest.mark.parametrize("kind", ["viewer", "map", "editor"])
def test_a_run_goes_on_while_every_file_in_its_folder_is_held(kind, caplog):
    longer = "training.epochs=3"
    # Past its checkpoint, so that the logs must be cut back.
    halted("step 22 crash", longer)
    with held(kind, *files_in("out")):
        halted("step 30 SIGTERM", longer)
        assert RunFolder(Path("out")).summary()["steps"] == 30
        assert {"best-000000026.pt", "step-000000030.pt"} < set(names(SAVED))
    assert caplog.text.count("last.pt is held by another program") == 1
    summary = run(*OUT, longer)
    assert_same_run(summary, run(HALT, longer))
    assert_charts_follow_the_log(summary)
    assert [start["step"] for start in read_json("out/run.json")["starts"]] == [0, 13, 30]
    assert names(SAVED) == ["best.pt", "last.pt", "step-000000026.pt", "step-000000030.pt"]
    assert list(Path("out").glob("*.new.*")) == []


@pytest.mark.parametrize("free_again", ["before a save", "before the end"])
def test_a_best_that_was_held_gets_its_name_with_no_better_one(free_again):
    checkpoints = Checkpoints(Path(), keep=1)
    checkpoints.save({"format": 1, "step": 1}, is_best=True)
    with held("viewer", *files_in("checkpoints")):
        checkpoints.save({"format": 1, "step": 2}, is_best=True)
    if free_again == "before a save":
        checkpoints.save({"format": 1, "step": 3}, is_best=False)
    else:
        checkpoints.restore_best_and_last_names()
    steps = [torch.load(f"checkpoints/{name}.pt")["step"] for name in ("best", "last")]
    assert steps == [2, 2 + ("save" in free_again)]
    assert "best-000000002.pt" not in names("checkpoints")


def test_a_viewer_leaves_the_results_under_their_usual_names():
    halted("step 22 crash")
    with held("viewer", *files_in("out")):
        summary = run(*OUT)
        assert read_json("out/summary.json") == summary
        assert_same_run(summary, run(HALT))


def test_a_run_that_finishes_in_an_editors_grip_stays_finished(caplog):
    halted("step 15 SIGTERM")
    with held("editor", *files_in("out")):
        summary = run(*OUT)
    assert "summary.json is held by another program, so it goes on as summary.new.json" in caplog.text
    before = contents("out")
    assert run(*OUT) == summary
    assert read_json("out/summary.new.json") == summary
    assert contents("out") == before


@pytest.mark.full_after_first
@pytest.mark.parametrize("kind", ["backup", "lock"])
def test_files_that_cannot_even_be_read_do_not_stop_training(kind, monkeypatch):
    unbroken = run()
    with ExitStack() as stack:

        def hold_for_a_while(self, event):
            if event.step == 15:
                stack.enter_context(held(kind, *files_in("out")))
            if event.step == 25:
                stack.close()

        monkeypatch.setattr("framework.report.console.ConsoleReport.on_step", hold_for_a_while)
        summary = run("run.dir=out", "run.checkpoint_every_steps=4")
    assert_same_run(summary, unbroken)
    assert_charts_follow_the_log(summary)
    assert torch.load(SAVED / "last.pt")["step"] == 26


@pytest.mark.parametrize("name", ["checkpoints/last.pt", "run.json", "summary.json"])
def test_a_resume_that_cannot_read_a_file_names_it_and_changes_nothing(name):
    halted("step 15 SIGTERM")
    before = contents("out")
    with held("backup", f"out/{name}"), pytest.raises(InputError) as refusal:
        run(*OUT)
    assert str(refusal.value).startswith(f"{Path('out', name)}: can't be read")
    assert "close the program that holds it" in str(refusal.value)
    assert contents("out") == before


def test_a_held_checkpoint_is_resumed_from_and_a_damaged_one_passed_over(caplog):
    halted("step 15 SIGTERM")
    (SAVED / "last.pt").write_bytes(b"damaged")
    with held("viewer", *files_in(SAVED)):
        summary = run(*OUT)
    assert "Another program holds it; using step-000000013.pt" in caplog.text
    assert_same_run(summary, run(HALT))


def test_a_scanner_that_keeps_every_new_checkpoint_loses_none():
    def scanner(action, path):
        if action == "move" and "checkpoints" in path:
            refuse(path)

    with ruled_by(scanner):
        halted("step 15 SIGTERM")
    assert_same_run(run(*OUT), run(HALT))
    assert read_json("out/run.json")["starts"][-1]["step"] == 15
    assert names(SAVED) == ["best.pt", "last.pt", "step-000000013.pt", "step-000000015.pt"]


def test_a_start_that_failed_is_made_again_while_its_files_are_held():
    halted("step 1 crash")
    with held("editor", *files_in("out")):
        summary = run(*OUT)
    assert summary["status"] == "finished"
    assert RunFolder(Path("out")).is_finished


def test_no_folder_is_renamed_and_no_lock_is_read():
    """Windows refuses both while a file is open, and Wine does not."""
    moved, read = [], []

    def watch(action, path):
        moved.extend([Path(path).is_dir()] * (action == "move"))
        read.extend([path] * (action == "read"))

    fake_archive("data")
    cifar = "data.source=cifar10", "training.batch_size=30"
    with ruled_by(watch):
        halted("step 4 SIGTERM", *cifar)
        run(*OUT, *cifar)
    assert set(moved) == {False}
    assert [path for path in read if path.endswith(".lock")] == []


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows makes one process wait for another's open file")
def test_a_brief_hold_is_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(files, "RETRY_DELAYS", USUAL_PAUSES)
    with held("backup", write("summary.json", "old"), seconds=0.2):
        files.write_latest(Path("summary.json"), b"new")
    assert names(".") == ["summary.json"]
    assert Path("summary.json").read_text() == "new"
    assert caplog.text == ""
    with new_mailbox() as mailbox:
        mailbox.post(f"{OUTCOME}.0", "done")
        with held("backup", mailbox.path / f"{OUTCOME}.0", seconds=0.2):
            assert mailbox.by_rank(OUTCOME) == {0: "done"}
        with held("viewer", mailbox.path / f"{OUTCOME}.0", seconds=0.2):
            mailbox.clear_attempt()
        assert mailbox.by_rank(OUTCOME) == {}


def test_a_damaged_cache_that_another_job_has_mapped_is_made_again_beside_it():
    pixels, _ = fake_cifar("data")
    cifar_pixels()
    (index,) = Path("cache").glob("*/index.json")
    index.unlink()
    with held("map", index.with_name("train-pixels.npy")):
        assert np.array_equal(cifar_pixels(), pixels)
    before = contents("cache")
    assert np.array_equal(cifar_pixels(), pixels)
    assert contents("cache") == before


def test_an_archive_that_cannot_be_read_is_not_taken_for_damaged():
    archive = fake_archive("data")
    with held("backup", archive), pytest.raises(InputError, match="close the program that holds it"):
        cifar_pixels()
    assert names("data") == [archive.name]


def test_half_an_archive_that_is_held_is_downloaded_to_the_cache(server):  # noqa: F811
    half = write(f"data/{NAME}")
    half.write_bytes(server.archive[:9000])
    with held("viewer", half):
        for _ in range(2):
            assert len(fetch(server, "good").splits["train"].rows) == 100
    assert server.asked == ["good"]
    assert Path("cache", NAME).read_bytes() == server.archive


def test_a_download_that_a_scanner_keeps_is_not_lost(server):  # noqa: F811
    def scanner(action, path):
        if action == "move" and f".{NAME}.partial{os.sep}" in path:
            refuse(path)

    with ruled_by(scanner):
        fetch(server, "good", "down")
    assert server.asked == ["good"]
    assert Path("data", NAME).read_bytes() == server.archive


def test_a_fallback_keeps_the_case_and_the_class_of_its_path():
    class Prefixed(PureWindowsPath):
        pass

    for path in PureWindowsPath("a/x.json"), PureWindowsPath("A/x.json"), Prefixed("A/x.json"):
        fallback = files._fallback(path)
        assert (type(fallback), fallback.parts) == (type(path), (path.parts[0], "x.new.json"))
