"""Whatever nn.Module and Optimizer allow trains, and goes through a kill and resume."""

import pytest
import torch
from torch import nn

from framework.config.schema import AveragingConfig
from framework.engine.averaging import WeightAverage
from framework.engine.schedules import RunLength
from framework.models.weights import set_train_mode
from jobs_support import assert_close_runs, job, killed, settings
from support import assert_same_run, checkpoint, logged, quick_config, read_lines, run
from using import command, refusal, scores_in

EMA = "training.averaging={}"
JOBS = {
    "every kind of state": settings("Stateful"),
    "every kind of state, averaged": (*settings("Stateful"), EMA),
    "a cache that grows, averaged": (*settings("Cached"), EMA),
    "a stored cache that grows, averaged": (*settings("Cached"), "model.args.persistent=true", EMA),
    "lazy layers, averaged": (*settings("lazy"), EMA),
    "bf16 weights, averaged": (*settings("in_bf16"), "training.precision=bf16", EMA),
    "bf16 weights in fp32": settings("in_bf16"),
    "a model that casts to bf16, in fp32": (*settings("Casting"), "training.precision=fp32"),
    "a task's parameter": (*settings(task="Temperature"), "training.optimizer.name=adamw"),
    "optimiser modes": settings(optimizer="ScheduleFree"),
    "optimiser modes, early stopping": (*settings(optimizer="ScheduleFree"), "training.early_stopping={}"),
    "odd optimiser state": settings(optimizer="OddState"),
    "a stream that counts its passes": (*settings(kind="CountsPasses"), "training.epochs=3"),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_run_resumes_exactly_and_evaluates_as_it_scored(name):
    for step in 3, 9:
        killed(step, *JOBS[name], "run.dir=out")
    resumed = run(*JOBS[name], "run.dir=out")
    assert_same_run(resumed, run(*JOBS[name]))
    # What is in no state_dict can't be in the weights that a run hands over.
    if "every kind" not in name:
        scores = command("evaluate", "out", "--split", "val", "--json").json["metrics"]
        assert scores == pytest.approx(scores_in(resumed, "val"))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torchscript_resumes_to_rounding_as_it_optimises_itself_after_its_first_calls():
    chosen = *settings("scripted"), EMA
    killed(5, *chosen, "run.dir=out")
    assert_close_runs(run(*chosen, "run.dir=out"), run(*chosen), tolerance=1e-6)


def test_a_pretrained_part_trains_in_train_mode_and_what_was_frozen_stays_so():
    run(*settings("Wrapping"), f"callbacks=[{{name: '{job('NoteModes')}'}}]")
    modes = read_lines("modes-0.jsonl")
    assert modes == [["backbone", "backbone.0", "backbone.1", "norm"]] * 12


def test_a_frozen_backbone_under_a_new_head_stays_in_eval_mode():
    backbone = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Dropout(), nn.Linear(2, 2)).eval()
    set_train_mode(model)
    assert [layer.training for layer in model.modules()] == [True, False, False, False, True, True]


def test_it_wakes_once_a_callback_unfreezes_it():
    run(
        *settings("frozen_under_a_head"),
        f"callbacks=[{{name: '{job('NoteModes')}'}}, {{name: '{job('Unfreeze')}'}}]",
    )
    assert list(map(bool, read_lines("modes-0.jsonl"))) == [True] * 6 + [False] * 6


def test_a_models_own_train_has_the_last_word():
    class WithTeacher(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model = WithTeacher(nn.Linear(2, 2), nn.Linear(2, 2)).train()
    set_train_mode(model)
    assert [layer.training for layer in model] == [False, True]


def test_a_tasks_temperature_trains_and_its_teacher_does_not():
    summary = run(*settings(task="Temperature"))
    assert list(checkpoint(summary)["task_weights"]) == ["log_scale"]
    assert logged(summary, "val/scale")[-1] != pytest.approx(1, abs=0.01)


def test_a_tasks_layer_that_would_never_train_is_refused():
    said = refusal("train", quick_config(), *settings(task="WithHead"))
    assert "holds head.weight, which requires a gradient, but is in no optimiser" in said


def test_the_average_of_bf16_weights_follows_them():
    model = nn.Linear(1, 1, dtype=torch.bfloat16)
    average = WeightAverage(model, AveragingConfig(), RunLength(None, None))
    nn.init.ones_(model.weight)
    average.begin(10_000)
    nn.init.constant_(model.weight, 1.25)
    for step in range(1, 1001):
        average.update(step)
    assert average.model.weight.item() == pytest.approx(1.25 - 0.25 * 0.999**1000, abs=0.005)


def test_the_average_follows_a_layer_that_a_callback_adds():
    summary = run(*settings(), EMA, f"callbacks=[{{name: '{job('Grow')}'}}]")
    assert "4.weight" in checkpoint(summary)["model"]


def test_an_optimiser_with_modes_saves_the_weights_of_eval_mode():
    saved = checkpoint(run(*settings(optimizer="ScheduleFree")))
    z, y = saved["optimizers"]["0"]["state"][0]["z"], saved["train_mode_weights"][0]
    torch.testing.assert_close(saved["model"]["0.weight"], (y - 0.1 * z) / 0.9)
    assert not torch.allclose(y, z)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float32")]
)
def test_the_header_says_what_runs(precision, dtype):
    done = command(
        "train", quick_config(), *settings("in_bf16"), f"training.precision={precision}", "run.dir=out"
    )
    assert f"in {precision}:" in done.out
    assert ("parameters in bfloat16" in done.out) == (dtype == "bfloat16")
    assert checkpoint({"run_dir": "out"})["model"]["0.weight"].dtype is getattr(torch, dtype)
