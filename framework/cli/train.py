"""The commands that train: train and sweep."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from framework.cli.common import ConfigArguments, Trust, choose_config, require_trust, split_arguments
from framework.host.errors import InputError, RunError
from framework.host.files import latest_version, local_path
from framework.host.system import lasting_imports

if TYPE_CHECKING:
    from framework.config.schema import Config

_RESUME = "Continue the latest unfinished run in runs/; with no CONFIG, under its own settings."
_AUTO = "Continue an unfinished run that has these experiment settings, or else start a new one."
_ALLOW = "Resume even if experiment settings or the data have changed."
_DEBUG = "A new run on 100 samples, in one process with no workers, that checks each batch and gradient."
_OVERFIT = "A new run on one batch, which says whether the model can learn it."
_NO_AUGMENT = "Turn off a built-in source's augmentation."

_ARGUMENTS = (
    "A config as for train, then settings. key=a,b,c gives choices, and one value is a plain override. "
    "With --trials, a value may also be a range: log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH."
)
_TRIALS = "Search with Optuna until there are this many trials. Without it, every combination is tried."
_FOLDS = "Cross-validate each trial in N folds. By default, data.folds."
_PARALLEL = "How many trials run at once. By default one for each GPU, or else one."
_DIR = "The sweep's folder. By default, the one in runs/ that this command began, or else a new one."


def train(
    arguments: ConfigArguments = None,
    resume: Annotated[bool, Option("--resume", help=_RESUME)] = False,
    auto_resume: Annotated[
        bool, Option("--auto-resume/--no-auto-resume", help=_AUTO, envvar="CROSSTRAIN_AUTO_RESUME")
    ] = False,
    allow_changes: Annotated[bool, Option("--allow-changes", help=_ALLOW)] = False,
    debug: Annotated[bool, Option("--debug", help=_DEBUG)] = False,
    overfit: Annotated[bool, Option("--overfit", help=_OVERFIT)] = False,
    no_augment: Annotated[bool, Option("--no-augment", help=_NO_AUGMENT)] = False,
    trust: Trust = False,
) -> None:
    """Train a model, and write its run folder. Naming an unfinished run in run.dir resumes it."""
    from framework.host.processes import survive_dead_console

    survive_dead_console()
    file, overrides = split_arguments(arguments)
    trial = "overfit" if overfit else "debug" if debug else None
    if resume and file is None:
        config = _config_to_resume(overrides, trial, no_augment, trust)
    else:
        config = _load(*choose_config(arguments), trust, debug=debug, overfit=overfit, no_augment=no_augment)
    # Import torch only now, so that a mistake in the config is reported at once.
    _import_torch(config)
    from framework.runs.run_dir import TrainJob
    from framework.runs.train import run_job

    job = TrainJob(config, resume or (auto_resume and not trial and "auto"), allow_changes, trial=trial)
    summary = run_job(job)
    if overfit_result := summary.get("overfit"):
        if overfit_result["learnt"] is False:
            raise RunError(overfit_result["verdict"])
        print(overfit_result["verdict"])


def _load(name: str, overrides: list[str], trust: bool, **flags: bool) -> "Config":
    """Load a config with the settings that the flags stand for, and print those."""
    from framework.config.load import load_with_presets

    require_trust(name, overrides, trust)
    config, lines = load_with_presets(name, overrides, **flags)
    for line in lines:
        print(line, file=sys.stderr)
    return config


def _config_to_resume(overrides: list[str], trial: str | None, no_augment: bool, trust: bool) -> "Config":
    """The stored config of the run that `run.dir` names, or else of the latest unfinished run."""
    from framework.runs.run_dir import CONFIG, RunFolder, nothing_to_resume, unfinished_runs

    given = {key.strip(): value for key, _, value in (override.partition("=") for override in overrides)}
    named = given.get("run.dir", "null").strip("'\"")
    folder = next(unfinished_runs(trial), None) if named == "null" else RunFolder(local_path(named))
    if folder is None:
        raise nothing_to_resume(trial)
    if not folder.starts:
        hint = "Check the name, or name a config to start one there."
        raise InputError(f"argument run.dir={named}: holds no run to resume. {hint}")
    # The run's config.yaml has the values that `auto` took on the last machine, so choose them again.
    auto = [f"{key}=auto" for key in (folder.record() or {})["auto"] if key not in given]
    file = os.fspath(latest_version(folder.path / CONFIG))
    # The config of a --debug or --overfit run already has that flag's settings.
    config = _load(file, [*auto, *overrides], trust, debug=False, overfit=False, no_augment=no_augment)
    config.run.dir = folder.path.as_posix()
    return config


def _import_torch(config: "Config") -> None:
    with lasting_imports():
        import_module("framework.runs.rank")
        from framework.engine.devices import may_need_compiler, unwrap_optimizers

        if not may_need_compiler(config):
            unwrap_optimizers()
        # Building an optimizer would import it anyway. A launcher builds none, so it is spared.
        elif config.run.processes in ("auto", 1) and config.run.nodes == 1 and not config.run.max_restarts:
            import_module("torch._dynamo")


def sweep(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG] [key.path=a,b,...]...", help=_ARGUMENTS, show_default=False),
    ] = None,
    trials: Annotated[int | None, Option("--trials", metavar="N", help=_TRIALS)] = None,
    folds: Annotated[int | None, Option("--folds", metavar="N", min=2, help=_FOLDS)] = None,
    parallel: Annotated[int | None, Option("--parallel", metavar="N", min=1, help=_PARALLEL)] = None,
    folder: Annotated[str | None, Option("--dir", metavar="FOLDER", help=_DIR)] = None,
) -> None:
    """Try many settings, or cross-validate one. The same command resumes it."""
    from framework.tools.sweep_plan import Plan

    name, overrides = choose_config(arguments)
    require_trust(name, overrides)
    plan = Plan(name, overrides, trials, folds)
    # Import torch only now, so that a mistake in the plan is reported at once.
    with lasting_imports():
        from framework.tools.sweep import run_sweep

    run_sweep(plan, folder, parallel)
