"""What must hold for every kind of input, study and rule."""

import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from calsweep import InputError
from calsweep.data.passes import Passes
from helpers import value
from mixes import KINDS, MODELS, STUDIES, UNITS, Mix

# The tables' lengths have no common factor, so the slow seeds pair each kind with each study.
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= len(STUDIES)))
    for seed in range(len(KINDS) * len(STUDIES))
]


@pytest.fixture
def first_run(monkeypatch):
    """Run a mix as it is. If it is refused, which gives None, no prediction may have been read."""
    reads, decode = [], Passes._decode
    monkeypatch.setattr(Passes, "_decode", lambda *given: reads.append(1) or decode(*given))

    def first_run(mix):
        print(mix)
        try:
            return mix.run()
        except InputError as error:
            print(refusal := error)
        assert not reads, refusal
        return None

    return first_run


def standings(results):
    board = calsweep.leaderboard(results.path)
    return {row["model"]: row for row in board.to_dicts()}


def test_the_seeds_pair_each_kind_with_each_study():
    assert math.gcd(len(KINDS), len(STUDIES)) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mix_gives_the_references_figures_or_is_refused_at_once(seed, first_run):
    mix = Mix(seed)
    if results := first_run(mix):
        for model in MODELS:
            for topic in ["all", "x", "y"][: 3 if mix.is_sliced else 1]:
                for metric, expected in mix.expected(model, topic).items():
                    found = value(results, metric, model=model, slice=topic)
                    assert found == pytest.approx(expected, abs=1e-6), (model, topic, metric)


def damaged(mix, how, rows):
    """The model `b`, with these rows lost in one way, and the settings that it then needs."""
    frame = mix.frames["b"]
    if how == "left out":
        return frame.filter(~rows), []
    is_kept, predictions = pl.Series(~rows), frame.columns[0]
    if how == "unanswered":
        return frame.with_columns(pl.when(is_kept).then(predictions), unanswered=rows), []
    truth = "correct" if "correct" in frame.columns else "label"
    column = {"no prediction": predictions, "no label": truth, "no weight": "w"}[how]
    return frame.with_columns(pl.when(is_kept).then(column)), ["data.invalid=drop"]


@pytest.mark.parametrize("seed", SEEDS)
def test_losing_rows_never_passes_a_failing_model_or_raises_its_rank(seed, first_run):
    mix = Mix(seed, has_ids=True)
    if not (results := first_run(mix)):
        return
    before = standings(results)["b"]
    is_wrong = ~mix.scores("b")["correct"]
    has_a_wrong_row = np.isin(mix.unit, mix.unit[is_wrong])
    for how in "left out", "unanswered", "no prediction", "no label", "no weight":
        if (how, mix.study) == ("no label", "verification"):
            continue  # it takes such rows as unchecked, whatever their truth
        # Every wrong answer goes, or those of the topic with which the model is worst off.
        rows = has_a_wrong_row if how == "left out" else is_wrong
        rows = rows & ((mix.topics == "x") | (mix.rng.random() < 0.6))
        frame, settings = damaged(mix, how, rows)
        after = standings(mix.run(*settings, b=frame))["b"]
        assert after["verdict"] != "pass" or before["verdict"] == "pass", how
        assert (after["rank"] or math.inf) >= (before["rank"] or math.inf), how
        assert after["ranked_accuracy"] <= before["ranked_accuracy"] + 1e-9, how


@pytest.mark.parametrize("seed", SEEDS)
def test_repeating_a_units_rows_narrows_no_interval_and_changes_no_rank(seed, first_run):
    mix = Mix(seed, has_ids=True)
    if not (once := first_run(mix)):
        return
    frame = mix.frames["b"]
    thrice = mix.run(b=pl.concat([frame] * 3))
    keys = ["model", "calibrator", "slice", "metric", "param"]
    widths = (
        each.metrics.select(*keys, width=pl.col("ci_high") - pl.col("ci_low"))
        for each in (once, thrice)
    )
    both = next(widths).join(next(widths), keys, nulls_equal=True).drop_nulls("width")
    if mix.study == "repeats":  # there a task's rows are its runs, and what is measured
        both = both.filter(pl.col("metric").is_in(["accuracy", "confidence", "gap", "ece"]))
    assert len(both.filter(model="b")) >= 4
    # The draws may differ. Counted as independent, the rows would give 0.58 of the width.
    ratios = both.filter(pl.col("width") > 0, model="b").select(
        pl.col("width_right") / pl.col("width")
    )
    assert (ratios.min().item() > 0.7, ratios.median().item() > 0.98) == (True, True)

    is_right = mix.scores("b")["correct"]
    is_easy = np.bincount(mix.unit, is_right, UNITS)[mix.unit] == 3
    padded = mix.run(b=pl.concat([frame, *[frame.filter(is_easy)] * 2]))
    ends = pl.col("ci_low", "ci_high")
    is_close = len(once.gates.filter(pl.any_horizontal((ends - pl.col("bound")).abs() < 0.002)))
    for name, before in standings(once).items():
        assert is_close or standings(thrice)[name]["rank"] == before["rank"]
        for results in thrice, padded:
            found = standings(results)[name]["ranked_accuracy"]
            assert found == pytest.approx(before["ranked_accuracy"])


def spoiled(column, bad):
    return lambda frame: frame.with_columns(
        pl.when(pl.int_range(pl.len()) == 7).then(bad).otherwise(column).alias(column)
    )


def as_logits(frame):
    return frame.rename({"probs": "logits"})


# By name: the kind that is read, the kind that is written, and what is done to it.
FAULTS = {
    "probabilities as logits": ("logits", "probs", as_logits),
    "sorted logits": (
        "logits",
        "logits",
        lambda f: f.with_columns(pl.col("logits").arr.sort(descending=True)),
    ),
    "logprobs as log-odds": (
        "log-odds",
        "logprob",
        lambda f: f.rename({"lp": "logits", "correct": "label"}),
    ),
    "a label that is no class": ("probs", "probs", spoiled("label", 3)),
    "no label": ("logits", "logits", spoiled("label", None)),
    "a percentage": ("confidence", "confidence", spoiled("confidence", 85)),
    "NaN": ("class columns", "class columns", spoiled("z1", math.nan)),
    "a negative weight": ("logprob", "logprob", spoiled("w", -1)),
    "answers that never match": (
        "answers",
        "answers",
        lambda f: f.with_columns(pl.col("answer") + ")"),
    ),
    "an option that is never listed": (
        "tokens",
        "tokens",
        lambda frame: frame.with_columns(pl.col("top").list.head(2)),
    ),
    "a shard twice": ("logits", "logits", lambda frame: [frame, frame]),
}


@pytest.mark.parametrize("role", ["evaluated", "baseline", "fit"])
@pytest.mark.parametrize("fault", FAULTS)
def test_baselines_and_fit_sources_get_the_same_checks(fault, role, tmp_path):
    read, written, spoil = FAULTS[fault]
    good, bad = (Mix([*KINDS].index(kind)) for kind in (read, written))
    sound = good.frames["a"].drop("question_id", "place", strict=False)
    frames = spoil(bad.frames["b"].drop("question_id", "place", strict=False))
    for folder, shards in ("sound", [sound]), ("faulty", frames):
        (tmp_path / folder).mkdir()
        for number, shard in enumerate(shards if isinstance(shards, list) else [shards]):
            shard.write_parquet(f"{folder}/{number}.parquet")
    path, settings = {
        "evaluated": ("faulty", []),
        "baseline": ("sound", ["compare.baseline=faulty"]),
        "fit": ("sound", ["split.fit_path=faulty"]),
    }[role]
    with pytest.raises(InputError, match="faulty"):
        calsweep.run(path, "out", [*KINDS[read][1], "data.weight=w", *settings])


_TURNS = ["slices=[topic,turn]"]  # so that rows are joined on their turns too
_PATHS = "job", "source", "baseline"


def with_labels_apart(mix, rows=None):
    """Move the truth and the columns that all models share to a file. `b` keeps only `rows`."""
    first = mix.frames["a"]
    apart = [name for name in ("label", "topic", "w") if name in first.columns]
    ids = ["question_id", "turn"]
    first.select(*ids, *apart).reverse().write_parquet("labels.parquet")
    frames = {name: frame.drop(apart) for name, frame in mix.frames.items()}
    frames["b"] = frames["b"] if rows is None else frames["b"].filter(rows)
    return mix.run("data.labels_path=labels.parquet", *_TURNS, **frames)


@pytest.mark.parametrize("seed", SEEDS)
def test_labels_in_another_file_change_nothing_and_show_what_is_left_out(seed, first_run):
    mix = Mix(seed, has_ids=True)
    if not first_run(mix):
        return
    found, whole = with_labels_apart(mix), mix.run(*_TURNS)
    for table in "metrics", "comparisons", "gates", "account":
        frames = (getattr(each, table).select(pl.exclude(_PATHS)) for each in (found, whole))
        assert_frame_equal(*frames)
    is_kept = mix.unit % 10 > 0
    found = with_labels_apart(mix, is_kept)
    expected = mix.run(*_TURNS, b=mix.frames["b"].filter(is_kept))
    assert found.metrics["value"].equals(expected.metrics["value"])
    absent = found.account.filter(slice="all").select("model", "rows_absent").rows()
    assert dict(absent) == {"a": 0, "b": np.count_nonzero(~is_kept), "c": 0}
    ours, theirs = standings(found)["b"], standings(expected)["b"]
    assert ours["ranked_accuracy"] == pytest.approx(theirs["ranked_accuracy"])
    assert ours["verdict"] == theirs["verdict"]
