"""What the user asked for, and carrying it out on the main thread without blocking the page."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpunb._display.progress import Progress
from gpunb._measuring import compare
from gpunb._measuring.compare import NothingLeft, Pausing
from gpunb._measuring.measure import Options
from gpunb._measuring.sampler import Plan
from gpunb._measuring.sweep import failure_of
from gpunb._results.base import Result
from gpunb.workloads._parameters import Value
from gpunb.workloads._workload import Workload

# Sampling goes on for this many seconds, and then pauses so that the kernel hears the page.
STRETCH, PAUSE = 0.1, 0.005
REDRAW = 0.3  # after a click the browser needs the cores, which may be the device's too


@dataclass(frozen=True)
class Request:
    workload: Workload
    variants: list[str]
    on: list[str] | None
    values: dict[str, Value]
    axes: dict[str, list[Value]] = field(default_factory=dict)

    def __str__(self) -> str:
        values = [f"{name}={value}" for name, value in self.values.items()]
        return ", ".join([self.workload.name, *(f"{axis} swept" for axis in self.axes), *values])

    def code(self) -> str:
        arguments = [repr(self.axes)] * bool(self.axes) + [repr(self.variants)]
        arguments += [f"on={self.on!r}"] * bool(self.on)
        arguments += [f"{name}={value!r}" for name, value in self.values.items()]
        call = f"gpunb.workloads.get({self.workload.name!r}).{'sweep' if self.axes else 'run'}"
        lines = "".join(f"    {argument},\n" for argument in arguments)
        return f"import gpunb\n\n{call}(\n{lines})"


@dataclass(frozen=True)
class Run:
    """An entry of the history. The last of `results` sums up the others."""

    label: str
    results: list[Result]
    request: Request | None = None

    @property
    def result(self) -> Result:
        return self.results[-1]


class Job(Progress):
    """One request under way. Its progress reaches the page only in a pause."""

    def __init__(self, request: Request, tell: Callable[[str], None]) -> None:
        super().__init__()
        self.request, self._tell, self._text = request, tell, ""
        self.cancelled = False
        self.problems: list[str] = []

    def _write(self, text: str) -> None:
        self._text = text

    def _failed(self, variant: str | None, error: Exception) -> None:
        failure = failure_of(variant, error)
        state = "ran out of memory" if failure.out_of_memory else "failed"
        self.problems.append(f"{variant or 'The run'} {state}. {failure.message}")

    def _steps(self) -> Pausing[Any]:
        r = self.request
        if r.axes:
            return r.workload._sweeping(r.axes, r.variants, r.on, None, r.values, self)
        options = Options(Plan(None, None, compare.BUDGET), progress=self)
        return r.workload._running(r.variants, r.on, r.values, options, self._failed)

    async def result(self) -> Result | None:
        """What was measured, also after a cancel. Errors go to `problems`."""
        await asyncio.sleep(REDRAW)
        steps = None
        try:
            steps, until = self._steps(), 0.0
            while True:
                if time.monotonic() > until:
                    self._tell(self._text)
                    await asyncio.sleep(PAUSE)
                    until = time.monotonic() + STRETCH
                steps.throw(KeyboardInterrupt) if self.cancelled else next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except (KeyboardInterrupt, SystemExit) as stop:
            self.cancelled = True
            return getattr(stop, "partial_result", None)
        except NothingLeft:
            pass
        except Exception as error:
            self._failed(None, error)
        finally:
            if steps is not None:
                steps.close()
        return None
