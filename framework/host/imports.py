"""A quicker start, steps and end for processes of our own, each of which has to import torch."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What exists by the end of this is never collected, so run none of the user's code before."""
    from framework.host.allocator import keep_freed_memory

    keep_freed_memory()
    gc.disable()
    try:
        yield
    finally:
        # Otherwise the collector walks all of torch's objects again and again, and once more at exit.
        gc.freeze()
        gc.enable()
