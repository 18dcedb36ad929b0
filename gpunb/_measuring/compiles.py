"""Keeping count of which call compiled what."""

from __future__ import annotations

from contextlib import ExitStack

from gpunb import _backends
from gpunb._analysis.evidence import Compile
from gpunb._analysis.spans import covered
from gpunb._backends.base import CompileLog


class Compiles:
    """Listens to every runtime until `hooks` is closed."""

    def __init__(self, hooks: ExitStack) -> None:
        self._log = CompileLog()
        _backends.listen(self._log, hooks)

    def discard(self) -> None:
        """Drop what has compiled since the last call: set-up code, or gpunb's own."""
        for poll in self._log.polls:
            poll()
        self._log.pending.clear()

    def pending(self) -> bool:
        """Whether a compile has been reported. Its threads look like a device at work."""
        return bool(self._log.pending)

    def take(self, call: int) -> list[Compile]:
        """One record for all that compiled during a call. Stages nest, so overlaps count once."""
        for poll in self._log.polls:
            poll()
        if not self._log.pending:
            return []
        reports, self._log.pending = self._log.pending, []
        if any(report.runtime == "torch.compile" for report in reports):  # it runs Triton itself
            reports = [report for report in reports if report.runtime != "Triton"]
        caches = {report.cached() for report in reports}
        return [
            Compile(
                call,
                " and ".join(sorted({report.runtime for report in reports})),
                covered((report.start, report.end) for report in reports),
                False if False in caches else True if True in caches else None,
            )
        ]
