"""Finding, decoding and caching CIFAR."""

import hashlib
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from framework.data.sources.cifar import CIFAR, Copy
from framework.host.errors import InputError
from framework.host.system import os_name
from framework.runs.loaders import source_of
from support import (
    config_of,
    fake_archive,
    fake_cifar,
    run,
)

BATCHES = Path("data/cifar-10-batches-py")


def source(*overrides, name="cifar10"):
    return source_of(config_of(f"data.source={name}", "data.val_fraction=0", *overrides))


def pixels_of(found):
    train = found.splits["train"]
    return train.inputs[train.rows]


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("layout", ["py", "bin"])
def test_each_layout_gives_its_pixels_labels_and_names(layout, classes):
    pixels, labels = fake_cifar("data", layout, classes)
    found = source(name=f"cifar{classes}")
    assert np.array_equal(pixels_of(found), pixels)
    assert found.splits["train"].targets == labels.tolist()
    assert found.facts["classes"] == [f"class{n}" for n in range(classes)]
    assert found.facts["std"] == pytest.approx(pixels.std((0, 2, 3)))


def test_the_fingerprint_is_of_the_data_not_its_layout():
    fake_cifar("py")
    fake_cifar("bin", "bin")
    fake_archive("archive")
    fake_cifar("other", seed=1)
    roots = "py", "bin", "archive", "py/cifar-10-batches-py", "archive/cifar-10-python.tar.gz", "other"
    *same, other = (source(f"data.root={root}").facts["fingerprint"] for root in roots)
    assert len(set(same)) == 1
    assert other not in same


def test_unofficial_files_get_one_line_and_a_recorded_fingerprint(caplog):
    fake_cifar("data")
    before = sorted(Path("data").rglob("*"))
    facts = run("data.source=cifar10")["data"]
    (line,) = caplog.messages
    assert "not the official CIFAR-10" in line
    assert facts["fingerprint"][:16] in line
    assert not facts["official"]
    assert sorted(Path("data").rglob("*")) == before


def test_official_files_get_no_line(monkeypatch, caplog):
    fake_cifar("data")
    cifar = CIFAR["cifar10"]
    train, test = (
        {name: hashlib.md5((BATCHES / name).read_bytes()).hexdigest() for name in files}
        for files in (cifar.python.train, cifar.python.test)
    )
    monkeypatch.setitem(
        CIFAR, "cifar10", replace(cifar, python=replace(cifar.python, train=train, test=test))
    )
    assert source().facts["official"]
    assert caplog.messages == []


def test_this_systems_data_root_comes_first():
    pixels, _ = fake_cifar("elsewhere")
    fake_cifar("data", seed=1)
    assert np.array_equal(
        pixels_of(source(f"training.platform_settings.{os_name()}.data_root=elsewhere")), pixels
    )


def test_files_are_converted_once_and_again_when_they_change(monkeypatch):
    decoded, decode = [], Copy.decode
    monkeypatch.setattr(Copy, "decode", lambda copy: decoded.append(copy) or decode(copy))
    fake_cifar("data")
    source()
    assert len(pickle.dumps(source().splits["train"].inputs)) < 1000
    assert len(decoded) == 1
    shutil.rmtree("data")
    pixels, _ = fake_cifar("data", seed=1)
    assert np.array_equal(pixels_of(source()), pixels)


@pytest.mark.parametrize("name", ["train-pixels.npy", "test-labels.npy", "index.json"])
@pytest.mark.parametrize("keep", [0, 0.5, None])
def test_a_damaged_cache_is_made_again(name, keep):
    pixels, _ = fake_cifar("data")
    source()
    (path,) = Path("cache").glob(f"*/{name}")
    content = path.read_bytes()
    path.unlink()
    if keep is not None:
        path.write_bytes(content[: int(len(content) * keep)])
    assert np.array_equal(pixels_of(source()), pixels)
    assert path.read_bytes() == content


def test_a_cache_whose_content_changed_is_made_again():
    pixels, _ = fake_cifar("data")
    source()
    (path,) = Path("cache").glob("*/train-pixels.npy")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert np.array_equal(pixels_of(source()), pixels)


def test_a_half_unpacked_folder_gives_way_to_its_archive(caplog):
    fake_archive("data")
    pixels, _ = fake_cifar("data")
    (BATCHES / "data_batch_4").unlink()
    assert np.array_equal(pixels_of(source()), pixels)
    assert "lacks data_batch_4" in caplog.text


class Payload:
    def __reduce__(self):
        return Path.mkdir, (Path("code-ran"),)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "cut short"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1]})[:3000], "cut short"),
        (
            pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 10]}),
            "image 1 has the label 10",
        ),
        (pickle.dumps({"data": np.zeros((2, 3072)), "labels": [0, 1]}), "rows of 3,072 bytes"),
        (pickle.dumps(Payload()), "it asks to run"),
    ],
    ids=["empty", "half", "label", "floats", "code"],
)
def test_a_wrong_batch_is_named_and_left_alone(content, problem):
    fake_cifar("data")
    (BATCHES / "data_batch_3").write_bytes(content)
    with pytest.raises(InputError, match=f"(?s)data_batch_3: .*{problem}.*Put a good copy"):
        source()
    assert (BATCHES / "data_batch_3").read_bytes() == content
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_batches_in_any_pickle_protocol(protocol):
    pixels, _ = fake_cifar("data")
    path = BATCHES / "data_batch_1"
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()), protocol))
    assert np.array_equal(pixels_of(source()), pixels)
