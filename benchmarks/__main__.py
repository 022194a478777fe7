"""Runs Crosstrain and its peers in turns, prints the ratios as Markdown, and keeps every figure as JSON.

cifar      augmented CIFAR-10 batches, against the stock DataLoader
photos     JPEG photographs, without and with the decoded cache, against stock, SPDL and Grain
shards     the same from local tar shards, against WebDataset, LitData and our folder
s3         the same from S3, with latency and an empty cache (Linux, with SeaweedFS)
resume     the first batch after a resume from shards (the same)
order      accuracy from shards sorted by class, against a full shuffle
index      time and memory at ten times the shards, and each machine's share of them (Linux only)
step       a step of a tiny MLP, against a plain loop, Accelerate and Lightning
busy       training while other programs use every core, against one thread (Linux only)
resnet     steps of the built-in ResNet-18 on CIFAR-10, against a plain script and Lightning
startup    --help and check, against importing torch
scale      time and memory at ten times the data (Linux only)
table      a million rows of CSV to the first batch, against pyarrow's read (Linux only)
accuracy   time to 77% on CIFAR-10, against ResNet-18; 15 minutes to an hour on two cores

All run on the CPU. The status is 1 if a race could not finish; a missed target is only reported.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.harness import RaceError, Setup, say
from benchmarks.results import Result, Row, table
from framework.host.files import write_atomically

FORMAT = 1
# Each with the folder that it reads.
RACES = {
    "cifar": "data",
    "photos": "photos",
    "shards": "photos",
    "s3": "photos",
    "resume": "photos",
    "order": "data",
    "index": "photos",
    "step": "",
    "busy": "",
    "resnet": "data",
    "startup": "",
    "scale": "photos",
    "table": "",
    "accuracy": "data",
}


def read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("races", metavar="RACE", nargs="*", help="by default, all")
    add("--data", metavar="DIR", type=Path, help="holds cifar-10-batches-py")
    add("--photos", metavar="DIR", type=Path, help="holds JPEG files, which are repeated")
    add("--out", metavar="FILE", type=Path, default="build/benchmarks.json", help="default: %(default)s")
    add("--rounds", metavar="N", type=int, default=5, help="default: %(default)s")
    add("--quick", action="store_true", help="tiny sizes and one round, only to see that it runs")
    options = parser.parse_intermixed_args(arguments)
    options.races = list(dict.fromkeys(options.races or RACES))
    for race in options.races:
        if race not in RACES:
            parser.error(f"{race} is not a race. Choose from: {', '.join(RACES)}.")
        if (flag := RACES[race]) and not ((folder := getattr(options, flag)) and folder.is_dir()):
            parser.error(f"the race {race} needs a folder that exists. Give one with --{flag}.")
    if RACES.keys() & options.races & {"cifar", "order", "resnet", "accuracy"}:
        batches = options.data / "cifar-10-batches-py"
        if not batches.is_dir():
            parser.error(f"{batches} is missing. Unpack cifar-10-python.tar.gz in {options.data}.")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    if options.out.is_dir():
        parser.error(f"--out {options.out} is a folder. Name a file.")
    return options


def run_race(name: str, options: argparse.Namespace) -> Result:
    data, photos = (Path(folder or "").resolve() for folder in (options.data, options.photos))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        setup = Setup(data, photos, Path(scratch), 1 if options.quick else options.rounds, options.quick)
        result: Result = importlib.import_module(f"benchmarks.races.{name}").race(setup)
    return result


def store(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        file.write(json.dumps(record, indent=2).encode())


def main(arguments: Sequence[str] | None = None) -> int:
    options = read_options(arguments)
    record: dict[str, Any] = {"format": FORMAT, "quick": options.quick, "hardware": machine.hardware()}
    record |= {"versions": machine.versions(), "races": {}}
    # At once, so that a place that can't be written costs no race.
    store(options.out, record)
    results, status = {}, 0
    for name in options.races:
        say(f"{name} ...")
        started = time.monotonic()
        try:
            results[name] = run_race(name, options)
        except Exception as error:
            say(str(error) if isinstance(error, RaceError) else traceback.format_exc())
            results[name], status = Result([Row(name, "", fault="it failed")], [repr(error)]), 1
        record["races"][name] = {"seconds": time.monotonic() - started, **asdict(results[name])}
        store(options.out, record)
        say(f"{name} took {record['races'][name]['seconds']:.0f} s")

    print(table(row for result in results.values() for row in result.rows))
    print("\nFigures are medians over the rounds. A ratio is ours over theirs, taken within each round.")
    if options.quick:
        print("With --quick, the sizes are too small for the figures to mean anything.")
    print(f"{record['hardware']}.\n" + ", ".join(map(" ".join, record["versions"].items())) + ".")
    for name, result in results.items():
        print(f"\n**{name}**\n", *(f"- {note}" for note in result.notes), sep="\n")
    say(f"Every figure is in {options.out}")
    return status


if __name__ == "__main__":
    sys.exit(main())
