"""Training while other programs keep every core busy, and what watching for that costs on a quiet machine."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import OURS, RaceError, Setup, in_turns
from benchmarks.results import Result, Row
from framework import load_config, train

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.yaml"
ONE_THREAD, SPINNING = "one thread", "threads that spin, as by torch's default"
# Set after torch's import, this changes nothing in OpenMP, but Crosstrain then leaves the threads alone.
UNWATCHED = {"GOMP_SPINCOUNT": "300000"}


@contextlib.contextmanager
def other_programs() -> Iterator[None]:
    """An endless loop for each CPU. Each ends with this process, when its pipe closes."""
    loop = "import os, threading; threading.Thread(target=lambda: os._exit(len(os.read(0, 1)))).start()\n"
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            # Linux shares the CPUs among sessions first, so each is like a job from another terminal.
            command = [sys.executable, "-c", f"{loop}while True: pass"]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        yield


def _train(setup: Setup, job: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    folder = tempfile.mkdtemp(dir=setup.scratch)
    with mock.patch.dict(os.environ, env), contextlib.redirect_stdout(io.StringIO()):
        return train(load_config(QUICKSTART, *job, f"run.dir={folder}", "run.device=cpu"))


def _compare(setup: Setup, work: str, job: Sequence[str], steps: int) -> Result:
    summaries: dict[str, list[dict[str, Any]]] = {OURS: [], ONE_THREAD: [], SPINNING: []}

    def speed(name: str, steps: int) -> float:
        settings = [f"training.max_steps={steps}", *["run.threads=1"] * (name == ONE_THREAD)]
        summaries[name].append(_train(setup, [*job, *settings], UNWATCHED if name == SPINNING else {}))
        return float(summaries[name][-1]["measured"]["samples_per_second"])

    speed(OURS, steps)
    quiet = in_turns({name: partial(speed, name, steps) for name in (OURS, SPINNING)}, setup.rounds)
    with other_programs():
        # Spinning is so slow here that a few steps will do.
        lengths = {OURS: steps, ONE_THREAD: steps, SPINNING: max(3, steps // 12)}
        busy = in_turns({name: partial(speed, name, n) for name, n in lengths.items()}, setup.rounds)
    if len({one["weights_sha256"] for one in summaries[OURS] + summaries[SPINNING][: setup.rounds]}) > 1:
        raise RaceError(f"{work}: the weights differ between the runs.")
    named = ["cpu_contention" in one["measured"]["findings"] for one in summaries[OURS][1:]]
    rows = [Row(f"{work}, busy", name, "images/s", busy[OURS], busy[name]) for name in (ONE_THREAD, SPINNING)]
    rows.append(Row(f"{work}, quiet", SPINNING, "images/s", quiet[OURS], quiet[SPINNING]))
    counts = f"{sum(named[setup.rounds :])} busy and {sum(named[: setup.rounds])} quiet runs"
    return Result(rows, [f"{work}: the weights are the same. Contention is named in {counts}."])


def race(setup: Setup) -> Result:
    if sys.platform != "linux" or {"OMP_WAIT_POLICY", *UNWATCHED} & os.environ.keys():
        return Result([Row("busy", "", fault="it needs Linux, and OpenMP's default waiting")])
    wider = ["model.args.widths=[128,256]", "training.batch_size=128"]
    results = [
        _compare(setup, "`quickstart`", [], setup.size(120, 3)),
        _compare(setup, "The same, 4 times as wide", wider, setup.size(16, 3)),
    ]
    return Result(
        [row for one in results for row in one.rows], [note for one in results for note in one.notes]
    )
