"""--debug, --no-augment, --overfit, and the replay of a batch that has failed."""

import io
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from framework import load_config, make_loader, train
from framework.cli import main
from framework.host import terminal
from framework.host.errors import InputError
from support import (
    GAN,
    HALT,
    ON_WINDOWS,
    ROOT,
    coloured_folders,
    config_of,
    contents,
    halt,
    lasting,
    own,
    python,
    quick_config,
    read_json,
    read_lines,
    run,
    write,
)

CODE = """
import json, os
import torch
from torch import nn
from torch.utils.data import IterableDataset

def note(name, value):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\\n")

class Sorted:
    '''Its rare class comes last. A sample is its index, its label twice, and a random draw.'''
    def __init__(self, size, bad=None, fault=None):
        self.targets, self.bad, self.fault = [n * 2 // (size - 3) for n in range(size)], bad, fault
    def __len__(self):
        return len(self.targets)
    def __getitem__(self, index):
        label = self.targets[index]
        inputs = torch.tensor([index / 1000, label, -label, torch.rand(())])
        if os.path.exists("reads.jsonl"):
            note("reads", [index, inputs[3].item()])
        if index == self.bad and not os.path.exists("mended"):
            if self.fault == "raise":
                raise OSError(f"no {index}, drew {inputs[3].item()}")
            inputs[1], label = (torch.nan, label) if self.fault == "nan" else (0, 7)
        return inputs, label

class Stream(IterableDataset):
    classes = "a", "b", "c"
    def __init__(self, samples):
        self.samples = samples
    def __iter__(self):
        return (self.samples[n] for n in range(len(self.samples)))

def data(size=40, bad=None, fault="raise", split="train", stream=False):
    splits = {name: Sorted(size, bad if name == split else None, fault) for name in ("train", "val")}
    return {name: Stream(one) for name, one in splits.items()} if stream else splits

class Watched(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
    def forward(self, inputs):
        whole = "..." not in repr(torch.zeros(2000)) + repr(torch.zeros(2000).numpy())
        note("switches", [torch.is_anomaly_enabled(), whole, torch.get_num_threads()])
        if self.training:
            note("inputs", inputs.tolist())
        return super().forward(inputs)

class FailsLater(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("steps", torch.tensor(0))
    def forward(self, inputs):
        self.steps += self.training
        assert self.steps < 8, f"drew {inputs[:, 3].tolist()}"
        return super().forward(inputs)

class Allergic(nn.Linear):
    def __init__(self, to):
        super().__init__(4, 3)
        self.index = to
    def forward(self, inputs):
        assert self.index not in (1000 * inputs[:, 0]).round(), f"drew {inputs[:, 3].tolist()}"
        return super().forward(inputs)

class Task:
    def __init__(self, smoothing=0.0):
        self.smoothing = smoothing
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=self.smoothing)

def prices():
    inputs = torch.randn(64, 4)
    return {"train": torch.utils.data.TensorDataset(inputs, 50 + inputs[:, 0])}

class Blind(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
    def forward(self, inputs):
        return super().forward(0 * inputs)
"""
MINE = "data.source=mine.py:data", f"model.name={own('Net')}", "training.batch_size=8"
WORKERS = [f"training.platform_settings.{name}.num_workers=2" for name in ("linux", "windows", "macos")]


@pytest.fixture
def cli(capsys, caplog, monkeypatch):
    write("mine.py", CODE)
    quick_config()
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def call(*words):
        caplog.clear()
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err, log=caplog.text)

    return call


def only_run():
    (folder,) = Path("runs").iterdir()
    return folder


def offered(text):
    """The arguments of the command that was printed last."""
    words = shlex.split(text.splitlines()[-1])
    return words[words.index("replay") :]


def test_debug_is_a_preset_that_overrides_beat_and_the_config_repeats(cli):
    done = cli("train", "quick.yaml", "--debug", *MINE, "data.args.size=300", "model.name=mine.py:Watched")
    assert done.status == 0
    assert "--debug sets: " in done.err
    assert "data.limit=100" in done.err
    summary = read_json(only_run() / "summary.json")
    assert summary["data"]["sizes"] == {"train": 100, "val": 100}
    assert [summary["platform"][name] for name in ("processes", "threads", "workers")] == [1, 1, 0]
    assert read_lines("switches.jsonl")[0] == [True, True, 1]
    assert train(load_config(only_run() / "config.yaml"))["weights_sha256"] == summary["weights_sha256"]
    assert not torch.is_anomaly_enabled()
    assert "..." in repr(torch.zeros(2000))
    assert "..." in repr(np.zeros(2000))

    write("big.yaml", "extends: quick.yaml\nrun: {processes: 4, threads: 3, compile: true, max_restarts: 2}")
    done = cli("train", "big.yaml", "--debug", "data.limit=20", "run.dir=out")
    summary = read_json("out/summary.json")
    assert summary["data"]["sizes"] == {"train": 20, "val": 20, "test": 20}
    assert len(summary["data"]["classes"]) == 10
    assert "run.processes=1" in done.err
    assert "run.compile=false" in done.err
    assert "data.limit" not in done.err


def test_a_limit_takes_from_every_class(cli):
    def labels(*overrides):
        return Counter(torch.cat([batch[1] for batch in make_loader(config_of(*overrides))]).tolist())

    assert labels(*MINE, "data.args.size=900", "data.limit=6") == {0: 2, 1: 2, 2: 2}
    coloured_folders("photos")
    assert labels("data.source=folder", "data.root=photos", "data.image_size=8", "data.limit=6") == (
        {0: 2, 1: 2, 2: 2}
    )
    assert labels(*MINE, "data.args.stream=true", "data.limit=10").total() == 10


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_limit_leaves_the_model_as_it_is(cli, stream):
    source = "data.source=mine.py:data", f"data.args.stream={stream}", "training.max_steps=1"
    assert run(*source, "data.limit=2")["parameters"] == run(*source)["parameters"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.args.fault=nan"], "field 'inputs' has NaN in sample 13."),
        (["data.args.fault=nan", "training.accumulation_steps=4"], "field 'inputs' has NaN in sample 13."),
        (["data.args.fault=nan", "data.args.stream=true"], "has NaN in sample 13 of the stream."),
        (["data.args.fault=label"], "field 'labels' has the value 7 in sample 13, but 3 classes"),
        (["data.args.fault=nan", "task.name=mine.py:Task"], "field '0' has NaN in sample 13."),
    ],
)
@pytest.mark.filterwarnings("ignore:Error detected in")
def test_the_checks_name_the_sample_and_the_field(cli, overrides, message):
    done = cli("train", "quick.yaml", "--debug", *MINE, "data.args.bad=13", *overrides)
    assert done.status == 1, done.err
    assert message in done.err, done.err
    again = cli(*offered(done.err))
    assert again.status == 1, again.err
    assert message in again.err, again.err


def test_a_trial_never_stands_in_for_a_real_run(cli, monkeypatch):
    write("real.yaml", "extends: quick.yaml\nrun: {dir: runs/real}")
    halt("step 3 crash")
    assert cli("train", "real.yaml", HALT).status == 1
    before = contents("runs/real")
    monkeypatch.setenv("CROSSTRAIN_AUTO_RESUME", "true")
    # With no limit, it has the very experiment settings of the real run.
    halt("step 20 crash")
    assert cli("train", "real.yaml", HALT, "--debug", "data.limit=null").status == 1
    (trial,) = Path("runs").glob("*-debug-*")
    for flag in "--debug", "--overfit":
        done = cli("train", "real.yaml", flag, "run.dir=runs/real", "--allow-changes")
        assert done.status == 2
        assert "holds a real run" in done.err
    assert "no unfinished run of --overfit" in cli("train", "--overfit", "--resume").err
    assert "holds a run of --debug" in cli("train", "quick.yaml", HALT, f"run.dir={trial}").err
    assert contents("runs/real") == before

    before = contents(trial)
    assert "runs/real" in cli("train", "quick.yaml", HALT).out.replace("\\", "/")
    assert "no unfinished run" in cli("train", "--resume").err
    assert contents(trial) == before
    assert "Resuming after step" in cli("train", "--debug", "--resume").out


def test_no_augment(cli):
    coloured_folders("photos")
    write(
        "photos.yaml",
        """
        extends: quick.yaml
        data: {source: folder, root: photos, image_size: 8, augment: {color: 0.4, mixup: 1, erasing: 1}}
        """,
    )
    assert cli("train", "photos.yaml", "--no-augment", "run.dir=out").status == 0
    loader = make_loader(load_config("out/config.yaml"))
    first, second = (sorted(torch.cat([batch[0] for batch in loader]).flatten(1).tolist()) for _ in "12")
    assert first == second
    done = cli("train", "quick.yaml", "--no-augment", *MINE)
    assert done.status == 0
    assert "can't reach into mine.py:data" in done.err


@pytest.mark.parametrize("stream", ["false", "true"])
def test_overfit_trains_on_one_fixed_batch(cli, stream):
    watched = "model.name=mine.py:Watched", f"data.args.stream={stream}", "training.epochs=2"
    cli("train", "quick.yaml", "--overfit", *MINE, *watched, "training.optimizer.lr=0")
    batches = read_lines("inputs.jsonl")
    assert len(batches) == 50
    assert len(batches[0]) == 8
    assert all(batch == batches[0] for batch in batches)


PRICES = "data.source=mine.py:prices", "task.name=regression"
OWN_TASK = *MINE, "task.name=mine.py:Task", "training.optimizer={name: adam, lr: 0.05}"


@pytest.mark.parametrize(
    ("overrides", "learnt", "words"),
    [
        (["task.args.label_smoothing=0.5"], True, "its accuracy on it is 1.000"),
        (["training.optimizer.lr=0", "training.epochs=1"], False, "The loss has hardly moved"),
        (["training.optimizer.lr=0.002", "training.epochs=2"], False, "The loss is still falling"),
        (PRICES, True, "its r2 on it is"),
        # It learns the targets' mean, which takes away nearly all of the loss.
        ([*PRICES, "model.name=mine.py:Blind", "training.epochs=4"], False, "The loss has stalled"),
        (OWN_TASK, True, "The model learnt the batch"),
        ([*OWN_TASK, "task.args.smoothing=0.2", "training.epochs=2"], None, "It may have learnt"),
        ([*GAN, "training.epochs=1"], None, "It may have learnt"),
    ],
)
def test_the_verdict_of_overfit(cli, overrides, learnt, words):
    done = cli("train", "quick.yaml", "--overfit", *overrides)
    summary = read_json(only_run() / "summary.json")
    assert summary["overfit"]["learnt"] == learnt, summary["overfit"]
    assert done.status == int(learnt is False), summary["overfit"]
    assert words in summary["overfit"]["verdict"]
    assert (done.err if learnt is False else done.out).rstrip().endswith(summary["overfit"]["verdict"])
    assert summary["steps"] < 500


def drawn(text):
    return text.rpartition("drew ")[2].splitlines()[0]


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_replay_loads_just_the_batch_with_its_randomness(cli, stream):
    done = cli("train", "quick.yaml", *MINE, "data.args.bad=13", f"data.args.stream={stream}", *WORKERS)
    before = contents("runs")
    again = cli(*offered(done.err))
    assert done.status == 1
    assert again.status == 1
    assert drawn(again.err) == drawn(done.err)
    assert "in __getitem__" in again.err
    assert "the weights of last.pt" in again.log
    write("mended"), write("reads.jsonl")
    again = cli(*offered(done.err))
    assert again.status == 0
    assert "It did not fail this time" in again.out
    # A stream can only be read from its start.
    assert len(read_lines("reads.jsonl")) == (16 if stream == "true" else 8)
    assert contents("runs") == before


def test_a_replay_takes_the_newest_checkpoint_before_its_step(cli):
    done = cli("train", "quick.yaml", *MINE, "model.name=mine.py:FailsLater", "run.dir=my run's")
    assert offered(done.err) == ["replay", "my run's", "--step", "8"]
    again = cli(*offered(done.err))
    assert again.status == 0
    assert "last.pt, after step 5" in again.log
    assert "run.checkpoint_every_steps=1" in again.out
    cli("train", "--resume", "run.dir=my run's", "run.checkpoint_every_steps=1")
    again = cli(*offered(done.err))
    assert again.status == 1
    assert "after step 7" in again.log
    assert drawn(again.err) == drawn(done.err)


def test_any_step_of_a_finished_run_can_be_replayed(cli):
    watched = "model.name=mine.py:Watched", "training.epochs=3", "run.keep_checkpoints=1"
    run(*MINE, *watched, "data.args.size=43", "run.dir=out")
    trained = read_lines("inputs.jsonl")[:18]
    for step in 6, 7, 14, 18:
        assert cli("replay", "out", "--step", step).status == 0
        assert read_lines("inputs.jsonl")[-1] == trained[step - 1]
    for words, message in [
        (["out", "--step", 19], "The run ends with step 18."),
        (["out", "--step", 1, "--split", "test"], "The run has: train, val."),
        (["gone", "--step", 1], "there is no such run"),
    ]:
        done = cli("replay", *words)
        assert done.status == 2
        assert message in done.err


def test_a_failure_in_validation_is_replayed_and_opens_pdb(cli, monkeypatch):
    done = cli("train", "quick.yaml", *MINE, "data.args.bad=13", "data.args.split=val")
    assert offered(done.err)[2:] == ["--step", "5", "--split", "val"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("p 'stopped at', index\nquit\n"))
    again = cli(*offered(done.err), "--pdb")
    assert again.status == 1
    assert drawn(again.err) == drawn(done.err)
    assert "('stopped at', 13)" in again.out


def test_an_unreadable_file_in_the_first_step_keeps_the_folder(cli):
    write(coloured_folders("photos/train") / "red" / "3.jpg", "no picture")
    photos = "data.source=folder", "data.root=photos", "data.image_size=8"
    done = cli("train", "quick.yaml", *photos, "data.val_fraction=0", "data.test_fraction=0")
    assert done.status == 2
    assert offered(done.err)[2:] == ["--step", "1"]
    assert "3.jpg" in cli(*offered(done.err)).err


def test_steps_that_are_not_finite_are_offered_to_a_python_caller_too(cli):
    with pytest.raises(InputError) as caught:
        run(*MINE, "data.args.bad=13", "data.args.fault=nan")
    assert "has NaN in sample 13." in cli(*offered(caught.value.__notes__[-1])).err


def test_no_replay_is_offered_where_no_batch_is_at_fault(cli):
    halt("step 2 crash")
    done = cli("train", "quick.yaml", HALT)
    assert done.status == 1
    assert "To replay" not in done.err
    done = cli("train", "quick.yaml", *MINE, "task.name=multilabel", "run.dir=out")
    assert done.status == 2
    assert "To replay" not in done.err
    assert not Path("out").exists()


@pytest.mark.full
def test_the_command_that_another_rank_prints_can_be_pasted(cli, monkeypatch):
    # As in a project that is not installed, started from another folder.
    monkeypatch.delenv("PYTHONPATH")
    last_of_first_batch = round(1000 * next(iter(make_loader(config_of(*MINE))))[0][-1, 0].item())
    model = "model.name=mine.py:Allergic", f"model.args.to={last_of_first_batch}"
    settings = *MINE, *model, "run.processes=2", "run.dir=a $run"
    done = python(ROOT / "train.py", "quick.yaml", *settings, timeout=600)
    assert done.returncode == 1, done.stderr
    assert "Rank 1 failed" in done.stderr, done.stderr
    command = done.stderr.splitlines()[-1]
    # Wine has no PowerShell, but a command line is split alike.
    shell = shlex.split(command.strip(" &")) if ON_WINDOWS else ["sh", "-c", command]
    again = subprocess.run(shell, capture_output=True, text=True, timeout=600, check=False)
    assert again.returncode == 1, again.stderr
    assert drawn(again.stderr) == drawn(done.stderr), again.stderr


@pytest.mark.parametrize(
    ("word", "posix", "windows"),
    [
        ("runs/a-1.b", "runs/a-1.b", "runs/a-1.b"),
        ("my run's (2)", '"my run\'s (2)"', '"my run\'s (2)"'),
        ("a $b", "'a $b'", "'a $b'"),
        ("$it's", "'$it'\"'\"'s'", "'$it''s'"),
    ],
)
def test_quoting(monkeypatch, word, posix, windows):
    for system, expected in ("linux", posix), ("windows", windows):
        monkeypatch.setattr(terminal, "os_name", lambda system=system: system)
        assert terminal.shell_quote(word) == expected


def test_in_the_container_the_command_is_one_for_compose(monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CONTAINER", "1")
    assert terminal.shell_command("replay", "out") == "docker compose run --rm train replay out"


def test_overfit_with_no_finite_step_says_so(cli):
    spoilt = f"task={{name: '{lasting('RootOfZero')}', args: {{always: true}}}}", "training.max_steps=3"
    done = cli("train", "quick.yaml", "--overfit", *MINE, *spoilt)
    assert done.status == 1, done.err
    assert "not finite in any step" in done.err, done.err


def test_a_replay_passes_over_a_best_that_was_written_again(cli):
    chosen = *MINE, "run.dir=out", "training.optimizer.lr=0", "training.early_stopping={patience: 9}"
    run(*chosen, "training.epochs=2", "run.keep_checkpoints=1")
    Path("out/checkpoints/best.pt").unlink()
    run(*chosen, "training.epochs=3", "run.keep_checkpoints=1")
    assert Path("out/checkpoints/best.pt").exists()
    done = cli("replay", "out", "--step", 7)
    assert done.status == 0, done.err
    assert "with the first weights" in done.log, done.err


def test_a_run_whose_speed_is_not_judged_is_not_called_healthy(cli, monkeypatch):
    cli("train", "quick.yaml", *MINE, "run.debug=true", "run.dir=out")
    assert "speed is not judged" in Path("out/report.html").read_text("utf-8")
    monkeypatch.setattr("framework.report.bottlenecks.debugger_attached", lambda: True)
    done = cli("train", "quick.yaml", *MINE)
    assert done.status == 0
    assert "healthy" not in done.out
