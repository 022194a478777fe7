"""Downloads, from a server of our own on 127.0.0.1."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import data_support
from data_support import NAME, fetch, serving
from framework.data import download
from framework.host import terminal
from framework.host.errors import InputError
from support import (
    crosstrain,
    fake_cifar,
    write,
)

server = data_support.server


def test_it_downloads_once_with_progress(server, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    for _ in range(2):
        assert len(fetch(server, "good").splits["train"].rows) == 100
    assert server.asked == ["good"]
    assert [path.name for path in Path("data").iterdir()] == [NAME]
    assert "MB/s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ("down", "503"),
        ("wrong", "wrong checksum"),
        ("cut", "the connection broke"),
        ("silent", "did not answer in time"),
        ("slow", "too slow"),
    ],
)
def test_a_bad_mirror_gives_way_to_the_next(server, capsys, monkeypatch, behaviour, reason):
    if behaviour == "silent":
        monkeypatch.setattr(download, "SECONDS_OF_SILENCE", 2)
    if behaviour == "slow":
        monkeypatch.setattr(download, "TRIAL_SECONDS", 0.2)
        monkeypatch.setattr(download, "SLOW_BYTES_PER_SECOND", 1e6)
    fetch(server, behaviour, "good")
    assert server.asked == [behaviour, "good"]
    assert Path("data", NAME).read_bytes() == server.archive
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(("behaviour", "requests"), [("labelled", 1), ("compressed", 1), ("busy", 2)])
def test_a_lone_mirror_with_odd_habits_delivers(server, behaviour, requests):
    fetch(server, behaviour)
    assert server.asked == [behaviour] * requests
    assert Path("data", NAME).read_bytes() == server.archive


def test_a_slow_mirror_is_better_than_none(server, monkeypatch):
    monkeypatch.setattr(download, "TRIAL_SECONDS", 0.2)
    monkeypatch.setattr(download, "SLOW_BYTES_PER_SECOND", 1e6)
    fetch(server, "slow", "down")
    assert server.asked == ["slow", "down", "slow"]


def test_an_untrusted_certificate_is_refused(server, capsys):
    with serving(server.archive, tls=True) as untrusted:
        fetch(server, f"{untrusted.url}/good", "good")
    assert untrusted.asked == []
    assert server.asked == ["good"]
    assert "certificate" in capsys.readouterr().err


def test_with_no_mirror_left_the_message_says_where_to_put_the_file(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mirrors = f"data.mirrors=['http://127.0.0.1:{deaf.getsockname()[1]}', '{server.url}/good']"
        done = crosstrain("train", write("e.yaml"), mirrors, "data.cache_dir=cache")
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    for expected in "could not be reached", "wrong checksum", f"Get {NAME} (MD5 c58f3010", "put it in data":
        assert expected in done.stderr
    assert list(Path("data").iterdir()) == []
    assert list(Path("runs").iterdir()) == []


def test_half_an_archive_is_downloaded_again_and_kept(server):
    half = server.archive[: len(server.archive) // 2]
    write(f"data/{NAME}").write_bytes(half)
    with pytest.raises(InputError, match="cut short"):
        fetch(server, "down")
    assert Path("data", NAME).read_bytes() == half
    fetch(server, "good")
    assert Path("data", NAME).read_bytes() == server.archive
    assert Path("data", f"{NAME}.damaged1").read_bytes() == half


@pytest.mark.windows
def test_a_half_unpacked_folder_and_a_killed_download_are_repaired(server):
    fake_cifar("data")
    Path("data/cifar-10-batches-py/test_batch").unlink()
    litter = write(f"data/.{NAME}.partial/tmp123", "half")
    assert len(fetch(server, "good").splits["test"].rows) == 20
    assert not litter.parent.exists()


def test_a_root_that_cannot_be_written_downloads_to_the_cache(server):
    for _ in range(2):
        fetch(server, "good", root=f"{write('file')}/data")
    assert server.asked == ["good"]
    assert Path("cache", NAME).exists()


@pytest.mark.windows
def test_two_processes_at_once_make_one_download(server):
    program = f"""
        import dataclasses, pathlib, sys
        from framework.data.sources.cifar import load_cifar
        from framework.data.sources.cifar import CIFAR

        mirrors = ["{server.url}/slow"]
        cifar = dataclasses.replace(CIFAR["cifar10"], archive_md5="{server.md5}", mirrors=mirrors)
        print("ready", flush=True)
        sys.stdin.readline()
        print(load_cifar(cifar, pathlib.Path("data"), pathlib.Path("cache")).fingerprint)
    """
    command = [sys.executable, write("fetch.py", program)]
    jobs = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    assert [job.stdout.readline().strip() for job in jobs] == [b"ready"] * 2
    for job in jobs:
        job.stdin.close()
    first, second = (job.stdout.read() for job in jobs)
    assert [job.wait() for job in jobs] == [0, 0]
    assert first == second
    assert server.asked == ["slow"]
