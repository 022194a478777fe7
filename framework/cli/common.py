"""What the commands share: parsing arguments, reporting errors, and finding a project's own framework."""

import bdb
import functools
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from framework.host.errors import InputError, Interrupted, RunError, describe_error
from framework.host.files import host_path, long_path
from framework.host.system import debugger_attached
from framework.scaffold.create import PACKAGE, find_project

ConfigArguments = Annotated[
    list[str] | None,
    Argument(
        metavar="[CONFIG] [key.path=value]...",
        help="A YAML file (default: configs/config.yaml) or a name (quickstart), then overrides.",
        show_default=False,
    ),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[key.path=value]...", help="Changes to the run's settings.", show_default=False),
]
_TRUST = "Run the code that the run folder holds or names. That is remembered."
Trust = Annotated[bool, Option("--trust", help=_TRUST)]

# The most characters that a file inside framework/ adds to the project's path.
_LONGEST_MODULE_PATH = 80


def report_errors(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command to print its error and exit: 2 for bad input, 128 + N for signal N, or else 1."""

    @functools.wraps(command)
    def wrapped(**options: Any) -> Any:
        try:
            return command(**options)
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


def choose_config(arguments: list[str] | None) -> tuple[str, list[str]]:
    """Like `split_arguments`, with the default config where none is named."""
    from framework.config.load import DEFAULT_CONFIG

    name, overrides = split_arguments(arguments)
    if name is None:
        # Compose passes CONFIG from .env this way, so that overrides on the command line don't displace it.
        name = os.environ.get("CROSSTRAIN_CONFIG") or DEFAULT_CONFIG
    return name, overrides


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Split the arguments into the config's name, if there is one, and the overrides."""
    words = list(arguments or [])
    if option := next((word for word in words if word.startswith("-")), None):
        usage = "Name the config first, then settings with no dashes: quickstart training.epochs=3"
        raise InputError(f"argument {option}: is not an option. {usage}")
    files = [word for word in words if "=" not in word or os.path.isfile(word)]  # noqa: PTH113 - never raises
    return words.pop(words.index(files[0])) if files else None, words


def split_run_arguments(run: str, words: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Split the arguments that follow a run folder into files and overrides."""
    for word in run, *(words or ()):
        if word.startswith("-") and not os.path.exists(word):  # noqa: PTH110 - never raises
            hint = "See --help. A setting has no dashes: seed=1"
            raise InputError(f"argument {word}: is not an option. {hint}")
    files, overrides = list[str](), list[str]()
    for word in words or ():
        is_override = re.match(r"(seed|(data|model|task|training|run)(\.[\w-]+)*)\s*=", word)
        (overrides if is_override and not os.path.exists(word) else files).append(word)  # noqa: PTH110
    return files, overrides


def require_trust(name: str, overrides: list[str], trust: bool = False) -> None:
    """Refuse a config that would run code from someone else's run folder, unless it is trusted."""
    from framework.config.layers import find_config
    from framework.runs.trust import check_config

    check_config(find_config(name), trust, [override.partition("=")[0].strip() for override in overrides])


def defer_to_project_copy(arguments: Sequence[str]) -> None:
    """Inside a project, run the command with the project's own copy of the framework, and exit."""
    project = report_errors(_project_with_another_copy)()
    if project is None:
        return
    # In this process, so that signals and the exit status need no forwarding: Windows has no exec.
    for name in [name for name in sys.modules if name.partition(".")[0] == "framework"]:
        del sys.modules[name]
    # As under `python train.py`. Workers and ranks inherit it.
    sys.path.insert(0, long_path(project, _LONGEST_MODULE_PATH))
    import_module("framework.cli").main(arguments)


def _project_with_another_copy() -> Path | None:
    """The project around the working folder, unless its copy of the framework is the one running."""
    try:
        here = host_path(Path.cwd())
    except FileNotFoundError:  # the working folder has been removed
        return None
    project = find_project(here)
    if project is None or (project / "framework").samefile(PACKAGE):
        return None
    from framework.runs.trust import enclosing_run

    # A run folder is untrusted data, even one that looks like a project.
    if enclosing_run(project / "framework"):
        return None
    if not (project / "framework" / "__init__.py").is_file():
        raise InputError(f"{project / 'framework'}: has no __init__.py. Restore it from version control.")
    # Anybody may leave a project in a shared folder above this one, such as /tmp.
    if (project / "framework").stat().st_uid not in (here.stat().st_uid, 0) and project != here:
        hint = "To run its code, go to that folder."
        raise InputError(f"{project}: this project around the working folder is another user's. {hint}")
    return project
