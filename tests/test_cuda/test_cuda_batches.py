"""Batches on a GPU: those that are made there, and those that are copied there."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from data_support import (
    ARRAYS,
    AUGMENTED,
    HERE,
    OFF,
    PHOTOS,
    assert_same,
    fed,
    loaders_of,
    photos,
    save_images,
)
from framework import evaluate, make_loader
from framework.engine.prefetch import to_device_async
from gpus import CUDA, needs_gpu, needs_real_gpu
from support import HALT, assert_same_run, config_of, halted, on_device, read_json, run
from using import command, scores_in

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


class Copies(TorchDispatchMode):
    """Counts the bytes that go from the host to the GPU."""

    bytes = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default) and result.is_cuda:
            source = args[function is torch.ops.aten.copy_.default]
            self.bytes += source.nbytes * source.is_cpu
        return result


MIXED = "data.augment.mixup=1", "data.augment.cutmix=1"


@pytest.mark.parametrize(
    "changes",
    [
        ARRAYS,
        (*ARRAYS, AUGMENTED, f"{HERE}.pin_memory=false"),
        (*ARRAYS, AUGMENTED, *MIXED, "training.accumulation_steps=3"),
        (*ARRAYS, "data.image_size=12", "data.augment={color: 0.3, mixup: 0.2}"),
        PHOTOS,
        (*PHOTOS, AUGMENTED, *MIXED, f"{HERE}.num_workers=1"),
        (*PHOTOS, "data.augment={erasing: 0.5, cutout: 30, cutmix: 1}", "data.cache=decoded"),
    ],
)
def test_images_that_are_finished_on_the_gpu_equal_the_cpus_and_need_no_wait(changes):
    save_images()
    photos()
    chosen = OFF, f"{HERE}.num_workers=0", *changes
    for split, loader in loaders_of(*chosen, cuda=True).items():
        assert next(loader.as_loaded()).batch[0].dtype == torch.uint8
        loader.set_epoch(0)
        with never_waiting():
            batches = fed(loader, device=GPU) if split == "train" else [part.batch for part in loader]
        assert all(one.is_cuda for batch in batches for one in batch)
        assert_same(batches, list(make_loader(config_of(*chosen), split)))


def test_a_run_on_photographs_copies_a_quarter_of_the_bytes_for_the_same_result():
    photos()
    chosen = *CUDA, *PHOTOS, "model.args.hidden=[]", "run.deterministic=true", f"{HERE}.num_workers=0"
    chosen += "data.augment.erasing=0.5", "training.epochs=4"
    # A collate function gets floats.
    with Copies() as floats:
        expected = run(*chosen, "data.collate=torch.utils.data:default_collate", "run.dir=floats")
    with Copies() as ours:
        summary = run(*chosen, "run.dir=out")
    assert_same_run(summary, expected)
    weights = 4 * summary["parameters"]
    assert 0.24 < ours.bytes / floats.bytes < 0.25 + 3 * weights / floats.bytes < 0.35
    assert evaluate("out")["metrics"] == scores_in(summary, "test")
    assert "did not fail" in command("replay", "out", "--step", 2).out
    shown, as_floats = (read_json(f"{name}/exhibits.json")["batch"] for name in ("out", "floats"))
    assert shown == as_floats


def test_a_batch_with_an_unreadable_image_equals_the_cpus_too():
    photos()
    Path("data/a/1.jpg").write_bytes(Path("data/a/1.jpg").read_bytes()[:700])
    chosen = *PHOTOS, *MIXED, "data.on_error=skip", "data.val_fraction=0", "data.test_fraction=0"
    chosen += (f"{HERE}.num_workers=0",)
    batches = fed(loaders_of(*chosen, cuda=True)["train"], device=GPU)
    assert sum(len(labels) for _, labels in batches) == 15
    assert_same(batches, list(make_loader(config_of(*chosen))))


def test_a_users_transform_runs_on_the_gpu_without_a_wait_and_resumes_exactly():
    chosen = f"data.source={on_device('raw')}", f"data.device_transform={on_device('Noisy')}", OFF
    chosen += *CUDA, "training.batch_size=8", "run.deterministic=true"
    loader = loaders_of(*chosen, cuda=True)["train"]
    with never_waiting():
        assert all(inputs.is_cuda for inputs, _ in fed(loader, device=GPU))
    halted("step 7 SIGINT", *chosen)
    summary = run(*chosen, HALT, "run.dir=out", resume=True)
    assert_same_run(summary, run(*chosen, HALT))
    assert evaluate("out")["metrics"] == scores_in(summary, "test")


def test_shards_send_uint8_too():
    photos()
    assert command("pack", "data", "packed").status == 0
    chosen = *PHOTOS, *MIXED, "data.source=shards", "data.root=packed", f"{HERE}.num_workers=0"
    loader = loaders_of(*chosen, cuda=True)["train"]
    assert next(loader.as_loaded()).batch[0].dtype == torch.uint8
    assert_same(fed(loader, device=GPU), list(make_loader(config_of(*chosen))))
