"""For the tests that need CUDA. Most also run on a pretend GPU, a stand-in runtime (docs/scaling.md)."""

import ctypes
import os

import pytest
import torch

from support import ON_WINDOWS, own

CUDA = "run.device=cuda", "run.processes=1"
PRETEND = not ON_WINDOWS and hasattr(ctypes.CDLL(None), "fake_count")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_real_gpu = pytest.mark.skipif(PRETEND, reason="needs a real GPU, for Triton, streams or timing")
needs_pretend_gpu = pytest.mark.skipif(not PRETEND, reason="needs the pretend GPU, to change it or ask it")
if torch.cuda.is_available():
    # A deterministic run sets it, but older releases of torch read it only at a process's first product.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def cpu_code(name):
    """A reference to user code that was written for a CPU."""
    return own(name).replace("own.py:", "for_a_cpu.py:")


def host_waits():
    """How often the host has waited for the pretend GPU: for all of its work, and for one event."""
    count = ctypes.CDLL(None).fake_count
    return torch.tensor([count(0), count(1)])
