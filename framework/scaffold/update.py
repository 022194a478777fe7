"""Updates a project to the installed Crosstrain, by a three-way merge of each file.

An update survives a kill. New contents are first staged, then moved into place, and the pristine archive is
replaced last. So a file has been merged exactly if its staged content is gone, which tells the next update
which of the two archives is that file's merge base.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from codecs import BOM_UTF8
from contextlib import suppress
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
    read_original,
    read_pristine,
    render,
)

# Where a file can't be merged, Crosstrain's version is written beside it, with this suffix.
_BESIDE = ".crosstrain-new"
_YOURS, _THEIRS = b"<<<<<<< yours\n", b">>>>>>> crosstrain\n"

_STAGE = f"{STATE}/update"
_NEXT = f"{_STAGE}/next.zip"
# Only projects that are older than the moves in template/moved.json have this file.
_OLD_LAYOUT = "framework/workflows/train.py"


@dataclass(frozen=True)
class Change:
    """What an update does to one file."""

    name: str
    verb: Literal["added", "updated", "merged", "removed", "skipped", "conflict"]
    why: str = ""
    content: bytes | None = None
    is_beside: bool = False

    @property
    def target(self) -> str:
        """The file that `content` is written to."""
        return self.name + _BESIDE if self.is_beside else self.name


@dataclass(frozen=True)
class Plan:
    """The pristine files before and after an update, and the changes that it makes to the project."""

    before: Pristine
    after: Pristine
    changes: list[Change]


def update_project(project: Path, dry_run: bool = False) -> Plan:
    """Merge the installed Crosstrain into a project, and return the changes. A dry run only plans them."""
    if dry_run:
        return _plan(project)
    # Kept outside the project, so that an update with nothing to do writes nothing there.
    lock = default_cache() / "updates" / f"{_digest(str(project.resolve()))}.lock"
    with try_lock(lock, 0) as acquired:
        if not acquired:
            raise RunError(f"{project}: another update is running there. Wait for it to end.")
        plan = _plan(project)
        if plan.before != plan.after or (project / _STAGE).exists():
            try:
                _apply(project, plan)
            except OSError as error:
                problem = f"{error.filename2 or error.filename}: could not be changed ({error.strerror})."
                raise RunError(f"{problem} Nothing is lost. Fix that, and run the update again.") from None
        return plan


def _plan(project: Path) -> Plan:
    before = _merge_base(project)
    if _version_key(__version__) < _version_key(before.version):
        problem = f"has Crosstrain {before.version}, and the installed {__version__} is older"
        raise InputError(f"{project}: {problem}. Nothing was changed. Upgrade Crosstrain.")
    after = render(Answers.checked(before.answers))
    moved = _moved_files(before)
    changes, recorded = list[Change](), dict(after.files)
    for name in sorted(before.files.keys() | after.files.keys()):
        base, new = before.files.get(name), after.files.get(name)
        if not (obstacle := _obstacle(project, name)):
            changes += filter(None, [_plan_file(project, name, base, new, moved.get(name))])
        elif base != new:
            changes.append(Change(name, "conflict", f"{obstacle}. Move that away, and update again."))
            # Keep the old content in the archive, so that the next update offers the change again.
            recorded.pop(name, None)
            recorded |= {} if base is None else {name: base}
    return Plan(before, replace(after, files=recorded), changes)


def _merge_base(project: Path) -> Pristine:
    """What each file was last merged with, even if the last update was interrupted."""
    pristine = read_pristine(project / PRISTINE)
    if not (project / _NEXT).exists():
        return pristine
    begun = read_pristine(project / _NEXT)
    done = {name: content for name, content in begun.files.items() if not _staged(project, name).exists()}
    return replace(begun, files=pristine.files | done)


def _version_key(version: str) -> list[int]:
    """Numbers to compare versions by. 1.2.0rc1 counts as 1.2."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return numbers + [0] * (4 - len(numbers))


def _moved_files(before: Pristine) -> dict[str, str]:
    """For each file of the project whose code has moved since, the file that has it now."""
    if _OLD_LAYOUT not in before.files:
        return {}
    sources: dict[str, list[str]] = json.loads(read_original("template/moved.json"))
    return {f"framework/{old}": f"framework/{new}" for new in sources for old in sources[new]}


def _obstacle(project: Path, name: str) -> str:
    """Why this path can't be updated, or "". An update writes only plain files, and never through a link."""
    for part in *reversed(Path(name).parents[:-1]), Path(name):
        path, is_last = project / part, part == Path(name)
        if os.path.islink(path):  # noqa: PTH114 - never raises
            return f"{part.as_posix()} is a link"
        if os.path.lexists(path) and not (path.is_file() if is_last else path.is_dir()):
            return f"{part.as_posix()} is not a {'file' if is_last else 'folder'}"
    return ""


def _plan_file(
    project: Path, name: str, base: bytes | None, new: bytes | None, moved_to: str | None
) -> Change | None:
    path = project / name
    try:
        found = retry_if_locked(path.read_bytes)
    except FileNotFoundError:
        found = None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)} Nothing was changed.") from None
    change = change_for(name, base, found, new, moved_to)
    if places := _conflict_lines(found or b""):
        if change and change.content is not None:
            hint = "Resolve that first, and update again. Nothing was changed."
            raise InputError(f"{path}: still has the conflict of an earlier update, at {places}. {hint}")
        return Change(name, "conflict", f"an earlier update's markers are still at {places}.")
    if change is None and os.path.lexists(project / (name + _BESIDE)):
        return Change(name, "conflict", f"an earlier update's {name}{_BESIDE} is still there. Remove it.")
    return change


def change_for(
    name: str, base: bytes | None, found: bytes | None, new: bytes | None, moved_to: str | None = None
) -> Change | None:
    """Decide what to do with one file, given its pristine, current and new content (None if absent)."""
    yours = found and normalized(found)
    if new in (base, yours):
        return None
    if new is None:
        if yours == base:
            return Change(name, "removed")
        why = "you edited it, and Crosstrain no longer has it. Remove it, unless you need it."
        if moved_to:
            why = (
                f"you edited it, and its code has moved to {moved_to}. "
                "Your file is kept, but no longer used: make the edit there, and remove this file."
            )
        return Change(name, "conflict", why)
    if found is None or yours is None:
        if base is None:
            return Change(name, "added", content=new)
        return Change(name, "skipped", "it has changed, but you removed it.")
    if yours == base:
        return Change(name, "updated", content=_in_style_of(found, new))
    if base is None or any(map(is_binary, (base, yours, new))):
        why = "you and Crosstrain both added it" if base is None else "both changed it, and it is not text"
        hint = f"Take what you want from {name}{_BESIDE}, and remove that."
        return Change(name, "conflict", f"{why}. {hint}", new, is_beside=True)
    merged = _merge(name, base, yours, new)
    if merged == yours:
        return None
    if places := _conflict_lines(merged):
        why = f"both changed it at {places}."
        if moved_to:
            why += f" It now holds other code, and the old has moved to {moved_to}: make your edit there."
        return Change(name, "conflict", why, _in_style_of(found, merged))
    return Change(name, "merged", content=_in_style_of(found, merged))


def _merge(name: str, base: bytes, yours: bytes, new: bytes) -> bytes:
    """Merge three versions of a text with `git merge-file`, which marks any conflicts."""
    # git labels the markers with these file names.
    versions = {"yours": yours, "base": base, "crosstrain": new}
    # The user's git config may ask for another style of markers.
    command = ["git", "-c", "merge.conflictStyle=merge", "merge-file", "--stdout", *versions]
    with tempfile.TemporaryDirectory() as folder:
        for label, text in versions.items():
            # A missing newline at the end is not an edit.
            Path(folder, label).write_bytes(text if text[-1:] in (b"", b"\n") else text + b"\n")
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        except OSError as error:
            reason = error.strerror
        else:
            # The status is the number of conflicts, but macOS's placeholder for git also exits with 1.
            if done.returncode == 0 or (0 < done.returncode < 128 and _YOURS in done.stdout):
                return done.stdout
            reason = done.stderr.decode(errors="replace").strip()
    problem = f"you and Crosstrain both changed it, and git, which merges it, can't be run ({reason})"
    raise InputError(f"{name}: {problem}. Nothing was changed. Install git: https://git-scm.com/downloads")


def _in_style_of(found: bytes, content: bytes) -> bytes:
    """Give `content` the line ends and byte-order mark of the user's file."""
    if is_binary(found) or is_binary(content):
        return content
    if 2 * found.count(b"\r\n") > found.count(b"\n"):
        content = content.replace(b"\n", b"\r\n")
    return BOM_UTF8 + content if found.startswith(BOM_UTF8) else content


def _conflict_lines(content: bytes) -> str:
    """Where the conflict markers are: "line 4", "lines 4, 20", or "" if there are none."""
    lines = normalized(content).splitlines(keepends=True)
    numbers = [str(number) for number, line in enumerate(lines, 1) if line == _YOURS]
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers)}" if numbers else ""


def conflicts_in(content: bytes) -> list[str]:
    """The text of each conflict, with its markers."""
    found = re.findall(b"(?ms)^%b.*?^%b" % (_YOURS, _THEIRS), normalized(content))
    return [conflict.decode(errors="replace") for conflict in found]


def _apply(project: Path, plan: Plan) -> None:
    if (project / _NEXT).exists():
        _write_pristine(project / PRISTINE, plan.before)
        retry_if_locked((project / _NEXT).unlink)
    if not remove_folder(project / _STAGE):
        raise RunError(f"{project / _STAGE}: can't be removed. Close the program that holds it.")
    writes = [change for change in plan.changes if change.content is not None]
    for change in writes:
        with write_durably(_staged(project, change.name), project / change.target) as file:
            file.write(change.content or b"")
        with suppress(OSError):
            shutil.copymode(project / change.target, _staged(project, change.name))
    _write_pristine(project / _NEXT, plan.after)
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
        # Python would import the leftover folder as a namespace package.
        if {entry.name for entry in folder.iterdir()} <= {"__pycache__"}:
            remove_folder(folder)


def _write_pristine(path: Path, pristine: Pristine) -> None:
    with write_atomically(path) as file:
        file.write(pristine.packed())


def _staged(project: Path, name: str) -> Path:
    return project / _STAGE / _digest(name)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
