"""The hardware and versions that the figures belong to."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from framework import __version__
from framework.host.resources import usable_cpus

PACKAGES = ["torch", "torchvision", "numpy", "pillow", "simplejpeg", "s3fs"]
PACKAGES += ["spdl", "grain", "accelerate", "lightning", "webdataset", "litdata"]


def hardware() -> str:
    import torch

    from framework.engine.precision import choose_precision

    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text("utf-8").splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    bf16 = "bf16" if choose_precision("auto", torch.device("cpu")) == "bf16" else "no bf16"
    limit = f", OMP_NUM_THREADS={threads}" if (threads := os.environ.get("OMP_NUM_THREADS")) else ""
    return (
        f"{usable_cpus()} cores of {name} ({torch.backends.cpu.get_cpu_capability()}, {bf16}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}{limit}"
    )


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "crosstrain": __version__}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
