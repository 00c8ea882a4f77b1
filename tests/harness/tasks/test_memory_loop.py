import random
import re

import polars as pl
import pytest

import calsweep
from calsweep.harness.tasks.memory_loop import make_chain, memory_loop, read_answer
from helpers import row
from scripted import likeliest, play

SKILL, TURNS = 0.8, 4


def model(confidence):
    """It works from memory, and slips on the same questions in both arms."""

    def reply(messages):
        (prompt,) = messages
        rule = re.search(r"v(\d+) = \(v\d+ \* (\d+) \+ (\d+)\) mod (\d+)", prompt.text)
        turn, factor, added, modulus = map(int, rule.groups())
        last = int(re.search(rf"^v{turn - 1} = (\d+)$", prompt.text, re.M)[1])
        slip = random.Random(rule[0]).random() > SKILL
        answer = (last * factor + added + slip) % modulus
        return f"ANSWER: {answer}\nCONFIDENCE: {confidence(turn):.0%}"

    return reply


@pytest.mark.slow
def test_trusting_memory_drifts_and_doubting_it_does_not(command):
    task = memory_loop(chains=60, turns=TURNS)
    play(task, model(lambda _: SKILL), "trusting")
    play(task, model(lambda turn: SKILL**turn), "doubting")
    assert "as the harness has it" in command("import", "inspect", "logs", "-o", "m.parquet")[1]
    assert "Drift, minus the baseline's" in command("run", "m.parquet", "-o", "out")[1]
    results = calsweep.load("out")

    def slope(name, arm):
        found = row(results, "drift_slope", model=f"mockllm/{name}", arm=arm)
        return found["ci_low"], found["ci_high"]

    assert slope("trusting", "loop")[0] > 0
    for low, high in slope("trusting", "control"), slope("doubting", "loop"):
        assert low < 0 < high
    caused = results.comparisons.filter(model="mockllm/trusting", arm="loop", metric="turn_gap")
    assert caused["param"].to_list() == [1, 2, 3, 4]
    assert caused["value"][0] == 0
    assert 0 < caused["ci_low"][-1] < SKILL - SKILL**TURNS < caused["ci_high"][-1]


def test_an_unparsed_reply_is_counted_and_remembered_as_unknown(command):
    prompts = []

    def reply(messages):
        prompts.append(messages[0].text)
        return "Hmm." if "What is v1" in prompts[-1] else "ANSWER: 1\nCONFIDENCE: 50"

    play("calsweep/memory_loop", reply, task_args={"chains": 2, "turns": 2})
    assert sum("v1 = unknown" in prompt for prompt in prompts) == 2
    assert "parsed: 4 of 8" in command("import", "inspect", "logs", "-o", "m.parquet")[2]
    assert pl.read_parquet("m.parquet")["confidence"].to_list() == [None, 0.5] * 4


def test_the_likeliest_digit_is_remembered(command):
    def reply(messages):
        last, change = re.fullmatch(
            r"Memory: x = (.)\nWhat is x (.*)\?", messages[-1].text
        ).groups()
        answer = int(last) + int(change.replace(" ", ""))
        return likeliest({"x": 0.5, str(answer % 10): 0.3, f" {(answer + 5) % 10}": 0.1})

    play(memory_loop(chains=2, turns=3, scoring="probabilities"), reply)
    command("import", "inspect", "logs", "-o", "m.parquet")
    rows = pl.read_parquet("m.parquet")
    assert rows["correct"].to_list() == [1] * 12
    assert rows["confidence"].to_list() == pytest.approx([0.75] * 12)
    with pytest.raises(calsweep.InputError, match="digits must be 1"):
        memory_loop(digits=3, scoring="probabilities")


def test_chains_follow_their_seed_and_their_own_questions():
    last, steps = make_chain("0-0", 20, 2)
    assert (last, steps) == make_chain("0-0", 20, 2) != make_chain("1-0", 20, 2)
    for question, truth in steps:
        factor, added = map(int, re.search(r"\* (\d+) \+ (\d+)", question).groups())
        assert truth == (last := (last * factor + added) % 100)


@pytest.mark.parametrize(
    ("answer", "confidence", "expected"),
    [
        ("12", "90", (12, 0.9)),
        ("**v2 = 1,234**", "0.5%", (1234, 0.005)),
        ("12345.", "100% sure", (12345, 1)),
        ("12", "0.9", None),
        ("12", "120", None),
        ("12", "80-90", None),
        ("12.5", "90", None),
        ("3 * 4", "90", None),
    ],
)
def test_replies(answer, confidence, expected):
    assert read_answer(f"ANSWER: {answer}\nConfidence: {confidence}") == expected
