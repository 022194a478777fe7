"""Models, tasks and callbacks that are valid torch, but not the usual kind."""

import pytest
from torch import nn
from torch.optim import SGD

from framework.engine.schedules import LRScheduler
from framework.host.errors import InputError, RunError
from support import NOISY, checkpoint, logged, run, write

CODE = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    def lazy(): return nn.LazyLinear(3)
    def normed(): return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)))
    def frozen_norm(): return nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 3))
    def all_in_eval(): return frozen_norm().eval()
    def poisoned(): return lambda event: event.run.model.layers[1].running_var.fill_(torch.inf)

    class Versioned(nn.Linear):
        _version = 7
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 7
            super()._load_from_state_dict(state, prefix, metadata, *rest)
    def versioned(): return Versioned(4, 3)

    class Telling(nn.Module):
        def __init__(self, name="mode"):
            super().__init__()
            self.step, self.name = 0, name
        def loss(self, model, batch):
            bias = model.layers[0].bias[0]
            extras = {"view": bias, "copy": bias.clone(), self.name: float(self.training)}
            return {"loss": F.cross_entropy(model(batch[0]), batch[1]), **extras}

    class NeedsAll:
        def reset(self): self.seen = 0
        def update(self, labels): self.seen += len(labels)
        def compute(self):
            assert self.seen == 20
            return {"auc": 0.5}
    class Whole:
        def metrics(self): return {"curve": NeedsAll()}
        def loss(self, model, batch):
            return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "outputs": (batch[1],)}
"""


@pytest.fixture(autouse=True)
def _code(_own_folder):
    write("mine.py", CODE)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", ["lazy", "normed"])
def test_these_can_be_averaged(name):
    saved = checkpoint(run(*NOISY, f"model.name=mine.py:{name}", "training.averaging={}"))
    live = saved["averaging"]["live_model"]
    assert not any(weight.equal(live[name]) for name, weight in saved["model"].items())


@pytest.mark.parametrize(("name", "updates"), [("frozen_norm", 0), ("all_in_eval", 12)])
def test_a_layer_that_was_put_in_eval_mode_stays_there(name, updates):
    assert checkpoint(run(*NOISY, f"model.name=mine.py:{name}"))["model"]["0.num_batches_tracked"] == updates


def test_a_checkpoint_keeps_the_versions_of_its_layers():
    summary = run(*NOISY, "model.name=mine.py:versioned", "training.early_stopping={}")
    assert checkpoint(summary)["model"]._metadata == {"": {"version": 7}}


def test_poisoned_statistics_are_not_saved():
    with pytest.raises(RunError, match="not finite"):
        run(*NOISY, "model.args.norm=true", "callbacks=[{name: mine.py:poisoned}]")


def test_a_task_may_be_a_module_and_return_weights():
    summary = run(*NOISY, "task.name=mine.py:Telling")
    assert logged(summary, "train/view") == logged(summary, "train/copy")
    assert logged(summary, "train/mode") == [1, 1, 1]
    assert logged(summary, "val/mode") == [0, 0]


@pytest.mark.parametrize("name", ["lr", "_weight"])
def test_names_that_are_kept_are_refused(name):
    with pytest.raises(InputError, match="Rename it"):
        run(*NOISY, "task.name=mine.py:Telling", f"task.args.name={name}")


def test_a_metric_is_computed_on_the_whole_split_alone():
    summary = run(
        *NOISY, "data.args={val: 20, test: 20}", "task.name=mine.py:Whole", "training.monitor=val/curve/auc"
    )
    assert summary["monitor"]["best"] == 0.5


def test_batch_norm_takes_one_image_where_it_can():
    one_image = "model.name=convnet", "training.batch_size=1", "training.max_steps=2"
    assert run(*one_image, "model.args.widths=[8]")["steps"] == 2
    with pytest.raises(InputError, match="BatchNorm would get a single sample"):
        run(*one_image, "model.args.widths=[8, 8]")


def test_the_schedule_goes_on_from_a_rate_set_by_hand_and_covers_new_groups():
    layer = nn.Linear(1, 1)
    optimizer = SGD([layer.weight], lr=8)
    rates = LRScheduler([optimizer], lambda step: 0.5**step)
    rates.set(1)
    optimizer.param_groups[0]["lr"] *= 10
    optimizer.add_param_group({"params": [layer.bias], "lr": 4})
    rates.set(2)
    assert [group["lr"] for group in optimizer.param_groups] == [20, 1]
