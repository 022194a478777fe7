"""Starts and restarts ranks through torch's elastic agent, on one machine or as one of several."""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from enum import Enum, auto
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple, NoReturn, cast

import psutil
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous import (
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from framework.config.schema import RunConfig
from framework.engine.distributed import LostRankError, RankTimeoutError, open_store
from framework.host.errors import InputError, Interrupted, RunError, describe_error, keep_replay_hint
from framework.host.processes import (
    ABORT,
    FAILURE,
    JOB,
    LEAVE,
    OUTCOME,
    POLL_INTERVAL,
    STOP,
    Mailbox,
    StopSignals,
    describe_exit,
    is_alive,
    is_suspended,
    kill_with_children,
    new_mailbox,
    signal_main_thread,
    wait_until,
)
from framework.host.system import hash_seed_for_children, loopback, tie_to_parent
from framework.runs.rank import Outcome, run_rank
from framework.runs.run_dir import RunLock, TrainJob, claimed, error_line

log = logging.getLogger("crosstrain")

# From the agent: this machine's ranks, once all have met; a sign of life; what kept it out; how it ended.
PLACE, PULSE, OBSTACLE, VERDICT = "place", "pulse", "obstacle", "verdict"

# For the main rank to finish a save that is under way.
SECONDS_TO_LEAVE = 30.0

# Not `-m`: a rank must find this very copy of the package, and whatever else the launcher could import.
# It gets the launcher's name too, for the commands that it suggests.
_RANK_PROGRAM = (
    "import sys; box, agent, sys.argv[0], *sys.path = sys.argv[1:]; "
    "from framework.runs.bootstrap import rank_main; rank_main(box, agent)"
)
_SECONDS_FOR_OTHER_AGENTS = 10

# What torch's stores and its rendezvous raise when the other end has gone.
_LOST_STORE = RuntimeError, RendezvousError
_STORE_TIMEOUT = timedelta(seconds=30)
# A live agent looks at the store many times in this.
_SECONDS_TO_ANSWER = 3.0
# Counts in the store, of the agents that know of a failure, have told their part, and have read the others'.
_HEARD, _TOLD, _READ = "crosstrain/heard", "crosstrain/told", "crosstrain/read"
_LOST = "A rank on another machine failed, or that machine was lost. Its own output may say why."

SECONDS_TO_UNWIND = 5.0
_ending = threading.Lock()


class Kind(Enum):
    CRASH = auto()
    # Bad input, or a fault that a restart would only repeat.
    FINAL = auto()
    SIGNAL = auto()
    # These three are what a failure does to the other ranks.
    TIMEOUT = auto()
    LOST = auto()
    FROZEN = auto()


class Failure(NamedTuple):
    kind: Kind
    error: BaseException
    # The error in one line.
    line: str
    rank: int = -1
    when: int = 0

    @classmethod
    def of(cls, kind: Kind, message: str, rank: int = -1) -> "Failure":
        return cls(kind, RunError(message), message, rank)


class JobResult(NamedTuple):
    failure: Failure
    # Whether any machine has used up its restarts.
    is_last: bool = False


def silent_death(rank: int, exit_code: int) -> Failure:
    hints = {
        -9: " The machine may have run out of memory.",
        -signal.SIGABRT: " On GPUs, NCCL ends a rank in this way once run.timeout_minutes has passed.",
    }
    return Failure.of(Kind.CRASH, f"Rank {rank} {describe_exit(exit_code)}.{hints.get(exit_code, '')}", rank)


def no_answer(rank: int, run: RunConfig) -> Failure:
    problem = f"Rank {rank} did not answer within {time_limit(run)}, and was killed"
    return Failure.of(Kind.CRASH, f"{problem}. If it was only slow, raise the limit.")


def time_limit(run: RunConfig) -> str:
    return f"run.timeout_minutes={run.timeout_minutes:g}"


def first_of(failures: Sequence[Failure], run: RunConfig) -> Failure:
    """The cause, not the broken connections that it led to. A rank that died without a word came first."""
    effects = {Kind.TIMEOUT: 1, Kind.LOST: 2, Kind.FROZEN: 3}
    first = min(failures, key=lambda one: (effects.get(one.kind, 0), one.when))
    frozen = [one.rank for one in failures if one.kind is Kind.FROZEN]
    return no_answer(min(frozen), run) if frozen and first.kind is Kind.TIMEOUT else first


def restart_notice(failure: Failure, count: int, run: RunConfig) -> str:
    return f"Restart {count} of {run.max_restarts}, from the latest checkpoint. {failure.line}"


class LocalRanks:
    def __init__(self, processes: Mapping[int, "Popen[bytes]"], mailbox: Mailbox, run: RunConfig) -> None:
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


class Agent(LocalElasticAgent):
    def __init__(
        self, mailbox: Mailbox, processes: int, run: RunConfig, meeting: RendezvousHandler, max_restarts: int
    ) -> None:
        spec = WorkerSpec(
            role="rank",
            local_world_size=processes,
            rdzv_handler=meeting,
            entrypoint=sys.executable,
            args=("-u", "-c", _RANK_PROGRAM, str(mailbox.path), str(os.getpid()), sys.argv[0], *sys.path),
            max_restarts=max_restarts,
            monitor_interval=POLL_INTERVAL,
        )
        logs = DefaultLogsSpecs(log_dir=str(mailbox.path))
        super().__init__(spec, logs, exit_barrier_timeout=_SECONDS_FOR_OTHER_AGENTS)
        self.mailbox, self.settings = mailbox, run
        self.ranks: LocalRanks | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.mailbox.forget_attempt()
        with hash_seed_for_children():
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


def run_on_one_machine(mailbox: Mailbox, processes: int, run: RunConfig) -> Failure | None:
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


def run_among_machines(mailbox: Mailbox, processes: int, run: RunConfig, is_last: bool) -> None:
    # Rank 0 then hosts the ranks' store. The agent's own would ask for libuv, which Windows lacks.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    agent = None
    mailbox.post(OBSTACLE, "")
    with without_agents_logs():
        try:
            agent = _MachineAgent(mailbox, processes, run, _meeting(mailbox, run), max_restarts=0)
            if not agent.run().is_failed():
                return
        except _LOST_STORE as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            mailbox.post(OBSTACLE, f" The last try ended with: {reason}")
        if agent and agent.ranks:
            mailbox.post(VERDICT, agent.confer(agent.ranks.end(), is_last))


def _meeting(mailbox: Mailbox, run: RunConfig) -> DynamicRendezvousHandler:
    assert run.rendezvous
    host, _, port = run.rendezvous.rpartition(":")
    store, address = _reach_store(mailbox, host.strip("[]"), int(port))
    name = f"crosstrain-{run.nodes}"
    # The launcher keeps the time.
    timeout = RendezvousTimeout(join=timedelta(minutes=run.timeout_minutes + 1))
    backend = C10dRendezvousBackend(store, name)
    meeting: DynamicRendezvousHandler = DynamicRendezvousHandler.from_backend(
        name, store, backend, run.nodes, run.nodes, address, timeout
    )
    return meeting


def _reach_store(mailbox: Mailbox, host: str, port: int) -> tuple[Any, str]:
    """Host it, or wait for it. Also gives an address of this machine that the others can reach."""
    while True:
        try:
            with socket.create_connection((host, port), _SECONDS_TO_ANSWER) as probe:
                address = probe.getsockname()[0]
        except OSError as error:
            obstacle = f" It can't be reached from here ({error.strerror or error})."
        else:
            mailbox.post(OBSTACLE, " A program listens there; if it is not this job, choose another port.")
            return open_store(host, port, _STORE_TIMEOUT, hosting=False), address
        # Another launcher on this machine may take the port first.
        with suppress(RuntimeError):
            if _is_this_machine(host):
                store = open_store(host, port, _STORE_TIMEOUT, hosting=True)
                mailbox.post(OBSTACLE, " This machine hosts the meeting.")
                return store, host
        mailbox.post(OBSTACLE, obstacle)
        time.sleep(0.5)


def _is_this_machine(host: str) -> bool:
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


class _MachineAgent(Agent):
    _has_heard = False

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        workers = worker_group.workers
        self.mailbox.post(PLACE, ([one.global_rank for one in workers], workers[0].world_size))
        self.mailbox.order(PULSE)
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        # Ranks that are frozen, or wait in NCCL, would not notice a failure elsewhere.
        if result.is_failed() or (result.state is WorkerState.HEALTHY and self._count(_HEARD)):
            self._hear()
            return RunResult(WorkerState.FAILED)
        return result

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        """torch calls this when a machine is waiting to take a lost one's place."""
        self._hear()
        raise RendezvousError

    def _hear(self) -> None:
        if not self._has_heard:
            self._has_heard = True
            self._count(_HEARD, add=1)

    def _count(self, key: str, add: int = 0) -> int:
        count: int = self._round_store.add(key, add)
        self.mailbox.order(PULSE)
        return count

    @property
    def _round_store(self) -> Any:
        return self.get_worker_group().store

    def confer(self, failures: list[Failure], is_last: bool) -> JobResult:
        """The machines that are still there tell each other what they saw, and so reach one verdict."""
        accounts = [(failures, is_last)]
        with suppress(*_LOST_STORE):
            self._hear()
            accounts += self._exchange(accounts[0])
        known = [one for theirs, _ in accounts for one in theirs]
        first = first_of([Failure.of(Kind.LOST, _LOST), *known], self.settings)
        # All ranks may have met the same fault.
        first = next((one for one in failures if str(one.error) == str(first.error)), first)
        if first.rank >= 0 and first not in failures:
            first = _from_afar(first)
        elif first.kind is Kind.SIGNAL:
            # This machine's ranks were signalled, so it is not to wait for the others.
            return JobResult(first, is_last=True)
        # A machine that was stopped may be started again, with restarts to spare.
        return JobResult(first, first.kind is not Kind.SIGNAL and any(last for _, last in accounts))

    def _exchange(self, mine: Any) -> list[Any]:
        store, machines = self._round_store, self.settings.nodes
        keys = [f"{_TOLD}/{machine}" for machine in range(machines)]
        store.set(keys.pop(self.get_worker_group().group_rank or 0), pickle.dumps(mine))
        self._count(_TOLD, add=1)
        wait_until(lambda: self._count(_HEARD) == machines, _SECONDS_TO_ANSWER)
        wait_until(lambda: self._count(_TOLD) >= self._count(_HEARD), SECONDS_TO_LEAVE + _SECONDS_TO_ANSWER)
        theirs = [pickle.loads(store.get(key)) for key in keys if store.check([key])]
        # The store ends with the agent that hosts it.
        with suppress(*_LOST_STORE):
            self._count(_READ, add=1)
            wait_until(lambda: self._count(_READ) >= self._count(_TOLD), _SECONDS_TO_ANSWER)
        return theirs


def _from_afar(failure: Failure) -> Failure:
    if failure.kind is Kind.SIGNAL:
        return failure._replace(line="Another machine was stopped by a signal.")
    note = f"That was rank {failure.rank}, on another machine."
    kind = type(failure.error) if isinstance(failure.error, InputError) else RunError
    return failure._replace(error=keep_replay_hint(kind(f"{failure.error}\n{note}"), failure.error))


def launch(job: TrainJob, signals: StopSignals, processes: int) -> Outcome:
    with claimed(job) as claim:
        return run_rank(job, signals, claim) if claim.finished else _supervise(job, signals, claim, processes)


def _supervise(job: TrainJob, signals: StopSignals, claim: RunLock, processes: int) -> Outcome:
    # On use: a single process has no need of the agent, and some builds of torch lack it.

    signals.defer()
    # The agent gets a thread of its own, where it leaves the signals to us. Its handlers would undo nohup,
    # and kill a rank whose step lasts over 30 seconds.
    with new_mailbox() as mailbox, ThreadPoolExecutor(1) as thread:
        mailbox.post(JOB, (job, claim, None))
        agent = thread.submit(run_on_one_machine, mailbox, processes, job.config.run)
        try:
            while not wait([agent], POLL_INTERVAL).done:
                if signals.received:
                    mailbox.order(STOP)
        finally:
            mailbox.order(ABORT)
        if failure := agent.result():
            stopped = signals.received and failure.kind is Kind.SIGNAL
            raise Interrupted(signals.received) if stopped else failure.error
        # A signal may have gone to a rank alone.
        theirs = max(outcome.signal for outcome, _ in mailbox.by_rank(OUTCOME).values())
        return Outcome(claim.folder.summary(), signals.received or theirs)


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
        error = keep_replay_hint(
            RunError(f"Rank {rank} failed:\n{describe_error(error, with_offer=False)}"), error
        )
    elif error.__context__:
        # Pickling keeps an error's own notes, but not its context.
        keep_replay_hint(error, error)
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
        time.sleep(POLL_INTERVAL)
    os._exit(1)
