import json
import math
import re
from pathlib import Path

import polars as pl
import pytest

import calsweep
from helpers import value

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")


def position(token, chances=None):
    chances = chances or {token: 1.0}
    top = [{"token": t, "logprob": math.log(p), "bytes": None} for t, p in chances.items()]
    logprob = math.log(chances[token]) if token in chances else -9999.0
    return {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": top}


def chat(name, *content, model="m"):
    choice = {
        "index": 0,
        "message": {},
        "logprobs": {"content": list(content)} if content else None,
    }
    return {"id": name, "object": "chat.completion", "model": model, "choices": [choice]}


def responses(name, *content):
    message = {"type": "message", "content": [{"type": "output_text", "logprobs": list(content)}]}
    output = [{"type": "reasoning", "summary": []}, message]
    return {"id": name, "model": "m", "status": "incomplete", "error": None, "output": output}


def completion(name, *content):
    logprobs = {
        "tokens": [at["token"] for at in content],
        "token_logprobs": [at["logprob"] for at in content],
        "top_logprobs": [{t["token"]: t["logprob"] for t in at["top_logprobs"]} for at in content],
    }
    return {"id": name, "model": "m", "choices": [{"logprobs": logprobs}]}


def batch(body, status=200):
    response = {"status_code": status, "request_id": "r", "body": body | {"id": "chatcmpl-1"}}
    return {"id": "batch_req_1", "custom_id": body["id"], "response": response, "error": None}


@pytest.fixture
def imported(command):
    """Gives each id's tokens with their probabilities, and the warnings."""

    def imported(records, labels, text=None):
        Path("in.jsonl").write_text(text or "".join(f"{json.dumps(r)}\n" for r in records))
        pl.DataFrame({"custom_id": list(labels), "label": list(labels.values())}).write_csv("l.csv")
        status, _, said = command(
            "import", "openai", "in.jsonl", "--labels", "l.csv", "-o", "o.parquet"
        )
        rows = pl.read_parquet("o.parquet")["id", "top_logprobs"].rows() if not status else []
        tokens = {
            n: {t["token"]: round(math.exp(t["logprob"]), 6) for t in top or []} for n, top in rows
        }
        return tokens, " ".join(said.split())

    return imported


@pytest.mark.parametrize(
    "form",
    [
        chat,
        responses,
        completion,
        lambda *parts: batch(chat(*parts)),
        lambda *parts: batch(responses(*parts)),
        lambda name, *content: {"custom_id": name, "response": chat("chatcmpl-1", *content)},
    ],
)
def test_each_form_with_its_options_merged(form, imported):
    first = position("B", {"B": 0.35, "A": 0.3, " A": 0.1, "Ġa": 0.1, "The": 0.05})
    first["top_logprobs"] += [{"token": "C", "logprob": mark} for mark in (-9999.0, -3.4e38, None)]
    records = form("007", first), form("8", position(" b", {" b": 0.8}), position("."))
    tokens, _ = imported(records, {"007": "A", "8": "B"})
    assert tokens == {"007": {"A": 0.5, "B": 0.35, "the": 0.05}, "8": {"B": 0.8}}
    results = calsweep.run("o.parquet", "out")
    assert value(results, "accuracy") == 1
    assert value(results, "confidence") == pytest.approx(0.65)
    renormalised = calsweep.run("o.parquet", "out", ["data.classes=[A,B]"])
    assert value(renormalised, "confidence") == pytest.approx((0.5 / 0.85 + 1) / 2)


def test_what_is_not_scored_is_counted_and_named(imported):
    records = [
        batch(chat("again"), 500),
        *(batch(chat(name, position("A"))) for name in ("good", "again", "stray")),
        batch({"id": "refused", "error": {"message": "No."}}, 400),
        {"id": "b", "custom_id": "expired", "response": None, "error": {"code": "batch_expired"}},
        responses("broken") | {"status": "failed"},
        batch(chat("bare")),
        {"custom_id": "good", "method": "POST", "body": {"messages": []}},
    ]
    names = "good", "again", "refused", "expired", "broken", "bare", "lost"
    tokens, said = imported(records, dict.fromkeys(names, "A"))
    assert {name: bool(top) for name, top in tokens.items()} == {
        name: name in ("good", "again") for name in names
    }
    for words in (
        "request failed: 3 ids, 'refused', 'expired', 'broken'",
        "empty one: 1 id, 'bare'",
        "no label: 1 id, 'stray'",
        "no response: 1 id, 'lost'",
        "skipped 1 of 9 records",
    ):
        assert words in said


@pytest.mark.parametrize(
    "reply",
    [
        "**|@|**",
        "\n|@|</s>",
        "A| good| answer| is|@",
        "Not| A|.| Answer|:|@",
        "@|.| A| is| wrong|.",
        "<think>|Answer|:| A|.|</think>|@",
    ],
)
def test_the_answer_is_found_in_a_longer_reply(reply, imported):
    answer = position(" B", {" B": 0.6, " C": 0.3})
    content = (answer if token == "@" else position(token) for token in reply.split("|"))
    tokens, _ = imported([chat("1", *content)], {"1": "B", "2": "A", "3": "C"})
    assert tokens == {"1": {"B": 0.6, "C": 0.3}, "2": {}, "3": {}}


@pytest.mark.parametrize(
    ("reply", "label", "answer"),
    [
        ("-5", "5", "-5"),
        ("3/4", "3", "3/4"),
        ("7 * 6 = 42", "7", "7 * 6 = 42"),
        ("3 + 9 = 12", "12", "12"),
        ("New York", "York", "New York"),
        ("Not relevant", "relevant", "Not relevant"),
        ("The answer is C, not B", "B", "The answer is C, not B"),
        ("The answer is B. Answer A is wrong", "B", "B"),
        ("A. No, the answer is B", "B", "A. No, the answer is B"),
        (" B\nQuestion: Why?\nAnswer: A", "B", "B"),
        ("Answer: B or A", "B", "Answer: B or A"),
        ("Answer: B or A seems right", "B", "Answer: B or A seems right"),
        ("Answer: (B), (A)", "B", "Answer: (B), (A)"),
        ("B, A and the rest are wrong", "B", "B, A and the rest are wrong"),
        ("Answer: B, A is wrong", "B", "B"),
        ("B, a classic case", "B", "B"),
        ("The answer is \\boxed{B}", "B", "B"),
        ("[THINK]the answer is A?[/THINK]B", "B", "B"),
        ("<think>Maybe the answer is B, but", "B", None),
    ],
)
def test_no_option_is_read_into_a_reply(reply, label, answer, imported):
    records = chat("1", *map(position, re.findall(r"\w+|\W", reply))), chat("2", position("A"))
    imported(records, {"1": label, "2": "A"})
    assert dict(pl.read_parquet("o.parquet")["id", "answer"].rows()).get("1") == answer


def test_labels_of_several_tokens_and_replies_that_name_none(imported):
    records = [
        chat("1", position("Pos", {"Pos": 0.8, "Neg": 0.1}), position("itive", {"itive": 0.5})),
        chat("2", position("Neg", {"Neg": 0.7, "Pos": 0.2}), position("ative")),
        chat("3", position("It", {"It": 0.5, "Neg": 0.4}), position(" depends", {" depends": 0.2})),
        chat("4", position("rare", {"positive": 0.9})),
    ]
    tokens, said = imported(records, dict(zip("1234", ["positive", "negative"] * 2, strict=True)))
    assert tokens == {
        "1": {"positive": 0.4, "negative": 0.1},
        "2": {"negative": 0.7, "positive": 0.2},
        "3": {"It depends": 0.1},
        "4": {"positive": 0.9},
    }
    assert "names no single one: 1 id, '3'" in said
    assert "was sampled: 1 id, '4'" in said


def test_a_folder_of_two_models_with_the_labels_in_it(command):
    for model, token in ("a", "1"), ("b", "0"):
        Path(f"in/{model}").mkdir(parents=True)
        for item in range(3):
            body = chat("chatcmpl-x", position(token, {token: 0.9}), model=model)
            Path(f"in/{model}/{item}.json").write_text(json.dumps(body, indent=2), "utf-16")
    labels = {"id": [0, 1, 2], "label": [1.0, 1.0, 0.0], "subject": list("xxy"), "model": [1, 2, 3]}
    pl.DataFrame(labels).write_ndjson("in/labels.jsonl")
    said = command("import", "openai", "in", "--labels", "in/labels.jsonl", "-o", "o.parquet")[1]
    assert "b: 3 rows, accuracy 0.333333" in said
    results = calsweep.run("o.parquet", "out", ["slices=subject", "compare.baseline=a"])
    assert value(results, "accuracy", model="a", slice="x") == 1


def test_what_is_refused(imported, command):
    whole = json.dumps(chat("1", position("A")))
    assert "line 2: this is not JSON" in imported([], {"1": "A"}, f"{whole}\n{whole[:50]}")[1]
    assert "line 1: this response is not in" in imported([{"choices": [3]}], {"1": "A"})[1]
    assert "nothing to import" in imported([chat("1")], {"1": "A"})[1]
    for text, words in ("id,label\n1,A\n1,B\n", "more than one label"), ("q,a\n1,A\n", "columns"):
        Path("l.csv").write_text(text)
        status, _, said = command("import", "openai", "in.jsonl", "--labels", "l.csv", "-o", "o")
        assert (status, words in said) == (2, True)
    assert "--labels" in command("import", "openai", "in.jsonl", "-o", "o.parquet")[2]
    assert not list(Path().glob("o*"))


def test_one_models_missing_responses_are_named(command):
    bodies = [
        chat(item, position("A", {"A": 0.9}), model=model)
        for model, items in (("m1", "xyz"), ("m2", "x"))
        for item in items
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    pl.DataFrame({"id": list("xyz"), "label": "A"}).write_csv("labels.csv")
    err = command("import", "openai", "in.jsonl", "--labels", "labels.csv", "-o", "o.parquet")[2]
    assert "no response, from m2: 2 ids, 'y', 'z'" in err
    assert "from m1" not in err
    assert value(calsweep.run("o.parquet", "out"), "accuracy", model="m2") == pytest.approx(1 / 3)


def accuracy_and_confidence():
    results = calsweep.run("o.parquet", "out", "calibrators=none")
    return pytest.approx([value(results, "accuracy"), value(results, "confidence")])


def test_refusals_count_as_wrong(imported):
    said = position("A", {"A": 0.9, "B": 0.1})
    replies = [chat(str(item), *[said] * (item % 2)) for item in range(40)]
    imported(replies, {str(item): "AB"[item % 20 == 1] for item in range(40)})
    assert accuracy_and_confidence() == [0.45, 0.9]


def test_a_label_in_another_case_is_the_same_class(imported):
    said = position("No", {"No": 0.6, "no": 0.3, "Yes": 0.1})
    labels = {str(item): "No" for item in range(40)} | {"0": "no", "1": "Yes"}
    imported([chat(item, said) for item in labels], labels)
    assert accuracy_and_confidence() == [39 / 40, 0.9]


@pytest.mark.parametrize("end", ["<eos>", "<\uff5cend▁of▁sentence\uff5c>"])
def test_an_end_token_is_no_part_of_the_answer(end, imported):
    imported([chat("1", position("Paris", {"Paris": 0.8}), position(end))], {"1": "Paris"})
    assert accuracy_and_confidence() == [1, 0.8]


def test_answers_of_several_tokens(imported):
    def of_bytes(data, chance):
        return position("\\x", {"\\x": chance}) | {"bytes": list(data)}

    replies = [
        chat("1", position("Can", {"Can": 0.8}), position("berra", {"berra": 0.5})),
        chat("2", of_bytes("是".encode()[:2], 0.8), of_bytes("是".encode()[2:], 0.5)),
    ]
    imported(replies, {"1": "Canberra", "2": "是"})
    assert accuracy_and_confidence() == [1, 0.4]


def test_reasoning_that_was_cut_off_is_unanswered(imported):
    replies = [chat(item, *map(position, ["Maybe", " B", ",", " but"])) for item in "12"]
    replies[0]["choices"][0]["finish_reason"] = "length"
    imported([*replies, chat("3", position("A"))], {"1": "B", "2": "B", "3": "A"})
    assert pl.read_parquet("o.parquet").filter("unanswered")["id"].to_list() == ["1"]


def in_words(name, *texts, model="m", reason="stop"):
    choices = [
        {"message": {"content": text}, "logprobs": None, "finish_reason": reason} for text in texts
    ]
    return {"id": name, "model": model, "choices": choices}


@pytest.fixture
def rows_and_results(command):
    def rows_and_results(records, labels):
        Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
        pl.DataFrame({"id": list(labels), "label": list(labels.values())}).write_csv("l.csv")
        status, out, err = command(
            "import", "openai", "in.jsonl", "--labels", "l.csv", "-o", "o.parquet"
        )
        assert status == 0, err
        return (
            pl.read_parquet("o.parquet"),
            calsweep.run("o.parquet", "out", "calibrators=none"),
            out,
        )

    return rows_and_results


def test_replies_with_no_logprobs_give_the_confidence_that_they_state(rows_and_results):
    message = {"type": "message", "content": [{"type": "output_text", "text": "7\nI am 60% sure"}]}
    records = [
        in_words("a", "Answer: 7. Confidence: 90%"),
        {"id": "b", "model": "m", "output": [message]},
        {"id": "c", "model": "m", "choices": [{"text": "Confidence: 9/10. The answer is 41."}]},
        in_words("d", "9"),
        in_words("e", None),
        in_words("f", "First, 9 is", reason="length"),
    ]
    rows, results, _ = rows_and_results(records, dict(zip("abcdefg", "7999977", strict=True)))
    assert rows["answer"].to_list() == ["7", "7", "41", "9", None, None, None]
    assert (value(results, "accuracy"), value(results, "confidence")) == pytest.approx((2 / 7, 0.8))
    assert results.account["rows_unanswered"].item() == 4


def test_several_choices_give_the_share_that_agree(rows_and_results):
    records = [
        in_words("a", "A", "a.", "Answer: B", "A"),
        in_words("b", "B", "B", "So the answer is 41.", "Thus \\boxed{41}", "41"),
        in_words("c", None, "Hmm, there is no way to tell which it is.", "A"),
        in_words("d", None, None),
    ]
    rows, results, out = rows_and_results(records, dict(zip("abcd", "ABAA", strict=True)))
    assert rows["answers"].to_list() == [[*"AABA"], ["B", "B", *["41"] * 3], ["", "", "A"], None]
    assert "4 rows, accuracy 0.25" in out
    assert value(results, "accuracy") == 0.25
    assert value(results, "confidence") == pytest.approx((3 / 4 + 3 / 5 + 2 / 3) / 3)


def test_choices_that_state_a_confidence_can_be_read_both_ways(rows_and_results):
    records = [
        in_words("a", "A. Confidence: 90%", "B. Confidence: 70%"),
        in_words("b", *["B. I am 80% sure"] * 2),
    ]
    rows, results, _ = rows_and_results(records, {"a": "A", "b": "B"})
    assert (len(rows), value(results, "accuracy"), value(results, "confidence")) == (
        4,
        0.75,
        pytest.approx(0.8),
    )
    ways = {"stated": {"confidence": "reply"}, "sampled": {"answers": "answers"}}
    both = calsweep.run("o.parquet", "ways", "calibrators=none", config={"ways": ways})
    assert [value(both, "confidence", way=name) for name in ways] == pytest.approx([0.8, 0.75])
    assert [value(both, "accuracy", way=name) for name in ways] == [0.75, 1]


def test_a_model_with_no_logprobs_is_not_counted_as_silent(rows_and_results):
    with_tokens = chat("a", position("B"), model="open")
    with_tokens["choices"][0]["message"] = {"content": "B"}
    _, results, out = rows_and_results(
        [with_tokens, in_words("a", "A", model="closed")], {"a": "A"}
    )
    assert "only accuracy" in out
    assert dict(results.metrics.select("model", "value").rows()) == {"closed": 1, "open": 0}


def test_more_ways_to_word_an_answer(rows_and_results):
    replies = {
        "<answer>B</answer><confidence>0.85</confidence>": "B",
        "I think it's B. Confidence: 85%": "B",
        "A. Wrong\nB. Right\nSo much for these two. Confidence: 85%": "",
        "Answer: 1,000\nConfidence: 85%": "1000",
        "<answer>42.0</answer> Confidence: 85%": "42",
    }
    records = [in_words(name, reply) for name, reply in zip("abcde", replies, strict=True)]
    rows, _, _ = rows_and_results(records, dict(zip("abcde", "BBAAA", strict=True)))
    assert rows["answer"].to_list() == list(replies.values())
