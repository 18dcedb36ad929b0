"""What every result can do."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpunb._display.html import to_html
from gpunb._display.report import Report
from gpunb._display.text import to_text
from gpunb._results.saving import write_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Environment = dict[str, str | int | float | bool | None]


class Result:
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to a JSON file that `gpunb.load` reads back."""
        write_result(self, path)

    def to_frame(self) -> Any:
        """The data as a tidy pandas DataFrame. Times are in seconds."""
        raise NotImplementedError

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw with matplotlib, on `ax` or in a new figure."""
        raise NotImplementedError

    def _report(self) -> Report:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return to_html(self._report())

    def __repr__(self) -> str:
        return to_text(self._report())


def frame(data: Any, **options: Any) -> Any:
    import pandas

    return pandas.DataFrame(data, **options)


def where(waited_for: tuple[str, ...], environment: Mapping[str, object]) -> str:
    """Where a figure was measured, in a few words."""
    if waited_for:
        return ", ".join(waited_for)
    return f"the host (CPU: {environment['cpu']})" if "cpu" in environment else "an unknown machine"
