"""Finds the user's code for a trained run: in the project if it is unchanged, or else in the run's copy."""

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from framework.config.modules import file_of_module
from framework.config.schema import Config
from framework.host.errors import is_users_file
from framework.host.files import local_path
from framework.host.paths import host_path
from framework.workflows.run_folder import SOURCE, RunFolder

# Where provenance.py puts code from outside the working folder, under the name of a setting.
OUTSIDE = "_outside"
Parts = tuple[str, ...]
log = logging.getLogger("crosstrain")


@dataclass(frozen=True)
class _Kept:
    """A setting's callable, whose file is in the run's copy."""

    key: str
    reference: str
    # In the copy: the folder that stands for the user's own, and the file from there.
    root: Parts
    file: Parts
    here: Path | None


@contextmanager
def finding_code(
    config: Config, folder: RunFolder, keys: Sequence[str], wants_own: bool, is_trusted: bool
) -> Iterator[None]:
    """Point the settings in `keys` at the code that was trained, or if `wants_own`, at any that is here."""
    copy = _latest_copy(folder)
    names = [file.relative_to(copy).parts for file in sorted(copy.glob("**/*.py"))]
    names = [name for name in names if name[0] != "framework"]
    kept = [found for key in keys if (found := _in_copy(key, _setting(config, key), names))]
    changed = sorted({name for one in kept for name in _changed(one, copy, names)})
    listed = ", ".join(changed[:3]) + ", ..." * (len(changed) > 3)
    wants_own |= not is_trusted
    if wants_own and changed:
        cure = " For the run's copy, pass --trust." * (not is_trusted)
        log.warning("Using your code as it is now. Since the run, this has changed: %s.%s", listed, cure)
    taken = [one for one in kept if one.here is None and is_trusted] if wants_own else kept
    if all(one.here for one in taken) and (wants_own or not changed):
        yield
        return
    if changed and not wants_own:
        cure = f"For the code as it is now, add {taken[0].key}={taken[0].reference}"
        log.warning(
            "Using the run's copy of your code, in %s, as this has changed: %s. %s", copy, listed, cure
        )
    else:
        log.warning("Using the run's copy of your code, in %s.", copy)
    # A copy of the copy: Python would write __pycache__ into the run, and workers would find its framework/.
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch:
        before = list(sys.path)
        try:
            for one in taken:
                _take(config, one, copy, names, host_path(scratch))
            importlib.invalidate_caches()
            yield
        finally:
            sys.path[:] = before
            _forget_modules_in(Path(scratch).name)


def _forget_modules_in(folder: str) -> None:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            # getattr would set off a lazy import.
            if folder in repr(object.__getattribute__(module, "__dict__").get("__spec__")):
                del sys.modules[name]


def _setting(config: Config, key: str) -> str:
    section, name = key.split(".")
    return getattr(getattr(config, section), name) or ""


def _latest_copy(folder: RunFolder) -> Path:
    later = (folder.path / f"{SOURCE}-{start}" for start in range(folder.starts, 1, -1))
    return next(filter(os.path.isdir, later), folder.path / SOURCE)


def _in_copy(key: str, reference: str, names: list[Parts]) -> _Kept | None:
    """None for a built-in name, and for a module of an installed package."""
    place = reference.rpartition(":")[0]
    if not place:
        return None
    modules = place.split(".")
    paths: list[Parts] = [(*modules[:-1], f"{modules[-1]}.py"), (*modules, "__init__.py")]
    if is_file := place.endswith(".py"):
        paths = [PurePosixPath(place.replace("\\", "/")).parts]
    found: list[tuple[Parts, Parts]] = []
    for path in paths:
        for name in names:
            root, file = (name[:2], name[2:]) if name[0] == OUTSIDE else ((), name)
            # Outside, only the end of a path is kept. Inside, a module may lie under src/.
            if path[-len(file) :] == file if root else file[0 if is_file else -len(path) :] == path:
                found.append((root, file))
    if not found:
        return None
    label = key.removeprefix("data.").replace("source", "data").removesuffix(".name")
    root, file = min(found, key=lambda one: (one[0][1:] != (label,), bool(one[0]), len(one[1])))
    here = _file_here(place)
    # The end of an installed module's path, such as __init__.py, may be that of a file of the user's too.
    is_sure = root[1:] == (label,) or file in paths
    if here and not (is_file or is_sure or is_users_file(str(here))):
        return None
    return _Kept(key, reference, root, file, here)


def _file_here(place: str) -> Path | None:
    if place.endswith(".py"):
        return local_path(place).resolve() if os.path.isfile(local_path(place)) else None  # noqa: PTH113
    return file_of_module(place)


def _under(root: Parts, names: list[Parts]) -> list[Parts]:
    return [name[len(root) :] for name in names if (name[:2] == root if root else name[0] != OUTSIDE)]


def _changed(kept: _Kept, copy: Path, names: list[Parts]) -> Iterator[str]:
    if kept.here is None:
        return
    folders = kept.here.parents
    own = folders[min(len(kept.file), len(folders)) - 1]
    for name in _under(kept.root, names):
        if _text(own.joinpath(*name)) != _text(copy.joinpath(*kept.root, *name)):
            yield "/".join(name)


def _text(path: Path) -> bytes | None:
    try:
        return path.read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return None


def _take(config: Config, kept: _Kept, copy: Path, names: list[Parts], scratch: Path) -> None:
    place, _, name = kept.reference.rpartition(":")
    is_file, inside = place.endswith(".py"), _under(kept.root, names)
    top = target = scratch.joinpath(*kept.root or ["project"])
    if kept.root and ("__init__.py",) in inside:
        # The copy of a package lacks the package's own name.
        parts = PurePosixPath(place.replace("\\", "/")).parts[: -len(kept.file)] if is_file else ()
        target = top / (parts[-1] if parts else place.partition(".")[0] or "package")
    for file in inside:
        target.joinpath(*file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copy.joinpath(*kept.root, *file), target.joinpath(*file))
    if is_file:
        section, key = kept.key.split(".")
        vars(getattr(config, section))[key] = f"{target.joinpath(*kept.file).as_posix()}:{name}"
    elif not kept.root:
        depth = place.count(".") + 1 + (kept.file[-1] == "__init__.py")
        sys.path.insert(0, str(top.joinpath(*kept.file[:-depth])))
    # First, or the project's own packages and neighbours would be imported in their place.
    sys.path.insert(0, str(top))
    if is_file and ("__init__.py" not in {file[-1] for file in inside if file[:-1] == kept.file[:-1]}):
        sys.path.insert(0, str(target.joinpath(*kept.file[:-1])))
