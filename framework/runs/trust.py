"""Decides whether the code that a run folder holds or names may be run.

A digest of that code is remembered. So a run may move, and one that comes back changed is asked for again.
"""

import hashlib
import inspect
import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from framework.config.fields import dotted, lookup
from framework.config.imports import file_of_module, import_callable, locate_callable
from framework.config.load import JUDGE, callables_in, read_layers
from framework.host.errors import InputError, SettingError, is_users_file
from framework.host.files import default_cache, host_path, latest_version, local_path, read_latest
from framework.report.run_files import RECORD, SWEEP_RECORD

CONFIG, IN_PROJECT = "config.yaml", ".crosstrain"
_CODE = (".py", ".pyc", ".pyd", ".so")


def run_around(file: Path) -> Path | None:
    return next(filter(_is_run, file.resolve().parents), None)


def check_config(file: Path, trust: bool, given: Collection[str]) -> None:
    """Refuses the code that it takes from someone else's run or sweep, as by extending a config there."""
    layers = read_layers(file)
    named = {dotted(path): layers.origins.of(path).file for path in callables_in(layers.data)}
    for source in dict.fromkeys([*filter(None, named.values()), *[file] * trust]):
        keys = [key for key, one in named.items() if one == source]
        is_best = (source.parent / SWEEP_RECORD).is_file()
        if folder := run_around(source) or (source.parent if is_best else None):
            RunsCode(folder, source).allow(trust, keys, given)


def _is_run(folder: Path) -> bool:
    """Other programs have files of that name too."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads(read_latest(folder / RECORD)).keys() >= {"settings", "starts"})
    return False


class RunsCode:
    def __init__(self, folder: Path, file: Path | None = None) -> None:
        """`file` is a config in the folder, if not the run's own."""
        self._folder, self._file = folder, file or latest_version(folder / CONFIG)
        self._settings = read_layers(self._file).data
        self._named = {path: name for path, name in callables_in(self._settings).items() if name != JUDGE}

    @property
    def is_trusted(self) -> bool:
        return not self._named or any((place / self._digest).exists() for place in _places())

    def remember(self) -> None:
        for place in _places() if self._named else ():
            # The next command then asks for --trust.
            with suppress(OSError):
                place.mkdir(parents=True, exist_ok=True)
                (place / ".gitignore").write_text("*\n")
                (place / self._digest).touch()

    def allow(self, trust: bool, keys: Collection[str] | None = None, given: Collection[str] = ()) -> bool:
        """Whether all of it may run; if not, it names only the project's own code.

        `keys` are the settings whose callables will be called, and `given` those that the user has set.
        """
        if trust:
            self.remember()
        if trust or self.is_trusted:
            return True
        named = {dotted(path): name for path, name in self._named.items()}
        used = {
            key: name for key, name in named.items() if (keys is None or key in keys) and key not in given
        }
        if foreign := [f"  {key}: {name}" for key, name in used.items() if not self._is_own(key, name)]:
            cure = "If you trust its author, pass --trust once to train, evaluate, predict or export."
            lines = [f"{self._folder}: would run code that is not this project's.", *foreign, cure]
            raise InputError("\n".join(lines))
        return False

    def _is_own(self, key: str, reference: str) -> bool:
        try:
            reference = locate_callable(key, reference, self._file.parent)
        except SettingError:
            return False
        place = reference.rpartition(":")[0]
        file = local_path(place) if place.endswith(".py") else file_of_module(place)
        if not (file and _is_projects(file)):
            return False
        # The project's file may only import it, as it may os.system.
        found = import_callable(key, reference)
        with suppress(TypeError, OSError):
            return _is_projects(Path(inspect.getfile(inspect.unwrap(getattr(found, "func", found)))))
        return False

    @cached_property
    def _digest(self) -> str:
        """Of the arguments too: they decide what a library's callable does."""
        calls = [
            (dotted(path), name, lookup(self._settings, (*path[:-1], "args")))
            for path, name in self._named.items()
        ]
        digest = hashlib.sha256(json.dumps(calls, default=str).encode())
        for file in sorted(self._folder.rglob("*"), key=Path.as_posix):
            # A link to a folder is not entered, so it counts by its name.
            if (is_code := file.suffix in _CODE and file.is_file()) or file.is_symlink():
                content = file.read_bytes().replace(b"\r\n", b"\n") if is_code else b""
                name = file.relative_to(self._folder).as_posix()
                digest.update(json.dumps([name, hashlib.sha256(content).hexdigest()]).encode())
        return digest.hexdigest()


def _is_projects(file: Path) -> bool:
    file = file.resolve()
    is_here = file.is_relative_to(host_path(".").resolve()) and file.is_file()
    return is_here and is_users_file(str(file)) and run_around(file) is None


def _places() -> list[Path]:
    """A container and its host have two homes, but share the project."""
    is_shared = Path("docker-compose.yml").is_file() and run_around(Path("docker-compose.yml")) is None
    return [default_cache() / "trusted", *[Path(IN_PROJECT, "trusted")] * is_shared]
