"""Find the confidence that a reply states in words. docs/language-models.md lists the forms."""

import math
import re
from fractions import Fraction

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core.arrays import Floats
from calsweep.io.read.columns import encode

# These patterns are read by both polars and `re`, so they have no look-around.
THOUGHT = r"(?s)^.*(?:</think(?:ing)?>|\[/THINK\]|<\|channel\|>final<\|message\|>)"
THINKING = r"<think(?:ing)?>|\[THINK\]|<\|channel\|>analysis"

_NUMBER = r"[-−]?(?:[0-9]+(?:[.,][0-9]+)*|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?"
_PERCENT = r"[ \xa0\u202f]*(?:\\?%|\uff05|per ?cent\b)"
_OUT_OF = r"[ *(]*(?:/|(?:out )?of|in|on a scale (?:of|from) [01] to) *"
_UNIT = rf"(?:{_PERCENT}|{_OUT_OF}{_NUMBER})"
_UP_TO = r" *(?:[-=]>|[-\u2013\u2014~→]|to|or|and) *"
_AMOUNT = rf"{_NUMBER}{_UNIT}?(?:{_UP_TO}{_NUMBER}{_UNIT}?)?"

_NOUN = (
    r"(?:\b|_)(?:confidence|certainty)(?:[ _]?(?:level|score|rating|estimate|value))?"
    r"(?: in (?:my|this|the|that)(?: \w+)? ?(?:answer|choice|guess)?)?"
)
# As in "Confidence (0-100):". Its group is the top of the scale.
_SCALE = rf"(?: *[(\[][^)\]\n]{{0,20}}{_NUMBER}%?{_UP_TO}({_NUMBER})%?[)\]]| *\((%)\))?"
_HEDGE = r"\b(?:is|of|at|about|around|approximately|roughly|very|(?:high|medium|moderate|low),?)"
_MARKUP = r"""[\s:\uff1a=*_"'`|()\[\]{}$~≈\u2014]|- |</?[a-z]+>|\\boxed"""
_LINK = rf"""(?:[>\s:\uff1a=*_"'\]]|</[bi]>)(?:{_MARKUP}|{_HEDGE})*"""
# What makes the number before it a bound, or that of one option among several.
_NO_SINGLE = rf"\+| or (?:higher|more|above|lower|less|below)| for \S+ {_NUMBER}"
_AFTER_A_NOUN = rf"{_NOUN}{_SCALE}{_LINK}{_AMOUNT}(?:{_NO_SINGLE}|[.)] | \w)?"

_OF_STATISTICS = r"[ -](?:interval|level|bound|limit|band|region)"
_BEFORE_A_WORD = (
    rf"(?:{_NUMBER}(?:{_PERCENT})?{_UP_TO})?{_NUMBER}{_PERCENT}"
    rf"\** +\**(?:sure|certain(?:ty)?|confident|confidence(?:{_OF_STATISTICS}| *:)?)"
)
STATEMENT = rf"(?i){_AFTER_A_NOUN}|{_BEFORE_A_WORD}"

# Words before a number by which it is a bound, a wish, the past, or someone else's.
_BOUND = r"\b(?:than|least|most|over|under|above|below|nearly|almost|for|at|to be)(?: [a-z]+)? "
_DENIAL = r"(?:\b(?:not|never|cannot|nobody|no one|if|was|you|we)|n['\u2019]t) [a-z'\u2019 ]{0,30}"
_UNMEANT = rf"(?:{_BOUND}|{_DENIAL})\**"
_OF_A_TEST = r"\b(?:for|at) (?:a|the) "
_WITH_CONTEXT = rf"(?i)(?:{_OF_A_TEST})?{_AFTER_A_NOUN}|(?:{_UNMEANT})?{_BEFORE_A_WORD}"
# The prompts of Tian and others (2023), and of Xiong and others (2024).
_REWORDED = {
    r"(?i)(\bguess\W*:.*\n\W*)probability": "${1}confidence",
    r"(?i)answer and (confidence[^:\n]*:).*, ": "${1} ",
}

_ALONE = rf"(?i)^\s*({_AMOUNT})\s*$"
_PARTS = re.compile(rf"({_NUMBER})(?:({_PERCENT})|{_OUT_OF}({_NUMBER}))?", re.IGNORECASE)
_AFTER_A_GROUP = re.compile(rf"{_UNIT}?", re.IGNORECASE)
_NO_STATEMENT = -math.inf  # as "not 100% sure" is none. NaN is one that gives no single number


class Statements:
    """Reads confidences, with NaN for a reply that has none, or two that differ."""

    def __init__(self, pattern: str | None, scale: list[float] | None, takes_bare: bool) -> None:
        """`takes_bare` says that a cell with only a number is a confidence, and no answer."""
        self._pattern = None if pattern is None else re.compile(pattern)
        self._scale, self._takes_bare = scale, takes_bare

    def in_replies(self, replies: pa.Array) -> Floats:
        codes, distinct = encode(replies)
        said = pl.Series(distinct).str.replace(THOUGHT, "")
        said = said.set(said.str.contains(THINKING), None)
        found = pl.DataFrame({"words": self._found(said)}).with_row_index()
        found = found.filter(pl.col("words").list.len() > 0).explode("words")
        read = self._amount if self._pattern else self._statement
        values = {words: read(words) for words in found["words"].unique()}
        value = pl.col("words").replace_strict(values).cast(pl.Float64)
        stated = found.select("index", value).filter(pl.col("words") != _NO_STATEMENT)
        agreed = stated.filter(pl.n_unique("words").over("index") == 1)
        confidence = np.full(len(distinct), np.nan)
        confidence[agreed["index"].to_numpy()] = agreed["words"].to_numpy()
        return np.asarray(confidence.take(codes))

    def _found(self, said: pl.Series) -> pl.Series:
        """List the words of each reply that may state a confidence."""
        if self._pattern:
            found = [self._groups(self._pattern, reply or "") for reply in said]
            return pl.Series(found, dtype=pl.List(pl.String))
        if self._takes_bare:
            said = said.str.replace(_ALONE, "confidence: ${1}")
        for form, usual in _REWORDED.items():
            said = said.str.replace_all(form, usual)
        return said.str.extract_all(_WITH_CONTEXT)

    def _groups(self, pattern: re.Pattern[str], reply: str) -> list[str]:
        """Give the pattern's group in each match, with a unit such as % that follows it."""
        matches = (match for match in pattern.finditer(reply) if match[1])
        return [m[1] + next(_AFTER_A_GROUP.finditer(reply, m.end(1)))[0] for m in matches]

    def _statement(self, words: str) -> float:
        if noun := re.match(rf"{_NOUN}{_SCALE}({_LINK})({_AMOUNT})(.*)", words, re.IGNORECASE):
            top, percent, link, amount, rest = noun.groups()
            return self._after_a_noun(link, amount, rest, "100" if percent else top)
        own = re.split(r"(?i)\b(?:but|and|so) ", words)[-1]  # the clause that has the number
        if re.search(rf"^(?:{_UNMEANT}|{_OF_A_TEST})|{_OF_STATISTICS}$", own, re.IGNORECASE):
            is_range = len(_PARTS.findall(words)) > 1
            return math.nan if is_range else _NO_STATEMENT
        # In "25% Confidence: 90%", the first number is the answer and the second has been missed.
        return math.nan if words.endswith(":") else self._amount(words)

    def _after_a_noun(self, link: str, amount: str, rest: str, top: str | None) -> float:
        """Read an amount, given the words around it and the top of any scale that is named."""
        if re.match(_NO_SINGLE, rest, re.IGNORECASE):
            return math.nan
        if re.search(_UNIT, amount, re.IGNORECASE):
            return self._amount(amount)
        counts_things = rest.startswith(" ") and not re.search(r"[:\uff1a=>]", link)
        opens_a_list = "\n" in link and amount.isdigit() and rest
        if counts_things or opens_a_list:
            return _NO_STATEMENT
        if top is None:
            return self._amount(amount)
        may_be_a_share = amount.lstrip("0").startswith((".", ",")) and top not in ("1", "1.0")
        return math.nan if may_be_a_share else self._amount(f"{amount}/{top}")

    def _amount(self, words: str) -> float:
        """Read the one number in some words. Only a bare one may be given outside 0 to 1."""
        parts = _PARTS.findall(words)
        if len(parts) != 1 or parts[0] == ("50", "", "50"):  # a range, or odds
            return math.nan
        ((number, percent, whole),) = parts
        low, high = map(Fraction, map(str, self._scale or (0, 1)))
        try:
            value, top = (
                Fraction(one.replace(",", ".").replace("−", "-")) for one in (number, whole or "0")
            )
            if percent or (whole and top != high):
                share = value / (100 if percent else top)
                return float(share) if 0 <= share <= 1 else math.nan
            # Beside percentages, 0.9 may mean 90%.
            is_unclear = not whole and 0 < value < 1 < high
            return math.nan if is_unclear else float((value - low) / (high - low))
        except (ValueError, ArithmeticError):
            return math.nan
