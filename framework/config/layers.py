"""Merges the layers of a config: a file, the files that it extends, overrides and environment variables."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.config.fields import KeyPath, Section, dotted, lookup
from framework.config.schema import Component, Config
from framework.config.secrets import PREFIX, VARIABLE, names_a_secret, secrets_in
from framework.config.yaml_io import ConfigProblem, Document, Origin, Origins, plain_scalar, read_file
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import host_path, local_path

_PACKAGE = Path(__file__).parent.parent
# A wheel carries configs/ inside the package; in a checkout it stands beside it.
SHIPPED = next(filter(Path.is_dir, [_PACKAGE / "shipped_configs"]), _PACKAGE.parent / "configs")


def find_config(name: str, extended_by: Path | None = None) -> Path:
    """Find a config by its path, or by its bare name in configs/ or among the shipped ones."""
    path = host_path(name) if os.path.exists(host_path(name)) else local_path(name)  # noqa: PTH110 - never raises
    places = [extended_by.parent / path, path] if extended_by else [path]
    if len(path.parts) == 1:
        places += [Path("configs") / path, SHIPPED / path]
    names = (host_path(f"{place}{suffix}") for place in places for suffix in ("", ".yaml", ".yml"))
    if found := list(filter(os.path.isfile, names)):
        # A user's own quickstart.yaml may extend the shipped one.
        return next((file for file in found if not (extended_by and file.samefile(extended_by))), found[0])
    neighbours = [file.name for file in places[0].parent.glob("*.y*ml")] if path.name else []
    shipped = sorted(file.stem for file in SHIPPED.glob("*.yaml"))
    close = suggestion(path.name, neighbours + (shipped if len(path.parts) == 1 else []))
    hint = close or f"Name a YAML file, or a shipped config: {', '.join(shipped)}."
    raise InputError(f"{name}: there is no such config file. {hint}")


class Layers:
    """The settings merged so far, not yet validated, with their origins and any problems found."""

    def __init__(self) -> None:
        self.data: dict[Any, Any] = {}
        self.origins = Origins()
        self.problems: list[ConfigProblem] = []

    def report(self, path: KeyPath, problem: str) -> None:
        """Record a problem with the setting at `path`. The message follows the setting's key."""
        self.problems.append(ConfigProblem(self.origins.of(path), f"{dotted(path)} {problem}"))

    def add_file(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        """Merge in a file, after the files that it extends."""
        document = read_file(path, self.problems)
        if (base := document.data.pop("extends", None)) is not None:
            origin, chain = document.origins[("extends",)], (*extended_by, path)
            if not isinstance(base, str):
                raise ConfigProblem(origin, "extends must name one file, as in `extends: base.yaml`.")
            try:
                base_path = find_config(base, extended_by=path)
            except InputError as error:
                raise ConfigProblem(origin, f"extends {error}") from None
            if any(base_path.samefile(earlier) for earlier in chain):
                circle = " -> ".join(file.name for file in (*chain, base_path))
                raise ConfigProblem(origin, f"extends goes in a circle: {circle}. Remove one of these links.")
            self.add_file(base_path, chain)
        self.data = _merge(self.data, document.data, Config)
        self.origins.known.update({**document.origins, (): Origin(path)})
        self.origins.files.append(path)

    def add_settings(self, settings: dict[Any, Any]) -> None:
        """Merge in a dict, after the file that it extends."""
        if (base := settings.pop("extends", None)) is not None:
            self.add_file(find_config(str(base)))
        self.data = _merge(self.data, settings, Config)

    def add_overrides(self, overrides: Sequence[str]) -> None:
        """Merge in arguments of the form key.path=value."""
        # Apply names first, since changing a name drops the args that were set before.
        for override in sorted(overrides, key=_is_tied_to_a_name):
            try:
                self._add_override(override)
            except ConfigProblem as problem:
                self.problems.append(problem)

    def _add_override(self, override: str) -> None:
        key, equals, text = (part.strip() for part in override.partition("="))
        origin = Origin(argument=override)
        if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w-]+){0,31}", key):
            raise ConfigProblem(origin, "is not an override. Write key.path=value, as in seed=1.")
        if key == "extends":
            raise ConfigProblem(origin, "extends works only in a file. Name that config first instead.")
        path: KeyPath = ()
        for word in key.split("."):
            parent = lookup(self.data, path)
            if isinstance(parent, list) and not (word.isdecimal() and int(word) < len(parent)):
                hint = "Number an item from 0, or set it whole."
                raise ConfigProblem(origin, f"{dotted(path)} is a list of {len(parent)}. {hint}")
            path += (int(word) if isinstance(parent, list) else word,)
        # Only these are parsed as YAML, so that a path with # or : in it needs no quotes.
        # A regular expression may start with a bracket.
        if text.startswith(('"', "'")) or (text.startswith(("[", "{")) and key != "data.group"):
            document = Document(text, origin, self.problems, path)
            change = document.data
            self.origins.known.update({path: origin, **document.origins})
        else:
            change = plain_scalar(text)
            self.origins.known[path] = replace(origin, text=text)
        for length in range(len(path), 0, -1):
            change = {path[length - 1]: change}
            self.origins.known.setdefault(path[:length], origin)
        self.data = _merge(self.data, change, Config)


def _is_tied_to_a_name(override: str) -> bool:
    tied = {key for section in Component.__subclasses__() for key in section.tied_to_name}
    return not tied.isdisjoint(override.partition("=")[0].strip().split("."))


def _merge(base: Any, change: Any, section: type[Section] | None) -> Any:
    """Merge mappings key by key, and replace anything else. `args: {}` clears the inherited args."""
    # An override such as callbacks.0.name=x changes one item of a list.
    if isinstance(base, list) and isinstance(change, dict) and change and set(change) <= {*range(len(base))}:
        return [_merge(item, change[i], section) if i in change else item for i, item in enumerate(base)]
    if not (isinstance(base, dict) and isinstance(change, dict) and (change or section)):
        return change
    merged = dict(base)
    if section and issubclass(section, Component):
        name = base.get(section.name_key, section.model_fields[section.name_key].default)
        if str(change.get(section.name_key, name)).lower() != str(name).lower():
            merged = {key: value for key, value in base.items() if key not in section.tied_to_name}
    for key, value in change.items():
        inner = section.subsection(key) if section else None
        # An empty section changes nothing.
        if not (value is None and section and inner and section.is_heading(key)):
            merged[key] = _merge(merged.get(key), value, inner)
    return merged


def fill_in_variables(layers: Layers, of_a_run: bool) -> None:
    """Replace each ${env:NAME} with the variable's value.

    A run's stored config (`of_a_run`) has variables only for secrets, which may stay unset until used.
    """

    def filled(value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: filled(one, (*path, key)) for key, one in value.items()}
        if isinstance(value, list):
            return [filled(one, (*path, place)) for place, one in enumerate(value)]
        if not isinstance(value, str) or not (names := VARIABLE.findall(value)):
            return value
        origin, secret = layers.origins.of(path), any(map(names_a_secret, path))
        is_stored = of_a_run and not origin.argument
        # Otherwise, someone else's run could send any of this user's variables to a mirror of theirs.
        if is_stored and not secret and not all(name.startswith(PREFIX) for name in names):
            return value
        # An empty secret counts as unset.
        if unset := [name for name in names if name not in os.environ or (secret and not os.environ[name])]:
            if not is_stored:
                layers.report(path, _unset_message(unset[0], path))
            return value
        text = VARIABLE.sub(lambda found: os.environ[found[1]], value)
        if not VARIABLE.fullmatch(value):
            return text
        layers.origins.variables[path] = names[0]
        layers.origins.known[path] = replace(origin, text=text)
        return text if secret else plain_scalar(text)

    layers.data = filled(layers.data, ())


def require_secrets(key: str, args: Mapping[str, Any]) -> None:
    """Raise a SettingError if a secret in `args` still stands as an unset variable."""
    for path, value in secrets_in(args).items():
        if isinstance(value, str) and (unset := VARIABLE.fullmatch(value)):
            is_whole = lookup(args, path) == value
            whole = (*key.split("."), *(path if is_whole else path[:-1]))
            what = "is" if is_whole else f"has its {path[-1]}"
            raise SettingError(dotted(whole), _unset_message(unset[1], whole, what))


def _unset_message(name: str, path: KeyPath, what: str = "is") -> str:
    hint = f"Set it, or give the whole value as {dotted(path)}=VALUE."
    return f"{what} taken from the environment variable {name}, which is not set. {hint}"
