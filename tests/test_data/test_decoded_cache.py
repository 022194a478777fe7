"""`data.cache: decoded`."""

import errno
import os
import pickle
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from data_support import HERE, PHOTOS, epoch, photo, photos
from framework.data import cache
from framework.data.image_files import ImageFiles
from framework.host.errors import InputError, RunError
from framework.runs.loaders import source_of
from framework.tools.check_data import check_data
from support import assert_same_run, config_of, python, quick_config, run, write

CACHE = "data.cache=decoded"
FOLDER = Path("cache", "decoded")


@pytest.fixture(autouse=True)
def _photos(_own_folder):
    photos()


def train_of(*overrides):
    return source_of(config_of(*PHOTOS, CACHE, *overrides)).splits["train"]


def kept():
    return {path.name for path in FOLDER.glob("*") if path.suffix != ".lock"}


def forbid_decoding(monkeypatch):
    for name in "image", "crop":
        monkeypatch.setattr(ImageFiles, name, None)


def test_crops_are_nearly_the_same_and_all_else_exactly_with_no_image_decoded(monkeypatch):
    cases = [((), "train"), ((), "val"), (("data.augment={resized_crop: false, color: 0.2}",), "train")]
    plain = [epoch(*settings, split=split) for settings, split in cases]
    for settings, _ in cases:
        train_of(*settings)
    forbid_decoding(monkeypatch)
    crops, val, centres = (epoch(CACHE, *settings, split=split) for settings, split in cases)
    assert 0 < (crops - plain[0]).abs().mean((1, 2, 3)).max() < 0.05
    assert torch.equal(val, plain[1])
    assert torch.equal(centres, plain[2])


def test_images_keep_their_proportions_and_are_never_enlarged():
    photo(size=(40, 30)).save("data/a/0.jpg")
    photo(size=(2000, 500)).save("data/a/1.jpg")
    images = train_of().decoded
    assert [images.image(row).pixels.shape[:2] for row in range(3)] == [(30, 40), (146, 584), (199, 146)]
    pixels = sum(images.image(row).pixels.size for row in range(16))
    assert pixels < images.path.stat().st_size < pixels + 1000
    assert len(pickle.dumps(images)) < 3000


def test_a_run_is_the_same_with_a_worker_and_preload_is_ignored(caplog):
    alone = run(*PHOTOS, CACHE, f"{HERE}.preload=true")
    assert "preload is ignored: data.cache" in caplog.text
    assert_same_run(alone, run(*PHOTOS, CACHE, f"{HERE}.num_workers=1"))


def test_a_worker_that_finds_the_file_gone_gives_the_same_pixels():
    samples, asked = train_of(), (np.arange(4), np.arange(4, dtype=np.uint64))
    sent = pickle.loads(pickle.dumps(samples))
    sent.decoded.__init__(sent.inputs, sent.preprocessing, sent.decoded.for_crops, Path("gone"))
    assert torch.equal(sent.fetch(*asked)[0], samples.fetch(*asked)[0])


@pytest.mark.windows
def test_an_edit_that_keeps_the_size_replaces_it_and_so_does_damage():
    photo(0).save(path := Path("data/a/0.bmp"))
    before, old = train_of().decoded.image(0).pixels.copy(), kept()
    photo(1).save(path)
    os.utime(path, (0, time.time() + 5))
    after = train_of().decoded.image(0).pixels.copy()
    assert not np.array_equal(before, after)
    assert len(kept()) == 2
    assert kept().isdisjoint(old)
    whole = (file := train_of().decoded.path).read_bytes()
    for damaged in b"", whole[:-1], whole[:-99] + b"x" + whole[-98:], whole[8:]:
        file.write_bytes(damaged)
        assert train_of().decoded.is_valid
        assert file.read_bytes() == whole


def test_seeds_share_the_training_file_and_old_copies_go():
    assert train_of().decoded.path == train_of("seed=1").decoded.path
    for name, days in ("other-data-1.pixels", 31), ("other-data-2.pixels", 29):
        os.utime(write(FOLDER / name), (0, time.time() - days * 24 * 3600))
    for size in range(8, 14):
        train_of(f"data.image_size={size}")
    assert len(kept()) == 2 * cache.MAX_VARIANTS + 1
    assert "other-data-2.pixels" in kept()


def test_a_limit_decodes_only_its_own_images(capsys):
    train_of("data.limit=2")
    assert re.search("Decoding 2 images for train into .*: under 1 MB", capsys.readouterr().err)


def test_a_damaged_image_is_named_or_skipped_in_its_turn():
    samples = train_of()
    (broken := Path(samples.name(2))).write_bytes(broken.read_bytes()[:-300])
    with pytest.raises(InputError, match=re.escape(f"{broken}: is damaged")):
        epoch(CACHE)
    assert len(epoch(CACHE, "data.on_error=skip")) == len(samples) - 1


def test_jobs_that_start_together_decode_once(monkeypatch):
    make, made, config = cache._write, [], config_of(*PHOTOS, CACHE)
    monkeypatch.setattr(cache, "_write", lambda *a: made.append(a[2]) or time.sleep(0.2) or make(*a))
    with ThreadPoolExecutor(3) as jobs:
        assert all(one.splits["train"].decoded.is_valid for one in jobs.map(source_of, [config] * 3))
    assert made == ["train", "val"]


@pytest.mark.full
def test_what_a_killed_job_left_is_replaced():
    code = (
        "import os, sys, framework, framework.data.cache as d; d._decode_images = lambda *_: os._exit(9); "
        "framework.make_loader(framework.load_config(*sys.argv[1:]))"
    )
    assert python("-c", code, quick_config(), *PHOTOS, CACHE).returncode == 9
    assert [Path(name).suffix for name in kept()] == [".partial"]
    assert train_of("data.image_size=16").decoded.is_valid
    assert [Path(name).suffix for name in kept()] == [".pixels"] * 2


def test_a_full_disk_leaves_nothing_behind(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match="The disk is full"):
        train_of()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"data.cache needs about 1.* MB in .* set data.cache_dir"):
        train_of()
    assert not kept()


def test_checking_the_data_makes_no_cache():
    assert check_data(config_of(*PHOTOS, CACHE)).samples_read == 16
    assert not FOLDER.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["data.source=digits"], "digits has none"),
        (["data.source=mine.py:source"], "built-in sources only"),
        (["data.source=table", "data.root=t.csv"], "table has none"),
        ([*PHOTOS, "data.cache_dir=t.csv"], "can't be written"),
    ],
)
def test_it_is_refused_where_it_has_no_use(settings, words):
    write("t.csv", "x,label\n" + "".join(f"{n * n}.5,{'ab'[n % 2]}\n" for n in range(30)))
    with pytest.raises(InputError, match=words):
        source_of(config_of(*settings, CACHE))
