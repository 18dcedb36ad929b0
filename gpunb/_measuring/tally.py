"""From a loop's record to a `LoopTiming`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpunb._analysis.evidence import Evidence
from gpunb._analysis.intervals import median_interval
from gpunb._analysis.ratios import separate_ratio
from gpunb._analysis.series import Shape
from gpunb._analysis.units import count, duration, percent
from gpunb._measuring import verdict
from gpunb._measuring.recorder import Column, Recorder
from gpunb._results.loop import DATA, STEP, Epoch, LoopTiming
from gpunb._results.samples import EPOCH_START, FIRST, STEADY, WARMUP, Samples
from gpunb._results.timing import Timing, split_stages, timing_of

LEAST_LATER_STEPS = 5  # with fewer after the first epoch, that epoch has to serve as well
LEAST_CONTROLS = 3


def loop_timing(recorder: Recorder) -> LoopTiming:
    n, waiter = recorder.steps, recorder.waiter
    if n == 0:
        raise ValueError("No step has run yet: loop over this object first, then read `.result`.")
    epochs = list(recorder.epochs)
    if (running := recorder.epoch) and n > running.first_step:
        epochs.append(Epoch(n - running.first_step, running.seconds, running.start, None))
    samples, evidence = split_stages(_samples(recorder, recorder.step, _stages(recorder, epochs)))
    stage, labels = samples._stage, waiter.labels()
    shared = {"waited_for": labels, "environment": verdict.environment_of(waiter)}
    steady_total = float(samples._total.sum(where=stage == STEADY, dtype=np.float64))
    parts, shares, ran_in = {}, {}, {}
    for column in (*_tree(recorder.data), *list(_tree(recorder.step))[1:], recorder.other):
        steps = np.array(column.steps) if column.steps else None
        if steps is not None and len(steps := steps[steps < n]) < n:
            ran_in[column.path] = tuple((steps + 1).tolist())
        own = stage if column.path not in ran_in else stage[steps]
        if len(own) == 0 or not column.times:
            ran_in.pop(column.path, None)
            continue
        parts[column.path] = _part(_samples(recorder, column, own), column.path, shared)
        if steady_total:
            times = parts[column.path].samples._total
            shares[column.path] = (
                float(times.sum(where=own == STEADY, dtype=np.float64)) / steady_total
            )
    evidence = dataclasses.replace(
        evidence,
        noun="step",
        launch=samples._median("launch", STEADY) if labels else None,
        idle_wait=waiter.idle_wait * (1 + 2 * len(parts)),
        compiles=tuple(recorder.compiles),
        syncs=recorder.syncs,
        growth=recorder.gauges.growth(n),
        **_data_share(shares, epochs, steady_total, evidence),
    )
    with suppress(Exception):  # the loop may have ended in a device's error
        launches = verdict.launches_of(
            waiter, recorder.launches, recorder.operators, evidence.shape.steady
        )
        evidence = dataclasses.replace(evidence, launches=launches)
    evidence = dataclasses.replace(evidence, no_work=verdict.unused_device(waiter, evidence))
    step = timing_of(samples, evidence, name=None, **shared)
    cost, notes = _sync_cost(recorder, samples) if labels and recorder.step.children else (None, [])
    return LoopTiming(
        name=recorder.name,
        timings={STEP: step, **parts},
        shares=shares,
        ran_in=ran_in,
        epochs=tuple(epochs),
        length=recorder.length,
        findings=step.findings,
        sync=recorder.sync,
        sync_cost=cost,
        notes=(*notes, *verdict.throttling(step.environment)),
    )


def _tree(column: Column) -> Iterator[Column]:
    yield column
    for child in column.children.values():
        yield from _tree(child)


def _stages(recorder: Recorder, epochs: list[Epoch]) -> Any:
    stage = np.array(recorder.stages)
    if not (stage == STEADY).any():  # every epoch has a single step
        stage[stage == EPOCH_START] = STEADY
    first, later = stage[: epochs[0].steps], stage[epochs[0].steps :]
    if np.count_nonzero(later == STEADY) >= LEAST_LATER_STEPS:
        first[first == STEADY] = WARMUP
    return stage


def _samples(recorder: Recorder, column: Column, stage: Any) -> Samples:
    total = np.array(column.times)[: len(stage)]
    if not column.waits or not recorder.waiter.labels():
        return Samples(stage, total)
    launch = total.copy()
    waits = np.array(column.waits)[: len(stage)]
    launch[: len(waits)] -= waits
    return Samples(stage, total, launch=np.maximum(launch, 0))


def _part(samples: Samples, name: str, shared: dict[str, Any]) -> Timing:
    """A part shares the steps' stages, so that all parts describe the same steps."""
    stage = samples._stage
    if stage[0] != FIRST:
        stage = np.concatenate([[FIRST], stage[1:]]).astype(np.uint8)
        samples = Samples(**samples._columns() | {"stage": stage})
    times = samples._total[stage == STEADY]
    shape = Shape(0, float(np.median(times)) if len(times) else None, median_interval(times), None)
    evidence = Evidence(float(samples._total[0]), times, shape, noun="step")
    return timing_of(samples, evidence, name=name, **shared)


def _data_share(
    shares: dict[str, float], epochs: list[Epoch], steady_total: float, evidence: Evidence
) -> dict[str, Any]:
    """Later epochs' starts and ends are waits for data too, and every epoch pays them."""
    if DATA not in shares:
        return {}
    later = [epoch for epoch in epochs[1:] if epoch.end is not None]
    edges = sum((epoch.start or 0.0) + (epoch.end or 0.0) for epoch in later)
    in_steps = shares[DATA] * steady_total
    if (in_steps + edges) / max(len(evidence.steady_times), 1) < 20e-6:  # that is Python's `for`
        return {}
    whole = sum(epoch.seconds for epoch in later)
    edge_share = edges / whole if whole else 0.0
    return {
        "data_share": edge_share + shares[DATA] * (1 - edge_share),
        "epoch_edges": edges / len(later) if edge_share > shares[DATA] else None,
    }


def _sync_cost(recorder: Recorder, samples: Samples) -> tuple[float | None, list[str]]:
    """Steps that waited at every phase, against the control steps among them that did not."""
    if recorder.sync == "step":
        return None, ["Phases show the host's time only; the wait for the device is in `other`."]
    offer = '`steps(..., sync="step")` waits once a step.'
    steady = samples._stage == STEADY
    controls = np.array(recorder.controls)
    controls = controls[controls >= np.argmax(steady)]
    if len(controls) < LEAST_CONTROLS or not steady.any():
        return None, [
            f"Waiting at each phase removes overlap; too few steps ran to tell its cost. {offer}"
        ]
    synced, free = samples._total[steady], samples._total[controls]
    cost = float(np.median(synced)) - float(np.median(free))
    against = f"against {count(len(controls), 'step')} that waited only at the end"
    if separate_ratio(free, synced, 1.0).is_faster:
        share = percent(cost / float(np.median(synced)))
        return cost, [
            f"Waiting at each phase cost {duration(cost, 2)} a step ({share}), {against}. {offer}"
        ]
    return max(cost, 0.0), [f"Waiting at each phase cost nothing measurable, {against}. {offer}"]
