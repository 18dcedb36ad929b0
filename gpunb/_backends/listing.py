"""Which devices exist. Runtimes that the user has not started are asked in another process,
because asking imports them, and JAX then takes most of a GPU's memory."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpunb._backends import BACKENDS
from gpunb._backends.base import Backend, Device

PATIENCE = 120  # seconds for one runtime to import and list its devices
_asked_elsewhere: dict[str, list[Device]] = {}


def python_command(module: str) -> list[str]:
    """The command that runs `module.main()` in a new process, which imports as this one does."""
    path = [*sys.path, str(Path(__file__).parents[2])]
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = {path!r}; import {module} as m; m.main()",
    ]


def list_devices(backends: Iterable[Backend], *, refresh: bool = False) -> list[Device]:
    backends = list(backends)
    children = {
        backend: _start_child(backend)
        for backend in backends
        if not is_asked_here(backend) and (refresh or backend.name not in _asked_elsewhere)
    }
    try:
        for backend, child in children.items():
            _asked_elsewhere[backend.name] = _answer(backend, child)
    finally:
        for child in children.values():
            with child:
                child.kill()
    return [
        d for b in backends for d in (_ask(b) if is_asked_here(b) else _asked_elsewhere[b.name])
    ]


def is_asked_here(backend: Backend) -> bool:
    if backend.started() or sys.modules.get(backend.module_name, ...) is None:
        return True
    return importlib.util.find_spec(backend.module_name) is None


def _ask(backend: Backend) -> list[Device]:
    try:
        return backend.devices()
    except Exception as error:  # a broken runtime must not take the others with it
        if isinstance(error, ModuleNotFoundError) and error.name == backend.module_name:
            reason = f"{backend.module_name} is not installed"
            return [Device(backend.name, backend.name, reason=reason, cure=backend.install)]
        return _broken(backend, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _broken(backend: Backend, why: str) -> list[Device]:
    reason, cure = f"{backend.module_name} is broken ({why})", f"reinstall it: {backend.install}"
    return [Device(backend.name, backend.name, reason=reason, cure=cure)]


def _start_child(backend: Backend) -> subprocess.Popen[str]:
    environment: Mapping[str, str] = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.Popen(
        [*python_command(__name__), backend.name],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,
    )


def _answer(backend: Backend, child: subprocess.Popen[str]) -> list[Device]:
    try:
        printed = child.communicate(timeout=PATIENCE)[0]
        return [Device(**fields) for fields in json.loads(printed.rpartition("devices:")[2])]
    except subprocess.TimeoutExpired:
        return _broken(backend, f"no answer in {PATIENCE} s")
    except ValueError:
        return _broken(backend, f"listing its devices ended with status {child.returncode}")


def main() -> None:
    backend = next(backend for backend in BACKENDS if backend.name == sys.argv[1])
    found = json.dumps([dataclasses.asdict(device) for device in _ask(backend)])
    print(f"devices:{found}", flush=True)
    os._exit(0)  # a runtime's farewell would follow the answer
