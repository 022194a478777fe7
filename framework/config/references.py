"""Callables that a config names, as path/to/file.py:callable or package.module:callable."""

import importlib.machinery
import importlib.util
import inspect
import logging
import os
import re
import symtable
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from framework.config.components import BUILT_IN_CALLBACKS, CALLABLE
from framework.config.modules import import_file, import_module
from framework.config.variables import require_secrets
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path
from framework.host.paths import host_path

log = logging.getLogger("crosstrain")


def locate(key: str, reference: str, config_folder: Path | None = None) -> str:
    """Check a reference without running any of it, and return it as seen from the working folder."""
    place, _, name = reference.rpartition(":")
    is_file = place.lower().endswith(".py")
    if not all(part.isidentifier() for part in (name if is_file else f"{place}.{name}").split(".")):
        raise SettingError(key, f"can't be {reference}. Write {CALLABLE}.")
    if not is_file:
        top = place.partition(".")[0]
        beside_us = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
        if not (top in sys.modules or beside_us or importlib.util.find_spec(top)):
            cure = f"Install it, or name a file, as in {place.replace('.', '/')}.py:{name}."
            raise SettingError(key, f"names the module {top}, which can't be found. {cure}")
        return reference
    # Windows finds NET.PY for net.py, but Python imports only the second.
    file = _find_file(key, f"{place[:-3]}.py", name.partition(".")[0], config_folder)
    return f"{file.as_posix()}:{name}"


def _find_file(key: str, place: str, name: str, config_folder: Path | None) -> Path:
    path = local_path(place)
    files = list(filter(os.path.isfile, [path, config_folder / path] if config_folder else [path]))
    if not files:
        cure = "Give its path from the working folder, or from the config's."
        raise SettingError(key, f"names the file {place}, which does not exist. {cure}")
    problems = {file: _why_undefined(file, name) for file in files}
    found = [file for file in files if not problems[file]]
    if not found:
        raise SettingError(key, problems[files[-1]])
    if not found[0].samefile(found[-1]):
        log.warning("%s: using %s. For the one beside the config, write %s.", key, *found)
    # The same however the config's own path was typed.
    return found[0].relative_to(Path.cwd()) if found[0].is_relative_to(Path.cwd()) else found[0]


def _why_undefined(path: Path, name: str) -> str:
    try:
        source = importlib.util.decode_source(path.read_bytes())
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()
    except (SyntaxError, ValueError, OSError) as error:
        return f"names {path}, which Python can't read: {error}. Mend that file."
    names = [s.get_name() for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global()]
    makes_names_at_run_time = re.search(r"import \*|globals\(\)|^def __getattr__", source, re.MULTILINE)
    if name in names or makes_names_at_run_time:
        return ""
    hint = suggestion(name, names) or "Define it at the top level of that file."
    return f"names {name}, which {path} does not define. {hint}"


def resolve(key: str, reference: str) -> Callable[..., Any]:
    """Import the callable that the setting `key` names."""
    place, _, name = locate(key, reference).rpartition(":")
    is_file = place.endswith(".py")
    module = import_file(key, host_path(place).resolve()) if is_file else import_module(key, place)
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


def call(key: str, function: Callable[..., Any], args: Mapping[str, Any], *leading: Any) -> Any:
    """Call `function`. Arguments that don't fit are the config's fault; other errors keep their traceback."""
    require_secrets(key if key.endswith(".args") else f"{key}.args", args)
    check_fit(key, function, args, *leading)
    return function(*leading, **args)


def check_fit(key: str, function: Callable[..., Any], args: Mapping[str, Any], *leading: Any) -> None:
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
            _check_text(key, args[name], parameter)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return None


def _check_text(key: str, text: str, parameter: inspect.Parameter) -> None:
    """In YAML 1.2, `no` and `None` are text, which Python would take as true."""
    meant = {"no": "false", "off": "false", "yes": "true", "on": "true"}.get(text.lower())
    if meant and (isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")):
        raise SettingError(key, f"gives {parameter.name} the text {text}. Write {meant}.")
    if text == "None" and not isinstance(parameter.default, str):
        log.warning("%s gives %s the text None. For no value, write null.", key, parameter.name)


def build(section: str, reference: str, args: Mapping[str, Any]) -> Any:
    """What the callable of a section returns for its `args`."""
    reference = BUILT_IN_CALLBACKS.get(reference, reference)
    return call(f"{section}.args", resolve(f"{section}.name", reference), args)
