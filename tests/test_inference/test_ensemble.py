"""The models of a cross-validation: oof.csv, and predict and evaluate on their folder."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import framework
from data_support import listing_of
from framework.inference.out_of_fold import write_out_of_fold
from support import read_json, write
from using import ON_PHOTOS, command, houses, photos, predicted, refusal, tagged, trained

OWN = """
    import torch
    import torch.nn.functional as F

    class Points(torch.utils.data.Dataset):
        classes = ["low", "high"]

        def __len__(self):
            return 30

        def __getitem__(self, index):
            if index == 7:
                raise OSError("unreadable")
            return torch.tensor([index / 15 - 1, index % 2]), int(index >= 15)

    def points():
        return {"train": Points()}

    def backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])

    class Task:
        def loss(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])
"""


def folds(*overrides, count=2):
    """As `sweep --folds` leaves them, in cv/."""
    runs = [Path("cv", str(fold)) for fold in range(count)]
    for fold, run in enumerate(runs):
        trained(*overrides, f"data.folds={count}", f"data.fold={fold}", f"run.dir={run}")
    write("cv/sweep.json", "{}")
    write("cv/folds.json", json.dumps({"format": 1, "runs": [run.name for run in runs]}))
    return runs


def out_of_fold(runs):
    write_out_of_fold(runs, Path("cv/oof.csv"))
    return list(csv.DictReader(io.StringIO(Path("cv/oof.csv").read_text("utf-8-sig"), newline="")))


def shares(lines, key="probabilities"):
    return np.array([list(line[key].values()) for line in lines])


def patients(name, count, seed):
    """Only some folds have a gap, or the rare ward twice, among their training rows."""
    rng, lines = np.random.default_rng(seed), ["id,age,ward,a,b,c,label"]
    for row in range(count):
        age, ward = rng.normal(50, 10), "rare" if row < 2 else rng.choice(["east", "west"])
        is_ill = age + 8 * (ward == "east") + rng.normal(0, 8) > 54
        # So that no two rows are equal by chance.
        noise = ",".join(map(str, rng.random(3)))
        lines.append(f"p{row},{'' if row == 5 else age},{ward},{noise},{'ill' if is_ill else 'well'}")
    write(name, "\n".join(lines))
    return [line.rpartition(",")[2] for line in lines[1:]]


def test_folds_with_inputs_of_their_own_are_averaged_and_give_oof():
    labels, of_test = patients("table/train.csv", 60, 0), patients("table/test.csv", 30, 1)
    runs = folds("data.source=table", "data.root=table", "training.batch_size=8", count=3)
    widths = {read_json(run / "run.json")["interface"]["input"]["shape"][0] for run in runs}
    assert len(widths) > 1

    rows = out_of_fold(runs)
    assert list(rows[0]) == [
        *("id", "file", "row", "label", "probability", "probability_ill", "probability_well"),
        *("fold", "true_label"),
    ]
    assert [(row["id"], row["true_label"]) for row in rows] == [
        (f"p{n}", one) for n, one in enumerate(labels)
    ]
    for fold, run in enumerate(runs):
        alone = predicted(run, "table/train.csv", "--probabilities")
        pairs = [(row, line) for row, line in zip(rows, alone, strict=True) if row["fold"] == str(fold)]
        assert all((row["file"], int(row["row"])) == (line["file"], line["row"]) for row, line in pairs)
        ill = [float(row["probability_ill"]) for row, _ in pairs]
        assert ill == pytest.approx([line["probabilities"]["ill"] for _, line in pairs], abs=1e-6)
        auc = roc_auc_score([row["true_label"] == "ill" for row, _ in pairs], ill)
        assert auc == pytest.approx(read_json(run / "summary.json")["metrics"]["val/auc"])

    mean = np.mean([shares(predicted(run, "table/test.csv", "--probabilities")) for run in runs], 0)
    together = predicted("cv", "table/test.csv", "--probabilities")
    assert shares(together) == pytest.approx(mean, abs=1e-6)
    assert framework.predict("cv", Path("table/test.csv"), probabilities=True) == together

    told = refusal("predict", "cv", "table/test.csv", "--columns", "id,probability_ill")
    assert "pass --probabilities" in told
    assert told.count("Using ") == 1, "a wrong column must not wait for the last fold"

    scores, alone = framework.evaluate("cv"), framework.evaluate(runs[0])
    assert scores["metrics"].keys() == alone["metrics"].keys()
    assert scores["intervals"].keys() == alone["intervals"].keys() >= {"test/auc"}
    assert scores["metrics"]["test/loss"] == pytest.approx(log_loss(of_test, mean), rel=1e-5)
    assert scores["metrics"]["test/auc"] == pytest.approx(roc_auc_score(of_test, mean[:, 1]))
    assert [one["checkpoint"] for one in scores["folds"]] == [f"cv/{n}/checkpoints/last.pt" for n in range(3)]
    assert "The mean of 3 folds" in command("evaluate", "cv").out

    # What any fold was trained on is refused, or is counted and left out of a second score.
    for split in "val", "train":
        assert "oof.csv" in refusal("evaluate", "cv", "--split", split)
    seen = Path("table/train.csv").read_text().splitlines()[10:22]
    write("mixed.csv", "\n".join([Path("table/test.csv").read_text(), *seen]))
    copies = framework.evaluate("cv", "data.root=mixed.csv")["copies"]
    assert copies["count"] == len(seen)
    assert copies["metrics"]["all/loss"] == pytest.approx(scores["metrics"]["test/loss"], rel=1e-5)


def test_regression_averages_outputs_and_a_wrong_use_of_the_folder_is_refused():
    prices = houses()["price"]
    table = "data.source=table", "data.root=houses.csv", "data.args.target=price", "task.name=regression"
    runs = folds(*table, "data.test_fraction=0")
    assert [float(row["true_price"]) for row in out_of_fold(runs)] == prices.tolist()
    mean = np.mean([shares(predicted(run, "houses.csv"), "values") for run in runs], 0)
    assert shares(predicted("cv", "houses.csv"), "values") == pytest.approx(mean, rel=1e-6)

    assert "oof.csv" in refusal("evaluate", "cv")
    assert "Name one of the runs" in refusal("export", "cv")
    assert "Pass best or last" in refusal(
        "predict", "cv", "houses.csv", "--checkpoint", "cv/0/checkpoints/last.pt"
    )
    for run, name in ("cv", "oof.csv"), ("cv", "scores.csv"), ("cv/0", "oof.csv"):
        assert "sweep's own files" in refusal("predict", run, "houses.csv", "--output", f"cv/{name}")
    assert refusal("predict", "cv", "houses.csv", "gone.csv").count("gone.csv: there is no") == 1
    shutil.copytree("cv/0", "outside")
    for listed in ["0", "../outside"], [str(Path("outside").resolve())], ["0", "./0"], []:
        write("cv/folds.json", json.dumps({"format": 1, "runs": listed}))
        assert "inside its folder" in refusal("predict", "cv", "houses.csv")
    write("cv/folds.json", '{"format": 1')
    assert "can't be read" in refusal("evaluate", "cv")
    Path("cv/folds.json").unlink()
    assert "has not finished" in refusal("predict", "cv", "houses.csv")


def test_multilabel_averages_probabilities():
    tagged("tags.csv", ("east", "north"))
    tags = [line.split(",")[2] for line in Path("tags.csv").read_text().splitlines()[1:]]
    runs = folds("data.source=table", "data.root=tags.csv", "task.name=multilabel", "data.test_fraction=0")
    assert [row["true_labels"] for row in out_of_fold(runs)] == tags
    mean = np.mean([shares(predicted(run, "tags.csv")) for run in runs], 0)
    assert shares(predicted("cv", "tags.csv")) == pytest.approx(mean, abs=1e-6)
    tagged("other.csv", ("east", "north"), 41)
    lines = Path("other.csv").read_text().splitlines()[1:]
    truth = [[tag in line for tag in ("east", "north")] for line in lines]
    f1 = f1_score(truth, shares(predicted("cv", "other.csv")) >= 0.5, average="macro")
    assert framework.evaluate("cv", "data.root=other.csv")["metrics"]["all/f1"] == pytest.approx(f1)


def test_each_folds_views_are_averaged_first_and_evaluate_agrees():
    runs, test = folds("task.args.tta=mirror"), listing_of("digits", ".").splits["test"]
    np.save("digits.npy", test.inputs[test.rows])
    mean = np.mean([shares(predicted(run, "digits.npy", "--probabilities")) for run in runs], 0)
    assert shares(predicted("cv", "digits.npy", "--probabilities")) == pytest.approx(mean, abs=1e-6)
    metrics = framework.evaluate("cv")["metrics"]
    assert metrics["test/tta_accuracy"] == pytest.approx((mean.argmax(1) == test.labels[test.rows]).mean())
    assert metrics["test/accuracy"] != metrics["test/tta_accuracy"]


def test_oof_of_a_folder_and_of_arrays_that_come_with_a_val_set():
    photos(count=4)
    write("photos/green/01.png", "no image")
    rows = out_of_fold(folds(*ON_PHOTOS, "data.test_fraction=0", "data.on_error=skip"))
    files = [file.as_posix() for file in sorted(Path("photos").glob("*/*")) if not file.match("green/01.png")]
    assert [(row["file"], row["true_label"]) for row in rows] == [
        (file, file.split("/")[1]) for file in files
    ]

    shutil.rmtree("cv")
    Path("arrays").mkdir()
    for name, count in ("train", 6), ("val", 4):
        np.savez(
            f"arrays/{name}.npz", x=np.random.default_rng(count).random((count, 3)), y=np.arange(count) % 2
        )
    rows = out_of_fold(folds("data.source=arrays", "data.root=arrays"))
    expected = [
        (f"arrays/{name}.npz", str(n)) for name, count in (("train", 6), ("val", 4)) for n in range(count)
    ]
    assert [(row["file"], row["row"]) for row in rows] == expected


def test_oof_of_a_users_dataset_and_task(caplog):
    write("mine.py", OWN)
    points = "data.source=mine.py:points", "data.on_error=skip", "training.batch_size=8"
    runs = folds(*points, "data.collate=mine.py:backwards")
    rows, kept = out_of_fold(runs), [index for index in range(30) if index != 7]
    assert [(int(row["row"]), row["true_label"] == "high") for row in rows] == [(n, n >= 15) for n in kept]
    np.save("points.npy", np.array([[index / 15 - 1, index % 2] for index in range(30)], np.float32))
    alone = [shares(predicted(run, "points.npy", "--probabilities"))[:, 1] for run in runs]
    expected = [alone[int(row["fold"])][int(row["row"])] for row in rows]
    assert [float(row["probability_high"]) for row in rows] == pytest.approx(expected, abs=1e-6)

    shutil.rmtree("cv")
    write_out_of_fold(folds(*points, "task.name=mine.py:Task"), Path("cv/oof.csv"))
    assert "oof.csv is not written" in caplog.text
    assert not Path("cv/oof.csv").exists()
    assert "can't be averaged" in refusal("predict", "cv", "points.npy")


def test_a_users_task_is_scored_on_the_mean_and_every_run_needs_trust():
    write("mine.py", OWN)
    patients("table/train.csv", 30, 0)
    labels = patients("table/test.csv", 20, 1)
    runs = folds("data.source=table", "data.root=table", "task.name=mine.py:Task")
    assert len(out_of_fold(runs)) == 30
    mean = shares(predicted("cv", "table/test.csv", "--probabilities"))
    assert framework.evaluate("cv")["metrics"]["test/loss"] == pytest.approx(log_loss(labels, mean), rel=1e-5)

    Path("mine.py").unlink()
    copy = runs[1] / "source" / "mine.py"
    copy.write_text(f"{copy.read_text()}\n# Edited.\n")
    assert f"{runs[1]}: would run code" in refusal("predict", "cv", "table/test.csv")
    assert shares(predicted("cv", "table/test.csv", "--probabilities", "--trust")).tolist() == mean.tolist()
