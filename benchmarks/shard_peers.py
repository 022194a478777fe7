"""WebDataset's and LitData's ways from shards to the batches of `photo_peers`, and the shards themselves."""

import gc
import io
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.harness import Epoch
from benchmarks.photo_peers import BATCH, by_torchvision
from framework.config.schema import ShardsArgs
from framework.data.shards.index import INDEX_FILE, index_shard, save_indexes
from framework.data.shards.storage import open_storage

# LitData reads these as it is imported. They decide whether it asks PyPI for a newer version, and Lightning's
# cloud or the machine's metadata for a login.
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
for _name in [name for name in os.environ if name.startswith("LIGHTNING_")]:
    del os.environ[_name]

WEBDATASET, LITDATA = "WebDataset", "LitData"
# The samples that each of WebDataset's workers shuffles, as in its examples.
BUFFER = 1000

# One of the readers of `photo_peers`, which also take a file in memory.
Reader = Callable[[Any], Tensor]
Sample = tuple[bytes, int]


def _decoded(read: Reader, sample: Sample) -> tuple[Tensor, int]:
    # As in a worker: LitData's own threads fill the cores.
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    content, label = sample
    if read is by_torchvision:
        return read(torch.frombuffer(bytearray(content), dtype=torch.uint8)), int(label)
    return read(io.BytesIO(content)), int(label)


def webdataset_loader(urls: Sequence[str], read: Reader, workers: int, skip: int = 0) -> DataLoader[Any]:
    """It keeps no place. To resume, it repeats its order and passes over `skip` samples, undecoded."""
    import webdataset

    samples = webdataset.WebDataset(list(urls), shardshuffle=len(urls), detshuffle=True, seed=0)
    samples = samples.compose(webdataset.detshuffle(BUFFER)).slice(skip // workers, None)
    batches = samples.to_tuple("jpg", "cls").map(partial(_decoded, read))
    # Each batch is stacked straight into shared memory.
    return DataLoader(batches, BATCH, num_workers=workers, persistent_workers=True)


def litdata_loader(
    root: str, read: Reader | None, workers: int, backend: str, cache: Path, ahead: int = 2
) -> Any:
    import litdata
    from litdata.streaming import downloader

    # The local server has no certificate, and LitData has no setting for this option of its S3 client.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    transform = read and partial(_decoded, read)
    dataset = litdata.StreamingDataset(
        root, str(cache), shuffle=True, transform=transform, max_pre_download=ahead
    )
    return litdata.StreamingDataLoader(
        dataset,
        batch_size=BATCH,
        num_workers=workers,
        backend=backend,
        persistent_workers=backend == "process",
    )


@contextmanager
def side_of(make: Callable[..., Iterable[Any]], *arguments: Any, **more: Any) -> Iterator[Epoch]:
    held, threads = [make(*arguments, **more)], torch.get_num_threads()
    try:
        yield lambda: held[0]
    finally:
        # Its workers end only when it is collected.
        held.clear()
        gc.collect()
        torch.set_num_threads(threads)


def write_litdata(folder: Path, samples: Iterable[Sample], per_shard: int) -> None:
    """The JPEG files as they are. `litdata.optimize` uses this writer, in processes of its own."""
    from litdata.streaming.writer import BinaryWriter

    folder.mkdir()
    writer = BinaryWriter(str(folder), chunk_size=per_shard)
    for number, sample in enumerate(samples):
        writer[number] = sample
    writer.done()
    writer.merge()


def write_linked(folder: Path, samples: Sequence[Sample], count: int) -> None:
    """Many shards in the room of one, as hard links. In their index, every sample has a hash of its own."""
    folder.mkdir()
    paths = [folder / f"train-{number:05}.tar" for number in range(count)]
    with tarfile.open(paths[0], "w") as tar:
        for number, (content, label) in enumerate(samples):
            for suffix, member in ("jpg", content), ("cls", b"%d" % label):
                header = tarfile.TarInfo(f"{number}.{suffix}")
                header.size = len(member)
                tar.addfile(header, io.BytesIO(member))
    storage, rng, indexes = open_storage(str(folder), folder), np.random.default_rng(0), {}
    (first,) = storage.files()
    index = index_shard(storage, first, ShardsArgs())
    for path in paths:
        if not path.exists():
            path.hardlink_to(paths[0])
        indexes[path.name] = index._replace(samples=index.samples.copy())
        indexes[path.name].samples["hash"] = rng.integers(2**63, size=len(samples))
    save_indexes(folder / INDEX_FILE, indexes, [first.size] * count)
