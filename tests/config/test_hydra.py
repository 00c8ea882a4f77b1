"""What a user of Hydra would try."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

import calsweep
from calsweep import InputError
from calsweep.config import keys
from calsweep.config.compose import compose
from calsweep.config.documents import read_given
from calsweep.config.groups import OwnConfigs
from helpers import assert_same, choices, from_file, overconfident

GLOBAL = "# @package _global_\n"
FILES = {
    "data/wide.yaml": "label: y\nid: question",
    "data/narrow.yaml": "defaults: [wide, _self_]\nid: user",
    "model/small.yaml": "name: s\nbins: 5",
    "model/large.yaml": "name: l\nbins: 20",
    "sweep/mine.yaml": GLOBAL + "defaults: [quick, _self_]\nmetrics: [ece]",
    "cluster/site.yaml": "defaults: [slurm, _self_]\npartition: gpu",
    "hydra/launcher/queue.yaml": "defaults: [submitit_slurm, _self_]\ntimeout_min: 7",
    "checks/strict/ece.yml": GLOBAL + "gate: {epsilon: 0.01}",
    "experiment/nightly.yaml": GLOBAL
    + "defaults:\n- override /data: wide\n- override /sweep: thorough\n- _self_\n"
    "data: {weight: w}\ngate: {epsilon: 0.1}\nslice_bins: {age: 4, size: 2}\n"
    "compare: {baseline: 1.10}",
    "experiment/grid.yaml": GLOBAL
    + "defaults:\n- /model: small\nbinning: {bins: '${model.bins}'}\ncalibrators: none\n"
    "hydra:\n  sweeper:\n    params:\n      model: small,large\n      bootstrap.seed: range(2)",
    "experiment/queued.yaml": GLOBAL
    + "defaults:\n- override /hydra/launcher: submitit_slurm\nhydra: {launcher: {mem_gb: 3}}",
    "experiment/headless.yaml": "defaults: [override /sweep: gate]\nmetrics: [ece]",
    "experiment/mistyped.yaml": GLOBAL + "bootstrp: {seed: 1}",
    "experiment/lost.yaml": GLOBAL + "defaults:\n- /dta: wide",
    "gate/strict.yaml": "epsilon: 0.01",
    "experiment/pooled.yaml": GLOBAL
    + "defaults:\n- override /hydra/launcher: joblib\nhydra: {launcher: {n_jobs: 2}}",
    "experiment/named.yaml": "name: a\ngate: {epsilon: 0.1}",
    "experiment/own_preset.yaml": "---\n# Its own.\n" + GLOBAL + "sweep: quick\nout: ???",
    "experiment/listed.yaml": GLOBAL + "columns: [a, [b, c]]\nslices: ${columns}",
    "other.yaml": "defaults:\n- config\n- data: wide\n- sweep: quick\n- _self_\nsplit: {seed: 3}",
}


@pytest.fixture(autouse=True)
def _own_folder():
    for name, text in FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", name).write_text(text)


def variants(*overrides, name=None, multirun=False):
    return compose(overrides, OwnConfigs(folders=["conf"], name=name), multirun)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data=wide", {"data.label": "y", "data.id": ["question"]}),
        ("+data=narrow", {"data.label": "y", "data.id": ["user"]}),
        ("data=wide data.label=z", {"data.label": "z", "data.id": ["question"]}),
        ("sweep=mine", {"metrics": ["ece"], "calibrators": ["none"]}),
        ("sweep=[gate,thorough]", {"gate.epsilon": 0.05, "bootstrap.resamples": 10000}),
        ("+checks/strict=ece", {"gate.epsilon": 0.01}),
        ("+model=large binning.bins=${model.bins}", {"binning.bins": [20]}),
        ("+model=large model.bins=7 binning.bins=${model.bins}", {"binning.bins": [7]}),
        ("+root=/tmp data.path=${root}/a.parquet", {"data.path": ["/tmp/a.parquet"]}),
        (
            "+experiment=nightly",
            {"data.label": "y", "data.weight": "w", "bootstrap.resamples": 10000},
        ),
        ("experiment=nightly", {"gate.epsilon": 0.1, "compare.baseline": "1.10"}),
        ("+experiment=nightly data=narrow", {"data.id": ["user"], "data.weight": "w"}),
        ("+experiment=nightly sweep=bins", {"bootstrap.resamples": 1000}),
        ("+experiment=nightly ~sweep", {"bootstrap.resamples": 1000, "data.label": "y"}),
        ("+experiment=nightly ~gate.epsilon", {"gate.epsilon": None}),
        ("+experiment=nightly ~gate.epsilon=0.1", {"gate.epsilon": None}),
        ("+experiment=nightly ~bootstrap", {"bootstrap.resamples": 1000}),
        ("+experiment=nightly ~slice_bins.age", {"slice_bins": {"size": 2}}),
        ("sweep=gate ~gate", {"gate.epsilon": None}),
        ("+experiment=nightly gate=strict", {"gate.epsilon": 0.01}),
        ("+experiment=nightly ++data=narrow", {"data.id": ["user"]}),
        ("+experiment=nightly ~data=wide", {"data.label": "label", "data.weight": "w"}),
        ("+experiment=release +sweep=thorough", {"gate.epsilon": 0.05, "bootstrap.buckets": 8192}),
        ("+sweep=gate +sweep=tail", {"gate.epsilon": 0.05, "studies": ["tail"]}),
        ("+experiment=nightly +experiment=listed", {"gate.epsilon": 0.1}),
        ("+experiment=listed", {"slices": [["a"], ["b", "c"]]}),
        ("data=wide data.weight=${hydra:runtime.choices.data}", {"data.weight": "wide"}),
        ("data.label=${oc.select:name,y} +name=z", {"data.label": "z"}),
        ("+experiment=pooled", {"cluster.launcher": "local", "cluster.workers": 2}),
        (
            "+experiment=checkpoints hydra.mode=RUN hydra/launcher=submitit_slurm",
            {"cluster.launcher": "slurm", "cluster.cpus_per_task": 8},
        ),
        ("sweep=gate ~gate.epsilon", {"gate.epsilon": None}),
        ("cluster=site", {"cluster.partition": "gpu", "cluster.cpus_per_task": 8}),
        ("hydra/launcher=submitit_slurm hydra.launcher.qos=a", {"cluster.launcher": "slurm"}),
        ("hydra/launcher=queue", {"cluster.launcher": "slurm", "cluster.timeout_min": 7}),
        ("+experiment=queued", {"cluster.launcher": "slurm", "cluster.mem_gb": 3}),
        ("+experiment=queued hydra/launcher=basic", {"cluster.launcher": "none"}),
        ("+experiment=queued cluster=local", {"cluster.launcher": "local"}),
        (
            "hydra/launcher=joblib hydra.launcher.n_jobs=3",
            {"cluster.launcher": "local", "cluster.workers": 3},
        ),
    ],
)
def test_groups_experiments_and_removals(overrides, expected):
    (variant,) = variants(*overrides.split())
    assert {key: keys.value_of(variant.config, key) for key in expected} == expected


def test_hydras_own_compose_gives_the_same():
    Path("conf/plain.yaml").write_text("defaults:\n- data: narrow\n- _self_\nsplit: {seed: 3}")
    Path("conf/experiment/plain.yaml").write_text(
        GLOBAL + "defaults:\n- override /data: wide\ndata: {label: z}"
    )
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        theirs = hydra.compose("plain", ["+experiment=plain", "split.seed=4"])
    ours = variants("+experiment=plain", "split.seed=4", name="plain")[0].config
    assert (ours.data.label, *ours.data.id, ours.split.seed) == ("z", "question", 4)
    assert (theirs.data.label, theirs.data.id, theirs.split.seed) == ("z", "question", 4)


def test_a_config_yaml_of_ones_own_is_the_primary_config():
    other = variants("sweep=bins", name="other")[0].config
    assert (other.data.label, other.split.seed, len(other.binning.bins)) == ("y", 3, 20)
    assert other.bootstrap.resamples == 1000
    Path("conf/config.yaml").write_text("defaults:\n- data: narrow\nbootstrap: {resamples: 500}")
    own = variants("sweep=thorough")[0].config
    assert (own.data.id, own.bootstrap.resamples, own.bootstrap.buckets) == (["user"], 500, 8192)
    tried = variants("+experiment=nightly")[0].config
    assert (tried.data.id, tried.bootstrap.resamples) == (["question"], 500)


def test_a_file_may_have_a_defaults_list():
    config = from_file(file="conf/other.yaml")
    assert (config.data.label, config.calibrators, config.split.seed) == ("y", ["none"], 3)


def test_a_name_that_two_folders_have():
    Path("a.yaml").write_text("defaults: [other, _self_]"), Path("other.yaml").write_text("{}")
    with pytest.raises(InputError, match="could be"):
        compose([], OwnConfigs(read_given("a.yaml"), ["conf"]))


def test_only_the_users_own_settings_count_as_typed():
    assert "metrics" not in variants("sweep=metrics")[0].config.origins.typed
    assert variants("sweep=mine")[0].config.origins.typed == {"metrics"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_experiment_as_editors_save_it(encoding):
    text = f"{GLOBAL}slices: région\n".replace("\n", "\r\n")
    Path("conf/experiment/saved.yaml").write_bytes(text.encode(encoding))
    assert variants("+experiment=saved")[0].config.slices == [["région"]]


def test_a_file_may_begin_with_many_empty_lines():
    Path("spaced.yaml").write_text("\n" * 100 + "metrics: [nll]")
    assert from_file(file="spaced.yaml").metrics == ["nll"]


def test_a_grid_in_a_file(preds, command):
    assert command("run", preds, "-cd", "conf", "+experiment=grid", "-o", "out")[0] == 0
    eces = calsweep.load("out").metrics.filter(metric="ece")
    assert eces.select("model", "bootstrap.seed", "bins").rows() == [
        (model, seed, bins) for model, bins in (("small", 5), ("large", 20)) for seed in (0, 1)
    ]
    assert [one.swept for one in variants("+experiment=grid", "model=large")] == [
        {"bootstrap.seed": seed} for seed in (0, 1)
    ]
    assert len(variants("+experiment=grid", "split.seed=1,2,3", multirun=True)) == 12
    assert len(variants("+experiment=grid", "hydra.mode=RUN")) == 1
    for others in "~bootstrap", "bootstrap={seed:5}":
        assert [list(one.swept) for one in variants("+experiment=grid", others)] == [["model"]] * 2
    Path("conf/config.yaml").write_text("hydra: {sweeper: {params: {+experiment: 'grid,grid'}}}")
    assert len(variants()) == 8
    Path("conf/config.yaml").unlink()
    assert len(variants("split.seed=1,2,3", "hydra.mode=MULTIRUN")) == 3
    assert len(variants("data=glob(*)", multirun=True)) == 2


def test_hydras_folder_holds_the_results(preds):
    assert calsweep.run(preds, overrides=["hydra.run.dir=runs/${split.folds}"]).path == Path(
        "runs/5"
    )


def test_cfg_job_shows_a_config_that_runs(preds, command):
    words = "run", preds, "--config-dir", "conf", "sweep=mine", "sweep=gate", "~gate.epsilon"
    status, text, _ = command(*words, "split.seed=${split.folds}", "--cfg", "job", "--resolve")
    shown = yaml.safe_load(text)
    assert (status, shown["split"]["seed"], shown["gate"]["epsilon"]) == (0, 5, None)
    assert (shown["data"]["id"], Path("outputs").exists()) == (["auto"], False)
    Path("shown.yaml").write_text(text)
    assert_same(calsweep.run(config="shown.yaml"), calsweep.run(preds, None, ["split.seed=5"]), 0)
    _, text, _ = command("run", "-cd", "conf", "+experiment=grid", "--cfg", "hydra")
    assert yaml.safe_load(text.split("---")[0])["hydra"]["sweeper"]["params"]["model"]


def test_the_recorded_config_gives_the_same_tables(preds):
    first = calsweep.run(preds, "first", ["+experiment=grid"], config_dir="conf")
    for number, job in enumerate(first.jobs.iter_rows(named=True)):
        Path("again.yaml").write_text(job["config"])
        again = calsweep.run(out=f"again{number}", config="again.yaml")
        for name in "metrics", "bins":
            ours, theirs = getattr(first, name).filter(job=job["job"]), getattr(again, name)
            assert ours.select(theirs.columns[1:]).equals(theirs[:, 1:])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("+experiment=nighly", "Did you mean 'nightly'"),
        ("+experiment=zzz", "The experiments are .*'grid'.*'release'"),
        ("+experimnt=nightly", "Did you mean 'experiment'"),
        ("data=wid", "Did you mean 'wide'"),
        ("hydra/launcher=submitit", "Did you mean 'submitit_"),
        ("hydra/launchr=joblib", "Did you mean 'hydra/launcher'"),
        ("hydra/sweeper=optuna", "The options are 'basic'"),
        ("hydra.job.chdir=true", "no use for 'hydra.job.chdir'"),
        ("hydra/launcher=joblib hydra.launcher.njobs=2", "Unknown key"),
        ("~gate.epsilom", "Did you mean 'gate.epsilon'"),
        ("~slice_bins.age", "has only none"),
        ("+experiment=grid model.bns=3", "Did you mean 'model.bins'"),
        ("+experiment=headless", "headless.yaml.*@package _global_"),
        ("+experiment=named data.label=${experiment.name}", "'experiment.gate.epsilon'"),
        ("+experiment=release +experiment=own_preset", "would drop .* sweep=gate"),
        ("+experiment=own_preset hydra.run.dir=a/${out}", "Missing mandatory value"),
        ("sweep=gate ~sweep=quick", "not its option"),
        ("cluster=slurm hydra/launcher=joblib", "Keep one"),
        ("+experiment=mistyped", "mistyped.yaml.*Did you mean 'bootstrap.seed'"),
        ("+experiment=lost", "no group 'dta'. Did you mean 'data'"),
        ("--config-name othr", "Did you mean 'other'"),
        ("--config-dir absent", "no such folder"),
        ("-m +experiment=grid,checkpoints", "sweep different keys"),
    ],
)
def test_a_mistake_gets_one_short_line(words, said, preds, command):
    status, _, error = command("run", preds, "--config-dir", "conf", *words.split())
    assert (status, error.count("\n"), len(error) < 250) == (2, 1, True), error
    assert re.search(said, error), error


def test_no_path_needs_quotes(write, command):
    logits, labels = overconfident(100)
    folder = Path("conf").rename("cönf, #1=a")
    path = write("lr=1,2/é #~[0].parquet", logits=logits, label=labels)
    words = "-cd", str(folder), "sweep=mine", "-m", "split.seed=0,1", "-o", "out"
    assert command("run", f"data.path={path}", *words)[0] == 0
    assert calsweep.load("out").jobs["source"].to_list() == [path] * 2


def test_nor_does_one_in_a_variable():
    Path("a,b").mkdir()
    (variant,) = variants("+experiment=release", "models=a,b", multirun=True)
    assert variant.config.data.path == ["a,b/{model}.parquet"]


def test_the_experiment_checkpoints(write, command):
    assert choices("experiment") == ["checkpoints", "release"]
    for seed, step in np.ndindex(2, 2):
        logits, labels = overconfident(100, seed=seed + step)
        write(f"mine/seed_{seed}/step_{step}.parquet", logits=logits, label=labels)
    words = "+experiment=checkpoints", "runs=mine", "cluster.workers=1", "-o", "out"
    assert command("run", *words)[0] == 0
    assert calsweep.load("out").jobs.n_unique(["seed", "step", "binning.closed"]) == 8


def test_the_experiment_release(write, command):
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.6, 1, 20_000)
    correct = rng.random(20_000) < confidence
    write("models/production.parquet", confidence=confidence, correct=correct)
    for status, flipped in (0, 0), (3, 3000):
        worse = correct & (np.arange(20_000) >= flipped)
        write("models/candidate.parquet", confidence=confidence, correct=worse)
        assert command("run", "+experiment=release", "-o", "out")[0] == status
    assert set(calsweep.load("out").gates["metric"]) == {"ece", "accuracy"}


APP = {"seed": 3, "calsweep": {"split": {"seed": "${seed}"}, "metrics": ["nll"]}}


@pytest.mark.parametrize(
    "config",
    [
        {"split": {"seed": np.int64(3)}, "metrics": ("nll",)},
        {"split.seed": "${histogram.bins}", "histogram.bins": 3, "metrics": "nll"},
        OmegaConf.create({"n": 3, "split": {"seed": "${n}"}, "metrics": ["nll"]}),
        OmegaConf.create(APP).calsweep,
        [{"sweep": None, "split": {"seed": 1}}, OmegaConf.create(APP).calsweep],
    ],
)
def test_a_dict_or_a_dictconfig(config, write):
    logits, labels = overconfident(200)
    expected = calsweep.evaluate(logits, labels, ["split.seed=3", "metrics=nll"])
    meter = pickle.loads(pickle.dumps(calsweep.Accumulator(["bootstrap.seed=0"], config=config)))
    meter.update(logits, labels)
    assert_same(meter.compute(), expected)
    assert_same(calsweep.evaluate(logits, labels, config=config), expected)
    assert_same(calsweep.run(write(logits=logits, label=labels), config=config), expected)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"metrix": ["ece"]}, "Did you mean 'metrics'"),
        (OmegaConf.create({"metrics": "???"}), "Missing mandatory value"),
        (OmegaConf.create({"a": {"metrics": "${b}"}}).a, "'b' not found"),
        ({"metrics": {"ece"}}, "holds a set"),
        (5, "a dict or a DictConfig"),
        ({"hydra": {"sweeper": {"params": {"split.seed": "0,1"}}}}, "only `run` can"),
    ],
)
def test_a_bad_dict(config, words):
    with pytest.raises(InputError, match=words):
        calsweep.evaluate(*overconfident(50), config=config)


@pytest.mark.slow
def test_optunas_sweeper_in_a_users_app():
    app = Path(__file__).parents[2] / "examples" / "tuning" / "app.py"
    done = subprocess.run([sys.executable, app, "-m"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    eces = list(map(float, re.findall(r"ECE (\S+)", done.stdout)))
    best = OmegaConf.load(next(Path("multirun").rglob("optimization_results.yaml")))
    assert (len(eces), best.best_value) == (8, pytest.approx(min(eces), abs=1e-3))
    assert min(eces) < max(eces) / 2
