"""Checking that variants compute the same thing, from copies of their first outputs."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunb import _backends
from gpunb._analysis.findings import Finding
from gpunb._analysis.outputs import Values, difference
from gpunb._backends.base import Array

Check = bool | Callable[[Any, Any], object]


@dataclass(frozen=True)
class Output:
    """`leaves` are host copies by position. `value` is a copy shaped like the output itself."""

    leaves: list[tuple[str, Values]]
    value: Any = None


@dataclass(frozen=True)
class Outcome:
    agree: bool | None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()


class Checker:
    def __init__(self, names: Sequence[str], check: Check, outputs: Any) -> None:
        if not isinstance(check, bool) and not callable(check):
            raise TypeError(f"`check` is True, False or a function of two outputs, not {check!r}.")
        self._check = check
        per_variant = isinstance(outputs, Mapping) and set(outputs) == set(names)
        self._buffers = {
            name: _buffers(outputs[name] if per_variant else outputs) for name in names
        }
        self._first: dict[str, Output] = {}
        self._second: dict[str, Output] = {}
        self._expected: dict[str, Output] = {}

    def around_first(self, name: str) -> tuple[Callable[[], None], Callable[[object], None]]:
        """What to do just before a variant's first call, and with its output just after."""
        return self._around(name, self._first)

    def around_second(self, name: str) -> tuple[Callable[[], None], Callable[[object], None]]:
        """Outputs that differ may be random; a second call of each variant tells."""
        return self._around(name, self._second)

    def _around(
        self, name: str, store: dict[str, Output]
    ) -> tuple[Callable[[], None], Callable[[object], None]]:
        buffers = self._buffers[name] if self._check is not False else []
        kept: list[Values] = []

        def poison() -> None:
            for _, array in buffers:
                kept.append(array.read())
                assert array.write is not None
                array.write(_poisoned(kept[-1]))

        def collect(output: object) -> None:
            if self._check is False:
                return
            if not buffers:
                store[name] = self._copy_of(output)
                return
            written = [(label, array.read()) for label, array in buffers]
            copies = [values.data for _, values in written]
            for (_, array), (_, new), old in zip(buffers, written, kept, strict=True):
                if (untouched := _is_poison(new)).any() and array.write:
                    array.write(Values(np.where(untouched, old.data, new.data), old.dtype))
            nothing = all(_is_poison(values).all() for _, values in written)
            store[name] = Output(
                written, None if nothing else copies[0] if len(copies) == 1 else copies
            )

        return poison, collect

    def _copy_of(self, output: object) -> Output:
        value = _copied(output) if callable(self._check) else None
        return Output(_leaves(output, "the output"), value)

    def expect(self, references: Mapping[str, Callable[[], object]]) -> None:
        """Hold variants against what these functions return, and not against each other."""
        computed = {fn: self._copy_of(fn()) for fn in dict.fromkeys(references.values())}
        self._expected = {name: computed[fn] for name, fn in references.items()}

    def may_be_random(self, names: Sequence[str]) -> bool:
        return not self._expected and self._mismatch(names) is not None

    def _mismatch(self, names: Sequence[str]) -> tuple[str, str, str] | None:
        """The first variant that disagrees with the first of all, that one, and how."""
        present = self._present(names)
        for name in present[1:]:
            if how := self._difference(self._first[name], self._first[present[0]]):
                return name, present[0], how
        return None

    def _present(self, names: Sequence[str]) -> list[str]:
        outputs = {name: self._first[name] for name in names if name in self._first}
        if any(self._buffers[name] for name in outputs):
            return list(outputs) if any(o.value is not None for o in outputs.values()) else []
        return [name for name, o in outputs.items() if o.leaves or o.value is not None]

    def _difference(self, a: Output, b: Output) -> str | None:
        if callable(self._check) and a.value is not None and b.value is not None:
            try:
                verdict = self._check(_copied(b.value), _copied(a.value))
            except AssertionError as error:
                return f"the check failed: {' '.join(str(error).split())[:160]}"
            passed = verdict is None or bool(verdict.all() if hasattr(verdict, "all") else verdict)
            return None if passed else "the check returned False"
        return _leaf_difference(a, b)

    def outcome(self, names: Sequence[str]) -> Outcome:
        """The verdict. The copies are let go, so that they do not crowd the calls to come."""
        found = self._against_references(names) if self._expected else self._among_variants(names)
        for copies in (self._first, self._second, self._expected):
            copies.clear()
        return found

    def _against_references(self, names: Sequence[str]) -> Outcome:
        findings = [
            _differing(f"{name} does not match the reference ({how}), so nothing wins.")
            for name, expected in self._expected.items()
            if (how := self._difference(self._first[name], expected))
        ]
        if findings:
            return Outcome(False, tuple(findings))
        if others := [name for name in names if name not in self._expected]:
            note = f"Outputs match the reference, but there is none for {', '.join(others)}."
            return Outcome(None, notes=(note,))
        return Outcome(True, notes=("The outputs match the reference.",))

    def _among_variants(self, names: Sequence[str]) -> Outcome:
        if self._check is False or len(names) < 2:
            return Outcome(None, notes=("Outputs were not checked.",) * (len(names) > 1))
        present = self._present(names)
        if len(present) < 2:
            why = "the variants return nothing to compare; name their buffers with `outputs`"
            if any(self._buffers.values()):
                why = "no variant wrote to the buffers named in `outputs`"
            return Outcome(None, notes=(f"Outputs were not checked: {why}.",))
        if (found := self._mismatch(names)) is None:
            if absent := [name for name in names if name not in present]:
                note = f"Outputs were not checked for {', '.join(absent)}, with none to compare."
                return Outcome(None, notes=(note,))
            return Outcome(True, notes=("The outputs agree.",))
        name, reference, how = found
        varying = [
            n
            for n in present
            if n in self._second and _leaf_difference(self._first[n], self._second[n])
        ]
        same_form = _form(self._first[name]) == _form(self._first[reference])
        if len(varying) == len(present) and same_form and not callable(self._check):
            note = "Outputs were not checked: they are random, or change from call to call."
            return Outcome(None, notes=(note,))
        unsteady = f"; {' and '.join(varying)} also changed from call to call" * bool(varying)
        said = f"{name} and {reference} give different results ({how}{unsteady}), so neither wins."
        return Outcome(False, (_differing(said),))


def _differing(message: str) -> Finding:
    remedy = "Mend the wrong one, or say what is close enough with `check`."
    return Finding("outputs-differ", "warning", message, remedy)


def _form(output: Output) -> list[tuple[int, ...]]:
    return [values.data.shape for _, values in output.leaves]


def _leaf_difference(a: Output, b: Output) -> str | None:
    if len(a.leaves) != len(b.leaves):
        return f"{len(a.leaves)} arrays or values against {len(b.leaves)}"
    for (label, x), (_, y) in zip(a.leaves, b.leaves, strict=True):
        if how := difference(x, y):
            return how if len(a.leaves) == 1 else f"{label}: {how}"
    return None


def _buffers(outputs: object) -> list[tuple[str, Array]]:
    if outputs is None:
        return []
    if isinstance(outputs, Mapping):
        named = [(str(key), value) for key, value in outputs.items()]
    else:
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        named = [(f"output {i}", value) for i, value in enumerate(listed, 1)]
    found = []
    for label, value in named:
        if (array := _backends.as_array(value)) is None or array.write is None:
            raise TypeError(
                f"`outputs` takes writable arrays and buffers, not {type(value).__name__}."
            )
        found.append((label, array))
    return found


def _poisoned(values: Values) -> Values:
    """NaN for floats. For the rest, bits that no float or likely integer has: 0xFF bytes are a
    NaN in a buffer of unknown type, but -1 is a common integer."""
    data = values.data
    if data.dtype.kind in "fc":
        return Values(np.full_like(data, np.nan), values.dtype)
    byte = 0xFF if values.dtype == "bytes" else 0x01 if data.dtype.kind == "b" else 0xA5
    return Values(
        np.full(data.nbytes, byte, np.uint8).view(data.dtype).reshape(data.shape), values.dtype
    )


def _is_poison(values: Values) -> Any:
    """Where poison is left. In types too narrow to hold a telling value, only all of it counts."""
    data = values.data
    if data.dtype.kind in "fc":
        return np.isnan(data)
    same = data == _poisoned(values).data
    return same if data.itemsize >= 4 else np.broadcast_to(same.all(), data.shape)


def _leaves(value: Any, label: str, depth: int = 0) -> list[tuple[str, Values]]:
    if array := _backends.as_array(value):
        return [(label, array.read())]
    if isinstance(value, np.generic):
        return [(label, Values(np.array(value), value.dtype.name))]
    if isinstance(value, numbers.Number | str | bytes):
        return [(label, _python_values(value))]
    if depth > 8:
        return []
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        keys = sorted(value, key=repr)
        return [x for key in keys for x in _leaves(value[key], f"{label}[{key!r}]", depth + 1)]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        if value and set(map(type, value)) <= {int, float, bool}:
            return [(label, _python_values(value))]
        return [
            x for i, item in enumerate(value) for x in _leaves(item, f"{label}[{i}]", depth + 1)
        ]
    if hasattr(value, "to_numpy"):  # pandas and its kin
        data = np.array(value.to_numpy())
        return [(label, Values(data, data.dtype.name))]
    return []


def _python_values(value: Any) -> Values:
    """A Python float may have come from float32, through `.item()`."""
    data = np.array(value)
    return Values(data, "float32" if data.dtype.kind in "fc" else data.dtype.name)


def _copied(value: Any) -> Any:
    """A copy for the user's check: torch tensors stay tensors, other arrays become NumPy's."""
    if hasattr(value, "detach") and hasattr(value, "clone"):
        return value.detach().to("cpu").clone()
    if array := _backends.as_array(value):
        return array.read().data
    if type(value) in (list, tuple):
        return type(value)(_copied(item) for item in value)
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    try:
        return copy.deepcopy(value)
    except Exception:  # an event or a handle, which cannot change under us
        return value
