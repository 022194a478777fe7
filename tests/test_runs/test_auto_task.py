"""`task.name: auto` chooses by the target, and does not guess where that could be either."""

import numpy as np
import pytest

from framework import load_config, make_loader
from support import config_of, quick_config, read_json, write
from using import command, refusal, trained

AUTO = "data.source=table", "data.root=t.csv", "task.name=auto", "training.epochs=1"


def table(target):
    rows = np.random.default_rng(0).random((200, 2))
    write("t.csv", "\n".join(["x,target", *(f"{x},{target(y)}" for x, y in rows)]))


@pytest.mark.parametrize(
    ("target", "task"),
    [
        (lambda x: "high" if x > 0.5 else "low", "classification"),
        (lambda x: int(3 * x), "classification"),
        (lambda x: round(40 * x, 1), "regression"),
        (lambda x: int(1e6 * x), "regression"),
    ],
)
def test_the_run_is_that_of_the_named_task(target, task):
    table(target)
    chosen = trained(*AUTO)
    assert load_config("out/config.yaml").task.name == task
    assert chosen["weights_sha256"] == trained(*AUTO, f"task.name={task}", "run.dir=named")["weights_sha256"]
    assert trained(*AUTO)["weights_sha256"] == chosen["weights_sha256"]


@pytest.mark.parametrize("target", [lambda x: int(40 * x), lambda x: int(10 * x) / 2])
def test_many_whole_numbers_or_a_few_fractions_could_be_either(target):
    table(target)
    assert "could be classes or quantities" in refusal("train", quick_config(), *AUTO)


def test_arguments_are_checked_against_the_chosen_task():
    table(lambda x: round(40 * x, 1))
    error = refusal("train", quick_config(), *AUTO, "task.args.class_weights=balanced")
    assert "task.args.class_weights is not a setting" in error


def test_the_loader_and_the_check_choose_too():
    table(lambda x: round(40 * x, 1))
    assert next(iter(make_loader(config_of(*AUTO))))[1].is_floating_point()
    assert command("check", quick_config(), *AUTO, "--data").status == 0


@pytest.mark.full
def test_the_other_commands_choose_too():
    table(lambda x: round(40 * x, 1))
    assert command("sweep", quick_config(), *AUTO, "--folds", 2, "--dir", "cv").status == 0
    assert "val/r2" in read_json("cv/trials/001-fold1/summary.json")["metrics"]
    assert command("check", quick_config(), *AUTO, "--as", "windows").status == 0
    assert command("profile", quick_config(), *AUTO).status == 0
