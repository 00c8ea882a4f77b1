"""One-line messages for the terminal, in which users' text stays text."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}


def printable(text: str) -> str:
    """With anything that a terminal would obey written out instead."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(kind: str, message: str) -> None:
    line = Text.assemble((f"{kind}: ", _STYLES[kind]), printable(message))
    Console(stderr=True).print(line, soft_wrap=True)


def done(*lines: str, warnings: Iterable[str] = ()) -> None:
    """How a command that writes one file ends."""
    for warning in warnings:
        say("warning", warning)
    print(*map(printable, lines), sep="\n")
