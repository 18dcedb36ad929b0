"""The objects that a function works on, by the names its code gives them."""

from __future__ import annotations

import dis
import functools
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType

MOST_OBJECTS = 2000
MOST_DEPTH = 6
SMALL_CONTAINER = 64  # a longer one is data, not a handful of named things


@functools.lru_cache(maxsize=256)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that `code` reads, and those it assigns."""
    read, assigned = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_NAME"):
            assigned.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            read |= names_in(inner)[0]
    return frozenset(read), frozenset(assigned)


def reachable(root: object, name: str = "") -> dict[str, object]:
    """What `root` leads to: globals, closures, arguments, attributes and items. It runs no
    property, and it does not follow the globals of an installed library's functions."""
    found: dict[str, object] = {}
    seen: set[int] = set()
    queue = deque([(name, root, 0)])
    while queue and len(found) < MOST_OBJECTS:
        path, value, depth = queue.popleft()
        if isinstance(value, ModuleType | type):
            continue
        found.setdefault(path, value)
        if id(value) not in seen and depth < MOST_DEPTH:
            seen.add(id(value))
            queue.extend((inner, child, depth + 1) for inner, child in _children(path, value))
    return found


def _children(path: str, value: object) -> Iterator[tuple[str, object]]:
    kind = type(value)  # isinstance would ask a proxy object for its __class__
    if isinstance(value, FunctionType) and kind is FunctionType:
        yield from _used_by(value)
    elif kind is MethodType:
        yield path or "self", value.__self__  # type: ignore[attr-defined]
        yield f"{path}.__func__", value.__func__  # type: ignore[attr-defined]
    elif kind is functools.partial and isinstance(value, functools.partial):
        yield f"{path}.func", value.func
        yield from ((f"argument {i + 1}", arg) for i, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif kind.__name__ == "builtin_function_or_method":
        yield path or "self", getattr(value, "__self__", None)
    elif issubclass(kind, list | tuple | dict) and isinstance(value, list | tuple | dict):
        if len(value) <= SMALL_CONTAINER:
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            yield from ((f"{path}[{k!r}]", v) for k, v in items if isinstance(k, int | str))
    else:
        with suppress(AttributeError, TypeError):
            attributes = list(islice(object.__getattribute__(value, "__dict__").items(), 200))
            yield from ((f"{path or 'self'}.{key}", child) for key, child in attributes)


def _used_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if not _is_library(code.co_filename):
        known = function.__globals__
        yield from ((name, known[name]) for name in sorted(names_in(code)[0]) if name in known)


def _is_library(file: str) -> bool:
    standard = getattr(sys.modules["os"], "__file__", "").removesuffix("os.py") or "<frozen"
    return "-packages" in file or file.startswith((standard, "<frozen"))
