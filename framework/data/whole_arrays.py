"""Digests of every value in the arrays that a user's dataset holds.

Another machine may round floats, or decode pixels, otherwise. That changes most blocks, each by a little.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64

from framework.data.array_files import MOST_CHECKED_BYTES
from framework.data.digests import as_array, grouped, is_numeric
from framework.data.held import held_by
from framework.data.listing import Indices
from framework.host.mappings import Mappings
from framework.loader.keys import key, random_bits

MOST_BLOCKS, VALUES_AT_A_TIME = 16, 2**18


def whole_digests(dataset: Any) -> dict[str, Any]:
    found = grouped(held_by(dataset, np.arange(len(dataset))))
    return {
        name: _digest(pieces) for name, pieces in found.items() if all(_is_at_hand(one) for one, _ in pieces)
    }


def arrays_that_differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in old if name in new and _differ(old[name], new[name])]


def _is_at_hand(held: Any) -> bool:
    """A large file is read beside training, if it holds the inputs."""
    if not (isinstance(held, np.ndarray | Tensor) and is_numeric(held)):
        return False
    address = held.data_ptr() if isinstance(held, Tensor) else held.ctypes.data
    return held.nbytes <= MOST_CHECKED_BYTES or not (
        isinstance(held, np.memmap) or Mappings().file_behind(address, 1)
    )


def _differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if len(old["blocks"]) != len(new["blocks"]):
        return True
    changed = [(a, b) for a, b in zip(old["blocks"], new["blocks"], strict=True) if a[0] != b[0]]
    is_everywhere = 2 * len(changed) > len(old["blocks"])
    if "rounding" not in old or "rounding" not in new:
        return bool(changed)
    rounding = max(old["rounding"][is_everywhere], new["rounding"][is_everywhere])
    return any(abs(a[1] - b[1]) >= rounding * max(a[2], b[2], 1e-30) for a, b in changed)


def _digest(pieces: list[tuple[Any, Indices]]) -> dict[str, Any]:
    """For each block, a hash. Of floats and pixels also a weighted sum, and what its rounding scales with."""
    first = as_array(pieces[0][0][:1])
    total, step = sum(len(rows) for _, rows in pieces), max(1, VALUES_AT_A_TIME // max(1, first.size))
    is_rounded = first.dtype.kind == "f" or (
        first.dtype == np.uint8 and first.size >= 64 and first.max() > 32
    )
    count = max(1, min(MOST_BLOCKS, total, total * first.size // 4096))
    hashes, sums, passed = [xxh3_64() for _ in range(count)], np.zeros((count, 2)), 0
    for held, rows in pieces:
        owners, passed = (passed + np.arange(len(rows))) * count // total, passed + len(rows)
        for block in np.unique(owners).tolist():
            own = rows[owners == block]
            for start in range(0, len(own), step):
                values = np.ascontiguousarray(as_array(held[own[start : start + step]])).reshape(-1)
                if is_rounded:
                    sums[block] += _sums(values, start // step)
                hashes[block].update((values.astype("<i8") if values.dtype.kind == "i" else values).data)
    if not is_rounded:
        return {"blocks": [[one.hexdigest()[:8]] for one in hashes]}
    blocks = [
        [one.hexdigest()[:8], float(f"{a:.10g}"), float(f"{math.sqrt(b):.3g}")]
        for one, (a, b) in zip(hashes, sums, strict=True)
    ]
    # Where some blocks differ, and where most do. Decoders differ by one level.
    return {"blocks": blocks, "rounding": {1: [0, 5], 2: [2e-4, 2e-2]}.get(first.itemsize, [4e-7, 2e-4])}


def _sums(values: NDArray[Any], number: int) -> tuple[float, float]:
    flat, is_pixels = torch.from_numpy(values).float(), values.dtype == np.uint8
    if not is_pixels:
        # Or a column of large numbers would drown the others.
        flat = flat.nan_to_num(1e3).clamp_(-1e30, 1e30)
        flat = flat.abs().log1p_().copysign_(flat)
    flat = flat.double()
    weighted = sum(float(part @ _weights()[: len(part)]) for part in flat.split(VALUES_AT_A_TIME))
    return weighted * (1 + number % 61 / 61), len(flat) if is_pixels else float(flat @ flat)


@cache
def _weights() -> Tensor:
    """Of either sign, and none near zero."""
    drawn = random_bits(key("whole"), 0, VALUES_AT_A_TIME // 8).astype("<u8").view(np.int8) / 256
    return torch.from_numpy(drawn + np.where(drawn < 0, -0.5, 0.5))
