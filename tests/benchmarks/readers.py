"""Time and memory of each reader, at 100 thousand and at 1 million rows."""

import json
import tempfile
from pathlib import Path

import numpy as np

import gpunb
from common import in_new_process, row, table

READ = """
import time, gpunb, pandas, re
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, start = peak(), time.perf_counter()
gpunb.{}({!r})
print(time.perf_counter() - start, (peak() - before) / 1e3)
"""


def lines(form, header=""):
    return lambda path, ms: path.write_text(header + "".join(map(form.format, range(len(ms)), ms)))


def trace(path, ms):
    kernel = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "args": {"device": 0, "stream": 7}}
    events = [kernel | {"name": f"k{i % 50}", "ts": 9 * i, "dur": t} for i, t in enumerate(ms)]
    path.write_text(json.dumps({"traceEvents": events}))


FILES = {
    "a CSV table": ("read_times", lines("{},{}\n", "step,time_ms\n")),
    "a table with units in its cells": ("read_times", lines("{};{} ms\n", "step;time\n")),
    "a log": ("read_times", lines("step {}: {} ms\n")),
    "a saved timing": ("load", lambda path, ms: gpunb.analyze(ms).save(path)),
    "a trace": ("read_trace", trace),
}


def main():
    table("file", "100 thousand rows", "1 million rows")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for name, (reader, write) in FILES.items():
            cells = []
            for n in (10**5, 10**6):
                write(path, np.random.default_rng(0).uniform(1, 2, n).round(4).tolist())
                seconds, megabytes = map(float, in_new_process(READ.format(reader, str(path))))
                cells.append(f"{seconds:.2f} s, {megabytes:.0f} MB")
            row(name, *cells)


if __name__ == "__main__":
    main()
