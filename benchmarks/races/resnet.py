"""Training steps of the built-in ResNet-18 on CIFAR-10 in fp32, with every side at its default settings.

Each side is a process of its own, as `crosstrain train` tunes its allocator. They take turns of a few steps.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import resnet_sides as sides
from benchmarks import stock
from benchmarks.harness import INSTALL, OURS, RaceError, Setup, idle_note, in_turns, is_installed
from benchmarks.results import Result, Row

BATCH, STEPS_A_TURN = 128, 2
# Each with its name in `resnet_sides`, and the module that it needs.
PEERS = {"plain script": ("plain", "torch"), "Lightning": ("lightning", "lightning")}


def our_command(setup: Setup, batch: int) -> list[str]:
    config = {
        "data": {
            "source": "cifar10",
            "root": str(setup.data),
            "cache_dir": str(setup.scratch / "cache"),
            "mirrors": [],
            "val_fraction": 0,
            "augment": stock.CIFAR_AUGMENT,
            "normalize": {"mean": stock.CIFAR_MEAN, "std": stock.CIFAR_STD},
        },
        "model": {"name": "resnet18"},
        "callbacks": [{"name": f"{sides.__name__}:Turns"}],
        "training": {"batch_size": batch, "precision": "fp32", "optimizer": {"name": "sgd", **sides.SGD}},
        "run": {"dir": str(setup.scratch / "run"), "device": "cpu"},
    }
    (file := setup.scratch / "resnet18.yaml").write_text(json.dumps(config), "utf-8")
    return ["framework", "train", str(file)]


@contextmanager
def started(command: list[str], errors: Path) -> Iterator[tuple[Callable[[int], float], str]]:
    """Wait for a side's first step. Give a function that times so many more, and what the side trains."""
    pipe, root = subprocess.PIPE, Path(__file__).parents[2]
    with (
        errors.open("wb") as file,
        subprocess.Popen(
            [sys.executable, "-m", *command], cwd=root, stdin=pipe, stdout=pipe, stderr=file
        ) as side,
    ):

        def answer() -> tuple[float, str]:
            for line in side.stdout or ():
                if line.startswith(sides.ANSWER.encode()):
                    seconds, work = json.loads(line[len(sides.ANSWER) :])
                    return seconds, work
            raise RaceError(
                f"python -m {' '.join(command)} ended early:\n{errors.read_text(errors='replace')}"
            )

        def turn(steps: int) -> float:
            assert side.stdin
            side.stdin.write(b"%d\n" % steps)
            side.stdin.flush()
            return answer()[0]

        yield turn, answer()[1]
        side.communicate()


def race(setup: Setup) -> Result:
    result, batch, steps = Result(), setup.size(BATCH, 4), setup.size(STEPS_A_TURN, 1)
    commands = {OURS: our_command(setup, batch)}
    for name, (side, module) in PEERS.items():
        if is_installed(module):
            commands[name] = [sides.__name__, side, str(setup.data), str(batch), str(setup.scratch)]
    turns, warm_ups, work = {}, {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            turn, work[name] = stack.enter_context(started(command, setup.scratch / f"{name}.txt"))
            turns[name], warm_ups[name] = partial(turn, steps), partial(turn, 1)
        if len(set(work.values())) > 1:
            raise RaceError(f"The sides do not train the same model on the same batches: {work}")
        # The second step still grows the heap, as it is the first to hold the optimiser's state.
        in_turns(warm_ups, 1)
        result.notes += [f"Every side has {work[OURS]}.", idle_note()]
        seconds = in_turns(turns, setup.rounds)
    result.notes.append(f"A turn is {steps} step(s), after two to warm up. Loading is included.")
    speeds = {name: [steps * batch / one for one in own] for name, own in seconds.items()}
    for name in PEERS:
        row = partial(Row, "ResNet-18 on CIFAR-10", name, target=("at least", 1.25))
        result.rows.append(
            row("images/s", speeds[OURS], speeds[name]) if name in speeds else row(fault=INSTALL)
        )
    return result
