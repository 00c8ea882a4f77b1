import math
import random
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from inspect_ai import Epochs, Task
from inspect_ai.dataset import Sample
from inspect_ai.model import Logprob, Logprobs, ModelOutput
from inspect_ai.scorer import Score, accuracy, answer, choice, pattern, scorer
from inspect_ai.solver import generate, multiple_choice, use_tools
from inspect_ai.tool import tool

import calsweep
from helpers import value
from scripted import play


@pytest.fixture
def imported(command):
    def imported(*words, source="logs"):
        status, out, err = command("import", "inspect", source, "-o", "log.parquet", *words)
        return (pl.read_parquet("log.parquet") if status == 0 else status), out + err

    return imported


@scorer(metrics=[accuracy()])
def told():
    async def score(state, target):
        if (grade := state.metadata["grade"]) == "error":
            raise RuntimeError("The scorer broke.")
        return Score(value=grade, metadata={"sure": state.metadata.get("percent")})

    return score


def graded(*grades, **options):
    samples = [
        Sample(
            "?",
            metadata={
                "grade": grade,
                "percent": 10 * at,
                "split": "dev",
                "topic": "law",
                "seed": 2**70,
            },
        )
        for at, grade in enumerate(grades)
    ]
    return Task(samples, scorer=told(), name="graded", **options)


@tool
def search():
    async def execute():
        """Look it up."""
        return "Found."

    return execute


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_epochs_tools_and_tokens(log_format, imported):
    def reply(messages):
        is_first = messages[-1].role == "user"
        return ModelOutput.for_tool_call("model", "search", {}) if is_first else "Done."

    task = graded("C", "I", solver=[use_tools(search()), generate()], epochs=3)
    play(task, reply, log_format=log_format)
    rows, said = imported()
    assert "accuracy 0.5, as the harness has it" in said
    assert set(map(str, rows.select("actions", "tokens", "topic").rows())) == {
        "(['search'], 14, 'law')"
    }
    results = calsweep.run("log.parquet", "out")
    assert value(results, "pass_hat_k", param=3) == 0.5
    assert value(results, "trajectory_sequence") == 1


def test_grades_and_a_named_confidence(imported):
    play(graded("C", "P", "I", "N", True, "error"), lambda _: "Hm.", fail_on_error=False)
    assert "give --scale" in imported("--confidence", "percent")[1]
    assert "no sample has 'absent'" in imported("--confidence", "absent")[1]
    for name in "percent", "metadata.percent", "score.sure":
        rows, _ = imported("--confidence", name, "--scale", "0", "100")
        assert rows["confidence"].to_list() == [0, 0.1, 0.2, 0.3, 0.4, None]
    assert rows["correct"].to_list() == [1, 0.5, 0, 0, 1, None]
    assert rows["abstained"].arg_true().to_list() == [3]
    assert rows["unanswered"].arg_true().to_list() == [5]
    assert value(calsweep.run("log.parquet", "out"), "accuracy") == pytest.approx(2 / 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("score", [choice, lambda: answer("letter")])
def test_shuffled_choices(score, imported):
    """The model always writes B. Every other letter is in its reasoning, with another chance."""

    def reply(_):
        chances = {"A": 0.1, " C": 0.2, " D": 0.3, "?\nANSWER:": 0.4, " B": 0.9}
        output = ModelOutput.from_content("model", "".join(chances))
        tokens = [Logprob(token=text, logprob=math.log(p)) for text, p in chances.items()]
        output.choices[0].logprobs = Logprobs(content=tokens)
        return output

    samples = [Sample("?", choices=list("wxyz"), target="A") for _ in range(12)]
    play(Task(samples, solver=multiple_choice(shuffle=random.Random(0)), scorer=score()), reply)
    rows, _ = imported()
    assert 0 < rows["correct"].sum() < 12
    assert rows["confidence"].to_list() == pytest.approx([0.9] * 12)


def test_an_empty_reply_is_no_abstention(imported):
    samples = [Sample(text, choices=["x", "y"], target="A") for text in ("say", "hush")]
    task = Task(samples, solver=multiple_choice(), scorer=choice())
    play(task, lambda messages: "" if "hush" in messages[0].text else "ANSWER: A")
    play(graded("N", "C"), lambda _: " ")
    Path("logs/._litter.eval").write_bytes(b"\0\5\x16\7")
    rows, said = imported()
    assert (len(rows), rows["correct"].sum(), rows["abstained"].any()) == (4, 2, False)
    assert "litter" not in said


def test_confidence_is_the_chance_of_the_answers_tokens(imported):
    def reply(messages):
        output = ModelOutput.from_content("model", "A cat. ANSWER: AB. Not AB?")
        chances = {"A": 0.1, " cat. ANSWER:": 0.2, " A": 0.5, "B": 0.8, ". Not AB?": 0.3}
        tokens = [Logprob(token=text, logprob=math.log(p)) for text, p in chances.items()]
        output.choices[0].logprobs = Logprobs(content=tokens) if messages[0].text == "1" else None
        return output

    samples = [Sample(text, target="AB") for text in "1110"]
    play(Task(samples, scorer=pattern(r"ANSWER: (\w+)")), reply)
    rows, said = imported()
    assert rows["confidence"].to_list() == [pytest.approx(0.4)] * 3 + [None]
    assert "1 row of 4 had no confidence" in said
    account = calsweep.run("log.parquet", "out").account
    assert account.select("rows_due", "rows_scored", "rows_unanswered").row(0) == (4, 3, 1)


def test_a_score_with_several_keys(imported):
    grades = {"style": 0, "right": "C"}, {"style": 1, "right": "C"}
    play(graded(*grades, metrics={"style": [accuracy()], "right": [accuracy()]}), lambda _: "")
    assert "Choose with --score" in imported()[1]
    rows, said = imported("--score", "told.right")
    assert (rows["correct"].to_list(), "as the harness has it" in said) == ([1, 1], True)
    assert "there is no score 'other'" in imported("--score", "other")[1]


def test_another_reducer_is_no_figure_to_check_by(imported):
    play(graded("C", "I", epochs=Epochs(2, "max")), lambda _: "")
    assert "no score to check" in imported()[1]


def test_damaged_logs_are_skipped_or_refused(imported):
    whole = Path(play(graded("C", "I"), lambda _: "").location).read_bytes()
    Path("logs/cut.eval").write_bytes(whole[: len(whole) // 2])
    Path("logs/other.json").write_text("[" * 10_000)
    rows, said = imported()
    assert (len(rows), said.count("Inspect cannot read it")) == (2, 2)
    assert imported(source="logs/cut.eval")[0] == 2
    assert value(calsweep.run("log.parquet", "out"), "accuracy") == 0.5


def test_empty_replies_count_as_wrong(imported):
    samples = [Sample(str(at), target="A") for at in range(40)]

    def reply(messages):
        return "ANSWER: A\nConfidence: 90%" * (int(messages[0].text) % 2)

    play(Task(samples, scorer=answer("letter")), reply)
    imported()
    assert "invalid" not in str(pq.read_metadata("log.parquet").metadata)
    assert value(calsweep.run("log.parquet", "out"), "accuracy") == 0.5
