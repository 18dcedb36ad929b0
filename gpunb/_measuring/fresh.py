"""Timing code in new processes: first with empty compile caches, then with those caches filled."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import io
import json
import linecache
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunb._analysis.units import duration
from gpunb._backends import BACKENDS
from gpunb._backends.listing import python_command
from gpunb._backends.names import Selection
from gpunb._display.progress import Progress
from gpunb._measuring import clock
from gpunb._measuring.cells import cell_function
from gpunb._measuring.measure import Options, explain, run_measure
from gpunb._measuring.sampler import Plan
from gpunb._measuring.waiter import Waiter
from gpunb._results.loading import load
from gpunb._results.timing import Process, Timing

TIMEOUT = 300.0  # seconds for each process
SHOWN_LINES = 25


class FreshError(RuntimeError):
    """A new process failed, crashed or hung."""


@dataclass(frozen=True)
class Job:
    """All that a new process is told. `on` holds device names, or names that the set-up defines."""

    setup: str
    code: str
    name: str | None = None
    each: str | None = None
    on: tuple[str, ...] = ()
    calls: int | None = None
    budget: float | None = None
    flush_cache: bool = False
    profile: bool = False


def run_fresh(
    job: Job, processes: int = 2, timeout: float = TIMEOUT, progress: bool = True
) -> Timing:
    """The timing of the first process, with the figures of all of them."""
    Plan(job.calls, job.budget)
    timings: list[Timing] = []
    shown = Progress(progress)
    with tempfile.TemporaryDirectory(prefix="gpunb-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)), encoding="utf-8")
        caches = {k: v for b in BACKENDS for k, v in b.private_caches(folder).items()}
        for path in caches.values():
            if Path(path).is_relative_to(folder):
                Path(path).mkdir(exist_ok=True)  # some runtimes do without a cache otherwise
        try:
            for number in range(1, processes + 1):
                label = (
                    f"process {number} of {processes}, caches {'filled' if timings else 'empty'}"
                )
                printed = _run_child(folder, caches, timeout, label, shown)
                timings.append(load(folder / "timing.json"))
                if number == 1:
                    print(printed, end="")
        except BaseException as error:
            explain(error, None, _combined(timings) if timings else None)
            raise
        finally:
            shown.close()
    return _combined(timings)


def _combined(timings: list[Timing]) -> Timing:
    processes = (
        Process(t.startup or 0.0, t.first, t.compile_time, t.compile_cached, t.steady)
        for t in timings
    )
    return dataclasses.replace(timings[0], processes=tuple(processes))


def _run_child(
    folder: Path, caches: dict[str, str], timeout: float, label: str, shown: Progress
) -> str:
    (folder / "timing.json").unlink(missing_ok=True)
    # This kernel may hold most of a GPU already, and has a matplotlib backend of its own.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
        child = subprocess.Popen(
            [*python_command(__name__), str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env={**os.environ, **settings, **caches},
            start_new_session=True,
        )
    start, status = time.monotonic(), None
    try:
        while status is None and (waited := time.monotonic() - start) < timeout:
            shown.show(f"{label}: {waited:.0f} s")
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(min(1.0, timeout - waited))
    finally:
        _kill(child)
    printed, said = ((folder / name).read_text("utf-8", "replace") for name in ("out", "err"))
    if status == 0 and (folder / "timing.json").exists():
        return printed
    if status is None:
        what = (
            f"did not finish in {duration(timeout, 2)}, and was stopped; `--timeout` allows longer"
        )
    elif status < 0:
        what = f"crashed ({signal.strsignal(-status) or f'signal {-status}'})"
    else:
        what = f"ended with status {status} and no result"
    if "NameError" in said:
        what += ". It has none of this notebook's names: define them in the set-up"
    tail = "\n".join(said.splitlines()[-SHOWN_LINES:])
    raise FreshError(f"The new process ({label}) {what}." + f"\n{tail}" * bool(tail))


def _kill(child: subprocess.Popen[bytes]) -> None:
    """End the child and whatever it started, such as compile workers."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def main() -> None:
    """The new process."""
    folder = Path(sys.argv.pop())
    job = Job(**json.loads((folder / "job.json").read_text(encoding="utf-8")))
    namespace = vars(sys.modules.setdefault("__main__", types.ModuleType("__main__")))
    for name in ("sys", "m"):  # left by the command that started us
        namespace.pop(name, None)
    try:
        start = clock.now()
        _function(job.setup, folder / "set-up.py", namespace)()
        ready = clock.now()
        waiter = Waiter(Selection())
        waiter.scan()
        startup = ready - start + waiter.overrun(0.0)
        options = Options(
            Plan(job.calls, job.budget, profile=job.profile),
            on=[namespace.get(name, name) for name in job.on],
            each=_function(job.each, folder / "each.py", namespace) if job.each else None,
            flush_cache=job.flush_cache,
            progress=False,
            repeats=lambda: contextlib.redirect_stdout(io.StringIO()),
        )
        timing, _ = run_measure(
            _function(job.code, folder / "cell.py", namespace), job.name, options
        )
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        package = str(Path(__file__).parents[1])
        report.stack[:] = [
            frame for frame in report.stack if not frame.filename.startswith(package)
        ]
        sys.exit("".join(report.format()).replace(f"{folder}{os.sep}", ""))
    dataclasses.replace(timing, startup=startup).save(folder / "timing.json")


def _function(source: str, path: Path, namespace: dict[str, Any]) -> Callable[[], object]:
    path.write_text(source, encoding="utf-8")  # Triton and numba read a function's source
    linecache.checkcache(str(path))
    return cell_function(ast.parse(source, str(path)), str(path), namespace)
