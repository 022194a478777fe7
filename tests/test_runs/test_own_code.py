"""A user's dataset, model, task and callbacks, and what they are told when something doesn't fit."""

import textwrap
from pathlib import Path

import pytest
import torch

from framework.host.errors import InputError
from framework.host.system import os_name
from support import (
    GAN,
    NOISY,
    callback,
    checkpoint,
    own,
    read_lines,
    run,
    write,
)

WORKERS = f"training.platform_settings.{os_name()}.num_workers"


def test_dict_samples_with_a_collation_and_a_task():
    summary = run(
        f"data.source={own('sentences')}",
        f"data.collate={own('pad')}",
        f"model.name={own('bag_of_words')}",
        f"task.name={own('TextTask')}",
        "training={batch_size: 8, epochs: 10, optimizer: {lr: 2}}",
    )
    assert summary["metrics"]["test/loss"] < 0.1
    assert summary["monitor"]["name"] == "train/loss"


def test_a_built_in_model_fits_itself_to_a_users_tensors():
    summary = run(f"data.source={own('points')}", "data.val_fraction=0.25", "training.epochs=60")
    assert checkpoint(summary)["model"]["3.weight"].shape == (2, 32)
    assert summary["metrics"]["val/count"] == 15
    assert summary["metrics"]["train/accuracy"] > 0.9


def test_a_stream_trains():
    summary = run(*NOISY, f"data.source={own('stream')}")
    assert summary["steps"] == 6
    assert summary["metrics"]["val/count"] == 22


@pytest.mark.full_after_first
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gan_learns_by_its_own_step_and_optimisers(precision):
    schedule = "training.schedule.name=linear"
    summary = run(
        *GAN, schedule, "training.batch_size=32", "training.epochs=25", f"training.precision={precision}"
    )
    assert summary["metrics"]["val/mean"] == pytest.approx(3, abs=0.5)
    assert "train/critic_loss" in summary["metrics"]
    saved = checkpoint(summary)
    assert saved["task"] == {"steps": 500}
    assert sorted(saved["optimizers"]) == ["critic", "generator"]


def test_torchmetrics_objects_fit():
    summary = run(*NOISY, f"task.name={own('WithTorchmetrics')}", "data.args.val=30")
    assert summary["metrics"]["val/hits"] == pytest.approx(summary["metrics"]["val/right"])
    assert summary["monitor"]["name"] == "val/hits"


def test_a_callback_gets_every_event_stops_the_run_and_is_saved():
    summary = run(*NOISY, callback("Diary", stop_at=8), "run.log_every_steps=4")
    events = read_lines("events-0.jsonl")
    assert [f"{name} {step}" for name, step, *_ in events if name != "step"] == [
        *("start 0", "log 4", "log 6", "validation 6", "epoch_end 6"),
        *("log 8", "validation 8", "epoch_end 8", "log 8", "end 8"),
    ]
    assert [step for name, step, *_ in events if name == "step"] == list(range(1, 9))
    assert sum("test/loss" in names for name, _, _, names in events if name != "end") == 1
    assert summary["status"] == "finished"
    assert summary["stopped_early"] == "enough"
    assert checkpoint(summary)["callbacks"] == [{"events": 16}]


DATASET = """
    import torch

    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.ones(4) * index, index % 2

    def load():
        return {"train": Rows()}
"""


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    ("file", "reference"),
    [("lib/queue.py", "lib/queue.py:load"), ("pack/rows.py", "pack.rows:load")],
    ids=["named like a standard module", "a module in the working folder"],
)
def test_user_code_reaches_spawned_workers(file, reference):
    write(file, DATASET)
    spawn = f"training.platform_settings.{os_name()}={{num_workers: 1, start_method: spawn}}"
    assert (
        run(f"data.source={reference}", spawn)["weights_sha256"]
        == run(f"data.source={reference}")["weights_sha256"]
    )


def test_a_file_in_a_package_may_import_relatively():
    write("pack/__init__.py")
    write("pack/rows.py", DATASET)
    write("pack/entry.py", "from .rows import load")
    assert run("data.source=pack/entry.py:load")["data"]["sizes"] == {"train": 8}


@pytest.mark.parametrize("name", ["json", "yaml", "helpers"])
def test_a_neighbour_that_another_module_hides_is_refused(name):
    write("a/helpers.py")
    write("a/rows.py", "import helpers\n" + textwrap.dedent(DATASET))
    write(f"b/{name}.py")
    write("b/parts.py", f"import {name}")
    write("b/net.py", "import parts\ndef net(): ...")
    with pytest.raises(InputError, match=f"`import {name}` would get .* Rename that neighbour"):
        run("data.source=a/rows.py:load", "model.name=b/net.py:net")


ODD = """
    import torch
    from torch.utils.data import TensorDataset

    inputs, labels = torch.eye(3).repeat(4, 1), torch.arange(3).repeat(4)
    def plain(): return {"train": TensorDataset(inputs, labels)}
    def rows(**columns): return {"train": [dict(zip(columns, row)) for row in zip(*columns.values())]}
    def label_first(): return rows(label=labels, picture=inputs)
    def with_ids(): return rows(image=inputs, id=torch.arange(12), label=labels)
    def unnamed(): return rows(cls=labels, feat=inputs)
    def with_paths(): return rows(signal=inputs, path="abcdefghijkl", label=labels)
    def as_bytes(): return {"train": TensorDataset(inputs.byte(), labels)}
    class Converting:
        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0].float()), batch[1])
    def new_class_in_test(): return {**plain(), "test": [(inputs[0], 4)]}

    def rooted(root): print("root is", root); return plain()
    def rooted_by_default(root="mine"): return rooted(root)

    def with_targets():
        splits = plain()
        splits["train"].targets = labels.tolist()
        return splits
    def by_targets(dataset):
        assert dataset.targets == [label for _, label in dataset]
        return range(len(dataset))
"""


@pytest.mark.parametrize("name", ["label_first", "with_ids", "with_paths", "unnamed"])
def test_dict_samples_train_as_tuples_do(name):
    write("odd.py", ODD)
    assert (
        run(f"data.source=odd.py:{name}")["weights_sha256"]
        == run("data.source=odd.py:plain")["weights_sha256"]
    )


def test_a_users_task_may_convert_the_inputs_and_number_the_classes_its_own_way():
    write("odd.py", ODD)
    write("wrong.py", WRONG)
    converted = run("data.source=odd.py:as_bytes", "task.name=odd.py:Converting")
    assert converted["weights_sha256"] == run("data.source=odd.py:plain")["weights_sha256"]
    assert run("data.source=wrong.py:shifted", "task.name=odd.py:Converting")["metrics"]["test/count"] == 2


def test_pythons_none_in_args_gets_a_notice(caplog):
    run(*NOISY, "model.args.spare=None")
    assert "gives spare the text None. For no value, write null" in caplog.text


def test_classes_are_counted_over_every_split():
    write("odd.py", ODD)
    assert checkpoint(run("data.source=odd.py:new_class_in_test"))["model"]["3.bias"].shape == (5,)


@pytest.mark.parametrize(
    ("name", "setting", "root"),
    [
        ("rooted", "seed=0", "data"),
        ("rooted", "data.args.root=given", "given"),
        ("rooted_by_default", "seed=0", "mine"),
        ("rooted_by_default", f"training.platform_settings.{os_name()}.data_root=data", "data"),
    ],
)
def test_a_source_that_takes_a_root_is_given_it(name, setting, root, capsys):
    write("odd.py", ODD)
    run(f"data.source=odd.py:{name}", setting)
    assert f"root is {root}\n" in capsys.readouterr().out


def test_a_sampler_sees_the_targets_that_validation_leaves():
    write("odd.py", ODD)
    summary = run(
        "data.source=odd.py:with_targets", "data.sampler=odd.py:by_targets", "data.val_fraction=0.25"
    )
    assert checkpoint(summary)["samples"] == 2 * 9


WRONG = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    rows = TensorDataset(torch.zeros(6, 4), torch.arange(6))
    def bare(): return rows
    def misnamed(): return {"train": rows, "vall": rows}
    def loaders(): return {"train": DataLoader(rows)}
    def empty(): return {"train": []}
    def six_classes(): return {"train": rows}
    def unlabelled(): return {"train": TensorDataset(torch.zeros(6, 4))}
    def nothing(): return None
    def of(inputs, labels): return {"train": TensorDataset(inputs, labels)}
    def doubles(): return of(torch.zeros(6, 4).double(), torch.arange(6))
    def channels_last(): return of(torch.zeros(6, 8, 8, 3), torch.arange(6))
    def column(): return of(torch.zeros(6, 4), torch.ones(6, 1))
    def multi_hot(): return of(torch.zeros(6, 4), torch.ones(6, 3))
    def ragged(): return {"train": [(torch.zeros(n), n) for n in range(1, 7)]}
    def objects(): return {"train": [(object(), n) for n in range(6)]}
    def three_keys(): return {"train": [{"a": torch.zeros(4), "b": n, "c": n} for n in range(6)]}

    class Folder(list):
        def __init__(self, *classes):
            self.classes, self.class_to_idx = classes, {name: n for n, name in enumerate(classes)}
            self += [(torch.zeros(4), n) for n in range(len(classes))]
    def shifted(): return {"train": Folder("a", "b", "c"), "test": Folder("b", "c")}

    class Forgetful:
        def loss(self, model, batch): model(batch[0])
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.source=wrong.py:bare"], 'Return {"train": dataset}'),
        (["data.source=wrong.py:misnamed"], "Did you mean val?"),
        (["data.source=wrong.py:loaders"], "returned a DataLoader as train"),
        (["data.source=wrong.py:empty"], "an empty train set"),
        (["data.source=wrong.py:rows"], "Name a function or a class"),
        (["data.source=wrong.py:unlabelled"], "the built-in models and task can't read"),
        (["data.source=wrong.py:doubles"], "Convert them with .float()"),
        (["data.source=wrong.py:channels_last", "model.name=resnet18"], "permute(2, 0, 1)"),
        (["data.source=wrong.py:column"], "only one class or output"),
        (["data.source=wrong.py:multi_hot"], "not probabilities"),
        (["data.source=wrong.py:ragged", f"{WORKERS}=0"], "differ in size"),
        (["data.source=wrong.py:ragged", f"{WORKERS}=1"], "data.collate"),
        (["data.source=wrong.py:objects"], "hold a <class 'object'>"),
        (["data.source=wrong.py:three_keys"], "the keys a, b, c"),
        (["data.source=wrong.py:shifted"], "the class b the label 0 in test, but train has the label 1"),
        (["data.collate=wrong.py:nothing"], "data.collate does not fit nothing"),
        (["training.optimizer.args.nesterov=no"], "gives nesterov the text no. Write false"),
        (["training.monitor=train/acuracy"], "Did you mean train/accuracy?"),
        ([*NOISY, "data.source=wrong.py:six_classes"], "gives 3 classes, but labels run from 0 to 5"),
        ([*NOISY, "data.args.trian=5"], "Did you mean train?"),
        ([*NOISY, f"data.sampler={own('past_the_end')}"], "gave 43"),
        ([*NOISY, f"data.source={own('stream')}", "training.schedule.name=cosine"], "Set training.max_steps"),
        ([*NOISY, "model.args.norm=true", "training.accumulation_steps=8"], "BatchNorm would get a single"),
        (["data.augment.shift=8"], "less than the images' 8 pixels"),
        (["model.name=wrong.py:nothing"], "Return a torch.nn.Module"),
        (["model.name=resnet-18"], "Did you mean resnet18?"),
        (["model.name=convnet"], "allow 2. Give fewer widths"),
        (["model.name=resnet18", "model.args={depth: 3}"], "does not fit resnet18"),
        (["model.name=vgg11"], "can't take images of 8 x 8"),
        (["task.name=wrong.py:nothing"], "loss(model, batch)"),
        (["task.name=wrong.py:Forgetful"], "returned NoneType as the loss"),
        (["training.optimizer={name: adam, momentum: 0.9}"], "does not fit Adam"),
        (["training.optimizer.args.nesterov=true"], "momentum"),
        (["training.monitor=val/acuracy"], "Did you mean val/accuracy?"),
        (["training.monitor=val/loss", "data.val_fraction=0"], "no validation set"),
        ([*GAN, "training.monitor=val/mean"], "Set training.monitor_mode"),
        ([*GAN, "training.accumulation_steps=2"], "must be 1"),
        ([callback("Misspelt")], "on_epoch_ends, which is no event"),
        ([callback("Unsaveable")], "['folder'] is a"),
        pytest.param(
            ["run.device=cuda"],
            "Set it to auto or cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_refused_before_any_step(overrides, message):
    write("wrong.py", WRONG)
    with pytest.raises(InputError) as caught:
        run(*overrides, "run.dir=out")
    assert message in str(caught.value)
    assert "Traceback" not in str(caught.value)
    assert not Path("out").exists()
