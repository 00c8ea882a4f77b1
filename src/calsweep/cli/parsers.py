"""The commands' arguments and help."""

import argparse
from typing import NoReturn

from calsweep.core.errors import without_secrets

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
  calsweep run --config-dir conf +experiment=nightly '~gate.epsilon' --cfg job
  calsweep run 's3://bucket/runs/*.parquet' -o results cluster=slurm cluster.partition=gpu

exit status: 0 done, 1 a job failed, 2 bad input or config, 3 a gate failed,
4 a gate was inconclusive"""

_RUN = """\
Measure calibration before and after temperature scaling, and write the tables metrics, bins,
calibrators, comparisons, gates and jobs as Parquet.

A PATH is a file, a folder of shards, or a glob; {name} in a glob becomes a column. Files are
Parquet, CSV, TSV, JSON, Arrow IPC, .xlsx, .npz, .npy, .safetensors or .pt, compressed or not. Each
needs the columns logits and label, probs and label, or confidence and correct; labels in another
file go in data.labels_path. A language model's confidence can be a reply in data.confidence, or
data.answers, data.logprob, data.token_logprobs, data.top_logprobs or data.uncertainty; if a model
graded its answers, name that column in data.judge. Calibrators are fitted where a column `split` is
val, and scored where it is test; without one they are cross-fitted.

key=value changes a setting, and --defaults lists those that matter to the command. Presets:
sweep=quick, sweep=thorough, sweep=bins, sweep=temperatures, sweep=metrics, sweep=calibrators,
sweep=gate, sweep=tail, sweep=drift, sweep=robustness, sweep=judges, sweep=repeats,
sweep=severity, sweep=abstention, sweep=routing, sweep=verification, sweep=evidence,
sweep=discover, sweep=conformal, sweep=ood, sweep=risk, sweep=monitor.

cluster=local and cluster=slurm spread the jobs over workers. The same command again does only
what is missing from its results folder."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with the message, less any credentials in what it repeats of the command."""
        super().error(without_secrets(message))


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser of the whole command line, and each command's by its name."""
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="calsweep",
        description="Calibration sweeps over millions of predictions, with confidence intervals.",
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
        "--config",
        action="append",
        metavar="FILE.yaml",
        help="your own settings, laid over the defaults; several are laid over each other",
    )
    run.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        metavar="DIR",
        help="a folder of your own groups, presets and experiments, and perhaps a config.yaml",
    )
    run.add_argument("--config-name", "-cn", metavar="NAME", help="another than its config.yaml")
    run.add_argument(
        "--cfg", "-c", choices=["job", "hydra", "all"], help="show the config and exit"
    )
    run.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always does
    run.add_argument(
        "-m", "--multirun", action="store_true", help="a job for each value of key=a,b"
    )
    run.add_argument(
        "--defaults",
        action="store_true",
        help="show the settings for this input, these studies and this launcher, and exit; alone, "
        "the common ones, or all into a pipe or a file",
    )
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
        "--source", help="whose fit, if DIR has several jobs: a source, a way or a job's id"
    )
    audit = commands.add_parser(
        "audit",
        help="draw a sample to verify, or to label behind a judge",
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
        help="convert the logs of lm-eval or Inspect, or an API's responses",
        description="Turn a log, or a folder of them, into a file that `calsweep run` takes with "
        "no further settings. A harness's accuracy is checked against its own score. openai reads "
        "Batch output, chat completions and Responses, also those of vLLM and llama.cpp.",
    )
    importer.add_argument("harness", choices=["lm-eval", "inspect", "openai"])
    importer.add_argument("source", metavar="SOURCE", help="a log, or a folder of logs")
    importer.add_argument("--task", metavar="NAME", help="only this task")
    importer.add_argument("--unchecked", action="store_true", help="warn if an accuracy differs")
    importer.add_argument(
        "--score", metavar="NAME", help="lm-eval: acc or acc_norm; inspect: a scorer, or SCORER.KEY"
    )
    of_inspect = importer.add_argument_group("for inspect")
    of_inspect.add_argument(
        "--confidence",
        metavar="FIELD",
        help="a field of the score or of the sample's metadata (default: any logprobs)",
    )
    of_inspect.add_argument(
        "--scale", nargs=2, type=float, metavar=("LOW", "HIGH"), help="that field's range"
    )
    importer.add_argument_group("for openai").add_argument(
        "--labels", metavar="FILE", help="a table with the columns custom_id (or id) and label"
    )
    for command in apply, audit:
        command.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for command in apply, audit, importer:
        formats = "Parquet or CSV" if command is audit else "Parquet"
        command.add_argument(
            "-o", "--out", metavar="FILE", required=True, help=f"the {formats} file to write"
        )

    board = commands.add_parser(
        "leaderboard",
        help="rank the models that pass their gate",
        description="Rank by accuracy the models that passed their gate, and list the rest apart.",
    )
    board.add_argument("results", metavar="DIR", help="the folder of a run with a gate")
    report = commands.add_parser(
        "report",
        help="write the verdicts as a page, or for CI",
        description="Write one HTML file that opens anywhere, from the jobs that have finished. "
        "The other formats have the verdicts alone: for a pull request, a script and a CI server.",
    )
    report.add_argument("results", metavar="DIR", help="a results folder")
    report.add_argument("--format", choices=["html", "markdown", "json", "junit"], default="html")
    report.add_argument(
        "-o", "--out", metavar="FILE", help="default: DIR/report.html, or stdout for other formats"
    )
    for command in apply, audit, importer, report:
        command.add_argument(
            "--force",
            action="store_true",
            help="replace FILE even if this command did not write it",
        )

    about = "show versions and devices, and check every kernel on each device"
    commands.add_parser("doctor", help=about, description=f"{about.capitalize()}.")
    return parser, dict(commands.choices)
