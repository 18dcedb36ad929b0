"""Reading per-call times that other people saved or pasted. `docs/files.md` has the rules."""

from __future__ import annotations

import dataclasses
import os
import re
import unicodedata
from pathlib import Path

from gpunb._results.files import FileError, read_text
from gpunb._results.times.cells import Unreadable, size_of
from gpunb._results.times.layout import find_table
from gpunb._results.times.logs import read_log
from gpunb._results.times.tables import read_table
from gpunb._results.timing import Timing, analyze

MOST_BYTES = 200_000_000  # some ten million rows
# How the files of the other readers begin.
SAVED = r'"format":\s*"gpunb"'
TRACE = r'"traceEvents"|"ph":\s*"|Total Time[^\n]{0,40}Instances'


def read_times(path: str | os.PathLike[str], *, unit: str | None = None) -> dict[str, Timing]:
    """Analyse a table, list or log of per-call times, in order from the first call.

    `unit`, such as "ms", is for times whose unit the file does not give. A file that is ambiguous
    or damaged raises ValueError with the place.
    """
    given = None if unit is None else size_of(str(unit))
    if unit is not None and given is None:
        raise ValueError(f"The unit is one of ns, us, ms, s, min and h, not {unit!r}.")
    text = _plain(read_text(path, MOST_BYTES))
    if re.search(f"{SAVED}|{TRACE}", text[:100_000]):
        raise FileError(f"{path} is a saved result or a trace: use `load` or `read_trace`.")
    try:
        table = find_table(text)
        series, notes = read_table(table, given) if table else read_log(text, given)
    except Unreadable as error:
        raise FileError(f"{path}: {error}.".replace("?.", "?")) from None
    timings = {}
    for one in series:
        name = one.name or Path(path).name.partition(".")[0] or "times"
        timing = analyze(one.seconds, name=name, startup=one.startup)
        timings[name] = dataclasses.replace(timing, notes=(*timing.notes, *notes))
    return timings


def _plain(text: str) -> str:
    """Without colour codes or typographic gaps in numbers, and with one form of each character."""
    text = re.sub(r"\x1b\[[\d;]*[A-Za-z]|\ufeff", "", re.sub(r"\r+\n|\r", "\n", text))
    if text.isascii():
        return text
    text = re.sub(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))", "", text)
    return unicodedata.normalize("NFKC", text)
