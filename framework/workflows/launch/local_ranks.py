"""Watches the rank processes of one attempt on this machine, and ends them when one fails."""

import signal
import time
from collections.abc import Mapping
from subprocess import Popen

from framework.config.schema import Run
from framework.host.children import kill_with_children
from framework.host.errors import Interrupted
from framework.host.processes import is_suspended
from framework.workflows.launch.failures import Failure, Kind, no_answer, silent_death
from framework.workflows.launch.mailbox import ABORT, FAILURE, LEAVE, OUTCOME, STOP, Mailbox, wait_until

# For the main rank to finish a save that is under way.
SECONDS_TO_LEAVE = 30.0


class LocalRanks:
    def __init__(self, processes: Mapping[int, "Popen[bytes]"], mailbox: Mailbox, run: Run) -> None:
        self._processes, self._mailbox, self._run = processes, mailbox, run
        self._patience = 60 * run.timeout_minutes
        self._awake_at = dict.fromkeys(processes, time.monotonic())
        self._overdue: list[int] = []
        self._failures: list[Failure] | None = None

    def _running(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.poll() is None]

    def _awake(self) -> list[int]:
        return [rank for rank in self._running() if not is_suspended(self._processes[rank].pid)]

    def _ended_early(self) -> list[int]:
        ended = set(self._processes) - set(self._running())
        return sorted(rank for rank in ended if not self._mailbox.has(f"{OUTCOME}.{rank}"))

    def have_finished(self) -> bool:
        return not (self._running() or self._ended_early())

    def are_in_trouble(self) -> bool:
        # No collective would notice a suspended rank that is alone, or that the others wait for patiently.
        now = time.monotonic()
        self._awake_at.update(dict.fromkeys(self._awake(), now))
        self._overdue = [rank for rank in self._running() if now - self._awake_at[rank] > self._patience]
        return bool(self._overdue or self._ended_early()) or self._mailbox.has(ABORT)

    def end(self) -> list[Failure]:
        """Not left to the agent, whose Ctrl+C on Windows reaches the whole console, and kills nothing."""
        if self._failures is None:
            ordered_at = time.time_ns()
            self._mailbox.order(LEAVE)
            seconds = min(SECONDS_TO_LEAVE, self._patience / 2)
            wait_until(lambda: not self._awake() or self._mailbox.has(ABORT), seconds)
            frozen = self._running()
            for rank in frozen:
                kill_with_children(self._processes[rank])
            wait_until(lambda: not self._running(), SECONDS_TO_LEAVE)
            self._failures = self._account(frozen, ordered_at)
        return self._failures

    def _account(self, frozen: list[int], ordered_at: int) -> list[Failure]:
        reports: dict[int, Failure] = self._mailbox.by_rank(FAILURE)
        stopping = self._mailbox.has(STOP) or self._mailbox.has(ABORT)
        failures = [Failure.of(Kind.FROZEN, f"Rank {rank} was killed.", rank) for rank in frozen]
        failures += [no_answer(rank, self._run) for rank in self._overdue]
        for rank in set(self._ended_early()) - set(frozen):
            code = self._processes[rank].returncode
            if report := reports.get(rank):
                # Our own order to leave is no cause.
                if stopping or report.kind is not Kind.SIGNAL or report.when < ordered_at:
                    failures.append(report)
            # A rank that is still starting has no handler, and says nothing of the signal that ends it.
            elif stopping and (not reports or -code in (signal.SIGINT, signal.SIGTERM)):
                stop = Interrupted(signal.SIGTERM)
                failures.append(Failure(Kind.SIGNAL, stop, str(stop), rank))
            else:
                failures.append(silent_death(rank, code))
        return failures
