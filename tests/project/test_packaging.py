import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import calsweep

ROOT = Path(__file__).parents[2]


def test_the_public_names():
    assert calsweep.__all__ == [
        "Accumulator",
        "InputError",
        "Results",
        "Writer",
        "calibrator",
        "evaluate",
        "leaderboard",
        "load",
        "plot",
        "run",
        "table",
    ]
    assert all(callable(getattr(calsweep, name)) for name in calsweep.__all__)
    assert issubclass(calsweep.InputError, ValueError)


def test_the_wheel_built_from_the_sdist_has_every_file(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in "src", "kernels", "conf":
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=ignored)
    for file in "pyproject.toml", "README.md":
        shutil.copy(ROOT / file, tmp_path)
    expected = {
        f"calsweep/{prefix}{path.relative_to(tmp_path / folder)}"
        for folder, prefix in {"src/calsweep": "", "kernels": "kernels/", "conf": "conf/"}.items()
        for path in (tmp_path / folder).rglob("*")
        if path.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
