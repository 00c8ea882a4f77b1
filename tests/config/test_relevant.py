"""`--defaults` and errors show the keys that matter to the job at hand."""

import re
import sys
from pathlib import Path

import pytest
import yaml

import calsweep
from calsweep import InputError
from calsweep.config import keys
from calsweep.config.compose import compose_one
from calsweep.config.relevant import idle_keys, keys_of_role, keys_of_study
from calsweep.studies import STUDIES
from helpers import evaluate, stated, warnings_of


@pytest.fixture
def shown(command):
    """Give the settings that --defaults prints beside these words."""

    def shown(*words):
        status, text, _ = command("run", *words, "--defaults")
        assert status == 0
        return keys.flatten(yaml.safe_load(text.replace("cluster: none", "")))

    return shown


def test_a_terminal_gets_the_common_keys_and_a_pipe_gets_all(shown, command, monkeypatch):
    assert shown().keys() == {key for key in keys.TYPES if not key.startswith("cluster.")}
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert shown().keys() == set(keys.COMMON)
    assert "For every key: calsweep run --defaults | less" in command("run", "--defaults")[1]


def test_every_key_belongs_to_a_kind_of_input_or_a_study():
    placed = set().union(*map(keys_of_role, keys.ROLE_NAMES), *map(keys_of_study, STUDIES))
    assert {key for key in keys.TYPES.keys() - placed if "cluster." not in key} == {"data.path"}


def test_the_columns_of_a_path_choose_the_keys(shown, preds, write):
    of_logits, of_confidence = shown(preds), shown(write("stated.parquet", **stated(20)))
    assert {"data.logits", "data.members", "histogram.bins"} <= of_logits.keys()
    assert not {"data.judge", "data.mean", "data.probs", "monitor.period"} & of_logits.keys()
    assert ("data.judge" in of_confidence, "data.logits" in of_confidence) == (True, False)
    assert of_confidence["calibrators"] == ["none", "temperature", "platt"]


def test_unknown_columns_get_the_keys_of_every_kind(shown, write, command):
    assert shown(write(x=[1.0])).keys() >= keys.ROLES
    assert command("run", "absent.parquet", "--defaults")[0] == 2


def test_a_study_and_a_launcher_add_their_keys_before_the_job_is_complete(shown, command):
    added = shown("sweep=monitor").keys() - set(keys.COMMON)
    of_data = {"data.time", "data.time_zone", "data.day_first"}
    assert added == of_data | {key for key in keys.TYPES if key.startswith("monitor.")}
    text = command("run", "cluster=local", "--defaults")[1]
    assert ("# workers:" in text, "partition" in text) == (True, False)
    assert command("run", "studies=monitr", "--defaults")[0] == 2


def test_a_forecasts_defaults_as_a_config_file_change_nothing(command):
    named = ["data.mean=mu", "data.std=sd"]
    text = command("run", *named, "--defaults")[1]
    assert "binning" not in text
    Path("mine.yaml").write_text(text)
    with_file = command("run", *named, "--config", "mine.yaml", "--cfg", "job")[1]
    usual, settings = compose_one(named), yaml.safe_load(with_file)
    assert (settings["metrics"], settings["calibrators"]) == (usual.metrics, usual.calibrators)
    assert settings["data"]["ignore_label"] is None


@pytest.mark.parametrize(
    ("overrides", "named", "unnamed"),
    [
        (["bins=5"], "'binning.bins'", "verification"),
        (["monitor.zzz=1"], "'monitor.settle'", "data."),
        (["data=5"], "--defaults", "data.logits"),
        (["metrics=eec"], "'ece'", "brier"),
        (["metrics=zzz"], "'brier'", "crps"),
        (["data.samples=s", "metrics=zzz"], "'fair_crps'", "brier"),
        (["data.mean=m", "data.std=s", "calibrators=zzz"], "'sigma'", "platt"),
    ],
)
def test_an_error_names_the_few_that_fit(overrides, named, unnamed):
    with pytest.raises(InputError) as caught:
        compose_one(overrides)
    assert named in str(caught.value)
    assert unnamed not in str(caught.value)


@pytest.mark.parametrize(
    ("columns", "advised"),
    [
        (["mu", "sigma", "y"], ["data.mean=mu", "data.std=sigma"]),
        (["q0.1", "q0.5", "q0.9"], ["data.quantiles=q*"]),
        (["p10", "p50", "p90"], ["data.quantiles=p*"]),
        (["p0", "p1", "p2"], ["data.logits=p*", "data.probs=p*"]),
        (["logit_0", "logit_1"], ["data.logits=logit_*"]),
        (["forecast_date", "quantile", "value"], ["data.quantiles=value", "data.levels=quantile"]),
        (["stated_confidence", "config"], ["data.confidence=stated_confidence"]),
        (["x"], []),
    ],
)
def test_unrecognised_columns_get_the_settings_that_their_names_suggest(columns, advised):
    Path("a.csv").write_text(f"{','.join(columns)}\n{','.join('1' * len(columns))}\n")
    with pytest.raises(InputError, match="no column 'logits'") as caught:
        calsweep.run("a.csv", "out")
    assert re.findall(r"data\.\w+=[\w.*]*[\w*]", str(caught.value)) == advised


def test_a_key_of_a_study_that_is_not_running_is_pointed_out():
    said = warnings_of(evaluate("tail.shares=0.2", "data.agent=tool", **stated(50)))
    assert "tail.shares has no effect without studies=tail." in said
    assert "data.agent has no effect without studies=routing or judges." in said


@pytest.mark.parametrize(
    "overrides",
    [
        ["studies=tail", "tail.shares=0.2"],
        ["studies=repeats", "data.id=task", "robustness.baseline=clean", "data.condition=noise"],
        ["abstention.credit_handoffs=true", "data.time_zone=Europe/Berlin"],
        ["data.judge=verdict", "data.propensity=chance"],
    ],
)
def test_a_key_that_is_read_is_not_called_idle(overrides):
    assert idle_keys(compose_one(overrides)) == {}
