"""The IPython front door: parse a line, call the measuring core, show the result."""

from __future__ import annotations

from typing import Any

from gpunb._magics.comparing import gpu_compare
from gpunb._magics.edits import Edits
from gpunb._magics.notebook import drop_our_frames
from gpunb._magics.timing import gpu_time


def register(shell: Any) -> None:
    from IPython.core.magic import needs_local_scope, no_var_expand

    edits = Edits()

    def time(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> object:
        __tracebackhide__ = True
        try:
            return gpu_time(shell, edits, line, cell, local_ns)
        except BaseException as error:
            drop_our_frames(error)
            raise

    def compare(line: str, cell: str) -> object:
        __tracebackhide__ = True
        try:
            return gpu_compare(shell, line, cell)
        except BaseException as error:
            drop_our_frames(error)
            raise

    time.__doc__, compare.__doc__ = gpu_time.__doc__, gpu_compare.__doc__
    shell.register_magic_function(needs_local_scope(no_var_expand(time)), "line_cell", "gpu_time")
    shell.register_magic_function(no_var_expand(compare), "cell", "gpu_compare")
