"""`calsweep report`: one HTML file that needs no network, no server and no script."""

import collections
import datetime
import json

import jinja2
import polars as pl
import yaml

from calsweep.core.errors import counted
from calsweep.core.messages import printable
from calsweep.io.results.frames import Results
from calsweep.io.results.layout import TableRow, TextTable, shortened
from calsweep.report import of_forecasts, of_studies
from calsweep.report.checks import checks_table
from calsweep.report.figures import errors_table
from calsweep.report.picture import both_ends
from calsweep.report.plot import images
from calsweep.report.verdict import problems, verdict_of, warnings
from calsweep.report.view import IS_WHOLE, View

_MOST_INPUTS, _MOST_CONFIGS, _MOST_CHECKS, _MOST_ERROR_TABLES = 20, 4, 500, 12
_FATES = "read", "ignored", "dropped", "fitted", "evaluated"
_COUNTS = {f"rows_{fate}": fate.capitalize() for fate in _FATES}


def render(results: Results) -> str:
    view, jobs = View(results), results.jobs
    done = jobs.filter(status="done")
    sections = collections.defaultdict(list)
    drawn = list(images(view)) if len(view.metrics) else []
    for image in drawn:
        if image.name == "reliability":
            sections["Reliability"].append(image)
        elif image.name in of_forecasts.PICTURES:
            sections["Calibration"].append(image)
        elif not image.is_lead:
            sections["Studies" if image.name in of_studies.PICTURES else "Comparing"].append(image)
    verdict = verdict_of(results, view)
    models = [one.who for one in both_ends(view, view.metrics, _MOST_ERROR_TABLES // 2)]
    errors = (errors_table(view, str(who)) for who in dict.fromkeys([verdict.subject, *models]))
    bootstraps = (config["bootstrap"] for config in view.configs.values())
    levels = {f"{100 * each['level']:g}%" for each in bootstraps if each["resamples"]}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calsweep.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        folder=str(results.path),
        made=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        jobs=counted(len(done), "finished job"),
        models=view.bins["who"].n_unique(),
        diagrams=len({image.who for image in sections.get("Reliability", ())}),
        levels=" or ".join(sorted(levels)),
        verdict=verdict,
        other_checks=_other_checks(view),
        errors=[table for table in errors if table.rows],
        leads=[image for image in drawn if image.is_lead],
        sections=sections,
        inputs=_inputs(done),
        problems=problems(results),
        warnings=warnings(results),
        configs=_configs(view),
        versions=[json.loads(text) for text in jobs["versions"].unique(maintain_order=True)],
    )


def _other_checks(view: View) -> TextTable:
    """Tabulate the checks that passed or were not judged, which the page folds away."""
    others = view.checks().filter(~pl.col("verdict").is_in(["fail", "inconclusive"]))
    others = others.sort(pl.col("verdict") == "pass", ~IS_WHOLE, maintain_order=True)
    passed = (others["verdict"] == "pass").sum()
    caption = f"{counted(int(passed), 'check')} that passed"
    caption += f", and {len(others) - passed:,} not judged" if passed < len(others) else ""
    return checks_table(caption, others, _MOST_CHECKS)


def _inputs(done: pl.DataFrame) -> TextTable:
    """Tabulate what became of each source's rows. Those that lost rows come first."""
    rows: list[TableRow] = []
    for job in done.sort("rows_dropped", descending=True, maintain_order=True).to_dicts():
        ranks = job["device"].count(",") + 1
        device = f"{ranks:,} ranks" if ranks > 1 else job["device"]
        counts = (f"{job[name]:,}" for name in _COUNTS)
        rows.append([job["source"], job["input_kind"], *counts, device])
    shown = list(shortened(rows, _MOST_INPUTS, 0))
    if len(done) > 1:
        shown.append(["All", "", *(f"{done[name].sum():,}" for name in _COUNTS), ""])
    header = ["Source", "Kind", *_COUNTS.values(), "Device"]
    return TextTable("What became of each source's rows.", header, shown, ["Source"], "jobs")


def _configs(view: View) -> list[tuple[str, list[str]]]:
    """Return the commonest configs as lines of YAML, each after its number of jobs."""
    pathless = (each | {"data": each["data"] | {"path": None}} for each in view.configs.values())
    counts = collections.Counter(map(json.dumps, pathless))
    configs = []
    for config, jobs in counts.most_common(_MOST_CONFIGS):
        settings = json.loads(config)
        text = yaml.dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
        configs.append((counted(jobs, "job"), text.splitlines()))
    return configs
