"""What checkpoints cost at the default interval, as a share of training time.

    python benchmarks/checkpoint_cost.py DATA_FOLDER [CASE ...]

A machine's speed drifts by more than this cost, so it is not read off two runs. Within one run, it is all the
time for which the loop stands still, plus all the CPU time of the thread that writes, as if each second of
that were taken from training.
"""

import contextlib
import io
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from framework import load_config, train
from framework.engine.checkpoint import Checkpoints
from framework.engine.trainer import Trainer

CASES = {
    "default": ["configs/config.yaml"],
    "resnet18": [
        *("configs/config.yaml", "model.name=resnet18", "training.optimizer.name=adamw"),
        *("training.optimizer.lr=1e-3", "training.max_steps=12"),
    ],
    "quickstart": ["quickstart"],
}


def timed(owner: type, name: str, clock: Callable[[], float], spans: list[float]) -> None:
    method = getattr(owner, name)

    def wrapped(*arguments: Any) -> Any:
        start = clock()
        try:
            return method(*arguments)
        finally:
            spans.append(clock() - start)

    setattr(owner, name, wrapped)


def main(data: str, *chosen: str) -> None:
    spans: dict[str, list[float]] = {name: [] for name in ("fit", "save", "wait", "write")}
    timed(Trainer, "fit", time.perf_counter, spans["fit"])
    timed(Trainer, "save", time.perf_counter, spans["save"])
    timed(Checkpoints, "wait", time.perf_counter, spans["wait"])
    timed(Checkpoints, "_write", background_cpu_time, spans["write"])
    for name in chosen or CASES:
        for one in spans.values():
            one.clear()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            config = load_config(*CASES[name], "data.mirrors=[]")
            config.data.root, config.run.dir, config.run.processes = data, folder, 1
            train(config)
            megabytes = Path(folder, "checkpoints/last.pt").stat().st_size / 1e6
        fit, pause, wait, cpu = (sum(one) for one in spans.values())
        print(
            f"{name}: {len(spans['save'])} saves of {megabytes:.1f} MB in {fit:.1f} s; the loop stood for "
            f"{pause + wait:.3f} s, the writer used {cpu:.3f} s: {(pause + wait + cpu) / fit:.2%}",
            flush=True,
        )


def background_cpu_time() -> float:
    """A small checkpoint is written by the loop itself, whose time is already counted."""
    return 0.0 if threading.current_thread() is threading.main_thread() else time.thread_time()


if __name__ == "__main__":
    main(*sys.argv[1:])
