"""Whether a debugger could stop this process at a breakpoint."""

import bdb
import inspect
import sys


def debugger_attached() -> bool:
    # Having been imported proves nothing: Jupyter always imports debugpy, and pytest imports pdb.
    if connected := getattr(sys.modules.get("debugpy"), "is_client_connected", None):
        if connected():
            return True
    elif (current := getattr(sys.modules.get("pydevd"), "get_global_debugger", None)) and current():
        return True
    return _under_pdb()


def _under_pdb() -> bool:
    # Not just any trace function: coverage tools and profilers set one too.
    if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        return True
    # From Python 3.14, pdb can work without one.
    if (monitoring := getattr(sys, "monitoring", None)) and monitoring.get_tool(0) == "bdbtracer":
        return True
    # After `continue` with no breakpoint, pdb stops tracing, but still runs the script.
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(bdb):
        frame = frame.f_back
    return frame is not None
