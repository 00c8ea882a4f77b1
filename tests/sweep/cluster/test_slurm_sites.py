"""Sites that the tests' own Slurm cannot be, played by scripts."""

import os
from pathlib import Path

import pytest

from calsweep.sweep.cluster import slurm

SQUEUE = """#!/bin/sh
case "$*" in *%T*) ;; *) exit 0;; esac
echo >> polls
[ "$(wc -l < polls)" -gt 3 ] && echo "7 CANCELLED None" && exit 0
case "$*" in *--clusters=far*) echo "CLUSTER: far"; echo "7 PENDING $REASON";; esac
"""
SBATCH = """#!/bin/sh
cat "$1" >> submitted
echo "Submitted batch job 7 on cluster far"
"""


@pytest.fixture(autouse=True)
def _site(monkeypatch):
    Path("bin").mkdir()
    scripts = {"squeue": SQUEUE, "sbatch": SBATCH} | dict.fromkeys(["srun", "sinfo"], "#!/bin/sh\n")
    for name, script in scripts.items():
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    monkeypatch.setattr(slurm, "_SHORTEST_PAUSE", 0.01)


@pytest.mark.parametrize("by_variable", [True, False])
def test_a_job_on_another_cluster_is_followed_there(by_variable, preds, command, monkeypatch):
    monkeypatch.setenv("REASON", "Priority")
    if by_variable:
        monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    setting = ["cluster.additional_parameters={clusters:far}"] * (not by_variable)
    _, _, err = command("run", preds, "-o", "out", "cluster=slurm", *setting)
    assert (err.count("Submitted"), "ended as CANCELLED" in err) == (1, True)
    assert "wckey" not in Path("submitted").read_text()


@pytest.mark.parametrize(
    ("reason", "is_noted"),
    [
        *((reason, True) for reason in ("InvalidAccount", "InvalidQOS", "QOSMinGRES")),
        *((reason, True) for reason in ("MaxMemPerLimit", "DependencyNeverSatisfied")),
        *((reason, True) for reason in ("AssocGrpBillingMinutes", "JobHeldUser", "PartitionDown")),
        *((reason, False) for reason in ("Resources", "Dependency", "QOSMaxJobsPerUserLimit")),
    ],
)
def test_a_wait_that_may_never_end_is_noted(reason, is_noted, preds, command, monkeypatch):
    monkeypatch.setenv("REASON", reason)
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    _, _, err = command("run", preds, "-o", "out", "cluster=slurm")
    assert err.count(f"holds a task back ({reason})") == is_noted
