"""The `folder` source."""

import os
import pickle
import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from PIL import Image

from framework import make_loader
from framework.data.decode import open_image
from framework.data.image_files import ImageFiles, files_fingerprint
from framework.data.listing import FlatPaths
from framework.data.sources.folder import list_folder
from framework.host.errors import InputError
from framework.host.files import local_path
from framework.runs.loaders import source_of
from pictures import cut_in_half, noise, numbered, saved, tree
from support import ON_WINDOWS, config_of, run, write

FOLDER = "data.source=folder", "data.image_size=8"
TWO = "cat/a.png", "dog/b.png"
needs_links = pytest.mark.skipif(ON_WINDOWS, reason="Windows lets few users make links")


def listing_of(root="data"):
    return list_folder(local_path(str(root)), "classification")


def found_in(root="data"):
    """Each split's files and classes, in their order."""
    listing = listing_of(root)
    return {
        name: [(inputs.paths[row], listing.classes[labels[row]]) for row in rows]
        for name, (inputs, labels, rows) in listing.splits.items()
    }


def inside(folder, names=TWO):
    return [f"{folder}/{name}" for name in names]


def labelled(*names):
    return [(name, name.partition("/")[0]) for name in names]


def told(caplog):
    return caplog.text.replace("\\", "/")


def test_classes_and_files_are_sorted_at_any_depth(caplog):
    names = "Zebra/a.PNG", "cat/10.Jpg", "cat/2020/deep/b.webp", "cat/9.jpeg", "cat-like/a.bmp", "猫/一.tif"
    tree("data", *reversed(names))
    assert found_in() == {"train": labelled(*names)}
    assert listing_of().classes == ["Zebra", "cat", "cat-like", "猫"]
    assert caplog.text == ""


@pytest.mark.parametrize(
    "spellings",
    ["train val test", "Train Valid TEST", "training validation testing", "training_set val-set TestData"],
)
def test_ready_made_splits_under_their_usual_names(spellings, caplog):
    tree("data", *(name for split in spellings.split() for name in inside(split)))
    assert found_in() == dict.fromkeys(["train", "val", "test"], labelled(*TWO))
    assert caplog.text == ""


def test_labels_come_by_name_from_train():
    tree("data", *numbered("train/a", "train/b", "train/c", "val/b", "val/c", count=1))
    assert listing_of().splits["val"].labels.tolist() == [1, 2]
    tree("data", "val/d/1.png")
    with pytest.raises(InputError, match=r"val.d: train has no images of the class d\. Add training"):
        listing_of()


def test_junk_is_ignored_at_every_depth(caplog):
    tree("data", *inside("train"), *inside("test"), "train/cat/deep/c.png")
    clean = found_in(), listing_of().fingerprint
    for folder in "data", "data/train", "data/test/dog", "data/train/cat/deep":
        tree(folder, ".ipynb_checkpoints/a-checkpoint.png", "__MACOSX/cat/a.png", "@eaDir/a.png/thumb.jpg")
        for name in ".DS_Store", "Thumbs.db", "._a.jpg", "Desktop.ini":
            write(Path(folder, name), "junk")
    assert found_in() == clean[0]
    assert listing_of().fingerprint == clean[1]
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("names", "notice"),
    [
        ([*TWO, "c.png", "d.png"], "Left out 2 images that are in no class folder, such as data/c.png."),
        ([*TWO, "cat/c.pdf"], "Left out 1 file that is not an image in a known format: data/cat/c.pdf."),
        ([*TWO, "bird/.hidden.png"], "Left out 1 class with no images: data/bird."),
        ([*inside("train"), "test/1.png"], "1 split with no images in class folders: data/test. `crosstrain"),
        ([*inside("train"), "test/unknown/1.png"], "1 split with no images in class folders: data/test."),
        ([*inside("train"), "extra/cat/1.png"], "1 folder that is not train, val or test: data/extra."),
        (inside("pets"), "data holds only one folder, so data/pets is read in its place."),
        (inside("archive/pets/train"), "so data/archive/pets is read"),
        (inside("train/train"), "so data/train/train is read"),
    ],
)
def test_what_is_left_out_gets_a_notice(names, notice, caplog):
    tree("data", *names)
    assert found_in() == {"train": labelled(*TWO)}
    assert notice in told(caplog)


@pytest.mark.parametrize(
    ("names", "classes", "notice"),
    [
        (["bus/a.png", "train/a.png"], ["bus", "train"], ""),
        (["invalid/a.png", "valid/a.png"], ["invalid", "valid"], "data/valid is read as a class"),
        ([*TWO, "test/1.png"], ["cat", "dog", "test"], "data/test is read as a class"),
        ([*inside("seg_train"), *inside("seg_test")], ["seg_test", "seg_train"], "If it is a split, put"),
        (["cat/a.png"], ["cat"], "holds only the class cat"),
    ],
)
def test_classes_that_may_be_a_mistake(names, classes, notice, caplog):
    assert listing_of(tree("data", *names)).classes == classes
    assert notice in told(caplog) if notice else not caplog.text


@pytest.mark.parametrize(
    ("names", "root", "message"),
    [
        (TWO, "dota", r"dota: there is no such folder\. Set data\.root .* Did you mean data\?"),
        (TWO, "data/cat/a.png", "is a file, not a folder. Unpack it"),
        (["a.png"], "data", "data: its images are in no class folders.*data.source: table"),
        (["train/a.png", "test/b.png"], "data", "train: its images are in no class folders"),
        (["cat/a.pdf"], "data", "data: holds no images"),
        (inside("test"), "data", "has the split test, but none to train on"),
        ([*TWO, *inside("val")], "data", "has the split val, but none to train on"),
        ([*inside("train"), *inside("val"), *inside("valid")], "data", "both val and valid could be"),
        ([*inside("train"), "val/Cat/a.png"], "data", r"of the class Cat\. Did you mean cat\?"),
    ],
)
def test_a_wrong_layout_is_refused_with_the_cure(names, root, message):
    tree("data", *names)
    with pytest.raises(InputError, match=message):
        listing_of(root)


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_other_labels_need_a_table(kind):
    with pytest.raises(InputError, match=f"{kind} needs other labels.*data.source: table"):
        list_folder(tree("data", *TWO), kind)


@needs_links
def test_links_are_followed_but_not_round_a_loop(caplog):
    tree(".", "data/cat/a.png", "pool/dog/b.png", "pool/more/c.png")
    links = {
        "data/dog": "../pool/dog",
        "data/cat/b.png": "../../pool/dog/b.png",
        "data/cat/more": "../../pool/more",
        "data/cat/up": "..",
        "pool/dog/up": "..",
        "pool/more/back": "../../data/cat",
        "data/cat/gone.png": "nowhere",
        "data/cat/self.png": "self.png",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert found_in() == {"train": labelled("cat/a.png", "cat/b.png", "cat/more/c.png", "dog/b.png")}
    assert "3 links back to folders" in caplog.text
    assert "2 links that lead nowhere, such as data/cat/gone.png" in caplog.text


def pgm_files(root, *names):
    """Their bytes depend on no encoder."""
    for number, name in enumerate(names):
        path = local_path(root) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 2 2 255\n%04d" % number)
    return listing_of(root)


@pytest.mark.windows
def test_order_and_fingerprint_are_the_same_on_any_system_and_at_any_depth():
    names = "caf\xe9/Z.pgm", "caf\xe9/f.pgm", "caf\xe9/\xe9.pgm", "caff/a/b.pgm", "caff/a0.pgm"
    composed = pgm_files("data", *names)
    deep = "/".join(["elsewhere", *["d" * 60] * 5])
    decomposed = pgm_files(deep, *(name.replace("\xe9", "e\u0301") for name in names))
    for listing in composed, decomposed:
        inputs, _, rows = listing.splits["train"]
        assert [int(inputs.image(row).tobytes()) for row in rows] == [3, 4, 0, 1, 2]
        assert listing.classes == ["caff", "caf\xe9"]
        assert listing.fingerprint[:16] == "f457e0edb6f26350"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes any bytes as a name")
def test_a_name_that_is_not_unicode():
    listing = pgm_files("data", os.fsdecode(b"caf\xe9/\xff.pgm"), "dog/a.pgm")
    assert listing.classes == ["caf\\udce9", "dog"]
    assert listing.splits["train"].inputs.image(0).tobytes() == b"0000"


def test_the_fingerprint_follows_names_sizes_content_and_splits_but_not_times():
    path, seen = Path("data/train/cat/a.pgm"), [pgm_files("data", "train/cat/a.pgm", "train/dog/b.pgm")]
    os.utime(path, (0, 0))
    assert listing_of().fingerprint == seen[0].fingerprint
    changes = [
        lambda: write(path, "P5 2 2 255\n9999"),
        lambda: path.rename(path.with_name("b.pgm")),
        lambda: shutil.copytree("data/train", "data/val"),
        lambda: Path("data/val").rename("data/test"),
        lambda: Path("data/test/cat/b.pgm").rename("data/test/dog/a.pgm"),
    ]
    for change in changes:
        change()
        seen.append(listing_of())
    assert len({listing.fingerprint for listing in seen}) == 6


def test_the_fingerprint_names_a_missing_file():
    with pytest.raises(InputError, match=r"gone\.png: there is no such file"):
        files_fingerprint(ImageFiles(tree("data", *TWO), FlatPaths([*TWO, "cat/gone.png"])))


def test_paths_are_kept_as_given_in_a_few_objects():
    names = ["", "猫/\udcff.png", *(f"class/{number}.jpg" for number in range(20_000))]
    sent = pickle.dumps(ImageFiles(Path(), FlatPaths(names)))
    tracemalloc.start()
    paths = pickle.loads(sent).paths
    objects = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert objects < 500
    assert list(paths) == names
    assert paths[1] == names[1]
    assert paths[-1] == names[-1]
    assert list(FlatPaths([])) == []


def test_training_and_prediction_see_the_same_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    tree("data", *numbered("train/a", "train/b", count=2), "val/a/1.png")
    odd = [
        saved("data/test/a/1.jpg", noise(1, 16, 8).convert("CMYK"), exif=exif),
        saved("data/test/a/2.gif", noise(2)),
        saved("data/test/b/3.png", noise(3).convert("L")),
        saved("data/test/b/4.png", Image.new("RGBA", (5, 9))),
    ]
    config = config_of(*FOLDER)
    ((inputs, labels),) = make_loader(config, "test")
    alone = [source_of(config).splits["test"].preprocessing.from_image(open_image(path)) for path in odd]
    torch.testing.assert_close(inputs, torch.stack(alone))
    assert labels.tolist() == [0, 0, 1, 1]


def test_it_learns_from_class_folders_and_names_a_file_cut_in_half():
    for name in numbered("red", "blue", count=20):
        saved(Path("data", name), Image.blend(noise(name), Image.new("RGB", (8, 8), name[:-8]), 0.7))
    summary = run(*FOLDER, "training.batch_size=8")
    assert summary["data"]["sizes"] == {"train": 32, "val": 4, "test": 4}
    assert summary["data"]["classes"] == ["blue", "red"]
    assert summary["metrics"]["test/accuracy"] == 1
    broken = cut_in_half(saved("data/red/broken.jpg", noise(0, 64, 64)))
    with pytest.raises(InputError, match=re.escape(f"{broken}: is damaged")):
        run(*FOLDER)


@pytest.mark.parametrize("folders", [("train", "test1"), ("train2017", "val2017"), ("seg_train", "seg_test")])
def test_splits_without_class_folders_are_not_taken_for_classes(folders):
    for name in *folders, "other/train_red", "other/train_blue":
        folder = Path(name if "/" in name else f"data/{name}")
        folder.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(folder / "1.png")
    with pytest.raises(InputError, match="seem to be splits, whose images are in no class folders"):
        listing_of()
    assert listing_of("other").classes == ["train_blue", "train_red"]
