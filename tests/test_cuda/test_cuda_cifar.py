"""The main job, on a GPU and on real data. TEST_CIFAR names a folder that holds cifar-10-batches-py."""

import os

import pytest

from framework import load_config, train
from gpus import needs_gpu
from support import HALT, ROOT, halt

DATA = os.environ.get("TEST_CIFAR")
pytestmark = [needs_gpu, pytest.mark.skipif(not DATA, reason="needs CIFAR-10 in TEST_CIFAR")]


def test_the_shipped_config_is_stopped_resumed_and_learns_from_part_of_cifar():
    part = f"data.root={DATA}", "data.mirrors=[]", "data.limit=2560", "training.epochs=2"
    config = load_config(ROOT / "configs/config.yaml", *part, HALT, "run={dir: out, processes: 1}")
    halt("step 13 SIGTERM")
    with pytest.raises(KeyboardInterrupt):
        train(config)
    summary = train(config)
    assert summary["platform"]["device"] != "cpu"
    assert summary["steps"] == 20
    assert summary["skipped_steps"] == 0
    assert summary["metrics"]["test/count"] == 2560
    assert summary["metrics"]["test/accuracy"] > 0.4
