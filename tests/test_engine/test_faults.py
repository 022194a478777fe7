"""Numbers that are not finite, a full GPU, and ranks that disagree."""

import re
from contextlib import suppress

import pytest

from framework.host.errors import RunError
from support import (
    GAN,
    HALT,
    NOISY,
    assert_same_run,
    checkpoint,
    halt,
    halted,
    lasting,
    logged,
    needs_fsdp,
    overflowing,
    own,
    read_json,
    run,
)


def poisoned(bad):
    return *overflowing(*bad), "model.args.norm=true"


def is_finite(weights):
    return all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize(
    ("value", "more"),
    [
        ("1e35", "training.precision=fp16"),
        ("1e35", "training.accumulation_steps=2"),
        # The loss stays finite, and only the running variance overflows.
        ("1e30", "training.precision=fp32"),
        ("1e35", "training.optimizer={name: lbfgs, args: {max_iter: 2}}"),
    ],
)
def test_a_bad_batch_is_skipped_and_leaves_batch_norm_alone(value, more, caplog):
    summary = run(*poisoned([7]), f"data.args.value='{value}'", more)
    weights = checkpoint(summary)["model"]
    assert summary["steps"] == 12
    assert summary["skipped_steps"] == 2
    assert is_finite(weights)
    assert None not in [*summary["metrics"].values(), *logged(summary, "train/loss")]
    assert re.search(r"not finite in step \d+, on samples ([\d, ]*, )?7\b.*skipped \(2 of 10\)", caplog.text)
    if "precision" in more:
        assert weights["layers.1.num_batches_tracked"] == 10


def test_a_skipped_step_changes_no_weight_and_no_momentum():
    chosen = (
        *NOISY,
        f"task.name={lasting('RootOfZero')}",
        "training.optimizer.name=adam",
        "training.averaging={}",
    )
    before, after = (run(*chosen, f"training.max_steps={steps}") for steps in (2, 3))
    assert after["skipped_steps"] == 1
    assert after["weights_sha256"] == before["weights_sha256"]
    assert checkpoint(after)["optimizers"]["adam"]["state"][0]["step"] == 2


def test_past_the_budget_the_run_stops_and_names_the_samples_as_the_user_numbers_them():
    chosen = *poisoned([41]), "data.val_fraction=0.3", "training.epochs=5"
    halted("step 9 SIGTERM", *chosen, "run.max_skipped_steps=3")
    with pytest.raises(RunError, match=r"on samples ([\d, ]*, )?41\b.*\n.*run.max_skipped_steps=3"):
        run(HALT, *chosen, "run.dir=out", "run.max_skipped_steps=3")
    assert read_json("out/summary.json")["skipped_steps"] == 3
    assert checkpoint({"run_dir": "out"})["step"] == 12
    assert_same_run(run(HALT, *chosen, "run.dir=out"), run(HALT, *chosen))


def test_a_run_that_never_took_a_step_fails():
    with pytest.raises(RunError, match="not finite in any step"):
        run(*poisoned(list(range(43))), "training.epochs=1")


def test_a_task_with_its_own_step_takes_no_bad_update():
    with pytest.raises(ValueError, match="not finite in step"):
        run(*GAN, f"data.source={lasting('around_three_with_nan')}", "run.dir=out")
    assert is_finite(checkpoint({"run_dir": "out"})["model"])


@pytest.mark.full_after_first
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_ranks_bad_batch_is_skipped_by_all(strategy):
    if strategy == "fsdp":
        needs_fsdp()
    chosen = *poisoned([7, 30]), "model.args.norm=false"
    one, two = run(*chosen), run(*chosen, "run.processes=2", f"run.strategy={strategy}")
    assert two["skipped_steps"] == one["skipped_steps"] > 1
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-5)


@pytest.mark.full
def test_ranks_whose_streams_differ_in_length_are_refused_and_do_not_hang():
    # 22 samples on one rank, and 13 on the other.
    with pytest.raises(ValueError, match="gives the ranks different training samples"):
        run(*NOISY, f"data.source={lasting('uneven')}", "training.batch_size=4", "run.processes=2")


def test_a_full_gpu_names_the_accumulation_that_cures_it():
    chosen = *NOISY, f"model.name={lasting('Hungry')}", "run.dir=out"
    with pytest.raises(RunError, match=r"(?s)2\.00 GiB.*8 sample\(s\) at a time") as failure:
        run(*chosen)
    cure = re.search(r"training\.accumulation_steps=\d+", str(failure.value))[0]
    cured = run(*chosen, cure)
    assert cured["metrics"] == pytest.approx(run(*NOISY, f"model.name={own('Net')}")["metrics"], abs=1e-5)


def test_a_gradient_that_no_loss_scale_can_mend_stops_the_run():
    always = f"task={{name: '{lasting('RootOfZero')}', args: {{always: true}}}}"
    with pytest.raises(RunError, match="not finite in step 28"):
        run(*NOISY, always, "training.precision=fp16", "training.epochs=9")


def test_lbfgs_takes_back_a_step_that_goes_wrong_half_way():
    chosen = *NOISY, "training.optimizer.name=lbfgs", f"task.name={lasting('RootOfZero')}", "run.dir=out"
    halted("step 1 SIGTERM", *chosen)
    untrained = run(*NOISY, "training.optimizer.lr=0", "training.max_steps=1")
    assert read_json("out/summary.json")["weights_sha256"] == untrained["weights_sha256"]
    assert run(*chosen[:-1], "training.max_steps=2")["skipped_steps"] == 1


@pytest.mark.parametrize(("model", "batch"), [("Tempered", 8), ("lazy", 42)])
def test_buffers_of_every_kind_are_put_back(model, batch):
    bad = "data.args={bad: [6]}", f"data.source={lasting('poisoned')}", "data.on_error=skip"
    chosen = *bad, f"model.name={lasting(model)}", f"training.batch_size={batch}", "training.epochs=1"
    if model == "lazy":
        halt("step 1 SIGTERM")
    with suppress(KeyboardInterrupt):
        run(HALT, *chosen, "run.dir=out")
    saved = checkpoint({"run_dir": "out"})
    assert saved["progress"]["skipped_steps"] == 1
    assert is_finite(saved["model"])


def test_what_a_skipped_step_undoes_does_not_depend_on_where_the_run_was_resumed():
    chosen = f"data.source={lasting('poisoned')}", "data.args.bad=[7]", f"model.name={lasting('Banked')}"
    chosen += ("data.on_error=skip",)
    halted("step 1 SIGTERM", *chosen, "training.batch_size=8")
    resumed, unbroken = (
        run(HALT, *chosen, "training.batch_size=8", f"run.dir={name}") for name in ("out", "b")
    )
    assert_same_run(resumed, unbroken)
    assert resumed["skipped_steps"] == 1
