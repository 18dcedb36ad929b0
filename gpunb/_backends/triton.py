"""Triton. It launches on torch's devices, so all it adds is its compile times (from 3.4)."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpunb._backends.base import Backend, Compiled, CompileLog, Device


class Triton(Backend):
    name = "triton"
    module_name = "triton"
    install = "pip install triton"

    def started(self) -> bool:
        return True

    def devices(self) -> list[Device]:
        return []

    def listen(self, log: CompileLog, hooks: ExitStack) -> None:
        knobs = getattr(getattr(self.module, "knobs", None), "compilation", None)
        if knobs is None or not hasattr(knobs, "listener"):
            return
        theirs = knobs.listener

        def compiled(*, times: Any, cache_hit: bool, **details: Any) -> None:
            end = time.perf_counter()
            log.pending.append(Compiled("Triton", end - times.total * 1e-6, end, lambda: cache_hit))
            if theirs is not None:
                theirs(times=times, cache_hit=cache_hit, **details)

        hooks.callback(setattr, knobs, "listener", theirs)
        knobs.listener = compiled

    def private_caches(self, folder: Path) -> Mapping[str, str]:
        return {"TRITON_CACHE_DIR": str(folder / "triton")}
