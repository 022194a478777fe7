"""A real S3 server on 127.0.0.1, and a proxy that makes it slow or faulty. No torch is imported here."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import wait_for

WEED = shutil.which("weed")
needs_weed = pytest.mark.skipif(not WEED, reason="SeaweedFS's `weed` is not on PATH (docs/object-storage.md)")
KEY, SECRET = "made-up-key", "made-up-secret-0123"
LOGINS = {
    "identities": [
        {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    ]
}


def variables(endpoint):
    """With these, a client asks nothing but `endpoint`."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def weed_arguments(ports, s3_host="127.0.0.1"):
    """To be run in a folder that has logins.json. The first of the eight ports is S3's."""
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *["server", "-s3", "-dir=.", "-s3.config=logins.json", "-master.telemetry=false"],
        *["-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms"],
        *["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={s3_host}"],
        *["-volume.max=100", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"],
        *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"],
        *[f"{name}={port}" for name, port in zip(names, ports, strict=True)],
    ]


class Server:
    def __init__(self, folder):
        self.folder = folder
        (folder / "logins.json").write_text(json.dumps(LOGINS))
        with ExitStack() as held:
            probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            self.ports = [probe.getsockname()[1] for probe in probes]
        self.endpoint = f"http://127.0.0.1:{self.ports[0]}"

    def start(self):
        with (self.folder / "log").open("ab") as log:
            command = [WEED, *weed_arguments(self.ports)]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()
        # No option moves these.
        for port in self.ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def client(self):
        import botocore.session
        from botocore.config import Config

        login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        return botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, **login
        )

    def wait(self):
        from botocore.exceptions import BotoCoreError, ClientError

        self.s3 = self.client()

        def is_ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with suppress(BotoCoreError, ClientError):
                if not self.s3.list_buckets()["Buckets"]:
                    self.s3.create_bucket(Bucket="bucket")
                return self.s3.put_object(Bucket="bucket", Key="ready", Body=bytes(10_000))

        wait_for(is_ready)

    def put(self, address, content):
        self.s3.put_object(Bucket="bucket", Key=address.removeprefix("s3://bucket/"), Body=content)

    def remove(self, address):
        self.s3.delete_object(Bucket="bucket", Key=address.removeprefix("s3://bucket/"))

    def upload(self, folder):
        """Copy a folder to a new address, and return that."""
        root = f"s3://bucket/{uuid.uuid4().hex}"
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{root}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return root


class Proxy(ThreadingHTTPServer):
    """`faults` are dealt to the next requests: an HTTP status, "drop", "cut" or None."""

    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.endpoint = server.ports[0], f"http://127.0.0.1:{self.server_port}"
        self.latency, self.bytes_per_second, self.faults = 0, float("inf"), iter(())
        # The size of each answer that held a part of a file.
        self.sent, self.line = [], threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client or the server has been killed, and the other sees its connection close."""

    def use(self, monkeypatch):
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        no_files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], "absent")
        for name, value in (variables(self.endpoint) | no_files).items():
            monkeypatch.setenv(name, value)


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        proxy = self.server
        fault = next(proxy.faults, None)
        time.sleep(proxy.latency)
        if isinstance(fault, int):
            self.send_error(fault)
        self.close_connection = bool(fault)
        if fault not in (None, "cut"):
            return
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            answer = connection.getresponse()
            body = answer.read()
        if answer.status == 206:
            proxy.sent.append(len(body))
        with proxy.line:
            time.sleep(len(body) / proxy.bytes_per_second)
        self.send_response_only(answer.status)
        for name, value in ({"Content-Length": len(body)} | dict(answer.getheaders())).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)

    do_GET = do_HEAD = forward  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    made = Server(tmp_path_factory.mktemp("s3"))
    made.start()
    try:
        made.wait()
        yield made
    finally:
        made.kill()


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    """Every client of the test, in any process, goes through it."""
    with Proxy(server) as made:
        made.use(monkeypatch)
        yield made
        made.shutdown()
