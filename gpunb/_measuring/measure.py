"""Timing one piece of code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from gpunb._analysis.evidence import Growth
from gpunb._analysis.units import count
from gpunb._backends.base import Depth
from gpunb._backends.names import select
from gpunb._display.progress import Progress, progress_of
from gpunb._measuring import verdict
from gpunb._measuring.compiles import Compiles
from gpunb._measuring.idleness import no_work
from gpunb._measuring.inputs import Inputs
from gpunb._measuring.profiling import profile_from
from gpunb._measuring.runner import Runner
from gpunb._measuring.sampler import Plan, Sampler
from gpunb._results.timing import Timing

REPLAY_CALLS = 7


@dataclass(frozen=True)
class Options:
    """`repeats` is entered once the first calls are over; the magics use it to silence output."""

    plan: Plan
    on: object = None
    each: Callable[[], object] | None = None
    flush_cache: bool = False
    progress: bool | Progress = True
    repeats: Callable[[], AbstractContextManager[object]] = nullcontext


def measure(
    fn: Callable[[], object],
    *,
    on: object = None,
    calls: int | None = None,
    budget: float | None = None,
    each: Callable[[], object] | None = None,
    name: str | None = None,
    flush_cache: bool = False,
) -> Timing:
    """Time `fn()`: its first call, then its steady state, waiting for every device it uses.

    `calls` makes exactly that many calls. Otherwise sampling stops when the interval is tight or
    `budget` seconds are spent. `each()` runs before every call, untimed. `on` names the queue or
    device that the work must run on. If a call fails or is interrupted, the exception's
    `partial_result` holds the samples taken so far.
    """
    __tracebackhide__ = True
    return run_measure(fn, name, Options(Plan(calls, budget), on, each, flush_cache))[0]


def run_measure(
    fn: Callable[[], object], name: str | None, options: Options
) -> tuple[Timing, object]:
    """The timing, and what the last call returned."""
    __tracebackhide__ = True
    progress = progress_of(options.progress)
    with ExitStack() as hooks:
        hooks.callback(progress.close)
        subject = Subject(fn, name, options, Compiles(hooks))
        sampler = Sampler([subject.runner], options.plan, progress)
        try:
            subject.first()
            with options.repeats():
                sampler.run()
                timing = subject.timing(sampler.gauges.growth(sampler.rounds))
        except BaseException as error:
            explain(error, subject, subject.partial(error))
            raise
    output, subject.runner.output = subject.runner.output, None
    return timing, output


class Subject:
    """One piece of code under measurement, with the evidence that is gathered around its calls."""

    def __init__(
        self, fn: Callable[[], object], name: str | None, options: Options, compiles: Compiles
    ) -> None:
        self.name, self._plan = None if name is None else str(name), options.plan
        self.runner = Runner(
            fn, compiles, on=select(options.on), each=options.each, flush_cache=options.flush_cache
        )
        self._inputs: Inputs | None = None
        self._no_work: Callable[[float], str | None] = lambda _: None

    def first(self) -> None:
        __tracebackhide__ = True
        runner, only = self.runner, self._plan.calls == 1
        runner.find_devices()
        if runner.each is None and not only:
            self._inputs = Inputs(runner.fn)
        runner.first(Depth.PROFILE if only and self._plan.profile else Depth.LAUNCHES)
        self._no_work = no_work(runner.fn, runner.output)

    def timing(self, growth: Growth | None = None) -> Timing:
        __tracebackhide__ = True
        runner = self.runner
        found = verdict.basic_evidence(runner)
        assert found is not None
        steady, mutation = found[1].shape.steady, None
        if self._inputs is not None:
            affordable = REPLAY_CALLS * (found[1].first + (steady or 0)) / 2 < self._plan.hard
            may_replay = affordable and self._plan.calls is None and not runner.waiter.active
            mutation = self._inputs.mutation(found[1], runner.extra if may_replay else None)
        samples, evidence = verdict.basic_evidence(runner) or found
        evidence = dataclasses.replace(
            evidence,
            launches=verdict.count_launches(runner, steady),
            no_work=self._no_work(steady or evidence.first)
            or verdict.unused_device(runner.waiter, evidence),
            mutation=mutation,
            growth=growth,
        )
        profile = profile_from(runner, self.name) if runner.profiled else None
        return verdict.timing_from(runner, samples, evidence, name=self.name, profile=profile)

    def partial(self, error: BaseException) -> Timing | None:
        """What was measured before `error`, if anything. It asks nothing more of the device."""
        with suppress(Exception):
            if found := verdict.basic_evidence(self.runner):
                cause = (
                    "Interrupted" if isinstance(error, KeyboardInterrupt) else "Stopped by an error"
                )
                note = f"{cause} after {count(self.runner.calls, 'call')}."
                return verdict.timing_from(self.runner, *found, name=self.name, notes=[note])
        return None


def explain(error: BaseException, subject: Subject | None, partial: Any) -> None:
    """Say on the user's own exception which call failed, and hand over what was measured."""
    with suppress(AttributeError):
        error.partial_result = partial  # type: ignore[attr-defined]
    if subject is None or not isinstance(error, Exception) or not subject.runner.failure:
        return
    runner = subject.runner
    note = f"{runner.failure} in {subject.name!r}" if subject.name else str(runner.failure)
    if runner.calls and runner.each is None:
        note += (
            f", after {runner.calls:,} that worked. If the code uses up or changes its input, "
            "rebuild that with `--each` (`each=` in Python), or run it once with `-n 1`"
        )
    error.add_note(f"gpunb: {note}.")
