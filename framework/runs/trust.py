"""Decides whether the code that a run folder holds or names may be run. It imports no torch.

`--trust` stores a digest of that code. So a trusted run may move, but if its code changes, it needs the
flag again.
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
from framework.config.schema import names_an_object
from framework.host.errors import InputError, SettingError, is_users_file
from framework.host.files import default_cache, host_path, latest_version, local_path, read_latest
from framework.report.run_files import RECORD, SWEEP_RECORD

_CODE_SUFFIXES = (".py", ".pyc", ".pyd", ".so")


def check_config(file: Path, trust: bool, overridden: Collection[str]) -> None:
    """Refuse code that a config takes from an untrusted run or sweep, as by extending a config there."""
    layers = read_layers(file)
    origins = {dotted(path): layers.origins.of(path).file for path in callables_in(layers.data)}
    for origin in dict.fromkeys([*filter(None, origins.values()), *[file] * trust]):
        keys = [key for key in origins if origins[key] == origin]
        is_in_sweep = (origin.parent / SWEEP_RECORD).is_file()
        if folder := enclosing_run(origin) or (origin.parent if is_in_sweep else None):
            RunCode(folder, origin).check(trust, keys, overridden)


def enclosing_run(file: Path) -> Path | None:
    """The run folder that contains `file`, at any depth."""
    return next(filter(_is_run, file.resolve().parents), None)


def _is_run(folder: Path) -> bool:
    # Other programs write a run.json too.
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads(read_latest(folder / RECORD)).keys() >= {"settings", "starts"})
    return False


class RunCode:
    """The code in a run or sweep folder, and the callables that a config there names."""

    def __init__(self, folder: Path, file: Path | None = None) -> None:
        """`file` is that config; by default, the run's own."""
        self._folder = folder
        self._file = file or latest_version(folder / "config.yaml")
        self._settings = read_layers(self._file).data
        named = callables_in(self._settings).items()
        self._callables = {path: name for path, name in named if name != JUDGE and not names_an_object(name)}

    @property
    def is_trusted(self) -> bool:
        return not self._callables or any((store / self._digest).exists() for store in _trust_stores())

    def remember(self) -> None:
        """Trust this code from now on."""
        for store in _trust_stores() if self._callables else ():
            # If this fails, the next command asks for --trust.
            with suppress(OSError):
                store.mkdir(parents=True, exist_ok=True)
                (store / ".gitignore").write_text("*\n")
                (store / self._digest).touch()

    def check(self, trust: bool, keys: Collection[str] | None, overridden: Collection[str]) -> bool:
        """Return True if the code is trusted, and False if only the project's own is needed. Else raise.

        keys: the settings whose callables will be called, or None for all.
        overridden: the settings that the user has replaced.
        """
        if trust:
            self.remember()
        if trust or self.is_trusted:
            return True
        foreign = []
        for path, name in self._callables.items():
            key = dotted(path)
            if (keys is None or key in keys) and key not in overridden and not self._is_in_project(key, name):
                foreign.append(f"  {key}: {name}")
        if foreign:
            hint = "If you trust its author, pass --trust once to train, evaluate, predict or export."
            lines = [f"{self._folder}: would run code that is not this project's.", *foreign, hint]
            raise InputError("\n".join(lines))
        return False

    def _is_in_project(self, key: str, reference: str) -> bool:
        try:
            reference = locate_callable(key, reference, self._file.parent)
        except SettingError:
            return False
        module = reference.rpartition(":")[0]
        file = local_path(module) if module.endswith(".py") else file_of_module(module)
        if not (file and _is_project_file(file)):
            return False
        # The project's file may only import the callable, as it may os.system.
        found = import_callable(key, reference)
        with suppress(TypeError, OSError):
            return _is_project_file(Path(inspect.getfile(inspect.unwrap(getattr(found, "func", found)))))
        return False

    @cached_property
    def _digest(self) -> str:
        # The arguments count too: they decide what a library's callable does.
        calls = [
            (dotted(path), name, lookup(self._settings, (*path[:-1], "args")))
            for path, name in self._callables.items()
        ]
        given = (lookup(self._settings, ("data", key)) for key in ("collate_args", "batch_sampler_args"))
        calls += filter(None, given)
        digest = hashlib.sha256(json.dumps(calls, default=str).encode())
        for file in sorted(self._folder.rglob("*"), key=Path.as_posix):
            # A link to a folder is not followed, so it counts by its name.
            if (is_code := file.suffix in _CODE_SUFFIXES and file.is_file()) or file.is_symlink():
                content = file.read_bytes().replace(b"\r\n", b"\n") if is_code else b""
                name = file.relative_to(self._folder).as_posix()
                digest.update(json.dumps([name, hashlib.sha256(content).hexdigest()]).encode())
        return digest.hexdigest()


def _is_project_file(file: Path) -> bool:
    file = file.resolve()
    is_here = file.is_relative_to(host_path(".").resolve()) and file.is_file()
    return is_here and is_users_file(str(file)) and enclosing_run(file) is None


def _trust_stores() -> list[Path]:
    """The folders for digests. A container and its host have two homes, so the project gets one too."""
    compose = Path("docker-compose.yml")
    is_shared = compose.is_file() and enclosing_run(compose) is None
    return [default_cache() / "trusted", *[Path(".crosstrain", "trusted")] * is_shared]
