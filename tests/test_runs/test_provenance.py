import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from framework.config.imports import import_callable
from framework.host.errors import RunError
from framework.runs.provenance import copy_source, environment_differences, record_environment
from support import ROOT, config_of, python, quick_config, write

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="there is no git program here, as under Wine")
RECORDING = """
import json, sys
from pathlib import Path
from framework import load_config
from framework.config.imports import import_callable as resolve
from framework.runs.provenance import copy_source
from framework.runs.provenance import record_environment
config = load_config("quick.yaml", "model.name=../library/model.py:net", "data.source=sets.toy:make")
resolve("model.name", config.model.name), resolve("data.source", config.data.source)
copy_source(config, Path("runs/one/source"))
print(json.dumps(record_environment(config)))
"""


def with_model(text="def net(): pass\n"):
    write("my_model.py", text)
    config = config_of("model.name=my_model.py:net")
    import_callable("model.name", config.model.name)
    return config


def files_under(folder):
    return {file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()}


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=True).stdout.strip()


def assert_git_state(commit, uncommitted):
    found = record_environment(config_of())
    assert found["commit"] == commit
    assert found["uncommitted"] is uncommitted


def test_the_environment_holds_versions_and_the_base_image(monkeypatch):
    monkeypatch.delenv("CROSSTRAIN_BASE_IMAGE", raising=False)
    before = json.loads(json.dumps(record_environment(config_of()), allow_nan=False))
    assert all(before["packages"][name] == version(name) for name in ("torch", "pyyaml", "typing-extensions"))
    assert "pyyaml" in before["imported"]
    assert before["base_image"] is None
    assert before["source"] == {}
    monkeypatch.setenv("CROSSTRAIN_BASE_IMAGE", "pytorch/pytorch:9")
    assert environment_differences(before, record_environment(config_of())) == [
        "base image: none before, pytorch/pytorch:9 now"
    ]


def test_imported_packages_are_listed_and_the_rest_summed_up():
    def install(number):
        site = Path(f"{number}/site-packages").resolve()
        write(site / "used_here.py")
        write(site / f"Some_Kit-{number}.dist-info/RECORD", "used_here.py,,\n")
        write(site / "old.egg-info/PKG-INFO", f"Name: old\nVersion: {number}\n")
        for name in "abc":
            write(site / f"{name}-{number}.dist-info/RECORD", f"unused_{name}/__init__.py,,\n")
        sys.path.insert(0, str(site))
        __import__("used_here")
        return record_environment(config_of())

    before, now = install("1.0"), install("2.0")
    lines = ["some-kit: 1.0 before, 2.0 now", "other packages that differ: 4 (a, b, c, ...)"]
    assert environment_differences(before, now) == lines
    assert now["source"] == {}


def test_an_edit_is_a_difference_but_line_ends_and_imports_are_not():
    config = with_model()
    before = record_environment(config)
    Path("my_model.py").write_bytes(b"def net(): pass\r\n")
    write("imported_later.py")
    __import__("importlib").invalidate_caches()
    __import__("imported_later")
    now = record_environment(config)
    assert list(now["source"]) == ["imported_later.py", "my_model.py"]
    assert environment_differences(before, now) == environment_differences(now, before) == []
    write("my_model.py", "def net(): return 1\n")
    assert environment_differences(before, record_environment(config)) == ["my_model.py has changed"]


def test_only_the_users_source_is_kept():
    others = "env/src/tool.py", "runs/old/stale.py", ".cache/fetched.py", "my_secrets.py"
    for name in *others, "env/pyvenv.cfg", ".env", "data/x.csv", "unused.py", "data/reader.py":
        write(name)
    sys.path += [str(Path(name).resolve().parent) for name in (*others, "data/reader.py")]
    copy_source(
        with_model("import tool, stale, fetched, my_secrets, reader\nnet = 1 .bit_length"), Path("kept")
    )
    assert files_under("kept") == {"my_model.py", "data/reader.py"}
    assert Path("kept/my_model.py").read_bytes() == Path("my_model.py").read_bytes()


def test_keeping_skips_what_is_unreadable_and_reports_what_is_unwritable():
    config = with_model()
    with pytest.raises(RunError, match=r"my_model\.py: could not be written"):
        copy_source(config, write("a-file") / "source")
    Path("my_model.py").unlink()
    copy_source(config, Path("kept"))
    assert not Path("kept").exists()


def test_a_project_gives_the_same_names_after_a_move_with_or_without_a_script():
    write("here/library/model.py", "from blocks import layer\ndef net(): pass")
    write("here/library/blocks/layer.py")
    write("here/project/sets/toy.py", "def make(): pass")
    write("here/project/script.py", RECORDING)
    shutil.copy(quick_config(), "here/project")
    shutil.copytree(ROOT / "framework", "here/project/framework", ignore=shutil.ignore_patterns("*.pyc"))
    first = python("script.py", cwd="here/project")
    assert first.returncode == 0, first.stderr
    Path("here").rename("there")
    write("there/project/framework/models/weights.py", "# edited")
    before, now = json.loads(first.stdout), json.loads(python("-c", RECORDING, cwd="there/project").stdout)
    ours = {f"framework/{name}" for name in files_under("there/project/framework") if name.endswith(".py")}
    theirs = {"_outside/model/model.py", "_outside/model/blocks/layer.py", "sets/toy.py"}
    assert set(before["source"]) == set(now["source"]) == ours | theirs
    assert files_under("there/project/runs/one/source") == ours | theirs
    assert environment_differences(before, now) == [
        "framework files that have changed: 1 (framework/models/weights.py)"
    ]


@needs_git
def test_the_commit_and_uncommitted_changes_are_found():
    git("init")
    git("remote", "add", "origin", "https://name:token@example.com/a.git")
    assert_git_state(None, uncommitted=None)
    git("add", str(write("notes.txt", "one")))
    git("commit", "-m", "One")
    before, first = record_environment(config_of()), git("rev-parse", "HEAD")
    assert_git_state(first, uncommitted=False)
    assert "example.com" not in json.dumps(before)
    git("commit", "--allow-empty", "-m", "Two")
    write("notes.txt", "other")
    assert environment_differences(before, record_environment(config_of())) == [
        f"commit: {first[:7]} before, {git('rev-parse', 'HEAD')[:7]} now",
        "uncommitted changes: none before, some now",
    ]


@needs_git
@pytest.mark.parametrize("step", ["status", "pack-refs --all", "checkout --detach", "worktree add inner"])
def test_the_commit_is_read_without_the_git_program(step, monkeypatch):
    git("init")
    git("commit", "--allow-empty", "-m", "One")
    git(*step.split())
    Path("inner").mkdir(exist_ok=True)
    os.chdir("inner")
    if "worktree" in step:
        git("commit", "--allow-empty", "-m", "Two")
    commit = git("rev-parse", "HEAD")
    monkeypatch.setenv("PATH", "")
    assert_git_state(commit, uncommitted=None)


def test_what_only_one_side_recorded_is_no_difference():
    assert environment_differences(
        {"python": "3.11.7", "later": 1}, record_environment(config_of()) | {"python": "3.99.0"}
    ) == ["python: 3.11.7 before, 3.99.0 now"]
