"""What ranks exchange arrives as it was, and can name no code."""

import datetime
import json
import math
import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch

from calsweep.core import wire
from calsweep.core.errors import InputError, JobError
from calsweep.data.keys import Role
from calsweep.io import storage


def sent(value, ours=(), theirs=()):
    return wire.decode(bytearray().join(wire.encode(value, ours)), theirs)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, math.nan, -math.inf, "é\udcff", b"\0", (), {1: {(2, "a")}}, range(3)],
        [np.arange(6).reshape(2, 3).T, np.empty((0, 2), bool), np.float32(0.1), np.array(1)],
        [torch.ones(2, 3).bfloat16().T, torch.empty(0, 4), torch.tensor(True)],
        [pa.array(["a", None, "b"])[1:], pa.scalar(None, pa.int8()), pa.list_(pa.float16(), 3)],
        [pa.schema({"a": pa.uuid()}, {"k": "v"}), pl.DataFrame({"a": [[1], []]})],
        [Role.FIT, datetime.datetime.now(datetime.UTC), InputError("bad"), storage.locate("a")],
    ],
)
def test_a_value_arrives_as_it_was(value):
    arrived = sent(value)
    assert list(map(type, arrived)) == list(map(type, value))
    assert list(map(str, arrived)) == list(map(str, value))


def test_what_was_one_object_stays_one():
    shared = [np.zeros(2)]
    first, second, (third,) = sent([shared, shared, (shared[0],)])
    assert first is second
    assert third is first[0]
    third += 1


@pytest.mark.parametrize("value", [print, pickle.Pickler, lambda: 0, np.array([{}]), ValueError()])
def test_code_and_the_objects_of_others_are_not_sent(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        wire.encode(value)


@pytest.mark.parametrize(
    "name",
    [
        ("subprocess", "Popen"),
        ("calsweep.io.storage.location", "Path"),
        ("calsweep.io.storage", "locate"),
        ("calsweep.__main__", "main"),
    ],
)
def test_nor_are_they_taken(name):
    text = json.dumps(["object", name, ["dict"]]).encode()
    with pytest.raises(JobError, match="does not take"):
        wire.decode(bytearray(len(text).to_bytes(8, "little") + text))


def test_each_rank_puts_in_its_own_credentials():
    ours, theirs = "s3://me:a/b+c@bucket/x", "s3://you:other@bucket/x"
    value, logins = [ours, storage.locate(ours)], storage.logins_of(ours)
    assert b"me:" not in b"".join(wire.encode(value, logins))
    assert sent(value, logins, storage.logins_of(theirs)) == [theirs, storage.locate(theirs)]
