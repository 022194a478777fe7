"""The first batch after a resume in mid-epoch, at 100,000 samples, against WebDataset and LitData.

A turn is a fresh process with an empty cache, from making the loader to its first batch. The photographs are
reduced, to fit on any disk. The peers have a worker for each core.
"""

import io
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import OURS, RaceError, Setup, Turn, in_turns
from benchmarks.object_store import in_fresh_process, running_store, why_no_store
from benchmarks.photo_peers import BATCH, readers
from benchmarks.races.s3 import empty_cache, shards_config
from benchmarks.races.scale import MAX_ROUNDS
from benchmarks.races.shards import why_no_peers
from benchmarks.results import Result, Row
from benchmarks.shard_peers import (
    LITDATA,
    WEBDATASET,
    Reader,
    Sample,
    litdata_loader,
    webdataset_loader,
    write_linked,
    write_litdata,
)
from benchmarks.user_datasets import jpeg_files
from framework import Config, make_loader
from framework.host.resources import usable_cpus

LIMIT_SECONDS, SIDE = 2.0, 64
# "Not growing" leaves this much for noise.
MAX_GROWTH = 1.2
# 100,000 photographs of full size make over 100 shards of 100 MB. So many of them are in use at a time.
IN_USE, SHARD_BYTES = 8, 10**8


def samples_of(setup: Setup, count: int, side: int | None = None) -> list[Sample]:
    """The photographs, repeated. With `side`, they are reduced to that."""

    def content(path: Path) -> bytes:
        if side is None:
            return path.read_bytes()
        with Image.open(path) as image:
            image.thumbnail((side, side))
            image.convert("RGB").save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    contents = cycle(map(content, jpeg_files(setup.photos)))
    return [(one, number % 4) for number, one in enumerate(islice(contents, count))]


def _ours(config: Config, position: int) -> Iterable[Any]:
    loader: Any = make_loader(config)
    # As the trainer does.
    loader.sampler.start = position
    return iter(loader)  # type: ignore[no-any-return]


def _litdata(root: str, read: Reader, workers: int, cache: Path, state: dict[str, Any]) -> Any:
    loader = litdata_loader(root, read, workers, "process", cache)
    place = loader.dataset.input_dir
    state["dataset"] |= {"input_dir_path": place.path, "input_dir_url": place.url}
    loader.load_state_dict(state)
    return loader


def _litdata_states(root: str, workers: int, cache: Path, positions: list[int]) -> dict[int, Any]:
    loader, states = litdata_loader(root, None, workers, "process", cache), {}
    for number, _ in enumerate(islice(loader, max(positions) // BATCH), 1):
        if number * BATCH in positions:
            states[number * BATCH] = loader.state_dict()
    return states


def _first_batch(make: Callable[[], Iterable[Any]]) -> float:
    started = time.perf_counter()
    next(_batches := iter(make()))
    return time.perf_counter() - started


def _samples_left(config: Config, position: int) -> int:
    return sum(len(labels) for _, labels in _ours(config, position))


def race(setup: Setup) -> Result:
    shards, per_shard = setup.size(100, 4), setup.size(1000, 160)
    work = f"The first batch after a resume, of {shards * per_shard:,} samples"
    if fault := why_no_peers() or why_no_store():
        return Result([Row(work, f"{WEBDATASET} and {LITDATA}", fault=fault)])
    tars, chunks, large, cache = (setup.scratch / name for name in ("tars", "chunks", "large", "cache"))
    samples, workers = samples_of(setup, per_shard, SIDE), setup.size(usable_cpus(), 2)
    write_linked(tars, samples, shards)
    write_litdata(chunks, samples * shards, per_shard)
    photos = samples_of(setup, 100)
    photos *= setup.size(1 + SHARD_BYTES // sum(len(content) for content, _ in photos), 1)
    write_linked(large, photos, IN_USE)
    early, late = (shards * per_shard * tenths // 10 // BATCH * BATCH for tenths in (1, 9))
    read, names, rows = [*readers().values()][-1], sorted(path.name for path in tars.glob("*.tar")), []

    with running_store(setup) as store:

        def turn(make: Callable[..., Iterable[Any]], *arguments: Any) -> Turn:
            def take() -> float:
                empty_cache(setup)
                return float(in_fresh_process(store, partial(_first_batch, partial(make, *arguments))))

            return take

        states = in_fresh_process(store, partial(_litdata_states, str(chunks), workers, cache, [early, late]))
        last = shards * per_shard - 2 * BATCH
        if (
            in_fresh_process(store, partial(_samples_left, shards_config(setup, str(tars)), last))
            != 2 * BATCH
        ):
            raise RaceError("Our loader does not start at the position that it is given.")
        rounds = min(setup.rounds, MAX_ROUNDS)
        limit = [LIMIT_SECONDS] * rounds
        for place, put, url in ("the disk", str, str), ("S3", store.upload, store.signed):
            config, chunks_root = shards_config(setup, put(tars)), put(chunks)
            urls = [url(f"{config.data.root}/{name}") for name in names]
            sides = {
                "early": turn(_ours, config, early),
                OURS: turn(_ours, config, late),
                WEBDATASET: turn(webdataset_loader, urls, read, workers, late),
                LITDATA: turn(_litdata, chunks_root, read, workers, cache, states[late]),
            }
            taken, name = in_turns(sides, rounds), f"{work}, at 90%, from {place}"
            rows.append(Row(name, "the limit", "s", taken[OURS], limit, ("under", 1)))
            rows.append(
                Row(name, "the same at 10%", "s", taken[OURS], taken["early"], ("at most", MAX_GROWTH))
            )
            rows += [Row(name, peer, "s", taken[OURS], taken[peer]) for peer in (WEBDATASET, LITDATA)]
        config = shards_config(setup, store.upload(large), args={"interleave": IN_USE})
        seconds = in_turns({OURS: turn(_ours, config, IN_USE * len(photos) // 2)}, rounds)[OURS]
    name = f"The same from S3, in the middle of {IN_USE} shards of {len(photos):,} photographs of full size"
    rows.append(Row(name, "the limit", "s", seconds, limit, ("under", 1)))
    return Result(
        rows, ["WebDataset can't resume. It reads the earlier samples again, without decoding them."]
    )
