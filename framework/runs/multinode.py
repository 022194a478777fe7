"""This machine's launcher in a run on several machines.

Each attempt has a new agent, in a process of its own: a call to a store whose machine has vanished never
returns, and only a process can be ended then. The store goes with its agent, so no key is stale.
"""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from framework.host.errors import InputError, Interrupted, RunError, SettingError
from framework.host.files import try_lock
from framework.host.processes import (
    JOB,
    OUTCOME,
    POLL_INTERVAL,
    STOP,
    Mailbox,
    StopSignals,
    describe_exit,
    kill_with_children,
    new_mailbox,
    start_child,
)
from framework.runs.bootstrap import agent_main
from framework.runs.launcher import (
    OBSTACLE,
    PLACE,
    PULSE,
    VERDICT,
    Failure,
    JobResult,
    Kind,
    restart_notice,
    time_limit,
)
from framework.runs.rank import Outcome

if TYPE_CHECKING:
    from framework.runs.run_dir import TrainJob

log = logging.getLogger("crosstrain")


def launch_with_others(job: "TrainJob", signals: StopSignals, processes: int) -> "Outcome":
    run = job.config.run
    if run.rendezvous is None:
        raise SettingError("run.nodes", f"is {run.nodes}. Set run.rendezvous to HOST:PORT of one of them.")
    signals.defer()
    with new_mailbox() as lasting:
        restarts = 0
        while True:
            is_last = restarts == run.max_restarts
            end = _Attempt(job, signals, processes, lasting.path, is_last).run()
            if not isinstance(end, JobResult):
                return end
            if end.failure.kind is Kind.LOST and (outcome := _finished_anyway(job, lasting.path)):
                return outcome
            if signals.received and end.failure.kind in (Kind.SIGNAL, Kind.LOST):
                raise Interrupted(signals.received)
            if signals.received or is_last or end.is_last or end.failure.kind is Kind.FINAL:
                _record(end.failure.error, lasting.path)
                raise end.failure.error
            restarts += 1
            log.warning("%s", restart_notice(end.failure, restarts, run))


def _finished_anyway(job: "TrainJob", memo: Path) -> "Outcome | None":
    """A machine may be lost after the summary was written."""
    # On use: the agent's process imports this module, and must set torch's log level before it is imported.
    from framework.runs.rank import Outcome
    from framework.runs.run_dir import changes_to, noted_folder

    folder = noted_folder(memo)
    is_done = folder and folder.is_finished and not changes_to(folder, job.config)
    return Outcome(folder.summary(), 0) if folder and is_done else None


def _record(error: BaseException, memo: Path) -> None:
    """The main rank may have been killed, or have seen only a lost connection."""
    from framework.runs.run_dir import LOCK, noted_folder

    with suppress(Exception):
        folder = noted_folder(memo)
        if folder and folder.starts and not (folder.is_finished or isinstance(error, InputError)):
            with try_lock(folder.path / LOCK, 1) as is_ours:
                if is_ours:
                    folder.note_failure(error)


@dataclass
class _Attempt:
    job: "TrainJob"
    signals: StopSignals
    processes: int
    memo: Path
    is_last: bool
    # It runs from when the agent is ready, and again from each of its signs of life.
    deadline: float = math.inf

    def run(self) -> "Outcome | JobResult":
        run, obstacle = self.job.config.run, ""
        limit = time_limit(run)
        log.warning("Waiting for %s machines to meet at %s (%s).", run.nodes, run.rendezvous, limit)
        # An agent may find the store of the attempt before, which is about to close. That costs no restart.
        while time.monotonic() < self.deadline:
            with new_mailbox() as mailbox:
                exit_code = self._watch_agent(mailbox)
                if mailbox.has(PLACE):
                    return self._end(mailbox, exit_code)
                obstacle = mailbox.read(OBSTACLE) if mailbox.has(OBSTACLE) else obstacle
            if self.signals.received:
                raise Interrupted(self.signals.received)
            if exit_code:
                ending = describe_exit(exit_code)
                raise RunError(f"This machine's agent {ending} before the machines had met.")
        problem = f"The {run.nodes} machines did not all come to {run.rendezvous} within {limit}.{obstacle}"
        cure = "Start the same command on each, check that they reach that address, or raise the limit."
        raise RunError(f"{problem}\n{cure}")

    def _watch_agent(self, mailbox: Mailbox) -> int | None:
        """Its exit code, or None if it had to be killed."""
        run = self.job.config.run
        mailbox.post(JOB, (self.job, None, self.memo))
        settings = run.model_dump()
        agent = start_child("spawn", "agent", agent_main, mailbox, self.processes, settings, self.is_last)
        pulse = 0
        try:
            while agent.is_alive():
                renewed = time.monotonic() + 60 * run.timeout_minutes
                if mailbox.has(OBSTACLE):
                    self.deadline = min(self.deadline, renewed)
                if mailbox.has(PULSE) and pulse != (latest := (mailbox.path / PULSE).stat().st_mtime_ns):
                    if not pulse:
                        _say_place(*mailbox.read(PLACE))
                    pulse, self.deadline = latest, renewed
                if self.signals.received:
                    mailbox.order(STOP)
                if time.monotonic() > self.deadline or (self.signals.received and not mailbox.has(PLACE)):
                    return None
                agent.join(POLL_INTERVAL)
            return agent.exitcode
        finally:
            if agent.is_alive():
                kill_with_children(agent)
            agent.join()

    def _end(self, mailbox: Mailbox, exit_code: int | None) -> "Outcome | JobResult":
        run, outcomes = self.job.config.run, mailbox.by_rank(OUTCOME)
        if len(outcomes) == self.processes:
            outcome: Outcome = outcomes[min(outcomes)][0]
            own_signal = self.signals.received or max(signal for _, signal in outcomes.values())
            if own_signal or outcome.summary["status"] == "finished":
                if 0 not in outcomes:
                    summary = outcome.summary
                    log.warning(
                        "The run is %s. Results are in %s", summary["status"], Path(summary["run_dir"])
                    )
                return outcome._replace(signal=own_signal)
            stop = Interrupted(outcome.signal)
            return JobResult(Failure(Kind.SIGNAL, stop, "Another machine was stopped by a signal."))
        if mailbox.has(VERDICT):
            verdict: JobResult = mailbox.read(VERDICT)
            return verdict
        if exit_code is not None:
            return JobResult(Failure.of(Kind.CRASH, f"This machine's agent {describe_exit(exit_code)}."))
        problem = f"The machine at {run.rendezvous} did not answer within {time_limit(run)}."
        return JobResult(Failure.of(Kind.TIMEOUT, f"{problem} Check that it is up, and can be reached."))


def _say_place(ranks: list[int], size: int) -> None:
    if 0 not in ranks:
        mine = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        log.warning("This machine runs %s, of %s in all. The one with rank 0 shows the progress.", mine, size)
