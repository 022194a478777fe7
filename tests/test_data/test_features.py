"""A table's categories and gaps: fitted on the training rows, stored, exported and checked."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import evaluate, export, predict
from framework.data.preprocessing import Preprocessing
from framework.data.resident import resident_bytes
from framework.host.errors import InputError
from framework.runs.loaders import source_of
from support import (
    HALT,
    ROOT,
    assert_same_run,
    config_of,
    halted,
    python,
    quick_config,
    read_json,
    run,
    write,
)
from using import command

TABLE = "data.source=table", "data.root=t.csv", "training.batch_size=8"
SMALL = """
    size,town,full,empty,split,label
    1,Oslo,2,,train,a
    3,Oslo,4,,train,b
    ,Bern,2,,train,a
    1,Bern,4,,train,b
    3,Rome,2,,train,a
    NA,,4,,train,b
    102,Lima,,7,val,a
    ,Lima,5,8,val,b
    2,Oslo,3,9,val,b
"""


def table(name="t.csv", /, **columns):
    rows = zip(*(np.asarray(one).tolist() for one in columns.values()), strict=True)
    write(name, "\n".join(",".join(map(str, row)) for row in [columns, *rows]))


def shops(count=80, towns=("Oslo", "Bern", "São Paulo", "")):
    rng = np.random.default_rng(0)
    town, size, age = rng.choice(towns, count), rng.normal(50, 9, count), rng.normal(size=count)
    price = 10 * (town == "Oslo") + size + age
    table(town=town, size=np.where(rng.random(count) < 0.2, np.nan, size), age=age, target=price)
    return *TABLE, "task.name=regression", "training.optimizer.lr=0.02"


def inputs_of(split, *overrides):
    dataset = source_of(config_of(*TABLE, *overrides)).splits[split]
    return dataset.fetch(np.arange(len(dataset)))[0].tolist()


def test_only_the_training_rows_decide_the_encoding(caplog):
    write("t.csv", SMALL)
    # size, its mark; Bern, Oslo, their mark; full.
    assert inputs_of("train") == [
        [-1, 0, 0, 1, 0, -1],
        [1, 0, 0, 1, 0, 1],
        [0, 1, 1, 0, 0, -1],
        [-1, 0, 1, 0, 0, 1],
        [1, 0, 0, 0, 0, -1],
        [0, 1, 0, 0, 1, 1],
    ]
    assert "column empty has no number" in caplog.text
    assert inputs_of("val") == [[100, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 2], [0, 0, 0, 1, 0, 0]]


def test_a_configured_normalisation_applies_to_numbers_and_leaves_the_fill_to_the_data():
    write("t.csv", SMALL)
    assert inputs_of("val", "data.normalize={mean: [1], std: [0.5]}")[:2] == [
        [202, 0, 0, 0, 0, 4],
        [2, 1, 0, 0, 0, 8],
    ]


def test_the_most_frequent_categories_are_kept_and_the_device_holds_one_number_a_cell():
    codes = np.concatenate([np.arange(300).repeat(2), np.arange(44, 300)])
    table(code=[f"c{one}x" for one in codes], label=np.arange(len(codes)) % 2)
    train = source_of(config_of(*TABLE, "data.val_fraction=0", "data.test_fraction=0")).splits["train"]
    assert set(train.preprocessing.features[0].categories) == {f"c{one}x" for one in range(44, 300)}
    assert resident_bytes(train) == 16 * len(codes)


def test_a_table_with_nothing_to_learn_from_is_refused():
    write("t.csv", "x,split,label\n,train,a\n,train,b\n1,val,a\n")
    with pytest.raises(InputError, match="no feature to learn from: column x"):
        inputs_of("train")


def test_plain_numbers_keep_their_record_and_fill_a_later_gap(caplog):
    table(x=[1, 3] * 10, y=np.arange(20) ** 2, label=["a", "b"] * 10)
    summary = run(*TABLE, "run.dir=out", "data.val_fraction=0", "data.test_fraction=0")
    assert "features" not in summary["data"]["preprocessing"]
    write("new.csv", "x,y\n,9\n2,9\n3,9\n")
    gap, mean, other = (one["probability"] for one in predict("out", Path("new.csv")))
    assert gap == mean != other
    assert "new.csv:2: column x has a gap that the model has not learnt" in caplog.text


def test_a_run_is_the_same_on_the_device_preloaded_and_resumed_and_is_scored_alike():
    chosen = shops()
    kept = [
        f"training.platform_settings.{name}.{key}=true"
        for name in ("linux", "windows", "macos")
        for key in ("on_device", "preload")
    ]
    halted("step 5 crash", *chosen, *kept, "run.checkpoint_every_steps=2")
    summary = run(HALT, "run.dir=out", *chosen, *kept)
    assert_same_run(summary, run(HALT, *chosen))
    loss = summary["metrics"]["test/loss"]
    assert evaluate("out", checkpoint="last")["metrics"]["test/loss"] == pytest.approx(loss)
    replayed = command("replay", "out", "--step", summary["steps"], "--split", "test")
    assert f"the loss is {loss:.4g}" in replayed.out


def test_another_table_is_read_by_the_runs_columns_whatever_they_hold():
    run(*shops(), "run.dir=out")
    # Here age counts the rows, size is empty, and a column that the run never had holds a typo.
    columns = {"Town": ["Oslo"] * 10, "age": range(10), "target": np.linspace(50, 70, 10)}
    table("other.csv", size=[""] * 10, floor=[*range(9), "1O"], **columns)
    guesses = np.array([one["values"]["target"] for one in predict("out", Path("other.csv"))])
    scores = evaluate("out", "data.root=other.csv")["metrics"]
    assert scores["all/mae"] == pytest.approx(np.abs(guesses - columns["target"]).mean(), rel=1e-4)


def test_a_resume_on_changed_data_keeps_the_meaning_of_the_inputs():
    chosen = shops()
    halted("step 5 crash", *chosen, "run.checkpoint_every_steps=2")
    before = read_json("out/run.json")["interface"]["preprocessing"]["features"]
    with Path("t.csv").open("a", encoding="utf-8") as file:
        file.writelines(f"\nAachen,{size},,{size}" for size in range(40, 60))
    summary = run(HALT, "run.dir=out", *chosen, allow_changes=True)
    assert summary["data"]["preprocessing"]["features"] == before
    assert np.isfinite(summary["metrics"]["val/loss"])


def test_an_export_can_be_fed_by_its_description_alone(caplog):
    summary = run(*shops(), "run.dir=out")
    write("new.csv", "age,town,size\n1,Oslo,40\n,São  Paulo,\n0,Lima,55\n2,n/a,50\n")
    described = json.loads(export("out", format="safetensors").with_suffix(".json").read_bytes())
    steps, rows = described["preprocessing"], []
    assert all(f"`{key}`" in " ".join(steps["steps"]) for key in ("fill", "categories", "marks_gaps"))
    for cells in csv.DictReader(Path("new.csv").read_text("utf-8").splitlines()):
        row = []
        for feature in steps["features"]:
            cell = " ".join(cells[feature["column"]].split())
            is_gap = cell in ("", "n/a")
            if feature["fill"] is not None:
                row.append(feature["fill"] if is_gap else float(cell))
            row += [cell == category for category in feature["categories"] or []]
            row += [is_gap] * feature["marks_gaps"]
        rows.append(row)
    inputs = torch.from_numpy((np.array(rows, "float64") - steps["mean"]) / steps["std"]).float()
    assert described["input"]["shape"] == ["batch", 7]
    model = torch.export.load(export("out", format="pt2")).module()
    ours = [one["values"]["target"] for one in predict("out", Path("new.csv"))]
    assert model(inputs).flatten().tolist() == pytest.approx(ours, rel=1e-5)
    assert "new.csv:4: column town has a category that the model has not learnt" in caplog.text
    record = summary["data"]["preprocessing"]
    assert Preprocessing.from_record(record).as_record() == record
    np.save("new.npy", np.ones((2, 3)))
    with pytest.raises(InputError, match="which no array holds"):
        predict("out", Path("new.npy"))


def check(*overrides):
    done = command("check", quick_config(), "--data", *TABLE, *overrides)
    text = " ".join((done.out + done.err).split())
    return done.status, re.findall(r"Column (\w+) gives the target away", text), text


def test_check_names_what_gives_a_class_away_and_nothing_else():
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, 400)
    table(
        alive=np.array(["dead", "living"])[label],
        boat=np.where(label, rng.integers(1, 20, 400), np.nan),
        score=label + rng.random(400),
        strong=4 * label + rng.normal(size=400),
        noise=rng.random(400),
        ticket=[f"t{one}" for one in rng.permutation(400)],
        label=label,
    )
    status, named, text = check(
        "data.args.categories=[ticket]", "data.val_fraction=0", "data.test_fraction=0"
    )
    assert (status, named) == (2, ["alive", "boat", "score"])
    assert f"alive categories: 2 0 boat numbers {(label == 0).sum()} ticket unused 0" in text
    assert check("data.args.inputs=[score, noise]")[:2] == (0, ["score"])


def test_check_names_copies_of_a_quantity_and_nothing_else():
    rng = np.random.default_rng(0)
    price = np.exp(rng.normal(5, 2, 150))
    columns = {"euros": -0.9 * price + 3, "log": np.log(price).round(2), "noise": rng.random(150)}
    columns |= {"partly": np.where(rng.random(150) < 0.3, np.nan, price)}
    table(**columns, strong=np.log(price) + rng.normal(0, 0.2, 150), target=price)
    assert check("task.name=regression")[:2] == (2, ["euros", "log", "partly"])


def test_check_counts_groups_and_takes_no_patients_own_value_for_a_leak():
    rng = np.random.default_rng(0)
    patient = np.arange(30).repeat(12)
    table(patient=patient, height=rng.normal(size=30)[patient], pulse=rng.random(360), label=patient % 2)
    assert check()[1] == ["patient", "height"]
    status, named, text = check("data.group=patient")
    assert (status, named) == (0, [])
    assert sum(map(int, re.search(r"groups (\d+) (\d+) (\d+)", text).groups())) == 30


def test_check_takes_no_repeated_rows_for_a_leak():
    rng = np.random.default_rng(0)
    table(
        x=rng.random(100).repeat(10), y=rng.random(100).repeat(10), label=rng.integers(0, 2, 100).repeat(10)
    )
    assert check()[:2] == (0, [])


@pytest.mark.full
def test_the_benchmark_runs():
    rng = np.random.default_rng(0)
    x, town = rng.normal(size=60), rng.choice(["Oslo", "Bern"], 60)
    table("penguins.csv", x=x, town=town, species=np.where(x > 0, "a", "b"))
    table("titanic.csv", x=x, town=town, alive=x > 0, survived=(x > 0) * 1)
    table("mpg.csv", x=x, town=town, name=town, mpg=3 * x)
    done = python("-m", "benchmarks.tables", Path.cwd(), "--set", "training.max_steps=1", cwd=ROOT)
    # One step is not enough, and the status says so.
    assert (done.returncode, len(done.stdout.splitlines())) == (1, 5), done.stderr
