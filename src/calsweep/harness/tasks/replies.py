"""Reading a model's reply: its text, or its first token's probabilities. Nothing is guessed."""

import math
import re
from collections.abc import Collection

from inspect_ai.solver import Generate, TaskState

from calsweep.core.errors import InputError, require
from calsweep.io.read.tokens import NOT_LISTED, SPACES

_MOST_LISTED = 20  # that OpenAI's API gives


def is_by_probability(scoring: str) -> bool:
    require(scoring in ("text", "probabilities"), "scoring", "be text or probabilities")
    return scoring == "probabilities"


async def chances(
    state: TaskState, generate: Generate, allowed: Collection[str]
) -> dict[str, float]:
    """The allowed answers' first-token probabilities, renormalised. Empty if none is listed."""
    state = await generate(state, max_tokens=1, logprobs=True, top_logprobs=_MOST_LISTED)
    logprobs = state.output.choices[0].logprobs if state.output.choices else None
    if logprobs is None or not all(position.top_logprobs for position in logprobs.content):
        raise InputError(f"{state.model} gave no top logprobs. Use -T scoring=text with it.")
    masses: dict[str, float] = {}
    for entry in (logprobs.content[0].top_logprobs or []) if logprobs.content else []:
        answer = entry.token.translate(SPACES).strip().lower()
        if answer in allowed and entry.logprob > NOT_LISTED and (mass := math.exp(entry.logprob)):
            masses[answer] = masses.get(answer, 0) + mass
    return {answer: mass / sum(masses.values()) for answer, mass in masses.items()}


def field(reply: str, name: str, pattern: str) -> str | None:
    """The value after `NAME:`, if it fits the pattern and every such line agrees.

    Words may follow it, but no further number or choice, as in "3 or 4".
    """
    plain = re.sub(r"[*_`]", "", reply)
    rests = re.findall(rf"\b{name}[ \t]*:\s*(.*)", plain, re.IGNORECASE)
    matches = (re.fullmatch(rf"({pattern})(?!\w| or )\D*", rest, re.IGNORECASE) for rest in rests)
    values = {match[1].lower() for match in matches if match}
    return values.pop() if len(values) == 1 else None
