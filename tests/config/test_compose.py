import datetime
import platform
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import calsweep
from calsweep import InputError
from calsweep.config import keys
from calsweep.config.compose import compose
from calsweep.config.groups import packaged_composer
from helpers import choices, from_file, overconfident


def test_the_defaults():
    config = from_file()
    assert keys.as_dict(config)["bootstrap"] == {
        "resamples": 1000,
        "level": 0.95,
        "seed": 0,
        "buckets": 2048,
        "guard": "unit",
    }
    assert (config.calibrators, config.binning.bins, config.split.folds) == (
        ["none", "temperature"],
        [15],
        5,
    )
    assert config.origins.given == config.origins.changed == set()


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("binning.bins=10", "binning.bins", [10]),
        ("binning.bins=[10, 5, 10]", "binning.bins", [10, 5]),
        ("++binning={scheme:mass}", "binning.scheme", ["mass"]),
        ("+temperatures=[1,2.5]", "temperatures", [1.0, 2.5]),
        ("slices=[a,[b,c]]", "slices", [["a"], ["b", "c"]]),
        ("slices=null", "slices", []),
        ("slices=région", "slices", [["région"]]),
        ("slices=[région,[a, größe]]", "slices", [["région"], ["a", "größe"]]),
        ("data.label=true label", "data.label", "true label"),
        ("data.label=7", "data.label", "7"),
        ("data.label='a,b'", "data.label", "a,b"),
        ("data.logits=logit_*", "data.logits", ["logit_*"]),
        ("data.logits=logit_[0-9]", "data.logits", ["logit_[0-9]"]),
        ("data.clip=1e-12", "data.clip", 1e-12),
        (
            "split.fit_path=runs/{model}/lr=1,2/é#~.parquet",
            "split.fit_path",
            "runs/{model}/lr=1,2/é#~.parquet",
        ),
        ("split.fit_path=a,b.parquet", "split.fit_path", "a,b.parquet"),
        ("split.fit_path=007", "split.fit_path", "007"),
        ("split.seed=${bootstrap.resamples}", "split.seed", 1000),
        ("bootstrap.buckets=null", "bootstrap.buckets", None),
    ],
)
def test_overrides(override, key, expected):
    assert keys.value_of(from_file(override), key) == expected


def test_the_order_of_layers():
    Path("config.yml").write_text("binning: {bins: 7}\nbootstrap:\n  resamples: 300\n  seed: 4\n")
    config = from_file("bootstrap.seed=8", "bootstrap.seed=9", "sweep=thorough", file="config.yml")
    assert (config.binning.scheme, config.binning.bins) == (["width", "mass"], [7])
    assert (config.bootstrap.resamples, config.bootstrap.seed) == (300, 9)
    assert from_file().binning.bins == [15]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(encoding):
    Path("mine").write_bytes("# é\r\nsweep: quick\r\nslices: région\r\ndata:\r\n".encode(encoding))
    config = from_file(file="mine")
    assert (config.slices, config.calibrators) == ([["région"]], ["none"])


def test_the_printed_defaults_are_a_config_file(command, preds):
    status, text, _ = command("run", "--defaults")
    Path("all.yaml").write_text(text)
    assert (status, keys.as_dict(from_file(file="all.yaml"))) == (0, keys.as_dict(from_file()))
    assert from_file(file="all.yaml").origins.given == {
        key for key in keys.TYPES if key == keys.LAUNCHER or not key.startswith("cluster.")
    }
    assert command("run", preds, "--config", "all.yaml")[0] == 0


def test_multirun():
    variants = compose(
        ["binning.bins=[5,6],7", "split.seed=range(2)", "slices=é,b", "device=cpu"], multirun=True
    )
    assert len(variants) == 8
    assert variants[-1].swept == {"binning.bins": 7, "split.seed": 1, "slices": "b"}
    assert (variants[0].config.binning.bins, variants[0].config.slices) == ([5, 6], [["é"]])


@pytest.mark.parametrize("name", choices("sweep"))
def test_every_preset_runs(name, write, run):
    (logits, label), (item, step) = overconfident(), np.divmod(np.arange(500), 2)
    columns = dict.fromkeys(["turn", "condition", "agent", "severity", "family"], step)
    columns |= {"evidence": ["strong", "thin"] * 250, "rating": step + 1, "warranted": step + 2}
    columns["day"] = np.datetime64("2026-01-01") + step
    columns["ood"] = item % 5 == 0
    path = write(logits=logits, label=label[::2].repeat(2), item=item, **columns)
    settings = "data.id=item", "discover.columns=turn", "data.time=day", "bootstrap.buckets=64"
    own, default = (run(path, *settings, f"sweep={each}") for each in (name, "null"))
    assert len(own.metrics) != len(default.metrics)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("bining.bins=5", "Did you mean 'binning.bins'"),
        ("bins=5", "Did you mean 'binning.bins'"),
        ("data.lable=y", "Did you mean 'data.label'"),
        ("+bootstrap.resample=5", "Did you mean 'bootstrap.resamples'"),
        ("binning={binz:5}", "Did you mean 'binning.bins'"),
        ("zzz=1", "--defaults` lists them"),
        ("given=1", "Unknown key"),
        ("binning=5", "is a section"),
        ("metrics", "key=value"),
        ("~metrics=1", "key=null"),
        ("metrics=[ece", "brackets"),
        ("metrics=[eec]", "Did you mean 'ece'"),
        ("metrics=[]", "at least one"),
        ("metrics=[[ece]]", "metrics"),
        ("calibrators=[]", "at least one"),
        ("calibrators=fixed", "temperatures must"),
        ("binning.bins=5,10", "Add -m"),
        ("binning.bins=many", "binning.bins"),
        ("binning.bins=1.5", "binning.bins"),
        ("binning.bins=0", "outside the limits"),
        ("binning.bins=1000000000", "1 to 10,000"),
        ("binning.closed=both", "'right', 'left'"),
        ("temperatures=-1", "outside the limits"),
        ("temperatures=nan", "outside the limits"),
        ("bootstrap.resamples=1000000000", "0 to 100,000"),
        ("bootstrap.resamples=null", "bootstrap.resamples"),
        ("bootstrap.level=95", "between 0 and 1"),
        ("bootstrap.seed=-1", "outside the limits"),
        ("split.folds=1", "outside the limits"),
        ("split.fit=test", "differ"),
        ("data.scale=100", r"\[low, high\]"),
        ("data.weight=", "is empty"),
        ("slices=", "is empty"),
        ("data.clip=0", "data.clip"),
        ("data.classes=[a,a]", "each once"),
        ("data.label=[a,b]", "data.label"),
        ("data.label=${nowhere}", "nowhere"),
        ("data.label=${absent}", "data.label"),
        ("slices=[[]]", "name a column"),
        ("memory_gb=lots", "memory_gb"),
        ("device=gpu", "device must"),
        ("sweep=nope", "The presets are"),
    ],
)
def test_bad_settings(override, words):
    with pytest.raises(InputError, match=words):
        from_file(override)


def test_settings_that_are_too_much_together():
    with pytest.raises(InputError, match="over the limit"):
        from_file("binning.bins=10000", "bootstrap.resamples=100000")
    for sweep in "split.seed=range(1000000000)", "bootstrap.level=interval(0,1)":
        with pytest.raises(InputError, match="must list"):
            compose([sweep], multirun=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"- ece", "keys and values"),
        (b"5", "cannot use"),
        (b"metrics: [ece", "line 1"),
        (b"metrics: ece\nmetrics: nll", "duplicate"),
        (b"binning:\n  bin: 5", "Did you mean 'binning.bins'"),
        (b"slices: r\xe9gion", "UTF-8"),
        (b"metrics: !!python/object/apply:os.getcwd []", "cannot use"),
    ],
)
def test_bad_files(content, words):
    if content:
        Path("mine.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"^mine.yaml: .*{words}"):
        from_file(file="mine.yaml")


def test_inside_another_hydra_app():
    packaged_composer.cache_clear()
    Path("app.yaml").write_text("rate: 3")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base=None):
        assert from_file().binning.bins == [15]
        assert hydra.compose("app").rate == 3
    assert not GlobalHydra.instance().is_initialized()


def in_new_process(script):
    """Hydra's and OmegaConf's state is process-wide, and earlier tests have touched it."""
    Path("app.py").write_text(script)
    process = subprocess.run(
        [sys.executable, "app.py"], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


CALLERS_APP = """
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

def state():
    return (
        JobRuntime().get("name"),
        ConfigStore.instance().list(""),
        dict(BaseContainer._resolvers),
        dict(Singleton._instances),
    )

@hydra.main(version_base="1.3")
def main(_):
    OmegaConf.register_new_resolver("now", lambda _: "frozen", replace=True)
    before = state()
    from calsweep.config.compose import compose_one
    config = compose_one(["data.label=${hydra:job.name}", "data.weight=${now:%Y}"])
    assert state() == before
    print(config.data.label, config.data.weight)

main()
"""


def test_a_callers_hydra_app_is_left_alone():
    assert in_new_process(CALLERS_APP) == ["app", "frozen"]


FOUR_THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from calsweep.config.compose import compose_one

def settings(seed):
    together.wait(60)
    overrides = "sweep=thorough", f"bootstrap.seed={seed}", "split.seed=${bootstrap.seed}"
    config = compose_one([*overrides, "data.label=${python_version:major}"])
    return f"{config.split.seed},{config.bootstrap.resamples},{config.data.label}"

together = threading.Barrier(4)
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(4) as pool:
    print(*pool.map(settings, range(12)))
"""


def test_four_threads_make_their_first_call_at_once():
    assert in_new_process(FOUR_THREADS) == [f"{seed},10000,3" for seed in range(12)]


def test_resolvers(monkeypatch):
    monkeypatch.setenv("COLUMN", "truth")
    OmegaConf.clear_resolvers()  # so that they are not Hydra's, from another test
    Path("mine.yaml").write_text("data:\n  label: ${oc.env:COLUMN}\n  weight: w${now:%Y}\n")
    before = datetime.date.today()
    versions = "data.id=[${python_version:},${python_version:micro}]"
    data = from_file(versions, file="mine.yaml").data
    assert data.label == "truth"
    assert data.weight in {f"w{day.year}" for day in (before, datetime.date.today())}
    assert data.id == [platform.python_version().rpartition(".")[0], platform.python_version()]


def test_a_choice_of_prediction_column_survives(write, command):
    path = write(logits=[0.5, -1.0], probs=[0.5, 0.2], label=[0, 1])
    Path("all.yaml").write_text(command("run", "--defaults")[1])
    first = calsweep.run(path, "first", ["data.probs=probs"], config="all.yaml")
    Path("saved.yaml").write_text(first.jobs["config"].item())
    assert calsweep.run(config="saved.yaml").jobs["input_kind"].item() == "binary_probs"
