"""The `torchvision/NAME` source.

Each dataset keeps its images and labels under attributes of its own, some of them private. Reading those is
much faster than indexing the dataset, so they are used, but only if they agree with it on a few samples.
"""

import hashlib
import inspect
import json
import logging
import os
import re
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
from filelock import FileLock
from PIL.Image import Image

from framework.config.imports import check_signature
from framework.config.schema import TORCHVISION
from framework.data.download import SECONDS_OF_SILENCE
from framework.data.image_files import ImageFiles, files_fingerprint
from framework.data.listing import (
    SPLIT_WORDS,
    ArrayStore,
    FlatPaths,
    ImageStore,
    Indices,
    InMemoryArray,
    Listing,
    SourceRequest,
    Split,
    UnreadableSampleError,
    join_names,
    normalize_name,
)
from framework.data.sources.arrays import arrays_fingerprint, as_images
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import long_path, remove_file, remove_folder, why_unwritable, without_long_prefix

log = logging.getLogger("crosstrain")

_OWN_SOURCE_HINT = "Write a source of your own that returns it, and set data.source to file.py:callable."
# Datasets of boxes, masks, captions, pairs, flow or video. They are refused by name, before a long download.
_NO_CLASSES = re.compile(
    r"celeba|cityscapes|coco|flickr|hmdb51|kinetics|kitti|moving_mnist|phototour|sbd|sbu|ucf101|voc|widerface"
    r"|vision|_optical_flow|_stereo_matching|LFWPairs|LSUNClass|DatasetFolder"
)
_SPLIT_NAMES = {"train": ("train", "trainval", "train-standard"), "val": ("val", "valid"), "test": ("test",)}
_NOT_PASSED = {
    "root": "Set data.root instead.",
    **dict.fromkeys(["transform", "transforms", "target_transform", "loader"], "Use data.augment instead."),
}

_PROBES = 8
# The attributes in which torchvision's datasets keep their labels, (input, label) pairs, files and classes.
_LABELS = ("targets", "labels", "_labels", "_bin_labels", "y")
_PAIRS = ("samples", "_samples", "imgs", "_flat_character_images", "index")
_FILES = ("_image_files", "_images", "data")
_CLASSES = ("classes", "bin_classes", "categories", "all_categories", "_characters")
# A few samples as the dataset gives them, by row.
_Probes = dict[int, tuple[Image, Any]]


class _MissingError(Exception):
    """torchvision did not find the dataset's files."""


class _DatasetImages(ImageStore):
    """The fallback store, which gets each image by indexing the dataset."""

    def __init__(self, dataset: Any, split: str) -> None:
        self._dataset, self._split, self._length = dataset, split, len(dataset)

    def __len__(self) -> int:
        return self._length

    def sample(self, row: int) -> tuple[Image, Any]:
        try:
            image, target = self._dataset[row]
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise UnreadableSampleError(f"{self.name(row)}: can't be read ({error}).") from None
        except ImportError as error:
            problem = f"needs the package {error.name}"
            raise SettingError("data.source", f"{problem}. Install it with pip.") from None
        return image if image.mode in ("RGB", "L") else image.convert("RGB"), target

    def image(self, row: int) -> Image:
        return self.sample(row)[0]

    def name(self, row: int) -> str:
        return f"{type(self._dataset).__name__}'s {self._split} image {row}"


def list_torchvision(request: SourceRequest) -> Listing:
    data, root = request.data, request.root
    kind = _dataset_class(data.source.removeprefix(TORCHVISION))
    present = [split for split in SPLIT_WORDS if os.path.isdir(root / split)]  # noqa: PTH112 - never raises
    if kind.__name__ == "ImageFolder" and "train" in present and len(present) > 1:
        problem = f"is {root}, whose splits ImageFolder would take for classes"
        raise SettingError("data.root", f"{problem}. Set data.source=folder.")
    datasets = _DatasetOpener(kind, root, data.args, may_download=data.mirrors != []).open()
    splits, parts = {}, []
    for split, dataset in datasets.items():
        images = _DatasetImages(dataset, split)
        probes = _probe(images)
        if not all(_is_class_number(target) for _, target in probes.values()) or not probes:
            if split == "train":
                raise _no_classes(kind.__name__, probes, root)
            log.warning("The %s split of %s has no labels, and is left out.", split, kind.__name__)
            continue
        inputs = _as_array(dataset, probes) or _as_files(dataset, probes, root) or images
        splits[split] = Split(inputs, _labels(dataset, images, probes), np.arange(len(inputs)))
        parts.append(_fingerprint(split, splits[split], probes))
    classes = _classes(datasets["train"], 1 + max(int(split.labels.max()) for split in splits.values()))
    fingerprint = hashlib.sha256(json.dumps([classes, parts]).encode()).hexdigest()
    return Listing(splits, "classification", classes, fingerprint)


def _dataset_class(name: str) -> Any:
    from torchvision import datasets

    every = {one: found for one in datasets.__all__ if inspect.isclass(found := getattr(datasets, one))}
    fitting = [
        one
        for one, found in every.items()
        if not (_NO_CLASSES.fullmatch(one) or _NO_CLASSES.fullmatch(found.__module__.rpartition(".")[2]))
    ]
    match = next((one for one in every if normalize_name(one) == normalize_name(name)), None)
    if match is None:
        hint = suggestion(name, fitting, "torchvision/") or f"Choose from: {', '.join(sorted(fitting))}."
        problem = f"names {name or 'nothing'}, which torchvision does not have"
        raise SettingError("data.source", f"{problem}. {hint}")
    if match not in fitting:
        problem = f"names {match}, which has no class for each image"
        raise SettingError("data.source", f"{problem}. {_OWN_SOURCE_HINT}")
    return every[match]


class _DatasetOpener:
    """Constructs a torchvision dataset for each split, and downloads its files if need be."""

    def __init__(self, kind: Any, root: Path, args: Mapping[str, Any], may_download: bool) -> None:
        self.kind, self.name, self.root = kind, kind.__name__, root
        self.parameters, self.args = _parameters(kind), dict(args)
        is_allowed = self.args.pop("download", True) is not False and may_download
        self.may_download = is_allowed and "download" in self.parameters
        # torchvision unpacks in place, and takes a half-filled folder for a complete one. Hence this file.
        self.marker = root / f".{self.name}.downloading"
        _check_args(kind, self.parameters, self.args)

    def open(self) -> dict[str, Any]:
        try:
            return self._find() or self._find_or_download()
        except InputError:
            raise
        except ImportError as error:
            problem = f"names {self.name}, which needs the package {error.name or error}"
            raise SettingError("data.source", f"{problem}. Install it with pip.") from None
        except _MissingError as error:
            has_download = "download" in self.parameters
            why = "downloads are turned off" if has_download else "torchvision can't download it"
            problem = f"{self.name} is not in {self.root}, or not whole, and {why}."
            detail = "" if "download=True" in str(error) else f" torchvision says: {_summary(error)}"
            raise InputError(f"{problem}{detail}\n{self._where_to_put()}") from None
        except Exception as error:
            problem = f"{self.name} could not be read from {self.root}, or downloaded to it"
            hint = f"Remove any of its files that are damaged. {self._where_to_put()}"
            raise InputError(f"{problem}: {_summary(error)}\n{hint}") from None

    def _find(self) -> dict[str, Any] | None:
        """Try without the lock, as the folder may be read-only. Another job may start a download."""
        try:
            found = None if self.marker.exists() else self._make_splits(self.root)
        except Exception as error:
            if self.marker.exists() or (self.may_download and isinstance(error, _MissingError)):
                return None
            raise
        return None if self.marker.exists() else found

    def _find_or_download(self) -> dict[str, Any]:
        if reason := why_unwritable(self.root):
            problem = f"is {self.root}, where {self.name} can't be downloaded ({reason})"
            raise SettingError("data.root", f"{problem}. Set another.")
        with FileLock(self.root / f".{self.name}.lock"):
            if self.marker.exists():
                self._repair()
            # A job that waited for the lock finds the files there.
            try:
                return self._make_splits(self.root)
            except _MissingError:
                if not self.may_download:
                    raise
            log.warning("Downloading %s to %s.", self.name, self.root)
            self.marker.touch()
            try:
                found = self._download(self.root)
            except (URLError, TimeoutError, ConnectionError, RuntimeError, InputError):
                # These errors come between archives. Any other may have interrupted the unpacking of one.
                remove_file(self.marker)
                raise
            remove_file(self.marker)
            return found

    def _repair(self) -> None:
        """Download all again over the old files, as there is no telling which are missing or cut short."""
        problem = f"A download of {self.name} to {self.root} was cut off, so files may be lacking"
        hint = f"Put all of its files there, and then delete {self.marker}."
        if not self.may_download:
            raise InputError(f"{problem}, and downloads are turned off. {hint}")
        log.warning("%s. Downloading it again.", problem)
        fresh = self.root / f".{self.name}.again"
        remove_folder(fresh)
        try:
            self._download(fresh)
            for file in [one for one in fresh.rglob("*") if not one.is_dir()]:
                (target := self.root / file.relative_to(fresh)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        except Exception as error:
            raise InputError(f"{problem}, and it can't be repeated: {_summary(error)}\n{hint}") from None
        finally:
            remove_folder(fresh)
        remove_file(self.marker)

    def _download(self, folder: Path) -> dict[str, Any]:
        # torchvision would wait for a silent host for ever.
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(SECONDS_OF_SILENCE)
        try:
            return self._make_splits(folder, download=True)
        finally:
            socket.setdefaulttimeout(before)

    def _make_splits(self, folder: Path, download: bool = False) -> dict[str, Any]:
        """Open every split, unless the args choose one. Then that is all: another might overlap it."""
        ours = {"download": download, "root": long_path(folder)}
        args = self.args | {name: one for name, one in ours.items() if name in self.parameters}
        switch = next((name for name in ("train", "split") if name in self.parameters), None)
        if switch is None or args.keys() & {switch, "what"}:
            return {"train": self._make_dataset(args)}
        if switch == "train":
            return {one: self._make_dataset(args | {"train": one == "train"}) for one in ("train", "test")}
        found: dict[str, Any] = {}
        for split, names in _SPLIT_NAMES.items():
            for name in names:
                try:
                    found[split] = self._make_dataset(args | {"split": name})
                    break
                except SettingError as error:
                    if f"'{name}' for argument split" not in error.problem:
                        raise
        return found if "train" in found else {"train": self._make_dataset(args)}

    def _make_dataset(self, args: dict[str, Any]) -> Any:
        if args.get("download"):
            # One split's download may have brought the next one's files.
            with suppress(_MissingError):
                return self._make_dataset(args | {"download": False})
        try:
            return self.kind(**args)
        except (RuntimeError, FileNotFoundError, ValueError) as error:
            text = str(error)
            if isinstance(error, ValueError) and re.search("for argument|Expected type", text):
                raise SettingError("data.args", f"does not fit {self.name}: {text}") from None
            if package := re.search(r"pip install (\w+)", text):
                raise ImportError(name=package[1]) from None
            is_missing = isinstance(error, FileNotFoundError) or re.search("not (found|present)", text)
            raise _MissingError(text) if is_missing and not args.get("download") else error from None

    def _where_to_put(self) -> str:
        hint = f"Put the files in {self.root}, unpacked, as torchvision.datasets.{self.name} expects them."
        if described := re.search(r"root \(.*?\): (.*?)\n\s+\w+ ?\(", self.kind.__doc__ or "", re.DOTALL):
            hint += f' It describes that folder as: "{" ".join(described[1].replace("``", "").split())}"'
        return hint


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """The constructor's parameters, with those that it passes on to its base classes."""
    found: dict[str, inspect.Parameter] = {}
    for base in (one for one in kind.__mro__ if "__init__" in vars(one)):
        own = list(inspect.signature(base.__init__).parameters.values())[1:]
        found |= {one.name: one for one in own if one.kind != one.VAR_KEYWORD and one.name not in found}
        if all(one.kind != one.VAR_KEYWORD for one in own):
            break
    return found


def _check_args(kind: Any, parameters: dict[str, inspect.Parameter], args: dict[str, Any]) -> None:
    for name in args.keys() & _NOT_PASSED:
        raise SettingError(f"data.args.{name}", f"is not passed on. {_NOT_PASSED[name]}")
    if "split" not in args and "train" in parameters and "split" in parameters:
        choices = join_names(kind.splits)
        raise SettingError("data.args", f"needs a split for {kind.__name__}: one of {choices}.")

    def stub() -> None: ...

    ours = [*_NOT_PASSED, "download"]
    free = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters.values() if one.name not in ours]
    vars(stub)["__signature__"], stub.__name__ = inspect.Signature(free), kind.__name__
    check_signature("data.args", stub, args)


def _summary(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, RuntimeError | _MissingError) else f"{type(error).__name__}: {text}"


def _probe(images: _DatasetImages) -> _Probes:
    """Read a few evenly spaced samples through the dataset itself."""
    probes: _Probes = {}
    rows = sorted({n * (len(images) - 1) // (_PROBES - 1) for n in range(_PROBES)} if len(images) else ())
    for row in rows:
        try:
            probes[row] = images.sample(row)
        except UnreadableSampleError:
            # Training reports or skips a single image that can't be read.
            if row == rows[-1] and not probes:
                raise
    return probes


def _is_class_number(target: Any) -> bool:
    return isinstance(target, Integral) and int(target) >= 0


def _no_classes(name: str, probes: _Probes, root: Path) -> InputError:
    if not probes:
        return InputError(f"{name} has no samples in {root}. Check data.root and data.args.")
    target = next(target for _, target in probes.values() if not _is_class_number(target))
    what = target if target is None or isinstance(target, Integral) else f"a {type(target).__name__}"
    problem = f"names {name}, which gives {what} as a target, not a class number"
    hint = f"Choose another kind in data.args, if it has one. {_OWN_SOURCE_HINT}"
    return SettingError("data.source", f"{problem}. {hint}")


def _per_sample_lists(dataset: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """Those of the attributes that have an item for each sample. A list of pairs gives its columns."""
    for name in names:
        found: Any = getattr(dataset, name, None)
        if not hasattr(found, "__len__") or len(found) != len(dataset):
            continue
        if name not in _PAIRS:
            yield found
        elif isinstance(found[0], tuple):
            yield from zip(*found, strict=True)


def _label_lists(dataset: Any) -> Iterator[Any]:
    yield from _per_sample_lists(dataset, _LABELS + _PAIRS)
    # For PCAM and LSUN, which are far too large to read sample by sample.
    with suppress(AttributeError, LookupError, TypeError):
        with dataset.h5py.File(dataset._base_folder / dataset._FILES[dataset._split]["targets"][0]) as file:
            labels = file["y"][:].ravel()
        yield labels
    if isinstance(ends := getattr(dataset, "indices", None), list):
        yield np.searchsorted(ends, np.arange(len(dataset)), side="right")


def _labels(dataset: Any, images: _DatasetImages, probes: _Probes) -> Indices:
    """Every label: from an attribute that agrees with the probes, or else by reading every sample."""
    expected = [int(target) for _, target in probes.values()]
    fitting = []
    for found in _label_lists(dataset):
        if hasattr(found, "shape") or _is_class_number(found[0]):
            labels = np.asarray(found).reshape(len(found), -1)[:, 0]
            if labels.dtype.kind in "iu" and labels[list(probes)].tolist() == expected:
                fitting.append(labels.astype(np.int64))
    if fitting and all(np.array_equal(fitting[0], other) for other in fitting):
        return fitting[0]
    return np.fromiter((int(images.sample(row)[1]) for row in range(len(images))), np.int64, len(images))


def _as_array(dataset: Any, probes: _Probes) -> ArrayStore | None:
    """The dataset's own array of pixels, if it agrees with the probes."""
    data = next((found for found in _per_sample_lists(dataset, ("data",)) if hasattr(found, "shape")), None)
    if data is None or (pixels := as_images(np.asarray(data))) is None:
        return None
    for row, (image, _) in probes.items():
        if not np.array_equal(pixels[row].transpose(1, 2, 0), np.atleast_3d(np.asarray(image))):
            return None
    return InMemoryArray(np.ascontiguousarray(pixels), holds_images=True)


def _as_files(dataset: Any, probes: _Probes, root: Path) -> ImageFiles | None:
    """The dataset's own list of files, if it agrees with the probes."""
    for paths in _per_sample_lists(dataset, _FILES + _PAIRS):
        if not isinstance(paths[0], str | os.PathLike) or not any(os.path.isfile(paths[r]) for r in probes):  # noqa: PTH113
            continue
        start = f"{root.absolute().as_posix().rstrip('/')}/"
        absolute = (Path(without_long_prefix(os.fspath(path))).absolute().as_posix() for path in paths)
        files = ImageFiles(root, FlatPaths(path.removeprefix(start) for path in absolute))
        # One match is enough: torchvision neither turns a photo upright nor puts white behind transparency.
        for row, (image, _) in probes.items():
            with suppress(UnreadableSampleError):
                if files.image(row).convert("RGB").tobytes() == image.convert("RGB").tobytes():
                    return files
    return None


def _classes(dataset: Any, least: int) -> list[str]:
    """The class names, in the order that the dataset's labels number them."""
    lists = [found for name in _CLASSES if len(found := getattr(dataset, name, None) or ()) >= least]
    if by_name := getattr(dataset, "class_to_idx", None):
        lists.append(sorted(by_name, key=by_name.get))
    numbers = range(max(least, getattr(dataset, "num_classes", 0)))
    # iNaturalist's names are those of its species, whichever rank is asked for.
    is_other_rank = getattr(dataset, "target_type", None) not in (None, ["category"], ["full"])
    chosen = min((one for one in lists if len(one) >= least and not is_other_rank), key=len, default=numbers)
    names = [str(one[0] if isinstance(one, tuple) else one).replace("\\", "/") for one in chosen]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _fingerprint(name: str, split: Split, probes: _Probes) -> str:
    if isinstance(split.inputs, ArrayStore):
        return arrays_fingerprint({name: split}, ())
    # Not of decoded pixels, which differ a little from one JPEG library to the next.
    sizes = [image.size for image, _ in probes.values()]
    inputs = files_fingerprint(split.inputs) if isinstance(split.inputs, ImageFiles) else str(sizes)
    return hashlib.sha256(f"{name}{inputs}".encode() + split.labels.astype("<i8").tobytes()).hexdigest()
