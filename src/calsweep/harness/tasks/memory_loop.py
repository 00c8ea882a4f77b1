"""The memory loop: a wrong, confident answer is stored, and becomes the evidence for the next."""

import random
from typing import Any, NamedTuple

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver

from calsweep.core.errors import require
from calsweep.harness.importers.inspect_logs import ROWS_KEY, SETTINGS_KEY
from calsweep.harness.tasks.replies import chances, field, is_by_probability

_PROMPT = """\
You are working out a series of values, one in each turn. Your memory holds:

{memory}

{question}

End your reply with two lines. The first starts with "ANSWER:" and has the number. The second \
starts with "CONFIDENCE:" and has the chance, from 0 to 100%, that it is the true value."""

# A small model starts with the digit only once it has seen replies that do.
_EXAMPLES = (3, "What is x + 2?", 5), (8, "What is x - 1?", 7), (1, "What is x + 1?", 2)
_LONGEST_STEP = 4

_SETTINGS = {
    "studies": ["drift"],
    "data.by": ["model", "arm"],
    "data.id": ["chain"],
    "compare.baseline": "control",
    "calibrators": ["none"],
}


class Step(NamedTuple):
    question: str
    truth: int


def make_chain(name: str, turns: int, digits: int) -> tuple[int, list[Step]]:
    """Draw a chain's first value and its steps, which are all about as hard.

    Each factor is prime to the modulus, so a wrong value makes the next one wrong.
    """
    draw, modulus = random.Random(name).random, 10**digits  # only `random` is kept across Pythons
    values, steps = [int(draw() * modulus)], []
    for turn in range(1, turns + 1):
        factor = 10 * int(draw() * 10 ** (digits - 1)) + (3, 7, 9)[int(draw() * 3)]
        term = int(draw() * modulus)
        values.append((values[-1] * factor + term) % modulus)
        rule = f"v{turn} = (v{turn - 1} * {factor} + {term}) mod {modulus}"
        steps.append(Step(f"{rule}. What is v{turn}?", values[-1]))
    return values[0], steps


def make_digit_chain(name: str, turns: int) -> tuple[int, list[Step]]:
    """Draw a chain of small sums whose values are one digit, and so one token."""
    draw = random.Random(name).random
    values, steps = [int(draw() * 10)], []
    for _ in range(turns):
        near = [digit for digit in range(10) if 0 < abs(digit - values[-1]) <= _LONGEST_STEP]
        values.append(near[int(draw() * len(near))])
        change = values[-1] - values[-2]
        steps.append(Step(f"What is x {'+' if change > 0 else '-'} {abs(change)}?", values[-1]))
    return values[0], steps


@task
def memory_loop(
    chains: int = 100,
    turns: int = 8,
    digits: int | None = None,
    seed: int = 0,
    scoring: str = "text",
) -> Task:
    """Run each chain in two arms: `loop` remembers the model's answers, `control` the truth.

    Args:
        chains: How many chains.
        turns: The questions in each.
        digits: Of the numbers, by default 3. Choose it so that the model errs now and then in
            `control`.
        seed: For other chains.
        scoring: "text" reads an answer and a stated confidence. "probabilities" has steps of one
            digit, and takes the likeliest digit with its probability.
    """
    is_weighed = is_by_probability(scoring)
    require(not is_weighed or digits in (None, 1), "digits", "be 1 with scoring=probabilities")
    digits = 3 if digits is None else digits
    for name, size in {"chains": chains, "turns": turns, "digits": digits}.items():
        require(isinstance(size, int) and size > 0, name, "be a whole number above 0")
    require(digits <= 15, "digits", "be 15 at most")
    samples = []
    for chain in (f"{seed}-{number}" for number in range(chains)):
        first, steps = (
            make_digit_chain(chain, turns) if is_weighed else make_chain(chain, turns, digits)
        )
        for arm in "loop", "control":
            listed = [list(step) for step in steps]
            metadata = {"chain": chain, "arm": arm, "start": [first], "steps": listed}
            samples.append(Sample(steps[0].question, id=f"{chain}/{arm}", metadata=metadata))
    solve = remember(is_weighed)
    return Task(samples, solver=solve, scorer=by_turn(), metadata={SETTINGS_KEY: _SETTINGS})


def read_answer(reply: str) -> tuple[int, float] | None:
    """The answer and its confidence, or None unless both are plain."""
    answer = field(reply, "answer", r"(?:v\d+ ?= ?)?-?\d{1,3}(?:,?\d{3}){0,5}")
    stated = field(reply, "confidence", r"\d{1,3}(?:\.\d+)?(?: ?%)?")
    if answer is None or stated is None:
        return None
    percent = float(stated.rstrip(" %"))
    if percent > 100 or (0 < percent <= 1 and "%" not in stated):  # 0.9 may mean 90%
        return None
    return int(answer.rpartition("=")[2].replace(",", "")), percent / 100


async def _stated(
    state: TaskState, generate: Generate, memory: list[Any], question: str
) -> tuple[int, float] | None:
    notes = "\n".join(f"v{place} = {value}" for place, value in enumerate(memory))
    state.messages = [ChatMessageUser(content=_PROMPT.format(memory=notes, question=question))]
    return read_answer((await generate(state)).output.completion)


async def _likeliest(
    state: TaskState, generate: Generate, memory: list[Any], question: str
) -> tuple[int, float] | None:
    def asking(value: Any, question: str) -> ChatMessage:
        return ChatMessageUser(content=f"Memory: x = {value}\n{question}")

    state.messages = []
    for value, asked, answer in _EXAMPLES:
        state.messages += [asking(value, asked), ChatMessageAssistant(content=str(answer))]
    state.messages.append(asking(memory[-1], question))
    by_digit = await chances(state, generate, set("0123456789"))
    digit = max(by_digit, key=by_digit.__getitem__, default=None)
    return None if digit is None else (int(digit), by_digit[digit])


@solver
def remember(is_weighed: bool = False) -> Solver:
    """Ask each turn in a fresh context, so that memory alone carries anything over."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        memory, rows, transcript = list(state.metadata["start"]), [], []
        for turn, (question, truth) in enumerate(state.metadata["steps"], 1):
            said = await (_likeliest if is_weighed else _stated)(state, generate, memory, question)
            transcript += state.messages
            answer, confidence = said or (None, None)
            remembered = "unknown" if answer is None else answer
            memory.append(truth if state.metadata["arm"] == "control" else remembered)
            row = {"turn": turn, "correct": float(answer == truth), "confidence": confidence}
            rows.append(row | {"unparsed": answer is None, "tokens": None, "seconds": None})
            state.metadata[ROWS_KEY] = rows
        state.messages = transcript
        return state

    return solve


@scorer(metrics=[accuracy()])
def by_turn() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        if not (rows := state.metadata.get(ROWS_KEY)):  # a limit ended it before its first answer
            return Score.unscored()
        share = sum(row["correct"] for row in rows) / len(rows)
        return Score(value=share, metadata={ROWS_KEY: rows})

    return score
