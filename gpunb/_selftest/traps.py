"""Code that has misled timers, each with its truth. A trap's docstring says where it comes from.

gpunb is given the code alone: no device, no queue and no hint.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from gpunb._selftest.judging import Case, Duel, Loop, Single
from gpunb._selftest.rigs.base import NotHere, Rig, Work, spin

WORK = 0.005  # seconds in an ordinary call
TRAPS: dict[str, Callable[[Rig], Case]] = {}


def trap(setter: Callable[[Rig], Case]) -> Callable[[Rig], Case]:
    TRAPS[setter.__name__.replace("_", "-")] = setter
    return setter


def _by_call(choose: Callable[[int], Work]) -> Work:
    """Code whose work depends on the number of the call, from 1."""
    numbers = itertools.count(1)
    return lambda: choose(next(numbers))()


def _both(one: Work, other: Work) -> Work:
    return lambda: (one(), other())[1]


def _need_queue(rig: Rig) -> None:
    if not rig.asynchronous:
        raise NotHere("the host has no queues")


@trap
def unsynced(rig: Rig) -> Case:
    """The call returns before its work ends (warp-rnnt's benchmark)."""
    work = rig.work(WORK)
    return Single(work, work, names="async" if rig.asynchronous else None)


@trap
def dropped_result(rig: Rig) -> Case:
    """Nothing is returned that a timer could wait for (jax-ml/jax#1988)."""
    work = rig.work(WORK)
    return Single(_both(work, lambda: None), work)


@trap
def side_queue(rig: Rig) -> Case:
    """The work is on a queue or stream that is not the current one (pytorch/helion#2994)."""
    work = rig.work(WORK, side=True)
    return Single(work, work, names="async")


@trap
def two_queues(rig: Rig) -> Case:
    """The longer work is on the queue that was not launched on last (pytorch/pytorch#135531)."""
    work = _both(rig.work(2 * WORK, side=True), rig.work(WORK / 5))
    return Single(work, work)


@trap
def new_queue(rig: Rig) -> Case:
    """Each call makes its own queue, and drops it."""
    work = rig.on_new_queue(rig.amount(WORK))
    return Single(work, work)


@trap
def backlog(rig: Rig) -> Case:
    """Earlier work is still queued when timing starts."""
    _need_queue(rig)
    work = rig.work(4 * WORK)
    return Single(work, work, first=work, before=rig.work(0.3))


@trap
def inner_wait(rig: Rig) -> Case:
    """The code reads its result, so it cannot overlap (the baseline in warp-rnnt's benchmark)."""
    _need_queue(rig)
    work = rig.work(WORK)

    def read() -> object:
        return rig.read(work())

    return Single(read, read, names="hidden-sync" if rig.shows_waits else None)


@trap
def set_up(rig: Rig) -> Case:
    """Each call needs set-up on the device, which is not to be timed (cupy/cupy#9856)."""
    work = rig.work(WORK)
    return Single(work, work, each=rig.work(2 * WORK))


@trap
def tiny_kernel(rig: Rig) -> Case:
    """Latency is all there is to measure (flashinfer-ai/flashinfer-bench#195)."""
    _need_queue(rig)
    work = rig.tiny()
    return Single(work, work)


@trap
def many_launches(rig: Rig) -> Case:
    """Launch overhead reads as a slow device (hughperkins/cltorch#67)."""
    launch = rig.tiny()

    def work() -> None:
        for _ in range(300):
            launch()

    return Single(work, work, names="launch-bound" if rig.counts_launches else None)


@trap
def slow_first_call(rig: Rig) -> Case:
    """One slow call, then fast ones (lukeiwanski/tensorflow#213)."""
    slow, work = rig.work(0.15), rig.work(WORK)
    return Single(_by_call(lambda n: slow if n == 1 else work), work, slow, "first-call")


@trap
def compile_once(rig: Rig) -> Case:
    """The first call compiles (pocl/pocl#267)."""
    compiling, work = rig.compiling(), rig.work(WORK)
    fn = _by_call(lambda n: _both(compiling, work) if n == 1 else work)
    return Single(fn, work, names="first-call", compiles=True)


@trap
def compile_twice(rig: Rig) -> Case:
    """The second call compiles too (google-deepmind/mujoco#2306)."""
    compiling, work = rig.compiling(), rig.work(WORK)
    fn = _by_call(lambda n: _both(compiling, work) if n <= 2 else work)
    return Single(fn, work, names="recompiles")


@trap
def compile_always(rig: Rig) -> Case:
    """Every call compiles (inducer/pyopencl#830)."""
    return Single(rig.compiling(), names="recompiles")


@trap
def torch_compile(rig: Rig) -> Case:
    """torch.compile generates GPU kernels in the first call."""
    return Single(rig.special("torch.compile"), names="first-call", compiles=True)


@trap
def triton_kernel(rig: Rig) -> Case:
    """Triton compiles in the first call."""
    return Single(rig.special("triton"), names="first-call", compiles=True)


@trap
def long_warm_up(rig: Rig) -> Case:
    """Twenty slow calls, more than a fixed warm-up skips."""
    slow, work = rig.work(3 * WORK), rig.work(WORK)
    return Single(_by_call(lambda n: slow if n <= 20 else work), work)


@trap
def slowing(rig: Rig) -> Case:
    """Each call does more than the one before (pytorch/pytorch#12635)."""
    work = rig.work(WORK / 5)
    fn = _by_call(lambda n: lambda: [work() for _ in range(1 + n // 6)][-1])
    return Single(fn, names="no-steady-state")


@trap
def stalls(rig: Rig) -> Case:
    """One call in ten stalls, and the median hides it (apache/mxnet#16735: p50 against p99)."""
    slow, work = rig.work(6 * WORK), rig.work(WORK / 2)
    return Single(_by_call(lambda n: slow if n % 10 == 0 else work), names="spikes")


@trap
def two_modes(rig: Rig) -> Case:
    """Calls alternate between two times, and none takes the mean."""
    slow, work = rig.work(2 * WORK), rig.work(WORK / 2)
    return Single(_by_call(lambda n: slow if n % 2 else work), names="spikes")


@trap
def never_called(rig: Rig) -> Case:
    """The code names a function and does not call it."""
    work = rig.work(WORK)
    return Single(lambda: work, names="no-work")


@trap
def lazy_result(rig: Rig) -> Case:
    """A generator that nobody runs."""
    work = rig.work(WORK)
    return Single(lambda: (work() for _ in range(3)), names="no-work")


@trap
def sorted_input(rig: Rig) -> Case:
    """An in-place sort: every call but the first is given sorted data (ipython/ipython#11105)."""
    values, work = np.random.default_rng(0).random(200_000), rig.work(WORK / 5)
    return Single(_both(lambda: values.sort(kind="stable"), work), names="mutates-input")


@trap
def kept_results(rig: Rig) -> Case:
    """Each call leaves a buffer behind. A small one: recycled pages cost less than fresh ones, so
    with a large one the hand-timed calls would not be the same work."""
    work, kept = rig.work(WORK), list[object]()
    fn = _both(lambda: kept.append(rig.allocate(2**17)), work)
    return Single(fn, names="memory-growth" if rig.shows_memory else None, steady=fn)


@trap
def kept_graph(rig: Rig) -> Case:
    """`total += loss` keeps every autograd graph (pytorch/pytorch#12635)."""
    return Single(rig.special("autograd"), names="memory-growth")


@trap
def clean_code(rig: Rig) -> Case:
    """Nothing is wrong, and nothing should be said to be."""
    work = rig.work(WORK)
    return Single(work, work, clean=True)


@trap
def flipped_ranking(rig: Rig) -> Case:
    """A slow launch that returns at once, against a fast one that waits (warp-rnnt)."""
    _need_queue(rig)
    slow, fast = rig.work(2 * WORK), rig.work(WORK)
    return Duel({"slow": slow, "fast": lambda: rig.read(fast())}, "fast", "ranking-flips")


@trap
def slow_start(rig: Rig) -> Case:
    """The faster variant has the slower first call (remsky/Kokoro-FastAPI#518)."""
    start, fast, slow = rig.work(0.2), rig.work(WORK / 2), rig.work(WORK)
    variants = {"slow": slow, "fast": _by_call(lambda n: start if n == 1 else fast)}
    return Duel(variants, "fast", "ranking-flips")


@trap
def same_code(rig: Rig) -> Case:
    """A function against itself."""
    work = rig.work(WORK / 2)
    return Duel({"one": work, "other": work}, None)


@trap
def half_the_work(rig: Rig) -> Case:
    """A variant writes half its output, and its rival's leftovers fill the rest."""
    out, fill = rig.filler()
    return Duel({"whole": fill(4096), "half": fill(2048)}, None, "outputs-differ", out)


@trap
def wrong_phase(rig: Rig) -> Case:
    """Without a wait, a phase's work is charged to whatever waits next."""
    return Loop(lambda: None, rig.work(WORK / 5), rig.work(WORK))


@trap
def slow_input(rig: Rig) -> Case:
    """The loop waits for its data, and the device is blamed."""
    return Loop(lambda: spin(2 * WORK), lambda: None, rig.work(WORK), "input-bound")
