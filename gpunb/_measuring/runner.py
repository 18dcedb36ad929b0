"""Calling one piece of code and keeping the record. When to call it is the sampler's business."""

from __future__ import annotations

import inspect
import math
import operator
import time
from array import array
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from gpunb import _backends
from gpunb._analysis.evidence import Compile
from gpunb._analysis.intervals import Floats
from gpunb._backends.base import Activity, Depth, Lane, Unknown
from gpunb._backends.names import Selection
from gpunb._backends.reach import reachable
from gpunb._measuring import clock
from gpunb._measuring.compiles import Compiles
from gpunb._measuring.waiter import Waiter
from gpunb._results.samples import FIRST, PIPELINED, PROBE, STEADY, WARMUP, Samples

# Two readings of the clock cost about 0.1 µs. Host calls shorter than the first figure are
# timed in batches that last about the second.
SHORT_CALL, BATCH_SECONDS = 10e-6, 100e-6

_STAGE, _CALLS, _LAUNCH, _TOTAL, _DEVICE = range(5)


@dataclass(frozen=True)
class Watched:
    """What one watched call showed. Its times are the host's, in seconds."""

    depth: Depth
    start: float
    launch: float
    total: float
    device: float | None
    no_device_time: str | None
    launches: dict[Hashable, int]
    operators: int
    syncs: tuple[str, ...]
    blocked: float | None  # in all its syncs, if each was timed


class Runner:
    def __init__(
        self,
        fn: Callable[[], object],
        compiles: Compiles,
        *,
        on: Selection,
        each: Callable[[], object] | None,
        flush_cache: bool,
    ) -> None:
        require_callable(fn, "The code to time")
        if each is not None:
            require_callable(each, "`each`")
        self.fn, self.each = fn, each
        self.waiter = Waiter(on, fn, each)
        self.flush = self.waiter.flusher() if flush_cache else None
        self.calls = 0
        self.output: object = None
        self.compiles: list[Compile] = []
        self.watched: list[Watched] = []
        self.profiled: tuple[Activity, Watched] | None = None
        self.failure: str | None = None  # what was running when an error came
        self.once: Callable[[], None] | None = None  # runs before the next call only, untimed
        self.may_batch = False
        self.missed_a_queue = False  # the samples so far did not wait for one that is in use
        self._listener = compiles
        self._batch = 1
        self._new_lanes: list[Lane] = []
        self._rows = array("d")  # one extend per sample, so that an interrupt cannot tear a row

    @property
    def makes_queues(self) -> bool:
        """Whether the last call made a queue. Only a hook can find the next one's in time."""
        return bool(self._new_lanes)

    @property
    def prepared(self) -> bool:
        """Whether something runs before each call, so that calls cannot follow back to back."""
        return self.each is not None or self.flush is not None

    def find_devices(self) -> None:
        self.waiter.scan()
        self.waiter.use(_backends.lanes_of(_arrays(reachable(self.fn).values())))
        self.waiter.drain()

    def first(self, depth: Depth = Depth.LAUNCHES) -> None:
        __tracebackhide__ = True
        self.watch(FIRST, depth)
        self.waiter.drain()

    def sample(self) -> None:
        """One steady sample, with no hook on the launch path."""
        __tracebackhide__ = True
        if self.makes_queues:
            self.watch(STEADY, Depth.LAUNCHES)
            return
        batched = self.may_batch and not self.prepared and not self.waiter.active
        took = self._timed(STEADY, self._batch if batched else 1)
        wanted = int(BATCH_SECONDS / max(took, 1e-9)) if took < SHORT_CALL else 1
        if wanted > 2 * self._batch:
            self._batch *= 2
        elif wanted < self._batch / 4:
            self._batch = max(1, self._batch // 2) if took < 100 * SHORT_CALL else 1

    def burst(self, calls: int) -> float:
        """Queue calls back to back, with one wait at the end."""
        __tracebackhide__ = True
        return self._timed(PIPELINED, calls)

    def extra(self) -> float:
        """A call that is made for evidence and is no steady sample."""
        __tracebackhide__ = True
        return self._timed(PROBE, 1)

    def _before_call(self) -> None:
        __tracebackhide__ = True
        self.output = None
        if self.each is not None:
            self.failure = (
                f"The code that runs before each call failed before call {self.calls + 1:,}"
            )
            self.each()
            self.failure = None
            if self.calls == 0:  # it may have made the inputs, and started their devices
                self.find_devices()
        if self.once is not None:
            once, self.once = self.once, None
            self.waiter.drain()
            once()
            self.waiter.drain()
        if self.flush is not None:
            self.flush()
        if self.prepared:
            self.waiter.drain()
        self._listener.discard()

    def _timed(self, stage: int, calls: int) -> float:
        __tracebackhide__ = True
        self._before_call()
        fn, now, waiter = self.fn, clock.now, self.waiter
        lanes, leading = tuple(waiter.active.values()), repeat(None, calls - 1)
        done = calls - 1
        try:
            start = now()
            for _ in leading:
                fn()
            leading = None  # type: ignore[assignment]
            output = fn()
            end = returned = now()
            if lanes:
                for lane in lanes:
                    lane.wait(output)
                end = now()
        except BaseException:
            if leading is not None:
                done = max(0, done - operator.length_hint(leading) - 1)
            self.calls += done
            self.failure = f"Call {self.calls + 1:,} failed"
            raise
        if waiter.others:
            end += waiter.overrun(end - start)
        self.output = output
        self._record(stage, calls, returned - start, end - start, None)
        return (end - start) / calls

    def watch(self, stage: int, depth: Depth) -> Watched:
        """One call with the backends' hooks in place."""
        __tracebackhide__ = True
        self._before_call()
        activity, waiter = Activity(depth), self.waiter
        with ExitStack() as hooks:
            _backends.watch(activity, hooks)
            activity.open = False
            opening = {key: lane.mark() for key, lane in waiter.active.items()}
            self.failure = f"Call {self.calls + 1:,} failed"
            thread, process = time.thread_time(), time.process_time()
            activity.open = True
            start = clock.now()
            output = self.fn()
            returned = clock.now()
            activity.open = False
            thread, process = time.thread_time() - thread, time.process_time() - process
            closing = {key: waiter.active[key].mark() for key in opening}
            new = waiter.use_watched(activity)
            waiter.wait(output)
            end = clock.now() if waiter.active else returned
            end += waiter.overrun(end - start)
            self.failure = None
            if stage == FIRST:
                end = self._find_late_lanes(start, end, output)
        waiter.use(activity.lanes.values())
        was_following = self.makes_queues
        self._new_lanes = waiter.follow(self._new_lanes, new, activity)
        self.missed_a_queue |= stage == PROBE and self.makes_queues and not was_following
        slept = _slept(waiter, returned - start, end - start, thread, process)
        syncs = activity.syncs or ([] if self._listener.pending() else slept)
        device, why_not = self._device_time(activity, opening, closing)
        seen = Watched(
            depth, start, returned - start, end - start, device, why_not,
            dict(activity.launches), activity.operators, tuple(syncs),
            sum(activity.blocked) if len(activity.blocked) == len(syncs) > 0 else None,
        )  # fmt: skip
        if stage != STEADY:
            self.watched.append(seen)
        if depth == Depth.PROFILE:
            activity.events.clear()
            self.profiled = activity, seen
        self.output = output
        self._record(stage, 1, seen.launch, seen.total, device)
        return seen

    def _find_late_lanes(self, start: float, end: float, output: object) -> float:
        """Queues that no hook saw take a search to find. It counts only if they are still busy."""
        late = self.waiter.scan()
        if self.waiter.overrun(end - start, late):
            end = clock.now()
        made = [*reachable(output).values(), *reachable(self.fn).values()]
        self.waiter.use(_backends.lanes_of(_arrays(made)))
        return end

    def _device_time(
        self, activity: Activity, opening: dict[Hashable, Any], closing: dict[Hashable, Any]
    ) -> tuple[float | None, str | None]:
        lanes = self.waiter.active
        # A queue whose launches the hooks see, and that had none, has no time to give.
        used = [k for k, x in lanes.items() if k in activity.lanes or not x.launches_are_seen]
        try:
            times = [lanes[k].device_time(opening.get(k), closing.get(k), activity) for k in used]
        except Unknown as why:
            return None, str(why)
        return max(times, default=0.0) or None, None

    def _record(
        self, stage: int, calls: int, launch: float, total: float, device: float | None
    ) -> None:
        self._rows.extend((stage, calls, launch / calls, total / calls, device or math.nan))
        self.calls += calls
        self.compiles += self._listener.take(self.calls)

    def _table(self) -> Floats:
        return np.array(self._rows).reshape(-1, 5)

    def later(self) -> Floats:
        """The times of the samples so far that may be steady."""
        table = self._table()
        return np.asarray(table[table[:, _STAGE] == STEADY, _TOTAL])

    def start_over(self) -> None:
        """Count the samples so far as warm-up."""
        for row in range(0, len(self._rows), 5):
            if self._rows[row + _STAGE] == STEADY:
                self._rows[row + _STAGE] = WARMUP

    def samples(self) -> Samples | None:
        if not self._rows:
            return None
        stage, calls, launch, total, device = self._table().T.copy()
        return Samples(stage, total, calls, launch, device)


def require_callable(fn: object, what: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{what} must be a function, such as `lambda: f(x)`, not {type(fn).__name__}."
        )
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{what} is `async`, and its time would include other tasks' turns.")


def _arrays(values: Any) -> list[object]:
    """An array shows that its device is in use. A queue may only be lying about."""
    return [
        value
        for value in values
        if hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")
    ]


def _slept(waiter: Waiter, launch: float, total: float, thread: float, process: float) -> list[str]:
    """A wait that no hook can see: the caller sleeps while a CPU device's threads work."""
    on_cpu = any(lane.device.kind == "CPU" for lane in waiter.active.values())
    asleep = thread < 0.3 * launch and process - thread > 0.5 * launch
    waited = on_cpu and asleep and launch > max(1e-3, 0.9 * total)
    return ["its thread slept while the device worked"] * waited
