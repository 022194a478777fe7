"""torch's elastic agent, told which failures are worth a restart."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from framework.config.schema import Run
from framework.engine.ranks import open_store
from framework.host import hash_seed
from framework.host.children import tie_to_parent
from framework.host.network import loopback
from framework.workflows.launch.failures import Failure, Kind, first_of, restart_notice
from framework.workflows.launch.local_ranks import LocalRanks
from framework.workflows.launch.mailbox import ABORT, SECONDS_BETWEEN_LOOKS, STOP, Mailbox

# Not `-m`: a rank must find this very copy of the package, and whatever else the launcher could import.
# It gets the launcher's name too, for the commands that it suggests.
_RANK_PROGRAM = (
    "import sys; box, agent, sys.argv[0], *sys.path = sys.argv[1:]; "
    "from framework.workflows.launch.entry import main; main(box, agent)"
)
_SECONDS_FOR_OTHER_AGENTS = 10
log = logging.getLogger("crosstrain")


class Agent(LocalElasticAgent):
    def __init__(
        self, mailbox: Mailbox, processes: int, run: Run, meeting: RendezvousHandler, max_restarts: int
    ) -> None:
        spec = WorkerSpec(
            role="rank",
            local_world_size=processes,
            rdzv_handler=meeting,
            entrypoint=sys.executable,
            args=("-u", "-c", _RANK_PROGRAM, str(mailbox.path), str(os.getpid()), sys.argv[0], *sys.path),
            max_restarts=max_restarts,
            monitor_interval=SECONDS_BETWEEN_LOOKS,
        )
        logs = DefaultLogsSpecs(log_dir=str(mailbox.path))
        super().__init__(spec, logs, exit_barrier_timeout=_SECONDS_FOR_OTHER_AGENTS)
        self.mailbox, self.settings = mailbox, run
        self.ranks: LocalRanks | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.mailbox.forget_attempt()
        with hash_seed.for_children():
            pids: dict[int, Any] = super()._start_workers(worker_group)
        started = cast(SubprocessContext, self._pcontext).subprocess_handlers
        processes = {one.global_rank: started[one.local_rank].proc for one in worker_group.workers}
        for process in processes.values():
            # A rank ties its own workers, and what a callback starts may outlive it.
            tie_to_parent(process, with_descendants=False)
        self.ranks = LocalRanks(processes, self.mailbox, self.settings)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self.ranks
        if self.ranks.have_finished():
            return RunResult(WorkerState.SUCCEEDED, {one.global_rank: None for one in worker_group.workers})
        return RunResult(WorkerState.FAILED if self.ranks.are_in_trouble() else WorkerState.HEALTHY)

    def _shutdown(self, *arguments: Any, **named: Any) -> None:
        if self.ranks:
            self.ranks.end()
        super()._shutdown(*arguments, **named)


class _NoRestartError(Exception):
    pass


class _RestartingAgent(Agent):
    restarts = 0

    def first_failure(self) -> Failure:
        assert self.ranks
        return first_of(self.ranks.end(), self.settings)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        failure = self.first_failure()
        if failure.kind in (Kind.FINAL, Kind.SIGNAL) or self.mailbox.has(STOP) or self.mailbox.has(ABORT):
            raise _NoRestartError
        self.restarts += 1
        log.warning("%s", restart_notice(failure, self.restarts, self.settings))
        super()._restart_workers(worker_group)


class _Alone(StaticTCPRendezvous):
    """A new store for each attempt, on a port that the system picks, so that no key is stale."""

    def next_rendezvous(self) -> RendezvousInfo:
        store = open_store(self.master_addr, 0, timedelta(minutes=1), hosting=True)
        place = RendezvousStoreInfo(self.master_addr, store.port)
        return RendezvousInfo(store, 0, 1, place)


def run_on_one_machine(mailbox: Mailbox, processes: int, run: Run) -> Failure | None:
    meeting = _Alone(loopback(), 0, rank=0, world_size=1, run_id="crosstrain", timeout=60)
    agent = _RestartingAgent(mailbox, processes, run, meeting, run.max_restarts)
    with without_agents_logs():
        try:
            if not agent.run().is_failed():
                return None
        except _NoRestartError:
            pass
    return agent.first_failure()


@contextmanager
def without_agents_logs() -> Iterator[None]:
    """We report a failure ourselves."""
    names = [name for name in list(logging.root.manager.loggerDict) if "torch.distributed.elastic" in name]
    loggers = [logger for logger in map(logging.getLogger, names) if not logger.disabled]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in loggers:
            logger.disabled = False
