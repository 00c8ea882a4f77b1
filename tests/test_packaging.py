import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import calsweep

ROOT = Path(__file__).parents[1]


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


# Each may import only those before it.
LAYERS = """
    lazy errors forks limits machine seeds monitor messages kernels devices fold ranks storage
    config.schema results read kinds keys transfer bootstrap binning summary inputs plan batch
    passes misreading summing unit_sizes fractional prediction_sets fit score score_sums summarise
    account unit_accuracy tally metrics compare gate studies account_table measure budget config
    planner absences job_row pipeline jobs cluster sweep in_memory stream stored_fit serving report
    api rewrite importers tasks cli __init__ __main__
""".split()  # noqa: SIM905


def test_imports_run_one_way():
    def layer(name):
        return next(at for at, each in enumerate(LAYERS) if f"{name}.".startswith(f"{each}."))

    backwards = []
    for root, prefix in (ROOT / "src/calsweep", ()), (ROOT / "kernels", ("kernels",)):
        for file in root.rglob("*.py"):
            own = ".".join((*prefix, *file.relative_to(root).with_suffix("").parts))
            for node in ast.walk(ast.parse(file.read_text("utf-8"))):
                is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("calsweep")
                if is_ours and own != "lazy":
                    names = (f"{node.module}.{each.name}".partition(".")[2] for each in node.names)
                    backwards += [(own, name) for name in names if layer(name) > layer(own)]
    assert backwards == []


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
