"""Timing a loop that the user runs, once and unchanged."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from gpunb._backends.names import select
from gpunb._measuring.recorder import Recorder
from gpunb._measuring.tally import loop_timing
from gpunb._results.loop import LoopTiming

T = TypeVar("T")
P = ParamSpec("P")


class _Running(threading.local):
    def __init__(self) -> None:
        self.loops: list[Recorder] = []
        self.phases: list[Recorder | None] = []


_running = _Running()
if hasattr(os, "register_at_fork"):  # a DataLoader's worker must not wait for our devices
    os.register_at_fork(after_in_child=lambda: _running.loops.clear())


class Steps(Generic[T]):
    """Yields what the wrapped iterable yields. Each pass over it is an epoch."""

    def __init__(self, iterable: Iterable[T], recorder: Recorder) -> None:
        self._iterable, self._recorder = iterable, recorder

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __iter__(self) -> Iterator[T]:
        __tracebackhide__ = True
        recorder, loops = self._recorder, _running.loops
        epoch = recorder.begin_epoch()
        loops.append(recorder)
        try:
            for item in self._iterable:
                if recorder.epoch is epoch:
                    recorder.begin_body()
                yield item
                del item
                if recorder.epoch is epoch:  # unless a later pass has taken over
                    recorder.end_step()
            recorder.end_epoch(epoch, complete=True)
        finally:
            if recorder in loops:
                loops.remove(recorder)
            recorder.end_epoch(epoch, complete=False)

    @property
    def result(self) -> LoopTiming:
        """The timing of the steps so far."""
        return loop_timing(self._recorder)

    def __repr__(self) -> str:
        return repr(self.result) if self._recorder.steps else "<gpunb.steps: no step has run yet>"

    def _repr_html_(self) -> str | None:
        return self.result._repr_html_() if self._recorder.steps else None


def steps(
    iterable: Iterable[T],
    *,
    sync: Literal["phase", "step"] = "phase",
    on: object = None,
    name: str | None = None,
    progress: bool = True,
) -> Steps[T]:
    """Wrap a DataLoader or any iterable to time the loop over it; then read `.result`.

    With `sync="phase"` the device is waited for at each phase's edges, so that each phase is
    charged its own work. With `sync="step"` it is waited for once a step, which keeps the overlap
    within a step, and phases show only the host's time.
    """
    if sync not in ("phase", "step"):
        raise ValueError(f'`sync` is "phase" or "step", not {sync!r}.')
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"`steps` wraps something to loop over, not {type(iterable).__name__}.")
    try:
        length: int | None = len(iterable)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        length = None
    name = None if name is None else str(name)
    return Steps(iterable, Recorder(select(on), iterable, sync, name, length, progress))


class phase:
    """Name a part of a step: `with phase("forward"):`, or `@phase("forward")` on a function.

    Phases may nest and repeat. Outside a loop over `steps`, this does nothing.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        if type(name) is not str or not name:
            raise TypeError(f"A phase needs a name, such as phase('forward'), not {name!r}.")
        self._name = name

    def __enter__(self) -> None:
        running = _running
        recorder = running.loops[-1] if running.loops else None
        running.phases.append(recorder)
        if recorder is not None:
            recorder.begin_phase(self._name)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        at: TracebackType | None,
    ) -> None:
        if (recorder := _running.phases.pop()) is not None:
            recorder.end_phase(failed=kind is not None)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return timed
