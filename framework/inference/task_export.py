"""Lets a task write its own export, into a folder that is replaced only if an export wrote all of it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework import __version__
from framework.engine.model_state import weights_sha256
from framework.host.errors import InputError, SettingError
from framework.host.files import host_path, remove_folder, replace_file, write_failure
from framework.inference.load import TrainedRun
from framework.inference.outputs import check_output
from framework.loader.rng import derive_seed, seeded
from framework.runs.trust import RunCode

# Says which weights the folder holds, and lists what the task wrote.
MANIFEST = "crosstrain-export.json"
_FORMAT = 1


def export_with_task(run: TrainedRun, model: nn.Module, task: Any, folder: Path) -> None:
    """`model` has the run's weights."""
    check_output(folder, run, is_folder=True)
    _check_replaceable(folder)
    target, was_trusted = folder.resolve(), RunCode(run.folder.path).is_trusted
    about = {"format": _FORMAT, "crosstrain": __version__, "step": run.weights.step}
    about["weights_sha256"] = weights_sha256(model.state_dict())
    # Beside the target, so that a rename can move it there.
    scratch = host_path(tempfile.mkdtemp(".partial", ".export-", target.parent))
    new, old = scratch / "new" / target.name, scratch / "old"
    try:
        new.mkdir(parents=True)
        with torch.no_grad(), seeded(derive_seed(run.config.seed, "export")):
            task.export(model, new)
        if not (files := _contents(new)):
            raise SettingError("task.name", "has an export() that wrote nothing. Write into its `folder`.")
        # Again, as the task may have taken long.
        _check_replaceable(folder)
        try:
            (new / MANIFEST).write_text(json.dumps({**about, "files": files}, indent=2) + "\n", "utf-8")
            if target.exists():
                replace_file(target, old)
            replace_file(new, target)
        except OSError as error:
            raise write_failure(folder, error) from None
    finally:
        if old.exists() and not target.exists():
            replace_file(old, target)
        remove_folder(scratch)
    if was_trusted:
        # An export may hold code, which would make it another run's.
        RunCode(run.folder.path).remember()


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    hint = "Move it, or name a new folder with --output."
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the task exports a folder. {hint}")
    if folder.samefile(".") or os.path.ismount(folder.resolve()):
        raise InputError(
            f"{folder}: is in use, and can't be replaced. Name a new folder in it with --output."
        )
    written = {}
    with suppress(OSError, ValueError, TypeError, LookupError):
        written = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    for path in _entries(folder):
        name = path.relative_to(folder).as_posix()
        if not (written if name == MANIFEST else name in written and written[name] == _digest(path)):
            raise InputError(f"{folder}: would be replaced, but no export wrote {name} as it is now. {hint}")


def _entries(folder: Path) -> Iterator[Path]:
    """Everything under a folder. Unlike a glob, it raises for a folder that it can't read."""
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _entries(path)


def _contents(folder: Path) -> dict[str, str | None]:
    return {path.relative_to(folder).as_posix(): _digest(path) for path in _entries(folder)}


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
