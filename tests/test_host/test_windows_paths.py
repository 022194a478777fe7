"""Drives, shares, odd names and long paths, wherever a path can be given."""

import ntpath
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from data_support import fetch, server  # noqa: F401
from file_rules import ON_WINDOWS, ruled_by
from framework import load_config, train
from framework.cli.train import train as train_command
from framework.host.errors import InputError
from framework.host.files import (
    MAX_PATH,
    host_path,
    long_path,
    why_name_refused,
    why_windows_refuses,
    without_long_prefix,
)
from framework.loader.datasets import MappedDataset
from support import HALT, QUICK, config_of, fake_archive, halt, read_json, run, write

pytestmark = pytest.mark.windows
on_windows = pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has drives, shares and these limits")
ODD = "实验 [a-z] (1) #2 & é"
REFUSED = ["a:b", "CON", "out/nul.txt", "Com1 .log/x", "lpt²", "out.", "out /x", "what?", "a*", "a|b", "<a>"]
ALLOWED = [
    r"C:\a b\实验",
    "c:/",
    r"\\nas\C$\a",
    r"\\?\C:\a",
    r"\\?\UNC\nas\a",
    "../a/./b",
    "console",
    "com10",
]


def wines_devices():
    """Under Wine, the folder whose entries are the drives and shares."""
    prefix = os.environ.get("WINECONFIGDIR", "").removeprefix("\\??\\")
    return Path(prefix, "dosdevices") if prefix else None


@contextmanager
def drive(tmp_path):
    for letter in "QRSTUVWXY":
        if Path(f"{letter}:/").exists():
            continue
        if devices := wines_devices():
            try:
                (folder := devices / f"./{letter.lower()}:").mkdir()
            except FileExistsError:
                continue
            # Wine reads its list of drives once a second, and until then resolves this one to a path on Z:.
            time.sleep(1.1)
        elif subprocess.run(["subst", f"{letter}:", tmp_path], check=False).returncode:
            continue
        try:
            yield f"{letter}:\\"
        finally:
            if devices:
                # Wine moves a folder whose files are still mapped, but won't remove it.
                folder.rename(tmp_path / "drive")
            else:
                subprocess.run(["subst", f"{letter}:", "/d"], check=False)
        return
    pytest.skip("Windows has no free drive letter")


@contextmanager
def share(tmp_path):
    if devices := wines_devices():
        (folder := devices / "unc" / f"nas-{uuid.uuid4().hex[:8]}" / "share").mkdir(parents=True)
        try:
            yield rf"\\{folder.parent.name}\share"
        finally:
            folder.parent.rename(tmp_path / "server")
        return
    own = rf"\\localhost\{str(tmp_path).replace(':', '$')}"
    if not os.path.isdir(own):  # noqa: PTH112 - never raises
        pytest.skip("this Windows does not share its drives with this user")
    yield own


@pytest.fixture(params=["here", pytest.param(drive, marks=on_windows), pytest.param(share, marks=on_windows)])
def place(request, tmp_path):
    if request.param == "here":
        yield tmp_path
        return
    with request.param(tmp_path) as root:
        yield Path(root)
    for name in "my_net", "layers_beside":
        sys.modules.pop(name, None)


def padded(folder, size):
    """A folder inside it, whose path has this many characters."""
    text = str(folder)
    while size - len(text) > 100:
        text += os.sep + "d" * 60
    return host_path(text + os.sep + "e" * (size - len(text) - 1))


@contextmanager
def path_limit(monkeypatch):
    """Windows' limit without the LongPathsEnabled key. Gives the paths that break it."""
    too_long, stat = [], os.stat

    def rule(action, path):
        limit = {"os.mkdir": MAX_PATH - 12, "os.scandir": MAX_PATH - 2, "os.listdir": MAX_PATH - 4}
        if path.startswith("\\\\?\\"):
            is_wrong = "/" in path or ".." in path.split("\\")
        else:
            # The command asks whether each argument is a file.
            is_wrong = len(ntpath.abspath(path)) >= limit.get(action, MAX_PATH) and "=" not in path
        if ON_WINDOWS and is_wrong:
            too_long.append((action, path))

    # It raises no audit event.
    def checked_stat(path, **options):
        if not isinstance(path, int):
            rule("stat", os.fsdecode(path))
        return stat(path, **options)

    with monkeypatch.context() as patch, ruled_by(rule):
        patch.setattr(os, "stat", checked_stat)
        yield too_long


def make_project(folder):
    """Every kind of path that a config can hold, as Windows writes them. Returns the config's."""
    fake_archive("made")
    torch.save({"1.weight": torch.zeros(10, 3072)}, "made/start.pt")
    write("made/layers_beside.py", "from torch.nn import Flatten, Linear, Sequential")
    net = "from layers_beside import *\ndef net(): return Sequential(Flatten(), Linear(3072, 10))"
    write("made/my_net.py", net)
    write("made/base.yaml", QUICK)
    typed = str(folder).replace("/", "\\")
    settings = rf"""
        extends: '{typed}\base.yaml'
        data: {{source: cifar10, root: '{typed}', cache_dir: '{typed}\cache'}}
        model: {{name: '{typed}\my_net.py:net', weights: '{typed}\start.pt'}}
        training: {{batch_size: 30}}
        run: {{dir: '{typed}\out'}}
    """
    write("made/mine.yaml", settings)
    folder.mkdir(parents=True, exist_ok=True)
    for file in Path("made").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    return folder / "mine.yaml"


def stop_and_resume(config, *overrides, resumed_as=None):
    halt("step 4 SIGTERM")
    with pytest.raises(KeyboardInterrupt):
        train(load_config(str(config), HALT, *overrides))
    train_command(resumed_as and [f"run.dir={resumed_as}"], resume=True)


def assert_resumed(out):
    summary, record = (host_path(out / name).read_text() for name in ("summary.json", "run.json"))
    assert '"status": "finished"' in summary
    assert '"step": 4' in record
    kept = {path.name for path in host_path(out).glob("source/**/*.py")}
    assert {"my_net.py", "layers_beside.py"} <= kept
    for path in host_path(out).glob("**/*"):
        assert why_name_refused(path.name) is None
    for name in "config.yaml", "run.json", "summary.json", "metrics.jsonl":
        assert b"\r" not in host_path(out / name).read_bytes()


@pytest.mark.parametrize(
    "path", [*REFUSED, "C:", r"C:\a\b:c", "a\tb", "x" * 256, "😀" * 128], ids=lambda p: p[:9]
)
def test_names_that_windows_refuses(path):
    assert any(
        repr(name[:20])[:-1] in why_windows_refuses(path) for name in path.replace("\\", "/").split("/")
    )


@pytest.mark.parametrize("path", [*ALLOWED, ".hidden", "~/a.b", "x" * 255], ids=lambda path: path[:9])
def test_names_that_windows_allows(path):
    assert why_windows_refuses(path) is None


def test_every_path_of_a_config_may_be_anywhere(place):
    folder = place / ODD
    # Windows takes any letter case.
    out = str(folder / "out").swapcase() if ON_WINDOWS else folder / "out"
    stop_and_resume(make_project(folder), resumed_as=out)
    assert_resumed(folder / "out")


def test_the_working_folder_may_be_anywhere(place, tmp_path):
    config = make_project(tmp_path / "project")
    (place / ODD).mkdir()
    with chdir(place / ODD):
        stop_and_resume(config, "run.dir=null")
        (out,) = Path("runs").iterdir()
        assert_resumed(out)


@on_windows
def test_letter_case_does_not_matter(tmp_path):
    config = make_project(tmp_path / "project")
    files = "model.name=PROJECT\\MY_NET.PY:net", "model.weights=Project\\START.PT", "run.dir=OUT"
    archive = "data.root=PROJECT\\CIFAR-10-PYTHON.TAR.GZ"
    assert train(load_config(str(config).upper(), *files, archive))["status"] == "finished"


# In the first, only the files inside are over the limit.
@pytest.mark.parametrize("size", [240, 400])
def test_long_paths_work_and_are_shown_plain(size, tmp_path, monkeypatch, capsys, caplog):
    # torch's lazy imports resolve the file of every module, which Wine can't do for a long path.
    run("training.max_steps=1")
    folder = padded(tmp_path, size)
    config = make_project(folder)
    with path_limit(monkeypatch) as too_long:
        stop_and_resume(config, resumed_as=folder / "out")
        with pytest.raises(InputError) as refusal:
            train(load_config(config, "run.dir=null", f"model.weights={folder / 'lost.pt'}"))
    assert too_long == []
    assert_resumed(folder / "out")
    assert read_json(shutil.copy(folder / "out/summary.json", "."))["run_dir"] == (folder / "out").as_posix()
    stored = [(folder / "out" / name).read_text() for name in ("config.yaml", "run.json")]
    for text in *stored, capsys.readouterr().out, caplog.text, str(refusal.value):
        assert folder.name in text
        assert "?" not in text


@on_windows
def test_a_long_path_may_be_relative_on_a_share_or_typed_with_the_prefix(tmp_path, monkeypatch):
    with share(tmp_path) as root, path_limit(monkeypatch) as too_long:
        far, near = padded(root.rstrip("\\"), 300), padded("out", 230)
        for typed, meant in (long_path(far), far), (f"{near}/x/..", near / "x/.."):
            assert run(f"run.dir={typed}", "training.max_steps=1")["run_dir"] == meant.as_posix()
    assert too_long == []
    assert without_long_prefix(os.fspath(far)) == str(far)
    assert os.fspath(far)[:8] == "\\\\?\\UNC\\"


def test_a_download_to_a_long_path(server, tmp_path, monkeypatch):  # noqa: F811
    root = padded(tmp_path / ODD, 230)
    with path_limit(monkeypatch) as too_long:
        assert len(fetch(server, "good", root=root).splits["train"].rows) == 100
    assert too_long == []
    assert [path.name for path in root.iterdir()] == ["cifar-10-python.tar.gz"]


@pytest.mark.parametrize("size", [150, 300])
def test_mapped_files_under_odd_and_long_names(size, tmp_path, monkeypatch):
    folder, rows = padded(tmp_path / ODD, size), np.arange(4)
    folder.mkdir(parents=True)
    np.save(folder / "a.npy", rows)
    with (folder / "b.pt").open("wb") as file:
        torch.save(torch.from_numpy(rows), file)
    (folder / "c.bin").write_bytes(rows.tobytes())
    with path_limit(monkeypatch) as too_long:
        dataset = MappedDataset(
            *(str(folder / name) for name in ("a.npy", "b.pt", "c.bin")), dtype=rows.dtype
        )
    assert dataset[3] == (3, 3, 3)
    assert too_long == []


@on_windows
@pytest.mark.parametrize("name", REFUSED)
def test_a_forbidden_folder_is_reported_with_its_line(name):
    config = write("mine.yaml", f"run: {{dir: '{name}'}}\ndata: {{cache_dir: '{name}'}}")
    with pytest.raises(InputError) as refusal:
        load_config(config)
    assert str(refusal.value).splitlines() == [
        f"mine.yaml:{place} is a path that Windows refuses: {why_windows_refuses(name)}. Choose another name."
        for place in ("1: run.dir", "2: data.cache_dir")
    ]


@on_windows
def test_a_forbidden_folder_is_refused_before_anything_is_made():
    for key in "data.root", "training.platform_settings.windows.data_root":
        with pytest.raises(InputError, match=f"argument {key}=aux: {key} is a path that Windows refuses"):
            run("data.source=cifar10", f"{key}=aux")
    config = config_of("training.platform_settings.linux.data_root=a:b")
    with pytest.raises(ValueError, match="'out.' ends with a dot"):  # noqa: PT012, RUF043
        config.run.dir = "out."
        train(config)
    assert [path.name for path in Path().iterdir()] == ["quick.yaml"]


@pytest.mark.skipif(ON_WINDOWS, reason="Windows refuses this name")
def test_other_systems_take_such_names():
    assert run("run.dir=a:b/CON/what?.", "training.max_steps=1")["run_dir"] == "a:b/CON/what?."
