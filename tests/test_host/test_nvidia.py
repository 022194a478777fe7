"""The line for a card that torch can't use. The real nvidia-ml-py runs, over a mock of NVIDIA's library."""

import sys
from pathlib import Path

import pynvml
import pytest
import torch

from framework.config.schema import RunConfig
from framework.engine import devices
from framework.host import gpu
from framework.host.errors import SettingError
from framework.host.gpu import Card, Driver, TorchBuild
from framework.host.processes import ProbeResult
from framework.tools import doctor
from support import quick_config, write
from using import command

KEPLER, PASCAL = Card((3, 5), "GT 710"), Card((6, 1), "GTX 1080")
ADA, BLACKWELL = Card((8, 9), "RTX 4090"), Card((12, 0), "RTX 5090")
CU126_KERNELS = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
INDEX = "--index-url https://download.pytorch.org/whl/"


class Nvml:
    """The C functions: each fills its arguments, and returns a status."""

    def __init__(self):
        self.cards, self.failing, self.open = [ADA], None, 0

    def call(self, name, *arguments):
        if name == self.failing:
            return pynvml.NVML_ERROR_GPU_IS_LOST
        out = [getattr(argument, "_obj", argument) for argument in arguments]
        match name:
            case "nvmlInitWithFlags":
                self.open += 1
            case "nvmlShutdown":
                self.open -= 1
            case "nvmlSystemGetCudaDriverVersion":
                out[0].value = 12080
            case "nvmlDeviceGetCount_v2":
                out[0].value = len(self.cards)
            case "nvmlDeviceGetHandleByIndex_v2":
                self.card = self.cards[out[0].value]
            case "nvmlDeviceGetCudaComputeCapability":
                out[1].value, out[2].value = self.card.capability
            case "nvmlDeviceGetName":
                out[1].value = self.card.name.encode()
            case _:
                return pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        return pynvml.NVML_SUCCESS


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    """A machine with one card, and a CPU-only torch."""
    library = Nvml()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: lambda *a: library.call(name, *a))
    monkeypatch.setattr(torch, "__version__", "2.14.1+cpu")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "PCI_DEVICES", Path("pci"))
    monkeypatch.setattr(gpu, "KERNEL_DRIVER", Path("gpus"))
    devices._warn_once.cache_clear()
    return library


def advice(cuda, *cards, version="2.14.1+cpu", built=None, kernels=()):
    return gpu.gpu_install_advice(
        Driver(cuda, cards), TorchBuild(version, "0.29.1+cpu", built, kernels), bool(kernels)
    )


def test_the_driver_is_read_and_closed(nvml):
    nvml.cards = [PASCAL, ADA]
    assert gpu.find_driver() == Driver((12, 8), (PASCAL, ADA))
    assert nvml.open == 0


@pytest.mark.parametrize("failing", ["nvmlInitWithFlags", "nvmlDeviceGetCount_v2", "nvmlDeviceGetName"])
def test_a_broken_driver_is_no_driver(nvml, failing):
    nvml.failing = failing
    assert gpu.find_driver() is None
    assert nvml.open == 0


def test_a_missing_library_is_no_driver(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", missing)
    assert gpu.find_driver() is None
    assert gpu.read_driver() is None


@pytest.mark.parametrize(
    ("version", "cuda", "cards", "label"),
    [
        ("2.14.1", (13, 3), [ADA], "cu132"),
        ("2.14.1", (13, 1), [BLACKWELL], "cu130"),
        ("2.14.1", (12, 9), [ADA], "cu126"),
        ("2.14.1", (12, 2), [ADA], "cu126"),
        ("2.14.1", (13, 0), [PASCAL], "cu126"),
        ("2.14.1", (13, 0), [PASCAL, ADA], "cu126"),
        ("2.9.1", (12, 8), [BLACKWELL], "cu128"),
        ("2.9.1", (12, 4), [ADA], "cu126"),
        ("2.6.0", (13, 0), [ADA], "cu126"),
    ],
)
def test_the_command_keeps_the_version_and_names_a_build_that_fits(version, cuda, cards, label):
    line = advice(cuda, *cards, version=f"{version}+cpu")
    assert line.endswith(f" torch=={version}+{label} torchvision==0.29.1+{label} {INDEX}{label}")
    assert "\n" not in line


@pytest.mark.parametrize(
    ("version", "cuda", "card", "label"),
    [
        ("2.6.0", (13, 0), BLACKWELL, "cu130"),
        ("2.14.1", (12, 8), BLACKWELL, "cu128"),
        ("2.15.0", (13, 0), PASCAL, "cu126"),
        ("9.0.0", (13, 2), ADA, "cu132"),
        ("2.14.0.dev20260701", (13, 0), ADA, "cu130"),
    ],
)
def test_a_version_that_no_fitting_index_has_is_removed_first(version, cuda, card, label):
    remove, install = advice(cuda, card, version=version).split("; ")
    assert "uninstall" in remove
    assert remove.endswith(" torch torchvision")
    assert install.endswith(f" torch torchvision {INDEX}{label}")


def test_an_old_driver_gets_its_own_cure():
    line = advice((12, 4), ADA, version="2.14.1+cu130", built="13.0")
    assert "built for CUDA 13.0, and the driver has 12.4. Update the NVIDIA driver" in line
    assert "torch==2.14.1+cu126" in line
    # No driver would make CUDA 13 run on it.
    assert "Update" not in advice((12, 4), PASCAL, version="2.14.1+cu130", built="13.0")


@pytest.mark.parametrize(
    ("cuda", "card", "built", "words"),
    [
        ((11, 4), ADA, None, "Update the NVIDIA driver"),
        ((11, 4), ADA, "12.6", "Update the NVIDIA driver"),
        ((11, 4), KEPLER, None, "pytorch.org/get-started"),
        ((12, 4), ADA, "12.6", "CUDA did not start"),
    ],
)
def test_no_command_is_given_where_none_would_help(cuda, card, built, words):
    line = advice(cuda, card, built=built)
    assert words in line
    assert INDEX not in line


def test_a_build_without_kernels_for_the_card_is_replaced():
    build = {"version": "2.14.1+cu126", "built": "12.6"}
    assert "torch==2.14.1+cu130" in advice((13, 0), BLACKWELL, kernels=CU126_KERNELS, **build)
    assert advice((13, 0), ADA, kernels=CU126_KERNELS, **build) is None
    assert advice((13, 0), BLACKWELL, kernels=[*CU126_KERNELS, "compute_90"], **build) is None


def test_in_the_image_the_hint_is_another_base(monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CONTAINER", "1")
    assert advice((13, 0), BLACKWELL).endswith("BASE_IMAGE in .env to a pytorch/pytorch image for CUDA 13.0.")


def test_the_command_reaches_this_python(monkeypatch):
    python = str(Path("it's mine", "python").absolute())
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    # PowerShell runs a quoted path only after &.
    windows = sys.platform == "win32"
    quoted = "'" + python.replace("'", "''" if windows else "'\"'\"'") + "'"
    assert f"Run: {'& ' * windows}{quoted} -m pip install torch" in advice((13, 0), ADA)
    monkeypatch.setattr(gpu.shutil, "which", lambda name: python)
    assert "Run: python -m pip install torch" in advice((13, 0), ADA)
    monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    assert f"Run: uv pip install --python {quoted} torch" in advice((13, 0), ADA)


@pytest.mark.parametrize(
    ("device", "variables", "lines"),
    [
        ("auto", {}, 1),
        ("auto", {"CUDA_VISIBLE_DEVICES": "0"}, 1),
        ("auto", {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, 1),
        ("auto", {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "0"}, 1),
        ("auto", {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "1"}, 0),
        ("auto", {"TORCHELASTIC_RUN_ID": "crosstrain", "LOCAL_RANK": "0"}, 0),
        ("auto", {"CUDA_VISIBLE_DEVICES": ""}, 0),
        ("auto", {"CUDA_VISIBLE_DEVICES": "-1"}, 0),
        ("auto", {"CUDA_VISIBLE_DEVICES": "7"}, 0),
        ("cpu", {}, 0),
    ],
)
def test_the_line_comes_once_unless_the_cpu_was_asked_for(monkeypatch, caplog, device, variables, lines):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = RunConfig(device=device)
    assert devices.choose_processes(run) == 1
    assert devices.choose_device(run) == "cpu"
    assert ["can't use the RTX 4090" in line for line in caplog.messages] == [True] * lines


def test_the_error_for_cuda_holds_the_command():
    with pytest.raises(SettingError, match=r"Set it to auto or cpu\.\n.* torch==2\.14\.1\+cu126 "):
        devices.choose_device(RunConfig(device="cuda"))


@pytest.mark.parametrize(
    ("machine", "said", "is_warning"),
    [
        ("", "No NVIDIA GPU is to be seen. If this machine has an NVIDIA card, install its driver", False),
        ("card", "This machine has an NVIDIA card, but no driver shows it. Install its driver", True),
        ("audio container", "If the host has one, run `docker compose run --rm use-gpu` once.", False),
        (
            "card container",
            "was not given. For the service train, run `docker compose run --rm use-gpu`",
            True,
        ),
        ("module container", "an NVIDIA card that this container was not given.", True),
        ("driver broken", "The NVIDIA driver does not work: GPU is lost. If it was just updated", True),
        ("driver hidden", "CUDA_VISIBLE_DEVICES=-1 hides every card. Remove that variable.", False),
        ("driver", "is built for CUDA 13.0, and the driver has 12.8. Update the NVIDIA driver", True),
    ],
)
def test_a_run_on_the_cpu_gives_the_true_cause_once(monkeypatch, nvml, machine, said, is_warning):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(gpu, "os_name", lambda: "linux")
    if "driver" not in machine:
        monkeypatch.setattr(gpu, "read_driver", lambda: None)
    if "card" in machine or "audio" in machine:
        write("pci/1/vendor", "0x10de\n")
        write("pci/1/class", "0x030200\n" if "card" in machine else "0x040300\n")
    if "module" in machine:
        write("gpus/1/information")
    if "container" in machine:
        monkeypatch.setenv("CROSSTRAIN_CONTAINER", "1")
    if "hidden" in machine:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    nvml.failing = "nvmlInitWithFlags" if "broken" in machine else None
    done = command("train", quick_config(), "run.device=auto", "training.max_steps=1")
    assert done.status == 0
    assert "Training on the CPU." in done.out
    assert "CUDA build" not in done.out
    assert done.err.count(said) == is_warning, done.err + done.out
    assert done.out.count(said) == (not is_warning), done.err + done.out


def doctors_finding(failure=None, **facts):
    build = {"version": "2.14.1+cu126", "cuda": "12.6", "hip": None, "vision_installed": "0.29.1"}
    build |= {"started": True, "kernels": CU126_KERNELS, "vision": "0.29.1", **facts}
    return doctor.judge_gpus(ProbeResult(next(doctor.ask_driver())), ProbeResult(build, failure))


@pytest.mark.parametrize(
    ("cards", "facts", "status", "finding", "hint"),
    [
        ([ADA, ADA], {}, "ok", "2 x RTX 4090 (compute capability 8.9), on a driver for CUDA 12.8", ""),
        ([ADA], {"cuda": None, "started": False}, "problem", "built without CUDA", f"{INDEX}cu126"),
        ([ADA], {"cuda": "13.0", "started": False}, "problem", "the driver has 12.8", "Update the NVIDIA"),
        ([BLACKWELL], {}, "problem", "no kernels for compute capability 12.0", f"{INDEX}cu128"),
        ([KEPLER, ADA], {}, "problem", "can't use the GT 710", "CUDA_VISIBLE_DEVICES"),
        ([ADA], {"failure": "out of memory"}, "problem", "sum on the GPU fails: out of", "nvidia-smi"),
        ([], {"started": False}, "note", "Runs use the CPU", "install its driver"),
    ],
)
def test_doctor_holds_the_build_against_each_card(nvml, cards, facts, status, finding, hint):
    nvml.cards = cards
    found = doctors_finding(**facts)
    assert found.status == status, found
    assert finding in found.finding, found
    assert hint in (found.cure or ""), found


def test_doctor_tells_hidden_cards_from_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    found = doctors_finding(started=False)
    assert found.status == "note"
    assert "CUDA_VISIBLE_DEVICES=-1 hides every card" in found.finding


def test_doctor_tells_a_broken_driver_from_none(nvml):
    nvml.failing = "nvmlInitWithFlags"
    with pytest.raises(pynvml.NVMLError) as raised:
        next(doctor.ask_driver())
    found = doctor.judge_gpus(ProbeResult({}, str(raised.value)), ProbeResult({}))
    assert found.status == "problem"
    assert "GPU is lost" in found.finding
    assert "restart" in found.cure
