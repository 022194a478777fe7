"""Bad data, a setting with no effect, weights that hardly fit and a run that diverges are all told."""

import pytest
import torch

from framework import Config, PlatformAgnosticDataLoader, train
from jobs_support import assert_close_runs, job, settings
from support import GAN, checkpoint, config_of, quick_config, read_json, run, write
from using import command, refusal

SKIP = "data.on_error=skip"


@pytest.mark.parametrize(("split", "said"), [("train", "in sample 7."), ("val", "in val sample 7,")])
def test_nan_inputs_stop_the_run_and_name_the_sample_and_the_steps_are_kept(split, said):
    chosen = *settings(nan={split: [7]}), "run.dir=out"
    told = refusal("train", quick_config(), *chosen)
    assert f"There is NaN or infinity {said}" in told
    assert "data.on_error=skip" in told
    assert checkpoint({"run_dir": "out"})["step"] > 0


def test_under_skip_they_are_left_out_at_the_cost_of_one_step(on_two):
    chosen = *settings(nan={"train": [7, 8, 30], "val": [7, 8]}), SKIP, "training.epochs=12"
    summary = run(*chosen)
    assert summary["skipped_steps"] == 1
    assert summary["metrics"]["val/count"] == 17
    assert summary["skipped_samples"]["count"] == 5
    assert_close_runs(summary, run(*chosen, "training.accumulation_steps=4"))
    assert_close_runs(summary, on_two(*chosen))


def test_a_model_that_masks_nan_trains():
    for more in [], [SKIP]:
        summary = run(*settings("Masking", nan={"train": [7], "val": [7]}), *more)
        assert summary["skipped_steps"] == 0
        assert summary["metrics"]["val/count"] == 19


def test_weights_that_hardly_fit_are_refused_unless_asked_for():
    weights = checkpoint(run(*settings()))["model"]
    torch.save({"3.bias": weights["3.bias"]}, "bias.pt")
    torch.save({**weights, "3.weight": torch.zeros(9, 8), "3.bias": torch.zeros(9)}, "other-head.pt")
    assert "model.partial_weights: true" in refusal(
        "train", quick_config(), *settings(), "model.weights=bias.pt"
    )
    assert run(*settings(), "model={weights: bias.pt, partial_weights: true}")["status"] == "finished"
    assert run(*settings(), "model.weights=other-head.pt")["status"] == "finished"


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["training.schedule={name: linear, gamma: 0.5}"], "training.schedule.gamma"),
        (["training.schedule.final_factor=0.1"], "training.schedule.final_factor"),
        (["training.averaging={name: uniform, decay: 0.9}"], "training.averaging.decay"),
        (["data.augment.crop_scale=[0.5, 1]"], "data.augment.crop_scale"),
        (["data.augment.padding=zeros"], "data.augment.padding"),
        (["model.head=0"], "model.head"),
        (["training.optimizer.bias_lr_factor=2"], "training.optimizer.bias_lr_factor"),
        ([*GAN, "training.optimizer.lr=0.5"], "training.optimizer.lr"),
        (["model={name: mobilenet_v3_small, args: {dropuot: 0.5}}"], "model.args.dropuot"),
    ],
)
def test_a_setting_with_no_effect_is_an_error_at_its_place(overrides, key):
    said = refusal("train", quick_config(), *overrides)
    assert said.startswith("argument ")
    assert f"{key} has no effect" in said


def test_an_argument_that_a_builder_takes_among_its_keywords_is_none():
    chosen = (
        "model={name: mobilenet_v3_small, args: {width_mult: 0.25, dropout: 0.1}}",
        "training.max_steps=1",
    )
    assert run(*chosen, "data.limit=20")["status"] == "finished"


def test_it_is_none_where_a_later_layer_or_a_stored_config_made_it_idle():
    base = write(
        "base.yaml", f"extends: {quick_config()}\ntraining: {{schedule: {{name: step, gamma: 0.5}}}}"
    )
    later = write("later.yaml", "extends: base.yaml\ntraining: {schedule: {name: linear}}")
    assert command("check", later).status == 0
    assert "gamma has no effect" in refusal("check", later, "training.schedule.gamma=0.2")
    assert command("train", base, "training.schedule.name=linear", "run.dir=out").status == 0
    assert command("train", "out/config.yaml").status == 0
    assert train(Config.model_validate(config_of().model_dump()))["status"] == "finished"
    crop = "data.augment={resized_crop: true, crop_scale: [0.5, 1]}", "data.augment.resized_crop=false"
    assert command("train", quick_config(), *crop, "--no-augment").status == 0


def test_a_sweep_may_make_a_setting_idle_in_some_trials():
    from framework.tools.sweep_plan import Plan

    gamma = "training.schedule.gamma=0.5,0.2"
    assert Plan(str(quick_config()), [gamma, "training.schedule.name=step,linear"], None).total == 4
    with pytest.raises(ValueError, match="gamma has no effect"):
        Plan(str(quick_config()), [gamma], None)


def test_the_verdict_says_that_a_run_diverged():
    done = command("train", "quickstart", "model.name=mlp", "training.optimizer.lr=100", "training.epochs=2")
    assert "Advice  The run diverged: train/loss went from 2." in done.out
    assert "healthy" not in done.out


def test_the_verdict_says_how_many_samples_were_skipped():
    done = command("train", quick_config(), *settings(kind="EveryFourth"), SKIP, "run.dir=out")
    assert "Advice  11 of 62 samples were skipped" in done.out
    findings = read_json("out/summary.json")["measured"]["findings"]
    # Other tests may run beside this one.
    assert [name for name in findings if name != "cpu_contention"] == ["skipped_samples"]


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=2 SLURM_PROCID=1",
        "SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
        "RANK=0 WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
        "OMPI_COMM_WORLD_SIZE=2",
    ],
)
def test_tasks_that_cannot_find_each_other_are_refused_unless_independent(variables, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert "this is one of 2 tasks" in refusal("train", quick_config())
    assert run("run.processes=1", "training.max_steps=1")["platform"]["processes"] == 1


def test_a_batch_script_is_one_task(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert run("training.max_steps=1")["status"] == "finished"


def test_a_sample_that_is_none_is_named():
    assert "Sample 13 is None." in refusal("train", quick_config(), *settings(kind="GivesNone"))
    with pytest.raises(TypeError, match="Sample 13 is None"):
        run(*settings(kind="GivesNone"), f"data.collate={job('mixing')}")


@pytest.mark.parametrize(("odd", "said"), [(None, "is None"), (torch.zeros(3), "is unlike the others")])
def test_the_loader_names_the_sample_that_cannot_be_collated(odd, said):
    samples = [odd if index == 13 else torch.zeros(2) for index in range(16)]
    with pytest.raises((TypeError, RuntimeError), match=f"Sample 13 {said}"):
        list(PlatformAgnosticDataLoader(samples, 16, num_workers=0))
