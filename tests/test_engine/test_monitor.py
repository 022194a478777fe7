"""Which way is better."""

import pytest

from framework.config.schema import TrainingConfig
from framework.engine.callbacks import Monitor
from framework.host.errors import InputError
from support import GAN, checkpoint, run


def prefers_higher(monitor):
    monitor.observe({monitor.name: 1.0}, step=1)
    return monitor.observe({monitor.name: 2.0}, step=2)


def named(name):
    return Monitor(TrainingConfig(monitor=f"val/{name}"), None, {}, has_val=True)


@pytest.mark.parametrize(
    ("name", "higher"),
    [
        ("terrain_iou", True),
        ("mIoU", True),
        ("acc5", True),
        ("dice_loss", False),
        ("top1/error", False),
        ("lossD", False),
        ("top1acc", True),
        ("MeanAccuracy", True),
        ("f1score", True),
        ("gloss_accuracy", True),
    ],
)
def test_the_direction_comes_from_whole_words(name, higher):
    assert prefers_higher(named(name)) == higher


@pytest.mark.parametrize("name", ["terrain", "dice_error", "accel"])
def test_a_name_that_does_not_tell_is_refused(name):
    with pytest.raises(InputError, match="monitor_mode"):
        prefers_higher(named(name))


def test_the_training_loss_that_stands_in_is_always_minimised():
    assert not prefers_higher(Monitor(TrainingConfig(monitor_mode="max"), None, {}, has_val=False))


def test_a_metric_that_a_users_task_lacks_does_not_cost_the_epoch():
    with pytest.raises(InputError, match="does not give"):
        run(*GAN, "training.monitor=val/accuracy", "run.dir=out")
    assert checkpoint({"run_dir": "out"})["epoch"] == 1
