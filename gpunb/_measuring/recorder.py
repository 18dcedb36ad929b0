"""The bookkeeping behind `steps` and `phase`: little per step, and four bytes per time."""

from __future__ import annotations

import math
from array import array
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

from gpunb import _backends
from gpunb._analysis.evidence import Compile
from gpunb._analysis.units import duration
from gpunb._backends.base import Activity, Depth, Lane
from gpunb._backends.names import Selection
from gpunb._display.progress import Progress
from gpunb._measuring import clock
from gpunb._measuring.compiles import Compiles
from gpunb._measuring.gauges import Gauges
from gpunb._measuring.waiter import Waiter
from gpunb._results.loop import DATA, OTHER, STEP, Epoch
from gpunb._results.samples import CUT_SHORT, EPOCH_START, FIRST, PROBE, STEADY

PROBE_STEP = 5  # watched closely, to count its launches and waits; short loops are spared
# One step in this many waits only at its end, to measure what waiting at each phase costs.
# A prime, so that it does not keep meeting a loop's own periodic work.
CONTROL_EVERY = 7
_TAKEN = (STEP, DATA, OTHER, "epoch", "stage")


class Column:
    """Times by step. `steps` is filled only for phases, and `waits` once there is a device."""

    __slots__ = ("children", "path", "steps", "times", "waits")

    def __init__(self, path: str) -> None:
        self.path = path
        self.times, self.waits, self.steps = array("f"), array("f"), array("I")
        self.children: dict[str, Column] = {}

    def add_wait(self, seconds: float) -> None:
        """Note how much of the last time was spent in gpunb's own waits."""
        if missing := len(self.times) - len(self.waits):
            self.waits.frombytes(bytes(4 * missing))
        self.waits[-1] += seconds


@dataclass
class Pass:
    """An epoch under way."""

    first_step: int
    seconds: float = 0.0
    start: float | None = None
    hooks: ExitStack = field(default_factory=ExitStack)


class Recorder:
    def __init__(
        self,
        on: Selection,
        source: object,
        sync: str,
        name: str | None,
        length: int | None,
        progress: bool,
    ) -> None:
        self.sync, self.name, self.length = sync, name, length
        self.waiter = Waiter(on, source)
        self.step, self.data, self.other = Column(STEP), Column(DATA), Column(OTHER)
        self.stages = array("B")
        self.controls = array("I")
        self.epochs: list[Epoch] = []
        self.epoch: Pass | None = None
        self.compiles: list[Compile] = []
        self.gauges = Gauges()
        self.launches: dict[Hashable, int] = {}
        self.operators = 0
        self.syncs: tuple[str, ...] = ()
        self._progress = Progress(progress)
        self._open: list[tuple[Column, float, float]] = []
        self._parent = self.data
        self._watch: tuple[Activity, ExitStack] | None = None
        self._new_lanes: list[Lane] = []
        self._made: list[Lane] = []
        self._began = self._fetched = self._in_phases = self._next_show = 0.0
        self._waited = self._data_waited = 0.0
        self._in_body = self._phases_wait = False
        self._stage, self._next_reading = FIRST, 2

    @property
    def steps(self) -> int:
        return len(self.stages)

    def begin_epoch(self) -> Pass:
        if self.epoch is not None:
            self._in_body = False  # nobody knows when that step ended
            self.end_epoch(self.epoch, complete=False)
        self.epoch = epoch = Pass(self.steps)
        if len(self.epochs) < 2:
            self._scan()
        self.waiter.drain()
        self._listener = Compiles(epoch.hooks)
        self._begin_step(EPOCH_START if self.steps else FIRST)
        return epoch

    def _scan(self) -> None:
        self.waiter.scan()
        # Small launches leave no trace in the time of a wait, and waiting for a GPU is cheap.
        self.waiter.use([x for x in self.waiter.others.values() if x.device.kind != "CPU"])

    def _begin_step(self, stage: int) -> None:
        number = len(self.stages) + 1
        self._phases_wait = self.sync == "phase"
        if stage == FIRST or self._new_lanes:
            self._start_watching(Depth.LAUNCHES)
        elif (
            stage == STEADY and number == PROBE_STEP and (self.length or math.inf) >= 2 * PROBE_STEP
        ):
            stage = PROBE
            self._start_watching(Depth.OPERATORS)
        elif number % CONTROL_EVERY == 0 and stage == STEADY and self._can_control():
            stage, self._phases_wait = PROBE, False
        self._stage, self._parent, self._in_body = stage, self.data, False
        self._waited = self._in_phases = 0.0
        self._began = clock.now()

    def _can_control(self) -> bool:
        return self._phases_wait and bool(self.waiter.active and self.step.children)

    def begin_body(self) -> None:
        if self._phases_wait:
            self._wait()
        self._fetched = clock.now()
        self._parent, self._in_body, self._in_phases = self.step, True, 0.0
        self._data_waited = self._waited

    def begin_phase(self, name: str) -> None:
        parent = self._parent
        if (column := parent.children.get(name)) is None:
            path = f"{parent.path}/{name}" if parent is not self.step else name
            column = parent.children[name] = Column(f"{path} (phase)" if path in _TAKEN else path)
        if self._phases_wait:
            self._wait()
        self._parent = column
        self._open.append((parent, self._waited, clock.now()))

    def end_phase(self, *, failed: bool) -> None:
        if self._phases_wait and not failed:
            self._wait()
        end = clock.now()
        if not self._open:  # it began in an earlier step
            return
        column = self._parent
        self._parent, waited, start = self._open.pop()
        step = len(self.stages)
        if column.steps and column.steps[-1] == step:
            column.times[-1] += end - start
        else:
            column.times.append(end - start)
            column.steps.append(step)
        if self._waited > waited:
            column.add_wait(self._waited - waited)
        if self._parent is self.step:
            self._in_phases += end - start

    def _wait(self) -> None:
        waiter = self.waiter
        if self._watch is None and not waiter.active and not waiter.others:
            return
        start = clock.now()
        if self._watch is not None:
            activity = self._watch[0]
            activity.open = False
            self._made += waiter.use_watched(activity)
        waiter.wait()
        if waiter.others:
            waiter.overrun(0.0)
        if self._watch is not None:
            activity.open = True
        self._waited += clock.now() - start

    def end_step(self) -> None:
        self._wait()
        now = self._record(self._stage)
        if self._watch is not None:
            self._stop_watching()
        if len(self.stages) >= self._next_reading:
            self._next_reading = math.ceil(self.steps * 1.25)
            self.gauges.read(self.steps, self.waiter.active.values())
        if now >= self._next_show:
            self._next_show = now + 0.25
            self._show_progress()
        self._begin_step(STEADY)

    def _record(self, stage: int) -> float:
        now, epoch = clock.now(), self.epoch
        assert epoch is not None
        self._in_body = False
        fetching = self._fetched - self._began
        self.step.times.append(now - self._began)
        self.data.times.append(fetching)
        self.other.times.append(max(0.0, now - self._fetched - self._in_phases))
        if self._waited:
            self.step.add_wait(self._waited)
            self.data.add_wait(self._data_waited)
        if stage == PROBE and self._watch is None:
            self.controls.append(len(self.stages))
        self.stages.append(stage)
        self._open.clear()
        epoch.seconds += now - self._began
        if epoch.start is None:
            epoch.start = fetching
        self.compiles += self._listener.take(len(self.stages))
        return now

    def end_epoch(self, epoch: Pass, *, complete: bool) -> None:
        if self.epoch is not epoch:
            return
        try:
            ending = clock.now() - self._began if complete else None
            if self._in_body:  # a break or an error: nothing may be waited for that could hang
                self._record(CUT_SHORT if self.steps else FIRST)
            if (steps := self.steps - epoch.first_step) > 0:
                self.epochs.append(
                    Epoch(steps, epoch.seconds + (ending or 0.0), epoch.start, ending)
                )
        finally:
            self.epoch, self._phases_wait = None, False
            self.unhook()
            epoch.hooks.close()
            self._progress.close()

    def _start_watching(self, depth: Depth) -> None:
        self._watch, self._made = (Activity(depth), ExitStack()), []
        _backends.watch(*self._watch)

    def unhook(self) -> None:
        if self._watch is not None:
            (_, hooks), self._watch = self._watch, None
            hooks.close()

    def _stop_watching(self) -> None:
        assert self._watch is not None
        activity = self._watch[0]
        self.unhook()
        self.waiter.use(activity.lanes.values())
        self._new_lanes = self.waiter.follow(self._new_lanes, self._made, activity)
        if activity.depth == Depth.OPERATORS:
            self.launches, self.operators = dict(activity.launches), activity.operators
            self.syncs = tuple(activity.syncs)
        if self.steps == 1:
            self._scan()
        self.waiter.drain()
        self._listener.discard()

    def _show_progress(self) -> None:
        if self.epoch is None or not self._progress.due():
            return
        done = self.steps - self.epoch.first_step
        of = f" of {self.length:,}" if self.length else ""
        pace = duration(self.epoch.seconds / done, 2)
        text = f"epoch {len(self.epochs) + 1}, step {done:,}{of}, {pace} per step"
        self._progress.show(text, done / self.length if self.length else None)
