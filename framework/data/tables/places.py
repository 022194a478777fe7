"""Finds the tables in data.root, and the image files that a table lists."""

import logging
import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from framework.data.image_files import ImageFiles, is_image_name, is_junk
from framework.data.naming import listed, split_in
from framework.data.paths import FlatPaths
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import is_foreign, local_path, why_unreadable

log = logging.getLogger("crosstrain")

_SUFFIXES = [(".csv", ".tsv", ".tab"), (".txt",), (".xlsx", ".xls", ".ods", ".csv.gz", ".parquet")]
_EXTENSIONS = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".JPG", ".PNG", ".JPEG")
_IMAGE_FOLDERS = ("", "images", "image", "imgs", "img", "photos")
_PROBES = 5


def find_tables(root: Path, file: str | None) -> dict[str, Path]:
    if not os.path.exists(root):  # noqa: PTH110 - never raises
        hint = suggestion(root.name, (one.name for one in _inside(root.parent, quietly=True)))
        raise SettingError(
            "data.root", f"is {root}, which does not exist. {hint or 'Name a table or its folder.'}"
        )
    if not root.is_dir():
        if file:
            raise SettingError("data.args.file", f"has no use, as data.root is the file {root}. Remove it.")
        return {"train": root}
    tables = _tables_in(root)
    if file:
        if not os.path.isfile(path := root / local_path(file)):  # noqa: PTH113
            hint = suggestion(file, (one.name for one in tables)) or "Give its path from data.root."
            raise SettingError("data.args.file", f"names {path}, which does not exist. {hint}")
        return {"train": path}
    named = [(split_in(path.stem)[0], path) for path in tables]
    if not tables:
        folders = [(split_in(one.name), one) for one in _inside(root) if one.is_dir()]
        named = [(split, path) for (split, rest), one in folders if not rest for path in _tables_in(one)]
    splits = {split: path for split, path in named if split}
    if "train" in splits and len(splits) == sum(bool(split) for split, _ in named):
        return {split: splits[split] for split in ("train", "val", "test") if split in splits}
    if len(named) == 1:
        return {"train": named[0][1]}
    if not named:
        raise SettingError(
            "data.root", f"is {root}, which holds no .csv or .tsv file. Name the table itself."
        )
    names = listed(path.relative_to(root).as_posix() for _, path in named)
    cure = "Name one in data.args.file, or keep one each with train, val and test in its name."
    raise InputError(f"{root}: holds several tables ({names}). {cure}")


def _inside(folder: Path, quietly: bool = False) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not is_junk(name)]  # noqa: PTH208
    except OSError as error:
        if quietly:
            return []
        raise InputError(f"{folder}: {why_unreadable(error)}") from None


def _tables_in(folder: Path) -> list[Path]:
    """The last kinds can't be read, but are then named in the message that says so."""
    names = [path for path in _inside(folder) if not is_image_name(path.name)]
    for suffixes in _SUFFIXES:
        if found := [path for path in names if path.name.lower().endswith(suffixes) and path.is_file()]:
            return [path for path in found if not path.name.lower().startswith("readme")]
    return []


def listed_files(table: Path, cells: Sequence[str], split: str | None, images: str | None) -> ImageFiles:
    """`cells` are names as a table has them, of any system, and perhaps without their folder or extension."""
    names = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
    start = table.parent / local_path(images) if images else table.parent
    if not os.path.isdir(start):  # noqa: PTH112
        raise SettingError(
            "data.args.images", f"names {start}, which is no folder. Give it from {table.parent}."
        )
    probes = names[:: -(-len(names) // _PROBES)]
    folder = start = _of_its_split(start, table, split, probes) if images else start
    for alike in _folders(start, table, split):
        if holders := [one for one in alike if any(_on_disk(one, name) for name in probes)]:
            folder = _only_holder(holders, table)
            break
    if folder != start:
        log.warning("%s: the files that it lists are read from %s.", table, folder)
    own = f"{folder.absolute().as_posix()}/"
    names = [name.removeprefix(own) for name in names]
    # Only what may be spelled otherwise on disk is looked up now.
    sure = (
        name if name.isascii() and is_image_name(name) else _on_disk(folder, name) or name for name in names
    )
    return ImageFiles(folder, FlatPaths(sure))


def names_files(table: Path, cells: Sequence[str], images: str | None) -> bool:
    """Whether these ids, with an extension, are images in a folder where `listed_files` looks."""
    start, probes = table.parent / local_path(images or "."), cells[:: -(-len(cells) // _PROBES)]
    groups = (alike for split in ("train", None) if start.is_dir() for alike in _folders(start, table, split))
    folders = dict.fromkeys(one for alike in groups for one in alike)
    return any(all(is_image_name(_on_disk(one, name) or "") for name in probes) for one in folders)


def _of_its_split(start: Path, table: Path, split: str | None, probes: Sequence[str]) -> Path:
    """data.args.images may name the training images, whose names another split's folder has too."""
    split = split or split_in(table.stem)[0]
    below = [one for one in (start, *start.parents) if table.parent in one.parents]
    named = next((one for one in below if split_in(one.name)[0] == "train"), None)
    if split == "train" or named is None:
        return start
    others = [one for one in _inside(named.parent) if split_in(one.name)[0] not in (None, "train")]
    holders = [
        one for one in others if any(_on_disk(one / start.relative_to(named), name) for name in probes)
    ]
    holders = [one for one in holders if split in (None, split_in(one.name)[0])]
    if not holders:
        return start
    if len(holders) > 1 or (split is None and any(_on_disk(start, name) for name in probes)):
        problem = f"lists files that several folders hold ({listed(one.name for one in (named, *holders))})"
        raise InputError(f"{table}: {problem}. Put the split in the table's name, as in test.csv.")
    log.warning("%s: the files that it lists are read from %s.", table, holders[0] / start.relative_to(named))
    return holders[0] / start.relative_to(named)


def _folders(start: Path, table: Path, split: str | None) -> Iterator[list[Path]]:
    """The likeliest first. Each split's folder may hold a 1.jpg, so that of another split is not tried."""
    yield [start]
    inner = [one for one in _inside(start) if not is_image_name(one.name) and one.is_dir()]
    split = split or split_in(table.stem)[0]
    yield [one for one in inner if split and split_in(one.name)[0] == split]
    yield [one for one in inner if not split_in(one.name)[0]]
    yield [one for one in inner if split == "val" and split_in(one.name)[0] == "train"]
    yield [start.absolute().parent]


def _only_holder(holders: list[Path], table: Path) -> Path:
    """Masks, or another class's images, may have the same names."""
    usual = [one for one in holders if split_in(one.name)[1] in _IMAGE_FOLDERS] or holders
    if len(usual) > 1:
        problem = f"lists files that several folders hold ({listed(one.name for one in usual)})"
        raise InputError(f"{table}: {problem}. Name one in data.args.images, or write it before each file.")
    return usual[0]


def _on_disk(folder: Path, name: str) -> str | None:
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    endings = ("",) if is_image_name(name) else (*_EXTENSIONS, "")
    tries = (form + ending for ending in endings for form in forms)
    return next((one for one in tries if os.path.isfile(folder / one)), None)  # noqa: PTH113


def why_missing(files: ImageFiles, row: int) -> str | None:
    """With the cure, to follow the table's name and line."""
    name, path = files.paths[row], files.path(row)
    if os.path.isfile(path):  # noqa: PTH113
        return None
    if is_foreign(name):
        return f"lists {name}, a place on a Windows drive. Write paths from the table's folder."
    if row == 0:
        cure = "Write paths from the table's folder, or name the files' folder in data.args.images."
    else:
        cure = "Put it back, or delete the row."
    others = (one.name for one in _inside(path.parent, quietly=True))
    if alike := next((one for one in others if one.casefold() == path.name.casefold()), None):
        cure = f"Letter case counts here: write {alike}."
    return f"lists the file {path}, which does not exist. {cure}"
