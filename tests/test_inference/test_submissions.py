"""crosstrain predict: probabilities, ids, chosen columns and test-time augmentation"""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from pyarrow import csv as arrow_csv
from pyarrow import parquet
from sklearn.metrics import roc_auc_score

from data_support import listing_of
from framework import predict
from support import write
from using import command, on_houses, on_photos, on_tags, predicted, refusal, trained


def written(*arguments):
    done = command("predict", "out", *arguments, "--output", "result.csv")
    assert done.status == 0, done.err
    return list(csv.DictReader(io.StringIO(Path("result.csv").read_text("utf-8-sig"), newline="")))


def digits_to_test():
    test = listing_of("digits", ".").splits["test"]
    np.save("digits.npy", test.inputs[test.rows])
    return test.labels[test.rows]


def test_probabilities_give_the_runs_auc_even_for_confident_answers():
    rng = np.random.default_rng(0)
    for name, scale in ("train", 1), ("test", 3):
        x = scale * rng.normal(size=200)
        is_yes = x + (name == "test") * 4 * rng.normal(size=200) > 0
        lines = [f"{one:.4f},{'yes' if yes else 'no'}" for one, yes in zip(x, is_yes, strict=True)]
        write(f"table/{name}.csv", "\n".join(["x,label", *lines]))
    summary = trained(
        "data.source=table", "data.root=table", "training.epochs=8", "training.optimizer.lr=0.3"
    )
    rows = written("table/test.csv", "--probabilities")
    assert list(rows[0]) == ["file", "row", "label", "probability", "probability_no", "probability_yes"]
    shares = np.array([float(row["probability_yes"]) for row in rows])
    assert (shares.astype(np.float32) == 1).sum() > 5
    assert roc_auc_score(is_yes, shares) == pytest.approx(summary["metrics"]["test/auc"], abs=1e-12)
    in_python = predict("out", Path("table/test.csv"), probabilities=True)
    assert [one["probabilities"]["yes"] for one in in_python] == shares.tolist()


def test_tta_gives_the_runs_tta_accuracy_and_classes_may_be_numbers():
    metrics, labels = trained("task.args.tta=mirror_shift")["metrics"], digits_to_test()
    assert metrics["test/accuracy"] != metrics["test/tta_accuracy"]
    for name, overrides in ("tta_accuracy", []), ("accuracy", ["task.args.tta=null"]):
        rows = written("digits.npy", *overrides, "--probabilities", "--top", 2)
        answers = np.array([int(row["label"]) for row in rows])
        assert (answers == labels).mean() == pytest.approx(metrics[f"test/{name}"])
    shares = np.array([[float(row[f"probability_{digit}"]) for digit in range(10)] for row in rows])
    assert shares.sum(1) == pytest.approx(1)
    assert shares.argsort(1)[:, -2].tolist() == [int(row["label_2"]) for row in rows]


def test_ids_come_first_as_written_and_in_the_tables_order():
    on_houses()
    ids = ["007", "1e5", "-aB3_x", "+4412", "a,b", "12345678901234567890", "=HYPERLINK(1)", "007"]
    write("new.csv", "\n".join(["area,Id,rooms", *(f'{50 + n},"{one}",2' for n, one in enumerate(ids))]))
    assert [one["Id"] for one in predicted("out", "new.csv")] == ids
    rows = written("new.csv")
    assert list(rows[0]) == ["Id", "file", "row", "predicted_price"]
    assert [row["Id"] for row in rows] == [*ids[:6], "'=HYPERLINK(1)", "007"]
    assert "would run the id =HYPERLINK(1)" in command("predict", "out", "new.csv", "--format", "csv").err

    # One header, though the first table has no ids.
    write("plain.csv", "area,rooms\n50,2")
    assert [row["Id"] for row in written("plain.csv", "new.csv")][:2] == ["", "007"]

    written("new.csv", "--columns", "Id, SalePrice=predicted_price")
    assert (
        Path("result.csv")
        .read_bytes()
        .startswith(f"Id,SalePrice\r\n007,{rows[0]['predicted_price']}".encode())
    )
    for words, told in {
        ("--columns", "Id,price"): "no column price. Choose from: Id, file, row, predicted_price",
        ("--columns", "Id,Id=row"): "two columns Id",
        ("--probabilities",): "predicts numbers",
    }.items():
        assert told in refusal("predict", "out", "new.csv", *words, "--output", "result.csv")
    assert Path("result.csv").read_text().startswith("Id,SalePrice")
    assert "has no columns" in refusal("predict", "out", "new.csv", "--columns", "Id", "--format", "jsonl")

    for name, heading in ("row", "row"), ("predicted_price", "id_predicted_price"):
        write("clash.csv", f"{name},area,rooms\nA,50,2")
        (row,) = written("clash.csv", f"data.args.id={name}")
        assert row[heading] == "A"
        # A batch of one may round differently.
        assert float(row["predicted_price"]) == pytest.approx(float(rows[0]["predicted_price"]), rel=1e-5)


def test_a_table_of_images_keeps_its_ids_past_an_unreadable_file():
    on_photos()
    write("photos/green/00.png", "no image")
    write("list.csv", "id,file\nz,photos/red/00.png\ny,photos/green/00.png\nx,photos/blue/00.png")
    done = command("predict", "out", "list.csv", "--format", "jsonl")
    assert done.status == 2
    assert [(one["id"], one["label"]) for one in done.lines] == [("z", "red"), ("x", "blue")]


def test_parquet_is_predicted_and_scored_as_its_csv_is():
    on_tags()
    parquet.write_table(arrow_csv.read_csv("tags.csv"), "tags.parquet")
    found = [predicted("out", name, "--probabilities", "--top", 1) for name in ("tags.csv", "tags.parquet")]
    assert [one["probabilities"] for one in found[0]] == [one["probabilities"] for one in found[1]]
    scores = command("evaluate", "out", "data.root=tags.parquet", "--split", "test", "--json").json
    assert scores["metrics"] == command("evaluate", "out", "--json").json["metrics"]
