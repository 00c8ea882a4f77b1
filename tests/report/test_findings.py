import itertools
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import calsweep
from calsweep.report.formats import as_markdown
from calsweep.report.page import render
from calsweep.report.verdict import verdict_of
from calsweep.report.view import View
from helpers import evaluate, overconfident, rule, stated, warnings_of

FAST = "bootstrap={resamples:200,buckets:256}"
MEND, NEXT = "Can a calibrator fix it?", "What to do next"


def opening(*settings, **columns):
    results = evaluate(FAST, *settings, **columns)
    verdict = verdict_of(results, View(results))
    return verdict.headline, dict(verdict.findings)


@pytest.mark.parametrize(("temperature", "side"), [(2, "overconfident"), (0.5, "underconfident")])
def test_it_says_which_way_and_that_scaling_mends_it(temperature, side):
    logits, label = overconfident(6000, temperature=temperature)
    headline, found = opening(logits=logits, label=label)
    assert re.fullmatch(rf"The model is {side} by \d\d points\.", headline)
    assert found[MEND].startswith("Yes. Temperature scaling takes its ECE from 0.")
    assert "Serve it with temperature scaling" in found[NEXT]


def test_a_calibrated_model_is_not_accused_in_any_of_many_slices():
    headline, found = opening("slices=part", **stated(8000), part=np.arange(8000) % 40)
    assert headline.startswith("No miscalibration is shown, and ECE is at most ")
    assert found["Where"] == "No slice is shown to be further off than the model is overall."
    assert MEND not in found


@pytest.mark.parametrize(
    "settings", [["slices=topic"], ["sweep=discover", "discover.columns=topic"]]
)
def test_a_bad_slice_is_named_and_one_temperature_does_not_mend_it(settings):
    topic = np.where(np.arange(8000) % 10, "art", "law")
    _, found = opening(*settings, **stated(8000, gap=0.3 * (topic == "law")), topic=topic)
    assert re.match(r"It is overconfident by \d\d points .*topic( is |=)law", found["Where"])
    assert not found[MEND].startswith("Yes")
    assert ("Serve" in found[NEXT], "law" in found[NEXT]) == (False, True)


def test_errors_that_cancel_are_not_called_calibrated():
    rng = np.random.default_rng(0)
    odds = rng.normal(size=6000)
    headline, found = opening(logits=3 * odds, label=rng.random(6000) < expit(odds))
    assert headline.startswith("The model is miscalibrated by ")
    assert "are positive" in found["How far off"]
    assert "both ways" in found["How far off"]


def test_a_failed_gate_says_how_to_pass_and_that_advice_holds():
    logits, label = overconfident(6000)
    headline, found = opening("gate.epsilon=0.05", logits=logits, label=label)
    (setting,) = re.findall(r"gate\.calibrator=\w+", found[NEXT])
    assert headline == "The model failed the gate."
    assert "passed" in opening("gate.epsilon=0.05", setting, logits=logits, label=label)[0]


def test_a_calibrator_that_leaves_the_gate_open_is_not_said_to_pass():
    logits, label = overconfident(2000)
    settings, columns = ("gate.epsilon=0.05", "slices=s"), {"s": [0, 1, 2, 3] * 500}
    _, found = opening(*settings, logits=logits, label=label, **columns)
    assert found[NEXT].startswith("With temperature scaling, no check would fail, but some")
    (setting,) = re.findall(r"gate\.calibrator=\w+", found[NEXT])
    assert "inconclusive" in opening(*settings, setting, logits=logits, label=label, **columns)[0]


def test_no_calibrator_is_offered_for_what_it_cannot_mend():
    logits, label = overconfident(6000)
    _, found = opening(rule("metric:accuracy,min:0.9"), logits=logits, label=label)
    assert "calibrator" not in found[NEXT]
    talk, turn = np.divmod(np.arange(12_000), 6)
    log = stated(12_000, 0.9, gap=0.015 * turn**2) | {"talk": talk, "turn": turn}
    _, found = opening("sweep=drift", "data.id=talk", "gate.epsilon=0.2", **log)
    assert (found[MEND][:6], "the cause of the drift" in found[NEXT]) == ("Partly", True)


def test_a_calibrator_that_blunts_the_model_is_not_the_best():
    logits, label = overconfident(3000, classes=2)
    _, found = opening("sweep=calibrators", logits=logits + np.array([9, 0]), label=label)
    assert "Vector scaling" in found[MEND]


@pytest.mark.parametrize(
    ("settings", "rows", "start"),
    [
        (["bootstrap.resamples=0"], 3000, "The model's ECE is 0."),
        (["calibrators=temperature"], 3000, "No miscalibration is shown after temperature scaling"),
        (["calibrators=none"], 5, "There are too few rows to tell"),
    ],
)
def test_the_headline_claims_no_more_than_was_measured(settings, rows, start):
    logits, label = overconfident(rows)
    assert opening(*settings, logits=logits, label=label)[0].startswith(start)


def test_an_agents_log_is_told_in_words():
    log = {"task": np.arange(400) // 4, "correct": np.arange(400) % 8 > 0}
    settings = "sweep=repeats", "data.id=task"
    headline, found = opening(*settings, **log)
    assert headline == "The model's accuracy is 88%."
    assert "All 4 runs of a task succeed for 50% of the tasks." in found["Also measured"]
    gated = evaluate(FAST, *settings, rule("metric:pass_hat_k,min:0.9,param:4"), **log)
    for text in render(gated).partition("Config and versions")[0], as_markdown(gated):
        assert "share of tasks where all 4 runs succeed" in text
        assert not re.search(r"pass.hat.k|[Tt]he table|ECE", re.sub('src="[^"]*"', "", text))


def test_a_sweep_opens_with_its_curve_and_keeps_its_order():
    keys = itertools.product([900, 30, 200], ["clean", "fog"], [0, 1, 2, 3])
    step, shift, seed = (np.repeat(column, 400) for column in zip(*keys, strict=True))
    columns = stated(len(step), gap=step / 3000) | {"seed": seed, "shift": shift, "step": step}
    results = evaluate(FAST, "data.by=[seed,shift,step]", **columns)
    page = render(results)
    assert page.index('<figure class="sweep">') == page.index("<figure") < page.index("<table")
    assert re.search(
        r"ECE goes from 0.0\d+ at step=30 to 0.[23]\d+ at step=900, as a mean of 8", page
    )
    assert re.findall(r"step=(\d+)</td>", page) == 2 * (["30"] * 8 + ["200"] * 8 + ["900"] * 8)
    assert page.count("expected calibration error") == 1

    ax = calsweep.plot(results, "sweep", Figure().add_subplot())
    assert sorted(ax.get_legend_handles_labels()[1]) == [
        "clean",
        "fog",
        "platt",
        "temperature",
        "uncalibrated",
    ]
    lines = [(line.get_color(), line.get_linestyle()) for line in ax.lines if len(line.get_xdata())]
    assert (len(lines), *(len(set(looks)) for looks in zip(*lines, strict=True))) == (24, 2, 2)


def test_the_most_harmful_agent_is_the_worst():
    runs = {"agent": ["safe"] * 50 + ["rash"] * 50, "severity": ["none"] * 50 + ["high"] * 50}
    text = as_markdown(evaluate("studies=severity", "data.by=agent", **runs))
    assert "rash. 0% of the runs do no harm" in text


def test_simulated_abstention_is_not_told_as_fact():
    text = as_markdown(evaluate("studies=abstention", **stated(300)))
    assert "If it abstained below a confidence of 0.9" in text
    assert "It abstains" not in text
    assert "Where it answers" not in text


def test_one_task_with_many_runs_does_not_stand_for_all():
    runs = {"id": [0] * 5 + [*range(1, 101)] * 2, "correct": [True] * 105 + [False] * 100}
    text = as_markdown(evaluate("studies=repeats", "data.id=id", **runs))
    assert "All 5 runs of a task succeed for 0.99% of the tasks" in text


def test_the_worst_gap_may_be_below_zero():
    sides = stated(2000, 0.7, 0.05), stated(2000, 0.7, -0.25)
    columns = {name: np.concatenate([side[name] for side in sides]) for name in sides[0]}
    results = evaluate("metrics=gap", "data.by=m", **columns, m=np.repeat(["over", "under"], 2000))
    assert "The details are of under" in as_markdown(results)


@pytest.mark.parametrize("gate", [[], ["gate.epsilon=0.2"]])
@pytest.mark.parametrize("is_logged", [True, False])
def test_the_table_says_why_its_accuracy_is_below_that_of_the_opening(is_logged, gate):
    log = {"confidence": [0.8] * 1000, "correct": np.arange(1000) % 5 > 0}
    log |= {"abstained": np.arange(1000) < 500} if is_logged else {}
    results = evaluate(FAST, "studies=abstention", *gate, **log)
    verdict = verdict_of(results, View(results))
    caption, header, (line,), *_ = next(one for one in verdict.tables if "Accuracy" in one.header)
    assert "right 80% of the time" in dict(verdict.findings)["How far off"]
    assert line[header.index("Accuracy")].startswith("0.400" if is_logged else "0.800")
    assert ("counts an abstention as a failure" in caption) == is_logged


def test_a_fit_at_its_bound_is_no_fix():
    logits, label = overconfident(4000)
    _, found = opening(logits=-logits, label=label)
    assert found[MEND].startswith("That is not shown. ")
    assert ("labels belong" in found[NEXT], "Serve" in found[NEXT]) == (True, False)


@pytest.mark.parametrize("truth", ["label", "correct"])
def test_slices_by_the_truth_accuse_no_model(truth):
    columns = stated(4000)
    if truth == "label":
        columns = {"probs": columns["confidence"], "label": columns["correct"]}
    headline, found = opening(f"slices={truth}", **columns)
    assert (headline[:17], "data.by" in found[NEXT]) == ("No miscalibration", False)


def test_a_discovered_slice_that_is_as_bad_as_the_rest_is_no_culprit():
    columns = stated(8000, gap=0.1) | {"noise": np.arange(8000) % 4}
    results = evaluate(FAST, "sweep=discover", "discover.columns=noise", **columns)
    assert "confirmed gap" in warnings_of(results)
    assert "No slice is shown" in dict(verdict_of(results, View(results)).findings)["Where"]


def test_a_loss_of_accuracy_is_named_beside_an_unchanged_ece():
    sides = stated(4000, 0.8), stated(4000, 0.6)
    columns = {name: np.concatenate([side[name] for side in sides]) for name in sides[0]}
    columns |= {"release": np.repeat(["old", "new"], 4000), "id": np.arange(8000) % 4000}
    _, found = opening("data={by:release,id:id}", "compare.baseline=old", **columns)
    assert re.match(
        r"Compared with old, new is worse in accuracy \(0.6\d+ against 0.7.*different in ECE",
        found["Against the baseline"],
    )


@pytest.mark.parametrize("gate", [[], ["gate={epsilon:0.05,calibrator:temperature}"]])
def test_a_calibrator_that_does_harm_is_advised_against(gate):
    logits, label = overconfident(6000, temperature=1)
    logits[::2] *= 3
    _, found = opening(*gate, logits=logits, label=label, split=["val", "test"] * 3000)
    assert found[NEXT].startswith("Do not serve it with temperature scaling")
    assert found["How far off"].startswith("Before calibration") == bool(gate)


def test_a_rule_on_a_metric_with_no_slices_is_said_to_apply_overall():
    gate = "gate.rules=[{metric:worst_slice_ece,max:0.5},{metric:ece,max:0.4}]"
    results = evaluate(FAST, "studies=tail", "slices=s", gate, **stated(600), s=[0, 1] * 300)
    assert "at most 0.5 (only overall); ECE at most 0.4. " in as_markdown(results)
