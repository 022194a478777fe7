"""The process that trains a sweep's trials, one after another."""

import gc
import os
import signal
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import psutil

from framework.host.errors import InputError, Interrupted, RunError, describe_error, sanitize
from framework.host.processes import (
    JOB,
    LEAVE,
    OUTCOME,
    POLL_INTERVAL,
    STOP,
    Mailbox,
    StopSignals,
    die_with_parent,
    is_alive,
    leave_console_keys_to_parent,
    signal_main_thread,
)
from framework.host.system import lasting_imports


class TrialResult(NamedTuple):
    exit_status: int
    error: str | None = None


def trial_main(folder: str, parent: str) -> None:
    """Train each job that the sweep posts to the mailbox in `folder`. `parent` is the sweep's process id."""
    die_with_parent()
    leave_console_keys_to_parent()
    mailbox = Mailbox(Path(folder))
    try:
        with StopSignals():
            threading.Thread(
                target=_watch_parent, args=[psutil.Process(int(parent)), mailbox], daemon=True
            ).start()
            _serve(mailbox)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.number)


def _serve(mailbox: Mailbox) -> None:
    with lasting_imports():
        for name in "torch._dynamo", "framework.runs.rank":
            import_module(name)
    number = 1
    while not (mailbox.has(LEAVE) or mailbox.has(STOP)):
        if mailbox.has(f"{JOB}.{number}"):
            mailbox.post(f"{OUTCOME}.{number}", _train(mailbox, number))
            # A run has reference cycles, which would keep its model and data in memory during the next.
            gc.collect()
            number += 1
        time.sleep(POLL_INTERVAL / 5)


def _train(mailbox: Mailbox, number: int) -> TrialResult:
    # On use, so that torch is first imported under `lasting_imports`, with the signals handled.
    from framework.runs.train import train

    config, log = mailbox.read(f"{JOB}.{number}")
    # Redirect the file descriptors, so that workers, ranks and native code write to the log too.
    with Path(log).open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    try:
        train(config)
    # A user's file may call sys.exit.
    except (Exception, SystemExit) as error:
        print(describe_error(error), file=sys.stderr)
        line = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        return TrialResult(2 if isinstance(error, InputError) else 1, sanitize(line))
    return TrialResult(0)


def _watch_parent(parent: psutil.Process, mailbox: Mailbox) -> None:
    """Turn the sweep's STOP into a SIGTERM, and exit if the sweep dies.

    Windows can't signal a single process, and only Linux ends a child with its parent.
    """
    has_signalled = False
    while is_alive(parent):
        if not has_signalled and mailbox.has(STOP):
            has_signalled = True
            signal_main_thread(signal.SIGTERM)
        time.sleep(POLL_INTERVAL)
    os._exit(1)
