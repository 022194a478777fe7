"""Where each setting was written, so that a fault can name its place."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from framework.config.secrets import names_a_secret
from framework.config.section import KeyPath
from framework.host.messages import HIDDEN, safe_to_show


@dataclass(frozen=True)
class Origin:
    file: Path | None = None
    line: int = 0
    argument: str = ""
    # The scalar as typed: a folder named 007 must not become 7.
    text: str | None = None

    def __str__(self) -> str:
        if self.argument:
            key = self.argument.partition("=")[0]
            # Also inside its value, which may not be valid YAML.
            is_secret = any(map(names_a_secret, re.findall(r"([\w-]{1,60})[\"' ]*[.=:]", self.argument)))
            return f"argument {key}={HIDDEN}" if is_secret else f"argument {self.argument}"
        return f"{self.file}:{self.line}" if self.line else str(self.file or "config")


@dataclass(frozen=True)
class Fault:
    origin: Origin
    message: str

    def __str__(self) -> str:
        return safe_to_show(f"{self.origin}: {self.message}")


@dataclass
class Origins:
    # Two configs with the same settings are equal, wherever they came from.
    known: dict[KeyPath, Origin] = field(default_factory=dict, compare=False)
    # Each comes after the one that it extends.
    files: list[Path] = field(default_factory=list, compare=False)
    # The settings that a sweep or a flag such as --no-augment has set.
    varied: set[str] = field(default_factory=set, compare=False)
    # The environment variable that a setting was taken from.
    variables: dict[KeyPath, str] = field(default_factory=dict, compare=False)

    def layer(self, key: str) -> int:
        """0 for a default, then a number for each file, and the highest for the overrides."""
        origin = self.known.get(tuple(key.split(".")), Origin())
        if origin.argument:
            return len(self.files) + 1
        return self.files.index(origin.file) + 1 if origin.file in self.files else 0

    def of(self, path: KeyPath) -> Origin:
        """The origin of a key, or of the nearest section around it that was written down."""
        around = (path[:length] for length in range(len(path), -1, -1))
        return next((self.known[key] for key in around if key in self.known), Origin())
