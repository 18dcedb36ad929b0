"""The torch backend on two simulated GPUs. This checks gpunb's logic, not torch's or a driver's."""

from types import SimpleNamespace

import pytest

import gpunb
from gpunb._backends import nvidia
from gpunb._backends import torch as backend
from gpunb._measuring.verdict import throttling
from helpers import codes

torch = pytest.importorskip("torch")
LAUNCH = 1e-5


class Gpus:
    def __init__(self, clock):
        self.clock, self.started, self.synced = clock, {0, 1}, set()
        self.busy = {}  # until when, by device and stream
        self.allocations = [0, 0, 0]

    def launch(self, device, seconds, stream=0, allocates=True):
        self.clock.spend(LAUNCH)
        self.allocations[device] += allocates
        self.busy[device, stream] = self.end(device, stream) + seconds

    def end(self, device, stream):
        return max(self.busy.get((device, stream), 0), self.clock.time)

    def synchronize(self, device):
        self.synced.add(device)
        self.clock.time = max(self.end(device, stream) for stream in (0, 1))


@pytest.fixture
def gpus(clock, monkeypatch):
    machine = Gpus(clock)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = machine.end(*stream)

        def elapsed_time(self, end):
            return (end.at - self.at) * 1e3

    api = {
        "is_initialized": lambda: True,
        "device_count": lambda: 3,
        "synchronize": machine.synchronize,
        "get_device_name": lambda i: "Simulated",
        "get_device_properties": lambda i: SimpleNamespace(),
        "current_stream": lambda i: (i, 0),
        "memory_allocated": lambda i: 0,
        "memory_stats": lambda i: {"allocation.all.allocated": machine.allocations[i]},
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
        "Event": Event,
    }
    for name, value in api.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(
        torch._C, "_cuda_hasPrimaryContext", machine.started.__contains__, raising=False
    )
    yield machine
    backend._describe.cache_clear()


def test_all_the_figures_of_one_kernel(gpus):
    timing = gpunb.measure(lambda: gpus.launch(1, 0.002))
    assert (timing.first, timing.steady) == pytest.approx((0.002 + LAUNCH,) * 2)
    assert (timing.launch_time, timing.device_time) == pytest.approx((LAUNCH, 0.002), rel=0.01)
    assert timing.pipelined == pytest.approx(0.002, rel=0.001)
    assert timing.waited_for == ("cuda:1 (GPU: Simulated)",)
    assert codes(timing) == ["async"]
    assert "200×" in timing.findings[0].message
    assert 2 not in gpus.synced  # the user has not started it
    assert "cudnn.benchmark" in timing.environment


def test_both_devices_are_waited_for(gpus):
    timing = gpunb.measure(lambda: (gpus.launch(1, 0.004), gpus.launch(0, 0.001)))
    assert timing.steady == pytest.approx(0.004, rel=0.01)
    assert len(timing.waited_for) == 2


def test_work_that_allocates_nothing_is_found_by_its_wait(gpus):
    timing = gpunb.measure(lambda: gpus.launch(0, 0.001, allocates=False))
    assert (timing.first, timing.steady) == pytest.approx((0.001, 0.001), rel=0.02)
    assert timing.waited_for == ("cuda:0 (GPU: Simulated)",)


def test_events_on_the_wrong_stream_are_not_believed(gpus):
    timing = gpunb.measure(lambda: gpus.launch(0, 0.002, stream=1))
    assert timing.steady == pytest.approx(0.002, rel=0.01)
    assert timing.device_time is None
    assert "stream that it does not cover" in timing.notes[0]


def test_a_ranking_that_flips_without_sync(gpus):
    """The figures of warp-rnnt's thread: 1.76 ms to return and 15.8 to end, against 6.1."""

    def new():
        gpus.clock.spend(0.00176)
        gpus.launch(0, 0.01406)

    def baseline():
        gpus.launch(0, 0.0061)
        torch.cuda.synchronize(0)

    result = gpunb.compare({"new": new, "baseline": baseline})
    assert result.winner == "baseline"
    assert codes(result) == ["ranking-flips", "hidden-sync"]


def test_phases_are_charged_their_own_work_and_the_cost_of_that_is_told(gpus):
    def run(sync):
        loop = gpunb.steps(range(60), sync=sync)
        for _ in loop:
            with gpunb.phase("device"):
                gpus.launch(0, 0.004)
            with gpunb.phase("host"):
                gpus.clock.spend(0.003)
        return loop.result

    phases, whole = run("phase"), run("step")
    assert phases.timings["device"].steady == pytest.approx(0.004, rel=0.01)
    assert phases.timings["step"].steady == pytest.approx(0.007, rel=0.01)
    assert phases.sync_cost == pytest.approx(0.003, rel=0.01)
    assert whole.timings["step"].steady == pytest.approx(0.004, rel=0.01)
    assert whole.sync_cost is None


def test_throttling_and_company_are_read_and_said():
    state = nvidia.parse_state("cuda:0", "550.54, 1100, 1980, 88, 0x0000000000000024", ["1", "2"])
    assert state["cuda:0 clock (MHz)"] == 1100
    assert [note.split(";")[0] for note in throttling(state)] == [
        "cuda:0 was throttled (heat, power cap) as the run ended",
        "cuda:0 was shared with other processes (1).",
    ]
    assert throttling(nvidia.parse_state("cuda:0", "550, [N/A], 1980, 40, [N/A]", [])) == []
