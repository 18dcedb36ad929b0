"""Real JupyterLab, started as a user would start it, in real Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def chromium(**options):
    playwright = pytest.importorskip("playwright.sync_api")
    found = shutil.which("chromium") or shutil.which("google-chrome")
    if not found:
        pytest.skip("no Chromium: sudo apt-get install chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=found, args=QUIET)
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextlib.contextmanager
def lab(folder, theme="JupyterLab Light"):
    """Gives a function from a notebook's name to its address."""
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"theme": theme},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = folder / f"settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    environment = {k: v for k, v in os.environ.items() if k != "MPLBACKEND"} | {
        "JUPYTER_TOKEN": token,
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }
    command = [sys.executable, "-m", "gpunb", "lab", "--dir", folder / "notebooks", "--no-browser"]
    command += [f"--port={port}", "--ip=127.0.0.1", "--LabApp.extension_manager=readonly"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(f"http://127.0.0.1:{port}/api", server)
            yield (
                lambda name="": (
                    f"http://127.0.0.1:{port}/{name and 'doc/tree/'}{name}?token={token}"
                )
            )
        finally:
            server.terminate()


def _wait_for(address, server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None, "JupyterLab ended"
        with contextlib.suppress(OSError), direct.open(address):
            return
        time.sleep(0.2)
    raise TimeoutError("JupyterLab did not start")


def run_in_new_cell(page, source):
    """Type at the end of the open notebook, run it, and give the cell."""
    page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
    page.locator(".jp-Notebook-footer").click()
    cells = page.locator(".jp-Notebook .jp-CodeCell")
    cell = cells.nth(cells.count() - 1)
    cell.locator(".cm-content").fill(source)
    page.keyboard.press("Control+Enter")
    cell.locator(".jp-InputPrompt").get_by_text(re.compile(r"\[\d+\]")).wait_for()
    return cell
