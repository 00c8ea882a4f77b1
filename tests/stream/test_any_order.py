"""Updates, merges, saved states, resets, threads and interrupts in any order."""

import contextlib
import inspect
import io
import itertools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch

import calsweep
from calsweep import Accumulator, InputError, Writer
from calsweep.stream import writer as writer_module
from helpers import assert_same
from loops import NO_FIT, assert_same_account, predictions

pytestmark = pytest.mark.usefixtures("small_parts")

# With ids, the order of the rows changes nothing, so all tables must be equal.
KEYED = "data={id:unit,weight:w,by:model}", "slices=topic", "bootstrap={resamples:40,buckets:32}"
JOBS = {
    "sums": (5, [NO_FIT, *KEYED]),
    "scores": (40, [NO_FIT, *KEYED, "temperatures=2"]),
    "levels": (40, [NO_FIT, *KEYED, "metrics=auroc"]),
    "fitted": (5, [*KEYED, "split.folds=2"]),
    "gated": (5, [NO_FIT, "data.id=unit", "gate.epsilon=0.2", KEYED[2]]),
}


def batch_of(rng, classes):
    rows = int(rng.choice([1, 40, 300]))
    logits, labels = predictions(rows, classes, seed=int(rng.integers(1 << 30)))
    data = {
        "unit": rng.integers(200, size=rows),
        "w": rng.lognormal(size=rows),
        "model": str(rng.choice(["b", "a"])),
        "topic": rng.choice(rng.choice(list("uvwxyz"), 2), rows).tolist(),
    }
    return {"logits": logits, "labels": labels, "data": data}


def evaluated(batches, overrides):
    data = pl.concat(pl.DataFrame(batch["data"]) for batch in batches)
    logits, labels = (
        torch.cat([batch[name] for batch in batches]) for name in ("logits", "labels")
    )
    return calsweep.evaluate(logits, labels, overrides, data=data)


@contextlib.contextmanager
def interrupt_at(call):
    """Interrupt as calsweep enters its nth function, which is where Python looks for signals."""
    calls = itertools.count()

    def trace(frame, *_):
        is_ours = frame.f_globals.get("__name__", "").startswith("calsweep")
        # A generator is also entered as it is freed, where Python ignores any exception.
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == call:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(before)


def rows_in(meter):
    state = meter.state_dict()
    return state["start"][0] + sum(len(chunk["columns"]["label"]) for chunk in state["chunks"])


class Machine:
    """Two accumulators, each beside the list of batches that it has accepted."""

    def __init__(self, seed, classes, overrides):
        self.rng, self.classes, self.overrides = np.random.default_rng(seed), classes, overrides
        self.meters, self.accepted = [Accumulator(overrides) for _ in range(2)], [[], []]
        self.interrupted = 0

    def perhaps_interrupted(self, at, work, added):
        meter, before = self.meters[at], rows_in(self.meters[at])
        is_done = False
        with interrupt_at(int(2 ** self.rng.uniform(0, 12))):
            work()
            is_done = True
        after = before + sum(len(batch["labels"]) for batch in added)
        assert rows_in(meter) in ({after} if is_done else {before, after})
        self.accepted[at] = self.accepted[at] + (added if rows_in(meter) == after else [])
        self.interrupted += not is_done

    def update(self, at):
        batch = batch_of(self.rng, self.classes)
        self.perhaps_interrupted(at, lambda: self.meters[at].update(**batch), [batch])

    def refuse(self, at):
        batch = batch_of(self.rng, self.classes)
        batch["labels"][-1] = self.classes
        with pytest.raises(InputError, match="label"):
            self.meters[at].update(**batch)

    def merge(self, at):
        ours, theirs = self.meters[at], self.meters[1 - at]
        self.perhaps_interrupted(at, lambda: ours.merge(theirs), self.accepted[1 - at])
        self.reset(1 - at)

    def threads(self, at):
        meter, other = self.meters[at], Accumulator(self.overrides)
        *batches, merged = (batch_of(self.rng, self.classes) for _ in range(7))
        other.update(**merged)
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(meter.update, **batch) for batch in batches[:3]]
            calls += pool.submit(meter.merge, other), pool.submit(meter.state_dict)
            calls += (pool.submit(meter.update, **batch) for batch in batches[3:])
            if self.accepted[at]:
                calls.append(pool.submit(meter.compute))
        for call in calls:
            call.result()
        self.accepted[at] = [*self.accepted[at], *batches, merged]

    def reload(self, at):
        torch.save(self.meters[at].state_dict(), file := io.BytesIO())
        self.meters[at] = Accumulator(self.overrides)
        self.meters[at].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def reset(self, at):
        self.meters[at].reset()
        self.accepted[at] = []

    def interrupt_compute(self, at):
        if self.accepted[at]:
            self.perhaps_interrupted(at, self.meters[at].compute, [])

    def check(self, at):
        if self.accepted[at]:
            found, expected = (
                self.meters[at].compute(),
                evaluated(self.accepted[at], self.overrides),
            )
            assert_same(found, expected, 1e-6)
            assert_same_account(found, expected)


STEPS = {
    "update": 10,
    "refuse": 1,
    "merge": 2,
    "threads": 2,
    "reload": 2,
    "reset": 0.5,
    "interrupt_compute": 1,
    "check": 1,
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("name", JOBS)
def test_any_order_gives_the_tables_of_evaluate(name, seed):
    machine = Machine([seed, list(JOBS).index(name)], *JOBS[name])
    chances = np.array(list(STEPS.values())) / sum(STEPS.values())
    with warnings.catch_warnings(action="ignore"):
        machine.threads(0)
        for step in machine.rng.choice(list(STEPS), 40, p=chances):
            getattr(machine, step)(int(machine.rng.integers(2)))
        machine.check(0), machine.check(1)
    assert machine.interrupted


def test_a_writer_has_each_batch_whole_or_not_at_all(monkeypatch):
    monkeypatch.setattr(writer_module, "GROUP_BYTES", 5000)
    logits, labels = predictions(50)
    done = set()

    def write(number):
        writer.write(logits, labels, data={"batch": number})
        done.add(number)

    with Writer("preds.parquet") as writer, ThreadPoolExecutor(4) as pool:
        others = pool.map(write, range(1000, 1100))
        for number in range(150):
            with interrupt_at(4 * number):
                write(number)
        list(others)
    counts = dict(pl.read_parquet("preds.parquet")["batch"].value_counts().rows())
    assert (set(counts.values()), done <= set(counts)) == ({50}, True)
    assert 100 < len(done) < 250
