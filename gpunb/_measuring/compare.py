"""Timing variants against each other, interleaved."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import combinations
from typing import TypeVar

from gpunb._analysis.findings import growth_finding
from gpunb._analysis.ratios import LEAST_EFFECT, paired_ratio
from gpunb._analysis.series import Shape
from gpunb._display.progress import Progress, progress_of
from gpunb._measuring.checking import Check, Checker
from gpunb._measuring.compiles import Compiles
from gpunb._measuring.measure import Options, Subject, explain
from gpunb._measuring.pools import Pools
from gpunb._measuring.runner import Runner, require_callable
from gpunb._measuring.sampler import Plan, Sampler, Turn, is_tight
from gpunb._results.comparison import Comparison, comparison_of
from gpunb._results.timing import Timing

BUDGET = 2.5
# Sampling stops early when each pair's interval is this tight, or clears a tie by several widths.
TIGHT, CLEAR = 0.005, 3.0
LONG_PAUSE = 1e-3  # in a longer one, another cell may have queued work

T = TypeVar("T")
Pausing = Generator[None, None, T]  # a run that yields between calls, and returns its result


def finish(run: Pausing[T]) -> T:
    __tracebackhide__ = True
    try:
        while True:
            next(run)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        run.close()


def compare(
    variants: Mapping[str, Callable[[], object]] | Mapping[str, Timing],
    *,
    check: Check = True,
    outputs: object = None,
    budget: float | None = None,
    calls: int | None = None,
    on: object = None,
    each: Callable[[], object] | None = None,
    flush_cache: bool = False,
) -> Comparison:
    """Time variants interleaved in random order, and name a winner only if the data supports one.

    `budget` is for all variants together, and `calls` for each. The first calls' outputs are
    compared, by `check(reference, other)` if that is a function. `outputs` names the buffers
    that the variants write to; they are poisoned before each first call.

    Given `Timing`s instead of functions, it compares those, and allows for drift between runs.
    """
    __tracebackhide__ = True
    check_variants(variants, least=2)
    if timings := {name: t for name, t in variants.items() if isinstance(t, Timing)}:
        if len(timings) < len(variants):
            raise TypeError("Compare either functions or timings, not some of each.")
        return comparison_of(timings, interleaved=False)
    options = Options(Plan(calls, budget, BUDGET), on, each, flush_cache)
    return Contest(variants, options, check, outputs).run()  # type: ignore[arg-type]


def check_variants(variants: object, least: int) -> None:
    if not isinstance(variants, Mapping):
        raise TypeError(
            f"Variants come as a dict of name to function, not {type(variants).__name__}."
        )
    if len(variants) < least:
        raise ValueError(f"There must be at least {least} variants, not {len(variants)}.")
    for name, variant in variants.items():
        if not isinstance(name, str):
            raise TypeError(f"A variant's name must be a string, not {name!r}.")
        if not isinstance(variant, Timing):
            require_callable(variant, f"The variant {name!r}")


class Contest:
    """With `on_failure`, a variant that fails is reported to it and the others go on.

    `references` give what variants should return. They run after every first call, so that they
    warm nothing up.
    """

    def __init__(
        self,
        variants: Mapping[str, Callable[[], object]],
        options: Options,
        check: Check,
        outputs: object,
        on_failure: Callable[[str, Exception], None] | None = None,
        references: Mapping[str, Callable[[], object]] | None = None,
    ) -> None:
        self._variants, self._options, self._on_failure = variants, options, on_failure
        self._checker = Checker(list(variants), check, outputs)
        self._references = references or {}
        self._subjects: dict[Runner, Subject] = {}
        self._runners: list[Runner] = []
        self._running: Subject | None = None
        self._pools = Pools()

    def run(self) -> Comparison:
        """Raises `NothingLeft` if every variant has failed."""
        __tracebackhide__ = True
        with self._listening() as turns:
            for turn in turns:
                self._take(*turn)
            return self._result

    def pausing(self) -> Pausing[Comparison]:
        """As `run`, with a pause after each turn. Throw `KeyboardInterrupt` in to cancel."""
        __tracebackhide__ = True
        with self._listening() as turns:
            for turn in turns:
                self._take(*turn)
                paused = time.monotonic()
                yield
                if time.monotonic() - paused > LONG_PAUSE:
                    self._settle()
            return self._result

    @contextmanager
    def _listening(self) -> Iterator[Iterator[Turn]]:
        __tracebackhide__ = True
        progress = progress_of(self._options.progress)
        with ExitStack() as hooks:
            hooks.callback(progress.close)
            compiles = Compiles(hooks)
            for name, fn in self._variants.items():
                subject = Subject(fn, name, self._options, compiles)
                self._subjects[subject.runner] = subject
            self._runners += self._subjects
            try:
                with closing(self._turns(progress)) as turns:
                    yield turns
            except BaseException as error:
                found = {str(s.name): t for s in self._subjects.values() if (t := s.partial(error))}
                note = "The run was cut short, and outputs were not checked."
                so_far = comparison_of(found, interleaved=True, notes=[note]) if found else None
                explain(error, self._running, so_far)
                raise

    def _turns(self, progress: Progress) -> Generator[Turn, None, None]:
        __tracebackhide__ = True
        checker, plan = self._checker, self._options.plan
        for runner, subject in self._subjects.items():
            progress.show(f"first call of {subject.name}")
            yield runner, partial(self._checked, runner, subject.first, checker.around_first)
        checker.expect({n: self._references[n] for n in self._names() if n in self._references})
        for runner in self._runners:  # a later variant may have started a device
            runner.waiter.scan()
        self._settle()
        sampler = Sampler(self._runners, plan, progress, self._is_decided)
        with self._options.repeats():
            if plan.calls != 1 and checker.may_be_random(self._names()):
                for runner in list(self._runners):
                    second = partial(self._checked, runner, runner.extra, checker.around_second)
                    yield runner, second
            outcome = checker.outcome(self._names())
            yield from sampler.turns()
            growth = sampler.gauges.growth(sampler.rounds * len(self._runners))
            timings = {
                str(self._subjects[r].name): self._subjects[r].timing() for r in self._runners
            }
        if not timings:
            raise NothingLeft
        self._result = comparison_of(
            timings,
            interleaved=True,
            outputs_agree=outcome.agree,
            findings=[*outcome.findings, *([growth_finding(growth, "call")] if growth else [])],
            notes=outcome.notes,
        )

    def _names(self) -> list[str]:
        return [str(self._subjects[runner].name) for runner in self._runners]

    def _settle(self) -> None:
        for runner in self._runners:
            runner.waiter.drain()

    def _checked(
        self,
        runner: Runner,
        call: Callable[[], object],
        around: Callable[[str], tuple[Callable[[], None], Callable[[object], None]]],
    ) -> None:
        __tracebackhide__ = True
        runner.once, collect = around(str(self._subjects[runner].name))
        call()
        collect(runner.output)

    def _take(self, runner: Runner, call: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self._running = self._subjects[runner]
        on_cpu = any(lane.device.kind == "CPU" for lane in runner.waiter.active.values())
        if rivals := len(self._runners) > 1:
            self._pools.before(runner, on_cpu)
        try:
            call()
        except Exception as error:
            if self._on_failure is None:
                raise
            self._on_failure(str(self._running.name), error)
            self._runners.remove(runner)
        if rivals:
            self._pools.after(runner)
        runner.output = None

    def _is_decided(self, shapes: Sequence[Shape]) -> bool:
        if len(shapes) == 1:
            return is_tight(shapes)
        start = max(shape.start for shape in shapes)
        for a, b in combinations([runner.later()[start:] for runner in self._runners], 2):
            ratio = paired_ratio(a, b)
            if ratio.low is None or ratio.high is None:
                return False
            width, gap = ratio.high / ratio.low - 1, max(ratio.low, 1 / ratio.high) - LEAST_EFFECT
            if width > 2 * TIGHT and not (gap > CLEAR * width and width < 0.1):
                return False
        return True


class NothingLeft(Exception):
    """Every variant has failed."""
