"""`crosstrain runs`: finds the runs under a folder, and lists them. It only reads, and imports no torch."""

import json
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from framework.host.errors import sanitize
from framework.host.files import host_path, is_locked
from framework.report.run_files import (
    LOCK,
    RECORD,
    SUMMARY,
    StoredRun,
    all_settings,
    differing_keys,
    enclosing_sweep,
    is_number,
    is_run,
    section,
)

# The version of what `runs --json` prints.
_FORMAT = 1
_STATUSES = {"finished": "finished", "failed": "failed", "interrupted": "stopped"}
# Of a long value, so much of each end is shown.
_END_LENGTH = 30


@dataclass
class ListedRun:
    """One run, as `--json` gives it."""

    folder: Path
    status: str = "unknown"
    started: str | None = None
    steps: int | None = None
    monitor: str | None = None
    best: float | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


def find_runs(root: Path) -> list[ListedRun]:
    """The runs in `root` and at any depth below it, the oldest first."""
    folders, unreadable = [root], list[OSError]()
    for parent, names, files in os.walk(root, onerror=unreadable.append):
        names[:] = [name for name in names if not name.startswith(".")]
        inner = [host_path(parent) / name for name in names]
        # Inside a run, finished-STEPS/ has a summary too, but only a run has a record.
        folders += [one for one in inner if RECORD not in files or os.path.exists(one / RECORD)]  # noqa: PTH110
    runs = [_read_run(folder) for folder in folders if is_run(folder)]
    runs += [
        ListedRun(host_path(error.filename), notes=[f"It can't be read: {error.strerror}."])
        for error in unreadable
    ]
    return sorted(runs, key=lambda run: (run.started or "", run.folder))


def _read_run(folder: Path) -> ListedRun:
    # Asked before and after reading, since the run may end or start meanwhile.
    was_locked = is_locked(folder / LOCK)
    stored = StoredRun(folder, folder.name, hide_test=True)
    locked = was_locked or is_locked(folder / LOCK)
    run = ListedRun(folder, notes=stored.notes)
    if locked:
        run.status = "running"
    elif stored.summary:
        run.status = _STATUSES.get(stored.status, "unknown")
    elif locked is not None and not any(note.startswith((RECORD, SUMMARY)) for note in stored.notes):
        run.status = "killed"
    try:
        run.started = str(section(stored.starts, 0).get("time", "")) or None
        run.steps = int(stored.steps)
        run.monitor, run.best = _best_score(stored)
        run.settings = all_settings(stored) if stored.settings else {}
        run.error = stored.error or None
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        run.notes.append("Its files are damaged, so a part is left out.")
    return run


def _best_score(run: StoredRun) -> tuple[str | None, float | None]:
    """The monitored metric's name and best value. Until there is a summary, they come from the log."""
    monitor = section(run.summary, "monitor") or section(run.starts, -1, "monitor")
    if not monitor:
        return None, None
    name, best = str(monitor["name"]), monitor.get("best")
    # The log's train/ values are not the epochs' means, which the monitor compares.
    if "mode" in monitor and "best" not in monitor and name.startswith("val/"):
        values = [value for _, value in run.curves.get(name, ()) if value is not None]
        best = (max if monitor["mode"] == "max" else min)(values, default=None)
    return name, float(best) if best is not None and is_number(best) else None


def as_json(runs: Sequence[ListedRun]) -> str:
    differing = differing_keys([run.settings for run in runs if run.settings])
    listed = [asdict(run) | {"folder": run.folder.as_posix()} for run in runs]
    return json.dumps({"format": _FORMAT, "differing": differing, "runs": listed}, indent=2)


def as_text(runs: Sequence[ListedRun], root: Path, width: int) -> str:
    """A table for each sweep, whose trials are compared with each other, and one for the other runs."""
    root, groups = root.parent if is_run(root) else root, defaultdict(list)
    for run in runs:
        sweep = enclosing_sweep(run.folder)
        groups[sweep if sweep and sweep.is_relative_to(root) else root].append(run)
    return "\n\n".join("\n".join(_table(folder, group, width)) for folder, group in groups.items())


def _table(folder: Path, runs: Sequence[ListedRun], width: int) -> Iterator[str]:
    changes, usual = _changes(runs)
    rows = [(_plain(f"{folder.as_posix()}/"), "status", "steps", "best")]
    for run in runs:
        steps = "-" if run.steps is None else f"{run.steps:,}"
        best = "-" if run.best is None else _plain(f"{run.best:#.4g}".rstrip(".") + f" {run.monitor}")
        rows.append((_plain(f"  {run.folder.relative_to(folder).as_posix()}"), run.status, steps, best))
    sizes = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{set_cell_size(name, sizes[0])}  {status:{sizes[1]}}  {steps:>{sizes[2]}}  {best:{sizes[3]}}"
        for name, status, steps, best in rows
    ]
    is_beside = all(cell_len(f"{lines[0]}  {text}") <= width for text in changes)
    yield lines[0].rstrip()
    for run, line, text in zip(runs, lines[1:], changes, strict=True):
        yield f"{line}  {text if is_beside else ''}".rstrip()
        error = textwrap.shorten(run.error or "", 2 * width - 20, placeholder=" ...")
        for remark in "" if is_beside else text, error, *run.notes:
            yield from _wrapped(remark, width, "      ")
    if usual:
        yield from _wrapped(f"Unless shown: {usual}", width, "  ")


def _changes(runs: Sequence[ListedRun]) -> tuple[list[str], str]:
    """Each run's differing settings. A value that most runs share is left out, and returned apart."""
    known = [run.settings for run in runs if run.settings]
    changes, usual = [list[str]() for _ in runs], []
    for key in differing_keys(known):
        common, count = Counter(_format_value(each.get(key)) for each in known).most_common(1)[0]
        implied = common if count > len(known) / 2 else "null"
        if implied != "null":
            usual.append(_format_setting(key, implied))
        for run, own in zip(runs, changes, strict=True):
            if run.settings and (value := _format_value(run.settings.get(key))) != implied:
                own.append(_format_setting(key, value))
    return [" ".join(own) for own in changes], " ".join(usual)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _format_setting(key: str, value: str) -> str:
    if len(value) > 2 * _END_LENGTH:
        value = f"{value[:_END_LENGTH]}...{value[-_END_LENGTH:]}"
    return _plain(f"{key}={value}")


def _wrapped(text: str, width: int, indent: str) -> list[str]:
    return textwrap.wrap(
        _plain(text), width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _plain(text: str) -> str:
    """The text on one line, with nothing that a terminal would act on."""
    return sanitize(text).replace("\n", "\\n").replace("\t", "\\t")
