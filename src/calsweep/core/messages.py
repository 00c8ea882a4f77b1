"""One-line messages for the terminal, in which users' text stays text."""

import re
import warnings
import zlib
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from calsweep.core.errors import ResultWarning

LONGEST_NAME, LONGEST_MESSAGE = 200, 4000  # characters that are shown
# A quoted name, a word with a slash or with a dot in it, and a number with its noun.
_PARTICULARS = re.compile(r"'[^']*'|\S*(?:/|\.\w)\S*|\d[\d,]*(?: \w+)?")
_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}


def printable(text: str) -> str:
    """Escape every character that a terminal would obey rather than show."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def clipped(text: str, most: int = LONGEST_NAME) -> str:
    """Leave out the middle of a long text. A checksum keeps two such texts apart."""
    if len(text) <= most:
        return text
    checksum, kept = zlib.crc32(text.encode(errors="replace")), most // 3
    return f"{text[:kept]}… ({len(text):,} characters, {checksum:08x}) …{text[-kept:]}"


def say(kind: str, message: str) -> None:
    line = Text.assemble((f"{kind}: ", _STYLES[kind]), printable(clipped(message, LONGEST_MESSAGE)))
    Console(stderr=True).print(line, soft_wrap=True)


def done(*lines: str, warnings: Iterable[str] = ()) -> None:
    """Print the warnings and last lines of a command that has written a file."""
    for warning in warnings:
        say("warning", warning)
    print(*map(printable, lines), sep="\n")


def condensed(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Keep one warning of each kind. Each comes as its text, and that text with its job's name.

    Warnings are of one kind if they differ only in numbers, names and paths.
    """
    kinds: dict[str, list[str]] = {}
    for text, shown in warnings:
        kinds.setdefault(_PARTICULARS.sub("", text), []).append(shown)
    return [
        f"{first} {len(rest):,} more like it: see the table `jobs`." if rest else first
        for first, *rest in kinds.values()
    ]


def warn(messages: Iterable[str]) -> None:
    """Issue each kind of message once, as a warning at the user's line, two calls up."""
    for message in condensed((message, message) for message in messages):
        warnings.warn(message, ResultWarning, stacklevel=3)
