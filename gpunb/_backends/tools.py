"""Helpers that several backends share."""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from gpunb._analysis.evidence import LaunchCost
from gpunb._backends.base import Activity


def replace(hooks: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `hooks` is closed."""
    if name in vars(owner):
        hooks.callback(setattr, owner, name, vars(owner)[name])
    else:
        hooks.callback(vars(owner).pop, name, None)
    setattr(owner, name, value)


def wrap(hooks: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of `owner.name` through `wrapper(original, ...)` until `hooks` is closed.

    Code may keep the hook (`from pyopencl import ...` in a timed cell), so it then goes inert.
    """
    if name not in vars(owner):
        return
    original, live = vars(owner)[name], [True]

    def hook(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *args, **kwargs) if live else original(*args, **kwargs)

    with suppress(TypeError):  # a compiled method may have None for a name
        functools.update_wrapper(hook, original)
    hooks.callback(live.clear)
    replace(hooks, owner, name, hook)


def count_sync(hooks: ExitStack, activity: Activity, owner: Any, name: str, label: str) -> None:
    def counted(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not activity.open:
            return original(*args, **kwargs)
        before = len(activity.syncs)
        result = original(*args, **kwargs)
        activity.syncs[before:] = [label]  # one wait may be built on another
        return result

    wrap(hooks, owner, name, counted)


def when_imported(hooks: ExitStack, modules: Collection[str], then: Callable[[str], None]) -> None:
    """Call `then` as soon as the timed code has imported one of `modules`, before it uses it."""

    def executed(original: Callable[[Any], None], module: Any) -> None:
        __tracebackhide__ = True
        original(module)
        then(module.__name__)

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
            if name not in modules:
                return None
            others = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next((s for f in others if (s := f.find_spec(name, path, target))), None)
            if spec is not None and isinstance(spec.loader, SourceFileLoader):
                hook = functools.partial(executed, spec.loader.exec_module)
                replace(hooks, spec.loader, "exec_module", hook)
            return spec

    finder = Finder()
    sys.meta_path.insert(0, finder)
    hooks.callback(sys.meta_path.remove, finder)


def measure_launch_cost(launch: Callable[[], object], wait: Callable[[], object]) -> LaunchCost:
    """Time an empty launch, alone and in a burst."""

    def burst(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return (time.perf_counter() - start) / launches

    burst(10)
    return LaunchCost(
        round_trip=statistics.median(burst(1) for _ in range(51)),
        each=statistics.median(burst(100) for _ in range(9)),
    )
