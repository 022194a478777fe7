"""For the tests of evaluate, predict and export, which run the commands in this process."""

import contextlib
import io
import json
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from framework.cli import main
from pictures import saved
from support import run, write

COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 40, 30)}
ON_PHOTOS = "data.source=folder", "data.root=photos", "data.image_size=8", "data.augment.flip=false"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    notices, log = logging.StreamHandler(err), logging.getLogger("crosstrain")
    log.addHandler(notices)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main([str(one) for one in arguments])
    except SystemExit as end:
        return Done(end.code, out.getvalue(), err.getvalue())
    finally:
        log.removeHandler(notices)


def refusal(*arguments):
    done = command(*arguments)
    assert done.status == 2, done.err
    assert "Traceback" not in done.err, done.err
    return done.err


def predicted(*arguments):
    done = command("predict", *arguments, "--format", "jsonl")
    assert done.status == 0, done.err
    return done.lines


def photo(colour, seed, width=20, height=14):
    noise = np.random.default_rng(seed).integers(-30, 30, (height, width, 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8))


def photos(root="photos", colours=tuple(COLOURS), count=12, seed=0):
    for colour in colours:
        for number in range(count):
            saved(Path(root, colour, f"{number:02}.png"), photo(colour, [seed, number]))


def trained(*overrides):
    """In out/, with no workers."""
    no_workers = (
        f"training.platform_settings.{name}.num_workers=0" for name in ("linux", "windows", "macos")
    )
    return run("run.dir=out", *no_workers, *overrides)


def on_photos(*overrides):
    photos()
    return trained(*ON_PHOTOS, "training.batch_size=8", "training.optimizer.lr=0.02", *overrides)


def awkward_photos(folder):
    """Files that a viewer shows otherwise than they are stored. Their left halves differ from the right."""
    upright = photo("red", 1, 24, 16)
    upright.paste(photo("blue", 2, 9, 16))
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(clear.size))
    return [
        saved(f"{folder}/clear.png", clear),
        saved(f"{folder}/cmyk.jpg", upright.convert("CMYK")),
        saved(f"{folder}/grey.png", upright.convert("L")),
        saved(f"{folder}/palette.gif", upright.convert("P"), transparency=0),
        saved(f"{folder}/turned.jpg", upright.transpose(Image.Transpose.ROTATE_90), exif=turned),
    ]


def houses(name="houses.csv", columns=("area", "rooms", "price"), count=60, seed=0):
    rng = np.random.default_rng(seed)
    values = {"area": rng.integers(30, 200, count), "rooms": rng.integers(1, 7, count)}
    values["price"] = 1000 * values["area"] - 50_000 * values["rooms"]
    rows = zip(*(values[column] for column in columns), strict=True)
    write(name, "\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)]))
    return values


def on_houses(*overrides):
    houses()
    table = "data.source=table", "data.root=houses.csv", "data.args.target=price", "task.name=regression"
    return trained(
        *table, "training.batch_size=8", "training.epochs=8", "training.optimizer.lr=0.05", *overrides
    )


def tagged(name, tags, count=40):
    """A table of two features, each of which decides one of `tags`."""
    signs = np.random.default_rng(0).choice([-1, 1], (count, 2))
    lines = (
        f"{a},{b}," + ";".join(t for t, on in (("east", a > 0), ("north", b > 0)) if on and t in tags)
        for a, b in signs
    )
    write(name, "\n".join(["x,y,labels", *lines]))


def on_tags():
    tagged("tags.csv", ("east", "north"))
    table = "data.source=table", "data.root=tags.csv", "task.name=multilabel"
    return trained(*table, "training.batch_size=8", "training.epochs=8", "training.optimizer.lr=0.5")


def scores_in(summary, split):
    return {name: value for name, value in summary["metrics"].items() if name.startswith(f"{split}/")}
