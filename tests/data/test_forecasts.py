"""Forecasts of a number: each kind in each layout, their metrics, the gate and sigma."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

import calsweep
from calsweep import InputError
from helpers import assert_same, covers, row, value, verdicts, warnings_of
from ranks import on_ranks

ROWS, LEVELS, DRAWS = 400, [0.05, 0.25, 0.5, 0.75, 0.95], 10
FEW, PLAIN = "bootstrap.resamples=200", "calibrators=none"
NORMAL, SAMPLES = ("data.mean=mu", "data.std=sd"), ("data.samples=x",)
QUANTILES = "data.quantiles=q", f"data.levels={LEVELS}"
KINDS = {"normal": NORMAL, "quantiles": QUANTILES, "samples": SAMPLES}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def forecasts(rows=ROWS, scale=0.7, bias=0.0):
    rng = np.random.default_rng(0)
    centre, spread = rng.normal(50, 20, rows), rng.lognormal(1, 0.5, rows)
    label = rng.normal(centre, spread)
    mu, sd, number = centre + bias * spread, scale * spread, np.arange(rows)
    lists = {
        "q": stats.norm.ppf(LEVELS, mu[:, None], sd[:, None]),
        "x": rng.normal(mu[:, None], sd[:, None], (rows, DRAWS)),
    }
    keys = {"case": number, "site": number % 2, "w": 1.0 + number % 3}
    return pl.DataFrame({"mu": mu, "sd": sd, "label": label} | lists | keys)


FRAME = forecasts()
MU, SD, Y, Q, X = (FRAME[name].to_numpy() for name in ("mu", "sd", "label", "q", "x"))
LONG = {
    "quantiles": FRAME.select("case", "site", "label", pl.col("q").arr.to_list(), level=LEVELS)
    .explode("q", "level")
    .sort("level", descending=True, maintain_order=True),
    "samples": FRAME.select("case", "site", "label", "x").explode("x"),
}
BY_ROW = {"quantiles": ("data.quantiles=q", "data.levels=level"), "samples": SAMPLES}
FIFTH = pl.int_range(pl.len()) == 5


def evaluated(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[FEW, *settings])


def test_a_normal_forecast_agrees_with_scoringrules():
    peer, results = pytest.importorskip("scoringrules"), evaluated(FRAME, *NORMAL)
    crps, nll = (
        score(Y, MU, SD, backend="numpy") for score in (peer.crps_normal, peer.logs_normal)
    )
    assert value(results, "crps") == pytest.approx(crps.mean())
    assert value(results, "nll") == pytest.approx(nll.mean())


def test_and_with_uncertainty_toolbox():
    peer, results = pytest.importorskip("uncertainty_toolbox"), evaluated(FRAME, *NORMAL)
    accuracy = peer.prediction_error_metrics(MU, Y)
    assert [value(results, "mae"), value(results, "rmse")] == pytest.approx(
        [accuracy["mae"], accuracy["rmse"]]
    )
    # Its grids have both ends, where the error is 0.
    for metric, kind, count in (
        ("quantile_error", "quantile", 21),
        ("coverage_error", "interval", 11),
    ):
        theirs = peer.mean_absolute_calibration_error(MU, SD, Y, num_bins=count, prop_type=kind)
        assert value(results, metric) == pytest.approx(theirs * count / (count - 2))


def test_quantiles_and_samples_agree_with_scoringrules():
    peer = pytest.importorskip("scoringrules")
    losses = peer.quantile_score(Y[:, None], Q, np.array(LEVELS), backend="numpy")
    assert value(evaluated(FRAME, *QUANTILES), "wis") == pytest.approx(2 * losses.mean())
    results = evaluated(FRAME, *SAMPLES)
    for metric, estimator in ("crps", "nrg"), ("fair_crps", "fair"):
        theirs = peer.crps_ensemble(Y, X, estimator=estimator, backend="numpy")
        assert value(results, metric) == pytest.approx(theirs.mean())


def test_intervals_and_their_widths():
    for kind in NORMAL, QUANTILES:
        results = evaluated(FRAME, *kind)
        held = ((Q[:, 0] <= Y) & (Q[:, -1] >= Y)).mean()
        assert value(results, "interval_coverage", param=0.9) == pytest.approx(held)
        assert value(results, "interval_width", param=0.9) == pytest.approx(np.ptp(Q, 1).mean())
        assert value(results, "quantile_coverage", param=0.25) == pytest.approx(
            (Q[:, 1] > Y).mean()
        )


def test_ten_perfect_samples_and_counts_are_calibrated():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, 1, (4000, 1)), (4000, 11))
    for frame in forecasts(4000, scale=1), {"x": counts[:, 1:], "label": counts[:, 0]}:
        results = evaluated(frame, *SAMPLES, "gate.epsilon=0.03")
        assert covers(results, "interval_coverage", 0.9, param=0.9)
        assert set(results.gates["verdict"]) == {"pass"}
        assert value(results, "interval_width", param=0.9) is None  # ten do not reach its ends


def test_two_samples_cannot_show_a_90_percent_interval():
    results = evaluated({"x": X[:, :2], "label": Y + 1000}, *SAMPLES)
    assert value(results, "interval_coverage", param=0.9) is None
    assert value(results, "interval_coverage", param=0.5) == pytest.approx(0.25)
    assert "spread_coverage" not in results.metrics["metric"]


@pytest.mark.parametrize(
    ("quantiles", "errors"),
    [([0, 1, 2], (0, 0)), ([0, 0, 0], (0.45 / 3, 0.1)), ([-1, 1, 3], (0.5 / 3, 0.5))],
)
def test_an_outcome_on_a_quantile_counts_on_either_side(quantiles, errors):
    data = {"q": np.tile(quantiles, (100, 1)), "label": np.repeat([0, 1, 2], [40, 30, 30])}
    results = evaluated(data, "data.quantiles=q", "data.levels=[0.25,0.5,0.75]")
    found = value(results, "quantile_error"), value(results, "coverage_error")
    assert found == pytest.approx(errors)


def test_forecasts_that_an_id_would_merge_are_refused():
    numbered = LONG["samples"].with_columns(draw=pl.int_range(pl.len()) % DRAWS, label=0.0)
    assert row(evaluated(numbered, *SAMPLES, "data.id=case"), "crps")["n"] == ROWS
    with pytest.raises(InputError, match="has this sample twice"):
        evaluated(numbered, *SAMPLES, "data.id=site")
    with pytest.raises(InputError, match=r"has the level 0\.95 twice"):
        evaluated(LONG["quantiles"], *BY_ROW["quantiles"], "data.id=site")


def test_rows_may_have_different_numbers_of_samples():
    fewer = FRAME.with_columns(pl.col("x").arr.to_list().list.head(3 + 7 * pl.col("site")))
    results = evaluated(fewer, *SAMPLES, "slices=site")
    alone = evaluated({"x": X[::2, :3], "label": Y[::2]}, *SAMPLES)
    for metric in "crps", "fair_crps", "mae", "quantile_error":
        assert value(results, metric, slice="0") == pytest.approx(value(alone, metric))


@each_kind
def test_a_weight_is_so_many_rows(kind):
    repeated = FRAME[np.repeat(np.arange(ROWS), FRAME["w"].cast(int))]
    one, other = evaluated(FRAME, *kind, PLAIN, "data.weight=w"), evaluated(repeated, *kind, PLAIN)
    ours, theirs = (r.metrics.filter(pl.col("metric") != "spread_coverage") for r in (one, other))
    assert ours["value"].to_list() == pytest.approx(theirs["value"].to_list())


@each_kind
def test_files_loops_and_ranks_agree(kind, run, block_bytes):
    settings = *kind, FEW, "slices=site", "data.id=case", "data.weight=w"
    whole, meter = evaluated(FRAME, *settings), calsweep.Accumulator(list(settings))
    for batch in FRAME.iter_slices(150):
        meter.update(data=batch)
    assert_same(meter.compute(), whole, 1e-9)
    FRAME.write_parquet("f.parquet", row_group_size=90)
    assert_same(on_ranks(2, "f.parquet", *settings)[1], whole, 1e-9)
    block_bytes(2000)
    assert_same(run("f.parquet", *settings), whole, 1e-9)


@each_kind
def test_an_accumulators_state_is_stored_and_merged(kind):
    settings = [*kind, FEW, PLAIN]
    meter, resumed = calsweep.Accumulator(settings), calsweep.Accumulator(settings)
    meter.update(data=FRAME[:150])
    resumed.load_state_dict(meter.state_dict())
    resumed.update(data=FRAME[150:])
    assert_same(resumed.compute(), evaluated(FRAME, *settings), 1e-9)


def test_tensors():
    data = {"mu": torch.tensor(MU), "sd": torch.tensor(SD), "x": torch.tensor(X)}
    for kind in NORMAL, SAMPLES:
        results = calsweep.evaluate(labels=torch.tensor(Y), data=data, overrides=[*kind, FEW])
        assert_same(results, evaluated(FRAME, *kind), 1e-9)


@each_kind
def test_on_a_gpu(kind, gpu):
    settings = *kind, "bootstrap.buckets=16", "slices=site"
    assert_same(*(evaluated(FRAME[:60], *settings, *more) for more in ([], ["device=cpu"])), 1e-6)


def test_a_column_for_each_quantile_in_a_csv_file(run):
    pl.DataFrame({f"q{level}": own for level, own in zip(LEVELS, Q.T, strict=True)}).with_columns(
        label=Y
    ).write_csv("f.csv")
    results = run("f.csv", "data.quantiles='q0.*'", QUANTILES[1], FEW)
    assert_same(results, evaluated(FRAME, *QUANTILES), 1e-9)


@pytest.mark.parametrize("name", LONG)
def test_a_row_for_each_quantile_or_sample(name, run):
    keys = "data.id=case", "slices=site", FEW
    expected, settings = evaluated(FRAME, *KINDS[name], *keys), (*BY_ROW[name], *keys)
    LONG[name].write_csv("f.csv")
    assert_same(run("f.csv", *settings), expected, 1e-9)
    LONG[name].write_parquet("f.parquet", row_group_size=333)
    assert_same(on_ranks(2, "f.parquet", *settings)[1], expected, 1e-9)
    meter = calsweep.Accumulator(list(settings))
    for batch in LONG[name].iter_slices(333):
        meter.update(data=batch)
    assert_same(meter.compute(), expected, 1e-9)


def test_a_hubs_point_forecasts_are_left_out():
    points = LONG["quantiles"].filter(level=0.5).with_columns(level=None, q=0.0)
    with_points, settings = LONG["quantiles"].vstack(points), (*BY_ROW["quantiles"], "data.id=case")
    assert_same(evaluated(with_points, *settings), evaluated(LONG["quantiles"], *settings))


@each_kind
def test_outcomes_in_a_file_of_their_own(kind, run):
    FRAME.drop("label").write_parquet("f.parquet")
    FRAME.select("case", "label").reverse().write_csv("truth.csv")
    results = run("f.parquet", *kind, FEW, "data.id=case", "data.labels_path=truth.csv")
    assert_same(results, evaluated(FRAME, *kind, "data.id=case"), 1e-9)


def test_crossing_quantiles_are_sorted_and_counted():
    crossed = Q.copy()
    crossed[:7] = crossed[:7, ::-1]
    results = evaluated(FRAME.with_columns(q=crossed), *QUANTILES, "data.weight=w")
    assert value(results, "crossed_rows") == 7
    assert "7 " in warnings_of(results)
    assert value(results, "wis") == value(evaluated(FRAME, *QUANTILES, "data.weight=w"), "wis")


def spoiled(column, bad):
    return FRAME.with_columns(pl.when(FIFTH).then(bad).otherwise(column).alias(column))


@pytest.mark.parametrize(
    ("frame", "kind", "message"),
    [
        *((spoiled("sd", bad), NORMAL, "standard deviation") for bad in (0, -1, np.inf, None)),
        (spoiled("mu", np.nan), NORMAL, "the mean is null or not finite"),
        (spoiled("label", np.inf), NORMAL, "the observed value is not finite"),
        (spoiled("x", None), SAMPLES, "null"),
        (
            FRAME.with_columns(pl.col("q").arr.to_list().list.head(5 - FIFTH.cast(int))),
            QUANTILES,
            "it has 4 quantiles",
        ),
        (
            LONG["quantiles"].filter((pl.col("case") != 5) | (pl.col("level") != 0.25)),
            (*BY_ROW["quantiles"], "data.id=case"),
            "no finite quantile at the level 0.25",
        ),
    ],
)
def test_invalid_rows(frame, kind, message):
    with pytest.raises(InputError, match=f"row 5 .*{message}"):
        evaluated(frame, *kind)
    results = evaluated(frame, *kind, "data.invalid=drop")
    assert row(results, "mae")["n"] == ROWS - 1
    if kind == NORMAL:
        assert value(results, "mae") == pytest.approx(np.delete(abs(Y - MU), 5).mean())


def test_an_outcome_of_minus_100_counts():
    assert row(evaluated(spoiled("label", -100), *NORMAL), "mae")["n"] == ROWS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((*NORMAL, "metrics=ece"), "ece"),
        ((*NORMAL, "metrics=accuracy"), "accuracy"),
        ((*NORMAL, "calibrators=temperature"), "temperature"),
        ((*NORMAL, "calibrators=best"), "best"),
        ((*NORMAL, "studies=tail"), "The study tail is for classifiers"),
        ((*NORMAL, "metrics=wis"), "wis"),
        ((*SAMPLES, "calibrators=sigma"), "sigma"),
        ((*QUANTILES, "metrics=nll"), "nll"),
        ((*QUANTILES, "data.intervals=[0.8]"), "no levels at both of its ends"),
        (("data.mean=mu",), "data.mean and data.std"),
        (("data.quantiles=q", "data.levels=[5,25,50,75,95]"), "between 0 and 1"),
        (("data.quantiles=q", "data.levels=[0.1,0.9]"), "5 quantiles, and data.levels 2"),
        (("data.samples=mu",), "name the forecast's columns"),
        (("data.logits=x",), "data.mean"),
        (("data.logits=mu",), "data.mean"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        evaluated(FRAME, *settings)


@pytest.mark.parametrize("setting", ["metrics=crps", "calibrators=sigma"])
def test_what_is_for_forecasts_is_refused_on_a_classifier(setting):
    with pytest.raises(InputError, match=setting.partition("=")[2]):
        calsweep.evaluate(X, X.argmax(axis=1), [setting])


@pytest.mark.parametrize(
    ("scale", "bias", "failed"),
    [(1, 0, []), (0.7, 0, ["coverage_error"]), (1, 0.3, ["quantile_error"])],
)
def test_epsilon_bounds_both_errors(scale, bias, failed):
    gates = evaluated(forecasts(3000, scale, bias), *NORMAL, "gate.epsilon=0.06").gates
    assert gates.filter("binding", verdict="fail")["metric"].to_list() == failed
    assert set(gates["metric"]) == {"quantile_error", "coverage_error"}


def test_abstaining_passes_no_bound_on_a_score():
    is_wide = pl.col("sd") > 2
    frame = FRAME.with_columns(pl.when(~is_wide).then(pl.col("mu", "label")), abstained=is_wide)
    bound = "gate.rules=[{metric:crps,max:1.5}]"
    assert verdicts(evaluated(FRAME.filter(~is_wide), *NORMAL, bound)) == {"all": "pass"}
    assert verdicts(evaluated(frame, *NORMAL, bound)) == {"all": "inconclusive"}


def test_dropping_the_worst_forecasts_passes_no_gate():
    frame = forecasts(3000, scale=1).with_columns(pl.when(pl.col("w") > 1).then("sd"))
    results = evaluated(frame, *NORMAL, "data.invalid=drop", "gate.epsilon=0.05")
    assert verdicts(results) == {"all": "inconclusive"}


@each_kind
def test_models_are_paired(kind):
    models = {"old": forecasts(scale=1), "new": forecasts(scale=1, bias=1)}
    both = pl.concat(own.with_columns(model=pl.lit(name)) for name, own in models.items())
    results = evaluated(both, *kind, PLAIN, "data.by=model", "compare.baseline=old")
    (paired,) = results.comparisons.filter(compared="model", metric="mae").to_dicts()
    new, old = (value(results, "mae", model=name) for name in ("new", "old"))
    assert (paired["value"], paired["verdict"]) == (pytest.approx(new - old), "worse")


@pytest.mark.parametrize("scale", [0.7, 1e-5, 1e4])
def test_sigma_is_the_root_of_the_mean_squared_z(scale):
    frame = forecasts(scale=scale).with_columns(split=pl.Series(["val", "test"] * (ROWS // 2)))
    results = evaluated(frame, *NORMAL, "data.weight=w")
    squared, weights = ((Y - MU) / frame["sd"].to_numpy()) ** 2, FRAME["w"].to_numpy()
    fit, test = (np.average(squared[at::2], weights=weights[at::2]) ** 0.5 for at in (0, 1))
    assert json.loads(results.calibrators["parameters"][0])["scale"] == pytest.approx(fit)
    assert value(results, "sigma_scale", calibrator="sigma") == pytest.approx(test / fit)
    assert not warnings_of(results)


def test_sigma_is_cross_fitted_for_each_model():
    results = evaluated(FRAME, *NORMAL, "data.by=site", "split.fold_column=w")
    squared = ((pl.col("label") - pl.col("mu")) / pl.col("sd")) ** 2
    others = (squared.sum() - squared.sum().over("w")) / (pl.len() - pl.len().over("w"))
    expected = FRAME.filter(site=1).select((squared / others).mean().sqrt()).item()
    assert value(results, "sigma_scale", calibrator="sigma", site=1) == pytest.approx(expected)


def test_sigma_is_served(command):
    FRAME.write_parquet("f.parquet")
    spoiled("sd", 0).drop("label").write_parquet("new.parquet")
    assert command("run", "f.parquet", *NORMAL, FEW, "-o", "out")[0] == 0
    scaled = SD * np.mean(((Y - MU) / SD) ** 2) ** 0.5
    np.testing.assert_allclose(calsweep.calibrator("out", "sigma")(torch.tensor(SD)), scaled)
    words = "apply", "out", "new.parquet", "-o", "served.parquet"
    assert "row 5" in command(*words)[2]
    assert command(*words, "data.invalid=drop")[0] == 0
    served = pl.read_parquet("served.parquet")
    np.testing.assert_allclose(served["std"], np.where(np.arange(ROWS) == 5, np.nan, scaled))
    np.testing.assert_allclose(served["mean"].drop_nulls(), np.delete(MU, 5))
