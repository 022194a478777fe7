"""What the command line leaves out or tunes, to get from start to exit sooner."""

import os
import platform

import pytest

from framework.engine.devices import may_need_compiler
from support import assert_same_run, config_of, own, python, quick_config, read_json, run

ROUNDS_OF_FAULTS = """
import resource
from framework.host.system import lasting_imports
with lasting_imports():
    pass
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * size for size in [1 << 20] * 64]
    del blocks
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_a_run_without_the_compiler_is_the_same_run():
    settings = "model.name=convnet", "model.args.widths=[8]", "training.optimizer={name: muon, lr: 0.02}"
    done = python("-X", "importtime", "-m", "framework", "train", quick_config(), *settings, "run.dir=out")
    assert done.returncode == 0, done.stderr[-2000:]
    assert "torch.optim.adamw" in done.stderr
    assert "torch._dynamo" not in done.stderr
    assert_same_run(read_json("out/summary.json"), run(*settings))


@pytest.mark.parametrize("override", ["run.compile=true", "model.name=resnet18", f"model.name={own('Net')}"])
def test_optimisers_stay_as_they_are_where_something_may_compile(override):
    assert may_need_compiler(config_of(override))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_used_again_unless_the_user_has_tuned_glibc():
    first, _, last = map(int, python("-c", ROUNDS_OF_FAULTS).stdout.split())
    assert last < first / 10
    theirs = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "131072"}
    first, _, last = map(int, python("-c", ROUNDS_OF_FAULTS, env=theirs).stdout.split())
    assert last > first / 2
