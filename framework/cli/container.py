"""The Docker image's entry point. A shell script would fail in a checkout with CRLF line ends."""

import os
import shutil
import sys
from pathlib import Path

from framework.cli import COMMANDS
from framework.host.container import adapt_addresses, enter_container


def command_for(arguments: list[str]) -> list[str]:
    """The command line for `docker compose run train ARGUMENTS`: a subcommand, a program, or else train."""
    first = arguments[0] if arguments else ""
    if first in ("--help", "-h", "--version", *(command.__name__ for command in COMMANDS)):
        return ["crosstrain", *arguments]
    # Docker Desktop shows every mounted file as executable.
    if shutil.which(first) and not first.endswith((".yaml", ".yml")):
        return arguments
    return ["crosstrain", "train", *arguments]


if __name__ == "__main__":
    enter_container(Path.cwd())
    for notice in adapt_addresses(os.environ):
        print(notice, file=sys.stderr, flush=True)
    command = command_for(sys.argv[1:])
    os.execvp(command[0], command)
