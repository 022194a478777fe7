"""`train()`: a whole run, in this process, in several, or on several machines."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from framework.config.imports import using_objects
from framework.config.load import locate_setting_errors
from framework.config.schema import Config, RunConfig
from framework.host.errors import Interrupted, ResumeError
from framework.host.processes import StopSignals, surviving_dead_console
from framework.host.system import debugger_attached, ensure_user_name
from framework.runs.objects import config_with_objects

if TYPE_CHECKING:
    from torch import nn

    from framework.runs.rank import Outcome
    from framework.runs.run_dir import TrainJob

log = logging.getLogger("crosstrain")


def train(
    config: Config | Mapping[str, Any] | None = None,
    *,
    model: "nn.Module | None" = None,
    data: Mapping[str, Any] | None = None,
    task: Any = None,
    callbacks: Sequence[Any] = (),
    resume: bool | Literal["auto"] = False,
    allow_changes: bool = False,
) -> dict[str, Any]:
    """Train, score the test set, and return what summary.json holds. A run in `run.dir` is resumed.

    config: a Config, or a dict of settings, which may hold callables in place of their names.
    model, data, task: objects in place of those that the config names. `data` is a dict of datasets by split,
        and `task` may be a plain function of the model and the batch. `model` ends with the final weights.
    callbacks: these follow the config's.
    resume: with no `run.dir`, continue the latest unfinished run under runs/. "auto" does so only if one has
        these experiment settings and this data, and otherwise starts a new run.
    allow_changes: resume even if experiment settings or the data have changed.

    Raises a ValueError for a wrong setting or data file, and KeyboardInterrupt after a stop by signal.
    """
    if resume not in (False, True, "auto"):
        raise ValueError(f'resume must be True, False or "auto", not {resume!r}. To name a run, set run.dir.')
    config, objects = config_with_objects(config, model, data, task, callbacks)
    ensure_user_name()
    # After the line above: importing torch's compiler, as optimisers and DDP do, looks the user up.
    from torch import nn

    from framework.engine.devices import restoring_flags
    from framework.runs.resume import load_final_weights
    from framework.runs.run_dir import TrainJob

    # The caller's next run must not inherit what this one freezes.
    with using_objects(objects), restoring_flags(model) if isinstance(model, nn.Module) else nullcontext():
        summary = run_job(TrainJob(config, resume, allow_changes, objects=objects))
    if model is not None:
        load_final_weights(model, config.model, summary)
    return summary


def run_job(job: "TrainJob") -> dict[str, Any]:
    """What `train` does once it has checked its arguments."""
    # Imported on use, here and below, so that importing `train` does not import torch.
    from framework.engine.distributed import check_launcher, is_launched

    # A machine that comes back runs the same command, which must not mean a new run.
    if job.config.run.nodes > 1 and not is_launched():
        job = replace(job, resume=job.resume or "auto")
    with locate_setting_errors(job.config), surviving_dead_console(), StopSignals() as signals:
        check_launcher(job.config.run)
        # Whether an unfinished run's data and weights fit shows only as it starts. If not, try the next.
        refusals: set[str] = set()
        while True:
            try:
                run = _choose_runner(job.config.run)
                summary, signal = run(replace(job, runs_to_skip=len(refusals)), signals)
                break
            except ResumeError as refusal:
                if job.resume != "auto" or job.config.run.dir or str(refusal) in refusals:
                    raise
                refusals.add(str(refusal))
                if os.environ.get("RANK", "0") == "0":
                    # Its hint only applies to a run that the user named.
                    log.warning("Passing over an unfinished run:\n%s", refusal.message)
    if signal := signal or signals.received:
        raise Interrupted(signal)
    return summary


def _choose_runner(run: RunConfig) -> Callable[["TrainJob", StopSignals], "Outcome"]:
    """Train in this process, launch ranks on this machine, or launch them together with other machines."""
    from framework.engine.devices import choose_processes
    from framework.engine.distributed import is_launched
    from framework.runs.rank import run_rank

    if is_launched():
        return run_rank
    processes = choose_processes(run)
    if run.nodes > 1:
        from framework.runs.multinode import launch_multinode

        return lambda job, signals: launch_multinode(job, signals, processes)
    if processes == 1 and not run.max_restarts:
        return run_rank
    if debugger_attached():
        if run.processes in ("auto", 1):
            log.warning("A debugger is attached, so the run stays in this process, with no restarts.")
            return run_rank
        hint = "Set run.processes=1, or see docs/debugging.md."
        log.warning("The ranks are other processes, where your debugger may not stop. %s", hint)
    from framework.runs.launcher import launch

    return lambda job, signals: launch(job, signals, processes)
