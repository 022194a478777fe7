"""Docker: the user and addresses inside our image, probes of the engine, and editing Compose's .env."""

import codecs
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from framework.host.errors import RunError
from framework.host.files import default_cache, why_unwritable
from framework.host.processes import Facts
from framework.host.system import ensure_user_name

_HOMES = Path("/cache")
# Where docker-compose.yml mounts the project a second time, with nothing mounted over it.
_BARE_PROJECT = Path("/project")

_DOCKER_HOST_NAME = "host.docker.internal"
# Variables whose addresses may point at the host's loopback.
_PROXIES = "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"
_SERVERS = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_S3_ENDPOINT_URL",
    "HF_ENDPOINT",
    "WANDB_BASE_URL",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
)
_DEFAULT_PORTS = {"https": 443, "postgresql": 5432, "mysql": 3306}
_HINT = "Have it listen on Docker's bridge too, or set `network_mode: host` in docker-compose.override.yml."

# The time-out of a request to the Docker engine.
SECONDS_FOR_REQUEST = 5

# An assignment in .env. All are matched, so that a line inside a quoted value is not mistaken for one.
_ASSIGNMENT = re.compile(
    rb"""
    ^(?P<start> [ \t]* (?:export[ \t]+)? (?P<name>[\w.-]+) [ \t]* [=:] [ \t]* )
    (?: "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^\r\n]*? (?=[ \t]+\#|[ \t]*\r?$) )
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)


def enter_container(project: Path) -> None:
    """Set up the user, the home folder and the visible GPUs, as the container starts."""
    if sys.platform == "linux":
        if os.getuid() == 0:
            _become_owner(project)
        # One home for each user id, since a cache that root made can't be updated by anyone else.
        home = _HOMES / str(os.getuid())
        os.environ["HOME"] = str(default_cache() if why_unwritable(home) else home)
    ensure_user_name()
    gpus = os.environ.get("GPUS", "")
    if gpus not in ("", "all"):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus


def _become_owner(project: Path) -> None:
    """Switch to the user who owns the output folder. Under Docker Desktop and rootless Docker, stay root."""
    mounts = [folder for folder in (project / "runs", project / "data") if folder.is_dir()]
    owners = [folder.stat() for folder in (project / "runs", project) if folder.is_dir()]
    owner = next((status for status in owners if status.st_uid != 0), None)
    if owner is None or sys.platform != "linux":
        return
    for folder in *mounts, _BARE_PROJECT / "runs", _BARE_PROJECT / "data":
        # Docker makes a missing host folder or mount point as root.
        with suppress(OSError):
            if folder.stat().st_uid == 0 and not any(folder.iterdir()):
                os.chown(folder, owner.st_uid, owner.st_gid)
    # Shared data is often readable through its group alone.
    os.setgroups(sorted({folder.stat().st_gid for folder in mounts} - {0}))
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def adapt_addresses(variables: MutableMapping[str, str]) -> Iterator[str]:
    """Point the variables that name the host's loopback at the host, and yield warnings for the user.

    No warning quotes an address, which may contain a password.
    """
    if exempt := variables.pop("HOST_NO_PROXY", ""):
        variables["NO_PROXY"] = variables["no_proxy"] = exempt
    for name in *_PROXIES, *_SERVERS:
        given = variables.pop(f"HOST_{name}", "") if name in _PROXIES else variables.get(name, "")
        if not given:
            continue
        address, is_reachable = _translate_loopback(given)
        if not is_reachable:
            problem = f"{name} is on the host's loopback, where no server answers this container"
            yield f"{problem}, so it is not used. {_HINT}" if name in _PROXIES else f"{problem}. {_HINT}"
        if name in _SERVERS:
            variables[name] = address
            if address != given:
                direct = [variables.get("no_proxy") or variables.get("NO_PROXY"), urlsplit(address).hostname]
                variables["NO_PROXY"] = variables["no_proxy"] = ",".join(filter(None, direct))
        elif is_reachable:
            variables[name] = variables[name.lower()] = address
    store = variables.get("MLFLOW_TRACKING_URI", "").removeprefix("sqlite:///").removeprefix("file://")
    if store.startswith("/") and not Path(store).parent.is_dir():
        yield "MLFLOW_TRACKING_URI is a path that this container lacks. Give a relative one."


def _translate_loopback(address: str) -> tuple[str, bool]:
    """The address as this container must write it, and False if it is a loopback one that is down."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        name = parts.hostname or ""
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme.partition("+")[0], 80)
        is_loopback = name in ("localhost", "0.0.0.0") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return address, True
    if not is_loopback or _is_listening(name, port):
        return address, True
    try:
        # Use the IP address, since an MLflow server refuses host names that it does not know.
        host = socket.gethostbyname(_DOCKER_HOST_NAME)
    except OSError:
        return address, False
    login, at, _ = parts.netloc.rpartition("@")
    return address.replace(parts.netloc, f"{login}{at}{host}:{port}", 1), _is_listening(host, port)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def ask_engine() -> Iterator[Facts]:
    """A `Probe` of the Docker engine: its address, then its version and resources."""
    import docker

    connection = endpoint(os.environ)
    yield {"address": connection["base_url"]}
    try:
        info = docker.APIClient(**connection, timeout=SECONDS_FOR_REQUEST, use_ssh_client=True).info()
    except Exception as error:
        # docker, requests and urllib3 each wrap the system's own, shorter error.
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and type(cause).__module__ == "builtins"):
            cause = cause.__cause__ or cause.__context__
        raise (cause or error) from None
    devices = [str(device.get("ID")) for device in info.get("DiscoveredDevices") or ()]
    # An engine also serves GPUs with no runtime of that name: through CDI, or a hook that it finds itself.
    has_hook = connection["base_url"].startswith("unix:") and shutil.which("nvidia-container-runtime-hook")
    has_devices = any(device.startswith("nvidia.com/gpu") for device in devices)
    yield {
        "version": info["ServerVersion"],
        "containers": info.get("OSType"),
        "cpus": info.get("NCPU"),
        "memory_bytes": info.get("MemTotal"),
        "nvidia": bool("nvidia" in (info.get("Runtimes") or ()) or has_devices or has_hook),
    }


def endpoint(environment: Mapping[str, str]) -> dict[str, Any]:
    """The engine that the `docker` command would use. Before 7.2, docker.from_env ignores contexts."""
    from docker import ContextAPI
    from docker.utils import kwargs_from_env

    if environment.get("DOCKER_HOST"):
        return dict(kwargs_from_env(environment))
    name = environment.get("DOCKER_CONTEXT")
    if (context := ContextAPI.get_context(name)) is None:
        raise LookupError(f"Docker has no context {name or 'of the name in its config.json'}")
    return {"base_url": context.Host, "tls": context.TLSConfig or False}


def ask_compose() -> Iterator[Facts]:
    """A `Probe` of Compose. It is a plug-in of the `docker` command, so the engine can't be asked."""
    yield {"command": (command := shutil.which("docker"))}
    if command:
        done = subprocess.run([command, "compose", "version", "--short"], capture_output=True, check=False)
        version = done.stdout.decode(errors="replace").strip().lstrip("v")
        yield {"version": None if done.returncode else version}


def set_variable(path: Path, name: str, value: str) -> bool:
    """Set a variable in a .env file, which is created if missing. Return whether the file changed."""
    hint = f"Put the line {name}={value} in it yourself."
    # In a container, the link would lead to the container's own files, which are discarded.
    if path.is_symlink() and not path.resolve().is_relative_to(path.parent.resolve()):
        raise RunError(f"{path}: is a link to a file outside the project. {hint}")
    try:
        before = path.read_bytes() if path.exists() else b""
        if b"\0" in before:
            raise RunError(f"{path}: is not UTF-8, so Compose can't read it. Save it as UTF-8.")
        after = _with_variable(before, name.encode(), value.encode())
        if after == before:
            return False
        # Write in place, to keep the owner and mode. Truncate last, so that a full disk can't empty it.
        with path.open("r+b" if before else "wb") as file:
            file.write(after)
            file.truncate()
    except OSError as error:
        raise RunError(f"{path}: can't be changed ({error.strerror or error}). {hint}") from None
    return True


def _with_variable(content: bytes, name: bytes, value: bytes) -> bytes:
    bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    text = content.removeprefix(bom)
    if any(found["name"] == name for found in _ASSIGNMENT.finditer(text)):
        return bom + _ASSIGNMENT.sub(lambda at: at["start"] + value if at["name"] == name else at[0], text)
    line_end = b"\r\n" if b"\r\n" in text else b"\n"
    if text and not text.endswith(b"\n"):
        text += line_end
    return bom + text + name + b"=" + value + line_end
