"""The command that lists runs."""

import os
import shutil
from typing import Annotated

from typer import Argument, Option

from framework.cli.common import split_run_arguments
from framework.host.errors import InputError, sanitize
from framework.host.files import local_path


def runs(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where to look, at any depth.")] = "runs",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every setting.")] = False,
) -> None:
    """List runs: status, best score, and the settings that differ."""
    from framework.tools import list_runs

    split_run_arguments(folder, None)
    root = local_path(folder)
    exists = os.path.isdir(root)  # noqa: PTH112 - never raises
    # A new project has no runs/ yet, and that is no error.
    if not exists and folder != "runs":
        raise InputError(f"{root}: is not a folder. Name one that holds runs, such as runs/.")
    found = list_runs.find_runs(root) if exists else []
    if as_json:
        print(list_runs.as_json(found))
    elif found:
        print(list_runs.as_text(found, root, max(40, shutil.get_terminal_size().columns)))
    else:
        print(sanitize(f"There are no runs in {root}. Name another folder, or start one: crosstrain train"))
