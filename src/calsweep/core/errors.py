"""What calsweep raises and warns, and helpers that word it."""

import difflib
import re
import traceback
from collections.abc import Iterable

OR_DROP = "Or leave such rows out with data.invalid=drop, and a gate will take them at their worst."
FIX_OR_DROP = (
    "Fix the row. If the model gave no answer, mark it as true in a column `unanswered`. " + OR_DROP
)

_LOGIN = re.compile(r"(://|\b(?:s3|gs|gcs):/*)[^\s/:@]*:\S*@")
_SECRET_OPTION = re.compile(
    r"([?&][\w-]*(secret|token|sig|password|credential|key)[\w-]*=)[^\s&]*", re.I
)


class InputError(ValueError):
    """Bad input or config. The message says where the fault is and what to do about it."""

    row = -1  # of the source, if one is at fault

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class TooEarlyError(InputError):
    """A log has no period to judge yet. On the command line, that is inconclusive."""


class JobError(RuntimeError):
    """A job failed in another process, or with it."""


class DeviceError(RuntimeError):
    """A device could not compile or run the kernels, or gave wrong answers."""


class InvalidRowError(Exception):
    """A kernel has flagged a row. The pass catches this, and words the `InputError`."""

    def __init__(self, row: int) -> None:
        self.row = row  # its number in the source


class UnparsedColumnError(LookupError):
    """A file has this column, but no setting uses it, so its type was never worked out."""


class OutOfMemoryError(MemoryError):
    """Memory ran out. The message names the limit that was met, and the ways out."""


class ResultWarning(UserWarning):
    """A result was computed, but should be read with care."""


def without_secrets(text: str) -> str:
    """The text with the credentials taken out of any URI in it."""
    return _SECRET_OPTION.sub(r"\1***", _LOGIN.sub(r"\1", text)) if ":" in text else text


def reason_of(error: Exception, path: object) -> str:
    """A library's message on one line, for one of ours that names the path already."""
    text = re.sub(rf"(['\"])\S*{re.escape(str(path))}\1", "", str(error))
    return " ".join(text.split()).replace(" :", ":").rstrip(".: ")[:300] or type(error).__name__


def listing(items: Iterable[object], most: int = 20) -> str:
    """The items, quoted and cut short if there are many."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest if shown else "none"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    by_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), by_case, n=1)
    return f" Did you mean {by_case[nearest[0]]!r}?" if nearest else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_row(file: object, column: str, row: int, complaint: str) -> InputError:
    return InputError(f"{file}, column {column!r}, row {row} (counting from 0): {complaint}")


def require(holds: object, key: str, demand: str) -> None:
    if not holds:
        raise InputError(f"{key} must {demand}.")


def describe(error: Exception) -> str:
    """Word an error for the user. One that is not ours is prefixed with its type."""
    is_worded = isinstance(error, InputError | DeviceError | JobError | OutOfMemoryError)
    return without_secrets(str(error) if is_worded else f"{type(error).__name__}: {error}")


def is_foreseen(error: Exception) -> bool:
    """Whether an error is expected. Any other is a bug in calsweep, and gets a traceback."""
    return isinstance(error, InputError | DeviceError | JobError | OSError | MemoryError)


def portable(error: Exception, addition: str = "") -> Exception:
    """Copy an error for another process. A traceback cannot go with it, so it is printed here."""
    if not is_foreseen(error):
        traceback.print_exception(error)
    kinds = (kind for kind in (TooEarlyError, InputError) if isinstance(error, kind))
    return next(kinds, JobError)(describe(error) + addition)
