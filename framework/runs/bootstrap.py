"""Entry points of the launcher's child processes. They set the process up before they import torch."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from framework.config.schema import RunConfig
from framework.host.errors import escape_unprintable_output
from framework.host.processes import (
    Mailbox,
    StopSignals,
    die_with_parent,
    leave_console_keys_to_parent,
    survive_dead_console,
)
from framework.host.system import lasting_imports


def rank_main(mailbox: str, agent_pid: str) -> NoReturn:
    """A rank, started by the agent."""
    die_with_parent()
    leave_console_keys_to_parent()
    escape_unprintable_output()
    survive_dead_console()
    with lasting_imports():
        # Optimisers import it anyway.
        import torch._dynamo  # noqa: F401

        from framework.runs.launcher import serve_rank
    serve_rank(Mailbox(Path(mailbox)), int(agent_pid))


def agent_main(mailbox: Mailbox, processes: int, settings: dict[str, object], is_last: bool) -> NoReturn:
    """The agent of one attempt at a multi-node run."""
    # Slurm and systemd signal every process of a job, and the agent must outlast its ranks.
    with StopSignals() as signals:
        signals.defer()
        # torch reads this as it is imported. It would print a native stack for each lost connection.
        was_unset = "TORCH_CPP_LOG_LEVEL" not in os.environ
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
        with lasting_imports():
            from framework.runs.launcher import run_multinode_agent

        if was_unset:
            del os.environ["TORCH_CPP_LOG_LEVEL"]
        run = RunConfig.model_validate(settings)
        # In the main thread, the agent would install signal handlers of its own.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run_multinode_agent, mailbox, processes, run, is_last).result()
    # Python's own exit would wait for torch's heartbeat, which may be waiting for a lost store.
    os._exit(0)
