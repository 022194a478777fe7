"""The `crosstrain` command. Only this package parses arguments and chooses exit statuses."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from framework import __version__
from framework.cli.common import hand_over, other_copy, reporting_errors
from framework.cli.inference import evaluate, export, predict
from framework.cli.project import new, update
from framework.cli.tools import check, doctor, profile, replay, report
from framework.cli.train import sweep, train
from framework.host.errors import InputError, escape_what_cannot_be_printed
from framework.host.system import restart_with_hash_seed

# These need the template, which a project's own copy of the framework does not have.
_OF_THE_INSTALLED: list[Callable[..., None]] = [new, update]
COMMANDS: list[Callable[..., None]] = [
    *(train, check, evaluate, predict, export),
    *(report, doctor, replay, profile, sweep),
    *_OF_THE_INSTALLED,
]

# Plain help and errors: Rich's would double the time that they take to appear.
app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in COMMANDS:
    # Unknown options reach the command, which shows how an override is written.
    settings = {"ignore_unknown_options": command not in _OF_THE_INSTALLED}
    app.command(context_settings=settings)(reporting_errors(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"crosstrain {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train PyTorch models with the same result on Windows, on Linux and in containers."""


def _prefer_the_projects_copy(arguments: Sequence[str]) -> None:
    try:
        project = other_copy()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    if project:
        hand_over(project, arguments)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None and Path(sys.argv[0]).stem == "crosstrain":
        restart_with_hash_seed()
    escape_what_cannot_be_printed()
    given = sys.argv[1:] if arguments is None else arguments
    # A script that passes arguments, as train.py does, has chosen its copy by importing it.
    if arguments is None and not any(command.__name__ in given[:1] for command in _OF_THE_INSTALLED):
        _prefer_the_projects_copy(given)
    # torch.distributed.launch adds this before all others; LOCAL_RANK says the same.
    app(
        [word for word in given if not word.startswith(("--local-rank=", "--local_rank="))],
        prog_name="crosstrain",
    )
    sys.exit(0)
