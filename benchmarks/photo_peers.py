"""The peers' ways from JPEG files to batches: a random resized crop, antialiased, a flip, and float32."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import io, transforms
from torchvision.transforms import v2

from benchmarks.harness import INSTALL, Epoch, is_installed

BATCH, SIDE = 32, 224
# torchvision's defaults, and ImageNet's statistics.
SCALE, RATIO = [0.08, 1.0], [3 / 4, 4 / 3]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

PILLOW = "Pillow throughout"

Sample = tuple[str, int]
Reader = Callable[[str], Tensor]

_on_pillow = transforms.Compose(
    [
        transforms.RandomResizedCrop(SIDE, SCALE, RATIO),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD, inplace=True),
    ]
)
_on_uint8 = v2.Compose([v2.RandomResizedCrop(SIDE, SCALE, RATIO, antialias=True), v2.RandomHorizontalFlip()])
_MEAN, _STD = (255 * torch.tensor(one).view(3, 1, 1) for one in (MEAN, STD))


def _normalised(pixels: Tensor) -> Tensor:
    """Into planes first: arithmetic across interleaved channels is slow."""
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(_MEAN).div_(_STD)


def by_pillow(path: str) -> Tensor:
    with Image.open(path) as image:
        inputs: Tensor = _on_pillow(image.convert("RGB"))
    return inputs


def by_pillow_and_v2(path: str) -> Tensor:
    with Image.open(path) as image:
        return _normalised(_on_uint8(v2.functional.pil_to_tensor(image.convert("RGB"))))


def by_torchvision(file: str | Tensor) -> Tensor:
    return _normalised(_on_uint8(io.decode_image(file, "RGB")))


def readers() -> dict[str, Reader]:
    found: dict[str, Reader] = {PILLOW: by_pillow, "Pillow's decoder and v2 on uint8": by_pillow_and_v2}
    # Deprecated since torchvision 0.29.
    if hasattr(io, "decode_image"):
        found["torchvision's decoder and v2 on uint8"] = by_torchvision
    return found


@dataclass
class Photographs:
    samples: Sequence[Sample]
    read: Reader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.read(path), label


def _epochs_of(stream: Iterator[Any], samples: Sequence[Sample]) -> Epoch:
    """SPDL and Grain run best as one endless stream, which keeps its threads and workers."""
    return lambda: itertools.islice(stream, len(samples) // BATCH)


def _use_one_thread() -> None:
    """For this thread's torch calls, as in a stock worker: the peer's own threads fill the cores."""
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def spdl_fault(path: str) -> str:
    """Why SPDL can't run here, if it can't."""
    if not is_installed("spdl"):
        return INSTALL
    import spdl.io

    try:
        spdl.io.demux_image(path)
    except RuntimeError:
        return "it can't load FFmpeg; install that with `apt install ffmpeg`"
    return ""


@contextmanager
def spdl_side(samples: Sequence[Sample], read: Reader | None, threads: int) -> Iterator[Epoch]:
    """With no `read`, SPDL's own FFmpeg decodes, crops, resizes and flips."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def decode(path: str) -> Any:
        packets = spdl.io.demux_image(path)
        shape = torch.empty(3, packets.height, packets.width, device="meta")
        top, left, height, width = transforms.RandomResizedCrop.get_params(shape, SCALE, RATIO)
        filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        filters += ["hflip"] * random.getrandbits(1) + ["format=pix_fmts=rgb24"]
        return spdl.io.decode_packets(packets, filter_desc=",".join(filters))

    def batch_of(rows: list[Sample]) -> tuple[Tensor, Tensor]:
        _use_one_thread()
        labels = torch.tensor([label for _, label in rows])
        if read:
            return torch.stack([read(path) for path, _ in rows]), labels
        pixels = spdl.io.to_torch(spdl.io.convert_frames([decode(path) for path, _ in rows]))
        return _normalised(pixels.permute(0, 3, 1, 2)), labels

    def shuffled() -> Iterator[list[Sample]]:
        while True:
            order = random.sample(samples, len(samples))
            yield from (order[start : start + BATCH] for start in range(0, len(order), BATCH))

    # A task is a whole batch, which spares the event loop a hand-over for each image.
    stages = PipelineBuilder().add_source(shuffled()).pipe(batch_of, concurrency=threads).add_sink(2)
    pipeline = stages.build(num_threads=threads)
    with pipeline.auto_stop():
        yield _epochs_of(iter(pipeline), samples)


@contextmanager
def grain_side(samples: Sequence[Sample], read: Reader, threads: int, workers: int) -> Iterator[Epoch]:
    import grain

    def as_arrays(sample: Sample) -> tuple[Any, int]:
        _use_one_thread()
        return read(sample[0]).numpy(), sample[1]

    dataset = grain.MapDataset.source(samples).shuffle(0).repeat().map(as_arrays).batch(BATCH)
    stream = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
    with closing(iter(stream.mp_prefetch(options))) as batches:
        yield _epochs_of((tuple(map(torch.from_numpy, batch)) for batch in batches), samples)
