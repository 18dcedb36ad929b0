"""One file per runtime. To add one, subclass `Backend` and list it in `BACKENDS`."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import compress
from typing import Any

from gpunb._backends.base import Activity, Array, Backend, CompileLog, Lane, Setting
from gpunb._backends.cupy import CuPy
from gpunb._backends.host import Host
from gpunb._backends.jax import Jax
from gpunb._backends.opencl import OpenCL
from gpunb._backends.sycl import Sycl
from gpunb._backends.tools import when_imported
from gpunb._backends.torch import Torch
from gpunb._backends.triton import Triton

BACKENDS: list[Backend] = [Host(), Torch(), CuPy(), Jax(), Sycl(), OpenCL(), Triton()]


def loaded() -> list[Backend]:
    return [backend for backend in BACKENDS if backend.loaded()]


def find_lanes(*roots: object) -> list[Lane]:
    """Every queue and device that the user has started. `roots` hold on to more objects."""
    backends = loaded()
    queues = _instances([kind for backend in backends for kind in backend.queue_types()], roots)
    return [
        lane
        for backend in backends
        for lane in backend.lanes([q for q in queues if isinstance(q, backend.queue_types())])
    ]


def _instances(types: list[type], roots: Iterable[object]) -> list[Any]:
    if not types:
        return []
    for kind in types:  # the list grows as it is read, down to the last subclass
        types += kind.__subclasses__()
    wanted = set(types).__contains__
    objects = gc.get_objects()
    if gc.get_freeze_count() > FROZEN_AT_START:
        objects += _reachable([*roots, sys.modules.get("__main__")])
    return list(compress(objects, map(wanted, map(type, objects))))


# Some Python versions freeze a few hundred objects of their own.
FROZEN_AT_START = 1000
MOST_REACHED = 300_000


def _reachable(roots: list[object]) -> list[object]:
    """Objects near `roots`, breadth first: the collector does not list what is frozen."""
    found: dict[int, object] = {}
    while roots and len(found) < MOST_REACHED:
        new = {id(o): o for o in roots[:MOST_REACHED] if gc.is_tracked(o) and id(o) not in found}
        found |= new
        roots = gc.get_referents(*new.values())
    return list(found.values())


def lanes_of(values: Iterable[object]) -> Iterator[Lane]:
    backends = loaded()
    return (lane for value in values for backend in backends for lane in backend.lanes_of(value))


def as_array(value: object) -> Array | None:
    return next((array for backend in loaded() if (array := backend.array(value))), None)


def watch(activity: Activity, hooks: ExitStack) -> None:
    _attach(hooks, lambda backend: backend.watch(activity, hooks))


def listen(log: CompileLog, hooks: ExitStack) -> None:
    _attach(hooks, lambda backend: backend.listen(log, hooks))


def _attach(hooks: ExitStack, attach: Callable[[Backend], None]) -> None:
    """Attach to each runtime now, or as soon as the timed code imports it."""

    def carefully(backend: Backend) -> None:
        try:
            attach(backend)
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            # Hooks reach into a runtime's insides, which a release may rearrange. Waits do not.
            warnings.warn(
                f"gpunb cannot watch this release of {backend.module_name} ({error!r}). It still "
                "waits for its devices, but may miss launches, inner waits and compiles.",
                RuntimeWarning,
                stacklevel=1,
            )

    later = {}
    for backend in BACKENDS:
        if backend.loaded():
            carefully(backend)
        else:
            later[backend.module_name] = backend
    when_imported(hooks, later, lambda name: carefully(later[name]))


def environment(lanes: Iterable[Lane]) -> dict[str, Setting]:
    """Hardware, versions and settings. It holds no path, user name or host name."""
    found: dict[str, Setting] = {}
    for backend in loaded():
        found |= backend.environment()
        found |= {name: os.environ[name] for name in backend.variables if name in os.environ}
    for name, lane in {lane.device.name: lane for lane in lanes}.items():
        found |= {name: f"{lane.device.kind}: {lane.device.model}", **lane.environment()}
    return found
