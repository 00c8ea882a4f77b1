"""`data.members`: an ensemble is scored as the mean of its members, however they are stored."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from polars.testing import assert_frame_equal
from scipy.special import entr, expit, logit, logsumexp, softmax
from sklearn.metrics import log_loss, roc_auc_score

import calsweep
from calsweep import InputError
from calsweep.core import machine
from calsweep.data.members import ensemble
from calsweep.kernels import members as kernel
from helpers import assert_same, overconfident, row, value, warnings_of
from ranks import on_ranks

ROWS, MEMBERS, CLASSES = 240, 3, 5
CENTRE, LABELS = overconfident(ROWS, CLASSES, dtype=np.float64)
LOGITS = CENTRE[:, None] + np.random.default_rng(1).normal(0, 1.5, (ROWS, MEMBERS, CLASSES))
PROBS = softmax(LOGITS, axis=2)
MEAN = PROBS.mean(axis=1)
ENTROPY = entr(MEAN).sum(axis=1)
INFORMATION = ENTROPY - entr(PROBS).sum(axis=2).mean(axis=1)
AXIS, FEW = "data.members=true", "bootstrap.resamples=50"


def evaluated(*settings, logits=LOGITS, labels=LABELS, **more):
    return calsweep.evaluate(logits, labels, [AXIS, FEW, *settings], **more)


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(ensemble, "BATCH_BYTES", 13 * LOGITS[0].nbytes)


def long(logits=LOGITS):
    """A row for each member, one example after another."""
    example, seed = np.divmod(np.arange(ROWS * MEMBERS), MEMBERS)
    columns = {"logits": logits.reshape(-1, *logits.shape[2:]), "label": LABELS[example]}
    return pl.DataFrame(columns | {"example": example, "seed": seed})


def test_the_figures_are_those_of_the_mean_probabilities():
    settings = "calibrators=[none,temperature,vector,isotonic]", "studies=[tail,conformal]", FEW
    ours = evaluated(*settings).metrics
    theirs = calsweep.evaluate(probs=MEAN, labels=LABELS, overrides=settings).metrics
    shared = ours.filter(~pl.col("metric").is_in(["entropy", "mutual_information"]))
    assert_frame_equal(shared.drop("job"), theirs.drop("job"), abs_tol=1e-5)


def test_entropy_and_mutual_information():
    results = evaluated("temperatures=2")
    assert value(results, "nll") == pytest.approx(log_loss(LABELS, MEAN))
    assert value(results, "entropy") == pytest.approx(ENTROPY.mean())
    flattened = entr(softmax(np.log(MEAN) / 2, axis=1)).sum(axis=1).mean()
    assert value(results, "entropy", calibrator="fixed") == pytest.approx(flattened)
    for name in "none", "fixed", "temperature":
        found = row(results, "mutual_information", calibrator=name)
        assert found["ci_low"] < found["value"] == pytest.approx(INFORMATION.mean())


@pytest.mark.parametrize(
    ("name", "scores"), [("entropy", ENTROPY), ("mutual_information", INFORMATION)]
)
def test_they_can_rank_rows(name, scores):
    expected = roc_auc_score(MEAN.argmax(axis=1) == LABELS, -scores)
    results = evaluated(f"rank_by={name}")
    assert value(results, "auroc") == pytest.approx(expected)
    assert value(results, "auroc", calibrator="temperature") == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("classes", [2, 16, 37])
@pytest.mark.parametrize("is_traced", [False, True])
def test_the_kernel_loses_no_tiny_probability(dtype, classes, is_traced, monkeypatch):
    monkeypatch.setattr(kernel, "is_traced", lambda: is_traced)
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 60, (20, 4, classes))).to(dtype)
    logits[1, :, 0] = logits[2, 1, 1] = logits[3, 2] = -torch.inf
    logits[4, 1, 0], logits[5, 3, 1] = torch.nan, torch.inf
    mean, information = kernel.of_logits(logits)
    for bad, member in (3, 2), (4, 1), (5, 3):
        torch.testing.assert_close(mean[bad].to(dtype), logits[bad, member], equal_nan=True)
    sound = np.r_[0:3, 6:20]
    logs = logits[sound].double().log_softmax(2).numpy()
    np.testing.assert_allclose(mean[sound], logsumexp(logs, axis=1) - np.log(4), 1e-6, 1e-5)
    expected = entr(np.exp(logs).mean(1)).sum(1) - entr(np.exp(logs)).sum(2).mean(1)
    np.testing.assert_allclose(information[sound], expected, atol=1e-5)


def _parquet(column, **options):
    pq.write_table(pa.table({"logits": column, "label": LABELS}), "e.parquet", **options)
    return "e.parquet"


def _saved(name, save):
    save(name)
    return name


NESTED = pl.DataFrame({"logits": LOGITS, "label": LABELS})
TEXT = pl.DataFrame({"logits": [json.dumps(one) for one in LOGITS.tolist()], "label": LABELS})
TENSORS = {"logits": torch.from_numpy(LOGITS), "label": torch.from_numpy(LABELS)}
FILES = {
    "lists": lambda: _parquet(LOGITS.tolist(), row_group_size=70, data_page_size=500),
    "second pages": lambda: _parquet(LOGITS.tolist(), data_page_version="2.0"),
    "polars": lambda: _saved("e.parquet", NESTED.write_parquet),
    "gzip": lambda: _parquet(LOGITS.tolist(), compression="gzip"),
    "tensors": lambda: _parquet(pa.FixedShapeTensorArray.from_numpy_ndarray(LOGITS)),
    "ipc": lambda: _saved("e.arrow", NESTED.write_ipc),
    "jsonl": lambda: _saved("e.jsonl", NESTED.write_ndjson),
    "csv": lambda: _saved("e.csv", TEXT.write_csv),
    "npz": lambda: _saved("e.npz", lambda name: np.savez(name, logits=LOGITS, label=LABELS)),
    "pt": lambda: _saved("e.pt", lambda name: torch.save(TENSORS, name)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_with_an_axis_of_members(name, run):
    results = run(FILES[name](), AXIS, FEW)
    assert_same(results, evaluated(), 1e-7)
    is_by_pages = json.loads(results.jobs["versions"][0])["decoder"] == "pages"
    assert is_by_pages == (name in ("lists", "second pages", "polars"))


@pytest.mark.parametrize("name", FILES)
def test_without_the_setting_the_message_names_it(name, run):
    with pytest.raises(InputError, match=r"set data\.members=true"):
        run(FILES[name]())


ORDERS = {
    "by example": lambda frame: frame,
    "by member": lambda frame: frame.sort("seed", maintain_order=True),
    "shuffled": lambda frame: pl.concat(
        [
            frame.filter(seed=0),
            frame.filter(pl.col("seed") > 0).sample(fraction=1, shuffle=True, seed=0),
        ]
    ),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("group_rows", [90, 10_000])
def test_a_row_for_each_member(order, group_rows, run, threads, block_bytes):
    threads(2)
    ORDERS[order](long()).write_parquet("e.parquet", row_group_size=group_rows)
    assert_same(run("e.parquet", "data.members=seed", FEW), evaluated(), 1e-7)


def test_a_file_for_each_member(run):
    for member in range(MEMBERS):
        Path(f"runs/{member}").mkdir(parents=True)
        np.save(f"runs/{member}/logits.npy", LOGITS[:, member])
        columns = {f"z{k}": LOGITS[:, member, k] for k in range(CLASSES)} | {"label": LABELS}
        Path("csv").mkdir(exist_ok=True)
        pl.DataFrame(columns).write_csv(f"csv/{member}.csv")
    np.save("labels.npy", LABELS)
    settings = "data.members=seed", "data.labels_path=labels.npy", FEW
    assert_same(run("runs/{seed}/logits.npy", *settings), evaluated(), 1e-7)
    assert_same(run("csv", "data.members=file", "data.logits=z*", FEW), evaluated(), 1e-7)


def test_an_id_that_repeats_is_told_apart_by_another():
    frame = ORDERS["shuffled"](long()).with_columns(patient=pl.col("label"))
    settings = ["data.members=seed", "data.id=patient", "calibrators=none", FEW]
    results = calsweep.evaluate(data=frame, overrides=settings)
    assert value(results, "mutual_information") == pytest.approx(INFORMATION.mean())
    with pytest.raises(InputError, match="their rows cannot be matched"):
        calsweep.evaluate(data=frame.drop("example"), overrides=settings)


def test_the_members_of_images_come_before_the_classes():
    images = torch.tensor(LOGITS).reshape(15, 4, 4, MEMBERS, CLASSES).movedim((3, 4), (1, 2))
    results = evaluated(logits=images, labels=LABELS.reshape(15, 4, 4), class_dim=2)
    assert value(results, "mutual_information") == pytest.approx(INFORMATION.mean())
    served = calsweep.calibrator(evaluated(), "temperature")
    flat = served(torch.tensor(LOGITS)).reshape(15, 4, 4, CLASSES).movedim(-1, 1)
    torch.testing.assert_close(served(images, class_dim=2), flat)
    with pytest.raises(InputError, match="no axis for the members"):
        served(images.transpose(1, 2), class_dim=1)


def test_each_model_has_its_own_members():
    other = long(LOGITS / 2).with_columns(pl.col("seed") + 10, model=pl.lit("b"))
    frame = pl.concat([long().with_columns(model=pl.lit("a")), other])
    settings = "data.members=seed", "data.by=model", "compare.baseline=a", FEW
    results = calsweep.evaluate(data=frame, overrides=settings)
    halved = value(evaluated(logits=LOGITS / 2), "nll")
    assert value(results, "nll", model="b") == pytest.approx(halved)
    assert len(results.comparisons.filter(compared="model", metric="mutual_information")) == 2


@pytest.mark.parametrize("setting", [AXIS, "data.members=seed"])
def test_on_ranks(setting):
    frame = NESTED if setting == AXIS else ORDERS["by member"](long())
    frame.write_parquet("e.parquet", row_group_size=100)
    assert_same(on_ranks(2, "e.parquet", setting, FEW)[1], evaluated(), 1e-7)


def test_on_a_gpu(gpu):
    logits, labels = (TENSORS[name].to("cuda:0") for name in ("logits", "label"))
    small = "bootstrap.buckets=16", "binning.bins=4", "calibrators=none"
    assert_same(
        evaluated(*small, logits=logits, labels=labels), evaluated(*small, "device=cpu"), 1e-6
    )


@pytest.mark.parametrize("calibrators", ["none", "temperature"])
def test_an_accumulator_keeps_only_the_mean(calibrators, monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 10_000)
    settings = [AXIS, FEW, f"calibrators={calibrators}"]
    meter = calsweep.Accumulator(settings)
    for rows in np.split(np.arange(ROWS), 6):
        meter.update(LOGITS[rows], LABELS[rows])
        meter.load_state_dict(meter.state_dict())
    assert meter.state_dict()["layout"]["columns"]["logits"].shape == (0, CLASSES)
    with pytest.raises(InputError, match="This batch has 2 members, but earlier ones had 3"):
        meter.update(LOGITS[:, :2], LABELS)
    assert_same(meter.compute(), evaluated(*settings), 1e-7)


def test_a_writer_stores_them(run):
    with calsweep.Writer("e.parquet", members=True) as writer:
        writer.write(LOGITS, LABELS)
    assert_same(run("e.parquet", FEW), evaluated(), 1e-7)
    with pytest.raises(InputError, match="pass members=True"), calsweep.Writer("e") as writer:
        writer.write(LOGITS, LABELS)


def test_probabilities_and_sequences():
    assert_same(evaluated(logits=None, probs=PROBS), evaluated(), 1e-6)
    tokens = evaluated(logits=LOGITS.reshape(60, 4, MEMBERS, CLASSES), labels=LABELS.reshape(60, 4))
    assert_same(tokens, evaluated("data.id=unit", data={"unit": np.arange(ROWS) // 4}), 1e-7)


def test_probabilities_that_were_rounded_in_print():
    results = evaluated(logits=None, probs=PROBS.round(2))
    assert value(results, "brier") == pytest.approx(value(evaluated(), "brier"), abs=1e-3)


@pytest.mark.parametrize("role", ["logits", "probs"])
def test_binary_scores(role):
    scores, labels = LOGITS[..., 0], LABELS == 0
    chances = expit(scores)
    results = evaluated(
        **{"logits": None, role: scores if role == "logits" else chances}, labels=labels
    )
    assert value(results, "nll") == pytest.approx(log_loss(labels, chances.mean(axis=1)))
    both = np.stack([chances, 1 - chances])
    information = entr(both.mean(axis=2)).sum(axis=0) - entr(both).sum(axis=0).mean(axis=1)
    assert value(results, "mutual_information") == pytest.approx(information.mean())


def test_a_share_of_votes_stays_on_its_bins_edge():
    votes = (np.arange(10) < np.array([[3], [7]])).astype(np.float32)
    results = evaluated(
        "binning.bins=10", "calibrators=none", logits=None, probs=votes, labels=[0, 1]
    )
    assert results.bins.filter(pl.col("n") > 0)["bin"].to_list() == [2, 6]


def test_several_labels_a_row():
    labels, settings = CENTRE > 0, ["data.multilabel=true", "metrics=[nll,ece]", FEW]
    theirs = calsweep.evaluate(logit(expit(LOGITS).mean(axis=1)), labels, settings)
    assert_same(evaluated(*settings, labels=labels), theirs, 1e-7)


@pytest.mark.parametrize("setting", [AXIS, "data.members=seed"])
def test_a_fit_is_applied_to_the_mean(setting, command):
    frame = NESTED.with_row_index("example") if setting == AXIS else ORDERS["shuffled"](long())
    frame.write_parquet("e.parquet")
    results = calsweep.run("e.parquet", "fits", [setting, FEW])
    expected = softmax(np.log(MEAN) / value(results, "temperature"), axis=1)
    assert command("apply", "fits", "e.parquet", "-o", "new.parquet")[0] == 0
    new = pl.read_parquet("new.parquet")
    assert "seed" not in new.columns
    assert new["example"].to_list() == list(range(ROWS))
    np.testing.assert_allclose(new["probs"].to_list(), expected)
    module = calsweep.calibrator(results, "temperature")
    exported = torch.export.export(module, (TENSORS["logits"],)).module()
    for served in module, exported:
        np.testing.assert_allclose(served(TENSORS["logits"]), expected)
    with pytest.raises(InputError, match=r"takes \[rows, members, classes\]"):
        module(TENSORS["logits"][:, 0])


def test_one_member():
    results = evaluated(logits=LOGITS[:, :1])
    assert value(results, "mutual_information") is None
    assert value(results) == pytest.approx(value(calsweep.evaluate(LOGITS[:, 0], LABELS)))
    assert "has one member" in warnings_of(results)
    with pytest.raises(InputError, match="needs two members or more"):
        evaluated("rank_by=mutual_information", logits=LOGITS[:, :1])


def _changed(change):
    rows = LOGITS.tolist()
    rows[130] = change(rows[130])
    return rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own[:2], "row 130.* it has 2 members"),
        (lambda own: [own[0], own[1][:4], own[2]], "row 130.* a member has 4 classes"),
        (lambda own: [own[0][:4], [*own[1], 0.0], own[2]], "row 130.* a member has 4 classes"),
        (lambda own: [own[0], None, own[2]], "row 130.* NaN or null"),
        (lambda own: [own[0], [np.inf] * 5, own[2]], r"row 130.* \+inf"),
    ],
)
def test_members_that_disagree_in_shape_or_are_invalid(change, message, run):
    with pytest.raises(InputError, match=message):
        run(_parquet(_changed(change)), AXIS)


def test_a_row_with_an_invalid_member_can_be_dropped(run):
    file = _parquet(_changed(lambda own: [own[0], None, own[2]]))
    results = run(file, AXIS, "data.invalid=drop")
    assert value(results, "mutual_information") == pytest.approx(np.delete(INFORMATION, 130).mean())


AT_FIVE = pl.int_range(pl.len()) == 5


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (long()[1:], "the members 0 and 1 of 'seed' have 239 and 240 rows"),
        (long().with_columns(pl.col("example") + 1000 * AT_FIVE), "other values of 'example'"),
        (ORDERS["shuffled"](long()).drop("example"), "the members disagree: this one has"),
        (long().with_columns(seed=pl.when(~AT_FIVE).then("seed")), "row 5.* the member is null"),
        (long().drop("seed"), "there is no column 'seed'"),
        (NESTED.with_columns(seed=0), "data.members=true"),
        (
            pl.DataFrame({"logits": [[0.0, 1], [0.0, 1, 2]], "label": 0, "seed": [0, 1]}),
            "row 1.* 3 classes",
        ),
        (
            pl.DataFrame({"confidence": [0.5], "correct": 1, "seed": 0}),
            "needs each member's logits",
        ),
    ],
)
def test_rows_that_are_no_ensemble(frame, message):
    with pytest.raises(InputError, match=message):
        calsweep.evaluate(data=frame, overrides=["data.members=seed"])


def test_an_order_that_would_not_fit_in_memory(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 20_000)
    with pytest.raises(InputError, match="Sort the rows by example"):
        calsweep.evaluate(data=ORDERS["shuffled"](long()), overrides=["data.members=seed"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"logits": PROBS}, "sums to 1 in every row, as probabilities do"),
        ({"logits": None, "probs": MEAN}, "has no axis of members"),
        ({"logits": None, "probs": PROBS * np.array([1, 0.8, 1])[:, None]}, "sum to 0.8, not 1"),
        ({"logits": CENTRE}, "a flat list has each member's binary score"),
        ({"logits": LOGITS.swapaxes(0, 1)}, r"torch.stack\(members, 1\)"),
    ],
)
def test_tensors_that_would_be_misread(given, message):
    with pytest.raises(InputError, match=message):
        evaluated(**given)


def test_tensors_without_the_setting():
    with pytest.raises(InputError, match=r"set data\.members=true"):
        calsweep.evaluate(LOGITS, LABELS)
    with pytest.raises(InputError, match=r"needs an ensemble's members, and data\.members is not"):
        calsweep.evaluate(CENTRE, LABELS, ["metrics=mutual_information"])
    with pytest.raises(InputError, match="sums to 1 in every row"):
        calsweep.Accumulator([AXIS]).update(PROBS, LABELS)
