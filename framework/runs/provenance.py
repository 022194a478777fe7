"""What run.json records to repeat a run and to use its model: packages, source, and the model's signature."""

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

FORMAT = 1
ALWAYS_MATTER = {"torch", "torchvision", "numpy"}
_PACKAGE = host_path(__file__).resolve().parent.parent
_SECRET = re.compile(r"(.*_)?(secrets?|credentials?)\.py")

# Its key in run.json.
INTERFACE = "interface"


def record_environment(config: Config) -> dict[str, Any]:
    """Call it once the config's callables have been imported."""
    system = {"format": FORMAT, "python": platform.python_version(), "os": os_name()}
    image = os.environ.get("CROSSTRAIN_BASE_IMAGE") or None
    texts = {name: text.replace(b"\r\n", b"\n") for name, text in _source(config).items()}
    source = {name: hashlib.sha256(text).hexdigest() for name, text in texts.items()}
    return {**system, "base_image": image, **_git(), **_packages(), "source": source}


def keep_source(config: Config, target: Path) -> None:
    for name, text in _source(config).items():
        copy = target / name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            # An editor may hold the copy that a failed start left.
            if not (copy.is_file() and copy.read_bytes() == text):
                copy.write_bytes(text)
        except OSError as error:
            raise write_failure(copy, error) from error


def environment_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def changed(name: str, old: Any, new: Any) -> list[str]:
        return [f"{name}: {old or 'none'} before, {new or 'none'} now"] * (old != new)

    lines: list[str] = []
    for name in "python", "os", "base_image", "commit":
        if name in before and name in now:
            old, new = ((side[name] or "")[: 7 if name == "commit" else None] for side in (before, now))
            lines += changed(name.replace("_", " "), old, new)
    if {before.get("uncommitted"), now.get("uncommitted")} == {True, False}:
        lines += changed("uncommitted changes", *(side["uncommitted"] and "some" for side in (before, now)))
    old, new = (side.get("packages", {}) if "packages" in before else {} for side in (before, now))
    moved = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    matter = ALWAYS_MATTER.union(before.get("imported", ()), now.get("imported", ()))
    lines += [
        line for name in moved if name in matter for line in changed(name, old.get(name), new.get(name))
    ]
    if rest := [name for name in moved if name not in matter]:
        lines.append(f"other packages that differ: {_counted(rest)}")
    # A file on one side alone may just not have been imported. If it matters, what imports it has changed.
    old, new = (side.get("source", {}) for side in (before, now))
    edited = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    if ours := [name for name in edited if name.startswith("framework/")]:
        lines.append(f"framework files that have changed: {_counted(ours)}")
    return lines + [f"{name} has changed" for name in edited if name not in ours]


def _counted(names: list[str]) -> str:
    return f"{len(names)} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"


def _packages() -> dict[str, Any]:
    """From the names of their folders: importlib.metadata is too slow for every start."""
    loaded = {name.partition(".")[0] for name in list(sys.modules)}
    versions, imported = dict[str, str](), []
    for info in (info for folder in sys.path for info in sorted(host_path(folder).glob("*.*-info"))):
        stem, _, version = info.stem.partition("-")
        name = re.sub(r"[_.]+", "-", stem).lower()
        if name not in versions:
            found = re.findall(r"(?m)^Version: (\S+)", "" if version else _text(info / "PKG-INFO"))
            versions[name] = version.partition("-")[0] or next(iter(found), "unknown")
            listing = stem.lower() if stem.lower() in loaded else _text(info / "top_level.txt")
            tops = listing.split() or re.findall(r"(?m)^(\w+)(?:/__init__)?\.py,", _text(info / "RECORD"))
            imported += [name] * (not loaded.isdisjoint(tops))
    return {"packages": dict(sorted(versions.items())), "imported": sorted(imported)}


def _git() -> dict[str, Any]:
    marks = (folder / ".git" for folder in map(host_path, (Path.cwd(), *Path.cwd().parents)))
    mark = next(filter(os.path.exists, marks), None)
    if mark is None:
        return {"commit": None, "uncommitted": None}
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(command, capture_output=True, check=True, timeout=5).stdout
        if found := re.search(rb"branch\.oid (\w+)", status):
            return {"commit": found[1].decode(), "uncommitted": bool(re.search(rb"(?m)^[^#]", status))}
    # An image may have no git, and git refuses a folder of another user. A worktree's .git is a file.
    own = mark.parent / _text(mark).removeprefix("gitdir: ") if mark.is_file() else mark
    common, head = own / _text(own / "commondir"), _text(own / "HEAD")
    if head.startswith("ref: "):
        packed = re.findall(rf"(?m)^(\w+) {re.escape(head[5:])}$", _text(common / "packed-refs"))
        head = _text(common / head[5:]) or "".join(packed)
    return {"commit": head if re.fullmatch("[0-9a-f]{40,64}", head) else None, "uncommitted": None}


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "replace").strip()
    return ""


def _source(config: Config) -> dict[str, bytes]:
    here, modules, named = host_path(".").resolve(), dict(_users_modules()), dict[Path, str]()
    data, optimizer = config.data, config.training.optimizer
    references = {"data": data.source, "sampler": data.sampler, "collate": data.collate}
    references |= {"model": config.model.name, "task": config.task.name, "optimizer": optimizer.name}
    references |= {f"callback{number}": one.name for number, one in enumerate(config.callbacks)}
    references |= {f"transform{number}": one.name for number, one in enumerate(data.augment.transforms)}
    for setting, reference in references.items():
        place = (reference or "").rpartition(":")[0]
        if file := local_path(place).resolve() if place.endswith(".py") else modules.get(place):
            # After the setting, as a folder's own name may change when it moves.
            named.setdefault(file, f"_outside/{setting}/")
    roots = {here: ""}
    for file, label in named.items():
        root = file.parent
        while root.name and all(map(os.path.isfile, (root / "__init__.py", root.parent / "__init__.py"))):
            root = root.parent
        roots.setdefault(root, label)
    # Ranks don't run the script that started them.
    files = {file for name, file in modules.items() if name not in ("__main__", "__mp_main__")}
    files = {file for file in files if any(_is_source(file, root) for root in roots)} | named.keys()
    if _is_source(_PACKAGE, here) and is_users_file(str(_PACKAGE.parent)):
        files.update(_PACKAGE.rglob("*.py"))
    texts = {}
    for file in files:
        root = next(root for root in roots if file.is_relative_to(root))
        with suppress(OSError):
            texts[roots[root] + file.relative_to(root).as_posix()] = file.read_bytes()
    return dict(sorted(texts.items()))


def _users_modules() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            # getattr would set off a lazy import.
            file = str(object.__getattribute__(module, "__dict__").get("__file__"))
            if file.endswith(".py") and "site-packages" not in file and is_users_file(file):
                yield name, host_path(file).resolve()


def _is_source(file: Path, root: Path) -> bool:
    if not file.is_relative_to(root) or file.is_relative_to(root / "runs") or _SECRET.fullmatch(file.name):
        return False
    folders = [root / folder for folder in file.relative_to(root).parents[:-1]]
    marks = (folder / mark for folder in folders for mark in ("pyvenv.cfg", "conda-meta"))
    return not (any(folder.name.startswith(".") for folder in folders) or any(map(os.path.exists, marks)))


class InputSpec(NamedTuple):
    # Of one sample.
    shape: tuple[int, ...]
    dtype: str = "float32"
    # Whole numbers may be rows of an embedding, so made-up inputs stay below one that was seen.
    highest: int | None = None

    @classmethod
    def of(cls, batch: Any) -> Self | None:
        if not isinstance(batch, Tensor) or batch.layout is not torch.strided or batch.is_nested:
            return None
        if not batch.ndim or not batch.numel() or batch.is_complex():
            return None
        highest = None if batch.is_floating_point() else int(batch.long().max())
        # Autocast may have halved it on its way, but the weights are whole.
        dtype = torch.float32 if batch.dtype in (torch.float16, torch.bfloat16) else batch.dtype
        return cls(tuple(batch.shape[1:]), str(dtype).removeprefix("torch."), highest)

    @property
    def batch_shape(self) -> str:
        return f"[{', '.join(['samples', *map(str, self.shape)])}]"

    def made_up(self, samples: int) -> Tensor:
        """A batch that is the same every time."""
        generator, shape = torch.Generator().manual_seed(samples), (samples, *self.shape)
        if self.highest is None:
            return torch.randn(shape, generator=generator).to(getattr(torch, self.dtype))
        return torch.randint(max(0, self.highest) + 1, shape, generator=generator).to(
            getattr(torch, self.dtype)
        )


@dataclass(frozen=True)
class ModelSignature:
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
        """No sample is read."""
        facts, task = source.facts, config.task.name
        steps = Preprocessing.from_record(facts["preprocessing"]) if "preprocessing" in facts else None
        classes = tuple(map(str, facts.get("classes") or class_names(source.splits["train"])))
        kind = facts.get("label_kind") if ":" in task else task
        return cls(classes, kind, steps, InputSpec(tuple(steps.shape)) if steps else None)

    def labelled(self, inputs: Tensor, label: int = 0) -> list[tuple[Tensor, Any]]:
        """As the samples of a built-in source, with a made-up label."""
        is_class = self.label_kind == "classification"
        return [
            (one.clone(), label if is_class else torch.full([len(self.classes)], float(label)))
            for one in inputs
        ]

    def as_record(self) -> dict[str, Any]:
        return {
            "classes": list(self.classes),
            "label_kind": self.label_kind,
            "preprocessing": self.preprocessing and self.preprocessing.as_record(),
            "input": self.input and {**self.input._asdict(), "shape": list(self.input.shape)},
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        steps, seen = record["preprocessing"], record["input"]
        return cls(
            tuple(record["classes"]),
            record["label_kind"],
            steps and Preprocessing.from_record(steps),
            seen and InputSpec(tuple(seen["shape"]), seen["dtype"], seen["highest"]),
        )


class FirstCall:
    """Sees what a model is first called with. Reading a sample to find out could change a user's dataset."""

    def __init__(self, model: nn.Module) -> None:
        self.input: InputSpec | None = None
        self._model = model
        self._compiled: Callable[..., Any] | None = vars(model).get("_compiled_call_impl")
        # Unlike a hook, this is outside what torch.compile traces, and a copy of the model leaves it behind.
        vars(model)["_compiled_call_impl"] = self._watch

    def _watch(self, *inputs: Any, **named: Any) -> Any:
        self.stop()
        if len(inputs) == 1 and not named:
            self.input = InputSpec.of(inputs[0])
        return (self._compiled or self._model._call_impl)(*inputs, **named)

    def stop(self) -> None:
        if vars(self._model).get("_compiled_call_impl") == self._watch:
            vars(self._model)["_compiled_call_impl"] = self._compiled
