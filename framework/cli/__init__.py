"""The `crosstrain` command. Only this package parses arguments and chooses exit statuses.

Commands import what they need inside their functions, so that `--help` waits for neither torch nor pydantic.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Exit, Option, Typer

from framework import __version__
from framework.cli.common import defer_to_project_copy, report_errors
from framework.cli.inference import evaluate, export, predict
from framework.cli.pack import pack
from framework.cli.project import new, update
from framework.cli.runs import runs
from framework.cli.tools import check, doctor, profile, replay, report, use_gpu
from framework.cli.train import sweep, train
from framework.host.errors import escape_unprintable_output
from framework.host.system import ensure_user_name, restart_with_hash_seed

# To add a command, write a function whose parameters are its options, and list it here.
COMMANDS: list[Callable[..., None]] = [
    *(train, check, evaluate, predict, export, pack),
    *(runs, report, doctor, replay, profile, sweep),
    *(new, update),
]
# These need the template, which a project's own copy of the framework does not have.
_INSTALLED_ONLY = "new", "update"

# Plain help and errors: Rich's would take twice as long to appear.
app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    # An unknown option reaches the command, which then shows how to write an override.
    settings = {"ignore_unknown_options": command.__name__ not in _INSTALLED_ONLY}
    app.command(context_settings=settings)(report_errors(command))
# Only the Compose service of that name runs it.
app.command("use-gpu", hidden=True)(report_errors(use_gpu))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command that `arguments` name; by default, the one on the command line."""
    if arguments is None and Path(sys.argv[0]).stem == "crosstrain":
        restart_with_hash_seed()
    escape_unprintable_output()
    ensure_user_name()
    # A script that passes arguments, as train.py does, has already chosen its copy by importing it.
    if arguments is None:
        arguments = sys.argv[1:]
        if not (arguments and arguments[0] in _INSTALLED_ONLY):
            defer_to_project_copy(arguments)
    # torch.distributed.launch adds this option; the variable LOCAL_RANK says the same.
    words = [word for word in arguments if not word.startswith(("--local-rank=", "--local_rank="))]
    app(words, prog_name="crosstrain")
    sys.exit(0)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"crosstrain {__version__}")
        raise Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train PyTorch models with the same result on Windows, on Linux and in containers."""
