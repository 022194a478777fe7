"""Picks the cause of a job's end from what happened to each of its ranks."""

import signal
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from framework.config.schema import Run
from framework.host.children import how_it_ended
from framework.host.errors import RunError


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


def silent_death(rank: int, exit_code: int) -> Failure:
    hints = {
        -9: " The machine may have run out of memory.",
        -signal.SIGABRT: " On GPUs, NCCL ends a rank in this way once run.timeout_minutes has passed.",
    }
    return Failure.of(Kind.CRASH, f"Rank {rank} {how_it_ended(exit_code)}.{hints.get(exit_code, '')}", rank)


def no_answer(rank: int, run: Run) -> Failure:
    problem = f"Rank {rank} did not answer within {time_limit(run)}, and was killed"
    return Failure.of(Kind.CRASH, f"{problem}. If it was only slow, raise the limit.")


def time_limit(run: Run) -> str:
    return f"run.timeout_minutes={run.timeout_minutes:g}"


def first_of(failures: Sequence[Failure], run: Run) -> Failure:
    """The cause, not the broken connections that it led to. A rank that died without a word came first."""
    effects = {Kind.TIMEOUT: 1, Kind.LOST: 2, Kind.FROZEN: 3}
    first = min(failures, key=lambda one: (effects.get(one.kind, 0), one.when))
    frozen = [one.rank for one in failures if one.kind is Kind.FROZEN]
    return no_answer(min(frozen), run) if frozen and first.kind is Kind.TIMEOUT else first


def restart_notice(failure: Failure, count: int, run: Run) -> str:
    return f"Restart {count} of {run.max_restarts}, from the latest checkpoint. {failure.line}"
