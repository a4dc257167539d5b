# Every target but accelerator sets up its own environment. For another Python: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
RECIPES ?= tight structured paper
BIN := $(VENV)/bin
# Caching bytecode on first use is far quicker than letting pip compile every module of every dependency.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo table accelerator test test-slow test-versions lint docs

# Each demo gets a new folder, so that none is overwritten.
demo: $(VENV)/.installed
	@n=1; while [ -e runs/demo-$$n ]; do n=$$((n + 1)); done; \
	$(BIN)/nonvacuous reproduce T-600 --out runs/demo-$$n

# The recipe "paper" takes many hours; RECIPES=tight leaves it out. The same command resumes.
table: $(VENV)/.installed-plot
	$(BIN)/python experiments/table.py $(RECIPES:%=--recipe %) --out runs/table

# It installs nothing, so that it runs offline, on the Python whose JAX sees the device.
accelerator:
	$(PYTHON) -m experiments.accelerator.run --out runs/accelerator

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 -m slow

# The tests that lean most on what changes between releases of JAX and Flax: jaxprs, keys, sharding and rounding.
test-versions: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 -m versions

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/manual

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("nonvacuous needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable '.[$*]'
	@touch $@ $(VENV)/.installed
