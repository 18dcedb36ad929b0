"""What a careless benchmark would have read, from samples that were taken with care."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gpunb._analysis.intervals import Floats

CALLS = 10  # the usual hand-written loop


def reading(times: Floats, calls: NDArray[np.int64], *, with_first: bool) -> float | None:
    """The mean of the first `CALLS` calls, or the median of all but the first.

    `times` are per call, in order, and `calls` is how many calls each stands for.
    """
    if not with_first:
        times = times[1:]
    if len(times) == 0 or np.isnan(times).any():
        return None
    if not with_first:
        return float(np.median(times))
    return float(np.repeat(times[:CALLS], calls[:CALLS])[:CALLS].mean())
