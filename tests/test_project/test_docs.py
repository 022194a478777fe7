"""The manual's examples run as they are printed."""

import re

import pytest

from framework import load_config, train
from support import ROOT, own, python, run, write


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def test_the_regression_example_learns_and_stops_itself():
    write("regression.py", examples("extending.md", "python")[0])
    summary = train(load_config(write("regression.yaml", examples("extending.md", "yaml")[0])))
    assert (summary["stopped_early"], summary["metrics"]["val/mae"] < 0.03) == (
        "the loss is low enough",
        True,
    )


def test_the_gan_example_trains():
    model = """
def model():
    return torch.nn.ModuleDict({"generator": torch.nn.Linear(16, 1), "critic": torch.nn.Linear(1, 1)})
"""
    write(
        "gan.py",
        "import torch\nimport torch.nn.functional as F\n" + examples("extending.md", "python")[1] + model,
    )
    summary = run(f"data.source={own('around_three')}", "model.name=gan.py:model", "task.name=gan.py:Gan")
    assert {"train/critic_loss", "val/loss"} <= set(summary["metrics"])


@pytest.mark.full
def test_the_python_api_example_runs():
    done = python(write("script.py", examples("extending.md", "python")[-1]))
    assert "[64, 1, 8, 8]) 0.9" in done.stdout, done.stderr


def test_the_loaders_examples_print_what_they_show():
    script = "\n".join(examples("loader.md", "python"))
    done = python(write("script.py", script))
    lines, shown = done.stdout.splitlines(), re.findall(r"^# (.*)", script, re.MULTILINE)
    assert ([line[:9] for line in lines[:2]], lines[2:], done.stderr) == (["[tensor(["] * 2, shown, "")


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / target if target else page).read_text("utf-8", "replace")
        plain = text.lower().replace(",", "").replace("-", " ")
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in plain
