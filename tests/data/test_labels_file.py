"""data.labels_path gives the tables of one clean file, or a message that names the cause."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import calsweep
from calsweep import InputError
from calsweep.core import machine
from calsweep.core.lazy import cpu
from calsweep.io.read.formats import text
from helpers import assert_same, overconfident, value
from ranks import on_ranks

ROWS = 240
LOGITS, LABELS = overconfident(ROWS, 4)
NUMBERS = np.arange(ROWS)
ORDER = np.random.default_rng(0).permutation(ROWS)
TOPICS = np.array(["art", "law", "math"])[NUMBERS % 3]
FEW = "bootstrap.resamples=100"
LABELLED = "data.labels_path=labels.parquet"


def as_tensors(frame):
    return {name: torch.tensor(frame[name].to_numpy()) for name in frame.columns}


SAVE = {
    "parquet": pl.DataFrame.write_parquet,
    "csv": pl.DataFrame.write_csv,
    "jsonl": pl.DataFrame.write_ndjson,
    "arrow": pl.DataFrame.write_ipc,
    "xlsx": pl.DataFrame.write_excel,
    "npz": lambda frame, name: np.savez(name, **as_tensors(frame)),
    "pt": lambda frame, name: torch.save(as_tensors(frame), name),
    "safetensors": lambda frame, name: save_file(as_tensors(frame), name),
}


def saved(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    SAVE[name.rpartition(".")[2]](pl.DataFrame(columns), name)
    return f"data.labels_path={name}"


def shuffled(name, **columns):
    return saved(name, **{key: pl.Series(values)[ORDER] for key, values in columns.items()})


@pytest.fixture
def clean(write, run):
    def clean(*settings, **columns):
        return run(write("clean.parquet", logits=LOGITS, label=LABELS, **columns), FEW, *settings)

    return clean


@pytest.mark.parametrize("suffix", SAVE)
def test_each_format_by_position_and_by_id(suffix, write, run, clean):
    others = {"group": NUMBERS % 3, "w": 1 + NUMBERS % 4 / 2}
    settings = "slices=group", "data.weight=w"
    expected = clean(*settings, **others)
    in_order = saved(f"a.{suffix}", label=LABELS, **others)
    assert_same(run(write(logits=LOGITS), FEW, in_order, *settings), expected)
    by_id = shuffled(f"b.{suffix}", id=NUMBERS, label=LABELS, **others)
    assert_same(run(write(logits=LOGITS, id=NUMBERS), FEW, by_id, *settings), expected)


ONE_COLUMN = {
    "y_test.npy": lambda name: np.save(name, LABELS),
    "upright.npy": lambda name: np.save(name, LABELS[:, None].astype(">f4")),
    "one_hot.npy": lambda name: np.save(name, np.eye(4)[LABELS]),
    "bare.pt": lambda name: torch.save(torch.from_numpy(LABELS), name),
    "headless.txt": lambda name: np.savetxt(name, LABELS),
    "integers.txt": lambda name: np.savetxt(name, LABELS, "%d"),
    "titled.csv": lambda name: saved(name, gold=LABELS),
    "titled.parquet": lambda name: saved(name, gold=LABELS),
    "series.csv": lambda name: pd.Series(LABELS, name="target").to_csv(name),
    "nameless.csv": lambda name: pd.Series(LABELS).to_csv(name),
    "list.json": lambda name: Path(name).write_text(json.dumps(LABELS.tolist(), indent=1)),
}


@pytest.mark.parametrize("name", ONE_COLUMN)
def test_a_source_of_one_column_is_the_label(name, run, clean):
    np.save("resnet.npy", LOGITS)
    ONE_COLUMN[name](name)
    assert_same(run("resnet.npy", FEW, "data.logits=resnet", f"data.labels_path={name}"), clean())


TEXT = [f"q{number}" for number in NUMBERS]
IDS = {  # of the predictions, and of the labels
    "text": (TEXT, TEXT),
    "coded text": (TEXT, pl.Series(TEXT, dtype=pl.Categorical)),
    "sparse": (NUMBERS * 10**15 - 7, NUMBERS * 10**15 - 7),
    "widths": (NUMBERS.astype(np.uint8), NUMBERS),
    "floats": (NUMBERS, NUMBERS.astype(float)),
}


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_each_type(kind, write, run, clean):
    ours, theirs = IDS[kind]
    shuffled("labels.parquet", key=theirs, label=LABELS)
    found = run(write(logits=LOGITS, key=ours), FEW, LABELLED, "data.id=key")
    assert_same(found, clean("data.id=key", key=ours))


def test_digits_in_a_file_of_text_match_ids_that_are_text(write, run, clean):
    setting = shuffled("labels.csv", id=NUMBERS, label=LABELS)
    assert_same(run(write(logits=LOGITS, id=NUMBERS.astype(str)), FEW, setting), clean())


def test_json_keyed_by_id_on_both_sides(run, clean):
    Path("logits.json").write_text(json.dumps(dict(zip(TEXT, LOGITS.tolist(), strict=True))))
    Path("gold.json").write_text(json.dumps({TEXT[row]: int(LABELS[row]) for row in ORDER}))
    settings, expected = (FEW, "data.labels_path=gold.json"), clean()
    assert_same(run("logits.json", *settings), expected, 1e-5)
    assert_same(on_ranks(2, "logits.json", *settings)[1], expected, 1e-5)


def test_an_id_of_two_columns_with_the_split_in_the_file(write, run, clean):
    ids = {"topic": TOPICS, "number": NUMBERS // 3}
    split = np.where(NUMBERS % 5 < 2, "val", "test")
    shuffled("labels.parquet", label=LABELS, split=split, **ids)
    found = run(write(logits=LOGITS, **ids), FEW, LABELLED, "data.id=[topic,number]")
    assert_same(found, clean("data.id=[topic,number]", split=split, **ids))


def test_splits_that_number_their_own_rows(write, run, clean):
    own = {"id": NUMBERS // 2, "split": np.where(NUMBERS % 2, "val", "test")}
    shuffled("labels.parquet", label=LABELS, **own)
    assert_same(run(write(logits=LOGITS, **own), FEW, LABELLED), clean(**own))


def test_a_unit_with_a_label_for_each_turn(write, run, clean):
    own, settings = {"chat": NUMBERS // 4, "turn": NUMBERS % 4}, ("data.id=chat", "slices=turn")
    shuffled("labels.csv", label=LABELS, **own)
    found = run(write(logits=LOGITS, **own), FEW, "data.labels_path=labels.csv", *settings)
    assert_same(found, clean(*settings, **own))


def test_a_row_that_is_listed_twice_counts_once(write, run, clean):
    rows = np.r_[ORDER, ORDER[:9]]
    saved("labels.parquet", id=rows, label=LABELS[rows])
    found = run(write(logits=LOGITS, id=NUMBERS), FEW, LABELLED)
    assert_same(found, clean())
    assert found.account.is_empty()


def test_models_that_only_the_file_tells_apart(write, run, clean):
    shuffled("labels.parquet", id=NUMBERS, label=LABELS, part=NUMBERS % 2)
    expected = clean("data.by=part", part=NUMBERS % 2)
    assert_same(run(write(logits=LOGITS, id=NUMBERS), FEW, LABELLED, "data.by=part"), expected)
    settings = [FEW, LABELLED, "data.by=part"]
    assert_same(calsweep.evaluate(LOGITS, data={"id": NUMBERS}, overrides=settings), expected)


def test_predictions_cannot_bring_their_own_labels_or_slices(write, run, clean):
    shuffled("labels.parquet", id=NUMBERS, label=LABELS, topic=TOPICS, logits=-LOGITS)
    own = write(logits=LOGITS, id=NUMBERS, label=LOGITS.argmax(1), topic=["art"] * ROWS)
    assert_same(run(own, FEW, LABELLED, "slices=topic"), clean("slices=topic", topic=TOPICS))


def test_answers_and_labels_under_one_name(write, run):
    said, confidence = LOGITS.argmax(1), np.linspace(0.3, 1, ROWS)
    one = write("clean.parquet", confidence=confidence, said=said, label=LABELS)
    expected = run(one, FEW, "data.prediction=said")
    saved("answers.csv", id=NUMBERS, confidence=confidence, answer=said)
    gold = shuffled("gold.csv", id=NUMBERS, answer=LABELS)
    assert_same(run("answers.csv", FEW, gold, "data.prediction=answer"), expected)
    found = run("answers.csv", FEW, gold, "data.prediction=answer", "data.label=answer")
    assert_same(found, expected)
    Path("again.yaml").write_text(found.jobs["config"][0])
    assert_same(run("answers.csv", config="again.yaml"), expected)


def test_several_labels_a_row(write, run):
    flags = (LOGITS + np.random.default_rng(0).logistic(size=LOGITS.shape) > 0).astype(int)
    expected = run(write("clean.parquet", logits=LOGITS, label=flags), FEW, "data.multilabel=true")
    np.save("flags.npy", flags)
    columns = {f"is_{k}": flags[:, k] for k in range(4)}
    by_id = shuffled("flags.csv", id=NUMBERS, **columns), "data.label=is_*"
    for settings in ["data.labels_path=flags.npy"], by_id:
        found = run(write(logits=LOGITS, id=NUMBERS), FEW, "data.multilabel=true", *settings)
        assert_same(found, expected)


def test_paired_arrays_for_each_split(run, clean):
    split = np.where(NUMBERS < 150, "test", "val")
    for name in "val", "test":
        np.save(f"{name}_logits.npy", LOGITS[split == name])
        np.save(f"{name}_labels.npy", LABELS[split == name])
    found = run(
        "{split}_logits.npy", FEW, "data.labels_path={split}_labels.npy", "split.column=split"
    )
    assert_same(found, clean(split=split))
    with pytest.raises(InputError, match="Make the splits one source"):
        run("test_logits.npy", "data.labels_path=test_labels.npy", "split.fit_path=val_logits.npy")


def test_one_file_labels_the_fit_source_too(write, run, clean):
    shuffled("labels.parquet", id=NUMBERS, label=LABELS)
    write("val.parquet", logits=LOGITS[150:], id=NUMBERS[150:])
    path = write(logits=LOGITS[:150], id=NUMBERS[:150])
    found = run(path, FEW, LABELLED, "split.fit_path=val.parquet", "data.id=id")
    split = np.where(NUMBERS < 150, "test", "val")
    assert_same(found, clean("data.id=id", id=NUMBERS, split=split))
    assert found.account.is_empty()
    with pytest.raises(InputError, match=r"would be left out of those .* that the gate judges"):
        run(path, LABELLED, "split.fit_path=val.parquet", "gate.epsilon=0.1")
    write("val.parquet", logits=LOGITS[150:], id=NUMBERS[:90])
    with pytest.raises(InputError, match="share 90 ids"):
        run(path, LABELLED, "split.fit_path=val.parquet")


def test_a_sweep_with_captures_and_with_one_file_among_its_matches(write, run):
    for step, rows in enumerate([NUMBERS, ORDER]):
        write(f"runs/{step}.parquet", logits=LOGITS[rows] * (1 + step), id=rows * 7)
        write(f"clean/{step}.parquet", logits=LOGITS[rows] * (1 + step), label=LABELS[rows])
        np.save(f"labels_{step}.npy", LABELS[rows])
    expected = run("clean/{step}.parquet", FEW)
    assert_same(run("runs/{step}.parquet", FEW, "data.labels_path=labels_{step}.npy"), expected)
    one = shuffled("runs/labels.parquet", id=NUMBERS * 7, label=LABELS)
    assert_same(run("runs/{step}.parquet", FEW, one), expected)


@pytest.mark.parametrize("has_ids", [False, True])
def test_on_ranks(has_ids, write, clean):
    ids = {"id": TEXT} if has_ids else {}
    (shuffled if has_ids else saved)("labels.csv", label=LABELS, topic=TOPICS, **ids)
    path = write(options={"row_group_size": 25}, logits=LOGITS, **ids)
    expected = clean("slices=topic", topic=TOPICS)
    _, found, _ = on_ranks(3, path, FEW, "data.labels_path=labels.csv", "slices=topic")
    assert_same(found, expected, 1e-9)


@pytest.mark.parametrize("suffix", SAVE)
def test_each_format_and_join_on_ranks(suffix, write, clean):
    expected = clean()
    for save, ids in (saved, {}), (shuffled, {"id": NUMBERS}):
        setting = save(f"labels.{suffix}", label=LABELS, **ids)
        path = write(options={"row_group_size": 50}, logits=LOGITS, **ids)
        assert_same(on_ranks(2, path, FEW, setting)[1], expected, 1e-9)


def test_a_mapped_array_on_ranks(clean):
    np.save("logits.npy", np.asfortranarray(LOGITS))
    np.save("labels.npy", LABELS)
    assert_same(clean(), on_ranks(2, "logits.npy", FEW, "data.labels_path=labels.npy")[1], 1e-9)


def test_logits_are_still_read_by_pages(write, run):
    saved("labels.parquet", label=LABELS)
    (versions,) = run(write(logits=LOGITS), FEW, LABELLED).jobs["versions"]
    assert json.loads(versions)["decoder"] == "pages"


def test_logits_on_a_gpu(gpu, clean):
    shuffled("labels.parquet", id=NUMBERS, label=LABELS)
    on_card = {
        "logits": torch.from_numpy(LOGITS).to("cuda:0"),
        "data": {"id": torch.arange(ROWS).to("cuda:0")},
    }
    assert_same(calsweep.evaluate(**on_card, overrides=[FEW, LABELLED]), clean(), 1e-4)


@pytest.mark.parametrize("name", ["labels.parquet", "labels.csv"])
def test_a_changed_file_makes_its_jobs_run_again(name, write):
    path, setting = write(logits=LOGITS), saved(name, label=LABELS)
    first, second = (calsweep.run(path, "out", [FEW, setting]) for _ in range(2))
    assert first.jobs["started"].equals(second.jobs["started"])
    stamp = os.stat(name)
    saved(name, label=LOGITS.argmax(1))
    os.utime(name, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert value(calsweep.run(path, "out", [FEW, setting]), "accuracy") == 1


TWICE = {"id": np.r_[NUMBERS, 7], "label": np.r_[LABELS, (LABELS[7] + 1) % 4]}
WITH_IDS = {"id": NUMBERS, "label": LABELS}
REFUSED = {  # by the message: the predictions' other columns, those of the labels, and settings
    r"row 240 .*id=7 has two different labels": ({"id": NUMBERS}, TWICE),
    r"id=7 has two different values": (
        {"id": NUMBERS},
        {"id": TWICE["id"], "label": LABELS[TWICE["id"]], "topic": [*TOPICS, "new"]},
        "slices=topic",
    ),
    r"types differ: it is string here, and int64 in": ({"id": NUMBERS.astype(str)}, WITH_IDS),
    r"types differ: it is double here": ({"id": NUMBERS / 2}, WITH_IDS),
    r"lengths disagree: 240 and 239": ({}, {"label": LABELS[1:]}),
    r"no row has the same 'id'.*id=1000 here, and id=0 there": ({"id": NUMBERS + 1000}, WITH_IDS),
    r"labels.parquet, column 'id', row 0 .* the id is null": (
        {"id": NUMBERS},
        {"id": [None, *range(1, ROWS)], "label": LABELS},
    ),
    r"labels.parquet, column 'label', row 239 .* outside 0..3": (
        {"id": NUMBERS},
        {"id": NUMBERS[::-1], "label": np.r_[LABELS[1:], 9]},
    ),
    r"'image' differs in row 0 .* set data.id=image": (
        {"image": TEXT},
        {"image": TEXT[::-1], "label": LABELS},
    ),
    r"has the column 'id', and labels.parquet has 'qid'": (
        {"id": NUMBERS},
        {"qid": ORDER, "label": LABELS},
    ),
    r"has the column 'image', and labels.parquet has 'filename'": (
        {"image": TEXT, "row": NUMBERS},
        {"filename": TEXT[::-1], "line": NUMBERS, "label": LABELS},
        "data.id=filename",
    ),
    r"column 'key' numbers them in another order": ({}, {"key": ORDER, "label": LABELS}),
    r"floats may have lost digits": ({"id": NUMBERS + 2.0**60}, WITH_IDS),
    r"some differ from their one row in labels.parquet in 'topic'": (
        {"id": NUMBERS // 2, "topic": NUMBERS % 2},
        {"id": NUMBERS, "topic": NUMBERS % 2, "label": LABELS},
        "slices=topic",
    ),
    r"'task_id' would name the units": (
        {"id": NUMBERS // 2, "task_id": NUMBERS // 4},
        WITH_IDS,
        "gate.epsilon=0.1",
    ),
    r"share only 'id' of it": ({"id": NUMBERS, "topic": TOPICS}, WITH_IDS, "data.id=[topic,id]"),
    r"no column 'label'. The columns are 'id', 'gold'": (
        {"id": NUMBERS, "label": LABELS},
        {"id": NUMBERS, "gold": LABELS},
    ),
    r"compare its 'label' with.* Or to trust": (
        {"id": NUMBERS, "confidence": np.full(ROWS, 0.5), "correct": np.ones(ROWS, bool)},
        WITH_IDS,
        "data.confidence=confidence",
    ),
    r"would choose which rows": (
        {"id": NUMBERS, "split": np.where(NUMBERS % 2, "val", "test")},
        WITH_IDS,
        "gate.epsilon=0.1",
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused_with_the_cause(words, write, run):
    ours, theirs, *settings = REFUSED[words]
    saved("labels.parquet", **theirs)
    with pytest.raises(InputError, match=words):
        run(write(logits=LOGITS, **ours), LABELLED, *settings)


def test_ids_that_may_have_lost_their_zeros_are_refused(write, run):
    setting = saved("labels.csv", **WITH_IDS)
    with pytest.raises(InputError, match="'000' may have lost its zeros"):
        run(write(logits=LOGITS, id=[f"{number:03}" for number in NUMBERS]), setting)


def test_a_column_of_text_that_no_setting_names_still_shows_another_order(run):
    saved("scores.csv", image=TEXT, confidence=np.full(ROWS, 0.5))
    with pytest.raises(InputError, match="'image' differs"):
        run("scores.csv", shuffled("grades.csv", image=TEXT, correct=LABELS > 1))


def test_rows_that_may_be_another_jobs_are_refused(write, run):
    write("b.parquet", logits=LOGITS, id=NUMBERS)
    setting = saved("labels.csv", model=["a"] * ROWS, **WITH_IDS)
    with pytest.raises(InputError, match=r"set data\.by=model"):
        run("{model}.parquet", setting)


def test_other_columns_do_not_stand_in_the_way_of_a_join_by_position(run, clean):
    others = {"names": np.array(TEXT, object), "images": np.zeros((ROWS, 2, 2)), "row": NUMBERS}
    np.savez("outputs.npz", logits=LOGITS, **others)
    assert_same(run("outputs.npz", FEW, saved("labels.csv", label=LABELS, n=NUMBERS)), clean())
    vouched = saved("labels.csv", label=LABELS, n=ORDER), "data.id=null"
    assert_same(run("outputs.npz", FEW, *vouched), clean())


@pytest.mark.parametrize("save", [pl.DataFrame.write_csv, pl.DataFrame.write_excel, "pandas"])
def test_an_empty_line_in_a_file_of_one_column_keeps_its_place(save, write, run, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 20)
    rows = pl.DataFrame({"probs": np.linspace(0, 1, ROWS), "label": LABELS % 2}).with_row_index()
    rows = rows.with_columns(
        pl.when(pl.col("index") % 50 != 5).then("probs"),
        pl.when(pl.col("index") % 50 > 2).then("label"),
    )
    suffix = "xlsx" if save is pl.DataFrame.write_excel else "csv"
    for name in "probs", "label":
        if save == "pandas":
            rows.select(name).to_pandas().to_csv(f"{name}.csv", index=False)
        else:
            save(rows.select(name), f"{name}.{suffix}")
    if suffix == "csv":
        Path("label.csv").write_text(Path("label.csv").read_text() + "\n\n")
    settings = FEW, "data.invalid=drop", "calibrators=none"
    expected = run(write(**rows.drop("index").to_dict()), *settings)
    assert_same(run(f"probs.{suffix}", f"data.labels_path=label.{suffix}", *settings), expected)


def test_a_pattern_of_classes_leaves_out_the_files_columns(run, clean):
    saved("scores.parquet", **dict(zip("abcd", LOGITS.T, strict=True)))
    assert_same(run("scores.parquet", FEW, "data.logits=*", saved("y.csv", y=LABELS)), clean())


def test_predictions_cannot_add_classes_with_labels_of_their_own(run):
    flags, scores = (
        {"is_a": LABELS > 1, "is_b": LABELS > 2},
        dict.fromkeys(["p_a", "p_b", "p_c"], 0.9),
    )
    saved("scores.csv", id=NUMBERS, is_c=True, **scores)
    settings = "data.multilabel=true", "data.probs=p_*", "data.label=is_*"
    with pytest.raises(InputError, match="not of the same classes"):
        run("scores.csv", saved("gold.csv", id=NUMBERS, **flags), *settings)


def test_ids_are_checked_for_each_job_of_a_sweep(write, run):
    ids = ["007", *map(str, NUMBERS[1:])]
    write("a.parquet", logits=LOGITS, id=ids)
    saved("b.csv", logits=LOGITS[:, 0], id=NUMBERS)
    setting = saved("labels.parquet", id=ids, label=LABELS % 2)
    with pytest.raises(InputError, match="lost its zeros"):
        run(["a.parquet", "b.csv"], setting)


def test_a_join_that_would_not_fit_is_refused(write, run, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 5000)
    with pytest.raises(InputError, match="over the limit"):
        run(write(logits=LOGITS, id=NUMBERS), saved("labels.parquet", **WITH_IDS))


def test_an_accumulator_refuses_it():
    with pytest.raises(InputError, match="each batch with its labels"):
        calsweep.Accumulator([LABELLED])


ANY_ID = st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 5)


@given(st.lists(ANY_ID, min_size=1, max_size=60), st.lists(ANY_ID), st.sampled_from([1, 40]))
def test_an_index_finds_the_first_row_of_each_id(ids, others, copies):
    index, wanted = cpu.Index(np.array(ids * copies)), (ids + others) * copies
    assert index.distinct == len(set(ids))
    firsts = [ids.index(one) if one in ids else -1 for one in wanted]
    assert index.find(np.array(wanted)).tolist() == firsts
