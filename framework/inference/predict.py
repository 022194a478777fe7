"""`crosstrain predict`: turns files into batches, and applies a trained model to them."""

import glob
import logging
import math
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framework.config.schema import ArraysArgs
from framework.data.dataset import BuiltInDataset
from framework.data.decode import open_image
from framework.data.image_files import ImageFiles, ImageWalk, in_order, is_image_name, is_junk
from framework.data.listing import (
    ArrayStore,
    ImageStore,
    Indices,
    UnreadableSampleError,
    cache_of,
    join_names,
)
from framework.data.preprocessing import Preprocessing
from framework.data.sources.arrays import arrays_in, read_array_inputs, unpacked
from framework.data.sources.table import TableRows
from framework.engine.devices import is_gpu_error, move_to_device, seeded_on
from framework.engine.precision import tf32_flags
from framework.host.errors import InputError, short_error
from framework.host.files import host_path, local_path, write_atomically
from framework.host.terminal import ProgressLine
from framework.inference.load import (
    MODEL_CODE,
    TASK_CODE,
    InferenceRequest,
    TrainedRun,
    UnbuiltTaskError,
    open_run,
)
from framework.inference.outputs import (
    Decoder,
    Formatter,
    Predictions,
    SampleOrigin,
    check_output,
    is_same_file,
    task_records,
)
from framework.inference.table_inputs import open_table
from framework.inference.task_inputs import Refuse, Sample, in_file, in_memory
from framework.loader.rng import derive_seed
from framework.report.console import escape_control
from framework.runs.provenance import InputSpec

log = logging.getLogger("crosstrain")

_TABLE_SUFFIXES, _ARRAY_SUFFIXES = (".csv", ".tsv", ".txt"), (".npy", ".npz")
_OUTPUT_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 256, 1 << 22
_PREDICT_HINT = "give its task a method predict(model, inputs)"

# The model's inputs, and where each came from.
_Batch = tuple[list[SampleOrigin], Tensor]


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
        has_rows = not preprocessing or preprocessing.kind != "image" or any(map(_is_array, predictor.paths))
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
    return TASK_CODE if values or not all(_is_array(Path(file)) for file in files) else MODEL_CODE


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
        self.paths = _expand(files, refuse)
        for path in *self.paths, local_path(run.config.data.root):
            check_file(path)
        is_for_task = "task.name" in code_to_predict(files, values)
        is_for_task &= bool(values) or not all(map(_is_array, self.paths))
        self._built = self._build() if is_for_task else None
        self.by_task = self._built is not None
        if self.by_task and top:
            raise InputError(
                f"argument --top {top}: the task's predict() decides what is written. Remove it."
            )
        if values and not self.by_task:
            hint = f"For texts or objects, {_PREDICT_HINT}. In Python, name a file with a pathlib.Path."
            raise InputError(f"{run.folder.path}: predicts only files. {hint}")
        if not self.by_task:
            _check_file_types(run, self.paths)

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
            batches = _InputReader(run, self._refuse, self._check_file).batches(self.paths)
            yield from _predict_batches(run, batches, self._top, self._refuse)
            return
        model, task = self._built
        model = run.with_weights(model, "fp32").to(run.device)
        with _predicting(run):
            # A list holds one kind of input.
            for _, alike in groupby(
                self._samples(), lambda sample: isinstance(sample[1], str) or type(sample[1])
            ):
                while batch := list(islice(alike, _micro_batch_size(run))):
                    origins, inputs = zip(*batch, strict=True)
                    records = task_records(task.predict(model, list(inputs)), len(inputs))
                    yield list(zip(origins, records, strict=True))

    def _samples(self) -> Iterator[Sample]:
        preprocessing = self._run.signature.preprocessing
        levels = preprocessing.levels if preprocessing else None
        yield from in_memory(self._values, levels)
        for path in chain.from_iterable(_image_files(path, self._refuse) for path in self.paths):
            self._check_file(path)
            yield from in_file(path, levels, self._refuse)


@contextmanager
def _predicting(run: TrainedRun) -> Iterator[None]:
    with torch.no_grad(), tf32_flags("fp32"), seeded_on(run.device, derive_seed(run.config.seed, "predict")):
        yield


def _micro_batch_size(run: TrainedRun) -> int:
    return math.ceil(run.config.training.batch_size / run.config.training.accumulation_steps)


def _predict_batches(
    run: TrainedRun, batches: Iterator[_Batch], top: int | None, refuse: Refuse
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
    hint = f"For such a model, {_PREDICT_HINT}, or export it and call it from your own code."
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


# Finding and checking the input files


def _expand(arguments: Sequence[str], refuse: Refuse) -> list[Path]:
    """The files and folders that the arguments name. A Windows shell leaves wildcards to the program."""
    paths: list[Path] = []
    for word in arguments:
        if word and (found := next(filter(os.path.lexists, (host_path(word), local_path(word))), None)):
            paths.append(found)
        elif not any(wildcard in word for wildcard in "*?["):
            refuse(f"{word}: there is no such file or folder.")
        elif matches := _glob(str(local_path(word))):
            paths += matches
        else:
            refuse(f"{word}: no file matches it.")
    return paths


def _glob(pattern: str) -> list[Path]:
    # Brackets are more often part of a folder's name than a set of letters.
    tries = (glob.glob(text, recursive=True) for text in (pattern.replace("[", "[[]"), pattern))  # noqa: PTH207
    typed = set(Path(pattern).parts)
    found = [host_path(name) for name in sorted(next(filter(None, tries), []), key=in_order)]
    found = [path for path in found if not any(is_junk(part) for part in path.parts if part not in typed)]
    if "**" in pattern:
        # What is in these folders has been matched too.
        found = [path for path in found if not path.is_dir()]
    if pattern.endswith("*"):
        found = [path for path in found if path.is_dir() or is_image_name(path.name) or _is_array(path)]
    return found


def _image_files(path: Path, refuse: Refuse) -> Iterable[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 - never raises
        return [path]
    walk, top = ImageWalk(), path.resolve()
    try:
        names = walk.images_under(top)
    except InputError as error:
        refuse(str(error))
        return []
    walk.tell()
    if not names:
        refuse(f"{path}: holds no images. Name tables and arrays themselves.")
    return (path / name.partition("/")[2] for name in names)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in _ARRAY_SUFFIXES


def _is_table_or_array(path: Path) -> bool:
    has_suffix = path.suffix.lower() in _TABLE_SUFFIXES + _ARRAY_SUFFIXES
    return has_suffix and not os.path.isdir(path)  # noqa: PTH112 - never raises


def _takes_image_files(preprocessing: Preprocessing) -> bool:
    return preprocessing.kind == "image" and preprocessing.shape[0] in (1, 3)


def _check_file_types(run: TrainedRun, paths: Sequence[Path]) -> None:
    """Raise one error, not one for each file, if the run can't take their type at all."""
    preprocessing, spec = run.signature.preprocessing, run.signature.input
    for path in paths:
        if preprocessing is None and not _is_array(path):
            source = run.record["settings"]["data"]["source"]
            problem = f"can't be prepared for the model, as the run's source {source} did that itself"
            array = f"one array of shape {spec.batch_shape}" if spec else "one array"
            hint = f"Prepare the inputs as it does, save them with numpy.save as {array}, and name that file."
            raise InputError(f"{path}: {problem}. {hint} Or {_PREDICT_HINT}.")
        if preprocessing and not (_takes_image_files(preprocessing) or _is_table_or_array(path)):
            problem = f"the run takes numbers of shape {list(preprocessing.shape)}, not image files"
            hint = f"Name {'a table, or ' * bool(preprocessing.columns)}an .npy or .npz file."
            raise InputError(f"{path}: {problem}. {hint}")


def check_inputs_fit(store: ImageStore | ArrayStore, preprocessing: Preprocessing, where: Path) -> None:
    """Raise unless `preprocessing` can make the model's input from the samples in `store`."""
    shape, takes_images = preprocessing.shape, preprocessing.kind == "image"
    if isinstance(store, ImageStore):
        fits, found = _takes_image_files(preprocessing), "gives image files"
    else:
        fits = store.shape[1:] == shape
        if takes_images:
            # Grey and colour images are converted and resized.
            fits = store.holds_images and (fits or {store.shape[1], shape[0]} <= {1, 3})
        found = f"holds {'images' if store.holds_images else 'numbers'} of shape {list(store.shape[1:])}"
    if not fits:
        kind = "images (uint8, in an array)" if takes_images else "numbers"
        raise InputError(f"{where}: {found}, but the run takes {kind} of shape {list(shape)}.")


# Reading them


class _InputReader:
    """Reads images, tables and arrays as batches, with the run's preprocessing."""

    def __init__(self, run: TrainedRun, refuse: Refuse, check_image: Callable[[Path], None]) -> None:
        self._run, self._refuse, self._check_image = run, refuse, check_image
        self._preprocessing = run.signature.preprocessing

    def batches(self, paths: Iterable[Path]) -> Iterator[_Batch]:
        for has_rows, group in groupby(paths, _is_table_or_array):
            if has_rows:
                for path in group:
                    yield from self._row_batches(path)
            else:
                yield from self._image_batches(
                    file for path in group for file in _image_files(path, self._refuse)
                )

    def _batch_size(self, shape: Sequence[int]) -> int:
        fitting = _MAX_BATCH_VALUES // max(1, math.prod(shape))
        return max(1, min(_MAX_BATCH_SIZE, _micro_batch_size(self._run), fitting))

    def _image_batches(self, files: Iterator[Path]) -> Iterator[_Batch]:
        preprocessing = self._preprocessing
        assert preprocessing is not None

        def read(path: Path) -> Tensor | str:
            try:
                return preprocessing.from_image(open_image(path, levels=preprocessing.levels))
            except UnreadableSampleError as error:
                return str(error)

        # Pillow releases the GIL while it decodes and resizes. Each thread holds a whole image.
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
            while chunk := list(islice(files, self._batch_size(preprocessing.shape))):
                origins, images = [], []
                for path, image in zip(chunk, list(threads.map(read, chunk)), strict=True):
                    self._check_image(path)
                    if isinstance(image, str):
                        self._refuse(image)
                    else:
                        origins.append(SampleOrigin(path.as_posix()))
                        images.append(image)
                if images:
                    yield origins, torch.stack(images)

    def _row_batches(self, path: Path) -> Iterator[_Batch]:
        try:
            store = self._open(path)
        except InputError as error:
            self._refuse(str(error))
            return
        if isinstance(store, ImageFiles):
            yield from self._image_batches(store.path(row) for row in range(len(store)))
            return
        preprocessing, indices, dataset = self._preprocessing, np.arange(len(store)), None
        if preprocessing:
            # The labels are placeholders.
            dataset = BuiltInDataset(store, indices, indices, (), "classification", preprocessing)
        size = self._batch_size(preprocessing.shape if preprocessing else store.shape[1:])

        def read(rows: Indices) -> Iterator[_Batch]:
            try:
                inputs = dataset.fetch(rows)[0] if dataset else torch.from_numpy(store[rows])
            except InputError as error:
                if len(rows) == 1:
                    self._refuse(str(error))
                    return
                # Bisect, to find the bad rows and keep the others.
                for half in np.array_split(rows, 2):
                    yield from read(half)
            else:
                numbers = store.lines[rows] if isinstance(store, TableRows) else rows
                yield [SampleOrigin(path.as_posix(), number) for number in numbers.tolist()], inputs

        for start in range(0, len(store), size):
            yield from read(indices[start : start + size])

    def _open(self, path: Path) -> ImageFiles | ArrayStore:
        data, preprocessing = self._run.config.data, self._preprocessing
        if preprocessing is None:
            return _open_prepared(path, self._run.signature.input, cache_of(data))
        store: ImageFiles | ArrayStore
        if _is_array(path):
            args = ArraysArgs.model_validate(data.args if data.source == "arrays" else {})
            store = read_array_inputs(path, args, cache_of(data))
            # Each line of one colour image would pass for a grey image.
            if store.holds_images and store.shape[1::2] in ((1, 3), (1, 4)) and preprocessing.shape[-1] > 4:
                hint = "The first axis must count the images: save image[None]."
                raise InputError(f"{path}: looks like one colour image. {hint}")
        elif preprocessing.columns or preprocessing.kind == "image":
            store = open_table(path, data, preprocessing, self._refuse)
        else:
            raise InputError(f"{path}: the run was trained on arrays, so it knows no columns. Give an array.")
        check_inputs_fit(store, preprocessing, path)
        return store


def _open_prepared(path: Path, spec: InputSpec | None, cache: Path) -> ArrayStore:
    """Open an array that is ready for the model. `spec` is what the model took in training, if known."""
    arrays = arrays_in(path)
    if len(arrays) != 1:
        found = f"holds the arrays {join_names(arrays)}" if arrays else "holds no array"
        raise InputError(f"{path}: {found}. Save the model's input alone, with numpy.save.")
    (stored,) = arrays.values()
    array = unpacked(stored, cache).mapped()
    shape = list(array.shape)
    # A model takes integers or floats, and raw pixels must not pass for either.
    takes_floats = spec.highest is None if spec else array.dtype.kind == "f"
    fits = array.dtype.kind in ("f" if takes_floats else "biu") and array.ndim and array.size
    if not fits or (spec and array.ndim != 1 + len(spec.shape)):
        wanted = f"{spec.dtype} of shape {spec.batch_shape}" if spec else "numbers, a row for each sample"
        problem = f"holds {array.dtype} of shape {shape}, but the model takes {wanted}"
        raise InputError(f"{path}: {problem}. Prepare it as the run's source does.")
    # Integers may be text, which comes in any length.
    if spec and takes_floats and array.shape[1:] != spec.shape:
        log.warning("%s has the shape %s, and the model was trained on %s.", path, shape, spec.batch_shape)
    return _PreparedArray(array, spec.dtype if spec else "float32" if takes_floats else "int64")


class _PreparedArray(ArrayStore):
    def __init__(self, array: NDArray[Any], dtype: str) -> None:
        self._array, self._dtype = array, dtype
        self.shape, self.holds_images = array.shape, False

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.ascontiguousarray(self._array[rows], self._dtype)
