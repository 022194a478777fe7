"""`crosstrain doctor`: checks this machine."""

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
from framework.host.container import ask_compose, ask_engine
from framework.host.files import default_cache, local_path, why_unwritable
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
from framework.host.system import ensure_user_name, in_container, os_name

TOOLKIT = "Install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker."

LEAST_ROOM = 1e9

NAME = "gpu"

# For torch, a small model and a few workers.
LEAST_MEMORY = 2e9
LEAST_SHARED_MEMORY = 1e9
SHARED_MEMORY = "/dev/shm"

OLDEST_TORCH = 2, 6
# torch 2.6 goes with torchvision 0.21.
VISION_AHEAD = 15
SLOW_IMPORT = "A first import can take that long, on a slow disk or under a virus scanner: try again."

SECONDS_FOR_TORCH = 60
SECONDS = 20


@dataclass(frozen=True)
class Finding:
    name: str
    # A note matters only to those who use that part, such as Docker.
    status: Literal["ok", "note", "problem"]
    finding: str
    cure: str | None = None


def fine(name: str, finding: str) -> Finding:
    return Finding(name, "ok", finding)


def note(name: str, finding: str, cure: str) -> Finding:
    return Finding(name, "note", finding, cure)


def problem(name: str, finding: str, cure: str) -> Finding:
    return Finding(name, "problem", finding, cure)


def judge_docker(engine: ProbeResult, compose: ProbeResult, gpus: int) -> list[Finding]:
    if engine.failure and compose.facts == {"command": None}:
        found = "Docker is not installed. Only `docker compose up` needs it."
        return [note("docker", found, "Install it: https://docs.docker.com/get-docker")]
    findings = [_engine(engine), _compose(compose)]
    return findings if engine.failure else [*findings, _runtime(engine.facts["nvidia"], gpus)]


def _engine(answer: ProbeResult) -> Finding:
    facts, failure = answer.facts, answer.failure
    if failure and "address" not in facts:
        cure = "Choose one of `docker context ls` with `docker context use`, or correct DOCKER_HOST."
        if "No module named" in failure:
            cure = f"Run: {installer()[0]} docker"
        return note("docker", f"The engine can't be asked: {failure}.", cure)
    # Such output is pasted into bug reports.
    address = re.sub(r"(?<=://)[^/]*@", "", facts["address"])
    if failure:
        return note("docker", f"No engine answers at {address}: {failure}.", _how_to_reach(answer))
    found = f"Engine {facts['version']} at {address}"
    if facts["containers"] == "windows":
        cure = 'In Docker Desktop\'s menu, choose "Switch to Linux containers".'
        return note("docker", f"{found} runs Windows containers, but the image is a Linux one.", cure)
    if facts["cpus"] and facts["memory_bytes"]:
        found += f", with {facts['cpus']} CPU(s) and {format_bytes(facts['memory_bytes'])}"
    return fine("docker", f"{found}.")


def _how_to_reach(answer: ProbeResult) -> str:
    failure, is_linux = answer.failure or "", os_name() == "linux"
    if "PermissionError" in failure and is_linux:
        return "Run `sudo usermod -aG docker $USER`, and log in again."
    if "paramiko" in failure:
        return f"To check an engine over SSH, run: {installer()[0]} paramiko"
    verb = "restart" if answer.hung or "Timeout" in failure else "start"
    action = f"Run `sudo systemctl {verb} docker`" if is_linux else f"{verb.title()} Docker Desktop"
    return f"{action}. If that is the wrong engine, change DOCKER_HOST or the `docker context`."


def _compose(answer: ProbeResult) -> Finding:
    if version := answer.facts.get("version"):
        return fine("compose", f"Compose {version}.")
    found = f"`docker compose` does not work: {answer.failure or 'it is not installed'}."
    return note("compose", found, "Install Compose v2 or later: https://docs.docker.com/compose/install")


def _runtime(is_there: bool, gpus: int) -> Finding:
    if is_there:
        return fine("nvidia_runtime", "The engine has it.")
    if not gpus:
        return fine("nvidia_runtime", "The engine has none, and with no GPU needs none.")
    cure = TOOLKIT if os_name() == "linux" else "Turn on the WSL 2 backend in Docker Desktop's settings."
    return note("nvidia_runtime", "The engine has none, so use-gpu and train-gpu can't start.", cure)


def folders_of(config: Config) -> dict[str, tuple[str | None, str]]:
    """Each one's path, and how to name another."""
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
        path = local_path(text) if text else default_cache()
        try:
            yield {name: _check(name, path, f"set {key} to another folder.")}
        except OSError as error:
            found = f"{path} can't be read ({error.strerror or error})."
            yield {name: problem(name, found, f"Let this user read it, or set {key} to another folder.")}


def judge_disks(answer: ProbeResult, config: Config) -> list[Finding]:
    findings = list(answer.facts.values())
    for name, (text, key) in list(folders_of(config).items())[len(findings) :][:1]:
        cure = f"If it is on a share that is down, mount that again. Or set {key} to another folder."
        findings.append(problem(name, f"{text or 'The cache'} can't be checked: {answer.failure}.", cure))
    return findings


def _check(name: str, path: Path, move: str) -> Finding:
    # A folder that a run would make is judged by the one above it, and is not made here.
    whole, is_data = path.absolute(), name == "data_folder"
    nearest = next(filter(os.path.lexists, (whole, *whole.parents)), whole)
    if is_data and nearest == whole:
        # It may be a single table, and need not be writable.
        with os.scandir(path) if path.is_dir() else path.open("rb"):
            pass
    elif not is_data and (reason := why_unwritable(nearest)):
        return problem(name, f"{path} can't be written ({reason}).", f"Let this user write there, or {move}")
    free = shutil.disk_usage(nearest).free
    has = "has" if nearest == whole else "does not exist yet. Its disk has"
    found = f"{path} {has} {format_bytes(free)} free."
    if free < LEAST_ROOM and not is_data:
        return problem(name, f"{found} A run may fill that.", f"Make room, or {move}")
    if slow := slow_mount(path):
        where, _, cure = slow.rpartition(". ")
        # Whether it holds a run back depends on the data, and shows in that run's verdict.
        return note(name, f"{where}.", cure if is_data else f"If runs are slow to save or load, {move}")
    return fine(name, found)


def ask_driver() -> Iterator[Facts]:
    yield {"driver": read_driver()}


def judge_gpus(cards: ProbeResult, build: ProbeResult) -> Finding:
    facts, driver = build.facts, cards.facts.get("driver")
    if "version" in facts and "started" not in facts:
        cure = "Restart the machine. To train on the CPU meanwhile, set CUDA_VISIBLE_DEVICES to -1."
        return problem(NAME, f"torch fails as it looks for a GPU: {build.failure}.", cure)
    if driver and driver.cards and not facts.get("hip"):
        return _against_torch(driver, build)
    if facts.get("started"):
        return _first_sum(build) or fine(NAME, "torch can use a GPU.")
    if facts.get("mps"):
        return fine(NAME, "torch can use Apple's GPU (mps).")
    if "No module named 'pynvml'" in (cards.failure or ""):
        cure = f"Run: {installer()[0]} nvidia-ml-py"
        return note(NAME, "torch finds no GPU, and without nvidia-ml-py the driver can't be asked why.", cure)
    why = broken_driver(cards.failure) if cards.failure else without_card()
    return (problem if why.has_card else note)(NAME, f"{why.cause} Runs use the CPU.", why.cure)


def _against_torch(driver: Driver, build: ProbeResult) -> Finding:
    facts = build.facts
    names = [f"{card.name} (compute capability {format_version(card.capability)})" for card in driver.cards]
    counted = [f"{names.count(name)} x {name}".removeprefix("1 x ") for name in dict.fromkeys(names)]
    found = f"{', '.join(counted)}, on a driver for CUDA {format_version(driver.cuda)}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if is_hidden(driver):
        why = hidden_cards()
        return note(NAME, f"{found} {why.cause}", why.cure)
    if "version" not in facts:
        return note(NAME, f"{found} It can't be compared with torch.", "Mend torch, and ask again.")
    torch = TorchBuild(facts["version"], facts["vision_installed"], facts["cuda"], facts["kernels"])
    best, *others = sorted(driver.cards, reverse=True)
    if fault := gpu_diagnosis(driver, torch, facts["started"], best):
        return problem(NAME, *fault)
    # Which cards that variable leaves can't be told, as CUDA and the driver number them differently.
    for card in others if visible is None else ():
        if fault := gpu_diagnosis(driver, torch, facts["started"], card):
            cure = "A run takes every card: name the others in CUDA_VISIBLE_DEVICES (in Compose, in GPUS)."
            return problem(NAME, fault[0], cure)
    return _first_sum(build) or fine(NAME, found)


def _first_sum(build: ProbeResult) -> Finding | None:
    if not (build.failure and "vision" in build.facts):
        return None
    cure = "End any program that fills or holds the card (`nvidia-smi` lists them), or restart the machine."
    return problem(NAME, f"A sum on the GPU fails: {build.failure}.", cure)


def cpu(config: Config) -> Finding:
    usable, cores, quota = usable_cpus(), physical_cores(), cpu_quota()
    found = f"A run uses {usable} of {cores} core(s)"
    found += f", under a quota of {quota:.3g} CPU(s)." if quota else ", with no quota."
    if (threads := config.run.threads) != "auto" and threads > usable:
        return problem(
            "cpu", f"{found} The {threads} of run.threads would wait for each other.", "Set it to auto."
        )
    if usable > 1:
        return fine("cpu", found)
    cure = "Give it more cores: in a batch job, ask for them; in a virtual machine, see its settings."
    if quota and quota < 2 <= cores:
        cure = (
            "Raise the quota: `cpus` in docker-compose.override.yml, `docker run --cpus`, or the job's limit."
        )
    return note("cpu", f"{found} `num_workers: auto` starts no worker, so training waits for loading.", cure)


def check_memory() -> Finding:
    free = available_memory()
    if free >= LEAST_MEMORY:
        return fine("memory", f"{format_bytes(free)} is free.")
    cure = "Close other programs, or raise the limit of the container, the job or WSL 2 (.wslconfig)."
    if os_name() == "windows":
        cure = "Close other programs, or enlarge the page file."
    return problem(
        "memory", f"Only {format_bytes(free)} is free: fewer workers start, and a run may be killed.", cure
    )


def shared_memory(gpus: int) -> Finding:
    name = "shared_memory"
    if os_name() != "linux":
        return fine(name, "This system has no limit of its own on it.")
    free = shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else 0  # noqa: PTH112
    found = f"{SHARED_MEMORY} has {format_bytes(free)} free."
    if free >= LEAST_SHARED_MEMORY:
        return fine(name, found)
    found += " Crosstrain's loader does not use it, but torch's DataLoader does, and NCCL between GPUs."
    cure = "Use `docker run --shm-size 8g`, or the project's Compose services, which set shm_size."
    if not in_container():
        cure += f" Outside a container: sudo mount -o remount,size=8G {SHARED_MEMORY}"
    return (problem if gpus > 1 else note)(name, found, cure)


def ask_nothing() -> Iterator[Facts]:
    yield {}


def start_method(method: str, trial: ProbeResult) -> Finding:
    name, key = "start_method", f"training.platform_settings.{os_name()}"
    if trial.failure:
        other = "num_workers to 0" if method == "spawn" else "start_method to spawn"
        cure = f"Raise any limit on processes, or set {key}.{other}."
        return problem(name, f"A worker can't be started by {method}: {trial.failure}.", cure)
    if method == "fork" and os_name() == "macos":
        found = "Workers start by fork, after which macOS's own libraries may crash."
        return problem(name, found, f"Set {key}.start_method to auto.")
    return fine(name, f"Workers start by {method}.")


def ask_torch() -> Iterator[Facts]:
    """In steps, so that a crash is put down to the right one."""
    import torch

    yield {"version": str(torch.__version__), "cuda": torch.version.cuda, "hip": torch.version.hip}
    yield {
        "vision_installed": next((one.version for one in metadata.distributions(name="torchvision")), None)
    }
    started = torch.cuda.is_available()
    yield {
        "started": started,
        "kernels": torch.cuda.get_arch_list(),
        "mps": torch.backends.mps.is_available(),
    }
    import torchvision

    yield {"vision": str(torchvision.__version__)}
    if started:
        (torch.ones(1, device="cuda") + 1).item()


def judge_packages(answer: ProbeResult) -> list[Finding]:
    facts = answer.facts
    if "version" not in facts:
        return [problem("torch", f"torch can't be imported: {answer.failure}.", _cure_for_torch(answer))]
    kind = f"CUDA {facts['cuda']}" if facts["cuda"] else f"ROCm {facts['hip']}" if facts["hip"] else None
    found = f"torch {facts['version']}, built {f'for {kind}' if kind else 'without CUDA'}."
    torch = fine("torch", found)
    if _release(facts["version"]) < OLDEST_TORCH:
        needs = f"Crosstrain needs {format_version(OLDEST_TORCH)} or later."
        return [problem("torch", f"{found} {needs}", _install("--upgrade torch torchvision"))]
    if "vision" in facts:
        return [torch, fine("torchvision", f"torchvision {facts['vision']}.")]
    if "started" not in facts:
        # The GPU's check tells of it. torchvision was never reached.
        return [torch]
    name = f"torchvision {facts['vision_installed'] or ''}".strip()
    failure = f"{name} can't be imported beside torch {facts['version']}: {answer.failure}."
    cure = _cure_for_vision(facts["version"])
    return [torch, problem("torchvision", failure, f"{SLOW_IMPORT} {cure}" if answer.hung else cure)]


def _cure_for_torch(answer: ProbeResult) -> str:
    failure = answer.failure or ""
    retry = f'Run `{sys.executable} -X faulthandler -c "import torch"` to see where it stops.'
    if answer.hung:
        return f"{SLOW_IMPORT} {retry}"
    if "No module named 'torch'" in failure:
        return f"It is not installed for {sys.executable}. {_install('torch torchvision')}"
    if os_name() == "windows" and re.search(r"WinError 126|DLL load failed", failure):
        return (
            "Install Microsoft's Visual C++ Redistributable (https://aka.ms/vs/17/release/vc_redist.x64.exe)."
        )
    shadow = "Rename any torch.py or torch/ of your own, or else install it again."
    return f"{shadow} {_install('--force-reinstall torch torchvision')}"


def _cure_for_vision(version: str) -> str:
    major, minor = _release(version)
    if major != 2 or not re.fullmatch(r"[\d.]+(\+\w+)?", version):
        return "Install torch and torchvision together, from one source: https://pytorch.org/get-started"
    label = re.search(r"\+(cpu|cu\d+)$", version)
    source = f" --index-url https://download.pytorch.org/whl/{label[1]}" if label else ""
    # With torch named too, the installer picks the release that goes with it, and leaves torch alone.
    both = f'"torch=={version}" "torchvision==0.{minor + VISION_AHEAD}.*"{source}'
    return _install(both, remove="torchvision")


def _install(what: str, remove: str = "") -> str:
    if in_container():
        return "Set BASE_IMAGE in .env to a pytorch/pytorch image, and run: docker compose build --no-cache"
    install, uninstall = installer()
    return f"Run: {f'{uninstall} {remove}; ' if remove else ''}{install} {what}"


def _release(version: str) -> tuple[int, int]:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def examine(config: Config) -> list[Finding]:
    ensure_user_name()
    # Before the probes take their share of it.
    memory = check_memory()
    chosen = config.training.platform_settings.here.start_method
    method = default_start_method() if chosen == "auto" else chosen
    # First, so that a fork holds no other probe's pipe.
    worker = Probe(ask_nothing, SECONDS, method).answer()
    torch, driver = Probe(ask_torch, SECONDS_FOR_TORCH), Probe(ask_driver, SECONDS)
    folders = Probe(partial(ask_disks, folders_of(config)), SECONDS)
    docker = [] if in_container() else [Probe(ask_engine, SECONDS), Probe(ask_compose, SECONDS)]

    build, cards = torch.answer(), driver.answer()
    count = len(found.cards) if (found := cards.facts.get("driver")) else 0
    findings = [*judge_packages(build), judge_gpus(cards, build), cpu(config), memory]
    findings += [shared_memory(count), *judge_disks(folders.answer(), config)]
    findings.append(start_method(method, worker))
    if not docker:
        return [
            *findings,
            fine("docker", "This is the project's container. To check Docker, ask on the host."),
        ]
    return findings + judge_docker(docker[0].answer(), docker[1].answer(), count)
