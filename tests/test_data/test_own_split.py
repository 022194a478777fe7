"""A run records its split, keeps copies on one side, and sees every change to its data."""

import os
import shutil
from pathlib import Path
from threading import current_thread

import numpy as np
import pytest

from framework.data import duplicates
from framework.runs.loaders import source_of
from pictures import noise, numbered, saved, tree
from support import ROOT, config_of, halt, lasting, read_json, write
from using import command, refusal, scores_in, trained

RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(300, 48)).round(3), RNG.integers(2, size=300)
PIXELS = RNG.integers(256, size=(300, 4, 4, 3), dtype=np.uint8)
# It learns any labels by heart.
BY_HEART = "model.args.hidden=[256]", "training.epochs=25", "training.optimizer.lr=0.01"
BY_HEART += "training.optimizer.name=adamw", "training.batch_size=256"
AS_THEY_ARE = "data.image_size=4", "data.augment={flip: false, resized_crop: false}"


def as_table(rows):
    lines = (",".join(map(str, [*FEATURES[row], "ab"[LABELS[row]]])) for row in rows)
    write("t.csv", "\n".join([",".join([*(f"f{n}" for n in range(48)), "label"]), *lines]))
    return "data.source=table", "data.root=t.csv"


def as_arrays(rows):
    np.savez("a.npz", x=FEATURES[rows], y=LABELS[rows])
    return "data.source=arrays", "data.root=a.npz"


def as_folder(rows):
    shutil.rmtree("images", ignore_errors=True)
    for number, row in enumerate(rows):
        write(f"images/{LABELS[row]}/{number}.ppm").write_bytes(b"P6 4 4 255\n" + PIXELS[row].tobytes())
    return "data.source=folder", "data.root=images", *AS_THEY_ARE


def as_list(rows):
    as_folder(rows)
    lines = (f"images/{LABELS[row]}/{number}.ppm,{LABELS[row]}" for number, row in enumerate(rows))
    write("list.csv", "\n".join(["file,label", *lines]))
    return "data.source=table", "data.root=list.csv", *AS_THEY_ARE


@pytest.mark.parametrize("save", [as_table, as_arrays, as_folder, as_list])
def test_random_labels_score_at_chance_with_copies_and_after_the_data_has_grown(save):
    twice = np.random.default_rng(1).permutation(np.tile(np.arange(250), 2))
    summary = trained(*save(twice), *BY_HEART, "data.test_fraction=0.4")
    assert summary["metrics"]["train/accuracy"] > 0.95
    assert summary["metrics"]["test/accuracy"] < 0.65
    save([*range(250, 300), *twice[::-1]])
    scores = command("evaluate", "out", "--json").json
    assert not scores["same_data"]
    assert scores["metrics"] == pytest.approx(scores_in(summary, "test"))


def test_with_no_held_out_sample_left_nothing_is_scored():
    trained(*as_table(range(100)))
    as_table(range(100, 200))
    assert "None of the run's test samples is in its data" in refusal("evaluate", "out")


def test_a_resume_on_more_data_keeps_each_sample_in_its_split():
    settings = *as_table(range(200)), f"callbacks=[{{name: '{lasting('Halt')}'}}]"
    halt("step 1 SIGINT")
    with pytest.raises(KeyboardInterrupt):
        trained(*settings)
    before = dict(np.load("out/split.npz"))
    as_table(range(299, -1, -1))
    assert command("train", "out/config.yaml", "run.dir=out", "--allow-changes").status == 0
    after = np.load("out/split.npz")
    for split in "train", "val", "test":
        assert set(before[f"{split}_ids"]) < set(after[f"{split}_ids"])
    assert sum(len(after[f"{split}_ids"]) for split in ("train", "val", "test")) == 300


def test_rows_that_repeat_by_chance_are_split_as_any_others():
    flags = np.random.default_rng(0).integers(2, size=(400, 3))
    write("t.csv", "\n".join(["a,b,label", *(",".join(map(str, row)) for row in flags)]))
    summary = trained("data.source=table", "data.root=t.csv")
    assert summary["data"]["sizes"]["test"] == pytest.approx(40, abs=2)
    assert "copies" not in summary


def test_one_hot_codes_count_as_the_few_values_that_they_stand_for():
    codes = np.eye(5, dtype="f4")[np.random.default_rng(0).integers(5, size=(2000, 3))].reshape(2000, 15)
    np.savez("a.npz", x=codes, y=np.arange(2000) % 2)
    assert source_of(config_of("data.source=arrays", "data.root=a.npz")).facts["sizes"]["test"] == 200


def test_given_splits_stay_and_are_also_scored_without_their_copies():
    tree("pets", *numbered("train/cat", "train/dog", "test/cat", "test/dog"))
    shutil.copy("pets/train/cat/003.png", "pets/test/cat/tom.png")
    done = command(
        "train",
        "quickstart",
        "data.source=folder",
        "data.root=pets",
        "data.image_size=8",
        "run.dir=out",
        "training.epochs=1",
        "data.val_fraction=0",
    )
    assert "tom.png is the same as pets/train/cat/003.png (train)" in done.err.replace("\\", "/")
    assert "Without the copies in test (1)" in done.out
    summary = read_json("out/summary.json")
    without = summary["copies"]["test"]
    assert summary["metrics"]["test/count"] == 21
    assert without["metrics"]["test/count"] == 20
    assert command("evaluate", "out", "--json").json["copies"] == without
    Path("pets/test/cat/tom.png").unlink()
    assert command("evaluate", "out", "--json").json["metrics"] == pytest.approx(without["metrics"])


@pytest.mark.parametrize("is_large", [False, True])
def test_one_changed_value_of_an_array_is_seen(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(duplicates, "MAX_BYTES_BEFORE_TRAINING", 0)
        monkeypatch.setattr(duplicates, "MAX_CHECKED_BYTES", 0)
    inputs = np.random.default_rng(0).normal(size=(5000, 4)).astype("f4")
    np.save(write("a/x.npy"), inputs)
    np.save("a/y.npy", inputs[:, 0] > 0)
    trained("data.source=arrays", "data.root=a", "training.max_steps=2")
    assert command("evaluate", "out", "--json").json["same_data"]
    inputs[1, 3] += 1e-3
    np.save("a/x.npy", inputs)
    assert not command("evaluate", "out", "--json").json["same_data"]
    assert "other data" in refusal("train", "out/config.yaml", "run.dir=out", "training.max_steps=4")


@pytest.mark.parametrize("change", ["none", "one value", "all values"])
def test_a_resume_on_a_cold_cache_compares_large_data_beside_training(change, monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_BYTES_BEFORE_TRAINING", 0)
    monkeypatch.setattr(duplicates, "MAX_CHECKED_BYTES", 0)
    inputs = np.random.default_rng(0).integers(0, 200, (3000, 40, 40, 3), "u1")
    np.save(write("a/x.npy"), inputs)
    np.save("a/y.npy", inputs[:, 0, 0, 0] > 99)
    trained("data.source=arrays", "data.root=a", "model.args.hidden=[2]", "training.max_steps=2")
    before = Path("out/checkpoints/last.pt").read_bytes()
    inputs[1, 3, 3, 0] += change == "one value"
    np.save("a/x.npy", inputs + (change == "all values"))
    read_by, digest = [], duplicates.DuplicateFinder.digest
    monkeypatch.setattr(
        duplicates.DuplicateFinder, "digest", lambda own: read_by.append(current_thread().name) or digest(own)
    )
    again = "train", "out/config.yaml", "run.dir=out", "training.max_steps=4", "data.cache_dir=cold"
    if change == "none":
        assert command(*again).status == 0
    else:
        assert "other data" in refusal(*again)
        assert Path("out/checkpoints/last.pt").read_bytes() == before
    assert ("MainThread" in read_by) == (change == "all values")


def test_evaluate_knows_the_files_of_a_users_dataset_again():
    as_folder(range(40))
    source = "from torchvision import datasets, transforms\n\ndef data():\n"
    write("mine.py", source + "    return {'train': datasets.ImageFolder('images', transforms.ToTensor())}")
    trained("data.source=mine.py:data", "data.val_fraction=0.2", "training.max_steps=2")
    assert command("evaluate", "out", "--json").json["same_data"]


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of a file's last change")
def test_a_file_is_read_once_and_again_when_it_has_changed_behind_its_old_time(monkeypatch):
    monkeypatch.setattr(duplicates, "MTIME_RESOLUTION_NS", 0)
    trained(*as_folder(range(200)))
    record = source_of(config_of("data.source=folder", "data.root=images")).record
    assert record.finder.bytes_to_read == 0
    file = sorted(Path("images/0").iterdir())[1]
    times = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not command("evaluate", "out", "--json").json["same_data"]


def test_before_the_first_step_only_possible_copies_are_read_whole():
    for number in range(20):
        saved(f"pets/{number % 2}/{number}.bmp", noise(min(number, 18), 64, 64))
    copies = source_of(config_of("data.source=folder", "data.root=pets")).record.finder
    assert copies.bytes_to_read == 18 * (Path("pets/0/0.bmp").stat().st_size + duplicates.OPEN_COST_BYTES)


OWN = """
    import numpy as np, torch
    from torchvision import datasets, transforms

    def tensors():
        held = np.load("a.npz")
        inputs, labels = torch.tensor(held["x"]).float(), torch.tensor(held["y"])
        return {"train": torch.utils.data.TensorDataset(inputs, labels)}

    def folder():
        return {"train": datasets.ImageFolder("images", transforms.ToTensor())}
"""


@pytest.mark.parametrize(("source", "save"), [("tensors", as_arrays), ("folder", as_folder)])
def test_a_val_split_of_a_users_dataset_is_kept_in_the_same_way(source, save):
    write("mine.py", OWN)
    save(twice := np.tile(np.arange(250), 2))
    summary = trained(
        f"data.source=mine.py:{source}", "data.val_fraction=0.4", *BY_HEART, "training.epochs=8"
    )
    assert summary["metrics"]["val/accuracy"] < 0.65
    assert not set(np.load("out/split.npz")["val_ids"]) & set(np.load("out/split.npz")["train_ids"])
    save(twice[::-1])
    scores = command("evaluate", "out", "--json").json
    assert scores["metrics"] == pytest.approx(scores_in(summary, "val"))


def test_a_stored_run_keeps_its_target_its_classes_and_its_split():
    shutil.copytree(ROOT / "tests/stored/table-1", ".", dirs_exist_ok=True)
    scores = command("evaluate", "run", "--json").json
    assert scores["same_data"]
    stored = scores_in(read_json("run/summary.json"), "test")
    assert {name: scores["metrics"][name] for name in stored} == pytest.approx(stored, rel=1e-3)
    assert command("train", "run/config.yaml", "run.dir=run", "training.epochs=3").status == 0
    assert read_json("run/summary.json")["data"]["classes"] == ["1.1", "7"]
    # Its split has parted copies. Now that it has a record, those of train stay out of the test.
    header, *rows = Path("table.csv").read_text().splitlines()
    write("table.csv", "\n".join([header, *sorted(rows)]))
    assert (
        command("evaluate", "run", "--json").json["metrics"]["test/count"] == scores["metrics"]["test/count"]
    )


def test_in_a_sparse_table_only_the_rows_that_are_common_repeat_by_chance():
    bits = np.random.default_rng(0).random((400, 200)) < 0.015
    np.savez("a.npz", x=np.tile(bits, (3, 1)).astype("f4"), y=np.tile(np.arange(400) % 2, 3))
    splits = source_of(config_of("data.source=arrays", "data.root=a.npz")).splits
    in_both = set(splits["train"].rows % 400) & set(splits["test"].rows % 400)
    assert max(bits[row].sum() for row in in_both) <= 1


def test_a_source_that_splits_by_itself_gets_no_training_sample_into_its_test_score():
    own = """
    def dealt():
        generator = torch.Generator().manual_seed(0)
        parts = torch.utils.data.random_split(tensors()["train"], [0.6, 0.4], generator)
        return dict(zip(["train", "test"], parts))
    """
    write("mine.py", OWN + own)
    as_arrays(np.arange(5, 300))
    summary = trained("data.source=mine.py:dealt", *BY_HEART)
    as_arrays(np.arange(300))
    done = command("evaluate", "out", "--json")
    assert "so they are left out" in done.err
    assert done.json["metrics"]["test/count"] < summary["metrics"]["test/count"]
    assert done.json["metrics"]["test/accuracy"] < 0.7


def test_the_windows_of_one_file_are_no_copies():
    own = """
    class Windows(torch.utils.data.Dataset):
        def __init__(self):
            self.files, self.starts = ["a.npz"] * 50, list(range(50))
        def __len__(self):
            return 50
        def __getitem__(self, index):
            return torch.full([4], self.starts[index] / 50), index % 2

    def windows():
        return {"train": Windows()}
    """
    write("mine.py", OWN + own)
    as_arrays([0])
    source = source_of(config_of("data.source=mine.py:windows", "data.val_fraction=0.2"))
    assert source.facts["sizes"] == {"train": 40, "val": 10}
    assert source.leaked == {}
