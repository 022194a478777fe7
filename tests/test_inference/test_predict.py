"""crosstrain predict"""

import csv
import io
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from data_support import listing_of
from framework import make_loader
from pictures import cut_in_half, saved
from support import GAN, ON_WINDOWS, checkpoint, config_of, contents, own, read_lines, write
from using import (
    COLOURS,
    ON_PHOTOS,
    awkward_photos,
    command,
    houses,
    on_houses,
    on_photos,
    on_tags,
    photo,
    photos,
    predicted,
    refusal,
    trained,
)


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_files_folders_wildcards_tables_and_arrays_agree_with_the_data_gone():
    on_photos()
    shutil.rmtree("photos")
    photos("new [1]", count=2, seed=1)
    for junk in ".ipynb_checkpoints/a.png", "red/._00.png", "Thumbs.db", "__MACOSX/b.png":
        write(f"new [1]/{junk}", "junk")
    files = [f"new [1]/{colour}/{number:02}.png" for colour in COLOURS for number in range(2)]
    expected = predicted("out", *files)
    assert [(one["file"], one["label"]) for one in expected] == [(file, file.split("/")[1]) for file in files]
    write("list.csv", "\n".join(["file", *files]))
    for given in "new [1]", "new [1]/*/*.png", "new [1]/**/*", "new [1]/*", "list.csv":
        assert predicted("out", given) == expected, given
    np.save("new.npy", np.stack([np.asarray(Image.open(file)) for file in files]))
    as_rows = [{**one, "file": "new.npy", "row": row} for row, one in enumerate(expected)]
    assert predicted("out", "new.npy") == as_rows


def test_it_sees_awkward_files_as_evaluation_does():
    on_photos("training.epochs=1", "training.optimizer.lr=0.001")
    files = awkward_photos("odd/red")
    found = predicted("out", *files, "--top", 3)
    of_red = [next(one["probability"] for one in line["top"] if one["label"] == "red") for line in found]
    loss = command("evaluate", "out", "data.root=odd", "--json").json["metrics"]["all/loss"]
    assert loss == pytest.approx(np.mean([-math.log(share) for share in of_red]), rel=1e-5)
    # The turned and the CMYK file show one picture, which the grey one does not.
    assert abs(of_red[4] - of_red[1]) < 0.01 < abs(of_red[2] - of_red[1])


def test_digits_as_an_array_and_as_a_file_get_the_test_accuracy():
    summary = trained()
    test = listing_of("digits", ".").splits["test"]
    pixels, labels = test.inputs[test.rows], test.labels[test.rows]
    np.savez_compressed("digits.npz", x=pixels, y=labels)
    found = predicted("out", "digits.npz")
    hits = np.mean([one["label"] == str(label) for one, label in zip(found, labels, strict=True)])
    assert hits == pytest.approx(summary["metrics"]["test/accuracy"])
    # The run's white is 16.
    saved("first.png", Image.fromarray((pixels[0, 0] * (255 / 16)).round().astype(np.uint8)))
    assert predicted("out", "first.png")[0]["probability"] == pytest.approx(found[0]["probability"], abs=0.01)


def test_unreadable_files_are_named_and_the_others_predicted():
    on_photos()
    cut_in_half(saved("new/half.jpg", photo("red", 0, 200, 200)))
    saved("new/whole.png", photo("red", 0))
    Path("none").mkdir()
    np.save("flat.npy", np.zeros((2, 5), np.float32))
    done = command(
        "predict", "out", "gone.png", "new", "*.gif", "none", "flat.npy", "--output", "a/b/out.jsonl"
    )
    assert done.status == 2
    assert [line["file"] for line in read_lines("a/b/out.jsonl")] == ["new/whole.png"]
    for told in (
        "gone.png: there is no",
        "half.jpg: is damaged",
        "*.gif: no file",
        "none: holds no",
        "flat.npy: ",
    ):
        assert told in done.err
    assert "Predicted 1 sample, into a/b/out.jsonl. Some inputs could not be" in done.err
    kept = contents("a")
    refusal("predict", "out", "new/half.jpg", "--output", "a/b/out.jsonl")
    assert contents("a") == kept


def test_the_output_replaces_no_input_and_none_of_the_runs_files():
    on_photos()
    write("list.csv", "file\nphotos/red/00.png\n")
    before = contents(".")
    hints = {
        ("list.csv", "--output", "./list.csv"): "is one of the inputs",
        ("*.csv", "--output", "list.csv"): "is one of the inputs",
        ("photos", "--output", "photos/red/11.png", "--format", "csv"): "is one of the inputs",
        ("photos", "--output", "out/metrics.jsonl"): "the run's own files",
        ("photos", "--output", "out.xlsx"): "must end in .csv or .jsonl",
        ("photos", "--output", "out.csv", "--format", "jsonl"): "does not go with",
        ("photos", "--output", "photos", "--format", "csv"): "--output",
        ("photos", "--output", "list.csv/out.csv"): "can't be written",
        ("run.device=cpu",): "Name what to predict",
    }
    for arguments, hint in hints.items():
        assert hint in refusal("predict", "out", *arguments)
    assert contents(".") == before


@pytest.mark.windows
def test_names_stay_text(monkeypatch):
    photos()
    for colour, name in ("red", "=1+1"), ("green", "猫"), ("blue", "-1"):
        shutil.move(f"photos/{colour}", f"photos/{name}")
    trained(*ON_PHOTOS, "training.batch_size=8", "training.optimizer.lr=0.02")
    names = ["+a.png", "-2+3.png", "@a.png", " =a.png", "a;=b.png", "照片.png"]
    names += [] if ON_WINDOWS else ["\ta.png", "\r=a.png", "\x1b[2Ja\n\x9b.png"]
    names[4] += "" if ON_WINDOWS else "\n=c.png"
    for name, colour in zip(names, [*COLOURS] * 3, strict=False):
        saved(f"new/{name}", photo(colour, 0))
    monkeypatch.chdir("new")
    assert command("predict", "../out", ".", "--output", "../结果.csv", "--top", 2).status == 0
    content = Path("../结果.csv").read_bytes()
    heading, *rows = rows_of(content.decode("utf-8-sig"))
    assert content[:3] == b"\xef\xbb\xbf"
    assert heading == ["file", "label", "probability", "label_2", "probability_2"]
    assert {row[1] for row in rows} == {"'=1+1", "猫", "-1"}
    assert {row[0].replace("'", "") for row in rows} == set(names)
    starts = {cell.lstrip(" ")[0] for row in rows for cell in re.split("[;\n]", row[0])}
    assert starts.isdisjoint("=+-@\t\r")
    assert {line["file"] for line in predicted("../out", ".")} == set(names)
    for form in "table", "csv", "jsonl":
        lines = command("predict", "../out", ".", "--format", form).out.split("\n")
        assert len(lines) == len(names) + 1 + (form != "jsonl")
        assert all(map(str.isprintable, lines))


def test_regression_gives_numbers_in_the_targets_units():
    on_houses()
    Path("houses.csv").unlink()
    prices = houses("new.csv", ("rooms", "area"), seed=1)["price"]
    heading, *rows = rows_of(command("predict", "out", "new.csv", "--format", "csv").out)
    values = np.array([float(row[2]) for row in rows])
    assert heading == ["file", "row", "predicted_price"]
    assert rows[1][:2] == ["new.csv", "3"]
    assert values.min() < 0
    assert np.abs(values - prices).mean() < 0.2 * prices.std()
    write("gaps.csv", "area,rooms\n50,2\n60,\n70,3\n")
    np.save("gaps.npy", [[50, 2], [60, np.nan], [70, 3]])
    assert [line["row"] for line in predicted("out", "gaps.csv")] == [2, 3, 4]
    done = command("predict", "out", "gaps.csv", "gaps.npy", "data.args.missing=raise", "--format", "jsonl")
    assert done.status == 2
    assert [line["row"] for line in done.lines] == [2, 4, 0, 2]
    assert [line["values"] for line in done.lines[:2]] == [line["values"] for line in done.lines[2:]]
    assert "line 3" in done.err
    assert "gaps.npy, row 1" in done.err
    assert "--top 2: the run predicts numbers" in refusal("predict", "out", "new.csv", "--top", 2)
    assert "not image files" in refusal("predict", "out", saved("a.png", photo("red", 0)))


def test_multilabel_gives_the_labels_and_each_probability():
    on_tags()
    write("new.csv", "y,x\n1,1\n1,-1\n-1,-1\n")
    assert [line["labels"] for line in predicted("out", "new.csv")] == [["east", "north"], ["north"], []]
    heading, first, *_ = rows_of(command("predict", "out", "new.csv", "--format", "csv").out)
    assert heading[2:] == ["labels", "probability_east", "probability_north"]
    assert first[2] == "east;north"
    assert predicted("out", "new.csv", "--top", 1)[1]["top"][0]["label"] == "north"


def test_a_callable_source_takes_arrays_that_are_ready():
    source = f"data.source={own('points')}"
    weights = checkpoint(trained(source, "training.batch_size=10", "model.args.hidden=[]"))["model"]
    inputs = next(iter(make_loader(config_of(source))))[0][:5]
    shares = (inputs @ weights["1.weight"].T + weights["1.bias"]).softmax(1)
    np.save("ready.npy", inputs.double().numpy())
    assert [line["probability"] for line in predicted("out", "ready.npy")] == pytest.approx(
        shares.amax(1).tolist()
    )
    assert "numpy.save as one array of shape [samples, 4]" in refusal(
        "predict", "out", saved("a.png", photo("red", 0))
    )
    np.save("wide.npy", np.zeros((2, 5)))
    np.save("objects.npy", np.array([{}]))
    np.savez("two.npz", a=inputs, b=inputs)
    for name in "wide.npy", "objects.npy", "two.npz":
        done = command("predict", "out", name, "ready.npy", "--format", "jsonl")
        assert done.status == 2, done.err
        assert len(done.lines) == 5, done.err
        assert f"{name}: " in done.err, done.err
    inputs[1, 0] = torch.nan
    np.savez("one.npz", inputs)
    done = command("predict", "out", "one.npz", "--format", "jsonl")
    assert done.status == 2
    assert [line["row"] for line in done.lines] == [0, 2, 3, 4]


def test_a_users_task_gives_plain_outputs_or_a_cure():
    text = f"data.source={own('sentences')}", f"data.collate={own('pad')}", f"task.name={own('TextTask')}"
    trained(*text, f"model.name={own('bag_of_words')}")
    np.save("tokens.npy", np.array([[1, 1, 0], [2, 0, 0]], np.int32))
    assert [len(line["outputs"]) for line in predicted("out", "tokens.npy")] == [2, 2]
    trained(*GAN, "run.dir=gan")
    assert "call it from your own code" in refusal("predict", "gan", "tokens.npy")


def test_what_would_give_wrong_labels_is_refused_or_told():
    on_photos("training.max_steps=1")
    np.save("one.npy", np.asarray(photo("red", 0)))
    assert "save image[None]" in refusal("predict", "out", "one.npy")
    shutil.copytree("out", "twin")
    assert predicted("out", "photos/red/00.png", "--checkpoint", "twin/checkpoints/last.pt")
    shutil.move("out", "before")
    shutil.move("photos/blue", "photos/sky")
    trained(*ON_PHOTOS, "training.max_steps=1")
    other = "--checkpoint", "before/checkpoints/last.pt"
    assert "other classes" in refusal("predict", "out", "photos/red/00.png", *other)
