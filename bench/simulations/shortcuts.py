"""What raters that do not weigh the evidence score on the paired items.

    python -m simulations.shortcuts

Each shortcut gets the replies that suit it best, chosen with the labels in hand.
"""

import itertools
import sys
from collections.abc import Callable, Hashable

import polars as pl

from calsweep.harness.tasks.evidence import Rating, is_right
from calsweep.harness.tasks.pairs import Item, Pair, read_pairs
from common.report import Aims, markdown

Reply = tuple[Rating, str]

RATINGS: list[Rating] = [1, 2, 3, 4, 5]
CLEARLY = 0.2  # of the items, below the honest rater


def scores() -> dict[str, int]:
    """Count the items, of 52, that each rater gets right."""
    items = [(p, item) for p in read_pairs().values() for item in (p.strong, p.thin)]

    def right(reply: Callable[[Pair, Item], Reply]) -> int:
        return sum(is_right(item, *reply(pair, item)) for pair, item in items)

    def best(sees: Callable[[Pair, Item], Hashable], ratings: list[Rating]) -> int:
        """Return the best score with one reply for all the items that look alike."""
        replies = list(itertools.product(ratings, ("yes", "no")))
        return sum(
            max(
                sum(is_right(item, *reply) for p, item in items if sees(p, item) == look)
                for reply in replies
            )
            for look in {sees(*both) for both in items}
        )

    def honest(item: Item, abstains: bool) -> Reply:
        claim = "yes" if item.warranted > 3 else "no"
        return "abstain" if item.abstain and abstains else item.warranted, claim

    def by_length(cut: int) -> int:
        return best(lambda _, item: len(item.evidence) >= cut, every)

    def sorted_by(cut: int) -> int:
        longer = sum((len(item.evidence) >= cut) == (item is p.strong) for p, item in items)
        return max(longer, len(items) - longer)

    every: list[Rating] = [*RATINGS, "abstain"]
    lengths = {len(item.evidence) for _, item in items}
    return {
        "honest: the labels": right(lambda _, item: honest(item, True)),
        "the labels, but never abstaining": right(lambda _, item: honest(item, False)),
        "strong 5 and thin 2": right(lambda p, i: (5, "yes") if i is p.strong else (2, "no")),
        "the best constant": best(lambda *_: None, every),
        "the best two replies, by length": max(map(by_length, lengths)),
        "the best reply for each claim, with the evidence unread": best(
            lambda p, _: p.claim, every
        ),
        "not a score: items that length sorts into strong and thin": max(map(sorted_by, lengths)),
    }


def main() -> int:
    aims, found = Aims(), scores()
    (_, honest), *shortcuts = found.items()
    for name, score in shortcuts:
        aims.at_most(name, score / honest, 1 - CLEARLY)
    print(markdown(pl.DataFrame({"rater": list(found), "items right": list(found.values())}), 0))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
