import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import calsweep
from helpers import overconfident, value

WHEN = "2025-01-02T03-04-05.678901"
LOGITS, LABELS = overconfident(40, 3, dtype=np.float64)


def samples(choices="ABC", target=str, old=False, logits=LOGITS, labels=LABELS, **more):
    for number, (row, label) in enumerate(zip(logits.tolist(), labels.tolist(), strict=True)):
        asked = [["Question?", f" {choice}"] for choice in choices]
        named = {f"gen_args_{at}": {"arg_0": a, "arg_1": b} for at, (a, b) in enumerate(asked)}
        yield {
            "doc_id": number,
            "doc": {"label": label},
            "target": target(label),
            "arguments": asked if old else named,
            "filtered_resps": [[each, False] if old else [str(each), "False"] for each in row],
            "acc": float(
                np.argmax(row[: len(set(choices)) if "acc_mutual_info" in more else None]) == label
            ),
            **more,
        }


def save(rows, task="quiz", when=WHEN, model="lab/small", acc=None):
    rows, folder = list(rows), Path("logs", model.replace("/", "__"))
    folder.mkdir(parents=True, exist_ok=True)
    file, results = folder / f"samples_{task}_{when}.jsonl", folder / f"results_{when}.json"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    known = json.loads(results.read_text())["results"] if results.exists() else {}
    known[task] = {"acc,none": acc or np.mean([row.get("acc", 0) for row in rows])}
    results.write_text(json.dumps({"model_name": model, "results": known}))
    return file


@pytest.fixture
def imported(command):
    def imported(*words):
        status, out, err = command("import", "lm-eval", "logs", "-o", "quiz.parquet", *words)
        return (pl.read_parquet("quiz.parquet") if status == 0 else status), out + err

    return imported


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": int},
        {"target": lambda label: f"[{label}]", "doc": {}},
        {"target": lambda label: [label], "doc": {}},
        {"target": "ABC".__getitem__},
        {"choices": "120", "target": "120".__getitem__},
        {"choices": "120"},
        {"choices": ["ends."] * 3, "target": lambda _: "ends."},
        {"choices": "ABCABC", "logits": np.hstack([LOGITS, LOGITS + 9]), "acc_mutual_info": 0},
    ],
)
def test_every_kind_of_target(options, imported):
    save(samples(**options))
    rows, said = imported()
    assert rows["label"].to_list() == LABELS.tolist()
    assert rows["logits"].to_list() == LOGITS.tolist()
    assert "as the harness has it" in said


def test_results_under_a_name_of_the_users(imported):
    folder = save(samples()).parent
    (folder / f"results_{WHEN}.json").rename(folder / f"run_{WHEN}.json")
    (folder / f"._samples_quiz_{WHEN}.jsonl").write_bytes(b"\0\5\x16\7")
    assert "as the harness has it" in imported()[1]


@pytest.mark.parametrize("has_acc", [True, False])
def test_likelihoods_per_character(has_acc, imported):
    choices, logits = ["a", "three", "a long one"], LOGITS - 20
    normalised = logits / [1, 5, 10]
    right = normalised.argmax(1) == LABELS
    rows = [
        row | {"acc_norm": float(is_right)}
        for row, is_right in zip(samples(choices, logits=logits), right, strict=True)
    ]
    results = save(
        rows if has_acc else [{k: v for k, v in row.items() if k != "acc"} for row in rows]
    ).with_name(f"results_{WHEN}.json")
    known = json.loads(results.read_text())
    known["results"]["quiz"]["acc_norm,none"] = right.mean()
    results.write_text(json.dumps(known))
    frame, said = imported(*["--score", "acc_norm"] * has_acc)
    assert frame["logits"].to_list() == normalised.tolist()
    assert f"accuracy {right.mean():g}, as the harness has it" in said
    assert ("only acc_norm" in said) != has_acc
    assert "is one of 'acc', 'acc_norm'" in imported("--score", "f1")[1]


def test_two_contexts_and_one_ending(imported):
    logits, labels = overconfident(30, 2)
    save(samples(["ends."] * 2, lambda _: "ends.", logits=logits, labels=labels, doc={}))
    assert imported()[0]["label"].to_list() == labels.tolist()


def test_the_old_layout(imported):
    Path("logs").mkdir()
    rows = list(samples(target=int, old=True))
    Path("logs/pretrained__lab__old_arc_easy.jsonl").write_text(json.dumps(rows, indent=2))
    figures = {"easy": {}, "arc_easy": {"acc,none": np.mean([row["acc"] for row in rows])}}
    results = {"results": figures, "config": {"model_args": "pretrained=lab/old,dtype=float16"}}
    Path("logs/results.json").write_text(json.dumps(results))
    found, said = imported()
    assert found.row(0)[:3] == ("lab/old", "arc_easy", "0")
    assert "as the harness has it" in said


def test_a_folder_runs_with_no_settings_and_says_what_was_skipped(imported):
    save([*samples(filter="none"), *samples(filter="other")])
    save(samples(logits=-LOGITS), "riddles")
    save(samples(filtered_resps=["42"]), "essays")
    save(samples(), model="lab/large")
    _, said = imported()
    assert "40 rows of further filters" in said
    assert "not multiple choice" in said
    results = calsweep.run("quiz.parquet", "out")
    for task, best in ("quiz", LOGITS.argmax(1)), ("riddles", LOGITS.argmin(1)):
        assert value(results, "accuracy", model="lab/small", slice=task) == np.mean(best == LABELS)
    assert "model" not in calsweep.run("quiz.parquet", "pooled", ["data.by=[]"]).metrics.columns
    assert len(imported("--task", "riddles")[0]) == 40


def test_calibrated_predictions_still_carry_the_settings(imported, command):
    save(samples())
    imported()
    calsweep.run("quiz.parquet", "fits")
    assert command("apply", "fits", "quiz.parquet", "-o", "applied.parquet")[0] == 0
    assert "model" in calsweep.run("applied.parquet", "out").metrics.columns


def test_two_runs_of_one_model_are_kept_apart(imported):
    save(samples())
    save(samples(), when=WHEN.replace("2025", "2026"))
    assert imported()[0]["model"].n_unique() == 2


def test_a_target_that_is_no_choice_is_wrong_as_in_the_harness(imported):
    rows = list(samples(target="ABC".__getitem__))
    save([rows[0] | {"target": "E", "acc": 0.0}, *rows[1:]])
    found, _ = imported()
    assert (len(found), found["unanswered"].arg_true().to_list()) == (40, [0])
    expected = sum(row["acc"] for row in rows[1:]) / 40
    assert value(calsweep.run(next(Path().glob("*.parquet")), "out"), "accuracy") == expected


def test_an_accuracy_unlike_the_harnesss_is_refused(imported):
    save(samples(), acc=0.123)
    status, said = imported()
    assert (status, "--unchecked" in said, Path("quiz.parquet").exists()) == (2, True, False)
    assert "unlike the harness's" in imported("--unchecked")[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-30], "line 40: this is not JSON"),
        (lambda text: text + "[" * 100_000, "line 41: this is not JSON"),
        (lambda text: text + "{}", "line 41: this is no sample"),
        (lambda text: text.replace('"acc": 0.0', '"acc": 1.0'), "no reading of its targets"),
        (lambda text: text.replace('"acc": 0.0', '"acc": 0.3'), "more than one right"),
        (lambda _: "", "it is empty"),
    ],
)
def test_refused(change, words, imported):
    file = save(samples())
    file.write_text(change(file.read_text()))
    status, said = imported()
    assert (status, words in said) == (2, True), said


def test_sources_must_agree_on_what_they_carry(imported, preds):
    save(samples())
    imported()
    with pytest.raises(calsweep.InputError, match=r"carries the setting data\.by"):
        calsweep.run(["quiz.parquet", preds])


@pytest.mark.parametrize("carried", ['{"gate.epsilon": 1}', '{"slices": ["${oc.env:HOME}"]}', "["])
def test_a_file_cannot_carry_just_anything(carried, preds):
    pl.read_parquet(preds).write_parquet("sly.parquet", metadata={"calsweep.settings": carried})
    with pytest.raises(calsweep.InputError, match="does not take"):
        calsweep.run("sly.parquet")
