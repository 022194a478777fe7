"""Docker's engine, Compose and the NVIDIA runtime. A run needs none of them, so none is a problem."""

import re

from framework.host import nvidia
from framework.host.memory import in_units
from framework.host.probes import Answer
from framework.host.system import os_name
from framework.workflows.doctor.findings import Finding, fine, note

TOOLKIT = "Install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker."


def judge(engine: Answer, compose: Answer, gpus: int) -> list[Finding]:
    if engine.failure and compose.facts == {"command": None}:
        found = "Docker is not installed. Only `docker compose up` needs it."
        return [note("docker", found, "Install it: https://docs.docker.com/get-docker")]
    findings = [_engine(engine), _compose(compose)]
    return findings if engine.failure else [*findings, _runtime(engine.facts["nvidia"], gpus)]


def _engine(answer: Answer) -> Finding:
    facts, failure = answer.facts, answer.failure
    if failure and "address" not in facts:
        cure = "Choose one of `docker context ls` with `docker context use`, or correct DOCKER_HOST."
        if "No module named" in failure:
            cure = f"Run: {nvidia.installer()[0]} docker"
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
        found += f", with {facts['cpus']} CPU(s) and {in_units(facts['memory_bytes'])}"
    return fine("docker", f"{found}.")


def _how_to_reach(answer: Answer) -> str:
    failure, is_linux = answer.failure or "", os_name() == "linux"
    if "PermissionError" in failure and is_linux:
        return "Run `sudo usermod -aG docker $USER`, and log in again."
    if "paramiko" in failure:
        return f"To check an engine over SSH, run: {nvidia.installer()[0]} paramiko"
    verb = "restart" if answer.hung or "Timeout" in failure else "start"
    action = f"Run `sudo systemctl {verb} docker`" if is_linux else f"{verb.title()} Docker Desktop"
    return f"{action}. If that is the wrong engine, change DOCKER_HOST or the `docker context`."


def _compose(answer: Answer) -> Finding:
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
