"""The program of a rank that our own launcher has started."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import psutil

from framework.engine.ranks import LostRankError, RankTimeoutError
from framework.host.errors import InputError, Interrupted, RunError, describe, passing_on_offer
from framework.host.processes import StopSignals, is_alive, signal_main_thread
from framework.workflows.launch.failures import Failure, Kind
from framework.workflows.launch.mailbox import (
    ABORT,
    FAILURE,
    JOB,
    LEAVE,
    OUTCOME,
    SECONDS_BETWEEN_LOOKS,
    STOP,
    Mailbox,
)
from framework.workflows.rank import run_rank
from framework.workflows.run_folder import error_line

SECONDS_TO_UNWIND = 5.0
_ending = threading.Lock()


def serve(folder: str, agent: int) -> NoReturn:
    mailbox = Mailbox(Path(folder))
    # The handlers stay until an error is posted, or the order to leave would kill the rank as it reports.
    with ExitStack() as handlers:
        try:
            _take_part(mailbox, agent, handlers.enter_context(StopSignals()))
        except BaseException as error:
            _fail(mailbox, error)
    sys.exit(0)


def _take_part(mailbox: Mailbox, agent: int, signals: StopSignals) -> None:
    try:
        job, claim, memo = mailbox.read(JOB)
        threading.Thread(target=_obey, args=[psutil.Process(agent), mailbox, signals], daemon=True).start()
        outcome = run_rank(job, signals, claim, memo)
        own_signal = 0 if mailbox.has(LEAVE) else signals.received
        mailbox.post(f"{OUTCOME}.{os.environ['RANK']}", (outcome, own_signal))
    finally:
        signals.defer()


def _fail(mailbox: Mailbox, error: BaseException) -> NoReturn:
    when, rank = time.time_ns(), int(os.environ["RANK"])
    kinds = {
        RankTimeoutError: Kind.TIMEOUT,
        LostRankError: Kind.LOST,
        InputError: Kind.FINAL,
        RunError: Kind.FINAL,
        Interrupted: Kind.SIGNAL,
    }
    kind = next((kind for known, kind in kinds.items() if isinstance(error, known)), Kind.CRASH)
    line = str(error)
    if kind is Kind.CRASH:
        line = f"Rank {rank} failed: {error_line(error)}"
        error = passing_on_offer(RunError(f"Rank {rank} failed:\n{describe(error, with_offer=False)}"), error)
    elif error.__context__:
        # Pickling keeps an error's own notes, but not its context.
        passing_on_offer(error, error)
    try:
        with _ending:
            mailbox.post(f"{FAILURE}.{rank}", Failure(kind, error, line.partition("\n")[0], rank, when))
    finally:
        # Not sys.exit: tearing down a process group may wait for ranks that will never answer.
        os._exit(1)


def _obey(agent: psutil.Process, mailbox: Mailbox, signals: StopSignals) -> None:
    ordered_at = None
    while is_alive(agent) and not mailbox.has(ABORT):
        if ordered_at is None and (mailbox.has(STOP) or mailbox.has(LEAVE)):
            ordered_at = time.monotonic()
            signal_main_thread(signal.SIGTERM)
        # A rank that waits for the others can't take a signal. Before training, it has nothing to save.
        if ordered_at and not signals.is_deferred and time.monotonic() - ordered_at > SECONDS_TO_UNWIND:
            _fail(mailbox, Interrupted(signal.SIGTERM))
        time.sleep(SECONDS_BETWEEN_LOOKS)
    os._exit(1)
