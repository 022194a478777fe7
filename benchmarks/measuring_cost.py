"""What measuring costs, as a share of a run's time.

    python benchmarks/measuring_cost.py DATA_FOLDER [CASE ...] [key=value ...]

A machine's speed drifts by more than this cost, so it is not read off two runs. Within one run, it is all the
time that the training process spends in the measuring code, which has no thread. Timing those calls makes
each a little longer, so the figure is an upper bound. It is given as a share of the whole run, and of the
loop alone, which leaves out the start-up and the report.
"""

import contextlib
import io
import sys
import tempfile
import time
import timeit
from collections import Counter
from typing import Any

from framework import load_config, train
from framework.data import batching
from framework.engine import timing
from framework.engine.prefetch import BatchPrefetcher
from framework.engine.trainer import Trainer
from framework.host.resources import Stopwatch
from framework.host.system import os_name
from framework.loader import fetch
from framework.runs import rank

TINY = ["quickstart", "model={name: mlp, args: {hidden: [16]}}", "training.optimizer={name: sgd, lr: 0.01}"]
TINY += ["training.batch_size=16", "training.epochs=100"]
CASES = {
    "quickstart": ["quickstart"],
    "tiny": TINY,
    "workers": [*TINY, f"training.platform_settings.{os_name()}.num_workers=2"],
    "default": ["configs/config.yaml", "training.epochs=1"],
}
spent: Counter[str] = Counter()


def timed(owner: Any, name: str) -> None:
    function, clock = getattr(owner, name), time.perf_counter

    def wrapped(*arguments: Any, **named: Any) -> Any:
        start = clock()
        result = function(*arguments, **named)
        seconds = clock() - start
        spent[name] += seconds
        return result

    setattr(owner, name, wrapped)


def main(data: str, *words: str) -> None:
    # A class for each, as the timer's stopwatch stops inside end_step, which is timed already.
    timing.Stopwatch, fetch.Stopwatch = (type("Stopwatch", (Stopwatch,), {}) for _ in range(2))
    batching.Stopwatch = fetch.Stopwatch
    calls = {
        timing.Timer: ["__init__", "end_step", "prolong_step", "close"],
        timing.Stopwatch: ["start"],
        fetch.Stopwatch: ["start", "stop"],
        BatchPrefetcher: ["_record_load"],
        rank: ["find_bottlenecks"],
        Trainer: ["fit"],
    }
    for owner, names in calls.items():
        for name in names:
            timed(owner, name)
    # BatchPrefetcher.batches reads the clock twice a step, and keeps a list, outside any of those calls.
    inline = timeit.timeit("kept = [clock() - clock()]", globals={"clock": time.perf_counter}) / 1e6
    overrides = [word for word in words if "=" in word]
    for case in [word for word in words if "=" not in word] or CASES:
        spent.clear()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            config = load_config(*CASES[case], "data.mirrors=[]", *overrides)
            config.data.root, config.run.dir, config.run.processes = data, folder, 1
            summary = train(config)
        steps, fit = summary["steps"], spent.pop("fit")
        cost = sum(spent.values()) + inline * steps
        print(
            f"{case}: {steps:,} steps of {1000 * summary['measured']['step_seconds']['median']:.2f} ms; "
            f"measuring took {1000 * cost:.1f} ms: {cost / summary['seconds']:.2%} of the run's "
            f"{summary['seconds']:.1f} s, {cost / fit:.2%} of the loop's {fit:.1f} s; "
            f"findings: {summary['measured']['findings']}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
