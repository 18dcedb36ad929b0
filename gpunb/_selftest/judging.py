"""The kinds of trap, and how gpunb's answer is held against the truth."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from gpunb._analysis.findings import Finding
from gpunb._analysis.units import duration
from gpunb._measuring.compare import compare
from gpunb._measuring.measure import measure
from gpunb._measuring.steps import phase, steps
from gpunb._results.loop import LoopTiming
from gpunb._results.timing import Timing
from gpunb._selftest.rigs.base import Rig, Work

T = TypeVar("T")

# The truth is timed by hand just before and just after, and the machine may change in between.
# A timer that falls into a trap is off by a factor of two or, more often, of a hundred.
TOLERANCE = 1.15
FIRST_TOLERANCE = 1.5  # one sample against a few
SLACK = 20e-6


@dataclass(frozen=True)
class Truth:
    """The middle of hand-synced times, and the range in which an answer counts as right."""

    middle: float
    low: float
    high: float

    def allows(self, seconds: float | None, tolerance: float = TOLERANCE) -> bool:
        if seconds is None:
            return False
        return self.low / tolerance - SLACK <= seconds <= self.high * tolerance + SLACK


def bracketed(rig: Rig, work: Work | None, timer: Callable[[], T]) -> tuple[Truth | None, T]:
    """Run `timer` between two hand timings of `work`."""
    if work is None:
        return None, timer()
    calls = int(np.clip(0.1 / max(rig.by_hand(work, 2)[1], 1e-6), 2, 200))
    before = rig.by_hand(work, calls)
    answer = timer()
    after = rig.by_hand(work, calls)
    quartiles = np.quantile([before, after], [0.25, 0.75], axis=1)
    middle = float(np.median([before, after]))
    return Truth(middle, float(quartiles.min()), float(quartiles.max())), answer


@dataclass
class Outcome:
    truth: list[str] = field(default_factory=list)
    answer: list[str] = field(default_factory=list)
    right: bool = True

    def add(self, truth: str, answer: str, right: bool) -> None:
        self.truth.append(truth)
        self.answer.append(answer)
        self.right &= right

    def time(
        self, label: str, truth: Truth | None, seconds: float | None, tolerance: float = TOLERANCE
    ) -> None:
        if truth is not None:
            answer = duration(seconds, 2) if seconds is not None else "none"
            right = truth.allows(seconds, tolerance)
            self.add(label + duration(truth.middle, 2), label + answer, right)

    def named(self, code: str | None, findings: Sequence[Finding]) -> None:
        if code is not None:
            found = any(finding.code == code for finding in findings)
            self.add(code, code if found else f"missed {code}", found)


@dataclass(frozen=True)
class Single:
    """Code to time. A steady call does what `steady` does, and the first what `first` does."""

    fn: Work
    steady: Work | None = None
    first: Work | None = None
    names: str | None = None
    each: Work | None = None
    before: Work = lambda: None
    compiles: bool = False
    clean: bool = False

    def judge(self, rig: Rig) -> Outcome:
        def timed() -> Timing:
            self.before()
            return measure(self.fn, each=self.each)

        first, (steady, timing) = bracketed(
            rig, self.first, lambda: bracketed(rig, self.steady, timed)
        )
        outcome = Outcome()
        outcome.time("", steady, timing.steady)
        outcome.time("first ", first, timing.first, FIRST_TOLERANCE)
        outcome.named(self.names, timing.findings)
        if self.compiles:
            seen = 0 < (timing.compile_time or 0) <= timing.first
            outcome.add("a compile", "a compile" if seen else "no compile", seen)
        if self.clean:
            warned = [finding.code for finding in timing.findings if finding.level == "warning"]
            outcome.add("no warning", ", ".join(warned) or "no warning", not warned)
        return outcome


@dataclass(frozen=True)
class Duel:
    variants: Mapping[str, Work]
    winner: str | None
    names: str | None = None
    outputs: object = None

    def judge(self, rig: Rig) -> Outcome:
        check = self.outputs is not None  # the other duels' variants differ in their sizes
        result = compare(self.variants, check=check, outputs=self.outputs, budget=1.0)
        outcome = Outcome()
        said = (f"{name} wins" if name else "no winner" for name in (self.winner, result.winner))
        outcome.add(next(said), next(said), result.winner == self.winner)
        outcome.named(self.names, result.findings)
        return outcome


@dataclass(frozen=True)
class Loop:
    """A loop that runs `fetch` for each batch, then `short` and `long` as two phases."""

    fetch: Work
    short: Work
    long: Work
    names: str | None = None

    def judge(self, rig: Rig) -> Outcome:
        def timed() -> LoopTiming:
            loop = steps((self.fetch() for _ in range(40)), progress=False)
            for _ in loop:
                with phase("long"):
                    self.long()
                with phase("short"):
                    self.short()
            return loop.result

        truth, result = bracketed(rig, self.long, timed)
        outcome = Outcome()
        outcome.time("phase ", truth, result.timings["long"].steady)
        outcome.named(self.names, result.findings)
        return outcome


Case = Single | Duel | Loop
