"""One rig per runtime. A runtime is imported only when its device is tested."""

from __future__ import annotations

import importlib

from gpunb._backends.base import Device
from gpunb._selftest.rigs.base import Rig


def rig_for(device: Device) -> Rig:
    rig: Rig = importlib.import_module(f"{__name__}.{device.backend}").make(device.name)
    return rig
