"""Runs the CUDA tests and the GPU benchmark, unattended and within ten minutes, and leaves one results file.

tests      every test that needs a GPU
94, 96     the CIFAR-10 recipes, with three seeds each
cifar      ResNet-18 on CIFAR-10, against a plain loop, Accelerate and Lightning with the stock loader
photos     ResNet-50 on photographs, against a plain loop; only with --photos

A part for which the time does not last is stopped. That, or a failure, makes the status 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import machine
from benchmarks.__main__ import FORMAT, store
from benchmarks.harness import Setup, is_installed, say
from benchmarks.results import Result, Row, table
from framework.engine.devices import gpu_advice
from framework.host.resources import usable_cpus

ROOT = Path(__file__).parent.parent.parent
PARTS = "tests", "94", "cifar", "photos", "96"


def read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", metavar="PART", nargs="*", help="by default, all")
    add("--data", metavar="DIR", type=Path, default="data", help="holds cifar-10-batches-py; default: data")
    add("--photos", metavar="DIR", type=Path, help="holds JPEG files, which are repeated")
    add("--out", metavar="FILE", type=Path, default="build/gpu.json", help="default: %(default)s")
    add("--minutes", metavar="N", type=float, default=9.5, help="for all parts; default: %(default)s")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args(arguments)
    options.parts = options.parts or [part for part in PARTS if part != "photos" or options.photos]
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part} is not a part. Choose from: {', '.join(PARTS)}.")
    if "photos" in options.parts and not (options.photos and options.photos.is_dir()):
        parser.error("the part photos needs a folder that exists. Give one with --photos.")
    if set(options.parts) - {"tests", "photos"} and not (options.data / "cifar-10-batches-py").is_dir():
        hint = "Unpack cifar-10-python.tar.gz there, or name another folder with --data"
        parser.error(f"{options.data} has no cifar-10-batches-py. {hint}.")
    if options.out.is_dir():
        parser.error(f"--out {options.out} is a folder. Name a file.")
    if not torch.cuda.is_available():
        parser.error(
            gpu_advice() or f"torch {torch.__version__} finds no CUDA GPU. Run this where there is one."
        )
    return options


def measure(part: str, options: argparse.Namespace) -> Result:
    from benchmarks.gpu import peers, recipes

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        setup = Setup(options.data, options.photos, Path(scratch), rounds=3, quick=False)
        return recipes.race(setup, part) if part.isdecimal() else peers.race(setup, part)


def run_python(arguments: list[str], seconds: float) -> tuple[int | None, str]:
    """Return its exit status, or None if stopped, and its output. A pipe would be kept open by workers."""
    with tempfile.TemporaryFile() as log:
        child = psutil.Popen([sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = child.wait(seconds)
        except psutil.TimeoutExpired:
            status = None
            for process in [*child.children(recursive=True), child]:
                with suppress(psutil.Error):
                    process.kill()
        log.seek(0)
        return status, log.read().decode(errors="replace")


def run_part(part: str, options: argparse.Namespace, seconds: float) -> tuple[bool, Result]:
    """Run one part in a process of its own, since after a CUDA error nothing else works in that process."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        file = Path(scratch, "result.json")
        if part == "tests":
            files = ["tests/test_cuda", "tests/test_engine/test_fusion.py"]
            files.append("tests/test_cli/test_use_gpu.py")
            workers = ["-n", str(min(6, usable_cpus())), "--dist", "worksteal"] * is_installed("xdist")
            arguments = ["-m", "pytest", "-q", "--tb=short", *workers, *files]
        else:
            places = {"data": options.data, "photos": options.photos, "out": file}
            flags = [f"--{name}={place.resolve()}" for name, place in places.items() if place]
            arguments = ["-m", "benchmarks.gpu", "--inside", part, *flags]
        status, output = run_python(arguments, seconds) if seconds > 0 else (None, "")
        if status != 0:
            fault = "the time ran out; raise --minutes" if status is None else "it failed"
            return False, Result([Row(part, "", fault=fault)], [output[-20_000:]])
        if part == "tests":
            return True, Result(
                [], [one for one in output.splitlines() if "SKIPPED" in one or " passed" in one]
            )
        found = json.loads(file.read_bytes())
    return True, Result([Row(**row) for row in found["rows"]], found["notes"])


def main(arguments: Sequence[str] | None = None) -> int:
    began, options = time.monotonic(), read_options(arguments)
    if options.inside:
        store(options.out, asdict(measure(options.parts[0], options)))
        return 0
    hardware = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}; {machine.hardware()}"
    record: dict[str, Any] = {"format": FORMAT, "hardware": hardware, "versions": machine.versions()}
    record["parts"], results = {}, {}
    store(options.out, record)
    for part in options.parts:
        say(f"{part} ...")
        started = time.monotonic()
        passed, results[part] = run_part(part, options, began + 60 * options.minutes - started)
        seconds = time.monotonic() - started
        record["parts"][part] = {"passed": passed, "seconds": seconds, **asdict(results[part])}
        store(options.out, record)
    print(table(row for result in results.values() for row in result.rows))
    print(f"\n{hardware}.\n" + ", ".join(map(" ".join, record["versions"].items())) + ".")
    for part, result in results.items():
        print(f"\n**{part}**\n", *(f"- {note}" for note in result.notes), sep="\n")
    say(f"It took {time.monotonic() - began:.0f} s. Every figure is in {options.out}")
    return 0 if all(part["passed"] for part in record["parts"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
