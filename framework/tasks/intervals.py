"""95% confidence intervals by the grouped jackknife: a metric is computed again without each part of a split.

Unlike a bootstrap, that needs only each part's sums, so time and memory don't grow with the samples.
"""

import math

import numpy as np
from numpy.typing import NDArray

from framework.data.listing import Indices
from framework.loader.rng import bits_at

PARTS = 100
# Less than this is rounding.
_MIN_ERROR = 1e-12


def parts_of(units: Indices) -> Indices:
    """The part of each sample's position or group. By a hash, since a split may be sorted by its labels."""
    return np.where(units < PARTS, units, (bits_at(0, units) % np.uint64(PARTS)).astype(np.int64))


def interval(
    name: str, value: float, left_out: NDArray[np.float64], samples: float, most: float
) -> list[float] | None:
    """`left_out` has the metric without each part. None if too few parts are left, or one is undefined.

    A share counts as one of `samples` if the parts don't differ, and never as one of more than `most`.
    """
    parts = len(left_out)
    if parts < 3 or not np.isfinite([value, *left_out]).all():
        return None
    error, t = math.sqrt((parts - 1) * left_out.var()), _student_t(parts - 1)
    if name == "r2":
        return [1 - end for end in reversed(_on_log_scale(1 - value, t * error))]
    if name in ("mae", "rmse"):
        return _on_log_scale(value, t * error)
    # Wilson's interval, for as many samples as would give that error. So even a perfect score has a width.
    if error > _MIN_ERROR and 0 < value < 1:
        samples = value * (1 - value) / error**2
    pull = t**2 / min(samples, most)
    centre, half = value + pull / 2, math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return [
        max(0.0, min(value, (centre - half) / (1 + pull))),
        min(1.0, max(value, (centre + half) / (1 + pull))),
    ]


def _on_log_scale(value: float, margin: float) -> list[float]:
    """For a mean of errors, which is skewed and never negative."""
    factor = math.exp(min(margin / value, 100)) if value else 1.0
    return [value / factor, value * factor]


def _student_t(freedom: int) -> float:
    """The 97.5% quantile, by its series. It is within 1% from two degrees of freedom on."""
    return sum(term / freedom**power for power, term in enumerate([1.95996, 2.3723, 2.8225, 2.5558, 1.5895]))
