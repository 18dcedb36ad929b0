"""`make release-check`: install gpunb in new environments outside the checkout, and use it there.

The git route installs what is committed. Each environment runs the magics, JupyterLab with the
explorer, and every notebook at small sizes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHECKS = ["magics", "explorer", "render", "jupyterlab", "notebooks", "times"]
COPY_NOTEBOOKS = """
import pathlib, sys, gpunb
from gpunb._cli.lab import notebooks_folder
assert gpunb.__file__.startswith(sys.prefix), gpunb.__file__
notebooks_folder(pathlib.Path("notebooks"))
"""


def check(route, python, pins):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scripts = folder / "env" / "bin"
        environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}

        def run(*command, cwd=folder):
            subprocess.run(command, cwd=cwd, env=environment, check=True)

        shutil.copytree(ROOT / "tests", folder / "tests")
        source = f"git+{ROOT.as_uri()}"
        if route == "wheel":
            run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
            (source,) = folder.glob("*.whl")
        run(python, "-m", "venv", "env")
        run(scripts / "pip", "install", "-q", source, *pins, "pytest", "playwright", "hypothesis")
        run(scripts / "python", "-c", COPY_NOTEBOOKS)
        run(scripts / "gpunb", "devices")
        run(scripts / "pytest", "-q", "--tb=short", *(f"tests/test_{c}.py" for c in CHECKS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", action="append", choices=["wheel", "git"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", default="torch")
    parser.add_argument("--oldest", action="store_true", help="pin every lower bound")
    given = parser.parse_args()
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = [need.replace(">=", "==", 1) for need in needs] if given.oldest else [given.torch]
    for route in given.route or ["wheel", "git"]:
        print(f"\n## From {route}", flush=True)
        check(route, given.python, pins)


if __name__ == "__main__":
    main()
