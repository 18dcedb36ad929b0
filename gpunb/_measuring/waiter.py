"""Waiting for every device in use, without charging a call for the devices that are not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from gpunb import _backends
from gpunb._backends.base import Activity, Lane
from gpunb._backends.host import host_flusher
from gpunb._backends.names import Selection
from gpunb._measuring import clock

# A wait shows work when it takes this many idle waits plus this long, and a twentieth of the call.
# Cold caches alone make an idle wait several times slower.
BUSY_WAITS, BUSY_SECONDS = 10, 100e-6
SURELY_BUSY = 2e-3


class Waiter:
    """Lanes known to be in use are waited for inside the timed region.

    The others are waited for just after it. If one turns out to have had work, that wait is
    added to the sample, and the lane is taken to be in use once that has happened a few times.
    """

    def __init__(self, selection: Selection, *roots: object) -> None:
        self.selection, self._roots = selection, roots
        self.active: dict[Hashable, Lane] = {}
        self.others: dict[Hashable, Lane] = {}
        self.seen: set[Hashable] = set()  # active on evidence, and not only by name
        self._idle: dict[Hashable, float] = {}
        self._busy: Counter[Hashable] = Counter()
        self._checks = 0
        self._labels: dict[str, None] = {}
        self._add(selection.lanes)

    def scan(self) -> list[Lane]:
        """Look for lanes, and return the new ones."""
        return self._add(_backends.find_lanes(*self._roots))

    def _add(self, lanes: Iterable[Lane]) -> list[Lane]:
        new = []
        for lane in lanes:
            if lane.key not in self.active and lane.key not in self.others:
                (self.active if self.selection.covers(lane) else self.others)[lane.key] = lane
                new.append(lane)
        return new

    def use(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Take lanes to be in use, and return those that were not known at all."""
        new = []
        for lane in lanes:
            if lane.key not in self.active:
                new += [lane] * (lane.key not in self.others)
                self.active[lane.key] = self.others.pop(lane.key, lane)
            self.seen.add(lane.key)
        return new

    def use_watched(self, activity: Activity) -> list[Lane]:
        more = [lane for find in activity.on_return for lane in find()]
        return self.use([*activity.lanes.values(), *more])

    def follow(self, previous: list[Lane], new: list[Lane], activity: Activity) -> list[Lane]:
        """The queues that a watched call made. Those of the call before it are let go."""
        made = [
            lane for lane in new if lane.key in activity.launches or lane.key in activity.events
        ]
        for lane in previous if made else ():
            if lane.key not in activity.lanes:
                self._labels[str(lane.device)] = None
                del self.active[lane.key]
                self._idle.pop(lane.key, None)
                self.seen.discard(lane.key)
        return made

    def wait(self, result: object = None) -> None:
        for lane in self.active.values():
            lane.wait(result)

    def drain(self) -> None:
        """Leave every lane idle. A new one is set up, and its idle wait is timed."""
        for lane in (*self.active.values(), *self.others.values()):
            if lane.key in self._idle:
                lane.wait()
                continue
            lane.prepare()
            lane.wait()
            self._idle[lane.key] = min(_timed_wait(lane) for _ in range(3))

    def overrun(self, elapsed: float, lanes: Iterable[Lane] | None = None) -> float:
        """Wait for the other lanes. If any had work, return how much longer the call lasted."""
        self._checks += 1
        start, extra = clock.now(), 0.0
        for lane in list(self.others.values() if lanes is None else lanes):
            took = _timed_wait(lane)
            if took < max(BUSY_WAITS * self._idle.get(lane.key, 0) + BUSY_SECONDS, elapsed / 20):
                continue
            extra = clock.now() - start
            self._busy[lane.key] += 1
            often = self._busy[lane.key] >= max(3, self._checks / 20)
            if often or (self._checks <= 3 and took > SURELY_BUSY):
                self.use([lane])
        return extra

    @property
    def idle_wait(self) -> float:
        return sum(self._idle.get(key, 0.0) for key in self.active)

    def labels(self) -> tuple[str, ...]:
        """The devices in use, each with its number of queues if it has several."""
        queues = Counter(str(lane.device) for lane in self.active.values())
        named = [label if n == 1 else f"{label}, {n} queues" for label, n in queues.items()]
        return (*named, *(label for label in self._labels if label not in queues))

    def flusher(self) -> Callable[[], None]:
        """A function that empties the caches of the devices in use, or else the host's."""
        made: dict[str, Callable[[], object]] = {}

        def flush() -> None:
            gpus = {x.device.name: x for x in self.active.values() if x.device.kind != "CPU"}
            for name in gpus or ["cpu"]:
                if name not in made:
                    made[name] = gpus[name].flusher() if gpus else host_flusher()
                made[name]()

        return flush


def _timed_wait(lane: Lane) -> float:
    start = clock.now()
    lane.wait()
    return clock.now() - start
