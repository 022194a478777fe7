"""Makes the splits of one of torchvision's datasets, and has it downloaded once if it is missing."""

import inspect
import logging
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError

from filelock import FileLock

from framework.config.references import check_fit
from framework.data.download import SECONDS_OF_SILENCE
from framework.data.naming import listed, loosely
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import remove_file, remove_folder, why_unwritable
from framework.host.paths import with_room

log = logging.getLogger("crosstrain")

OWN_SOURCE = "Write a source of your own that returns it, and set data.source to file.py:callable."
# Known beforehand, as each is a long download: boxes, masks, captions, pairs, flow and video.
_NO_CLASSES = re.compile(
    r"celeba|cityscapes|coco|flickr|hmdb51|kinetics|kitti|moving_mnist|phototour|sbd|sbu|ucf101|voc|widerface"
    r"|vision|_optical_flow|_stereo_matching|LFWPairs|LSUNClass|DatasetFolder"
)
_SPLIT_NAMES = {"train": ("train", "trainval", "train-standard"), "val": ("val", "valid"), "test": ("test",)}
_NOT_PASSED = {
    "root": "Set data.root instead.",
    **dict.fromkeys(["transform", "transforms", "target_transform", "loader"], "Use data.augment instead."),
}


class _MissingError(Exception):
    pass


def dataset_class(name: str) -> Any:
    from torchvision import datasets

    every = {one: found for one in datasets.__all__ if inspect.isclass(found := getattr(datasets, one))}
    fitting = [
        one
        for one, found in every.items()
        if not (_NO_CLASSES.fullmatch(one) or _NO_CLASSES.fullmatch(found.__module__.rpartition(".")[2]))
    ]
    meant = next((one for one in every if loosely(one) == loosely(name)), None)
    if meant is None:
        hint = suggestion(name, fitting, "torchvision/") or f"Choose from: {', '.join(sorted(fitting))}."
        raise SettingError(
            "data.source", f"names {name or 'nothing'}, which torchvision does not have. {hint}"
        )
    if meant not in fitting:
        raise SettingError("data.source", f"names {meant}, which has no class for each image. {OWN_SOURCE}")
    return every[meant]


def open_splits(kind: Any, root: Path, args: Mapping[str, Any], may_download: bool) -> dict[str, Any]:
    takes, args = _parameters(kind), dict(args)
    may_download = args.pop("download", True) is not False and may_download and "download" in takes
    _check_args(kind, takes, args)

    def make(download: bool, folder: Path = root) -> dict[str, Any]:
        chosen = {"download": download, "root": with_room(folder)}
        return _splits(kind, takes, args | {name: one for name, one in chosen.items() if name in takes})

    try:
        return _found_or_downloaded(make, root, kind.__name__, may_download)
    except InputError:
        raise
    except ImportError as error:
        problem = f"names {kind.__name__}, which needs the package {error.name or error}"
        raise SettingError("data.source", f"{problem}. Install it with pip.") from None
    except _MissingError as error:
        why = "downloads are turned off" if "download" in takes else "torchvision can't download it"
        problem = f"{kind.__name__} is not in {root}, or not whole, and {why}."
        detail = "" if "download=True" in str(error) else f" torchvision says: {_in_short(error)}"
        raise InputError(f"{problem}{detail}\n{_where_to_put(kind, root)}") from None
    except Exception as error:
        problem = f"{kind.__name__} could not be read from {root}, or downloaded to it: {_in_short(error)}"
        cure = f"Remove any of its files that are damaged. {_where_to_put(kind, root)}"
        raise InputError(f"{problem}\n{cure}") from None


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """With those that it passes on to its base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in (one for one in kind.__mro__ if "__init__" in vars(one)):
        own = list(inspect.signature(base.__init__).parameters.values())[1:]
        found |= {one.name: one for one in own if one.kind != one.VAR_KEYWORD and one.name not in found}
        if all(one.kind != one.VAR_KEYWORD for one in own):
            break
    return found


def _check_args(kind: Any, takes: dict[str, inspect.Parameter], args: dict[str, Any]) -> None:
    for name in args.keys() & _NOT_PASSED:
        raise SettingError(f"data.args.{name}", f"is not passed on. {_NOT_PASSED[name]}")
    if "split" not in args and "train" in takes and "split" in takes:
        raise SettingError("data.args", f"needs a split for {kind.__name__}: one of {listed(kind.splits)}.")

    def stand_in() -> None: ...

    free = [p.replace(kind=p.KEYWORD_ONLY) for n, p in takes.items() if n not in (*_NOT_PASSED, "download")]
    vars(stand_in)["__signature__"], stand_in.__name__ = inspect.Signature(free), kind.__name__
    check_fit("data.args", stand_in, args)


def _splits(kind: Any, takes: Mapping[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    """A part that the args choose is all there is: another might overlap it."""
    switch = next((name for name in ("train", "split") if name in takes), None)
    if switch is None or args.keys() & {switch, "what"}:
        return {"train": _made(kind, args)}
    if switch == "train":
        return {split: _made(kind, args | {"train": split == "train"}) for split in ("train", "test")}
    found: dict[str, Any] = {}
    for split, names in _SPLIT_NAMES.items():
        for name in names:
            try:
                found[split] = _made(kind, args | {"split": name})
                break
            except SettingError as error:
                if f"'{name}' for argument split" not in error.problem:
                    raise
    return found if "train" in found else {"train": _made(kind, args)}


def _made(kind: Any, args: dict[str, Any]) -> Any:
    if args.get("download"):
        # One split's download may have brought the next one's files.
        with suppress(_MissingError):
            return _made(kind, args | {"download": False})
    try:
        return kind(**args)
    except (RuntimeError, FileNotFoundError, ValueError) as error:
        text = str(error)
        if isinstance(error, ValueError) and re.search("for argument|Expected type", text):
            raise SettingError("data.args", f"does not fit {kind.__name__}: {text}") from None
        if package := re.search(r"pip install (\w+)", text):
            raise ImportError(name=package[1]) from None
        is_missing = isinstance(error, FileNotFoundError) or re.search("not (found|present)", text)
        raise _MissingError(text) if is_missing and not args.get("download") else error from None


def _found_or_downloaded(
    make: Callable[..., dict[str, Any]], root: Path, name: str, may_download: bool
) -> dict[str, Any]:
    # torchvision unpacks in place, and takes a half-filled folder for a whole one.
    busy = root / f".{name}.downloading"
    if not busy.exists():
        try:
            if (found := make(False)) and not busy.exists():
                return found
        except Exception as error:
            if not (busy.exists() or (may_download and isinstance(error, _MissingError))):
                raise
    if reason := why_unwritable(root):
        raise SettingError(
            "data.root", f"is {root}, where {name} can't be downloaded ({reason}). Set another."
        )
    with FileLock(root / f".{name}.lock"):
        if busy.exists():
            _repair(make, root, name, busy, may_download)
        # Whoever waited for the lock finds the files there.
        try:
            return make(False)
        except _MissingError:
            if not may_download:
                raise
        log.warning("Downloading %s to %s.", name, root)
        busy.touch()
        try:
            found = _downloaded(make, root)
        except Exception as error:
            # These come between the unpacking of one archive and the next. Any other may have cut one off.
            if isinstance(error, URLError | TimeoutError | ConnectionError | RuntimeError | InputError):
                remove_file(busy)
            raise
        remove_file(busy)
        return found


def _repair(make: Callable[..., Any], root: Path, name: str, busy: Path, may_download: bool) -> None:
    """Which files are lacking or cut short can't be told, so all are fetched again, and put over them."""
    problem = f"A download of {name} to {root} was cut off, so files may be lacking"
    cure = f"Put all of its files there, and then delete {busy}."
    if not may_download:
        raise InputError(f"{problem}, and downloads are turned off. {cure}")
    log.warning("%s. Downloading it again.", problem)
    fresh = root / f".{name}.again"
    remove_folder(fresh)
    try:
        _downloaded(make, fresh)
        for file in [one for one in fresh.rglob("*") if not one.is_dir()]:
            (target := root / file.relative_to(fresh)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    except Exception as error:
        raise InputError(f"{problem}, and it can't be repeated: {_in_short(error)}\n{cure}") from None
    finally:
        remove_folder(fresh)
    remove_file(busy)


def _downloaded(make: Callable[..., dict[str, Any]], folder: Path) -> dict[str, Any]:
    # torchvision would wait for a silent host for ever.
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SECONDS_OF_SILENCE)
    try:
        return make(True, folder)
    finally:
        socket.setdefaulttimeout(before)


def _in_short(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, RuntimeError | _MissingError) else f"{type(error).__name__}: {text}"


def _where_to_put(kind: Any, root: Path) -> str:
    told = re.search(r"root \(.*?\): (.*?)\n\s+\w+ ?\(", kind.__doc__ or "", re.DOTALL)
    layout = f' It describes that folder as: "{" ".join(told[1].replace("``", "").split())}"' if told else ""
    return f"Put the files in {root}, unpacked, as torchvision.datasets.{kind.__name__} expects them.{layout}"
