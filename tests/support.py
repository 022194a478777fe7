"""Helpers for the tests. This module imports no torch, since the container tests run without it."""

import ctypes
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ROOT / "tests" / "project"
# The start method of the test that is running.
CHOSEN = SimpleNamespace(method="spawn")
ON_WINDOWS = sys.platform == "win32"
UNDER_WINE = ON_WINDOWS and hasattr(ctypes.cdll.ntdll, "wine_get_version")
# For Popen: a console or a process group of its own, as from a shell.
ON_ITS_OWN = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {"start_new_session": True}
needs_sigterm = pytest.mark.skipif(ON_WINDOWS, reason="Windows can't send SIGTERM to another process")
needs_torchrun = pytest.mark.skipif(
    # As text, so that torch is imported only by the tests that have this mark.
    "sys.platform == 'win32' and __import__('torch').__version__ < '2.16'",
    reason="torchrun needs libuv, which torch before 2.16 lacks on Windows",
)
# With TEST_DEVICE=cuda, the tests of every feature run on a GPU.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
# A quick run whose result does not depend on how a batch is split.
QUICK = f"""
    # No test may reach the real mirrors.
    data: {{source: digits, mirrors: [], cache_dir: cache}}
    model: {{name: mlp, args: {{hidden: [32]}}}}
    training: {{epochs: 2, batch_size: 100, precision: fp32}}
    run: {{device: {DEVICE}, threads: 1}}
"""


def own(name):
    """A reference to the user code in tests/project."""
    return f"{(PROJECT / 'own.py').as_posix()}:{name}"


def on_device(name):
    return own(name).replace("own.py:", "on_device.py:")


def lasting(name):
    return own(name).replace("own.py:", "lasting.py:")


NOISY = f"data.source={own('noisy')}", f"model.name={own('Net')}", "training.batch_size=8"
GAN = f"data.source={own('around_three')}", f"model.name={own('Gan')}", f"task.name={own('GanTask')}"


def callback(name, /, **args):
    return f"callbacks={json.dumps([{'name': own(name), 'args': args}])}"


def write(name, text=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(textwrap.dedent(text).lstrip("\n").encode())
    return path


def quick_config():
    return write("quick.yaml", QUICK)


def config_of(*overrides):
    from framework import load_config

    return load_config(quick_config(), *overrides)


def run(*overrides, **options):
    from framework import train

    return train(config_of(*overrides), **options)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, **options)


def two_ranks(*arguments):
    """Started with nothing but torch's variables, which works on Windows too. Returns their output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}

    def rank(number):
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        return python(*arguments, env={**os.environ, **meeting, **place}, timeout=300)

    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(rank, "01"))
    assert [done.returncode for done in ranks] == [0, 0], "\n".join(done.stderr for done in ranks)
    return "".join(done.stdout for done in ranks)


def crosstrain(*arguments, **options):
    return python("-m", "framework", *arguments, **options)


def start(*overrides):
    command = [sys.executable, "-m", "framework", "train", str(quick_config()), *overrides]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes, **ON_ITS_OWN)


PRESS_KEY = """
import ctypes, signal, sys
signal.signal(signal.SIGBREAK, signal.SIG_IGN)
windows, pid, key = ctypes.windll.kernel32, *map(int, sys.argv[1:])
windows.FreeConsole()
assert windows.AttachConsole(pid) and windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(key, 0)
"""


def signal_group(job, number):
    """As a key pressed in the terminal does, it reaches every process of a job that is ON_ITS_OWN."""
    if not ON_WINDOWS:
        os.killpg(job.pid, number)
        return
    key = {signal.SIGINT: signal.CTRL_C_EVENT, signal.SIGBREAK: signal.CTRL_BREAK_EVENT}[number]
    done = python("-c", PRESS_KEY, job.pid, int(key))
    assert done.returncode == 0, done.stderr


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def has_lines(path):
    return Path(path).exists() and Path(path).stat().st_size > 0


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def logged(summary, name):
    return [line[name] for line in read_lines(Path(summary["run_dir"], "metrics.jsonl")) if name in line]


def checkpoint(summary, name="last"):
    import torch

    return torch.load(Path(summary["run_dir"], "checkpoints", f"{name}.pt"), weights_only=True)


def needs_fsdp():
    from framework.engine.distributed import shards_on_cpu

    if not shards_on_cpu():
        pytest.skip("this torch can't shard on a CPU")


def contents(folder):
    # Windows lets nobody read a lock that is held.
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.name == ".lock" or path.read_bytes() for path in files}


HALT = f"callbacks=[{{name: '{lasting('Halt')}'}}]"


def halt(*orders):
    """What the callback in HALT is to do, such as "step 3 SIGTERM" or "epoch_end 6 crash"."""
    write("halt.txt", "".join(f"{order}\n" for order in orders))


def halted(order, *overrides):
    """Start a run in out/ that `order` ends early."""
    halt(order)
    with pytest.raises(Exception if order.endswith("crash") else KeyboardInterrupt):
        run(HALT, "run.dir=out", *overrides)
    assert not Path("halt.txt").read_text()


def assert_same_run(one, other):
    names = (
        "status",
        "steps",
        "epochs",
        "skipped_steps",
        "weights_sha256",
        "metrics",
        "monitor",
        "stopped_early",
    )
    assert {name: one[name] for name in names} == {name: other[name] for name in names}
    logs = [Path(summary["run_dir"], "metrics.jsonl").read_bytes() for summary in (one, other)]
    assert logs[0] == logs[1]


def copy_checkout(target):
    """What a fresh clone holds."""
    skipped = shutil.ignore_patterns("__pycache__")
    for folder in "framework", "configs", "tests", "docs", "template", "examples":
        shutil.copytree(ROOT / folder, target / folder, ignore=skipped)
    files = ["pyproject.toml", "README.md", "LICENSE", "train.py", "cookiecutter.json", ".gitignore"]
    for_docker = ["Dockerfile", "docker-compose.yml", "docker-compose.devices.yml", ".dockerignore"]
    for name in *files, *for_docker, ".env.example":
        shutil.copy(ROOT / name, target / name)
    return target


def fake_cifar(root, layout="py", classes=10, per_file=20, seed=0):
    """Small files in a published layout. Returns the training pixels and labels."""
    rng, ten = np.random.default_rng(seed), classes == 10
    folders = {"py": "cifar-10-batches-py", "bin": "cifar-10-batches-bin"}
    name = (folders if ten else {"py": "cifar-100-python", "bin": "cifar-100-binary"})[layout]
    folder = Path(root, name)
    folder.mkdir(parents=True)
    batches = []
    for file in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if ten else ["train", "test"]:
        labels = rng.integers(classes, size=per_file)
        # Brightness gives the class away, so that a model can learn.
        pixels = (rng.integers(56, size=(per_file, 3072)) + labels[:, None] * (200 // classes)).astype(
            np.uint8
        )
        batches.append((pixels.reshape(-1, 3, 32, 32), labels))
        if layout == "py":
            batch = {b"data": pixels, b"labels" if ten else b"fine_labels": labels.tolist()}
            (folder / file).write_bytes(pickle.dumps(batch))
        else:
            columns = [labels, pixels] if ten else [labels // 5, labels, pixels]
            np.column_stack(columns).astype(np.uint8).tofile(folder / f"{file}.bin")
    names = [f"class{n}" for n in range(classes)]
    if layout == "py":
        meta = {"label_names" if ten else "fine_label_names": names}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(meta))
    else:
        (folder / ("batches.meta.txt" if ten else "fine_label_names.txt")).write_text("\n".join(names))
    return tuple(np.concatenate(part) for part in zip(*batches[:-1], strict=True))


def fake_archive(root, **options):
    """The Python batches of CIFAR-10 as an archive, and nothing beside it."""
    fake_cifar(root, **options)
    folder, archive = Path(root, "cifar-10-batches-py"), Path(root, "cifar-10-python.tar.gz")
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


def coloured_folders(root, per_class=12, size=(24, 20), seed=0):
    """Class folders of noisy JPEGs, whose colour gives the class away."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = rng.integers(120, size=(size[1], size[0], 3), dtype=np.uint8)
            pixels[..., channel] += 130
            Image.fromarray(pixels).save(Path(root, name, f"{number}.jpg"))
    return Path(root)


def overflowing(*bad):
    """The steps that hold these samples are skipped."""
    data = f"data.source={lasting('poisoned')}", f"data.args={{bad: {list(bad)}, value: '1e35'}}"
    return *NOISY, *data, f"model.name={lasting('Overflowing')}"
