"""Finds the image files that a table lists, and the folder that holds them."""

import logging
import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from framework.data.image_files import ImageFiles, is_image_name, paths_in
from framework.data.listing import (
    FlatPaths,
    join_names,
    split_in,
)
from framework.host.errors import InputError, SettingError
from framework.host.files import local_path

log = logging.getLogger("crosstrain")

# Tried for a listed file that has no extension.
_EXTENSIONS = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".JPG", ".PNG", ".JPEG")
_IMAGE_FOLDERS = ("", "images", "image", "imgs", "img", "photos")
# How many of the listed files are looked up, to find their folder.
_PROBES = 5


def listed_files(table: Path, cells: Sequence[str], split: str | None, images: str | None) -> ImageFiles:
    """Find the files that a table lists: with either kind of slash, and perhaps no folder or extension."""
    names = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
    start = table.parent / local_path(images) if images else table.parent
    if not os.path.isdir(start):  # noqa: PTH112
        hint = f"Give it from {table.parent}."
        raise SettingError("data.args.images", f"names {start}, which is no folder. {hint}")
    probes, split = names[:: -(-len(names) // _PROBES)], split or split_in(table.stem)[0]
    beside = _folder_beside_train(start, table, split, probes) if images else None
    folder = beside or _find_folder(start, table, split, probes)
    if folder != start:
        log.warning("%s: the files that it lists are read from %s.", table, folder)
    own = f"{folder.absolute().as_posix()}/"
    names = [name.removeprefix(own) for name in names]
    # Only names that may be spelled differently on disk are looked up now.
    sure = (
        name if name.isascii() and is_image_name(name) else _on_disk(folder, name) or name for name in names
    )
    return ImageFiles(folder, FlatPaths(sure))


def names_files(table: Path, cells: Sequence[str], folder: str) -> bool:
    """Whether these ids, with an extension added, are images in a folder where `listed_files` looks."""
    start, probes = table.parent / local_path(folder), cells[:: -(-len(cells) // _PROBES)]
    splits = ("train", split_in(table.stem)[0]) if start.is_dir() else ()
    folders = {one for split in splits for one in chain(*_candidate_folders(start, split))}
    return any(all(is_image_name(_on_disk(one, name) or "") for name in probes) for one in folders)


def _folder_beside_train(start: Path, table: Path, split: str | None, probes: Sequence[str]) -> Path | None:
    """If data.args.images names the training images, find this split's folder, which may reuse names."""
    below = [one for one in (start, *start.parents) if table.parent in one.parents]
    named = next((one for one in below if split_in(one.name)[0] == "train"), None)
    if split == "train" or named is None:
        return None
    wanted, inner = [split] if split else ["val", "test"], start.relative_to(named)
    others = [one for one in paths_in(named.parent) if split_in(one.name)[0] in wanted]
    holders = [one for one in others if any(_on_disk(one / inner, name) for name in probes)]
    if len(holders) > 1 or (holders and split is None and any(_on_disk(start, name) for name in probes)):
        hint = "Put the split in the table's name, as in test.csv."
        raise _in_several_folders(table, [named, *holders], hint)
    return holders[0] / inner if holders else None


def _find_folder(start: Path, table: Path, split: str | None, probes: Sequence[str]) -> Path:
    """The likeliest folder that holds some of the files, or else `start`."""
    for alike in _candidate_folders(start, split):
        holders = [one for one in alike if any(_on_disk(one, name) for name in probes)]
        # Masks, or another class, may have the same names.
        usual = [one for one in holders if split_in(one.name)[1] in _IMAGE_FOLDERS] or holders
        if len(usual) > 1:
            hint = "Name one in data.args.images, or write it before each file."
            raise _in_several_folders(table, usual, hint)
        if usual:
            return usual[0]
    return start


def _in_several_folders(table: Path, folders: list[Path], hint: str) -> InputError:
    names = join_names(one.name for one in folders)
    return InputError(f"{table}: lists files that several folders hold ({names}). {hint}")


def _candidate_folders(start: Path, split: str | None) -> Iterator[list[Path]]:
    """Groups of folders to try, likeliest first. Not another split's: each may hold its own 1.jpg."""
    yield [start]
    inner = [one for one in paths_in(start) if not is_image_name(one.name) and one.is_dir()]
    yield [one for one in inner if split and split_in(one.name)[0] == split]
    yield [one for one in inner if not split_in(one.name)[0]]
    yield [one for one in inner if split == "val" and split_in(one.name)[0] == "train"]
    yield [start.absolute().parent]


def _on_disk(folder: Path, name: str) -> str | None:
    """The name as it is spelled on disk, with its extension, or None if there is no such file."""
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    endings = ("",) if is_image_name(name) else (*_EXTENSIONS, "")
    tries = (form + ending for ending in endings for form in forms)
    return next((one for one in tries if os.path.isfile(folder / one)), None)  # noqa: PTH113
