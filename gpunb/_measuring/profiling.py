"""Turning a closely watched call into a `Profile`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from contextlib import ExitStack

from gpunb._analysis.spans import Span
from gpunb._backends.base import TRACE_MARKER, Depth
from gpunb._backends.names import select
from gpunb._measuring.compiles import Compiles
from gpunb._measuring.runner import Runner
from gpunb._measuring.verdict import environment_of
from gpunb._results.base import where
from gpunb._results.profile import Profile, profile_of
from gpunb._results.samples import PROBE
from gpunb._results.traces import parse_trace

PROFILED = ("torch", "opencl")


def profile(
    fn: Callable[[], object],
    *,
    on: object = None,
    each: Callable[[], object] | None = None,
    name: str | None = None,
) -> Profile:
    """Record the launches, kernels, transfers and memory of one call of `fn()`.

    `fn` runs twice: the first call, with its compiles, is not the one recorded.
    """
    __tracebackhide__ = True
    with ExitStack() as hooks:
        runner = Runner(fn, Compiles(hooks), on=select(on), each=each, flush_cache=False)
        runner.find_devices()
        runner.first()
        runner.watch(PROBE, Depth.PROFILE)
    return profile_from(runner, None if name is None else str(name))


def profile_from(runner: Runner, name: str | None) -> Profile:
    assert runner.profiled is not None
    activity, call = runner.profiled
    spans, peak, notes = list(activity.spans), activity.peak_memory, list(activity.notes)
    returned, ended = call.start + call.launch, call.start + call.total
    if activity.torch_trace is not None:
        document, marked = activity.torch_trace
        trace = parse_trace(document)
        shift = marked - trace.markers.get(TRACE_MARKER, 0.0)
        # The marker reads some microseconds late, and no operator ends after the call has.
        last = max((s.end for s in trace.spans if s.kind == "operator"), default=-math.inf)
        shift = min(shift, ended - last)
        moved = (
            dataclasses.replace(s, start=s.start + shift, end=s.end + shift) for s in trace.spans
        )
        spans += [
            s for s in moved if s.kind not in ("call", "wait") or call.start < s.start < returned
        ]
        peak = trace.peak_memory if peak is None else peak
    spans.append(Span("call", "host", "the call", call.start, returned))
    if runner.waiter.active:
        spans.append(Span("wait", "host", "gpunb's wait", returned, ended))
    unseen = {x.device.backend for x in runner.waiter.active.values()} - set(PROFILED)
    notes += [f"The kernels of {backend} are not recorded." for backend in sorted(unseen)]
    if not unseen and not any(span.kind in ("kernel", "launch", "operator") for span in spans):
        notes.append("The call ran no torch operator and launched no OpenCL kernel.")
    if runner.calls == 1 or any(c.call == runner.calls for c in runner.compiles):
        notes.append("The recorded call was a first call or compiled, so it is slower than most.")
    environment = environment_of(runner.waiter)
    found = profile_of(
        spans,
        name=name,
        devices=runner.waiter.labels() or (where((), environment),),
        peak_memory=peak,
        environment=environment,
        notes=tuple(notes),
    )
    return dataclasses.replace(found, launches=found.launches or sum(call.launches.values()))
