# Each target installs what it needs. It takes only Python 3.11 or later and a package index.

PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

# Every benchmark that can be run: those on the public logs need WATCHNEXT_TEST_DATA.
# For one of them: make bench BENCHMARKS=NAME
ON_LOGS = experiments lists user_centric youtube
BENCHMARKS ?= gates ingest serving speed stores $(if $(WATCHNEXT_TEST_DATA),$(ON_LOGS))

.PHONY: help install demo test test-cluster lint wheel-check bench peers
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

install: $(VENV)/.installed ## Install watchnext into .venv

demo: $(VENV)/.installed ## Run the whole loop on a simulated platform
	$(BIN)/watchnext demo

test: $(VENV)/.installed-dev ## Run the tests; WATCHNEXT_TEST_DATA adds those on public logs
	$(BIN)/pytest $(PYTEST_ARGS)

test-cluster: $(VENV)/.installed-dev ## Test on real servers, which .ci/install-servers installs
	$(BIN)/pytest tests/cluster $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p watchnext
	$(BIN)/lint-imports

wheel-check: $(VENV)/.installed-dev ## Train and recommend from a built wheel, outside the checkout
	bash .ci/check-install $(BIN)/python

bench: $(VENV)/.installed-dev $(if $(WATCHNEXT_TEST_DATA),peers,$(PEERS)/.installed) ## Run the benchmarks
	@for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# The peers' budgets are in seconds of one core.
peers: export OMP_NUM_THREADS = 1
peers: export OPENBLAS_NUM_THREADS = 1
peers: export TQDM_DISABLE = 1
peers: $(PEERS)/.installed ## Measure other libraries on the logs in WATCHNEXT_TEST_DATA
	$(PEERS)/bin/python -m benchmarks.peers.lists
	$(PEERS)/bin/python -m benchmarks.peers.predictions

$(BIN)/pip $(PEERS)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"watchnext needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11 demo")'
	$(PYTHON) -m venv $(patsubst %/bin/pip,%,$@)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.installed $@

$(PEERS)/.installed: benchmarks/peers/requirements.txt | $(PEERS)/bin/pip
	$(PEERS)/bin/python -m pip install --requirement $<
	@touch $@
