"""A loop's own devices, modes and memory."""

import contextlib
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch._lazy.ts_backend
from torch.testing._internal.two_tensor import TwoTensor

import calsweep
from calsweep import Accumulator, InputError, Writer
from calsweep.kernels.cuda import launch
from helpers import assert_same
from loops import NO_FIT, fed, predictions

FEW = "bootstrap={resamples:50,buckets:16}"
SETTINGS = [[FEW], [FEW, NO_FIT], [FEW, NO_FIT, "metrics=auroc"]]


class Subclass(torch.Tensor):
    pass


def through_everything(logits, labels, overrides, around=contextlib.nullcontext):
    """The results of evaluate, of a loop that merges and is saved, and of a file."""
    with around():
        meter, other = Accumulator(overrides), Accumulator(overrides)
        with Writer("preds.parquet", sketch=True) as writer:
            for one in meter, meter, other:
                one.update(logits, labels, data={"x": np.arange(len(labels))})
                writer.write(logits, labels)
        meter.load_state_dict(meter.merge(other).state_dict())
        found = [calsweep.evaluate(logits, labels, overrides), meter.compute()]
    return [*found, calsweep.run("preds.parquet", None, [*overrides, "device=cpu"])]


@contextlib.contextmanager
def default_device(name):
    torch.set_default_device(name)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize("overrides", SETTINGS)
def test_modes_change_nothing(classes, overrides):
    logits, labels = predictions(200, classes, (50, 4))
    given = logits.half()[:, 1:], labels[:, 1:], overrides

    @contextlib.contextmanager
    def every_mode():
        with default_device("meta"), torch.autocast("cpu"), torch.inference_mode():
            yield
            assert torch.is_autocast_enabled("cpu")
            assert torch.is_inference_mode_enabled()
            assert torch.empty(1).is_meta

    pairs = zip(through_everything(*given, every_mode), through_everything(*given), strict=True)
    for found, expected in pairs:
        assert_same(found, expected, 0)


@pytest.mark.parametrize("overrides", SETTINGS[:2])
def test_a_card_as_the_default_device(emulator, overrides):
    logits, labels = predictions(40, 30)
    given = logits.to("cuda"), labels.to("cuda"), [*overrides, "binning.bins=4"]
    with_default = through_everything(*given, lambda: torch.device("cuda:0"))
    for found, expected in zip(with_default, through_everything(*given), strict=True):
        assert_same(found, expected, 0)


@pytest.fixture(scope="module")
def lazy():
    """A device with no kernels of ours and no addresses, as XLA's."""
    torch._lazy.ts_backend.init()


@pytest.mark.usefixtures("lazy")
@pytest.mark.parametrize(
    "convert",
    [
        lambda values: values.to("lazy"),
        lambda values: values.as_subclass(Subclass),
        lambda values: torch._neg_view(-values),
        lambda values: torch.nn.Parameter(values, values.is_floating_point()),
    ],
)
def test_any_device_and_subclass(convert):
    logits, labels = predictions(100, 40)
    converted = through_everything(convert(logits), convert(labels), [FEW])
    for found, expected in zip(converted, through_everything(logits, labels, [FEW]), strict=True):
        assert_same(found, expected, 0)


def test_a_tensor_with_no_values_is_refused():
    logits, labels = predictions(100, 40)
    with pytest.raises(InputError, match="on meta, whose values cannot be read"):
        Accumulator().update(logits.to("meta"), labels)
    with pytest.raises(InputError, match="values cannot be read"):
        torch.vmap(lambda rows: Accumulator().update(rows, labels))(logits[None])
    with pytest.raises(ValueError, match="no memory that a kernel could read"):
        launch._as_value(TwoTensor(logits, logits))


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize("overrides", SETTINGS)
def test_logits_that_cannot_be_flattened_in_place(classes, overrides, monkeypatch):
    monkeypatch.setattr("calsweep.stream.reduce._FEWEST_VALUES", 100)
    logits, labels = predictions(600, classes, (20, 5, 6))
    expected, found = fed(overrides, logits=logits, labels=labels, cuts=[]), Accumulator(overrides)
    found.update(logits.movedim(-1, 1).contiguous(), labels, class_dim=1)
    assert_same(found.compute(), expected.compute(), 0)


def tensors_in(state):
    if isinstance(state, dict | list):
        for member in state.values() if isinstance(state, dict) else state:
            yield from tensors_in(member)
    elif isinstance(state, torch.Tensor):
        yield state


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("overrides", SETTINGS)
def test_a_state_shares_no_memory_with_either_accumulator(overrides):
    meter = fed(overrides, logits=predictions()[0], labels=predictions()[1])
    expected, state, loaded = meter.compute(), meter.state_dict(), Accumulator(overrides)
    loaded.load_state_dict(state)
    for tensor in tensors_in(state):
        tensor.zero_()
    assert_same(meter.compute(), expected, 0)
    assert_same(loaded.compute(), expected, 0)


def test_a_dictionary_may_be_reused_and_may_outgrow_its_codes(run):
    logits, labels = predictions(100)
    meter, names = Accumulator([FEW, "slices=s", "metrics=accuracy"]), np.arange(100)
    with Writer("preds.parquet") as writer:
        for _ in range(2):
            data = {"s": pa.DictionaryArray.from_arrays(np.arange(100, dtype=np.int8), names)}
            meter.update(logits, labels, data=data), writer.write(logits, labels, data=data)
            names += 100
    for results in meter.compute(), run("preds.parquet", FEW, "slices=s", "metrics=accuracy"):
        assert set(results.metrics["slice"]) == {"all", *map(str, range(200))}


def test_a_column_that_no_common_type_holds_is_refused_at_once():
    logits, labels = predictions(50)
    long_ids = np.full(50, 2**60 + 1)
    for first, second in (long_ids, 0.5), (0.5, long_ids), (-1, long_ids.astype("u8") * 8):
        meter = Accumulator([FEW])
        with Writer("preds.parquet") as writer:
            for add in meter.update, writer.write:
                add(logits, labels, data={"x": first})
                with pytest.raises(InputError, match=r"'x' must be .* to hold all batches"):
                    add(logits, labels, data={"x": second})
        assert meter.compute().jobs["rows_read"].item() == 50


@pytest.mark.parametrize("overrides", SETTINGS[:2])
def test_pinned_labels_may_be_reused_and_streams_may_change(emulator, overrides):
    logits, labels = predictions(120, 30)
    settings = [*overrides, "binning.bins=4"]
    meter, buffer = Accumulator(settings), labels[:40].int().pin_memory()
    streams = [torch.cuda.Stream(torch.device("cuda", 0)) for _ in range(2)]
    for number, start in enumerate(range(0, 120, 40)):
        with torch.cuda.stream(streams[number % 2]):
            meter.update(logits[start : start + 40].to("cuda"), buffer.copy_(labels[start:][:40]))
        buffer.fill_(0)
    expected = fed([*settings, "device=cpu"], logits=logits, labels=labels, cuts=[40, 80])
    assert_same(meter.compute(), expected.compute(), 1e-4)


PEAK = """
import sys, torch, calsweep
def megabytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if name in line) / 1e3
for settings in [], ["calibrators=none", "metrics=auroc", "temperatures=2", "data.clip=1e-6"]:
    meter = calsweep.Accumulator(settings)
    logits = torch.empty(4, 257, 50_000, dtype=torch.bfloat16).normal_()
    labels = torch.randint(50_000, (4, 256))
    meter.update(logits[:1, :40], labels[:1, :40])
    open("/proc/self/clear_refs", "w").write("5")
    before = megabytes("VmRSS")
    meter.update(logits[:, :-1], labels)
    print((megabytes("VmHWM") - before) / (logits.nbytes / 1e6))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_update_needs_less_than_its_batch_again():
    shares = list(map(float, subprocess.check_output([sys.executable, "-c", PEAK]).split()))
    assert len(shares) == 2
    assert max(shares) < 1


def test_batches_like_the_last_are_checked_and_copied_as_any_other():
    logits, labels = predictions(600)
    meter, buffers = Accumulator([FEW]), (torch.empty(50, 5), torch.empty(50, dtype=torch.int64))
    for number, batch in enumerate(zip(logits.split(50), labels.split(50), strict=True)):
        if number > 1:
            assert meter._held.plus_usual(*batch)
            for bad in (
                (batch[0] / 0, batch[1]),
                (batch[0], batch[1] - 1),
                (batch[0].to_sparse(), batch[1]),
            ):
                with pytest.raises(InputError):
                    meter.update(*bad)
        meter.update(*map(torch.Tensor.copy_, buffers, batch))
    buffers[0].zero_()
    assert_same(meter.compute(), calsweep.evaluate(logits, labels, [FEW]), 1e-6)
