"""A function for each command. Each imports what it needs, as the engine takes seconds to load."""

import argparse
import functools
import importlib.resources
import importlib.util
import os
import re

from calsweep.core import messages
from calsweep.core.errors import InputError, counted, listing
from calsweep.io import storage
from calsweep.io.storage.table_file import Output, atomic_write, sealed_text

_DEMO_OVERRIDES = ["data.by=model", "data.id=image", "slices=noise"]


def _run(options: argparse.Namespace) -> int:
    from calsweep.cli import defaults, terminal
    from calsweep.config.defaults import as_yaml
    from calsweep.config.documents import read_given
    from calsweep.config.groups import OwnConfigs
    from calsweep.sweep.cluster import torchrun
    from calsweep.sweep.run import Sweep, compose_for

    own = OwnConfigs(read_given(options.config), options.config_dir or [], options.config_name)
    paths: list[str] = []
    overrides: list[str] = []
    for word in options.words:
        (paths if _is_path(word, options.config_dir or []) else overrides).append(word)
    if options.defaults:
        print(defaults.text_for(paths, overrides, own, options.multirun), end="")
        return 0
    if options.cfg:
        variants, _ = compose_for(paths, overrides, own, options.multirun)
        print("---\n".join(as_yaml(variant, paths, options.cfg) for variant in variants), end="")
        return 0
    join = functools.partial(torchrun.join, options.at_end.append)
    return terminal.follow(Sweep(paths, options.out, overrides, own, options.multirun, join))


def _is_path(word: str, config_folders: list[str]) -> bool:
    from calsweep.io.read.paths import matching

    match = re.match(r"[+~]*([\w.@/-]+)(=|$)", word)
    if not match or not (match[2] or word[0] == "~") or matching(word):
        return True
    key = match[1]
    is_group = any(
        os.path.isdir(os.path.join(one, key.partition("@")[0])) for one in config_folders
    )
    if word[0] == "+" or key.startswith("hydra/") or (is_group and key[0] != "/"):
        return False
    # A hive path that does not exist, such as model=a/test.parquet, is a path all the same.
    return "/" in key or ("/" in word and "." not in key and not key.endswith("path"))


def _apply(options: argparse.Namespace) -> int:
    from calsweep.engine.serving.apply import apply

    out = Output(options.out, "apply", options.force)
    made = apply(
        options.results, options.path, out, options.calibrator, options.source, options.words
    )
    messages.done(
        f"Wrote {counted(made.rows, 'row')} to {made.target}, with {listing(made.columns)} under "
        f"the calibrator {made.fit.calibrator} of {made.fit.source}.",
        warnings=made.warnings,
    )
    return 0


def _audit(options: argparse.Namespace) -> int:
    from calsweep.engine.audit import audit

    out = Output(options.out, "audit", options.force)
    drawn = audit(options.path, out, options.size, options.share, options.seed, options.words)
    messages.done(
        f"Wrote {drawn.rows:,} of {drawn.of_rows:,} rows to {drawn.target}, each with the "
        f"propensity {drawn.propensity:.4g}. Verify every one, and then run that file. Or with "
        "data.judge, run the source with that file as data.labels_path.",
        warnings=drawn.warnings,
    )
    return 0


def _import(options: argparse.Namespace) -> int:
    out = Output(options.out, "import", options.force)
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
    out = Output(options.out, "report", options.force) if options.out else None
    _write_report(options.results, out, options.format)
    return 0


def _write_report(folder: str, out: Output | None = None, form: str = "html") -> None:
    from calsweep import api
    from calsweep.io.results.folder import REPORT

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
        aside.sync()
    messages.done(f"The report is {target}")


def _doctor(_: argparse.Namespace) -> int:
    from calsweep.cli import doctor

    return doctor.examine()


def _demo(options: argparse.Namespace) -> int:
    from calsweep.cli import terminal
    from calsweep.config.groups import OwnConfigs
    from calsweep.sweep.run import Sweep

    digits = importlib.resources.files("calsweep") / "digits.parquet"
    with importlib.resources.as_file(digits) as path:
        print(
            "Three small networks read handwritten digits. Each one's temperature is fitted on\n"
            "clean images, and then scored on others under rising noise.\n"
        )
        overrides = [*_DEMO_OVERRIDES, *options.words]
        sweep = Sweep([str(path)], options.out, overrides, OwnConfigs(), False)
        status = terminal.follow(sweep)
    if sweep.folder.key_columns() is not None:
        _write_report(sweep.folder.location.typed)
    return status


COMMANDS = {
    "run": _run,
    "demo": _demo,
    "leaderboard": _leaderboard,
    "report": _report,
    "apply": _apply,
    "audit": _audit,
    "import": _import,
    "doctor": _doctor,
}
