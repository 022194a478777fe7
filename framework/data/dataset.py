"""The dataset of a built-in source, and how inputs and labels are found in any dataset.

The bytes are still decoded and augmented for each batch, so no batch changes.
"""

import copy
import logging
import math
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, default_collate

from framework.config.schema import LabelKind
from framework.data.cache import DecodedImages
from framework.data.decode import Chooser, Rgb
from framework.data.image_files import ImageFiles
from framework.data.listing import (
    MOST_THREADS,
    REPEATED,
    ArrayStore,
    Bits,
    Faults,
    HeldArray,
    ImageStore,
    Indices,
    Labels,
    UnreadableSampleError,
    in_threads,
    own_cpus,
)
from framework.data.preprocessing import Preprocessing
from framework.data.sources.arrays import MappedArray
from framework.data.sources.cifar import MappedPixels
from framework.data.transforms import Augmentation
from framework.host.errors import SettingError
from framework.host.resources import available_memory, format_bytes, is_profiling, span
from framework.loader.collate import LABEL_NAMES
from framework.loader.fetch import describe_mismatched_samples
from framework.loader.pickling import reading_a_copy
from framework.loader.rng import Generators, derive_seed, isolated, permutation

log = logging.getLogger("crosstrain")

Collate = Callable[[list[Any]], Any]

MOST_SPARE = 2
# As torch's own tensors are. A kernel may round by its input's alignment.
ALIGNMENT = 64

# Channels x height x width.
Planes = NDArray[np.uint8]
# With smaller inputs, threads may spend more time waiting for the GIL than working.
LEAST_PIXELS_FOR_THREADS = 128 * 128

INPUT_KEYS = ("inputs", "input", "images", "image", "img", "pixel_values", "features", "x")

# Read from a user's dataset, to find the scale of its targets.
MOST_TARGETS = 1024

# Whatever the cores: they wait for the disk or the network.
THREADS = 16
# The rest is left for the model, the workers and their batches.
SHARE_OF_MEMORY = 0.7
FILES_AT_A_TIME = 8
BYTES_AT_A_TIME = 1 << 23
FILES_IN_AN_ESTIMATE = 512
Store = ImageStore | ArrayStore


def collate_samples(
    samples: list[Any], collate: Collate | None, names: Callable[[], list[str]] = list
) -> Any:
    if collate:
        try:
            return collate(samples)
        except Exception as error:
            if odd := describe_mismatched_samples(samples, names(), collate):
                error.add_note(odd.strip())
            raise
    try:
        return default_collate(samples)
    except TypeError as error:
        problem = f"hold a {str(error).rpartition('found ')[2]}. Give tensors and numbers"
    except (RuntimeError, KeyError) as error:
        # Such as no room in shared memory, which is no fault of the data.
        if isinstance(error, RuntimeError) and not re.search("equal size|resiz", str(error)):
            raise
        problem = f"differ in size or keys ({error}). Make them alike"
    odd = describe_mismatched_samples(samples, names(), default_collate)
    if odd.endswith("None."):
        hint = "Return a sample. To leave one out, raise an error, and set data.on_error=skip."
        raise SettingError("data.source", f"gives samples that can't be collated.{odd} {hint}")
    raise SettingError(
        "data.source", f"gives samples that {problem}, or name a function in data.collate.{odd}"
    )


class BufferPool:
    def __init__(self) -> None:
        # Filled by the garbage collector, in any thread.
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=MOST_SPARE)

    def take(self, *shape: int) -> NDArray[np.float32]:
        """It holds anything. It comes back once no array or tensor shows any part of it."""
        size = math.prod(shape)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = _aligned(size)
        # A sample that is kept must not hold on to the memory of a batch.
        if not size <= len(memory) <= 2 * size:
            memory = _aligned(size)
        # Through a memoryview, so that every view keeps this array alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()


def _aligned(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + ALIGNMENT // 4, np.float32)
    return memory[-memory.ctypes.data % ALIGNMENT // 4 :][:size]


@dataclass(frozen=True, eq=False)
class BuiltInDataset:
    inputs: ImageStore | ArrayStore
    labels: Labels
    rows: Indices  # which of the inputs belong to this split
    classes: Sequence[str]
    label_kind: LabelKind
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None
    # Read in place of `inputs`.
    decoded: DecodedImages | None = None
    _buffers: BufferPool = field(default_factory=BufferPool, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        """One sample with no augmentation, for a sampler to look at."""
        inputs, labels = self.fetch(np.array([index]))
        return inputs[0], int(labels[0]) if labels.ndim == 1 else labels[0]

    @property
    def targets(self) -> list[Any]:
        """The labels, under the name that samplers written for torchvision expect."""
        return list(self.labels[self.rows].tolist())

    def name(self, index: int) -> str:
        return self.inputs.name(int(self.rows[index]))

    def subset(self, indices: Indices) -> Self:
        return replace(self, rows=self.rows[indices])

    @property
    def is_quick(self) -> bool:
        """Whether a batch takes a few operations in all, so that workers would gain nothing."""
        return self._is_stored_as_needed and not (self.augmentation and self.augmentation.works_singly)

    @property
    def fills_the_cpus(self) -> bool:
        """Whether threads do all of a batch's work, on every core. Workers would only add a copy of it."""
        has_more = self.augmentation and (self.augmentation.settings.shift or self.augmentation.mixes)
        return self._suits_threads and not has_more and own_cpus() <= MOST_THREADS

    @property
    def _suits_threads(self) -> bool:
        """Another store may share an open file among its images. Transforms use the global generators."""
        if not isinstance(self.inputs, ImageFiles) or (self.augmentation and self.augmentation.transforms):
            return False
        return self.preprocessing.shape[1] * self.preprocessing.shape[2] >= LEAST_PIXELS_FOR_THREADS

    @property
    def _is_stored_as_needed(self) -> bool:
        return isinstance(self.inputs, ArrayStore) and self.inputs.shape[1:] == self.preprocessing.shape

    def fetch(
        self, indices: Indices, bits: Bits | None = None, faults: Faults | None = None
    ) -> tuple[Tensor, Tensor]:
        """Normalised inputs and their labels. `bits` holds each sample's randomness.

        With `faults`, a sample that can't be read is noted there, and is blank.
        """
        rows = self.rows[indices]
        labels = torch.from_numpy(self.labels[rows])
        if isinstance(self.inputs, ImageFiles) and not (
            self.augmentation and self.augmentation.settings.shift
        ):
            with span("collation"):
                return self._finished(rows, bits, faults), labels
        if self.augmentation is None or bits is None:
            return self.preprocessing.normalised(self._stored(rows, None, faults)), labels
        inputs = self._stored(rows, bits if self.augmentation.works_singly else None, faults)
        return self.augmentation.finish(inputs, bits), labels

    def _stored(self, rows: Indices, bits: Bits | None, faults: Faults | None) -> Tensor:
        if isinstance(self.inputs, ArrayStore) and self._is_stored_as_needed and bits is None:
            if faults is None:
                return torch.from_numpy(self.inputs[rows])
            values, found = self.inputs.with_faults(rows)
            faults.update(found)
            return torch.from_numpy(values)
        with span("collation"):
            batch = np.empty((len(rows), *self.preprocessing.shape), np.uint8)
            self._each(rows, bits, faults, batch.__setitem__)
            return torch.from_numpy(batch)

    def _finished(self, rows: Indices, bits: Bits | None, faults: Faults | None) -> Tensor:
        """Each image is flipped and normalised on its way into the batch, by the thread that decoded it."""
        batch, augmentation = self._buffers.take(len(rows), *self.preprocessing.shape), self.augmentation
        flips = bits is not None and augmentation and augmentation.settings.flip

        def put(place: int, planes: Planes) -> None:
            is_mirrored = flips and bits is not None and int(bits[place]) & 1
            with span("transform", "normalisation"):
                self.preprocessing.normalise_into(batch[place], planes[..., ::-1] if is_mirrored else planes)

        self._each(rows, bits, faults, put)
        inputs = torch.from_numpy(batch)
        return augmentation.blanked(inputs, bits) if augmentation and bits is not None else inputs

    def _each(
        self, rows: Indices, bits: Bits | None, faults: Faults | None, put: Callable[[int, Planes], None]
    ) -> None:
        found: Faults = {}

        def make(place: int) -> None:
            try:
                planes = self._planes(int(rows[place]), None if bits is None else int(bits[place]))
            except UnreadableSampleError as error:
                if faults is None:
                    raise
                found[place], planes = str(error), np.zeros(self.preprocessing.shape, np.uint8)
            put(place, planes)

        # The profiler times one thread.
        in_threads(make, len(rows), own_cpus() if self._suits_threads and not is_profiling() else 1)
        if faults is not None:
            faults.update(sorted(found.items()))

    def _planes(self, row: int, bits: int | None) -> Planes:
        steps, augmentation = self.preprocessing, self.augmentation
        if augmentation is None or bits is None:
            return self._centre(row)
        choose = partial(augmentation.part, bits)
        if not augmentation.settings.resized_crop:
            planes = self._centre(row)
        elif isinstance(self.inputs, ImageFiles):
            part = self._part(self.inputs, row, choose)
            with span("transform", "resized_crop"):
                planes = steps.cropped(part)
        else:
            image = self._image(row)
            with span("transform", "resized_crop"):
                planes = steps.planes(steps.resized(image, choose(*image.size)))
        return augmentation.pixels(planes, bits)

    def _centre(self, row: int) -> Planes:
        """Always the pixels that `predict` and the users of an export get."""
        if self.decoded and not self.decoded.reduction.for_crops:
            with span("reading"):
                return self.decoded.image(row).pixels.transpose(2, 0, 1)
        image = self._image(row)
        with span("transform", "resizing"):
            return self.preprocessing.pixels(image)

    def _part(self, files: ImageFiles, row: int, choose: Chooser) -> Rgb:
        _, height, width = self.preprocessing.shape
        with span("reading", "reading" if self.decoded else "decoding"):
            return (
                self.decoded.part(row, choose) if self.decoded else files.part(row, choose, (height, width))
            )

    def _image(self, row: int) -> Image.Image:
        if isinstance(self.inputs, ImageStore):
            with span("reading", "decoding" if isinstance(self.inputs, ImageFiles) else "reading"):
                return self.inputs.image(row)
        return self.preprocessing.image_of(self.inputs[np.array([row])][0])


def inputs_and_labels(batch: Any) -> tuple[Any, Tensor]:
    """Of a tuple, the first two entries. Of a dict, those that their names or shapes mark."""
    parts = [batch[name] for name in _chosen_keys(batch)] if isinstance(batch, Mapping) else batch
    if not isinstance(parts, list | tuple) or len(parts) < 2 or not isinstance(parts[1], Tensor):
        raise unreadable("samples that the built-in models and task can't read")
    return parts[0], parts[1]


def unreadable(what: str) -> SettingError:
    cure = "Give (inputs, class number) as tensors or numbers, or name a model and a task of your own."
    return SettingError("data.source", f"gives {what}. {cure}")


def unwrap_subset(dataset: Any) -> Any:
    return unwrap_subset(dataset.dataset) if isinstance(dataset, Subset) else dataset


def class_names(dataset: Any) -> list[Any]:
    """As torchvision's datasets list them, or none."""
    names: Any = getattr(unwrap_subset(dataset), "classes", ())
    return list(names) if isinstance(names, list | tuple | np.ndarray) else []


def labels_of(dataset: Any) -> list[Any]:
    """Each sample's class, without loading the samples."""
    if isinstance(dataset, Subset):
        labels = labels_of(dataset.dataset)
        return [labels[int(row)] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [label for part in dataset.datasets for label in labels_of(part)]
    found: list[Any] = [getattr(dataset, name, None) for name in ("targets", "labels")]
    if isinstance(dataset, TensorDataset):
        found += dataset.tensors[1:2]
    for given in found:
        listed = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(listed, list | tuple) and len(listed) == len(dataset) and np.ndim(listed[0]) == 0:
            return list(listed)
    cure = "Give the dataset a `targets` list, with one class for each sample."
    raise SettingError("data.sampler", f"is balanced, but {type(dataset).__name__} lists no classes. {cure}")


def check_numbering(splits: Mapping[str, Any]) -> None:
    """ImageFolder numbers the folders that it finds, so a missing one shifts the labels after it."""
    trained = _numbering(splits["train"])
    for split, dataset in splits.items():
        for name, label in _numbering(dataset).items() if trained else ():
            if label != trained.get(name):
                there = f"the label {trained[name]}" if name in trained else "no such class"
                problem = f"gives the class {name} the label {label} in {split}, but train has {there}"
                cure = "Give every split the same classes, or renumber them with a target_transform."
                raise SettingError("data.source", f"{problem}. {cure}")


def _numbering(dataset: Any) -> Mapping[Any, int]:
    whole = unwrap_subset(dataset)
    return {} if getattr(whole, "target_transform", None) else getattr(whole, "class_to_idx", {})


def _chosen_keys(batch: Mapping[Any, Any]) -> list[Any]:
    inputs, labels = ([key for key in batch if key in known] for known in (INPUT_KEYS, LABEL_NAMES))
    unnamed = [
        key for key, value in batch.items() if isinstance(value, Tensor) and key not in inputs + labels
    ]
    inputs = inputs or [key for key in unnamed if batch[key].ndim > 1]
    labels = labels or [key for key in unnamed if key not in inputs]
    if len(inputs) == len(labels) == 1:
        return [*inputs, *labels]
    if len(batch) == 2:
        return sorted(batch, key=lambda key: key in LABEL_NAMES)
    problem = f"gives dicts with the keys {', '.join(map(str, batch))}, of which two must be chosen"
    cure = 'Name one "inputs" and one "label", or name a task of your own.'
    raise SettingError("data.source", f"{problem}. {cure}")


class Examples:
    """The same whatever the ranks and batch size, so that every rank builds the same model."""

    def __init__(
        self,
        splits: Mapping[str, Any],
        collate: Collate | None,
        seed: int,
        task: str = "",
        skips: bool = False,
    ) -> None:
        # Training meets these too, and then does as data.on_error says.
        self._passed_over = Exception if skips else UnreadableSampleError
        self._has_rows = task in ("multilabel", "regression")
        self._splits = splits
        self._train = splits["train"]
        self._collate = collate
        self._stream = derive_seed(seed, "examples")

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        generators = Generators([("splits", dict(self._splits)), ("collate", self._collate)])
        with isolated(generators):
            generators.seed(self._stream)
            generators.seed_stream(self._stream)
            yield

    def inputs(self, most: int) -> Tensor:
        return self._inputs(most).float()

    def _inputs(self, most: int) -> Tensor:
        with self._seeded():
            inputs = inputs_and_labels(collate_samples(list(self._first(most)), self._collate))[0]
        if not isinstance(inputs, Tensor):
            raise unreadable(f"a {type(inputs).__name__} as inputs")
        return inputs

    def for_a_trial(self, most: int) -> list[Any]:
        """Training samples, read so that training's own stay as they would be. None if that can't be done."""
        samples: list[Any] = []
        reading: Any = nullcontext if isinstance(self._train, BuiltInDataset) else reading_a_copy
        # Training reports what is wrong with a dataset, and where.
        with suppress(Exception), reading(self._train) as private:
            examples = copy.copy(self)
            examples._train, examples._splits = private, {"train": private}
            with examples._seeded():
                # Copies, as a dataset may fill the same buffer for each.
                samples = list(map(copy.deepcopy, islice(examples._samples(), most)))
            del examples, private
        return samples

    def check_dtype(self) -> None:
        """For inputs that reach a built-in model as they are."""
        dtype = self._inputs(1).dtype
        if dtype == torch.float64 or not dtype.is_floating_point:
            cure = "Convert them with .float()" + (" / 255." if dtype == torch.uint8 else ".")
            raise SettingError("data.source", f"gives {dtype} inputs, not float32. {cure}")

    def targets(self, most: int = MOST_TARGETS) -> Tensor:
        """A row for each training sample: of all of a built-in source, else of `most` of them."""
        if self._collate is None and isinstance(self._train, BuiltInDataset):
            labels = torch.from_numpy(self._train.labels[self._train.rows])
        else:
            with self._seeded():
                batches = (collate_samples([sample], self._collate) for sample in self._first(most))
                labels = torch.cat([inputs_and_labels(batch)[1] for batch in batches])
        return labels.reshape(len(labels), -1)

    def classes(self) -> int:
        """The number of outputs: of classes, labels or targets."""
        if self._has_rows:
            return self.targets(1).shape[1]
        if names := class_names(self._train):
            return len(names)
        if isinstance(self._train, IterableDataset):
            raise SettingError("model.args.num_classes", "is needed, as a stream's labels can't be counted.")
        # Every split, or a class that only the test set has would end the run at its last moment.
        wholes = {id(whole): whole for whole in map(unwrap_subset, self._splits.values())}.values()
        labels = torch.cat(
            [self._labels(whole) for whole in wholes if not isinstance(whole, IterableDataset)]
        )
        if labels.is_floating_point() or labels.ndim != 1:
            # Soft labels and regression targets have a value for each output.
            return labels[0].numel()
        return int(labels.max()) + 1

    def _labels(self, whole: Any) -> Tensor:
        if type(whole) is TensorDataset and self._collate is None:
            return inputs_and_labels(whole.tensors)[1]
        if len(whole) > 5000:
            log.warning("Reading every sample to count the classes. Set model.args.num_classes to skip this.")
        with self._seeded():
            batches = (
                collate_samples([one], self._collate) for one in self._readable(whole, range(len(whole)))
            )
            return torch.cat([inputs_and_labels(batch)[1] for batch in batches])

    def _first(self, most: int) -> Iterator[Any]:
        samples = islice(self._samples(), most)
        if (first := next(samples, None)) is None:
            raise SettingError("data.source", "gave no training samples. Check where it looks for them.")
        return chain([first], samples)

    def _samples(self) -> Iterator[Any]:
        if isinstance(self._train, IterableDataset):
            return iter(self._train)
        return self._readable(self._train, permutation(self._stream, len(self._train)))

    def _readable(self, dataset: Any, indices: Iterable[Any]) -> Iterator[Any]:
        fault, found = None, False
        for index in indices:
            try:
                yield dataset[int(index)]
                found = True
            except self._passed_over as error:
                fault = fault or error
        if fault and not found:
            raise fault


class PreloadedFiles(ImageFiles):
    """A file that is not held takes no bytes. It is read from the disk in its turn, and fails there."""

    def __init__(self, files: ImageFiles, held: NDArray[np.uint8], starts: Indices, sizes: Indices) -> None:
        super().__init__(files.root, files.paths, files.levels)
        self._held, self._starts, self._sizes = held, starts, sizes

    def held(self, row: int) -> bytes | None:
        return self._held[self._starts[row] :][: self._sizes[row]].tobytes() or None


def has_files(dataset: Any) -> bool:
    """Whether there is anything to preload."""
    if not isinstance(dataset, BuiltInDataset) or dataset.decoded:
        return False
    return isinstance(dataset.inputs, ImageFiles) or _mapped(dataset.inputs) is not None


def check_room(splits: Mapping[str, Any], copies: int) -> None:
    """Raises MemoryError, judging by a few of the files."""
    size = 0.0
    for store, rows in _rows_by_store(splits).items():
        if isinstance(store, ImageFiles):
            spread = rows[:: -(-len(rows) // FILES_IN_AN_ESTIMATE)]
            size += _sizes(store, spread).sum() * len(rows) / len(spread)
        elif (array := _mapped(store)) is not None:
            size += array.nbytes
    _check_bytes(size * copies)


def preloaded(splits: Mapping[str, Any], copies: int = 1) -> dict[str, Any]:
    """The same splits, read from memory. Raises MemoryError unless there is room for `copies` of that."""
    check_room(splits, copies)
    stores = {store: _in_memory(store, rows, copies) for store, rows in _rows_by_store(splits).items()}
    changed = (name for name in REPEATED if has_files(splits.get(name)))
    return {**splits, **{name: replace(splits[name], inputs=stores[splits[name].inputs]) for name in changed}}


def _check_bytes(needed: float) -> None:
    if needed > (room := available_memory() * SHARE_OF_MEMORY):
        raise MemoryError(f"it needs {format_bytes(needed)}, and this process can spare {format_bytes(room)}")


def _rows_by_store(splits: Mapping[str, Any]) -> dict[Store, Indices]:
    """Splits that were held out of one folder or array share its store."""
    rows: dict[Store, Indices] = {}
    for samples in (splits[name] for name in REPEATED if has_files(splits.get(name))):
        rows[samples.inputs] = np.union1d(rows.get(samples.inputs, samples.rows), samples.rows)
    return rows


def _mapped(store: Store) -> NDArray[Any] | None:
    if isinstance(store, HeldArray) and isinstance(store.array, MappedPixels):
        return store.array[:]
    return store.as_stored if isinstance(store, MappedArray) else None


def _in_memory(store: Store, rows: Indices, copies: int) -> Store:
    if isinstance(store, ImageFiles):
        return _read_files(store, rows, copies)
    mapped = _mapped(store)
    assert mapped is not None
    copy = np.empty_like(mapped)
    source, target = (array.ravel("K").view(np.uint8) for array in (mapped, copy))
    _in_threads(lambda part: np.copyto(target[part], source[part]), len(source), BYTES_AT_A_TIME)
    # The loader would otherwise look through it for changes, in every epoch.
    copy.flags.writeable = False
    return store.served_from(copy) if isinstance(store, MappedArray) else HeldArray(copy, holds_images=True)


def _read_files(files: ImageFiles, rows: Indices, copies: int) -> PreloadedFiles:
    sizes = _sizes(files, rows)
    _check_bytes(int(sizes.sum()) * copies)
    held, starts = np.empty(sizes.sum(), np.uint8), np.cumsum(sizes) - sizes

    def read(part: slice) -> None:
        for row in rows[part].tolist():
            size, sizes[row] = sizes[row], 0
            with suppress(OSError, ValueError), files.path(row).open("rb") as file:
                # It may have been rewritten since its size was taken.
                if file.readinto(held[starts[row] :][:size].data) == size and not file.read(1):
                    sizes[row] = size

    _in_threads(read, len(rows), FILES_AT_A_TIME)
    for array in held, starts, sizes:
        array.flags.writeable = False
    return PreloadedFiles(files, held, starts, sizes)


def _sizes(files: ImageFiles, rows: Indices) -> Indices:
    """For every file: 0 unless it is one of `rows`."""
    sizes = np.zeros(len(files), np.int64)

    def ask(part: slice) -> None:
        for row in rows[part].tolist():
            with suppress(OSError, ValueError):
                sizes[row] = files.path(row).stat().st_size

    _in_threads(ask, len(rows), FILES_AT_A_TIME)
    return sizes


def _in_threads(work: Callable[[slice], Any], count: int, least_at_a_time: int) -> None:
    # Each part costs a Future, and Ctrl+C waits for those that have begun.
    size = max(least_at_a_time, count // 4096)
    with ThreadPoolExecutor(THREADS, "preload") as threads:
        list(threads.map(work, (slice(start, start + size) for start in range(0, count, size))))
