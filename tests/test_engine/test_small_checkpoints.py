"""run.checkpoint_weights=trainable leaves the frozen weights out of checkpoints."""

from pathlib import Path

import pytest
import torch
from torch import nn

from framework import train
from framework.engine.checkpoint import read_checkpoint
from framework.engine.model_state import weights_sha256
from support import assert_same_run, checkpoint, config_of, needs_fsdp

SMALL = "run.checkpoint_weights=trainable", "run.checkpoint_every_steps=1"


def adapted(seed=0):
    torch.manual_seed(seed)
    frozen = nn.Linear(64, 512), nn.Linear(512, 512), nn.BatchNorm1d(512)
    return nn.Sequential(nn.Flatten(), *(layer.requires_grad_(False) for layer in frozen), nn.Linear(512, 10))


class Changes:
    """Unfreezes a layer after the first epoch, and may edit another behind autograd's back."""

    def __init__(self, stop_at=None, edits=False):
        self.stop_at, self.edits = stop_at, edits

    def on_step(self, event):
        if event.step == 15:
            event.run.model[1].requires_grad_(True)
        if event.step == 3 and self.edits:
            event.run.model[2].weight.data *= 0.5
        if event.step == self.stop_at:
            raise KeyboardInterrupt


def stored(weights):
    return {name for name, value in weights.items() if isinstance(value, torch.Tensor)}


def test_it_stores_what_trains_and_the_result_is_the_same():
    small, whole = (train(config_of(*settings), model=adapted()) for settings in (SMALL, ()))
    assert_same_run(small, whole)
    assert stored(checkpoint(whole)["model"]) - stored(checkpoint(small)["model"]) == {"1.weight", "2.weight"}
    sizes = [Path(one["run_dir"], "checkpoints/last.pt").stat().st_size for one in (small, whole)]
    assert sizes[0] < sizes[1] / 10


@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        ["training.averaging={}"],
        # The best step is the first epoch's last, from before a layer is unfrozen.
        ["training.early_stopping={}", "training.monitor=val/loss", "training.monitor_mode=max"],
    ],
)
def test_a_resume_is_exact_whatever_has_changed_since_the_model_was_built(settings, edits):
    config = config_of(*SMALL, *settings, "run.dir=out")
    with pytest.raises(KeyboardInterrupt):
        train(config, model=adapted(), callbacks=[Changes(20, edits)])
    resumed = train(config, model=adapted(), callbacks=[Changes(edits=edits)])
    assert_same_run(resumed, train(config_of(*settings), model=adapted(), callbacks=[Changes(edits=edits)]))

    train(config, model=(fresh := adapted()), callbacks=[Changes()])
    assert weights_sha256(fresh.state_dict()) == resumed["weights_sha256"]


def test_other_frozen_weights_are_refused():
    config = config_of(*SMALL, "run.dir=out")
    with pytest.raises(KeyboardInterrupt):
        train(config, model=adapted(), callbacks=[Changes(5)])
    with pytest.raises(ValueError, match=r"leaves out the frozen weights.*another 1\.weight"):
        train(config, model=adapted(seed=1), callbacks=[Changes()])


def test_a_built_in_model_reads_its_first_weights_again():
    torch.save(checkpoint(train(config_of("model.args.hidden=[128]")))["model"], "first.pt")
    settings = "model.args.hidden=[128]", "model.weights=first.pt", "model.freeze_backbone=true"
    unbroken = train(config_of(*settings))
    train(config_of(*settings, *SMALL, "run.dir=out", "training.epochs=1"))
    resumed = train(config_of(*settings, *SMALL, "run.dir=out"))
    assert "1.weight" not in stored(checkpoint(resumed)["model"])
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.full
def test_a_sharded_model_resumes():
    needs_fsdp()
    sharded = *SMALL, "run.processes=2", "run.strategy=fsdp", "run.dir=out"
    train(config_of(*sharded, "training.epochs=1"), model=adapted())
    resumed = train(config_of(*sharded), model=adapted())
    assert "2.weight" not in stored(checkpoint(resumed)["model"])
    alone = train(config_of(), model=adapted())
    assert resumed["metrics"]["test/loss"] == pytest.approx(alone["metrics"]["test/loss"], abs=1e-4)


class FailsInValidation:
    def __init__(self, edits=None):
        self.edits = edits

    def on_validation(self, event):
        if self.edits is not None and event.epoch == 2:
            event.run.model[2].weight.data += self.edits
            raise KeyError

    def state_dict(self):
        return {"empty": b""}

    def load_state_dict(self, state):
        assert state == {"empty": b""}


@pytest.mark.parametrize(("edits", "saved_step"), [(0, 26), (1, 13)])
def test_a_large_model_is_saved_with_no_copy_and_never_half_changed(edits, saved_step, monkeypatch):
    unbroken = train(config_of(), model=adapted(), callbacks=[FailsInValidation()])
    monkeypatch.setattr("framework.engine.checkpoint.MAX_BYTES_COPIED_ON_CPU", 0)
    with pytest.raises(KeyError):
        train(config_of("run.dir=out"), model=adapted(), callbacks=[FailsInValidation(edits)])
    assert read_checkpoint(Path("out/checkpoints/last.pt"))["step"] == saved_step
    assert_same_run(
        train(config_of("run.dir=out"), model=adapted(), callbacks=[FailsInValidation()]), unbroken
    )


def test_the_model_gets_the_best_average_though_a_layer_has_trained_since():
    best_first = "training.early_stopping={}", "training.monitor=val/loss", "training.monitor_mode=max"
    model = adapted()
    summary = train(
        config_of(*SMALL, *best_first, "training.averaging={}"), model=model, callbacks=[Changes()]
    )
    assert weights_sha256(model.state_dict()) == summary["weights_sha256"]


def test_a_given_model_gets_the_frozen_weights_of_its_file_from_a_finished_run():
    torch.save(adapted(seed=1).state_dict(), "first.pt")
    config = config_of(*SMALL, "model.weights=first.pt", "run.dir=out", "training.epochs=1")
    summary = train(config, model=adapted())
    train(config, model=(fresh := adapted()))
    assert weights_sha256(fresh.state_dict()) == summary["weights_sha256"]
