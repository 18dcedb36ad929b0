"""Readings of memory in use, taken now and then between samples."""

from __future__ import annotations

from collections.abc import Iterable

from gpunb._analysis.evidence import Growth
from gpunb._analysis.memory import find_growth
from gpunb._backends.base import Lane
from gpunb._backends.host import allocated_memory, resident_memory


class Gauges:
    def __init__(self) -> None:
        self._readings: dict[tuple[str, str], list[tuple[int, int]]] = {}

    def read(self, calls: int, lanes: Iterable[Lane]) -> None:
        places = {(lane.device.name, "allocated"): lane.memory() for lane in lanes}
        places["the host", "allocated"] = allocated_memory()
        places["the host", "resident"] = resident_memory()
        for place, nbytes in places.items():
            if nbytes is not None:
                self._readings.setdefault(place, []).append((calls, nbytes))

    def growth(self, samples: int) -> Growth | None:
        found = (find_growth(place, own, samples) for (place, _), own in self._readings.items())
        return next((growth for growth in found if growth), None)
