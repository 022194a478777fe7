"""Starts, watches and restarts a machine's ranks with torch's elastic agent, as torchrun does.

Three roles exchange messages through a `Mailbox`, which is a temporary folder:

- the launcher is the user's process: `launch` here, or multinode.py on several machines;
- the agent starts the ranks, ends them all when one fails, and finds the cause;
- each rank trains, in `serve_rank`, and posts its outcome or its failure.
"""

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
from framework.runs.run_dir import TrainJob, error_line, lock_run_folder

log = logging.getLogger("crosstrain")

# A multi-node agent's messages to its launcher: why it has not joined the others yet; its ranks and the
# world size, once it has; a sign of life; and how the attempt failed.
JOIN_STATUS, PLACEMENT, HEARTBEAT, FAILED_ATTEMPT = "join-status", "placement", "heartbeat", "failed-attempt"
STOPPED_ELSEWHERE = "Another machine was stopped by a signal."

# Kept until the process ends. If its heartbeat were the last to hold one, torch would have that thread join
# itself, and print a traceback.
_rendezvous_handlers: list[RendezvousHandler] = []

# For the main rank to finish a save that is under way.
_SECONDS_TO_EXIT = 30.0
# For a rank that is not training yet to react to a signal.
_SECONDS_TO_UNWIND = 5.0
# A live agent polls the store many times in this.
_SECONDS_TO_ANSWER = 3.0
_SECONDS_FOR_OTHER_AGENTS = 10
_STORE_TIMEOUT = timedelta(seconds=30)
# What torch's stores and its rendezvous raise when the other end has gone.
_LOST_STORE = RuntimeError, RendezvousError
# Counters in the store: the agents that know of a failure, have posted their report, have read the others'.
_ALERTED, _POSTED, _READ = "crosstrain/heard", "crosstrain/told", "crosstrain/read"

# Not `-m`: a rank must find this very copy of the package, and whatever else the launcher could import.
# It gets the launcher's name too, for the commands that it suggests.
_RANK_PROGRAM = (
    "import sys; box, agent, sys.argv[0], *sys.path = sys.argv[1:]; "
    "from framework.runs.bootstrap import rank_main; rank_main(box, agent)"
)
# Two of a rank's threads may fail at once.
_failure_lock = threading.Lock()


def launch(job: TrainJob, signals: StopSignals, processes: int) -> Outcome:
    """Train in `processes` ranks on this machine, and restart them up to run.max_restarts times."""
    with lock_run_folder(job) as lock:
        if lock.finished:
            return run_rank(job, signals, lock)
        signals.defer()
        # Outside the main thread, the agent leaves the signals to us. Its handlers would undo nohup, and kill
        # a rank whose step lasts over 30 seconds.
        with new_mailbox() as mailbox, ThreadPoolExecutor(1) as thread:
            mailbox.post(JOB, (job, lock, None))
            agent = thread.submit(_run_single_node_agent, mailbox, processes, job.config.run)
            try:
                while not wait([agent], POLL_INTERVAL).done:
                    if signals.received:
                        mailbox.order(STOP)
            finally:
                mailbox.order(ABORT)
            if failure := agent.result():
                is_stopped = signals.received and failure.kind is FailureKind.SIGNAL
                raise Interrupted(signals.received) if is_stopped else failure.error
            # A signal may have gone to a rank alone.
            rank_signal = max(outcome.signal for outcome, _ in mailbox.by_rank(OUTCOME).values())
            return Outcome(lock.folder.summary(), signals.received or rank_signal)


# Failures


class FailureKind(Enum):
    CRASH = auto()
    # Bad input, or another error that a restart would only repeat.
    FATAL = auto()
    SIGNAL = auto()
    # These three are what a failure does to the other ranks.
    TIMEOUT = auto()
    LOST = auto()
    FROZEN = auto()


class Failure(NamedTuple):
    """Why a rank, or an agent, ended early."""

    kind: FailureKind
    error: BaseException
    # The error in one line.
    line: str
    rank: int = -1
    time_ns: int = 0

    @classmethod
    def of(cls, kind: FailureKind, message: str, rank: int = -1) -> "Failure":
        return cls(kind, RunError(message), message, rank)

    def log_restart(self, number: int, run: RunConfig) -> None:
        log.warning("Restart %s of %s, from the latest checkpoint. %s", number, run.max_restarts, self.line)


class FailedAttempt(NamedTuple):
    """The failure that the machines of a multi-node run have agreed on."""

    cause: Failure
    # Whether any machine has used up its restarts.
    is_last: bool = False


def timeout_setting(run: RunConfig) -> str:
    return f"run.timeout_minutes={run.timeout_minutes:g}"


def _root_cause(failures: Sequence[Failure], run: RunConfig) -> Failure:
    """The first failure, not the broken connections that it led to. One with no report counts as first."""
    effects = {FailureKind.TIMEOUT: 1, FailureKind.LOST: 2, FailureKind.FROZEN: 3}
    first = min(failures, key=lambda failure: (effects.get(failure.kind, 0), failure.time_ns))
    frozen = [failure.rank for failure in failures if failure.kind is FailureKind.FROZEN]
    return _unresponsive(min(frozen), run) if frozen and first.kind is FailureKind.TIMEOUT else first


def _unresponsive(rank: int, run: RunConfig) -> Failure:
    problem = f"Rank {rank} did not answer within {timeout_setting(run)}, and was killed"
    return Failure.of(FailureKind.CRASH, f"{problem}. If it was only slow, raise the limit.")


def _died_without_report(rank: int, exit_code: int) -> Failure:
    hints = {
        -9: " The machine may have run out of memory.",
        -signal.SIGABRT: " On GPUs, NCCL ends a rank in this way once run.timeout_minutes has passed.",
    }
    message = f"Rank {rank} {describe_exit(exit_code)}.{hints.get(exit_code, '')}"
    return Failure.of(FailureKind.CRASH, message, rank)


# The agent


class _RankProcesses:
    """This machine's ranks, in one attempt."""

    def __init__(self, processes: Mapping[int, "Popen[bytes]"], mailbox: Mailbox, run: RunConfig) -> None:
        self._processes, self._mailbox, self._run = processes, mailbox, run
        self._timeout = 60 * run.timeout_minutes
        self._last_awake = dict.fromkeys(processes, time.monotonic())
        self._overdue: list[int] = []
        self._failures: list[Failure] | None = None

    def poll(self) -> WorkerState:
        if not (self._running() or self._ended_early()):
            return WorkerState.SUCCEEDED
        # No collective times out on a suspended rank that is alone, or that others wait for without limit.
        now = time.monotonic()
        self._last_awake.update(dict.fromkeys(self._awake(), now))
        self._overdue = [rank for rank in self._running() if now - self._last_awake[rank] > self._timeout]
        has_failed = self._overdue or self._ended_early() or self._mailbox.has(ABORT)
        return WorkerState.FAILED if has_failed else WorkerState.HEALTHY

    def stop(self) -> list[Failure]:
        """Ask the ranks to exit, kill those that don't, and return their failures.

        This is not left to torch, whose Ctrl+C on Windows reaches the whole console, and kills nothing.
        """
        if self._failures is None:
            asked_at = time.time_ns()
            self._mailbox.order(LEAVE)
            seconds = min(_SECONDS_TO_EXIT, self._timeout / 2)
            wait_until(lambda: not self._awake() or self._mailbox.has(ABORT), seconds)
            frozen = self._running()
            for rank in frozen:
                kill_with_children(self._processes[rank])
            wait_until(lambda: not self._running(), _SECONDS_TO_EXIT)
            self._failures = self._collect_failures(frozen, asked_at)
        return self._failures

    def _collect_failures(self, frozen: list[int], asked_at: int) -> list[Failure]:
        reports: dict[int, Failure] = self._mailbox.by_rank(FAILURE)
        is_stopping = _is_stopping(self._mailbox)
        failures = [Failure.of(FailureKind.FROZEN, f"Rank {rank} was killed.", rank) for rank in frozen]
        failures += [_unresponsive(rank, self._run) for rank in self._overdue]
        for rank in set(self._ended_early()) - set(frozen):
            code = self._processes[rank].returncode
            if report := reports.get(rank):
                # A rank that exits because we asked it to has not failed.
                if is_stopping or report.kind is not FailureKind.SIGNAL or report.time_ns < asked_at:
                    failures.append(report)
            # A rank that is still starting has no handler, so it does not report the signal that ends it.
            elif is_stopping and (not reports or -code in (signal.SIGINT, signal.SIGTERM)):
                stop = Interrupted(signal.SIGTERM)
                failures.append(Failure(FailureKind.SIGNAL, stop, str(stop), rank))
            else:
                failures.append(_died_without_report(rank, code))
        return failures

    def _running(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.poll() is None]

    def _awake(self) -> list[int]:
        return [rank for rank in self._running() if not is_suspended(self._processes[rank].pid)]

    def _ended_early(self) -> list[int]:
        ended = set(self._processes) - set(self._running())
        return sorted(rank for rank in ended if not self._mailbox.has(f"{OUTCOME}.{rank}"))


def _is_stopping(mailbox: Mailbox) -> bool:
    return mailbox.has(STOP) or mailbox.has(ABORT)


class _Agent(LocalElasticAgent):
    """torch's agent, with three hooks for subclasses. `_RankProcesses` watches and stops the ranks."""

    def __init__(self, mailbox: Mailbox, processes: int, run: RunConfig, handler: RendezvousHandler) -> None:
        spec = WorkerSpec(
            role="rank",
            local_world_size=processes,
            rdzv_handler=handler,
            entrypoint=sys.executable,
            args=("-u", "-c", _RANK_PROGRAM, str(mailbox.path), str(os.getpid()), sys.argv[0], *sys.path),
            # On several machines, the launcher restarts the agent instead.
            max_restarts=run.max_restarts if run.nodes == 1 else 0,
            monitor_interval=POLL_INTERVAL,
        )
        logs = DefaultLogsSpecs(log_dir=str(mailbox.path))
        super().__init__(spec, logs, exit_barrier_timeout=_SECONDS_FOR_OTHER_AGENTS)
        self.mailbox, self.settings = mailbox, run
        self.ranks: _RankProcesses | None = None

    def before_start(self, group: WorkerGroup) -> None:
        pass

    def before_restart(self) -> None:
        """Raise to prevent the restart."""

    def poll(self) -> WorkerState:
        assert self.ranks
        return self.ranks.poll()

    # TORCH'S PRIVATE NAMES. The launcher uses these four methods and `_pcontext`, and only here.
    # After an upgrade of torch, run tests/test_runs/test_restarts.py.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.before_start(worker_group)
        self.mailbox.clear_attempt()
        with hash_seed_for_children():
            pids: dict[int, Any] = super()._start_workers(worker_group)
        handlers = cast(SubprocessContext, self._pcontext).subprocess_handlers
        processes = {worker.global_rank: handlers[worker.local_rank].proc for worker in worker_group.workers}
        for process in processes.values():
            # A rank ties its own workers, and what a callback starts may outlive it.
            tie_to_parent(process, with_descendants=False)
        self.ranks = _RankProcesses(processes, self.mailbox, self.settings)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if (state := self.poll()) is WorkerState.SUCCEEDED:
            return RunResult(state, {worker.global_rank: None for worker in worker_group.workers})
        return RunResult(state)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        self.before_restart()
        super()._restart_workers(worker_group)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        if self.ranks:
            self.ranks.stop()
        super()._shutdown(*args, **kwargs)


@contextmanager
def _silence_agent_logs() -> Iterator[None]:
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


# The agent on one machine: a thread of the launcher, which restarts the ranks itself


def _run_single_node_agent(mailbox: Mailbox, processes: int, run: RunConfig) -> Failure | None:
    rendezvous = _LocalRendezvous(loopback(), 0, rank=0, world_size=1, run_id="crosstrain", timeout=60)
    agent = _SingleNodeAgent(mailbox, processes, run, rendezvous)
    with _silence_agent_logs(), suppress(_NoRestartError):
        if not agent.run().is_failed():
            return None
    return agent.root_cause()


class _NoRestartError(Exception):
    pass


class _SingleNodeAgent(_Agent):
    restarts = 0

    def root_cause(self) -> Failure:
        assert self.ranks
        return _root_cause(self.ranks.stop(), self.settings)

    def before_restart(self) -> None:
        failure = self.root_cause()
        if failure.kind in (FailureKind.FATAL, FailureKind.SIGNAL) or _is_stopping(self.mailbox):
            raise _NoRestartError
        self.restarts += 1
        failure.log_restart(self.restarts, self.settings)


class _LocalRendezvous(StaticTCPRendezvous):
    """Opens a new store for each attempt, on a port that the system picks, so that no key is stale."""

    def next_rendezvous(self) -> RendezvousInfo:
        store = open_store(self.master_addr, 0, timedelta(minutes=1), hosting=True)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(self.master_addr, store.port))


# The agent on one of several machines: a process for one attempt, which multinode.py starts


def run_multinode_agent(mailbox: Mailbox, processes: int, run: RunConfig, is_last: bool) -> None:
    """Join the other machines and run the ranks once. `is_last`: this machine has no restart left."""
    # Rank 0 then hosts the ranks' store. The agent's own would ask for libuv, which Windows lacks.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    agent = None
    mailbox.post(JOIN_STATUS, "")
    with _silence_agent_logs():
        try:
            agent = _MultinodeAgent(mailbox, processes, run, _c10d_rendezvous(mailbox, run))
            if not agent.run().is_failed():
                return
        except _LOST_STORE as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            mailbox.post(JOIN_STATUS, f" The last try ended with: {reason}")
        if agent and agent.ranks:
            mailbox.post(FAILED_ATTEMPT, agent.agree_on_cause(agent.ranks.stop(), is_last))


def _c10d_rendezvous(mailbox: Mailbox, run: RunConfig) -> DynamicRendezvousHandler:
    assert run.rendezvous
    host, _, port = run.rendezvous.rpartition(":")
    store, address = _connect_to_store(mailbox, host.strip("[]"), int(port))
    name = f"crosstrain-{run.nodes}"
    # Longer than the launcher's own limit, which is the one that counts.
    timeout = RendezvousTimeout(join=timedelta(minutes=run.timeout_minutes + 1))
    rendezvous: DynamicRendezvousHandler = DynamicRendezvousHandler.from_backend(
        name, store, C10dRendezvousBackend(store, name), run.nodes, run.nodes, address, timeout
    )
    _rendezvous_handlers.append(rendezvous)
    return rendezvous


def _connect_to_store(mailbox: Mailbox, host: str, port: int) -> tuple[Any, str]:
    """Host the store, or wait for it. Return it, and an address of this machine that the others can reach."""
    while True:
        try:
            with socket.create_connection((host, port), _SECONDS_TO_ANSWER) as probe:
                address = probe.getsockname()[0]
        except OSError as error:
            status = f" It can't be reached from here ({error.strerror or error})."
        else:
            mailbox.post(JOIN_STATUS, " A program listens there; if it is not this job, choose another port.")
            return open_store(host, port, _STORE_TIMEOUT, hosting=False), address
        # Another launcher on this machine may take the port first.
        with suppress(RuntimeError):
            if _is_this_machine(host):
                store = open_store(host, port, _STORE_TIMEOUT, hosting=True)
                mailbox.post(JOIN_STATUS, " This machine hosts the rendezvous.")
                return store, host
        mailbox.post(JOIN_STATUS, status)
        time.sleep(0.5)


def _is_this_machine(host: str) -> bool:
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


class _MultinodeAgent(_Agent):
    _is_alerted = False

    def before_start(self, group: WorkerGroup) -> None:
        ranks = [worker.global_rank for worker in group.workers]
        self.mailbox.post(PLACEMENT, (ranks, group.workers[0].world_size))
        self.mailbox.order(HEARTBEAT)

    def before_restart(self) -> None:
        # torch would restart because a machine is waiting to take a lost one's place.
        self._alert_others()
        raise RendezvousError

    def poll(self) -> WorkerState:
        state = super().poll()
        # Ranks that are frozen, or wait in NCCL, would not notice a failure elsewhere.
        if state is WorkerState.FAILED or (state is WorkerState.HEALTHY and self._counter(_ALERTED)):
            self._alert_others()
            return WorkerState.FAILED
        return state

    def agree_on_cause(self, failures: list[Failure], is_last: bool) -> FailedAttempt:
        """Exchange failures with the machines that are still there, so that all name the same cause."""
        reports = [(failures, is_last)]
        with suppress(*_LOST_STORE):
            self._alert_others()
            reports += self._exchange(reports[0])
        lost = "A rank on another machine failed, or that machine was lost. Its own output may say why."
        known = [failure for theirs, _ in reports for failure in theirs]
        cause = _root_cause([Failure.of(FailureKind.LOST, lost), *known], self.settings)
        # All ranks may have met the same error.
        cause = next((failure for failure in failures if str(failure.error) == str(cause.error)), cause)
        if cause.rank >= 0 and cause not in failures:
            cause = _as_remote(cause)
        elif cause.kind is FailureKind.SIGNAL:
            # This machine's ranks were signalled, so it must not wait for the others.
            return FailedAttempt(cause, is_last=True)
        # A machine that was stopped may be started again, with restarts to spare.
        return FailedAttempt(cause, cause.kind is not FailureKind.SIGNAL and any(last for _, last in reports))

    def _exchange(self, report: Any) -> list[Any]:
        group, nodes = self.get_worker_group(), self.settings.nodes
        store: Any = group.store
        keys = [f"{_POSTED}/{node}" for node in range(nodes)]
        store.set(keys.pop(group.group_rank or 0), pickle.dumps(report))
        self._counter(_POSTED, add=1)
        wait_until(lambda: self._counter(_ALERTED) == nodes, _SECONDS_TO_ANSWER)
        seconds = _SECONDS_TO_EXIT + _SECONDS_TO_ANSWER
        wait_until(lambda: self._counter(_POSTED) >= self._counter(_ALERTED), seconds)
        others = [pickle.loads(store.get(key)) for key in keys if store.check([key])]
        # The store ends with the agent that hosts it.
        with suppress(*_LOST_STORE):
            self._counter(_READ, add=1)
            wait_until(lambda: self._counter(_READ) >= self._counter(_POSTED), _SECONDS_TO_ANSWER)
        return others

    def _alert_others(self) -> None:
        if not self._is_alerted:
            self._is_alerted = True
            self._counter(_ALERTED, add=1)

    def _counter(self, key: str, add: int = 0) -> int:
        """Read a counter in the store. Each answer is passed on to the launcher as a heartbeat."""
        store: Any = self.get_worker_group().store
        value: int = store.add(key, add)
        self.mailbox.order(HEARTBEAT)
        return value


def _as_remote(failure: Failure) -> Failure:
    if failure.kind is FailureKind.SIGNAL:
        return failure._replace(line=STOPPED_ELSEWHERE)
    note = f"That was rank {failure.rank}, on another machine."
    error_type = type(failure.error) if isinstance(failure.error, InputError) else RunError
    return failure._replace(error=keep_replay_hint(error_type(f"{failure.error}\n{note}"), failure.error))


# A rank's process


def serve_rank(mailbox: Mailbox, agent_pid: int) -> NoReturn:
    """Train the job in the mailbox, post the outcome or the failure, and exit."""
    # The handlers stay until an error is posted, or the request to exit would kill the rank as it reports.
    with ExitStack() as handlers:
        try:
            _train_and_post(mailbox, agent_pid, handlers.enter_context(StopSignals()))
        except BaseException as error:
            _post_failure_and_exit(mailbox, error)
    sys.exit(0)


def _train_and_post(mailbox: Mailbox, agent_pid: int, signals: StopSignals) -> None:
    try:
        job, lock, restart_dir = mailbox.read(JOB)
        agent = psutil.Process(agent_pid)
        threading.Thread(target=_listen_to_agent, args=[agent, mailbox, signals], daemon=True).start()
        outcome = run_rank(job, signals, lock, restart_dir)
        own_signal = 0 if mailbox.has(LEAVE) else signals.received
        mailbox.post(f"{OUTCOME}.{os.environ['RANK']}", (outcome, own_signal))
    finally:
        signals.defer()


def _listen_to_agent(agent: psutil.Process, mailbox: Mailbox, signals: StopSignals) -> None:
    """Turn a request to stop into a SIGTERM, and exit at once if the agent dies or aborts."""
    asked_at = None
    while is_alive(agent) and not mailbox.has(ABORT):
        if asked_at is None and (mailbox.has(STOP) or mailbox.has(LEAVE)):
            asked_at = time.monotonic()
            signal_main_thread(signal.SIGTERM)
        # A rank that waits for the others can't take a signal. Before training, it has nothing to save.
        if asked_at and not signals.is_deferred and time.monotonic() - asked_at > _SECONDS_TO_UNWIND:
            _post_failure_and_exit(mailbox, Interrupted(signal.SIGTERM))
        time.sleep(POLL_INTERVAL)
    os._exit(1)


def _post_failure_and_exit(mailbox: Mailbox, error: BaseException) -> NoReturn:
    now, rank = time.time_ns(), int(os.environ["RANK"])
    kinds = {
        RankTimeoutError: FailureKind.TIMEOUT,
        LostRankError: FailureKind.LOST,
        InputError: FailureKind.FATAL,
        RunError: FailureKind.FATAL,
        Interrupted: FailureKind.SIGNAL,
    }
    kind = next((kind for known, kind in kinds.items() if isinstance(error, known)), FailureKind.CRASH)
    line = str(error)
    if kind is FailureKind.CRASH:
        line = f"Rank {rank} failed: {error_line(error)}"
        traceback = describe_error(error, with_replay_hint=False)
        error = keep_replay_hint(RunError(f"Rank {rank} failed:\n{traceback}"), error)
    elif error.__context__:
        # Pickling keeps an error's own notes, but not its context.
        keep_replay_hint(error, error)
    try:
        with _failure_lock:
            mailbox.post(f"{FAILURE}.{rank}", Failure(kind, error, line.partition("\n")[0], rank, now))
    finally:
        # Not sys.exit: tearing down a process group may wait for ranks that will never answer.
        os._exit(1)
