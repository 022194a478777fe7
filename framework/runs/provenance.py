"""What a run records about itself.

To repeat it: the Python packages, the git commit and a copy of the source. To use its model without its
data: the model's signature, which is its input, preprocessing and classes.
"""

import hashlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from framework.config.schema import Config
from framework.data.dataset import class_names
from framework.data.preprocessing import Preprocessing
from framework.data.source import DataSplits
from framework.host.errors import is_users_file
from framework.host.files import host_path, local_path, write_failure
from framework.host.system import os_name

# The signature's key in run.json.
SIGNATURE_KEY = "interface"
# In the copy of the source, code from outside the working folder lies in OUTSIDE/<setting>/.
OUTSIDE = "_outside"

_ENVIRONMENT_FORMAT = 1
# A change in their versions is always reported in full.
_CORE_PACKAGES = {"torch", "torchvision", "numpy"}
_FRAMEWORK = host_path(__file__).resolve().parent.parent
_SECRET_FILE = re.compile(r"(.*_)?(secrets?|credentials?)\.py")


def record_environment(config: Config) -> dict[str, Any]:
    """Describe the system, commit, packages and source. Call it after importing the config's callables."""
    files = {name: text.replace(b"\r\n", b"\n") for name, text in _source_files(config).items()}
    return {
        "format": _ENVIRONMENT_FORMAT,
        "python": platform.python_version(),
        "os": os_name(),
        "base_image": os.environ.get("CROSSTRAIN_BASE_IMAGE") or None,
        **_git_state(),
        **_packages(),
        "source": {name: hashlib.sha256(text).hexdigest() for name, text in files.items()},
    }


def copy_source(config: Config, target: Path) -> None:
    """Copy the project's code that the run has imported to `target`."""
    for name, text in _source_files(config).items():
        copy = target / name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            # An editor may hold the copy that a failed start left.
            if not (copy.is_file() and copy.read_bytes() == text):
                copy.write_bytes(text)
        except OSError as error:
            raise write_failure(copy, error) from error


def environment_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Compare two results of `record_environment`, and return a line for each difference."""
    lines = []

    def compare(name: str, old: Any, new: Any) -> None:
        if old != new:
            lines.append(f"{name}: {old or 'none'} before, {new or 'none'} now")

    for name in "python", "os", "base_image", "commit":
        if name in before and name in now:
            length = 7 if name == "commit" else None
            compare(name.replace("_", " "), (before[name] or "")[:length], (now[name] or "")[:length])
    if {before.get("uncommitted"), now.get("uncommitted")} == {True, False}:
        compare("uncommitted changes", before["uncommitted"] and "some", now["uncommitted"] and "some")

    old, new = (before["packages"], now.get("packages", {})) if "packages" in before else ({}, {})
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    imported = _CORE_PACKAGES.union(before.get("imported", ()), now.get("imported", ()))
    for name in sorted(changed & imported):
        compare(name, old.get(name), new.get(name))
    if others := sorted(changed - imported):
        lines.append(f"other packages that differ: {_count_and_list(others)}")

    # A file on one side alone may just not have been imported. If it matters, what imports it has changed.
    old, new = before.get("source", {}), now.get("source", {})
    edited = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    if ours := [name for name in edited if name.startswith("framework/")]:
        lines.append(f"framework files that have changed: {_count_and_list(ours)}")
    return lines + [f"{name} has changed" for name in edited if name not in ours]


def _count_and_list(names: list[str]) -> str:
    return f"{len(names)} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"


def _packages() -> dict[str, Any]:
    """Each package's version, and which are imported. importlib.metadata is too slow for every start."""
    loaded = {name.partition(".")[0] for name in list(sys.modules)}
    versions, imported = dict[str, str](), []
    for info in (info for folder in sys.path for info in sorted(host_path(folder).glob("*.*-info"))):
        stem, _, version = info.stem.partition("-")
        name = re.sub(r"[_.]+", "-", stem).lower()
        if name in versions:
            continue
        stated = re.findall(r"(?m)^Version: (\S+)", "" if version else _read(info / "PKG-INFO"))
        versions[name] = version.partition("-")[0] or next(iter(stated), "unknown")
        top_level = stem.lower() if stem.lower() in loaded else _read(info / "top_level.txt")
        modules = top_level.split() or re.findall(r"(?m)^(\w+)(?:/__init__)?\.py,", _read(info / "RECORD"))
        if not loaded.isdisjoint(modules):
            imported.append(name)
    return {"packages": dict(sorted(versions.items())), "imported": sorted(imported)}


def _git_state() -> dict[str, Any]:
    candidates = (folder / ".git" for folder in map(host_path, (Path.cwd(), *Path.cwd().parents)))
    git = next(filter(os.path.exists, candidates), None)
    if git is None:
        return {"commit": None, "uncommitted": None}
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(command, capture_output=True, check=True, timeout=5).stdout
        if found := re.search(rb"branch\.oid (\w+)", status):
            return {"commit": found[1].decode(), "uncommitted": bool(re.search(rb"(?m)^[^#]", status))}
    # An image may have no git, and git refuses another user's folder, so read its files.
    if git.is_file():
        # A worktree.
        git = git.parent / _read(git).removeprefix("gitdir: ")
    common, head = git / _read(git / "commondir"), _read(git / "HEAD")
    if head.startswith("ref: "):
        ref = head.removeprefix("ref: ")
        packed = re.findall(rf"(?m)^(\w+) {re.escape(ref)}$", _read(common / "packed-refs"))
        head = _read(common / ref) or "".join(packed)
    return {"commit": head if re.fullmatch("[0-9a-f]{40,64}", head) else None, "uncommitted": None}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "replace").strip()
    return ""


def _source_files(config: Config) -> dict[str, bytes]:
    """The content of each file to copy, by its name in the copy."""
    here, modules = host_path(".").resolve(), dict(_user_modules())
    named = _files_named_in(config, modules)
    # The folders to copy from, each with its place in the copy.
    roots = {here: ""}
    for file, setting in named.items():
        root = file.parent
        while root.name and all(map(os.path.isfile, (root / "__init__.py", root.parent / "__init__.py"))):
            root = root.parent
        # Named after the setting, as a folder's own name may change when it moves.
        roots.setdefault(root, f"{OUTSIDE}/{setting}/")
    # Ranks don't run the script that started them.
    files = {file for name, file in modules.items() if name not in ("__main__", "__mp_main__")}
    files = {file for file in files if any(_is_source(file, root) for root in roots)} | named.keys()
    if _is_source(_FRAMEWORK, here) and is_users_file(str(_FRAMEWORK.parent)):
        files.update(_FRAMEWORK.rglob("*.py"))
    contents = {}
    for file in files:
        root = next(root for root in roots if file.is_relative_to(root))
        with suppress(OSError):
            contents[roots[root] + file.relative_to(root).as_posix()] = file.read_bytes()
    return dict(sorted(contents.items()))


def _files_named_in(config: Config, modules: Mapping[str, Path]) -> dict[Path, str]:
    """The files of the config's callables, each with the first setting that names it."""
    data, optimizer = config.data, config.training.optimizer
    references = {"data": data.source, "sampler": data.sampler, "collate": data.collate}
    references |= {"decode": data.decode}
    references |= {"model": config.model.name, "task": config.task.name, "optimizer": optimizer.name}
    references |= {"batch_sampler": data.batch_sampler, "schedule": config.training.schedule.name}
    references |= {"device_transform": data.device_transform}
    references |= {f"callback{index}": item.name for index, item in enumerate(config.callbacks)}
    references |= {f"transform{index}": item.name for index, item in enumerate(data.augment.transforms)}
    files: dict[Path, str] = {}
    for setting, reference in references.items():
        module = (reference or "").rpartition(":")[0]
        if file := local_path(module).resolve() if module.endswith(".py") else modules.get(module):
            files.setdefault(file, setting)
    return files


def _user_modules() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            # getattr would set off a lazy import.
            file = str(object.__getattribute__(module, "__dict__").get("__file__"))
            if file.endswith(".py") and "site-packages" not in file and is_users_file(file):
                yield name, host_path(file).resolve()


def _is_source(file: Path, root: Path) -> bool:
    """Whether it is under `root`, and is no secret, nor in a run, a hidden folder or an environment."""
    is_inside = file.is_relative_to(root) and not file.is_relative_to(root / "runs")
    if not is_inside or _SECRET_FILE.fullmatch(file.name):
        return False
    folders = [root / folder for folder in file.relative_to(root).parents[:-1]]
    markers = (folder / name for folder in folders for name in ("pyvenv.cfg", "conda-meta"))
    return not (any(folder.name.startswith(".") for folder in folders) or any(map(os.path.exists, markers)))


class InputSpec(NamedTuple):
    """The model's input for one sample."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # The largest value seen, for integers. They may index an embedding, so random inputs don't exceed it.
    highest: int | None = None

    @classmethod
    def of(cls, batch: Any) -> Self | None:
        """None unless the batch is one dense tensor of real numbers."""
        if not isinstance(batch, Tensor) or batch.layout is not torch.strided or batch.is_nested:
            return None
        if not batch.ndim or not batch.numel() or batch.is_complex():
            return None
        highest = None if batch.is_floating_point() else int(batch.long().max())
        # Autocast may have cast it to 16 bits, but the weights are float32.
        dtype = torch.float32 if batch.dtype in (torch.float16, torch.bfloat16) else batch.dtype
        return cls(tuple(batch.shape[1:]), str(dtype).removeprefix("torch."), highest)

    @property
    def batch_shape(self) -> str:
        return f"[{', '.join(['samples', *map(str, self.shape)])}]"

    def random_batch(self, size: int) -> Tensor:
        """Random inputs, the same in every call."""
        generator, shape = torch.Generator().manual_seed(size), (size, *self.shape)
        dtype = getattr(torch, self.dtype)
        if self.highest is None:
            return torch.randn(shape, generator=generator).to(dtype)
        return torch.randint(max(0, self.highest) + 1, shape, generator=generator).to(dtype)


@dataclass(frozen=True)
class ModelSignature:
    """What a trained model takes, and what its outputs mean."""

    # One name for each output, or none if the data names none.
    classes: tuple[str, ...]
    # None for a user's task on a user's data.
    label_kind: str | None
    # None for a callable source, which does its own.
    preprocessing: Preprocessing | None
    # None until the model has been seen to take one tensor.
    input: InputSpec | None

    @classmethod
    def of(cls, config: Config, source: DataSplits) -> Self:
        """As far as it is known without reading a sample."""
        facts, task = source.facts, config.task.name
        stored = facts.get("preprocessing")
        preprocessing = Preprocessing.from_record(stored) if stored else None
        classes = tuple(map(str, facts.get("classes") or class_names(source.splits["train"])))
        kind = facts.get("label_kind") if ":" in task else task
        spec = InputSpec(tuple(preprocessing.shape)) if preprocessing else None
        return cls(classes, kind, preprocessing, spec)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        preprocessing, spec = record["preprocessing"], record["input"]
        return cls(
            tuple(record["classes"]),
            record["label_kind"],
            preprocessing and Preprocessing.from_record(preprocessing),
            spec and InputSpec(tuple(spec["shape"]), spec["dtype"], spec["highest"]),
        )

    def as_record(self) -> dict[str, Any]:
        return {
            "classes": list(self.classes),
            "label_kind": self.label_kind,
            "preprocessing": self.preprocessing and self.preprocessing.as_record(),
            "input": self.input and {**self.input._asdict(), "shape": list(self.input.shape)},
        }

    def as_samples(self, inputs: Tensor, label: int = 0) -> list[tuple[Tensor, Any]]:
        """Pair each input with a dummy label, like the samples of a built-in source."""
        if self.label_kind == "classification":
            return [(row.clone(), label) for row in inputs]
        return [(row.clone(), torch.full([len(self.classes)], float(label))) for row in inputs]


class InputWatcher:
    """Notes the input of a model's next call. Reading a sample to find out could change a user's dataset.

    It uses torch's private `_compiled_call_impl` and `_call_impl`. Unlike a hook, that is outside what
    torch.compile traces, and a copy of the model leaves it behind.
    """

    def __init__(self, model: nn.Module) -> None:
        self.input: InputSpec | None = None
        self._model = model
        self._compiled: Callable[..., Any] | None = vars(model).get("_compiled_call_impl")
        vars(model)["_compiled_call_impl"] = self._call

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self.stop()
        if len(args) == 1 and not kwargs:
            self.input = InputSpec.of(args[0])
        return (self._compiled or self._model._call_impl)(*args, **kwargs)

    def stop(self) -> None:
        if vars(self._model).get("_compiled_call_impl") == self._call:
            vars(self._model)["_compiled_call_impl"] = self._compiled
