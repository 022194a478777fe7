"""crosstrain predict"""

import os
import sys
from typing import Annotated

import typer

from framework.cli.common import Trust
from framework.cli.trained import Checkpoint, RunArgument, one_of, requesting, sorted_out
from framework.host.errors import InputError

_FILES = "Images, folders, wildcards, tables or arrays; and changes to settings, such as run.device=cpu."
_OUTPUT = "Write to this .csv or .jsonl file, not to the terminal."
_FORMAT = "By default, what the output's name says, or a table on the terminal."


def predict(
    run: RunArgument,
    arguments: Annotated[list[str], typer.Argument(metavar="FILES", help=_FILES, show_default=False)],
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = None,
    form: Annotated[str | None, typer.Option("--format", metavar="table|csv|jsonl", help=_FORMAT)] = None,
    top: Annotated[
        int | None, typer.Option("--top", metavar="K", min=1, help="The K likeliest classes.")
    ] = None,
    checkpoint: Checkpoint = None,
    trust: Trust = False,
) -> None:
    """Apply a trained run's model to files. The status is 2 if any could not be read."""
    files, overrides = sorted_out(run, arguments)
    if not files:
        raise InputError("Name what to predict after the run: crosstrain predict RUN FILES...")
    form, screen = form and one_of("--format", form, ["table", "csv", "jsonl"]), sys.stdout
    try:
        with requesting(run, overrides, checkpoint, trust) as request:
            from framework.workflows.trained.predict import predict as apply

            outcome = apply(request, files, screen, output, form, top)
    except BrokenPipeError:
        # `head` has seen enough. Python would fail again as it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), screen.fileno())
        return
    done = f"Predicted {outcome.predicted:,} sample{'s' * (outcome.predicted != 1)}"
    is_written = output not in (None, "-") and outcome.predicted
    done += f", into {output}." if is_written else "."
    if outcome.refused:
        raise InputError(f"{done} Some inputs could not be: see above.")
    if is_written:
        print(done, file=sys.stderr)
