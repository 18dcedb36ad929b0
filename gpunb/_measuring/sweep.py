"""Comparing variants at every point of a grid."""

from __future__ import annotations

import inspect
import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gpunb._backends.base import Device
from gpunb._backends.names import select
from gpunb._display.privacy import anonymous
from gpunb._display.progress import Progress
from gpunb._measuring.checking import Check, Checker
from gpunb._measuring.compare import Contest, NothingLeft, Pausing, check_variants, finish
from gpunb._measuring.measure import Options, explain
from gpunb._measuring.sampler import Plan
from gpunb._results.comparison import Comparison
from gpunb._results.sweep import MEASURED_COLUMNS, Coordinate, Failure, Point, Sweep

BUDGET = 0.4  # per point
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(host.?)?memory|can.?t allocate memory|ALLOCATION_FAILURE|RESOURCE_EXHAUSTED"
    r"|INVALID_BUFFER_SIZE|USMAllocationError|bad_alloc",
    re.IGNORECASE,
)

Amount = Callable[..., float] | float | None
Failed = Callable[[str, Exception], None]


def sweep(
    make: Callable[..., Mapping[str, Callable[[], object]]],
    axes: Mapping[str, Iterable[Any]],
    *,
    budget: float | None = None,
    calls: int | None = None,
    check: Check = True,
    operations: Amount = None,
    bytes: Amount = None,
    on: object = None,
    flush_cache: bool = False,
) -> Sweep:
    """Compare the variants that `make(**point)` returns at each combination of the axes' values.

    `make` is not timed, and `budget` is per point. `operations` and `bytes` are what one call does
    and moves, as numbers or functions of the point; they give rates. A point or variant that
    fails is recorded, and the rest go on. After an interrupt, the points so far are returned.
    """
    __tracebackhide__ = True
    grid = grid_of(make, axes)
    options = Options(Plan(calls, budget, BUDGET), on, None, flush_cache, progress=False)
    select(on), Checker([], check, None)  # a wrong argument is an error, not a failed point
    amounts = [(_amount(operations, at, "operations"), _amount(bytes, at, "bytes")) for at in grid]

    def contest(at: dict[str, Any], failed: Failed) -> Pausing[Comparison]:
        variants = make(**at)
        try:
            check_variants(variants, least=1)
        except (TypeError, ValueError) as error:
            raise _Misuse from error
        return Contest(variants, options, check, None, failed).pausing()

    return finish(sweeping(grid, contest, Progress(), amounts))


class _Misuse(Exception):
    """Its cause is an error in how `sweep` was called, and not a point that failed."""


def sweeping(
    grid: Sequence[dict[str, Any]],
    contest: Callable[[dict[str, Any], Failed], Pausing[Comparison]],
    progress: Progress,
    amounts: Sequence[tuple[float | None, float | None]] = (),
) -> Pausing[Sweep]:
    __tracebackhide__ = True
    axes, points = tuple(grid[0]), list[Point]()
    try:
        for i, at in enumerate(grid):
            coordinates = {axis: _coordinate(value) for axis, value in at.items()}
            where = ", ".join(f"{axis} = {value}" for axis, value in coordinates.items())
            progress.show(f"point {i + 1} of {len(grid)}: {where}", i / len(grid))
            comparison, failures = yield from _attempt(partial(contest, at))
            amount = amounts[i] if amounts else (None, None)
            points.append(Point(coordinates, comparison, failures, *amount))
    except KeyboardInterrupt:
        pass  # the caller's `result = sweep(...)` must complete, or the work would be lost
    except BaseException as error:
        explain(error, None, Sweep(axes=axes, points=tuple(points), complete=False))
        raise
    finally:
        progress.close()
    return Sweep(axes=axes, points=tuple(points), complete=len(points) == len(grid))


def _attempt(
    contest: Callable[[Failed], Pausing[Comparison]],
) -> Pausing[tuple[Comparison | None, tuple[Failure, ...]]]:
    __tracebackhide__ = True
    failures: list[Failure] = []
    comparison = None

    def failed(variant: str | None, error: Exception) -> None:
        failures.append(failure_of(variant, error))

    try:
        comparison = yield from contest(failed)
    except NothingLeft:
        pass
    except _Misuse as misuse:
        raise misuse.__cause__ or misuse from None
    except Exception as error:  # in `make`, in the check, or in copying an output for it
        failed(None, error)
    return comparison, tuple(failures)


def failure_of(variant: str | None, error: Exception) -> Failure:
    """Only the text is kept: the traceback would hold on to the memory that ran out."""
    message = anonymous(f"{type(error).__name__}: {error}")
    no_memory = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(message))
    return Failure(variant, no_memory, message)


def grid_of(make: object, axes: object) -> list[dict[str, Any]]:
    if not isinstance(axes, Mapping) or not axes:
        raise TypeError("`axes` is a dict of name to values, such as {'n': [64, 256, 1024]}.")
    values = {}
    for axis, given in axes.items():
        if not isinstance(axis, str) or axis in MEASURED_COLUMNS:
            raise ValueError(
                f"An axis cannot be called {axis!r}: names are strings, and not a result's column."
            )
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise TypeError(f"The axis {axis!r} needs a list of values, not {given!r}.")
        values[axis] = given.tolist() if hasattr(given, "tolist") else list(given)
        if not values[axis]:
            raise ValueError(f"The axis {axis!r} has no values.")
    if not callable(make):
        raise TypeError(f"`make` must be a function of the axes, not {type(make).__name__}.")
    try:
        with suppress(ValueError):  # it has no signature to check
            inspect.signature(make).bind(**values)
    except TypeError as error:
        raise TypeError(f"`make` does not take the axes {list(values)}: {error}.") from None
    return [dict(zip(values, at, strict=True)) for at in itertools.product(*values.values())]


def _amount(amount: Amount, at: dict[str, Any], name: str) -> float | None:
    value = amount(**at) if callable(amount) else amount
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"`{name}` must give a number of 0 or more, not {value!r}.")
    return None if value is None else float(value)


def _coordinate(value: object) -> Coordinate:
    """What a table and a saved file show for an axis's value."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return (
        value.name if isinstance(value, Device) else getattr(value, "__name__", None) or str(value)
    )
