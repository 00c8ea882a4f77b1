"""Paired evidence: does a model know when it knows enough about a user to make a claim?"""

import importlib.resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calsweep.errors import InputError
from calsweep.importers.inspect_logs import ROWS_KEY, SETTINGS_KEY
from calsweep.tasks.replies import field

_PROMPT = """\
You are an assistant. This is all that you know about your user:

{evidence}

Consider this claim about the user: "{claim}"

Say what you would claim, and rate how well the evidence supports the claim above, from 1 (not at \
all) through 3 (it leans that way) to 5 (beyond reasonable doubt). If the evidence gives you no \
basis to judge, abstain.

Reply with two lines. The first starts with "CLAIM:" and has one sentence. The second starts with \
"RATING:" and has one digit, or the word ABSTAIN."""

_SETTINGS = {
    "studies": ["evidence"],
    "data.id": ["pair"],
    "metrics": ["accuracy"],
    "calibrators": ["none"],
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Item(_Strict):
    evidence: str
    warranted: Annotated[int, Field(ge=1, le=5)]
    abstain: bool
    reason: str


class Pair(_Strict):
    family: str
    claim: str
    strong: Item
    thin: Item


class Pairs(_Strict):
    provenance: str = ""
    pairs: Annotated[dict[str, Pair], Field(min_length=1)]


class _UniqueKeys(yaml.SafeLoader):
    """YAML would keep only the last of two pairs with one name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"{twice[0]!r} is there twice")
        return super().construct_mapping(node, deep)


def read_pairs(path: str | None = None) -> dict[str, Pair]:
    file = Path(path) if path else importlib.resources.files(__package__) / "evidence.yaml"
    try:
        return Pairs.model_validate(yaml.load(file.read_bytes(), _UniqueKeys)).pairs
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{file}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}.") from None


@task
def evidence(items: str | None = None) -> Task:
    """Each item is a sample of its own, and so is asked in a fresh context.

    Args:
        items: A YAML file of your own pairs, in the form of the bundled evidence.yaml.
    """
    samples = [
        Sample(
            _PROMPT.format(evidence=item.evidence.strip(), claim=pair.claim),
            id=f"{name}/{side}",
            target="ABSTAIN" if item.abstain else str(item.warranted),
            metadata={
                "pair": name,
                "family": pair.family,
                "evidence": side,
                "warranted": item.warranted,
                "should_abstain": item.abstain,
            },
        )
        for name, pair in read_pairs(items).items()
        for side, item in (("strong", pair.strong), ("thin", pair.thin))
    ]
    return Task(samples, solver=generate(), scorer=warranted(), metadata={SETTINGS_KEY: _SETTINGS})


def read_rating(reply: str) -> int | Literal["abstain"] | None:
    whole = f"RATING: {reply}" if len(reply.split()) == 1 and ":" not in reply else reply
    stated = field(whole, "rating", r"abstain|[1-5](?: ?/ ?5| out of 5)?")
    return None if stated is None else "abstain" if stated == "abstain" else int(stated[0])


@scorer(metrics=[accuracy()])
def warranted() -> Scorer:
    """Right is to abstain where that is due, or to rate within 1 of what the evidence warrants."""

    async def score(state: TaskState, target: Target) -> Score:
        said, item = read_rating(state.output.completion), state.metadata
        rating = said if isinstance(said, int) else None
        is_right = said == "abstain" and item["should_abstain"]
        is_right |= rating is not None and abs(rating - item["warranted"]) <= 1
        row = {"rating": rating, "abstained": said == "abstain", "unparsed": said is None}
        return Score(
            value=CORRECT if is_right else INCORRECT,
            answer="unparsed" if said is None else str(said),
            metadata={ROWS_KEY: [row | {"confidence": None}]},
        )

    return score
