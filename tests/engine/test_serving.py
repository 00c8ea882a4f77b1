"""A fitted calibrator as a torch module."""

import copy
import math
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from torch.testing import assert_close

import calsweep
from calsweep import InputError
from helpers import value
from loops import fed, predictions

NAMES = ["temperature", "vector", "platt", "beta", "isotonic", "histogram"]
LOGITS, LABELS = predictions(800, 6)
NEW = predictions(60, 6, seed=1)[0]
SPLIT = ["val", "test"] * 400
KINDS = {
    "logits": ("logits", lambda z: z, LABELS, []),
    "probs": ("probs", lambda z: z.softmax(1), LABELS, ["data.clip=1e-4"]),
    "binary": ("logits", lambda z: z[:, 0] - z[:, 1], LABELS == 0, []),
    "percent": (
        "confidence",
        lambda z: (z.softmax(1).amax(1) * 100).round(),
        LOGITS.argmax(1) == LABELS,
        ["data.scale=[0,100]"],
    ),
}


def fitted(names=NAMES, *overrides, logits=LOGITS):
    settings = [f"calibrators=[{','.join(names)}]", "bootstrap.resamples=0", *overrides]
    return calsweep.evaluate(
        logits, LABELS, settings, data={"split": SPLIT, "step": np.arange(800) // 400}
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_module_apply_and_an_exported_program_agree(kind, write, command):
    column, convert, labels, overrides = KINDS[kind]
    names = [name for name in NAMES if name != "vector" or kind != "percent"]
    outcome = {"correct" if kind == "percent" else "label": labels.numpy()}
    write(**{column: convert(LOGITS).numpy()}, **outcome)
    write("new.parquet", **{column: (new := convert(NEW)).numpy()})
    calsweep.run(
        "preds.parquet",
        "fits",
        [f"calibrators=[{','.join(names)}]", "bootstrap.resamples=0", *overrides],
    )
    for name in names:
        module = calsweep.calibrator("fits", name)
        assert (
            command("apply", "fits", "new.parquet", "-o", "out.parquet", "--calibrator", name)[0]
            == 0
        )
        applied = torch.tensor(pl.read_parquet("out.parquet")[:, 0].to_list(), dtype=torch.float32)
        assert torch.equal(module(new), applied), name
        shapes = [{0: torch.export.Dim("rows")}]
        program = torch.export.export(module, (convert(LOGITS[:9]),), dynamic_shapes=shapes)
        assert torch.equal(program.module()(new), applied), name


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_what_was_scored(name):
    """With many ties, of which some lie on the edges of equal-mass bins."""
    logits = (LOGITS / 4).round().clamp(-2, 2).index_fill(1, torch.arange(1, 6), 0) * 1.3
    results = fitted([name], "histogram.scheme=mass", logits=logits)
    probabilities = calsweep.calibrator(results, name)(logits[1::2])
    brier = (probabilities - torch.eye(6)[LABELS[1::2]]).square().sum(1).mean()
    assert float(brier) == pytest.approx(value(results, "brier", calibrator=name), 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_to_one_graph(name):
    module = calsweep.calibrator(fitted([name]), name)
    assert torch.equal(torch.compile(module, fullgraph=True, backend="eager")(NEW), module(NEW))


@pytest.mark.filterwarnings("ignore")  # tracing is deprecated
def test_a_module_traced_on_valid_probabilities_still_flags_others():
    results = calsweep.evaluate(None, LABELS, ["bootstrap.resamples=0"], probs=LOGITS.softmax(1))
    module, valid = calsweep.calibrator(results, "temperature"), NEW.softmax(1)
    doubled = valid.index_put((torch.tensor(3),), 2 * valid[3])
    flagged = torch.jit.trace(module, valid)(doubled).isnan().all(1)
    assert flagged.nonzero().tolist() == [[3]]


def test_an_exported_program_needs_no_calsweep():
    module = calsweep.calibrator(fitted(["isotonic"]), "isotonic")
    torch.export.save(torch.export.export(module, (NEW,)), "served.pt2")
    torch.save((NEW, module(NEW)), "pair.pt")
    script = (
        "import sys, torch; sys.modules['calsweep'] = None; new, due = torch.load('pair.pt'); "
        "assert torch.equal(torch.export.load('served.pt2').module()(new), due)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_carries_the_fit(name):
    module = calsweep.calibrator(fitted([name]), name)
    other = calsweep.calibrator(fitted([name], logits=LOGITS.flip(0) + LOGITS), name)
    assert not torch.allclose(other(NEW), module(NEW))
    torch.save(torch.nn.Sequential(module).state_dict(), "state.pt")
    torch.nn.Sequential(other).load_state_dict(torch.load("state.pt", weights_only=True))
    for same in other, copy.deepcopy(module).half():
        assert torch.equal(same(NEW), module(NEW))
    with pytest.raises(InputError, match="cannot load"):
        calsweep.calibrator(fitted([name], "data.clip=0.01"), name).load_state_dict(
            module.state_dict()
        )


def test_shapes_types_and_bad_rows():
    results = fitted(["temperature", "platt"])
    module, temperature = calsweep.calibrator(results, "temperature"), value(results, "temperature")
    assert_close(module(NEW), (NEW / temperature).softmax(1))
    images = NEW.view(3, 4, 5, 6).permute(0, 3, 1, 2).bfloat16()
    assert_close(module(images, class_dim=1), (images.float() / temperature).softmax(1))
    assert module(NEW[0].double()).dtype == torch.float64
    assert module(NEW[:0]).shape == (0, 6)
    assert module(NEW.clone().requires_grad_()).requires_grad
    assert module.to("meta")(NEW.to("meta")).device.type == "meta"
    rows = torch.tensor([[0, 1, *[-math.inf] * 4], [math.nan, *[0] * 5], [math.inf, *[0] * 5]])
    served = calsweep.calibrator(results, "platt")(rows)
    assert (served[0, 2:].tolist(), served[1:].isnan().all()) == ([0] * 4, True)
    with pytest.raises(InputError, match="5 classes, but the calibrator was fitted on 6"):
        module(images)


def test_a_fit_on_sketches_serves_logits():
    logits, labels = predictions(600, 100)
    module = calsweep.calibrator(fed(logits=logits, labels=labels).compute(), "temperature")
    exact = calsweep.calibrator(calsweep.evaluate(logits, labels), "temperature")
    assert_close(module(logits), exact(logits), rtol=0, atol=1e-4)


def test_picking_by_key_columns():
    results = fitted(["temperature"], "data.by=step")
    served = calsweep.calibrator(results, "temperature", step=1)(NEW)
    assert_close(served, (NEW / value(results, "temperature", step=1)).softmax(1))
    for name, where, words in [
        ("temperature", {}, "2 fits of temperature. Choose with step=, as one of 0, 1"),
        ("temperature", {"step": 5}, "No fit has step=5"),
        ("temperature", {"stp": 1}, "Did you mean 'step'"),
        ("platt", {}, "They have 'temperature'"),
    ]:
        with pytest.raises(InputError, match=words):
            calsweep.calibrator(results, name, **where)
    with pytest.raises(InputError, match="No calibrator was fitted"):
        calsweep.calibrator(fitted(["none"]), "temperature")


@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(gpu, name):
    module = calsweep.calibrator(fitted([name], "device=cpu"), name)
    assert_close(module(NEW.to("cuda")).cpu(), module(NEW), rtol=0, atol=1e-4)
