"""Commands that inspect a config, a machine or a run: check, doctor, profile, replay, report, use-gpu."""

import bdb
import json
import os
import platform
import sys
import warnings
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from framework import __version__
from framework.cli.common import (
    ConfigArguments,
    Overrides,
    Trust,
    choose_config,
    require_trust,
    split_run_arguments,
)
from framework.host.errors import InputError, RunError, describe_error, sanitize
from framework.host.system import keep_freed_memory, lasting_imports, os_name

if TYPE_CHECKING:
    from framework.tools.doctor import Finding

# The version of what `doctor --json` prints.
_DOCTOR_FORMAT = 1

_AS = "Also try the project under Windows' rules: its settings, spawned workers and file names."
_DATA = "Also read every sample: count the classes, and find unreadable files and leaks between splits."

_TUNE = "Also find the quickest workers, prefetch, pinning and preloading. It takes about a minute."
_WRITE = "Tune, and put the best into this system's platform_settings in CONFIG. Its comments stay."

_STEP = "The step, counted from 1. A run that fails prints it."
_SPLIT = "Score this split as after that step, in place of training."

_RUNS = "Run folders. Several are compared."
_OUTPUT = "By default report.html: in the run's folder, or for several runs in this one."


def check(
    arguments: ConfigArguments = None,
    data: Annotated[bool, Option("--data", help=_DATA)] = False,
    system: Annotated[str | None, Option("--as", metavar="windows", help=_AS)] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema, for editors.")] = False,
) -> None:
    """Report every fault in a config. Only --data and --as import torch."""
    from framework.config.load import load_config, locate_setting_errors, reject_unused_settings
    from framework.config.schema import json_schema

    if schema:
        print(json.dumps(json_schema(), indent=2))
        return
    name, overrides = choose_config(arguments)
    if system is not None or data:
        _check_in_depth(name, overrides, system, data)
    else:
        config = load_config(name, *overrides)
        with locate_setting_errors(config):
            reject_unused_settings(config)
        print(f"{name}: no faults. Names of torch's models and optimisers are checked as a run starts.")


def _check_in_depth(name: str, overrides: list[str], system: str | None, data: bool) -> None:
    """Run the checks of --as and --data, and report the errors of both together."""
    from framework.config.load import load_config, load_for_any_system
    from framework.tools.windows_check import Findings, check_settings_and_files

    require_trust(name, overrides)
    errors, verdicts = list[str](), list[str]()

    def show(findings: Findings) -> None:
        lines = [*findings.lines, *(f"Note: {note}" for note in findings.notes)]
        # Flush, so that the errors come after these lines where stdout and stderr share a pipe.
        print(sanitize("\n".join(lines)), flush=True)
        errors.extend(findings.errors)
        verdicts.append(f"{name}: {findings.verdict()}")

    if system is not None:
        if system.lower() != "windows":
            hint = "Write --as windows, or leave it out to check the config for this system."
            raise InputError(f"argument --as {system}: only Windows can be rehearsed. {hint}")
        config, missing = load_for_any_system(name, *overrides)
        findings = check_settings_and_files(config, missing)
        from framework.tools.spawn_check import check_workers

        check_workers(config, findings)
        show(findings)
    if data:
        try:
            config = load_config(name, *overrides)
            from framework.runs.auto_task import with_task
            from framework.tools.check_data import check_data

            show(check_data(with_task(config)))
        except InputError as error:
            if system is None:
                raise
            # Keep what --as has found, and don't report the same error twice.
            if str(error) not in errors:
                errors.append(str(error))
            verdicts.append("The data could not be checked.")
    text = "\n".join([*errors, *verdicts])
    if errors:
        raise InputError(text)
    print(sanitize(text))


def doctor(
    arguments: ConfigArguments = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check this machine: torch, GPU, CPUs, memory, disks and Docker. The config names the folders."""
    from framework.config.load import DEFAULT_CONFIG, load_config
    from framework.config.schema import Config
    from framework.tools.doctor import problem, run_checks

    config, findings = Config(), []
    name, overrides = choose_config(arguments)
    # Outside a project there is no default config, and none is needed.
    if arguments or name != DEFAULT_CONFIG or os.path.exists(name):  # noqa: PTH110 - never raises
        try:
            config = load_config(name, *overrides)
        except InputError as error:
            if arguments:
                raise
            hint = "Fix it: `crosstrain check` lists its faults. The checks below took the default settings."
            findings.append(problem("config", str(error).splitlines()[0], hint))
    system = {"crosstrain": __version__, "python": platform.python_version(), "os": os_name()}
    if not as_json:
        print("Crosstrain {crosstrain}, Python {python}, {os}\n".format(**system), flush=True)
    findings += run_checks(config)
    if as_json:
        ok = all(one.status != "problem" for one in findings)
        checks = [asdict(one) for one in findings]
        print(json.dumps({"format": _DOCTOR_FORMAT, "ok": ok, **system, "checks": checks}, indent=2))
    else:
        _print_findings(findings)


def _print_findings(findings: "list[Finding]") -> None:
    width = max(len(one.name) for one in findings)
    for one in findings:
        status = one.status.upper() if one.status == "problem" else one.status
        # Not wrapped, so that a command can be copied.
        print(f"{status:<7}  {one.name:<{width}}  {one.finding}")
        if one.cure:
            print(f"{'':<7}  {'':<{width}}  -> {one.cure}")
    statuses = [one.status for one in findings]
    notes = " A note matters only if you use that part." * ("note" in statuses)
    print(f"\n{statuses.count('problem') or 'No'} problem{'s' * (statuses.count('problem') != 1)}.{notes}")


def use_gpu() -> None:
    """Test each GPU in the container, and then set TRAIN_ON=gpu in .env."""
    from framework.host.container import set_variable
    from framework.tools.doctor import why_gpus_unusable

    # These tell the user to run pip, which does not help inside an image.
    warnings.filterwarnings("ignore", "(?s)Found GPU|.* is not compatible with the current PyTorch")
    if problem := why_gpus_unusable():
        raise RunError(f"{problem}\n.env was not changed.")
    changed = set_variable(Path(".env"), "TRAIN_ON", "gpu")
    done = "Set TRAIN_ON=gpu in .env" if changed else ".env already has TRAIN_ON=gpu"
    print(f"{done}, so `docker compose up train` trains on the GPU.")
    print("To go back, change that line to TRAIN_ON=cpu.")


def profile(
    arguments: ConfigArguments = None,
    tune: Annotated[bool, Option("--tune", help=_TUNE)] = False,
    write: Annotated[bool, Option("--write", help=_WRITE)] = False,
) -> None:
    """Show where a training step's time goes, and write a trace. It makes no run."""
    from framework.config.load import load_config

    name, overrides = choose_config(arguments)
    require_trust(name, overrides)
    config = load_config(name, *overrides)
    from framework.runs.auto_task import with_task
    from framework.tools.autotune import profile

    # As `train` does.
    keep_freed_memory()
    profile(name, with_task(config), tune=tune or write, write=write)


def replay(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder.", show_default=False)],
    step: Annotated[int, Option("--step", min=1, metavar="N", help=_STEP, show_default=False)],
    overrides: Overrides = None,
    split: Annotated[str, Option("--split", metavar="val|test", help=_SPLIT, show_default=False)] = "train",
    post_mortem: Annotated[bool, Option("--pdb", help="If it fails, open pdb where it did.")] = False,
    trust: Trust = False,
) -> None:
    """Run one batch of a run again, in one process and with checks. The run's folder is only read."""
    unexpected, settings = split_run_arguments(run, overrides)
    if unexpected:
        raise InputError(f"argument {unexpected[0]}: is not an override. Write key.path=value, as in seed=1.")
    with lasting_imports():
        from framework.inference.load import InferenceRequest
        from framework.tools.replay import replaying

    with replaying(InferenceRequest(run, settings, trust=trust), step, split) as run_batch:
        try:
            print(run_batch())
        except Exception as error:
            if not post_mortem or isinstance(error, bdb.BdbQuit):
                raise
            print(describe_error(error), file=sys.stderr)
            import_module("pdb").post_mortem(error.__traceback__)
            raise RunError("It failed again, as above.") from None


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help=_RUNS, show_default=False)],
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = None,
) -> None:
    """Write one HTML page about a run, or a comparison of several."""
    from framework.report.html import report_command

    print(f"Wrote {report_command(runs, output)}")
