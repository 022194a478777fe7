"""Batches on a GPU: those that are made there, and those that are copied there."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from data_support import ARRAYS, AUGMENTED, HERE, OFF, assert_same, fed, loaders_of, save_images
from framework import make_loader
from framework.engine.prefetch import to_device_async
from gpus import CUDA, needs_gpu, needs_real_gpu
from support import assert_same_run, config_of, run

pytestmark = needs_gpu
GPU = torch.device("cuda", 0)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("count", "size", "changes"),
    [
        (90, (6, 9), [AUGMENTED]),
        (90, (6, 9), ["data.augment.flip=true"]),
        (90, (70, 70), [AUGMENTED, "data.augment.padding=zeros"]),
        (3000, (32, 32), ["data.augment={shift: 2, flip: alternate}", "training.batch_size=2000"]),
        (3000, (32, 32), ["data.augment={shift: 4, padding: zeros, cutout: 12}", "training.batch_size=1024"]),
        (90, None, []),
    ],
)
def test_batches_that_are_made_on_the_gpu_equal_the_cpus_and_need_no_wait(count, size, changes):
    if size:
        save_images(count, size)
    else:
        np.savez("data.npz", x=1e9 + np.random.default_rng(0).random((count, 5)), y=np.arange(count) % 2)
    for split, loader in loaders_of(*ARRAYS, *changes, f"{HERE}.num_workers=2", cuda=True).items():
        with never_waiting():
            batches = fed(loader, device=GPU) if split == "train" else [part.batch for part in loader]
        assert next(iter(loader)).batch[0].is_cuda
        assert_same(batches, list(make_loader(config_of(*ARRAYS, *changes, OFF), split)))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("kept", ["auto", "false"])
def test_tensors_reach_the_gpu_without_a_wait(where, kept):
    tensors = torch.rand(90, 3), torch.arange(90)
    expected = fed(loaders_of("training.batch_size=7", splits={"train": TensorDataset(*tensors)})["train"])
    splits = {"train": TensorDataset(*(one.to(where) for one in tensors))}
    loaders = loaders_of("training.batch_size=7", f"{HERE}.on_device={kept}", splits=splits, cuda=True)
    with never_waiting():
        batches = fed(loaders["train"], device=GPU)
    assert all(one.is_cuda for batch in batches for one in batch)
    assert_same(batches, expected)


@needs_real_gpu
def test_a_ferried_batch_is_not_overwritten_while_a_step_is_still_to_read_it():
    sums = []
    for number in range(20):
        (batch,) = to_device_async([torch.full((1 << 20,), number).pin_memory()], GPU)
        torch.cuda._sleep(10_000_000)
        sums.append(batch.sum())
    assert torch.stack(sums).tolist() == [number << 20 for number in range(20)]


def test_a_run_is_the_same_wherever_its_data_is_kept():
    base = *CUDA, "run.deterministic=true", "data.augment={shift: 1, flip: alternate, erasing: 0.5}"
    assert_same_run(run(*base), run(*base, OFF))
