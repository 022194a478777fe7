"""What the tests of data share: small datasets, their batches, and a download mirror on 127.0.0.1."""

import gzip
import hashlib
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import make_loader
from framework.config.schema import DataConfig
from framework.data import download
from framework.data.source import DataSplits, list_source
from framework.data.sources.cifar import CIFAR, load_cifar
from framework.engine.device_transform import DeviceTransform
from framework.engine.distributed import Ranks
from framework.engine.prefetch import BatchPrefetcher
from framework.host.files import host_path
from framework.host.system import os_name
from framework.runs.loaders import micro_batch_loaders, source_of
from support import config_of, fake_archive

HERE = f"training.platform_settings.{os_name()}"
KEPT, OFF = f"{HERE}.on_device=true", f"{HERE}.on_device=false"
ARRAYS = "data.source=arrays", "data.root=data.npz", "training.batch_size=7"
AUGMENTED = "data.augment={shift: 2, flip: alternate, erasing: 0.5, cutout: 3}"
PHOTOS = "data.source=folder", "data.root=data", "data.image_size=128", "training.batch_size=6"
CPU = torch.device("cpu")
NAME = "cifar-10-python.tar.gz"


def save_images(count=90, size=(6, 9)):
    pixels = np.random.default_rng(0).integers(1, 256, (count, *size, 3), np.uint8)
    np.savez("data.npz", x=pixels, y=np.arange(count) % 3)


def fed(loader, epoch=1, position=0, device=CPU):
    batches = BatchPrefetcher(loader, Ranks(device)).batches(epoch, position)
    return [part.batch for _, parts in batches for part in parts]


def loaders_of(*overrides, splits=None, cuda=False):
    config = config_of(*overrides)
    transform = DeviceTransform(config, torch.device("cuda", 0) if cuda else CPU)
    return micro_batch_loaders(config, DataSplits(splits) if splits else source_of(config), transform)


def assert_same(batches, expected):
    for batch, other in zip(batches, expected, strict=True):
        assert [(one.dtype, one.stride()) for one in batch] == [(one.dtype, one.stride()) for one in other]
        assert all(torch.equal(one.cpu(), two) for one, two in zip(batch, other, strict=True))


def photo(seed=0, size=(200, 150)):
    """Smooth, and like itself in no mirror."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def photos(count=8, size=(300, 220)):
    for number in range(2 * count):
        path = Path("data", "ab"[number % 2], f"{number // 2}.{'png' if number == 3 else 'jpg'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(number, size[:: -1 if number % 3 else 1]).save(path)


def epoch(*overrides, split="train"):
    return torch.cat([inputs for inputs, _ in make_loader(config_of(*PHOTOS, *overrides), split)])


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        behaviour, body = self.path.split("/")[1], self.server.archive
        self.server.asked.append(behaviour)
        if behaviour == "silent":
            time.sleep(3)
            return
        is_down = behaviour == "down" or (behaviour == "busy" and len(self.server.asked) == 1)
        self.send_response(503 if is_down else 200)
        if behaviour in ("labelled", "compressed"):
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(body) if behaviour == "compressed" else body
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        body = {"wrong": body[::-1], "cut": body[:5000]}.get(behaviour, body)
        with suppress(OSError):
            for start in range(0, len(body), 1 << 14):
                time.sleep(0.1 if behaviour == "slow" else 0)
                self.wfile.write(body[start : start + (1 << 14)])

    def log_message(self, *_):
        pass


@contextmanager
def serving(archive, tls=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        if tls:
            # The CUDA tests import this module where only the runtime packages may be installed.
            import trustme

            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.archive, server.asked = archive, []
        server.md5 = hashlib.md5(archive).hexdigest()
        server.url = f"http{'s' * tls}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "SECONDS_BEFORE_RETRY", (0, 0))
    Path("cache").mkdir()
    with serving(fake_archive("served").read_bytes()) as running:
        yield running


def fetch(server, *mirrors, root="data"):
    urls = tuple(mirror if "://" in mirror else f"{server.url}/{mirror}" for mirror in mirrors)
    return load_cifar(
        replace(CIFAR["cifar10"], archive_md5=server.md5, mirrors=urls), host_path(root), Path("cache")
    )


def listing_of(source, root, kind="classification", **settings):
    """What a built-in source finds under `root`. `settings` are those of the `data` section."""
    return list_source(DataConfig(source=source, **settings), Path(root), kind)
