"""Applies a trained model to files, and writes its answers as they come."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from framework.engine.devices import move, seeded_on
from framework.engine.gpu_errors import is_gpu_error
from framework.engine.precision import tf32_flags
from framework.host.errors import InputError, gist
from framework.host.files import local_path, write_atomically
from framework.host.terminal import ProgressLine
from framework.loader.keys import key
from framework.report.scores import printable
from framework.workflows.trained import writers
from framework.workflows.trained.answers import Answers, Classes, answers_for
from framework.workflows.trained.files import ARRAYS, check_kinds, expanded
from framework.workflows.trained.inputs import Batch, Reader
from framework.workflows.trained.output import check_output, is_same_file
from framework.workflows.trained.request import Request
from framework.workflows.trained.run import TrainedRun, opened

SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass
class Outcome:
    predicted: int = 0
    refused: int = 0


def predict(
    request: Request,
    files: Sequence[str],
    screen: TextIO,
    output: str | None,
    form: str | None,
    top: int | None,
) -> Outcome:
    """To `output`, or else to `screen`. `form` is table, csv or jsonl; by default, what the name says."""
    outcome, target = Outcome(), None if output in (None, "-") else local_path(output or "")
    form = _form(target, form)
    with opened(request) as run, closing(ProgressLine(sys.stderr)) as line:

        def refuse(fault: str) -> None:
            outcome.refused += 1
            line.say(printable(fault))

        def guard(path: Path) -> None:
            if target and is_same_file(path, target):
                raise InputError(f"argument --output {output}: is one of the inputs. Name another file.")

        paths = expanded(files, refuse)
        for path in *paths, local_path(run.config.data.root):
            guard(path)
        check_kinds(run, paths)
        if target:
            check_output(target, run)
        line.say(printable(f"Using {run.weights}."))
        writer = _writer(form, _has_rows(run, paths), is_file=target is not None)
        with ExitStack() as held:
            write = None
            for text, count in _texts(run, Reader(run, refuse, guard).batches(paths), writer, top, refuse):
                # Only now, so that an older file stays if there is nothing to put in its place.
                write = write or held.enter_context(_writing(target, screen, form))
                write(text)
                outcome.predicted += count
                if line.due and (target or not screen.isatty()):
                    line.show("Predicting", outcome.predicted, None, f"{outcome.predicted:,} samples")
    return outcome


def _form(target: Path | None, asked: str | None) -> str:
    named = SUFFIXES.get(target.suffix.lower()) if target else "table"
    if target and asked and named not in (None, asked):
        raise InputError(
            f"argument --format {asked}: does not go with the name {target}. Change one of them."
        )
    if form := asked or named:
        return form
    raise InputError(
        f"argument --output {target}: must end in .csv or .jsonl. Or pass --format csv or jsonl."
    )


def _has_rows(run: TrainedRun, paths: Sequence[Path]) -> bool:
    """A table for a run on images lists files, which have their own names."""
    steps = run.interface.preprocessing
    return not steps or steps.kind != "image" or any(one.suffix.lower() in ARRAYS for one in paths)


def _writer(form: str, has_rows: bool, is_file: bool) -> writers.Writer:
    if form == "jsonl":
        return writers.json_lines
    return writers.Csv(has_rows, is_file) if form == "csv" else writers.Table(has_rows)


@contextmanager
def _writing(target: Path | None, screen: TextIO, form: str) -> Iterator[Callable[[str], Any]]:
    if target:
        with write_atomically(target) as file:
            yield lambda text: file.write(text.encode("utf-8", "backslashreplace"))
    elif form != "table" and hasattr(screen, "buffer"):
        # In UTF-8, whatever the pipe's code page.
        yield lambda text: (screen.buffer.write(text.encode()), screen.buffer.flush())
    else:
        yield lambda text: print(text, end="", file=screen, flush=True)


def _texts(
    run: TrainedRun,
    batches: Iterator[Batch],
    writer: writers.Writer,
    top: int | None,
    refuse: Callable[[str], None],
) -> Iterator[tuple[str, int]]:
    device = run.device
    model, misfits = run.model().to(device), set[str]()
    answers: Answers | None = None
    own_code = run.model_inputs(model, device)
    with torch.no_grad(), tf32_flags("fp32"), seeded_on(device, key(run.config.seed, "predict")):
        for origins, inputs in batches:
            if (first := origins[0].file) in misfits:
                continue
            try:
                outputs = _outputs(
                    model, move(own_code(inputs) if own_code else inputs, device), first, answers
                )
            except InputError as error:
                # Inputs that were prepared here are all alike, so none of them would fit.
                if run.interface.preprocessing:
                    raise
                misfits.add(first)
                refuse(str(error))
                continue
            answers = answers or answers_for(run, outputs.shape[1], top)
            # A class that the model rules out may have the logit -inf.
            sound = outputs.amax(1).isfinite() if isinstance(answers, Classes) else outputs.isfinite().all(1)
            kept = [origin for origin, is_sound in zip(origins, sound.tolist(), strict=True) if is_sound]
            for file, row in sorted(set(origins) - set(kept)):
                place = file if row is None else f"{file}, row {row}"
                refuse(f"{place}: the model's answer is not finite. Look for NaN or huge values in it.")
            if kept:
                yield writer(kept, answers.records(outputs[sound]), answers), len(kept)


def _outputs(model: nn.Module, inputs: Tensor, file: str, earlier: Answers | None) -> Tensor:
    """A row for each sample, on the CPU."""
    cure = "For such a model, export its weights, and call it from your own code."
    try:
        outputs = model(inputs)
    except (RuntimeError, TypeError, IndexError) as error:
        if is_gpu_error(error):
            raise
        given = f"{str(inputs.dtype).removeprefix('torch.')} of shape {list(inputs.shape)}"
        several = f" {cure}" * isinstance(error, TypeError | NotImplementedError)
        raise InputError(
            f"{file}: the model can't be called with {given} ({gist(error)}).{several}"
        ) from None
    if not isinstance(outputs, Tensor) or (len(inputs) > 1 and outputs.shape[:1] != inputs.shape[:1]):
        given = (
            f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        )
        raise InputError(f"The model gives {given} for {len(inputs)} samples, not a row for each. {cure}")
    rows = outputs.float().reshape(len(inputs), -1).cpu()
    if earlier and rows.shape[1] != len(earlier.names):
        raise InputError(f"{file}: gives another number of outputs than the files before. Predict it alone.")
    return rows
