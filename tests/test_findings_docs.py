"""The cells of docs/findings.md. What depends on real times is checked on recordings of them."""

import re

import pytest

import gpunb
from gpunb._analysis.findings import RULES
from helpers import ROOT, codes, finding_cells

SETUP, CELLS = finding_cells()
CERTAIN = {"hidden-sync", "recompiles", "memory-growth", "outputs-differ"}


def test_every_finding_has_an_entry():
    ruled = {rule.__name__.strip("_").replace("_", "-") for rule in RULES}
    assert set(CELLS) == ruled | {"outputs-differ", "ranking-flips"}


@pytest.fixture(scope="module")
def ready(kernel, usable):
    if not any(device.backend == "opencl" for device in usable):
        pytest.skip("no OpenCL device")
    kernel.run(SETUP).check()
    return kernel


@pytest.mark.parametrize("code", CELLS)
def test_the_cell_runs(ready, code):
    reply = ready.run(CELLS[code]).check()
    report = "\n".join(reply.shown + reply.values)
    assert re.search(r"first (call|step)", report)
    assert code in report or code not in CERTAIN


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/recorded").glob("*.txt")), ids=lambda p: p.stem
)
def test_recorded_samples(path):
    lines = path.read_text().splitlines()
    timing = gpunb.analyze([float(line) * 1e-6 for line in lines if not line.startswith("#")])
    if path.stem.startswith("clean"):
        assert codes(timing, "warning") == []
    else:
        assert path.stem in codes(timing)
