"""`gpunb selftest`: traps with a known truth, set on each device in a process of its own."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpunb._analysis.units import count
from gpunb._backends import BACKENDS
from gpunb._backends.base import Device
from gpunb._backends.listing import list_devices, python_command
from gpunb._backends.names import resolve
from gpunb._selftest.rigs import rig_for
from gpunb._selftest.rigs.base import NotHere, Rig
from gpunb._selftest.traps import TRAPS

PATIENCE = 600  # seconds for one device, five times what it should need
_ROW = "  {:<17}{:<7}{:<38}{}"


def run_selftest(on: Sequence[str], traps: Sequence[str]) -> int:
    """Print a table for each device. The status is 0 if no trap was missed."""
    if unknown := [name for name in traps if name not in TRAPS]:
        print(f"gpunb: no trap is called {unknown[0]!r}: {', '.join(TRAPS)}.", file=sys.stderr)
        return 2
    found = [device for name in on for device in resolve(name)] if on else list_devices(BACKENDS)
    devices = list(dict.fromkeys(device for device in found if device.usable))
    failed = [device.name for device in devices if not _passes(device, traps)]
    tested = count(len(devices), "device")
    print(f"Missed on {', '.join(failed)}, of {tested}." if failed else f"No miss on {tested}.")
    return int(bool(failed))


def _passes(device: Device, traps: Sequence[str]) -> bool:
    print(device, flush=True)
    # The traps compile throwaway code, which should not land in the user's caches.
    with tempfile.TemporaryDirectory(prefix="gpunb-", ignore_cleanup_errors=True) as folder:
        caches = {k: v for b in BACKENDS for k, v in b.private_caches(Path(folder)).items()}
        command = [*python_command(__name__), device.name, device.backend, *traps]
        try:
            status = subprocess.run(command, env=os.environ | caches, timeout=PATIENCE).returncode
        except subprocess.TimeoutExpired:
            print(f"  Stopped: no end after {PATIENCE} s.\n")
            return False
    if status < 0:
        print(f"  The process crashed ({signal.strsignal(-status)}).\n")
    return status == 0


def spring(name: str, rig: Rig) -> tuple[str, str, str]:
    """One trap's verdict, its truth, and gpunb's answer."""
    gc.collect()  # what the last trap left behind
    try:
        outcome = TRAPS[name](rig).judge(rig)
    except NotHere as why:
        return "-", str(why), ""
    except Exception as error:
        return "MISS", "", f"{type(error).__name__}: {error}"
    return "ok" if outcome.right else "MISS", ", ".join(outcome.truth), ", ".join(outcome.answer)


def main() -> None:
    """The process for one device."""
    name, backend, *traps = sys.argv[1:]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    warnings.filterwarnings("ignore", "Non-empty compiler output")
    start, rig, verdicts = time.monotonic(), rig_for(Device(name, backend)), Counter[str]()
    print(_ROW.format("trap", "", "truth", "gpunb"))
    for trap in traps or TRAPS:
        row = spring(trap, rig)
        if row[0] == "MISS":  # a fault repeats, and a change in the machine's speed seldom does
            print(_ROW.format(trap, "again", *row[1:]).rstrip(), flush=True)
            row = spring(trap, rig)
        verdicts[row[0]] += 1
        print(_ROW.format(trap, *row).rstrip(), flush=True)
    print(
        f"  {verdicts['ok']} right or named, {verdicts['MISS']} missed, {verdicts['-']} not for "
        f"this device, in {time.monotonic() - start:.0f} s\n"
    )
    sys.exit(int(verdicts["MISS"] > 0))
