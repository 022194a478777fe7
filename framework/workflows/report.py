"""Writes report.html from run folders alone: it needs no data, no user code and no torch."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from framework.host.errors import InputError
from framework.host.files import local_path, why_unwritable, write_atomically
from framework.host.paths import why_refused_here
from framework.report.html.files import REPORT, is_someone_elses
from framework.report.html.page import page
from framework.report.html.stored import RECORD, SWEEP_RECORD, is_run, read_runs

log = logging.getLogger("crosstrain")


def write_report(runs: Sequence[Path], output: Path, *, hide_test: bool = False) -> None:
    """What a folder lacks is noted in the page. `hide_test` leaves out all about the test split."""
    # A file's name need not be valid text.
    content = page(read_runs(runs, hide_test)).encode(errors="backslashreplace")
    with write_atomically(output) as file:
        file.write(content)


def report_on(names: Sequence[str], named_output: str | None = None) -> Path:
    """For the command: it checks what the user has typed. Returns the file that it wrote."""
    runs = [_run_folder(name) for name in _without_sweeps(names)]
    if named_output is None:
        output = runs[0] / REPORT if len(runs) == 1 else local_path(REPORT)
    else:
        output = local_path(named_output)
    if problem := _why_refused(output, is_named=named_output is not None):
        raise InputError(f"{output}: {problem}. Name another file with --output.")
    write_report(runs, output)
    return output


def _without_sweeps(names: Sequence[str]) -> list[str]:
    """`runs/*` names those too. Each has a report of its own, which keeps its trials' test scores hidden."""
    sweeps = [name for name in names if os.path.isfile(local_path(name) / SWEEP_RECORD)]  # noqa: PTH113
    if len(sweeps) == len(names):
        return list(names)
    for name in sweeps:
        log.warning("%s is a sweep, and is left out. Its own report is %s.", name, local_path(name) / REPORT)
    return [name for name in names if name not in sweeps]


def _run_folder(name: str) -> Path:
    folder = local_path(name)
    if is_run(folder):
        return folder
    if not os.path.isdir(folder):  # noqa: PTH112 - never raises
        raise InputError(f"{folder}: is not a folder. Name a run's folder, such as runs/NAME.")
    inner = min(
        (file.parent for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{RECORD}")), default=None
    )
    cure = f"Name the runs inside it, such as {inner}." if inner else "Name a folder that `train` has made."
    raise InputError(f"{folder}: is not a run, as it has no {RECORD}. {cure}")


def _why_refused(output: Path, is_named: bool) -> str | None:
    if os.path.exists(output) and not os.path.isfile(output):  # noqa: PTH110, PTH113 - never raise
        return "is a folder or a device, not a file"
    if not is_named and is_someone_elses(output):
        return "is not a report of Crosstrain's, so it was left alone"
    if output.suffix.lower() not in (".html", ".htm") and any(map(is_run, output.resolve().parents)):
        return "would be among a run's own files, and does not end in .html"
    if reason := why_refused_here(output) or why_unwritable(output.parent):
        return f"can't be written ({reason})"
    return None
