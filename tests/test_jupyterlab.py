from browser import chromium, lab, run_in_new_cell

CELL = """%%gpu_time --name "<img src=x onerror=alert(1)> $x$"
import pyopencl.array as cla
from gpunb.workloads import opencl_queue
x = cla.zeros(opencl_queue(), 2**22, "float32")
## timed
y = x + 1"""


def test_a_new_user_times_a_cell_in_the_tour(tmp_path):
    with chromium() as page, lab(tmp_path) as address:
        page.goto(address())
        page.get_by_role("heading", name="A tour of gpunb").wait_for()
        run_in_new_cell(page, "%load_ext gpunb")
        report = run_in_new_cell(page, CELL).locator(".gpunb")
        text = report.inner_text()
        assert "<img src=x onerror=alert(1)> $x$" in text
        assert all(
            part in text for part in ("95% interval", "first call", "without sync", "opencl:")
        )
        assert report.locator("img").evaluate("picture => picture.decode().then(() => true)")
