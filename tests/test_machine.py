from calsweep import machine


def test_memory_limits_of_control_groups(tmp_path):
    files = {
        "slurm/job/memory.max": "max",
        "slurm/memory.max": "4000\n",
        "memory/docker/memory.limit_in_bytes": "7000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cgroup_limits("0::/slurm/job\n", tmp_path) == [4000]
    assert machine.cgroup_limits("3:cpu:/slurm\n2:memory:/docker\n", tmp_path) == [7000]
