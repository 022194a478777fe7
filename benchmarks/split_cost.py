"""What it costs that the split of a batch does not decide the result.

    python benchmarks/split_cost.py DATA_FOLDER [checks] [batch_norm]

`checks` times the checks at the start of each shipped config, under accumulation, where all of them run.
`batch_norm` times steps on two ranks over gloo, with and without global statistics, in turns.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from torch import nn

from framework import load_config, train
from framework.config.schema import RunConfig
from framework.engine.batch_norm import SyncedBatchNorm
from framework.engine.distributed import join_ranks

ROOT = Path(__file__).parent.parent
CHECKS = {
    "framework.runs.rank": (
        *("count_micro_batches", "check_same_data"),
        *("reject_unused_settings", "reject_unused_augmentation", "reject_unused_optimizer"),
    ),
    "framework.runs.build": ("initialize_lazy_layers", "prepare_modes"),
}
# The model, the side of its images, and the samples of a rank.
STEPS = ("resnet18", 32, 32), ("resnet18", 32, 128), ("resnet18", 160, 16)
TURNS = 15


def time_checks(data: str) -> None:
    spans: list[float] = []

    def timed(check: Any) -> Any:
        def wrapped(*arguments: Any) -> Any:
            start = time.perf_counter()
            try:
                return check(*arguments)
            finally:
                spans.append(time.perf_counter() - start)

        return wrapped

    for module, names in CHECKS.items():
        for name in names:
            setattr(import_module(module), name, timed(getattr(import_module(module), name)))
    has_cifar = Path(data, "cifar-10-batches-py").is_dir()
    # The other examples need further packages, or a download.
    examples = [ROOT / "examples" / name / "config.yaml" for name in ("gan", "padding")]
    for path in sorted([*ROOT.glob("configs/*.yaml"), *examples]):
        config = load_config(path, "training.max_steps=1", "data.limit=512")
        if config.data.source == "cifar10" and not has_cifar:
            continue
        spans.clear()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            config.data.root, config.run.dir, config.run.processes = data, folder, 1
            # A task with its own step can't accumulate.
            config.training.accumulation_steps = 1 if path.parent.name == "gan" else 2
            train(config)
        print(f"{path.relative_to(ROOT).as_posix()}: {len(spans)} checks in {sum(spans):.3f} s", flush=True)


def time_batch_norm(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    with join_ranks(RunConfig(device="cpu")) as ranks:
        for name, side, samples in STEPS:
            model = torchvision.models.get_model(name, num_classes=10)
            ddp, inputs = nn.parallel.DistributedDataParallel(model), torch.randn(samples, 3, side, side)
            synced = SyncedBatchNorm([model], ranks, checks_order=True)
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for turn in range(2 * TURNS + 2):
                syncs, start = turn % 4 in (1, 2), time.perf_counter()
                with synced.active(1.0) if syncs else contextlib.nullcontext():
                    ddp(inputs).square().mean().backward()
                seconds[syncs].append(time.perf_counter() - start)
            ratios = [ours / apart for ours, apart in zip(seconds[True][1:], seconds[False][1:], strict=True)]
            if ranks.is_main:
                apart = f"{1000 * statistics.median(seconds[False]):.0f} ms apart"
                cost = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"{name}, {samples} images of {side} a rank: {apart}; {cost} times that", flush=True)


def main(data: str, *chosen: str) -> None:
    if "checks" in (chosen or ["checks"]):
        time_checks(data)
    if "batch_norm" in (chosen or ["batch_norm"]):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(time_batch_norm, (folder,), 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
