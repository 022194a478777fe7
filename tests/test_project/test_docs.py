"""The manual's examples run as they are printed."""

import re

import pytest

from framework import load_config, train
from support import ROOT, on_device, own, python, run, write

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]


def examples(page, language, before=None):
    """The code blocks of a page, up to the heading `before`."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    if before:
        text = text[: text.index(f"\n{before}\n")]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_regression_example_learns_and_stops_itself():
    write("regression.py", examples("extending.md", "python")[0])
    summary = train(load_config(write("regression.yaml", examples("extending.md", "yaml")[0])))
    assert summary["stopped_early"] == "the loss is low enough"
    assert summary["metrics"]["val/mae"] < 0.03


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


def test_the_device_transform_example_learns():
    write("steps.py", next(one for one in examples("extending.md", "python") if "steps.py" in one))
    chosen = f"data.source={on_device('raw')}", "data.device_transform=steps.py:Prepare"
    assert run(*chosen, "training.batch_size=4", "training.epochs=5")["metrics"]["test/accuracy"] > 0.6


@pytest.mark.full
def test_the_python_api_example_runs():
    done = python(write("script.py", examples("extending.md", "python")[-2]))
    assert "[64, 1, 8, 8]) 0.9" in done.stdout, done.stderr


def test_the_example_of_python_objects_learns(capsys):
    exec(examples("extending.md", "python")[-1], {})
    assert capsys.readouterr().out.endswith("[[1.0, 1.0, 1.0]]\n")


def test_the_loaders_examples_print_what_they_show():
    script = "\n".join(examples("loader.md", "python", before="## Tools"))
    done = python(write("script.py", script))
    lines, shown = done.stdout.splitlines(), re.findall(r"^# (.*)", script, re.MULTILINE)
    assert done.stderr == ""
    assert [line[:9] for line in lines[:2]] == ["[tensor(["] * 2
    assert lines[2:] == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.is_file()
        assert not anchor or anchor in anchors(linked)
