"""A small MLP on CIFAR-10, from shards that are sorted by class, against a full shuffle of the same pixels.

A third side reads the sorted shards four at a time, which Crosstrain refuses to do. It shows whether the
model is sensitive to the order.
"""

import io
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from benchmarks import stock
from benchmarks.harness import RaceError, Setup, say
from benchmarks.results import Result, Row
from framework import train
from framework.data.shards.order import Blocks

MAX_SEEDS, EPOCHS, BATCH, PER_SHARD = 3, 2, 128, 100
# At a constant learning rate, the last few batches move the accuracy by several points.
DECAY = {"schedule": {"name": "cosine"}}
FEW_AT_A_TIME = Blocks(1, 4)


def write(setup: Setup, split: str) -> None:
    """As arrays, and as lossless images in shards."""
    data = stock.cifar(setup.data, split == "train")
    order = np.argsort(data.targets, kind="stable")[:: setup.size(1, 1 + len(data) // 500)]
    images, labels = data.data[order], np.array(data.targets)[order]
    np.save(setup.scratch / f"arrays/{split}_x.npy", np.ascontiguousarray(images.transpose(0, 3, 1, 2)))
    np.save(setup.scratch / f"arrays/{split}_y.npy", labels)

    def encoded(pixels: Any) -> bytes:
        Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
        return file.getvalue()

    for start in range(0, len(order), PER_SHARD):
        rows = slice(start, start + PER_SHARD)
        table = pa.table({"image": list(map(encoded, images[rows])), "label": labels[rows]})
        path = setup.scratch / f"shards/{split}-{start // PER_SHARD:05}.parquet"
        parquet.write_table(table, path, compression="none")


def few_at_a_time(dataset: Any) -> Iterator[int]:
    # The global generator is seeded for each epoch.
    seed = int(np.random.randint(2**31))
    return map(int, FEW_AT_A_TIME.order(np.arange(len(dataset)) // PER_SHARD, BATCH, seed))


def trained(setup: Setup, seed: int, source: str, **data: Any) -> dict[str, Any]:
    data |= {"source": source, "root": str(setup.scratch / source), "val_fraction": 0, "image_size": 32}
    # By default, shards would be cropped and flipped, and arrays would not.
    data |= {"augment": {"resized_crop": False, "flip": False}}
    data |= {"normalize": {"mean": list(stock.CIFAR_MEAN), "std": list(stock.CIFAR_STD)}}
    settings = {
        "seed": seed,
        "data": {**data, "cache_dir": str(setup.scratch / "cache")},
        "model": {"name": "mlp", "args": {"hidden": [128]}},
        "training": {"epochs": setup.size(EPOCHS, 1), "batch_size": BATCH, "precision": "fp32", **DECAY},
        "run": {"dir": tempfile.mkdtemp(dir=setup.scratch), "device": "cpu", "threads": 1},
    }
    with redirect_stdout(io.StringIO()):
        summary = train(settings)
    say(f"  {source}, seed {seed}: {summary['metrics']['test/accuracy']:.2%}")
    return summary


def race(setup: Setup) -> Result:
    for name in "arrays", "shards":
        (setup.scratch / name).mkdir()
    for split in "train", "test":
        write(setup, split)
    sides: dict[str, dict[str, Any]] = {
        "Sorted shards": {"source": "shards"},
        "A full shuffle": {"source": "arrays"},
        "Sorted shards, four at a time": {"source": "arrays", "sampler": few_at_a_time},
    }
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    for seed in range(min(setup.rounds, MAX_SEEDS)):
        for name, data in sides.items():
            runs[name].append(trained(setup, seed, **data))
    if (
        len({repr([own[0]["data"][key] for key in ("augment", "preprocessing")]) for own in runs.values()})
        > 1
    ):
        raise RaceError("The sides do not get the same pixels.")
    scores = {name: [100 * run["metrics"]["test/accuracy"] for run in own] for name, own in runs.items()}
    ours, shuffled, unguarded = scores.values()
    facts, work = runs["Sorted shards"][0]["data"], "Test accuracy from shards sorted by class"
    rows = [
        Row(work, "a full shuffle", "%", ours, shuffled, ("at least", 0.99)),
        Row(work, "the same shards, four at a time", "%", ours, unguarded),
    ]
    notes = [
        f"{name}, by seed: {', '.join(f'{one:.1f}%' for one in own)}; mean {statistics.mean(own):.1f}%."
        for name, own in scores.items()
    ]
    chosen = f"block_shards was {facts['block_shards']}, and interleave {facts['interleave']}"
    return Result(rows, [*notes, f"With {facts['sizes']['train'] // PER_SHARD} shards, {chosen}."])
