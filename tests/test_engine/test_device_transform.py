"""`data.device_transform`, and the uint8 batches of built-in sources, as far as a CPU shows them."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from data_support import ARRAYS, AUGMENTED, CPU, HERE, PHOTOS, assert_same, fed, photos, save_images
from framework import evaluate, export, make_loader, predict, train
from framework.engine.device_transform import DeviceTransform
from framework.engine.prefetch import DeviceLoader
from framework.runs.loaders import loader_arguments, source_of
from jobs_support import assert_close_runs
from support import (
    HALT,
    PROJECT,
    assert_same_run,
    config_of,
    halted,
    on_device,
    quick_config,
    read_json,
    run,
)
from using import command, on_photos, predicted, refusal, scores_in

BASE = "training.batch_size=8", "model.args.num_classes=3"
IN_TWO = "training.accumulation_steps=2"
READY = *BASE, f"data.source={on_device('ready')}"


def raw(name):
    return *BASE, f"data.source={on_device('raw')}", f"data.device_transform={on_device(name)}"


@pytest.mark.parametrize(
    "changes",
    [
        ARRAYS,
        (*ARRAYS, AUGMENTED, "data.augment.mixup=1", "data.augment.cutmix=1"),
        (*PHOTOS, "data.augment={erasing: 0.5, cutout: 20, cutmix: 1}"),
    ],
)
def test_the_loader_for_a_gpu_leaves_uint8_of_which_the_same_batches_are_made(changes):
    save_images()
    photos(4)
    config = config_of(
        *changes, f"{HERE}.on_device=false", f"{HERE}.pin_memory=false", f"{HERE}.num_workers=0"
    )
    arguments = loader_arguments(config, source_of(config), "train", cuda=True)
    loader = DeviceLoader(DeviceTransform(config, CPU), "train", **arguments)
    assert {part.batch[0].dtype for part in loader.as_loaded()} == {torch.uint8}
    assert_same(fed(loader), list(make_loader(config)))


@pytest.mark.parametrize("name", ["normalise", "Normalise"])
def test_normalising_there_gives_the_run_of_normalised_data(name):
    summary = run(*raw(name), "model.args.num_classes=null", "run.dir=out", "run.debug=true")
    assert_same_run(summary, run(*READY))
    assert evaluate("out")["metrics"] == scores_in(summary, "test")
    assert next(iter(make_loader(config_of(*raw(name)))))[0].dtype == torch.uint8
    assert read_json("out/exhibits.json")["batch"]["fields"][0]["dtype"] == "float32"
    assert list(Path("out/source").rglob("on_device.py"))


def test_one_that_draws_nothing_is_free_of_the_split():
    split = run(*raw("Normalise"), IN_TWO)
    assert_close_runs(split, run(*READY))
    assert split["micro_batches"] == {}


@pytest.mark.full_after_first
@pytest.mark.parametrize("name", ["Noisy", "noisy"])
def test_augmentation_is_for_training_alone_and_exact_through_a_resume(name, caplog):
    whole = run(*raw(name), HALT)
    assert whole["weights_sha256"] != run(*READY)["weights_sha256"]
    halted("step 7 SIGINT", *raw(name))
    assert "another split of its batches" in refusal("train", "--resume", "run.dir=out", IN_TWO)
    assert_same_run(run(*raw(name), HALT, "run.dir=out", resume=True), whole)
    plain = evaluate("out", f"data.device_transform={on_device('normalise')}")
    assert plain["metrics"] == scores_in(whole, "test")
    assert "in evaluation too" not in caplog.text


def test_each_step_and_epoch_draws_anew_and_the_models_draws_stay():
    drawn = []

    def drawing(batch, training):
        drawn.extend(torch.rand(int(training)).tolist())
        return batch

    settings = {"extends": str(quick_config()), "model": {"name": on_device("dropping"), "args": {}}}
    summary = train({**settings, "data": {"device_transform": drawing}})
    assert len(set(drawn[-summary["steps"] :])) == summary["steps"] > 20
    assert summary["weights_sha256"] == train(settings)["weights_sha256"]


@pytest.mark.full
def test_with_draws_the_split_is_part_of_the_experiment(on_two):
    ranks, accumulated = on_two(*raw("Noisy")), run(*raw("Noisy"), IN_TWO)
    assert ranks["micro_batches"] == {"the random draws of data.device_transform": 2}
    assert_close_runs(ranks, accumulated)


def test_a_mean_over_the_batch_is_found_out(caplog):
    assert run(*raw("by_the_batch"), IN_TWO)["micro_batches"] == {"loss": 2}
    assert "The cause may be in data.device_transform" in caplog.text


def test_draws_in_evaluation_are_warned_of_and_repeat(caplog):
    summary = run(*raw("always_noisy"), "run.dir=out")
    assert "draws random numbers in evaluation too" in caplog.text
    assert evaluate("out")["metrics"] == scores_in(summary, "test")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Running", "changes from call to call"),
        ("Counting", "changes from call to call"),
        ("unseeded", "changes from call to call"),
        ("Learning", "the parameter gain, which would not be trained"),
        ("forgetful", "returned None"),
        ("with_size", "does not fit with_size"),
    ],
)
def test_what_would_silently_change_the_result_is_refused(name, said):
    assert said in refusal("train", quick_config(), *raw(name), IN_TWO)


def test_nan_that_it_makes_is_traced_to_its_sample_and_replayed():
    assert "NaN or infinity in sample 7." in refusal("train", quick_config(), *raw("spoilt"), "run.dir=out")
    done = command("replay", "out", "--step", read_json("out/summary.json")["steps"] + 1)
    assert (done.status, "sample 7" in done.err) == (1, True), done.err
    assert run(*raw("spoilt"), "data.on_error=skip")["skipped_samples"]["names"] == ["train sample 7"]


@pytest.mark.full
def test_profile_times_it():
    assert "device transform" in command("profile", quick_config(), *raw("Noisy")).out


def test_predict_gives_the_model_what_it_was_trained_on_and_export_refuses():
    on_photos(
        f"data.device_transform={on_device('Projecting')}", "data.val_fraction=0", "data.test_fraction=0"
    )
    lines = predict("out", Path("photos"), probabilities=True)
    losses = [-np.log(one["probabilities"][Path(one["file"]).parent.name]) for one in lines]
    assert np.mean(losses) == pytest.approx(evaluate("out", split="train")["metrics"]["train/loss"], abs=1e-4)
    assert "Nothing was written" in refusal("export", "out", "--format", "pt2")


def test_augmentation_alone_does_not_stop_an_export():
    on_photos(f"data.device_transform={on_device('flipping')}", "training.max_steps=2")
    assert predicted("out", "photos/red") == predicted("out", "photos/red", "data.device_transform=null")
    assert command("export", "out", "--format", "safetensors").status == 0


def test_an_object_is_asked_for_again():
    def negated(batch):
        return -batch[0], batch[1]

    summary = train({"extends": str(quick_config()), "data": {"device_transform": negated}})
    with pytest.raises(ValueError, match=r"data\.device_transform was a Python object"):
        evaluate(summary)
    with pytest.raises(ValueError, match=r"data\.device_transform changes the inputs"):
        export(summary, device_transform=negated)
    assert evaluate(summary, device_transform=negated)["metrics"] == scores_in(summary, "test")


def test_another_users_transform_needs_trust():
    Path("theirs").mkdir()
    shutil.copy(PROJECT / "on_device.py", "theirs/steps.py")
    on_photos("data.device_transform=theirs/steps.py:flipping", "training.max_steps=2")
    for gone in "theirs", "user-cache":
        shutil.rmtree(gone)
    del sys.modules["steps"]
    for arguments in ("evaluate", "out"), ("predict", "out", "photos"), ("export", "out"):
        assert "data.device_transform: theirs/steps.py:flipping" in refusal(*arguments)
    assert command("predict", "out", "photos", "--trust").status == 0
