"""`crosstrain sweep --folds`."""

import csv
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from framework import load_config, train
from framework.host.processes import is_alive
from framework.tools.sweep import find_goal, open_sweep
from framework.tools.sweep_plan import Plan
from framework.tools.sweep_record import Sweep
from support import ON_ITS_OWN, QUICK, contents, quick_config, read_json, run, wait_for, write
from using import command, refusal

RATES = "training.optimizer.lr=0.0001,0.1"
HANG = """
    import time
    from pathlib import Path

    class Hang:
        def on_step(self, event):
            if event.run.dir.name == "001-fold1" and event.step == 5 and Path("hang").exists():
                Path("hang").replace("hanging")
                time.sleep(600)
"""


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def table_config():
    """With a validation set of its own, which joins the folds."""
    values = np.random.default_rng(0).normal(size=(80, 2))
    splits = ["train"] * 50 + ["val"] * 20 + ["test"] * 10
    rows = [
        f"r{n},p{n // 2},{x},{'ab'[int(x + noise > 0)]},{splits[n]}" for n, (x, noise) in enumerate(values)
    ]
    write("t.csv", "\n".join(["id,patient,x,y,split", *rows]))
    data = "source: table, root: t.csv, args: {target: y}, group: patient, folds: 2"
    return write("c.yaml", QUICK.replace("source: digits", data))


def train_ahead(config, *arguments):
    """Make the runs in this process, so that the sweep finds them finished, and starts none."""
    plan = Plan(str(config), arguments, None)
    for number, point in enumerate(plan.space.grid(), 1):
        for fold in range(plan.folds):
            one = plan.config(point, fold)
            one.run.dir = f"ahead/{number:03}-fold{fold}"
            train(one)
    with open_sweep(Sweep.of(plan, *find_goal(plan)), plan, "cv"):
        Path("ahead").rename("cv/trials")


def test_a_grid_is_ranked_by_the_mean_over_the_folds_of_its_config():
    train_ahead(config := table_config(), RATES)
    done = command("sweep", config, RATES, "--dir", "cv")
    assert done.status == 0, done.err
    scores = {
        number: [
            read_json(Path(f"cv/trials/00{number}-fold{fold}/summary.json"))["metrics"]["val/accuracy"]
            for fold in range(2)
        ]
        for number in (1, 2)
    }
    best = max(scores, key=lambda number: sum(scores[number]))
    assert read_json(Path("cv/folds.json"))["runs"] == [f"trials/00{best}-fold{fold}" for fold in range(2)]
    mean, std = statistics.mean(scores[best]), statistics.stdev(scores[best])
    assert read_json(Path("cv/sweep.json"))["trials"][best - 1]["score"] == mean
    assert f"{mean:.5g} (std {std:.2g})" in done.out
    assert "`crosstrain predict cv INPUT`" in done.out
    assert "test/" not in done.out

    # The scores are those of the weights that predict.
    rows = rows_of("cv/oof.csv")
    assert [row["id"] for row in rows] == [f"r{n}" for n in range(70)]
    assert [int(row["row"]) for row in rows] == list(range(2, 72))
    for fold, score in enumerate(scores[best]):
        own = [row["label"] == row["true_label"] for row in rows if row["fold"] == str(fold)]
        assert statistics.mean(own) == pytest.approx(score)

    assert "the folds: 2 before, 3 now" in refusal("sweep", config, RATES, "--folds", "3", "--dir", "cv")
    shutil.rmtree(f"cv/trials/00{best}-fold1")
    assert "is gone" in command("sweep", config, RATES, "--dir", "cv").err
    assert not Path("cv/folds.json").exists()


def test_the_table_shows_unequal_folds_and_an_undefined_score():
    config = table_config()
    rows = [f"p{n // 2 * (n >= 40)},{n},{'ab'[n == 59]}" for n in range(60)]
    write("t.csv", "\n".join(["patient,x,y", *rows]))
    train_ahead(config, "data.test_fraction=0")
    done = command("sweep", config, "data.test_fraction=0", "--dir", "cv")
    table = {name: cells for name, *cells in map(str.split, filter(None, done.out.splitlines()))}
    assert table["val/count"] == ["30", "14", "40", "20"]
    assert [cell == "-" for cell in table["val/auc"]] == [True, True, True, False]
    assert done.err.count("A rare class is in only 1 of the 2 folds") == 1


def test_folds_that_saw_different_data_are_not_averaged():
    train_ahead(config := table_config())
    table = Path("t.csv").read_text()
    write("t.csv", f"{table}\nr80,p99,0.5,a,train")
    shutil.rmtree("cv/trials/001-fold1")
    train(load_config(config, "data.fold=1", "run.dir=cv/trials/001-fold1"))
    write("t.csv", table)
    assert "the data changed between the folds" in command("sweep", config, "--dir", "cv").err


def test_the_plan_of_folds():
    config = str(write("c.yaml", "data: {source: folder, folds: 9, fold: 7, val_fraction: null}"))
    assert Plan(config, [r"data.group=(\d{1,3})_"], None).folds == 9
    assert Plan(config, [], None, 3).config({}, 2).data.fold == 2
    assert Plan(config, [RATES, "data.fold=1"], None).folds is None
    assert Plan(str(write("v.yaml", "data: {val_fraction: 0.05}")), [], None, 3).folds == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--folds", "3", "data.fold=1"], "--folds sets that"),
        (["--folds", "3", "data.val_fraction=0.2"], "has no effect"),
        (["--folds", "3", "--trials", "2"], "No setting has several values"),
        (["data.folds=3", "data.fold=0,1"], "pass --folds"),
    ],
)
def test_mistakes(arguments, message):
    assert message in refusal("sweep", quick_config(), *arguments)


@pytest.mark.full
def test_a_killed_cross_validation_resumes_in_parallel_to_the_same_weights():
    write("hang.py", HANG), write("hang")
    settings = ["callbacks=[{name: 'hang.py:Hang'}]", "run.checkpoint_every_steps=2"]
    arguments = ["sweep", str(quick_config()), *settings, "--folds", "3", "--dir", "cv"]
    job = subprocess.Popen([sys.executable, "-m", "framework", *arguments], **ON_ITS_OWN)
    try:
        wait_for(lambda: Path("hanging").exists() or job.poll() is not None, 400)
        family = psutil.Process(job.pid).children(recursive=True)
    finally:
        job.kill()
        job.wait()
    wait_for(lambda: not any(map(is_alive, family)), 60)
    assert not Path("cv/folds.json").exists()
    first = contents(Path("cv/trials/001-fold0"))

    done = command(*arguments, "--parallel", "2")
    assert done.status == 0, done.err
    assert "Fold 1 resumes\nFold 2 starts" in done.out
    assert contents(Path("cv/trials/001-fold0")) == first
    resumed = read_json(Path("cv/trials/001-fold1/summary.json"))
    assert resumed["starts"] == 2
    assert resumed["weights_sha256"] == run("data.folds=3", "data.fold=1")["weights_sha256"]


@pytest.mark.full
def test_a_search_gives_up_a_trial_at_its_first_fold_without_a_score():
    pytest.importorskip("optuna")
    arguments = [
        "sweep",
        table_config(),
        "training.optimizer.lr=0.1,1e30",
        "training.epochs=4",
        "--dir",
        "cv",
    ]
    done = command(*arguments, "training.monitor=val/loss", "--trials", "2")
    assert done.status == 0, done.err
    trials = {
        one["values"]["training.optimizer.lr"]: one for one in read_json(Path("cv/sweep.json"))["trials"]
    }
    assert trials["0.1"]["status"] == "finished"
    assert trials["1e30"]["score"] is None
    assert not Path(f"cv/trials/00{trials['1e30']['number']}-fold1").exists()


@pytest.mark.full
def test_groups_take_away_the_score_that_comes_from_knowing_the_patient():
    random = np.random.default_rng(0)
    for patient in range(200):
        look = random.uniform(20, 235, (8, 8, 3))
        (folder := Path("scans", "sick" if patient % 2 else "well")).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            pixels = (look + random.uniform(-20, 20, look.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"p{patient}_{number}.png")
    data = "data.source=folder", "data.root=scans", "data.image_size=8", "data.test_fraction=0.4"
    plain = "data.augment={resized_crop: false, flip: false}", "model.args.hidden=[128]", "training.epochs=15"
    assert run(*data, *plain)["metrics"]["test/auc"] > 0.95
    assert 0.35 < run(*data, *plain, r"data.group=(p\d+)_")["metrics"]["test/auc"] < 0.65
