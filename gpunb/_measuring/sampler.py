"""When to call, and when to stop."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from gpunb import _backends
from gpunb._analysis.findings import NOISY_HALF_WIDTH
from gpunb._analysis.intervals import half_width
from gpunb._analysis.series import Shape, shape_of
from gpunb._analysis.units import count, duration
from gpunb._backends.base import Depth
from gpunb._display.progress import Progress
from gpunb._measuring import clock
from gpunb._measuring.gauges import Gauges
from gpunb._measuring.runner import Runner
from gpunb._results.samples import PROBE

# With no budget given: seconds of sampling, and how far that stretches while the calls are too
# few, noisy or still changing.
BUDGET, STRETCHED = 0.55, 3.0
SAMPLING_SHARE = 0.8  # of the budget; the rest is for the pipelined and the watched calls
LEAST_ROUNDS = 2  # the second call may compile too
# The budget stretches for this many calls, and this many steady ones. A warm-up that keeps one
# level for longer than the whole run cannot be told from a steady state.
ENOUGH_CALLS, ENOUGH_SAMPLES = 32, 8
TIGHT, TIGHT_SAMPLES = 0.01, 20
MOST_PROBES = 25
MOST_PIPELINED = 500  # calls in a burst

# A runner's next piece of work. Whoever iterates makes the call, and so may pause between calls.
# It also keeps the timed code out of generators, which would turn its StopIteration into another
# error.
Turn = tuple[Runner, Callable[[], object]]


@dataclass(frozen=True)
class Plan:
    """`calls` is exact, and per variant. `budget` is for all variants together."""

    calls: int | None
    budget: float | None
    usual: float = BUDGET
    profile: bool = False

    def __post_init__(self) -> None:
        calls, budget = self.calls, self.budget
        if calls is not None and not (_is(calls, numbers.Integral) and calls >= 1):
            raise ValueError(
                f"The number of calls must be a whole number of 1 or more, not {calls!r}."
            )
        if budget is not None and not (_is(budget, numbers.Real) and 0 < budget < math.inf):
            raise ValueError(f"The budget must be a positive number of seconds, not {budget!r}.")

    @property
    def soft(self) -> float:
        return self.budget or self.usual

    @property
    def hard(self) -> float:
        return self.budget or max(STRETCHED, self.usual)

    @property
    def least(self) -> float:
        """Sampling goes on this long however tight the interval: a level warm-up looks steady."""
        return min(self.soft / 2, 0.4 * math.sqrt(self.soft))


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def is_tight(shapes: Sequence[Shape]) -> bool:
    return all(s.steady is not None and half_width(s.steady, s.interval) <= TIGHT for s in shapes)


def _is_noisy(shape: Shape) -> bool:
    """A disturbance may pass, so it is worth sampling on before warning of it."""
    return half_width(shape.steady or 0.0, shape.interval) >= NOISY_HALF_WIDTH


class Sampler:
    """Runs the calls that follow the first. Several runners take turns, in random order."""

    def __init__(
        self,
        runners: list[Runner],
        plan: Plan,
        progress: Progress,
        is_decided: Callable[[Sequence[Shape]], bool] = is_tight,
    ) -> None:
        """A runner that fails may be taken off the list between turns."""
        self._runners, self._plan, self._progress = runners, plan, progress
        self._is_decided = is_decided
        self._order = random.Random()  # the user's own random state stays as it is
        self.gauges = Gauges()
        self.rounds = 0
        self._next_look = 1

    def run(self) -> None:
        __tracebackhide__ = True
        for _, call in self.turns():
            call()

    def turns(self) -> Iterator[Turn]:
        if (calls := self._plan.calls) is not None:
            made = max((runner.calls for runner in self._runners), default=calls)
            yield from self._exactly(calls - made)
            return
        for runner in self._runners:
            runner.may_batch = True
        yield from self._within_budget()
        yield from self._each(self._probe)
        if any(runner.missed_a_queue for runner in self._runners):
            yield from self._each(Runner.start_over)
            yield from self._within_budget()
        yield from self._each(self._pipeline)
        if self._plan.profile:
            yield from self._each(partial(Runner.watch, stage=PROBE, depth=Depth.PROFILE))

    def _each(self, action: Callable[[Runner], object], *, shuffled: bool = False) -> list[Turn]:
        turns: list[Turn] = [(runner, partial(action, runner)) for runner in self._runners]
        if shuffled:
            self._order.shuffle(turns)
        return turns

    def _round(self) -> Generator[Turn, None, bool]:
        """One sample of each runner. Returns whether it is time to look at the samples."""
        yield from self._each(Runner.sample, shuffled=len(self._runners) > 1)
        self.rounds += 1
        if self.rounds < self._next_look:
            return False
        self._next_look = math.ceil(self.rounds * 1.25)
        lanes = {k: lane for r in self._runners for k, lane in r.waiter.active.items()}
        self.gauges.read(sum(runner.calls for runner in self._runners), lanes.values())
        return True

    def _exactly(self, calls: int) -> Iterator[Turn]:
        """The last few of the calls are watched, if that can tell something about a device."""
        profiles = int(self._plan.profile and calls > 0)
        on_device = any(runner.waiter.active for runner in self._runners)
        probes = min(5, (calls - profiles + 1) // 5) if on_device else 0
        for done in range(calls - probes - profiles):
            yield from self._round()
            if self._progress.due():
                self._progress.show(f"call {done + 2:,} of {calls + 1:,}", done / calls)
        depths = [Depth.LAUNCHES] * probes + [Depth.PROFILE] * profiles
        if probes > 1 and _has_torch():
            depths[probes - 1] = Depth.OPERATORS
        for depth in depths:
            yield from self._each(partial(Runner.watch, stage=PROBE, depth=depth))

    def _within_budget(self) -> Iterator[Turn]:
        plan, start = self._plan, clock.now()
        opening: list[float] = []
        rounds, forgiven, last = 0, 0.0, start
        limit = SAMPLING_SHARE * plan.soft
        while self._runners:
            look = yield from self._round()
            rounds, now = rounds + 1, clock.now()
            took, last = now - last, now
            if rounds <= 5:  # a compile in the second or third call is not held against the budget
                opening.append(took)
                forgiven = sum(earlier for earlier in opening if earlier > 10 * took)
            spent = now - start - forgiven
            over = spent + took / 2 >= limit
            if rounds >= LEAST_ROUNDS and (over or (look and spent >= plan.least)):
                later = [runner.later() for runner in self._runners]
                shapes = [shape_of(times) for times in later]
                steady = [len(t) - s.start for t, s in zip(later, shapes, strict=True)]
                settled = rounds >= ENOUGH_CALLS and all(
                    s.drift is None and n >= max(ENOUGH_SAMPLES, s.start / 2) and not _is_noisy(s)
                    for s, n in zip(shapes, steady, strict=True)
                )
                if over and (settled or spent + took / 2 >= SAMPLING_SHARE * plan.hard):
                    return
                if settled and min(steady) >= TIGHT_SAMPLES and self._is_decided(shapes):
                    return
                if over:
                    limit = min(max(limit, spent) * 1.3, SAMPLING_SHARE * plan.hard)
            if self._progress.due():
                calls = count(sum(runner.calls for runner in self._runners), "call")
                self._progress.show(f"{calls} in {duration(now - start, 2)}", spent / limit)

    def _allowance(self, runner: Runner, least: int) -> int:
        """How many extra calls of one kind are affordable: none, or `least` or more."""
        steady = max(shape_of(runner.later()).steady or 0.0, 1e-9)
        if least * steady > self._plan.hard / 4 / len(self._runners) and steady > 5e-3:
            return 0
        share = (1 - SAMPLING_SHARE) / 2 * self._plan.soft / len(self._runners)
        return max(least, int(share / steady))

    def _probe(self, runner: Runner) -> None:
        __tracebackhide__ = True
        allowed = self._allowance(runner, 1)
        if runner.waiter.active:  # even for a slow cell: only this shows its waits and its clock
            for _ in range(min(max(allowed, 1), MOST_PROBES)):
                runner.watch(PROBE, Depth.LAUNCHES)
        elif allowed and not _has_torch() and any(b.queue_types() for b in _backends.loaded()):
            runner.watch(PROBE, Depth.LAUNCHES)
        if allowed and _has_torch():
            runner.watch(PROBE, Depth.OPERATORS)

    def _pipeline(self, runner: Runner) -> None:
        __tracebackhide__ = True
        if runner.prepared or runner.makes_queues or not (allowed := self._allowance(runner, 3)):
            return
        bursts = 3 if allowed >= 15 else 1
        for _ in range(bursts):
            runner.burst(min(allowed // bursts, MOST_PIPELINED))


def _has_torch() -> bool:
    return any(backend.name == "torch" for backend in _backends.loaded())
