"""Several config files in one command."""

from pathlib import Path

import calsweep
from helpers import stated


def test_two_config_files_both_count(write, command):
    Path("gate.yaml").write_text("gate: {epsilon: 0.05}\nbinning: {bins: 5}")
    Path("mine.yaml").write_text("calibrators: none\nbinning: {bins: 7}")
    path = write(**stated(2000, gap=0.2))
    assert (
        command("run", path, "--config", "gate.yaml", "--config", "mine.yaml", "-o", "out")[0] == 3
    )
    metrics = calsweep.load("out").metrics
    assert metrics.filter(metric="ece").select("calibrator", "bins").rows() == [("none", 7)]
    Path("gate.yaml").write_text("sweep: gate"), Path("mine.yaml").write_text("sweep: quick")
    status, _, err = command("run", path, "--config", "gate.yaml", "--config", "mine.yaml")
    assert (status, "would drop that of an earlier file, sweep=gate" in err) == (2, True)
