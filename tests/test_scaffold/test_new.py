"""`crosstrain new`, plain Cookiecutter, and the project that they give."""

import ast
import configparser
import errno
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from framework import load_config
from framework.scaffold import create
from framework.scaffold.create import Answers, render
from scaffolding import command, edit, new, tree, with_path
from support import ROOT, copy_checkout, crosstrain, python, read_json, write

KINDS = "images", "table", "arrays", "custom"
EXAMPLES = sorted(path.parent.name for path in ROOT.glob("examples/*/config.yaml"))
AWKWARD = 'It\'s "鸟": C:\\new {{ x }} {% if %} {# """ \'\'\' $HOME \\g<1> 🐦'


def cookiecutter(*arguments, **options):
    """Where our dependencies can't be imported, as under pipx."""
    for name in "platformdirs", "pydantic", "typer", "torch", "filelock", "psutil":
        write(f"absent/{name}.py", "raise ImportError")
    settings = write("cookiecutter.yaml", "replay_dir: replay")
    words = "--config-file", settings, "-o", "out", ROOT, *arguments
    return python("-m", "cookiecutter", *words, env=with_path(Path("absent").absolute()), **options)


@pytest.mark.windows
def test_cookiecutter_gives_the_same_bytes():
    answers = f"project_name={AWKWARD}", "data=table", "base_image=host:5000/a/b:1", "license=MIT"
    done = cookiecutter("--no-input", *answers)
    assert done.returncode == 0, done.stderr
    flags = "--name", AWKWARD, "--data", "table", "--base-image", "host:5000/a/b:1", "--license", "mit"
    (made,) = Path("out").iterdir()
    assert tree(made) == tree(new("other", *flags))
    assert "\nARG BASE_IMAGE=host:5000/a/b:1\n" in "\n" + (made / "Dockerfile").read_text("utf-8")
    assert f"The authors of {AWKWARD}\n" in (made / "LICENSE").read_text("utf-8")


def test_cookiecutter_asks_has_the_same_defaults_and_never_overwrites():
    assert cookiecutter(input="\n" * 5).returncode == 0
    assert tree("out/my-project") == tree(new("my-project"))
    write("out/my-project/train.py", "mine")
    before, done = tree("out"), cookiecutter("--no-input", "--overwrite-if-exists")
    assert done.returncode == 1
    assert "is not empty" in done.stderr
    assert tree("out") == before


def test_new_asks_what_no_flag_answers_and_again_after_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n3\nNo Image\nour/image:2\n"))
    output = command("new", "birds", "--license", "Apache-2.0")
    assert "Docker takes no such name" in output
    assert "Licence" not in output
    flags = "--name", "birds", "--data", "arrays", "--base-image", "our/image:2", "--license", "Apache-2.0"
    assert tree("birds") == tree(new("other", *flags))
    assert "--no-input" in command("new", "unanswered", status=2)
    assert not Path("unanswered").exists()


@pytest.mark.parametrize(
    ("name", "package"),
    [
        (AWKWARD, "it_s_c_new_x_if_home_g_1_project"),
        ("鸟类", "my_project"),
        ("class", "class_project"),
        ("torch", "torch_project"),
        ("framework", "framework_project"),
        ("tests", "tests_project"),
        ("3D Café", "project_3d_cafe"),
        ("a\nb = 1\x7f\udcff", "a_b_1_project"),
        (" ", "my_project"),
        ("x" * 300, "x" * 30 + "_project"),
    ],
    ids=range(10),
)
def test_any_name_gives_valid_files(name, package):
    answers = Answers.checked({"project_name": name, "license": "MIT"})
    files = {name: data for name, data in render(answers).files.items() if not name.startswith("framework/")}
    for file, data in files.items():
        parse = {".py": ast.parse, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}.get(
            Path(file).suffix, str
        )
        parse(data if file.endswith(".png") else data.decode())
    configparser.ConfigParser().read_string(files["tox.ini"].decode())
    project = tomllib.loads(files["pyproject.toml"].decode())["project"]
    assert project["name"] == package.replace("_", "-")
    assert project["description"] == answers.project_name
    assert f"{package}/data.py" in files
    assert find_spec(package) is None
    for_compose = yaml.safe_load(files["docker-compose.yml"]).get("name", answers.project_name)
    assert re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", for_compose)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_valid_configs_sound_links_and_clean_code(kind, monkeypatch):
    monkeypatch.chdir(new("x" * 40, "--data", kind, "--license", "MIT"))
    sources = {path.stem: load_config(path).data.source for path in Path("configs").iterdir()}
    assert sources.get("my-data") == {"images": "folder", "custom": None}.get(kind, kind)
    assert_sound_links_and_clean_code()


def assert_sound_links_and_clean_code():
    links = re.findall(r"\]\(([^)#]+)", Path("README.md").read_text("utf-8"))
    pages = re.findall(r"docs/[\w-]+\.md", b"".join(tree("configs").values()).decode())
    assert [target for target in (*links, *pages) if not Path(target).exists()] == []
    if find_spec("ruff"):
        for check in ["check"], ["format", "--check"]:
            done = python("-m", "ruff", *check, ".")
            assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_becomes_the_projects_code_config_and_readme(example, monkeypatch):
    ours = load_config(ROOT / "examples" / example / "config.yaml")
    (code,) = (ROOT / "examples" / example).glob("*.py")
    monkeypatch.chdir(new("birds", "--example", example))
    assert set(tree("birds_project")) == {"__init__.py", code.name}
    assert Path("birds_project", code.name).read_bytes() == code.read_bytes()
    assert set(tree("configs")) == {"config.yaml", "quickstart.yaml"}
    theirs = load_config("configs/config.yaml")
    assert theirs.task.name == f"birds_project.{code.stem}:{ours.task.name.rpartition(':')[2]}"
    assert theirs.training == ours.training
    assert ".py:" not in theirs.model_dump_json()
    readme = Path("README.md").read_text("utf-8")
    assert "\npython -m framework train configs/config.yaml" in readme
    assert "examples/" not in readme
    assert "example-" not in readme
    assert_sound_links_and_clean_code()

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    needed = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert set(extras.get(f"example-{example}", ())) <= set(needed)
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", code.read_text("utf-8")))
    provided = {line.split(">")[0] for line in needed} | {"framework", "PIL", *sys.stdlib_module_names}
    assert imported <= provided


def test_cookiecutter_starts_from_an_example_too():
    done = cookiecutter("--no-input", "project_name=birds", "_example=lora")
    assert done.returncode == 0, done.stderr
    assert tree("out/birds") == tree(new("birds", "--example", "LoRA"))


def test_with_an_example_new_does_not_ask_for_the_kind_of_data(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n" * 3))
    assert "Kind of data" not in command("new", "birds", "--example", "gan")


@pytest.mark.full
def test_a_project_from_an_example_passes_its_own_tests_alone():
    done = python("-m", "pytest", "-q", cwd=new("birds", "--example", "gan"), env=with_path())
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout, done.stdout


def test_a_project_has_our_files_and_dependencies():
    files = tree(new("birds"))
    for_docker = "Dockerfile", "docker-compose.yml", "docker-compose.devices.yml"
    for name in *for_docker, "train.py", "framework/data/sources/digits.csv.gz":
        assert files[name] == (ROOT / name).read_bytes()
    assert files["framework/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert "LICENSE" not in files
    ours, theirs = (
        set(tomllib.loads(text.decode())["project"]["dependencies"])
        for text in ((ROOT / "pyproject.toml").read_bytes(), files["pyproject.toml"])
    )
    assert ours <= theirs
    assert {line.split(">")[0] for line in theirs - ours} == {"onnx", "onnxruntime", "onnxscript", "timm"}


def test_installing_a_project_installs_none_of_its_code():
    done = python("-m", "hatchling", "build", "-t", "wheel", cwd=new("birds"))
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(Path("birds/dist").iterdir())) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"birds_project-0.1.0.dist-info"}


def test_a_crlf_checkout_with_leftovers_gives_the_same_project(monkeypatch):
    expected, checkout = tree(new("a/birds")), copy_checkout(Path("checkout").absolute())
    for name, data in tree(checkout).items():
        if b"\0" not in data:
            (checkout / name).write_bytes(data.replace(b"\n", b"\r\n"))
    for name in ".DS_Store", "cli/new.py~", "__pycache__/x.pyc", ".mypy_cache/x":
        write(checkout / "framework" / name)
    monkeypatch.setattr(create, "PACKAGE", checkout / "framework")
    assert tree(new("b/birds")) == expected


@pytest.mark.full
def test_a_wheel_built_from_the_sdist_gives_the_same_project_without_git():
    def build(target, folder):
        done = python("-m", "hatchling", "build", "-t", target, cwd=folder)
        assert done.returncode == 0, done.stderr
        return next((folder / "dist").iterdir())

    with tarfile.open(build("sdist", copy_checkout(Path("checkout")))) as sdist:
        for member in sdist:
            Path("sdist", member.name).parent.mkdir(parents=True, exist_ok=True)
            Path("sdist", member.name).write_bytes(sdist.extractfile(member).read())
    with zipfile.ZipFile(build("wheel", next(Path("sdist").iterdir()))) as wheel:
        wheel.extractall("site")
    write("site/cookiecutter.py", "raise ImportError")
    environment = with_path(Path("site").absolute()) | {"PATH": ""}
    done = crosstrain("new", "a/birds", "--no-input", "--license", "Apache-2.0", env=environment)
    assert done.returncode == 0, done.stderr
    assert tree("a/birds") == tree(new("b/birds", "--license", "Apache-2.0"))
    assert Path("site/framework/shipped_files/template/moved.json").exists()
    done = crosstrain("new", "a/owls", "--no-input", "--example", "lora", env=environment)
    assert done.returncode == 0, done.stderr
    assert tree("a/owls") == tree(new("b/owls", "--example", "lora"))


@pytest.mark.windows
def test_an_empty_folder_and_the_working_folder_will_do(monkeypatch):
    expected = tree(new("deep/er/鸟"))
    for parent in "a", "b":
        Path(parent, "鸟").mkdir(parents=True)
    assert tree(new("a/鸟")) == expected
    monkeypatch.chdir("b/鸟")
    assert tree(new(".")) == expected
    assert {path.name for path in Path().iterdir()} == {name.split("/")[0] for name in expected}


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["taken"], "is not empty (it holds .notes)"),
        (["taken/.notes"], "is not a folder"),
        (["taken/.notes/below"], "is not a folder"),
        ([""], "names no folder"),
        (["free", "--data", "video"], "Choose from: images, table, arrays, custom"),
        (["free", "--example", "../docs"], f"Choose from: {', '.join(EXAMPLES)}."),
        (["free", "--example", "gan", "--data", "table"], "--data has no effect with --example"),
        (["free", "--license", "GPL"], "Choose from: none, MIT"),
        (["free", "--base-image", 'a"b\nRUN c'], "Docker takes no such name"),
        (["--force"], "No such option"),
    ],
)
def test_a_refusal_comes_before_any_question_and_changes_nothing(arguments, hint):
    write("taken/.notes", "mine")
    assert hint in command("new", *arguments, status=2)
    assert [path.as_posix() for path in Path().rglob("*")] == ["taken", "taken/.notes"]


@pytest.mark.parametrize(
    ("folder", "step", "failure"),
    [
        ("deep/birds", "write_bytes", OSError(errno.ENOSPC, "No space")),
        ("empty", "write_bytes", KeyboardInterrupt()),
        ("empty", "rename", OSError(errno.ENOSPC, "No space")),
    ],
)
def test_a_failure_leaves_nothing_half_made(monkeypatch, folder, step, failure):
    real, calls = getattr(Path, step), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == 9:
            raise failure
        return real(*arguments)

    Path("empty").mkdir()
    monkeypatch.setattr(Path, step, failing)
    command("new", folder, "--no-input", status=1 if isinstance(failure, OSError) else 130)
    assert list(Path().rglob("*")) == [Path("empty")]


@pytest.mark.full
def test_a_project_passes_its_own_tests_alone():
    project = new("birds")
    write("absent/cookiecutter.py", "raise ImportError")
    done = python("-m", "pytest", "-q", cwd=project, env=with_path(Path("absent").absolute()))
    assert done.returncode == 0, done.stdout
    assert "10 passed" in done.stdout, done.stdout


def test_inside_a_project_its_own_copy_trains_and_the_installed_one_updates():
    project = new("birds", "--data", "custom")
    edit(
        project / "framework/cli/train.py",
        "    file, overrides =",
        '    print("the own copy")\n    file, overrides =',
    )
    # In a subfolder, Python starts with this checkout's package, as the installed command would.
    done = crosstrain(
        "train", "config", "run.dir=out", "run.threads=1", "training.epochs=2", cwd=project / "tests"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("the own copy"), done.stderr
    assert read_json(project / "tests/out/summary.json")["metrics"]["test/accuracy"] > 0.8
    assert "is up to date" in crosstrain("update", cwd=project / "tests").stdout
    done = crosstrain("update", cwd=project, env=with_path())
    assert done.returncode == 2
    assert "has no template. Install Crosstrain" in done.stderr


@pytest.mark.skipif(not hasattr(os, "getuid") or os.getuid() != 0, reason="only root can give a file away")
def test_another_users_project_above_the_working_folder_is_not_run():
    project = new("shared")
    os.chown(project / "framework", 54321, 54321)
    done = crosstrain("--version", cwd=project / "tests")
    assert done.returncode == 2
    assert "another user's" in done.stderr


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_keeps_every_file_intact_under_autocrlf():
    project, ignored = new("birds"), write("ignored", "*.zip").absolute()
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    settings += ["core.autocrlf=true", f"core.excludesFile={ignored.as_posix()}"]
    expected, options = tree(project), [word for setting in settings for word in ("-c", setting)]
    for words in ["init"], ["add", "."], ["commit", "-m", "Start"], ["clone", ".", "../clone"]:
        subprocess.run(["git", *options, *words], cwd=project, check=True, capture_output=True)
    assert {name: data for name, data in tree("clone").items() if not name.startswith(".git/")} == expected


def test_a_folder_that_compose_can_make_no_name_of_gets_the_hint():
    assert "COMPOSE_PROJECT_NAME=birds-project" in command("new", "鸟", "--name", "birds", "--no-input")
    assert "COMPOSE" not in command("new", "owls", "--no-input")
