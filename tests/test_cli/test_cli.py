import json
import os
import sys
from pathlib import Path

import pytest

from framework.cli.container import command_for
from framework.host.system import os_name
from support import (
    ROOT,
    callback,
    crosstrain,
    python,
    quick_config,
    read_json,
    write,
)

posix_only = pytest.mark.skipif(os_name() == "windows", reason="Windows has no such signals or terminals")


def test_check_reports_every_fault_with_status_2():
    done = crosstrain("check", write("c.yaml", "sede: 1\ntraining: {epochs: x}"))
    assert done.returncode == 2
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["c.yaml:1:", "c.yaml:2:"]


@pytest.mark.parametrize("arguments", [["check", "quickstart"], ["check", "--schema"], ["--help"]])
def test_these_need_no_torch(arguments):
    done = python("-X", "importtime", "-m", "framework", *arguments)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "framework.cli" in imported
    assert not imported & {"torch", "numpy"}


def test_help_imports_none_of_the_slower_dependencies():
    def imported(*arguments):
        return {
            line.split("|")[-1].strip() for line in python("-X", "importtime", *arguments).stderr.splitlines()
        }

    # Older releases of Typer import Rich themselves.
    ours = imported("-m", "framework", "--help") - imported("-c", "import typer")
    assert "framework.cli" in ours
    assert not ours & {"filelock", "jinja2", "multiprocessing", "psutil", "pydantic", "rich", "yaml"}


def test_the_schema_is_json():
    assert "training" in json.loads(crosstrain("check", "--schema").stdout)["properties"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["train"], "configs/config.yaml: there is no such config file"),
        (["train", "quickstrat"], "Did you mean quickstart?"),
        (["train", "quickstart", "--epochs", "3"], "no dashes"),
        (["train", "quickstart", "epochs", "3"], "key.path=value"),
        (["trian"], "train"),
    ],
)
def test_wrong_arguments_exit_2(arguments, hint):
    done = crosstrain(*arguments)
    assert done.returncode == 2
    assert hint in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_the_default_config_and_the_one_that_compose_names(monkeypatch):
    write("configs/config.yaml")
    assert crosstrain("check", "seed=1").stdout.startswith("configs/config.yaml: no faults")
    monkeypatch.setenv("CROSSTRAIN_CONFIG", "quickstart")
    assert crosstrain("check", "seed=1").stdout.startswith("quickstart: no faults")


@pytest.mark.full
def test_a_name_that_needs_torch_is_refused_with_its_line_and_leaves_nothing():
    config = write("c.yaml", "extends: quickstart\nrun: {dir: out}\ntraining: {optimizer: {name: adamww}}")
    done = crosstrain("train", config)
    assert done.returncode == 2
    assert done.stderr == "c.yaml:3: training.optimizer.name can't be adamww. Did you mean adamw?\n"
    assert not Path("out").exists()


def test_train_py_prints_plain_lines_to_a_narrow_pipe():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = python(ROOT / "train.py", quick_config(), "run.dir=训练", env=environment)
    assert done.returncode == 0
    assert done.stderr == ""
    for expected in "cpu in fp32", "epoch 2/2", "images/s", "test/accuracy":
        assert expected in done.stdout
    assert "\x1b" not in done.stdout
    assert read_json("训练/summary.json")["status"] == "finished"


@posix_only
def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    program = "import pty, sys; pty.spawn([sys.executable, '-m', 'framework', 'train', *sys.argv[1:]])"
    slow = "training.batch_size=1", "training.epochs=4"
    shown = python("-c", program, quick_config(), *slow, input="", encoding="utf-8").stdout
    assert any(all(part in line for part in ("━", "loss", "images/s", "left")) for line in shown.splitlines())


@pytest.mark.full
def test_an_exit_in_user_code_is_no_success():
    write("script.py", "import sys\ndef load(): ...\nsys.exit()")
    done = crosstrain("train", quick_config(), "data.source=script.py:load")
    assert done.returncode == 1
    assert 'script.py", line 3' in done.stderr


def test_a_fault_in_user_code_shows_its_traceback_and_exits_1():
    failing = callback("Fail", step=15)
    done = crosstrain("train", quick_config(), failing, "run.dir=out")
    assert done.returncode == 1
    assert "own.py" in done.stderr.splitlines()[1]
    summary = read_json("out/summary.json")
    assert summary["status"] == "failed"
    assert summary["steps"] == 15
    assert "the user's own fault" in summary["error"]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([], ["crosstrain", "train"]),
        (["seed=1"], ["crosstrain", "train", "seed=1"]),
        (["quickstart"], ["crosstrain", "train", "quickstart"]),
        (["check", "--schema"], ["crosstrain", "check", "--schema"]),
        ([sys.executable, "train.py"], [sys.executable, "train.py"]),
    ],
)
def test_what_compose_run_means(given, meant):
    assert command_for(given) == meant
