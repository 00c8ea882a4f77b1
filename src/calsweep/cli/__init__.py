"""The command line. It imports the engine only once the arguments have been read."""

import argparse
import io
import sys
from collections.abc import Sequence

from calsweep.cli.parsers import make_parsers
from calsweep.core.errors import InputError, JobError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = make_parsers()
    if not words or words[0] not in commands:
        if not parser.parse_args(words).version:
            parser.print_help()
            return 2
        from importlib.metadata import version

        print("calsweep", version("calsweep"))
        return 0
    options = commands[words[0]].parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has ε, or users' names
        sys.stdout.reconfigure(errors="backslashreplace")
    if "torch" not in sys.modules:
        from calsweep.core import process

        process.set_up(runs_jobs=words[0] == "run")
    options.at_end = []  # what a command wants done with its exit status, once all is printed
    status = _status_of(words[0], options)
    for finish in options.at_end:
        finish(status)
    return status


def _status_of(command: str, options: argparse.Namespace) -> int:
    try:
        from calsweep.cli.commands import COMMANDS

        return COMMANDS[command](options)
    except (InputError, JobError, OSError, MemoryError) as error:
        from calsweep.core import messages

        notes = getattr(error, "__notes__", [])
        messages.say("error", " ".join([str(error) or "Out of memory.", *notes]))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        said = "Interrupted."
        if command in ("run", "demo"):
            said += " Jobs that had finished are in the results folder."
        print(said, *getattr(interrupt, "__notes__", []), sep="\n", file=sys.stderr)
        return _INTERRUPTED
