"""Finds CIFAR in the data folder, or downloads it, and opens it through the cache."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_128

from framework.data.cache import Cached, cached
from framework.data.cifar_files import Cifar, Copy, DamagedError
from framework.data.download import DownloadError, download
from framework.host.errors import InputError
from framework.host.files import patiently, replace_file, why_unreadable, why_unwritable
from framework.host.paths import plain

log = logging.getLogger("crosstrain")


def load_cifar(cifar: Cifar, root: Path, cache: Path, mirrors: Sequence[str] | None = None) -> Cached:
    # One lock over looking and downloading: whoever waited for it finds the file there.
    with FileLock(cache / f"{cifar.python.archive}.lock"):
        passed_over: list[str] = []
        whole_but_damaged = False
        for copy in _copies(cifar, root, cache):
            try:
                return _open(copy, cache, passed_over)
            except DamagedError as error:
                passed_over.append(str(error))
                whole_but_damaged |= copy.path.is_dir() and not _lacks_batches(copy)
        # These may be the user's own images: the official ones are no repair for them.
        if whole_but_damaged:
            cure = f"Put a good copy in its place, or move the folder away to have {cifar.title} downloaded."
            raise InputError("\n".join([*passed_over, cure]))
        archive = _download(cifar, root, cache, cifar.mirrors if mirrors is None else mirrors, passed_over)
        return _open(Copy(cifar, cifar.python, archive), cache, passed_over)


def _copies(cifar: Cifar, root: Path, cache: Path) -> Iterator[Copy]:
    """Every place that holds some of the data, the quickest to read first."""
    layouts = cifar.python, cifar.binary
    try:
        for layout in layouts:
            # The middle one is what Windows' "Extract all" makes.
            for folder in root / layout.folder, root / layout.archive.split(".")[0] / layout.folder, root:
                if any((folder / name).is_file() for name in layout.batches):
                    yield Copy(cifar, layout, folder)
        for folder in root, cache:
            for layout in layouts:
                # Safari unzips what it downloads.
                for name in layout.archive, layout.archive.removesuffix(".gz"):
                    if (folder / name).is_file():
                        yield Copy(cifar, layout, folder / name)
        for layout in layouts:
            if root.match(layout.archive) and root.is_file():
                yield Copy(cifar, layout, root)
    except PermissionError as error:
        raise _unreadable(error, root) from None


def _lacks_batches(copy: Copy) -> bool:
    return not all((copy.path / name).is_file() for name in copy.layout.batches)


def _open(copy: Copy, cache: Path, passed_over: list[str]) -> Cached:
    try:
        # Keyed by content: a container sees every data folder under the same path.
        folder = cache / f"{copy.cifar.title.lower()}-{patiently(lambda: _digest(copy))[:16]}"
    except OSError as error:
        raise _unreadable(error, copy.path) from None
    try:
        data = cached(folder, lambda: patiently(copy.decode))
    except PermissionError as error:
        raise _unreadable(error, copy.path) from None
    for problem in passed_over:
        log.warning("%s. Using %s instead.", problem, copy.path)
    if not data.official:
        log.warning(
            "%s is not the official %s; it is used as it is (fingerprint %s).",
            *(copy.path, copy.cifar.title, data.fingerprint[:16]),
        )
    return data


def _digest(copy: Copy) -> str:
    """Every start reads all of the files, which would take SHA-256 a second."""
    content = xxh3_128()
    for path in copy.files():
        with path.open("rb") as file:
            own = hashlib.file_digest(file, xxh3_128)
        content.update(path.name.encode() + own.digest())
    return content.hexdigest()


def _unreadable(error: OSError, place: Path) -> InputError:
    return InputError(f"{plain(str(error.filename or place))}: {why_unreadable(error)}")


def _download(cifar: Cifar, root: Path, cache: Path, mirrors: Sequence[str], problems: list[str]) -> Path:
    name = cifar.python.archive
    if root.is_file():
        raise InputError("\n".join([*problems, f"{root}: is a file. Set data.root to the data's folder."]))
    target, aside = _make_way([cache / name] if why_unwritable(root) else [root / name, cache / name])
    try:
        download(mirrors, target, cifar.archive_md5)
    except DownloadError as error:
        head = f"{cifar.title} is not in {root}, and could not be downloaded:"
        cure = f"Get {name} (MD5 {cifar.archive_md5}) another way and put it in {root}, or set data.mirrors."
        raise InputError("\n".join([*problems, head, str(error), cure])) from None
    finally:
        if aside and not target.exists():
            with suppress(OSError):
                replace_file(aside, target)
    if aside:
        problems[:] = [problem for problem in problems if not problem.startswith(str(target))]
        log.warning("%s was damaged and has been downloaded again. The old file is %s.", target, aside.name)
    return target


def _make_way(targets: list[Path]) -> tuple[Path, Path | None]:
    """The first that is free or can be freed, and where the damaged file that was there has gone."""
    for target in targets:
        if not target.exists():
            return target, None
        # Set aside, not replaced: it may be all that is left of a user's own archive.
        names = (target.with_name(f"{target.name}.damaged{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        with suppress(PermissionError):
            replace_file(target, aside)
            return target, aside
    raise InputError(f"{target}: is damaged, and can't be moved. Close the program that holds it.")
