"""tox.ini, the workflow and pyproject.toml name the same matrix, and a Windows checkout builds."""

import configparser
import itertools
import re
import shutil
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from support import ROOT, contents, copy_checkout, python, write

SYSTEMS = {"linux": ("linux", "ubuntu"), "windows": ("win32", "windows"), "macos": ("darwin", "macos")}


def own_file(name):
    if not (ROOT / name).exists():
        pytest.skip(f"this copy of the project has no {name}")
    return ROOT / name


@pytest.fixture
def tox():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(own_file("tox.ini"), "utf-8")
    return parser


@pytest.fixture
def jobs():
    return yaml.safe_load(own_file(".github/workflows/ci.yml").read_bytes())["jobs"]


def environments(tox):
    """Those of a bare `tox`, and of `tox -m full`."""
    for entry in f"{tox['tox']['env_list']}, {tox['tox']['labels'].partition('full = ')[2]}".split(", "):
        choices = [part.split(",") for part in re.split("[{}]", entry)]
        yield from map("".join, itertools.product(*choices))


def runs_of(job):
    """Each run of the job's matrix, as text with its values filled in."""
    matrix = job.get("strategy", {}).get("matrix", {})
    for values in itertools.product(*matrix.values()):
        text = yaml.safe_dump(job, width=1000)
        for axis, value in zip(matrix, values, strict=True):
            fields = (
                {f"{axis}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {axis: value}
            )
            for name, filling in fields.items():
                text = text.replace(f"${{{{ matrix.{name} }}}}", filling)
        yield text


def test_the_workflow_runs_every_environment_on_its_own_python_and_system(tox, jobs):
    runs = {
        name: text
        for job in jobs.values()
        for text in runs_of(job)
        for name in re.findall(r"tox run --skip-missing-interpreters false -e (\S+)", text)
    }
    assert set(runs) == {*environments(tox), "container"}
    assert f"python-version: '{tox['testenv:oldest']['base_python']}'" in runs["oldest"]
    for minor, system in re.findall(r"py3(\d+)-(\w+)", " ".join(runs)):
        (platform, runner), text = SYSTEMS[system], runs[f"py3{minor}-{system}"]
        assert f"python-version: 3.{minor}\n" in text
        assert f"runs-on: {runner}-" in text
        assert re.search(rf"^{system}(-!\w+)*: {platform}$", tox["testenv"]["platform"], re.MULTILINE)


def test_tox_covers_the_pythons_that_the_package_claims(tox):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    minors = re.findall(r"Python :: 3\.(\d+)", "\n".join(project["classifiers"]))
    matrix = {f"py3{minor}-{system}" for minor in minors for system in SYSTEMS}
    others = "lint", "types", "quick", "start-methods", "oldest", "types-everywhere"
    assert set(environments(tox)) == {*matrix, *others}
    lowest = f"3.{min(map(int, minors))}"
    assert project["requires-python"] == f">={lowest}"
    assert tox["testenv:oldest"]["base_python"] == lowest


def test_oldest_refuses_a_version_above_its_bound():
    exact = f"pytest>={version('pytest')}"
    write(
        "pyproject.toml",
        f"""
        [project]
        dependencies = ["{exact}", "absent>=1; python_version < '3'"]
        optional-dependencies.more = ["numpy>=1.0", "rich"]
        """,
    )
    assert python(own_file("tools/lowest.py")).returncode == 0
    done = python(own_file("tools/lowest.py"), "more")
    assert done.returncode == 1
    assert f"numpy>=1.0 is installed at {version('numpy')}" in done.stderr
    assert "rich has no lower bound" in done.stderr


def git(*arguments):
    settings = "user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"
    options = [word for setting in settings for word in ("-c", setting)]
    subprocess.run(["git", *options, *arguments], check=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_checkout_with_autocrlf_has_the_same_bytes_and_builds():
    attributes, origin = own_file(".gitattributes"), copy_checkout(Path("origin"))
    write(origin / "script", "#!/bin/sh\necho a carriage return would break the line above\n")
    files = {path.relative_to(origin): data for path, data in contents(origin).items()}

    def changed_in(clone):
        git("-C", origin, "-c", "core.autocrlf=false", "add", "--force", ".")
        git("-C", origin, "commit", "-m", clone)
        git("clone", "-c", "core.autocrlf=true", origin, clone)
        return {name.as_posix() for name, data in files.items() if Path(clone, name).read_bytes() != data}

    git("init", origin)
    assert {"script", "Dockerfile"} <= changed_in("without")
    shutil.copy(attributes, origin)
    assert changed_in("with") == set()
    done = python("-m", "hatchling", "build", "-t", "wheel", cwd="with")
    assert done.returncode == 0, done.stderr
