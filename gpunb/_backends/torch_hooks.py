"""Watching torch's operators, waits and kernels for the length of one call."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gpunb._backends.base import TRACE_MARKER, Activity
from gpunb._backends.tools import count_sync, replace, wrap

# Operators that only describe memory, and launch nothing.
_VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        *("alias", "as_strided", "chunk", "detach", "empty", "empty_like", "empty_strided"),
        *("expand", "flatten", "narrow", "permute", "reshape", "select", "slice", "split"),
        *("squeeze", "t", "transpose", "unbind", "unsqueeze", "view", "lift_fresh", "detach_"),
    )
)


def count_operators(torch: Any, activity: Activity, hooks: ExitStack) -> None:
    """Count outermost operators.

    This uses the legacy profiler. A dispatch mode would change what torch.compile and the fused
    fast paths do, and the current profiler attaches to the GPU's driver.
    """
    autograd = torch.autograd
    if autograd._profiler_enabled() or not hasattr(autograd, "_enable_profiler_legacy"):
        return
    profiler = torch._C._profiler
    options = (False,) * 5  # shapes, memory, stacks, operation counts, modules
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *options, profiler._ExperimentalConfig()
    )
    running = ExitStack()

    def stop() -> None:
        for thread in autograd._disable_profiler_legacy():
            inside = None
            for record in thread:
                if (
                    inside is None
                    and record.kind() == "push"
                    and record.name().startswith("aten::")
                ):
                    inside = record.handle()
                    activity.operators += record.name() not in _VIEWS
                elif record.kind() == "pop" and record.handle() == inside:
                    inside = None

    def make_way(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.close()  # the code starts a profiler of its own, and a thread has room for one
        return original(*args, **kwargs)

    wrap(hooks, autograd.profiler.profile, "_prepare_trace", make_way)
    hooks.enter_context(running)
    autograd._enable_profiler_legacy(config)
    running.callback(stop)


def watch_syncs(torch: Any, kinds: Collection[str], activity: Activity, hooks: ExitStack) -> None:
    for kind in kinds:
        count_sync(hooks, activity, getattr(torch, kind), "synchronize", "`synchronize()`")
    if kinds and hasattr(torch, "accelerator"):
        count_sync(hooks, activity, torch.accelerator, "synchronize", "`synchronize()`")
    if "cuda" not in kinds or torch.cuda.get_sync_debug_mode() != 0:
        return
    # In this mode torch warns of each operator that waits, such as `.item()` or `.cpu()`.
    shown = warnings.showwarning

    def heard(message: Any, *args: Any, **kwargs: Any) -> None:
        if "called a synchronizing" in str(message):
            if activity.open:
                activity.syncs.append("an operator such as `.item()`")
        elif "Synchronization debug mode" not in str(message):
            shown(message, *args, **kwargs)

    hooks.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("always", ".*(called a synchronizing|Synchronization debug mode)")
    replace(hooks, warnings, "showwarning", heard)
    hooks.callback(torch.cuda.set_sync_debug_mode, 0)
    torch.cuda.set_sync_debug_mode("warn")


def record_trace(torch: Any, kinds: Collection[str], activity: Activity, hooks: ExitStack) -> None:
    if torch.autograd._profiler_enabled():
        activity.notes.append("torch's operators are missing: another profiler is running.")
        return
    if "mps" in kinds:
        activity.notes.append("torch's profiler does not see kernels on MPS.")
    wanted = [getattr(torch.profiler.ProfilerActivity, k.upper(), None) for k in ("cpu", *kinds)]
    activities = [a for a in wanted if a in torch.profiler.supported_activities()]
    profiler = torch.profiler.profile(activities=activities, profile_memory=True)

    def stop() -> None:
        with _no_chatter(), tempfile.TemporaryDirectory() as folder:
            profiler.stop()
            path = Path(folder) / "trace.json"
            profiler.export_chrome_trace(str(path))
            activity.torch_trace = json.loads(path.read_bytes()), marked

    with _no_chatter():
        profiler.start()
    marked = time.perf_counter()
    hooks.callback(stop)
    for _ in range(2):  # the first record is slow; the reader takes the last
        with torch.profiler.record_function(TRACE_MARKER):
            marked = time.perf_counter()


@contextmanager
def _no_chatter() -> Iterator[None]:
    """The profiler announces its start and stop on file descriptor 2, and warns of its defaults."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
