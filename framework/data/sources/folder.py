"""The `folder` source: root/CLASS/**, or root/{train,val,test}/CLASS/**."""

import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import LabelKind
from framework.data.image_files import (
    BROKEN_LINK,
    FolderContents,
    ImageFiles,
    ImageWalk,
    SkipReason,
    contents_of,
    files_fingerprint,
)
from framework.data.listing import SPLITS, FlatPaths, Listing, SourceRequest, Split, join_names, portable_name
from framework.host.errors import InputError, SettingError, suggestion

log = logging.getLogger("crosstrain")

_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
    r"(?:[ _-]?(?:set|data|images))?",
    re.IGNORECASE,
)
# Other tools need unlabelled images to be in one dummy class folder. These are its usual names.
_NO_LABEL = re.compile(r"images|unknown|unlabell?ed|test", re.IGNORECASE)
_LIKE_A_SPLIT = re.compile(rf"(?<![a-z]){_SPLIT.pattern}(?![a-z])", re.IGNORECASE)
_MAX_WRAPPER_FOLDERS = 3
_LAYOUT_HINT = "a folder for each class, or train, val and test with such folders inside"
_TABLE_HINT = "set data.source: table, and list the files with their labels in a CSV file"
_GROUP_HINT = r"Put the group's part of the path in brackets: '(patient\d+)_' for sick/patient7_left.png."
_LOOSE = SkipReason("image that is in no class folder", "images that are in no class folder")
_EMPTY = SkipReason("class with no images", "classes with no images")
_NO_SPLIT = SkipReason("folder that is not train, val or test", "folders that are not train, val or test")
_UNLABELLED = SkipReason(
    "split with no images in class folders",
    "splits with no images in class folders",
    "`crosstrain predict` takes images without labels.",
)
# A split's files, and how many of them each class folder has, in their order. Empty classes are left out.
_Images = tuple[ImageFiles, dict[str, int]]


def list_class_folders(request: SourceRequest) -> Listing:
    listing = list_folder(request.root, request.label_kind)
    if request.data.group is not None:
        pattern = _group_pattern(request.data.group)
        listing.groups = {name: _groups_in(one.inputs, pattern) for name, one in listing.splits.items()}
        if len(np.unique(groups := listing.groups["train"])) == len(groups):
            message = 'data.group gives each image a group of its own, such as "%s". Check the expression.'
            log.warning(message, groups[0], extra={"training_only": True})
    return listing


def _group_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(unicodedata.normalize("NFC", text))
    except re.error as error:
        raise SettingError("data.group", f"is not a regular expression: {error}. {_GROUP_HINT}") from None
    if not pattern.groups:
        raise SettingError("data.group", f"captures nothing. {_GROUP_HINT}")
    return pattern


def _groups_in(files: object, pattern: re.Pattern[str]) -> NDArray[np.str_]:
    assert isinstance(files, ImageFiles)
    paths = list(map(portable_name, files.paths))
    groups = [found[1] if (found := pattern.search(path)) else None for path in paths]
    if missed := [path for path, group in zip(paths, groups, strict=True) if not group]:
        more = f", nor in {len(missed) - 1:,} more paths" if missed[1:] else ""
        hint = "Correct it or the file's name. To go without groups, set data.group=null."
        raise SettingError("data.group", f"finds no group in {missed[0]} (under {files.root}){more}. {hint}")
    return np.array(groups, np.str_)


def list_folder(root: Path, label_kind: LabelKind) -> Listing:
    """List the images under `root`. Each one's class is the name of its folder."""
    if label_kind != "classification":
        problem = f"is folder, which gives each image one class, but {label_kind} needs other labels."
        raise SettingError("data.source", f"{problem} For those, {_TABLE_HINT}.")
    _check_root(root)
    walk = ImageWalk()
    try:
        folders = _split_folders(_skip_wrapper_folders(root), walk)
        train, classes = _training_split(folders.pop("train"), walk)
        others = {name: _other_split(folder, classes, walk) for name, folder in folders.items()}
    finally:
        # Also before an error, which these warnings may explain.
        walk.tell()
    found = {"train": train} | {name: other for name, other in others.items() if other}
    # The paths include the class folders, so this covers the labels.
    summary = json.dumps({name: files_fingerprint(files) for name, (files, _) in found.items()})
    splits = {name: _to_split(files, counts, classes) for name, (files, counts) in found.items()}
    return Listing(splits, label_kind, classes, hashlib.sha256(summary.encode()).hexdigest())


def _check_root(root: Path) -> None:
    try:
        root.stat()
    except FileNotFoundError:
        near = contents_of(root.parent).folders if root.parent.is_dir() else []
        similar = suggestion(root.name, [name for name in near if name != root.name])
        hint = f"Set data.root to the folder that holds {_LAYOUT_HINT}. {similar}"
        raise InputError(f"{root}: there is no such folder. {hint}".rstrip()) from None
    except OSError:
        return  # reading it gives the reason
    if not root.is_dir():
        hint = f"Unpack it, and set data.root to the folder. If it is a list of files, {_TABLE_HINT}."
        raise InputError(f"{root}: is a file, not a folder. {hint}")


def _split_name(folder: str) -> str | None:
    found = _SPLIT.fullmatch(folder)
    return found.lastgroup if found else None


def _skip_wrapper_folders(folder: Path, classes: Container[str] = (), is_root: bool = True) -> Path:
    """Descend past the single folder that unpacking an archive puts around its contents."""
    given = folder
    for _ in range(_MAX_WRAPPER_FOLDERS):
        found = contents_of(folder)
        if len(found.folders) != 1 or portable_name(name := found.folders[0]) in classes:
            break
        inner = contents_of(folder / name)
        has_splits = any(_split_name(one) == "train" for one in inner.folders)
        if not inner.folders or (inner.images and not has_splits) or (is_root and _split_name(name)):
            break
        folder /= name
    if folder != given:
        log.warning("%s holds only one folder, so %s is read in its place.", given, folder)
    return folder


def _split_folders(root: Path, walk: ImageWalk) -> dict[str, Path]:
    found = contents_of(root)
    named = {split: [one for one in found.folders if _split_name(one) == split] for split in SPLITS}
    rest = [name for name in found.folders if not _split_name(name)]
    if not named["train"] or _is_a_class(root / named["train"][0], rest):
        _check_for_splits(root, found)
        return {"train": root}
    for split, names in named.items():
        if len(names) > 1:
            raise InputError(f"{root}: both {' and '.join(names)} could be the {split} split. Rename one.")
    walk.leave_out(_NO_SPLIT, root, rest)
    walk.leave_out(_LOOSE, root, found.images)
    walk.leave_out(BROKEN_LINK, root, found.broken_links)
    folders = {split: root / names[0] for split, names in named.items() if names}
    return folders | {"train": _skip_wrapper_folders(folders["train"], is_root=False)}


def _is_a_class(train: Path, neighbours: Sequence[str]) -> bool:
    """Whether a folder named train is a class, as it is beside `bus` and `car`."""
    found = contents_of(train)
    if len(found.images) <= len(found.folders):
        return False
    return any(contents_of(train.parent / name).images for name in neighbours)


def _check_for_splits(root: Path, found: FolderContents) -> None:
    """Warn or refuse if folders that are about to be read as classes look like splits."""
    hint = "put the training classes in a folder named train, beside val and test"
    for name in found.folders:
        if _split_name(name) in ("val", "test"):
            inside = contents_of(root / name).folders
            if inside and (set(inside) & set(found.folders) or all(map(_split_name, found.folders))):
                raise InputError(f"{root}: has the split {name}, but none to train on. To use it, {hint}.")
        elif "train" not in name.lower() or contents_of(root / name).images:
            continue
        log.warning("%s is read as a class. If it is a split, %s.", root / name, hint)
    kinds = {like.lastgroup if (like := _LIKE_A_SPLIT.search(name)) else None for name in found.folders}
    if {"train"} < kinds and None not in kinds and all(contents_of(root / n).images for n in found.folders):
        problem = f"{join_names(found.folders)} seem to be splits, whose images are in no class folders"
        raise InputError(f"{root}: {problem}. Move each into train/CLASS or test/CLASS, or {_TABLE_HINT}.")


def _images_in(folder: Path, found: FolderContents, walk: ImageWalk) -> _Images:
    counts: dict[str, int] = {}

    def names() -> Iterator[str]:
        for name in found.folders:
            if images := walk.images_under(folder / name):
                counts[name] = len(images)
                yield from images

    walk.leave_out(BROKEN_LINK, folder, found.broken_links)
    return ImageFiles(folder, FlatPaths(names())), counts


def _training_split(folder: Path, walk: ImageWalk) -> tuple[_Images, list[str]]:
    found = contents_of(folder)
    files, counts = _images_in(folder, found, walk)
    if not len(files) and found.images:
        hint = f"Move each into a folder named after its class, or {_TABLE_HINT}."
        raise InputError(f"{folder}: its images are in no class folders, so they have no labels. {hint}")
    if not len(files):
        hint = f"Set data.root to the folder that holds {_LAYOUT_HINT}."
        raise InputError(f"{folder}: holds no images, such as .jpg or .png files. {hint}")
    walk.leave_out(_LOOSE, folder, found.images)
    walk.leave_out(_EMPTY, folder, [name for name in found.folders if name not in counts])
    classes = sorted(set(map(portable_name, counts)))
    if len(classes) == 1:
        message = "%s holds only the class %s, so a model has nothing to tell apart."
        log.warning(message, folder, classes[0], extra={"training_only": True})
    return (files, counts), classes


def _other_split(folder: Path, classes: list[str], walk: ImageWalk) -> _Images | None:
    """List val or test. None if its images have no labels."""
    known = set(classes)
    found = contents_of(inner := _skip_wrapper_folders(folder, known, is_root=False))
    files, counts = _images_in(inner, found, walk)
    unknown = [name for name in counts if portable_name(name) not in known]
    if not len(files) or (unknown == found.folders and all(map(_NO_LABEL.fullmatch, unknown))):
        walk.leave_out(_UNLABELLED, folder.parent, [folder.name])
        return None
    if unknown:
        more = f", nor {len(unknown) - 1:,} more of those beside it" if unknown[1:] else ""
        hint = suggestion(unknown[0], classes) or "Add training images of it, or rename or remove the folder."
        raise InputError(f"{inner / unknown[0]}: train has no images of the class {unknown[0]}{more}. {hint}")
    walk.leave_out(_LOOSE, inner, found.images)
    return files, counts


def _to_split(files: ImageFiles, counts: dict[str, int], classes: list[str]) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[portable_name(name)] for name in counts], np.int64)
    return Split(files, labels.repeat(list(counts.values())), np.arange(len(files), dtype=np.int64))
