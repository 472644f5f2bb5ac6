# Each target sets up what it needs in a local virtual environment. `make test PYTHON=python3.13 VENV=.venv-3.13`
# tries another Python.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
BIN = $(VENV)/bin
INSTALL = -m pip install --quiet --constraint constraints.txt
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadgroup

.PHONY: demo test test-all lint docs bench soak servers

demo: $(VENV)/.demo
	$(BIN)/rollstore demo

test: $(VENV)/.test servers
	$(PYTEST) -n 3 -m "not torch"

test-all: test $(VENV)/.torch
	$(PYTEST) -n 2 -m torch

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(BENCH_VENV)/.bench servers
	OMP_NUM_THREADS=1 $(BENCH_VENV)/bin/python -m tests.benchmarks $(ARGS)

soak: $(VENV)/.test servers
	$(BIN)/python -m tests.faults.soak $(ARGS)

servers: $(VENV)/.created
	@sh tests/support/install-servers.sh $(VENV)/servers

$(VENV)/.created $(BENCH_VENV)/.created: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --upgrade pip
	@touch $@

$(VENV)/.demo: $(VENV)/.created
	$(BIN)/python $(INSTALL) --editable ".[demo]"
	@touch $@

$(VENV)/.test: $(VENV)/.created
	$(BIN)/python $(INSTALL) --editable ".[all]" --group test
	@touch $@

$(VENV)/.torch: $(VENV)/.test
	$(BIN)/python $(INSTALL) --editable ".[rllib,sb3]"
	@touch $@

$(VENV)/.lint $(VENV)/.docs: $(VENV)/.test
	$(BIN)/python $(INSTALL) --group $(subst .,,$(@F))
	@touch $@

$(BENCH_VENV)/.bench: $(BENCH_VENV)/.created
	$(BENCH_VENV)/bin/python $(INSTALL) --editable ".[ray,redis,data]" --group bench
	$(BENCH_VENV)/bin/python $(INSTALL) --no-deps trinity-rft
	@touch $@
