"""Work with a chosen number of operations per byte, on OpenCL and on torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpunb.workloads._workload import Work

ADDEND = 2**-10


class Probe(NamedTuple):
    fn: Work
    operations: int
    nbytes: int


class OpenCLProbes:
    """`x` is a flat float32 array, whose size is a multiple of 2**16."""

    def __init__(self, queue: Any, x: Any) -> None:
        from gpunb.workloads._opencl import empty, kernels, to_device

        on_cpu = kernels(queue, "roofline/kernels.cl").on_cpu
        width = max(4, queue.device.native_vector_width_float) if on_cpu else 4
        chains, trips = (8, 2**10 // width) if on_cpu else (8, 4)
        own = kernels(queue, "roofline/kernels.cl", WIDTH=width, CHAINS=chains, TRIPS=trips)
        self._launch, self._share = own.launch, 4 * width * chains * trips
        self._x = to_device(queue, x)
        self._out = empty(queue, x.nbytes // self._share)
        self._word = self._out.data

    def _probe(self, nbytes: int, distinct: int, rounds: int) -> Probe:
        items, shares = nbytes // self._share, distinct // self._share
        arguments = self._x.data, self._out.data, items, shares, rounds, 1.0, ADDEND
        sums = self._out[:items]

        def fn() -> Any:
            self._launch("blend", items, *arguments)
            return sums

        return Probe(fn, nbytes // 2 * rounds, nbytes)

    def mix(self, nbytes: int, intensity: float) -> Probe:
        return self._probe(nbytes, nbytes, max(1, round(2 * intensity)))

    def reread(self, distinct: int) -> Probe:
        """Read a small set again and again, so that the launch does not hide the cache."""
        return self._probe(self._x.nbytes, distinct, 1)

    def nothing(self) -> None:
        self._launch("nothing", 1, self._word)


class TorchProbes:
    """torch fuses no chain of operators, so a product with a matrix of chosen size stands in."""

    def __init__(self, device: Any, x: Any) -> None:
        import torch

        self._x = torch.from_numpy(x).to(device)
        self._word = self._x[:1].clone()

    def mix(self, nbytes: int, intensity: float) -> Probe:
        import torch

        if (k := round(4 * intensity)) < 4:
            return Probe(self._x[: nbytes // 4].sum, nbytes // 4, nbytes)
        rows = max(1, nbytes // 8 // k)
        a, b = self._x[: rows * k].view(rows, k), self._x.new_ones(k, k)
        out = torch.empty_like(a)
        return Probe(lambda: torch.mm(a, b, out=out), 2 * rows * k * k, 4 * k * (2 * rows + k))

    def reread(self, distinct: int) -> Probe:
        return self.mix(distinct, 0.25)

    def nothing(self) -> None:
        self._word.neg_()


def total(x: Any, intensity: float) -> float:
    """What the OpenCL kernel's sums add up to."""
    return float(np.sum(x, dtype=np.float64) + x.size * ADDEND * (max(1, round(2 * intensity)) - 1))
