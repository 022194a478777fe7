"""Runs the jobs of tests/project/jobs.py: in this process, or on two ranks that stay up for many jobs."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from support import PROJECT, ROOT, checkpoint, quick_config, read_json, run, write


def job(name):
    return f"{(PROJECT / 'jobs.py').as_posix()}:{name}"


def settings(model="mlp", task=None, optimizer=None, **data):
    """Overrides for 43 samples in batches of 8, with `data` as the source's arguments."""
    chosen = f"data.source={job('data')}", f"data.args={json.dumps(data)}", "training.batch_size=8"
    chosen += (f"model.name={job(model)}", *[f"task.name={job(task)}"] * bool(task))
    return *chosen, *[f"training.optimizer.name={job(optimizer)}"] * bool(optimizer)


def kill_at(step):
    return f"callbacks=[{{name: '{job('Kill')}', args: {{step: {step}}}}}]", "run.checkpoint_every_steps=2"


def killed(step, *overrides):
    with pytest.raises(BaseException, match=r"^$") as raised:
        run(*overrides, *kill_at(step))
    assert raised.typename == "Killed"


def assert_close_runs(one, other, tolerance=2e-5):
    assert one["steps"] == other["steps"]
    assert one["skipped_steps"] == other["skipped_steps"]
    assert one["metrics"] == pytest.approx(other["metrics"], abs=tolerance, nan_ok=True)
    # A cache may have any length.
    weights = [
        {**saved["model"], **saved["task_weights"], "table": 0} for saved in map(checkpoint, (one, other))
    ]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


SERVER = """
import contextlib, json, os, sys
from framework import load_config
from framework import train

for line in sys.stdin:
    folder, arguments, options = json.loads(line)
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer = train(load_config(*arguments), **options)["run_dir"]
    except BaseException as error:
        answer = [type(error).__name__, str(error)]
    print(json.dumps(answer), flush=True)
"""


@contextmanager
def rank_pair(log):
    """Gives a function like `run`. Ranks must fail together, as they do on a refusal."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "PYTHONPATH": str(ROOT),
        }
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "PYTHONHASHSEED": "0"}
    with Path(log).open("wb") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
        places = ({**os.environ, **shared, "RANK": n, "LOCAL_RANK": n} for n in "01")
        ranks = [subprocess.Popen([sys.executable, "-c", SERVER], env=env, **pipes) for env in places]

    def on_two(*overrides, **options):
        order = [str(Path.cwd()), [str(quick_config()), "run.timeout_minutes=1", *overrides], options]
        for rank in ranks:
            print(json.dumps(order), file=rank.stdin, flush=True)
        answers = [json.loads(rank.stdout.readline() or '["Exit", ""]') for rank in ranks]
        for answer in answers:
            if isinstance(answer, list):
                kind = ValueError if answer[0] in ("InputError", "ResumeError") else RuntimeError
                raise kind(": ".join(answer) + Path(log).read_text()[-2000:] * (answer[0] == "Exit"))
        return read_json(Path(answers[0], "summary.json"))

    try:
        yield on_two
    finally:
        for rank in ranks:
            with suppress(subprocess.TimeoutExpired):
                rank.communicate(timeout=10)
            rank.kill()


SOURCES = """
    import torch
    from torch.utils.data import TensorDataset

    def made(label, classes=()):
        splits = {}
        # 201 samples end on a batch of one, which leaves a second rank idle.
        for name, size in {"train": 600, "val": 201, "test": 201}.items():
            inputs = torch.randn(size, 4)
            splits[name] = TensorDataset(inputs, label(inputs))
            splits[name].classes = list(classes)
        return splits

    def houses():
        return made(lambda x: (300_000 + 80_000 * x[:, 0] - 20_000 * x[:, 1]).long())

    def prices_and_rates():
        mean, std = torch.tensor([[3e5, 0], [8e4, 1e-3]])
        return made(lambda x: x[:, :2] * std + mean, ["price", "rate"])

    def tags():
        return made(lambda x: x[:, :3] > 0.3, ["red", "round", "ripe"])

    def signs():
        return made(lambda x: x[:, :3].argmax(1), "abc")
"""


def of(task, source):
    """Overrides for a built-in task on one of the small datasets in SOURCES."""
    write("sources.py", SOURCES)
    return f"task.name={task}", f"data.source=sources.py:{source}"
