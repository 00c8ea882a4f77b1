"""Any batching gives the tables of `evaluate`."""

import copy
import functools
import gc
import math
import pickle
import warnings
import weakref
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from polars.testing import assert_frame_equal

import calsweep
from calsweep import Accumulator, InputError
from calsweep.engine import budget
from calsweep.stream.held import Held
from helpers import METRICS, assert_same, overconfident, row, stated, value, warnings_of
from loops import NO_FIT, assert_same_account, batches, fed, keys, predictions

pytestmark = pytest.mark.usefixtures("small_parts")

FEW = "bootstrap={resamples:100,buckets:64}"
KEYED = "data={weight:w,by:model}", "slices=[topic,[turn,topic],model]"
STORED = [NO_FIT, "bootstrap.buckets=16", "binning.bins=4", "data={by:model,id:unit}"]
ALL_METRICS = f"metrics=[{','.join(METRICS)}]"


def logits_of(classes, spoil=False, **options):
    logits, labels = predictions(600, classes, **options)
    labels[50:51], labels[::13] = -100, -100
    if spoil:
        logits[7::40, 1], logits[9::90, 2:], labels[200:340] = math.nan, -math.inf, -1
    return {"logits": logits, "labels": labels, "data": keys()}


SEQUENCES = dict(zip(("logits", "labels"), predictions(2400, 40, (600, 4)), strict=True))
SCORES, SHARES = predictions(600, 4)[0], np.arange(600) % 5 / 4
RAGGED = {
    "logits": [one[: 4 if at < 9 else 2 + at % 2] for at, one in enumerate(SCORES.tolist())],
    "label": [at % 2 for at in range(600)],
}
LISTED = {
    "top": [
        [{"token": token, "logprob": logprob} for token, logprob in zip("abc", one, strict=False)]
        for one in SCORES.log_softmax(1).tolist()
    ],
    "label": list("abc" * 200),
}
# By name: the arguments, the settings, and whether early rows are folded away.
JOBS = {
    "narrow": (logits_of(5), [NO_FIT, *KEYED], True),
    "gated": (logits_of(5), [NO_FIT, "slices=topic", "gate.epsilon=0.1"], True),
    "gated models": (logits_of(5), [NO_FIT, *KEYED, "gate.epsilon=0.1"], False),
    "wide": (logits_of(90), [NO_FIT, *KEYED, "temperatures=[0.1,1,3]", "data.clip=0.01"], True),
    "ids": (logits_of(5), [NO_FIT, *KEYED, "data.id=unit"], True),
    "dropped": (
        logits_of(90, True),
        [NO_FIT, "slices=topic", "data.invalid=drop", "gate.epsilon=0.5"],
        True,
    ),
    "classwise": (logits_of(40), [NO_FIT, *KEYED, "metrics=[classwise_ece,brier_skill]"], True),
    "a split": (logits_of(5), [NO_FIT, "split={column:turn,eval:2}"], True),
    "sequences": (SEQUENCES | {"data": keys()}, [NO_FIT, "slices=[position,topic]"], True),
    "confidence": (stated(600) | {"data": keys()}, [NO_FIT, *KEYED], True),
    "a table": ({"data": stated(600)}, [NO_FIT], True),
    "levels": (
        logits_of(90, temperature=30),
        [NO_FIT, "temperatures=0.5", "metrics=auroc", "studies=tail"],
        False,
    ),
    "robustness": (logits_of(90), [NO_FIT, "studies=robustness", "data.condition=turn"], False),
    "cross-fitted": (
        logits_of(5),
        [KEYED[0], "slices=turn", ALL_METRICS, "calibrators=[none,temperature,isotonic]"],
        False,
    ),
    "paired": (logits_of(90), [NO_FIT, "data.by=turn", "compare.baseline=0"], False),
    "drift": (SEQUENCES, ["studies=drift", "data.turn=position"], False),
    "ranges": (logits_of(5), [NO_FIT, "data.by=model", "slice_bins={w:[0.5,1,9]}"], True),
    "quantiles": (logits_of(5), [NO_FIT, "slice_bins={w:3}"], False),
    "dropped by model": (
        logits_of(90, True),
        [NO_FIT, "data={by:model,invalid:drop}", "gate.epsilon=0.5"],
        True,
    ),
    "own rows due": (logits_of(5), [NO_FIT, *KEYED, "data.due=own", "gate.epsilon=0.1"], True),
    "outcomes in words": (
        stated(600) | {"correct": ["ok", "no", "late"] * 100 + ["ok", "lost"] * 150},
        [NO_FIT, "data.success=ok"],
        True,
    ),
    "fractional": (stated(600) | {"correct": SHARES}, [NO_FIT, "data.fractional=true"], True),
    "multilabel": (
        {"logits": SCORES, "labels": (SCORES.roll(1, 0) + SCORES > 0).long(), "data": keys()},
        [NO_FIT, "data.multilabel=true", "slices=topic"],
        True,
    ),
    "a model a class": (
        {"logits": SCORES, "labels": (SCORES > 1).long()},
        [NO_FIT, "data={multilabel:true,by:class}"],
        True,
    ),
    "ragged": ({"data": RAGGED}, [NO_FIT], True),
    "top logprobs": ({"data": LISTED}, [NO_FIT, "data.top_logprobs=top"], False),
    "options": (
        {"data": LISTED},
        [NO_FIT, "data.top_logprobs=top", "data.classes=[a,b,c]"],
        True,
    ),
    "flags": (stated(600) | {"data": {"abstained": np.arange(600) > 590}}, [NO_FIT], False),
    "words": (
        {"probs": predictions(600, 2)[0].softmax(1), "labels": list("nyy" * 200)},
        [NO_FIT, "data.classes=[n,y]"],
        True,
    ),
}
JOBS["paired"][0]["labels"] = JOBS["paired"][0]["labels"][::3].repeat_interleave(3)


@functools.cache
def at_once(name):
    arguments, overrides, _ = JOBS[name]
    return calsweep.evaluate(overrides=[FEW, *overrides], **arguments)


@pytest.mark.parametrize("name", JOBS)
def test_batches_give_the_tables_of_evaluate(name):
    arguments, overrides, folds = JOBS[name]
    meter = fed([FEW, *overrides], sketch=False, **arguments)
    assert (meter.state_dict()["folded"] is not None) == folds
    found, expected = meter.compute(), at_once(name)
    assert_same(found, expected, 1e-9)
    assert_same_account(found, expected)
    assert found.jobs["classes"].equals(expected.jobs["classes"])
    assert warnings_of(found) == warnings_of(expected)
    assert_same(meter.compute(), found, 0)


SAVED = "wide", "ids", "classwise", "sequences", "cross-fitted", "ranges", "multilabel", "ragged"


@pytest.mark.parametrize("name", [*SAVED, "outcomes in words"])
def test_a_saved_state_goes_on_as_if_nothing_had_happened(name):
    arguments, overrides, _ = JOBS[name]
    meter, overrides = Accumulator([FEW, *overrides]), [FEW, *overrides]
    for number, batch in enumerate(batches(**arguments)):
        torch.save(meter.state_dict(), "state.pt")
        meter = Accumulator(overrides)
        meter.load_state_dict(torch.load("state.pt", weights_only=True))
        meter = copy.deepcopy(meter) if number % 2 else pickle.loads(pickle.dumps(meter))
        meter.update(**batch)
        if number == 5:
            meter.compute()
    found, expected = meter.compute(), at_once(name)
    assert_same(found, expected, 1e-9)
    assert_frame_equal(*(one.jobs.select("classes", "warnings") for one in (found, expected)))


@pytest.mark.parametrize("name", ["narrow", "ids", "sequences", "cross-fitted", "multilabel"])
def test_merging(name):
    arguments, overrides, folds = JOBS[name]
    meters = [Accumulator([FEW, *overrides]) for _ in range(4)]
    for number, batch in enumerate(batches(**arguments)):
        meters[1 + number // 3].update(**batch)
    last = meters[-1].compute()
    for other in meters[1:]:
        assert meters[0].merge(other) is meters[0]
    found, expected = meters[0].compute(), at_once(name)
    assert_same_account(found, expected)
    assert_same(meters[-1].compute(), last, 0)
    if name == "ids" or not folds:
        assert_same(found, expected, 1e-9)
    else:  # the same figures, under other draws
        assert found.to_dict() == pytest.approx(expected.to_dict(), 1e-9, nan_ok=True)
        errors = [
            row(results, "nll", **{"model": "z"} if name == "narrow" else {})["stderr"]
            for results in (found, expected)
        ]
        assert errors[0] == pytest.approx(errors[1], 0.4)


def test_the_stored_state_1():
    """Saved after the first 7 of these batches. Every release must load it."""
    arguments, meter = logits_of(90), Accumulator(STORED)
    meter.load_state_dict(torch.load(Path(__file__).with_name("state_1.pt"), weights_only=True))
    for batch in list(batches(**arguments))[7:]:
        meter.update(**batch)
    assert_same(meter.compute(), calsweep.evaluate(overrides=STORED, **arguments), 1e-6)


def test_merged_rows_do_not_share_their_draws():
    """If they did, a second copy of the rows would not narrow the interval."""
    meter = fed([NO_FIT], **logits_of(5))
    alone, both = row(meter.compute(), "nll"), row(meter.merge(meter).compute(), "nll")
    assert both["stderr"] / alone["stderr"] == pytest.approx(0.5**0.5, 0.15)


def test_levels_are_merged_beyond_the_budget(monkeypatch):
    monkeypatch.setattr(budget, "FEWEST_LEVELS", 200)
    settings = [
        NO_FIT,
        FEW,
        "metrics=[auroc,aurc]",
        "binning.scheme=mass",
        "memory_gb=0",
        "slices=topic",
    ]
    meter, expected = (
        fed(settings, **logits_of(90)),
        calsweep.evaluate(overrides=settings, **logits_of(90)),
    )
    restored = Accumulator(settings)
    restored.load_state_dict(state := meter.state_dict())
    assert state["folded"]
    assert "were merged" in warnings_of(expected)
    assert_same(restored.compute(), expected, 1e-9)


def held_bytes(state):
    if isinstance(state, dict | list):
        return sum(map(held_bytes, state.values() if isinstance(state, dict) else state))
    return getattr(state, "nbytes", 0)


@pytest.mark.parametrize("shape", [None, (150, 4)])
def test_with_nothing_to_fit_the_state_does_not_grow(shape):
    meter, sizes = Accumulator([NO_FIT, "bootstrap.buckets=16"]), []
    for _ in range(40):
        meter.update(*predictions(600, 50, shape))
        sizes.append(held_bytes(meter.state_dict()))
    assert sizes[-1] <= 1.1 * sizes[9]


@pytest.mark.parametrize(
    ("classes", "sketch", "size"), [(10, True, 40), (500, True, 112), (500, False, 2000)]
)
def test_it_keeps_sketches_or_the_logits_if_those_are_smaller(classes, sketch, size):
    logits, labels = predictions(600, classes)
    assert held_bytes(fed(sketch=sketch, logits=logits, labels=labels).state_dict()) == 600 * (
        size + 8
    )


@pytest.mark.parametrize("classes", [5, 50])
@pytest.mark.parametrize("overrides", [[], [NO_FIT]])
def test_it_keeps_no_graph_and_none_of_the_callers_memory(classes, overrides):
    logits, labels = predictions(600, classes)
    weights, meter = np.ones(600), Accumulator([*overrides, "data.weight=w"])
    expected = fed(
        [*overrides, "data.weight=w"], logits=logits, labels=labels, data={"w": weights}
    ).compute()
    for batch in batches(logits=logits, labels=labels, data={"w": weights}):
        leaf = batch["logits"].requires_grad_()
        meter.update(**batch | {"logits": (made := leaf.clone())})
        made.detach().fill_(math.nan), batch["labels"].fill_(99), batch["data"]["w"].fill(-1)
        is_alive = weakref.ref(made)
        del made
        gc.collect(0)
        assert is_alive() is None
    assert_same(meter.compute(), expected, 0)


def test_inference_mode_autocast_and_types_that_change():
    logits, labels = predictions(600, 10)
    logits, meter = logits.bfloat16(), Accumulator(["slices=x", "data.weight=w"])
    with torch.inference_mode(), torch.autocast("cpu"):
        meter.update(logits[:200], labels[:200].int(), data={"x": None, "w": 1})
        meter.update(logits[:0], labels[:0])
        meter.update(logits[200:].float().numpy(), labels[200:].tolist(), data={"x": 3, "w": 0.5})
        found = meter.compute()
    data = {"x": [None] * 200 + [3] * 400, "w": [1] * 200 + [0.5] * 400}
    assert_same(
        found, calsweep.evaluate(logits, labels, ["slices=x", "data.weight=w"], data=data), 1e-9
    )


def test_a_slice_column_that_begins_with_nulls():
    arguments = logits_of(5) | {"data": {"x": [None] * 340 + [10, 9] * 130}}
    settings = [NO_FIT, "slices=x", "data.by=x"]
    assert_same(
        fed(settings, **arguments).compute(), calsweep.evaluate(overrides=settings, **arguments)
    )


def spoilt(tensor, row, value):
    tensor = tensor.clone()
    tensor[row] = value
    return tensor


@pytest.mark.parametrize("classes", [5, 50])
@pytest.mark.parametrize("overrides", [[], [NO_FIT]])
def test_a_refused_batch_leaves_the_state_as_it_was(classes, overrides):
    logits, labels = predictions(200, classes)
    meter = Accumulator(overrides)
    for earlier in 0, 200:
        where = rf"row {earlier + 3} \(counting from 0\): at \[3\] of batch {earlier // 200}, "
        faults = [
            (spoilt(logits, 3, math.nan), labels, where + "the .* NaN"),
            (spoilt(logits, (3, 0), math.inf), labels, where + r"the .*\+inf"),
            (logits, spoilt(labels, 3, -1), where + "the label -1 is outside"),
            (logits, labels[1:], "differ in their number of rows"),
            (logits, None, "label"),
        ]
        faults += [
            (logits[:, 1:], labels % 3, f"of {classes - 1} classes, but earlier ones had"),
            (logits[None], labels[None], "sequences or images"),
        ] * bool(earlier)
        for *batch, words in faults:
            with pytest.raises(InputError, match=words):
                meter.update(*batch)
        meter.update(logits, labels)
    twice = {"logits": logits.repeat(2, 1), "labels": labels.repeat(2)}
    assert_same(meter.compute(), fed(overrides, cuts=[200], **twice).compute(), 0)


def test_a_fault_that_is_found_later_names_its_row():
    logits, labels = predictions(30, 5, (10, 3))
    meter = Accumulator([NO_FIT, "data.weight=w"])
    meter.update(logits, labels, data={"w": 1.0})
    meter.update(logits, labels, data={"w": spoilt(torch.ones(10).double(), 4, -1)})
    with pytest.raises(InputError, match=r"'w', row 42 .* at \[4, 0\] of batch 1, the weight -1"):
        meter.compute()


def test_ignored_rows_may_hold_anything():
    logits, labels = predictions(100, 50)
    meter = fed(logits=spoilt(logits, 70, math.nan), labels=spoilt(labels, 70, -100))
    assert row(meter.compute())["n"] == 99


def test_labels_from_one_are_told_from_a_stray_label_in_a_later_part():
    logits, labels = predictions(600, 5)
    settings, later = [NO_FIT, "data.invalid=drop"], torch.cat([labels[:100], labels[100:] + 1])
    assert fed(settings, logits=logits, labels=later).compute().jobs["rows_dropped"].item()
    with pytest.raises(InputError, match=r"the labels run 1\.\.5"):
        fed(settings, logits=logits, labels=labels + 1).compute()


def test_other_refusals():
    logits, labels = predictions()
    with pytest.raises(InputError, match="bins"):
        Accumulator(["binning.bins=0"])
    with pytest.raises(InputError, match="no column 'topic'"):
        Accumulator(["slices=topic"]).update(logits, labels)
    meter = fed(logits=logits, labels=labels, data={"x": ["a"] * 600})
    with pytest.raises(InputError, match="'x' as int64, but earlier ones had it as string"):
        meter.update(logits, labels, data={"x": 1})
    with pytest.raises(InputError, match="different settings"):
        meter.merge(Accumulator([NO_FIT]))
    with pytest.raises(InputError, match="different settings"):
        Accumulator([NO_FIT]).load_state_dict(meter.state_dict())
    with pytest.raises(InputError, match="merge takes an Accumulator"):
        meter.merge(meter.state_dict())
    with pytest.raises(InputError, match="version 5"):
        meter.load_state_dict(meter.state_dict() | {"version": 5})
    with pytest.raises(InputError, match="not an Accumulator's state"):
        meter.load_state_dict({})
    with pytest.raises(InputError, match="no rows are left"):
        fed([NO_FIT], logits=logits, labels=labels * 0 - 100).compute()
    meter.reset()
    with pytest.raises(InputError, match="no rows"):
        meter.compute()
    meter.update(probs=logits.softmax(1).half(), labels=labels)
    with pytest.raises(InputError, match=r"float32 probs .* earlier ones had torch\.float16"):
        meter.update(probs=logits.softmax(1), labels=labels)


def test_results_as_a_dict_and_as_text():
    settings = ["binning.bins=[10,20]", "temperatures=1.5", "slices=topic", "studies=tail"]
    results = calsweep.evaluate(overrides=settings, **logits_of(5))
    figures = results.to_dict()
    assert len(figures) == len(results.metrics)
    assert {type(figure) for figure in figures.values()} == {float}
    assert figures["temperature"] == value(results, "temperature")
    assert figures["ece"] == value(results, bins=10)
    assert figures["temperature/ece_width_20"] == value(results, bins=20, calibrator="temperature")
    assert figures["topic/t3/fixed_1.5/nll"] == value(
        results, "nll", calibrator="fixed", slice="t3"
    )
    assert f"{figures['temperature/nll']:.3f} [" in str(results)
    by_model = calsweep.evaluate(overrides=["data.by=model"], **logits_of(5))
    assert by_model.to_dict()["model/a/temperature"] == value(by_model, "temperature", model="a")


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize(
    "overrides", [["calibrators=[none,temperature,platt]"], [NO_FIT, "temperatures=2"]]
)
def test_on_a_gpu(gpu, classes, overrides):
    logits, labels = predictions(400, classes, (100, 4))
    settings, card = (
        [*overrides, "bootstrap={resamples:50,buckets:16}", "binning.bins=4"],
        torch.device("cuda", 0),
    )
    meter = fed(settings, logits=logits.bfloat16().to(card), labels=labels.to(card))
    assert {chunk["columns"]["logits"].device for chunk in meter.state_dict()["chunks"]} == {card}
    found = meter.compute()
    assert found.jobs["device"].item() == "cuda:0"
    expected = fed([*settings, "device=cpu"], logits=logits.bfloat16(), labels=labels).compute()
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize("overrides", [[], [NO_FIT, "metrics=auroc"]])
def test_only_the_first_batches_wait_for_the_card(emulator, classes, overrides):
    logits, labels = (each.to("cuda") for each in predictions(12, classes, (3, 4)))
    meter, data = Accumulator(overrides), {"language": ["de", "en", "de"], "length": labels[:, 0]}
    for _ in range(3):  # until there are rows enough to tell logits from probabilities
        meter.update(logits, labels, data=data)
    emulator.cuda.traces.clear()
    for _ in range(40):
        meter.update(logits, labels, data=data)
    assert {what for trace in emulator.cuda.traces.values() for what, _ in trace} <= {"launch"}


@pytest.mark.parametrize("settings", [[], ["calibrators=none"]])
def test_wide_probabilities_that_are_passed_as_logits(settings):
    logits, labels = map(torch.as_tensor, overconfident(50, 100))
    with pytest.raises(InputError, match="pass them as `probs`"):
        calsweep.Accumulator(settings).update(logits.softmax(1), labels)
    with (
        pytest.raises(InputError, match="pass them as `probs`"),
        calsweep.Writer("sketches.parquet", sketch=True) as writer,
    ):
        writer.write(logits.softmax(1), labels)
    with warnings.catch_warnings(action="error"):
        calsweep.Accumulator(settings).update(logits, labels)
    calsweep.Accumulator([*settings, "data.logits=logits"]).update(logits.softmax(1), labels)


def test_a_missing_column_can_be_passed():
    with pytest.raises(InputError, match=r"as data=\{'lang': values\}"):
        calsweep.Accumulator(["slices=lang"]).update(*overconfident(50))


@pytest.mark.parametrize("ids", [[], ["data.id=id"]])
def test_a_part_with_no_valid_row_leaves_no_trace_but_its_count(ids, monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 1)
    settings = ["calibrators=none", "data.invalid=drop", *ids]
    logits, data = torch.randn(80, 3), {"id": np.arange(80) // 2}
    logits[:40], labels = math.nan, torch.arange(80) % 3
    meter = calsweep.Accumulator(settings)
    for rows in slice(40), slice(40, None):
        meter.update(logits[rows], labels[rows], data={"id": data["id"][rows]})
        meter.load_state_dict(meter.state_dict())
    with warnings.catch_warnings(action="ignore"):
        assert_same(meter.compute(), calsweep.evaluate(logits, labels, settings, data=data), 1e-9)


def test_a_part_is_freed_once_it_is_summed_with_no_collection_of_garbage(monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 1)
    meter = Accumulator(["calibrators=none", "gate.epsilon=0.1"])
    meter.update(*overconfident(100))
    gc.collect()
    gc.disable()
    try:
        meter.update(*overconfident(100))
        assert not [each for each in gc.get_objects() if type(each).__name__ == "MemorySource"]
    finally:
        gc.enable()


@pytest.mark.parametrize("overrides", [[], [NO_FIT]])
def test_the_rows_to_fit_on_may_come_first(overrides):
    arguments = logits_of(5)
    arguments["data"]["split"] = ["val"] * 300 + ["test"] * 300
    settings = [FEW, *overrides, "data.by=model", "slices=topic"]
    found = fed(settings, cuts=[300], **arguments).compute()
    assert_same(found, calsweep.evaluate(overrides=settings, **arguments), 1e-9)


def test_merged_accumulators_are_summed_too():
    total, sizes = Accumulator([NO_FIT, "bootstrap.buckets=16"]), []
    small = fed(
        [NO_FIT, "bootstrap.buckets=16"], logits=predictions(50)[0], labels=predictions(50)[1]
    )
    assert not small.state_dict()["folded"]
    for _ in range(200):
        sizes.append(held_bytes(total.merge(small).state_dict()))
    assert max(sizes[100:]) <= 1.1 * max(sizes[:20])
    assert row(total.compute())["n"] == 10_000


RESTARTING = {"id": np.arange(600) % 100, "model": ["z"] * 300 + ["a"] * 300}
PADDED = SEQUENCES["labels"].masked_fill(torch.arange(2400).view(600, 4) % 7 == 0, -100)
CHECKS = {
    "start again": (logits_of(5) | {"data": RESTARTING}, ["data={id:id,by:model}"]),
    "sums to 1": (
        {"logits": predictions()[0].softmax(1), "labels": predictions()[1]},
        ["data.logits=logits"],
    ),
    "by id": (logits_of(5, True), ["data={id:unit,invalid:drop}", "gate.epsilon=0.5"]),
    "distinct": (
        logits_of(5, True) | {"data": {"id": np.arange(600)}},
        ["data={id:id,invalid:drop}", "gate.epsilon=0.5"],
    ),
    "by model": (logits_of(5, True), ["data.invalid=drop", *KEYED]),
    "by sequence": (SEQUENCES | {"labels": PADDED}, ["gate.epsilon=0.5"]),
}


@pytest.mark.parametrize("name", CHECKS)
def test_summed_rows_get_the_warnings_and_the_account_of_evaluate(name):
    arguments, overrides = CHECKS[name]
    settings = [FEW, NO_FIT, *overrides]
    meter = pickle.loads(pickle.dumps(fed(settings, **arguments)))
    assert meter.state_dict()["folded"]
    found, expected = meter.compute(), calsweep.evaluate(overrides=settings, **arguments)
    assert name in warnings_of(expected) or len(expected.account)
    assert_same_account(found, expected)
    assert_frame_equal(found.account, expected.account, rel_tol=1e-12)


@pytest.mark.parametrize("classes", [5, 50])
def test_each_models_first_rows_are_looked_at(classes):
    (logits, labels), meter = predictions(100, classes), Accumulator([NO_FIT, "data.by=model"])
    meter.update(logits, labels, data={"model": "a"})
    with pytest.raises(InputError, match="pass them as `probs`"):
        meter.update(logits.softmax(1), labels, data={"model": "b"})


def test_a_group_needs_ranks():
    meter = fed(**logits_of(5))
    with pytest.raises(InputError, match="a process group that this rank is in"):
        meter.compute(group=-100)
    with pytest.raises(InputError, match="not both"):
        meter.compute(group=object(), sync=False)


def test_results_with_intervals_and_in_a_notebook():
    arguments = logits_of(5) | {"data": {"topic": ["<b>$x$</b>", "y"] * 300}}
    settings = ["slices=topic", "metrics=[ece,calibration_p]"]
    results = calsweep.evaluate(overrides=settings, **arguments)
    figures, ece = results.to_dict(intervals=True), row(results)
    assert results.to_dict().items() <= figures.items()
    assert (figures["ece/low"], figures["ece/high"]) == (ece["ci_low"], ece["ci_high"])
    assert figures["topic/y/temperature/ece/low"] < figures["topic/y/temperature/ece/high"]
    assert "calibration_p/low" not in figures
    page = ElementTree.fromstring(f"<div>{results._repr_html_()}</div>")
    cells = ["".join(cell.itertext()) for cell in page.iter("td")]
    assert f"{ece['value']:.4f} [{ece['ci_low']:.4f}, {ece['ci_high']:.4f}]" in cells
    assert "topic=<b>$x$</b>" in cells


def test_a_lack_of_memory_gets_advice_that_holds_for_a_loop(monkeypatch):
    meter = fed([NO_FIT, "data.id=unit"], **logits_of(5))
    expected = meter.compute()
    with monkeypatch.context() as patch:
        patch.setattr("calsweep.engine.summarise.count_units", mock.Mock(side_effect=MemoryError))
        for call in meter.compute, functools.partial(meter.update, **logits_of(5)):
            with pytest.raises(MemoryError, match=r"save the rows with calsweep\.Writer"):
                call()
    assert_same(meter.compute(), expected, 0)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist])
def test_labels_that_are_no_tensor_are_checked_at_once(convert):
    (logits, labels), meter = predictions(50), Accumulator()
    meter.update(logits, convert(labels))
    with pytest.raises(InputError, match="the label 5 is outside"):
        meter.update(logits, convert(spoilt(labels, 3, 5)))
    assert row(meter.compute())["n"] == 50


def test_types_that_change_after_rows_were_summed():
    logits, labels = predictions()
    for setting, first, words in (
        ("slices=x", 2**53 + 1, "must be double"),
        ("data.id=x", 1, "kept"),
    ):
        meter = Accumulator([NO_FIT, setting])
        meter.update(logits, labels, data={"x": first})
        with pytest.raises(InputError, match=words):
            meter.update(logits, labels, data={"x": 1.5})
        assert row(meter.compute())["n"] == 600
    ids = {"id": [None] * 340 + list(range(130)) * 2}
    found = fed([NO_FIT], logits=logits, labels=labels, data=ids).compute()
    assert_same(found, calsweep.evaluate(logits, labels, [NO_FIT], data=ids), 1e-9)


@pytest.mark.parametrize("name", ["an id", "absent slices", "absent units"])
def test_sums_that_only_the_first_release_would_have_made(name, monkeypatch):
    arguments, settings = logits_of(5), [NO_FIT, FEW, "slices=topic", "gate.epsilon=0.9"]
    if name == "an id":
        arguments["data"]["question"] = np.arange(600) // 2
        settings.append("gate.slices=pooled")
    else:
        settings += "data.by=model", f"data.id={'unit' if name == 'absent units' else 'null'}"
    with monkeypatch.context() as patch:
        patch.setattr(Held, "_check", lambda *_: True)
        state = fed(settings, **arguments).state_dict()
    meter = Accumulator(settings)
    meter.load_state_dict(state)
    found = meter.compute()
    assert state["folded"]
    if name == "an id":
        assert "share values of 'question'" in warnings_of(found)
        assert found.metrics["stderr"].is_null().all()
        assert set(found.gates["verdict"]) == {"inconclusive", "pooled"}
        assert value(found, "nll") == pytest.approx(value(at_once("gated"), "nll"))
    else:
        expected = calsweep.evaluate(overrides=settings, **arguments)
        assert expected.account["rows_absent"].sum()
        assert_frame_equal(found.account, expected.account)
        assert_same(found, expected, 1e-9)
