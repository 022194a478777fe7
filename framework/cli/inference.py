"""The commands that use a trained run: evaluate, predict and export."""

import csv
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from framework.cli.common import Overrides, Trust, split_run_arguments
from framework.host.errors import InputError, suggestion
from framework.host.system import lasting_imports

if TYPE_CHECKING:
    from framework.inference.evaluate import Scores
    from framework.inference.load import InferenceRequest

_RUN = "A run folder, or a checkpoint in one."
_Run = Annotated[str, Argument(metavar="RUN", help=_RUN, show_default=False)]
_RUNS = "A run folder, a checkpoint in one, or the folder of a sweep with --folds, to average its models."
_Runs = Annotated[str, Argument(metavar="RUN", help=_RUNS, show_default=False)]
_CHECKPOINT = "The weights to use. By default, those that the run's test score came from."
_Checkpoint = Annotated[str | None, Option("--checkpoint", metavar="best|last|FILE", help=_CHECKPOINT)]

_SPLIT = "By default test, or else val. Other data that has no splits is scored whole."
_FILES = (
    "Images, folders, wildcards, texts, tables or arrays; and changes to settings, such as run.device=cpu."
)
_TEXT = "A text for the task's own predict. Repeat it for several."
_OUTPUT = "Write to this .csv or .jsonl file, not to the terminal."
_COLUMNS = "Write only these columns, and rename them, as in id,target=probability_yes."
_FORMAT = "By default, what the output's name says, or a table on the terminal."

_EXPORT_FORMATS = ("task", "safetensors", "pt2", "onnx", "all")
_EXPORT_FORMAT = "Repeat it for several. By default the task's own, or else each that is possible."
_EXPORT_OUTPUT = "A folder, or a file such as model.onnx. By default, export/ in the run folder."


def evaluate(
    run: _Runs,
    arguments: Overrides = None,
    split: Annotated[str | None, Option("--split", metavar="val|test|train", help=_SPLIT)] = None,
    checkpoint: _Checkpoint = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    trust: Trust = False,
) -> None:
    """Score a trained run on its own data, or with data.root=OTHER on other data."""
    unexpected, _ = split_run_arguments(run, arguments)
    if stray := next((word for word in unexpected if "=" not in word), None):
        raise InputError(f"argument {stray}: is not a setting. To score other data, write data.root={stray}")
    split = split and _check_choice("--split", split, ["val", "test", "train"])
    with _inference_request(run, arguments or [], checkpoint, trust) as request:
        from framework.inference.evaluate import evaluate

        scores = evaluate(request, split)
    if as_json:
        print(json.dumps(scores.as_record(), indent=2))
    else:
        _print_scores(scores)


def _print_scores(scores: "Scores") -> None:
    from framework.report.console import escape_control, score_table

    count = scores.metrics[f"{scores.split}/count"]
    part = "all of it" if scores.split == "all" else f"the {scores.split} split"
    data = "The run's own" if scores.is_the_runs_data else "Not the run's (its fingerprint differs)"
    skipped = f", and {len(scores.skipped):,} skipped" * bool(scores.skipped)
    paths = ", ".join(str(path) for path, _ in scores.folds)
    mean = f"The mean of {len(scores.folds)} folds' models: {paths}"
    lines = [
        f"Weights {mean if scores.folds else scores.weights}",
        f"Data    {data}: {part}, {count:,} sample{'s' * (count != 1)}{skipped}",
        f"Scores  {_format_metrics(scores.metrics)}",
    ]
    if scores.copies:
        without = _format_metrics(scores.copies["metrics"]) or "no sample is left"
        lines.append(f"        Without the copies ({scores.copies['count']:,}): {without}")
    print(*map(escape_control, lines), sep="\n")
    if scores.details:
        print("", *score_table(scores.details), sep="\n")


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if not name.endswith("/count"))


def predict(
    run: _Runs,
    arguments: Annotated[list[str] | None, Argument(metavar="FILES", help=_FILES, show_default=False)] = None,
    texts: Annotated[list[str] | None, Option("--text", metavar="TEXT", help=_TEXT)] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = None,
    output_format: Annotated[str | None, Option("--format", metavar="table|csv|jsonl", help=_FORMAT)] = None,
    top: Annotated[int | None, Option("--top", metavar="K", min=1, help="The K likeliest classes.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Every class's probability.")] = False,
    columns: Annotated[str | None, Option("--columns", metavar="NAMES", help=_COLUMNS)] = None,
    checkpoint: _Checkpoint = None,
    trust: Trust = False,
) -> None:
    """Apply a trained run's model to files or texts. The status is 2 if any could not be read."""
    files, overrides = split_run_arguments(run, arguments)
    if not (files or texts):
        raise InputError(
            "Name what to predict after the run: crosstrain predict RUN FILES..., or --text TEXT"
        )
    output_format = output_format and _check_choice("--format", output_format, ["table", "csv", "jsonl"])
    stdout, chosen = sys.stdout, next(csv.reader([columns or ""], skipinitialspace=True))
    try:
        with _inference_request(run, overrides, checkpoint, trust) as request:
            from framework.inference.outputs import Wanted
            from framework.inference.predict import predict

            wanted = Wanted(top, probabilities)
            outcome = predict(request, files, stdout, output, output_format, wanted, texts or (), chosen)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
        return
    done = f"Predicted {outcome.predicted:,} sample{'s' * (outcome.predicted != 1)}"
    is_written = output not in (None, "-") and outcome.predicted
    done += f", into {output}." if is_written else "."
    if outcome.refused:
        raise InputError(f"{done} Some inputs could not be: see above.")
    if is_written:
        print(done, file=sys.stderr)


def export(
    run: _Run,
    arguments: Overrides = None,
    formats: Annotated[
        list[str] | None, Option("--format", metavar="|".join(_EXPORT_FORMATS), help=_EXPORT_FORMAT)
    ] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", help=_EXPORT_OUTPUT)] = None,
    checkpoint: _Checkpoint = None,
    trust: Trust = False,
) -> None:
    """Write a trained run's model for use elsewhere, with its class names and preprocessing."""
    unexpected, _ = split_run_arguments(run, arguments)
    if stray := next((word for word in unexpected if "=" not in word), None):
        option = "--format" if stray.lower() in _EXPORT_FORMATS else "--output"
        raise InputError(f"argument {stray}: is not a setting. Did you mean {option} {stray}?")
    names = ",".join(formats).split(",") if formats else []
    wanted = [_check_choice("--format", name.strip(), _EXPORT_FORMATS) for name in names]
    with _inference_request(run, arguments or [], checkpoint, trust) as request:
        from framework.inference.export import export

        outcome = export(request, wanted, output)
    from framework.report.console import escape_control

    lines = [f"Weights {outcome.weights}"]
    for path, (content, difference) in outcome.files.items():
        if difference is None:
            check = "its tensors are the checkpoint's; the model was not run"
        elif difference == 0:
            check = "its outputs equal the trained model's"
        else:
            check = f"its outputs differ from the trained model's by at most {difference:.1e}"
        size = f"{len(content) / 1e6:,.1f} MB" if len(content) >= 1e5 else f"{len(content) / 1e3:.0f} kB"
        lines.append(f"Wrote   {path} ({size}): {check}")
    if outcome.description:
        lines.append(f"Wrote   {outcome.description}: the classes and the preprocessing")
    else:
        lines.append(f"Wrote   {outcome.path}: the task's own export")
    print(*map(escape_control, lines), sep="\n")


@contextmanager
def _inference_request(
    run: str, overrides: Sequence[str], checkpoint: str | None, trust: bool
) -> Iterator["InferenceRequest"]:
    """Import torch and make the request. Inside, prints go to stderr, to keep them out of the results."""
    with nullcontext() if "torch" in sys.modules else lasting_imports():
        from framework.inference.load import InferenceRequest

    with redirect_stdout(sys.stderr):
        yield InferenceRequest(run, overrides, checkpoint, trust)


def _check_choice(option: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        hint = suggestion(value, choices) or f"Choose from: {', '.join(choices)}."
        raise InputError(f"argument {option} {value}: is not known. {hint}")
    return value.lower()
