"""One seed for hash(), which decides the order of a set of strings, and so often the numbers of classes."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from framework.host.debugger import debugger_attached

VARIABLE, SEED = "PYTHONHASHSEED", "0"


def is_random() -> bool:
    return bool(sys.flags.hash_randomization) and not os.environ.get(VARIABLE, "").isdecimal()


@contextmanager
def for_children() -> Iterator[None]:
    """For the processes that the block starts. The user's own seed stays."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = before if before and before.isdecimal() else SEED
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        os.environ.update({} if before is None else {VARIABLE: before})


def restart_with_hash_seed() -> None:
    """Python takes the seed only as it starts. This is for our own entry points, before they do anything."""
    if not is_random() or sys.flags.ignore_environment or debugger_attached():
        return
    # Under runpy, or a notebook's %run, the command line is that of another program.
    if sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe())) > 1:
        return
    os.environ[VARIABLE] = SEED
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    else:
        # Windows has no exec. The child gets the console's keys too, and ends with this process.
        from framework.host.children import tie_to_parent

        for key in signal.SIGINT, signal.SIGBREAK:
            signal.signal(key, lambda *_: None)
        child = subprocess.Popen(command)
        tie_to_parent(child, with_descendants=False)
        os._exit(child.wait())
