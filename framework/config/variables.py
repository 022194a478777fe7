"""Fills in ${env:NAME}."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framework.config.layers import Layers
from framework.config.origins import Fault
from framework.config.scalars import plain_scalar
from framework.config.secrets import PREFIX, VARIABLE, names_a_secret, secrets_in
from framework.config.section import KeyPath, dotted, lookup
from framework.host.errors import SettingError


def fill_in_variables(layers: Layers, of_a_run: bool) -> None:
    """A run's own file has variables only for secrets, and those may stay unset until they are needed."""

    def filled(value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: filled(one, (*path, key)) for key, one in value.items()}
        if isinstance(value, list):
            return [filled(one, (*path, place)) for place, one in enumerate(value)]
        if not isinstance(value, str) or not (names := VARIABLE.findall(value)):
            return value
        origin, secret = layers.origins.of(path), any(map(names_a_secret, path))
        is_stored = of_a_run and not origin.argument
        # Or someone else's run could have any variable sent to a mirror of theirs.
        if is_stored and not secret and not all(name.startswith(PREFIX) for name in names):
            return value
        if unset := [
            name for name in names if not os.environ.get(name, "") and (secret or name not in os.environ)
        ]:
            layers.faults += [] if is_stored else [Fault(origin, f"{dotted(path)} {_needs(unset[0], path)}")]
            return value
        text = VARIABLE.sub(lambda found: os.environ[found[1]], value)
        if not VARIABLE.fullmatch(value):
            return text
        layers.origins.variables[path] = names[0]
        layers.origins.known[path] = replace(origin, text=text)
        return text if secret else plain_scalar(text)

    layers.data = filled(layers.data, ())


def require_secrets(key: str, args: Mapping[str, Any]) -> None:
    """Those in the `args` at `key`."""
    for path, value in secrets_in(args).items():
        if isinstance(value, str) and (unset := VARIABLE.fullmatch(value)):
            is_whole = lookup(args, path) == value
            whole = (*key.split("."), *(path if is_whole else path[:-1]))
            raise SettingError(
                dotted(whole), _needs(unset[1], whole, "is" if is_whole else f"has its {path[-1]}")
            )


def _needs(name: str, path: KeyPath, what: str = "is") -> str:
    cure = f"Set it, or give the whole value as {dotted(path)}=VALUE."
    return f"{what} taken from the environment variable {name}, which is not set. {cure}"
