# Each target makes .venv and installs into it first, if that is still to be done.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
MARKED := not slow

.PHONY: demo test test-slow gpu-check lint bench

demo: .venv/.installed
	$(BIN)/calsweep demo

# Many tests wait on other processes, so two run at once, and idle threads must not spin.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "$(MARKED)"

# Slurm, simulations of coverage, and builds for other hardware.
test-slow:
	$(MAKE) test MARKED=slow

# All that needs a real GPU.
gpu-check: .venv/.installed-dev
	$(BIN)/python scripts/gpu_check.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python bench/speed.py
	$(BIN)/python bench/shapes.py
	$(BIN)/python bench/billion.py
	$(BIN)/python bench/many_slices.py
	$(BIN)/python bench/two_ranks.py
	$(BIN)/python bench/csv_speed.py
	$(BIN)/python bench/each_metric.py
	$(BIN)/python bench/gate_speed.py
	$(BIN)/python bench/agent_speed.py
	$(BIN)/python bench/memory.py
	$(BIN)/python bench/many_sources.py
	$(BIN)/python bench/interval_coverage.py
	$(BIN)/python bench/paired_coverage.py
	$(BIN)/python bench/merged_coverage.py
	$(BIN)/python bench/gate_errors.py
	$(BIN)/python bench/agent_errors.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "calsweep needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch .venv/.installed $@
