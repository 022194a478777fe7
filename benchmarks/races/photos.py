"""JPEG photographs to batches of 224 pixels, without and with the cache of decoded images.

"Stock" is the DataLoader with the quickest of the decoders and transforms that come with torchvision.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import photo_peers as peers
from benchmarks.harness import INSTALL, OURS, Setup, counts_to_try, is_installed
from benchmarks.loading import Side, config_of, images_a_second, our_side, quickest, stock_side
from benchmarks.photo_peers import BATCH, PILLOW, Photographs, Reader, Sample, grain_side, spdl_side
from benchmarks.results import Result, Row, Target, figure
from benchmarks.user_datasets import in_class_folders
from framework import Config
from framework.data import turbojpeg
from framework.host.resources import usable_cpus

CACHED = f"{OURS}, cached"
STOCK, CLASSIC = "stock DataLoader", f"stock DataLoader, {PILLOW}"
TARGETS: dict[str, Target | None] = {
    STOCK: ("at least", 2),
    CLASSIC: None,
    "SPDL": ("over", 1),
    "Grain": ("over", 1),
}

Maker = Callable[[Sequence[Sample]], Side]


def folder_config(setup: Setup, root: Path, **data: Any) -> Config:
    augment = {"resized_crop": True, "crop_scale": peers.SCALE, "crop_ratio": peers.RATIO, "flip": True}
    pixels = {"image_size": peers.SIDE, "normalize": {"mean": peers.MEAN, "std": peers.STD}}
    return config_of(
        setup, {"source": "folder", "root": str(root), "augment": augment, **pixels, **data}, BATCH
    )


def decoder_note() -> str:
    found = "found, so only a crop's columns are" if turbojpeg.library() else "not found, so all columns are"
    return f"libjpeg-turbo 3 was {found} decoded."


def _stock(samples: Sequence[Sample], read: Reader, workers: int) -> Side:
    return stock_side(Photographs(samples, read), BATCH, workers)


def tuned_peers(
    setup: Setup, trial: Sequence[Sample], faults: Mapping[str, str], notes: list[str]
) -> dict[str, Maker]:
    """One setting at a time: first what reads an image, then how many do."""
    cpus, readers = usable_cpus(), peers.readers()
    counts = [1, 2] if setup.quick else counts_to_try(cpus)

    def best(peer: str, makers: Mapping[str, Maker]) -> str:
        return quickest(peer, {name: make(trial) for name, make in makers.items()}, setup, notes)

    def tuned(peer: str, makers: Mapping[str, Maker]) -> Maker:
        return makers[best(peer, makers)]

    reader = best(
        "The stock loader", {n: partial(_stock, read=one, workers=cpus) for n, one in readers.items()}
    )
    read, found = readers[reader], {}
    for peer, one in {STOCK: read, CLASSIC: readers[PILLOW]}.items():
        if peer == STOCK or reader != PILLOW:
            found[peer] = tuned(
                f"The {peer}", {f"{n} workers": partial(_stock, read=one, workers=n) for n in counts}
            )
    if not faults["SPDL"]:
        decoders = {"its own FFmpeg": None, reader: read}
        chosen = best("SPDL", {n: partial(spdl_side, read=one, threads=cpus) for n, one in decoders.items()})
        side = partial(spdl_side, read=decoders[chosen])
        found["SPDL"] = tuned("SPDL", {f"{n} threads": partial(side, threads=n) for n in counts})
    if not faults["Grain"]:
        side = partial(grain_side, read=read)
        makers = {f"{n} threads": partial(side, threads=n, workers=0) for n in counts[-3:]}
        # Each of its processes imports torch, so fewer counts are tried.
        makers |= {f"{n} processes": partial(side, threads=0, workers=n) for n in counts[-3:-1]}
        found["Grain"] = tuned(f"Grain, given {reader},", makers)
    return found


def build_cache(config: Config, images: int) -> str:
    started = time.perf_counter()
    with our_side(config) as epoch:
        next(iter(epoch()))
        seconds = time.perf_counter() - started
    stored = sum(
        file.stat().st_size for file in Path(str(config.data.cache_dir)).rglob("*") if file.is_file()
    )
    built = f"{figure(seconds)} s to the first batch, {figure(images / seconds)} images/s"
    return (
        f"Building the cache is not counted above: {built}, and {figure(stored / images / 1e3)} kB an image."
    )


def race(setup: Setup) -> Result:
    result, root, cpus = Result(), setup.scratch / "photos", usable_cpus()
    samples = in_class_folders(setup.photos, root, setup.size(16 * cpus, 2) * BATCH)
    faults = {"SPDL": peers.spdl_fault(samples[0][0]), "Grain": "" if is_installed("grain") else INSTALL}
    makers = tuned_peers(setup, samples[: setup.size(6 * cpus, 1) * BATCH], faults, result.notes)
    result.notes.append(decoder_note())
    cached = folder_config(setup, root, cache="decoded")
    result.notes.append(build_cache(cached, len(samples)))

    sides: dict[str, Side] = {OURS: our_side(folder_config(setup, root)), CACHED: our_side(cached)}
    sides |= {peer: make(samples) for peer, make in makers.items()}
    rates = images_a_second(sides, len(samples), setup, result.notes)
    for peer, target in TARGETS.items():
        if peer in rates:
            result.rows.append(Row("Photographs", peer, "images/s", rates[OURS], rates[peer], target))
        elif peer in faults:
            result.rows.append(Row("Photographs", peer, target=target, fault=faults[peer]))
    work = "Photographs, from the decoded cache"
    result.rows.append(Row(work, STOCK, "images/s", rates[CACHED], rates[STOCK], ("at least", 5)))
    return result
