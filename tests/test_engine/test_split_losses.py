"""A batch's loss and gradient are the same however it is split, or the run says that they are not."""

import json
import shutil

import pytest
import torch

from framework.engine.model_state import freeze_task
from framework.runs import build
from jobs_support import assert_close_runs, job, killed, settings
from support import ROOT, assert_same_run, checkpoint, logged, quick_config, read_json, run, write
from using import command, refusal

IN_FOUR = "training.accumulation_steps=4"
COUNTED = {
    "built in": settings(ignored=0.6),
    "smoothed": (*settings(ignored=0.6), "task.args.label_smoothing=0.1"),
    "tokens": settings(task="Tokens", ignored=0.6),
    "class weights": settings(task="ClassWeights"),
    "a loss for each sample": settings(task="Unreduced"),
    "whole batches empty": (*settings(task="Tokens", ignored=0.85), "training.optimizer.momentum=0.9"),
    "clipped": (*settings(task="ClassWeights", ignored=0.3), "training.clip_grad_norm=0.1"),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_loss_with_a_count_is_exact_under_accumulation_and_ranks(name, on_two):
    chosen = *COUNTED[name], "run.log_every_steps=2"
    whole = run(*chosen)
    assert whole["skipped_steps"] == 0
    for split in run(*chosen, IN_FOUR), on_two(*chosen), on_two(*chosen, "training.accumulation_steps=3"):
        assert_close_runs(split, whole)
        assert logged(split, "train/loss") == pytest.approx(logged(whole, "train/loss"), abs=1e-5)
        assert split["micro_batches"] == {}


def test_the_count_gives_the_gradient_of_plain_pytorch():
    from jobs import mlp, table

    summary = run(*settings(task="ClassWeights"), "training={batch_size: 43, epochs: 1}", IN_FOUR)
    torch.manual_seed(0)
    model, (inputs, labels) = mlp(), table()
    torch.nn.functional.cross_entropy(model(inputs), labels, torch.tensor([1.0, 3.0, 7.0])).backward()
    expected = {name: one.detach() - 0.1 * one.grad for name, one in model.named_parameters()}
    torch.testing.assert_close(dict(checkpoint(summary)["model"]), expected)


@pytest.fixture(autouse=True)
def _jobs_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "project")


def test_a_run_whose_every_label_is_ignored_fails():
    with pytest.raises(RuntimeError, match="counted nothing in any step"):
        run(*settings(ignored=1.0))


def test_ignored_labels_are_in_no_figure():
    summary = run(*settings(ignored=0.5), "run.dir=out")
    confusion = read_json("out/scores.json")["val"]["confusion"]
    right, count = (
        sum(row.get(n, 0) for n, row in confusion.items()),
        sum(sum(row.values()) for row in confusion.values()),
    )
    assert 0 < count < 19
    assert summary["metrics"]["val/count"] == count
    assert summary["metrics"]["val/accuracy"] == pytest.approx(right / count)


UNSPLITTABLE = {
    "class weights": (*settings(task="ClassWeights"), "task.args.counts=false"),
    "a rare class": (
        *settings(task="ClassWeights"),
        "task.args.counts=false",
        f"data.source={job('rare_class')}",
    ),
    "ignored labels": settings(task="Mean", ignored=0.3),
    "with dropout": (*settings(task="Mean", ignored=0.3), "model.args.dropout=0.5"),
    "masked by the collate": (*settings(task="Mean"), f"data.collate={job('masking')}"),
    "sum": settings(task="Sum"),
    "contrastive": settings(task="Contrastive"),
    "of a stream": settings(task="Sum", kind="Shuffled"),
}


@pytest.mark.parametrize("name", UNSPLITTABLE)
def test_a_loss_that_does_not_split_is_refused_with_the_ways_out(name):
    said = refusal("train", quick_config(), *UNSPLITTABLE[name], IN_FOUR)
    assert "would change with the number of processes and accumulation steps" in said
    assert all(way in said for way in ('"count"', "run.processes=1", "training.loss_per_micro_batch=true"))


def test_it_is_refused_on_ranks_too_unless_it_gathers_their_samples_itself(on_two):
    with pytest.raises(ValueError, match="would change with the number of processes"):
        on_two(*settings(task="Contrastive"))
    assert on_two(*settings(task="Gathering"), "training.batch_size=4")["status"] == "finished"


ORDINARY = {
    "dropout": (*settings(task="Mean"), "model.args.dropout=0.5"),
    "BatchNorm": (*settings("Normed", "Mean"), "training.batch_size=16"),
    "noise": settings(task="Noise"),
    "MixUp": settings(task="MixUp"),
    "MixUp in the collate": (*settings(task="Mean"), f"data.collate={job('mixing')}"),
    "bf16": (*settings("in_bf16", "Mean"), "training.precision=bf16"),
    "state": settings("Stateful", "Counting", kind="CountsPasses"),
    "state beside a lock": settings(task="Locking"),
    "augmented": settings("Cached", "Mean", kind="Augmented"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_job_is_not_refused_and_the_check_changes_no_result(name):
    checked = run(*ORDINARY[name], IN_FOUR)
    assert list(checked["micro_batches"]) == {"BatchNorm": ["BatchNorm"], "state": ["buffers"]}.get(name, [])
    assert_same_run(checked, run(*ORDINARY[name], IN_FOUR, "training.loss_per_micro_batch=true"))


@pytest.mark.parametrize(
    ("chosen", "what"),
    [
        ((*settings(task="Contrastive"), "training.loss_per_micro_batch=true"), "loss"),
        (settings(task="WrongCount"), "loss"),
        ((*settings(task="NoisyWeights"), "task.args.counts=false"), "loss"),
        ((*settings(task="Mean", kind="FromGenerator"), "training.max_steps=8"), "loss"),
        (settings("spectral"), "buffers"),
        ((*settings("Normed"), "training.batch_size=16"), "BatchNorm"),
    ],
)
def test_a_split_that_decides_the_result_is_shown_recorded_and_compared(chosen, what):
    killed(5, *chosen, IN_FOUR, "run.dir=out")
    assert read_json("out/run.json")["starts"][0]["micro_batches"] == {what: 4}
    again = "train", quick_config(), *chosen, "run.dir=out"
    assert f"micro-batches for {what}: 4 before, 1 now" in refusal(*again)
    done = command(*again, "training.accumulation_steps=2", "--allow-changes")
    assert f"Split   2 micro-batches for {what}" in done.out
    assert read_json("out/run.json")["starts"][1]["changes"][0].startswith(f"micro-batches for {what}")


def as_format_1_first_stored_it(folder):
    """Without what later releases have added."""
    record = read_json(f"{folder}/run.json")
    saved = torch.load(f"{folder}/checkpoints/last.pt", weights_only=True)
    shutil.rmtree(f"{folder}/checkpoints")
    for one in record, saved:
        for name in "sync_batch_norm", "loss_per_micro_batch":
            del one["settings"]["training"][name]
    del saved["micro_batches"], saved["task_weights"], saved["train_mode_weights"]
    write(f"{folder}/checkpoints/.keep")
    torch.save(saved, f"{folder}/checkpoints/last.pt")
    write(f"{folder}/run.json", json.dumps(record))


def test_a_run_from_before_these_settings_resumes_as_it_was_trained(on_two):
    chosen = *settings("Normed", "Contrastive"), "training.epochs=2"
    as_then = "training.sync_batch_norm=false", "training.loss_per_micro_batch=true"
    on_two(*chosen, *as_then, "training.epochs=1", "run.dir=old")
    as_format_1_first_stored_it("old")
    resumed = on_two(*chosen, "run.dir=old")
    assert resumed["weights_sha256"] == on_two(*chosen, *as_then)["weights_sha256"]
    assert on_two(*chosen, "training.epochs=3", "run.dir=old")["micro_batches"] == {"BatchNorm": 2, "loss": 2}


@pytest.mark.parametrize(
    ("model", "task"), [("with_part_in_eval_mode", "Temperature"), ("mlp", "WithHead"), ("Casting", "Mean")]
)
def test_it_keeps_its_modes_and_types_too_and_its_task_stays_fixed(model, task, monkeypatch):
    chosen = *settings(model, task), "training.precision=fp32"
    with monkeypatch.context() as as_then:
        for name in "prepare_weights", "prepare_modes":
            as_then.setattr(build, name, lambda *_: None)
        as_then.setattr(build, "prepare_task", lambda task, model, _: freeze_task(task, model))
        unbroken = run(*chosen, "training.epochs=3")
        run(*chosen, "training.epochs=1", "run.dir=old")
    as_format_1_first_stored_it("old")
    for epochs in 2, 3:
        resumed = run(*chosen, f"training.epochs={epochs}", "run.dir=old")
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    scores = command("evaluate", "old", "--split", "val", "--json").json["metrics"]
    assert scores["val/loss"] == pytest.approx(unbroken["metrics"]["val/loss"])
