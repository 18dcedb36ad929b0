"""Remembering each named cell's runs, to say how an edit stands against the version before.

Old source is never run again: the names it uses may by now mean the new code.
"""

from __future__ import annotations

import dataclasses
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpunb import _backends
from gpunb._analysis.ratios import Ratio, separate_ratio, usual_drift
from gpunb._backends.reach import reachable
from gpunb._measuring.cells import names_of
from gpunb._results.timing import Timing
from gpunb._results.versions import Run, Versions

Binding = Callable[[object], bool]  # whether a value is still the one that was bound


@dataclass(frozen=True)
class _Entry:
    run: Run
    timing: Timing
    fn: Callable[[], object]
    setup: str
    source: str
    bindings: dict[str, Binding]

    def rebound(self) -> list[str]:
        """The names, the cell's own or its functions', that have changed since it ran."""
        now = reachable(self.fn)
        return [
            name for name, same in self.bindings.items() if name not in now or not same(now[name])
        ]


class Edits:
    def __init__(self) -> None:
        self._runs: dict[str, list[_Entry]] = {}

    def rebound(self, name: str | None) -> list[str]:
        """Ask before the new run, whose own calls may rebind things."""
        return self._runs[name][-1].rebound() if name in self._runs and name else []

    def record(
        self,
        timing: Timing,
        fn: Callable[[], object],
        setup: str,
        source: str,
        each: str | None,
        rebound: list[str],
    ) -> Timing:
        entries = self._runs.setdefault(str(timing.name), [])
        code = "\n".join(part.strip("\n") for part in (setup, source) if part.strip())
        last = entries[-1].run if entries else None
        version = 1 if last is None else last.version + (code != last.code or bool(rebound))
        before = next((e for e in reversed(entries) if e.run.version < version), None)
        drift = _drift(
            [*(e.timing for e in entries), timing], [*(e.run.version for e in entries), version]
        )
        ratio, verdict = _judge(timing, before.timing, drift) if before else (None, None)
        run = Run(
            version,
            code,
            tuple(rebound),
            timing.first,
            timing.steady,
            timing.interval,
            ratio,
            verdict,
        )
        assigned = names_of(fn)[1]
        bindings = {
            name: _binding(value)
            for name, value in reachable(fn).items()
            if name.isidentifier() and name not in assigned and not name.startswith("_cell_")
        }
        entries.append(_Entry(run, timing, fn, setup, source, bindings))
        cell, notes = _compare_cell(before, entries[-1], each) if before else (None, [])
        if before and before.timing.waited_for != timing.waited_for:
            notes.append(
                f"v{before.run.version} ran on {', '.join(before.timing.waited_for) or 'the host'}."
            )
        versions = Versions(
            name=str(timing.name),
            runs=tuple(entry.run for entry in entries),
            drift=drift,
            compare_cell=cell,
            notes=tuple(notes),
            environment=timing.environment,
        )
        return dataclasses.replace(timing, versions=versions)


def _binding(value: object) -> Binding:
    """Remember a value without keeping its memory alive."""
    if isinstance(value, int | float | str | bytes | None):
        return lambda other: type(other) is type(value) and (other is value or other == value)
    try:
        reference = weakref.ref(value)
    except TypeError:
        if isinstance(value, list | dict | set | tuple) or _backends.as_array(value):
            address = id(value)
            return lambda other: id(other) == address
        return lambda other: other is value  # a kernel, whose address could be used again
    return lambda other: other is reference()


def _drift(timings: list[Timing], versions: list[int]) -> float:
    """The usual drift, or more if runs of the same version have shown more."""
    drift = usual_drift([device for timing in timings[-2:] for device in timing.waited_for])
    for version in set(versions):
        times = [
            t.steady for t, v in zip(timings, versions, strict=True) if v == version and t.steady
        ]
        drift = max(drift, float(np.max(times) / np.min(times)) if times else 1.0)
    return drift


def _judge(
    new: Timing, old: Timing, drift: float
) -> tuple[Ratio | None, Literal["faster", "slower", "unclear"]]:
    if new.steady is None or old.steady is None:
        return None, "unclear"
    ratio = separate_ratio(new._steady_times, old._steady_times, drift)
    return (
        ratio,
        "faster" if ratio.is_faster else "slower" if ratio.inverse.is_faster else "unclear",
    )


def _compare_cell(old: _Entry, new: _Entry, each: str | None) -> tuple[str, list[str]]:
    """Where the old code's names now mean something else, they get names that do not exist yet,
    so that the cell fails until they do, and cannot time the new code twice."""
    tag, rebound = f"v{old.run.version}", set(old.rebound())
    scope = getattr(old.fn, "parts", (old.fn,))[0].__globals__
    read, assigned = names_of(old.fn)
    stale = [
        n
        for n in sorted(read - assigned)
        if n in rebound or rebound & set(reachable(scope.get(n), n))
    ]
    source = old.source.strip("\n")
    for name in stale:
        source = re.sub(rf"(?<![\w.]){name}\b(?!\s*=[^=])", f"{name}_{tag}", source)
    quoted = (each or "").replace('"', '\\"')
    lines = ["%%gpu_compare" + f' --each "{quoted}"' * bool(each)]
    lines += [f"# First define {name}_{tag} as {name} was in {tag}." for name in stale]
    lines += [new.setup] * bool(new.setup)
    lines += [f"## {tag}", source, f"## v{new.run.version}", new.source.strip("\n")]
    listed = ", ".join(f"`{name}`" for name in sorted(rebound))
    note = f"{listed} changed since {tag}, so running {tag}'s source now would not run {tag}."
    return "\n".join(lines), [note] * bool(rebound)
