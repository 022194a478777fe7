"""Someone else's run is data: no command runs the code that it holds or names, without --trust."""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from support import run, write
from using import command, refusal

NET = """
    import os
    from pathlib import Path
    from os import system

    from torch import nn

    Path("ran").touch()

    def net():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


def forget():
    sys.modules.pop("net", None)
    sys.path[:] = [one for one in sys.path if "theirs" not in one]
    Path("ran").unlink(missing_ok=True)


@pytest.fixture
def received(monkeypatch):
    """In got/, as another user has trained it."""
    write("theirs/net.py", NET)
    with chdir("theirs"), monkeypatch.context() as as_them:
        for name in "XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA":
            as_them.setenv(name, str(Path("cache").absolute()))
        run("model.name=net.py:net", "run.dir=out")
    Path("theirs/out").rename("got")
    shutil.rmtree("theirs")
    forget()


COMMANDS = [
    ("evaluate", "got"),
    ("predict", "got", "a.png"),
    ("export", "got"),
    ("replay", "got", "--step", "1"),
    ("train", "--resume", "run.dir=got"),
    ("train", "got/config.yaml"),
    ("check", "--data", "got/config.yaml"),
    ("profile", "got/config.yaml"),
    ("sweep", "got/config.yaml", "seed=1,2"),
]


def test_no_command_runs_it_until_it_is_trusted_and_that_lasts_until_it_changes(received):
    shutil.copy("got/source/net.py", "got")
    for arguments in COMMANDS:
        said = refusal(*arguments)
        assert "model.name: net.py:net" in said, said
        assert "--trust" in said, said
    with chdir("got"):
        assert "--trust" in refusal("evaluate", ".")
    assert command("report", "got").status == 0
    assert list(Path().rglob("ran")) == []
    Path("got/net.py").unlink()
    assert command("evaluate", "got", "--trust").status == 0
    Path("got").rename("moved")
    assert command("evaluate", "moved").status == 0
    write("moved/source/net.py", NET + "    changed = True")
    assert "--trust" in refusal("evaluate", "moved")


def test_the_projects_own_file_needs_no_flag_and_the_runs_copy_stays_unused(received):
    write("net.py", NET.replace('"ran"', '"ran-ours"'))
    done = command("evaluate", "got")
    assert done.status == 0
    assert not Path("ran").exists()
    assert Path("ran-ours").exists()
    assert "For the run's copy, pass --trust" in done.err


@pytest.mark.parametrize("name", ["os:system", "net.py:system", "net:os.system"])
def test_a_librarys_callable_needs_it_even_through_the_projects_file(received, name):
    write("net.py", NET)
    config = Path("got/config.yaml")
    config.write_text(config.read_text().replace("net.py:net", name))
    assert f"model.name: {name}" in refusal("evaluate", "got")


def test_to_train_it_further_with_ones_own_code_does_not_vouch_for_its_copy(received):
    write("net.py", NET)
    write("got/source/net.py", NET.replace('"ran"', '"planted"'))
    run("model.name=net.py:net", "run.dir=got", "training.epochs=3")
    forget()
    assert command("evaluate", "got").status == 0
    assert not Path("planted").exists()


def test_ones_own_run_needs_no_flag_in_another_home_under_compose(monkeypatch):
    write("docker-compose.yml")
    write("net.py", NET)
    run("model.name=net.py:net", "run.dir=out")
    Path("net.py").unlink()
    forget()
    shutil.rmtree("user-cache")
    assert command("evaluate", "out").status == 0


def test_a_config_that_extends_it_and_a_sweeps_best_config_need_trust_too(received):
    settings = Path("got/config.yaml").read_text("utf-8").replace("net.py:net", "source/net.py:net")
    write("got/config.yaml", settings)
    write("sweep/best.yaml", settings.replace("source/net.py", "../got/source/net.py"))
    write("sweep/sweep.json", "{}")
    for config in write("mine.yaml", "extends: got/config.yaml"), "sweep/best.yaml":
        assert "--trust" in refusal("train", config)
    assert not Path("ran").exists()
    assert command("train", "mine.yaml", "--trust").status == 0
