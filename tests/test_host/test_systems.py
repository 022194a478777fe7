"""One config, one result, on every system. The figures here were recorded on Linux."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from framework import load_config, make_loader, train
from framework.host.system import os_name
from support import PROJECT, ROOT, config_of, fake_cifar, halt, logged, python, read_json, run, write

pytestmark = pytest.mark.windows
# Each test has a cache of its own, but the Windows packages are in the real one.
REAL_CACHE = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", "")}
CIFAR = "data.source=cifar10", "data.root=.", "training.batch_size=16", "seed=7"
AUGMENTED = """
    import random
    import numpy as np
    import torch
    from torchvision.transforms import v2

    class Pictures:
        targets = [index % 5 // 3 for index in range(40)]
        transform = v2.Compose([
            v2.RandomCrop(12, padding=2),
            v2.RandomHorizontalFlip(),
            v2.RandomResizedCrop(8, interpolation=v2.InterpolationMode.NEAREST),
            v2.RandomErasing(),
        ])

        def __init__(self):
            self.own = np.random.default_rng()

        def __len__(self):
            return 40

        def __getitem__(self, index):
            picture = (torch.arange(3 * 12 * 12) * (index + 1) % 251).byte().view(3, 12, 12)
            draws = [random.randrange(2**40), np.random.randint(1000), self.own.integers(2**40)]
            return self.transform(picture), self.targets[index], torch.tensor(draws)

    def load():
        return {"train": Pictures()}
"""


def test_order_and_augmentation_are_the_recorded_ones():
    fake_cifar(".")
    write("pictures.py", AUGMENTED)
    own = "data.source=pictures.py:load", "data.val_fraction=0.2", "training.batch_size=6"
    with_a_worker = f"training.platform_settings.{os_name()}.num_workers=1"
    digest = hashlib.sha256()
    for split, *chosen in [
        ("train", *CIFAR),
        ("val", *CIFAR),
        ("train", *own, with_a_worker),
        ("train", *own, "data.sampler=balanced"),
        ("val", *own),
    ]:
        loader = make_loader(config_of(*chosen), split)
        for batch in *loader, *loader:
            for tensor in batch:
                digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    assert digest.hexdigest()[:32] == "fdc20cfb9046ded94eb82f409496ee34"


@pytest.mark.parametrize(
    ("chosen", "loss"),
    [((*CIFAR, "training.optimizer.lr=0.001"), 2.116619), ((), 1.451262)],
    ids=["augmented", "digits"],
)
def test_an_mlp_ends_with_the_recorded_test_loss(chosen, loss):
    fake_cifar(".")
    assert run(*chosen)["metrics"]["test/loss"] == pytest.approx(loss, abs=1e-4)


TRAVELLING = """
    data: {source: 'project\\own.py:noisy'}
    model: {name: 'project/own.py:Net', args: {dropout: 0.3, norm: true}}
    callbacks: [{name: 'project/lasting.py:Halt'}]
    training:
      epochs: 3
      batch_size: 8
      precision: fp32
      optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
      schedule: {name: cosine}
    run: {device: cpu, threads: 1, log_every_steps: 2}
"""
THERE = """
    import sys
    from framework import load_config, train
    assert sys.platform == "win32"
    train(load_config("travelling.yaml", "run.dir=from linux 训练"))
    train(load_config("travelling.yaml", "run.dir=runs\\\\from windows"))
"""


@pytest.mark.skipif(
    os_name() != "linux" or "WINE_PYTHON" not in os.environ,
    reason="it runs on Linux, and needs a Windows Python in WINE_PYTHON",
)
@pytest.mark.timeout(1800)
def test_a_run_stopped_on_linux_finishes_on_windows_and_the_reverse():
    def here(folder):
        return train(load_config("travelling.yaml", f"run.dir={folder}"))

    def with_line_ends(end):
        for file in Path("project").glob("*.py"):
            file.write_bytes(end.join(file.read_bytes().splitlines()) + end)

    shutil.copytree(PROJECT, "project", ignore=shutil.ignore_patterns("__pycache__"))
    write("travelling.yaml", TRAVELLING)
    unbroken = here("unbroken")
    halt("step 8 SIGTERM", "step 8 SIGBREAK")
    with pytest.raises(KeyboardInterrupt):
        here("from linux 训练")
    with_line_ends(b"\r\n")
    done = python(ROOT / "tools/wine.py", write("there.py", THERE), env={**os.environ, **REAL_CACHE})
    assert "Stopped by SIGBREAK" in done.stdout, done
    assert "has changed" not in done.stdout, done
    with_line_ends(b"\n")
    here("runs/from windows")

    for folder, systems in (
        ("from linux 训练", ["linux", "windows"]),
        ("runs/from windows", ["windows", "linux"]),
    ):
        starts = [(one["step"], one["platform"]["os"]) for one in read_json(f"{folder}/run.json")["starts"]]
        moved = {**read_json(f"{folder}/summary.json"), "run_dir": folder}
        assert starts == list(zip([0, 8], systems, strict=True))
        assert moved["status"] == "finished"
        assert moved["metrics"] == pytest.approx(unbroken["metrics"], abs=1e-4)
        assert logged(moved, "train/loss") == pytest.approx(logged(unbroken, "train/loss"), abs=1e-4)
