"""What a rank of our own launcher does before it imports torch, which takes seconds."""

from typing import NoReturn

from framework.host.children import die_with_parent, leave_console_keys_to_parent
from framework.host.console import survive_dead_console
from framework.host.imports import lasting_imports
from framework.host.system import escape_what_cannot_be_printed


def main(mailbox: str, agent: str) -> NoReturn:
    die_with_parent()
    leave_console_keys_to_parent()
    escape_what_cannot_be_printed()
    survive_dead_console()
    with lasting_imports():
        # Optimisers import it anyway.
        import torch._dynamo  # noqa: F401

        from framework.workflows.launch.launched import serve
    serve(mailbox, int(agent))
