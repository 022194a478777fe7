"""Chooses the device and the numbers of processes and threads, and sets torch up for a run."""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import torch

from framework.config.schema import Run
from framework.host import nvidia
from framework.host.cpus import cpus_per_rank
from framework.host.errors import RunError, SettingError
from framework.loader.keys import seeded

log = logging.getLogger("crosstrain")


def choose_device(run: Run, processes: int = 1) -> str:
    """The kind of device for this many ranks on this machine."""
    # MPS has no collectives.
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and processes == 1}
    kind = (
        next((name for name, works in usable.items() if works), "cpu") if run.device == "auto" else run.device
    )
    if not usable.get(kind, True):
        problem = f"is {kind}, which torch {torch.__version__} can't use here"
        problem += f" with {processes} process(es). Set it to auto or cpu."
        raise SettingError("run.device", f"{problem}\n{why_no_gpu()}" if kind == "cuda" else problem)
    if kind == "cuda" and processes > (gpus := torch.cuda.device_count()):
        cure = "Lower it (under torchrun, --nproc-per-node), or set run.device to cpu."
        raise SettingError("run.processes", f"is {processes}, but there are only {gpus} GPU(s). {cure}")
    if (run.device, kind) == ("auto", "cpu") and _speaks_for_machine() and (why := why_no_gpu()).has_card:
        _warn_once(str(why))
    return kind


def take_device(run: Run, local_rank: int = 0, local_ranks: int = 1, is_alone: bool = True) -> torch.device:
    """This process's device. A card must run a kernel first: CUDA starts even on one that torch can't use."""
    kind = choose_device(run, local_ranks)
    if kind != "cuda":
        return torch.device(kind)
    device = torch.device(kind, local_rank)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        gist = str(error).strip().partition("\n")[0]
        if "no kernel image" not in gist:
            hint = "End any program that fills or holds it (`nvidia-smi` lists them), or set run.device=cpu."
            raise RunError(f"GPU {local_rank} can't be used ({gist}). {hint}") from None
        card = nvidia.Card(torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device))
        why = " ".join(nvidia.lacks_kernels(nvidia.find_driver(), _torch_build(), card))
        # The other ranks may have taken their cards.
        if run.device != "auto" or not is_alone:
            hint = "Or leave that card out of CUDA_VISIBLE_DEVICES, or set run.device=cpu."
            raise SettingError("run.device", f"is {run.device}, but {why}\n{hint}") from None
        _warn_once(why)
        return torch.device("cpu")
    return device


def why_no_gpu() -> nvidia.NoGpu:
    """For a torch that finds no CUDA device: the cause, as `doctor` gives it."""
    # A ROCm build was chosen for another maker's card.
    if torch.version.hip:
        return nvidia.NoGpu("This ROCm build of torch finds no GPU.", "`rocminfo` lists the cards.", False)
    return nvidia.why_no_gpu(_torch_build())


def gpu_advice() -> str | None:
    """Where there is an NVIDIA card that this torch can't use: why, and the cure."""
    driver = nvidia.find_driver()
    # A ROCm build was chosen for another maker's card.
    if driver is None or torch.version.hip:
        return None
    return nvidia.advice(driver, _torch_build(), started=torch.cuda.is_available())


def _torch_build() -> nvidia.Torch:
    vision = next((found.version for found in metadata.distributions(name="torchvision")), None)
    return nvidia.Torch(str(torch.__version__), vision, torch.version.cuda, torch.cuda.get_arch_list())


def _speaks_for_machine() -> bool:
    """Our launcher chooses the device before its ranks do. Under torchrun, there are only ranks."""
    our_rank = os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("crosstrain")
    return not our_rank and os.environ.get("LOCAL_RANK", "0") == "0"


@functools.cache
def _warn_once(line: str) -> None:
    log.warning("%s", line)


def choose_processes(run: Run) -> int:
    if run.processes == "auto":
        return torch.cuda.device_count() if choose_device(run) == "cuda" else 1
    choose_device(run, run.processes)
    return run.processes


def choose_threads(run: Run) -> int:
    if run.threads != "auto":
        return run.threads
    limit = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 where the user has not set it. Our own launcher does not.
    under_torchrun = not os.environ.get("TORCHELASTIC_RUN_ID", "crosstrain").startswith("crosstrain")
    users_own = limit.isdecimal() and not (limit == "1" and under_torchrun)
    return max(1, min(int(limit), cpus_per_rank())) if users_own else cpus_per_rank()


@contextmanager
def torch_settings(threads: int, deterministic: bool, fixed_shapes: bool) -> Iterator[None]:
    """torch's process-wide switches, put back afterwards for the program that called us."""
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # cuDNN times its kernels for each new shape, and may pick differently in each run.
    torch.backends.cudnn.benchmark = (fixed_shapes or benchmark) and not deterministic
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = benchmark
        if deterministic:
            torch.use_deterministic_algorithms(before[1])


@contextmanager
def seeded_on(device: torch.device, bits: int) -> Iterator[None]:
    """`seeded`, with the GPU's own generator too."""
    gpus = [device] if device.type == "cuda" else []
    with seeded(bits), torch.random.fork_rng(gpus, enabled=bool(gpus)):
        if gpus:
            torch.cuda.manual_seed(bits)
        yield


def move(value: Any, device: torch.device) -> Any:
    """A batch of any shape, on `device`."""
    # A copy towards the CPU must have ended before it is read.
    if isinstance(value, torch.Tensor):
        if value.device == device:
            return value
        # MPS has no float64, which is what collation makes of Python's floats.
        if device.type == "mps" and value.dtype == torch.float64:
            value = value.float()
        return value.to(device, non_blocking=device.type == "cuda")
    # PackedSequence, tokeniser output and graph batches know best how to move.
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, dict):
        moved = copy.copy(value)
        moved.update({name: move(item, device) for name, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [move(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: move(getattr(value, name), device) for name in names})
    return value
