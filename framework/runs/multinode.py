"""This machine's launcher in a run on several machines.

Each attempt has a new agent (see launcher.py), in a process of its own: a call to a store whose machine has
vanished never returns, and only a process can be ended then. The store ends with its agent, so no key is
stale.
"""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
from framework.report.run_files import LOCK
from framework.runs.bootstrap import agent_main
from framework.runs.launcher import (
    FAILED_ATTEMPT,
    HEARTBEAT,
    JOIN_STATUS,
    PLACEMENT,
    STOPPED_ELSEWHERE,
    FailedAttempt,
    Failure,
    FailureKind,
    timeout_setting,
)
from framework.runs.rank import Outcome
from framework.runs.run_dir import TrainJob, changes_to, last_run_folder

log = logging.getLogger("crosstrain")


def launch_multinode(job: TrainJob, signals: StopSignals, processes: int) -> Outcome:
    """Train in `processes` ranks here, as one of run.nodes machines, with up to run.max_restarts restarts."""
    run = job.config.run
    if run.rendezvous is None:
        raise SettingError("run.nodes", f"is {run.nodes}. Set run.rendezvous to HOST:PORT of one of them.")
    signals.defer()
    with new_mailbox() as shared:
        restart_dir, restarts = shared.path, 0
        while True:
            is_last = restarts == run.max_restarts
            result = _Attempt(job, signals, processes, restart_dir, is_last).run()
            if isinstance(result, Outcome):
                return result
            cause = result.cause
            # A machine may be lost after the summary was written.
            folder = last_run_folder(restart_dir) if cause.kind is FailureKind.LOST else None
            if folder and folder.is_finished and not changes_to(folder, job.config):
                return Outcome(folder.summary(), 0)
            if signals.received and cause.kind in (FailureKind.SIGNAL, FailureKind.LOST):
                raise Interrupted(signals.received)
            if signals.received or is_last or result.is_last or cause.kind is FailureKind.FATAL:
                _write_failure(cause.error, restart_dir)
                raise cause.error
            restarts += 1
            cause.log_restart(restarts, run)


def _write_failure(error: BaseException, restart_dir: Path) -> None:
    """Mark the run as failed: the main rank may have been killed, or have seen only a lost connection."""
    with suppress(Exception):
        folder = last_run_folder(restart_dir)
        if folder and folder.starts and not (folder.is_finished or isinstance(error, InputError)):
            with try_lock(folder.path / LOCK, 1) as is_locked:
                if is_locked:
                    folder.write_failure(error)


@dataclass
class _Attempt:
    """One try at joining the other machines and training."""

    job: TrainJob
    signals: StopSignals
    processes: int
    restart_dir: Path
    is_last: bool
    # Set when the agent is ready, and renewed by each of its heartbeats.
    deadline: float = math.inf

    def run(self) -> Outcome | FailedAttempt:
        run, status = self.job.config.run, ""
        limit = timeout_setting(run)
        log.warning("Waiting for %s machines to meet at %s (%s).", run.nodes, run.rendezvous, limit)
        # An agent may find the store of the attempt before, which is about to close. That costs no restart.
        while time.monotonic() < self.deadline:
            with new_mailbox() as mailbox:
                exit_code = self._run_agent(mailbox)
                if mailbox.has(PLACEMENT):
                    return self._result(mailbox, exit_code)
                if mailbox.has(JOIN_STATUS):
                    status = mailbox.read(JOIN_STATUS)
            if self.signals.received:
                raise Interrupted(self.signals.received)
            if exit_code:
                raise RunError(f"This machine's agent {describe_exit(exit_code)} before the rendezvous.")
        problem = f"The {run.nodes} machines did not all come to {run.rendezvous} within {limit}.{status}"
        hint = "Start the same command on each, check that they reach that address, or raise the limit."
        raise RunError(f"{problem}\n{hint}")

    def _run_agent(self, mailbox: Mailbox) -> int | None:
        """Return its exit code, or None if it had to be killed."""
        run = self.job.config.run
        mailbox.post(JOB, (self.job, None, self.restart_dir))
        settings = run.model_dump()
        agent = start_child("spawn", "agent", agent_main, mailbox, self.processes, settings, self.is_last)
        last_beat = 0
        try:
            while agent.is_alive():
                renewed = time.monotonic() + 60 * run.timeout_minutes
                if mailbox.has(JOIN_STATUS):
                    self.deadline = min(self.deadline, renewed)
                beat = (mailbox.path / HEARTBEAT).stat().st_mtime_ns if mailbox.has(HEARTBEAT) else last_beat
                if beat != last_beat:
                    if not last_beat:
                        _log_placement(*mailbox.read(PLACEMENT))
                    last_beat, self.deadline = beat, renewed
                if self.signals.received:
                    mailbox.order(STOP)
                if time.monotonic() > self.deadline or (self.signals.received and not mailbox.has(PLACEMENT)):
                    return None
                agent.join(POLL_INTERVAL)
            return agent.exitcode
        finally:
            if agent.is_alive():
                kill_with_children(agent)
            agent.join()

    def _result(self, mailbox: Mailbox, exit_code: int | None) -> Outcome | FailedAttempt:
        run, outcomes = self.job.config.run, mailbox.by_rank(OUTCOME)
        if len(outcomes) == self.processes:
            summary, any_signal = outcomes[min(outcomes)][0]
            own_signal = self.signals.received or max(signal for _, signal in outcomes.values())
            if not own_signal and summary["status"] != "finished":
                return FailedAttempt(Failure(FailureKind.SIGNAL, Interrupted(any_signal), STOPPED_ELSEWHERE))
            if 0 not in outcomes:
                log.warning("The run is %s. Results are in %s", summary["status"], Path(summary["run_dir"]))
            return Outcome(summary, own_signal)
        if mailbox.has(FAILED_ATTEMPT):
            agreed: FailedAttempt = mailbox.read(FAILED_ATTEMPT)
            return agreed
        if exit_code is not None:
            problem = f"This machine's agent {describe_exit(exit_code)}."
            return FailedAttempt(Failure.of(FailureKind.CRASH, problem))
        problem = f"The machine at {run.rendezvous} did not answer within {timeout_setting(run)}."
        hint = "Check that it is up, and can be reached."
        return FailedAttempt(Failure.of(FailureKind.TIMEOUT, f"{problem} {hint}"))


def _log_placement(ranks: list[int], world_size: int) -> None:
    if 0 not in ranks:
        mine = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        log.warning(
            "This machine runs %s, of %s in all. The one with rank 0 shows the progress.", mine, world_size
        )
