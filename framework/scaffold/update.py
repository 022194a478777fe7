"""Updates a project to this version, by a three-way merge.

Every new content is first staged, then moved into place, and the pristine archive is replaced last. So
after a kill, a file has been merged exactly if its staged content is gone, and the next update knows which
of the two archives to merge it against.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from framework import __version__
from framework.host.errors import InputError, RunError
from framework.host.files import (
    default_cache,
    remove_folder,
    replace_file,
    retry_if_locked,
    try_lock,
    why_unreadable,
    write_atomically,
    write_durably,
)
from framework.scaffold.create import (
    PRISTINE,
    STATE,
    Answers,
    Pristine,
    is_binary,
    normalized,
    read_pristine,
    render,
)

# The ending of Crosstrain's version of a file, where it can't be merged into the user's.
BESIDE = ".crosstrain-new"
_YOURS, _THEIRS = b"<<<<<<< yours\n", b">>>>>>> crosstrain\n"
_BOM = b"\xef\xbb\xbf"
Verb = Literal["added", "updated", "merged", "removed", "skipped", "conflict"]

_STAGE = f"{STATE}/update"
_NEXT = f"{_STAGE}/next.zip"


@dataclass(frozen=True)
class Change:
    name: str
    verb: Verb
    why: str = ""
    content: bytes | None = None
    is_beside: bool = False

    @property
    def target(self) -> str:
        """Where `content` goes."""
        return self.name + BESIDE * self.is_beside


def change_for(name: str, base: bytes | None, found: bytes | None, new: bytes | None) -> Change | None:
    """None stands for a file that is absent, and for no change."""
    yours = found and normalized(found)
    if new in (base, yours):
        return None
    if new is None:
        if yours == base:
            return Change(name, "removed")
        return Change(
            name, "conflict", "you edited it, and Crosstrain no longer has it. Remove it, unless you need it."
        )
    if found is None or yours is None:
        if base is None:
            return Change(name, "added", content=new)
        return Change(name, "skipped", "it has changed, but you removed it.")
    if yours == base:
        return Change(name, "updated", content=_in_style_of(found, new))
    if base is None or any(map(is_binary, (base, yours, new))):
        why = "you and Crosstrain both added it" if base is None else "both changed it, and it is not text"
        cure = f"Take what you want from {name}{BESIDE}, and remove that."
        return Change(name, "conflict", f"{why}. {cure}", new, is_beside=True)
    merged = _merged(base, yours, new)
    if merged == yours:
        return None
    if places := conflict_lines(merged):
        return Change(name, "conflict", f"both changed it at {places}.", _in_style_of(found, merged))
    return Change(name, "merged", content=_in_style_of(found, merged))


def conflict_lines(content: bytes) -> str:
    """Where an update's markers are: "line 4", "lines 4, 20", or nothing."""
    lines = normalized(content).splitlines(keepends=True)
    numbers = [str(number) for number, line in enumerate(lines, 1) if line == _YOURS]
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers)}" if numbers else ""


def conflicts_in(content: bytes) -> list[str]:
    """The text of each, with its markers."""
    found = re.findall(b"(?ms)^%b.*?^%b" % (_YOURS, _THEIRS), normalized(content))
    return [conflict.decode(errors="replace") for conflict in found]


def _merged(base: bytes, yours: bytes, new: bytes) -> bytes:
    from merge3 import Merge3

    # A last line with no end would run into the marker after it.
    texts = (text + b"\n" * (text[-1:] not in b"\n") for text in (base, yours, new))
    lines: list[bytes] = []
    for kind, *sides in Merge3(*(text.splitlines(keepends=True) for text in texts)).merge_groups():
        lines += [_YOURS, *sides[1], b"=======\n", *sides[2], _THEIRS] if kind == "conflict" else sides[0]
    return b"".join(lines)


def _in_style_of(found: bytes, content: bytes) -> bytes:
    """With the line ends and byte-order mark that the user's file has."""
    if is_binary(found) or is_binary(content):
        return content
    if 2 * found.count(b"\r\n") > found.count(b"\n"):
        content = content.replace(b"\n", b"\r\n")
    return _BOM * found.startswith(_BOM) + content


@dataclass(frozen=True)
class Plan:
    before: Pristine
    after: Pristine
    changes: list[Change]


def update_project(project: Path, dry_run: bool = False) -> Plan:
    if dry_run:
        return _plan(project)
    with _alone_in(project):
        plan = _plan(project)
        if plan.before != plan.after or (project / _STAGE).exists():
            try:
                _apply(project, plan)
            except OSError as error:
                problem = f"{error.filename2 or error.filename}: could not be changed ({error.strerror})."
                raise RunError(f"{problem} Nothing is lost. Mend that, and run the update again.") from None
        return plan


@contextmanager
def _alone_in(project: Path) -> Iterator[None]:
    # Outside the project, which an update with nothing to do leaves as it is.
    lock = default_cache() / "updates" / f"{_digest(str(project.resolve()))}.lock"
    with try_lock(lock, 0) as is_ours:
        if not is_ours:
            raise RunError(f"{project}: another update is running there. Wait for it to end.")
        yield


def _plan(project: Path) -> Plan:
    before = _pristine_so_far(project)
    if _release(__version__) < _release(before.version):
        problem = f"has Crosstrain {before.version}, and the installed {__version__} is older"
        raise InputError(f"{project}: {problem}. Nothing was changed. Upgrade Crosstrain.")
    after = render(Answers.checked(before.answers))
    changes, given = list[Change](), dict(after.files)
    for name in sorted(before.files.keys() | after.files.keys()):
        base, new = before.files.get(name), after.files.get(name)
        if not (obstacle := _obstacle(project, name)):
            changes += filter(None, [_change(project, name, base, new)])
        elif base != new:
            changes.append(Change(name, "conflict", f"{obstacle}. Move that away, and update again."))
            # The old one stays on record, so that the next update offers the change again.
            given.pop(name, None)
            given |= {} if base is None else {name: base}
    return Plan(before, replace(after, files=given), changes)


def _change(project: Path, name: str, base: bytes | None, new: bytes | None) -> Change | None:
    path = project / name
    try:
        found = retry_if_locked(path.read_bytes)
    except FileNotFoundError:
        found = None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)} Nothing was changed.") from None
    change = change_for(name, base, found, new)
    if places := conflict_lines(found or b""):
        if change and change.content is not None:
            cure = "Resolve that first, and update again. Nothing was changed."
            raise InputError(f"{path}: still has the conflict of an earlier update, at {places}. {cure}")
        return Change(name, "conflict", f"an earlier update's markers are still at {places}.")
    if change is None and os.path.lexists(project / (name + BESIDE)):
        return Change(name, "conflict", f"an earlier update's {name}{BESIDE} is still there. Remove it.")
    return change


def _obstacle(project: Path, name: str) -> str:
    """An update changes plain files inside the project, and nothing that a link leads to."""
    for part in *reversed(Path(name).parents[:-1]), Path(name):
        path, is_last = project / part, part == Path(name)
        if os.path.islink(path):  # noqa: PTH114 - never raises
            return f"{part.as_posix()} is a link"
        if os.path.lexists(path) and not (path.is_file() if is_last else path.is_dir()):
            return f"{part.as_posix()} is not a {'file' if is_last else 'folder'}"
    return ""


def _pristine_so_far(project: Path) -> Pristine:
    """What each file was last merged with, after an update that was cut short too."""
    pristine = read_pristine(project / PRISTINE)
    if not (project / _NEXT).exists():
        return pristine
    begun = read_pristine(project / _NEXT)
    done = {name: content for name, content in begun.files.items() if not _staged(project, name).exists()}
    return replace(begun, files=pristine.files | done)


def _apply(project: Path, plan: Plan) -> None:
    if (project / _NEXT).exists():
        _record(project / PRISTINE, plan.before)
        retry_if_locked((project / _NEXT).unlink)
    if not remove_folder(project / _STAGE):
        raise RunError(f"{project / _STAGE}: can't be removed. Close the program that holds it.")
    writes = [change for change in plan.changes if change.content is not None]
    for change in writes:
        with write_durably(_staged(project, change.name), project / change.target) as file:
            file.write(change.content or b"")
        with suppress(OSError):
            shutil.copymode(project / change.target, _staged(project, change.name))
    _record(project / _NEXT, plan.after)
    for change in writes:
        (project / change.target).parent.mkdir(parents=True, exist_ok=True)
        replace_file(_staged(project, change.name), project / change.target)
    for change in plan.changes:
        if change.verb == "removed":
            _remove(project, change.name)
    replace_file(project / _NEXT, project / PRISTINE)
    remove_folder(project / _STAGE)


def _remove(project: Path, name: str) -> None:
    retry_if_locked((project / name).unlink)
    for folder in (project / parent for parent in Path(name).parents[:-1]):
        # Python would take what is left for a package.
        if {entry.name for entry in folder.iterdir()} <= {"__pycache__"}:
            remove_folder(folder)


def _record(path: Path, pristine: Pristine) -> None:
    with write_atomically(path) as file:
        file.write(pristine.packed())


def _staged(project: Path, name: str) -> Path:
    return project / _STAGE / _digest(name)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


def _release(version: str) -> list[int]:
    """1.2.0rc1 counts as 1.2."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return numbers + [0] * (4 - len(numbers))
