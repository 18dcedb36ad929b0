"""The measured roofs beside clpeak's best figures for the same driver."""

import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import gpunb
from common import arguments, row, table
from gpunb.workloads import opencl_queue
from gpunb.workloads.roofline import roofline


def clpeak(device):
    """Its best bytes and operations a second. Drivers that came with pip are not registered
    with the system, so each one that this process has loaded is tried."""
    platform = opencl_queue(device).device.platform.name
    loaded = re.findall(r"/\S*lib(?:pocl|intelocl)[-.]\S*", Path("/proc/self/maps").read_text())
    for driver in dict.fromkeys([*loaded, ""]):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("OCL_ICD")}
        environment |= {"OCL_ICD_VENDORS": driver} if driver else {}
        command = ["clpeak", "--global-bandwidth", "--compute-sp"]
        printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
        own = printed.partition(f"Platform: {platform}")[2]
        if len(speeds := re.findall(r"float\d* *: ([\d.]+)", own)[:10]) == 10:
            return [1e9 * max(map(float, half)) for half in (speeds[:5], speeds[5:])]
    raise SystemExit(f"clpeak does not find {device}")


def main():
    given = arguments(__doc__, runs=3)
    if not shutil.which("clpeak"):
        return print("clpeak is not installed: apt-get install clpeak")
    table("device", "roof", "gpunb", "clpeak", "gpunb over clpeak")
    for device in gpunb.devices():
        if (
            device.usable
            and device.backend == "opencl"
            and device.name in (given.on or device.name)
        ):
            runs = [(roofline(device), clpeak(device)) for _ in range(given.runs)]
            for i, (roof, unit) in enumerate([("bandwidth", "GB/s"), ("compute", "GFLOP/s")]):
                ours = statistics.median(getattr(own, roof) for own, _ in runs)
                theirs = statistics.median(peak[i] for _, peak in runs)
                speeds = (f"{speed / 1e9:.1f} {unit}" for speed in (ours, theirs))
                row(device.model, roof, *speeds, f"{ours / theirs:.0%}")
    return None


if __name__ == "__main__":
    main()
