import subprocess
import sys
import zipfile

import pytest

from gpunb import _selftest
from gpunb._cli import lab
from gpunb._selftest.judging import Single
from gpunb._selftest.rigs.host import HostRig
from gpunb._selftest.traps import TRAPS
from helpers import ROOT


def gpunb(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "gpunb", *arguments], capture_output=True, text=True, timeout=300
    )


def test_devices(usable):
    done = gpunb("devices")
    assert done.returncode == 0
    assert all(device.name in done.stdout for device in usable)


def test_selftest_prints_a_table():
    done = gpunb("selftest", "--on", "cpu", "--trap", "half-the-work", "--trap", "side-queue")
    assert done.returncode == 0
    assert "1 right or named, 0 missed, 1 not for this device" in done.stdout


@pytest.mark.parametrize("option", ["--on", "--trap"])
def test_selftest_refuses_an_unknown_name(option):
    done = gpunb("selftest", option, "nonsense")
    assert (done.returncode, "'nonsense'" in done.stderr) == (2, True)


def test_a_miss_gives_a_failing_status(monkeypatch, capsys):
    monkeypatch.setitem(TRAPS, "rigged", lambda rig: Single(lambda: sum(range(9)), names="async"))
    monkeypatch.setattr(sys, "argv", ["selftest", "cpu", "host", "rigged"])
    with pytest.raises(SystemExit, match="1"):
        _selftest.main()
    assert "MISS" in capsys.readouterr().out


def test_a_timer_that_is_wrong_is_caught(clock):
    """The truth is timed by hand, so a broken clock in gpunb cannot move it."""
    assert _selftest.spring("slow-input", HostRig())[0] == "MISS"


def test_lab_never_overwrites_an_edit(tmp_path, capsys):
    tour = lab.notebooks_folder(tmp_path / "new") / lab.TOUR
    assert tour.read_bytes() == (ROOT / "notebooks" / lab.TOUR).read_bytes()
    tour.write_text("mine")
    lab.notebooks_folder(tmp_path / "new")
    assert tour.read_text() == "mine"
    assert "Keeping your" in capsys.readouterr().out


def test_the_wheel_carries_the_notebooks_and_copies_them_out(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        shipped = set(wheel.namelist())
    for folder in ("notebooks", "data"):
        files = (f for f in (ROOT / folder).rglob("*.*") if "checkpoint" not in f.name)
        assert {f"gpunb/{file.relative_to(ROOT).as_posix()}" for file in files} <= shipped
    others = [*ROOT.glob("gpunb/**/*.cl"), *ROOT.glob("gpunb/**/*.css"), ROOT / "gpunb/py.typed"]
    assert {file.relative_to(ROOT).as_posix() for file in others} <= shipped
    copy = "from gpunb._cli.lab import notebooks_folder; notebooks_folder(None)"
    subprocess.run([sys.executable, "-c", copy], cwd=tmp_path, check=True)
    assert (tmp_path / "gpunb-notebooks" / lab.TOUR).is_file()
