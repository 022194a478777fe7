"""Entry points of the launcher's child processes: a rank and an elastic agent. They import torch late."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from framework.config.schema import RunConfig
from framework.host.errors import escape_what_cannot_be_printed
from framework.host.processes import (
    Mailbox,
    StopSignals,
    die_with_parent,
    leave_console_keys_to_parent,
    survive_dead_console,
)
from framework.host.system import lasting_imports


def agent_main(mailbox: Mailbox, processes: int, settings: dict[str, object], is_last: bool) -> None:
    # Slurm and systemd signal every process of a job, and the agent must outlast its ranks.
    with StopSignals() as signals:
        signals.defer()
        # torch reads this as it is imported. It would print a native stack for each lost connection.
        quiet = "TORCH_CPP_LOG_LEVEL" not in os.environ
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
        with lasting_imports():
            from framework.runs.launcher import run_among_machines

        if quiet:
            del os.environ["TORCH_CPP_LOG_LEVEL"]
        # In the main thread, the agent would put signal handlers of its own in place.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(
                run_among_machines, mailbox, processes, RunConfig.model_validate(settings), is_last
            ).result()
    # Python's own exit would wait for torch's heartbeat, which may be waiting for a lost store.
    os._exit(0)


def rank_main(mailbox: str, agent: str) -> NoReturn:
    die_with_parent()
    leave_console_keys_to_parent()
    escape_what_cannot_be_printed()
    survive_dead_console()
    with lasting_imports():
        # Optimisers import it anyway.
        import torch._dynamo  # noqa: F401

        from framework.runs.launcher import serve
    serve(mailbox, int(agent))
