"""How close `crosstrain profile --tune` comes to the best of an exhaustive search, from a bad setting.

python benchmarks/tuning.py FOLDER_OF_JPEGS [--quick]

The grid has its own stopwatch, and worker counts that the tuner never tries. Its quickest setting may only
have been lucky, so that one and the tuned one are timed again, in turns. --quick only shows that this runs.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from contextlib import chdir, redirect_stdout
from itertools import product
from pathlib import Path

from user_datasets import in_class_folders

from framework import load_config, train
from framework.host.resources import usable_cpus
from framework.host.system import os_name
from framework.tools import autotune
from framework.tools.autotune import profile
from framework.tools.profiler import Setting, Workload, workload_of

PHOTOGRAPHS = 2000
CONFIG = """
data: {data}
model: {{name: mlp, args: {{hidden: [512, 512], num_classes: 4}}}}
training:
  batch_size: 8
  max_steps: 20
  precision: fp32
  optimizer: {{lr: 0.001}}
  platform_settings:
    {system}: {{num_workers: 0, prefetch_factor: 1}}  # The bad setting.
run: {{threads: 1, processes: 1}}
"""
REMOTE = """
import time
import torch

class Remote:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.rand(3, 32, 32), index % 4

def source():
    return {"train": Remote()}
"""


def speed(workload: Workload, setting: Setting, seconds: float) -> float:
    """Samples a second over whole rounds of the workers, after as many steps as their queue holds."""
    workers = max(1, int(setting.num_workers))
    with workload.batches(setting) as (_, endless):
        batches = filter(None, endless)

        def steps(count: int) -> int:
            samples = 0
            for _ in range(count):
                size, parts = next(batches)
                workload.step(parts)
                samples += size
            return samples

        steps(workers * setting.prefetch_factor + 1)
        samples, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            samples += steps(workers)
        return samples / (time.perf_counter() - began)


def shown(setting: Setting) -> str:
    return f"workers {setting.num_workers}, prefetch {setting.prefetch_factor}, preload {setting.preload}"


def compare(title: str, data: str, grid: list[Setting], quick: bool) -> bool:
    file = Path(f"{title}.yaml")
    file.write_text(CONFIG.format(data=data, system=os_name()))
    with redirect_stdout(io.StringIO()):
        before = train(load_config(file))["weights_sha256"]
        began = time.perf_counter()
        profile(str(file), load_config(file), tune=True, write=True)
        tuning = time.perf_counter() - began
        after = train(load_config(file))["weights_sha256"]
    rounds, pairs, seconds = (1, 2, 0.1) if quick else (2, 7, 0.6)
    with workload_of(load_config(file)) as workload:
        tuned = workload.present
        grid = [setting._replace(pin_memory=workload.can_pin) for setting in grid]
        turns = [{setting: speed(workload, setting, seconds) for setting in grid} for _ in range(rounds)]
        rates = {setting: statistics.mean(turn[setting] for turn in turns) for setting in grid}
        best = max(grid, key=rates.__getitem__)
        again = [
            {
                name: speed(workload, one, 2 * seconds)
                for name, one in (("tuned", tuned), ("best", best))[::way]
            }
            for way in ([1, -1] * pairs)[:pairs]
        ]
    ratios = [pair["tuned"] / pair["best"] for pair in again]
    print(f"{title}: the command took {tuning:.0f} s; the grid has {len(grid)} settings")
    print(f"  bad    {rates[grid[0]]:7,.0f} samples/s  {shown(grid[0])}")
    for name, setting in ("tuned", tuned), ("best", best):
        print(
            f"  {name:5}  {statistics.median(pair[name] for pair in again):7,.0f} samples/s  {shown(setting)}"
        )
    ratio = statistics.median(ratios)
    print(f"  tuned/best {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f} in {pairs} pairs)")
    print(f"  weights_sha256 {'unchanged' if before == after else 'CHANGED'}", flush=True)
    return before == after and (quick or ratio >= 0.9)


def grid_of(counts: list[int], preloads: list[bool], quick: bool) -> list[Setting]:
    grid = [Setting(n, ahead, False, held) for n, ahead, held in product(counts, (1, 2, 4), preloads)]
    return [setting for setting in grid if setting.num_workers or setting.prefetch_factor == 1][
        : 3 if quick else None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--quick", action="store_true")
    arguments, cpus = parser.parse_args(), usable_cpus()
    photographs, quick = arguments.photographs.resolve(), arguments.quick
    if quick:
        autotune.MAX_WORKERS, autotune.REPEATS, autotune.TRIAL_SECONDS = 2, 1, 0.1
    print(f"{os_name()}, {cpus} of {os.cpu_count()} CPUs")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        in_class_folders(photographs, Path("data"), 100 if quick else PHOTOGRAPHS)
        Path("remote.py").write_text(REMOTE)
        files = "{source: folder, image_size: 32, val_fraction: 0, test_fraction: 0}"
        counts = sorted({0, 1, 2, 3, 4, cpus, 2 * cpus})
        passed = [
            compare("photographs", files, grid_of(counts, [False, True], quick), quick),
            compare(
                "latency",
                "{source: 'remote.py:source'}",
                grid_of([0, 1, 2, 4, 6, 8, 12, 16, 24], [False], quick),
                quick,
            ),
        ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
