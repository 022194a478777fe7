"""Memory for batches that is used again, as the system can take longer to give pages than we to fill them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_SPARE = 2
# As torch's own tensors are. A kernel may round by its input's alignment.
ALIGNMENT = 64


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
            memory = _aligned(size)
        # A sample that is kept must not hold on to the memory of a batch.
        if not size <= len(memory) <= 2 * size:
            memory = _aligned(size)
        # Through a memoryview, so that every view keeps this array alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()


def _aligned(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + ALIGNMENT // 4, np.float32)
    return memory[-memory.ctypes.data % ALIGNMENT // 4 :][:size]
