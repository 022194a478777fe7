"""Time to 77% on CIFAR-10, from start to exit, each run a fresh process.

ResNet-18 runs in a plain script and under Crosstrain, so that the sprint's gain splits into the framework's
part and the recipe's. Those runs are long, so each runs once, between two of the sprint's three seeds.
"""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product, starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from benchmarks import plain_resnet as recipe
from benchmarks import stock
from benchmarks.harness import Setup, Turn, kinds_of, python, same_batches, say, search, until_quiet
from benchmarks.loading import our_side, stock_side
from benchmarks.results import Result, Row, figure
from framework import load_config
from framework.engine.precision import choose_precision
from framework.host.resources import usable_cpus
from framework.host.system import MALLOC_MMAP_THRESHOLD, MALLOC_TRIM_THRESHOLD

GOAL = 0.77
SPRINT, PLAIN, UNDER_OURS = "`cifar10-sprint`", "ResNet-18 in a plain script", "ResNet-18 under Crosstrain"
QUICK_IMAGES = 64
# What Crosstrain's command line sets for itself under glibc. It is no part of the framework's gain.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(MALLOC_MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(MALLOC_TRIM_THRESHOLD),
}


class Run(NamedTuple):
    seconds: float
    accuracy: float


class Settings(NamedTuple):
    channels_last: bool
    bf16: bool
    workers: int

    def __str__(self) -> str:
        layout = "channels-last" if self.channels_last else "channels-first"
        return f"{layout}, {'bf16' if self.bf16 else 'fp32'}, {self.workers} workers"


def best_settings(setup: Setup, notes: list[str]) -> Settings:
    cpus, whole = usable_cpus(), stock.cifar(setup.data)
    trial = Subset(whole, range(len(whole))[: setup.size(4 * cpus * recipe.BATCH, 8)])

    @contextmanager
    def side(settings: Settings) -> Iterator[Turn]:
        learner = recipe.Learner(1000 * cpus, settings.channels_last, settings.bf16)
        with stock_side(trial, recipe.BATCH, settings.workers) as epoch:
            yield until_quiet(lambda: starmap(learner.step, epoch()))

    def best(tried: list[Settings]) -> Settings:
        named = {str(one): one for one in tried}
        return named[search("The plain script", {n: side(one) for n, one in named.items()}, setup, notes)]

    precisions = {False, choose_precision("auto", torch.device("cpu")) == "bf16"}
    found = best([Settings(*pair, 1) for pair in product((False, True), precisions)])
    return best([found._replace(workers=count) for count in sorted({0, 1, max(2, cpus // 4)})])


def resnet_config(setup: Setup, settings: Settings) -> str:
    """Named as a callable, since the built-in resnet18 fits its stem to small images."""
    typed = {name: recipe.SGD[name] for name in ("momentum", "weight_decay")}
    others = {name: value for name, value in recipe.SGD.items() if name not in typed}
    normalize = {"mean": stock.CIFAR_MEAN, "std": stock.CIFAR_STD}
    config = {
        "data": {
            "source": "cifar10",
            "val_fraction": 0,
            "augment": stock.CIFAR_AUGMENT,
            "normalize": normalize,
        },
        "model": {"name": "torchvision.models:resnet18", "args": {"num_classes": 10}},
        "task": {"name": "classification", "args": {"label_smoothing": recipe.SMOOTHING}},
        "training": {
            "epochs": recipe.EPOCHS,
            "batch_size": recipe.BATCH,
            "precision": "bf16" if settings.bf16 else "fp32",
            "optimizer": {"name": "sgd", "lr": recipe.RATE, **typed, "args": others},
            "schedule": {"name": "one_cycle"},
        },
        "run": {"channels_last": settings.channels_last},
    }
    (file := setup.scratch / "resnet18.yaml").write_text(json.dumps(config), "utf-8")
    return str(file)


def overrides(setup: Setup, folder: Path) -> list[str]:
    """With a cache of its own, so that every run pays for converting the data."""
    places = {"data.root": setup.data, "data.cache_dir": folder / "cache", "run.dir": folder / "run"}
    words = [f"{key}={json.dumps(str(place))}" for key, place in places.items()]
    small = [f"data.limit={QUICK_IMAGES}", "training.epochs=1"] * setup.quick
    return [*words, "data.mirrors=[]", "run.device=cpu", *small]


def _timed(module: str, *arguments: str) -> tuple[float, str]:
    return python("-m", module, *arguments, env={**ALLOCATOR, **os.environ})


def under_crosstrain(setup: Setup, config: str, seed: int) -> tuple[Run, dict[str, Any]]:
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    seconds, _ = _timed("framework", "train", config, f"seed={seed}", *overrides(setup, folder))
    summary = json.loads((folder / "run" / "summary.json").read_bytes())
    return Run(seconds, summary["metrics"]["test/accuracy"]), summary["metrics"]


def plain(setup: Setup, settings: Settings) -> Run:
    flags = ["--channels-last"] * settings.channels_last + ["--bf16"] * settings.bf16
    flags += [f"--limit={QUICK_IMAGES}", "--epochs=1"] * setup.quick
    seconds, output = _timed(recipe.__name__, str(setup.data), f"--workers={settings.workers}", *flags)
    return Run(seconds, float(output.split()[-1]))


def check_batches(setup: Setup, config: str) -> str:
    whole = stock.cifar(setup.data)
    dataset = Subset(whole, range(len(whole))[: QUICK_IMAGES if setup.quick else None])
    with (
        our_side(load_config(config, *overrides(setup, setup.scratch))) as ours,
        stock_side(dataset, recipe.BATCH, usable_cpus()) as theirs,
    ):
        return same_batches({UNDER_OURS: kinds_of(ours()), PLAIN: kinds_of(theirs())})


def compared(runs: dict[str, list[Run]]) -> list[Row]:
    means = {name: statistics.mean(run.accuracy for run in own) for name, own in runs.items()}

    def row(work: str, ours: str, theirs: str) -> Row:
        mine = [run.seconds for run in runs[ours]]
        peer = f"{theirs} ({means[theirs]:.1%}{', short of the goal' * (means[theirs] < GOAL)})"
        other = [runs[theirs][0].seconds] * len(mine)
        return Row(f"{work}: {ours} ({means[ours]:.1%})", peer, "s", mine, other, sooner=True)

    whole = row(f"Time to {GOAL:.0%}", SPRINT, PLAIN)
    whole.target, whole.fault = ("at least", 25), f"it stays below {GOAL:.0%}" * (means[SPRINT] < GOAL)
    return [
        whole,
        row("The recipe's part", SPRINT, UNDER_OURS),
        row("The framework's part", UNDER_OURS, PLAIN),
    ]


def race(setup: Setup) -> Result:
    notes: list[str] = []
    runs: dict[str, list[Run]] = {SPRINT: [], PLAIN: [], UNDER_OURS: []}
    settings = best_settings(setup, notes)
    config = resnet_config(setup, settings)
    notes.append(f"Of ResNet-18: {check_batches(setup, config)}")

    def keep(name: str, run: Run, scores: dict[str, Any]) -> None:
        runs[name].append(run)
        more = "".join(f", {key} {one:.2%}" for key, one in scores.items() if key == "test/tta_accuracy")
        notes.append(f"{name}: {figure(run.seconds)} s, test accuracy {run.accuracy:.2%}{more}.")
        say(f"  {notes[-1]}")

    keep(SPRINT, *under_crosstrain(setup, "configs/cifar10-sprint.yaml", 0))
    keep(PLAIN, plain(setup, settings), {})
    keep(SPRINT, *under_crosstrain(setup, "configs/cifar10-sprint.yaml", 1))
    keep(UNDER_OURS, *under_crosstrain(setup, config, 0))
    keep(SPRINT, *under_crosstrain(setup, "configs/cifar10-sprint.yaml", 2))
    notes.append("The sprint's seeds are 0, 1 and 2. Each run of Crosstrain's begins with an empty cache.")
    notes.append("Every side has the glibc allocator thresholds that Crosstrain's command line sets.")
    return Result(compared(runs), notes)
