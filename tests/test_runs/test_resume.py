"""A stopped run goes on as if nothing had happened."""

import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chaos import MOMENTS, SIGNALS, chaos
from framework.engine.model_state import weights_sha256
from framework.host.system import os_name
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
    own,
    read_json,
    read_lines,
    run,
)

# Six steps in each of three epochs.
MOODY = (
    *NOISY,
    "model.args={dropout: 0.3, norm: true}",
    f"task.name={lasting('Moody')}",
    "training.epochs=3",
    "training.optimizer={name: adamw, lr: 0.02}",
    "training.schedule={name: cosine, warmup_steps: 2}",
    "run.log_every_steps=4",
)
THAW = f"callbacks=[{{name: '{lasting('Halt')}'}}, {{name: '{lasting('Thaw')}'}}]"
VARIANTS = {
    "plain": (),
    "a loss scaler": ("training.precision=fp16", "training.clip_grad_norm=1"),
    "bf16 and accumulation": (
        "training.precision=bf16",
        "training.accumulation_steps=2",
        # Or the check of the loss, which is in eval mode, would take the signal that is meant for scoring.
        "training.loss_per_micro_batch=true",
    ),
    "averaging": ("training.averaging={start: 0.3}",),
    "early stopping": ("training.early_stopping={patience: 9}", "training.monitor_mode=max"),
    "a model that scoring changes": (f"model.name={lasting('Tempered')}",),
    "an average of an annealed model": (
        f"model.name={lasting('Tempered')}",
        f"callbacks=[{{name: '{lasting('Anneal')}'}}]",
        "training.averaging={}",
    ),
    "muon": ("training.optimizer.name=muon",),
    "lbfgs": ("training.optimizer.name=lbfgs", "training.optimizer.args.max_iter=2"),
    "a stream": (f"data.source={own('stream')}", "training.batch_size=4", "training.max_steps=18"),
    "a sampler with a generator": (f"data.sampler={lasting('own_generator')}",),
    "a callback that thaws layers": (
        THAW,
        f"training.optimizer.name={lasting('head_alone')}",
        "training.optimizer.lr=null",
    ),
}


def run_through(orders, *overrides):
    halt(*orders)
    for order in orders:
        with pytest.raises(Exception if order.endswith("crash") else KeyboardInterrupt):
            run(HALT, *overrides, "run.dir=out")
    assert not Path("halt.txt").read_text()
    return run(HALT, *overrides, "run.dir=out")


@pytest.mark.full_after_first
@pytest.mark.parametrize("variant", VARIANTS)
def test_stops_and_crashes_anywhere_change_nothing(variant):
    chosen = *MOODY, *VARIANTS[variant]
    if "Tempered" in "".join(chosen):
        chosen = [override for override in chosen if not override.startswith("model.args")]
    unbroken = run(HALT, *chosen)
    orders = [
        *("step 1 SIGTERM", "step 4 SIGINT", "step 6 SIGTERM", "scoring SIGTERM"),
        # Step 3 of epoch 2, and then a crash that goes back to it.
        *("step 9 SIGTERM", "step 11 crash", "epoch_end 12 SIGINT", "step 17 crash"),
        *("epoch_end 18 crash", "epoch_end 18 SIGTERM"),
    ]
    resumed = run_through(orders, *chosen)
    assert_same_run(resumed, unbroken)
    assert [start["step"] for start in read_json("out/run.json")["starts"]] == [
        0,
        1,
        4,
        6,
        6,
        9,
        9,
        12,
        12,
        18,
        18,
    ]
    for name in "last", "best":
        ours, theirs = checkpoint(resumed, name), checkpoint(unbroken, name)
        assert weights_sha256(ours["model"]) == weights_sha256(theirs["model"])
        assert ours["scaler"] == theirs["scaler"]
        assert ours["task"] == theirs["task"]


@pytest.mark.windows
def test_a_gan_resumes_exactly():
    assert_same_run(run_through(["step 3 SIGTERM", "step 9 crash"], *GAN), run(HALT, *GAN))


def test_logs_hold_each_step_once():
    chosen = "run.log_every_steps=2", "run.checkpoint_every_steps=5"
    summary = run_through(["step 9 crash", "step 20 SIGTERM", "log 26 crash"], *chosen)
    steps = [line["step"] for line in read_lines("out/metrics.jsonl")]
    assert steps == sorted({*range(2, 27, 2), 13})
    board = EventAccumulator("out/tensorboard", purge_orphaned_data=False).Reload()
    assert [scalar.step for scalar in board.Scalars("train/loss")] == steps
    assert [one.value for one in board.Scalars("train/loss")] == pytest.approx(logged(summary, "train/loss"))


def test_lines_that_a_kill_cut_short_are_dropped():
    halted("step 15 SIGTERM")
    for file in Path("out/metrics.jsonl"), *Path("out/tensorboard").iterdir():
        file.write_bytes(file.read_bytes() + file.read_bytes()[:17])
    assert_same_run(run(HALT, "run.dir=out"), run(HALT))
    assert [one.step for one in EventAccumulator("out/tensorboard").Reload().Scalars("val/loss")] == [13, 26]


def test_a_run_that_had_decided_to_stop_early_still_does():
    chosen = "training.epochs=9", "training.early_stopping.patience=2", "training.monitor_mode=min"
    unbroken = run(HALT, *chosen)
    assert unbroken["epochs"] == 3
    assert unbroken["final_checkpoint"] == "best"
    assert_same_run(run_through(["step 30 SIGTERM", "epoch_end 39 SIGTERM"], *chosen), unbroken)


def test_platform_settings_may_change_on_the_way():
    halted("step 8 SIGTERM", *MOODY)
    workers = f"training.platform_settings.{os_name()}={{num_workers: 2, prefetch_factor: 3}}"
    assert_same_run(run(HALT, *MOODY, "run.dir=out", workers, "run.keep_checkpoints=1"), run(HALT, *MOODY))


@pytest.mark.skipif(not hasattr(signal, "SIGBREAK"), reason="only Windows has Ctrl+Break")
@pytest.mark.windows
def test_ctrl_break_saves():
    assert_same_run(run_through(["step 3 SIGBREAK"]), run(HALT))


@pytest.mark.full
def test_three_ranks_resume_bit_for_bit():
    # With three, the order of a sum matters. Each rank has its own dropout, tallies and task state.
    chosen = *MOODY, f"model.name={lasting('wide')}", "model.args={}", "run.processes=3"
    assert_same_run(run_through(["step 9 SIGTERM"], *chosen), run(HALT, *chosen))


@pytest.mark.full
def test_a_run_goes_from_one_process_to_three_to_two_and_through_fsdp():
    needs_fsdp()
    chosen = "training.optimizer.momentum=0.9", "training.epochs=3", "model.args.hidden=[400, 400]"
    one = run(HALT, *chosen)
    halted("step 5 SIGTERM", *chosen)
    halted("step 17 SIGTERM", *chosen, "run.processes=3")
    halted("step 28 SIGTERM", *chosen, "run.processes=3", "run.strategy=fsdp")
    moved = run(HALT, *chosen, "run.dir=out", "run.processes=2", "training.accumulation_steps=3")
    starts = [(one["step"], one["platform"]["processes"]) for one in read_json("out/run.json")["starts"]]
    assert starts == [(0, 1), (5, 3), (17, 3), (28, 2)]
    assert moved["metrics"] == pytest.approx(one["metrics"], abs=1e-4)
    assert logged(moved, "train/loss") == pytest.approx(logged(one, "train/loss"), abs=1e-4)


@pytest.mark.full
def test_chaos():
    made = chaos(kills=5, processes=2, seed=0)
    assert {*MOMENTS, "main", "worker", "rank", *SIGNALS} <= made.keys()
