"""Images and tables are read rightly, or refused by name."""

import io
import os
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from framework.data.decode import open_image
from framework.data.preprocessing import Preprocessing
from framework.host.errors import InputError
from framework.runs.loaders import source_of
from pictures import noise, numbered, saved, tree
from support import config_of, python, quick_config, write
from using import command, refusal, trained

FOLDER = "data.source=folder", "data.root=d", "data.image_size=8"


def save_deep_colour(path, values):
    """Pillow can't write one."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">2I5B", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    write(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["12 bits", "floats", "dark colours"])
def test_deep_images_share_one_scale_that_keeps_their_signal(kind):
    rng = np.random.default_rng(0)
    for number in range(80):
        label, name = number % 2, f"d/{number % 2}/{number}"
        if kind == "floats":
            saved(f"{name}.tif", Image.fromarray(rng.normal(1000 + 1000 * label, 50, (8, 8)).astype("f4")))
        elif kind == "12 bits":
            saved(
                f"{name}.png", Image.fromarray((rng.integers(2048, size=(8, 8)) + 2048 * label).astype("u2"))
            )
        else:
            save_deep_colour(f"{name}.png", rng.integers(100, size=(8, 8, 3)) + 100 * label)
    summary = trained(*FOLDER, "training.batch_size=8", "training.optimizer.lr=0.01")
    assert summary["metrics"]["test/accuracy"] == 1
    levels = summary["data"]["preprocessing"]["levels"]
    dark, light = (
        np.asarray(open_image(min(Path("d", one).iterdir()), levels=levels)).mean() for one in "01"
    )
    assert light - dark > 90


@pytest.mark.parametrize(("bands", "bits", "kind"), [(8, 16, 1), (3, 32, 3), (4, 16, 1), (2, 8, 1)])
def test_a_sound_tiff_that_cannot_be_read_rightly_is_called_unsupported(bands, bits, kind):
    tags, pixels = TiffImagePlugin.ImageFileDirectory_v2(), bytes(16 * bands * bits // 8)
    colours = 3 if bands in (3, 4) else 1
    tags.update(
        {256: 4, 257: 4, 258: (bits,) * bands, 259: 1, 262: 2 if colours == 3 else 1, 273: 0, 277: bands}
    )
    tags.update(
        {278: 4, 279: len(pixels), 339: (kind,) * bands}
        | ({338: (0,) * (bands - colours)} if bands > colours else {})
    )
    with Path("a.tif").open("wb") as file:
        tags.save(file)
        file.write(pixels)
    with pytest.raises(InputError, match=rf"a.tif: is a TIFF with {bands} band.* which is unsupported"):
        open_image(Path("a.tif"))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_with_lost_data_is_damaged_and_one_with_padding_is_not(progressive):
    noise(1, 128, 128).save(file := io.BytesIO(), "JPEG", progressive=progressive)
    whole, half = file.getvalue(), len(file.getvalue()) // 2
    tree("d", *numbered("cat", "dog"))
    Path("d/cat/padded.jpg").write_bytes(whole[:-2] + bytes(600) + whole[-2:])
    assert command("check", quick_config(), "--data", *FOLDER).status == 0
    Path("d/cat/lost.jpg").write_bytes(whole[:half] + bytes(len(whole) - half - 2) + whole[-2:])
    for done in (command(*name, quick_config(), *FOLDER) for name in (["check", "--data"], ["train"])):
        assert done.status == 2
        assert "lost.jpg: is damaged" in done.out + done.err


def test_a_flipped_byte_in_an_npz_is_found():
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(900, 8)), y=np.arange(900) % 2)
    content = bytearray(Path("a.npz").read_bytes())
    content[30000] ^= 1
    Path("a.npz").write_bytes(content)
    assert "a.npz: is cut short or damaged" in refusal(
        "train", quick_config(), "data.source=arrays", "data.root=a.npz"
    )


@pytest.mark.parametrize("harm", ["an image is replaced", "the cache is damaged"])
def test_the_decoded_cache_never_gives_other_pixels_than_the_files(harm):
    def pixels(*cache):
        config = config_of(*FOLDER, "data.augment.resized_crop=false", *cache)
        train = source_of(config).splits["train"]
        return train.fetch(np.arange(len(train)))[0]

    for number in range(20):
        saved(f"d/{number % 2}/{number}.bmp", noise(number))
    pixels("data.cache=decoded")
    if harm == "the cache is damaged":
        for file in Path("cache/decoded").glob("*.pixels"):
            file.write_bytes(bytes(300) + file.read_bytes()[300:])
    else:
        for file in Path("d").glob("*/*"):
            times = file.stat()
            saved(file, noise(file.name))
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert pixels("data.cache=decoded").equal(pixels())


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_each_crop_mode_of_timm_is_prepared_as_timm_does(crop_mode):
    timm = pytest.importorskip("timm.data")
    image, share = (
        noise(0, 3, 2).resize((120, 60), Image.Resampling.BICUBIC),
        1.0 if crop_mode == "border" else 0.8,
    )
    theirs = timm.create_transform(32, crop_pct=share, crop_mode=crop_mode, mean=[0.5] * 3, std=[1] * 3)
    ours = Preprocessing("image", (3, 32, 32), (127.5,) * 3, (255.0,) * 3, share, crop_mode=crop_mode)
    assert (ours.from_image(image) - theirs(image)).abs().mean() < 0.01


def test_a_timm_model_brings_its_crop_mode():
    pytest.importorskip("timm")
    tree("d", *numbered("cat", "dog"))
    config = config_of(*FOLDER[:2], "model={name: timm/convnext_tiny.in12k_ft_in1k_384, args: {}}")
    assert source_of(config).facts["preprocessing"]["crop_mode"] == "squash"


def table(header, row, *overrides):
    write("d/train.csv", "\n".join([header, *map(row, range(60))]))
    return "data.source=table", "data.root=d/train.csv", *overrides


def test_class_codes_stay_as_written():
    codes = ["1.1", "1.10", "007", "7", "2.0"]
    chosen = table("a,label", lambda n: f"{n * n},{codes[n % 5]}")
    assert sorted(source_of(config_of(*chosen)).facts["classes"]) == sorted(codes)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("churned,age,visits", lambda n: f"{n % 2},{n * 7 % 50},{n % 5}"),
        ("survived,class,age,fare", lambda n: f"{n % 2},{n % 3},{n * 7 % 50},{n * n}"),
        ("area,rooms,price", lambda n: f"{n * 7 % 50},{n % 5},{n * n}"),
    ],
)
def test_no_column_is_the_target_by_its_position(header, row):
    said = refusal("train", quick_config(), *table(header, row))
    assert [name in said for name in ("data.args.target", *header.split(","))] == [True] * (
        header.count(",") + 2
    )


def test_the_header_names_the_target_and_quantities_are_no_classes():
    chosen = table("area,rooms,price", lambda n: f"{n * 7 % 50},{n % 5},{n * n}")
    assert "holds quantities" in refusal("train", quick_config(), *chosen, "data.args.target=price")
    assert "the target is rooms" in command("train", quick_config(), *chosen, "data.args.target=rooms").out


@pytest.mark.parametrize("header", ["id,label,width", "id,label,fold", "id_code,diagnosis"])
def test_ids_that_name_images_make_a_list_of_files(header):
    tree("d/train", *(f"{n:x}c.png" for n in range(60)))
    chosen = table(header, lambda n: ",".join([f"{n:x}c", str(n % 2), str(n % 5)][: header.count(",") + 1]))
    facts = source_of(config_of(*chosen)).facts
    assert facts["preprocessing"]["kind"] == "image"
    assert facts["classes"] == ["0", "1"]


CAPPED = """
    import resource, sys
    from pathlib import Path
    from framework.config.schema import DataConfig
    from framework.data.decode import open_image
    from framework.data.image_files import _read_if_jpeg
    from framework.data.source import list_source
    from framework.host.errors import InputError

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
    assert not _read_if_jpeg(Path("a.jpg"))
    read_table = lambda path: list_source(DataConfig(source="table"), path, "regression")
    for read, name in (open_image, "a.jpg"), (read_table, "a.csv"):
        try:
            read(Path(name))
        except InputError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files and a cap on memory")
def test_huge_files_are_refused_without_being_read():
    os.truncate(saved("a.jpg", noise(0)), 2**33)
    os.truncate(write("a.csv", "a,target\n" + "1," * 5000), 2**30)
    said = python(write("capped.py", CAPPED))
    assert "bytes; the limit is" in said.stdout, said
    assert "the limit for a line" in said.stdout, said
