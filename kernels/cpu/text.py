"""Scans of raw text, which say where a parser can safely be given a part of it."""

from calsweep.kernels.cpu.launch import Array, kernel

_QUOTE, _BACKSLASH, _NEWLINE, _RETURN, _SPACE = b'"\\\n\r '
_OPENING, _CLOSING = tuple(b"[{"), tuple(b"]}")


@kernel
def whole_records(text: Array, separator: int) -> tuple[int, int]:
    """Of delimited text: where its last whole record ends, and where a stray quote is, or −1.

    A quote opens a field only at its start. It is stray if its field runs over a line break and
    then closes anywhere but at a field's end.
    """
    end, opened, at_start, has_break, at = 0, -1, True, False, 0
    while at < len(text):
        byte = text[at]
        is_break = byte in (_NEWLINE, _RETURN)
        if opened < 0:
            if byte == _QUOTE and at_start:
                opened, has_break = at, False
            elif is_break:
                end = at + 1
            at_start = is_break or byte == separator
        elif byte != _QUOTE:
            has_break |= is_break
        elif at + 1 < len(text) and text[at + 1] == _QUOTE:
            at += 1
        else:
            following = text[at + 1] if at + 1 < len(text) else _NEWLINE
            is_end = following == separator or following in (_NEWLINE, _RETURN, _SPACE)
            if has_break and not is_end:
                return end, opened
            opened = -1
        at += 1
    return end, -1


@kernel
def nested_beyond(text: Array, most: int) -> int:
    """Of JSON lines: where brackets first nest more deeply than that, or −1."""
    depth, in_string, is_escaped = 0, False, False
    for at in range(len(text)):
        byte = text[at]
        if byte == _NEWLINE:
            depth, in_string, is_escaped = 0, False, False
        elif in_string:
            in_string = is_escaped or byte != _QUOTE
            is_escaped = not is_escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = True
        elif byte in _CLOSING:
            depth = max(0, depth - 1)
        elif byte in _OPENING:
            depth += 1
            if depth > most:
                return at
    return -1
