"""The list of devices, as a user sees it."""

from __future__ import annotations

from gpunb._backends import BACKENDS
from gpunb._backends.base import Device
from gpunb._backends.listing import list_devices
from gpunb._display.html import to_html
from gpunb._display.report import Report, Table
from gpunb._display.text import to_text


class Devices(tuple[Device, ...]):
    """A tuple of devices that shows as a table."""

    def _report(self) -> Report:
        usable = [device for device in self if device.usable]
        gpus = any(device.kind == "GPU" for device in usable)
        return Report(
            "Devices",
            "" if gpus else "no GPU is usable here",
            tables=[
                Table(["name", "kind", "model"], [[d.name, str(d.kind), d.model] for d in usable])
            ],
            notes=[not_usable(d) for d in self if not d.usable],
        )

    def __repr__(self) -> str:
        return to_text(self._report())

    def _repr_html_(self) -> str:
        return to_html(self._report())


def not_usable(device: Device) -> str:
    return f"Not usable: {device.name}. {device.reason}. Cure: {device.cure}"


def devices() -> Devices:
    """Every usable device, and for each runtime that has none, the reason and the cure.

    Runtimes that you have not started are asked in another process, which takes a few seconds.
    """
    return Devices(list_devices(BACKENDS, refresh=True))
