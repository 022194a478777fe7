"""From the files that `predict` is given to batches for the model, prepared as evaluation prepares them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.config.source_args import ArraysArgs, TableArgs
from framework.data import arrays
from framework.data.built_in import cache_of
from framework.data.image_files import ImageFiles, open_image
from framework.data.listing import ArrayStore, ImageStore, Indices, UnreadableSampleError
from framework.data.preprocessing import Preprocessing
from framework.data.samples import Samples
from framework.data.tables import source as tables
from framework.data.tables.parts import TableRows
from framework.data.walk import Walk
from framework.host.errors import InputError
from framework.workflows.trained.files import ARRAYS, holds_rows
from framework.workflows.trained.ready_arrays import read_ready
from framework.workflows.trained.run import TrainedRun

MOST_SAMPLES, MOST_VALUES = 256, 1 << 22


class Origin(NamedTuple):
    file: str
    # In an array, from 0. In a table of numbers, the line, which is the row that a spreadsheet shows.
    row: int | None = None


class Batch(NamedTuple):
    origins: list[Origin]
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


class Reader:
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
        walk, top = Walk(), path.resolve()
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
                readable: list[tuple[Origin, Tensor]] = []
                for path, found in zip(chunk, list(threads.map(read, chunk)), strict=True):
                    self._guard(path)
                    if isinstance(found, str):
                        self._refuse(found)
                    else:
                        readable.append((Origin(path.as_posix()), found))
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
        samples = steps and Samples(store, every, every, (), "classification", steps)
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
                yield Batch([Origin(path.as_posix(), _row_in(store, row)) for row in rows.tolist()], inputs)

        for start in range(0, len(store), size):
            yield from read(every[start : start + size])

    def _store(self, path: Path) -> ImageFiles | ArrayStore:
        data, steps = self._run.config.data, self._steps
        if steps is None:
            return read_ready(path, self._run.interface.input, cache_of(data))
        store: ImageFiles | ArrayStore
        if path.suffix.lower() in ARRAYS:
            settings = ArraysArgs.model_validate(data.args if data.source == "arrays" else {})
            store = arrays.read_inputs(path, settings, cache_of(data))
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
            return tables.read_inputs(path, args.model_copy(update={"missing": "raise"}), columns)
        # This names the rows that lack a value. Any other fault is raised again.
        store = tables.read_inputs(path, args.model_copy(update={"missing": "skip"}), columns)
        self._refuse(f"{path}: the rows that lack a value have no prediction. Fill them in.")
        return store


def _row_in(store: ArrayStore, row: int) -> int:
    return int(store.name(row).rpartition(":")[2]) if isinstance(store, TableRows) else row
