"""Makes a new project from the template."""

import hashlib
import io
import json
import os
import re
import tomllib
import unicodedata
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from framework import __version__
from framework.host.errors import InputError, RunError, newer_format_message
from framework.host.files import (
    host_path,
    remove_file,
    remove_folder,
    retry_if_locked,
    why_name_refused,
    why_path_refused,
)

Tree = dict[str, bytes]

PACKAGE = host_path(__file__).resolve().parent.parent
# What pyproject.toml puts inside the wheel's package. In a checkout, these stand beside it.
_SHIPPED_FILES, _SHIPPED_CONFIGS = "shipped_files", "shipped_configs"
_LEFTOVERS = (".pyc", ".orig", ".rej", ".swp", "~")

DEFAULT_IMAGE = "default"
# Short enough that no line of the generated code has to be wrapped.
_MAX_SLUG = 30
# Docker's grammar: [HOST[:PORT]/]PATH[:TAG][@DIGEST]
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?:[A-Za-z0-9.-]+(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)

FORMAT = 1
STATE = ".crosstrain"
PRISTINE = f"{STATE}/pristine.zip"
_RECORD, _FILES = "record.json", "files/"

_TEMPLATES = "template/project"
_AS_THEY_ARE = "train.py", ".dockerignore", "docker-compose.devices.yml", "configs/quickstart.yaml"
# Only the installed Crosstrain makes and updates projects.
_NOT_FOR_TRAINING = "cookiecutter", "merge3"
_FOR_TESTS = "pytest", "pytest-xdist"


def is_binary(content: bytes) -> bool:
    return b"\0" in content


def normalized(content: bytes) -> bytes:
    """Without what a Windows checkout or editor adds to text, which is no edit."""
    return content if is_binary(content) else content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def check_empty(folder: Path) -> None:
    if names := sorted(os.listdir(folder)):  # noqa: PTH208
        held = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        raise InputError(
            f"{folder}: is not empty (it holds {held}), so it was left alone. Name a new folder."
        )


def write_tree(folder: Path, files: Tree) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def locate(name: str) -> Path:
    """The file or folder that has this name in Crosstrain's repository."""
    top, _, rest = name.partition("/")
    if top == "framework":
        return PACKAGE / rest
    if (PACKAGE / _SHIPPED_FILES).is_dir():
        return PACKAGE / _SHIPPED_CONFIGS / rest if top == "configs" else PACKAGE / _SHIPPED_FILES / name
    if not (PACKAGE.parent / "template" / "project").is_dir():
        cure = "Install Crosstrain, and use its `crosstrain` command for new and update."
        raise InputError(f"{PACKAGE}: this is a project's own copy, which has no template. {cure}")
    return PACKAGE.parent / name


def read(name: str) -> bytes:
    return normalized(locate(name).read_bytes())


def read_folder(name: str) -> Tree:
    """By their names in the repository, without what Python, an editor or a file manager left there."""
    files: Tree = {}
    for path in locate(name).iterdir():
        is_hidden = path.name.startswith(".") and not (path.name == ".github" or path.suffix == ".jinja")
        if is_hidden or path.name in ("__pycache__", "Thumbs.db", _SHIPPED_FILES, _SHIPPED_CONFIGS):
            continue
        if path.is_dir():
            files |= read_folder(f"{name}/{path.name}")
        elif not path.name.endswith(_LEFTOVERS):
            files[f"{name}/{path.name}"] = normalized(path.read_bytes())
    return files


def questions() -> dict[str, Any]:
    """Each key's default, or its choices with the default first; and their wording, as `__prompts__`."""
    found: dict[str, Any] = json.loads(read("template/cookiecutter.json"))
    return found


def checked_answer(key: str, answer: str | None) -> str:
    """As one line of text. No answer is the default."""
    offered = questions()[key]
    # Control characters, and the surrogates that stand for undecodable bytes, fit in no TOML file.
    letters = (" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in answer or "")
    text = " ".join("".join(letters).split())
    if isinstance(offered, list):
        matches = [str(choice) for choice in offered if text.lower() in ("", choice.lower())]
        if not matches:
            raise InputError(f"The {key} can't be {text}. Choose from: {', '.join(offered)}.")
        return matches[0]
    if key == "base_image" and text and not _IMAGE.fullmatch(text):
        cure = f"Write one such as registry/name:tag, with a name in lower case, or write {DEFAULT_IMAGE}."
        raise InputError(f"The base image can't be {text}: Docker takes no such name. {cure}")
    return text or offered


@dataclass(frozen=True)
class Answers:
    project_name: str
    data: str
    base_image: str
    license: str

    @classmethod
    def checked(cls, given: Mapping[str, str | None]) -> Self:
        return cls(**{field.name: checked_answer(field.name, given.get(field.name)) for field in fields(cls)})

    @property
    def package(self) -> str:
        """It always has `project` in it, so that it is no keyword, and hides no module on any machine."""
        plain = unicodedata.normalize("NFKD", self.project_name).lower()
        words = re.findall("[a-z0-9]+", "".join(c for c in plain if not unicodedata.combining(c)))
        slug = "_".join(words).removesuffix("project")[:_MAX_SLUG].strip("_") or "my"
        return f"project_{slug}" if slug[0].isdigit() else f"{slug}_project"

    @property
    def distribution(self) -> str:
        return self.package.replace("_", "-")

    @property
    def compose_name(self) -> str | None:
        if suits_compose(self.project_name):
            return None
        return f"{self.distribution}-{hashlib.sha256(self.project_name.encode()).hexdigest()[:6]}"


def suits_compose(name: str) -> bool:
    """Of any other, Compose might keep too little for an image's name, as it drops all but ASCII."""
    return bool(re.fullmatch(r"[a-z0-9]+([-_. ][a-z0-9]+)*", name, re.IGNORECASE | re.ASCII))


@dataclass(frozen=True)
class Pristine:
    version: str
    answers: dict[str, str]
    files: Tree

    def packed(self) -> bytes:
        """The same bytes on every system and day. Not compressed: zlibs differ, and git does it better."""
        record = {"format": FORMAT, "version": self.version, "answers": self.answers}
        members = {_RECORD: json.dumps(record, indent=2, sort_keys=True).encode()}
        members |= {_FILES + name: content for name, content in sorted(self.files.items())}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in members.items():
                member = zipfile.ZipInfo(name)
                member.create_system, member.external_attr = 3, 0o100644 << 16
                archive.writestr(member, content)
        return buffer.getvalue()


def read_pristine(path: Path) -> Pristine:
    try:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
            return _unpacked(archive, path)
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        cure = "Restore it from version control, or from a project that the same Crosstrain makes."
        raise InputError(f"{path}: can't be read ({reason}). Nothing was changed. {cure}") from None


def _unpacked(archive: zipfile.ZipFile, path: Path) -> Pristine:
    def read(name: str) -> bytes:
        # It then takes no more memory than the file is long.
        if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError("another program has packed it")
        return archive.read(name)

    record = json.loads(read(_RECORD))
    if record["format"] > FORMAT:
        raise InputError(f"{path}: {newer_format_message(record['format'], FORMAT)}")
    files = {name.removeprefix(_FILES): read(name) for name in archive.namelist() if name.startswith(_FILES)}
    # An update removes files by these names. Windows' rules also exclude `..`, drives and backslashes.
    for name in files:
        if any(not part or why_name_refused(part) for part in name.split("/")):
            raise ValueError(f"{name} is no file of a project")
    answers = {key: str(answer) for key, answer in dict(record["answers"]).items()}
    return Pristine(str(record["version"]), answers, files)


def find_project(start: Path) -> Path | None:
    """The generated project that holds this folder."""
    for folder in start, *start.parents:
        try:
            if (folder / STATE).is_dir() and (folder / "framework").is_dir():
                return folder
        except OSError:
            continue
    return None


def new_project(answers: Answers) -> Tree:
    pristine = render(answers)
    return {**pristine.files, PRISTINE: pristine.packed()}


def render(answers: Answers) -> Pristine:
    files = _from_templates(answers) | _container_files(answers) | _licences(answers)
    files |= {name: read(name) for name in _AS_THEY_ARE}
    files |= read_folder("framework") | read_folder("docs")
    return Pristine(__version__, asdict(answers), files)


def _from_templates(answers: Answers) -> Tree:
    from cookiecutter.environment import StrictEnvironment

    jinja = StrictEnvironment(keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    jinja.filters["markdown"] = lambda text: re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", text)
    context = {**asdict(answers), "package": answers.package, "distribution": answers.distribution}
    context |= {"original": _text, **_requirements()}
    files = {}
    for path, template in read_folder(_TEMPLATES).items():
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
    files = {"framework/LICENSE": read("LICENSE")}
    if answers.license == "MIT":
        holder = f"Copyright (c) The authors of {answers.project_name}"
        files["LICENSE"] = re.sub("(?m)^Copyright .*", lambda _: holder, _text("LICENSE")).encode()
    elif answers.license != "none":
        files["LICENSE"] = read(f"template/licenses/{answers.license}.txt")
    return files


def _text(name: str) -> str:
    return read(name).decode()


def check_free(folder: Path) -> None:
    if reason := why_path_refused(folder):
        raise InputError(f"{folder}: Windows refuses the name: {reason}. Name another folder.")
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"{nearest}: is not a folder, so it was left alone. Name a new folder.")
        if nearest == folder:
            check_empty(folder)
    except StopIteration:
        raise InputError(f"{folder}: there is no such drive. Name another folder.") from None
    except OSError as error:
        raise InputError(f"{folder}: can't be read ({error.strerror}). Name another folder.") from None


def create(folder: Path, files: Tree) -> None:
    check_free(folder)
    # An existing folder has to stay: a shell may stand in it, or it may be a mount.
    is_there = os.path.lexists(folder)
    missing_parents = [parent for parent in folder.parents if not os.path.lexists(parent)]
    draft = (folder if is_there else folder.parent) / f".crosstrain-new-{uuid.uuid4().hex[:8]}"
    moved = []
    try:
        write_tree(draft, files)
        if not is_there:
            retry_if_locked(partial(draft.rename, folder))
            return
        for entry in list(draft.iterdir()):
            moved.append(folder / entry.name)
            retry_if_locked(partial(entry.rename, moved[-1]))
        draft.rmdir()
    except BaseException as error:
        for path in draft, *moved:
            (remove_folder if os.path.isdir(path) else remove_file)(path)  # noqa: PTH112 - never raises
        for parent in missing_parents:
            with suppress(OSError):
                parent.rmdir()
        if not isinstance(error, OSError):
            raise
        problem = f"{folder}: could not be written ({error.strerror or error}). Nothing was left there."
        raise RunError(f"{problem} Mend that, or name another folder.") from None
