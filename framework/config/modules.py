"""Imports a user's file or module so that its neighbours, and spawned workers, get the same one."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from framework.host.errors import SettingError
from framework.host.paths import host_path, with_room

# For the names of a file's neighbours. Not more, as `..` does not work from a prefixed `__file__`.
_ROOM = 48


def import_module(key: str, name: str) -> ModuleType:
    # The `crosstrain` command, unlike `python train.py`, starts without the working folder on the path.
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SettingError(key, f"names the module {name}, which can't be found. Check the name.") from None


def file_of_module(name: str) -> Path | None:
    """Where importing would find it. None of it is run, nor of the packages around it."""
    top, *inner = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [*sys.path, str(Path.cwd())])
    # The second finds what an editable install has hooked in.
    spec = spec or (None if top in sys.modules else importlib.util.find_spec(top))
    if spec is None:
        return None
    places = [host_path(one).joinpath(*inner) for one in spec.submodule_search_locations or ()]
    files = (
        [file for one in places for file in (one.with_name(f"{one.name}.py"), one / "__init__.py")]
        if inner
        else []
    )
    files += [host_path(spec.origin)] if spec.origin and not inner else []
    return next(filter(os.path.isfile, files), None)


def import_file(key: str, path: Path) -> ModuleType:
    """Import a file under its own name where that is free, so that its neighbours get the same module."""
    top, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top, parts = top.parent, [top.name, *parts]
    # Spawned workers inherit sys.path, so they find the file and its neighbours too.
    for folder in path.parent, top, Path.cwd():
        _add_to_path(folder, len(str(path)) - len(str(folder)) if path.is_relative_to(folder) else 0)
    importlib.invalidate_caches()
    if top == path.parent:
        _check_neighbours(key, path, {path})
    if _is_found_in(top, parts[0]):
        return importlib.import_module(".".join(parts))
    return _import_under_another_name(path)


def _check_neighbours(key: str, path: Path, seen: set[Path]) -> None:
    """Refuse an import that would get another module than the neighbour of that name."""
    for name in _imported_names(path):
        files = path.with_name(f"{name}.py"), path.parent / name / "__init__.py"
        neighbour = next(filter(Path.is_file, files), None)
        if neighbour is None or neighbour in seen:
            continue
        seen.add(neighbour)
        if not _is_found_in(path.parent, name):
            other = getattr(importlib.util.find_spec(name), "origin", None) or "another module"
            problem = f"leads to {path}, whose `import {name}` would get {other}, not {neighbour}"
            raise SettingError(key, f"{problem}. Rename that neighbour.")
        if neighbour == files[0]:
            _check_neighbours(key, neighbour, seen)


def _imported_names(path: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # the import itself reports it
        return []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    # An installed Crosstrain may be run inside a checkout of it.
    return sorted({name.partition(".")[0] for name in names} - {"framework", "__main__"})


def _is_found_in(folder: Path, name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except ValueError:
        return False
    expected = folder / f"{name}.py", folder / name / "__init__.py"
    return bool(spec and spec.origin and host_path(spec.origin).resolve() in [f.resolve() for f in expected])


def _import_under_another_name(path: Path) -> ModuleType:
    import cloudpickle

    name = f"crosstrain_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        # No worker could import this name, so the code itself is sent.
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def _add_to_path(folder: Path, room: int = 0) -> None:
    # Last, so that a user's queue.py can't take the place of the one that torch imports.
    if (entry := with_room(folder, max(room, _ROOM))) not in sys.path:
        sys.path.append(entry)
