"""Lays a file over the one that it extends, and the overrides over both."""

import os
import re
from pathlib import Path
from typing import Any

from framework.config.components import Component
from framework.config.document import Document, UnreadableError
from framework.config.encoding import read_text
from framework.config.origins import Fault, Origin, Origins
from framework.config.scalars import plain_scalar
from framework.config.schema import Config
from framework.config.section import KeyPath, Section, dotted, lookup
from framework.host.errors import InputError, suggestion
from framework.host.files import local_path
from framework.host.paths import host_path

_PACKAGE = Path(__file__).parent.parent
# A wheel carries configs/ inside the package; in a checkout it stands beside it.
SHIPPED = next(filter(Path.is_dir, [_PACKAGE / "shipped_configs"]), _PACKAGE.parent / "configs")


def find_config(name: str, extended_by: Path | None = None) -> Path:
    """A file by its path, or a config in configs/ or in the package by its bare name."""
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
    def __init__(self) -> None:
        self.data: dict[Any, Any] = {}
        self.origins = Origins()
        self.faults: list[Fault] = []

    def add_file(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        document = Document(read_text(path), Origin(path), self.faults)
        data = {} if document.data is None else document.data
        if not isinstance(data, dict):
            raise self._stop(Origin(path, 1), "must hold settings, as lines of `key: value`.")
        if (base := data.pop("extends", None)) is not None:
            origin, chain = document.origins[("extends",)], (*extended_by, path)
            if not isinstance(base, str):
                raise self._stop(origin, "extends must name one file, as in `extends: base.yaml`.")
            try:
                base_path = find_config(base, extended_by=path)
            except InputError as error:
                raise self._stop(origin, f"extends {error}") from None
            if any(base_path.samefile(earlier) for earlier in chain):
                circle = " -> ".join(file.name for file in (*chain, base_path))
                raise self._stop(origin, f"extends goes in a circle: {circle}. Remove one of these links.")
            self.add_file(base_path, chain)
        self.data = _merge(self.data, data, Config)
        self.origins.known.update({**document.origins, (): Origin(path)})
        self.origins.files.append(path)

    def add_overrides(self, overrides: tuple[str, ...]) -> None:
        # Names first, or a new name would drop the args that an earlier override gave it.
        for path, change, origin in filter(None, map(self._parse, sorted(overrides, key=_follows_a_name))):
            for length in range(len(path), 0, -1):
                change = {path[length - 1]: change}
                self.origins.known.setdefault(path[:length], origin)
            self.data = _merge(self.data, change, Config)

    def _parse(self, override: str) -> tuple[KeyPath, Any, Origin] | None:
        key, equals, text = (part.strip() for part in override.partition("="))
        origin = Origin(argument=override)
        if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w-]+){0,31}", key):
            self.faults.append(Fault(origin, "is not an override. Write key.path=value, as in seed=1."))
            return None
        if key == "extends":
            self.faults.append(Fault(origin, "extends works only in a file. Name that config first instead."))
            return None
        path: KeyPath = ()
        for word in key.split("."):
            holder = lookup(self.data, path)
            if isinstance(holder, list) and not (word.isdecimal() and int(word) < len(holder)):
                problem = (
                    f"{dotted(path)} is a list of {len(holder)}. Number an item from 0, or set it whole."
                )
                self.faults.append(Fault(origin, problem))
                return None
            path += (int(word) if isinstance(holder, list) else word,)
        # Other values are taken whole, so that a path with # or : in it needs no quotes.
        if not text.startswith(("[", "{", '"', "'")):
            self.origins.known[path] = Origin(argument=override, text=text)
            return path, plain_scalar(text), origin
        try:
            document = Document(text, origin, self.faults, path)
        except UnreadableError:
            return None
        self.origins.known.update({path: origin, **document.origins})
        return path, document.data, origin

    def _stop(self, origin: Origin, message: str) -> UnreadableError:
        self.faults.append(Fault(origin, message))
        return UnreadableError()


def _follows_a_name(override: str) -> bool:
    tied = {key for section in Component.__subclasses__() for key in section.tied_to_name}
    return not tied.isdisjoint(override.partition("=")[0].strip().split("."))


def _merge(base: Any, change: Any, section: type[Section] | None) -> Any:
    """Mappings merge key by key; anything else is replaced, and so are `args` by {}."""
    if (
        isinstance(base, list)
        and isinstance(change, dict)
        and change
        and set(change) <= set(range(len(base)))
    ):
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
        # An empty heading changes nothing.
        if not (value is None and section and inner and section.is_heading(key)):
            merged[key] = _merge(merged.get(key), value, inner)
    return merged
