"""How alike the action lists of a task's runs are, as means over all pairs of runs.

Edit distances come from Myers's bit-vector algorithm (1999), in blocks of 64 actions.
"""

import numpy as np

from calsweep.kernels.cpu.launch import Array, in_parallel, inlined, kernel

_ONE, _NONE, _ALL = np.uint64(1), np.uint64(0), ~np.uint64(0)


def likeness(actions: Array, starts: Array, stops: Array, tasks: Array, kinds: int) -> Array:
    """[2, tasks]: 1 − Jensen–Shannon divergence, and 1 − edit distance / the longer length.

    Run r has the actions [starts[r], stops[r]), one or more, which are numbers below `kinds`. Task
    t has the runs [tasks[t], tasks[t + 1]), two or more.
    """
    by_task, count = np.empty((2, len(tasks) - 1)), len(tasks) - 1

    def work(first: int, stop: int) -> None:
        _compare(actions, starts, stops, tasks, first, stop, np.zeros(kinds, np.int32), by_task)

    in_parallel(work, count, 16 * float((stops - starts).sum()) / max(count, 1))
    return by_task


@kernel
def _compare(
    actions: Array,
    starts: Array,
    stops: Array,
    tasks: Array,
    first: int,
    stop: int,
    slots: Array,
    by_task: Array,
) -> None:
    for task in range(first, stop):
        divergence = distance = 0.0
        for one in range(tasks[task], tasks[task + 1] - 1):
            ours = actions[starts[one] : stops[one]]
            # Our kinds of action get the slots from 1, and slot 0 stands for any other.
            used = 1
            for action in ours:
                if not slots[action]:
                    slots[action], used = used, used + 1
            blocks = (len(ours) + 63) // 64
            places, counts = np.zeros((used, blocks), np.uint64), np.zeros((2, used))
            for at in range(len(ours)):
                places[slots[ours[at]], at // 64] |= _ONE << np.uint64(at % 64)
                counts[0, slots[ours[at]]] += 1
            steps = np.empty((2, blocks), np.uint64)
            for other in range(one + 1, tasks[task + 1]):
                theirs = actions[starts[other] : stops[other]]
                counts[1] = 0
                for action in theirs:
                    counts[1, slots[action]] += 1
                divergence += _divergence(counts, len(ours), len(theirs))
                steps[0], steps[1] = _ALL, _NONE
                edits = _edit_distance(places, len(ours), theirs, slots, steps)
                distance += edits / max(len(ours), len(theirs))
            for action in ours:
                slots[action] = 0
        runs = tasks[task + 1] - tasks[task]
        pairs = runs * (runs - 1) / 2
        by_task[0, task], by_task[1, task] = 1 - divergence / pairs, 1 - distance / pairs


@inlined
def _divergence(counts: Array, ours: int, theirs: int) -> float:
    total = 0.0
    for slot in range(counts.shape[1]):
        p, q = counts[0, slot] / ours, counts[1, slot] / theirs
        total += p * np.log2(2 * p / (p + q)) if p else 0.0
        total += q * np.log2(2 * q / (p + q)) if q else 0.0
    return total / 2


@inlined
def _edit_distance(places: Array, length: int, theirs: Array, slots: Array, steps: Array) -> int:
    """`steps` has the bits at which the table's current column rises, and at which it falls."""
    distance, blocks = length, places.shape[1]
    for at in range(len(theirs)):
        carried_up, carried_down = _ONE, _NONE
        for block in range(blocks):
            same, rises, falls = places[slots[theirs[at]], block], steps[0, block], steps[1, block]
            vertical, same = same | falls, same | carried_down
            horizontal = (((same & rises) + rises) ^ rises) | same
            up, down = falls | ~(horizontal | rises), rises & horizontal
            last = np.uint64(63 if block < blocks - 1 else (length - 1) % 64)
            up, carried_up = (up << _ONE) | carried_up, (up >> last) & _ONE
            down, carried_down = (down << _ONE) | carried_down, (down >> last) & _ONE
            steps[0, block], steps[1, block] = down | ~(vertical | up), up & vertical
        distance += int(carried_up != 0) - int(carried_down != 0)
    return distance
