"""`crosstrain doctor`: checks torch, GPUs, CPUs, memory, disks and Docker on this machine.

Whatever may hang or crash runs in a child process, a `Probe`. An `ask_` function yields facts there, and a
`judge_` function turns them into findings here.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

from framework.config.schema import Config
from framework.data.shards.cache import ChunkCache
from framework.data.shards.remote import Remote
from framework.host.container import ask_compose, ask_engine
from framework.host.errors import SettingError, StorageError, sanitize
from framework.host.files import default_cache, is_address, local_path, why_unwritable
from framework.host.gpu import (
    Driver,
    TorchBuild,
    broken_driver,
    format_version,
    gpu_diagnosis,
    hidden_cards,
    installer,
    is_hidden,
    read_driver,
    without_card,
)
from framework.host.processes import Facts, Probe, ProbeResult, default_start_method
from framework.host.resources import (
    available_memory,
    cpu_quota,
    format_bytes,
    physical_cores,
    slow_mount,
    usable_cpus,
)
from framework.host.system import in_container, os_name

_PROBE_SECONDS, _TORCH_PROBE_SECONDS = 20, 60

_MIN_DISK_BYTES = 1e9
# Enough for torch, a small model and a few workers.
_MIN_MEMORY_BYTES = 2e9
_SHARED_MEMORY, _MIN_SHARED_MEMORY_BYTES = "/dev/shm", 1e9

_OLDEST_TORCH = 2, 6
# torch 2.6 goes with torchvision 0.21.
_TORCHVISION_MINOR_OFFSET = 15

_SLOW_IMPORT_HINT = "A first import can take that long, on a slow disk or under a virus scanner: try again."
_DOCTOR_HINT = "For more, run: docker compose run --rm train-gpu doctor"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `doctor --json` prints these fields under their names."""

    name: str
    # A note matters only to those who use that part, such as Docker.
    status: Literal["ok", "note", "problem"]
    finding: str
    cure: str | None = None


def run_checks(config: Config) -> list[Finding]:
    """Run every check. The config gives the folders, the threads and the workers' start method."""
    # Before the probes take their share of the memory.
    memory = check_memory()
    chosen = config.training.platform_settings.here.start_method
    method = default_start_method() if chosen == "auto" else chosen
    # First and alone, so that a forked child inherits no other probe's pipe.
    worker = Probe(_ask_nothing, _PROBE_SECONDS, method).answer()
    torch, driver = Probe(ask_torch, _TORCH_PROBE_SECONDS), Probe(ask_driver, _PROBE_SECONDS)
    disks = Probe(partial(ask_disks, folders_of(config)), _PROBE_SECONDS)
    docker = [] if in_container() else [Probe(ask_engine, _PROBE_SECONDS), Probe(ask_compose, _PROBE_SECONDS)]

    build, cards = torch.answer(), driver.answer()
    gpus = len(found.cards) if (found := cards.facts.get("driver")) else 0
    findings = [*judge_packages(build), judge_gpus(cards, build)]
    findings += [check_cpus(config), memory, check_shared_memory(gpus)]
    findings += [*judge_disks(disks.answer(), config), _judge_start_method(method, worker)]
    if docker:
        return findings + judge_docker(docker[0].answer(), docker[1].answer(), gpus)
    return [*findings, _ok("docker", "This is the project's container. To check Docker, ask on the host.")]


def _ok(name: str, finding: str) -> Finding:
    return Finding(name, "ok", finding)


def _note(name: str, finding: str, hint: str) -> Finding:
    return Finding(name, "note", finding, hint)


def problem(name: str, finding: str, hint: str) -> Finding:
    return Finding(name, "problem", finding, hint)


# torch and torchvision


def ask_torch() -> Iterator[Facts]:
    """Yield facts step by step, so that after a crash the last one shows which step failed."""
    import torch

    yield {"version": str(torch.__version__), "cuda": torch.version.cuda, "hip": torch.version.hip}
    installed = (one.version for one in metadata.distributions(name="torchvision"))
    yield {"vision_installed": next(installed, None)}
    started, kernels = torch.cuda.is_available(), torch.cuda.get_arch_list()
    yield {"started": started, "kernels": kernels, "mps": torch.backends.mps.is_available()}
    import torchvision

    yield {"vision": str(torchvision.__version__)}
    if started:
        (torch.ones(1, device="cuda") + 1).item()


def judge_packages(answer: ProbeResult) -> list[Finding]:
    facts = answer.facts
    if "version" not in facts:
        return [problem("torch", f"torch can't be imported: {answer.failure}.", _torch_hint(answer))]
    kind = f"CUDA {facts['cuda']}" if facts["cuda"] else f"ROCm {facts['hip']}" if facts["hip"] else None
    found = f"torch {facts['version']}, built {f'for {kind}' if kind else 'without CUDA'}."
    if _major_minor(facts["version"]) < _OLDEST_TORCH:
        needs = f"Crosstrain needs {format_version(_OLDEST_TORCH)} or later."
        return [problem("torch", f"{found} {needs}", _install_hint("--upgrade torch torchvision"))]
    torch = _ok("torch", found)
    if "vision" in facts:
        return [torch, _ok("torchvision", f"torchvision {facts['vision']}.")]
    if "started" not in facts:
        # The probe failed before it reached torchvision. `judge_gpus` reports that.
        return [torch]
    name = f"torchvision {facts['vision_installed'] or ''}".strip()
    failure = f"{name} can't be imported beside torch {facts['version']}: {answer.failure}."
    hint = _torchvision_hint(facts["version"])
    return [torch, problem("torchvision", failure, f"{_SLOW_IMPORT_HINT} {hint}" if answer.hung else hint)]


def _torch_hint(answer: ProbeResult) -> str:
    failure = answer.failure or ""
    retry = f'Run `{sys.executable} -X faulthandler -c "import torch"` to see where it stops.'
    if answer.hung:
        return f"{_SLOW_IMPORT_HINT} {retry}"
    if "No module named 'torch'" in failure:
        return f"It is not installed for {sys.executable}. {_install_hint('torch torchvision')}"
    if os_name() == "windows" and re.search(r"WinError 126|DLL load failed", failure):
        url = "https://aka.ms/vs/17/release/vc_redist.x64.exe"
        return f"Install Microsoft's Visual C++ Redistributable ({url})."
    shadow = "Rename any torch.py or torch/ of your own, or else install it again."
    return f"{shadow} {_install_hint('--force-reinstall torch torchvision')}"


def _torchvision_hint(version: str) -> str:
    major, minor = _major_minor(version)
    if major != 2 or not re.fullmatch(r"[\d.]+(\+\w+)?", version):
        return "Install torch and torchvision together, from one source: https://pytorch.org/get-started"
    label = re.search(r"\+(cpu|cu\d+)$", version)
    source = f" --index-url https://download.pytorch.org/whl/{label[1]}" if label else ""
    # With torch named too, the installer picks the release that goes with it, and leaves torch alone.
    both = f'"torch=={version}" "torchvision==0.{minor + _TORCHVISION_MINOR_OFFSET}.*"{source}'
    return _install_hint(both, remove="torchvision")


def _install_hint(what: str, remove: str = "") -> str:
    if in_container():
        return "Set BASE_IMAGE in .env to a pytorch/pytorch image, and run: docker compose build --no-cache"
    install, uninstall = installer()
    return f"Run: {f'{uninstall} {remove}; ' if remove else ''}{install} {what}"


def _major_minor(version: str) -> tuple[int, int]:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


# GPUs


def ask_driver() -> Iterator[Facts]:
    yield {"driver": read_driver()}


def judge_gpus(cards: ProbeResult, build: ProbeResult) -> Finding:
    facts, driver = build.facts, cards.facts.get("driver")
    if "version" in facts and "started" not in facts:
        hint = "Restart the machine. To train on the CPU meanwhile, set CUDA_VISIBLE_DEVICES to -1."
        return problem("gpu", f"torch fails as it looks for a GPU: {build.failure}.", hint)
    if driver and driver.cards and not facts.get("hip"):
        return _judge_nvidia_gpus(driver, build)
    if facts.get("started"):
        return _failed_gpu_op(build) or _ok("gpu", "torch can use a GPU.")
    if facts.get("mps"):
        return _ok("gpu", "torch can use Apple's GPU (mps).")
    if "No module named 'pynvml'" in (cards.failure or ""):
        found = "torch finds no GPU, and without nvidia-ml-py the driver can't be asked why."
        return _note("gpu", found, f"Run: {installer()[0]} nvidia-ml-py")
    why = broken_driver(cards.failure) if cards.failure else without_card()
    return (problem if why.has_card else _note)("gpu", f"{why.cause} Runs use the CPU.", why.cure)


def _judge_nvidia_gpus(driver: Driver, build: ProbeResult) -> Finding:
    facts = build.facts
    names = [f"{card.name} (compute capability {format_version(card.capability)})" for card in driver.cards]
    counted = [f"{names.count(name)} x {name}".removeprefix("1 x ") for name in dict.fromkeys(names)]
    found = f"{', '.join(counted)}, on a driver for CUDA {format_version(driver.cuda)}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if is_hidden(driver):
        why = hidden_cards()
        return _note("gpu", f"{found} {why.cause}", why.cure)
    if "version" not in facts:
        return _note("gpu", f"{found} It can't be compared with torch.", "Fix torch, and ask again.")
    torch = TorchBuild(facts["version"], facts["vision_installed"], facts["cuda"], facts["kernels"])
    best, *others = sorted(driver.cards, reverse=True)
    if diagnosis := gpu_diagnosis(driver, torch, facts["started"], best):
        return problem("gpu", *diagnosis)
    # Not under CUDA_VISIBLE_DEVICES: CUDA and the driver number the cards differently.
    for card in others if visible is None else ():
        if diagnosis := gpu_diagnosis(driver, torch, facts["started"], card):
            hint = "A run takes every card: name the others in CUDA_VISIBLE_DEVICES (in Compose, in GPUS)."
            return problem("gpu", diagnosis[0], hint)
    return _failed_gpu_op(build) or _ok("gpu", found)


def _failed_gpu_op(build: ProbeResult) -> Finding | None:
    """A finding if `ask_torch` failed in its last step, a sum on the GPU."""
    if not (build.failure and "vision" in build.facts):
        return None
    hint = "End any program that fills or holds the card (`nvidia-smi` lists them), or restart the machine."
    return problem("gpu", f"A sum on the GPU fails: {build.failure}.", hint)


def why_gpus_unusable() -> str | None:
    """For `use-gpu`: try each GPU that a run would use. Return the cause and a hint, or None if all work."""
    import torch

    from framework.engine.devices import gpu_advice

    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        hint = f"GPUS is {chosen}: correct it in .env, or set it to all." if chosen else _DOCTOR_HINT
        return gpu_advice() or f"torch {torch.__version__} finds no GPU in the container. {hint}"
    failures = []
    for index in range(count):
        # Numbered as in the variable GPUS.
        card = f"GPU {chosen.split(',')[index].strip() if chosen else index}"
        try:
            card += f" ({torch.cuda.get_device_name(index)})"
            _run_kernels(index)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            cause = str(error).strip().partition("\n")[0]
            failures.append(f"{card} fails with torch {torch.__version__}: {cause}")
        else:
            print(f"{card} works with torch {torch.__version__}.", flush=True)
    if not failures:
        return None
    if len(failures) < count:
        hint = "A run takes every card. Name those that work in .env, such as GPUS=0,2, and run this again."
    else:
        busy = "End any program that holds the card (`nvidia-smi` lists them)."
        hint = gpu_advice() or f"{busy} {_DOCTOR_HINT}"
    return "\n".join([*failures, hint])


def _run_kernels(index: int) -> None:
    """Run a kernel each from torch, cuDNN and cuBLAS: any of the three may lack code for a GPU."""
    import torch

    ones = torch.ones(1, 1, 8, 8, device=f"cuda:{index}")
    # A kernel's error may show only once its result is read.
    (torch.conv2d(ones, ones).sum() + ones[0, 0] @ ones[0, 0]).cpu()


# CPUs, memory and worker processes


def check_cpus(config: Config) -> Finding:
    usable, cores, quota = usable_cpus(), physical_cores(), cpu_quota()
    found = f"A run uses {usable} of {cores} core(s)"
    found += f", under a quota of {quota:.3g} CPU(s)." if quota else ", with no quota."
    if (threads := config.run.threads) != "auto" and threads > usable:
        found += f" The {threads} of run.threads would wait for each other."
        return problem("cpu", found, "Set it to auto.")
    if usable > 1:
        return _ok("cpu", found)
    hint = "Give it more cores: in a batch job, ask for them; in a virtual machine, see its settings."
    if quota and quota < 2 <= cores:
        places = "`cpus` in docker-compose.override.yml, `docker run --cpus`, or the job's limit"
        hint = f"Raise the quota: {places}."
    return _note("cpu", f"{found} `num_workers: auto` starts no worker, so training waits for loading.", hint)


def check_memory() -> Finding:
    free = available_memory()
    if free >= _MIN_MEMORY_BYTES:
        return _ok("memory", f"{format_bytes(free)} is free.")
    hint = "Close other programs, or raise the limit of the container, the job or WSL 2 (.wslconfig)."
    if os_name() == "windows":
        hint = "Close other programs, or enlarge the page file."
    found = f"Only {format_bytes(free)} is free: fewer workers start, and a run may be killed."
    return problem("memory", found, hint)


def check_shared_memory(gpus: int) -> Finding:
    name = "shared_memory"
    if os_name() != "linux":
        return _ok(name, "This system has no limit of its own on it.")
    free = shutil.disk_usage(_SHARED_MEMORY).free if os.path.isdir(_SHARED_MEMORY) else 0  # noqa: PTH112
    found = f"{_SHARED_MEMORY} has {format_bytes(free)} free."
    if free >= _MIN_SHARED_MEMORY_BYTES:
        return _ok(name, found)
    found += " Crosstrain's loader does not use it, but torch's DataLoader does, and NCCL between GPUs."
    hint = "Use `docker run --shm-size 8g`, or the project's Compose services, which set shm_size."
    if not in_container():
        hint += f" Outside a container: sudo mount -o remount,size=8G {_SHARED_MEMORY}"
    return (problem if gpus > 1 else _note)(name, found, hint)


def _ask_nothing() -> Iterator[Facts]:
    """Only shows that a process can be started."""
    yield {}


def _judge_start_method(method: str, trial: ProbeResult) -> Finding:
    name, key = "start_method", f"training.platform_settings.{os_name()}"
    if trial.failure:
        other = "num_workers to 0" if method == "spawn" else "start_method to spawn"
        hint = f"Raise any limit on processes, or set {key}.{other}."
        return problem(name, f"A worker can't be started by {method}: {trial.failure}.", hint)
    if method == "fork" and os_name() == "macos":
        found = "Workers start by fork, after which macOS's own libraries may crash."
        return problem(name, found, f"Set {key}.start_method to auto.")
    return _ok(name, f"Workers start by {method}.")


# Disks


def folders_of(config: Config) -> dict[str, tuple[str | None, str]]:
    """For each folder that a run uses, its path and the setting that changes it."""
    own_root = config.training.platform_settings.here.data_root
    root_key = f"training.platform_settings.{os_name()}.data_root" if own_root else "data.root"
    mounted = in_container()
    return {
        "runs_folder": (config.run.dir or "runs", "RUNS_DIR in .env" if mounted else "run.dir"),
        "data_folder": (own_root or config.data.root, "DATA_DIR in .env" if mounted else root_key),
        "cache_folder": (config.data.cache_dir, "data.cache_dir"),
    }


def ask_disks(folders: dict[str, tuple[str | None, str]]) -> Iterator[Facts]:
    for name, (text, key) in folders.items():
        if text and is_address(text):
            yield {name: _check_address(name, text)}
            continue
        path = local_path(text) if text else default_cache()
        try:
            yield {name: _check_folder(name, path, f"set {key} to another folder.")}
        except OSError as error:
            found = f"{path} can't be read ({error.strerror or error})."
            yield {name: problem(name, found, f"Let this user read it, or set {key} to another folder.")}


def judge_disks(answer: ProbeResult, config: Config) -> list[Finding]:
    findings = list(answer.facts.values())
    # The probe takes the folders in order, so the first with no finding is the one where it hung or crashed.
    if unanswered := list(folders_of(config).items())[len(findings) :]:
        name, (path, key) = unanswered[0]
        hint = f"If it is on a share that is down, mount that again. Or set {key} to another folder."
        findings.append(problem(name, f"{path or 'The cache'} can't be checked: {answer.failure}.", hint))
    return findings


def _check_address(name: str, address: str) -> Finding:
    try:
        files = Remote(address, ChunkCache(Path(), 0)).files(waits=False)
    except (SettingError, StorageError) as error:
        found, _, hint = sanitize(str(error)).rpartition("). ")
        return problem(name, f"{found}).", hint) if found else problem(name, hint, "Check the address.")
    return _ok(name, f"{address} can be listed, and has {len(files):,} file(s).")


def _check_folder(name: str, path: Path, move_hint: str) -> Finding:
    # A folder that does not exist yet is not made here, but judged by its nearest parent.
    absolute, is_data = path.absolute(), name == "data_folder"
    nearest = next(filter(os.path.lexists, (absolute, *absolute.parents)), absolute)
    if is_data and nearest == absolute:
        # It may be a single table, and need not be writable.
        with os.scandir(path) if path.is_dir() else path.open("rb"):
            pass
    elif not is_data and (reason := why_unwritable(nearest)):
        hint = f"Let this user write there, or {move_hint}"
        return problem(name, f"{path} can't be written ({reason}).", hint)
    free = shutil.disk_usage(nearest).free
    has = "has" if nearest == absolute else "does not exist yet. Its disk has"
    found = f"{path} {has} {format_bytes(free)} free."
    if free < _MIN_DISK_BYTES and not is_data:
        return problem(name, f"{found} A run may fill that.", f"Make room, or {move_hint}")
    if slow := slow_mount(path):
        where, _, hint = slow.rpartition(". ")
        # Only a note: whether it slows a run depends on the data, and that run's advice will say so.
        return _note(name, f"{where}.", hint if is_data else f"If runs are slow to save or load, {move_hint}")
    return _ok(name, found)


# Docker


def judge_docker(engine: ProbeResult, compose: ProbeResult, gpus: int) -> list[Finding]:
    if engine.failure and compose.facts == {"command": None}:
        found = "Docker is not installed. Only `docker compose up` needs it."
        return [_note("docker", found, "Install it: https://docs.docker.com/get-docker")]
    findings = [_judge_engine(engine), _judge_compose(compose)]
    return findings if engine.failure else [*findings, _judge_nvidia_runtime(engine.facts["nvidia"], gpus)]


def _judge_engine(answer: ProbeResult) -> Finding:
    facts, failure = answer.facts, answer.failure
    if failure and "address" not in facts:
        hint = "Choose one of `docker context ls` with `docker context use`, or correct DOCKER_HOST."
        if "No module named" in failure:
            hint = f"Run: {installer()[0]} docker"
        return _note("docker", f"The engine can't be asked: {failure}.", hint)
    # Without the login, as this output gets pasted into bug reports.
    address = re.sub(r"(?<=://)[^/]*@", "", facts["address"])
    if failure:
        return _note("docker", f"No engine answers at {address}: {failure}.", _engine_hint(answer))
    found = f"Engine {facts['version']} at {address}"
    if facts["containers"] == "windows":
        hint = 'In Docker Desktop\'s menu, choose "Switch to Linux containers".'
        return _note("docker", f"{found} runs Windows containers, but the image is a Linux one.", hint)
    if facts["cpus"] and facts["memory_bytes"]:
        found += f", with {facts['cpus']} CPU(s) and {format_bytes(facts['memory_bytes'])}"
    return _ok("docker", f"{found}.")


def _engine_hint(answer: ProbeResult) -> str:
    failure, is_linux = answer.failure or "", os_name() == "linux"
    if "PermissionError" in failure and is_linux:
        return "Run `sudo usermod -aG docker $USER`, and log in again."
    if "paramiko" in failure:
        return f"To check an engine over SSH, run: {installer()[0]} paramiko"
    verb = "restart" if answer.hung or "Timeout" in failure else "start"
    action = f"Run `sudo systemctl {verb} docker`" if is_linux else f"{verb.title()} Docker Desktop"
    return f"{action}. If that is the wrong engine, change DOCKER_HOST or the `docker context`."


def _judge_compose(answer: ProbeResult) -> Finding:
    if version := answer.facts.get("version"):
        return _ok("compose", f"Compose {version}.")
    found = f"`docker compose` does not work: {answer.failure or 'it is not installed'}."
    return _note("compose", found, "Install Compose v2 or later: https://docs.docker.com/compose/install")


def _judge_nvidia_runtime(is_installed: bool, gpus: int) -> Finding:
    if is_installed:
        return _ok("nvidia_runtime", "The engine has it.")
    if not gpus:
        return _ok("nvidia_runtime", "The engine has none, and with no GPU needs none.")
    hint = "Turn on the WSL 2 backend in Docker Desktop's settings."
    if os_name() == "linux":
        hint = "Install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`,"
        hint += " and restart Docker."
    return _note("nvidia_runtime", "The engine has none, so use-gpu and train-gpu can't start.", hint)
