"""Memory for batches that is used again, as the system can take longer to give pages than we to fill them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_SPARE = 2


class Buffers:
    def __init__(self) -> None:
        # Filled by the garbage collector, in any thread.
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=MOST_SPARE)

    def take(self, *shape: int) -> NDArray[np.float32]:
        """It holds anything. It comes back once no array or tensor shows any part of it."""
        size = math.prod(shape)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(size, np.float32)
        # A sample that is kept must not hold on to the memory of a batch.
        if not size <= len(memory) <= 2 * size:
            memory = np.empty(size, np.float32)
        # Through a memoryview, so that every view keeps this array alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()
