"""What the commands share: reading a config from the arguments, and reporting errors."""

import bdb
import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from framework.host.errors import InputError, Interrupted, RunError, describe_error
from framework.host.files import host_path, long_path
from framework.host.system import debugger_attached
from framework.scaffold.create import PACKAGE, find_project

if TYPE_CHECKING:
    from framework.config.schema import Config

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key.path=value]...",
        help="A YAML file (default: configs/config.yaml) or a name (quickstart), then overrides.",
        show_default=False,
    ),
]
_TRUST = "Run the code that the run folder holds or names. That is remembered."
Trust = Annotated[bool, typer.Option("--trust", help=_TRUST)]

# For the longest name inside framework/.
_ROOM = 80


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """The config that they name, if any, and the overrides."""
    words = list(arguments or [])
    if option := next((word for word in words if word.startswith("-")), None):
        usage = "Name the config first, then settings with no dashes: quickstart training.epochs=3"
        raise InputError(f"argument {option}: is not an option. {usage}")
    files = [word for word in words if "=" not in word or os.path.isfile(word)]  # noqa: PTH113 - never raises
    return words.pop(words.index(files[0])) if files else None, words


def choose_config(arguments: list[str] | None) -> tuple[str, list[str]]:
    """The config that they name, or else the default one, and the overrides."""
    from framework.config.load import DEFAULT_CONFIG

    name, overrides = split_arguments(arguments)
    if name is None:
        # Compose passes CONFIG from .env this way, so that overrides on the command line don't displace it.
        name = os.environ.get("CROSSTRAIN_CONFIG") or DEFAULT_CONFIG
    return name, overrides


def require_trust(name: str, overrides: list[str], trust: bool = False) -> None:
    from framework.config.layers import find_config
    from framework.runs.trust import check_config

    check_config(find_config(name), trust, [override.partition("=")[0].strip() for override in overrides])


def read_config(arguments: list[str] | None) -> tuple[str, "Config"]:
    """The name of the config that the arguments choose, and its settings."""
    from framework.config.load import load_config

    name, overrides = choose_config(arguments)
    return name, load_config(name, *overrides)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapped(**options: Any) -> None:
        try:
            command(**options)
        except KeyboardInterrupt as stop:
            number = stop.number if isinstance(stop, Interrupted) else signal.SIGINT
            print(Interrupted(number), file=sys.stderr)
            sys.exit(128 + number)
        # A user's file may call sys.exit, or parse our arguments as its own.
        except (Exception, SystemExit) as error:
            # A debugger stops only at an error that nothing has caught.
            if not isinstance(error, InputError | RunError) and debugger_attached():
                raise
            has_quit = isinstance(error, bdb.BdbQuit)
            print("Stopped from the debugger." if has_quit else describe_error(error), file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)

    return wrapped


def other_copy() -> Path | None:
    """The project around the working folder, unless its copy is what is running."""
    try:
        here = host_path(Path.cwd())
    except FileNotFoundError:  # the working folder has been removed
        return None
    project = find_project(here)
    if project is None or (project / "framework").samefile(PACKAGE):
        return None
    from framework.runs.trust import run_around

    # A run folder is data, whatever it has been made to look like.
    if run_around(project / "framework"):
        return None
    if not (project / "framework" / "__init__.py").is_file():
        raise InputError(f"{project / 'framework'}: has no __init__.py. Restore it from version control.")
    # Anybody may leave a project in a shared folder above this one, such as /tmp.
    if (project / "framework").stat().st_uid not in (here.stat().st_uid, 0) and project != here:
        cure = "To run its code, go to that folder."
        raise InputError(f"{project}: this project around the working folder is another user's. {cure}")
    return project


def hand_over(project: Path, arguments: Sequence[str]) -> None:
    """In this process, so that signals and the exit status need no passing on: Windows has no exec."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "framework"]:
        del sys.modules[name]
    # As under `python train.py`. Workers and ranks inherit it.
    sys.path.insert(0, long_path(project, _ROOM))
    import_module("framework.cli").main(arguments)
