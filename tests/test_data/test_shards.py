"""`data.source: shards` and `crosstrain pack`, in a folder."""

import io
import json
import os
import shutil
import tarfile
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from framework import make_loader
from framework.config.load import load_config
from framework.data.batching import BatchSplit, GlobalBatchSampler
from framework.data.shards.storage import Folder
from framework.data.source import list_source
from framework.host.errors import InputError, StorageError
from framework.runs.loaders import source_of
from pictures import saved
from support import HALT, assert_same_run, config_of, halted, quick_config, run, write
from using import COLOURS, awkward_photos, command, photo, photos, predicted, refusal, trained

SHARDS = "data.source=shards", "data.root=shards", "data.image_size=8", "training.batch_size=8"
WHOLE = "data.val_fraction=0", "data.test_fraction=0"
NAMES = list(COLOURS)
DECODER = """
    import io, json
    import torch

    def decode(sample, split):
        numbers = json.loads(sample["json"])
        return torch.tensor(numbers["x"]) + (split == "train") * torch.rand(2) / 100, numbers["y"]
"""


def encoded(number, label, kind="JPEG"):
    photo(NAMES[label], number).save(file := io.BytesIO(), kind)
    return file.getvalue()


def tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as file:
        for name, content in members:
            header = tarfile.TarInfo(name)
            # As WebDataset's writer does. The fraction takes a second header.
            header.size, header.mtime = len(content), 1.5
            file.addfile(header, io.BytesIO(content))


def tars(count=4, size=12, split="train", label=lambda number: number % 3, first=0):
    for shard in range(count):
        members = []
        for number in range(first + shard * size, first + (shard + 1) * size):
            members += [(f"{number}.cls", b"%d" % label(number))]
            members += [(f"{number}.jpg", encoded(number, label(number)))]
        tar(f"shards/{split}-{shard:04}.tar", members)


def parquet_file(path, numbers, is_labelled=True, **options):
    """With the metadata that `datasets` writes."""
    images = [{"bytes": encoded(number, number % 3), "path": None} for number in numbers]
    table = pa.table({"img": images, "label": [number % 3 if is_labelled else -1 for number in numbers]})
    features = {"img": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, **options)


def opened(*overrides):
    return source_of(config_of(*SHARDS, *overrides))


def by_content(dataset):
    return {inputs.numpy().tobytes(): dataset.classes[label] for inputs, label in dataset}


@pytest.fixture
def reads(monkeypatch):
    """The ranges that are read, and what the storage is told will be."""
    seen, read = {"read": [], "told": []}, Folder.read
    monkeypatch.setattr(
        Folder, "read", lambda self, ranges: seen["read"].extend(ranges) or read(self, ranges)
    )
    monkeypatch.setattr(Folder, "will_read", lambda _, ranges: seen["told"].append(list(ranges)))
    return seen


# Formats


@pytest.mark.windows
def test_packed_images_are_those_of_the_folder_and_need_no_indexing():
    photos("photos/train")
    photos("photos/val", count=2, seed=1)
    awkward_photos("photos/train/red/v1.2")
    photo("red", 5).save("photos/train/red/00.jpg")
    assert "7 shards" in command("pack", "photos", "shards", "--samples", 8).out
    shards, folder = opened(), opened("data.source=folder", "data.root=photos")
    assert not Path("cache/indexes").exists()
    for name in "train", "val":
        assert by_content(shards.splits[name]) == by_content(folder.splits[name])
    assert shards.facts["sizes"] == {"train": 42, "val": 6}
    assert shards.splits["train"].targets != sorted(shards.splits["train"].targets)
    Path("shards/index.npz").unlink()
    assert opened().facts["fingerprint"] == shards.facts["fingerprint"]
    assert "not empty" in refusal("pack", "photos", "shards")


def test_pack_takes_the_images_beside_an_archive_and_writes_nothing_among_them():
    photos()
    tar("photos/download.tar", [("red/0.jpg", encoded(0, 0))])
    assert "part of the data in photos" in refusal("pack", "photos", "photos/shards")
    assert not Path("photos/shards").exists()
    assert "3 classes: 36 for train" in command("pack", "photos", "shards").out
    assert sorted(os.listdir("shards")) == ["classes.txt", "index.npz", "train-00000-of-00001.tar"]  # noqa: PTH208


def test_sets_that_were_packed_apart_are_not_mixed_up():
    photos("first")
    photos("second", count=2, seed=1)
    shutil.rmtree(f"second/{min(NAMES)}")
    command("pack", "first", "shards/train")
    assert opened().facts["classes"] == sorted(NAMES)
    command("pack", "second", "shards/val")
    with pytest.raises(InputError, match="is named train, but lies in a folder for val"):
        opened()
    Path("shards/val").rename("shards/more")
    with pytest.raises(InputError, match=r"train/classes\.txt: differs from more/classes\.txt"):
        opened()


def test_a_set_that_is_copied_over_one_of_another_length_is_refused():
    photos()
    command("pack", "photos", "shards", "--samples", 12)
    command("pack", "photos", "new", "--samples", 18)
    shutil.copytree("new", "shards", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"train-\*: has shards of several totals"):
        opened()


def test_crops_are_decoded_as_those_of_files_are():
    for number, name in enumerate(NAMES):
        saved(f"photos/{name}/0.jpg", photo(name, number, 200, 160))
    command("pack", "photos", "shards")
    crops = []
    for source in opened(*WHOLE), opened(*WHOLE, "data.source=folder", "data.root=photos"):
        train = source.splits["train"]
        crops.append(train.fetch(np.argsort(train.targets), np.array([7, 8, 9], np.uint64))[0])
    assert crops[0].equal(crops[1])


def test_images_of_16_bits_get_the_levels_that_they_get_in_a_folder():
    for number in range(6):
        Path(folder := f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(1000, 3000, (8, 8), np.uint16)
        Image.fromarray(values).save(f"{folder}/{number}.png")
    command("pack", "photos", "shards")
    shards, folder = opened(*WHOLE), opened(*WHOLE, "data.source=folder", "data.root=photos")
    assert shards.splits["train"].preprocessing.levels
    assert by_content(shards.splits["train"]) == by_content(folder.splits["train"])


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet_gives_what_tar_gives(compression, caplog):
    tars(1, 24)
    write("shards/classes.txt", "\n".join(NAMES))
    options = {"compression": compression, "row_group_size": 5}
    parquet_file("hub/data/train-00000-of-00001-a1b2.parquet", range(24), **options)
    parquet_file("hub/data/validation-00000-of-00001.parquet", range(30, 36), **options)
    parquet_file("hub/data/test-00000-of-00001.parquet", range(40, 46), is_labelled=False)
    source = opened("data.root=hub")
    assert source.facts["sizes"] == {"train": 24, "val": 6}
    assert "Left out the test shards" in caplog.text
    assert by_content(source.splits["train"]) == by_content(opened(*WHOLE).splits["train"])
    assert sum(len(labels) for _, labels in make_loader(config_of(*SHARDS, "data.root=hub"))) == 24


@pytest.mark.full
def test_a_file_that_datasets_wrote_is_read():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), species=datasets.ClassLabel(names=NAMES[::-1]))
    columns = {"image": [photo(NAMES[n % 3], n) for n in range(9)], "species": [2, 1, 0] * 3}
    Path("shards").mkdir()
    datasets.Dataset.from_dict(columns, features).to_parquet("shards/train-00000-of-00001.parquet")
    train = opened(*WHOLE).splits["train"]
    assert [train.classes[label] for _, label in train] == NAMES * 3
    assert [int(inputs.mean((1, 2)).argmax()) for inputs, _ in train] == [2, 1, 0] * 3


def test_a_callable_decodes_other_members():
    for shard in range(4):
        points = np.random.default_rng(shard).normal(size=(30, 2)).tolist()
        texts = (json.dumps({"x": x, "y": int(x[0] > 0)}).encode() for x in points)
        tar(f"shards/{shard}.tar", [(f"a/{number}.json", text) for number, text in enumerate(texts)])
    write("decoder.py", DECODER)
    job = *SHARDS[:2], "data.decode=decoder.py:decode", "training.batch_size=8"
    job += "model.args.num_classes=2", "training.optimizer.lr=0.05"
    summary = trained(*job)
    assert summary["metrics"]["test/accuracy"] > 0.8
    scores = command("evaluate", "out", "--json").json
    assert scores["same_data"]
    assert scores["metrics"]["test/accuracy"] == summary["metrics"]["test/accuracy"]
    assert "Read 120 samples" in command("check", "quick.yaml", *job, "--data").out
    assert "has no use with data.decode" in refusal("check", "quick.yaml", *job, "data.image_size=8")
    assert "class_weights=balanced" in refusal("check", "quick.yaml", *job, "data.sampler=balanced")
    assert (
        trained(*job, "task.args.class_weights=balanced", "run.dir=weighted")["metrics"]["test/accuracy"]
        > 0.8
    )
    assert "no image among json" in refusal("train", "quick.yaml", *SHARDS)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_samples_without_an_image_are_known_by_their_content(kind):
    def shard(name, numbers):
        texts = [json.dumps({"x": [number], "y": 0}) for number in numbers]
        if kind == "tar":
            tar(f"shards/{name}.tar", [(f"{name}{at}.json", text.encode()) for at, text in enumerate(texts)])
        else:
            parquet.write_table(pa.table({"json": texts}), f"shards/{name}.parquet")

    Path("shards").mkdir()
    shard("train", range(20))
    shard("val", [30, 7, 31])
    write("decoder.py", DECODER)
    source = opened("data.image_size=null", "data.decode=decoder.py:decode")
    assert source.leaked["val"].is_copy.tolist() == [False, True, False]


@pytest.mark.full
@pytest.mark.parametrize("decode", ["null", "decoder.py:decode"])
def test_workers_read_compressed_parquet_with_the_same_result(decode, caplog, recwarn):
    parquet_file("shards/0.parquet", range(60), row_group_size=6)
    code = """
        import io
        from PIL import Image
        from torchvision.transforms.functional import to_tensor

        def decode(row):
            return to_tensor(Image.open(io.BytesIO(row["img"]["bytes"]))), row["label"]
    """
    write("decoder.py", code)
    job = *SHARDS, f"data.decode={decode}", "model.args.num_classes=3"
    job += ("data.image_size=null",) * (decode != "null")
    workers = (f"training.platform_settings.{name}.num_workers=2" for name in ("linux", "windows", "macos"))
    assert_same_run(run(*job, *workers), trained(*job))
    assert not caplog.text
    assert not recwarn.list


# A run


@pytest.mark.windows
def test_a_run_resumes_in_another_folder_without_reading_what_it_has_done(reads):
    tars(6)
    here = [f"training.platform_settings.{name}.num_workers=0" for name in ("linux", "windows", "macos")]
    whole = run(*SHARDS, *here, HALT, "run.dir=whole")
    halted("step 13 SIGINT", *SHARDS, *here)
    shutil.copytree("shards", "copy", copy_function=shutil.copyfile)
    reads["read"].clear()
    resumed = run(*SHARDS, *here, HALT, "run.dir=out", "data.root=copy", resume=True)
    assert_same_run(resumed, whole)
    # Of 58 training samples, 18 were left. A few are read to build the model, and 14 for val and test.
    assert 18 + 14 <= len(reads["read"]) <= 18 + 14 + 12


@pytest.mark.full
def test_two_ranks_train_as_one_does():
    tars(8)
    job = *SHARDS, "data.augment.mixup=0.2"
    one, two = trained(*job), run(*job, "run.processes=2")
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-4)


def test_evaluate_predict_and_check():
    tars(4)
    write("shards/classes.txt", "\n".join(NAMES))
    summary = trained(*SHARDS, "training.optimizer.lr=0.02")
    scores = command("evaluate", "out", "--json").json
    assert scores["same_data"]
    assert scores["metrics"]["test/loss"] == summary["metrics"]["test/loss"]
    parquet_file("other/test-0.parquet", range(99, 108))
    assert command("evaluate", "out", "data.root=other", "--json").json["metrics"]["test/accuracy"] == 1
    assert "Download it first" in refusal("predict", "out", "s3://bucket/test-0.tar")
    lines = predicted("out", "shards/train-0000.tar", "other/test-0.parquet")
    assert [line["label"] for line in lines] == NAMES * 7
    assert [lines[at]["file"] for at in (1, -1)] == ["shards/train-0000.tar/1", "other/test-0.parquet/8"]

    members = [("a.jpg", encoded(0, 0)), ("a.cls", b"0"), ("b.jpg", encoded(1, 0)[:-99]), ("b.cls", b"0")]
    tar("shards/val-0.tar", members)
    done = command("check", "quick.yaml", *SHARDS, "--data")
    assert "val shares 1 sample with train" in done.out + done.err
    assert "val-0.tar, sample 1 (b): is damaged" in done.out + done.err


# The order


def labelled_shards(count, size, label=lambda number: number % 2):
    """Images that are never decoded."""
    for shard in range(count):
        rows = [
            {"image": b"\xff\xd8\xff%d" % n, "label": label(n)}
            for n in range(shard * size, (shard + 1) * size)
        ]
        Path("shards").mkdir(exist_ok=True)
        parquet.write_table(pa.Table.from_pylist(rows), f"shards/{shard:03}.parquet", compression="none")


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (2, 1), (4, 1), (2, 2)])
def test_each_rank_reads_its_own_share_of_the_shards_a_few_at_a_time(ranks, accumulation, reads):
    labelled_shards(80, 50)
    train, orders = opened(*WHOLE).splits["train"], []
    for epoch in range(2):
        order, fetched = np.full(4000, -1), 0
        for rank in range(ranks):
            split = BatchSplit(64, True, rank, ranks, accumulation, accumulation_first=True)
            (sampler := GlobalBatchSampler(train, split, 0, None)).set_epoch(epoch)
            cache = []
            for _, indices, info, _ in sampler:
                order[info.position :][: info.samples] = indices
                needed = {f"{index // 50:03}.parquet" for index in indices}
                assert needed <= {shard.name for shard, _, _ in reads["told"][-1]}
                fetched += len(needed - set(cache))
                # The ranks' caches together hold a fifth of the data.
                cache = [*(name for name in cache if name not in needed), *needed][-(16 // ranks) :]
        assert sorted(order) == list(range(4000))
        assert 80 <= fetched <= 88
        alone = GlobalBatchSampler(train, BatchSplit(64, True), 0, None)
        alone.set_epoch(epoch)
        assert np.array_equal(order, np.concatenate([request.indices for request in alone]))
        orders.append(order)
    assert (orders[0] == orders[1]).mean() < 0.01
    assert (np.diff(orders[0]) == 1).mean() < 0.05


def test_val_and_test_take_whole_shards_and_no_copies():
    labelled_shards(20, 30)
    shutil.copy("shards/000.parquet", "shards/020.parquet")
    for seed in range(8):
        source = opened(f"seed={seed}")
        assert source.facts["sizes"] == {"train": 510, "val": 60, "test": 60}
        assert [len(set(source.splits[name].rows // 30)) for name in ("val", "test")] == [2, 2]
        assert not source.leaked


def test_shards_sorted_by_class_are_shuffled_together_or_refused(caplog):
    labelled_shards(20, 40, lambda number: number // 160)
    source = opened()
    assert "sorted by class" in caplog.text
    assert Counter(source.splits["val"].targets) == dict.fromkeys(range(5), 16)
    train = source.splits["train"]
    batches = GlobalBatchSampler(train, BatchSplit(64, True, 0, 2), 0, None)
    assert min(len(set(train.labels[train.rows[batch.indices]])) for batch in batches) >= 4
    with pytest.raises(InputError, match=r"block_shards is 2, but .* sorted by class.* Set it to 20"):
        opened("data.args.block_shards=2")


def test_a_test_set_may_be_sorted_by_class():
    tars(6, 12, "test", lambda number: number // 24)
    data = config_of(*SHARDS, "data.args.block_shards=1").data
    assert len(list_source(data, "shards", "classification").splits["test"].rows) == 72


def test_pack_shuffles_sorted_shards(caplog):
    tars(6, 12, label=lambda number: number // 24)
    before = by_content(opened(*WHOLE).splits["train"])
    assert "sorted by class" in caplog.text
    assert command("pack", "shards", "mixed", "--samples", 12).status == 0
    caplog.clear()
    assert by_content(opened(*WHOLE, "data.root=mixed").splits["train"]) == before
    assert not caplog.text


@pytest.mark.full
def test_memory_grows_by_a_few_dozen_bytes_a_sample():
    def memory(count):
        labelled_shards(count, 2000)
        opened()
        tracemalloc.start()
        source = opened()
        next(iter(GlobalBatchSampler(source.splits["train"], BatchSplit(64, True), 0, None)))
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    assert (-memory(4) + memory(40)) / 72_000 < 80


# Faults


@pytest.mark.parametrize("size", [0, 700, 5120, 5120 + 512, 5120 * 3 + 2000])
def test_a_tar_file_that_is_cut_short_is_named(size):
    tars(2)
    os.truncate("shards/train-0001.tar", size)
    with pytest.raises(InputError, match=r"train-0001\.tar: is cut short or damaged"):
        opened()


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_sample_of_links_is_not_passed_over(kind):
    tars(1)
    with tarfile.open("shards/train-0000.tar", "a") as file:
        for extension in "cls", "jpg":
            link = tarfile.TarInfo(f"copy.{extension}")
            link.type, link.linkname = kind, f"0.{extension}"
            file.addfile(link)
    with pytest.raises(InputError, match=r"train-0000\.tar: holds copy\.cls as a link"):
        opened()


def test_a_parquet_file_that_is_cut_short_is_named():
    parquet_file("shards/a.parquet", range(9))
    os.truncate("shards/a.parquet", 3000)
    with pytest.raises(InputError, match=r"a\.parquet: is cut short or damaged"):
        opened()


def test_a_packed_shard_that_is_missing_short_or_changed_is_named(caplog):
    photos()
    command("pack", "photos", "shards", "--samples", 12)
    shard = Path("shards/train-00001-of-00003.tar")
    whole = shard.read_bytes()
    # Another label, in a file of the same size.
    shard.write_bytes(whole.replace(b"1" + bytes(511), b"2" + bytes(511), 1))
    with pytest.raises(StorageError, match=r"00001-of-00003\.tar, sample \d+: has changed"):
        trained(*SHARDS, *WHOLE, "data.on_error=skip")
    shard.write_bytes(whole[:4096])
    with pytest.raises(InputError, match=r"00001-of-00003\.tar: has 4,096 bytes"):
        opened()
    shard.unlink()
    with pytest.raises(InputError, match=r"00001-of-00003\.tar: is missing"):
        opened()
    Path("shards/index.npz").unlink()
    opened()
    assert "no shard has the number 1" in caplog.text


def test_a_shard_is_indexed_once_and_again_if_it_changes():
    tars(2)
    before = opened().facts["fingerprint"]
    times = {path: path.stat().st_mtime_ns for path in Path("cache/indexes").iterdir()}
    assert opened().facts["fingerprint"] == before
    tars(1, first=100)
    assert opened().facts["fingerprint"] != before
    assert len(list(Path("cache/indexes").iterdir())) == 3
    assert all(path.stat().st_mtime_ns == time for path, time in times.items())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["a.jpg", "a.cls", "b.jpg"], "sample 1: has no label"),
        (["a.jpg", "a.seg.png", "a.cls"], "several images among a.jpg, a.seg.png"),
        (["a.jpg", "a.jpg"], "a.jpg twice"),
    ],
)
def test_samples_that_are_unclear_are_refused(members, message):
    tar("shards/0.tar", [(name, b"1") for name in members])
    with pytest.raises(InputError, match=message):
        opened()


@pytest.mark.parametrize(
    "setting", ["data.folds=3", "data.group=x", "data.cache=decoded", "task.name=regression"]
)
def test_settings_that_cannot_work_are_refused(setting):
    tars(1)
    assert setting.split("=")[0].replace("task.name", "data.source") in refusal(
        "train", quick_config(), *SHARDS, setting
    )


@pytest.mark.parametrize("key", ["data.root", "training.platform_settings.windows.data_root"])
def test_check_refuses_an_address_with_a_login_and_does_not_show_it(key):
    address = "s3://key:made-up/secret@bucket/shards"
    write("login.yaml", "data: {source: shards}\ntraining: {epochs: 1}\n")
    write("own.yaml", f"data: {{source: shards, root: '{address}'}}\n")
    for arguments in ["login.yaml", f"{key}={address}"], ["own.yaml"]:
        said = refusal("check", *arguments)
        assert "holds a login" in said
        assert "secret" not in said


def test_only_a_new_job_on_shards_is_refused_for_a_login():
    address = "postgresql://me:made-up-secret@127.0.0.1/db"
    write("own.py", "def data(root): ...")
    for job in (
        ["data.source=own.py:data", f"data.root={address}"],
        [SHARDS[0], "data.root=http://[::1]:80/a@b"],
    ):
        assert "no faults" in command("check", quick_config(), *job).out
    # As a stored run's is.
    assert load_config(quick_config(), SHARDS[0], f"data.root={address}").data.root == address
