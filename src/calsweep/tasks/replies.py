"""Reading a model's reply. What is not plainly there is not guessed."""

import re


def field(reply: str, name: str, pattern: str) -> str | None:
    """The value after `NAME:`, if it fits the pattern and every such line agrees.

    Words may follow it, but no further number or choice, as in "3 or 4".
    """
    plain = re.sub(r"[*_`]", "", reply)
    rests = re.findall(rf"\b{name}[ \t]*:\s*(.*)", plain, re.IGNORECASE)
    matches = (re.fullmatch(rf"({pattern})(?!\w| or )\D*", rest, re.IGNORECASE) for rest in rests)
    values = {match[1].lower() for match in matches if match}
    return values.pop() if len(values) == 1 else None
