"""Recognising code that only promises work, or does none."""

from __future__ import annotations

import dis
import functools
import inspect
import math
from collections.abc import Callable
from types import FunctionType

_INERT = (
    *("LOAD_", "STORE_NAME", "STORE_FAST", "STORE_GLOBAL", "RETURN_VALUE", "RETURN_CONST", "NOP"),
    *("RESUME", "POP_TOP", "COPY", "MAKE_", "SET_FUNCTION", "BUILD_TUPLE", "EXTENDED_ARG"),
)
_LAZY_BUILTINS = (map, filter, zip, enumerate)

# Code that takes longer than this has done something, whatever it returns.
LONGEST_LAZY = 200e-6
LONGEST_WRAPPING = 2e-3


def no_work(fn: Callable[[], object], output: object) -> Callable[[float], str | None]:
    """Judge by the code and its first output, which is not kept. The answer, given the time of
    a call, is why that is not the time of any work, or `None`."""
    reason, longest = _judge(fn, output)
    return lambda seconds: reason if seconds < longest else None


def _judge(fn: Callable[[], object], output: object) -> tuple[str | None, float]:
    kind = type(output)
    if isinstance(fn, FunctionType):
        steps = [
            i.opname for part in getattr(fn, "parts", (fn,)) for i in dis.get_instructions(part)
        ]
        if all(step.startswith(_INERT) for step in steps):
            if "MAKE_FUNCTION" in steps or callable(output):
                return "the code names a function and never calls it", LONGEST_WRAPPING
            if "LOAD_ATTR" not in steps:  # an attribute may be a property that computes
                return "the code is a constant or a name, and computes nothing", math.inf
    if inspect.isroutine(output) or kind is functools.partial or kind.__name__ == "PjitFunction":
        return "the code returns a function and never calls it", LONGEST_WRAPPING
    if kind.__name__ == "Tensor" and getattr(output, "is_meta", False):
        return "the result is on torch's meta device, which computes nothing", math.inf
    lazy = f"the result is a lazy {kind.__name__}, and nothing has run it"
    if kind.__name__ in ("LazyFrame", "coroutine") or hasattr(kind, "__dask_graph__"):
        return lazy, math.inf
    if inspect.isgenerator(output) or kind in _LAZY_BUILTINS or kind.__module__ == "itertools":
        return lazy, LONGEST_LAZY
    return None, 0.0
