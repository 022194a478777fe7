"""The quick way from image files to batches: parts of JPEGs, threads, and memory that is used again."""

import hashlib
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data._utils import worker as torch_worker

from data_support import HERE, PHOTOS, epoch, photo, photos
from framework import make_loader
from framework.data import decode as decoding
from framework.data import image_files, listing, turbojpeg
from framework.data.dataset import BufferPool
from framework.data.image_files import ImageFiles
from framework.data.listing import FlatPaths, UnreadableSampleError
from framework.data.preprocessing import Preprocessing
from framework.host.files import host_path
from framework.host.system import os_name
from framework.runs.loaders import source_of
from support import config_of, python

BOX = 16, 8, 80, 48


needs_turbojpeg = pytest.mark.skipif(not turbojpeg.library(), reason="libjpeg-turbo 3 is not installed")


@pytest.fixture(params=["simplejpeg", pytest.param("turbojpeg", marks=needs_turbojpeg)])
def decoder(request, monkeypatch):
    if request.param == "simplejpeg":
        monkeypatch.setattr(turbojpeg, "library", lambda: None)


def stored(image, name="a.jpg", **options):
    image.save(name, **options)
    return ImageFiles(Path(), FlatPaths([name]))


def part_of(files, least=(999, 999), box=BOX):
    # The second time, rows below the box are skipped.
    first, second = (files.crop(0, lambda *_: box, least) for _ in range(2))
    assert np.array_equal(first, second)
    return first


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float))


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, *map(turned, range(1, 10))],
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.usefixtures("decoder")
def test_a_part_of_a_jpeg_is_that_of_the_whole_without_pillows_decoder(monkeypatch, mode, options):
    files, sizes = stored(photo().convert(mode), **options), []
    whole = files.image(0).convert("RGB")
    monkeypatch.delattr(ImageFiles, "image")
    assert np.array_equal(files.crop(0, lambda *size: sizes.append(size) or BOX, (40, 64)), whole.crop(BOX))
    assert sizes == [whole.size]
    half = part_of(files, (11, 16))
    assert half.shape == (20, 32, 3)
    assert distance(half, whole.crop(BOX).reduce(2)).mean() < 3


def test_a_jpeg_longer_than_the_first_read_is_read_to_its_end(monkeypatch):
    whole = (files := stored(photo())).image(0)
    monkeypatch.setattr(image_files, "FIRST_READ", 100)
    monkeypatch.delattr(ImageFiles, "image")
    assert np.array_equal(part_of(files), whole.crop(BOX))


@pytest.mark.windows
def test_neither_a_long_path_nor_a_brief_lock_sends_a_jpeg_to_pillow(monkeypatch):
    expected = part_of(stored(photo()), (11, 16))
    (folder := host_path("a" * 150) / ("b" * 150)).mkdir(parents=True)
    (folder / "a.jpg").write_bytes(Path("a.jpg").read_bytes())
    usual_open = os.open

    def locked_once(*arguments):
        monkeypatch.setattr(os, "open", usual_open)
        raise PermissionError

    monkeypatch.setattr("framework.host.files.RETRY_DELAYS", (0,))
    monkeypatch.setattr(os, "open", locked_once)
    assert np.array_equal(part_of(ImageFiles(folder, FlatPaths(["a.jpg"])), (11, 16)), expected)


def test_rows_below_the_crop_are_not_decoded(monkeypatch):
    decode, shapes = decoding.simplejpeg.decode_jpeg, []

    def noting(*args, **options):
        shapes.append((pixels := decode(*args, **options)).shape)
        return pixels

    monkeypatch.setattr(decoding.simplejpeg, "decode_jpeg", noting)
    monkeypatch.setattr(turbojpeg, "library", lambda: None)
    part_of(files := stored(photo()))
    part_of(files, (5, 8))
    assert shapes == [(150, 200, 3), (51, 200, 3), (9, 25, 3), (9, 25, 3)]


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "CMYK"), ("a.png", "P"), ("a.png", "LA"), ("a.png", "L"), ("a.webp", "RGBA")]
)
def test_other_images_are_as_a_viewer_shows_them(name, mode):
    files = stored(photo().convert(mode), name)
    assert np.array_equal(part_of(files), files.image(0).convert("RGB").crop(BOX))


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
@pytest.mark.usefixtures("decoder")
def test_a_damaged_jpeg_is_refused_whatever_the_crop_just_if_check_refuses_it(options):
    files, rng = stored(photo(), **options), np.random.default_rng(0)
    whole, outcomes = Path("a.jpg").read_bytes(), set()

    def outcome(read):
        try:
            return np.asarray(read()).tobytes()
        except UnreadableSampleError as error:
            return str(error)

    for at in rng.integers(700, len(whole) - 9, 25).tolist():
        start, end = whole[:at], whole[at + 8 :]
        for content in (
            start,
            start + b"\xff\xd9",
            start + rng.bytes(8) + end,
            start + b"\xff\xc4\0\3\7" + end,
        ):
            Path("a.jpg").write_bytes(content)
            found = outcome(lambda: part_of(files))
            assert found == outcome(lambda: files.image(0).crop(BOX))
            outcomes.add(type(found))
    assert outcomes == {str, bytes}


def test_a_huge_jpeg_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(UnreadableSampleError, match="200 x 150 pixels"):
        part_of(stored(photo()))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (24, 32), (13, 17), (24, 900), (700, 500)])
def test_crops_are_antialiased_as_pillows_are(interpolation, shape):
    steps = Preprocessing("image", (3, 24, 32), (0,), (1,), interpolation=interpolation)
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)[::-1]
    expected = steps.planes(steps.resized(Image.fromarray(noise), (0, 0, *shape[::-1])))
    assert distance(steps.cropped(noise), expected).max() <= 3


def digest_of_crops():
    digest = hashlib.sha256()
    for number in range(40):
        steps = Preprocessing("image", (3, 56, 56), (0,), (1,), 1, ["bilinear", "bicubic"][number % 2])
        height, width = 3 + number * 7, 3 + number * 97 % 400
        noise = np.frombuffer(hashlib.shake_128(b"%d" % number).digest(height * width * 3), np.uint8)
        digest.update(steps.cropped(noise.reshape(height, width, 3)).tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.full
def test_crops_are_the_same_on_every_system_and_without_vector_instructions():
    plain = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    code = "import sys; sys.path += sys.argv[1:]; import test_photos as t; print(t.digest_of_crops())"
    done = python("-c", code, Path(__file__).parent, Path(__file__).parent.parent, env=plain)
    assert digest_of_crops() == done.stdout.strip() == "5c6a72d411e452e0", done.stderr


@pytest.mark.parametrize("augment", ["{}", "{color: 0.3, erasing: 0.5, cutout: 9}", "{shift: 2, mixup: 0.2}"])
def test_threads_and_preloading_change_no_batch_and_no_thread_is_left(monkeypatch, augment):
    photos()
    chosen, before = (f"data.augment={augment}", f"{HERE}.num_workers=0"), threading.enumerate()
    monkeypatch.setattr(listing, "_cpus", lambda: 1)
    alone = epoch(*chosen)
    monkeypatch.setattr(listing, "_cpus", lambda: 5)
    assert torch.equal(epoch(*chosen), alone)
    assert set(threading.enumerate()) <= set(before)
    assert torch.equal(epoch(*chosen, f"{HERE}.preload=true"), alone)


def test_workers_that_start_after_threads_give_the_same_batches(monkeypatch):
    photos()
    monkeypatch.setattr(listing, "_cpus", lambda: 4)
    assert torch.equal(epoch(), epoch(f"{HERE}.num_workers=1"))


def test_flipping_and_normalising_each_image_is_the_same_as_for_a_batch():
    photos(3)
    samples = source_of(config_of(*PHOTOS, "data.augment.erasing=0.5")).splits["train"]
    indices, bits = np.arange(4), np.arange(4, dtype=np.uint64)
    raw, steps = samples.fetch_raw(indices, bits, None)
    expected, _ = steps(raw)
    inputs, _ = samples.fetch(indices, bits)
    assert torch.equal(inputs, expected)
    assert inputs.is_contiguous()


@pytest.mark.parametrize(
    ("settings", "in_threads", "has_workers"),
    [
        ([], True, False),
        (["data.augment.mixup=0.2"], True, True),
        (["data.image_size=32"], False, True),
        (["data.augment.transforms=[{name: RandomInvert}]"], False, True),
    ],
)
def test_auto_takes_threads_where_they_do_all_the_work(monkeypatch, settings, in_threads, has_workers):
    photos(3)
    monkeypatch.setattr(listing, "_cpus", lambda: 4)
    loader = make_loader(config_of(*PHOTOS, *settings))
    assert loader.dataset.dataset._suits_threads == in_threads
    assert vars(loader)["num_workers"] == ("auto" if has_workers else 0)


def test_beside_a_gpu_or_on_many_cores_auto_keeps_its_workers(monkeypatch):
    photos(3)
    monkeypatch.setattr(listing, "_cpus", lambda: 16)
    assert vars(make_loader(config_of(*PHOTOS)))["num_workers"] == "auto"
    monkeypatch.setattr(listing, "_cpus", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert vars(make_loader(config_of(*PHOTOS, "run.device=auto")))["num_workers"] == "auto"


def test_the_cores_are_shared_among_ranks_and_workers(monkeypatch):
    monkeypatch.setattr(listing, "_cpus", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert listing.cpu_share() == 8
    monkeypatch.setattr(torch_worker, "_worker_info", type("Info", (), {"num_workers": 3}))
    assert listing.cpu_share() == 2


def test_threads_work_side_by_side_and_the_first_fault_is_raised():
    meeting = threading.Barrier(3, timeout=60)

    def work(number):
        meeting.wait()
        raise IndexError(number)

    with pytest.raises(IndexError, match="0"):
        listing.in_threads(work, range(3), 3)


def test_a_file_cut_short_is_named_or_skipped_among_threads(monkeypatch, caplog):
    photos()
    monkeypatch.setattr(listing, "_cpus", lambda: 4)
    samples = source_of(config_of(*PHOTOS)).splits["train"]
    (broken := Path(samples.name(2))).write_bytes(broken.read_bytes()[:-300])
    with pytest.raises(UnreadableSampleError, match=re.escape(f"{broken}: is damaged")):
        epoch()
    assert len(epoch("data.on_error=skip")) == len(samples) - 1
    assert f"Skipped {broken}" in caplog.text


def test_memory_is_used_again_only_when_no_part_of_it_is_kept():
    buffers = BufferPool()
    row = torch.from_numpy(buffers.take(4, 5))[0]
    address, other = row.data_ptr(), buffers.take(4, 5)
    assert other.ctypes.data != address
    del row
    assert buffers.take(4, 5).ctypes.data == address
    assert not any(one.ctypes.data % 64 for one in [buffers.take(size) for size in range(1, 40)])


@pytest.mark.parametrize("sampling", [0, 1, 2])
@pytest.mark.usefixtures("decoder")
def test_skipping_the_rows_below_a_crop_changes_no_pixel(sampling):
    files, rng = stored(photo(), subsampling=sampling), np.random.default_rng(0)
    width, height = files.image(0).size
    for bottom, least in zip(
        rng.integers(9, height, 60).tolist(), rng.integers(1, 40, 60).tolist(), strict=True
    ):
        part_of(ImageFiles(files.root, files.paths), (least, least), (3, 0, width, bottom))


@needs_turbojpeg
@pytest.mark.parametrize("sampling", ["444", "422", "420", "440", "411", "Gray"])
def test_libjpeg_turbo_gives_the_pixels_of_simplejpeg(monkeypatch, sampling):
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(131, 203, 3), dtype=np.uint8)
    content = decoding.simplejpeg.encode_jpeg(noise, colorsubsampling=sampling)
    ends = [np.sort(rng.choice(np.arange(side + 1), (2, 80)), 0) for side in (195, 123)]
    boxes = np.stack([ends[0][0], ends[1][0], ends[0][1] + 8, ends[1][1] + 8], 1).tolist()

    def crops(is_intact):
        return [
            decoding.decode_jpeg_crop(content, lambda *_, box=box: box, (least, least), is_intact).tobytes()
            for box in boxes
            for least in (4, 16, 999)
        ]

    with monkeypatch.context() as without:
        without.setattr(turbojpeg, "library", lambda: None)
        expected = crops(False)
    monkeypatch.delattr(decoding.simplejpeg, "decode_jpeg")
    assert crops(False) == crops(True) == expected


@needs_turbojpeg
def test_libjpeg_turbo_refuses_a_region_that_a_wrong_size_puts_outside_the_image():
    content = decoding.simplejpeg.encode_jpeg(np.zeros((32, 48, 3), np.uint8))
    for width, rows, shape in (16, 8, (8, 16, 3)), (64, 8, None), (48, 40, None):
        pixels = turbojpeg.decode_region(content, 1, width, 8, range(rows), range(width))
        assert getattr(pixels, "shape", None) == shape


def test_a_library_without_the_functions_of_version_3_is_not_used(monkeypatch):
    places = "missing", decoding.simplejpeg._jpeg.__file__
    monkeypatch.setitem(turbojpeg._PLACES, os_name(), places)
    assert turbojpeg.library.__wrapped__() is None
