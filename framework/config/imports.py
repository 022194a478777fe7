"""Imports and calls what a config names as file.py:name or package.module:name.

The argument `key` is always the setting that an error is reported for, such as "model.name".
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import logging
import os
import re
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config.layers import require_secrets
from framework.config.schema import BUILT_IN_CALLBACKS, CALLABLE, names_an_object
from framework.host.errors import SettingError, suggestion
from framework.host.files import host_path, local_path, long_path

log = logging.getLogger("crosstrain")

# The length that a path on sys.path leaves for the files in it. More would bring Windows' long-path prefix
# sooner, and `..` does not work in a `__file__` that has it.
_PATH_ROOM = 48

# The callables that stand for Python objects, by the key of their setting.
_objects: Mapping[str, Callable[..., Any]] = {}


@contextmanager
def using_objects(objects: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, a setting that names an <object> gets its callable from `objects`."""
    global _objects
    before, _objects = _objects, objects
    try:
        yield
    finally:
        _objects = before


def instantiate(section: str, reference: str, args: Mapping[str, Any]) -> Any:
    """Import the callable that a section such as "model" names, and call it with the section's `args`."""
    reference = BUILT_IN_CALLBACKS.get(reference, reference)
    return call_with_args(f"{section}.args", import_callable(f"{section}.name", reference), args)


def call_with_args(key: str, function: Callable[..., Any], args: Mapping[str, Any], *leading: Any) -> Any:
    """Call `function(*leading, **args)`. Unsuitable `args` are a SettingError; other errors pass through."""
    require_secrets(key if key.endswith("args") else f"{key}.args", args)
    check_signature(key, function, args, *leading)
    return function(*leading, **args)


def check_signature(key: str, function: Callable[..., Any], args: Mapping[str, Any], *leading: Any) -> None:
    """Raise a SettingError unless `function` accepts these arguments."""
    signature = signature_of(function)
    if signature is None:
        return
    try:
        signature.bind(*leading, **args)
    except TypeError as error:
        name = getattr(function, "__name__", "the callable")
        takes = list(signature.parameters)[len(leading) :]
        unknown = next((arg for arg in args if arg not in takes), "")
        hint = suggestion(unknown, takes) or f"It takes: {', '.join(takes) or 'no arguments'}."
        raise SettingError(key, f"does not fit {name}: {error}. {hint}") from None
    for name, parameter in signature.parameters.items():
        if isinstance(args.get(name), str):
            _check_string_argument(key, args[name], parameter)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return None


def _check_string_argument(key: str, text: str, parameter: inspect.Parameter) -> None:
    """Catch `no`, `off` and `None`. In YAML 1.2 they are strings, which Python takes as true."""
    meant = {"no": "false", "off": "false", "yes": "true", "on": "true"}.get(text.lower())
    if meant and (isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")):
        raise SettingError(key, f"gives {parameter.name} the text {text}. Write {meant}.")
    if text == "None" and not isinstance(parameter.default, str):
        log.warning("%s gives %s the text None. For no value, write null.", key, parameter.name)


def import_callable(key: str, reference: str) -> Callable[..., Any]:
    """Import the callable that the setting `key` names."""
    if names_an_object(reference):
        if key not in _objects:
            hint = f"Pass it again from Python, or name a callable that makes it: {key}=file.py:callable."
            raise SettingError(key, f"was a Python object ({reference}), which a run does not store. {hint}")
        return _objects[key]
    place, _, name = locate_callable(key, reference).rpartition(":")
    is_file = place.endswith(".py")
    module = _import_file(key, host_path(place).resolve()) if is_file else _import_module(key, place)
    try:
        found = reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module)) or "Check the name."
        if place == "__main__":
            hint = "Further processes don't run your script: put it in a file, and name file.py:callable."
        raise SettingError(key, f"names {name}, which {place} does not have. {hint}") from None
    if not callable(found):
        raise SettingError(key, f"names {name}, a {type(found).__name__}. Name a function or a class.")
    return found


def _import_module(key: str, name: str) -> ModuleType:
    # The `crosstrain` command, unlike `python train.py`, starts without the working folder on the path.
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SettingError(key, f"names the module {name}, which can't be found. Check the name.") from None


def _import_file(key: str, path: Path) -> ModuleType:
    """Import a file under its own name if that is free, so that files beside it get the same module."""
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
        # No worker could import this name, so pickle its code by value.
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def _check_neighbours(key: str, path: Path, seen: set[Path]) -> None:
    """Raise if `path` imports a file beside it, but another module of that name would shadow it."""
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


def _add_to_path(folder: Path, room: int = 0) -> None:
    # Append, so that a user's queue.py does not shadow the module that torch imports.
    if (entry := long_path(folder, max(room, _PATH_ROOM))) not in sys.path:
        sys.path.append(entry)


def locate_callable(key: str, reference: str, config_folder: Path | None = None) -> str:
    """Check a reference without running any code. Return it with its path from the working folder."""
    if names_an_object(reference):
        return reference
    place, _, name = reference.rpartition(":")
    is_file = place.lower().endswith(".py")
    if not all(part.isidentifier() for part in (name if is_file else f"{place}.{name}").split(".")):
        raise SettingError(key, f"can't be {reference}. Write {CALLABLE}.")
    if not is_file:
        top = place.partition(".")[0]
        in_working_folder = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
        if not (top in sys.modules or in_working_folder or importlib.util.find_spec(top)):
            hint = f"Install it, or name a file, as in {place.replace('.', '/')}.py:{name}."
            raise SettingError(key, f"names the module {top}, which can't be found. {hint}")
        return reference
    # Windows finds NET.PY for net.py, but Python imports only the second.
    file = _find_file(key, f"{place[:-3]}.py", name.partition(".")[0], config_folder)
    return f"{file.as_posix()}:{name}"


def _find_file(key: str, place: str, name: str, config_folder: Path | None) -> Path:
    path = local_path(place)
    files = list(filter(os.path.isfile, [path, config_folder / path] if config_folder else [path]))
    if not files:
        hint = "Give its path from the working folder, or from the config's."
        raise SettingError(key, f"names the file {place}, which does not exist. {hint}")
    problems = {file: _why_undefined(file, name) for file in files}
    found = [file for file in files if not problems[file]]
    if not found:
        raise SettingError(key, problems[files[-1]])
    if not found[0].samefile(found[-1]):
        log.warning("%s: using %s. For the one beside the config, write %s.", key, *found)
    # Relative where possible, so that it does not depend on how the config's own path was typed.
    return found[0].relative_to(Path.cwd()) if found[0].is_relative_to(Path.cwd()) else found[0]


def _why_undefined(path: Path, name: str) -> str:
    try:
        source = importlib.util.decode_source(path.read_bytes())
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()
    except (SyntaxError, ValueError, OSError) as error:
        return f"names {path}, which Python can't read: {error}. Fix that file."
    names = [s.get_name() for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global()]
    makes_names_at_run_time = re.search(r"import \*|globals\(\)|^def __getattr__", source, re.MULTILINE)
    if name in names or makes_names_at_run_time:
        return ""
    hint = suggestion(name, names) or "Define it at the top level of that file."
    return f"names {name}, which {path} does not define. {hint}"


def file_of_module(name: str) -> Path | None:
    """The file that importing a module would load, found without running it or its packages."""
    top, *inner = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [*sys.path, str(Path.cwd())])
    # find_spec also finds what an editable install has hooked in.
    spec = spec or (None if top in sys.modules else importlib.util.find_spec(top))
    if spec is None:
        return None
    if inner:
        places = [host_path(one).joinpath(*inner) for one in spec.submodule_search_locations or ()]
        files = [file for one in places for file in (one.with_name(f"{one.name}.py"), one / "__init__.py")]
    else:
        files = [host_path(spec.origin)] if spec.origin else []
    return next(filter(os.path.isfile, files), None)
