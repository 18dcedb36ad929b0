"""From what a user passes as `on=` to devices. Names forgive; a CPU never answers for a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpunb._backends import BACKENDS, lanes_of, loaded
from gpunb._backends.base import Backend, Device, Lane
from gpunb._backends.listing import list_devices

_SPELLINGS = {
    "host": "cpu",
    "hip": "rocm",
    "metal": "mps",
    "xla": "jax",
    **dict.fromkeys(("cl", "ocl", "pyopencl"), "opencl"),
    **dict.fromkeys(("dpctl", "dpnp", "oneapi", "level_zero"), "sycl"),
}
_TORCH_FAMILIES = ("cuda", "rocm", "xpu", "mps")


class DeviceError(ValueError):
    """`on=` names nothing that can be used."""


@dataclass(frozen=True)
class Selection:
    """Where the user says that the work runs: on any of these devices, or on these queues."""

    names: frozenset[str] = frozenset()
    lanes: tuple[Lane, ...] = ()

    def covers(self, lane: Lane) -> bool:
        if any(lane.key == own.key for own in self.lanes):
            return True
        return bool(self.names) and lane.device.name in self.names

    def __bool__(self) -> bool:
        return bool(self.names or self.lanes)

    def __str__(self) -> str:
        queues = {f"the given queue of {lane.device.name}" for lane in self.lanes}
        return " or ".join(sorted(self.names | queues))


def select(on: object) -> Selection:
    """Resolve a name, a device, a queue, or a list of them."""
    names: set[str] = set()
    lanes: list[Lane] = []
    for item in () if on is None else on if isinstance(on, list | tuple) else (on,):
        if own := list(lanes_of([item])):
            lanes += own
        else:
            names |= {device.name for device in resolve(name_of(item))} - {"cpu"}
    return Selection(frozenset(names), tuple(lanes))


def name_of(item: object) -> str:
    if isinstance(item, str | Device):
        return item if isinstance(item, str) else item.name
    for backend in loaded():
        if name := backend.name_of(item):
            return name
    raise DeviceError(
        f"`on` takes a queue, a stream, a device or a name, not {type(item).__name__}"
    )


def resolve(name: str) -> list[Device]:
    """The usable devices that `name` can mean. `gpu` means one GPU under each of its runtimes."""
    # TensorFlow writes /job:localhost/replica:0/task:0/device:GPU:0.
    text = re.sub(r"^.*/(device:)?|^device:", "", name.strip().lower())
    text = re.sub(r"^([a-z]+)[ _]?(\d+)$", r"\1:\2", text)
    words = [_SPELLINGS.get(word, word) for word in re.split(r"\s*:\s*", text)]
    family = "torch" if words[0] in _TORCH_FAMILIES else "host" if words[0] == "cpu" else words[0]
    own = [backend for backend in BACKENDS if backend.name == family]
    started = [backend for backend in BACKENDS if backend.started()]
    for backends in (own,) if own else (started, BACKENDS):
        if found := matching(words, list_devices(backends)):
            return found
    raise DeviceError(_no_such(name, own))


def matching(words: list[str], devices: Iterable[Device]) -> list[Device]:
    found = [device for device in devices if device.usable]
    index = words[-1] if len(words) > 1 and re.fullmatch(r"\d+(\.\d+)?", words[-1]) else None
    for word in words[:-1] if index else words:
        found = [device for device in found if _answers_to(device, word)]
    if index is None:
        return found
    if words[-2] not in ("cpu", "gpu"):
        return [d for d in found if d.name.partition(":")[2] == index.removesuffix(".0")]
    by_backend: dict[str, list[Device]] = {}
    for device in found:
        by_backend.setdefault(device.backend, []).append(device)
    return [d for own in by_backend.values() for i, d in enumerate(own) if str(i) == index]


def _answers_to(device: Device, word: str) -> bool:
    if word in ("cpu", "gpu", "accelerator"):
        return word == str(device.kind).lower()
    if word == "rocm":
        return device.model.endswith("ROCm")
    if word in ("amd", "nvidia", "apple"):  # a maker's name means its GPU
        return device.kind == "GPU" and word in device.model.lower()
    return word in (device.name.partition(":")[0], device.backend) or (
        word == "pocl" and "PoCL" in device.model
    )


def _no_such(name: str, own: list[Backend]) -> str:
    devices = list_devices(BACKENDS)
    usable = ", ".join(str(device) for device in devices if device.usable)
    backends = [backend.name for backend in own] or ["torch"] * ("gpu" in name.lower())
    why = "".join(
        f" {device.reason}: {device.cure}."
        for device in devices
        if not device.usable and device.backend in backends
    )
    return f"No usable device is called {name!r}. This machine has {usable}.{why}"
