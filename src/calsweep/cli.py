"""The command line. It imports the engine only once the arguments have been read."""

import argparse
import atexit
import gc
import importlib.resources
import importlib.util
import io
import os
import re
import sys
from collections.abc import Sequence

from calsweep.errors import InputError, counted, listing

_EXAMPLES = """\
examples:
  calsweep run preds.parquet
  calsweep run preds.parquet -o results 'binning.bins=[10,15,30]' slices=subject
  calsweep run 'ckpt/step_{step}.parquet' split.fit_path='val/step_{step}.parquet'
  calsweep run answers.parquet data.by=model data.id=question 'data.scale=[0,100]'
  calsweep run 'models/{model}.parquet' compare.baseline=resnet
  calsweep run preds.parquet gate.epsilon=0.05 slices=subject
  calsweep run shards/ sweep=thorough --config mine.yaml
  calsweep run preds.parquet -m bootstrap.seed=0,1,2
  calsweep run 's3://bucket/runs/*.parquet' -o results cluster=slurm cluster.partition=gpu

exit status: 0 done, 1 a job failed, 2 bad input or config, 3 a gate failed,
4 a gate was inconclusive"""

_RUN = """\
Measure calibration before and after temperature scaling, and write the tables metrics, bins,
calibrators, comparisons, gates and jobs as Parquet.

A PATH is a file, a folder of shards, or a glob; {name} in a glob becomes a column. Files are
Parquet, CSV, TSV, JSON Lines, Arrow IPC or .npz, compressed or not. Each
needs the columns logits and label, probs and label, or confidence and correct. The temperature
is fitted where a column `split` is val, and scored where it is test; without one it is
cross-fitted.

key=value changes a setting, and --defaults lists them all. Ready sweeps:
sweep=quick, sweep=thorough, sweep=bins, sweep=temperatures, sweep=metrics, sweep=calibrators,
sweep=gate, sweep=tail, sweep=drift, sweep=robustness, sweep=judges, sweep=repeats,
sweep=severity, sweep=abstention, sweep=routing, sweep=verification, sweep=evidence.

cluster=local and cluster=slurm spread the jobs over workers. The same command again does only
what is missing from its results folder."""

_DEMO_OVERRIDES = ["data.by=model", "data.id=image", "slices=noise"]
_INTERRUPTED = 130


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="calsweep",
        description="Calibration sweeps over millions of predictions, with intervals that cover.",
        epilog=_EXAMPLES.replace("examples:\n", "examples:\n  calsweep demo\n"),
        formatter_class=raw,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="evaluate predictions",
        usage="calsweep run PATH... [-o DIR] [--config FILE.yaml] [-m] [key=value ...]",
        description=_RUN,
        epilog=_EXAMPLES,
        formatter_class=raw,
    )
    run.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    run.add_argument(
        "--config", metavar="FILE.yaml", help="your own settings, laid over the defaults"
    )
    run.add_argument(
        "-m", "--multirun", action="store_true", help="a job for each value of key=a,b"
    )
    run.add_argument("--defaults", action="store_true", help="show every setting and exit")
    demo = commands.add_parser(
        "demo",
        help="run the bundled example",
        description="Evaluate three small networks that read digits under rising noise.",
    )
    demo.add_argument("words", nargs="*", metavar="key=value", help="settings, as for `run`")
    for command in run, demo:
        command.add_argument(
            "-o", "--out", metavar="DIR", help="the results folder (default: a new one in outputs/)"
        )
    apply = commands.add_parser(
        "apply",
        help="calibrate new predictions",
        usage="calsweep apply DIR PATH -o FILE [--calibrator NAME] [--source PATH] [key=value ...]",
        description="Stream predictions through a calibrator that was fitted in the results folder "
        "DIR. Their column is replaced by calibrated probabilities, and the others are kept.",
    )
    apply.add_argument("results", help=argparse.SUPPRESS, metavar="DIR")
    apply.add_argument("path", help=argparse.SUPPRESS, metavar="PATH")
    apply.add_argument("--calibrator", metavar="NAME", help="which, if several were fitted")
    apply.add_argument(
        "--source", help="whose fit, if DIR has several jobs: a source or a job's id"
    )
    audit = commands.add_parser(
        "audit",
        help="draw a sample to verify",
        usage="calsweep audit PATH -o FILE [--size N | --share S] [--seed N] [data.id=COLUMN]",
        description="Draw rows at random, whatever their confidence, and write them with their "
        "propensity. With data.id, whole units are drawn. By default 10%, and 2,000 at most.",
    )
    audit.add_argument("path", help=argparse.SUPPRESS, metavar="PATH")
    amount = audit.add_mutually_exclusive_group()
    amount.add_argument("--size", type=int, metavar="N", help="how many rows or units")
    amount.add_argument("--share", type=float, metavar="S", help="what share of them")
    audit.add_argument("--seed", type=int, default=0, metavar="N", help="for another sample")
    importer = commands.add_parser(
        "import",
        help="convert the logs of lm-eval or Inspect",
        description="Turn a log, or a folder of them, into a file that `calsweep run` takes with "
        "no further settings. Each accuracy is checked against the harness's own.",
    )
    importer.add_argument("harness", choices=["lm-eval", "inspect"])
    importer.add_argument("source", metavar="SOURCE", help="a log, or a folder of logs")
    importer.add_argument("--task", metavar="NAME", help="only this task")
    importer.add_argument("--unchecked", action="store_true", help="warn if an accuracy differs")
    of_inspect = importer.add_argument_group("for inspect")
    of_inspect.add_argument("--score", metavar="NAME", help="a scorer, or SCORER.KEY")
    of_inspect.add_argument(
        "--confidence",
        metavar="FIELD",
        help="a field of the score or of the sample's metadata (default: any logprobs)",
    )
    of_inspect.add_argument(
        "--scale", nargs=2, type=float, metavar=("LOW", "HIGH"), help="that field's range"
    )
    for command in apply, audit:
        command.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for command in apply, audit, importer:
        command.add_argument(
            "-o", "--out", metavar="FILE", required=True, help="the Parquet file to write"
        )

    board = commands.add_parser(
        "leaderboard",
        help="rank the models that pass their gate",
        description="Rank by accuracy the models that passed their gate, and list the rest apart.",
    )
    board.add_argument("results", metavar="DIR", help="the folder of a run with a gate")
    report = commands.add_parser(
        "report",
        help="write a page of verdicts and pictures",
        description="Write one HTML file that opens anywhere, from the jobs that have finished.",
    )
    report.add_argument("results", metavar="DIR", help="a results folder")
    report.add_argument("-o", "--out", metavar="FILE", help="the page (default: DIR/report.html)")
    about = "show versions and devices, and check every kernel on each device"
    commands.add_parser("doctor", help=about, description=f"{about.capitalize()}.")
    return parser, commands.choices


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = _parsers()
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
    try:
        return _COMMANDS[words[0]](options)
    except (InputError, OSError) as error:
        from calsweep import messages

        messages.say("error", " ".join([str(error), *getattr(error, "__notes__", [])]))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        finished = "Interrupted. Jobs that had finished are in the results folder."
        print(finished, *getattr(interrupt, "__notes__", []), sep="\n", file=sys.stderr)
        return _INTERRUPTED


def _size_thread_pools() -> None:
    from calsweep import machine

    cores = machine.cores()
    if cores < (os.cpu_count() or 1) and "OMP_NUM_THREADS" not in os.environ:
        os.environ.update(machine.thread_settings(cores) | dict(os.environ))


def _collect_garbage_seldom() -> None:
    """The imports leave a great many objects, which each collection, and the exit, would walk."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _run(options: argparse.Namespace) -> int:
    if options.defaults:
        from calsweep.config.defaults import described

        print(described(), end="")
        return 0
    from calsweep import terminal
    from calsweep.sweep import Sweep

    paths = [word for word in options.words if _is_path(word)]
    overrides = [word for word in options.words if word not in paths]
    return terminal.follow(Sweep(paths, options.out, overrides, options.config, options.multirun))


def _is_path(word: str) -> bool:
    from calsweep.read.paths import matching

    if not (found := re.match(r"[+~]*([\w.]+)=", word)) or matching(word):
        return True
    # A hive path that does not exist, such as model=a/test.parquet, is a path all the same.
    return "/" in word and "." not in found[1] and not found[1].endswith("path")


def _apply(options: argparse.Namespace) -> int:
    from calsweep import messages
    from calsweep.apply import apply

    choice = options.calibrator, options.source
    made = apply(options.results, options.path, options.out, *choice, options.words)
    messages.done(
        f"Wrote {counted(made.rows, 'row')} to {made.target}, with {listing(made.columns)} under "
        f"the calibrator {made.fit.calibrator} of {made.fit.source}.",
        warnings=made.warnings,
    )
    return 0


def _audit(options: argparse.Namespace) -> int:
    from calsweep import messages
    from calsweep.audit import audit

    amount = options.size, options.share
    drawn = audit(options.path, options.out, *amount, options.seed, options.words)
    messages.done(
        f"Wrote {drawn.rows:,} of {drawn.of_rows:,} rows to {drawn.target}, each with the "
        f"propensity {drawn.propensity:.4g}. Verify every one, and then run that file.",
        warnings=drawn.warnings,
    )
    return 0


def _import(options: argparse.Namespace) -> int:
    from calsweep import messages

    given = options.source, options.out, options.task, not options.unchecked
    choices = options.score, options.confidence, options.scale
    if options.harness == "lm-eval":
        from calsweep.importers.lm_eval import import_lm_eval

        if any(choices):
            raise InputError("--score, --confidence and --scale are for inspect. Leave them out.")
        made = import_lm_eval(*given)
    elif importlib.util.find_spec("inspect_ai") is None:
        raise InputError("This needs Inspect. Install it: pip install inspect-ai")
    else:
        from calsweep.importers.inspect_logs import Choices, import_inspect

        made = import_inspect(*given, Choices(*choices))
    messages.done(*made.lines, warnings=made.warnings)
    return 0


def _leaderboard(options: argparse.Namespace) -> int:
    from calsweep import api, terminal

    terminal.leaderboard(api.load(options.results))
    return 0


def _report(options: argparse.Namespace) -> int:
    _write_report(options.results, options.out)
    return 0


def _write_report(folder: str, out: str | None = None) -> None:
    from calsweep import api, messages, storage
    from calsweep.report import page

    results = api.load(folder)
    target = storage.locate(out) if out else storage.locate(folder) / page.NAME
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"{target}: the report is a web page. Name it .html.")
    page.write_report(results, target)
    messages.done(f"The report is {target}")


def _doctor(_: argparse.Namespace) -> int:
    from calsweep import doctor

    return doctor.examine()


def _demo(options: argparse.Namespace) -> int:
    from calsweep import terminal
    from calsweep.sweep import Sweep

    with importlib.resources.as_file(
        importlib.resources.files("calsweep") / "digits.parquet"
    ) as path:
        print(
            "Three small networks read handwritten digits. Each one's temperature is fitted on\n"
            "clean images, and then scored on others under rising noise.\n"
        )
        sweep = Sweep([str(path)], options.out, [*_DEMO_OVERRIDES, *options.words], None, False)
        status = terminal.follow(sweep)
    if sweep.folder.key_columns() is not None:
        _write_report(sweep.folder.place.typed)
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
