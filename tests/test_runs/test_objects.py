"""train() takes a model, datasets, a task and callbacks as Python objects."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from torchmetrics import MeanAbsoluteError

from framework import load_config, train
from framework.engine.model_state import weights_sha256
from support import config_of, crosstrain, logged, python, write


def settings(**training):
    given = {"epochs": 2, "batch_size": 8, "precision": "fp32", **training}
    return {"training": given, "run": {"device": "cpu", "threads": 1}}


def job(width=4):
    torch.manual_seed(0)
    inputs = torch.randn(40, 3)
    whole = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
    data = {"train": TensorDataset(*whole[:32]), "val": TensorDataset(*whole[32:])}
    return {"model": model, "data": data, "task": squared_error}


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


class StopAt:
    changes_result = False

    def __init__(self, step):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("averaging", [None, {}])
def test_the_model_ends_with_the_weights_that_were_scored(averaging):
    objects = job()
    summary = train(settings(averaging=averaging), **objects)
    assert weights_sha256(objects["model"].state_dict()) == summary["weights_sha256"]
    loss = squared_error(objects["model"], objects["data"]["val"][:])
    assert loss.item() == pytest.approx(summary["metrics"]["val/loss"])


def test_the_config_may_be_left_out():
    assert train(**job())["epochs"] == 10


def test_an_object_replaces_only_its_part_of_a_config():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    config = config_of()
    assert train(config, model=model)["metrics"]["test/accuracy"] > 0.8
    assert config.model.name == "mlp"


def test_a_dict_may_hold_callables_and_extend_a_file():
    sizes = []

    def collate(samples):
        sizes.append(len(samples))
        return default_collate(samples)

    write("base.yaml", "training: {epochs: 1, batch_size: 16}")
    optimizer = {"name": torch.optim.Adam, "lr": 0.5, "args": {"betas": (0.8, 0.9)}}
    training = {"optimizer": optimizer, "schedule": {"name": lambda step, total: 1 - step / total}}
    config = {"extends": "base.yaml", "data": {"collate": collate}, "training": training}
    summary = train({**config, "run": {"dir": Path("out"), "log_every_steps": 1}}, **job())
    assert 16 in sizes
    assert logged(summary, "train/lr") == [0.5, 0.25]


def test_a_script_that_runs_again_goes_on_only_if_it_names_its_run():
    unbroken = train(settings(), **job())
    config = settings()
    config["run"] |= {"dir": "out", "checkpoint_every_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        train(config, **job(), callbacks=[StopAt(6)])
    resumed = train(config, **job())
    assert resumed["starts"] == 2
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]

    finished = job()
    train(config, **finished)
    assert weights_sha256(finished["model"].state_dict()) == unbroken["weights_sha256"]
    assert train(settings(), **job())["starts"] == 1


def test_a_checkpoint_of_another_model_leaves_the_given_one_alone():
    config = settings()
    config["run"]["checkpoint_every_steps"] = 1
    with pytest.raises(KeyboardInterrupt):
        train(config, **job(), callbacks=[StopAt(6)])
    summary = train(config, **job(width=5), resume="auto")
    assert summary["weights_sha256"] == train(config, **job(width=5))["weights_sha256"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Linear}, TypeError, "model= takes the object itself"),
        ({"callbacks": [StopAt]}, TypeError, "callbacks= takes the objects themselves"),
        ({"config": "quick.yaml"}, TypeError, "pass load_config"),
        ({"config": {"training": {"learning_rate": 1}}}, ValueError, "Did you mean training.optimizer.lr"),
        ({"config": {"model": "mlp"}}, ValueError, "model must hold settings"),
        ({"config": {"model": {"args": {"width": 3}}}}, ValueError, "model.args does not fit"),
        ({"data": [1, 2]}, ValueError, 'Return {"train": dataset}'),
        ({"task": nn.MSELoss()}, ValueError, "MSELoss, which is no task"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        train(**{**job(), **copy.copy(change)})


@pytest.mark.full
def test_the_command_line_says_that_it_lacks_the_objects():
    done = crosstrain("train", Path(train(settings(), **job())["run_dir"], "config.yaml"))
    assert done.returncode == 2
    assert "data.source was a Python object" in done.stderr


SCRIPT = """
import json, sys
import torch
import factors
from framework import train
from framework.engine.model_state import weights_sha256

print("The script runs.")
factors.SCALE = 3


class Points:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        inputs = torch.randn(3)
        return inputs, inputs.sum(0, keepdim=True)


class Line(torch.nn.Linear):
    pass


def loss(model, batch):
    return factors.scaled(model(batch[0]) - batch[1]).square().mean()


torch.manual_seed(0)
model = Line(3, 1)
system = {"num_workers": int(sys.argv[2]), "start_method": "spawn"}
systems = dict.fromkeys(["linux", "windows", "macos"], system)
training = {"epochs": 1, "batch_size": 8, "precision": "fp32", "optimizer": {"lr": 0.01}}
training["platform_settings"] = systems
run = {"device": "cpu", "threads": 1, "processes": int(sys.argv[1])}
summary = train({"training": training, "run": run}, model=model, data={"train": Points()}, task=loss)
assert weights_sha256(model.state_dict()) == summary["weights_sha256"]
print(json.dumps(model.weight.flatten().tolist()))
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.full_after_first
def test_an_unguarded_script_trains_on_several_ranks_and_runs_once(workers):
    write("factors.py", "SCALE = 1\n\n\ndef scaled(values):\n    return values * SCALE\n")
    alone, together = (python(write("script.py", SCRIPT), *how) for how in [(1, 0), (2, workers)])
    assert together.returncode == 0, together.stderr
    assert together.stdout.count("The script runs.") == 1
    weights = [json.loads(done.stdout.splitlines()[-1]) for done in (alone, together)]
    assert weights[1] == pytest.approx(weights[0], abs=1e-6)


def test_an_object_that_cannot_go_to_other_ranks_is_named():
    objects, config = job(), settings()
    objects["model"].numbers = (number for number in range(3))
    config["run"]["processes"] = 2
    with pytest.raises(ValueError, match=r"(?s)can't be sent.*numbers"):
        train(config, **objects)


def test_gradients_that_the_model_comes_with_change_nothing():
    objects = job()
    squared_error(objects["model"], objects["data"]["train"][:]).backward()
    assert train(settings(), **objects)["weights_sha256"] == train(settings(), **job())["weights_sha256"]


def test_what_one_run_freezes_trains_in_the_next():
    objects = job()
    first = objects["model"][0].weight.clone()
    train({**settings(), "model": {"freeze_backbone": True}}, **objects)
    assert objects["model"][0].weight.equal(first)
    train(settings(), **objects)
    assert not objects["model"][0].weight.equal(first)


def test_objects_replace_the_parts_of_a_file_that_is_extended():
    assert train({"extends": "quickstart", **settings(epochs=1)}, **job())["status"] == "finished"


def test_a_finished_run_is_not_taken_for_that_of_other_data():
    config, objects = {**settings(), "run": {"dir": "out"}}, job()
    train(config, **objects)
    objects["data"]["train"].tensors[1].neg_()
    with pytest.raises(ValueError, match="holds a run with other data"):
        train(config, **objects)


def test_a_failure_before_the_first_checkpoint_says_that_the_model_has_changed():
    with pytest.raises(KeyboardInterrupt) as caught:
        train(settings(), **job(), callbacks=[StopAt(2)])
    assert "partly trained" in caught.value.__notes__[-1]

    built_anew = {**settings(), "model": {"name": lambda: job()["model"]}}
    with pytest.raises(KeyboardInterrupt) as caught:
        train(built_anew, **job() | {"model": None}, callbacks=[StopAt(2)])
    assert not hasattr(caught.value, "__notes__")


def test_a_metric_is_not_tied_to_the_ranks_of_one_run():
    class Task:
        error = MeanAbsoluteError()

        def metrics(self):
            return {"error": self.error}

        def loss(self, model, batch):
            return {"loss": squared_error(model, batch), "outputs": (model(batch[0]), batch[1])}

    train(settings(), **job() | {"task": Task()})
    assert Task.error.dist_sync_fn is None


def test_a_helper_that_is_called_evaluate_is_not_taken_for_the_loss():
    class Task:
        def evaluate(self, model, batch):
            return model(batch[0])

        def loss(self, model, batch):
            return F.mse_loss(self.evaluate(model, batch), batch[1])

    with pytest.raises(ValueError, match="or rename the method"):
        train(settings(), **job() | {"task": Task()})


def test_a_dict_and_objects_override_a_file_as_arguments_do():
    base = "training: {epochs: 1, schedule: {name: cosine, final_factor: 0.5}, optimizer: {lr: 0.01}}"
    write("base.yaml", f"{base}\nrun: {{dir: out, device: cpu}}")
    over = {"extends": "base.yaml", "training": {"schedule": {"name": "constant"}}, "run": {"dir": 2024}}
    assert train(over, **job())["run_dir"] == "2024"

    class Task:
        loss = staticmethod(squared_error)

        def optimizers(self, model):
            return torch.optim.SGD(model.parameters(), 0.1)

    assert train(load_config("base.yaml"), **job() | {"task": Task()})["status"] == "finished"
    with pytest.raises(ValueError, match=r"training\.optimizer\.lr has no effect"):
        train(settings(optimizer={"lr": 0.01}), **job() | {"task": Task()})
    with pytest.raises(ValueError, match=r"^argument config: training\.epochs"):
        train({"extends": "base.yaml", "training": {"epochs": -1}}, **job())
