"""Opening what `.save` wrote."""

from __future__ import annotations

import os
from typing import Any

from gpunb._results.comparison import Comparison
from gpunb._results.loop import LoopTiming
from gpunb._results.profile import Profile
from gpunb._results.roofline import Roofline
from gpunb._results.saving import read_result
from gpunb._results.side_by_side import SideBySide
from gpunb._results.sweep import Sweep
from gpunb._results.timing import Timing
from gpunb._results.versions import Versions

KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (Timing, Comparison, Sweep, LoopTiming, Profile, Versions, SideBySide, Roofline)
}


def load(path: str | os.PathLike[str]) -> Any:
    """Give back the result that `.save(path)` wrote. A file that is not one raises ValueError."""
    return read_result(path, KINDS)
