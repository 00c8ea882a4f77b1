"""The answer in a reply of an OpenAI-style API, and the likeliest tokens in its place."""

import codecs
import collections
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.data.kinds.statements import STATEMENT, THINKING, THOUGHT
from calsweep.io.read.tokens import NOT_LISTED, SPACES

_THOUGHT, _THINKING = re.compile(THOUGHT), re.compile(THINKING)
_SPECIAL = re.compile(r"<[|\uff5c][^|\uff5c]*[|\uff5c]>|</s>|<(end_of_turn|eos|pad)>|\[(EOS|PAD)\]")
# All that may stand before the answer in a reply that was cut off, unless its reasoning has ended.
_OPENING = re.compile(r"\W*((the )?(correct |final )?answer( is)?\W*)?", re.IGNORECASE)
_LETTERS = 26
# What may stand before an option that is the answer, and after it.
_MARKED = re.compile(r"(answer(\s+is|\W*:|>)|\\boxed)\W*$", re.IGNORECASE)
_STATED = re.compile(r"(\bis|\bit['\u2019]s|:|=)\W*$")
_OWN_LINE, _PUNCTUATED = re.compile(r"[^\w\n]*(\n|$)"), re.compile(r"[.,:;)*\]]")
_JOINED = re.compile(r"[ )*\]]*(,( *(or|and)\b)?|/|or\b|and\b)[ (*\[]*", re.IGNORECASE)
_CONFIDENCE = re.compile(STATEMENT)
# An answer that is no option: where it is marked as one, or as a reply of a few words.
_ANY_ANSWER = re.compile(
    r"\\boxed\{([^{}]*)\}|answer(?:\s+is|\W*:|>)[\s:*]*([^\s<].*?)(?:\.\s|</|\n|$)", re.I
)
_FEW_WORDS = re.compile(r"\s*(\S+(?: \S+){0,3})\s*")
_NUMERAL = re.compile(r"^(-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+))(?:\.0+)?$")  # 1,000 and 1000.0


class Position(NamedTuple):
    token: str
    logprob: float  # NaN where the API gave none
    top: list[tuple[str, float]]


class Reply(NamedTuple):
    positions: list[Position]  # none without logprobs
    is_cut_off: bool
    text: str  # empty for a refusal


class Answer(NamedTuple):
    text: str
    positions: list[Position]  # that spell it
    is_option: bool
    reply: str  # after any reasoning

    @property
    def is_among_words(self) -> bool:
        return bool(re.search(r"\w", self.reply.replace(self.text, "", 1)))


def choices_in(body: Mapping[str, Any]) -> list[Reply]:
    """Read the replies in the body of a response, a chat completion or an older completion."""
    if "output" in body:
        messages = (item for item in body["output"] or [] if item.get("type") == "message")
        parts = [part for message in messages for part in message.get("content") or []]
        entries = [entry for part in parts for entry in part.get("logprobs") or []]
        return [Reply(_whole_characters(entries), body.get("status") == "incomplete", _text(parts))]
    return [
        Reply(
            _positions(choice.get("logprobs") or {}),
            choice.get("finish_reason") == "length",
            _text((choice.get("message") or {}).get("content") or choice.get("text")),
        )
        for choice in body["choices"] or [{}]
    ]


def _text(content: str | Sequence[Mapping[str, Any]] | None) -> str:
    return (
        content
        if isinstance(content, str)
        else "".join(part.get("text") or "" for part in content or [])
    )


def _positions(logprobs: Mapping[str, Any]) -> list[Position]:
    if "tokens" not in logprobs:
        return _whole_characters(logprobs.get("content") or [])
    # The older completions have a list of each.
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        _checked(token, logprob, (top or {}).items())
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]


def _position(entry: Mapping[str, Any]) -> Position:
    top = ((other["token"], other.get("logprob")) for other in entry.get("top_logprobs") or [])
    return _checked(entry["token"], entry.get("logprob"), top)


def _whole_characters(entries: Iterable[Mapping[str, Any]]) -> list[Position]:
    """Read entries as positions, and join tokens that each hold a part of one character."""
    positions, parts = [], list[Mapping[str, Any]]()
    decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for entry in entries:
        parts.append(entry)
        text += decoder.decode(bytes(entry.get("bytes") or []))
        if decoder.getstate()[0]:  # within a character
            continue
        first, *rest = map(_position, parts)
        if rest:
            logprob = sum(position.logprob for position in (first, *rest))
            others = [pair for pair in first.top if pair[0] != first.token and pair[1] < logprob]
            first = _checked(text, logprob, [(text, logprob), *others])
        positions.append(first)
        parts, text = [], ""
    return positions + list(map(_position, parts))


def _checked(token: str, logprob: float | None, top: Iterable[tuple[str, Any]]) -> Position:
    listed = [(t.translate(SPACES), float(v)) for t, v in top if v is not None and v > NOT_LISTED]
    is_known = logprob is not None and logprob > NOT_LISTED
    return Position(token.translate(SPACES), float(logprob or 0) if is_known else math.nan, listed)


class LabelSet:
    """The distinct labels. Tokens that differ in spaces or letter case are one."""

    def __init__(self, every_label: Iterable[str]) -> None:
        labels = [label for label, _ in collections.Counter(every_label).most_common()]
        # Only a list of options that has run out of capital letters goes on in small ones.
        self._minds_case = len(labels) > _LETTERS and all(len(label) == 1 for label in labels)
        self._by_key = {self._key(label): label for label in reversed(labels)}
        longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        self._pattern = re.compile(
            rf"(?<![\w'])(?<!\d[.,/])(?<!-(?=\d))(?:{longest_first})(?![\w']|[.,/]\d)",
            re.NOFLAG if self._minds_case else re.IGNORECASE,
        )
        self._beginnings: dict[str, set[str]] = collections.defaultdict(set)

    def _key(self, text: str) -> str:
        return text.strip() if self._minds_case else text.strip().casefold()

    def spelling(self, label: str) -> str:
        """The commonest spelling of a label."""
        return self._by_key[self._key(label)]

    def has(self, text: str) -> bool:
        return self._key(text) in self._by_key

    def find(self, reply: Sequence[Position], is_cut_off: bool) -> Answer | None:
        """The option in a reply, or else the whole reply. None if it ends inside its reasoning."""
        text = "".join(position.token for position in reply)
        if (found := self._locate(text, is_cut_off and len(reply) > 1)) is None:
            return None
        said, match = found
        if match:
            low, high = match.span()
        else:
            low, high = len(said) - len(said.lstrip()), len(said.rstrip().rstrip("."))
        ends = itertools.accumulate(len(position.token) for position in reply)
        spans = zip(reply, itertools.pairwise([0, *ends]), strict=True)
        spelling = [position for position, (begin, end) in spans if begin < high and end > low]
        if not spelling:  # the model ended at once, or wrote only spaces
            return Answer(reply[0].token, [reply[0]], False, "")
        self._beginnings[self._key(spelling[0].token)].add(self._key(said[low:high]))
        return Answer(said[low:high], spelling, bool(match), said.strip())

    def answer_in(self, reply: Reply) -> str | None:
        """The answer in a reply's text, which is "" if it names none. None if there is no reply."""
        text = _CONFIDENCE.sub("\n", reply.text)
        found = self._locate(text, reply.is_cut_off and len(reply.text.split()) > 1)
        if found is None or not reply.text.strip():
            return None
        said, match = found
        if match:
            return self.spelling(match[0])
        # Samples that are wrong alike must agree, or a few right ones would outvote them.
        marked = {
            self._key((boxed or rest).strip("*$ .")) for boxed, rest in _ANY_ANSWER.findall(said)
        }
        if short := not marked and _FEW_WORDS.fullmatch(said):
            marked = {self._key(short[1].strip("*$ ."))}
        if len(marked) != 1:
            return ""
        key = marked.pop()
        plain = _NUMERAL.sub(lambda number: number[1].replace(",", ""), key)
        return self._by_key.get(key) or self._by_key.get(plain, plain)

    def _locate(self, text: str, is_cut_off: bool) -> tuple[str, re.Match[str] | None] | None:
        """Blank out a text's reasoning, and find its option. None if it ends inside the former."""
        thought = _THOUGHT.match(text)
        start = thought.end() if thought else 0
        if _THINKING.search(text, start) or (thought and not text[start:].strip()):
            return None
        said = " " * start + _SPECIAL.sub(lambda match: " " * len(match[0]), text[start:])
        match = self._option_in(said)
        # A prompt may open the reasoning, so a reply that is cut off may be nothing else.
        opens_with_answer = match and _OPENING.fullmatch(said, 0, match.start())
        return None if is_cut_off and not (thought or opens_with_answer) else (said, match)

    def _option_in(self, text: str) -> re.Match[str] | None:
        """The option at the answer's position, unless several candidates disagree.

        The first occurrence is used, as the model decided there and later ones only copy it.
        """
        placed = []
        for match in self._pattern.finditer(text):
            before, after = text[: match.start()], text[match.end() :]
            opens, ends = not re.search(r"\w", before), not re.search(r"\w", after)
            if opens and _OWN_LINE.match(after):
                return match
            is_article = match[0] == "a" and re.match(r" \w", after)
            if not self._opens_a_list(text, match.end()) and (
                (opens and _PUNCTUATED.match(after) and not self._goes_through_all(text))
                or (_MARKED.search(before[-30:]) and not is_article)
                or (ends and _STATED.search(before[-30:]))
            ):
                placed.append(match)
        return placed[0] if len({self._key(match[0]) for match in placed}) == 1 else None

    def _goes_through_all(self, text: str) -> bool:
        """Whether lines open with different options, as in "A. Wrong" and then "B. Right"."""
        lines = (line.lstrip(" *(") for line in text.splitlines())
        openings = ((line, self._pattern.match(line)) for line in lines)
        listed = {m[0] for line, m in openings if m and _PUNCTUATED.match(line, m.end())}
        return len(listed) > 1

    def _opens_a_list(self, text: str, at: int) -> bool:
        """Whether another option follows, as in "B or C", and not as in "B, C is wrong"."""
        joined = _JOINED.match(text, at)
        other = joined and self._pattern.match(text, joined.end())
        if not joined or not other:
            return False
        after = text[other.end() :]
        opens_a_clause = re.match(r" +\w", after) and not _JOINED.match(after)
        return "or" in joined[0].lower() or not opens_a_clause

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        """Tokens that began one option in the replies, and nothing else, such as Pos or (B."""
        sole = {token: next(iter(to)) for token, to in self._beginnings.items() if len(to) == 1}
        return {token: key for token, key in sole.items() if key in self._by_key}

    def merged(self, answer: Answer) -> list[tuple[str, float]]:
        """Logprobs merged by option, likeliest first. Call `find` on every reply before this."""
        first = answer.positions[0]
        own = sum(position.logprob for position in answer.positions)
        if len(answer.positions) > 1 and not answer.is_option:
            return [] if math.isnan(own) else [(answer.text, own)]
        others = list(first.top)
        if at := [at for at, (token, _) in enumerate(others) if token == first.token]:
            listed = others.pop(at[0])[1]
            own = listed if len(answer.positions) == 1 else own
        if math.isnan(own) and len(answer.positions) > 1:
            return []
        chances: dict[str, list[float]] = {} if math.isnan(own) else {self._key(answer.text): [own]}
        for token, logprob in others:
            key = self._aliases.get(self._key(token), self._key(token))
            if len(answer.positions) == 1 or key in self._by_key:
                chances.setdefault(key, []).append(logprob)
        totals = {key: min(0.0, float(np.logaddexp.reduce(each))) for key, each in chances.items()}
        merged = [(self._by_key.get(key, key), total) for key, total in totals.items()]
        tokens = sorted(merged, key=lambda pair: -pair[1])
        is_greedy = all(logprob <= first.logprob for _, logprob in first.top)
        if is_greedy and len(answer.positions) > 1:  # a rival's first token is not its whole answer
            while tokens and not self.is_same(tokens[0][0], answer.text):
                del tokens[0]
        return tokens

    def is_same(self, first: str, second: str) -> bool:
        return self._key(first) == self._key(second)
