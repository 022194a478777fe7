"""Photographs from tar shards on the local disk, against WebDataset, LitData and our own folder."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import INSTALL, OURS, Setup, counts_to_try, is_installed
from benchmarks.loading import Side, images_a_second, our_side, quickest
from benchmarks.photo_peers import BATCH, PILLOW, readers
from benchmarks.races.photos import decoder_note, folder_config
from benchmarks.results import Result, Row, Target
from benchmarks.shard_peers import (
    LITDATA,
    WEBDATASET,
    Reader,
    litdata_loader,
    side_of,
    webdataset_loader,
    write_litdata,
)
from benchmarks.user_datasets import in_class_folders
from framework.host.resources import usable_cpus
from framework.tools.pack import pack

FOLDER, CLASSIC = f"{OURS}, from a folder", f"{WEBDATASET}, {PILLOW}"
TARGETS: dict[str, Target | None] = {
    WEBDATASET: ("at least", 2),
    CLASSIC: None,
    LITDATA: ("over", 1),
    FOLDER: ("at least", 0.95),
}


class Photos(NamedTuple):
    """The same photographs in three forms."""

    images: int
    folder: Path
    tars: Path
    chunks: Path

    @property
    def urls(self) -> list[str]:
        return sorted(map(str, self.tars.glob("*.tar")))


def why_no_peers() -> str:
    return "" if is_installed("webdataset") and is_installed("litdata") else INSTALL


def write_photos(setup: Setup, name: str, per_shard: int) -> Photos:
    """Six shards for each core, so that the peers' workers get equal shares."""
    count = setup.size(6 * usable_cpus(), 2) * per_shard
    made = Photos(count, *(setup.scratch / f"{name}-{form}" for form in Photos._fields[1:]))
    samples = in_class_folders(setup.photos, made.folder, count)
    pack(str(made.folder), str(made.tars), per_shard, 0)
    write_litdata(made.chunks, ((Path(path).read_bytes(), label) for path, label in samples), per_shard)
    return made


def workers_to_try(setup: Setup) -> list[int]:
    cpus = usable_cpus()
    return [1, 2] if setup.quick else [count for count in counts_to_try(cpus) if 6 * cpus % count == 0]


def best_reader(setup: Setup, trial: Photos, notes: list[str]) -> Reader:
    found, workers = readers(), setup.size(usable_cpus(), 2)
    sides = {name: side_of(webdataset_loader, trial.urls, one, workers) for name, one in found.items()}
    return found[quickest(WEBDATASET, sides, setup, notes)]


def litdata_settings(setup: Setup) -> dict[str, tuple[int, str]]:
    kinds = {"process": "workers", "thread": "threads"}
    return {f"{n} {kinds[backend]}": (n, backend) for backend in kinds for n in workers_to_try(setup)}


def race(setup: Setup) -> Result:
    result, work = Result(), "Photographs from local shards"
    if fault := why_no_peers():
        return Result([Row(work, f"{WEBDATASET} and {LITDATA}", fault=fault)])
    trial, photos = write_photos(setup, "trial", BATCH), write_photos(setup, "all", setup.size(4, 1) * BATCH)
    read = best_reader(setup, trial, result.notes)

    def webdataset(read: Reader, workers: int, photos: Photos) -> Side:
        return side_of(webdataset_loader, photos.urls, read, workers)

    def litdata(workers: int, backend: str, photos: Photos) -> Side:
        return side_of(litdata_loader, str(photos.chunks), read, workers, backend, setup.scratch / "litdata")

    def tuned(peer: str, makers: Mapping[str, Callable[[Photos], Side]]) -> Side:
        sides = {name: make(trial) for name, make in makers.items()}
        return makers[quickest(peer, sides, setup, result.notes)](photos)

    sides: dict[str, Side] = {
        OURS: our_side(folder_config(setup, photos.tars, source="shards")),
        FOLDER: our_side(folder_config(setup, photos.folder)),
    }
    for peer, one in {WEBDATASET: read, CLASSIC: readers()[PILLOW]}.items():
        sides[peer] = tuned(
            peer, {f"{n} workers": partial(webdataset, one, n) for n in workers_to_try(setup)}
        )
    sides[LITDATA] = tuned(LITDATA, {n: partial(litdata, *one) for n, one in litdata_settings(setup).items()})
    rates = images_a_second(sides, photos.images, setup, result.notes)
    result.notes.append(decoder_note())
    result.rows = [
        Row(work, peer, "images/s", rates[OURS], rates[peer], one) for peer, one in TARGETS.items()
    ]
    return result
