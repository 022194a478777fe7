"""Commands that need no torch, from start to exit, against a process that only imports it."""

from functools import partial

from benchmarks.harness import Setup, in_turns, python
from benchmarks.results import Result, Row

TORCH = "importing torch"
COMMANDS = {
    "`crosstrain --help`": ["-m", "framework", "--help"],
    "`crosstrain check`": ["-m", "framework", "check", "configs/config.yaml"],
}


def _seconds(arguments: list[str]) -> float:
    return python(*arguments)[0]


def race(setup: Setup) -> Result:
    sides = {
        name: partial(_seconds, one) for name, one in {**COMMANDS, TORCH: ["-c", "import torch"]}.items()
    }
    in_turns(sides, setup.size(1, 0))
    seconds = in_turns(sides, setup.rounds)
    rows = [Row(name, TORCH, "s", seconds[name], seconds[TORCH], ("under", 0.2)) for name in COMMANDS]
    return Result(rows, ["Each is a fresh process, after one that filled the disk's cache."])
