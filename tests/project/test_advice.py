"""Each message that suggests a setting is followed here, and must lead to the right figure."""

import re

import numpy as np
import pytest
import scipy.special

import calsweep
from helpers import evaluate, overconfident, stated, value, warnings_of

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")


def advice(*overrides, **columns):
    """The settings that a run's error or warnings spell out, and their text."""
    try:
        text = warnings_of(evaluate(*overrides, **columns))
    except calsweep.InputError as error:
        text = str(error)
    return re.findall(r"(?<![\w.])[a-z_.]+=(?:[\[{][^\s']*[\]}]|[\w.-]*\w)", text), text


def test_a_confidence_of_log_probabilities():
    data = stated(300)
    columns = data | {"confidence": np.log(data["confidence"])}
    settings, _ = advice(**columns)
    assert settings == ["data.logprob=confidence"]
    followed = value(evaluate(*settings, **columns), "confidence")
    assert followed == pytest.approx(data["confidence"].mean())
    assert "data.logprob" in advice("data.logits=confidence", "data.label=correct", **columns)[1]
    assert "logprob" not in advice(logits=columns["confidence"] - 3, label=data["correct"])[1]


def test_ratings_and_grades_are_not_given_another_scale():
    assert "data.scale=[1,5]" in advice(confidence=[4, 2], correct=[1, 0])[0]
    settings, text = advice(confidence=[0.5, 0.5], correct=[4, 2])
    assert "data.pass_mark to the least" in text
    assert "data.pass_mark=1" not in settings


def test_the_likeliest_few_passed_as_every_class():
    logits, labels = overconfident(classes=50)
    top = -np.sort(-scipy.special.log_softmax(logits, axis=1))[:, :5]
    assert "data.top_logprobs" in advice(logits=top, label=labels % 5)[1]
    assert "data.top_logprobs" in advice(probs=np.exp(top), label=labels % 5)[1]
    assert "sorted" in advice("data.normalize=true", probs=np.exp(top), label=labels % 5)[1]
    assert not advice(logits=logits, label=labels)[1]


def test_overconfident_answers_that_are_mostly_wrong():
    rng = np.random.default_rng(0)
    odds = rng.normal(2, 0.7, 4000)
    correct = rng.random(4000) < scipy.special.expit(odds - 3)
    columns = {"confidence": scipy.special.expit(odds), "correct": correct}
    settings, text = advice(**columns)
    assert "chance" not in text
    assert value(evaluate(*settings, **columns), calibrator="platt") < 0.03


@pytest.mark.parametrize("name", [int, "q{}".format])
def test_ids_that_start_again(name):
    logits, labels = overconfident(300)
    question = [name(at % 100) for at in range(300)]
    columns = {"logits": logits, "question": question, "subject": np.arange(300) // 100}
    settings, _ = advice("data.id=question", label=labels, **columns)
    assert settings[-1] == "data.id=[subject,question]"
    assert not advice(settings[-1], label=labels, **columns)[1]

    def warns(labels, order=slice(None)):
        ordered = columns | {"question": np.array(question)[order]}
        return "start again" in advice("data.id=question", label=labels, **ordered)[1]

    assert not warns(np.tile(labels[:100], 3))  # repeats
    assert not warns(labels, np.argsort(np.arange(300) % 100))  # documents
    assert not warns(labels, np.random.default_rng(0).permutation(300))


def test_slices_of_a_measurement_and_a_baseline_that_is_a_slice():
    columns = stated(400) | {"age": np.linspace(18, 90, 400), "sex": ["F", "M"] * 200}
    settings, _ = advice("slices=age", "bootstrap.resamples=0", **columns)
    assert evaluate("slices=age", *settings, **columns).metrics["slice"].n_unique() == 5
    settings, _ = advice("slices=sex", "compare.baseline=F", **columns)
    compared = evaluate("slices=sex", *settings, **columns).comparisons.filter(compared="slice")
    assert set(compared["slice", "baseline"].rows()) == {("M", "F")}


def test_probabilities_are_not_taken_for_logits():
    logits, labels = overconfident()
    probs = scipy.special.softmax(logits, axis=1)
    columns = {f"p{k}": probs[:, k] for k in range(5)} | {"label": labels}
    assert "'data.probs=p*' for probabilities" in advice(**columns)[1]
    assert "with data.probs" in advice("data.logits=p*", **columns)[1]
    assert "with data.probs" in advice(logits=probs[:, 0], label=labels == 0)[1]


def test_binary_labels_of_other_names():
    data = stated(200)
    signs = np.where(data["correct"], 1, -1)
    settings, _ = advice("data.invalid=drop", probs=data["confidence"], label=signs)
    assert settings == ["data.classes=[-1,1]"]
    expected = value(evaluate(**data), "gap")
    assert value(evaluate(*settings, probs=data["confidence"], label=signs), "gap") == expected
    words = np.where(data["correct"], "spam", "ham")
    settings, _ = advice(probs=data["confidence"], label=words)
    assert value(evaluate(*settings, probs=data["confidence"], label=words), "gap") == expected


def test_a_split_with_no_validation_rows():
    columns = stated(200) | {"split": ["train", "test"] * 100}
    settings, text = advice(**columns)
    assert "trained on" in text
    assert set(evaluate(settings[0], **columns).metrics["n"]) == {100}


@pytest.mark.parametrize(("stray", "words"), [(1.003, "clip the column"), (85, "for percentages")])
def test_a_confidence_just_above_one_is_not_taken_for_a_percentage(stray, words):
    with pytest.raises(calsweep.InputError, match=words):
        evaluate(confidence=[0.5, stray], correct=[0, 1])
