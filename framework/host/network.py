"""What ranks need to meet on this system."""

import socket
import sys
from contextlib import suppress

# Before 2.16, torch's Windows builds lack the library that its stores use by default.
ALWAYS_HAS_LIBUV = sys.platform != "win32"
# Windows has no NCCL, and its gloo crashes when it reduces a CUDA tensor (pytorch/pytorch#186535).
REDUCES_ON_GPU = sys.platform != "win32"


def loopback() -> str:
    """torch first tries an IPv4 address in its IPv6 form, which fails on Windows, with a warning."""
    if sys.platform == "win32":
        with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
            return "::1"
    return "127.0.0.1"
