"""crosstrain check"""

import json
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from framework.cli.common import ConfigArguments, choose_config, read_config, require_trust
from framework.host.errors import InputError
from framework.host.messages import safe_to_show
from framework.host.system import ensure_user_name

_AS = "Also try the project under Windows' rules: its settings, spawned workers and file names."
_DATA = "Also read every sample: count the classes, and find unreadable files and leaks between splits."


class _Outcome(NamedTuple):
    faults: list[str]
    verdict: str


def check(
    arguments: ConfigArguments = None,
    data: Annotated[bool, typer.Option("--data", help=_DATA)] = False,
    system: Annotated[str | None, typer.Option("--as", metavar="windows", help=_AS)] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema, for editors.")] = False,
) -> None:
    """Report every fault in a config. Only --data and --as import torch."""
    if schema:
        from framework.config.schema import json_schema

        print(json.dumps(json_schema(), indent=2))
    elif system is not None or data:
        require_trust(*choose_config(arguments))
        outcomes = [] if system is None else [_rehearse(system, arguments)]
        _conclude([*outcomes, _audit(arguments, outcomes)] if data else outcomes)
    else:
        from framework.config.idle import refuse_idle_settings
        from framework.config.load import placing_faults

        name, config = read_config(arguments)
        with placing_faults(config):
            refuse_idle_settings(config)
        print(f"{name}: no faults. Names of torch's models and optimisers are checked as a run starts.")


def _rehearse(system: str, arguments: list[str] | None) -> _Outcome:
    if system.lower() != "windows":
        cure = "Write --as windows, or leave it out to check the config for this system."
        raise InputError(f"argument --as {system}: only Windows can be rehearsed. {cure}")
    from framework.workflows.rehearsal.rehearse import rehearse

    name, overrides = choose_config(arguments)
    findings = rehearse(name, overrides)
    _show([findings.settings], findings.notes)
    return _Outcome(findings.faults, f"{name}: {findings.verdict()}")


def _audit(arguments: list[str] | None, earlier: Sequence[_Outcome]) -> _Outcome:
    try:
        name, config = read_config(arguments)
        ensure_user_name()
        from framework.workflows.audit import audit

        found = audit(config)
    except InputError as error:
        if not earlier:
            raise
        # What the rehearsal found must not be lost, nor the same fault told twice.
        is_told = any(str(error) in outcome.faults for outcome in earlier)
        return _Outcome([] if is_told else [str(error)], "The data could not be checked.")
    _show(found.table, found.notes)
    return _Outcome(found.faults, f"{name}: {found.verdict()}")


def _show(lines: Sequence[str], notes: Sequence[str]) -> None:
    # Flushed, so that the faults come after these where both streams go to one pipe.
    print(safe_to_show("\n".join([*lines, *(f"Note: {note}" for note in notes)])), flush=True)


def _conclude(outcomes: Sequence[_Outcome]) -> None:
    faults = [fault for outcome in outcomes for fault in outcome.faults]
    text = "\n".join([*faults, *(outcome.verdict for outcome in outcomes)])
    if faults:
        raise InputError(text)
    print(safe_to_show(text))
