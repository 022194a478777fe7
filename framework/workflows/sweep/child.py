"""The program of a slot's process: it trains each config that is posted to it, as `train` would."""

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

from framework.host.children import die_with_parent, leave_console_keys_to_parent
from framework.host.errors import InputError, Interrupted, RunError, describe
from framework.host.imports import lasting_imports
from framework.host.messages import safe_to_show
from framework.host.processes import StopSignals, is_alive, signal_main_thread
from framework.workflows.launch.mailbox import JOB, LEAVE, OUTCOME, SECONDS_BETWEEN_LOOKS, STOP, Mailbox


class Ending(NamedTuple):
    exit_status: int
    error: str | None = None


def main(folder: str, parent: str) -> None:
    die_with_parent()
    leave_console_keys_to_parent()
    mailbox = Mailbox(Path(folder))
    try:
        with StopSignals():
            threading.Thread(target=_obey, args=[psutil.Process(int(parent)), mailbox], daemon=True).start()
            _serve(mailbox)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.number)


def _serve(mailbox: Mailbox) -> None:
    with lasting_imports():
        for name in "torch._dynamo", "framework.workflows.rank":
            import_module(name)
    number = 1
    while not (mailbox.has(LEAVE) or mailbox.has(STOP)):
        if mailbox.has(f"{JOB}.{number}"):
            mailbox.post(f"{OUTCOME}.{number}", _train(mailbox, number))
            # A run's parts refer to each other, so its model and data would stay beside the next one's.
            gc.collect()
            number += 1
        time.sleep(SECONDS_BETWEEN_LOOKS / 5)


def _train(mailbox: Mailbox, number: int) -> Ending:
    from framework.workflows.train import train

    config, log = mailbox.read(f"{JOB}.{number}")
    # The descriptors, so that workers, ranks and native code write there too.
    with Path(log).open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    try:
        train(config)
    # A user's file may call sys.exit.
    except (Exception, SystemExit) as error:
        print(describe(error), file=sys.stderr)
        line = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        return Ending(2 if isinstance(error, InputError) else 1, safe_to_show(line))
    return Ending(0)


def _obey(parent: psutil.Process, mailbox: Mailbox) -> None:
    """Windows can't signal one process, and only Linux ends a child with its parent."""
    is_told = False
    while is_alive(parent):
        if not is_told and mailbox.has(STOP):
            is_told = True
            signal_main_thread(signal.SIGTERM)
        time.sleep(SECONDS_BETWEEN_LOOKS)
    os._exit(1)
