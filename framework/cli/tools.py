"""The commands that inspect a config, a machine or a run: check, doctor, profile, replay and report."""

import bdb
import json
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Annotated

import typer

from framework import __version__
from framework.cli.common import (
    ConfigArguments,
    Overrides,
    Trust,
    choose_config,
    read_config,
    require_trust,
    split_run_arguments,
)
from framework.host.errors import InputError, RunError, describe_error, sanitize
from framework.host.system import ensure_user_name, keep_freed_memory, lasting_imports, os_name

if TYPE_CHECKING:
    from framework.tools.doctor import Finding
    from framework.tools.windows_check import Findings

# The version of what `doctor --json` prints.
_DOCTOR_FORMAT = 1

_AS = "Also try the project under Windows' rules: its settings, spawned workers and file names."
_DATA = "Also read every sample: count the classes, and find unreadable files and leaks between splits."

_TUNE = "Also find the quickest workers, prefetch, pinning and preloading. It takes about a minute."
_WRITE = "Tune, and put the best into this system's platform_settings in CONFIG. Its comments stay."

_STEP = "The step, counted from 1. A run that fails prints it."
_SPLIT = "Score this split as after that step, in place of training."
_PDB = "If it fails, open pdb where it did."

_RUNS = "Run folders. Several are compared."
_OUTPUT = "By default report.html: in the run's folder, or for several runs in this one."


def check(
    arguments: ConfigArguments = None,
    data: Annotated[bool, typer.Option("--data", help=_DATA)] = False,
    system: Annotated[str | None, typer.Option("--as", metavar="windows", help=_AS)] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema, for editors.")] = False,
) -> None:
    """Report every fault in a config. Only --data and --as import torch."""
    from framework.config.load import locate_setting_errors, reject_unused_settings
    from framework.config.schema import json_schema

    if schema:
        print(json.dumps(json_schema(), indent=2))
    elif system is not None or data:
        _check_in_depth(arguments, system, data)
    else:
        name, config = read_config(arguments)
        with locate_setting_errors(config):
            reject_unused_settings(config)
        print(f"{name}: no faults. Names of torch's models and optimisers are checked as a run starts.")


def _check_in_depth(arguments: list[str] | None, system: str | None, data: bool) -> None:
    """Run the checks of --as and --data, and report the errors of both together."""
    name, overrides = choose_config(arguments)
    require_trust(name, overrides)
    errors, verdicts = list[str](), list[str]()
    if system is not None:
        if system.lower() != "windows":
            hint = "Write --as windows, or leave it out to check the config for this system."
            raise InputError(f"argument --as {system}: only Windows can be rehearsed. {hint}")
        findings = _check_as_windows(name, overrides)
        _print_with_notes([findings.settings], findings.notes)
        errors += findings.faults
        verdicts.append(f"{name}: {findings.verdict()}")
    if data:
        try:
            _, config = read_config(arguments)
            ensure_user_name()
            from framework.tools.check_data import audit

            found = audit(config)
        except InputError as error:
            if system is None:
                raise
            # Keep what --as has found, and don't report the same error twice.
            if str(error) not in errors:
                errors.append(str(error))
            verdicts.append("The data could not be checked.")
        else:
            _print_with_notes(found.table, found.notes)
            errors += found.faults
            verdicts.append(f"{name}: {found.verdict()}")
    text = "\n".join([*errors, *verdicts])
    if errors:
        raise InputError(text)
    print(sanitize(text))


def _check_as_windows(name: str, overrides: Sequence[str]) -> "Findings":
    """Run windows_check, then spawn_check. Only a config that is wrong on every system raises."""
    from framework.config.fields import dotted
    from framework.config.load import callables_in, load_for_any_system
    from framework.tools.windows_check import (
        Findings,
        check_code,
        check_names,
        check_paths,
        choose_root,
        counted,
    )

    config, missing = load_for_any_system(name, *overrides)
    root = choose_root(config)
    workers = config.training.platform_settings.windows.num_workers
    settings = f"Windows would use num_workers: {workers}, start_method: spawn, data_root: {root.on_windows}"
    findings = Findings(settings, tried=["the settings"])
    absent = check_paths(config, missing, findings)
    if config.run.compile:
        findings.notes.append("run.compile needs Visual Studio's compiler, cl, on Windows.")

    # The project's place on Windows is unknown, so count path lengths from the shortest possible one.
    project = PureWindowsPath("C:/", Path.cwd().name)
    names = check_names(Path(), str(project), findings, but_not=root.folder)
    if root.folder:
        names += check_names(root.folder, str(project / root.on_windows), findings)
    if names:
        findings.tried.append(counted(names, "file name"))

    references = [one for key, one in callables_in(config.model_dump()).items() if key not in missing]
    if files := check_code(references, findings):
        findings.tried.append(counted(files, "Python file"))

    if needed := next((key for key in absent if key[0] == "data"), None):
        findings.notes.append(f"Workers and batches were not tried: they need {dotted(needed)}.")
        return findings
    ensure_user_name()
    from framework.tools.spawn_check import try_batches

    try_batches(config, root, absent, findings)
    return findings


def _print_with_notes(lines: Sequence[str], notes: Sequence[str]) -> None:
    # Flush, so that the errors come after these lines where stdout and stderr share a pipe.
    print(sanitize("\n".join([*lines, *(f"Note: {note}" for note in notes)])), flush=True)


def doctor(
    arguments: ConfigArguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check this machine: torch, GPU, CPUs, memory, disks and Docker. The config names the folders."""
    from framework.config.load import DEFAULT_CONFIG
    from framework.config.schema import Config
    from framework.tools.doctor import examine, problem

    config, findings = Config(), []
    name, _ = choose_config(arguments)
    # Outside a project there is no default config, and none is needed.
    if arguments or name != DEFAULT_CONFIG or os.path.exists(name):  # noqa: PTH110 - never raises
        try:
            _, config = read_config(arguments)
        except InputError as error:
            if arguments:
                raise
            hint = "Fix it: `crosstrain check` lists its faults. The checks below took the default settings."
            findings.append(problem("config", str(error).splitlines()[0], hint))
    system = {"crosstrain": __version__, "python": platform.python_version(), "os": os_name()}
    if not as_json:
        print("Crosstrain {crosstrain}, Python {python}, {os}\n".format(**system), flush=True)
    findings += examine(config)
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


def profile(
    arguments: ConfigArguments = None,
    tune: Annotated[bool, typer.Option("--tune", help=_TUNE)] = False,
    write: Annotated[bool, typer.Option("--write", help=_WRITE)] = False,
) -> None:
    """Show where a training step's time goes, and write a trace. It makes no run."""
    require_trust(*choose_config(arguments))
    name, config = read_config(arguments)
    ensure_user_name()
    from framework.tools.autotune import profile

    # As `train` does.
    keep_freed_memory()
    profile(name, config, tune=tune or write, write=write)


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
    unexpected, settings = split_run_arguments(run, overrides)
    if unexpected:
        raise InputError(f"argument {unexpected[0]}: is not an override. Write key.path=value, as in seed=1.")
    ensure_user_name()
    with lasting_imports():
        import_module("framework.tools.replay")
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
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help=_RUNS, show_default=False)],
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = None,
) -> None:
    """Write one HTML page about a run, or a comparison of several."""
    from framework.report.html import report_command

    print(f"Wrote {report_command(runs, output)}")
