"""Photographs from S3 with 30 ms of latency, against WebDataset and LitData.

A turn is a first epoch in a fresh process, with an empty cache, from making the loader to its last batch.
Crosstrain and LitData read the index that was written with the shards. The server shares the cores.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

from benchmarks.harness import OURS, Setup, Turn, in_turns, kinds_of, same_batches, say, search
from benchmarks.loading import Side, our_side
from benchmarks.object_store import LATENCY, Store, in_fresh_process, running_store, why_no_store
from benchmarks.photo_peers import BATCH
from benchmarks.races.photos import decoder_note, folder_config
from benchmarks.races.scale import MAX_ROUNDS
from benchmarks.races.shards import (
    Photos,
    best_reader,
    litdata_settings,
    why_no_peers,
    workers_to_try,
    write_photos,
)
from benchmarks.results import Result, Row, figure
from benchmarks.shard_peers import LITDATA, WEBDATASET, litdata_loader, side_of, webdataset_loader
from framework import Config
from framework.data.source import list_source

# It is sent to the fresh process.
Maker = Callable[[], Side]


def shards_config(setup: Setup, root: str, **data: object) -> Config:
    config = folder_config(setup, setup.scratch, source="shards", **data)
    config.data.root = root
    return config


def empty_cache(setup: Setup) -> None:
    shutil.rmtree(setup.scratch / "cache", ignore_errors=True)


def _first_epoch(make: Maker) -> tuple[float, Counter[str]]:
    started = time.perf_counter()
    with make() as epoch:
        kinds = kinds_of(epoch())
        return time.perf_counter() - started, kinds


def _indexing(config: Config) -> float:
    started = time.perf_counter()
    list_source(config.data, config.data.root, "classification")
    return time.perf_counter() - started


def indexing_note(setup: Setup, store: Store, root: str, photos: Photos) -> str:
    # With `target` set, the index that `pack` wrote is not used.
    empty_cache(setup)
    seconds = in_fresh_process(store, partial(_indexing, shards_config(setup, root, args={"target": "cls"})))
    size = sum(path.stat().st_size for path in photos.tars.glob("*.tar"))
    rates = f"{figure(photos.images / seconds)} images/s, or {figure(size / seconds / 1e6)} MB/s"
    return f"Indexing shards that have no index is not counted above: {figure(seconds)} s, {rates}."


def race(setup: Setup) -> Result:
    result, work = Result(), f"Photographs from S3, {LATENCY * 1000:.0f} ms away, with an empty cache"
    if fault := why_no_peers() or why_no_store():
        return Result([Row(work, f"{WEBDATASET} and {LITDATA}", fault=fault)])
    trial = write_photos(setup, "trial", setup.size(2, 1) * BATCH)
    photos = write_photos(setup, "all", setup.size(8, 1) * BATCH)
    read, kinds = best_reader(setup, trial, result.notes), dict[str, Counter[str]]()
    with running_store(setup) as store:

        def turn(name: str, make: Maker) -> float:
            empty_cache(setup)
            seconds, kinds[name] = in_fresh_process(store, partial(_first_epoch, make))
            say(f"  {name}: {figure(seconds)} s")
            return float(seconds)

        def candidates(photos: Photos) -> tuple[str, dict[str, dict[str, Maker]]]:
            tars, chunks = store.upload(photos.tars), store.upload(photos.chunks)
            # WebDataset streams these with curl, which starts far sooner than `aws s3 cp`.
            urls = [store.signed(f"{tars}/{path.name}") for path in sorted(photos.tars.glob("*.tar"))]
            webdataset = partial(side_of, webdataset_loader, urls, read)
            litdata = partial(side_of, litdata_loader, chunks, read, cache=setup.scratch / "cache")
            settings: dict[str, Maker] = {
                name: partial(litdata, *one) for name, one in litdata_settings(setup).items()
            }
            for n in workers_to_try(setup)[:1]:
                settings[f"{n} workers, 6 chunks ahead"] = partial(litdata, n, "process", ahead=6)
                settings[f"{n} threads, 6 chunks ahead"] = partial(litdata, n, "thread", ahead=6)
            return tars, {
                WEBDATASET: {f"{n} workers": partial(webdataset, n) for n in workers_to_try(setup)},
                LITDATA: settings,
            }

        def best(peer: str, makers: Mapping[str, Maker]) -> str:
            turns = {name: nullcontext(partial(turn, peer, make)) for name, make in makers.items()}
            return search(peer, turns, setup, result.notes, rounds=1)

        root, makers = candidates(photos)
        sides: dict[str, Turn] = {OURS: partial(turn, OURS, partial(our_side, shards_config(setup, root)))}
        for peer, tried in candidates(trial)[1].items():
            sides[peer] = partial(turn, peer, makers[peer][best(peer, tried)])
        taken = in_turns(sides, min(setup.rounds, MAX_ROUNDS))
        result.notes += [same_batches(kinds), decoder_note(), indexing_note(setup, store, root, photos)]
    rates = {name: [photos.images / one for one in seconds] for name, seconds in taken.items()}
    result.rows = [Row(work, peer, "images/s", rates[OURS], rates[peer], ("over", 1)) for peer in makers]
    return result
