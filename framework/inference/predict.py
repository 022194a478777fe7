"""`crosstrain predict`: applies a trained model to files or texts, and writes what it answers."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from framework.engine.devices import is_gpu_error, move_to_device, seeded_on
from framework.engine.precision import tf32_flags
from framework.host.errors import InputError, short_error
from framework.host.files import local_path, write_atomically
from framework.host.terminal import ProgressLine
from framework.inference.load import (
    MODEL_CODE,
    TASK_CODE,
    InferenceRequest,
    TrainedRun,
    UnbuiltTaskError,
    open_run,
)
from framework.inference.model_inputs import (
    PREDICT_HINT,
    Batch,
    InputReader,
    check_file_types,
    expand,
    image_files,
    is_array,
    micro_batch_size,
)
from framework.inference.outputs import (
    Decoder,
    Formatter,
    Predictions,
    check_output,
    is_same_file,
    task_records,
)
from framework.inference.task_inputs import Refuse, Sample, in_file, in_memory
from framework.loader.rng import derive_seed
from framework.report.console import escape_control

_OUTPUT_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass
class PredictResult:
    """How many samples were predicted, and how many inputs were refused."""

    predicted: int = 0
    refused: int = 0


def predict(
    request: InferenceRequest,
    files: Sequence[str],
    screen: TextIO,
    output: str | None,
    format_name: str | None,
    top: int | None,
    texts: Sequence[str] = (),
) -> PredictResult:
    """Write predictions to `output`, or else to `screen`. The format is by default what the name says."""
    result, target = PredictResult(), None if output in (None, "-") else local_path(output or "")
    format_name = _choose_format(target, format_name)
    code = code_to_predict(files, texts)
    with open_run(request, code) as run, closing(ProgressLine(sys.stderr)) as progress, ExitStack() as stack:

        def refuse(message: str) -> None:
            result.refused += 1
            progress.say(escape_control(message))

        def check_not_output(path: Path) -> None:
            if target and is_same_file(path, target):
                raise InputError(f"argument --output {output}: is one of the inputs. Name another file.")

        predictor = Predictor(run, files, texts, top, refuse, check_not_output)
        if target:
            check_output(target, run)
        progress.say(escape_control(f"Using {run.weights}."))
        # For a run on images, a table lists files, which have their own names.
        preprocessing = run.signature.preprocessing
        has_rows = not preprocessing or preprocessing.kind != "image" or any(map(is_array, predictor.paths))
        formatter = Formatter(format_name, has_rows, target is not None, predictor.by_task)
        # A CSV file has one header, and a task may return a new key at any time.
        waits, waiting, write = predictor.by_task and format_name == "csv", Predictions(), None
        for predictions in stack.enter_context(closing(predictor.batches())):
            # Only now, so that an older file stays if there is nothing to put in its place.
            write = write or stack.enter_context(_open_output(target, screen, format_name))
            if waits:
                waiting += predictions
            else:
                write(formatter.format(predictions))
            result.predicted += len(predictions)
            if progress.due and (target or not screen.isatty()):
                progress.show("Predicting", result.predicted, None, f"{result.predicted:,} samples")
        if write and waiting:
            write(formatter.format(waiting))
    return result


def code_to_predict(files: Sequence[str], values: Sequence[Any]) -> Sequence[str]:
    """Arrays go straight to the model. Anything else may be for the task."""
    return TASK_CODE if values or not all(is_array(Path(file)) for file in files) else MODEL_CODE


class Predictor:
    """Predicts files and values in memory: with the task's `predict`, or else with the model alone."""

    def __init__(
        self,
        run: TrainedRun,
        files: Sequence[str],
        values: Sequence[Any],
        top: int | None,
        refuse: Refuse,
        check_file: Callable[[Path], Any] = bool,
    ) -> None:
        self._run, self._values, self._top = run, values, top
        self._refuse, self._check_file = refuse, check_file
        self.paths = expand(files, refuse)
        for path in *self.paths, local_path(run.config.data.root):
            check_file(path)
        is_for_task = "task.name" in code_to_predict(files, values)
        is_for_task &= bool(values) or not all(map(is_array, self.paths))
        self._built = self._build() if is_for_task else None
        self.by_task = self._built is not None
        if self.by_task and top:
            raise InputError(
                f"argument --top {top}: the task's predict() decides what is written. Remove it."
            )
        if values and not self.by_task:
            hint = f"For texts or objects, {PREDICT_HINT}. In Python, name a file with a pathlib.Path."
            raise InputError(f"{run.folder.path}: predicts only files. {hint}")
        if not self.by_task:
            check_file_types(run, self.paths)

    def _build(self) -> tuple[nn.Module, Any] | None:
        try:
            return self._run.build_if_task_has("predict", self._run.device)
        except UnbuiltTaskError as error:
            # The run's own preprocessing can do without the task, and warns of that.
            if self._run.signature.preprocessing and not self._values:
                return None
            raise error.cause from None

    def batches(self) -> Generator[Predictions, None, None]:
        run = self._run
        if self._built is None:
            batches = InputReader(run, self._refuse, self._check_file).batches(self.paths)
            yield from _predict_batches(run, batches, self._top, self._refuse)
            return
        model, task = self._built
        model = run.with_weights(model, "fp32").to(run.device)
        with _predicting(run):
            # A list holds one kind of input.
            for _, alike in groupby(
                self._samples(), lambda sample: isinstance(sample[1], str) or type(sample[1])
            ):
                while batch := list(islice(alike, micro_batch_size(run))):
                    origins, inputs = zip(*batch, strict=True)
                    records = task_records(task.predict(model, list(inputs)), len(inputs))
                    yield list(zip(origins, records, strict=True))

    def _samples(self) -> Iterator[Sample]:
        preprocessing = self._run.signature.preprocessing
        levels = preprocessing.levels if preprocessing else None
        yield from in_memory(self._values, levels)
        for path in chain.from_iterable(image_files(path, self._refuse) for path in self.paths):
            self._check_file(path)
            yield from in_file(path, levels, self._refuse)


@contextmanager
def _predicting(run: TrainedRun) -> Iterator[None]:
    with torch.no_grad(), tf32_flags("fp32"), seeded_on(run.device, derive_seed(run.config.seed, "predict")):
        yield


def _predict_batches(
    run: TrainedRun, batches: Iterator[Batch], top: int | None, refuse: Refuse
) -> Iterator[Predictions]:
    device = run.device
    model, refused_files = run.model().to(device), set[str]()
    decoder: Decoder | None = None
    transform = run.input_transform(model, device)
    with _predicting(run):
        for origins, inputs in batches:
            if (file := str(origins[0].file)) in refused_files:
                continue
            try:
                inputs = move_to_device(transform(inputs) if transform else inputs, device)
                outputs = _forward(model, inputs, file)
                if decoder and outputs.shape[1] != len(decoder.names):
                    problem = "gives another number of outputs than the files before"
                    raise InputError(f"{file}: {problem}. Predict it alone.")
            except InputError as error:
                # Inputs that were preprocessed here are all alike, so none of them would fit.
                if run.signature.preprocessing:
                    raise
                refused_files.add(file)
                refuse(str(error))
                continue
            decoder = decoder or Decoder(run, outputs.shape[1], top)
            is_finite = decoder.is_finite(outputs)
            kept = list(compress(origins, is_finite.tolist()))
            for name, row, _ in sorted(set(origins) - set(kept)):
                place = name if row is None else f"{name}, row {row}"
                refuse(f"{place}: the model's answer is not finite. Look for NaN or huge values in it.")
            if kept:
                records = decoder.records(outputs[is_finite])
                yield list(zip(kept, records, strict=True))


def _forward(model: nn.Module, inputs: Tensor, file: str) -> Tensor:
    """The model's outputs as a row for each sample, on the CPU."""
    hint = f"For such a model, {PREDICT_HINT}, or export it and call it from your own code."
    try:
        outputs = model(inputs)
    except (RuntimeError, TypeError, IndexError) as error:
        if is_gpu_error(error):
            raise
        given = f"{str(inputs.dtype).removeprefix('torch.')} of shape {list(inputs.shape)}"
        problem = f"{file}: the model can't be called with {given} ({short_error(error)})."
        takes_other_arguments = isinstance(error, TypeError | NotImplementedError)
        raise InputError(f"{problem} {hint}" if takes_other_arguments else problem) from None
    if not isinstance(outputs, Tensor) or (len(inputs) > 1 and outputs.shape[:1] != inputs.shape[:1]):
        got = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise InputError(f"The model gives {got} for {len(inputs)} samples, not a row for each. {hint}")
    return outputs.float().reshape(len(inputs), -1).cpu()


def _choose_format(target: Path | None, asked: str | None) -> str:
    implied = _OUTPUT_FORMATS.get(target.suffix.lower()) if target else "table"
    if target and asked and implied not in (None, asked):
        raise InputError(f"argument --format {asked}: does not go with the name {target}. Change one.")
    if name := asked or implied:
        return name
    raise InputError(f"argument --output {target}: must end in .csv or .jsonl. Or pass --format.")


@contextmanager
def _open_output(target: Path | None, screen: TextIO, format_name: str) -> Iterator[Callable[[str], Any]]:
    if target:
        with write_atomically(target) as file:
            yield lambda text: file.write(text.encode("utf-8", "backslashreplace"))
    elif format_name != "table" and hasattr(screen, "buffer"):
        # In UTF-8, whatever the pipe's code page.
        yield lambda text: (screen.buffer.write(text.encode()), screen.buffer.flush())
    else:
        yield lambda text: print(text, end="", file=screen, flush=True)
