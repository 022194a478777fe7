"""Finds NVIDIA GPUs through the driver, and explains why torch can't use them and what to install."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from framework.host.system import in_container, os_name

_Version = tuple[int, int]
_UPDATE_DRIVER = "Update the NVIDIA driver (https://www.nvidia.com/drivers)"
_ANY_BUILD = "See https://pytorch.org/get-started for a build that supports this card, if there is one."
PCI_DEVICES, KERNEL_DRIVER = Path("/sys/bus/pci/devices"), Path("/proc/driver/nvidia/gpus")


@dataclass(frozen=True, order=True)
class Card:
    """A GPU. Cards sort by compute capability."""

    capability: _Version
    name: str


@dataclass(frozen=True)
class Driver:
    """The NVIDIA driver: the newest CUDA version that it supports, and its GPUs."""

    cuda: _Version
    cards: tuple[Card, ...]


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch. `cuda` is None for a CPU build; `kernels` are architectures such as sm_86."""

    version: str
    vision: str | None
    cuda: str | None
    kernels: Sequence[str] = ()


@dataclass(frozen=True)
class NoGpu:
    """Why runs use the CPU. `has_card` is whether there is a GPU that the user may expect them to use."""

    cause: str
    cure: str
    has_card: bool

    def __str__(self) -> str:
        return f"{self.cause} {self.cure}"


@dataclass(frozen=True)
class _WheelIndex:
    """One of PyTorch's wheel indexes, with the ranges of torch releases and GPUs that it covers."""

    cuda: _Version
    releases: tuple[_Version, _Version]
    capabilities: tuple[_Version, _Version]

    def supports(self, card: Card) -> bool:
        return self.capabilities[0] <= card.capability <= self.capabilities[1]

    def has_release(self, torch: TorchBuild) -> bool:
        is_release = re.fullmatch(r"\d+\.\d+\.\d+", _without_label(torch.version))
        return bool(is_release) and self.releases[0] <= _major_minor(torch.version) <= self.releases[1]


# From PyTorch's RELEASE.md. A later torch still gets a command that works, with no version in it.
_INDEXES = (
    _WheelIndex((12, 6), releases=((2, 6), (2, 14)), capabilities=((5, 0), (9, 0))),
    _WheelIndex((12, 8), releases=((2, 7), (2, 11)), capabilities=((7, 5), (12, 9))),
    _WheelIndex((13, 0), releases=((2, 9), (2, 14)), capabilities=((7, 5), (12, 9))),
    _WheelIndex((13, 2), releases=((2, 12), (2, 15)), capabilities=((7, 5), (12, 9))),
)


def find_driver() -> Driver | None:
    """None if there is no working driver, no card, or CUDA_VISIBLE_DEVICES hides them all."""
    # A broken driver fails in many ways, and looking for advice must never end a run.
    with suppress(Exception):
        driver = read_driver()
        if driver and driver.cards and not is_hidden(driver):
            return driver
    return None


def read_driver() -> Driver | None:
    """Query the driver. Return None if none is installed, and raise if it is broken."""
    import pynvml  # type: ignore[import-untyped]

    try:
        # With no driver, this only fails to load one library.
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return None
        raise
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        cards = tuple(
            Card(pynvml.nvmlDeviceGetCudaComputeCapability(handle), pynvml.nvmlDeviceGetName(handle))
            for handle in handles
        )
    finally:
        pynvml.nvmlShutdown()
    return Driver((cuda // 1000, cuda % 1000 // 10), cards)


def is_hidden(driver: Driver) -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides every card."""
    # CUDA reads the list only up to its first invalid entry.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return not (first.startswith(("GPU-", "MIG-")) or (first.isdecimal() and int(first) < len(driver.cards)))


def _has_nvidia_card() -> bool:
    """Whether Linux lists an NVIDIA card. A container sees the host's, even one it was not given."""
    with suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            # NVIDIA's vendor number, and the class of display and 3D controllers.
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):
                return True
    return any(KERNEL_DRIVER.glob("*"))


def diagnose_no_gpu(torch: TorchBuild) -> NoGpu:
    """Explain why `torch.cuda.is_available()` is false."""
    try:
        driver = read_driver()
    # A broken driver fails in many ways.
    except Exception as error:
        return without_card() if isinstance(error, ImportError) else broken_driver(str(error))
    if not (driver and driver.cards):
        return without_card()
    if is_hidden(driver):
        return hidden_cards()
    cause, hint = gpu_diagnosis(driver, torch, False, max(driver.cards)) or ("", "")
    return NoGpu(cause, hint, has_card=True)


def broken_driver(failure: str) -> NoGpu:
    hint = "If it was just updated, restart the machine. If `nvidia-smi` still fails, install it again."
    # The driver's library is often installed on machines that have no card.
    has_card = "Driver Not Loaded" not in failure or _has_nvidia_card()
    return NoGpu(f"The NVIDIA driver does not work: {failure}.", hint, has_card)


def hidden_cards() -> NoGpu:
    cause = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')} hides every card."
    return NoGpu(cause, "Set GPUS in .env to all." if in_container() else "Remove that variable.", False)


def without_card() -> NoGpu:
    """The diagnosis where there is no driver, or the driver shows no card."""
    has_card, cause = _has_nvidia_card(), "No NVIDIA GPU is to be seen."
    if in_container():
        switch = "`docker compose run --rm use-gpu` once."
        if has_card:
            cause = "The host has an NVIDIA card that this container was not given."
            return NoGpu(cause, f"For the service train, run {switch}", True)
        return NoGpu(cause, f"If the host has one, run {switch}", False)
    if os_name() == "macos":
        hint = "For Apple's GPU, use an arm64 build of Python, on a Mac with Apple silicon."
        return NoGpu(cause, hint, False)
    install = "its driver (https://www.nvidia.com/drivers)."
    if has_card:
        return NoGpu("This machine has an NVIDIA card, but no driver shows it.", f"Install {install}", True)
    return NoGpu(cause, f"If this machine has an NVIDIA card, install {install}", False)


def gpu_install_advice(driver: Driver, torch: TorchBuild, started: bool) -> str | None:
    """`gpu_diagnosis` for the best card, as one line."""
    found = gpu_diagnosis(driver, torch, started, max(driver.cards))
    return " ".join(found) if found else None


def gpu_diagnosis(driver: Driver, torch: TorchBuild, started: bool, card: Card) -> tuple[str, str] | None:
    """Why torch can't use this card, and a hint; None if it can. `started`: whether CUDA initialized."""
    if started and (not torch.kernels or any(_runs_on(kernel, card) for kernel in torch.kernels)):
        return None
    cannot_use, hint = f"torch {torch.version} can't use the {card.name}", _install_hint(driver, torch)
    if torch.cuda is None:
        return f"{cannot_use}: it was built without CUDA.", hint
    if started:
        return lacks_kernels(driver, torch, card)
    if _major_minor(torch.cuda)[0] > driver.cuda[0]:
        available = format_version(driver.cuda)
        problem = f"{cannot_use}: it is built for CUDA {torch.cuda}, and the driver has {available}."
        # A new driver does nothing for a card that this CUDA has dropped.
        if any(index.cuda[0] == _major_minor(torch.cuda)[0] and index.supports(card) for index in _INDEXES):
            other = f" Or change torch instead. {hint}" if _best_index(driver, torch) else ""
            return problem, f"{_UPDATE_DRIVER}.{other}"
        return problem, hint
    return f"{cannot_use}: CUDA did not start.", "If the driver was just updated, restart the machine."


def lacks_kernels(driver: Driver | None, torch: TorchBuild, card: Card) -> tuple[str, str]:
    """The cause and a hint, for a card that this build of torch was not compiled for."""
    cause = f"it has no kernels for compute capability {format_version(card.capability)}"
    hint = _install_hint(driver, torch) if driver else _ANY_BUILD
    return f"torch {torch.version} can't use the {card.name}: {cause}.", hint


def _runs_on(kernel: str, card: Card) -> bool:
    # Machine code (sm_) runs only within its generation. The driver compiles PTX (compute_) for later ones.
    parts = re.match(r"(sm|compute)_(\d+)(\d)", kernel)
    if parts is None:
        return True
    built = int(parts[2]), int(parts[3])
    return built <= card.capability and (parts[1] == "compute" or built[0] == card.capability[0])


def _install_hint(driver: Driver, torch: TorchBuild) -> str:
    """How to get a build of torch that suits the driver and its cards."""
    index = _best_index(driver, torch)
    if index is None:
        if any(known.supports(max(driver.cards)) for known in _INDEXES):
            version = format_version(driver.cuda)
            return f"{_UPDATE_DRIVER}, as its CUDA {version} is too old; then this line gives a command."
        return _ANY_BUILD
    if in_container():
        return f"Set BASE_IMAGE in .env to a pytorch/pytorch image for CUDA {format_version(index.cuda)}."
    label = f"cu{index.cuda[0]}{index.cuda[1]}"
    source = f"--index-url https://download.pytorch.org/whl/{label}"
    install, uninstall = installer()
    if index.has_release(torch):
        # Without the label, pip would take the installed build of this version as good enough.
        vision = f" torchvision=={_without_label(torch.vision)}+{label}" if torch.vision else ""
        return f"Run: {install} torch=={_without_label(torch.version)}+{label}{vision} {source}"
    # Windows PowerShell has no &&.
    command = f"{uninstall} torch torchvision; {install} torch torchvision {source}"
    return f"For the newest torch that fits, run: {command}"


def _best_index(driver: Driver, torch: TorchBuild) -> _WheelIndex | None:
    # A driver runs any CUDA of its own major version, though a later minor one lacks some features.
    fitting = [i for i in _INDEXES if i.supports(max(driver.cards)) and i.cuda[0] <= driver.cuda[0]]

    def preference(index: _WheelIndex) -> tuple[bool, bool, bool, int]:
        is_covered, number = index.cuda <= driver.cuda, index.cuda[0] * 100 + index.cuda[1]
        suits_every_card = all(map(index.supports, driver.cards))
        # Last, the newest CUDA that the driver covers in full, or else the oldest.
        return suits_every_card, index.has_release(torch), is_covered, number if is_covered else -number

    return max(fitting, key=preference, default=None)


def installer() -> tuple[str, str]:
    """The install and uninstall commands for this Python, for PowerShell or a POSIX shell."""
    windows = os_name() == "windows"
    python = "'" + sys.executable.replace("'", "''") + "'" if windows else shlex.quote(sys.executable)
    # uv's environments have no pip.
    if find_spec("pip") is None:
        return f"uv pip install --python {python}", f"uv pip uninstall --python {python}"
    # Compare folders, since the python of a virtual environment is a link to the system's.
    if (found := shutil.which("python")) and Path(found).parent == Path(sys.executable).parent:
        python = "python"
    elif windows:
        python = f"& {python}"
    return f"{python} -m pip install", f"{python} -m pip uninstall -y"


def format_version(pair: _Version) -> str:
    return f"{pair[0]}.{pair[1]}"


def _major_minor(version: str) -> _Version:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _without_label(version: str) -> str:
    return version.partition("+")[0]
