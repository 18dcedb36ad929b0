"""From a device's name to the runtime's own handle. With no name, the best device present."""

from __future__ import annotations

import functools
import os
import re
import warnings
from typing import Any

from gpunb._backends import BACKENDS, lanes_of
from gpunb._backends.base import Device
from gpunb._backends.listing import list_devices
from gpunb._backends.names import DeviceError, name_of, resolve

# By name, since devices are ranked before any runtime is started.
_BUILT_IN = re.compile(r"Intel\S* (U?HD|Iris|Graphics)|Radeon(\S*| \d+M) Graphics")


def best(devices: list[Device]) -> Device:
    """A GPU if there is one, and a card before one that is built into the processor. Among CPUs,
    PoCL: it is the one that comes with gpunb."""
    return max(
        devices, key=lambda d: (d.kind != "CPU", not _BUILT_IN.search(d.model), "PoCL" in d.model)
    )


def named(on: object) -> tuple[list[Device], Any]:
    """The devices that `on` may mean, and `on` itself if it is an OpenCL or SYCL queue."""
    devices = [lane.device for lane in lanes_of([on])]
    is_queue = bool(devices) and devices[0].backend in ("opencl", "sycl")
    return devices or resolve(name_of(on)), on if is_queue else None


def pick(backend: str, on: object) -> Device:
    if on is not None:
        if found := [device for device in resolve(name_of(on)) if device.backend == backend]:
            return best(found)
        raise DeviceError(f"{name_of(on)!r} is not a device of {backend}; see `gpunb.devices()`.")
    listed = list_devices([b for b in BACKENDS if b.name == backend])
    if usable := [device for device in listed if device.usable]:
        return best(usable)
    raise DeviceError(f"No {backend} device is usable: {listed[0].reason}. Cure: {listed[0].cure}")


def torch_device(on: object = None) -> Any:
    """The `torch.device` that `on` names, or else a GPU if torch has one, or else the CPU."""
    import torch

    if on is None:
        found = [d for d in list_devices([b for b in BACKENDS if b.name == "torch"]) if d.usable]
        return torch.device(found[0].name if found else "cpu")
    on_host = any(device.backend == "host" for device in resolve(name_of(on)))
    return torch.device("cpu" if on_host else pick("torch", on).name)


def opencl_queue(on: object = None) -> Any:
    """A profiling queue on the OpenCL device that `on` names, or else on the best one.

    Each device has one such queue, so what is built for it can be shared. A queue is given back.
    """
    import pyopencl as cl

    return on if isinstance(on, cl.CommandQueue) else _queue(pick("opencl", on).name)


@functools.cache
def _queue(name: str) -> Any:
    import pyopencl as cl

    platform, _, position = name.removeprefix("opencl:").partition(".")
    context = cl.Context([cl.get_platforms()[int(platform)].get_devices()[int(position or 0)]])
    _contexts.append(context)
    if "PYOPENCL_COMPILER_OUTPUT" not in os.environ:  # Intel's compiler reports every success
        warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


_contexts: list[Any] = []  # on Intel's runtime a queue does not keep its context alive


def handle_of(backend: str, device: Device) -> Any:
    """What a variant is given to put its work on."""
    if backend in ("torch", "opencl"):
        return torch_device(device) if backend == "torch" else _queue(device.name)
    index = int(device.name.partition(":")[2] or 0)
    if backend == "sycl":
        return _sycl_queue(index)
    if backend == "jax":
        import jax

        return list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))[index]
    if backend == "cupy":
        import cupy

        return cupy.cuda.Device(index)
    return None


@functools.cache
def _sycl_queue(index: int) -> Any:
    import dpctl

    return dpctl.SyclQueue(dpctl.get_devices()[index], property="enable_profiling")
