"""The `gpunb` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gpunb._backends.names import DeviceError
from gpunb._measuring.devices import devices
from gpunb._version import __version__

PACKAGE = Path(__file__).parent
TOUR = "00_tour.ipynb"
DEFAULT_FOLDER = "gpunb-notebooks"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpunb", description="Time GPU code correctly.")
    parser.add_argument("--version", action="version", version=f"gpunb {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    lab = commands.add_parser(
        "lab",
        help="open the notebooks in JupyterLab",
        epilog="Other options, such as --no-browser or --port=8889, go to JupyterLab.",
        allow_abbrev=False,
    )
    lab.add_argument("--dir", type=Path, help=f"where to copy the notebooks (./{DEFAULT_FOLDER})")
    commands.add_parser("devices", help="list the usable devices, and cures for the rest")
    selftest = commands.add_parser("selftest", help="check the timer against traps of known truth")
    selftest.add_argument("--on", action="append", metavar="DEVICE", help="default: every device")
    selftest.add_argument("--trap", action="append", metavar="NAME", help="default: every trap")
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if hasattr(sys.stdout, "reconfigure"):  # a pipe on Windows has no µ or ×
        sys.stdout.reconfigure(errors="replace")
    try:
        if arguments.command == "lab":
            return _lab(arguments.dir, extra)
        if arguments.command == "selftest":
            from gpunb._selftest import run_selftest

            return run_selftest(arguments.on or [], arguments.trap or [])
        print(devices() if arguments.command == "devices" else parser.format_help().rstrip())
    except (DeviceError, OSError) as error:
        print(f"gpunb: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def notebooks_folder(folder: Path | None) -> Path:
    """A checkout's notebooks are used in place. A wheel's are copied, and never over a file."""
    shipped = PACKAGE / "notebooks"
    if not shipped.is_dir():
        shipped = PACKAGE.parent / "notebooks"
        if folder is None:
            return shipped
    folder = folder or Path(DEFAULT_FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(shipped.glob("*.ipynb")):
        copy = folder / notebook.name
        if not os.path.lexists(copy):
            shutil.copyfile(notebook, copy)
        elif not copy.is_file() or copy.read_bytes() != notebook.read_bytes():
            print(f"Keeping your {copy}; delete it to get this release's.")
    return folder


def _lab(folder: Path | None, extra: list[str]) -> int:
    if importlib.util.find_spec("jupyterlab") is None:
        raise OSError("JupyterLab is not installed: pip install jupyterlab")
    root = notebooks_folder(folder).resolve()
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}"]
    command += [f"--LabApp.default_url=/lab/tree/{TOUR}", *extra]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in a container
        command.append("--allow-root")
    # So that `!python` and `!pip` in a notebook mean this environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path}
    sys.stdout.flush()
    if sys.platform != "win32":  # so that Ctrl-C and signals reach JupyterLab itself
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)
