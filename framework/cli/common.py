"""What the commands share: reading a config from the arguments, and turning errors into exit statuses."""

import bdb
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from framework.host.debugger import debugger_attached
from framework.host.errors import InputError, Interrupted, RunError, describe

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
    from framework.workflows.trust import check_config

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
            print("Stopped from the debugger." if has_quit else describe(error), file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)

    return wrapped
