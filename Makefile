# Each target sets up what it needs in a virtual environment of its own folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := JAX_NUM_CPU_DEVICES=4 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
PLUGIN_VERSION := $$($(BIN)/python -m pip show jax-cuda13-plugin | sed -n 's/^Version: //p' | cut -d. -f1-3)
NO_NETWORK = $(shell unshare -n true 2>/dev/null && echo unshare -n)

# pip compiles nothing, since most of what it installs is never imported. Python caches the rest.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-all lint parity compile test-device bench bench-gpu
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-plot
	@$(BIN)/python -m embrax.demo $(ARGS)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.with-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=src $(BIN)/mypy tests/typing/program.py

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict $(ARGS)

parity: $(VENV)/vision
	$(PYTEST) tests/parity $(ARGS)

# JAX would try to start the devices whose compilers are installed, so those get their own folder.
compile:
	@$(MAKE) --no-print-directory VENV=$(VENV)-compile $(VENV)-compile/.with-compilers
	$(NO_NETWORK) env JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-8 \
		TPU_WORKER_HOSTNAMES=localhost $(VENV)-compile/bin/python -m pytest -q tests/compile $(ARGS)

test-device: $(VENV)/.with-test $(VENV)/.with-driver
	$(BIN)/python -m tests.device $(ARGS)

bench-gpu: $(VENV)/.with-bench $(VENV)/.with-driver
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks.steps $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.sweep && $(BIN)/python -m benchmarks.real_size)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.language && $(BIN)/python -m benchmarks.narrow)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.startup && $(BIN)/python -m benchmarks.converted)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "embrax needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# CUDA's packages come without their dependencies: gigabytes that only a real GPU uses.
# The plugin may be released later than JAX, and its runtime fits any Python, so its version decides.
$(VENV)/.with-compilers: $(VENV)/.with-compile
	$(BIN)/python -m pip install --quiet --no-compile --no-deps jax-cuda13-plugin \
		'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps "jax-cuda13-pjrt==$(PLUGIN_VERSION).*"
	$(BIN)/python -m pip install --quiet --no-compile "jax==$(PLUGIN_VERSION)"
	$(BIN)/python -m pip install --quiet --no-compile "jax[tpu]==$(PLUGIN_VERSION)" || \
		echo "libtpu cannot be installed here, so nothing is compiled for a TPU."
	@touch $@

$(VENV)/.with-driver: | $(BIN)/python
	if nvidia-smi >/dev/null 2>&1; then $(BIN)/python -m pip install --quiet 'jax[cuda13]' && touch $@; fi

# torchvision's compiled operators need a CUDA build of torch, so only the tests that know that see it.
$(VENV)/vision: $(VENV)/.with-parity
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $@ timm torchvision==0.28.0
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	@touch $@
