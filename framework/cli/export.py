"""crosstrain export"""

from typing import Annotated

import typer

from framework.cli.common import Trust
from framework.cli.trained import Checkpoint, Overrides, RunArgument, one_of, requesting, sorted_out
from framework.host.errors import InputError

_FORMATS = ("safetensors", "pt2", "onnx", "all")
_FORMAT = "Repeat it for several. By default, each that the model and the installed packages allow."
_OUTPUT = "A folder, or a file such as model.onnx. By default, export/ in the run folder."


def export(
    run: RunArgument,
    arguments: Overrides = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", metavar="|".join(_FORMATS), help=_FORMAT)
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="PATH", help=_OUTPUT)] = None,
    checkpoint: Checkpoint = None,
    trust: Trust = False,
) -> None:
    """Write a trained run's model for use elsewhere, with its class names and preprocessing."""
    strays, _ = sorted_out(run, arguments)
    if stray := next((word for word in strays if "=" not in word), None):
        option = "--format" if stray.lower() in _FORMATS else "--output"
        raise InputError(f"argument {stray}: is not a setting. Did you mean {option} {stray}?")
    wanted = [one_of("--format", name.strip(), _FORMATS) for one in formats or () for name in one.split(",")]
    with requesting(run, arguments or [], checkpoint, trust) as request:
        from framework.workflows.trained.export import export as write

        outcome = write(request, wanted, output)
    from framework.report.scores import printable

    lines = [f"Weights {outcome.weights}"]
    for path, (content, difference) in outcome.files.items():
        check = "its tensors are the checkpoint's; the model was not run"
        if difference is not None:
            check = f"its outputs differ from the trained model's by at most {difference:.1e}"
        if difference == 0:
            check = "its outputs equal the trained model's"
        size = f"{len(content) / 1e6:,.1f} MB" if len(content) >= 1e5 else f"{len(content) / 1e3:.0f} kB"
        lines.append(f"Wrote   {path} ({size}): {check}")
    lines.append(f"Wrote   {outcome.description}: the classes and the preprocessing")
    print(*map(printable, lines), sep="\n")
