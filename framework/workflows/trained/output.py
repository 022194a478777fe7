"""What predict and export share in writing files and telling of faults."""

import os
from pathlib import Path

from framework.engine import checkpoints
from framework.host.errors import InputError
from framework.host.files import why_unwritable
from framework.host.paths import why_refused_here
from framework.report.json_files import METRICS, SUMMARY
from framework.workflows.run_folder import CONFIG, LOCK, RECORD, SOURCE
from framework.workflows.trained.run import TrainedRun

_RUNS_OWN = {CONFIG, RECORD, LOCK, METRICS, SUMMARY, "scores.json", checkpoints.FOLDER, SOURCE, "tensorboard"}
_RUNS_OWN |= {"exhibits.json", "mlflow.json", "report.html", "split.npz"}


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def check_output(path: Path, run: TrainedRun) -> None:
    """Before the work is done. It makes the file's folder."""
    whole, own = path.resolve(), run.folder.path.resolve()
    inside = whole.relative_to(own).parts[:1] if whole.is_relative_to(own) else ()
    if _RUNS_OWN.intersection(name.lower() for name in inside) or is_same_file(path, run.weights.path):
        raise InputError(f"{path}: would be among the run's own files. Name another with --output.")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 - never raise
        raise InputError(f"{path}: is a folder or a device, not a file. Name another with --output.")
    if reason := why_refused_here(path) or why_unwritable(path.parent):
        raise InputError(f"{path}: can't be written ({reason}). Name another place with --output.")
