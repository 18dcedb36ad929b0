"""Imports here are lazy: the GPU tests must run where IPython and pyopencl are missing."""

import itertools
import os
import sys
from pathlib import Path

import pytest

import gpunb
from gpunb._measuring import clock as real_clock

os.environ.setdefault("MPLBACKEND", "agg")
ROOT = Path(__file__).parents[1]

try:
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
    settings.load_profile("seeded")
except ImportError:
    pass


class Clock:
    """Time passes only when a test spends it."""

    def __init__(self):
        self.time = 0.0

    def __call__(self):
        return self.time

    def spend(self, seconds):
        self.time += seconds

    def taking(self, *first, then, value=None):
        """A function whose calls take the `first` times, and after those `then`."""
        times = itertools.chain(first, itertools.repeat(then))

        def fn():
            fn.calls += 1
            took = next(times)
            self.spend(took(fn.calls) if callable(took) else took)
            return value

        fn.calls = 0
        return fn


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr(real_clock, "now", fake)
    return fake


@pytest.fixture(scope="session")
def usable():
    return [device for device in gpunb.devices() if device.usable]


@pytest.fixture(scope="session", params=["PoCL", "Intel"])
def opencl_name(request, usable):
    for device in usable:
        if device.backend == "opencl" and request.param in device.model:
            return device.name
    return pytest.skip(f"{request.param}'s OpenCL runtime is not usable here")


@pytest.fixture
def opencl(opencl_name):
    """The selftest's OpenCL rig: a context, two profiling queues and a kernel."""
    from gpunb._selftest.rigs.opencl import make

    return make(opencl_name)


@pytest.fixture(scope="session")
def samples_folder():
    folder = ROOT.parent / "shared" / "samples"
    return folder if folder.is_dir() else pytest.skip("other tools' sample files are not here")


@pytest.fixture(scope="module")
def kernel():
    from helpers import Kernel

    with Kernel() as running:
        running.run("%load_ext gpunb").check()
        yield running


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
