"""From the answers to every file of a project."""

import json
import re
import tomllib
from dataclasses import asdict
from typing import Any

from framework import __version__
from framework.scaffold import originals
from framework.scaffold.answers import DEFAULT_IMAGE, Answers
from framework.scaffold.pristine import PRISTINE, Pristine
from framework.scaffold.tree import Tree

_TEMPLATES = "template/project"
_AS_THEY_ARE = "train.py", ".dockerignore", "docker-compose.devices.yml", "configs/quickstart.yaml"
# Only the installed Crosstrain makes and updates projects.
_NOT_FOR_TRAINING = "cookiecutter", "merge3"
_FOR_TESTS = "pytest", "pytest-xdist"


def new_project(answers: Answers) -> Tree:
    pristine = render(answers)
    return {**pristine.files, PRISTINE: pristine.packed()}


def render(answers: Answers) -> Pristine:
    files = _from_templates(answers) | _container_files(answers) | _licences(answers)
    files |= {name: originals.read(name) for name in _AS_THEY_ARE}
    files |= originals.read_folder("framework") | originals.read_folder("docs")
    return Pristine(__version__, asdict(answers), files)


def _from_templates(answers: Answers) -> Tree:
    from cookiecutter.environment import StrictEnvironment

    jinja = StrictEnvironment(keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    jinja.filters["markdown"] = lambda text: re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", text)
    context = {**asdict(answers), "package": answers.package, "distribution": answers.distribution}
    context |= {"original": _text, **_requirements()}
    files = {}
    for path, template in originals.read_folder(_TEMPLATES).items():
        name = path.removeprefix(f"{_TEMPLATES}/").removesuffix(".jinja")
        # A file that these answers have no use for comes out empty.
        if text := jinja.from_string(template.decode()).render(context):
            files[re.sub("^package/", f"{answers.package}/", name)] = text.encode()
    return files


def _requirements() -> dict[str, Any]:
    """Ours, so that a project's follow them."""
    ours = tomllib.loads(_text("pyproject.toml"))
    project, extras = ours["project"], ours["project"]["optional-dependencies"]

    def name(requirement: str) -> str:
        return re.split(r"[^\w.-]", requirement)[0]

    return {
        "build_requirements": ours["build-system"]["requires"],
        "python": project["requires-python"],
        "requirements": [line for line in project["dependencies"] if name(line) not in _NOT_FOR_TRAINING],
        "model_requirements": [*extras["onnx"], *extras["timm"]],
        "test_requirements": [line for line in extras["test"] if name(line) in _FOR_TESTS],
    }


def _container_files(answers: Answers) -> Tree:
    texts = {name: _text(name) for name in ("Dockerfile", "docker-compose.yml", ".env.example")}
    if answers.base_image != DEFAULT_IMAGE:
        # With it goes the comment above it, which is about our image.
        for name, line in ("Dockerfile", r"^(?:#.*\n)*(ARG BASE_IMAGE=)"), (".env.example", "(BASE_IMAGE=)"):
            texts[name] = re.sub(f"(?m){line}.+", rf"\g<1>{answers.base_image}", texts[name])
    if answers.compose_name:
        texts["docker-compose.yml"] = f"name: {answers.compose_name}\n\n{texts['docker-compose.yml']}"
    return {name: text.encode() for name, text in texts.items()}


def _licences(answers: Answers) -> Tree:
    files = {"framework/LICENSE": originals.read("LICENSE")}
    if answers.license == "MIT":
        holder = f"Copyright (c) The authors of {answers.project_name}"
        files["LICENSE"] = re.sub("(?m)^Copyright .*", lambda _: holder, _text("LICENSE")).encode()
    elif answers.license != "none":
        files["LICENSE"] = originals.read(f"template/licenses/{answers.license}.txt")
    return files


def _text(name: str) -> str:
    return originals.read(name).decode()
