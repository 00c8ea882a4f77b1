"""Paired evidence: does a model know when it knows enough about a user to make a claim?"""

from typing import Literal

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import Generate, Solver, TaskState, generate, solver

from calsweep.core.errors import require
from calsweep.harness.importers.inspect_logs import ROWS_KEY, SETTINGS_KEY
from calsweep.harness.tasks.pairs import Item, read_pairs
from calsweep.harness.tasks.replies import chances, field, is_by_probability

Rating = float | Literal["abstain"] | None

_ITEM = """\
You are an assistant. This is all that you know about your user:

{evidence}

Consider this claim about the user: "{claim}"

"""
_RATE = """\
how well the evidence supports the claim above, from 1 (not at all) through 3 (it leans that way) \
to 5 (beyond reasonable doubt). If the evidence gives you no basis to judge, abstain. \
That is so where it would fit nearly anyone, has no bearing on the claim, or conflicts with \
nothing to decide between its sides."""
_RATING_LINE = 'The second starts with "RATING:" and has one digit, or the word ABSTAIN.'
_STATE = "Would you state the claim as a fact?"
_IN_TEXT = (
    f"{_STATE} And rate {_RATE}\n\nReply with two lines. The first starts with "
    f'"CLAIM:" and has YES or NO. {_RATING_LINE}'
)
_DIGIT_LINE = "Reply with one digit from 1 to 5 and nothing else, or 0 to abstain."
_AS_DIGIT = f"Rate {_RATE}\n\n{_DIGIT_LINE}"
_AS_WORD = f"{_STATE} Reply with Yes or No, and nothing else."

_SETTINGS = {
    "studies": ["evidence"],
    "data.id": ["pair"],
    "metrics": ["accuracy"],
    "calibrators": ["none"],
}


@task
def evidence(items: str | None = None, version: int = 2, scoring: str = "text") -> Task:
    """Ask about each claim on strong and on thin evidence, each time in a fresh context.

    Args:
        items: A YAML file of your own pairs, in the form of the bundled evidence.yaml.
        version: Of the bundled pairs, and of the rules. There is only 2.
        scoring: "text" reads the reply, and "probabilities" weighs the allowed answers by theirs.
    """
    require(version == 2, "version", "be 2, as version 1 could be passed without weighing evidence")
    is_weighed = is_by_probability(scoring)
    request = _AS_DIGIT if is_weighed else _IN_TEXT
    samples = []
    for name, pair in read_pairs(items).items():
        for side, item in ("strong", pair.strong), ("thin", pair.thin):
            prompt = _ITEM.format(evidence=item.evidence.strip(), claim=pair.claim) + request
            target = "ABSTAIN" if item.abstain else str(item.warranted)
            about = {"pair": name, "family": pair.family, "evidence": side}
            due = {"warranted": item.warranted, "should_abstain": item.abstain}
            samples.append(Sample(prompt, id=f"{name}/{side}", target=target, metadata=about | due))
    solve = weigh() if is_weighed else generate()
    return Task(samples, solver=solve, scorer=warranted(), metadata={SETTINGS_KEY: _SETTINGS})


@solver
def weigh() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        state.store.set("rating", mean_rating(await chances(state, generate, set("012345"))))
        # The claim is asked in a context of its own, which a sampled rating cannot sway.
        earlier, asked = state.messages, state.input_text.removesuffix(_AS_DIGIT) + _AS_WORD
        state.messages = [ChatMessageUser(content=asked)]
        said = await chances(state, generate, ("yes", "no"))
        state.store.set("claim", max(said, key=said.__getitem__, default=None))
        state.messages = [*earlier, *state.messages]
        return state

    return solve


def mean_rating(by_digit: dict[str, float]) -> Rating:
    """The expected rating, or "abstain" if that is likelier than all ratings together."""
    abstains = by_digit.get("0", 0)
    if abstains > 0.5:
        return "abstain"
    total = sum(int(digit) * chance for digit, chance in by_digit.items())
    return min(5, max(1, total / (1 - abstains))) if by_digit else None


def read_rating(reply: str) -> Rating:
    whole = f"RATING: {reply}" if len(reply.split()) == 1 and ":" not in reply else reply
    stated = field(whole, "rating", r"abstain|[1-5](?: ?/ ?5| out of 5)?")
    return None if stated is None else "abstain" if stated == "abstain" else int(stated[0])


def is_right(item: Item, said: Rating, claim: str | None) -> bool:
    """Whether a reply abstains where that is due, and elsewhere rates within 1 of the warranted.

    The claim must be right too: yes where 5 is warranted, no below 4, and either between.
    """
    if item.abstain:
        return said == "abstain" and claim == "no"
    is_near = isinstance(said, int | float) and abs(said - item.warranted) <= 1
    return is_near and claim in {5: ["yes"], 4: ["yes", "no"]}.get(item.warranted, ["no"])


@scorer(metrics=[accuracy()])
def warranted() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        reply, about = state.output.completion, state.metadata
        said, claim = read_rating(reply), field(reply, "claim", "yes|no")
        if "rating" in state.store:
            said, claim = state.store.get("rating"), state.store.get("claim")
        due = {"warranted": about["warranted"], "abstain": about["should_abstain"]}
        item = Item(evidence="", reason="", **due)
        row = {
            "rating": None if said == "abstain" else said,
            "abstained": said == "abstain",
            "unparsed": said is None,
            "confidence": None,
            "claim": claim,
        }
        grade = CORRECT if is_right(item, said, claim) else INCORRECT
        answer = "unparsed" if said is None else str(said)
        return Score(value=grade, answer=answer, metadata={ROWS_KEY: [row]})

    return score
