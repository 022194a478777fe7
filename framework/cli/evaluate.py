"""crosstrain evaluate"""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from framework.cli.common import Trust
from framework.cli.trained import Checkpoint, Overrides, RunArgument, one_of, requesting, sorted_out
from framework.host.errors import InputError

if TYPE_CHECKING:
    from framework.workflows.trained.evaluate import Scores

_SPLIT = "By default test, or else val. Other data that has no splits is scored whole."


def evaluate(
    run: RunArgument,
    arguments: Overrides = None,
    split: Annotated[str | None, typer.Option("--split", metavar="val|test|train", help=_SPLIT)] = None,
    checkpoint: Checkpoint = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    trust: Trust = False,
) -> None:
    """Score a trained run on its own data, or with data.root=OTHER on other data."""
    strays, _ = sorted_out(run, arguments)
    if stray := next((word for word in strays if "=" not in word), None):
        raise InputError(f"argument {stray}: is not a setting. To score other data, write data.root={stray}")
    split = split and one_of("--split", split, ["val", "test", "train"])
    with requesting(run, arguments or [], checkpoint, trust) as request:
        from framework.workflows.trained.evaluate import evaluate as score

        scores = score(request, split)
    if as_json:
        # JSON has no NaN or infinity.
        print(json.dumps(json.loads(json.dumps(scores.as_record()), parse_constant=lambda _: None), indent=2))
    else:
        _show(scores)


def _show(scores: "Scores") -> None:
    from framework.report.scores import lines_of, printable

    count = scores.metrics[f"{scores.split}/count"]
    part = "all of it" if scores.split == "all" else f"the {scores.split} split"
    data = "The run's own" if scores.is_the_runs_data else "Not the run's (its fingerprint differs)"
    skipped = f", and {len(scores.skipped):,} skipped" * bool(scores.skipped)
    figures = [f"{name} {value:.4f}" for name, value in scores.metrics.items() if not name.endswith("/count")]
    lines = [
        f"Weights {scores.weights}",
        f"Data    {data}: {part}, {count:,} sample{'s' * (count != 1)}{skipped}",
        f"Scores  {'  '.join(figures)}",
    ]
    if scores.copies:
        rest = {
            name: value for name, value in scores.copies["metrics"].items() if not name.endswith("/count")
        }
        without = "  ".join(f"{name} {value:.4f}" for name, value in rest.items()) or "no sample is left"
        lines.append(f"        Without the copies ({scores.copies['count']:,}): {without}")
    print(*map(printable, lines), sep="\n")
    if scores.details:
        print("", *lines_of(scores.details), sep="\n")
