"""What evaluate, predict and export share: naming a run and its weights."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from framework.host.errors import InputError, suggestion
from framework.host.imports import lasting_imports
from framework.host.system import ensure_user_name

if TYPE_CHECKING:
    from framework.workflows.trained.request import Request

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or a checkpoint in one.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key.path=value]...", help="Changes to the run's settings.", show_default=False),
]
_CHECKPOINT = "The weights to use. By default, those that the run's test score came from."
Checkpoint = Annotated[str | None, typer.Option("--checkpoint", metavar="best|last|FILE", help=_CHECKPOINT)]


def sorted_out(run: str, words: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The files among the arguments, and the overrides."""
    files, overrides = list[str](), list[str]()
    for word in run, *(words or ()):
        if word.startswith("-") and not os.path.exists(word):  # noqa: PTH110 - never raises
            raise InputError(
                f"argument {word}: is not an option. See --help. A setting has no dashes: seed=1"
            )
    for word in words or ():
        is_override = re.match(r"(seed|(data|model|task|training|run)(\.[\w-]+)*)\s*=", word)
        (overrides if is_override and not os.path.exists(word) else files).append(word)  # noqa: PTH110
    return files, overrides


def one_of(option: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        hint = suggestion(value, choices) or f"Choose from: {', '.join(choices)}."
        raise InputError(f"argument {option} {value}: is not known. {hint}")
    return value.lower()


@contextmanager
def requesting(
    run: str, overrides: Sequence[str], checkpoint: str | None, trust: bool
) -> Iterator["Request"]:
    """Imports torch. Inside, what the user's code prints stays out of the results."""
    ensure_user_name()
    if "torch" not in sys.modules:
        with lasting_imports():
            import_module("framework.workflows.trained.run")
    from framework.workflows.trained.request import Request

    with redirect_stdout(sys.stderr):
        yield Request(run, overrides, checkpoint, trust)
