"""Inside a generated project, the installed `crosstrain` runs the project's own copy of the framework."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from framework.host.errors import InputError
from framework.host.paths import host_path, with_room
from framework.scaffold.originals import PACKAGE
from framework.scaffold.pristine import find_project

# For the longest name inside framework/.
_ROOM = 80


def other_copy() -> Path | None:
    """The project around the working folder, unless its copy is what is running."""
    try:
        here = host_path(Path.cwd())
    except FileNotFoundError:  # the working folder has been removed
        return None
    project = find_project(here)
    if project is None or (project / "framework").samefile(PACKAGE):
        return None
    from framework.workflows.trust import run_around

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
    sys.path.insert(0, with_room(project, _ROOM))
    import_module("framework.cli").main(arguments)
