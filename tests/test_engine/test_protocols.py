"""The exported protocols, and how far a user's code is from `train()`."""

import json
from pathlib import Path

import pytest

from framework import Callback
from framework.engine.callbacks import CallbackList
from framework.tasks.base import members_of
from framework.tasks.builtin import Classification
from support import run, write

CODE = """
    import json
    import traceback
    from pathlib import Path

    import torch.nn.functional as F

    from framework import Callback, Event, Metric, Task


    class Samples(Metric):
        def reset(self):
            self.count = 0

        def update(self, logits, labels):
            self.count += len(labels)

        def compute(self):
            return self.count


    class Mine(Task):
        # A counter, and no method.
        step = 0

        def loss(self, model, batch):
            if model.training:
                Path("stack.json").write_text(json.dumps([frame.name for frame in traceback.extract_stack()]))
            logits = model(batch[0])
            return {"loss": F.cross_entropy(logits, batch[1]), "outputs": (logits, batch[1])}

        def metrics(self):
            return {"samples": Samples()}


    class StopAtOnce(Callback):
        def on_epoch_end(self, event: Event):
            event.run.stop("enough")


    class Idle(Callback):
        pass
"""


@pytest.fixture(autouse=True)
def _code():
    write("mine.py", CODE)


def test_the_users_loss_is_at_most_seven_frames_below_train():
    run("task.name=mine.py:Mine", "training.max_steps=1")
    stack = json.loads(Path("stack.json").read_text())
    below = stack[stack.index("train") + 1 :]
    assert below[-1] == "loss"
    assert len(below) <= 7, below


def test_classes_may_inherit_from_the_protocols():
    summary = run("task.name=mine.py:Mine", "callbacks=[{name: 'mine.py:StopAtOnce'}]", "training.epochs=3")
    assert summary["stopped_early"] == "enough"
    assert summary["epochs"] == 1
    assert summary["metrics"]["val/samples"] == summary["metrics"]["val/count"]


def test_an_inherited_method_is_no_handler():
    class Logger(Callback):
        def on_log(self, event):
            pass

    callbacks = CallbackList([Logger()])
    assert callbacks.handles("log")
    assert not callbacks.handles("step")
    with pytest.raises(ValueError, match="takes no events"):
        run("callbacks=[{name: 'mine.py:Idle'}]")


def test_optional_members_have_defaults_and_built_in_tasks_set_them():
    plain, built_in = members_of(object()), members_of(task := Classification({}, []))
    assert plain.monitor == "val/loss"
    assert plain.detailed is None
    assert not plain.has_standard_loss
    assert built_in.detailed is task
    assert built_in.has_class_labels
