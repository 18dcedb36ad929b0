"""Taking this machine's user name, host name and home folder out of text that will be shared."""

from __future__ import annotations

import getpass
import os
import re
import socket
import sys
from contextlib import suppress

_EDGE = r"(?:(?<![\w.])|(?<=\dm))"  # a terminal's colour code ends in a digit and m


def anonymous(text: str) -> str:
    """A name that could be an ordinary word, such as `max` or `gpu`, is replaced only where it
    can be nothing else: in a path, beside an @, or alone on a line."""
    parts = re.split(r"(;base64,[\w+/=]*)", text)
    return "".join(part if i % 2 else _anonymous(part) for i, part in enumerate(parts))


def _anonymous(text: str) -> str:
    for folder, stand_in in ((sys.prefix, "ENV"), (os.path.expanduser("~"), "~")):
        if len(folder) > len("/usr"):
            for form in (folder, folder.replace("\\", "\\\\"), folder.replace("\\", "/")):
                text = re.sub(rf"{_EDGE}{re.escape(form)}(?![\w-])", stand_in, text)
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        if not name or name == "localhost" or name not in text:
            continue
        word = rf"(?:(?<![\w-])|(?<=\dm)){re.escape(name)}(?![\w-])"
        if len(name) < 8 and (name.isalpha() or len(name) < 5):
            word = rf"(?<=[/\\]){word}(?=[/\\])|(?<=@){word}|{word}(?=@)|^{word}$"
        text = re.sub(word, stand_in, text, flags=re.MULTILINE)
    return text
