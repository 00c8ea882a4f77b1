from calsweep.core import machine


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


def test_cpu_quotas_of_control_groups(tmp_path):
    files = {
        "pod/job/cpu.max": "max 100000\n",
        "pod/cpu.max": "250000 100000\n",
        "cpu,cpuacct/docker/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/docker/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cgroup_cores("0::/pod/job\n", tmp_path) == [3]
    assert machine.cgroup_cores("3:cpu,cpuacct:/docker\n2:cpuset:/pod\n", tmp_path) == [1]


def test_slurms_limits_count_without_control_groups(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert (machine.available_memory(), machine.cores()) == (100 << 20, 1)
