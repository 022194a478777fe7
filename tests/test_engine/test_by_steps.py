"""Validation every so many steps, and what callbacks add to the logs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from framework import train
from support import HALT, NOISY, assert_same_run, checkpoint, config_of, halted, logged, read_lines, run

# Six steps an epoch.
BY_STEPS = *NOISY, "training.epochs=3", "training.validate_every_steps=4"


def steps_with(summary, name):
    return [line["step"] for line in read_lines(Path(summary["run_dir"], "metrics.jsonl")) if name in line]


def test_it_validates_by_steps_and_at_the_end_and_changes_no_weight(capsys):
    events = []
    summary = train(config_of(*BY_STEPS), callbacks=[lambda event: events.append((event.name, event.step))])
    assert steps_with(summary, "val/loss") == [4, 8, 12, 16, 18]
    assert [step for name, step in events if name == "validation"] == [4, 8, 12, 16, 18]
    assert [step for name, step in events if name == "epoch_end"] == [6, 12, 18]
    assert "epoch 2/3, step 8  " in capsys.readouterr().out
    assert summary["weights_sha256"] == run(*NOISY, "training.epochs=3")["weights_sha256"]


def test_workers_change_nothing():
    workers = [f"training.platform_settings.{name}.num_workers=2" for name in ("linux", "windows", "macos")]
    assert_same_run(run(*BY_STEPS, *workers), run(*BY_STEPS))


def test_the_best_checkpoint_and_early_stopping_follow_it():
    stopping = (
        "training.early_stopping={patience: 2}",
        "training.monitor=val/loss",
        "training.monitor_mode=max",
    )
    summary = run("training.validate_every_steps=3", *stopping)
    assert summary["steps"] == 9
    assert summary["stopped_early"] == "val/loss has not improved for 2 validation(s)"
    assert checkpoint(summary, "best")["step"] == 3
    assert summary["metrics"]["val/loss"] == logged(summary, "val/loss")[0]


@pytest.mark.parametrize(
    "order",
    [
        "step 4 SIGINT",
        "step 5 SIGINT",
        "step 6 SIGINT",
        "step 12 SIGINT",
        "step 13 crash",
        "epoch_end 6 crash",
    ],
)
def test_a_resume_is_exact(order):
    settings = *BY_STEPS, "training.early_stopping={patience: 9}"
    halted(order, *settings)
    assert_same_run(run(HALT, "run.dir=out", *settings), run(HALT, *settings))


class Logs:
    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def on_step(self, event):
        event.run.log({"mine/step": event.step})
        if event.step == self.stop_at:
            raise KeyboardInterrupt

    def on_log(self, event):
        event.run.log({"mine/line": event.step})

    def on_epoch_end(self, event):
        event.run.log({"mine/epoch": event.epoch})


def test_a_callback_logs_to_its_steps_line_or_else_a_mean_to_the_next():
    settings = *NOISY, "run.log_every_steps=4", "run.checkpoint_every_steps=1"
    summary = train(config_of(*settings), callbacks=[Logs()])
    assert steps_with(summary, "train/loss") == [4, 6, 8, 12]
    assert logged(summary, "mine/step") == [2.5, 5.5, 7.5, 10.5]
    assert logged(summary, "mine/line") == [4, 6, 8, 12]
    assert steps_with(summary, "mine/epoch") == [6, 12]

    with pytest.raises(KeyboardInterrupt):
        train(config_of(*settings, "run.dir=out"), callbacks=[Logs(stop_at=11)])
    assert_same_run(train(config_of(*settings, "run.dir=out"), callbacks=[Logs()]), summary)


@pytest.mark.parametrize(
    ("when", "metrics", "message"),
    [
        ("step", {"step": 1}, "a name that Crosstrain keeps"),
        ("step", {"train/loss": 1}, "which the run logs too"),
        ("epoch_end", {"train/lr": 1}, "which the run logs too"),
        ("step", {"note": "text"}, "Log one number"),
    ],
)
def test_what_cannot_be_logged_is_refused(when, metrics, message):
    with pytest.raises(ValueError, match=message):
        train(config_of(*NOISY), callbacks=[lambda event: event.name == when and event.run.log(metrics)])


def test_logging_at_the_end_gets_a_warning(caplog):
    train(config_of(*NOISY), callbacks=[lambda event: event.name == "end" and event.run.log({"late": 1})])
    assert "run.log() is ignored in on_end" in caplog.text


def test_an_epoch_ends_after_its_last_step_is_logged_and_validated():
    events = []
    settings = *BY_STEPS, "training.max_steps=18", "run.log_every_steps=6"
    train(
        config_of(*settings), callbacks=[lambda event: events.append((event.name, event.step, event.epoch))]
    )
    names = [(name, epoch) for name, step, epoch in events if step == 6]
    assert names == [("step", 1), ("log", 1), ("epoch_end", 1)]
    for last in 12, 18:
        names = [name for name, step, _ in events if step == last]
        assert names[:4] == ["step", "log", "validation", "epoch_end"]


@pytest.mark.parametrize("last_epoch", [1, 2])
def test_an_epoch_ends_once_though_a_callback_stops_the_run_there(last_epoch):
    ends = []

    def stop(event):
        if event.name == "epoch_end":
            ends.append(event.step)
            if event.epoch == last_epoch:
                event.run.stop()

    summary = train(config_of(*BY_STEPS, "run.log_every_steps=6"), callbacks=[stop])
    assert ends == [6, 12][:last_epoch]
    assert steps_with(summary, "val/loss")[-1] == ends[-1]


class Draws(IterableDataset):
    """A stream that draws from a generator of its own and from torch's."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        for _ in range(24):
            yield torch.rand(2), torch.tensor([self.generator.random()])


def test_validation_in_the_middle_of_a_stream_changes_no_weight():
    def weights(*settings):
        torch.manual_seed(0)
        return train(
            config_of("training.batch_size=4", *settings),
            model=nn.Sequential(nn.Dropout(), nn.Linear(2, 1)),
            data={"train": Draws(), "val": Draws()},
            task=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        )["weights_sha256"]

    assert weights("training.validate_every_steps=4") == weights()
