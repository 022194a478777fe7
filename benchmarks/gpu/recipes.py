"""The accuracy and time of a CIFAR-10 recipe on one GPU, and what compiling and resident data each give."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Setup, python, rotations
from benchmarks.results import Result, Row, figure
from framework import load_config, train
from framework.host.system import os_name

COMPILED, AS_SHIPPED = "`run.compile=true`", "as shipped"
VARIANTS = {
    COMPILED: ["run.compile=true"],
    AS_SHIPPED: [],
    "`on_device=false`": [f"training.platform_settings.{os_name()}.on_device=false"],
}


def arguments(setup: Setup, recipe: str) -> list[str]:
    places = {"data.root": setup.data, "data.cache_dir": setup.scratch / "cache"}
    places["run.dir"] = Path(tempfile.mkdtemp(dir=setup.scratch), "run")
    words = [f"{key}={json.dumps(str(place))}" for key, place in places.items()]
    return [f"configs/cifar10-{recipe}.yaml", *words, "data.mirrors=[]", "run.device=cuda", "run.processes=1"]


def timed(setup: Setup, recipe: str, *overrides: str) -> dict[str, Any]:
    started = time.perf_counter()
    summary = train(load_config(*arguments(setup, recipe), *overrides))
    parts = summary["measured"]["seconds"]
    # The first step belongs to the start-up, so it is counted at the pace of the others.
    steps = (parts["compute"] + parts["data_wait"] + parts["other"]) / (1 - 1 / summary["steps"])
    return {**summary["metrics"], "steps": steps, "call": time.perf_counter() - started}


def mean_and_each(name: str, shares: list[float]) -> str:
    each = ", ".join(f"{share:.2%}" for share in shares)
    return f"{name} {statistics.mean(shares):.2%} ({each})"


def race(setup: Setup, recipe: str) -> Result:
    result, work = Result(), f"`cifar10-{recipe}`"
    # A run of the longer recipe takes too long to try each way.
    variants = VARIANTS if recipe == "94" else {COMPILED: VARIANTS[COMPILED]}
    for name, overrides in reversed(variants.items()):
        seconds = timed(setup, recipe, *overrides, "training.max_steps=4")["call"]
        result.notes.append(f"Warming up, {name}: {figure(seconds)} s, which the runs below do not pay.")
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
    for name in rotations(variants, setup.rounds):
        runs[name].append(timed(setup, recipe, *variants[name], f"seed={len(runs[name])}"))

    for name, own in runs.items():
        scores = [
            mean_and_each(key, [run[key] for run in own]) for key in ("test/accuracy", "test/tta_accuracy")
        ]
        steps, call = (figure(statistics.median(run[key] for run in own)) for key in ("steps", "call"))
        times = f"the steps take {steps} s, and all of train() {call} s"
        result.notes.append(f"{work}, {name}, seeds 0 to {len(own) - 1}: {'; '.join(scores)}; {times}.")
    seconds_of = {name: [run["steps"] for run in own] for name, own in runs.items()}
    for ours, theirs in zip(variants, list(variants)[1:], strict=False):
        result.rows.append(
            Row(f"{work}, {ours}", theirs, "s", seconds_of[ours], seconds_of[theirs], sooner=True)
        )
    if AS_SHIPPED in variants:
        seconds, _ = python("-m", "framework", "train", *arguments(setup, recipe))
        result.notes.append(
            f"`crosstrain train cifar10-{recipe}` takes {figure(seconds)} s from start to exit."
        )
    return result
