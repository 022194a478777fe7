"""The package, installed and used far from the checkout."""

import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

from support import copy_checkout, python, read_json

# The dependencies are borrowed from this environment, so nothing is downloaded.
OFFLINE = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"


def wheel(checkout):
    done = python("-m", "hatchling", "build", "-t", "wheel", cwd=checkout)
    assert done.returncode == 0, done.stderr
    return next((checkout / "dist").glob("*.whl"))


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "All files"]:
        subprocess.run([*git, *command], cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.full_after_first
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_quickstart_reaches_97_percent_when_installed(tmp_path, monkeypatch, package):
    monkeypatch.delenv("PYTHONPATH")
    checkout, builder = copy_checkout(tmp_path / "checkout"), venv.EnvBuilder()
    builder.create("env")
    environment = builder.ensure_directories("env")
    interpreter, programs = Path(environment.env_exe).absolute(), Path(environment.bin_path).absolute()
    library = next(Path("env").rglob("site-packages"))
    (library / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    subprocess.run(
        [interpreter, "-m", "pip", "install", "--ignore-installed", *OFFLINE, package(checkout)], check=True
    )
    checkout.rename("gone")

    Path("work").mkdir()
    subprocess.run([programs / "crosstrain", "train", "quickstart"], cwd="work", check=True)
    metrics = read_json(next(Path("work").glob("runs/*/summary.json")))["metrics"]
    assert metrics["test/count"] == 360
    assert metrics["test/accuracy"] >= 0.97
    assert (library / "framework" / "shipped_configs" / "quickstart.yaml").exists()

    subprocess.run([programs / "crosstrain", "new", "birds", "--no-input"], check=True)
    version = Path("birds/framework/__init__.py")
    version.write_bytes(version.read_bytes() + b'__version__ = "of the birds"\n')
    shown = subprocess.check_output([programs / "crosstrain", "--version"], cwd="birds", text=True)
    assert shown == "crosstrain of the birds\n"
