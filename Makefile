# Each target sets up what it needs in a virtual environment of its own folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := JAX_NUM_CPU_DEVICES=4 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test lint parity bench
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-plot
	@$(BIN)/python -m embrax.demo $(ARGS)

test: $(VENV)/.with-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parity: $(VENV)/.with-parity
	$(PYTEST) tests/parity $(ARGS)

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks.steps $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "embrax needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
