"""The tutorial's commands run as they are printed."""

import csv
import os
import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import save_file

from pictures import tree
from support import ROOT, coloured_folders, crosstrain, python, read_json, write


def blocks(page, language):
    """The code blocks of a page. The tutorial's steps end where its reference sections begin."""
    text = (ROOT / "docs" / page).read_text("utf-8").partition("\n## Project template\n")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def follow(commands, add_files, monkeypatch):
    fill_hub_cache(monkeypatch)
    # Threads that wait for each other crawl on a machine that other tests keep busy.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    printed = []
    for line in commands.splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*arguments)
            add_files()
            continue
        assert program == "crosstrain"
        done = crosstrain(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        printed.append(done.stdout)
    return printed


def rows_of(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_hub_cache(monkeypatch):
    """With random weights, so that the test needs no network."""
    repository, revision = Path("hub/models--timm--resnet18.a1_in1k").absolute(), "0" * 40
    write(repository / "refs/main", revision)
    (repository / "snapshots" / revision).mkdir(parents=True)
    weights = pytest.importorskip("timm").create_model("resnet18").state_dict()
    save_file(weights, repository / "snapshots" / revision / "model.safetensors")
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.full
def test_the_tutorial_leads_to_an_onnx_file_that_answers_as_predict_does(monkeypatch):
    def add_birds():
        coloured_folders("data", per_class=5)
        Path("data/red").rename("data/robin")
        Path("data/blue").rename("data/wren")

    follow("".join(blocks("tutorial.md", "bash")[:4]), add_birds, monkeypatch)
    assert read_json("runs/first/summary.json")["data"]["classes"] == ["green", "robin", "wren"]
    predicted = {row["file"]: row["label"] for row in rows_of("labels.csv")}
    script = write("label.py", blocks("using-a-model.md", "python")[0])
    answers = python(script, "birds.onnx", *predicted, env={**os.environ, "PYTHONPATH": ""}).stdout
    assert len(predicted) == 5
    assert dict(map(str.split, answers.splitlines())) == predicted


@pytest.mark.full
def test_three_commands_lead_from_scans_to_a_score_and_a_submission(monkeypatch):
    def add_scans():
        names = [
            f"{'healthy' if n % 2 else 'sick'}/patient{n}_{side}.png" for n in range(12) for side in "lr"
        ]
        tree("data", *names)
        tree("unlabelled", "patient20_l.png", "patient21_l.png")

    _, scores, _ = follow(blocks("tutorial.md", "bash")[4], add_scans, monkeypatch)
    assert re.search(r"val/auc +[01]\.\d+", scores)
    folds = {(re.search(r"patient\d+", row["file"])[0], row["fold"]) for row in rows_of("runs/cv/oof.csv")}
    assert len(folds) == len(dict(folds))
    assert set(dict(folds).values()) == set("01234")
    chances = [
        float(row["probability_healthy"]) + float(row["probability_sick"])
        for row in rows_of("submission.csv")
    ]
    assert chances == pytest.approx([1, 1])
