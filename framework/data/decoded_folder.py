"""Finds or makes the files of `data.cache: decoded`, and removes those that are of no more use.

A file's name has three parts: which split of which data, the state of its files, and what was done to them.
"""

import logging
import os
import shutil
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from framework.config.data_schema import NO_FILES_TO_CACHE, Data
from framework.data.built_in import cache_of
from framework.data.contents import FileStates
from framework.data.decoded import FORMAT, DecodedImages, Reduced, Reduction, Writer
from framework.data.image_files import ImageFiles
from framework.data.listing import Indices, UnreadableSampleError
from framework.data.preloading import REPEATED
from framework.data.threads import in_threads
from framework.host.cpus import usable_cpus
from framework.host.errors import SettingError
from framework.host.files import remove_file, why_unwritable, write_atomically
from framework.host.locks import try_lock
from framework.host.memory import in_units
from framework.host.terminal import ProgressLine, clock

log = logging.getLogger("crosstrain")
# Of one split of the same data: other sizes and limits, or the validation sets of other seeds.
MOST_COPIES = 3
MOST_DAYS_UNUSED = 30
IMAGES_AT_A_TIME = 128


def with_decoded(splits: Mapping[str, Any], data: Data, root: Path) -> dict[str, Any]:
    """The same splits, of which those that are read in every epoch come from the cache."""
    if not isinstance(splits["train"].inputs, ImageFiles):
        raise SettingError("data.cache", NO_FILES_TO_CACHE.format(data.source))
    folder, changed = (cache_of(data) / "decoded").absolute(), dict(splits)
    states = {files: _state(files) for files in {splits[name].inputs for name in REPEATED if name in splits}}
    for name in (name for name in REPEATED if name in splits):
        samples = splits[name]
        files, steps, augmentation = samples.inputs, samples.preprocessing, samples.augmentation
        reduction = Reduction(steps, bool(augmentation and augmentation.settings.resized_crop))
        # With those that are held out, so that every seed finds its own.
        rows = np.arange(len(files)) if name == "train" and not data.limit else np.unique(samples.rows)
        place = _digest(root.resolve(), files.root.resolve(), name)
        form = (
            steps.shape,
            steps.crop_share,
            steps.interpolation,
            steps.crop_mode,
            steps.levels,
            reduction.for_crops,
        )
        path = (
            folder / f"{place}-{states[files]}-{_digest(FORMAT, form, xxh3_64_hexdigest(rows.data))}.pixels"
        )
        changed[name] = replace(samples, decoded=_opened(files, reduction, path, rows, name))
    return changed


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii([str(part) for part in parts]).encode())


def _state(files: ImageFiles) -> str:
    return xxh3_64_hexdigest(FileStates.of(files).keys.data)


def _opened(files: ImageFiles, reduction: Reduction, path: Path, rows: Indices, split: str) -> DecodedImages:
    if (images := DecodedImages(files, reduction, path)).is_whole:
        with suppress(OSError):
            os.utime(path)
        return images
    if reason := why_unwritable(folder := path.parent):
        raise SettingError(
            "data.cache_dir", f"is {folder.parent}, which can't be written ({reason}). Set another."
        )
    lock = folder / f"{path.name.partition('-')[0]}.lock"
    with ExitStack() as held:
        if not held.enter_context(try_lock(lock, 1)):
            log.warning("Waiting for another job, which is decoding the same images into %s.", folder)
            held.enter_context(try_lock(lock, -1))
        if not (images := DecodedImages(files, reduction, path)).is_whole:
            _make_room(path)
            _write(images, rows, split)
            images = DecodedImages(files, reduction, path)
    return images


def _make_room(new: Path) -> None:
    """A job that still uses one of these keeps its map, and its new workers read the images themselves."""
    place, state, _ = new.name.split("-")
    used: dict[Path, float] = {}
    # With what a killed job left half written.
    for path in *new.parent.glob("*-*-*.pixels"), *new.parent.glob(".*-*-*.pixels.partial"):
        with suppress(OSError):
            used[path] = path.stat().st_mtime
    current = [path for path in used if path.name.startswith(f"{place}-{state}-") and path != new]
    kept = sorted(current, key=used.__getitem__, reverse=True)[: MOST_COPIES - 1]
    for path, when in used.items():
        is_replaced = path.name.lstrip(".").startswith(place) and path not in kept
        if is_replaced or time.time() - when > MOST_DAYS_UNUSED * 24 * 3600:
            remove_file(path)


def _write(images: DecodedImages, rows: Indices, split: str) -> None:
    started, folder = time.monotonic(), images.path.parent
    with closing(ProgressLine(sys.stderr)) as line, write_atomically(images.path) as file:
        writer, free = Writer(file, len(images.files)), shutil.disk_usage(folder).free
        for start in range(0, len(rows), IMAGES_AT_A_TIME):
            some = rows[start : start + IMAGES_AT_A_TIME].tolist()
            for row, image in sorted(_reduced(images, some).items()):
                writer.add(row, image)
            done = start + len(some)
            if not start:
                needed = writer.size * len(rows) / done
                _check_room(folder, needed, free)
                size = f"about {in_units(needed)}" if needed >= 1e6 else "under 1 MB"
                line.say(f"Decoding {len(rows):,} images for {split} into {folder}: {size}.")
            if line.due:
                left = clock((time.monotonic() - started) * (len(rows) / done - 1))
                line.show("Decoding", done, len(rows), f"{done:,} of {len(rows):,}  {left} left")
        writer.finish()


def _reduced(images: DecodedImages, rows: list[int]) -> dict[int, Reduced]:
    made: dict[int, Reduced] = {}

    def make(place: int) -> None:
        # It is named, or skipped, when its turn comes.
        with suppress(UnreadableSampleError):
            made[rows[place]] = images.image(rows[place])

    # The machine's other ranks are waiting for this one.
    in_threads(make, len(rows), usable_cpus())
    return made


def _check_room(folder: Path, needed: float, free: int) -> None:
    if needed > free:
        problem = f"needs about {in_units(needed)} in {folder}, where {in_units(free)} is free"
        raise SettingError("data.cache", f"{problem}. Make room, set data.cache_dir, or remove it.")
