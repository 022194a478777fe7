"""Finds the files to predict, and reads them as batches for the model."""

import glob
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.config.schema import ArraysArgs
from framework.data.dataset import BuiltInDataset
from framework.data.decode import open_image
from framework.data.image_files import ImageFiles, ImageWalk, in_order, is_image_name
from framework.data.listing import (
    ArrayStore,
    ImageStore,
    Indices,
    UnreadableSampleError,
    cache_of,
    join_names,
)
from framework.data.preprocessing import Preprocessing, prepared
from framework.data.shards.store import ShardSamples
from framework.data.sources.arrays import arrays_in, read_array_inputs, unpacked
from framework.data.sources.shards import holds_images, open_shard
from framework.data.sources.table import TableRows
from framework.host.errors import InputError
from framework.host.files import host_path, is_address, is_junk, local_path
from framework.inference.load import TrainedRun
from framework.inference.outputs import SampleOrigin
from framework.inference.table_inputs import open_table
from framework.inference.task_inputs import Refuse
from framework.runs.provenance import InputSpec

log = logging.getLogger("crosstrain")

PREDICT_HINT = "give its task a method predict(model, inputs)"
_TABLE_SUFFIXES, _ARRAY_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet"), (".npy", ".npz")
_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 256, 1 << 22

# The model's inputs, and where each came from.
Batch = tuple[list[SampleOrigin], Tensor]


def micro_batch_size(run: TrainedRun) -> int:
    return math.ceil(run.config.training.batch_size / run.config.training.accumulation_steps)


# Finding and checking the input files


def expand(arguments: Sequence[str], refuse: Refuse) -> list[Path]:
    """The files and folders that the arguments name. A Windows shell leaves wildcards to the program."""
    paths: list[Path] = []
    for word in arguments:
        if word and (found := next(filter(os.path.lexists, (host_path(word), local_path(word))), None)):
            paths.append(found)
        elif is_address(word):
            refuse(f"{word}: is not on this machine. Download it first.")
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
        found = [
            path
            for path in found
            if path.is_dir() or is_image_name(path.name) or is_array(path) or path.suffix == ".tar"
        ]
    return found


def image_files(path: Path, refuse: Refuse) -> Iterable[Path]:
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
        refuse(f"{path}: holds no images. Name tables, arrays and shards themselves.")
    return (path / name.partition("/")[2] for name in names)


def is_array(path: Path) -> bool:
    return path.suffix.lower() in _ARRAY_SUFFIXES


def is_table_or_array(path: Path) -> bool:
    has_suffix = path.suffix.lower() in (*_TABLE_SUFFIXES, *_ARRAY_SUFFIXES, ".tar")
    return has_suffix and not os.path.isdir(path)  # noqa: PTH112 - never raises


def _takes_image_files(preprocessing: Preprocessing) -> bool:
    return preprocessing.kind == "image" and preprocessing.shape[0] in (1, 3)


def check_file_types(run: TrainedRun, paths: Sequence[Path]) -> None:
    """Raise one error, not one for each file, if the run can't take their type at all."""
    preprocessing, spec = run.signature.preprocessing, run.signature.input
    for path in paths:
        if preprocessing is None and not is_array(path):
            source = run.record["settings"]["data"]["source"]
            problem = f"can't be prepared for the model, as the run's source {source} did that itself"
            array = f"one array of shape {spec.batch_shape}" if spec else "one array"
            hint = f"Prepare the inputs as it does, save them with numpy.save as {array}, and name that file."
            raise InputError(f"{path}: {problem}. {hint} Or {PREDICT_HINT}.")
        if preprocessing and not (_takes_image_files(preprocessing) or is_table_or_array(path)):
            problem = f"the run takes numbers of shape {list(preprocessing.shape)}, not image files"
            hint = f"Name {'a table, or ' * bool(preprocessing.columns)}an .npy or .npz file."
            raise InputError(f"{path}: {problem}. {hint}")


def check_inputs_fit(store: ImageStore | ArrayStore, preprocessing: Preprocessing, where: object) -> None:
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


def origin_of(store: ImageStore | ArrayStore, row: int, file: Path) -> SampleOrigin:
    """Where a row of a store came from. `file` is what the store was read from."""
    sample_id = (store.ids.column, store.ids.values[row]) if store.ids else None
    if isinstance(store, ImageFiles):
        return SampleOrigin(store.path(row).as_posix(), id=sample_id)
    if isinstance(store, ShardSamples):
        return SampleOrigin(f"{file.as_posix()}/{store.key(row) or row}")
    number = int(store.lines[row]) if isinstance(store, TableRows) else row
    return SampleOrigin(file.as_posix(), number, id=sample_id)


class InputReader:
    """Reads images, tables and arrays as batches, with the run's preprocessing."""

    def __init__(self, run: TrainedRun, refuse: Refuse, check_image: Callable[[Path], None]) -> None:
        self._run, self._refuse, self._check_image = run, refuse, check_image
        self._preprocessing = run.signature.preprocessing

    def batches(self, paths: Iterable[Path]) -> Iterator[Batch]:
        for has_rows, group in groupby(paths, is_table_or_array):
            if has_rows:
                for path in group:
                    yield from self._row_batches(path)
            else:
                files = (file for path in group for file in image_files(path, self._refuse))
                yield from self._image_batches((SampleOrigin(file.as_posix()), file) for file in files)

    def _batch_size(self, shape: Sequence[int]) -> int:
        fitting = _MAX_BATCH_VALUES // max(1, math.prod(shape))
        return max(1, min(_MAX_BATCH_SIZE, micro_batch_size(self._run), fitting))

    def _image_batches(self, files: Iterator[tuple[SampleOrigin, Path]]) -> Iterator[Batch]:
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
                loaded = list(threads.map(read, [path for _, path in chunk]))
                for (origin, path), image in zip(chunk, loaded, strict=True):
                    self._check_image(path)
                    if isinstance(image, str):
                        self._refuse(image)
                    else:
                        origins.append(origin)
                        images.append(image)
                if images:
                    yield origins, torch.stack(images)

    def _row_batches(self, path: Path) -> Iterator[Batch]:
        try:
            store = self._open(path)
        except InputError as error:
            self._refuse(str(error))
            return
        if isinstance(store, ImageFiles):
            yield from self._image_batches(
                (origin_of(store, row, path), store.path(row)) for row in range(len(store))
            )
            return
        preprocessing, indices, dataset = self._preprocessing, np.arange(len(store)), None
        if preprocessing:
            # The labels are placeholders.
            dataset = BuiltInDataset(
                prepared(store, preprocessing), indices, indices, (), "classification", preprocessing
            )
        size = self._batch_size(dataset.preprocessing.shape if dataset else getattr(store, "shape", ())[1:])

        def read(rows: Indices) -> Iterator[Batch]:
            try:
                inputs = (
                    dataset.fetch(rows)[0] if dataset else torch.from_numpy(cast(ArrayStore, store)[rows])
                )
            except InputError as error:
                if len(rows) == 1:
                    self._refuse(str(error))
                    return
                # Bisect, to find the bad rows and keep the others.
                for half in np.array_split(rows, 2):
                    yield from read(half)
            else:
                yield [origin_of(store, row, path) for row in rows.tolist()], inputs

        for start in range(0, len(store), size):
            yield from read(indices[start : start + size])

    def _open(self, path: Path) -> ImageStore | ArrayStore:
        data, preprocessing = self._run.config.data, self._preprocessing
        if preprocessing is None:
            return _open_prepared(path, self._run.signature.input, cache_of(data))
        store: ImageStore | ArrayStore
        if is_array(path):
            args = ArraysArgs.model_validate(data.args if data.source == "arrays" else {})
            store = read_array_inputs(path, args, cache_of(data))
            # Each line of one colour image would pass for a grey image.
            if store.holds_images and store.shape[1::2] in ((1, 3), (1, 4)) and preprocessing.shape[-1] > 4:
                hint = "The first axis must count the images: save image[None]."
                raise InputError(f"{path}: looks like one colour image. {hint}")
        elif holds_images(path):
            args_of_run = data.args if data.source == "shards" else {}
            store = open_shard(path, args_of_run.get("inputs"), cache_of(data))
        elif preprocessing.columns or preprocessing.kind == "image":
            store = open_table(path, data, preprocessing, self._refuse)
        else:
            raise InputError(f"{path}: the run was trained on arrays, so it knows no columns. Give an array.")
        check_inputs_fit(prepared(store, preprocessing), preprocessing, path)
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
        raise InputError(f"{path}: {problem}. Prepare it as the run's own code does.")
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
