"""Kills one run again and again, and compares its result with that of an unbroken run.

python tests/chaos.py [--kills 50] [--processes 2] [--seed 0]
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil

from support import ON_WINDOWS, ROOT, lasting, own, read_json, write

MOMENTS = "step", "save", "scoring", "start-up"
# Windows can only kill another process, or press Ctrl+C for all.
SIGNALS = ("SIGKILL",) if ON_WINDOWS else ("SIGKILL", "SIGTERM")
EPOCHS_FOR_A_KILL = 3


def config(kills):
    return f"""
        data: {{source: '{own("noisy")}', args: {{train: 60, val: 30, test: 10}}}}
        model: {{name: '{lasting("wide")}'}}
        task: {{name: '{lasting("Watched")}'}}
        training:
          epochs: {EPOCHS_FOR_A_KILL * kills + 4}
          batch_size: 12
          precision: fp32
          optimizer: {{name: adamw, lr: 0.002}}
          schedule: {{name: cosine, warmup_steps: 4}}
          averaging: {{decay: 0.9}}
          early_stopping: {{patience: 10000}}
        run: {{device: cpu, threads: 1, log_every_steps: 3, checkpoint_every_steps: 4}}
    """


def start(folder, processes, workers, **environment):
    systems = "linux", "macos", "windows"
    settings = [f"training.platform_settings.{name}.num_workers={workers}" for name in systems]
    command = [sys.executable, ROOT / "train.py", "chaos.yaml", f"run.dir={folder}", *settings]
    return subprocess.Popen(
        [*command, f"run.processes={processes}"],
        env={**os.environ, **environment},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def phases(rank=0):
    path = Path(f"phases-{rank}")
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def is_saving():
    return any(Path("broken/checkpoints").glob(".*.partial"))


def wait_until(condition, job):
    deadline = time.monotonic() + 300
    while not condition():
        assert job.poll() is None, f"the run ended by itself:\n{job.communicate()[0]}"
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.001)


def wait_for_moment(moment, job, rng, start_up_seconds):
    if moment == "start-up":
        time.sleep(start_up_seconds * rng.uniform(0.3, 0.95))
        return
    calls = rng.randint(1, 8)
    wait_until(lambda: len(phases()) >= calls, job)
    if moment == "save":
        # Not one that an earlier kill left behind.
        wait_until(lambda: not is_saving(), job)
        wait_until(is_saving, job)
    else:
        wait_until(lambda: phases()[-1][0] == moment, job)
        time.sleep(rng.uniform(0, 0.02))


def send(process, name):
    process.kill() if name == "SIGKILL" else process.terminate()


def strike(job, victim, name, rng, processes):
    if victim == "main":
        send(job, name)
        return
    rank = rng.randrange(processes)
    wait_until(lambda: phases(rank), job)
    process = psutil.Process(int(phases(rank)[-1][1]))
    if victim == "rank":
        send(process, name)
        return
    wait_until(lambda: [one for one in process.children() if one.status() != psutil.STATUS_ZOMBIE], job)
    with suppress(psutil.NoSuchProcess):
        send(rng.choice(process.children()), name)
    # A run outlives its workers. It is then ended too, so that the next start has another count of them.
    calls = len(phases()) + 4
    wait_until(lambda: len(phases()) >= calls, job)
    send(job, name)


def plan(kills, processes, rng):
    """Every moment, victim and signal comes early, in combinations that change."""
    victims = ["main", "worker", "rank"][: 2 + (processes > 1)]
    kinds = MOMENTS, victims, SIGNALS
    rounds = (
        itertools.chain.from_iterable(map(rng.sample, itertools.repeat(k), itertools.repeat(len(k))))
        for k in kinds
    )
    for moment, victim, name in itertools.islice(zip(*rounds, strict=False), kills):
        yield moment, "main" if moment == "start-up" else victim, name


def finish(job):
    output = job.communicate(timeout=1800)[0]
    assert job.returncode == 0, output


def chaos(kills, processes, seed):
    """In the working folder. Returns how often each kind of kill was made."""
    rng, made, workers, start_up_seconds = random.Random(seed), Counter(), 0, 2.0
    write("chaos.yaml", config(kills))
    finish(start("unbroken", processes, 0))
    for count, (moment, victim, name) in enumerate(plan(kills, processes, rng), 1):
        workers = rng.choice([n for n in range(victim == "worker", 4) if n != workers])
        for path in Path().glob("phases-*"):
            path.unlink()
        job, started = start("broken", processes, workers, CHAOS="1"), time.monotonic()
        try:
            if moment != "start-up":
                wait_until(phases, job)
                start_up_seconds = time.monotonic() - started
            wait_for_moment(moment, job, rng, start_up_seconds)
            strike(job, victim, name, rng, processes)
            # This returns only once every process that holds the pipe has ended.
            output = job.communicate(timeout=300)[0]
        finally:
            job.kill()
        expected = {"SIGTERM": 143, "SIGKILL": 1 if victim == "rank" or ON_WINDOWS else -9}[name]
        # Until Python has started, a signal has its default effect.
        assert job.returncode in (expected, -signal.SIGTERM if moment == "start-up" else None), output
        assert "damaged" not in output, output
        assert "Traceback" not in output, output
        made.update([moment, victim, name, *["left half a file"] * is_saving()])
        print(f"{count:3}  {name} to {victim:6} in {moment:8}  with {workers} workers", flush=True)
    finish(start("broken", processes, 1))
    unbroken, broken = (read_json(f"{folder}/summary.json") for folder in ("unbroken", "broken"))
    for key in "weights_sha256", "metrics", "steps", "monitor":
        assert broken[key] == unbroken[key], (key, broken[key], unbroken[key])
    assert Path("broken/metrics.jsonl").read_bytes() == Path("unbroken/metrics.jsonl").read_bytes()
    steps = [one["step"] for one in read_json("broken/run.json")["starts"]]
    assert steps[-1] > 0, "no start went on from a checkpoint"
    print(f"Resumed at the steps {steps}, of {broken['steps']}.")
    print(f"The weights ({broken['weights_sha256'][:12]}) and every logged metric equal the unbroken run's.")
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in ("--kills", 50), ("--processes", 2), ("--seed", 0):
        parser.add_argument(option, type=int, default=default)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(dict(chaos(**options)))
