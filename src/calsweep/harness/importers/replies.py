"""From an API's replies to rows, by the way of getting a confidence that they allow."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.data.kinds.statements import Statements
from calsweep.harness.importers.answers import Answer, LabelSet, Reply
from calsweep.io.read.tokens import TOKEN_LISTS

Remarks = dict[str, dict[str, None]]  # the ids of which each warning holds

COLUMNS = {
    "top_logprobs": TOKEN_LISTS,
    "answer": pa.string(),
    "reply": pa.large_string(),
    "answers": pa.list_(pa.string()),
}

_FEWEST_STATEMENTS = 0.25  # as a share of the replies. Fewer were not asked for
_NO_LOGPROBS = "Counted as unanswered, as the reply has no logprobs, like a refusal or an empty one"
_NO_TEXT = "Counted as unanswered, as the reply is a refusal, is empty or was cut off"
_IN_THOUGHT = "Counted as unanswered, as the reply was cut off in its reasoning"
_NO_OPTION = "Counted as wrong, as the reply is no label and names no single one"
_AMONG_WORDS = "Read out of a longer reply, which the columns answer and reply show"
_NO_OTHERS = "Scored by the sampled token alone, as top_logprobs lists no others"
_SAMPLED = "Scored by the likeliest token, which is not the one that was sampled"


class Request(NamedTuple):
    model: str
    id: str
    replies: list[Reply]  # one for each choice


class Row(NamedTuple):
    model: str
    id: str
    answer: str | None = None  # None if it is unanswered
    reply: str | None = None
    top_logprobs: list[tuple[str, float]] | None = None
    answers: list[str] | None = None  # of all choices, where its request has several


class Read(NamedTuple):
    rows: list[Row]
    settings: dict[str, Any]  # that say how they are read
    lines: list[str]


def rows_of(requests: Sequence[Request], options: LabelSet, remarks: Remarks) -> Read:
    """Take the first of these that every model gives: logprobs, stated confidences, or choices."""
    replies = [(request.model, reply) for request in requests for reply in request.replies]
    models = {model for model, reply in replies if reply.text.strip() or reply.positions}
    with_logprobs = {model for model, reply in replies if reply.positions}
    if models <= with_logprobs:
        return Read(
            list(_by_tokens(requests, options, remarks)), {"data.top_logprobs": "top_logprobs"}, []
        )

    said = f"The replies{'' if not with_logprobs else ' of some models'} have no logprobs"
    texts = pa.array([reply.text for _, reply in replies if reply.text.strip()], pa.large_string())
    states = ~np.isnan(Statements(None, None, takes_bare=False).in_replies(texts))
    has_choices = [len(request.replies) > 1 for request in requests]
    if np.mean(has_choices) > 0.5 >= states.mean():
        rows = [_by_choices(request, options, remarks) for request in requests]
        return Read(
            rows,
            {"data.answers": "answers"},
            [f"{said}, so the confidence is the share of choices that agree."],
        )
    rows = list(_by_text(requests, options, remarks))
    if states.mean() >= _FEWEST_STATEMENTS:
        settings = {"data.confidence": "reply", "data.prediction": "answer"}
        return Read(rows, settings, [f"{said}, so the confidence is the one that they state."])
    way_out = "Ask with logprobs=true, for several choices, or for a line such as 'Confidence: 85%'"
    line = f"{said} and state no confidence, so there is only accuracy. {way_out}."
    of_accuracy = {"data.prediction": "answer", "metrics": ["accuracy"], "calibrators": ["none"]}
    return Read(rows, of_accuracy, [line])


def _answers(request: Request, options: LabelSet) -> list[str] | None:
    """List the answers of a request's choices, if it has several. One with none is empty."""
    several = request.replies if len(request.replies) > 1 else []
    answers = [options.answer_in(reply) or "" for reply in several]
    return answers if any(answers) else None


def _by_choices(request: Request, options: LabelSet, remarks: Remarks) -> Row:
    found = [options.answer_in(reply) for reply in request.replies]
    if all(answer is None for answer in found):
        remarks[_NO_TEXT][request.id] = None
        return Row(*request[:2])
    answers = [answer or "" for answer in found]
    ((commonest, _),) = collections.Counter(answers).most_common(1)
    if not options.has(commonest):
        remarks[_NO_OPTION][request.id] = None
    reply = request.replies[answers.index(commonest)].text
    return Row(*request[:2], commonest, reply, answers=answers)


def _by_text(requests: Sequence[Request], options: LabelSet, remarks: Remarks) -> Iterator[Row]:
    for request in requests:
        answers = _answers(request, options)
        for reply in request.replies:
            answer = options.answer_in(reply)
            if answer is None or not options.has(answer):
                remarks[_NO_TEXT if answer is None else _NO_OPTION][request.id] = None
            yield Row(*request[:2], answer, reply.text, answers=answers)


def _by_tokens(requests: Sequence[Request], options: LabelSet, remarks: Remarks) -> Iterator[Row]:
    # All answers are found first, as they show which tokens begin which options.
    found = [
        [
            options.find(reply.positions, reply.is_cut_off) if reply.positions else None
            for reply in request.replies
        ]
        for request in requests
    ]
    for request, of_choices in zip(requests, found, strict=True):
        answers = _answers(request, options)
        for reply, answer in zip(request.replies, of_choices, strict=True):
            tokens = options.merged(answer) if answer else []
            if not (answer and tokens):
                remarks[_IN_THOUGHT if reply.positions and not answer else _NO_LOGPROBS][
                    request.id
                ] = None
                yield Row(*request[:2])
                continue
            for remark in _doubts(answer, options.is_same(tokens[0][0], answer.text)):
                remarks[remark][request.id] = None
            yield Row(*request[:2], answer.text, answer.reply, tokens, answers)


def _doubts(answer: Answer, is_likeliest: bool) -> Iterator[str]:
    if not is_likeliest:
        yield _SAMPLED
    elif not answer.is_option:
        yield _NO_OPTION
    elif answer.is_among_words:
        yield _AMONG_WORDS
    if not answer.positions[0].top:
        yield _NO_OTHERS
