"""`BuiltInDataset` and its preloading into memory, and ways to find inputs and labels in any dataset."""

import copy
import logging
import math
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from framework.data.image_files import EncodedImages, ImageFiles
from framework.data.listing import (
    MAX_THREADS,
    READ_EVERY_EPOCH,
    ArrayStore,
    Bits,
    ImageStore,
    Indices,
    InMemoryArray,
    Labels,
    ReadErrors,
    UnreadableSampleError,
    chunks,
    cpu_share,
    in_threads,
)
from framework.data.preprocessing import Preprocessing
from framework.data.sources.arrays import MappedArray
from framework.data.sources.cifar import MappedPixels
from framework.data.transforms import Augmentation, FloatSteps, augment
from framework.host.errors import SettingError, StorageError
from framework.host.resources import available_memory, format_bytes, is_profiling, span
from framework.loader.collate import LABEL_NAMES
from framework.loader.dataset_copies import reading_a_copy
from framework.loader.fetch import describe_mismatched_samples
from framework.loader.rng import Generators, derive_seed, isolated, permutation

log = logging.getLogger("crosstrain")

Collate = Callable[[list[Any]], Any]
_Store = ImageStore | ArrayStore
# One image, as C x H x W.
_Planes = NDArray[np.uint8]

# With smaller inputs, threads may spend more time waiting for the GIL than working.
_MIN_PIXELS_FOR_THREADS = 128 * 128
_MAX_SPARE_BUFFERS = 2
# In bytes, as for torch's own tensors. A kernel may round by its input's alignment.
_ALIGNMENT = 64

_INPUT_KEYS = ("inputs", "input", "images", "image", "img", "pixel_values", "features", "x")
# How many samples of a user's dataset are read to find the scale of its targets.
_MAX_TARGETS_READ = 1024

# Not tied to the cores, as these threads wait for the disk or the network.
_PRELOAD_THREADS = 16
# The rest of the memory is left for the model, the workers and their batches.
_PRELOAD_MEMORY_SHARE = 0.7
_PRELOAD_CHUNK_FILES, _PRELOAD_CHUNK_BYTES = 8, 1 << 23
_FILES_PER_SIZE_ESTIMATE = 512


class BufferPool:
    """Reuses the memory of float32 batches that nothing refers to any more."""

    def __init__(self) -> None:
        # Filled by the garbage collector, in any thread.
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=_MAX_SPARE_BUFFERS)

    def take(self, *shape: int) -> NDArray[np.float32]:
        """An uninitialised array. Its memory returns to the pool once no array or tensor views it."""
        size = math.prod(shape)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = _aligned(size)
        # Not a much larger buffer: a single sample that is kept would hold a whole batch's memory.
        if not size <= len(memory) <= 2 * size:
            memory = _aligned(size)
        # Through a memoryview, so that every view keeps this array alive, and not only `memory`.
        view = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(view, self._spare.append, memory)
        return view.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()


def _aligned(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + _ALIGNMENT // 4, np.float32)
    return memory[-memory.ctypes.data % _ALIGNMENT // 4 :][:size]


@dataclass(frozen=True, eq=False)
class BuiltInDataset:
    """One split of a built-in source. `fetch` reads, augments and normalises a whole batch."""

    inputs: _Store
    labels: Labels
    rows: Indices  # which of the inputs belong to this split
    classes: Sequence[str]
    label_kind: LabelKind
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None
    # The cache of `data.cache: decoded`, which is read in place of `inputs`.
    decoded: DecodedImages | None = None
    # With `data.group`: a number for the group of each of the inputs, as `labels` has their labels.
    groups: Indices | None = None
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
    def is_vectorized(self) -> bool:
        """Whether a batch takes only a few tensor operations, so that workers would gain nothing."""
        return self._needs_no_resizing and not (self.augmentation and self.augmentation.is_per_image)

    @property
    def uses_all_cpus(self) -> bool:
        """Whether threads do all of a batch's work on every core, so that workers would only add a copy."""
        has_more = self.augmentation and (self.augmentation.settings.shift or self.augmentation.mixes)
        return self._suits_threads and not has_more and cpu_share() <= MAX_THREADS

    @property
    def _suits_threads(self) -> bool:
        """Only for files and shards: other stores may share a handle. Transforms use global generators."""
        if not isinstance(self.inputs, EncodedImages) or (self.augmentation and self.augmentation.transforms):
            return False
        return self.preprocessing.shape[1] * self.preprocessing.shape[2] >= _MIN_PIXELS_FOR_THREADS

    @property
    def _needs_no_resizing(self) -> bool:
        return isinstance(self.inputs, ArrayStore) and self.inputs.shape[1:] == self.preprocessing.shape

    def fetch(
        self, indices: Indices, bits: Bits | None = None, errors: ReadErrors | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a batch of normalised inputs, and their labels. `bits` decide each sample's augmentation.

        With `errors`, a sample that can't be read is noted there and left blank, instead of raising.
        """
        shifts = self.augmentation and self.augmentation.settings.shift
        if isinstance(self.inputs, EncodedImages) and not shifts:
            rows = self.rows[indices]
            with span("collation"):
                return self._read_normalised(rows, bits, errors), torch.from_numpy(self.labels[rows])
        batch, steps = self.fetch_raw(indices, bits, errors)
        return steps(batch)

    def fetch_raw(
        self, indices: Indices, bits: Bits | None, errors: ReadErrors | None
    ) -> tuple[tuple[Tensor, Tensor], FloatSteps]:
        """The batch before it is normalised, so uint8 for images, and the steps that make `fetch`'s of it."""
        rows, augmentation = self.rows[indices], self.augmentation
        labels = torch.from_numpy(self.labels[rows])
        if augmentation is None or bits is None:
            return (self._read_raw(rows, None, errors), labels), FloatSteps(self.preprocessing, {})
        inputs = self._read_raw(rows, bits if augmentation.is_per_image else None, errors)
        steps = FloatSteps(self.preprocessing, augmentation.erased_boxes(bits))
        return (augment(inputs, bits, augmentation.settings), labels), steps

    def _read_raw(self, rows: Indices, bits: Bits | None, errors: ReadErrors | None) -> Tensor:
        """The batch at the input's size, before flips, shifts and normalisation."""
        if isinstance(self.inputs, ArrayStore) and self._needs_no_resizing and bits is None:
            if errors is None:
                return torch.from_numpy(self.inputs[rows])
            values, found = self.inputs.read_with_errors(rows)
            errors.update(found)
            return torch.from_numpy(values)
        with span("collation"):
            batch = np.empty((len(rows), *self.preprocessing.shape), np.uint8)
            self._for_each_image(rows, bits, errors, batch.__setitem__)
            return torch.from_numpy(batch)

    def _read_normalised(self, rows: Indices, bits: Bits | None, errors: ReadErrors | None) -> Tensor:
        """The finished batch. The thread that decodes an image also flips and normalises it."""
        batch, augmentation = self._buffers.take(len(rows), *self.preprocessing.shape), self.augmentation
        flips = bits is not None and augmentation and augmentation.settings.flip

        def put(place: int, planes: _Planes) -> None:
            is_mirrored = flips and bits is not None and int(bits[place]) & 1
            with span("transform", "normalisation"):
                self.preprocessing.normalise_into(batch[place], planes[..., ::-1] if is_mirrored else planes)

        self._for_each_image(rows, bits, errors, put)
        inputs = torch.from_numpy(batch)
        return augmentation.erase(inputs, bits) if augmentation and bits is not None else inputs

    def _for_each_image(
        self, rows: Indices, bits: Bits | None, errors: ReadErrors | None, put: Callable[[int, _Planes], None]
    ) -> None:
        found: ReadErrors = {}

        def make(place: int) -> None:
            try:
                planes = self._read_image(int(rows[place]), None if bits is None else int(bits[place]))
            except UnreadableSampleError as error:
                if errors is None:
                    raise
                found[place], planes = str(error), np.zeros(self.preprocessing.shape, np.uint8)
            put(place, planes)

        # The profiler times one thread.
        threads = min(cpu_share(), MAX_THREADS) if self._suits_threads and not is_profiling() else 1
        in_threads(make, range(len(rows)), threads)
        if errors is not None:
            errors.update(sorted(found.items()))

    def _read_image(self, row: int, bits: int | None) -> _Planes:
        """One image at the input's size, after the augmentations that take one image at a time."""
        if self.augmentation is None or bits is None:
            return self._centre_crop(row)
        if self.augmentation.settings.resized_crop:
            planes = self._random_crop(row, self.augmentation, bits)
        else:
            planes = self._centre_crop(row)
        return self.augmentation.apply_to_image(planes, bits)

    def _random_crop(self, row: int, augmentation: Augmentation, bits: int) -> _Planes:
        preprocessing, as_whole = self.preprocessing, augmentation.resizes_whole
        choose = partial(augmentation.crop_box, bits)
        if not isinstance(self.inputs, EncodedImages):
            image = self._image(row)
            with span("transform", "resized_crop"):
                if as_whole:
                    return preprocessing.pixels(image.crop(choose(*image.size)))
                return preprocessing.planes(preprocessing.resized(image, choose(*image.size)))
        _, height, width = preprocessing.shape
        with span("reading", "reading" if self.decoded else "decoding"):
            if self.decoded:
                crop = self.decoded.crop(row, choose)
            else:
                crop = self.inputs.crop(row, choose, (height, width))
        with span("transform", "resized_crop"):
            return preprocessing.pixels(Image.fromarray(crop)) if as_whole else preprocessing.cropped(crop)

    def _centre_crop(self, row: int) -> _Planes:
        """Exactly the pixels that `predict` and the users of an export get."""
        if self.decoded and not self.decoded.for_crops:
            with span("reading"):
                return self.decoded.image(row).pixels.transpose(2, 0, 1)
        image = self._image(row)
        with span("transform", "resizing"):
            return self.preprocessing.pixels(image)

    def _image(self, row: int) -> Image.Image:
        if isinstance(self.inputs, ImageStore):
            with span("reading", "decoding" if isinstance(self.inputs, EncodedImages) else "reading"):
                return self.inputs.image(row)
        return self.preprocessing.image_of(self.inputs[np.array([row])][0])


class Examples:
    """Reads a few training samples, to find the shapes and the classes that a model must fit.

    They don't depend on the ranks or the batch size, so that every rank builds the same model.
    """

    def __init__(
        self,
        splits: Mapping[str, Any],
        collate: Collate | None,
        seed: int,
        task: str = "",
        skips: bool = False,
    ) -> None:
        # Training meets these errors too, and then follows data.on_error.
        self._skipped_errors = Exception if skips else UnreadableSampleError
        self._has_label_rows = task in ("multilabel", "regression")
        self._splits = splits
        self._train = splits["train"]
        self._collate = collate
        self._seed = derive_seed(seed, "examples")

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        generators = Generators([("splits", dict(self._splits)), ("collate", self._collate)])
        with isolated(generators):
            generators.seed(self._seed)
            generators.seed_stream(self._seed)
            yield

    def inputs(self, count: int) -> Tensor:
        """A float batch of up to `count` inputs."""
        return self._inputs(count).float()

    def _inputs(self, count: int) -> Tensor:
        with self._seeded():
            inputs = inputs_and_labels(collate_samples(list(self._first(count)), self._collate))[0]
        if not isinstance(inputs, Tensor):
            raise _unusable_samples(f"a {type(inputs).__name__} as inputs")
        return inputs

    def copied_samples(self, count: int) -> list[Any]:
        """Read training samples from a copy, so that training is unaffected. Empty if that fails."""
        samples: list[Any] = []
        reading: Any = nullcontext if isinstance(self._train, BuiltInDataset) else reading_a_copy
        # If the dataset is broken, training will report that, with its place.
        with suppress(Exception), reading(self._train) as private:
            examples = copy.copy(self)
            examples._train, examples._splits = private, {"train": private}
            with examples._seeded():
                # Copies, as a dataset may fill the same buffer for each.
                samples = list(map(copy.deepcopy, islice(examples._samples(), count)))
            del examples, private
        return samples

    def check_dtype(self) -> None:
        """Refuse inputs of a type that a built-in model can't take as they are."""
        dtype = self._inputs(1).dtype
        if dtype == torch.float64 or not dtype.is_floating_point:
            hint = "Convert them with .float()"
            hint += " / 255. In data.device_transform, that runs on the GPU." if dtype == torch.uint8 else "."
            raise SettingError("data.source", f"gives {dtype} inputs, not float32. {hint}")

    def targets(self, count: int = _MAX_TARGETS_READ) -> Tensor:
        """A row of targets for each training sample of a built-in source, or for `count` of a user's."""
        if self._collate is None and isinstance(self._train, BuiltInDataset):
            labels = torch.from_numpy(self._train.labels[self._train.rows])
        else:
            with self._seeded():
                labels = self._labels_of(self._first(count))
        return labels.reshape(len(labels), -1)

    def classes(self) -> int:
        """The number of outputs: of classes, labels or targets."""
        if self._has_label_rows:
            return self.targets(1).shape[1]
        if names := class_names(self._train):
            return len(names)
        if isinstance(self._train, IterableDataset):
            raise SettingError("model.args.num_classes", "is needed, as a stream's labels can't be counted.")
        # Count over all splits: a class that only the test set has would make the run fail at its very end.
        datasets = {id(dataset): dataset for dataset in map(unwrap_subset, self._splits.values())}.values()
        labels = torch.cat(
            [self._all_labels(dataset) for dataset in datasets if not isinstance(dataset, IterableDataset)]
        )
        if labels.is_floating_point() or labels.ndim != 1:
            # Soft labels and regression targets have a value for each output.
            return labels[0].numel()
        return int(labels.max()) + 1

    def _all_labels(self, dataset: Any) -> Tensor:
        if type(dataset) is TensorDataset and self._collate is None:
            return inputs_and_labels(dataset.tensors)[1]
        if len(dataset) > 5000:
            log.warning("Reading every sample to count the classes. Set model.args.num_classes to skip this.")
        with self._seeded():
            return self._labels_of(self._readable(dataset, range(len(dataset))))

    def _labels_of(self, samples: Iterable[Any]) -> Tensor:
        return torch.cat([inputs_and_labels(collate_samples([one], self._collate))[1] for one in samples])

    def _first(self, count: int) -> Iterator[Any]:
        samples = islice(self._samples(), count)
        if (first := next(samples, None)) is None:
            raise SettingError("data.source", "gave no training samples. Check where it looks for them.")
        return chain([first], samples)

    def _samples(self) -> Iterator[Any]:
        if isinstance(self._train, IterableDataset):
            return iter(self._train)
        return self._readable(self._train, permutation(self._seed, len(self._train)))

    def _readable(self, dataset: Any, indices: Iterable[Any]) -> Iterator[Any]:
        first_error, found = None, False
        for index in indices:
            try:
                yield dataset[int(index)]
                found = True
            except StorageError:
                raise
            except self._skipped_errors as error:
                first_error = first_error or error
        if first_error and not found:
            raise first_error


def collate_samples(
    samples: list[Any], collate: Collate | None, names: Callable[[], list[str]] = list
) -> Any:
    """Collate with the user's function or torch's. On failure, say which samples don't match."""
    if collate:
        try:
            return collate(samples)
        except Exception as error:
            if mismatch := describe_mismatched_samples(samples, names(), collate):
                error.add_note(mismatch.strip())
            raise
    try:
        return default_collate(samples)
    except TypeError as error:
        problem = f"hold a {str(error).rpartition('found ')[2]}. Give tensors and numbers"
    except (RuntimeError, KeyError) as error:
        # Other errors, such as full shared memory, are not the data's fault.
        if isinstance(error, RuntimeError) and not re.search("equal size|resiz", str(error)):
            raise
        problem = f"differ in size or keys ({error}). Make them alike"
    mismatch = describe_mismatched_samples(samples, names(), default_collate)
    if mismatch.endswith("None."):
        hint = "Return a sample. To leave one out, raise an error, and set data.on_error=skip."
        raise SettingError("data.source", f"gives samples that can't be collated.{mismatch} {hint}")
    raise SettingError(
        "data.source", f"gives samples that {problem}, or name a function in data.collate.{mismatch}"
    )


def inputs_and_labels(batch: Any) -> tuple[Any, Tensor]:
    """Find a batch's inputs and labels: a tuple's first two entries, or a dict's by name or shape."""
    parts = [batch[name] for name in _chosen_keys(batch)] if isinstance(batch, Mapping) else batch
    if not isinstance(parts, list | tuple) or len(parts) < 2 or not isinstance(parts[1], Tensor):
        raise _unusable_samples("samples that the built-in models and task can't read")
    return parts[0], parts[1]


def _chosen_keys(batch: Mapping[Any, Any]) -> list[Any]:
    inputs, labels = ([key for key in batch if key in known] for known in (_INPUT_KEYS, LABEL_NAMES))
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
    hint = 'Name one "inputs" and one "label", or name a task of your own.'
    raise SettingError("data.source", f"{problem}. {hint}")


def _unusable_samples(what: str) -> SettingError:
    hint = "Give (inputs, class number) as tensors or numbers, or name a model and a task of your own."
    return SettingError("data.source", f"gives {what}. {hint}")


def unwrap_subset(dataset: Any) -> Any:
    return unwrap_subset(dataset.dataset) if isinstance(dataset, Subset) else dataset


def class_names(dataset: Any) -> list[Any]:
    """The dataset's `classes`, as torchvision's datasets list them, or an empty list."""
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
    hint = "Give the dataset a `targets` list, with one class for each sample."
    raise SettingError("data.sampler", f"is balanced, but {type(dataset).__name__} lists no classes. {hint}")


def check_numbering(splits: Mapping[str, Any]) -> None:
    """Check that the splits number classes alike. In ImageFolder, a missing folder shifts later labels."""
    trained = _class_to_idx(splits["train"])
    for split, dataset in splits.items():
        for name, label in _class_to_idx(dataset).items() if trained else ():
            if label != trained.get(name):
                there = f"the label {trained[name]}" if name in trained else "no such class"
                problem = f"gives the class {name} the label {label} in {split}, but train has {there}"
                hint = "Give every split the same classes, or renumber them with a target_transform."
                raise SettingError("data.source", f"{problem}. {hint}")


def _class_to_idx(dataset: Any) -> Mapping[Any, int]:
    base = unwrap_subset(dataset)
    return {} if getattr(base, "target_transform", None) else getattr(base, "class_to_idx", {})


class _PreloadedFiles(ImageFiles):
    """Image files whose bytes are in memory. One that could not be preloaded is read from the disk."""

    def __init__(
        self, files: ImageFiles, contents: NDArray[np.uint8], starts: Indices, sizes: Indices
    ) -> None:
        super().__init__(files.root, files.paths, files.levels)
        self._contents, self._starts, self._sizes = contents, starts, sizes

    def held(self, row: int) -> bytes | None:
        return self._contents[self._starts[row] :][: self._sizes[row]].tobytes() or None


def preloaded(splits: Mapping[str, Any], copies: int = 1) -> dict[str, Any]:
    """The same splits, read from memory. Raises MemoryError unless there is room for `copies` of them.

    Only the stored bytes are held. They are still decoded and augmented for each batch, so no batch changes.
    """
    check_memory_for_preload(splits, copies)
    stores = {store: _in_memory(store, rows, copies) for store, rows in _rows_by_store(splits).items()}
    changed = (name for name in READ_EVERY_EPOCH if has_files(splits.get(name)))
    return {**splits, **{name: replace(splits[name], inputs=stores[splits[name].inputs]) for name in changed}}


def has_files(dataset: Any) -> bool:
    """Whether the dataset reads from the disk, so that there is something to preload."""
    if not isinstance(dataset, BuiltInDataset) or dataset.decoded:
        return False
    return isinstance(dataset.inputs, ImageFiles) or _mapped_array(dataset.inputs) is not None


def check_memory_for_preload(splits: Mapping[str, Any], copies: int) -> None:
    """Raise MemoryError if `copies` of the preloaded data would not fit, judging by a few of the files."""
    size = 0.0
    for store, rows in _rows_by_store(splits).items():
        if isinstance(store, ImageFiles):
            spread = rows[:: -(-len(rows) // _FILES_PER_SIZE_ESTIMATE)]
            size += _file_sizes(store, spread).sum() * len(rows) / len(spread)
        elif (array := _mapped_array(store)) is not None:
            size += array.nbytes
    _check_bytes(size * copies)


def _check_bytes(needed: float) -> None:
    if needed > (room := available_memory() * _PRELOAD_MEMORY_SHARE):
        raise MemoryError(f"it needs {format_bytes(needed)}, and this process can spare {format_bytes(room)}")


def _rows_by_store(splits: Mapping[str, Any]) -> dict[_Store, Indices]:
    """The rows to preload from each store. Splits that were held out of one folder or array share one."""
    rows: dict[_Store, Indices] = {}
    for dataset in (splits[name] for name in READ_EVERY_EPOCH if has_files(splits.get(name))):
        rows[dataset.inputs] = np.union1d(rows.get(dataset.inputs, dataset.rows), dataset.rows)
    return rows


def _mapped_array(store: _Store) -> NDArray[Any] | None:
    if isinstance(store, InMemoryArray) and isinstance(store.array, MappedPixels):
        return store.array[:]
    return store.as_stored if isinstance(store, MappedArray) else None


def _in_memory(store: _Store, rows: Indices, copies: int) -> _Store:
    if isinstance(store, ImageFiles):
        return _read_files(store, rows, copies)
    mapped = _mapped_array(store)
    assert mapped is not None
    copy = np.empty_like(mapped)
    source, target = (array.ravel("K").view(np.uint8) for array in (mapped, copy))
    slices = chunks(len(source), _PRELOAD_CHUNK_BYTES)
    in_threads(lambda chunk: np.copyto(target[chunk], source[chunk]), slices, _PRELOAD_THREADS)
    # The loader would otherwise scan it for changes in every epoch.
    copy.flags.writeable = False
    return (
        MappedArray(store.stored, copy)
        if isinstance(store, MappedArray)
        else InMemoryArray(copy, holds_images=True)
    )


def _read_files(files: ImageFiles, rows: Indices, copies: int) -> _PreloadedFiles:
    sizes = _file_sizes(files, rows)
    _check_bytes(int(sizes.sum()) * copies)
    contents, starts = np.empty(sizes.sum(), np.uint8), np.cumsum(sizes) - sizes

    def read(chunk: slice) -> None:
        for row in rows[chunk].tolist():
            size, sizes[row] = sizes[row], 0
            with suppress(OSError, ValueError), files.path(row).open("rb") as file:
                # It may have been rewritten since its size was taken.
                if file.readinto(contents[starts[row] :][:size].data) == size and not file.read(1):
                    sizes[row] = size

    in_threads(read, chunks(len(rows), _PRELOAD_CHUNK_FILES), _PRELOAD_THREADS)
    for array in contents, starts, sizes:
        array.flags.writeable = False
    return _PreloadedFiles(files, contents, starts, sizes)


def _file_sizes(files: ImageFiles, rows: Indices) -> Indices:
    """A size for every file, which is 0 unless it is one of `rows`."""
    sizes = np.zeros(len(files), np.int64)

    def stat(chunk: slice) -> None:
        for row in rows[chunk].tolist():
            with suppress(OSError, ValueError):
                sizes[row] = files.path(row).stat().st_size

    in_threads(stat, chunks(len(rows), _PRELOAD_CHUNK_FILES), _PRELOAD_THREADS)
    return sizes
