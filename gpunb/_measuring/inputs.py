"""Whether code changed its own input, and its time with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunb import _backends
from gpunb._analysis.evidence import Evidence, Mutation
from gpunb._analysis.outputs import Values
from gpunb._backends.base import Array
from gpunb._backends.reach import reachable

MOST_BYTES = 128 * 2**20  # copied before the first call; larger inputs are not followed
LEAST_BYTES, LEAST_ITEMS = 1024, 128  # anything smaller is a counter or a flag
CHANGE = 1.5  # in time
LEAST_CHANGE = 100e-6


class Inputs:
    """Copies of the arrays and lists that `fn` uses, as they were before its first call."""

    def __init__(self, fn: Callable[[], object]) -> None:
        self._fn = fn
        self._original = self._read(None)

    def _arrays(self) -> dict[str, Array]:
        found = {}
        for name, value in reachable(self._fn).items():
            array = _list(value) if type(value) is list else _backends.as_array(value)
            if array and array.write and array.nbytes >= LEAST_BYTES:
                found[name] = array
        return found

    def _read(self, names: Any) -> dict[str, Values]:
        copies, room = {}, MOST_BYTES
        for name, array in self._arrays().items():
            if (names is None or name in names) and array.nbytes <= room:
                try:
                    copies[name] = array.read()
                except Exception:  # a buffer that the host may not read is simply not followed
                    continue
                room -= array.nbytes
        return copies

    def mutation(self, e: Evidence, replay: Callable[[], float] | None) -> Mutation | None:
        """In-place work is ordinary. It is a finding only when the time follows the data.

        `replay` makes one more call, if more calls are allowed and all the data is on the host.
        """
        if not self._original or not (steady := e.shape.steady):
            return None
        first = e.first - sum(c.seconds for c in e.compiles if c.call == 1)
        early = float(np.median(e.later[: max(3, min(10, len(e.later) // 20))]))
        if not (_differ(first, steady) or _differ(early, steady) or e.shape.drift):
            return None
        now = self._read(self._original)
        changed = [name for name in now if not _same(self._original[name], now[name])]
        if not changed:
            return None
        if replay is not None:
            replay()
            again = self._read(changed)
            if all(name in again and _same(now[name], again[name]) for name in changed):
                return self._replayed({name: now[name] for name in changed}, replay)
        for name in changed:
            old, new = self._original[name].data, now[name].data
            moved = e.shape.drift is not None or _differ(early, steady)
            if moved and (old.shape != new.shape or _degenerate(new) > _degenerate(old) + 0.1):
                return Mutation(name, early, steady)
            if first > 2 * steady and _sorted_since(self._original[name], now[name]):
                return Mutation(name, first, steady)
        return Mutation(changed[0], early, steady) if steady > 3 * early else None

    def _replayed(self, settled: dict[str, Values], replay: Callable[[], float]) -> Mutation | None:
        """Calls no longer change the data, so the original can go back in for a call or two:
        the call that follows brings it to the same state again."""

        def write(contents: dict[str, Values]) -> None:
            arrays = self._arrays()
            for name in settled:
                if (put := arrays[name].write) is not None:
                    put(contents[name])

        before, after = [], []
        try:
            for _ in range(3):
                write(self._original)
                before.append(replay())
                write(settled)
                after.append(replay())
        except Exception:  # the code cannot take its original input a second time
            write(settled)
            replay()
            return None
        except BaseException:
            write(settled)
            raise
        if min(before) > max(after) or min(after) > max(before):
            found = Mutation(next(iter(settled)), float(np.median(before)), float(np.median(after)))
            return found if _differ(found.before, found.after) else None
        return None


def _list(items: list[Any]) -> Array | None:
    if len(items) < LEAST_ITEMS:
        return None

    def write(new: Values) -> None:
        items[:] = new.data.tolist()

    return Array(
        8 * len(items), lambda: Values(np.fromiter(items, object, len(items)), "list"), write
    )


def _differ(a: float, b: float) -> bool:
    return max(a, b) > CHANGE * min(a, b) and abs(a - b) > LEAST_CHANGE


def _same(a: Values, b: Values) -> bool:
    """Bit for bit; for a list, the very same objects."""
    return a.data.shape == b.data.shape and a.data.tobytes() == b.data.tobytes()


def _degenerate(data: Any) -> float:
    """The share of values that are NaN, infinite or denormal, which processors treat specially."""
    if data.dtype.kind != "f":
        return 0.0
    denormal = (data != 0) & (np.abs(data) < np.finfo(data.dtype).tiny)
    return float(np.mean(denormal | ~np.isfinite(data)))


def _sorted_since(old: Values, new: Values) -> bool:
    """Whether the same values now stand in another order."""
    if old.data.shape != new.data.shape:
        return False
    width = 4 if old.dtype == "bytes" else min(old.data.itemsize, 8)
    if old.data.nbytes % width or width not in (1, 2, 4, 8):
        return False
    a, b = (np.sort(np.frombuffer(v.data.tobytes(), f"u{width}")) for v in (old, new))
    return bool(np.array_equal(a, b))
