# Each target makes .venv and installs into it first, if that is still to be done.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
MARKED := not slow
OF_TORCH := torch|torch-[^/]*|torchgen|functorch|(cuda|nvidia|triton)[^/]*

# The scripts in a folder of bench/, as modules. The GPU's is left to gpu-check.
scripts_in = $(patsubst bench/$(1)/%.py,$(1).%,$(sort $(wildcard bench/$(1)/[a-z]*.py)))
SPEED := $(filter-out speed.gpu,$(call scripts_in,speed))
SIMULATIONS := $(call scripts_in,simulations)

QUICK := tests/data/test_accepted.py tests/io/read/test_formats.py tests/io/read/test_nested.py \
    tests/io/read/test_arrays.py tests/io/read/test_workbooks.py tests/data/test_labels_file.py \
    tests/io/read/test_pages.py tests/io/results tests/calibrate tests/stats/test_values.py \
    tests/stats/test_cases.py tests/studies tests/config tests/stream/test_accumulator.py \
    tests/stream/test_writer.py tests/cli tests/sweep/cluster/test_slurm_sites.py

.PHONY: demo test test-slow test-lowest gpu-check lint docs bench bench-speed bench-simulations

demo: .venv/.installed
	$(BIN)/calsweep demo

# Many tests wait on other processes, so two run at once, and idle threads must not spin.
# Those processes start sooner from cached bytecode.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=passive POLARS_MAX_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	    $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "$(MARKED)"

# Workers, Slurm and torchrun, simulations, the longest property tests, and CUDA builds.
test-slow:
	$(MAKE) test MARKED=slow

# The demo and a quick part of the tests, on the lowest versions that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/calsweep demo -o outputs/lowest resume=false
	OMP_WAIT_POLICY=passive .venv-lowest/bin/python -m pytest --numprocesses 2 --dist loadfile \
	    -m "not slow" -W ignore::DeprecationWarning $(QUICK)

# All that needs a real GPU.
gpu-check: .venv/.installed-dev
	$(BIN)/python scripts/gpu_check.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: .venv/.installed-dev
	$(BIN)/python scripts/make_api_reference.py
	$(BIN)/mkdocs build --strict

# A miss or a failure does not stop the rest, and is named at the end.
bench: BENCHMARKS := $(SPEED) $(SIMULATIONS)
bench-speed: BENCHMARKS := $(SPEED)
bench-simulations: BENCHMARKS := $(SIMULATIONS)
bench bench-speed bench-simulations: .venv/.installed-dev
	@cd bench && for name in $(BENCHMARKS); do \
	    echo "== $$name"; "$(CURDIR)/$(BIN)/python" -m $$name || short="$$short $$name"; \
	done; test -z "$$short" || { echo "Missed an aim, or failed:$$short"; exit 1; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "calsweep needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

# It links to the torch of .venv, as PyPI's build and its CUDA libraries take gigabytes.
.venv-lowest/.installed: .venv/.installed-dev
	$(PYTHON) -m venv --clear .venv-lowest
	cd .venv-lowest/lib/python*/site-packages && find "$(CURDIR)"/.venv/lib/python*/site-packages \
	    -maxdepth 1 -regextype egrep -regex '.*/($(OF_TORCH))' -exec ln -s {} . ';'
	$(PYTHON) scripts/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --constraint .venv-lowest/constraints.txt --prefer-binary \
	    --editable . duckdb hypothesis mapie pandas pytest pytest-xdist scikit-learn xlsxwriter
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch .venv/.installed $@
