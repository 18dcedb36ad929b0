"""From a runner's record to a `Timing`."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpunb import _backends
from gpunb._analysis.evidence import Evidence, Launches
from gpunb._analysis.findings import ASYNC_GAP, MANY_OPERATORS
from gpunb._analysis.units import duration
from gpunb._backends.base import Depth
from gpunb._measuring.runner import Runner, Watched
from gpunb._measuring.waiter import Waiter
from gpunb._results.base import Environment
from gpunb._results.samples import STEADY, Samples
from gpunb._results.timing import Timing, split_stages, timing_of

# No launch costs more than this. Above it per launch, the cost is not worth a compile to measure.
DEAREST_LAUNCH = 150e-6
WAKE_UP = 300e-6  # what a wait may add to the device's own time


def basic_evidence(runner: Runner) -> tuple[Samples, Evidence] | None:
    """What the samples show, without another call or launch."""
    if (raw := runner.samples()) is None:
        return None
    samples, evidence = split_stages(raw)
    launch = samples._median("launch", STEADY) or samples[0].launch
    probes = [seen for seen in runner.watched[1:] if seen.depth != Depth.PROFILE]
    # Only the deepest watch sees torch's waits. A wait must otherwise recur to count.
    deep = [seen.syncs for seen in probes if seen.depth == Depth.OPERATORS]
    light = sorted((seen.syncs for seen in probes if seen.depth == Depth.LAUNCHES), key=len)
    on_gpu = any(lane.device.kind != "CPU" for lane in runner.waiter.active.values())
    syncs = (light[(len(light) - 1) // 2] if light else ()) or (deep[0] if deep and on_gpu else ())
    return samples, dataclasses.replace(
        evidence,
        launch=launch if runner.waiter.labels() else None,
        idle_wait=runner.waiter.idle_wait,
        compiles=tuple(runner.compiles),
        syncs=syncs,
        blocked=min((seen.blocked for seen in probes if seen.blocked is not None), default=None),
    )


def launches_of(
    waiter: Waiter, kernels: Mapping[Hashable, int], operators: int, steady: float | None
) -> Launches | None:
    """Count a call's launches and, if they could explain its time, measure what one costs."""
    total = sum(kernels.values()) or operators
    if not total:
        return None
    worth_it = steady is not None and steady / total < DEAREST_LAUNCH
    if kernels:
        lane = waiter.active.get(max(kernels, key=kernels.__getitem__))
        return Launches(total, "kernel launch", lane.launch_cost() if lane and worth_it else None)
    gpus = [lane for lane in waiter.active.values() if lane.device.backend == "torch"]
    cost = None
    if worth_it and gpus:
        cost = gpus[0].launch_cost()
    elif worth_it and total >= MANY_OPERATORS:
        cost = next((c for b in _backends.loaded() if (c := b.operator_cost())), None)
    return Launches(total, "torch operator", cost)


def count_launches(runner: Runner, steady: float | None) -> Launches | None:
    last = runner.watched[-1]
    operators = max(seen.operators for seen in runner.watched)
    return launches_of(runner.waiter, last.launches, operators, steady)


def unused_device(waiter: Waiter, evidence: Evidence) -> str | None:
    """A CPU must not stand in for the device that the user named."""
    named = [lane for lane in waiter.active.values() if waiter.selection.covers(lane)]
    if not waiter.selection or any(lane.key in waiter.seen for lane in named):
        return None
    total = evidence.shape.steady or evidence.first
    only_named = len(named) == len(waiter.active)
    waited = total - (evidence.launch or total) > ASYNC_GAP + 3 * evidence.idle_wait + total / 20
    if only_named and waited:
        return None
    return (
        f"nothing was launched on {waiter.selection}, which was asked for; the code ran elsewhere"
    )


def environment_of(waiter: Waiter) -> Environment:
    with suppress(Exception):  # after a device's error, every question to it fails too
        return _backends.environment(waiter.active.values())
    return _backends.environment(())


def throttling(environment: Environment) -> list[str]:
    notes = []
    for key, value in environment.items():
        if key.endswith(" throttled") and value not in (None, "no"):
            notes.append(
                f"{key.split()[0]} was throttled ({value}) as the run ended; no sample was dropped."
            )
        if key.endswith(" other processes") and value:
            notes.append(f"{key.split()[0]} was shared with other processes ({value}).")
        if key == "CUDA_LAUNCH_BLOCKING" and value == "1":
            notes.append("CUDA_LAUNCH_BLOCKING=1 is set, so every launch waits for its kernel.")
    return notes


def timing_from(runner: Runner, samples: Samples, evidence: Evidence, **fields: Any) -> Timing:
    environment = environment_of(runner.waiter)
    probes = [seen for seen in runner.watched[1:] if seen.depth == Depth.LAUNCHES]
    device_time, why_not = _device_time(probes or runner.watched[: int(len(samples) == 1)])
    steady = evidence.shape.steady
    if device_time and steady and device_time > 1.25 * steady:
        why_not = f"it read {duration(device_time, 2)} in watched calls, which ran slower"
        device_time = None
    notes = [*fields.pop("notes", ()), *throttling(environment)]
    if why_not:
        notes.append(f"No device clock: {why_not}.")
    if runner.makes_queues and runner.calls > 1:
        notes.append("Each call makes a new queue, so a hook had to stay in place to find it.")
    return timing_of(
        samples,
        evidence,
        calls=runner.calls,
        device_time=device_time,
        waited_for=runner.waiter.labels(),
        environment=environment,
        cache_flushed=runner.flush is not None,
        notes=tuple(notes),
        **fields,
    )


def _device_time(watched: Sequence[Watched]) -> tuple[float | None, str | None]:
    """The device's clock is believed only where the host's agrees with it."""
    timed = [seen for seen in watched if seen.device is not None]
    if not timed:
        return None, next((seen.no_device_time for seen in watched if seen.no_device_time), None)
    device = statistics.median(seen.device or 0.0 for seen in timed)
    total = statistics.median(seen.total for seen in timed)
    waited = min(seen.total - seen.launch for seen in timed)
    if device > 1.1 * total + WAKE_UP:
        return None, f"it read {duration(device, 2)} for a call that took {duration(total, 2)}"
    if device < waited / 2 - WAKE_UP and len(timed) > 1:
        return None, (
            f"it read {duration(device, 2)} where the host waited {duration(waited, 2)}, "
            "so some work ran on a stream that it does not cover"
        )
    return device, None
