"""Makes the addresses in the host's variables work in a container, whose loopback is its own."""

import ipaddress
import socket
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

HOST = "host.docker.internal"
PROXIES = "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"
SERVERS = "MLFLOW_TRACKING_URI", "MLFLOW_S3_ENDPOINT_URL", "HF_ENDPOINT"
_PORTS = {"https": 443, "postgresql": 5432, "mysql": 3306}
_CURE = "Have it listen on Docker's bridge too, or set `network_mode: host` in docker-compose.override.yml."


def adapt_addresses(variables: MutableMapping[str, str]) -> Iterator[str]:
    """Gives what to tell the user. No message holds an address, which may hold a password."""
    if exempt := variables.pop("HOST_NO_PROXY", ""):
        variables["NO_PROXY"] = variables["no_proxy"] = exempt
    for name in *PROXIES, *SERVERS:
        given = variables.pop(f"HOST_{name}", "") if name in PROXIES else variables.get(name, "")
        if not given:
            continue
        address, answers = _from_here(given)
        if not answers:
            effect = ", so it is not used" * (name in PROXIES)
            yield f"{name} is on the host's loopback, where no server answers this container{effect}. {_CURE}"
        if name in SERVERS:
            variables[name] = address
            if address != given:
                direct = [variables.get("no_proxy") or variables.get("NO_PROXY"), urlsplit(address).hostname]
                variables["NO_PROXY"] = variables["no_proxy"] = ",".join(filter(None, direct))
        elif answers:
            variables[name] = variables[name.lower()] = address
    store = variables.get("MLFLOW_TRACKING_URI", "").removeprefix("sqlite:///").removeprefix("file://")
    if store.startswith("/") and not Path(store).parent.is_dir():
        yield "MLFLOW_TRACKING_URI is a path that this container lacks. Give a relative one."


def _from_here(address: str) -> tuple[str, bool]:
    """And whether it answers, if it is on the loopback."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        name, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme.partition("+")[0], 80)
        is_own = name in ("localhost", "0.0.0.0") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return address, True
    if not is_own or _answers(name, port):
        return address, True
    try:
        # As a number, since an MLflow server refuses a name that it does not know.
        host = socket.gethostbyname(HOST)
    except OSError:
        return address, False
    login, at, _ = parts.netloc.rpartition("@")
    return address.replace(parts.netloc, f"{login}{at}{host}:{port}", 1), _answers(host, port)


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False
