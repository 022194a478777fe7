"""crosstrain replay"""

import bdb
import sys
from importlib import import_module
from typing import Annotated

import typer

from framework.cli.common import Trust
from framework.cli.trained import Overrides, sorted_out
from framework.host.errors import InputError, RunError, describe
from framework.host.imports import lasting_imports
from framework.host.system import ensure_user_name

_STEP = "The step, counted from 1. A run that fails prints it."
_SPLIT = "Score this split as after that step, in place of training."
_PDB = "If it fails, open pdb where it did."


def replay(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    step: Annotated[int, typer.Option("--step", min=1, metavar="N", help=_STEP, show_default=False)],
    overrides: Overrides = None,
    split: Annotated[
        str, typer.Option("--split", metavar="val|test", help=_SPLIT, show_default=False)
    ] = "train",
    post_mortem: Annotated[bool, typer.Option("--pdb", help=_PDB)] = False,
    trust: Trust = False,
) -> None:
    """Run one batch of a run again, in one process and with checks. The run's folder is only read."""
    strays, settings = sorted_out(run, overrides)
    if strays:
        raise InputError(f"argument {strays[0]}: is not an override. Write key.path=value, as in seed=1.")
    ensure_user_name()
    with lasting_imports():
        import_module("framework.workflows.replaying")
    from framework.workflows.replaying import replaying
    from framework.workflows.trained.request import Request

    with replaying(Request(run, settings, trust=trust), step, split) as run_batch:
        try:
            print(run_batch())
        except Exception as error:
            if not post_mortem or isinstance(error, bdb.BdbQuit):
                raise
            print(describe(error), file=sys.stderr)
            import_module("pdb").post_mortem(error.__traceback__)
            raise RunError("It failed again, as above.") from None
