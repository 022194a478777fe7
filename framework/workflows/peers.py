"""Ranks that may be on several machines settle on one experiment and one run folder."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from framework.config.changes import Change, changes, settings_of
from framework.config.schema import Config
from framework.config.section import lookup
from framework.config.values import shown
from framework.data import fingerprint
from framework.data.labelled import class_names
from framework.data.sources import Source
from framework.engine.ranks import Ranks
from framework.host import successors
from framework.host.errors import InputError, ResumeError, SettingError
from framework.host.files import patiently, write_atomically
from framework.host.paths import host_path
from framework.workflows.claim import Claim, Job, claimed
from framework.workflows.run_folder import RECORD, RunFolder

# Platform settings that decide when ranks call on each other.
_IN_STEP = (
    "training.accumulation_steps",
    "run.strategy",
    "run.find_unused_parameters",
    "run.log_every_steps",
    "run.checkpoint_every_steps",
)
_runs_begun = count()
log = logging.getLogger("crosstrain")


@contextmanager
def claimed_together(job: Job, ranks: Ranks, memo: Path | None) -> Iterator[Claim]:
    """The main rank holds the folder. `memo` is a folder that lasts through this machine's restarts."""
    _require_same_settings(job.config, ranks)
    note = _note_in(memo or _torchruns_logs(), job.config)
    as_before = _as_before(job, ranks, note)
    with ExitStack() as held:
        try:
            claim = ranks.from_main(lambda: held.enter_context(claimed(as_before)))
        except ResumeError as refusal:
            if as_before.config is job.config:
                raise
            # Auto-resume would start a new run instead, as when a frozen machine still holds the lock.
            raise InputError(str(refusal)) from None
        if note and not ranks.local_rank and _noted(note) != str(claim.folder.path):
            with write_atomically(note) as file:
                file.write(os.fsencode(str(claim.folder.path)))
        _check_sharing(claim.folder, ranks)
        yield claim


def _require_same_settings(config: Config, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    mine = settings_of(config)
    main = ranks.gather(mine)[0]
    found = changes(main, mine)
    for key in _IN_STEP:
        values = [lookup(settings, tuple(key.split("."))) for settings in (main, mine)]
        found += [Change(key, *values)] if values[0] != values[1] else []
    for rank, theirs in enumerate(ranks.gather(found)):
        if theirs:
            lines = [
                f"  {key}: {shown(one)} on rank 0, {shown(other)} on rank {rank}"
                for key, one, other in theirs
            ]
            cure = "Start the same command, with the same config, on every machine."
            raise InputError("\n".join(["The ranks were given different settings.", *lines, cure]))


def noted_folder(memo: Path) -> RunFolder | None:
    """The folder in which this machine's ranks last trained."""
    note = max(memo.glob("run-*"), key=os.path.getmtime, default=None)
    folder = _noted(note)
    return RunFolder(host_path(folder)) if folder else None


def _noted(note: Path | None) -> str | None:
    return os.fsdecode(patiently(note.read_bytes)) if note and note.exists() else None


def _torchruns_logs() -> Path | None:
    """It gives each rank LOGS/attempt_N/RANK/error.json, where LOGS is new for each command."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return attempt.parent if attempt.name.startswith("attempt_") and attempt.is_dir() else None


def _note_in(memo: Path | None, config: Config) -> Path | None:
    """A script may train many runs, and starts again from its first."""
    if memo is None:
        return None
    digest = hashlib.sha256(json.dumps(settings_of(config)).encode()).hexdigest()[:16]
    return memo / f"run-{next(_runs_begun)}-{digest}"


def _as_before(job: Job, ranks: Ranks, note: Path | None) -> Job:
    """A restart runs the same command, which must not mean a new run, nor some other unfinished one."""
    folder = _noted(note)
    is_blind = note is None and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    # The main rank's machine may be the one that has just come back, and knows nothing.
    folders, blind = zip(*ranks.gather((folder, is_blind)), strict=True)
    if folder := next(filter(None, folders), None):
        config = job.config.model_copy(deep=True)
        config.run.dir = folder
        return replace(job, config=config)
    return replace(job, resume=job.resume or "auto") if any(blind) else job


def _check_sharing(folder: RunFolder, ranks: Ranks) -> None:
    record = None
    with suppress(OSError):
        record = hashlib.sha256(successors.read(folder.path / RECORD)).digest()
    records = ranks.gather(record)
    if strangers := [rank for rank, theirs in enumerate(records) if theirs != records[0]]:
        log.warning(
            "Rank %s does not see %s as rank 0 does. Put it on storage that all machines share: any of them "
            "may get rank 0 at the next start, and one that finds no checkpoint trains from the beginning.",
            strangers[0],
            folder.path,
        )


def same_data(source: Source, ranks: Ranks) -> dict[str, Any]:
    """The data's fingerprint. Ranks that hold different data are refused."""
    own = fingerprint.fingerprint(source)
    theirs = ranks.gather((own, list(map(str, class_names(source.splits["train"])))))
    for rank, (data, classes) in enumerate(theirs):
        found = fingerprint.differences(theirs[0][0], data) + ["the classes"] * (classes != theirs[0][1])
        if found:
            lines = [f"gives rank {rank} other data than rank 0:", *found]
            whole = "Give every rank the same whole dataset: each batch is cut later."
            order = "Sort any set or listing of files that numbers the classes or orders the samples."
            raise SettingError("data.source", "\n  ".join(lines) + f"\n{whole} {order}")
    return own
