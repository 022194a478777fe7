"""`predict` and `export` give the model what training gave it, or refuse."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from framework.runs.loaders import source_of
from pictures import saved
from support import config_of, fake_cifar, write
from using import COLOURS, command, on_photos, photo, predicted, refusal, trained

OWN = """
    import torch
    from torch.nn.functional import cross_entropy
    from torch.utils.data import default_collate

    def negated(samples):
        inputs, labels = default_collate(samples)
        return -inputs, labels

    def reversed_(samples):
        return default_collate(samples[::-1])

    def halved(samples):
        inputs, labels = default_collate(samples)
        return inputs[..., ::2], labels

    def centred(samples):
        inputs, labels = default_collate(samples)
        return inputs - inputs.mean(0), labels

    def leaking(samples):
        inputs, labels = default_collate(samples)
        return inputs + labels.view(-1, 1, 1, 1), labels

    def flipped(samples):
        inputs, labels = default_collate(samples)
        return inputs.flip(-1) if torch.rand(()) < 0.5 else inputs, labels

    class Negating:
        def loss(self, model, batch):
            return cross_entropy(model.forward(0.01 * torch.randn_like(batch[0]) - batch[0]), batch[1])

    class Squaring:
        def loss(self, model, batch):
            return cross_entropy(model(batch[0] ** 2), batch[1])
"""
NAMES = list(COLOURS)


def pictures(suffix, convert=lambda image: image):
    """Of several shapes. Gives the test's files and labels."""
    for split in "train", "test":
        for number in range(12):
            image = photo(NAMES[number % 3], [len(split), number], 12 + number, 22 - number)
            saved(f"d/{split}/{NAMES[number % 3]}/{number}.{suffix}", convert(image))
    return (files := sorted(Path("d/test").glob("*/*"))), [file.parent.name for file in files]


def folder(*how):
    return ("data.source=folder", "data.root=d"), *pictures(*how)


def listed():
    for split in "train", "test":
        for number in range(12):
            saved(f"d/{split}/{number}.png", photo(NAMES[(number + len(split)) % 3], [len(split), number]))
        write(
            f"d/{split}.csv",
            "\n".join(["file,label", *(f"{n}.png,{NAMES[(n + len(split)) % 3]}" for n in range(12))]),
        )
    return (
        ("data.source=table", "data.root=d", "data.args.images=train"),
        ["d/test.csv"],
        [NAMES[(n + 4) % 3] for n in range(12)],
    )


def arrays(shape, dtype):
    values, labels = (
        np.random.default_rng(0).integers(256 if dtype == "u1" else 3, size=(24, *shape)).astype(dtype),
        NAMES * 4,
    )
    np.savez(write("d/a.npz"), x_train=values[:12], y_train=labels, x_test=values[12:], y_test=labels)
    return ("data.source=arrays", "data.root=d/a.npz"), ["d/a.npz"], labels


def table():
    values = np.random.default_rng(0).normal(1, 0.5, (2, 12, 2))
    write(
        "d/train.csv",
        "\n".join(["a,b,label", *(f"{a},{b},{NAMES[n % 3]}" for n, (a, b) in enumerate(values[0]))]),
    )
    write(
        "d/test.csv",
        "\n".join(["label,b,a", *(f"{NAMES[n % 3]},{b},{a}" for n, (a, b) in enumerate(values[1]))]),
    )
    return ("data.source=table", "data.root=d"), ["d/test.csv"], NAMES * 4


def raw_test_split(*chosen):
    test = source_of(config_of(*chosen)).splits["test"]
    np.save(write("d/test.npy"), test.inputs[test.rows])
    return chosen, ["d/test.npy"], [test.classes[label] for label in test.labels[test.rows]]


def cifar():
    fake_cifar("d", per_file=4)
    return raw_test_split("data.source=cifar10", "data.root=d")


def torchvision():
    files, labels = pictures("jpg")
    shutil.copytree("d", "d/country211")
    shutil.copytree("d/train", "d/country211/valid")
    return ("data.source=torchvision/Country211", "data.root=d"), files, labels


FILES = {
    "png": lambda: folder("png"),
    "jpeg": lambda: folder("jpg"),
    "12 bits": lambda: folder(
        "png", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype("u2") * 16)
    ),
    "floats": lambda: folder(
        "tif", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype("f4") + 900)
    ),
    "listed": listed,
    "torchvision": torchvision,
}
IMAGES = FILES | {
    "colour array": lambda: arrays((9, 7, 3), "u1"),
    "grey array": lambda: arrays((6, 6), "u1"),
    "digits": lambda: raw_test_split("data.source=digits"),
    "cifar": cifar,
}
SOURCES = IMAGES | {"table": table, "numbers": lambda: arrays((2, 6), "f8")}


def options_for(source):
    choices = [
        ["data.collate=mine.py:negated", "data.collate=mine.py:reversed_", "data.collate=mine.py:halved"]
    ]
    choices += [["task.name=mine.py:Squaring"], ["data.normalize={mean: [0.3], std: [0.4]}"]]
    choices += [["data.image_size=8", "data.image_size=[6, 10]"], ["data.augment.flip=true"]] * (
        source in IMAGES
    )
    choices += [["data.cache=decoded"]] * (source in FILES)
    return st.tuples(*(st.sampled_from([None, *some]) for some in choices))


@pytest.mark.parametrize("source", SOURCES)
@settings(
    max_examples=3, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_predicting_the_test_split_gives_the_runs_test_score(source, data):
    for old in "out", "d":
        shutil.rmtree(old, ignore_errors=True)
    write("mine.py", OWN)
    chosen, files, labels = SOURCES[source]()
    options = ["data.image_size=12"] * (source in FILES) + [*filter(None, data.draw(options_for(source)))]
    summary = trained(*chosen, *options, "training.max_steps=3", "training.optimizer.lr=0.002")
    answers = zip(predicted("out", *files, "--top", "10"), labels, strict=True)
    chances = [
        one["probability"] for answer, label in answers for one in answer["top"] if one["label"] == label
    ]
    assert -np.log(chances).mean() == pytest.approx(summary["metrics"]["test/loss"], rel=1e-3)


@pytest.mark.parametrize(("collate", "cause"), [("centred", "other samples"), ("leaking", "the label too")])
def test_an_input_that_takes_more_than_its_sample_is_refused(collate, cause):
    write("mine.py", OWN)
    on_photos(f"data.collate=mine.py:{collate}")
    assert cause in refusal("predict", "out", "photos")


@pytest.mark.parametrize("code", ["data.collate=mine.py:negated", "task.name=mine.py:Squaring"])
def test_an_export_does_not_leave_out_what_changes_the_inputs(code):
    write("mine.py", OWN)
    on_photos(code)
    key = code.partition("=")[0]
    assert f"{key} changes the inputs" in refusal("export", "out")
    assert not Path("out/export").exists()
    assert command("export", "out", "--format", "safetensors").status == 0
    assert key in Path("out/export/model.json").read_text("utf-8")


def test_a_collate_that_only_mixes_or_orders_samples_is_no_obstacle():
    mixing = """
    def mixed(samples):
        from torchvision.transforms import v2
        return v2.MixUp(num_classes=3)(*default_collate(samples))[0], default_collate(samples)[1]
    """
    write("mine.py", OWN + mixing)
    on_photos("data.collate=mine.py:mixed")
    plain = predicted("out", "photos", "data.collate=null")
    assert [one["probability"] for one in predicted("out", "photos")] == pytest.approx(
        [one["probability"] for one in plain], abs=1e-4
    )
    assert command("export", "out", "--format", "pt2").status == 0


@pytest.mark.parametrize("code", ["data.collate=mine.py:flipped", "task.name=mine.py:Negating"])
def test_code_that_draws_gives_a_file_one_answer_and_the_right_one(code):
    write("mine.py", OWN)
    on_photos(code)
    answers = predicted("out", *["photos/red/00.png"] * 4)
    assert answers[0]["label"] == "red"
    assert answers == [answers[0]] * 4
