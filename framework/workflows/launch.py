"""Starts the ranks of a run on this machine, through torch's elastic agent."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NoReturn

import psutil

from framework.host.children import how_it_ended
from framework.host.errors import InputError, Interrupted, RunError, describe
from framework.host.processes import StopSignals, is_alive, signal_main_thread
from framework.workflows.claim import Claim, Job, claimed
from framework.workflows.rank import Outcome, run_rank

# Not `-m`: a rank must find this very copy of the package, and whatever else the launcher could import.
_RANK_PROGRAM = "import sys; box, *sys.path = sys.argv[1:]; import {module} as m; m.serve_as_rank(box)"
SECONDS_BETWEEN_LOOKS = 0.1


def launch(job: Job, signals: StopSignals, processes: int) -> Outcome:
    with claimed(job) as claim:
        return run_rank(job, signals, claim) if claim.finished else _supervise(job, signals, claim, processes)


def _supervise(job: Job, signals: StopSignals, claim: Claim, processes: int) -> Outcome:
    signals.defer()
    # The agent gets a thread of its own, where it leaves the signals to us. Its handlers would undo nohup,
    # and kill a rank whose step lasts over 30 seconds.
    with (
        tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch,
        ThreadPoolExecutor(1) as thread,
    ):
        mailbox = Path(scratch)
        (mailbox / "job").write_bytes(pickle.dumps((job, claim, os.getpid())))
        agent = thread.submit(_run_agent, scratch, processes)
        try:
            while not wait([agent], SECONDS_BETWEEN_LOOKS).done:
                if signals.received:
                    (mailbox / "stop").touch()
        finally:
            (mailbox / "abort").touch()
        if exit_codes := agent.result():
            failure = _first_failure(mailbox, exit_codes)
            # A rank that is still starting has no handler, and says nothing of the signal that ends it.
            stopped = isinstance(failure, Interrupted) or not any(mailbox.glob("failure.*"))
            raise Interrupted(signals.received) if signals.received and stopped else failure
        # A signal may have gone to a rank alone.
        theirs = max(int(file.read_bytes()) for file in mailbox.glob("signal.*"))
        return Outcome(claim.folder.summary(), signals.received or theirs)


def _run_agent(mailbox: str, processes: int) -> dict[int, int]:
    """Returns the exit codes of the ranks that failed."""
    # On use: a single process has no need of these, and some builds of torch lack them.
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    settings = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=mailbox),
    )
    program = _RANK_PROGRAM.format(module=__name__)
    # We report a failure ourselves, without the agent's page of logs.
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))
    try:
        elastic_launch(settings, sys.executable)("-u", "-c", program, mailbox, *sys.path)
    except ChildFailedError as failure:
        return {rank: one.exitcode for rank, one in failure.failures.items()}
    finally:
        logging.disable(disabled)
    return {}


def _first_failure(mailbox: Path, exit_codes: Mapping[int, int]) -> BaseException:
    """The cause, not the broken connections that it led to in the other ranks."""
    reports = {int(file.suffix[1:]): pickle.loads(file.read_bytes()) for file in mailbox.glob("failure.*")}
    # A rank that died without a word came first, unless it was the agent that ended it.
    for rank, code in exit_codes.items():
        if rank not in reports and not (reports and code == -signal.SIGTERM):
            hint = " The machine may have run out of memory." if code == -9 else ""
            return RunError(f"Rank {rank} {how_it_ended(code)}.{hint}")
    first: BaseException = min(reports.values(), key=lambda report: report[0])[1]
    return first


def serve_as_rank(mailbox: str) -> NoReturn:
    job, claim, launcher = pickle.loads(Path(mailbox, "job").read_bytes())
    rank = os.environ["RANK"]
    try:
        with StopSignals() as signals:
            threading.Thread(
                target=_obey, args=[psutil.Process(launcher), Path(mailbox)], daemon=True
            ).start()
            Path(mailbox, f"signal.{rank}").write_bytes(b"%d" % run_rank(job, signals, claim).signal)
    except BaseException as error:
        when = time.time_ns()
        known = isinstance(error, InputError | RunError | Interrupted)
        report = error if known else RunError(f"Rank {rank} failed:\n{describe(error)}")
        partial = Path(mailbox, f"partial.{rank}")
        partial.write_bytes(pickle.dumps((when, report)))
        partial.replace(partial.with_stem("failure"))
        # Not sys.exit: tearing down a process group may wait for ranks that will never answer.
        os._exit(1)
    sys.exit(0)


def _obey(launcher: psutil.Process, mailbox: Path) -> None:
    """Orders come as files, since Windows can't send a signal to one process."""
    stopping = False
    while is_alive(launcher) and not (mailbox / "abort").exists():
        if not stopping and (mailbox / "stop").exists():
            stopping = True
            signal_main_thread(signal.SIGTERM)
        time.sleep(SECONDS_BETWEEN_LOOKS)
    os._exit(1)
