"""How sides take turns, and how a peer's best settings are found."""

import importlib.util
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import figure

OURS = "Crosstrain"
INSTALL = 'install it with `pip install -e ".[bench]"`'
# Long enough for the 10 ms ticks in which systems count another process's CPU time.
WINDOW_SECONDS = 0.05
MAX_WINDOWS = 1200

# Does a side's work once, and gives the seconds that it took.
Turn = Callable[[], float]
# One call gives one epoch's batches.
Epoch = Callable[[], Iterable[Any]]


class RaceError(Exception):
    """A failure that its message explains."""


@dataclass(frozen=True)
class Setup:
    data: Path
    photos: Path
    scratch: Path
    rounds: int
    quick: bool

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


def say(text: str) -> None:
    """Print progress to stderr, so that it stays out of the Markdown on stdout."""
    print(text, file=sys.stderr, flush=True)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def rotations(names: Iterable[str], rounds: int) -> Iterator[str]:
    """The sides' order in each round. A machine's speed drifts, so each goes first in turn."""
    order = list(names)
    for _ in range(rounds):
        yield from order
        order.append(order.pop(0))


def in_turns(sides: Mapping[str, Turn], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for name in rotations(sides, rounds):
        seconds[name].append(sides[name]())
    return seconds


def medians_of_turns(sides: Mapping[str, Turn], rounds: int, turns: int) -> dict[str, list[float]]:
    """Time many short turns. They are shuffled, or one side would always pay for what another left."""
    order = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        taken: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(turns):
            for name in order.sample(list(sides), len(sides)):
                taken[name].append(sides[name]())
        for name, own in taken.items():
            seconds[name].append(statistics.median(own))
    return seconds


def search(
    peer: str,
    candidates: Mapping[str, AbstractContextManager[Turn]],
    setup: Setup,
    notes: list[str],
    rounds: int = 2,
) -> str:
    """Return the name of the fastest settings. Each first has a turn to warm up, which is not counted."""
    with ExitStack() as stack:
        sides = {name: stack.enter_context(one) for name, one in candidates.items()}
        in_turns(sides, 1)
        seconds = {name: statistics.mean(one) for name, one in in_turns(sides, setup.size(rounds, 1)).items()}
    best, *others = sorted(seconds, key=seconds.__getitem__)
    slower = "; ".join(f"{name}: {figure(seconds[name] / seconds[best])}" for name in others)
    notes.append(f"{peer} is quickest with {best}. The others took this many times as long. {slower}.")
    say(f"  {notes[-1]}")
    return best


def counts_to_try(cpus: int) -> list[int]:
    """The numbers of workers or threads to try."""
    return sorted({max(min(2, cpus), cpus // 2), cpus, cpus + max(1, cpus // 4), 2 * cpus})


def until_quiet(epoch: Epoch, repeats: int = 1) -> Turn:
    """A turn lasts until its side has stopped working ahead.

    So batches that lie ready as a turn begins were paid for in the last, and the next side has every core.
    """

    def turn() -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            for _batch in epoch():
                pass
        return (time.perf_counter() - started + wait_for_quiet()) / repeats

    return turn


def wait_for_quiet() -> float:
    """Returns the seconds for which this process and those below it were still busy."""
    began = time.perf_counter()
    children, total = psutil.Process().children(recursive=True), 0.0
    # A busy side goes on working while its processes are listed.
    uncounted = time.perf_counter() - began
    for _ in range(MAX_WINDOWS):
        used = _cpu_seconds_in(WINDOW_SECONDS, children)
        if used < WINDOW_SECONDS / 10:
            return total
        total, uncounted = total + uncounted + min(used, WINDOW_SECONDS), 0.0
    raise RaceError("A side keeps working between its turns, which would slow the others.")


def _cpu_seconds_in(seconds: float, children: Iterable[psutil.Process]) -> float:
    def of_children() -> Counter[int]:
        used: dict[int, Any] = {}
        for child in children:
            with suppress(psutil.Error):
                used[child.pid] = sum(child.cpu_times()[:2])
        return Counter(used)

    before, own = of_children(), time.process_time()
    time.sleep(seconds)
    return time.process_time() - own + (of_children() - before).total()


def idle_note() -> str:
    share = _cpu_seconds_in(1.0, psutil.Process().children(recursive=True))
    return f"Between turns, the threads and workers of all sides together used {share:.1%} of a core."


def kinds_of(batches: Iterable[Any]) -> Counter[str]:
    return Counter(" and ".join(f"{one.dtype} {list(one.shape)}" for one in batch) for batch in batches)


def same_batches(kinds: Mapping[str, Counter[str]]) -> str:
    """Raise unless all sides gave the same kind of batches. Return a note that describes them."""
    told = {
        name: ", ".join(f"{n:,} of {kind}" for kind, n in sorted(one.items())) for name, one in kinds.items()
    }
    if len(set(told.values())) > 1 or not all(told.values()):
        listed = "".join(f"\n  {name}: {one or 'none'}" for name, one in told.items())
        raise RaceError(f"The sides do not give the same batches.{listed}")
    return f"The batches of every side: {next(iter(told.values()))}."


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def python(*arguments: str, env: Mapping[str, str] | None = None) -> tuple[float, str]:
    """The seconds from start to exit of a fresh process in the checkout's root, and its output."""
    command, root = [sys.executable, *arguments], Path(__file__).parent.parent
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=root, env=env, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise RaceError(f"python {' '.join(arguments)} ended with status {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - started, done.stdout
