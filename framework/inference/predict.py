"""`crosstrain predict`: turns files into batches, and applies a trained model to them."""

import glob
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framework.config.schema import ArraysArgs, TableArgs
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
from framework.data.sources.table import TableRows, read_table_inputs
from framework.engine.devices import is_gpu_error, move_to_device, seeded_on
from framework.engine.precision import tf32_flags
from framework.host.errors import InputError, short_error
from framework.host.files import host_path, local_path, write_atomically
from framework.host.terminal import ProgressLine
from framework.inference.load import InferenceRequest, TrainedRun, opened
from framework.inference.outputs import (
    Classes,
    Csv,
    PredictionFormat,
    SampleOrigin,
    Table,
    Writer,
    answers_for,
    check_output,
    is_same_file,
    json_lines,
)
from framework.loader.rng import derive_seed
from framework.report.console import escape_control
from framework.runs.provenance import InputSpec

log = logging.getLogger("crosstrain")

TABLES, ARRAYS = (".csv", ".tsv", ".txt"), (".npy", ".npz")

MOST_SAMPLES, MOST_VALUES = 256, 1 << 22

SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def holds_rows(path: Path) -> bool:
    return path.suffix.lower() in TABLES + ARRAYS and not os.path.isdir(path)  # noqa: PTH112 - never raises


def expanded(words: Sequence[str], refuse: Callable[[str], None]) -> list[Path]:
    """Files and folders. A Windows shell leaves wildcards to the program."""
    paths: list[Path] = []
    for word in words:
        if word and (found := next(filter(os.path.lexists, (host_path(word), local_path(word))), None)):
            paths.append(found)
        elif not any(mark in word for mark in "*?["):
            refuse(f"{word}: there is no such file or folder.")
        elif matches := _matches(str(local_path(word))):
            paths += matches
        else:
            refuse(f"{word}: no file matches it.")
    return paths


def _matches(pattern: str) -> list[Path]:
    # Brackets are more often part of a folder's name than a set of letters.
    tries = (glob.glob(one, recursive=True) for one in (pattern.replace("[", "[[]"), pattern))  # noqa: PTH207
    typed = set(Path(pattern).parts)
    found = [host_path(name) for name in sorted(next(filter(None, tries), []), key=in_order)]
    found = [path for path in found if not any(is_junk(part) for part in path.parts if part not in typed)]
    # What ** matches is all listed already, at every depth.
    found = [path for path in found if "**" not in pattern or not path.is_dir()]
    if not pattern.endswith("*"):
        return found
    return [
        path for path in found if path.is_dir() or is_image_name(path.name) or path.suffix.lower() in ARRAYS
    ]


def check_kinds(run: TrainedRun, paths: Sequence[Path]) -> None:
    """Files of a kind that the run can't take at all are one mistake, not one each."""
    steps, seen = run.interface.preprocessing, run.interface.input
    if steps is None:
        if path := next((one for one in paths if one.suffix.lower() not in ARRAYS), None):
            source = run.record["settings"]["data"]["source"]
            problem = f"can't be prepared for the model, as the run's source {source} did that itself"
            array = f"one array of shape {seen.batch_shape}" if seen else "one array"
            cure = f"Prepare the inputs as it does, save them with numpy.save as {array}, and name that file."
            raise InputError(f"{path}: {problem}. {cure}")
    elif (steps.kind != "image" or steps.shape[0] not in (1, 3)) and (
        path := next((one for one in paths if not holds_rows(one)), None)
    ):
        problem = f"the run takes numbers of shape {list(steps.shape)}, not image files"
        raise InputError(
            f"{path}: {problem}. Name {'a table, or ' * bool(steps.columns)}an .npy or .npz file."
        )


class _Ready(ArrayStore):
    def __init__(self, array: NDArray[Any], dtype: str) -> None:
        self._array, self._dtype, self.shape, self.holds_images = array, dtype, array.shape, False

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.ascontiguousarray(self._array[rows], self._dtype)


def read_ready(path: Path, seen: InputSpec | None, cache: Path) -> ArrayStore:
    """`seen` is what the model took in training, if that is known."""
    arrays = arrays_in(path)
    if len(arrays) != 1:
        found = f"holds the arrays {join_names(arrays)}" if arrays else "holds no array"
        raise InputError(f"{path}: {found}. Save the model's input alone, with numpy.save.")
    (stored,) = arrays.values()
    array = unpacked(stored, cache).mapped()
    # A model takes whole numbers or floats, and raw pixels must not pass for either.
    takes_floats = seen.highest is None if seen else array.dtype.kind == "f"
    fits = array.dtype.kind in ("f" if takes_floats else "biu") and array.ndim and array.size
    if not fits or (seen and array.ndim != 1 + len(seen.shape)):
        wanted = (
            f"{seen.dtype} of shape {seen.batch_shape}" if seen else "numbers, with a row for each sample"
        )
        problem = f"holds {array.dtype} of shape {list(array.shape)}, but the model takes {wanted}"
        raise InputError(f"{path}: {problem}. Prepare it as the run's source does.")
    # Text comes in any length.
    if seen and takes_floats and array.shape[1:] != seen.shape:
        log.warning(
            "%s has the shape %s, and the model was trained on %s.", path, list(array.shape), seen.batch_shape
        )
    return _Ready(array, seen.dtype if seen else "float32" if takes_floats else "int64")


class Batch(NamedTuple):
    origins: list[SampleOrigin]
    inputs: Tensor


def check_store(store: ImageStore | ArrayStore, steps: Preprocessing, where: Path) -> None:
    """Whether `steps` can make the model's input of it."""
    if isinstance(store, ImageStore):
        found = None if steps.kind == "image" and steps.shape[0] in (1, 3) else "gives image files"
    elif steps.kind == "image":
        fits = store.shape[1:] == steps.shape or {store.shape[1], steps.shape[0]} <= {1, 3}
        found = None if store.holds_images and fits else _described(store)
    else:
        found = None if store.shape[1:] == steps.shape else _described(store)
    if found:
        kind = "images (uint8, in an array)" if steps.kind == "image" else "numbers"
        raise InputError(f"{where}: {found}, but the run takes {kind} of shape {list(steps.shape)}.")


def _described(store: ArrayStore) -> str:
    return f"holds {'images' if store.holds_images else 'numbers'} of shape {list(store.shape[1:])}"


class InputReader:
    """A file that can't be read goes to `refuse`, and the others go on. `guard` sees each one first."""

    def __init__(self, run: TrainedRun, refuse: Callable[[str], None], guard: Callable[[Path], None]) -> None:
        self._run, self._refuse, self._guard = run, refuse, guard
        self._steps = run.interface.preprocessing

    def batches(self, paths: Iterable[Path]) -> Iterator[Batch]:
        for has_rows, alike in groupby(paths, holds_rows):
            if has_rows:
                for path in alike:
                    yield from self._of_rows(path)
            else:
                yield from self._of_images(file for path in alike for file in self._image_files(path))

    def _size(self, shape: Sequence[int]) -> int:
        return max(1, min(MOST_SAMPLES, self._run.piece, MOST_VALUES // max(1, math.prod(shape))))

    def _image_files(self, path: Path) -> Iterable[Path]:
        if not os.path.isdir(path):  # noqa: PTH112 - never raises
            return [path]
        walk, top = ImageWalk(), path.resolve()
        try:
            names = walk.images_under(top)
        except InputError as error:
            self._refuse(str(error))
            return []
        walk.tell()
        if not names:
            self._refuse(f"{path}: holds no images. Name tables and arrays themselves.")
        return (path / name.partition("/")[2] for name in names)

    def _of_images(self, files: Iterator[Path]) -> Iterator[Batch]:
        steps = self._steps
        assert steps is not None

        def read(path: Path) -> Tensor | str:
            try:
                return steps.from_image(open_image(path, levels=steps.levels))
            except UnreadableSampleError as error:
                return str(error)

        # Pillow lets go of the GIL while it decodes and resizes. Each thread holds a whole image.
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
            while chunk := list(islice(files, self._size(steps.shape))):
                readable: list[tuple[SampleOrigin, Tensor]] = []
                for path, found in zip(chunk, list(threads.map(read, chunk)), strict=True):
                    self._guard(path)
                    if isinstance(found, str):
                        self._refuse(found)
                    else:
                        readable.append((SampleOrigin(path.as_posix()), found))
                if readable:
                    yield Batch([one for one, _ in readable], torch.stack([one for _, one in readable]))

    def _of_rows(self, path: Path) -> Iterator[Batch]:
        try:
            store = self._store(path)
        except InputError as error:
            self._refuse(str(error))
            return
        if isinstance(store, ImageFiles):
            yield from self._of_images(store.path(row) for row in range(len(store)))
            return
        steps, every = self._steps, np.arange(len(store))
        samples = steps and BuiltInDataset(store, every, every, (), "classification", steps)
        size = self._size(steps.shape if steps else store.shape[1:])

        def read(rows: Indices) -> Iterator[Batch]:
            try:
                inputs = samples.fetch(rows)[0] if samples else torch.from_numpy(store[rows])
            except InputError as error:
                if len(rows) == 1:
                    self._refuse(str(error))
                else:
                    for half in np.array_split(rows, 2):
                        yield from read(half)
            else:
                yield Batch(
                    [SampleOrigin(path.as_posix(), _row_in(store, row)) for row in rows.tolist()], inputs
                )

        for start in range(0, len(store), size):
            yield from read(every[start : start + size])

    def _store(self, path: Path) -> ImageFiles | ArrayStore:
        data, steps = self._run.config.data, self._steps
        if steps is None:
            return read_ready(path, self._run.interface.input, cache_of(data))
        store: ImageFiles | ArrayStore
        if path.suffix.lower() in ARRAYS:
            settings = ArraysArgs.model_validate(data.args if data.source == "arrays" else {})
            store = read_array_inputs(path, settings, cache_of(data))
            # Each line of one colour image would pass for a grey image.
            if store.holds_images and store.shape[1::2] in ((1, 3), (1, 4)) and steps.shape[-1] > 4:
                cure = "The first axis must count the images: save image[None]."
                raise InputError(f"{path}: looks like one colour image. {cure}")
        else:
            store = self._table(path, steps.columns)
        check_store(store, steps, path)
        return store

    def _table(self, path: Path, columns: Sequence[str]) -> ImageFiles | ArrayStore:
        data = self._run.config.data
        args = TableArgs.model_validate(data.args if data.source == "table" else {})
        if not columns and self._steps and self._steps.kind != "image":
            raise InputError(f"{path}: the run was trained on arrays, so it knows no columns. Give an array.")
        with suppress(InputError):
            return read_table_inputs(path, args.model_copy(update={"missing": "raise"}), columns)
        # This names the rows that lack a value. Any other fault is raised again.
        store = read_table_inputs(path, args.model_copy(update={"missing": "skip"}), columns)
        self._refuse(f"{path}: the rows that lack a value have no prediction. Fill them in.")
        return store


def _row_in(store: ArrayStore, row: int) -> int:
    return int(store.name(row).rpartition(":")[2]) if isinstance(store, TableRows) else row


@dataclass
class Outcome:
    predicted: int = 0
    refused: int = 0


def predict(
    request: InferenceRequest,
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
            line.say(escape_control(fault))

        def guard(path: Path) -> None:
            if target and is_same_file(path, target):
                raise InputError(f"argument --output {output}: is one of the inputs. Name another file.")

        paths = expanded(files, refuse)
        for path in *paths, local_path(run.config.data.root):
            guard(path)
        check_kinds(run, paths)
        if target:
            check_output(target, run)
        line.say(escape_control(f"Using {run.weights}."))
        writer = _writer(form, _has_rows(run, paths), is_file=target is not None)
        with ExitStack() as held:
            write = None
            for text, count in _texts(
                run, InputReader(run, refuse, guard).batches(paths), writer, top, refuse
            ):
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


def _writer(form: str, has_rows: bool, is_file: bool) -> Writer:
    if form == "jsonl":
        return json_lines
    return Csv(has_rows, is_file) if form == "csv" else Table(has_rows)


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
    writer: Writer,
    top: int | None,
    refuse: Callable[[str], None],
) -> Iterator[tuple[str, int]]:
    device = run.device
    model, misfits = run.model().to(device), set[str]()
    answers: PredictionFormat | None = None
    own_code = run.model_inputs(model, device)
    with torch.no_grad(), tf32_flags("fp32"), seeded_on(device, derive_seed(run.config.seed, "predict")):
        for origins, inputs in batches:
            if (first := origins[0].file) in misfits:
                continue
            try:
                outputs = _outputs(
                    model, move_to_device(own_code(inputs) if own_code else inputs, device), first, answers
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


def _outputs(model: nn.Module, inputs: Tensor, file: str, earlier: PredictionFormat | None) -> Tensor:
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
            f"{file}: the model can't be called with {given} ({short_error(error)}).{several}"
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
