"""The explorer's delays in real JupyterLab and Chromium, and its timings against `measure`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import arguments, row, table

sys.path.insert(0, str(Path(__file__).parents[1]))
from browser import chromium, lab, run_in_new_cell

SET_UP = """import gpunb, statistics, torch

@gpunb.workload
def product(n=512):
    return torch.rand(n, n)

product.variant("only")(lambda x, _: lambda: x @ x)
panel, ratios = gpunb.explorer(product), []
panel"""
# The page's run is set against a `measure` that follows it at once, as the machine drifts.
FOLLOW = """alone = product.build()["only"]
def follow(run, add=panel._history.add):
    ratios.append(run.result.timings["only"].steady / gpunb.measure(alone, budget=2.5).steady)
    add(run)
panel._history.add = follow"""
SUMMARY = 'print(f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")'


def delay(action, shown):
    start = time.perf_counter()
    action()
    while not shown.count():
        time.sleep(0.01)
    return time.perf_counter() - start


def report(what, delays):
    row(what, f"{statistics.median(delays):.2f} s (longest {max(delays):.2f} s)")


def main():
    runs = arguments(__doc__, runs=9).runs
    table("what", "median")
    with tempfile.TemporaryDirectory() as folder, chromium() as page, lab(Path(folder)) as address:
        page.goto(address("08_explorer.ipynb"))
        run_in_new_cell(page, "import gpunb")
        cell = run_in_new_cell(page, "0")
        editor, delays = cell.locator(".cm-content"), []
        run = cell.get_by_role("button", name="Run", exact=True)
        for _ in range(runs):
            editor.fill("0")
            delay(lambda: editor.press("Control+Enter"), cell.locator(".jp-RenderedText"))
            editor.fill("gpunb.explorer()")
            delays.append(delay(lambda: editor.press("Control+Enter"), run))
        report("it appears", delays)

        run.click()
        switch, delays = cell.get_by_label("wait for the device"), []
        switch.wait_for()
        for _ in range(runs):
            delays.append(delay(switch.uncheck, cell.locator(".gpunb-wrong")))
            delays.append(delay(switch.check, cell.locator(".gpunb-best")))
        report("a switch redraws", delays)

        cancel, delays = cell.get_by_role("button", name="Cancel"), []
        for _ in range(runs):
            run.click()
            page.wait_for_timeout(1000)
            delays.append(delay(cancel.click, cell.get_by_text("Cancelled.", exact=True)))
        report("Cancel takes effect, with calls of under 0.1 s", delays)

        panel, done = run_in_new_cell(page, SET_UP), 0
        run_in_new_cell(page, FOLLOW)
        for label, setting in (("default", "pass"), ("1", "torch.set_num_threads(1)")):
            run_in_new_cell(page, f"ratios.clear(); {setting}")
            for _ in range(runs):
                panel.get_by_role("button", name="Run", exact=True).click()
                page.wait_for_timeout(6500)  # asking the page would load the machine
                panel.get_by_text(f"run {(done := done + 1)}: ").first.wait_for()
            printed = run_in_new_cell(page, SUMMARY).locator(".jp-OutputArea-output").inner_text()
            row(
                f"its time over that of `measure`, with torch's threads at {label}", printed.strip()
            )


if __name__ == "__main__":
    main()
