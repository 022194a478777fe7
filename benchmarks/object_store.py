"""SeaweedFS on 127.0.0.1, behind a relay that delays each request. No client is given any other address."""

import gc
import importlib
import multiprocessing
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import INSTALL, Setup, is_installed
from framework.host.system import os_name

LATENCY = 0.03
# Imported before any clock starts.
_MODULES = (
    "benchmarks.shard_peers",
    "framework.runs.loaders",
    "s3fs",
    "boto3",
    "obstore",
    "litdata",
    "webdataset",
)


class Store(NamedTuple):
    # Copies a folder to a new address, and returns that.
    upload: Callable[[Path], str]
    # A signed http:// address for an s3:// one.
    signed: Callable[[str], str]
    variables: dict[str, str]


def why_no_store() -> str:
    if os_name() != "linux":
        return "it needs Linux, for fresh processes that start at once"
    if not (is_installed("s3fs") and is_installed("pytest")):
        return INSTALL
    return "" if shutil.which("weed") else "SeaweedFS's `weed` is not on PATH (docs/object-storage.md)"


def _pass_on(source: socket.socket, target: socket.socket, delay: float) -> None:
    buffer = memoryview(bytearray(2**20))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            time.sleep(delay)
            target.sendall(buffer[:size])
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _serve(client: socket.socket, port: int) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for one in client, server:
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_pass_on, args=(client, server, LATENCY), daemon=True).start()
        _pass_on(server, client, 0)


def _relay(listener: socket.socket, port: int) -> None:
    """The tests' proxy holds back an answer until it is whole, which would slow a peer that streams."""
    with suppress(OSError):
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], port), daemon=True).start()


@contextmanager
def running_store(setup: Setup) -> Iterator[Store]:
    """The relay's threads are in this process, so time the clients with `in_fresh_process`."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    support = importlib.import_module("s3_support")
    (folder := setup.scratch / "server").mkdir()
    with ExitStack() as stack:
        (server := support.Server(folder)).start()
        stack.callback(server.kill)
        server.wait()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_relay, args=(listener, server.ports[0]), daemon=True).start()
        # From here on, `server.client` goes through the relay.
        server.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        signer = server.client()

        def signed(address: str) -> str:
            bucket, _, key = address.removeprefix("s3://").partition("/")
            return str(signer.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key}))

        variables = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], "absent")
        yield Store(server.upload, signed, variables | support.variables(server.endpoint))


def _after_imports(variables: Mapping[str, str], work: Callable[[], Any]) -> Any:
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(variables)
    # Loaders start their workers in the quickest way, not in the way that this process was started.
    multiprocessing.set_start_method("fork", force=True)
    for name in filter(is_installed, _MODULES):
        importlib.import_module(name)
    # A full collection would copy every page of this forked process, at whatever moment it came.
    gc.freeze()
    return work()


def in_fresh_process(store: Store, work: Callable[[], Any]) -> Any:
    """Call `work` with no connection open, no cache in memory, and the store's login as the only one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_MODULES])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_after_imports, store.variables, work).result()
