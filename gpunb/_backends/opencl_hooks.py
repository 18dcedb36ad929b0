"""Watching pyopencl's launches, transfers and waits for the length of one call."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gpunb._analysis.spans import Span
from gpunb._backends.base import Activity, Depth, Lane, Unknown
from gpunb._backends.tools import wrap

NO_PROFILING = "the queue needs `properties=cl.command_queue_properties.PROFILING_ENABLE`"
_LAUNCH = "enqueue_nd_range_kernel"
_TRANSFERS = {
    **dict.fromkeys(("_enqueue_read_buffer", "_enqueue_read_buffer_rect"), "device to host"),
    **dict.fromkeys(("_enqueue_write_buffer", "_enqueue_write_buffer_rect"), "host to device"),
    **dict.fromkeys(("_enqueue_copy_buffer", "_enqueue_copy_buffer_rect"), "device to device"),
    **dict.fromkeys(("_enqueue_fill_buffer", "_enqueue_svm_memfill"), "fill"),
    **dict.fromkeys(("enqueue_map_buffer", "enqueue_map_image"), "map"),
    "_enqueue_read_image": "device to host",
    "_enqueue_write_image": "host to device",
    "_enqueue_svm_memcpy": "shared memory copy",
}


@dataclass(frozen=True, slots=True)
class _Command:
    lane: Lane
    is_kernel: bool
    name: str
    event: Any
    called: float
    returned: float
    nbytes: int | None


def event_times(cl: Any, event: Any) -> tuple[int, int, int]:
    """When a command was queued, started and ended, in the device's nanoseconds."""
    try:
        times = event.profile.queued, event.profile.start, event.profile.end
    except cl.Error:
        raise Unknown("the driver gives no event times") from None
    if not 0 < times[1] <= times[2]:
        raise Unknown("the driver's event times are zero or run backwards")
    return times


def watch_commands(
    cl: Any, lane_for: Callable[[Any], Lane], activity: Activity, hooks: ExitStack
) -> None:
    lanes: dict[int, Lane] = {}
    commands: list[_Command] = []
    profiling = activity.depth == Depth.PROFILE

    def blocked(label: str, start: float) -> None:
        now = time.perf_counter()
        activity.syncs.append(label)
        activity.blocked.append(now - start)
        if profiling:
            activity.spans.append(Span("wait", "host", label, start, now))

    def enqueued(function: str) -> Callable[..., Any]:
        def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            called = time.perf_counter()
            result = original(*args, **kwargs)
            if not activity.open:
                return result
            queue = args[0] if args else kwargs["queue"]
            if (lane := lanes.get(queue.int_ptr)) is None:
                lane = lanes[queue.int_ptr] = lane_for(queue)
                activity.lanes[lane.key] = lane
            event = result[1] if isinstance(result, tuple) else result
            activity.events.setdefault(lane.key, []).append(event)
            name = _TRANSFERS.get(function, "")
            if not name:
                activity.launches[lane.key] += 1
            elif name in ("device to host", "map") and kwargs.get("is_blocking", True):
                blocked("a blocking read", called)
            if profiling:
                label = name or (args[1] if len(args) > 1 else kwargs["kernel"]).function_name
                nbytes = _bytes_moved(function, args, kwargs)
                now = time.perf_counter()
                commands.append(_Command(lane, not name, label, event, called, now, nbytes))
            return result

        return hook

    def waited(label: str) -> Callable[..., Any]:
        def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            start = time.perf_counter()
            result = original(*args, **kwargs)
            # pyopencl.array retires an array's oldest events by waiting for them.
            if activity.open and sys._getframe(2).f_code.co_name != "add_event":
                blocked(label, start)
            return result

        return hook

    for owner in (cl, cl._cl):
        for function in (_LAUNCH, *_TRANSFERS):
            wrap(hooks, owner, function, enqueued(function))
        wrap(hooks, owner, "wait_for_events", waited("`wait_for_events()`"))
    wrap(hooks, cl.CommandQueue, "finish", waited("`queue.finish()`"))
    wrap(hooks, cl.Event, "wait", waited("`event.wait()`"))
    if profiling:
        _watch_buffers(cl, activity, hooks)
        hooks.callback(_record_spans, cl, commands, activity)


def _bytes_moved(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    if function in ("_enqueue_read_buffer", "_enqueue_write_buffer"):
        return memoryview(args[2]).nbytes
    if function == "_enqueue_copy_buffer":
        asked = int(kwargs.get("byte_count", -1))
        return asked if asked >= 0 else int(min(args[1].size, args[2].size))
    return int(args[4]) if function == "_enqueue_fill_buffer" else None


def _watch_buffers(cl: Any, activity: Activity, hooks: ExitStack) -> None:
    """OpenCL reports no allocations, so count each buffer from its first launch to its last."""
    uses: dict[tuple[int, int], list[int]] = {}
    launches = itertools.count()

    def launched(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        now = next(launches)
        for arg in args:
            memory = getattr(arg, "base_data", arg)
            if isinstance(memory, cl.MemoryObjectHolder):
                uses.setdefault((memory.int_ptr, memory.size), [now, now])[1] = now
        return original(*args, **kwargs)

    def record() -> None:
        changes = [(first, nbytes) for (_, nbytes), (first, _) in uses.items()]
        changes += [(last + 1, -nbytes) for (_, nbytes), (_, last) in uses.items()]
        if changes:
            activity.peak_memory = max(itertools.accumulate(n for _, n in sorted(changes)))
            activity.notes.append(
                "OpenCL reports no allocations: its peak counts each buffer from the first "
                "launch that uses it to the last."
            )

    wrap(hooks, cl.Kernel, "__call__", launched)
    hooks.callback(record)


def _record_spans(cl: Any, commands: list[_Command], activity: Activity) -> None:
    by_lane: dict[Lane, list[_Command]] = {}
    for command in commands:
        by_lane.setdefault(command.lane, []).append(command)
    for number, (lane, own) in enumerate(by_lane.items(), 1):
        activity.spans += [
            Span(
                "launch" if c.is_kernel else "call", "host", c.name, c.called, c.returned, c.nbytes
            )
            for c in own
        ]
        try:
            lane.device_time(None, None, activity)
        except Unknown as why:
            activity.notes.append(f"No kernel times on {lane.device.name}: {why}.")
            continue
        times = [event_times(cl, command.event) for command in own]
        # No command is queued before it is called for, which ties the two clocks together.
        offset = max(c.called - t[0] * 1e-9 for c, t in zip(own, times, strict=True))
        place = lane.device.name + (f" queue {number}" if len(by_lane) > 1 else "")
        for c, (_, start, end) in zip(own, times, strict=True):
            began, ended = start * 1e-9 + offset, end * 1e-9 + offset
            kind = "kernel" if c.is_kernel else "transfer"
            activity.spans.append(Span(kind, place, c.name, began, ended, c.nbytes))  # type: ignore[arg-type]
