"""Creates a project: checks the answers, renders the files, and records them for later updates.

Cookiecutter's hook imports this module where only Cookiecutter is installed. So neither it nor the host
modules that it uses may need any other third-party package than Jinja.
"""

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

# File contents, by their paths relative to a project.
Tree = dict[str, bytes]

PACKAGE = host_path(__file__).resolve().parent.parent
STATE = ".crosstrain"
PRISTINE = f"{STATE}/pristine.zip"
# The layout of that archive.
FORMAT = 1
_RECORD, _FILES = "record.json", "files/"

_TEMPLATES = "template/project"
_COPIED_FILES = "train.py", ".dockerignore", "docker-compose.devices.yml", "configs/quickstart.yaml"
_TEST_PACKAGES = "pytest", "pytest-xdist"
# A wheel has these folders inside the package (see pyproject.toml). In a checkout, their files are beside it.
_SHIPPED_FILES, _SHIPPED_CONFIGS = "shipped_files", "shipped_configs"
_JUNK_SUFFIXES = (".pyc", ".orig", ".rej", ".swp", "~")

_DEFAULT_IMAGE = "default"
# Docker's grammar: [HOST[:PORT]/]PATH[:TAG][@DIGEST]
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?:[A-Za-z0-9.-]+(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)
# Short enough that no line of the generated code has to be wrapped.
_MAX_SLUG = 30


# --- The questions ---
@dataclass(frozen=True)
class Answers:
    """The answers to the questions in template/cookiecutter.json."""

    project_name: str
    data: str
    base_image: str
    license: str
    # A folder of examples/, or "". It is not asked for.
    example: str

    @classmethod
    def checked(cls, given: Mapping[str, str | None]) -> Self:
        answers = {field.name: checked_answer(field.name, given.get(field.name)) for field in fields(cls)}
        # An example's code reads its own data.
        return cls(**answers | ({"data": "custom"} if answers["example"] else {}))

    @property
    def package(self) -> str:
        """The name of the user's package. It contains `project`, so it is no keyword and hides no module."""
        plain = unicodedata.normalize("NFKD", self.project_name).lower()
        words = re.findall("[a-z0-9]+", "".join(c for c in plain if not unicodedata.combining(c)))
        slug = "_".join(words).removesuffix("project")[:_MAX_SLUG].strip("_") or "my"
        return f"project_{slug}" if slug[0].isdigit() else f"{slug}_project"

    @property
    def distribution(self) -> str:
        return self.package.replace("_", "-")

    @property
    def compose_name(self) -> str | None:
        """A project name for Docker Compose, or None if it can use the project's own."""
        if suits_compose(self.project_name):
            return None
        return f"{self.distribution}-{hashlib.sha256(self.project_name.encode()).hexdigest()[:6]}"


def questions() -> dict[str, Any]:
    """Each key's default, or its choices with the default first. `__prompts__` has the wording."""
    return dict(json.loads(read_original("template/cookiecutter.json")))


def checked_answer(key: str, answer: str | None) -> str:
    """Validate an answer, and return it as one line. An empty answer means the default."""
    offered = questions().get(key, "")
    if key == "example" and (answer or "").strip():
        offered = sorted(path.parent.name for path in _locate("examples").glob("*/config.yaml"))
    # TOML can't hold control characters, or the surrogates that stand for undecodable bytes.
    letters = (" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in answer or "")
    text = " ".join("".join(letters).split())
    if isinstance(offered, list):
        matches = [str(choice) for choice in offered if text.lower() in ("", choice.lower())]
        if not matches:
            raise InputError(f"The {key} can't be {text}. Choose from: {', '.join(offered)}.")
        return matches[0]
    if key == "base_image" and text and not _IMAGE.fullmatch(text):
        hint = f"Write one such as registry/name:tag, with a name in lower case, or write {_DEFAULT_IMAGE}."
        raise InputError(f"The base image can't be {text}: Docker takes no such name. {hint}")
    return text or offered


def suits_compose(name: str) -> bool:
    """Whether Compose can name an image after this. It drops all but ASCII, which may leave too little."""
    return bool(re.fullmatch(r"[a-z0-9]+([-_. ][a-z0-9]+)*", name, re.IGNORECASE | re.ASCII))


# --- The pristine archive ---
@dataclass(frozen=True)
class Pristine:
    """A project's files as Crosstrain generated them: the base of the next update's three-way merge."""

    version: str
    answers: dict[str, str]
    files: Tree

    def packed(self) -> bytes:
        """A zip archive with the same bytes everywhere. Uncompressed: zlibs differ, and git compresses."""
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
            return _unpack(archive, path)
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        hint = "Restore it from version control, or from a project that the same Crosstrain makes."
        raise InputError(f"{path}: can't be read ({reason}). Nothing was changed. {hint}") from None


def _unpack(archive: zipfile.ZipFile, path: Path) -> Pristine:
    def read_member(name: str) -> bytes:
        # Refusing compressed members bounds the memory by the file's size.
        if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError("another program has packed it")
        return archive.read(name)

    record = json.loads(read_member(_RECORD))
    if record["format"] > FORMAT:
        raise InputError(f"{path}: {newer_format_message(record['format'], FORMAT)}")
    members = [name for name in archive.namelist() if name.startswith(_FILES)]
    files = {name.removeprefix(_FILES): read_member(name) for name in members}
    # An update deletes files by these names. Windows' rules also exclude `..`, drives and backslashes.
    for name in files:
        if any(not part or why_name_refused(part) for part in name.split("/")):
            raise ValueError(f"{name} is no file of a project")
    answers = {key: str(answer) for key, answer in dict(record["answers"]).items()}
    return Pristine(str(record["version"]), answers, files)


def find_project(start: Path) -> Path | None:
    """The generated project that contains the folder `start`, if any."""
    for folder in start, *start.parents:
        with suppress(OSError):
            if (folder / STATE).is_dir() and (folder / "framework").is_dir():
                return folder
    return None


# --- Rendering the files ---
def new_project(answers: Answers) -> Tree:
    """Every file of a new project, including its pristine archive."""
    pristine = render(answers)
    return {**pristine.files, PRISTINE: pristine.packed()}


def render(answers: Answers) -> Pristine:
    files = (
        _render_templates(answers)
        | _example_code(answers)
        | _container_files(answers)
        | _license_files(answers)
    )
    files |= {name: read_original(name) for name in _COPIED_FILES}
    files |= _read_folder("framework") | _read_folder("docs")
    return Pristine(__version__, asdict(answers), files)


def _render_templates(answers: Answers) -> Tree:
    from jinja2 import Environment, StrictUndefined

    jinja = Environment(
        undefined=StrictUndefined, keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    jinja.filters["markdown"] = lambda text: re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", text)
    context = {**asdict(answers), "package": answers.package, "distribution": answers.distribution}
    context |= {"original": _read_text, "from_example": partial(_from_example, answers)}
    context |= _requirements(answers.example)
    files = {}
    for path, template in _read_folder(_TEMPLATES).items():
        name = path.removeprefix(f"{_TEMPLATES}/").removesuffix(".jinja")
        # A template renders as empty if these answers don't need its file.
        if text := jinja.from_string(template.decode()).render(context):
            files[re.sub("^package/", f"{answers.package}/", name)] = text.encode()
    return files


def _example_code(answers: Answers) -> Tree:
    """Only its modules: a run may have left gigabytes in the example's folder."""
    paths = _locate(f"examples/{answers.example}").glob("[!.]*.py") if answers.example else ()
    return {f"{answers.package}/{path.name}": normalized(path.read_bytes()) for path in paths}


def _from_example(answers: Answers, name: str) -> str:
    """An example's config or README, with its paths and commands as they are in the project."""
    folder, package = f"examples/{answers.example}", answers.package
    text = _read_text(f"{folder}/{name}").replace(f"{folder}/config.yaml", "configs/config.yaml")
    for old, new in {
        rf"(?:{folder}/)?\b(\w+)\.py:(?=\w)": rf"{package}.\1:",
        rf"{folder}\b": package,
        r"\.\./\.\./docs/": "docs/",
        # The project's dependencies have these packages.
        r"(?m)^pip install .*\n": "",
        r"(?m)^crosstrain ": "python -m framework ",
    }.items():
        text = re.sub(old, new, text)
    return text


def _requirements(example: str) -> dict[str, Any]:
    """Crosstrain's own requirements, from which a project's are made."""
    ours = tomllib.loads(_read_text("pyproject.toml"))
    project, extras = ours["project"], ours["project"]["optional-dependencies"]
    for_tests = [line for line in extras["test"] if re.split(r"[^\w.-]", line)[0] in _TEST_PACKAGES]
    return {
        "build_requirements": ours["build-system"]["requires"],
        "python": project["requires-python"],
        "requirements": project["dependencies"],
        "example_requirements": extras.get(f"example-{example}", []),
        "model_requirements": [*extras["onnx"], *extras["timm"]],
        "test_requirements": for_tests,
    }


def _container_files(answers: Answers) -> Tree:
    texts = {name: _read_text(name) for name in ("Dockerfile", "docker-compose.yml", ".env.example")}
    if answers.base_image != _DEFAULT_IMAGE:
        # Also drop the comment above the line, which describes the default image.
        for name, line in ("Dockerfile", r"^(?:#.*\n)*(ARG BASE_IMAGE=)"), (".env.example", "(BASE_IMAGE=)"):
            texts[name] = re.sub(f"(?m){line}.+", rf"\g<1>{answers.base_image}", texts[name])
    if answers.compose_name:
        texts["docker-compose.yml"] = f"name: {answers.compose_name}\n\n{texts['docker-compose.yml']}"
    return {name: text.encode() for name, text in texts.items()}


def _license_files(answers: Answers) -> Tree:
    files = {"framework/LICENSE": read_original("LICENSE")}
    if answers.license == "MIT":
        holder = f"Copyright (c) The authors of {answers.project_name}"
        files["LICENSE"] = re.sub("(?m)^Copyright .*", lambda _: holder, _read_text("LICENSE")).encode()
    elif answers.license != "none":
        files["LICENSE"] = read_original(f"template/licenses/{answers.license}.txt")
    return files


def read_original(name: str) -> bytes:
    """Read a file by its path in Crosstrain's repository, from a checkout or an installed wheel."""
    return normalized(_locate(name).read_bytes())


def _read_text(name: str) -> str:
    return read_original(name).decode()


def _read_folder(name: str) -> Tree:
    """Read a folder of the repository, skipping what Python, editors and file managers leave there."""
    files: Tree = {}
    for path in _locate(name).iterdir():
        is_hidden = path.name.startswith(".") and not (path.name == ".github" or path.suffix == ".jinja")
        if is_hidden or path.name in ("__pycache__", "Thumbs.db", _SHIPPED_FILES, _SHIPPED_CONFIGS):
            continue
        if path.is_dir():
            files |= _read_folder(f"{name}/{path.name}")
        elif not path.name.endswith(_JUNK_SUFFIXES):
            files[f"{name}/{path.name}"] = normalized(path.read_bytes())
    return files


def _locate(name: str) -> Path:
    top, _, rest = name.partition("/")
    if top == "framework":
        return PACKAGE / rest
    if (PACKAGE / _SHIPPED_FILES).is_dir():
        return PACKAGE / _SHIPPED_CONFIGS / rest if top == "configs" else PACKAGE / _SHIPPED_FILES / name
    if not (PACKAGE.parent / "template" / "project").is_dir():
        hint = "Install Crosstrain, and use its `crosstrain` command for new and update."
        raise InputError(f"{PACKAGE}: this is a project's own copy, which has no template. {hint}")
    return PACKAGE.parent / name


def normalized(content: bytes) -> bytes:
    """Strip the byte-order mark and CRLF line ends that Windows adds to text: they are not edits."""
    return content if is_binary(content) else content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def is_binary(content: bytes) -> bool:
    return b"\0" in content


# --- Writing them ---
def create(folder: Path, files: Tree) -> None:
    """Write the files into a new or empty folder. A failure leaves nothing behind."""
    check_free(folder)
    # An existing folder is filled, not replaced: it may be a mount, or a shell's working folder.
    exists = os.path.lexists(folder)
    missing_parents = [parent for parent in folder.parents if not os.path.lexists(parent)]
    draft = (folder if exists else folder.parent) / f".crosstrain-new-{uuid.uuid4().hex[:8]}"
    moved = []
    try:
        write_tree(draft, files)
        if not exists:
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
        raise RunError(f"{problem} Fix that, or name another folder.") from None


def check_free(folder: Path) -> None:
    """Raise an InputError unless `folder` is empty or can be created."""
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
