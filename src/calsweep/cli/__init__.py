"""The command line. It imports the engine only once the arguments have been read."""

import argparse
import atexit
import functools
import gc
import importlib.resources
import importlib.util
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from calsweep.cli.parsers import make_parsers
from calsweep.core.errors import InputError, JobError, counted, listing

if TYPE_CHECKING:
    from calsweep.io.storage.table_file import Output

_DEMO_OVERRIDES = ["data.by=model", "data.id=image", "slices=noise"]
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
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
        _size_thread_pools()
        _collect_garbage_seldom()
        if words[0] == "run":
            _leave_pandas_unloaded()
    options.at_end = []  # what a command wants done with its exit status, once all is printed
    status = _status_of(_COMMANDS[words[0]], options)
    for finish in options.at_end:
        finish(status)
    return status


def _status_of(command: Callable[[argparse.Namespace], int], options: argparse.Namespace) -> int:
    try:
        return command(options)
    except (InputError, JobError, OSError, MemoryError) as error:
        from calsweep.core import messages

        messages.say(
            "error", " ".join([str(error) or "Out of memory.", *getattr(error, "__notes__", [])])
        )
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        finished = " Jobs that had finished are in the results folder." * (command in (_run, _demo))
        print(
            f"Interrupted.{finished}",
            *getattr(interrupt, "__notes__", []),
            sep="\n",
            file=sys.stderr,
        )
        return _INTERRUPTED


def _size_thread_pools() -> None:
    from calsweep.core import machine

    cores = machine.cores()
    if cores < (os.cpu_count() or 1) and "OMP_NUM_THREADS" not in os.environ:
        os.environ.update(machine.thread_settings(cores) | dict(os.environ))


def _collect_garbage_seldom() -> None:
    """Imports create many objects, which every collection and the exit would traverse."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _leave_pandas_unloaded() -> None:
    """Make pyarrow's one attempt to import pandas fail, as a run never has pandas objects."""
    import pyarrow as pa

    class Refusal:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, refusal := Refusal())
    pa.scalar(0)
    sys.meta_path.remove(refusal)


def _run(options: argparse.Namespace) -> int:
    if options.defaults:
        from calsweep.config.defaults import described

        print(described(), end="")
        return 0
    from calsweep.cli import terminal
    from calsweep.sweep.cluster import torchrun
    from calsweep.sweep.run import Sweep

    paths = [word for word in options.words if _is_path(word)]
    overrides = [word for word in options.words if word not in paths]
    join = functools.partial(torchrun.join, options.at_end.append)
    sweep = Sweep(paths, options.out, overrides, options.config or [], options.multirun, join)
    return terminal.follow(sweep)


def _is_path(word: str) -> bool:
    from calsweep.io.read.paths import matching

    if not (match := re.match(r"[+~]*([\w.]+)=", word)) or matching(word):
        return True
    # A hive path that does not exist, such as model=a/test.parquet, is a path all the same.
    return "/" in word and "." not in match[1] and not match[1].endswith("path")


def _output(options: argparse.Namespace, command: str) -> "Output":
    from calsweep.io.storage.table_file import Output

    return Output(options.out, command, options.force)


def _apply(options: argparse.Namespace) -> int:
    from calsweep.core import messages
    from calsweep.engine.serving.apply import apply

    choice = options.calibrator, options.source
    made = apply(options.results, options.path, _output(options, "apply"), *choice, options.words)
    messages.done(
        f"Wrote {counted(made.rows, 'row')} to {made.target}, with {listing(made.columns)} under "
        f"the calibrator {made.fit.calibrator} of {made.fit.source}.",
        warnings=made.warnings,
    )
    return 0


def _audit(options: argparse.Namespace) -> int:
    from calsweep.core import messages
    from calsweep.engine.audit import audit

    amount = options.size, options.share
    drawn = audit(options.path, _output(options, "audit"), *amount, options.seed, options.words)
    messages.done(
        f"Wrote {drawn.rows:,} of {drawn.of_rows:,} rows to {drawn.target}, each with the "
        f"propensity {drawn.propensity:.4g}. Verify every one, and then run that file.",
        warnings=drawn.warnings,
    )
    return 0


def _import(options: argparse.Namespace) -> int:
    from calsweep.core import messages

    out = _output(options, "import")
    given = options.source, out, options.task, not options.unchecked
    choices = options.score, options.confidence, options.scale
    if (options.harness == "openai") != bool(options.labels):
        raise InputError("--labels FILE goes with openai, which needs it: a table of id and label.")
    if options.harness == "openai":
        from calsweep.harness.importers.openai import import_openai

        if any(choices) or options.task or options.unchecked:
            raise InputError("openai takes only --labels and -o. Leave the other options out.")
        made = import_openai(options.source, options.labels, out)
    elif options.harness == "lm-eval":
        from calsweep.harness.importers.lm_eval import import_lm_eval

        if any(choices[1:]):
            raise InputError("--confidence and --scale are for inspect. Leave them out.")
        made = import_lm_eval(*given, options.score)
    elif importlib.util.find_spec("inspect_ai") is None:
        raise InputError("This needs Inspect. Install it: pip install 'inspect-ai>=0.3.298'")
    else:
        from calsweep.harness.importers.inspect_logs import Choices, import_inspect

        made = import_inspect(*given, Choices(*choices))
    messages.done(*made.lines, warnings=made.warnings)
    return 0


def _leaderboard(options: argparse.Namespace) -> int:
    from calsweep import api
    from calsweep.cli import terminal

    terminal.leaderboard(api.load(options.results))
    return 0


def _report(options: argparse.Namespace) -> int:
    out = _output(options, "report") if options.out else None
    _write_report(options.results, out, options.format)
    return 0


def _write_report(folder: str, out: "Output | None" = None, form: str = "html") -> None:
    from calsweep import api
    from calsweep.core import messages
    from calsweep.io import storage
    from calsweep.io.results.folder import REPORT
    from calsweep.io.storage.seals import sealed_text
    from calsweep.io.storage.table_file import atomic_write

    results = api.load(folder)
    target = storage.locate(out.typed) if out else storage.locate(folder) / REPORT
    if form == "html":
        from calsweep.report.page import render

        if not target.name.lower().endswith((".html", ".htm")):
            raise InputError(
                f"{target}: the report is a web page. Name it .html, or choose another --format."
            )
        text = render(results)
    else:
        from calsweep.report.formats import FORMATS

        if target.name.lower().endswith(".parquet"):
            raise InputError(f"{target}: the report is text. Give it another name.")
        text = FORMATS[form](results)
        if not out:
            print(text, end="")
            return
    with atomic_write(out.file() if out else target) as aside:
        aside.write(sealed_text(text, "report", is_json=form == "json"))
    messages.done(f"The report is {target}")


def _doctor(_: argparse.Namespace) -> int:
    from calsweep.cli import doctor

    return doctor.examine()


def _demo(options: argparse.Namespace) -> int:
    from calsweep.cli import terminal
    from calsweep.sweep.run import Sweep

    with importlib.resources.as_file(
        importlib.resources.files("calsweep") / "digits.parquet"
    ) as path:
        print(
            "Three small networks read handwritten digits. Each one's temperature is fitted on\n"
            "clean images, and then scored on others under rising noise.\n"
        )
        sweep = Sweep([str(path)], options.out, [*_DEMO_OVERRIDES, *options.words], [], False)
        status = terminal.follow(sweep)
    if sweep.folder.key_columns() is not None:
        _write_report(sweep.folder.location.typed)
    return status


_COMMANDS = {
    "run": _run,
    "demo": _demo,
    "leaderboard": _leaderboard,
    "report": _report,
    "apply": _apply,
    "audit": _audit,
    "import": _import,
    "doctor": _doctor,
}
