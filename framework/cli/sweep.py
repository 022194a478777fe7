"""crosstrain sweep"""

from typing import Annotated

import typer

from framework.cli.common import choose_config, require_trust
from framework.host.imports import lasting_imports
from framework.host.system import ensure_user_name

_ARGUMENTS = (
    "A config as for train, then settings. key=a,b,c gives choices, and one value is a plain override. "
    "With --trials, a value may also be a range: log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH."
)
_TRIALS = "Search with Optuna until there are this many trials. Without it, every combination is tried."
_PARALLEL = "How many trials run at once. By default one for each GPU, or else one."
_DIR = "The sweep's folder. By default, the one in runs/ that this command began, or else a new one."


def sweep(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] [key.path=a,b,...]...", help=_ARGUMENTS, show_default=False),
    ] = None,
    trials: Annotated[int | None, typer.Option("--trials", metavar="N", help=_TRIALS)] = None,
    parallel: Annotated[int | None, typer.Option("--parallel", metavar="N", min=1, help=_PARALLEL)] = None,
    folder: Annotated[str | None, typer.Option("--dir", metavar="FOLDER", help=_DIR)] = None,
) -> None:
    """Try many settings, and keep the best on validation data. The same command resumes it."""
    from framework.workflows.sweep.plan import Plan

    require_trust(*choose_config(arguments))
    plan = Plan(*choose_config(arguments), trials)
    # After the plan is checked, so that a mistake in it is reported at once.
    ensure_user_name()
    with lasting_imports():
        from framework.workflows.sweep.run import run_sweep

    run_sweep(plan, folder, parallel)
