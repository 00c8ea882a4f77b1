"""Jobs on sketches: near those on the logits, or refused."""

import math

import pytest
import torch

import calsweep
from calsweep import InputError
from helpers import METRICS, value, warnings_of
from loops import assert_near, fed, keys, predictions

LOGITS, LABELS = predictions(1500, 300)
TOP_LABEL = [name for name in METRICS if name not in ("classwise_ece", "entropy", "calibration_p")]


def both(logits, labels, *overrides, **data):
    arguments = {"logits": logits, "labels": labels, "data": data}
    found = fed(overrides, **arguments).compute()
    assert '"sketch": "1"' in found.jobs["versions"].item()
    assert found.jobs["classes"].item() == logits.shape[1]
    return found, calsweep.evaluate(overrides=overrides, **arguments)


def test_every_top_label_metric_and_curve():
    calibrators = "calibrators=[none,temperature,platt,beta,isotonic,histogram]"
    settings = (
        f"metrics=[{','.join(TOP_LABEL)}]",
        "temperatures=[0.25,0.7,8]",
        "bootstrap.resamples=0",
    )
    assert_near(*both(LOGITS, LABELS, calibrators, *settings))


def test_weights_models_and_intervals():
    found, expected = both(LOGITS, LABELS, "data={weight:w,by:model,id:unit}", **keys(1500))
    assert_near(found, expected)
    for end in "ci_low", "ci_high":
        assert (found.metrics[end] - expected.metrics[end]).abs().max() < 1e-3


@pytest.mark.parametrize("temperature", [0.3, 7])
def test_near_the_ends_of_the_range(temperature):
    """At 7, one row crosses a bin's edge. That moves ECE by more than any confidence is off."""
    found, expected = both(*predictions(1500, 300, temperature=temperature))
    crossed = (found.bins["n"] - expected.bins["n"]).abs().sum() // 2
    assert crossed <= 1
    for name, figure in expected.to_dict().items():
        slack = 1e-3 if name == "temperature" else 1e-4 + name.endswith("ece") * 2 * crossed / 1500
        assert found.to_dict()[name] == pytest.approx(figure, abs=slack), name


def test_masks_ties_and_bfloat16():
    logits = LOGITS.bfloat16()
    logits[::3, 100:], logits[::7], logits[5] = -math.inf, logits[::7].round(), 0
    logits[::50, 1:] = -math.inf
    found, expected = both(logits, LABELS, "calibrators=[none,temperature,platt]")
    assert_near(found, expected)
    assert warnings_of(found) == warnings_of(expected) != ""


def test_ranks_of_rows_that_are_all_but_certain():
    settings = "metrics=[auroc,aurc]", "calibrators=[none,platt]", "temperatures=2"
    assert_near(*both(LOGITS * 50, LABELS, *settings))


@pytest.mark.parametrize(("temperature", "side"), [(0.1, "below"), (20, "above")])
def test_a_fit_beyond_the_range_is_never_extrapolated(temperature, side):
    logits, labels = predictions(600, 100, temperature=temperature)
    words = f"the temperature is {side} the range that sketches hold, 0.25 to 8"
    results = fed(logits=logits, labels=labels).compute()
    assert words in warnings_of(results)
    assert (set(results.metrics["calibrator"]), len(results.calibrators)) == ({"none"}, 0)
    for choice in ["calibrators=temperature"], ["gate={epsilon:0.1,calibrator:temperature}"]:
        with pytest.raises(InputError, match=words):
            fed(choice, logits=logits, labels=labels).compute()
    kept = fed(sketch=False, logits=logits, labels=labels).compute()
    assert value(kept, "temperature") == pytest.approx(temperature, 0.1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["temperatures=[2,0.2]"], "0.2 is outside the range"),
        (["metrics=classwise_ece"], "every class's probability"),
        (["calibrators=vector"], "every class's probability"),
        (["gate.rules=[{metric:classwise_ece,max:0.1}]"], "classwise_ece needs every class"),
        (
            ["studies=judges", "data={id:unit,agent:model}", "gate.epsilon=0.1"],
            "judges needs every class",
        ),
        (["data.clip=0.01"], "data.clip does not apply"),
        ([f"data.classes={list(range(300))}"], "data.classes does not apply"),
    ],
)
def test_what_needs_the_logits_is_refused_at_the_first_batch(overrides, words):
    with pytest.raises(InputError, match=f"{words}.* sketch=False"):
        calsweep.Accumulator(overrides).update(LOGITS, LABELS, data=keys(1500))


def test_a_preset_gives_way():
    results = fed(["sweep=calibrators"], logits=LOGITS, labels=LABELS).compute()
    assert "vector/ece" not in results.to_dict()
    assert "isotonic/ece" in results.to_dict()


def test_rows_with_no_label():
    labels = [None if row % 9 == 0 else label for row, label in enumerate(LABELS.tolist())]
    assert_near(*both(LOGITS, labels, "studies=abstention", abstained=torch.arange(1500) % 9 == 0))
