"""From the arguments of a command to a run folder, and to its settings on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.load import load_for_any_system
from framework.config.schema import Config
from framework.config.section import dotted
from framework.engine.devices import choose_threads
from framework.host import successors
from framework.host.errors import InputError
from framework.host.files import is_foreign, local_path
from framework.workflows.run_folder import CONFIG, RECORD, RunFolder
from framework.workflows.trust import RunsCode


@dataclass(frozen=True)
class Request:
    """What the three commands share."""

    run: str
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    trust: bool = False

    def sets(self, *keys: str) -> bool:
        """Whether an override names one of these settings, or something inside one."""
        given = [override.partition("=")[0].strip() for override in self.overrides]
        return any(f"{one}.".startswith(f"{key}.") for one in given for key in keys)


def folder_and_checkpoint(request: Request) -> tuple[RunFolder, str | Path | None]:
    path = local_path(request.run)
    if os.path.isfile(path):  # noqa: PTH113 - never raises
        around = (RunFolder(one) for one in [*path.parents[:2], *path.resolve().parents[:2]])
        if (folder := next((one for one in around if one.record()), None)) is None:
            cure = "Name the run's folder, and pass a checkpoint that lies elsewhere with --checkpoint."
            raise InputError(f"{path}: is not in a run folder. {cure}")
        if path.suffix != ".pt":
            raise InputError(f"{path}: is not a checkpoint. Name its run folder: {folder.path}")
        if request.checkpoint:
            raise InputError(f"argument --checkpoint: {path} is a checkpoint already. Name only one.")
        return folder, path
    if RunFolder(path).record():
        return RunFolder(path), request.checkpoint
    is_folder = os.path.isdir(path)  # noqa: PTH112 - never raises
    near = [RunFolder(one.parent) for one in (path if is_folder else local_path("runs")).glob(f"*/{RECORD}")]
    latest = max(near, key=lambda one: one.last_used, default=None)
    cure = "Name a folder that `crosstrain train` wrote" + (f", such as {latest.path}" if latest else ".")
    problem = f"holds no {RECORD}, so it is not a run folder" if is_folder else "there is no such run"
    raise InputError(f"{request.run}: {problem}. {cure}")


def may_run_its_code(folder: RunFolder, request: Request, keys: Sequence[str] | None = None) -> bool:
    """False if only the project's own code may run, and that is all it needs. `keys` are as in `allow`."""
    given = [override.partition("=")[0].strip() for override in request.overrides]
    return RunsCode(folder.path).allow(request.trust, keys, given)


def config_for(folder: RunFolder, record: dict[str, Any], request: Request) -> Config:
    """The run's settings, for one process on this machine."""
    file = successors.current(folder.path / CONFIG)
    if not file.is_file():
        raise InputError(f"{file}: is missing. Restore it, or write it from the settings in {RECORD}.")
    config, missing = load_for_any_system(str(file), *request.overrides, of_a_run=True)
    if faults := [str(fault) for path, fault in missing.items() if request.sets(dotted(path))]:
        raise InputError("\n".join(faults))
    if fixed := next(filter(request.sets, ["data.image_size", "data.normalize"]), None):
        raise InputError(
            f"argument {fixed}: can't be changed, as the model gets the run's own preprocessing."
        )
    run, training = config.run, config.training
    if run.device != "cpu" and not request.sets("run.device"):
        run.device = "auto"
    if not request.sets("run.threads"):
        was, run.threads = run.threads, "auto"
        run.threads = min(int(was), choose_threads(run)) if was != "auto" else "auto"
    if not request.sets("training.accumulation_steps", "training.batch_size"):
        # What several GPUs held together may not fit on one.
        training.accumulation_steps *= record["starts"][-1]["platform"]["processes"]
    if request.sets("data.root"):
        training.platform_settings.here.data_root = None
        is_one_table = config.data.source == "table" and os.path.isfile(local_path(config.data.root))  # noqa: PTH113
        if is_one_table and not request.sets("data.args"):
            config.data.args.pop("file", None)
    if is_foreign(config.data.cache_dir or ""):
        config.data.cache_dir = None
    run.strategy = "ddp"
    return config
