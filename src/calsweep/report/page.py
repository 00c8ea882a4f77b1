"""`calsweep report`: one HTML file that needs no network, no server and no script."""

import collections
import datetime
import importlib.resources
import json
from typing import Any

import jinja2
import polars as pl
import yaml

from calsweep.core.errors import counted
from calsweep.core.messages import printable
from calsweep.io.results.frames import Results
from calsweep.report import of_studies
from calsweep.report.plot import images
from calsweep.report.verdict import Table, problems, verdict_of, warnings
from calsweep.report.view import View

_MOST_INPUTS, _MOST_CONFIGS = 20, 4
_COUNTS = {
    f"rows_{fate}": fate.capitalize()
    for fate in ("read", "ignored", "dropped", "fitted", "evaluated")
}


def render(results: Results) -> str:
    view, jobs = View(results), results.jobs
    done = jobs.filter(status="done")
    sections = collections.defaultdict(list)
    drawn = list(images(view)) if len(view.metrics) else []
    for image in (image for image in drawn if not image.is_lead):
        is_diagram, is_study = image.name == "reliability", image.name in of_studies.PICTURES
        sections["Reliability" if is_diagram else "Studies" if is_study else "Comparing"].append(
            image
        )
    bootstraps = (config["bootstrap"] for config in view.configs.values())
    levels = sorted(
        {f"{100 * bootstrap['level']:g}%" for bootstrap in bootstraps if bootstrap["resamples"]}
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_as_text, trim_blocks=True
    )
    template = (importlib.resources.files(__package__) / "page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        folder=str(results.path),
        made=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        jobs=counted(len(done), "finished job"),
        models=view.bins["who"].n_unique(),
        levels=" or ".join(levels),
        verdict=verdict_of(results, view),
        leads=[image for image in drawn if image.is_lead],
        sections=sections,
        dropped=done["rows_dropped"].sum(),
        inputs=_inputs(done),
        problems=problems(results),
        warnings=warnings(results),
        configs=_configs(view),
        versions=[json.loads(text) for text in jobs["versions"].unique(maintain_order=True)],
    )


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _inputs(done: pl.DataFrame) -> Table:
    """Those that lost rows come first."""
    shown = done.sort("rows_dropped", descending=True, maintain_order=True).head(_MOST_INPUTS)
    rows = [
        [row["source"], row["input_kind"], *(f"{row[name]:,}" for name in _COUNTS), _where(row)]
        for row in shown.iter_rows(named=True)
    ]
    rows += [[f"{len(done) - len(shown):,} more"]] * (len(done) > len(shown))
    if len(done) > 1:
        rows.append(["All", "", *(f"{done[name].sum():,}" for name in _COUNTS), ""])
    return Table(
        "What became of each source's rows.", ["Source", "Kind", *_COUNTS.values(), "Device"], rows
    )


def _configs(view: View) -> list[tuple[str, list[str]]]:
    """The commonest, each with the number of its jobs, as lines of YAML."""
    counts = collections.Counter(
        json.dumps(config | {"data": config["data"] | {"path": None}})
        for config in view.configs.values()
    )
    return [
        (
            counted(jobs, "job"),
            yaml.safe_dump(
                json.loads(config), sort_keys=False, default_flow_style=None, allow_unicode=True
            ).splitlines(),
        )
        for config, jobs in counts.most_common(_MOST_CONFIGS)
    ]


def _where(job: dict[str, Any]) -> str:
    """Its device, or the number of its ranks."""
    return f"{ranks:,} ranks" if (ranks := job["device"].count(",") + 1) > 1 else str(job["device"])
