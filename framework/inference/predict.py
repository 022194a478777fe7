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
from framework.host.errors import InputError, SettingError, short_error
from framework.host.files import local_path, write_atomically
from framework.host.terminal import ProgressLine
from framework.inference.ensemble import Ensemble
from framework.inference.load import MODEL_CODE, TASK_CODE, InferenceRequest, TrainedRun, UnbuiltTaskError
from framework.inference.model_inputs import (
    PREDICT_HINT,
    InputReader,
    check_file_types,
    expand,
    image_files,
    is_array,
    is_table_or_array,
    micro_batch_size,
)
from framework.inference.outputs import (
    Decoder,
    Formatter,
    Predictions,
    Wanted,
    check_output,
    is_same_file,
    task_records,
)
from framework.inference.task_inputs import Refuse, Sample, in_file, in_memory
from framework.loader.rng import derive_seed
from framework.report.console import escape_control
from framework.tasks.builtin import over_views

_OUTPUT_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_BY_TASK = "the task's predict() decides what is written"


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
    wanted: Wanted,
    texts: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> PredictResult:
    """Write predictions to `output`, or else to `screen`. The format is by default what the name says."""
    result, target = PredictResult(), None if output in (None, "-") else local_path(output or "")
    format_name, ensemble = _choose_format(target, format_name), Ensemble(request)
    if columns and format_name == "jsonl":
        raise InputError("argument --columns: JSON Lines has no columns. Remove it, or write a .csv file.")

    def refuse(message: str) -> None:
        # Once, and not for each fold.
        if ensemble.is_last:
            result.refused += 1
            progress.say(escape_control(message))

    def check_not_output(path: Path) -> None:
        if target and is_same_file(path, target):
            raise InputError(f"argument --output {output}: is one of the inputs. Name another file.")

    def write_all(predictor: Predictor, batches: Iterator[Predictions]) -> None:
        formatter = Formatter(format_name, predictor.has_rows, bool(target), predictor.by_task, columns)
        # A CSV file has one header, and chosen columns must be known.
        waits = predictor.may_add_columns and (format_name == "csv" or bool(columns))
        waiting, write = Predictions(), None
        for predictions in batches:
            text = "" if waits else formatter.format(predictions)
            # An earlier fold's batch is only formatted, so that a wrong column is found at once.
            if not ensemble.is_last:
                continue
            # Only now, so that an older file stays if there is nothing to put in its place.
            write = write or stack.enter_context(_open_output(target, screen, format_name))
            write(text)
            waiting += predictions if waits else []
            result.predicted += len(predictions)
            if progress.due and (target or not screen.isatty()):
                progress.show("Predicting", result.predicted, None, f"{result.predicted:,} samples")
        if write and waiting:
            write(formatter.format(waiting))

    with closing(ProgressLine(sys.stderr)) as progress, ExitStack() as stack:
        for member in ensemble.requests:
            with ensemble.open(member, code_to_predict(files, texts)) as run:
                predictor = Predictor(run, ensemble, files, texts, wanted, refuse, check_not_output)
                if target:
                    check_output(target, run)
                progress.say(escape_control(f"Using {run.weights}."))
                with closing(predictor.batches()) as batches:
                    write_all(predictor, batches)
    return result


def code_to_predict(files: Sequence[str], values: Sequence[Any]) -> Sequence[str]:
    """Arrays go straight to the model. Anything else may be for the task."""
    return TASK_CODE if values or not all(is_array(Path(file)) for file in files) else MODEL_CODE


class Predictor:
    """Predicts files and values in memory: with the task's `predict`, or else with the model alone."""

    def __init__(
        self,
        run: TrainedRun,
        ensemble: Ensemble,
        files: Sequence[str],
        values: Sequence[Any],
        wanted: Wanted,
        refuse: Refuse,
        check_file: Callable[[Path], Any] = bool,
    ) -> None:
        self._run, self._ensemble, self._values, self._wanted = run, ensemble, values, wanted
        self._refuse, self._check_file = refuse, check_file
        self.paths = expand(files, refuse)
        for path in *self.paths, local_path(run.config.data.root):
            check_file(path)
        is_for_task = "task.name" in code_to_predict(files, values)
        is_for_task &= bool(values) or not all(map(is_array, self.paths))
        self._built = self._build() if is_for_task else None
        self.by_task = self._built is not None
        if self.by_task and any(wanted):
            raise InputError(f"argument {wanted.option}: {_BY_TASK}. Remove it.")
        if self.by_task and ensemble.has_folds:
            raise ensemble.cannot_average(_BY_TASK)
        if values and not self.by_task:
            hint = f"For texts or objects, {PREDICT_HINT}. In Python, name a file with a pathlib.Path."
            raise InputError(f"{run.folder.path}: predicts only files. {hint}")
        if not self.by_task:
            check_file_types(run, self.paths)

    @property
    def has_rows(self) -> bool:
        """For a run on images, a table lists files, which have their own names."""
        preprocessing = self._run.signature.preprocessing
        return not preprocessing or preprocessing.kind != "image" or any(map(is_array, self.paths))

    @property
    def may_add_columns(self) -> bool:
        """A task may return a new key at any time, and a later table may have an id column."""
        return self.by_task or any(is_table_or_array(path) and not is_array(path) for path in self.paths[1:])

    def _build(self) -> tuple[nn.Module, Any] | None:
        try:
            return self._run.build_if_task_has("predict", self._run.device)
        except UnbuiltTaskError as error:
            # The run's own preprocessing can do without the task, and warns of that.
            if self._run.signature.preprocessing and not self._values:
                return None
            raise error.cause from None

    def batches(self) -> Generator[Predictions, None, None]:
        """A fold before the last only adds to the ensemble's mean, and gives just its first batch."""
        run = self._run
        if self._built is None:
            yield from self._by_the_model()
            return
        model, task = self._built
        model = run.with_weights(model, "fp32").to(run.device)
        with predicting(run):
            # A list holds one kind of input.
            for _, alike in groupby(
                self._samples(), lambda sample: isinstance(sample[1], str) or type(sample[1])
            ):
                while batch := list(islice(alike, micro_batch_size(run))):
                    origins, inputs = zip(*batch, strict=True)
                    records = task_records(task.predict(model, list(inputs)), len(inputs))
                    yield list(zip(origins, records, strict=True))

    def _by_the_model(self) -> Iterator[Predictions]:
        run, ensemble, refuse = self._run, self._ensemble, self._refuse
        forward, refused_files = forward_of(run), set[str]()
        decoder: Decoder | None = None
        with predicting(run):
            for origins, inputs in InputReader(run, refuse, self._check_file).batches(self.paths):
                if (file := str(origins[0].file)) in refused_files:
                    continue
                try:
                    outputs = forward(inputs, file)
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
                is_wanted = ensemble.is_last or not decoder
                decoder = decoder or Decoder(run, outputs.shape[1], self._wanted)
                if ensemble.has_folds:
                    outputs = ensemble.mean_with(run, outputs)
                if not is_wanted:
                    continue
                is_finite = decoder.is_finite(outputs)
                kept = list(compress(origins, is_finite.tolist()))
                for name, row, *_ in compress(origins, (~is_finite).tolist()):
                    place = name if row is None else f"{name}, row {row}"
                    refuse(f"{place}: the model's answer is not finite. Look for NaN or huge values in it.")
                if kept:
                    records = decoder.records(outputs[is_finite])
                    yield list(zip(kept, records, strict=True))

    def _samples(self) -> Iterator[Sample]:
        preprocessing = self._run.signature.preprocessing
        levels = preprocessing.levels if preprocessing else None
        yield from in_memory(self._values, levels)
        for path in chain.from_iterable(image_files(path, self._refuse) for path in self.paths):
            self._check_file(path)
            yield from in_file(path, levels, self._refuse)


@contextmanager
def predicting(run: TrainedRun) -> Iterator[None]:
    with torch.no_grad(), tf32_flags("fp32"), seeded_on(run.device, derive_seed(run.config.seed, "predict")):
        yield


def forward_of(run: TrainedRun) -> Callable[[Tensor, str], Tensor]:
    """A function from a batch, and its file's name, to a row of outputs for each sample, on the CPU."""
    model, tta = run.model().to(run.device), run.tta
    transform = run.input_transform(model, run.device)

    def forward(inputs: Tensor, file: str) -> Tensor:
        inputs = move_to_device(transform(inputs) if transform else inputs, run.device)
        outputs = _forward(model, inputs, file)
        if tta:
            if inputs.ndim != 4:
                raise SettingError(
                    "task.args.tta", f"needs images, which {file} does not hold. Set it to null."
                )
            outputs = over_views(model, inputs, outputs, tta)
        return outputs.cpu()

    return forward


def _forward(model: nn.Module, inputs: Tensor, file: str) -> Tensor:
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
    return outputs.float().reshape(len(inputs), -1)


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
