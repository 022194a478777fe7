"""From a file and overrides to a checked Config, or to one error that lists every fault."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from framework.config.document import UnreadableError
from framework.config.explain import explain
from framework.config.layers import Layers, find_config
from framework.config.origins import Fault
from framework.config.references import locate
from framework.config.schema import Config
from framework.config.secrets import hide_secrets
from framework.config.section import KeyPath, dotted, lookup
from framework.config.variables import fill_in_variables
from framework.host.errors import InputError, SettingError
from framework.host.files import is_foreign
from framework.host.system import os_name
from framework.host.windows_names import why_refused

DEFAULT_CONFIG = "configs/config.yaml"


def load_config(path: str | os.PathLike[str] = DEFAULT_CONFIG, *overrides: str) -> Config:
    """Read a YAML file, or a shipped config by its name, and apply `key.path=value` overrides.

    Raises a ValueError that lists every fault, each with its place and cure.
    """
    return _checked(read_layers(path), overrides, for_this_system=True)[0]


def load_for_any_system(
    path: str, *overrides: str, of_a_run: bool = False
) -> tuple[Config, dict[KeyPath, Fault]]:
    """A config whose paths may be another system's, and the callables that were not found on this one."""
    return _checked(read_layers(path), overrides, for_this_system=False, of_a_run=of_a_run)


def config_loader(path: str) -> Callable[[Sequence[str]], Config]:
    """`load_config` for many lists of overrides. The file is read now, so later edits change nothing."""
    layers = read_layers(path)
    return lambda overrides: _checked(copy.deepcopy(layers), tuple(overrides), for_this_system=True)[0]


def read_layers(path: str | os.PathLike[str]) -> Layers:
    layers = Layers()
    try:
        layers.add_file(find_config(os.fspath(path)))
    except UnreadableError:
        raise _listing(layers.faults) from None
    return layers


def _checked(
    layers: Layers, overrides: tuple[str, ...], for_this_system: bool, of_a_run: bool = False
) -> tuple[Config, dict[KeyPath, Fault]]:
    layers.add_overrides(overrides)
    fill_in_variables(layers, of_a_run)
    hide_secrets(layers.data)
    missing = _locate_callables(layers)
    if for_this_system:
        _check_folders(layers)
    config = _validate(layers) if for_this_system else _validate_but_for_names(layers)
    if config is None or layers.faults or (missing and for_this_system):
        raise _listing([*missing.values(), *layers.faults])
    config._origins = layers.origins
    return config, missing


def _listing(faults: list[Fault]) -> InputError:
    in_order = sorted(faults, key=lambda f: (not f.origin.file, str(f.origin.file), f.origin.line))
    return InputError("\n".join(dict.fromkeys(map(str, in_order))))


@contextmanager
def placing_faults(config: Config) -> Iterator[None]:
    """Give the file and line to a wrong setting that is found only as a run starts."""
    hide_secrets(config.model_dump())
    try:
        yield
    except SettingError as error:
        path = tuple(int(key) if key.isdecimal() else key for key in error.key.split("."))
        raise InputError(str(Fault(config._origins.of(path), str(error)))) from None


def _validate(layers: Layers) -> Config | None:
    try:
        return Config.model_validate(layers.data)
    except ValidationError as failure:
        errors = failure.errors()
    # A number where text belongs, such as a folder named 2024, is the text as typed.
    numbers = [e["loc"] for e in errors if e["type"] == "string_type" and type(e["input"]) in (int, float)]
    for path in numbers:
        _put(layers.data, path, layers.origins.of(path).text or str(lookup(layers.data, path)))
    if numbers:
        return _validate(layers)
    layers.faults += [Fault(layers.origins.of(e["loc"]), explain(e, layers.data)) for e in errors]
    return None


def _validate_but_for_names(layers: Layers) -> Config | None:
    """On Windows the schema refuses a folder that can't be made, which would hide every later finding."""
    folders = {path: lookup(layers.data, path) for path in (("data", "cache_dir"), ("run", "dir"))}
    refused = {path: text for path, text in folders.items() if isinstance(text, str) and why_refused(text)}
    for path in refused:
        _put(layers.data, path, None)
    if config := _validate(layers):
        for (section, key), text in refused.items():
            vars(getattr(config, section))[key] = text
    return config


def callables_in(data: dict[Any, Any]) -> dict[KeyPath, str]:
    """The settings that name a file's or a module's callable."""
    paths: list[KeyPath] = [("data", "source"), ("data", "sampler"), ("data", "collate"), ("model", "name")]
    paths += [("task", "name"), ("training", "optimizer", "name")]
    for path in ("callbacks",), ("data", "augment", "transforms"):
        listed = lookup(data, path)
        paths += [(*path, i, "name") for i in range(len(listed) if isinstance(listed, list) else 0)]
    return {path: name for path in paths if isinstance(name := lookup(data, path), str) and ":" in name}


def _locate_callables(layers: Layers) -> dict[KeyPath, Fault]:
    """Returns the faults of those that were not found."""
    missing = {}
    for path, reference in callables_in(layers.data).items():
        origin = layers.origins.of(path)
        config_file = origin.file or layers.origins.of(()).file
        try:
            _put(layers.data, path, locate(dotted(path), reference, config_file and config_file.parent))
        except SettingError as error:
            missing[path] = Fault(origin, str(error))
    return missing


def _check_folders(layers: Layers) -> None:
    own_root = ("training", "platform_settings", os_name(), "data_root")
    root = own_root if lookup(layers.data, own_root) else ("data", "root")
    for path in root, ("data", "cache_dir"), ("run", "dir"):
        folder = lookup(layers.data, path)
        if isinstance(folder, str) and is_foreign(folder):
            cure = "Give a relative path, or one of this system."
            if path == root:
                cure = "Put it in training.platform_settings.windows.data_root."
            problem = f"{dotted(path)} is the Windows path {folder}, but this is {os_name()}. {cure}"
            layers.faults.append(Fault(layers.origins.of(path), problem))


def _put(data: dict[Any, Any], path: KeyPath, value: Any) -> None:
    lookup(data, path[:-1])[path[-1]] = value
